"""A Postgres connection of our own, on which no query can hang."""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import psycopg
from psycopg import pq

if TYPE_CHECKING:
    Connection = psycopg.BaseConnection[object]

CONNECT = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5}
IDLE_DEADLINE = 2.0  # seconds for a query while no lock is at stake, so a new link costs nothing
HELD_DEADLINE = 10.0

# The server ends the session of a host that has vanished, though only after that host has found
# itself cut off. Settings that it lacks are passed over.
_SETUP = """
    SELECT count(set_config(name, value, false)) FROM pg_settings JOIN (VALUES
        ('idle_session_timeout', '0'), ('statement_timeout', '5s'), ('tcp_keepalives_idle', '10'),
        ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3')
    ) AS wanted(name, value) USING (name)
"""
# Locks are per database, so the key includes the schema that holds the checkpoints.
SCHEMA = """coalesce(
    (SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass('checkpoints')),
    current_schema()::text, ''
)"""
SERVER = "extract(epoch FROM pg_postmaster_start_time())::text || ' ' || current_database()"
TRY_BRIEFLY = "SELECT pg_try_advisory_xact_lock(%s::bigint)"
# The keys of the advisory locks that are held, with a space between them.
HELD = """(
    SELECT string_agg((classid::bigint << 32 | objid::bigint)::text, ' ') FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 1
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)"""
DIRECT = "Pass lock=PostgresLock(direct_uri)."
_ABOUT = f"""
    SELECT {SCHEMA}, {SERVER}, pg_is_in_recovery(), pg_backend_pid(),
        (SELECT extract(epoch FROM backend_start) FROM pg_stat_get_activity(pg_backend_pid()))
"""

# Connections that a forked child must let go of, or their locks would outlive a killed parent.
not_for_children: weakref.WeakSet[Connection] = weakref.WeakSet()


class Link:
    """Only one thread may use it. It drives libpq itself, so the connection may be an async one."""

    def __init__(self, connection: Connection) -> None:
        not_for_children.add(connection)
        self.held: set[int] = set()
        self.is_busy = False
        self.last_reply = 0.0
        self._connection, self._pgconn = connection, connection.pgconn
        self._socket, self._closed = connection.pgconn.socket, False
        try:
            self.schema, self.server, standby, pid, began = self.query(_ABOUT)
            self.is_standby, self.is_direct = standby == "t", int(pid) == self._pgconn.backend_pid
            self._backend = f"pid = {int(pid)} AND extract(epoch FROM backend_start) = {began or 0}"
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return not self._closed

    @property
    def has_news(self) -> bool:
        """Whether the server has spoken unasked, as it does to end a session. For any thread."""
        try:
            return not self.is_busy and self._ready(selectors.EVENT_READ, 0)
        except (OSError, ValueError):
            return True

    def set_up(self, previous: Link | None) -> None:
        """Make it fit to hold locks. The server may not know that a `previous` link has ended."""
        self.query(_SETUP)
        if previous and previous.is_direct:
            with contextlib.suppress(psycopg.DatabaseError):
                self.query(
                    f"SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity "
                    f"WHERE {previous._backend}"
                )

    def try_lock(self, key: int) -> bool:
        return self.query(f"SELECT pg_try_advisory_lock({key}::bigint)") == ["t"]

    def unlock(self, key: int) -> None:
        self.query(f"SELECT pg_advisory_unlock({key}::bigint)")

    def excludes(self, rival: Callable[[int], bool]) -> bool:
        """Whether its locks keep out `rival`, which tries one from another connection."""
        key = secrets.randbits(62)
        try:
            return self.try_lock(key) and not rival(key)
        finally:
            self.unlock(key)

    def query(self, sql: str) -> list[str]:
        """The first row, as text. If the query fails the link stays open, unless it is lost."""
        self.is_busy = True
        try:
            result = self._exchange(sql)
        except BaseException:
            self.close()
            raise
        finally:
            self.is_busy = False
        if result.status != pq.ExecStatus.TUPLES_OK:
            raise psycopg.errors.error_from_result(result)
        self.last_reply = time.monotonic()
        return [(result.get_value(0, n) or b"").decode() for n in range(result.nfields)]

    def close(self) -> None:
        self._closed = True
        not_for_children.discard(self._connection)
        self._pgconn.finish()

    def _exchange(self, sql: str) -> pq.abc.PGresult:
        pgconn, results = self._pgconn, []
        deadline = time.monotonic() + (HELD_DEADLINE if self.held else IDLE_DEADLINE)

        def wait_until(event: int) -> None:
            if not self._ready(event, max(deadline - time.monotonic(), 0)):
                raise psycopg.OperationalError("The lock's connection gave no reply in time.")

        pgconn.send_query(sql.encode())
        while pgconn.flush():
            wait_until(selectors.EVENT_WRITE)
        while True:
            while pgconn.is_busy():
                wait_until(selectors.EVENT_READ)
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        if pgconn.status != pq.ConnStatus.OK:
            raise psycopg.OperationalError("The lock's connection was lost.")
        return results[0]

    def _ready(self, event: int, seconds: float) -> bool:
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self._socket, event)
            return bool(selector.select(seconds))


def copy_of(connection: Connection) -> Callable[[], Connection]:
    """What makes another connection with the settings that this one was made with."""
    params = {**connection.info.get_parameters(), "password": connection.info.password or None}
    conninfo = psycopg.conninfo.make_conninfo("", **params | CONNECT)
    return lambda: psycopg.connect(conninfo)


def keep_apart(first: Link, connect: Callable[[], Connection]) -> bool:
    """Whether the server's locks exclude at all. Some accept the call, and do nothing."""
    try:
        second = Link(connect())
    except psycopg.OperationalError:
        return True  # no second connection is to be had, which says nothing against it
    with contextlib.closing(second):
        return first.excludes(second.try_lock)


def _let_go() -> None:
    """Without a goodbye to the server, which would end the parent's session."""
    for connection in list(not_for_children):
        with contextlib.suppress(psycopg.Error, OSError), open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), connection.pgconn.socket, inheritable=False)
    not_for_children.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)
