"""One extra connection that holds the advisory locks of all runs in this process.

An advisory lock lasts as long as its session. Borrowing a pool connection for each run would leave
none for the runs' own writes, so the locks share one connection outside the pool. One background
thread owns the connection: it connects when needed, and pings while any lock is held.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future

import psycopg

from ... import _io as io
from ..base import Lock, lock_key
from ..worker import Worker, wait
from .raw_connection import HELD_KEYS, RawConnection

# All in seconds.
_TICK = 0.25  # how often the background thread checks on the connection
_HEARTBEAT = 2.0  # how long the connection may be silent before it is pinged
_RETRIES = (0.0, 0.0, 0.3, 0.7)  # the pause before each try for a lock, while the tries fail
_GIVE_UP = 3.0  # no further try begins after this long


class LockConnection:
    def __init__(self, is_over: Callable[[], bool]) -> None:
        """`is_over` returns True once the pool or `PostgresLock` is gone."""
        self.worker = Worker(self._tick)
        self._is_over = is_over
        self._raw: RawConnection | None = None
        self._failure = ""
        # When acquiring last failed.
        self.failed_at = -math.inf
        # When acquiring last failed although the pool could still run queries.
        self.hopeless_at = -math.inf
        self._pid = os.getpid()

    def acquire(self, lock: ConnectionLock) -> RawConnection | None:
        """On the worker's thread. Returns the connection with the lock, or None if it is taken."""
        began = time.monotonic()
        if lock.is_futile():
            raise psycopg.OperationalError(self._failure)
        for pause in _RETRIES:
            if pause:
                time.sleep(pause)
            try:
                return self._try(self._connected(lock), lock)
            except Exception as error:
                failure = error
            if not isinstance(failure, psycopg.Error) or time.monotonic() > began + _GIVE_UP:
                break
        self._failure = str(failure)
        self.failed_at = time.monotonic()
        raise failure

    def release(self, raw: RawConnection, number: int) -> None:
        """On the worker's thread. If unlocking keeps failing, closing the connection unlocks."""
        for _ in _RETRIES:
            with contextlib.suppress(psycopg.Error):
                if raw.is_open:
                    raw.unlock(number)
                raw.held.discard(number)
                return
        raw.close()

    def close(self) -> None:
        if self._raw and self._pid == os.getpid():
            self._raw.close()

    def ping(self, raw: RawConnection) -> None:
        with contextlib.suppress(psycopg.Error):  # a lost connection closes itself
            if raw.is_open:
                raw.query("SELECT 1")

    def is_held_by_anyone(self, lock: ConnectionLock) -> bool | None:
        """On the worker's thread. Whether any session holds the lock. None if we cannot ask."""
        with contextlib.suppress(psycopg.Error, ValueError):
            raw = self._connected(lock)
            return str(lock.key_on(raw)) in raw.query(f"SELECT {HELD_KEYS}")[0].split()
        return None

    def _connected(self, lock: ConnectionLock) -> RawConnection:
        if self._pid != os.getpid():  # we are a forked child, and the connection is the parent's
            self._raw = None
            self._pid = os.getpid()
        old = self._raw
        if old and old.is_open and lock.server in (None, old.server):
            return old
        new = lock.connect()
        self.close()  # after a failover, the old connection's locks keep nobody out
        try:
            new.set_up(old)
        except BaseException:
            new.close()
            raise
        self._raw = new
        return new

    def _try(self, raw: RawConnection, lock: ConnectionLock) -> RawConnection | None:
        number = lock.key_on(raw)
        if number in raw.held:
            return None  # the server would grant the lock to the same session twice
        try:
            won = raw.try_lock(number)
        except psycopg.Error:
            self.release(raw, number)  # the query may have been cancelled with the lock granted
            raise
        if won:
            raw.held.add(number)
        return raw if won else None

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
        self._raw: RawConnection | None = None
        self._lost = False

    def key_on(self, raw: RawConnection) -> int:
        return lock_key(raw.schema, self._thread_id)

    def is_futile(self) -> bool:
        """Whether to repeat the last error at once, instead of holding up other runs with a try."""
        return False

    def is_held(self) -> io.Op[bool | None]:
        looking = self._lock_connection.worker.submit(
            lambda: self._lock_connection.is_held_by_anyone(self)
        )
        yield from wait(looking, _GIVE_UP)
        return looking.result() if looking.done() else None

    def acquire(self) -> Future[bool]:
        return self._lock_connection.worker.submit(self._acquire)

    def release(self) -> Future[None]:
        return self._lock_connection.worker.submit(self._release)

    def check(self) -> None:
        raw = self._raw
        if raw and raw.is_open and raw.is_readable:
            io.run(
                wait(
                    self._lock_connection.worker.submit(lambda: self._lock_connection.ping(raw)), 1
                )
            )
        if raw and (self._lost or not raw.is_open):
            raise lost_lock_error(self._thread_id)

    def _acquire(self) -> bool:
        self._raw = self._lock_connection.acquire(self)
        return self._raw is not None

    def _release(self) -> None:
        raw = self._raw
        self._raw = None
        if raw:
            self._lock_connection.release(raw, self.key_on(raw))


def lost_lock_error(thread_id: str) -> Exception:
    return psycopg.OperationalError(
        f"The lock on thread {thread_id!r} was lost, so this run may write no more. Resume the "
        f"thread again."
    )
