"""Waiting for a thread's lock, and doing work other than a run under that lock."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._errors import ThreadBusyError
from .._names import CONF, CONFIG_KEY_LEASE
from .base import DELETE, Lock, Need
from .choose import Locks
from .lease import LOCK_REPLY_TIMEOUT, LockLease

logger = logging.getLogger("status_saver")

Advice = Literal["try", "not yet", "stop waiting"]

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_GROUP_SECONDS = 0.05  # about as long as `purge` may keep a run of one of its threads waiting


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
) -> io.Op[None]:
    """Poll until the lease is taken, or raise `ThreadBusyError` after `timeout` seconds.

    `before_retry` is called with the seconds elapsed, before every attempt but the first.
    """
    start = time.monotonic()

    def elapsed() -> float:
        return time.monotonic() - start

    def attempt() -> io.Op[bool]:
        return lease.take(
            LOCK_REPLY_TIMEOUT
            if lease.lock.holder_may_be_dead
            else timeout + LOCK_REPLY_TIMEOUT - elapsed()
        )

    if (yield from attempt()):
        return
    for pause in pauses():
        advice = (yield from before_retry(elapsed())) if before_retry else "try"
        if advice == "stop waiting" or (advice == "try" and (yield from attempt())):
            return
        time_left = pause if lease.lock.holder_may_be_dead else timeout - elapsed()
        if time_left <= 0:
            raise ThreadBusyError(lease.thread_id, timeout, lease.lock.advice)
        yield from io.sleep(min(pause, time_left))


def with_thread_lock(
    locks: Locks | None,
    config: RunnableConfig,
    need: Need,
    timeout: float,
    work: Callable[[Lock], io.Op[io.T]],
    *,
    callers_lease: LockLease | None = None,
) -> io.Op[io.T]:
    """Do `work` under the thread's lock. `work` must `confirm` the lock before it writes.

    Args:
        callers_lease: The lease of the run whose node is calling. That node need not wait for it.
    """
    if locks is None:
        return (yield from work(Lock(None)))
    lease = yield from locks.lease(config, need)
    if callers_lease and callers_lease is lease.holder():
        return (yield from work(callers_lease.lock))
    try:
        yield from wait_for_lock(lease, timeout)
        result = yield from work(lease.lock)
    except Exception:
        yield from io.call(lease.release, lease.arelease)
        raise
    else:
        yield from io.call(lease.release, lease.arelease)
        return result
    finally:
        lease.end()  # after Ctrl-C or a cancellation, when we must not wait for the release


class Handover:
    """A lease that is taken before a run starts, and that the run takes over from its config."""

    def __init__(self, lease: LockLease | None) -> None:
        self._lease = lease

    @property
    def lock(self) -> Lock:
        return self._lease.lock if self._lease else Lock(None)

    def config(self, config: RunnableConfig) -> RunnableConfig:
        return {**config, "configurable": {**config[CONF], CONFIG_KEY_LEASE: self}}

    def take(self) -> LockLease | None:
        """For the run, which will release the lease after its last write."""
        lease, self._lease = self._lease, None
        return lease

    def release_unless_taken(self) -> io.Op[None]:
        if lease := self.take():
            yield from io.call(lease.release, lease.arelease)


def with_free_locks(
    locks: Locks | None,
    thread_ids: Sequence[str],
    need: Need,
    work: Callable[[Collection[str]], io.Op[None]],
) -> io.Op[int]:
    """Call `work` with the threads whose locks are free, in groups. Returns how many were not."""
    if locks is None:
        yield from work(thread_ids)
        return 0
    left = list(thread_ids)
    busy = 0
    while left:
        leases: list[LockLease] = []
        taken = set()
        deadline = time.monotonic() + _GROUP_SECONDS
        try:
            while left and (not leases or time.monotonic() < deadline):
                thread_id = left.pop()
                leases.append((yield from locks.lease({CONF: {"thread_id": thread_id}}, need)))
                with contextlib.suppress(ThreadBusyError):
                    yield from wait_for_lock(leases[-1], 0)
                    taken.add(thread_id)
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
                locks, config, DELETE, timeout, locked_work, callers_lease=callers_lease
            )
        )
    except Exception as error:
        if has_begun or isinstance(error, ThreadBusyError):
            raise
        logger.warning(
            "Thread %r is deleted without its lock: %r", config[CONF]["thread_id"], error
        )
    return (yield from work())
