"""`get_answer`, which tells a node what its last call of `interrupt()` has returned.

The last answer is kept in a context variable and not on the task, because the parallel calls of a
`ToolNode` share one task, and each call must see its own answer. A subgraph or a `@task` inherits
its caller's context, so the variable also says which task the answer was for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from langgraph.config import get_config

from .._format.answers import AnswerRecord
from .._names import CONF, CONFIG_KEY_RUN


class LastAnswer(NamedTuple):
    ns: str
    """The namespace of the task that received the answer."""
    record: Callable[[str], AnswerRecord]
    """Makes the record, given the thread id. Most nodes never ask for it."""


current_call: ContextVar[str | None] = ContextVar("call", default=None)
"""The key of the tool call that is running. See `tool_calls.py`."""
last_answer: ContextVar[LastAnswer | None] = ContextVar("last_answer", default=None)


@contextlib.contextmanager
def acting_on(ns: str, record: AnswerRecord | None) -> Iterator[None]:
    """In this block, `get_answer()` gives the task at `ns` a record from an earlier step."""
    token = last_answer.set(LastAnswer(ns, lambda thread_id: record) if record else None)
    try:
        yield
    finally:
        last_answer.reset(token)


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
    last = last_answer.get()
    if last is None or last.ns != keys.get("checkpoint_ns"):
        raise LookupError(
            "get_answer() found no answer, because interrupt() has not returned one in this node, "
            "@task or tool. Call it right after interrupt(), and pass the key on to whatever "
            "needs it. In an agent's tool, only a call that a person has reviewed has an answer."
        )
    return last.record(keys[CONFIG_KEY_RUN].run.thread_id)
