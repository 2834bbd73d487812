"""A Postgres connection of our own, on which no query can hang.

psycopg has no deadline for a query on a dead network. A run must learn that its lock is gone before
the server gives the lock to someone else, so this module drives libpq itself and polls the socket.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import psycopg
from psycopg import pq

from ..._sql import advisory_locks as sql

if TYPE_CHECKING:
    Connection = psycopg.BaseConnection[object]

CONNECT = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5}
IDLE_DEADLINE = 2.0  # seconds for a query while no lock is held, when reconnecting is harmless
HELD_DEADLINE = 10.0  # and while a lock is held

# A forked child must drop these connections, or their locks would outlive a killed parent.
not_for_children: weakref.WeakSet[Connection] = weakref.WeakSet()


class NoReplyError(psycopg.OperationalError):
    pass


class RawConnection:
    """For use by one thread only. The psycopg connection underneath may be sync or async."""

    def __init__(self, connection: Connection, seconds: float | None = None) -> None:
        """`seconds` is the deadline of the first query."""
        not_for_children.add(connection)
        self.held: set[int] = set()
        self.is_busy = False
        self.last_reply = 0.0
        self._connection = connection
        self._pgconn = connection.pgconn
        self._socket = connection.pgconn.socket
        self._closed = False
        try:
            self.schema, self.server, standby, pid, began = self.query(sql.ABOUT_SESSION, seconds)
            self.is_standby = standby == "t"
            self.is_direct = int(pid) == self._pgconn.backend_pid
            self._end_session = sql.end_session(int(pid), began)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self._closed

    @property
    def is_readable(self) -> bool:
        """Whether the server has sent something unasked, as it does to end a session.

        Unlike the other methods, this may be called from any thread.
        """
        try:
            return not self.is_busy and self._ready(selectors.EVENT_READ, 0)
        except (OSError, ValueError):
            return True

    def set_up(self, previous: RawConnection | None) -> None:
        """Prepare to hold locks. End the `previous` session, as the server may think it lives."""
        self.query(sql.SET_UP_SESSION)
        if previous and previous.is_direct:
            with contextlib.suppress(psycopg.DatabaseError):
                self.query(previous._end_session)

    def try_lock(self, key: int) -> bool:
        return self.try_locks([key]) == [True]

    def try_locks(self, keys: Iterable[int]) -> list[bool]:
        return [won == "t" for won in self.query(sql.try_all(keys))]

    def unlock(self, *keys: int) -> None:
        self.query(sql.unlock_all(keys))

    def excludes(self, rival: Callable[[int], bool]) -> bool:
        """Whether a lock on this connection keeps out `rival`, which tries from another one."""
        key = secrets.randbits(62)
        try:
            return self.try_lock(key) and not rival(key)
        finally:
            self.unlock(key)

    def query(self, statement: str, seconds: float | None = None) -> list[str]:
        """The first row, as text. After an error, the connection stays open unless it is lost.

        `statement` may be several, of which one returns rows. `seconds` replaces the deadline.
        """
        self.is_busy = True
        try:
            results = self._exchange(statement, seconds)
        except BaseException:
            self.close()
            raise
        finally:
            self.is_busy = False
        if results[-1].status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(results[-1])
        self.last_reply = time.monotonic()
        return [(r.get_value(0, n) or b"").decode() for r in results for n in range(r.nfields)]

    def close(self) -> None:
        self._closed = True
        not_for_children.discard(self._connection)
        self._pgconn.finish()

    def _exchange(self, statement: str, seconds: float | None) -> list[pq.abc.PGresult]:
        pgconn = self._pgconn
        results = []
        deadline = time.monotonic() + (seconds or (HELD_DEADLINE if self.held else IDLE_DEADLINE))

        def wait_until(event: int) -> None:
            if not self._ready(event, max(deadline - time.monotonic(), 0)):
                raise NoReplyError("The lock's connection gave no reply in time.")

        pgconn.send_query(statement.encode())
        while pgconn.flush():
            wait_until(selectors.EVENT_WRITE)
        while True:
            while pgconn.is_busy():
                wait_until(selectors.EVENT_READ)
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
            if result.error_field(pq.DiagnosticField.SEVERITY) == b"FATAL":
                raise psycopg.errors.error_from_result(result)  # the session is about to end
        if pgconn.status != pq.ConnStatus.OK:
            raise psycopg.OperationalError("The lock's connection was lost.")
        return results

    def _ready(self, event: int, seconds: float) -> bool:
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self._socket, event)
            return bool(selector.select(seconds))


def copy_of(connection: Connection) -> Callable[[], Connection]:
    """A function that opens another connection with the same settings."""
    params = {**connection.info.get_parameters(), "password": connection.info.password or None}
    conninfo = psycopg.conninfo.make_conninfo("", **params | CONNECT)
    return lambda: psycopg.connect(conninfo)


def keep_apart(first: RawConnection, connect: Callable[[], Connection]) -> bool:
    """Whether the server's locks exclude at all. Some accept the call, and do nothing."""
    try:
        second = RawConnection(connect())
    except psycopg.OperationalError:
        return True  # we cannot get a second connection, which says nothing about the locks
    with contextlib.closing(second):
        return first.excludes(second.try_lock)


def _drop_inherited_connections() -> None:
    """In a forked child. Closing normally would tell the server to end the parent's session."""
    for connection in list(not_for_children):
        with contextlib.suppress(psycopg.Error, OSError), open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), connection.pgconn.socket, inheritable=False)
    not_for_children.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_connections)
