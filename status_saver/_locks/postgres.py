"""PostgreSQL advisory locks, which belong to a session and end with it.

A saver with one connection locks on that. A pool cannot lend one for a whole run without starving
the run's own writes, so it gets one more connection beside it, for all runs of the process.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from typing import Any

from .._databases import Database, Row
from .backend import Backend, LockBackend, key

_ACQUIRE = "SELECT pg_try_advisory_lock(%s::bigint)"
_RELEASE = "SELECT pg_advisory_unlock(%s::bigint)"
# Locks are per database, so the key includes the schema that holds the checkpoints.
_PROBE = """
    SELECT pg_backend_pid() AS pid, coalesce(
        (SELECT relnamespace::regnamespace::text FROM pg_class
         WHERE oid = to_regclass('checkpoints')),
        current_schema()::text, ''
    ) AS schema, coalesce(
        has_function_privilege(to_regprocedure('pg_try_advisory_lock(bigint)'), 'execute'), false
    ) AS allowed
"""


class PostgresLock:
    """Keeps workers apart with advisory locks on one connection of its own to `uri`.

    The URI must reach PostgreSQL itself, not a pooler. The connection is made at first use, and
    again if it is lost.
    """

    def __init__(self, uri: str) -> None:
        if not isinstance(uri, str):
            raise TypeError("PostgresLock takes a PostgreSQL URI or conninfo string.")
        try:
            import psycopg
        except ImportError as error:
            raise ImportError("PostgresLock needs the `postgres` extra of status_saver.") from error
        try:
            psycopg.conninfo.conninfo_to_dict(uri)
        except psycopg.ProgrammingError:
            # Its message would quote the string, password and all.
            raise ValueError(
                "PostgresLock was given no valid PostgreSQL URI or conninfo."
            ) from None
        self._psycopg = psycopg
        self._uri = uri
        self._schema: str | None = None
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._mutex = threading.RLock()
        self._connection: Any = None
        self._held: dict[str, Any] = {}  # the connection on which each thread was locked

    def __reduce__(self) -> tuple[Any, ...]:
        return PostgresLock, (self._uri,)

    def acquire(self, thread_id: str) -> bool:
        """Take the thread's lock if it is free."""
        if self._pid != os.getpid():
            self._reset()  # the connection is the parent process's
        with self._mutex:
            if thread_id in self._held:
                return False
            if self._connection is not None:
                with contextlib.suppress(self._psycopg.OperationalError):  # it ended while idle
                    return self._try(thread_id)
                self._connection.close()
            self._connect()
            return self._try(thread_id)

    def release(self, thread_id: str) -> None:
        with self._mutex, contextlib.suppress(self._psycopg.OperationalError):
            if connection := self._held.pop(thread_id, None):
                connection.execute(_RELEASE, [key(self._schema or "", thread_id)])

    def check(self, thread_id: str) -> None:
        """Raise if the session that holds the thread's lock has ended. Makes no round trip."""
        connection = self._held.get(thread_id)
        if connection is None:
            return
        if self._mutex.acquire(blocking=False):  # if it is in use, its user will find out
            try:
                with contextlib.suppress(self._psycopg.OperationalError):
                    connection.pgconn.consume_input()  # the server's last words
                    connection.pgconn.consume_input()  # the end of the stream
            finally:
                self._mutex.release()
        if connection.closed:
            raise self._psycopg.OperationalError(
                f"The connection that held the lock on thread {thread_id!r} was lost, so this run "
                f"may write no more. Resume the thread again."
            )

    def close(self) -> None:
        """Close the connection, which gives up its locks."""
        with self._mutex:
            if self._connection is not None:
                self._connection.close()

    def _try(self, thread_id: str) -> bool:
        connection = self._connection
        if won := connection.execute(_ACQUIRE, [key(self._schema or "", thread_id)]).fetchone()[0]:
            self._held[thread_id] = connection
        return bool(won)

    def _connect(self) -> None:
        connection = self._psycopg.connect(self._uri, autocommit=True)
        pid, schema, _ = connection.execute(_PROBE).fetchall()[0]
        if pid != connection.info.backend_pid:
            connection.close()
            raise ValueError("PostgresLock reached a pooler. Give it the URI of the server itself.")
        if connection.info.server_version >= 140000:
            connection.execute("SET idle_session_timeout = 0")  # it is idle while a node works
        self._schema = schema if self._schema is None else self._schema
        self._connection = connection
        if finalizer := getattr(self, "_finalizer", None):
            finalizer.detach()
        self._finalizer = weakref.finalize(self, _close, connection, self._pid)


def _close(connection: Any, pid: int) -> None:
    if pid == os.getpid():
        connection.close()


class PostgresProbe:
    """Chooses the backend for a Postgres saver from one query."""

    sql = _PROBE

    def __init__(self, database: Database) -> None:
        self._database = database

    def note(self, connection: Any) -> None:
        info = connection.info
        self._pid = info.backend_pid
        self._server = (info.host, info.port, info.dbname)
        self._params = {**info.get_parameters(), "password": info.password or None}

    def backend(self, rows: list[Row]) -> Backend:
        ((pid, schema, allowed),) = rows
        scope, source = (*self._server, schema), self._database.saver.conn
        if pid != self._pid or not allowed:
            cause = (
                "is behind a pooler such as PgBouncer" if allowed else "may take no advisory lock"
            )
            # Python shows a warning once for each line that it comes from.
            warnings.warn(
                f"This Postgres saver {cause}, so StatusSaver locks within this process only. "
                f"Workers are not kept apart until you pass lock=PostgresLock(direct_uri).",
                RuntimeWarning,
                stacklevel=1,
            )
            return Backend(scope)
        if hasattr(source, "cursor"):
            return _OwnConnection(scope, self._database, schema)
        from psycopg.conninfo import make_conninfo

        conninfo = make_conninfo(**self._params)
        lock = _beside.setdefault(source, PostgresLock(conninfo))
        lock._uri, lock._schema = conninfo, schema
        return _BesidePool(lock, scope)


_beside: weakref.WeakKeyDictionary[Any, PostgresLock] = weakref.WeakKeyDictionary()


class _BesidePool(LockBackend):
    def acquire(self, thread_id: str) -> bool:
        try:
            return super().acquire(thread_id)
        except Exception:
            self.outdated = True  # the pool may have a newer password, or another host, by now
            raise


class _OwnConnection(Backend):
    """If this connection is lost, the run's next write fails by itself."""

    blocks = True

    def __init__(self, scope: tuple[Any, ...], database: Database, schema: str) -> None:
        super().__init__(scope)
        self._database, self._schema = database, schema

    def acquire(self, thread_id: str) -> bool:
        return bool(self._database.query(_ACQUIRE, [key(self._schema, thread_id)])[0][0])

    async def aacquire(self, thread_id: str) -> bool:
        return bool((await self._database.aquery(_ACQUIRE, [key(self._schema, thread_id)]))[0][0])

    def release(self, thread_id: str) -> None:
        if not self._database.saver.conn.closed:
            self._database.query(_RELEASE, [key(self._schema, thread_id)])

    async def arelease(self, thread_id: str) -> None:
        if not self._database.saver.conn.closed:
            await self._database.aquery(_RELEASE, [key(self._schema, thread_id)])
