"""`get_answer`, and the context variable from which it reads.

The last answer is kept in a context variable and not on the task, because the parallel calls of a
`ToolNode` share one task, and each call must see its own answer. A subgraph or a `@task` inherits
its caller's context, so the variable also says which task the answer was for.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from langgraph.config import get_config

from .._names import CONF, CONFIG_KEY_RUN
from .._store.answer_log import AnswerRecord
from .._store.keys import key_without_record


class _LastAnswer(NamedTuple):
    ns: str
    """The namespace of the task that received the answer."""
    make_record: Callable[[], AnswerRecord]


_last_answer: ContextVar[_LastAnswer | None] = ContextVar("last_answer", default=None)


def get_answer() -> AnswerRecord:
    """The record of the answer that `interrupt()` has just returned in this node, `@task` or tool.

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
            "needs it."
        )
    return last.make_record()


def set_last_answer(ns: str, make_record: Callable[[], AnswerRecord]) -> None:
    """Call this from within `interrupt()`, so that the variable is set in the caller's context."""
    _last_answer.set(_LastAnswer(ns, make_record))


def without_record(thread_id: str, ns: str, position: int, answer: Any) -> AnswerRecord:
    """What is known of an answer that was not accepted through a `StatusSaver`."""
    key = key_without_record(thread_id, ns, position)
    return AnswerRecord(
        id=None, question=None, answer=answer, by=None, at=None, outcome="used", key=key
    )
