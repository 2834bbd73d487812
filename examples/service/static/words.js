// The sentences that the page shows.

const money = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2 });
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

export const UNREACHABLE = "The desk did not reply. It is safe to try again.";

export const bill = ({ amount, to }) => `${money.format(amount)} to ${to}`;

export function age(time) {
  const minutes = Math.floor((Date.now() - new Date(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return relative.format(-minutes, "minute");
  if (minutes < 48 * 60) return relative.format(-Math.floor(minutes / 60), "hour");
  return relative.format(-Math.floor(minutes / (24 * 60)), "day");
}

export function event(event) {
  if (event.kind === "asked") return `Requested: ${bill(event)}`;
  if (event.kind === "closed") return `Withdrawn: ${bill(event)}`;
  const verb = { approve: "approved", reject: "rejected" }[event.decision] ?? "cancelled";
  return `${event.by ?? "Someone"} ${verb} ${bill(event)}`;
}

export function decision(decided) {
  if (decided.decision === "reject") return `${decided.by} rejected ${bill(decided)}.`;
  return `${decided.by} approved ${bill(decided)}: ${decided.paid ? "paid" : "not paid"}.`;
}

// What has become of a request. The line about the question `firstId` comes first.
export function outcome(thread, firstId) {
  const first = thread.decided.filter(({ id }) => id === firstId).map(decision);
  const others = thread.decided.filter(({ id }) => id !== firstId).map(decision);
  const lines = [...first, ...whatIsLeft(thread)];
  return (firstId ? [...lines, ...others] : [...others, ...lines]).join("\n");
}

function whatIsLeft(thread) {
  const left = thread.undecided.map(bill).join("; ");
  if (thread.reason === "cancelled") {
    const who = thread.cancelled_by ?? "Someone";
    return [left ? `${who} cancelled ${left}: not paid.` : `${who} cancelled the request.`];
  }
  if (thread.state === "waiting") return [`Waiting for approval: ${left}.`];
  if (thread.reason === "running") return ["The desk is working on this request."];
  if (thread.state === "failed") return ["The bank did not confirm. A retry cannot pay twice."];
  if (thread.reason === "breakpoint") return ["The request was stopped by an update. Cancel it."];
  if (thread.state === "pending") return ["The request was interrupted, and will continue."];
  return thread.decided.length ? [] : ["No payment was requested."];
}

export const REFUSED = {
  repeat: "Already decided.",
  conflict: "Too late, so nothing was changed.",
  cancelled: "Too late, so nothing was changed.",
  question_changed: "This bill has changed, so your decision was not used.",
  busy: "The request is busy, so nothing was changed. Try again.",
};
