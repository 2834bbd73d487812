"""The status and the answers of one thread, from the inner saver."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._core.audit import AnswerRecord, Trail
from .._core.threads import ThreadStatus, thread_status
from .._langgraph.names import CONF
from .._locks.choose import Locks


def head_config(thread: object) -> RunnableConfig:
    """The config of a thread's last top-level checkpoint, from its id or any config of it."""
    keys = thread.get(CONF) or {} if isinstance(thread, Mapping) else {"thread_id": thread}
    if keys.get("thread_id") is None:
        raise TypeError("Pass a thread id, or a config with config['configurable']['thread_id'].")
    keys = {key: value for key, value in keys.items() if key != "checkpoint_id"}
    return {CONF: {**keys, "thread_id": str(keys["thread_id"]), "checkpoint_ns": ""}}


def status_of(saved: CheckpointTuple | None, config: RunnableConfig) -> ThreadStatus:
    if saved is None:
        raise _unknown(config)
    return thread_status(saved)


def status(inner: io.Saver, locks: Locks | None, config: RunnableConfig) -> io.Steps[ThreadStatus]:
    stored = status_of((yield from io.get(inner, config)), config)
    return (yield from with_reason(inner, locks, config, stored))


def with_reason(
    inner: io.Saver, locks: Locks | None, config: RunnableConfig, status: ThreadStatus
) -> io.Steps[ThreadStatus]:
    """Add what the lock shows to what the store has shown."""
    while locks and (held := (yield from locks.is_held(status.thread_id))) is not None:
        if held:
            return dataclasses.replace(status, reason="running")
        if status.reason != "unknown":
            break
        # Its run may have ended in good order between the read and the look at the lock.
        before, saved = status, (yield from io.get(inner, config))
        status = thread_status(saved) if saved else before
        if (status.cursor, status.reason) == (before.cursor, "unknown"):
            return dataclasses.replace(status, reason="stopped")
    return status


def answers(inner: io.Saver, config: RunnableConfig) -> io.Steps[list[AnswerRecord]]:
    trail = Trail()
    yield from io.scan(inner, config, trail.add)
    if trail.is_empty:
        raise _unknown(config)
    return trail.records()


def _unknown(config: RunnableConfig) -> LookupError:
    thread_id = config[CONF]["thread_id"]
    return LookupError(f"Thread {thread_id!r} has no checkpoint. Check the id and the database.")
