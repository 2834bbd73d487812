"""The reason and the text of each refusal. The text follows "Thread 'order-7' " in the error."""

from __future__ import annotations

from typing import NamedTuple

from .._errors import Reason


class Refuse(NamedTuple):
    reason: Reason
    problem: str


_CONTINUE = "graph.invoke(None, config)"
_BY_ID = "Command(resume={id: answer})"
_FOR_AGENTS = "In a chat with an agent, use status_saver.agents.send_message."
_FORK = "fork from an earlier checkpoint to be asked again"

# The answer is unclear.

NO_ANSWER = Refuse(
    "unclear",
    f"was sent an empty Command, with no answer, update or goto. To answer None, send "
    f"Command(resume={{id: None}}). To continue without an answer, call {_CONTINUE}.",
)
EMPTY_DICT = Refuse(
    "unclear",
    "was sent Command(resume={}), which could be an empty answer or no answers at all. To answer "
    "with an empty dict, send Command(resume={id: {}}).",
)
MIXED_KEYS = Refuse(
    "unclear", f"was sent a dict that mixes a question's id with other keys. Send {_BY_ID}."
)
# The second sentence is what LangGraph raises in this case. Apps and its own tests look for it.
SEVERAL_OPEN = Refuse(
    "several_open",
    f"was sent an answer without an id. When there are multiple pending interrupts, you must "
    f"specify the interrupt id when resuming. Send {_BY_ID}.",
)
ID_REQUIRED = Refuse(
    "id_required",
    f"was sent an answer without an id, and its saver has require_ids=True. Send {_BY_ID}.",
)
MAY_BE_FOR_EARLIER = Refuse(
    "id_required",
    f"was sent an answer without an id, which may be meant for an earlier question. Send {_BY_ID}, "
    f"with the id of the question that was shown: result['__interrupt__'][0].id. If no question "
    f"is open, call {_CONTINUE} to be asked. An app that cannot send ids may pass "
    f"require_ids=False, but a repeated click then answers the next question.",
)

# The question has an answer already.

RUNNING = Refuse(
    "repeat",
    f"is already being run with this answer. There is no need to send it again. If you know that "
    f"its worker has died, call {_CONTINUE}.",
)
REPEAT = Refuse("repeat", "was given this answer already. There is no need to send it again.")
WORK_OF_ANOTHER_ANSWER = Refuse(
    "repeat",
    "was given this answer already. The work that is left follows from another answer, so nothing "
    "was run. Read the thread's status and its answers again.",
)
REPLAYED = Refuse(
    "repeat",
    f"was given this answer already at the checkpoint that the config names, and a replay would "
    f"repeat the approved work. Leave checkpoint_id out. To replay on purpose, call {_CONTINUE} at "
    f"that checkpoint and answer again, or pass protect_answers=False.",
)
CONFLICT = Refuse(
    "conflict",
    "was already given a different answer to that question, so yours was not taken. "
    "saver.list_answers(thread) shows who answered what.",
)
ANOTHERS_ANSWER = Refuse(
    "conflict",
    "has a different answer from another reviewer, so yours was not taken. Its node failed, and "
    "may have acted on that answer first. Read the answer with saver.list_answers(thread), and "
    "find out what the node has done. To replace the answer after that, put its reviewer's name "
    "into config['metadata']['takes_over_from'].",
)
IN_USE = Refuse(
    "conflict",
    "has already acted on a different answer, so yours was not taken. Read that answer with "
    "saver.list_answers(thread). If it must not be carried out any further, call "
    "saver.cancel(thread, ids=[its key]).",
)
NOT_REPLAYED = Refuse(
    "conflict",
    f"has moved past this checkpoint, and a replay would not ask the subgraph's question again. "
    f"To be asked again, call {_CONTINUE} at the checkpoint before this one, or resume from the "
    f"subgraph's own checkpoint.",
)
AMBIGUOUS_AFTER_UNWRAPPED_FAILURE = Refuse(
    "conflict",
    f"failed after an answer while its saver was not wrapped. The store does not show whether the "
    f"new answer corrects that answer or is for the next question, so it was not taken. Find out "
    f"what the node has done. Then {_FORK}, or call saver.cancel(thread).",
)

# The question is gone.

NODE_REMOVED = Refuse(
    "question_changed",
    "was asked that question by a node that its graph no longer has. Give the node its old name "
    "again, or move the question with saver.rename_node(graph, thread, old, new).",
)
WOULD_DROP_QUESTION = Refuse(
    "question_changed",
    "has a question from a node that its graph no longer has, and continuing would drop that "
    "question. Give the node its old name again, move the question with "
    "saver.rename_node(graph, thread, old, new), or call saver.cancel(thread).",
)
CANNOT_RENAME = Refuse(
    "edit",
    "cannot be moved to a renamed node, because a subgraph, a @task or an error handler has "
    "started in its step, or an earlier answer is stored without its question. Keep the old name "
    "until the thread has finished that step.",
)
RESTARTED = Refuse(
    "question_changed",
    f"was edited with update_state, so the task starts again and may ask a different question "
    f"first. Call {_CONTINUE} to be asked again.",
)
CHANGED = Refuse(
    "question_changed",
    "no longer asks the question that this answer was for. Read its state again before you answer.",
)
NEVER_CONSUMED = Refuse(
    "question_changed",
    f"was given an answer that its task did not take, because the task no longer asks that "
    f"question. The run was stopped before its next step. To end the thread, call "
    f"saver.cancel(thread). {_CONTINUE} would continue as if nobody had answered, even after a "
    f"rejection. If the question is no approval, pass match_questions a function that returns None "
    f"for it.",
)
UNUSED = Refuse(
    "question_changed",
    "no longer asks that question: its task finished without taking the answer. Read the thread's "
    "status before you continue or cancel it.",
)
CANCELLED = Refuse("cancelled", "was cancelled while that question was open.")
UNKNOWN_ID = Refuse(
    "unknown_id",
    "has no open question with this id, and has not had one recently. Check the thread id, and "
    "answer one of the open ids.",
)
NO_QUESTION = Refuse("no_question", "has no question to answer. Read its status again.")
FAILED_BEFORE_ASKING = Refuse(
    "no_question", f"failed before it asked a question. Call {_CONTINUE} to run it again."
)
NO_THREAD = Refuse(
    "unknown_thread", "does not exist, so it has no question to answer. Check the thread id."
)

