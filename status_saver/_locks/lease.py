"""Taking a thread's lock: which lock that is, one run's hold on it, and the wait."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from types import EllipsisType
from typing import Literal, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver

from .. import _ops as ops
from .._errors import NoLockError, ThreadBusyError
from .._names import CONF
from .._options import ThreadLock
from .._sql.database import POSTGRES, SQLITE
from .._sql.saver_tables import sqlite_path
from .._store.store import Store
from .base import (
    CannotLockError,
    Lock,
    MemoryLock,
    Need,
    NoConnectionError,
    UsersLock,
    WithoutLock,
)
from .claim_lock import ClaimLock, ClaimStore
from .postgres.by_uri import PostgresLock
from .sqlite import FileLock
from .worker import Worker, wait

logger = logging.getLogger("status_saver")

# Which lock the runs of a saver take.

ANY_STORE = "any store"
"""The `Lock.store` of savers whose stores we cannot tell apart.

An app may make a new saver object for each request, so the object does not identify the store. All
such savers share one table of threads, because a needless wait is better than a second payment.
"""


def locks_for(store: Store, chosen: ThreadLock | EllipsisType | None) -> Locks | None:
    """The locks that a `lock` option asks for, or None if it turns the saver's own lock off.

    A saver with no lock of its own has none to turn off. There `lock=None` says that only one
    process uses the store, and the runs in that process must still take turns.
    """
    has_own_lock = isinstance(store.saver, InMemorySaver) or store.database is not None
    return None if chosen is None and has_own_lock else Locks(store, chosen)


class Locks:
    """The locks of one `StatusSaver`. `chosen` is its `lock` option, where `...` is the default."""

    def __init__(self, store: Store, chosen: ThreadLock | EllipsisType | None) -> None:
        self._saver = store.saver
        self._get = store.get
        self._chosen = chosen
        self._claims = ClaimStore(store)
        self._goes_by_stored_id = chosen is not ... and store.may_ignore_case
        database = store.database
        self._postgres = database if database and database.dialect is POSTGRES else None
        self._sqlite = database if database and database.dialect is SQLITE else None
        self._sqlite_path: str | None = None  # empty for a database in memory

    def lease(self, config: RunnableConfig, need: Need) -> ops.Op[LockLease]:
        """A lease on the config's thread, which has yet to be taken."""
        is_async = yield from ops.is_async()
        thread_id = str(config[CONF]["thread_id"])
        keys = {key: value for key, value in config[CONF].items() if key != "checkpoint_id"}
        head: RunnableConfig = {CONF: {**keys, "thread_id": thread_id, "checkpoint_ns": ""}}
        if self._goes_by_stored_id and (saved := (yield from self._get(head))):
            thread_id = saved.config[CONF]["thread_id"]

        def claim(store: Hashable) -> Lock:
            if need.only_looks:
                return Lock(store)
            return ClaimLock(store, self._claims, head, need, is_async=is_async)

        def stand_in(error: CannotLockError) -> Lock:
            if self._chosen is not ...:
                raise ValueError(f"PostgresLock cannot lock, because {error}.") from None
            if error.others_can and need.relies_on_read:
                raise NoLockError(thread_id, str(error), error.remedy) from error
            return claim(lock.store)

        lock = yield from self._lock(thread_id, need, claim, is_async=is_async)
        return LockLease(lock, thread_id, self, need, stand_in, is_async=is_async)

    def is_held(self, thread_id: str) -> ops.Op[bool | None]:
        """Whether a run has the thread, without taking the lock. None if we cannot see that."""
        if looked := (yield from self.look_at_all([thread_id])):
            return looked[thread_id]
        lock = yield from self._other_lock(thread_id, Lock, is_async=False)
        return is_held_here(lock.store, thread_id) or (yield from lock.is_held())

    def look_at_all(self, thread_ids: Sequence[str]) -> ops.Op[dict[str, bool | None]]:
        """`is_held` for each thread, if one query can tell. Otherwise nothing."""
        if not (self._chosen is ... and self._postgres):
            return {}
        from .postgres import probe

        return (yield from probe.are_held(self._postgres, thread_ids))

    def is_on_another_store_than(self, other: Locks) -> ops.Op[bool]:
        """True only where that is certain: for stores in memory and SQLite files."""
        ours = yield from self._local_store()
        theirs = yield from other._local_store()
        return ours is not None and theirs is not None and ours != theirs

    def _lock(
        self, thread_id: str, need: Need, without_lock: WithoutLock, *, is_async: bool
    ) -> ops.Op[Lock]:
        if self._postgres:
            from .postgres import probe  # which imports psycopg

            self._postgres.check_side(is_async=is_async)
            if self._chosen is ...:
                return (yield from probe.lock_for(self._postgres, thread_id, need, without_lock))
            yield from probe.check_transaction(self._postgres, thread_id, need)
        return (yield from self._other_lock(thread_id, without_lock, is_async=is_async))

    def _other_lock(
        self, thread_id: str, without_lock: WithoutLock, *, is_async: bool
    ) -> ops.Op[Lock]:
        """Any lock but the default lock of a Postgres saver."""
        chosen = self._chosen
        if chosen is None:
            return Lock(ANY_STORE)
        if type(chosen) is PostgresLock:
            return chosen._lock_on(thread_id)
        if not isinstance(chosen, EllipsisType):
            return UsersLock(chosen, thread_id, is_async=is_async)
        store = yield from self._local_store()
        if isinstance(store, str):
            return FileLock(store, thread_id)
        if store:
            return MemoryLock(store)
        return MemoryLock(ANY_STORE) if self._sqlite else without_lock(ANY_STORE)

    def _local_store(self) -> ops.Op[int | str | None]:
        """The identity of an `InMemorySaver`'s storage, or the path of a SQLite file."""
        if isinstance(self._saver, InMemorySaver):
            return id(self._saver.storage)
        if self._sqlite and self._sqlite_path is None:
            path = yield from sqlite_path(self._sqlite)
            self._sqlite_path = os.path.realpath(path) if path else ""
        return self._sqlite_path or None


