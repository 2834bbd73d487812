"""Whether a thread has approved work left, which new input would drop.

Suppose that Ann approves a payment, and the worker dies between the nodes `approve` and `pay`:

    checkpoint 1   the input
    checkpoint 2   next: approve     has Ann's answer
    checkpoint 3   next: pay         the latest

No question is open, so nothing at checkpoint 3 shows that `pay` was approved. To find that out, we
walk back until a checkpoint either has an answer, or shows that the run began or rested there.
"""

from __future__ import annotations

from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.constants import START

from .._format.pending_writes import PendingWrites
from .._format.step import Step, scheduled, shows_triggers, was_resumed_since_input


def has_unfinished_answer(saved: CheckpointTuple) -> bool | None:
    """What one checkpoint shows, walking back from the latest. None means: ask its parent."""
    step = Step(saved)
    if step.at_breakpoint or (step.given_up and not step.answers) or not step.has_work_to_run:
        return False
    if _took_an_answer(step):
        return True
    # A finished thread can be started again by new input, or by a Command with a `goto`.
    had_finished = shows_triggers(saved.checkpoint) and not any(scheduled(saved.checkpoint, ()))
    source = saved.metadata.get("source")
    if had_finished or source == "input":
        return False
    shows_resumes = source == "loop" and START in saved.checkpoint["channel_versions"]
    return False if shows_resumes and not was_resumed_since_input(saved.checkpoint) else None


def _took_an_answer(step: PendingWrites) -> bool:
    on_record = any(answer.is_active or answer.was_used for answer in step.answers.values())
    return on_record or any(step.resume_values.values())  # an unwrapped saver has only the latter


def only_model_call_is_left(latest: CheckpointTuple, answered: Checkpoint, messages: Any) -> bool:
    """Whether an agent's approved tool calls have their results, and only its model is next.

    That a pending node has run before proves too little: a supervisor may still have to route to
    the payment. So the results must be in `messages`, and must have come after the answer.

    Args:
        answered: The checkpoint at which the answer was given.
        messages: The latest value of the state key `messages`.
    """
    step = Step(latest)
    versions = latest.checkpoint["channel_versions"]
    has_new_messages = versions.get("messages") != answered["channel_versions"].get("messages")
    if step.answers or not (has_new_messages and _ends_with_all_results(messages)):
        return False
    ran_last = _ran_last(answered)
    return all(calls_the_model(name) or name in ran_last for name in step.next_nodes)


def may_follow_a_review(saved: CheckpointTuple) -> bool:
    """Whether a middleware has just run after an agent's model, and the tools are still to come."""
    checkpoint = saved.checkpoint
    if not was_resumed_since_input(checkpoint):
        return False
    next_nodes = [task.name for task in scheduled(checkpoint, ())]
    if not next_nodes or any(map(calls_the_model, next_nodes)):
        return False
    return any(node.endswith(".after_model") for node in _ran_last(checkpoint))


def would_lose_a_result(step: PendingWrites) -> bool:
    """Whether the step has had an answer, and has output that no checkpoint holds yet."""
    return _took_an_answer(step) and any(map(step.finished, step.output))


def calls_the_model(node: str) -> bool:
    """Whether `create_agent` or `create_react_agent` begins a call of its model with this node."""
    return node in ("model", "agent", "pre_model_hook") or node.endswith(".before_model")


def _ends_with_all_results(messages: Any) -> bool:
    results = set()
    for message in reversed(messages if isinstance(messages, list) else []):
        if not isinstance(message, ToolMessage):
            calls = message.tool_calls if isinstance(message, AIMessage) else []
            return bool(calls) and all(call["id"] in results for call in calls)
        results.add(message.tool_call_id)
    return False


def _ran_last(checkpoint: Checkpoint) -> list[str]:
    """The nodes of the step before a checkpoint. Before a tool call, that is the model's node."""
    newest = {
        node: max(seen.values())
        for node, seen in checkpoint["versions_seen"].items()
        if seen and not node.startswith("__")
    }
    return [node for node, version in newest.items() if version == max(newest.values())]