# `protect_pauses` keeps the pause.

NEW_INPUT = Refuse(
    "new_input",
    f"is waiting for an answer, and new input would drop its question. First answer with {_BY_ID}. "
    f"{_FOR_AGENTS} In other graphs, saver.cancel(thread) also ends the question. To let new input "
    f"withdraw questions, pass protect_pauses=False.",
)
_NO_SUCH_CHECKPOINT = (
    "has no checkpoint with the checkpoint_id in this config, so LangGraph would start the thread "
    "afresh and drop its question. Leave checkpoint_id out, or take one from get_state_history."
)
INPUT_AT_UNKNOWN_CHECKPOINT = Refuse("new_input", _NO_SUCH_CHECKPOINT)
EDIT_AT_UNKNOWN_CHECKPOINT = Refuse("edit", _NO_SUCH_CHECKPOINT)
EDIT_MISSES_SUBGRAPH = Refuse(
    "edit",
    "has a subgraph with its own copy of a value that this update changes, so the subgraph would "
    "miss the update. Edit the subgraph with "
    "update_state(graph.get_state(config).tasks[n].state, values).",
)
EDIT_MISSES_SEND = Refuse(
    "edit",
    "has a pending Send that may depend on a value which this update changes, and the Send's "
    "task would miss the update. Put the change into the answer, or make the Sends again with "
    "update_state(config, values, as_node=sender).",
)
EDIT_CHANGES_ROUTE = Refuse(
    "edit",
    "would go to other tasks after this update than the ones that it has paused in. Those may have "
    "taken an answer or done work already, or it is not clear which node's router should decide. "
    "To withdraw the paused tasks, call saver.cancel(thread), and then update the state. To route "
    "again on purpose, pass as_node.",
)
EDIT_IS_OVERWRITTEN = Refuse(
    "edit",
    "has a write in its paused step that would overwrite this update. Make the change once the "
    "step has ended.",
)
CANNOT_CARRY = Refuse(
    "edit",
    "cannot keep its pause through update_state. That happens if a subgraph, a @task or an error "
    "handler has started and would run again; if an earlier answer is stored without its question; "
    "or, before LangGraph 1.2.9, if the step or the update writes to a DeltaChannel. Send the "
    "change with Command(update=...), or edit a subgraph through its own config. To restart the "
    "step on purpose, pass as_node.",
)

# `protect_answers` keeps approved work.

UNFINISHED = Refuse(
    "unfinished",
    f"has work left from an answer, because its run failed or stopped, and new input would drop "
    f"that work. Finish the work with saver.recover(graph, thread) if the worker died, or with "
    f"{_CONTINUE}. To give the work up, call saver.cancel(thread). {_FOR_AGENTS} To let new "
    f"input drop such work, pass protect_answers=False.",
)

# These show only during the run. So do NEVER_CONSUMED and AMBIGUOUS_AFTER_UNWRAPPED_FAILURE and, in
# a subgraph, NODE_REMOVED and WOULD_DROP_QUESTION.

NOT_DELIVERED_TO_REMOTE = Refuse(
    "question_changed",
    "was sent an answer to a RemoteGraph's question. LangGraph passes no answer to a remote graph, "
    "so that graph got its input again, and has asked again. Let your node catch the remote "
    "graph's GraphInterrupt, ask with interrupt(), and send Command(resume=...) to that graph.",
)
CALLS_WOULD_REPEAT = Refuse(
    "would_repeat",
    "has a node whose function calls a ToolNode with several tool calls. Each resume would run all "
    "of those calls again, even the ones that have finished. Make the ToolNode itself the node, "
    "under the same name, or a step of a pipe: prepare | tool_node. If the calls are safe to "
    "repeat, pass protect_answers=False.",
)


def not_cancelled(reason: Reason) -> Refuse:
    return Refuse(
        reason,
        "was not cancelled, because one of those ids is neither an open question nor the key of "
        "an answer whose work is unfinished. Read the thread's status again.",
    )


def keeps_changing(what_differs: str) -> Refuse:
    return Refuse(
        "question_changed",
        f"asks a different question each time that it is answered, so no answer can be delivered. "
        f"What differs: {what_differs}. Make that value in an earlier node or in a @task, or pass "
        f"match_questions a function that returns only the part that counts. With "
        f"match_questions=False, questions are not compared.",
    )


def needs_id_after_change(what_differs: str) -> Refuse:
    return Refuse(
        "id_required",
        f"has asked a changed question since its last answer. What differs: {what_differs}. If "
        f"that part is new on every run, as a uuid or a time is, pass match_questions a function "
        f"that returns only the part that counts. Otherwise show the new question, and send "
        f"{_BY_ID}, because an answer without an id may be meant for the earlier one.",
    )
