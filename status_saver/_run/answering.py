"""A task's calls of `interrupt()`, and `get_answer`, which tells what the last call returned.

The last answer is kept in a context variable and not on the task, because the parallel calls of a
`ToolNode` share one task, and each call must see its own answer. A subgraph or a `@task` inherits
its caller's context, so the variable also says which task the answer was for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from langgraph.config import get_config

from .._names import CONF, CONFIG_KEY_RUN
from .._resume.delivery import Delivery
from .._resume.task_answers import Reply, Task, TaskAnswers
from .._store.answer_log import AnswerRecord, as_record
from .._store.keys import key_without_record, keyed_answers
from .reviews import TaskReview


class _LastAnswer(NamedTuple):
    ns: str
    """The namespace of the task that received the answer."""
    record: Callable[[str], AnswerRecord]
    """Makes the record, given the thread id. Most nodes never ask for it."""


current_call: ContextVar[str | None] = ContextVar("call", default=None)
"""The key of the tool call that is running. See `tool_calls.py`."""
_last_answer: ContextVar[_LastAnswer | None] = ContextVar("last_answer", default=None)


class TaskListener:
    """Receives one task's calls of `interrupt()`. See `_langgraph/tasks.py`."""

    def __init__(
        self, delivery: Delivery, task: Task, answers: TaskAnswers, review: TaskReview | None
    ) -> None:
        self._review = review
        self._delivery = delivery
        self._task = task
        self._answers = answers

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        if self._review:
            self._review.on_ask(question)
        reply = self._delivery.ask(self._task, position, question, current_call.get())
        return (reply.value,) if reply else ()

    def on_answer(self, position: int, answer: Any) -> bool:
        repeat = self._answers.repeats.get(position)
        reply = repeat or self._answers.calls.get(position)
        if reply is None:  # LangGraph delivered the answer: a node has resumed its own subgraph
            reply = Reply(answer, position)
            self._answers.add(position, reply)
        answer_is_returned(self._delivery, self._task, position, reply)
        return repeat is None

    def on_retry(self) -> None:
        self._answers.start_attempt()


def answer_is_returned(delivery: Delivery, task: Task, position: int, reply: Reply) -> None:
    """Call this from within `interrupt()`, so that the variable is set in the caller's context."""
    if reply.tracked:
        delivery.consumed(reply.tracked)
    _last_answer.set(_LastAnswer(task.ns, functools.partial(_record_of, task.ns, position, reply)))


@contextlib.contextmanager
def acting_on(ns: str, record: AnswerRecord | None) -> Iterator[None]:
    """In this block, `get_answer()` gives the task at `ns` a record from an earlier step."""
    token = _last_answer.set(_LastAnswer(ns, lambda thread_id: record) if record else None)
    try:
        yield
    finally:
        _last_answer.reset(token)


def get_answer() -> AnswerRecord:
    """The record of the answer that `interrupt()` has just returned in this node, `@task` or tool.

    In a tool behind `HumanInTheLoopMiddleware`, it is the record of the call's review.

    Pass the record's `key` to a payment API as the idempotency key. The key stays the same when the
    node runs again after a retry, a crash, an edit or a correction.

        if interrupt(f"Pay {price}?") == "yes":
            answer = get_answer()
            bank.charge(price, idempotency_key=answer.key, approved_by=answer.by)

    Raises:
        LookupError: No answer has been delivered here, or the graph's saver is not wrapped.
    """
    try:
        keys = get_config()[CONF]
    except (RuntimeError, KeyError):
        raise LookupError(
            "get_answer() was called outside a graph. Call it in a node, @task or tool, after "
            "interrupt() has returned."
        ) from None
    if CONFIG_KEY_RUN not in keys:
        raise LookupError(
            "get_answer() needs a graph that was compiled with checkpointer=StatusSaver(inner). "
            "An unwrapped saver keeps no record of answers."
        )
    last = _last_answer.get()
    if last is None or last.ns != keys.get("checkpoint_ns"):
        raise LookupError(
            "get_answer() found no answer, because interrupt() has not returned one in this node, "
            "@task or tool. Call it right after interrupt(), and pass the key on to whatever "
            "needs it. In an agent's tool, only a call that a person has reviewed has an answer."
        )
    return last.record(keys[CONFIG_KEY_RUN].run.thread_id)


def _record_of(ns: str, position: int, reply: Reply, thread_id: str) -> AnswerRecord:
    source = (reply.tracked.record,) * 2 if reply.tracked else reply.source
    if source is None:  # the answer was not accepted through a `StatusSaver`
        key = key_without_record(thread_id, ns, position)
        return AnswerRecord(
            id=None, question=None, answer=reply.value, by=None, at=None, outcome="used", key=key
        )
    record, entry = source
    keyed = next(keyed for keyed in keyed_answers(thread_id, record) if keyed.answer is entry)
    return dataclasses.replace(as_record(keyed), answer=reply.value, outcome="used")
