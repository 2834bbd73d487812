"""Makes a person's decision bind its tool call, behind LangChain's `HumanInTheLoopMiddleware`.

Two things can come between a decision and its call:

1. The middleware's rules change, so that the resumed task no longer asks. `TaskReview` keeps the
   task's stored questions under review. See `_langgraph/agents.py`.
2. In batched mode, the call runs in a later step than the question, perhaps in a later run.
   `Reviews` finds the answer there, by the id of the model's message, which is in the record.
   That gives the tool its `get_answer()`. It is also the last defence: a call about to run
   against its decision, as when a deploy has removed the middleware, is stopped or corrected.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.types import Interrupt

from .._format.answers import AnswerRecord, as_record, keyed_answers
from .._format.records import Answer
from .._langgraph.agents import Middleware, reviewer_for
from .._resume import reviews
from .._resume.reviews import Decision

_ANY_DECISION = ("approve", "edit", "reject", "respond")


class Reviewed(NamedTuple):
    """A call's batched review."""

    decision: Decision
    record: AnswerRecord


class Reviews:
    """The batched answers that one graph's tool calls may have had."""

    def __init__(
        self,
        thread_id: str,
        records: Callable[[], Iterable[Answer]],
        root_task: str | None,
        loaded_message: AIMessage | None,
    ) -> None:
        """
        Args:
            root_task: For a subgraph: the top-level task above it.
            loaded_message: The model's last message when the graph started. An answer that 0.4.0
                took names no message, and can only be about this one.
        """
        self._thread_id = thread_id
        self._records = records
        self._root_task = root_task
        self._loaded_id = loaded_message.id if loaded_message else None

    def of(self, call: ToolCall, message: AIMessage, send_index: int | None) -> Reviewed | None:
        records = (r for r in self._records() if self._is_for(r, message))
        for record in sorted(records, key=lambda record: -record.resume_no):
            if decision := reviews.decision_on(record, message, call):
                *_, keyed = keyed_answers(self._thread_id, record)
                shares_its_id = sum(each["id"] == call["id"] for each in message.tool_calls) > 1
                key = reviews.key_of_call(
                    keyed.key, call["id"], send_index if shares_its_id else None
                )
                return Reviewed(decision, dataclasses.replace(as_record(keyed), key=key))
        return None

    def _is_for(self, record: Answer, message: AIMessage) -> bool:
        if not reviews.is_batched_answer(record):
            return False
        if record.message is not None:
            return record.message == message.id
        return message.id == self._loaded_id and self._root_task in (None, record.root_task)


class TaskReview:
    """The review questions that a resumed task must ask again, and their answers so far."""

    def __init__(self, questions: Sequence[Interrupt], records: Sequence[Answer]) -> None:
        """Both have the newest first."""
        self._questions = questions
        self._records = records
        self._asked: list[Any] = []
        self._stand_ins: dict[str | None, Middleware] = {}  # by call id

    @property
    def batched_questions(self) -> list[Any]:
        return [q.value for q in self._questions if reviews.action_requests(q.value)]

    def on_ask(self, question: Any) -> None:
        self._asked.append(question)

    def pop_has_asked(self) -> bool:
        asked, self._asked = self._asked, []
        return bool(asked)

    def stand_in_for(self, call: ToolCall) -> Middleware | None:
        """A middleware that asks the call's per-call question, if the agent's own has not."""
        has_asked = any(_is_per_call_about(question, call["id"]) for question in self._asked)
        stored = next((q for q in self._questions if _is_own_question(q.value, call)), None)
        if stored and not has_asked:
            allowed = reviews.allowed_by_schema(getattr(stored, "response_schema", None))
            self._stand_ins[call["id"]] = reviewer_for(stored.value, allowed or _ANY_DECISION)
        return self._stand_ins.get(call["id"])

    def decision_on(self, call: ToolCall) -> Decision | None:
        """The newest per-call decision on the call."""
        own = (r for r in self._records if r.was_used and _is_own_question(r.question[0], call))
        return next((decision for r in own for decision in reviews.decisions_in(r.value)), None)


def _is_per_call_about(question: Any, call_id: str | None) -> bool:
    return reviews.is_per_call(question) and question["tool_call_id"] == call_id


def _is_own_question(question: Any, call: ToolCall) -> bool:
    return reviews.is_per_call(question) and reviews.is_about(question, call)


class LastDefence:
    """Stands where a middleware would, around a call that is about to run against its decision."""

    def __init__(self, decision: Decision) -> None:
        self._decision = decision

    @classmethod
    def if_needed(cls, decision: Decision, made: ToolCall, now: ToolCall) -> LastDefence | None:
        """`made` is the call as the model made it, and `now` as the middleware has passed it on."""
        edit_is_lost = decision["type"] == "edit" and reviews.is_same_action(now, made)
        return cls(decision) if edit_is_lost or decision["type"] in ("reject", "respond") else None

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        edited = self._edited(request)
        return handler(edited) if edited else self._reply(request.tool_call)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        edited = self._edited(request)
        return await handler(edited) if edited else self._reply(request.tool_call)

    def _edited(self, request: Any) -> Any:
        action = self._decision.get("edited_action") if self._decision["type"] == "edit" else None
        if not action or action["name"] != request.tool_call["name"]:
            return None
        return dataclasses.replace(request, tool_call={**request.tool_call, "args": action["args"]})

    def _reply(self, call: ToolCall) -> ToolMessage:
        is_response = self._decision["type"] == "respond"
        text = self._decision.get("message") or "A reviewer has turned this call down."
        return ToolMessage(
            text if is_response else f"The call was not run. {text}",
            name=call["name"],
            tool_call_id=call["id"],
            status="success" if is_response else "error",
        )
