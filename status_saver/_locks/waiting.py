"""Waiting for a thread's lock, and doing work other than a run under that lock."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._errors import ThreadBusyError
from .._names import CONF
from .base import Lock
from .choose import Locks
from .lease import LOCK_REPLY_TIMEOUT, LockLease

logger = logging.getLogger("status_saver")

Advice = Literal["try", "not yet", "stop waiting"]

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_GROUP_SECONDS = 0.05  # far less than new input waits for a lock, before it starts without
_QUICK_REPLY_TIMEOUT = 1.0  # for work that can do without the lock


def pauses() -> Iterator[float]:
    """Seconds to sleep between attempts."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def wait_for_lock(
    lease: LockLease,
    timeout: float,
    before_retry: Callable[[float], io.Op[Advice]] | None = None,
    *,
    began: float | None = None,
) -> io.Op[None]:
    """Poll until the lease is taken, or raise `ThreadBusyError` after `timeout` seconds.

    `before_retry` is called with the seconds elapsed, before every attempt but the first. The
    seconds count from `began`, a value of `time.monotonic()`, or else from now.
    """
    start = began or time.monotonic()

    def elapsed() -> float:
        return time.monotonic() - start

    def attempt() -> io.Op[bool]:
        return lease.take_or_do_without(timeout + LOCK_REPLY_TIMEOUT - elapsed())

    if (yield from attempt()):
        return
    for pause in pauses():
        advice = (yield from before_retry(elapsed())) if before_retry else "try"
        if advice == "stop waiting" or (advice == "try" and (yield from attempt())):
            return
        if (time_left := timeout - elapsed()) <= 0:
            raise ThreadBusyError(lease.thread_id, timeout, lease.lock.advice)
        yield from io.sleep(min(pause, time_left))


def take_if_free_by(lease: LockLease, deadline: float) -> io.Op[bool]:
    """Poll until `deadline`, and at least once. This never raises, even if the lock does."""
    try:
        for pause in pauses():
            if (yield from lease.take(_QUICK_REPLY_TIMEOUT)):
                return True
            if time.monotonic() >= deadline:
                break
            yield from io.sleep(pause)
    except Exception as error:
        logger.warning("Could not ask for the lock on thread %r: %r", lease.thread_id, error)
    return False


def with_thread_lock(
    locks: Locks | None,
    config: RunnableConfig,
    timeout: float,
    work: Callable[[Lock], io.Op[io.T]],
    *,
    callers_lease: LockLease | None = None,
    resumes: bool = True,
) -> io.Op[io.T]:
    """Do `work` under the thread's lock. `work` must `confirm` the lock before it writes.

    Args:
        callers_lease: The lease of the run whose node is calling. That node need not wait for it.
        resumes: See `Locks.lease`.
    """

    def with_its_lock(lease: LockLease | None) -> io.Op[io.T]:
        return work(lease.lock if lease else Lock(None))

    return with_thread_lease(
        locks, config, timeout, with_its_lock, callers_lease=callers_lease, resumes=resumes
    )


def with_thread_lease(
    locks: Locks | None,
    config: RunnableConfig,
    timeout: float,
    work: Callable[[LockLease | None], io.Op[io.T]],
    *,
    callers_lease: LockLease | None = None,
    resumes: bool = True,
) -> io.Op[io.T]:
    """As `with_thread_lock`, for `work` that may hand the lease over to a run."""
    if locks is None:
        return (yield from work(None))
    lease = yield from locks.lease(config, is_async=(yield from io.is_async()), resumes=resumes)
    if callers_lease and callers_lease is lease.holder():
        return (yield from work(callers_lease))
    try:
        yield from wait_for_lock(lease, timeout)
        result = yield from work(lease)
    except Exception:
        yield from io.call(lease.release, lease.arelease)
        raise
    else:
        yield from io.call(lease.release, lease.arelease)
        return result
    finally:
        lease.end()  # after Ctrl-C or a cancellation, when we must not wait for the release


def with_free_locks(
    locks: Locks | None, thread_ids: Sequence[str], work: Callable[[Collection[str]], io.Op[None]]
) -> io.Op[int]:
    """Call `work` with the threads whose locks are free, in groups. Returns how many were not."""
    if locks is None:
        yield from work(thread_ids)
        return 0
    is_async = yield from io.is_async()
    left = list(thread_ids)
    busy = 0
    while left:
        leases: list[LockLease] = []
        taken = set()
        deadline = time.monotonic() + _GROUP_SECONDS
        try:
            while left and (not leases or time.monotonic() < deadline):
                config: RunnableConfig = {CONF: {"thread_id": left.pop()}}
                lease = yield from locks.lease(config, is_async=is_async, resumes=False)
                leases.append(lease)
                if (yield from lease.take(LOCK_REPLY_TIMEOUT)):
                    taken.add(lease.thread_id)
            yield from work(taken)
        finally:
            for lease in leases:
                lease.end()
        for lease in leases:
            yield from io.call(lease.release, lease.arelease)
        busy += len(leases) - len(taken)
    return busy


def after_any_run(
    locks: Locks | None,
    config: RunnableConfig,
    timeout: float,
    work: Callable[[], io.Op[io.T]],
    callers_lease: LockLease | None,
) -> io.Op[io.T]:
    """Do `work` under the lock, or raise `ThreadBusyError`. If the lock is broken, do without it.

    This is for `delete_thread`. A run's next write would bring a deleted thread back, but a delete
    must not depend on a lock's server.
    """
    has_begun = False

    def locked_work(lock: Lock) -> io.Op[io.T]:
        nonlocal has_begun
        has_begun = True
        return work()

    if io.running_loop() and not (yield from io.is_async()):
        timeout = 0  # waiting would block the event loop, and with it any async run on that loop
    try:
        return (
            yield from with_thread_lock(
                locks, config, timeout, locked_work, callers_lease=callers_lease, resumes=False
            )
        )
    except Exception as error:
        if has_begun or isinstance(error, ThreadBusyError):
            raise
        logger.warning(
            "Thread %r is deleted without its lock: %r", config[CONF]["thread_id"], error
        )
    return (yield from work())