# One run's hold on a thread: its place in this process's table, and the lock behind that.

# All in seconds.
LOCK_REPLY_TIMEOUT = 6.0  # how long beyond `lock_timeout` to wait for a lock server's reply
_RELEASE_WAIT = 1.0  # how long a run waits for its release, which then continues in the background
_PAUSE_FOR_CONNECTION = 0.05
_WATCH_INTERVAL = 0.5

# The lease that holds each thread, by store and thread id.
_holders: dict[tuple[Hashable, str], LockLease] = {}
# The leases that the background thread looks after, as an ordered set.
_watched: dict[LockLease, None] = {}


class Stream(Protocol):
    """A run that its reader may have abandoned. See `_run/run_lock.py`."""

    run_id: object

    def is_idle_for(self, seconds: float) -> bool: ...

    def stop_if_idle_for(self, seconds: float) -> ops.Op[None]: ...


class LockLease:
    """A lease starts out not taken. Ending it is harmless at any moment, and more than once."""

    def __init__(
        self,
        lock: Lock,
        thread_id: str,
        owner: object,
        need: Need,
        stand_in: Callable[[CannotLockError], Lock],
        *,
        is_async: bool,
    ) -> None:
        """`stand_in` makes the lock to use if `lock` turns out not to work."""
        self.lock = lock
        self.thread_id = thread_id
        self.owner = owner  # the same object for all leases of one StatusSaver
        self.streamed: set[str] = set()  # the ids of the questions that the run has streamed
        self.stream: Stream | None = None
        self._need = need
        self._stand_in = stand_in
        self._key = (lock.store, thread_id)
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._mutex = threading.RLock()  # the garbage collector may end a lease at any point
        self._attempt: bool | Future[bool] | None = None  # the result of `lock.acquire`
        self._has_tried = False
        self._has_ended = False
        self._releasing: Future[None] | None = None

    def holder(self) -> LockLease | None:
        """The lease in this process that has the thread, if there is one."""
        return _holders.get(self._key)

    def take(self, patience: float) -> ops.Op[bool]:
        """Returns False if the thread is taken, or the lock does not reply within `patience`."""
        if not self._enter_table():
            return False
        try:
            return (yield from self._take_lock(time.monotonic() + patience))
        finally:
            if self._attempt is None:
                self._leave_table()

    def _take_lock(self, deadline: float) -> ops.Op[bool]:
        while True:
            try:
                attempt = self._try()
                if isinstance(attempt, Future) and not attempt.done():
                    yield from wait(attempt, max(deadline - time.monotonic(), 0))
                return self._has_won()
            except CannotLockError as error:
                self.lock = self._stand_in(error)
            except NoConnectionError as error:
                self.lock.advice = str(error)
                if time.monotonic() > deadline:
                    return False
                yield from ops.sleep(_PAUSE_FOR_CONNECTION)
            except Exception as error:
                is_required = self._need.is_required
                verdict = yield from self.lock.on_acquire_error(error, is_required=is_required)
                if verdict == "wait":
                    return False
                if verdict == "go without":
                    self._attempt = True

    def release(self) -> None:
        releasing = self.end()
        if releasing and not releasing.done():
            ops.run(wait(releasing, _RELEASE_WAIT))

    async def arelease(self) -> None:
        releasing = self.end()
        if releasing and not releasing.done():
            await ops.arun(wait(releasing, _RELEASE_WAIT))

    def end(self) -> Future[None] | None:
        """Start the release, without waiting for it."""
        with self._mutex:
            if not self._has_ended:
                self._has_ended = True
                _watched.pop(self, None)
                try:
                    self._releasing = self.lock.release() if self._has_tried else None
                except Exception as error:
                    self._log_release_error(error)
                finally:
                    if self._releasing:
                        self._releasing.add_done_callback(self._on_released)
                    else:
                        self._leave_table()
        return self._releasing

    def _enter_table(self) -> bool:
        holder = self.holder()
        if holder and holder._is_abandoned():
            holder.end()
            holder._leave_table()
        return _holders.setdefault(self._key, self) is self

    def _leave_table(self) -> None:
        with self._mutex:
            if self.holder() is self:
                _holders.pop(self._key, None)

    def _try(self) -> bool | Future[bool]:
        """Ask for the lock, unless an earlier attempt has succeeded or is still under way."""
        with self._mutex:
            if self._attempt is None and not self._has_ended:
                # An event loop may be closed under its run.
                if self.lock.needs_keep_alive or (self._event_loop and self.lock.shared):
                    _watched[self] = None
                    _watcher.wake()
                self._has_tried = True
                self._attempt = self.lock.acquire()
            return self._attempt or False

    def _has_won(self) -> bool:
        """The outcome of the attempt. A failed attempt is forgotten, and its error is raised."""
        with self._mutex:
            attempt = self._attempt
            if isinstance(attempt, Future):
                if not attempt.done():
                    return False
                self._attempt = None
                attempt = attempt.result()
            self._attempt = attempt or None
            return bool(attempt)

    def _look_after(self) -> None:
        """Called regularly on the background thread."""
        if self._is_abandoned():
            self.end()
        else:
            self.lock.keep_alive()

    def _is_abandoned(self) -> bool:
        """Whether the run's event loop has closed, so the run can neither write nor clean up."""
        return self._event_loop is not None and self._event_loop.is_closed()

    def _on_released(self, releasing: Future[None]) -> None:
        self._leave_table()
        if error := releasing.exception():
            self._log_release_error(error)

    def _log_release_error(self, error: BaseException) -> None:
        # Logged and not raised, because the caller needs the run's own result or error.
        logger.warning("Could not release the lock on thread %r.", self.thread_id, exc_info=error)


