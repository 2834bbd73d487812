// The page: the list of cards, the form and the history.

import { get, post } from "./api.js";
import { disable, isDisabled, questionCard, say, threadCard } from "./cards.js";
import * as words from "./words.js";

const $ = (id) => document.getElementById(id);

// The list

let view; // each change of tab or page makes a new one, so a late reply can tell that it is stale

function openView(state, cursors = []) {
  view = { state, cursors, next: null, shown: new Set() };
  history.replaceState({ state, cursors }, ""); // for a reload
  for (const tab of $("tabs").children) {
    tab.setAttribute("aria-pressed", tab.dataset.state === state);
  }
  $("cards").replaceChildren();
  $("cards").dataset.empty = "Loading…";
  disable($("previous"), cursors.length === 0);
  disable($("next"), true);
  return update();
}

// This only adds cards, and only at the end, so that no card moves.
async function updateList(mine) {
  const after = mine.cursors.at(-1);
  const page = await (mine.state === "waiting"
    ? get("questions", { after })
    : get("threads", { state: mine.state, after, newest_first: mine.state === "done" }));
  if (mine !== view) return;
  for (const item of page.questions ?? page.threads) {
    const key = `${item.thread_id} ${item.id}`;
    if (!mine.shown.has(key)) $("cards").append((page.questions ? questionCard : threadCard)(item));
    mine.shown.add(key);
  }
  mine.next = page.after;
  disable($("next"), !page.after);
  $("cards").dataset.empty = "Nothing here.";
  say($("page"), `Page ${mine.cursors.length + 1}` + (page.after ? ", with 20" : ""));
}

async function updateCounts() {
  for (const [state, count] of Object.entries(await get("counts"))) {
    $("tabs").querySelector(`[data-state=${state}] span`).textContent = count;
  }
}

async function updateBank() {
  $("outage").hidden = (await get("bank")).is_up;
}

function updateAges() {
  for (const time of document.querySelectorAll("time")) time.textContent = words.age(time.dateTime);
}

async function update() {
  try {
    await Promise.all([updateList(view), updateCounts(), updateHistory(), updateBank()]);
  } catch {
    say($("page"), words.UNREACHABLE);
  }
  updateAges();
}

// The history

const MOST_LINES = 30;
let lastEvent;
let eventLines = [];

async function readEvents() {
  const after = lastEvent;
  const page = await get("events", { after });
  if (after !== lastEvent || page.events.length === 0) return;
  lastEvent = page.after;
  const lines = page.events.map((event) => ({ text: words.event(event), at: event.at }));
  eventLines = [...eventLines, ...lines].slice(-MOST_LINES);
  await readEvents();
}

async function updateHistory() {
  const [actions] = await Promise.all([get("actions"), readEvents()]);
  const lines = [...eventLines, ...actions.map((action) => ({ text: words.action(action), at: action.at }))];
  lines.sort((a, b) => new Date(a.at) - new Date(b.at));
  const items = lines.slice(-MOST_LINES).map(({ text, at }) => {
    const item = document.createElement("li");
    item.append(text, Object.assign(document.createElement("time"), { dateTime: at }));
    return item;
  });
  $("events").replaceChildren(...items.reverse());
}

// The form

// The id changes only with the form's contents, so sending twice makes one request.
let requestId;
let isSending = false;

function startNewRequest() {
  requestId = crypto.getRandomValues(new Uint32Array(4)).join("-");
}

function addBill() {
  const row = $("bill").content.firstElementChild.cloneNode(true);
  row.querySelector("button").onclick = (click) => {
    if (click.detail > 1) return; // the first click has moved this row under the pointer
    row.remove();
    startNewRequest();
    $("add").focus();
  };
  return $("bills").appendChild(row);
}

function tell(tone, text) {
  $("sent").dataset.tone = tone;
  say($("sent"), text);
}

async function sendRequest() {
  const field = (row, name) => row.querySelector(`[name=${name}]`);
  const allRows = [...$("bills").children];
  const rows = allRows.filter((row) => (field(row, "to").value + field(row, "amount").value).trim());
  if (rows.length === 0) return field(allRows[0], "to").focus();
  if (!$("by").reportValidity()) return;
  const billIn = (row) => ({ to: field(row, "to").value, amount: field(row, "amount").value });
  const bills = rows.map(billIn);
  const reply = await post(`threads/${requestId}/bills`, { bills, by: $("by").value });
  if (Array.isArray(reply.detail)) {
    const [, , number, name] = reply.detail[0].loc;
    if (!name) return tell("bad", "Nothing was sent. A request can have up to 20 bills.");
    field(rows[number], name).focus();
    return tell("bad", `Nothing was sent. Bill ${allRows.indexOf(rows[number]) + 1}: ${reply.detail[0].msg}`);
  }
  if (reply.status >= 500) return tell("bad", "The request failed. Please tell an administrator.");
  // The rows stay, so that the list below does not move. So does what was typed meanwhile.
  const unchanged = rows.filter((row, n) => JSON.stringify(billIn(row)) === JSON.stringify(bills[n]));
  for (const row of unchanged) field(row, "to").value = field(row, "amount").value = "";
  tell("good", bills.length === 1 ? "Sent for approval." : `Sent ${bills.length} bills for approval.`);
  await update();
}

$("request").onsubmit = async (event) => {
  event.preventDefault();
  if (isSending) return;
  isSending = true;
  await sendRequest().catch(() => tell("bad", words.UNREACHABLE));
  isSending = false;
};
$("request").oninput = startNewRequest;
$("add").onclick = () => addBill().querySelector("input").focus();

// Wiring

function onPagerClick(id, cursors) {
  $(id).onclick = (click) => click.detail > 1 || isDisabled($(id)) || openView(view.state, cursors());
}

onPagerClick("previous", () => view.cursors.slice(0, -1));
onPagerClick("next", () => [...view.cursors, view.next]);
onPagerClick("refresh", () => view.cursors);
for (const tab of $("tabs").children) tab.onclick = () => openView(tab.dataset.state);
$("cards").addEventListener("decided", update);

$("by").value = localStorage.getItem("reviewer") ?? "";
$("by").oninput = () => localStorage.setItem("reviewer", $("by").value);

setInterval(updateAges, 30_000);
addBill();
startNewRequest();
setInterval(() => updateBank().catch(() => {}), 5000);

// The browser cannot restore the position itself, because the cards come after the page.
history.scrollRestoration = "manual";
addEventListener("pagehide", () => sessionStorage.setItem("top", scrollY));
await openView(history.state?.state ?? "waiting", history.state?.cursors);
scrollTo(0, Number(sessionStorage.getItem("top")));
