"""Work other than a run that needs a thread's lock, such as an edit, `cancel` or `purge`."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence

from langchain_core.runnables import RunnableConfig

from .. import _ops as ops
from .._errors import ThreadBusyError
from .._names import CONF, CONFIG_KEY_LEASE
from .._store.store import Store
from .base import (
    DELETE,
    Lock,
    Need,
)
from .lease import LockLease, wait_for_lock

logger = logging.getLogger("status_saver")

_GROUP_SECONDS = 0.05  # about as long as `purge` may keep a run of one of its threads waiting


def with_thread_lock(
    store: Store,
    config: RunnableConfig,
    need: Need,
    timeout: float,
    work: Callable[[Lock], ops.Op[ops.T]],
    *,
    callers_lease: LockLease | None = None,
) -> ops.Op[ops.T]:
    """Do `work` under the thread's lock. `work` must `confirm` the lock before it writes.

    Args:
        callers_lease: The lease of the run whose node is calling. That node need not wait for it.
    """
    if store.locks is None:
        return (yield from work(Lock(None)))
    lease = yield from store.locks.lease(config, need)
    if callers_lease and callers_lease is lease.holder():
        return (yield from work(callers_lease.lock))
    try:
        yield from wait_for_lock(lease, timeout)
        result = yield from work(lease.lock)
    except Exception:
        yield from ops.call(lease.release, lease.arelease)
        raise
    else:
        yield from ops.call(lease.release, lease.arelease)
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

    def release_unless_taken(self) -> ops.Op[None]:
        if lease := self.take():
            yield from ops.call(lease.release, lease.arelease)


def with_free_locks(
    store: Store,
    thread_ids: Sequence[str],
    need: Need,
    work: Callable[[Collection[str]], ops.Op[None]],
) -> ops.Op[int]:
    """Call `work` with the threads whose locks are free, in groups. Returns how many were not."""
    if store.locks is None:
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
                leases.append(
                    (yield from store.locks.lease({CONF: {"thread_id": thread_id}}, need))
                )
                with contextlib.suppress(ThreadBusyError):
                    yield from wait_for_lock(leases[-1], 0)
                    taken.add(thread_id)
            yield from work(taken)
        finally:
            for lease in leases:
                lease.end()
        for lease in leases:
            yield from ops.call(lease.release, lease.arelease)
        busy += len(leases) - len(taken)
    return busy


def after_any_run(
    store: Store,
    config: RunnableConfig,
    timeout: float,
    work: Callable[[], ops.Op[ops.T]],
    callers_lease: LockLease | None,
) -> ops.Op[ops.T]:
    """Do `work` under the lock, or raise `ThreadBusyError`. If the lock is broken, do without it.

    This is for `delete_thread`. A run's next write would bring a deleted thread back, but a delete
    must not depend on a lock's server.
    """
    has_begun = False

    def locked_work(lock: Lock) -> ops.Op[ops.T]:
        nonlocal has_begun
        has_begun = True
        return work()

    if ops.running_loop() and not (yield from ops.is_async()):
        timeout = 0  # waiting would block the event loop, and with it any async run on that loop
    try:
        return (
            yield from with_thread_lock(
                store, config, DELETE, timeout, locked_work, callers_lease=callers_lease
            )
        )
    except Exception as error:
        if has_begun or isinstance(error, ThreadBusyError):
            raise
        logger.warning(
            "Thread %r is deleted without its lock: %r", config[CONF]["thread_id"], error
        )
    return (yield from work())
