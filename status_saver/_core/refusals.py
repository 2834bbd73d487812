"""Each refusal's reason, and what it tells the caller after the name of the thread."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from .._errors import Reason


class Refuse(NamedTuple):
    reason: Reason
    problem: str


_NONE = "graph.invoke(None, config)"
_BY_ID = "Command(resume={id: answer})"
_FORK = "fork from an earlier checkpoint to be asked again"

NO_ANSWER = Refuse(
    "unclear",
    f"was sent Command(resume=None), which carries no answer. To answer None, send "
    f"Command(resume={{id: None}}); to go on without an answer, call {_NONE}.",
)
EMPTY = Refuse(
    "unclear",
    "was sent Command(resume={}), which could be an empty answer or no answers at all. To answer "
    "with an empty dict, send Command(resume={id: {}}).",
)
MIXED = Refuse(
    "unclear", f"was sent a dict that mixes a question's id with other keys. Send {_BY_ID}."
)
# Apps and LangGraph's own tests look for the words of its error for this case.
SEVERAL = Refuse(
    "several_open",
    f"was sent an answer without an id. When there are multiple pending interrupts, you must "
    f"specify the interrupt id when resuming. Send {_BY_ID}.",
)
RUNNING = Refuse(
    "repeat", "is already being run with this answer. There is no need to send it again."
)
REPEAT = Refuse("repeat", "was given this answer already. There is no need to send it again.")
CONFLICT = Refuse("conflict", "was already given a different answer to that question.")
IN_USE = Refuse(
    "conflict",
    f"took a different answer, and work may rest on it. Go on with that answer with {_NONE}, or "
    f"{_FORK}.",
)
REPLAYED = Refuse(
    "conflict",
    f"has moved past this checkpoint, and its subgraph would not ask again. Have it ask with "
    f"{_NONE} from the checkpoint before, or resume from the subgraph's own checkpoint.",
)
REMOVED = Refuse(
    "question_changed",
    "was asked that question by a node that its graph no longer has. Give the node its old name "
    "again, or send the answer with Command(goto=new_name, resume=...).",
)
RESTARTED = Refuse(
    "question_changed",
    f"was edited with update_state, so its task starts again and may not ask what this answer is "
    f"for. Have it ask again with {_NONE}.",
)
CHANGED = Refuse(
    "question_changed",
    "no longer asks the question that this answer was for. Read its state again before you answer.",
)
UNKNOWN_ID = Refuse(
    "unknown_id",
    f"has no open question under the id given, and has not had one lately. Answer an open id, or "
    f"go on without an answer with {_NONE}.",
)
NO_QUESTION = Refuse("no_question", "has no question to answer.")
NO_THREAD = Refuse(
    "unknown_thread", "does not exist, so it has no question to answer. Check the thread id."
)
# Only `Delivery` can find this out, as the task starts.
UNCLEAR_BARE = Refuse(
    "conflict",
    f"failed with an answer while it was not wrapped, and the store does not show whether this one "
    f"corrects it or is for the next question. Go on with the old answer with {_NONE}, or {_FORK}.",
)
ID_REQUIRED = Refuse("id_required", f"was sent an answer without an id. Send {_BY_ID}.")
CANCELLED = Refuse("cancelled", "was cancelled while that question was open.")
LOST = Refuse(
    "question_changed",
    f"was given an answer that its task did not take, as the task no longer asks that question. "
    f"The run was stopped before its next step. Go on without the answer with {_NONE}, or end the "
    f"thread with saver.cancel(thread).",
)
NEW_INPUT = Refuse(
    "new_input",
    f"is waiting for an answer, and new input would drop its question. Answer with {_BY_ID}, or "
    f"call saver.cancel(thread) first.",
)
_NO_SUCH_CHECKPOINT = (
    "has no checkpoint with the checkpoint_id in this config, so LangGraph would start the thread "
    "afresh and drop its question. Leave checkpoint_id out, or take one from get_state_history."
)
INPUT_NOWHERE = Refuse("new_input", _NO_SUCH_CHECKPOINT)
EDIT_NOWHERE = Refuse("edit", _NO_SUCH_CHECKPOINT)
ORPHAN = Refuse(
    "question_changed",
    "has a question of a node that its graph no longer has, and to go on would drop it. Give the "
    "node its old name again, send Command(goto=new_name), or call saver.cancel(thread).",
)
IN_SUBGRAPH = Refuse(
    "edit",
    "has a subgraph with its own copy of a value that this update changes, so it would miss the "
    "update. Edit the subgraph with update_state(graph.get_state(config).tasks[n].state, values).",
)
IN_SEND = Refuse(
    "edit",
    "has a pending Send that holds a value which this update changes, so it would miss the update. "
    "Put the change into the answer, or have the Sends made anew with update_state(config, values, "
    "as_node=sender).",
)
HIDDEN = Refuse(
    "edit",
    "has a write in its paused step that would overwrite this update. Make the change once the "
    "step has ended.",
)
CANNOT_CARRY = Refuse(
    "edit",
    "cannot keep its pause through update_state: a subgraph, a @task or an error handler has begun "
    "and would run again, an earlier answer is stored without its question, or, before LangGraph "
    "1.2.9, a DeltaChannel is written. Send the change with Command(update=...), or edit a "
    "subgraph through its own config.",
)


def not_cancelled(fates: Collection[str | None]) -> Refuse:
    """Why `cancel` is refused, given what became of those of its ids that are not open."""
    reasons: dict[str | None, Reason] = {"answered": "conflict", "unused": "conflict"}
    reasons |= {"dropped": "question_changed", "cancelled": "cancelled", None: "unknown_id"}
    reason = next(reason for fate, reason in reasons.items() if fate in fates)
    return Refuse(reason, "was not cancelled, because one of those questions is not open.")
