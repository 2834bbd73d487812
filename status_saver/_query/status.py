"""The status of one thread: what the store shows, and what the thread's lock adds."""

from __future__ import annotations

import dataclasses

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._locks.choose import Locks
from .._reads.through_saver import read_existing
from .._store.thread_status import ThreadStatus, thread_status


def status(inner: io.Saver, locks: Locks | None, config: RunnableConfig) -> io.Op[ThreadStatus]:
    saved = yield from read_existing(inner, config)
    return (yield from with_reason(inner, locks, config, thread_status(saved)))


def with_reason(
    inner: io.Saver,
    locks: Locks | None,
    config: RunnableConfig,
    status: ThreadStatus,
    looked: dict[str, bool | None] | None = None,
) -> io.Op[ThreadStatus]:
    """Set the reason to "running" if a run holds the lock, or turn "unknown" into "stopped".

    `looked` may have the result of a look at the lock, taken after `status` was read.
    """
    while locks:
        if looked and status.thread_id in looked:
            is_held = looked.pop(status.thread_id)
        else:
            is_held = yield from locks.is_held(status.thread_id)
        if is_held:
            return dataclasses.replace(status, reason="running")
        if is_held is None or status.reason != "unknown":
            break
        # A run may have ended normally between our read and our look at the lock, so read again.
        before = status
        saved = yield from io.get(inner, config)
        status = thread_status(saved) if saved else before
        if status.cursor == before.cursor and status.reason == "unknown":
            return dataclasses.replace(status, reason="stopped")
    return status
