// The sentences that the page shows.

const money = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2 });
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

export const UNREACHABLE = "The desk did not reply. It is safe to try again.";

export const bill = ({ amount, to }) => `${money.format(amount)} to ${to}`;

export const bills = (list) => list.map(bill).join("; ");

// A deploy may add to the description, and the reviewer must see that too.
export const heading = (question) => question.description.replace(question.amount, money.format(question.amount));

export const from = ({ requester }) => `Requested by ${requester ?? "someone"}.`;

export const waiting = ({ later }) => (later.length ? `Cancel also withdraws ${bills(later)}.` : "Waiting for a decision.");

export const stillWorking = (seconds) =>
  `No reply after ${seconds} seconds, so the bank may be slow. You can leave this page: if the payment fails, it is listed under Failed.`;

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

export function action({ kind, by, bills: list, paid }) {
  if (kind === "retried") return `${by} retried the payment of ${bills(list)}`;
  if (kind === "cancelled") return `${by} cancelled ${bills(list)}`;
  if (paid) return `${by} closed the request for ${bills(list)}, which the bank had paid`;
  const bank = paid === false ? "The bank had not paid it" : "Whether the bank paid it is unknown";
  return `${by} gave up the payment of ${bills(list)}. ${bank}`;
}

export function decision(decided) {
  if (decided.decision === "reject") return `${decided.by} rejected ${bill(decided)}.`;
  if (decided.paid === null) return `${decided.by} approved ${bill(decided)}. The bank cannot be reached to say if it paid.`;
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
  const left = bills(thread.undecided);
  if (thread.reason === "cancelled") {
    const who = thread.cancelled_by ?? "Someone";
    return [left ? `${who} cancelled ${left}: not paid.` : `${who} cancelled the request.`];
  }
  if (thread.state === "waiting") return [`Waiting for approval: ${left}.`];
  if (thread.reason === "running") return ["The desk is working on this request."];
  if (thread.state === "failed") return [whatFailed(thread), ...(left ? [`Cancel also withdraws ${left}.`] : [])];
  if (thread.state === "pending") return ["The request was interrupted, and will continue."];
  return thread.decided.length ? [] : ["No payment was requested."];
}

function whatFailed(thread) {
  if (thread.problem === "desk") return "The desk failed. A retry cannot pay twice.";
  if (thread.decided.at(-1)?.paid) return "Only the bank's reply was lost. A retry finishes the request, and cannot pay twice.";
  const cause = { refused: "The bank refused it.", unreachable: "The bank was down.", "no reply": "The bank did not reply." };
  return `${cause[thread.problem]} A retry cannot pay twice.`;
}

export const REFUSED = {
  repeat: "Already decided.",
  stale: "This payment is no longer the one that failed, so nothing was changed.",
  conflict: "Too late, so nothing was changed.",
  cancelled: "Too late, so nothing was changed.",
  question_changed: "This bill has changed, so your decision was not used.",
  not_allowed: "This is your own request, so someone else must approve it.",
  busy: "The request is busy, so nothing was changed. Try again.",
};
