"""One extra connection that holds the advisory locks of all runs in this process.

An advisory lock lasts as long as its session. Borrowing a pool connection for each run would leave
none for the runs' own writes, so the locks share one connection outside the pool. One background
thread owns the connection: it connects when needed, and pings while any lock is held.

Each request for a lock or its release is a job for that thread. Under load the jobs queue up, so
one job's query also serves the requests behind it, whose own jobs then find nothing left to do.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future

import psycopg

from ... import _ops as ops
from ..._sql import advisory_locks as sql
from ..base import CannotLockError, Lock, NoConnectionError, lock_key
from ..worker import Worker, wait
from .raw_connection import RawConnection

# All in seconds.
_TICK = 0.25  # how often the background thread checks on the connection
_HEARTBEAT = 2.0  # how long the connection may be silent before it is pinged
_RETRIES = (0.0, 0.0, 0.3, 0.7)  # the pause before each try for a lock, while the tries fail
_GIVE_UP = 3.0  # no further try begins after this long

_MOST_IN_A_QUERY = 100


class LockConnection:
    def __init__(self, is_over: Callable[[], bool]) -> None:
        """`is_over` returns True once the pool or `PostgresLock` is gone."""
        self.worker = Worker(self._tick)
        self.arriving: deque[ConnectionLock] = deque()  # their jobs to acquire are in the queue
        self.leaving: deque[ConnectionLock] = deque()  # and to release
        self.works: bool | None = None  # whether it can hold locks; None until that has shown
        self._is_over = is_over
        self._raw: RawConnection | None = None
        self._failure = ""
        # When acquiring last failed.
        self.failed_at = -math.inf
        # When acquiring last failed although the pool could still run queries.
        self.hopeless_at = -math.inf
        self._pid = os.getpid()

    def acquire(self, lock: ConnectionLock) -> bool:
        """On the worker's thread."""
        with contextlib.suppress(ValueError):
            self.arriving.remove(lock)
        if lock.held_on:
            return True
        began = time.monotonic()
        if lock.is_futile():
            raise psycopg.OperationalError(self._failure)
        for pause in _RETRIES:
            if pause:
                time.sleep(pause)
            try:
                return self._try(self._connected(lock), lock)
            except (CannotLockError, NoConnectionError):
                raise
            except Exception as error:
                failure = error
            if not isinstance(failure, psycopg.Error) or time.monotonic() > began + _GIVE_UP:
                break
        self._failure = str(failure)
        self.failed_at = time.monotonic()
        raise failure

    def release(self, lock: ConnectionLock) -> None:
        """On the worker's thread."""
        by_connection: dict[RawConnection, list[int]] = {}
        for each in (lock, *_take_some(self.leaving)):
            if raw := each.held_on:
                each.held_on = None
                by_connection.setdefault(raw, []).append(each.key_on(raw))
        for raw, keys in by_connection.items():
            _unlock(raw, keys)

    def close(self) -> None:
        if self._raw and self._pid == os.getpid():
            self._raw.close()

    def ping(self, raw: RawConnection) -> None:
        with contextlib.suppress(psycopg.Error, NoConnectionError):  # a lost one closes itself
            if raw.is_open:
                raw.query(sql.PING)

    def is_held_by_anyone(self, lock: ConnectionLock) -> bool | None:
        """On the worker's thread. Whether any session holds the lock. None if we cannot ask."""
        with contextlib.suppress(psycopg.Error, ValueError, CannotLockError, NoConnectionError):
            raw = self._connected(lock)
            return str(lock.key_on(raw)) in raw.query(sql.HELD_KEYS)[0].split()
        return None

    def _connected(self, lock: ConnectionLock) -> RawConnection:
        if self._pid != os.getpid():  # we are a forked child, and the connection is the parent's
            self._raw = None
            self._pid = os.getpid()
            self.arriving.clear()
            self.leaving.clear()
        old = self._raw
        if old and old.is_open and lock.server in (None, old.server):
            return old
        new = lock.connect()
        self.close()  # after a failover, the old connection's locks keep nobody out
        try:
            new.set_up(old)
        except BaseException as error:
            new.close()
            if isinstance(error, CannotLockError):
                self.works = False
            raise
        self.works = True
        self._raw = new
        return new

    def _try(self, raw: RawConnection, lock: ConnectionLock) -> bool:
        if lock.key_on(raw) in raw.held:
            return False  # the server would grant the lock to the same session twice
        wanted = {lock.key_on(raw): lock}
        for other in _take_some(self.arriving):
            if other.server == lock.server and other.key_on(raw) not in raw.held:
                wanted.setdefault(other.key_on(raw), other)
        try:
            results = raw.try_locks(wanted)
        except psycopg.Error:
            _unlock(raw, list(wanted))  # the query may have been cancelled with locks granted
            raise
        for (key, each), won in zip(wanted.items(), results, strict=True):
            if won:
                raw.held.add(key)
                each.held_on = raw
        return lock.held_on is not None

    def _tick(self) -> float | None:
        raw = self._raw
        if raw is None or not raw.is_open or self._pid != os.getpid():
            return None
        if self._is_over():
            self.close()
        elif raw.held and time.monotonic() > raw.last_reply + _HEARTBEAT:
            self.ping(raw)
        return _TICK


