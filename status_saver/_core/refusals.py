"""Each refusal's reason, and what it tells the caller after the name of the thread."""

from __future__ import annotations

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
