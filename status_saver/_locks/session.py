"""One connection beside the app's own, which holds the advisory locks of all runs of a process.

A pool cannot lend a connection for a whole run without starving the run's own writes. One thread
owns this one, makes it when it is needed, and watches it while it holds locks.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future

import psycopg

from .. import _io as io
from .link import HELD, Link
from .lock import Lock, key
from .worker import Worker, wait

_TICK = 0.25
_HEARTBEAT = 2.0
_RETRIES = (0.0, 0.0, 0.3, 0.7)  # the pause before each try for a lock, while they fail
_GIVE_UP = 3.0  # seconds after which no further try begins


class Session:
    def __init__(self, is_over: Callable[[], bool]) -> None:
        """`is_over` says that the connection is no longer wanted."""
        self.worker = Worker(self._tick)
        self._is_over = is_over
        self._link: Link | None = None
        self._failure = ""
        self.failed_at = self.hopeless_at = -math.inf  # the second: and the pool worked meanwhile
        self._pid = os.getpid()

    def acquire(self, lock: SessionLock) -> Link | None:
        """On the worker's thread. Returns the link that holds it, or None if it is taken."""
        began = time.monotonic()
        if lock.is_futile():
            raise psycopg.OperationalError(self._failure)
        for pause in _RETRIES:
            if pause:
                time.sleep(pause)
            try:
                return self._try(self._linked(lock), lock)
            except Exception as error:
                failure = error
            if not isinstance(failure, psycopg.Error) or time.monotonic() > began + _GIVE_UP:
                break
        self._failure, self.failed_at = str(failure), time.monotonic()
        raise failure

    def release(self, link: Link, number: int) -> None:
        """On the worker's thread. A lock that cannot be given up ends with its connection."""
        for _ in _RETRIES:
            with contextlib.suppress(psycopg.Error):
                if link.is_open:
                    link.unlock(number)
                link.held.discard(number)
                return
        link.close()

    def close(self) -> None:
        if self._link and self._pid == os.getpid():
            self._link.close()

    def ping(self, link: Link) -> None:
        with contextlib.suppress(psycopg.Error):  # it closes itself if it is lost
            if link.is_open:
                link.query("SELECT 1")

    def look(self, lock: SessionLock) -> bool | None:
        """On the worker's thread. Whether any session holds the lock; None if it cannot ask."""
        with contextlib.suppress(psycopg.Error, ValueError):
            link = self._linked(lock)
            return str(lock.key_on(link)) in link.query(f"SELECT {HELD}")[0].split()
        return None

    def _linked(self, lock: SessionLock) -> Link:
        if self._pid != os.getpid():
            self._link, self._pid = None, os.getpid()  # it is the parent's
        old = self._link
        if old and old.is_open and lock.server in (None, old.server):
            return old
        new = lock.connect()
        self.close()  # after a failover its locks keep nobody out
        try:
            new.set_up(old)
        except BaseException:
            new.close()
            raise
        self._link = new
        return new

    def _try(self, link: Link, lock: SessionLock) -> Link | None:
        number = lock.key_on(link)
        if number in link.held:
            return None  # the server would let its own session in again
        try:
            won = link.try_lock(number)
        except psycopg.Error:
            self.release(link, number)  # the query may have been cancelled with the lock granted
            raise
        if won:
            link.held.add(number)
        return link if won else None

    def _tick(self) -> float | None:
        link = self._link
        if link is None or not link.is_open or self._pid != os.getpid():
            return None
        if self._is_over():
            self.close()
        elif link.held and time.monotonic() > link.last_reply + _HEARTBEAT:
            self.ping(link)
        return _TICK


class SessionLock(Lock):
    shared = can_be_lost = True
    server: str | None = None  # the one that it must be on, if that is known

    def __init__(
        self, store: Hashable, session: Session, thread_id: str, connect: Callable[[], Link]
    ) -> None:
        super().__init__(store)
        self.connect = connect
        self._session, self._thread_id = session, thread_id
        self._link: Link | None = None
        self._lost = False

    def key_on(self, link: Link) -> int:
        return key(link.schema, self._thread_id)

    def is_futile(self) -> bool:
        """Whether to fail as the last try did, and not hold up the queue with another."""
        return False

    def is_held(self) -> io.Steps[bool | None]:
        looking = self._session.worker.submit(lambda: self._session.look(self))
        yield from wait(looking, _GIVE_UP)
        return looking.result() if looking.done() else None

    def acquire(self) -> Future[bool]:
        return self._session.worker.submit(self._acquire)

    def release(self) -> Future[None]:
        return self._session.worker.submit(self._release)

    def check(self) -> None:
        link = self._link
        if link and link.is_open and link.has_news:
            io.run(wait(self._session.worker.submit(lambda: self._session.ping(link)), 1))
        if link and (self._lost or not link.is_open):
            raise lost(self._thread_id)

    def _acquire(self) -> bool:
        self._link = self._session.acquire(self)
        return self._link is not None

    def _release(self) -> None:
        link, self._link = self._link, None
        if link:
            self._session.release(link, self.key_on(link))


def lost(thread_id: str) -> Exception:
    return psycopg.OperationalError(
        f"The lock on thread {thread_id!r} was lost, so this run may write no more. Resume the "
        f"thread again."
    )
