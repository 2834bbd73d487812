"""The questions and answers of LangChain's `HumanInTheLoopMiddleware`. Everything here is pure.

The middleware has two modes. In *batched* mode a node of its own asks one question about all the
calls of a model's message, and the tools run in a later step:

    question   {"action_requests": [{"name": "wire", "args": {...}}, ...], "review_configs": [...]}
    answer     {"decisions": [{"type": "reject"}, ...]}

In *per-call* mode the task that runs a call asks about that call:

    question   {"type": "tool_approval", "tool_call_id": "c1", "name": "wire", "args": {...}}
    answer     {"type": "reject"}
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall

from .._format.digest import same
from .._format.records import Answer, short_hash

Action = Mapping[str, Any]
"""A tool's `name` and its `args`, as a call, a question or an edit has them."""
Decision = Mapping[str, Any]

_LONGEST_KEY = 255  # what payment APIs such as Stripe's take


def action_requests(question: Any) -> Sequence[Action]:
    """The calls that a batched question is about. Empty for any other question."""
    is_batched = isinstance(question, Mapping) and "review_configs" in question
    return question.get("action_requests", ()) if is_batched else ()


def is_per_call(question: Any) -> bool:
    return isinstance(question, Mapping) and question.get("type") == "tool_approval"


def is_review(question: Any) -> bool:
    return is_per_call(question) or bool(action_requests(question))


def is_batched_answer(record: Answer) -> bool:
    return any(map(action_requests, record.question))


def decisions_in(answer: Any) -> list[Decision]:
    """Empty if the answer has the shape of neither mode."""
    found = answer.get("decisions", [answer]) if isinstance(answer, Mapping) else None
    is_valid = isinstance(found, list) and all(
        isinstance(d, Mapping) and "type" in d for d in found
    )
    return found if found and is_valid else []


def approves_all(answer: Any) -> bool:
    return {decision["type"] for decision in decisions_in(answer)} == {"approve"}


def is_same_action(first: Action | ToolCall, second: Action | ToolCall | None) -> bool:
    if not isinstance(second, Mapping):
        return False
    return first["name"] == second.get("name") and same(first["args"], second.get("args"))


def is_about(per_call_question: Action, call: ToolCall) -> bool:
    return (per_call_question["tool_call_id"], per_call_question["name"]) == (
        call["id"],
        call["name"],
    )


def last_from_model(messages: Any) -> AIMessage | None:
    latest_first = reversed(messages) if isinstance(messages, list) else ()
    return next((message for message in latest_first if isinstance(message, AIMessage)), None)


def decision_on(record: Answer, message: AIMessage, call: ToolCall) -> Decision | None:
    """What a batched answer says of one of the message's calls. None if that was not reviewed.

    The question has no call ids, so its actions are paired with the calls in order. Early releases
    of the middleware put a reviewer's edit into the call itself.
    """
    actions = action_requests(record.question[0])
    decisions = decisions_in(record.value)
    if len(actions) != len(decisions):
        return None
    left = list(zip(actions, decisions, strict=True))
    for each in message.tool_calls:
        for index, (action, decision) in enumerate(left):
            if is_same_action(each, action) or is_same_action(each, decision.get("edited_action")):
                if each["id"] == call["id"] and is_same_action(each, call):
                    return decision
                del left[: index + 1]
                break
    return None


def key_of_call(question_key: str, call_id: str | None, repeat: int | None) -> str:
    """A call's idempotency key, which must never change. `repeat` tells calls with one id apart."""
    suffix = "" if repeat is None else f"-{repeat}"
    key = f"{question_key}-{call_id}{suffix}"
    return key if len(key) <= _LONGEST_KEY else f"{question_key}-{short_hash(str(call_id))}{suffix}"


def allowed_by_schema(schema: Any) -> list[str]:
    """The types of decision in the `response_schema` of a per-call question."""
    if not isinstance(schema, Mapping):
        return []
    if union := schema.get("discriminator"):
        return list(union["mapping"])
    return [schema["properties"]["type"]["const"]]


def newest(records: Iterable[Answer]) -> Answer | None:
    return max(records, key=lambda record: record.resume_no, default=None)