def is_held_here(store: Hashable, thread_id: str) -> bool:
    """Whether a live run of this process has the thread."""
    lease = _holders.get((store, thread_id))
    return lease is not None and not lease._is_abandoned()


def _look_after_all() -> float | None:
    """Returns the seconds until the next call, or None if there is nothing left to watch."""
    leases = list(_watched)
    for lease in leases:
        lease._look_after()
    return _WATCH_INTERVAL if leases else None


_watcher = Worker(_look_after_all, linger=2 * _WATCH_INTERVAL)


def _forget_parents_leases() -> None:
    _holders.clear()
    _watched.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_leases)


# Waiting for a thread's lock.

Advice = Literal["try", "not yet", "stop waiting"]

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05


def pauses() -> Iterator[float]:
    """Seconds to sleep between attempts."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def wait_for_lock(
    lease: LockLease,
    timeout: float,
    before_retry: Callable[[float], ops.Op[Advice]] | None = None,
) -> ops.Op[None]:
    """Poll until the lease is taken, or raise `ThreadBusyError` after `timeout` seconds.

    `before_retry` is called with the seconds elapsed, before every attempt but the first.
    """
    start = time.monotonic()

    def elapsed() -> float:
        return time.monotonic() - start

    def attempt() -> ops.Op[bool]:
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
        yield from ops.sleep(min(pause, time_left))