class ConnectionLock(Lock):
    """One run's lock on a `LockConnection`."""

    shared = True
    can_be_lost = True
    server: str | None = None  # the server that the lock must be on, if that is known

    def __init__(
        self,
        store: Hashable,
        lock_connection: LockConnection,
        thread_id: str,
        connect: Callable[[], RawConnection],
    ) -> None:
        super().__init__(store)
        self.connect = connect
        self._lock_connection = lock_connection
        self._thread_id = thread_id
        self.held_on: RawConnection | None = None  # only the worker's thread sets this
        self._lost = False

    def key_on(self, raw: RawConnection) -> int:
        return lock_key(raw.schema, self._thread_id)

    def is_futile(self) -> bool:
        """Whether to repeat the last error at once, instead of holding up other runs with a try."""
        return False

    def is_held(self) -> ops.Op[bool | None]:
        looking = self._lock_connection.worker.submit(
            lambda: self._lock_connection.is_held_by_anyone(self)
        )
        yield from wait(looking, _GIVE_UP)
        return looking.result() if looking.done() else None

    def acquire(self) -> Future[bool]:
        self._lock_connection.arriving.append(self)
        return self._lock_connection.worker.submit(lambda: self._lock_connection.acquire(self))

    def release(self) -> Future[None]:
        self._lock_connection.leaving.append(self)
        return self._lock_connection.worker.submit(lambda: self._lock_connection.release(self))

    def check(self) -> None:
        raw = self.held_on
        if raw and raw.is_open and raw.is_readable:
            pinging = self._lock_connection.worker.submit(lambda: self._lock_connection.ping(raw))
            ops.run(wait(pinging, 1))
        if raw and (self._lost or not raw.is_open):
            raise lost_lock_error(self._thread_id)


def _take_some(queue: deque[ConnectionLock]) -> Iterator[ConnectionLock]:
    for _ in range(min(len(queue), _MOST_IN_A_QUERY)):
        yield queue.popleft()


def _unlock(raw: RawConnection, keys: list[int]) -> None:
    """If unlocking keeps failing, closing the connection unlocks."""
    for _ in _RETRIES:
        with contextlib.suppress(psycopg.Error, NoConnectionError):
            if raw.is_open:
                raw.unlock(*keys)
            raw.held.difference_update(keys)
            return
    raw.close()


def lost_lock_error(thread_id: str) -> Exception:
    return psycopg.OperationalError(
        f"The lock on thread {thread_id!r} was lost, so this run may write no more. Resume the "
        f"thread again."
    )
