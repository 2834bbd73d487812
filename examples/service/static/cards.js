// One card for each question or request.
//
// A card keeps its place and its size until the reviewer changes the list. Otherwise a second
// click, however late, could land on another payment's button.

import { get, post } from "./api.js";
import * as words from "./words.js";

const reviewer = document.getElementById("by");

// A disabled button would lose the focus, so these are only marked.
export const disable = (button, is) => button.setAttribute("aria-disabled", is);
export const isDisabled = (button) => button.getAttribute("aria-disabled") === "true";

export function questionCard(question) {
  const card = new Card(question.thread_id, question.id, question.asked_at);
  card.title.textContent = question.description;
  card.note.textContent = `Waiting for a decision on ${words.bill(question)}.`;
  card.addButton("Approve", () => card.answer("approve")).className = "primary";
  card.addButton("Reject", () => card.answer("reject"));
  card.addButton("Cancel", () => card.cancel([question.id]));
  return card.element;
}

export function threadCard(thread) {
  const bills = [...thread.decided, ...thread.undecided];
  const card = new Card(thread.thread_id, thread.decided.at(-1)?.id, thread.updated_at);
  card.title.textContent = bills.map(words.bill).join("; ") || "No bills";
  card.note.textContent = words.outcome(thread, thread.state === "failed" && card.questionId);
  if (thread.state === "failed" && thread.decided.length) {
    card.addButton("Retry", () => card.answer(thread.decided.at(-1).decision)).className = "primary";
  }
  if (thread.state === "failed" || thread.reason === "breakpoint") {
    card.addButton("Cancel", () => card.cancel([]));
  }
  return card.element;
}

class Card {
  constructor(threadId, questionId, time) {
    this.path = `threads/${threadId}`;
    this.questionId = questionId;
    this.element = document.getElementById("card").content.firstElementChild.cloneNode(true);
    this.title = this.element.querySelector("h3");
    this.note = this.element.querySelector(".note");
    this.buttons = this.element.querySelector(".buttons");
    this.element.querySelector("time").dateTime = time;
  }

  addButton(label, action) {
    const button = this.buttons.appendChild(document.createElement("button"));
    button.textContent = label;
    button.onclick = (click) => {
      const isSecondOfDoubleClick = click.detail > 1;
      if (!isSecondOfDoubleClick && !isDisabled(button) && reviewer.reportValidity()) action();
    };
    return button;
  }

  // The same answer again retries a failed payment, under the same idempotency key.
  answer(decision) {
    return this.send("answers", { id: this.questionId, decisions: [decision] });
  }

  cancel(ids) {
    return this.send("cancel", { ids });
  }

  async send(route, body) {
    const buttons = [...this.buttons.children];
    const enabled = buttons.filter((button) => !isDisabled(button));
    const by = reviewer.value.trim();
    buttons.forEach((button) => disable(button, true));
    this.show("plain", "Working…");
    try {
      const reply = await post(`${this.path}/${route}`, { ...body, by });
      const thread = await get(this.path);
      const refusal = route === "cancel" ? whyNotCancelled(reply, thread, by) : whyRefused(reply);
      this.showOutcome(thread, refusal);
      if (reply.reason === "busy") enabled.forEach((button) => disable(button, false));
    } catch {
      this.show("bad", words.UNREACHABLE);
      enabled.forEach((button) => disable(button, false));
    }
    this.element.dispatchEvent(new Event("decided", { bubbles: true }));
  }

  showOutcome(thread, refusal) {
    const text = words.outcome(thread, this.questionId);
    const decided = thread.decided.find(({ id }) => id === this.questionId);
    if (refusal) this.show("bad", `${refusal} ${text}`);
    else if (thread.state === "failed") this.show("bad", text);
    else if (decided) this.show(decided.paid ? "good" : "plain", text);
    else if (thread.reason === "cancelled") this.show("plain", text);
    else this.show("bad", `${words.REFUSED.question_changed} ${text}`);

    if (thread.state === "failed" && decided?.decision === "approve") {
      const button = this.buttons.firstElementChild;
      button.style.width = `${button.getBoundingClientRect().width}px`;
      button.textContent = "Retry";
      disable(button, false);
    }
  }

  show(tone, text) {
    this.element.dataset.tone = tone;
    this.note.textContent = text; // a model wrote some of this, so it never goes in as HTML
  }
}

function whyRefused(reply) {
  if (!reply.detail || reply.status === 500) return null; // the outcome tells of a failed run
  return words.REFUSED[reply.reason] ?? "The desk refused that, so nothing was changed.";
}

function whyNotCancelled(reply, thread, by) {
  return whyRefused(reply) ?? (thread.cancelled_by === by ? null : words.REFUSED.conflict);
}
