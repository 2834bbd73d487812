// One card for each question or request.
//
// A card keeps its place until the reviewer changes the list, and each button keeps its place in the
// card. Otherwise a second click, however late, could land on another payment's button.

import { get, post } from "./api.js";
import * as words from "./words.js";

const POLL_MS = 1000;
const SLOW_SECONDS = 3;
const reviewer = document.getElementById("by");

// A disabled button would lose the focus, so these are only marked.
export const disable = (button, is) => button.setAttribute("aria-disabled", is);
export const isDisabled = (button) => button.getAttribute("aria-disabled") === "true";

// Text may make its box grow, but never shrink, which would pull a button under someone's pointer.
export function say(box, text) {
  if (box.offsetHeight) box.style.minHeight = `${box.getBoundingClientRect().height}px`;
  box.textContent = text; // a model wrote some of this, so it never goes in as HTML
}

export function questionCard(question) {
  const card = new Card(question, question.id, question.asked_at);
  card.title.textContent = words.heading(question);
  card.note.textContent = words.waiting(question);
  card.setButton(0, "Approve", () => card.answer("approve"));
  card.setButton(1, "Reject", () => card.answer("reject"));
  const count = question.later.length + 1;
  card.setButton(2, count > 1 ? `Cancel all ${count}` : "Cancel", () => card.cancel([question.id]));
  return card.element;
}

export function threadCard(thread) {
  const firstId = ["failed", "pending"].includes(thread.state) ? thread.decided.at(-1)?.id : null;
  const card = new Card(thread, firstId, thread.updated_at);
  card.title.textContent = words.bills([...thread.decided, ...thread.undecided]) || "No bills";
  card.note.textContent = words.outcome(thread, firstId);
  card.offerWhatIsLeft(thread);
  return card.element;
}

class Card {
  constructor(request, questionId, time) {
    this.path = `threads/${request.thread_id}`;
    this.questionId = questionId;
    this.element = document.getElementById("card").content.firstElementChild.cloneNode(true);
    this.title = this.element.querySelector("h3");
    this.note = this.element.querySelector(".note");
    this.buttons = []; // by column
    this.element.querySelector("time").dateTime = time;
    this.element.querySelector(".from").textContent = words.from(request);
  }

  setButton(column, label, action) {
    const row = this.element.querySelector(".buttons");
    const button = (this.buttons[column] ??= row.appendChild(document.createElement("button")));
    button.textContent = label;
    button.className = column === 0 ? "primary" : "";
    button.style.gridColumn = column + 1;
    disable(button, false);
    button.onclick = (click) => {
      const isSecondOfDoubleClick = click.detail > 1;
      if (!isSecondOfDoubleClick && !isDisabled(button) && reviewer.reportValidity()) action();
    };
  }

  answer(decision) {
    return this.send("answers", { id: this.questionId, decisions: [decision] });
  }

  cancel(ids) {
    return this.send("cancel", { ids });
  }

  async send(route, body = {}) {
    const enabled = this.buttons.filter((button) => !isDisabled(button));
    const by = reviewer.value.trim();
    enabled.forEach((button) => disable(button, true));
    this.show("plain", "Working…");
    let seconds = 0;
    const ticker = setInterval(() => ++seconds >= SLOW_SECONDS && this.show("plain", words.stillWorking(seconds)), 1000);
    try {
      const reply = await post(`${this.path}/${route}`, { ...body, by }).finally(() => clearInterval(ticker));
      const thread = await get(this.path);
      let refusal = route === "cancel" ? whyNotCancelled(reply, thread, by) : whyRefused(reply);
      const wasFailed = route === "retry" || body.ids?.includes(this.questionId) === false;
      if (wasFailed && ["repeat", "unknown_id"].includes(reply.reason)) refusal = words.REFUSED.stale;
      this.showOutcome(thread, refusal);
      if (["busy", "not_allowed"].includes(reply.reason)) enabled.forEach((button) => disable(button, false));
    } catch {
      this.show("bad", words.UNREACHABLE);
      enabled.forEach((button) => disable(button, false));
    }
    this.announce();
  }

  showOutcome(thread, refusal) {
    const text = words.outcome(thread, this.questionId);
    const decided = thread.decided.find(({ id }) => id === this.questionId);
    if (refusal) this.show("bad", `${refusal} ${text}`);
    else if (thread.state === "failed") this.show("bad", text);
    else if (decided) this.show(decided.paid ? "good" : "plain", text);
    else if (thread.reason === "cancelled" || !this.questionId) this.show("plain", text);
    else this.show("bad", `${words.REFUSED.question_changed} ${text}`);
    this.offerWhatIsLeft(thread, refusal);
  }

  offerWhatIsLeft(thread, refusal) {
    if (thread.reason === "running" || thread.reason === "stopped") {
      return setTimeout(() => this.follow(thread, refusal), POLL_MS);
    }
    // The buttons name this card's own approval, so the desk refuses them once another has failed.
    const failed = thread.state === "failed" && thread.decided.at(-1);
    if (failed && failed.id === this.questionId) {
      this.setButton(0, "Retry payment", () => this.send("retry", { id: failed.id }));
      this.setButton(2, "Cancel", () => this.cancel([failed.key]));
    }
  }

  async follow(before, refusal) {
    if (!this.element.isConnected) return;
    const thread = await get(this.path).catch(() => before);
    this.showOutcome(thread, refusal);
    if (thread.state !== before.state) this.announce();
  }

  announce() {
    this.element.dispatchEvent(new Event("decided", { bubbles: true }));
  }

  show(tone, text) {
    this.element.dataset.tone = tone;
    say(this.note, text);
  }
}

function whyRefused(reply) {
  if (!reply.detail || reply.status === 500) return null; // the outcome tells of a failed run
  return words.REFUSED[reply.reason] ?? "The desk refused that, so nothing was changed.";
}

function whyNotCancelled(reply, thread, by) {
  return whyRefused(reply) ?? (thread.cancelled_by === by ? null : words.REFUSED.conflict);
}
