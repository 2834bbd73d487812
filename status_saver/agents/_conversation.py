"""An agent's messages and questions, as `send_message` needs to read them. This is pure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    InvalidToolCall,
    RemoveMessage,
    ToolCall,
    ToolMessage,
)
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from .._resume.reviews import action_requests

Call = ToolCall | InvalidToolCall

_REJECT = {"type": "reject", "message": "The user sent a new message instead of approving this."}
_CLOSED = (
    "This call ended without a result. If it had started, it may have taken effect, so check "
    "before you repeat it."
)


def rejection_of_review(question: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if the question shows that the app does not allow that decision."""
    if not action_requests(question):
        return dict(_REJECT)
    if all("reject" in review["allowed_decisions"] for review in question["review_configs"]):
        return {"decisions": [dict(_REJECT) for _ in action_requests(question)]}
    return None


def lacks_replies(messages: Sequence[Any]) -> bool:
    """Whether one of the model's last calls has no reply."""
    replied_to = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return any(call["id"] not in replied_to for call in message.tool_calls)
        replied_to.add(getattr(message, "tool_call_id", None))
    return False


def closing_reply(call: Call, results_so_far: Sequence[ToolMessage]) -> ToolMessage:
    """`results_so_far` are those of the tools that a subagent has run for this call."""
    lines = [f"{result.name} has returned: {result.content}" for result in results_so_far]
    text = "\n".join([_CLOSED, *lines])
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


def repairs(messages: Sequence[Any], reply_to: Callable[[Call], ToolMessage]) -> list[BaseMessage]:
    """The update after which each tool call is followed by its reply, as a model's API demands."""
    repaired = _with_replies(messages, reply_to)
    if all(old is new for old, new in zip(messages, repaired, strict=False)):
        return repaired[len(messages) :]
    if not all(getattr(message, "id", None) for message in messages):
        return []  # `add_messages` gives ids, so this reducer can only append
    return [RemoveMessage(REMOVE_ALL_MESSAGES), *repaired]


def _with_replies(messages: Sequence[Any], reply_to: Callable[[Call], ToolMessage]) -> list[Any]:
    turns: list[list[Any]] = [[]]  # each of the later ones begins with a message from the model
    for message in messages:
        if isinstance(message, AIMessage):
            turns.append([])
        turns[-1].append(message)

    repaired = turns[0]
    for from_model, *rest in turns[1:]:
        replies = [message for message in rest if isinstance(message, ToolMessage)]
        replied_to = {reply.tool_call_id for reply in replies}
        calls = (*from_model.tool_calls, *from_model.invalid_tool_calls)
        replies += [reply_to(call) for call in calls if call["id"] and call["id"] not in replied_to]
        others = [message for message in rest if not isinstance(message, ToolMessage)]
        repaired += [from_model, *replies, *others]
    return repaired
