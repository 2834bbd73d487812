"""Our own queries, sent through the connection of a SQLite or Postgres saver.

Any query can be made sync or async, whether the saver itself is sync or async.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _io as io
from .dialects import POSTGRES, SQLITE, Dialect, Statement

if TYPE_CHECKING:
    import psycopg

    Connection = psycopg.BaseConnection[object]

Row = tuple[Any, ...]
# On Postgres, a function can choose the statement for the connection that is about to run it.
Query = str | Statement | Callable[["Connection"], Statement]
Writes = Sequence[tuple[str, list[Row]]]  # each statement is run once for each row of parameters

_BYTEA = 17  # the oid of that Postgres type


class Database:
    def __init__(self, saver: Any, dialect: Dialect, *, is_async: bool) -> None:
        self.saver = saver
        self.dialect = dialect
        self._is_async = is_async

    @classmethod
    def of(cls, saver: Any) -> Database | None:
        if _is_a(saver, "sqlite", "SqliteSaver"):
            return cls(saver, SQLITE, is_async=False)
        if _is_a(saver, "sqlite.aio", "AsyncSqliteSaver"):
            return cls(saver, SQLITE, is_async=True)
        if _is_a(saver, "postgres.base", "BasePostgresSaver") and hasattr(saver, "_cursor"):
            is_async = inspect.isasyncgenfunction(inspect.unwrap(saver._cursor))
            return cls(saver, POSTGRES, is_async=is_async)
        return None

    @property
    def source(self) -> object:
        """The saver's connection or pool."""
        return self.saver.conn

    @property
    def is_pool(self) -> bool:
        return not hasattr(self.source, "cursor")

    @property
    def event_loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop on which an async saver's queries run."""
        if not self._is_async:
            return None
        own: asyncio.AbstractEventLoop = self.saver.loop
        return own if own.is_running() else io.running_loop() or own

    @property
    def keeps_history(self) -> bool:
        """False for the shallow Postgres savers, whose tables differ."""
        shallow = ("ShallowPostgresSaver", "AsyncShallowPostgresSaver")
        return not any(_is_a(self.saver, "postgres.shallow", name) for name in shallow)

    @property
    def has_standard_reads(self) -> bool:
        """Whether a query of ours may stand in for the saver's reads, which apps can replace."""
        saver = self.saver
        readers = (saver.get_tuple, saver.aget_tuple, saver.list, saver.alist)
        modules = (getattr(reader, "__module__", "") for reader in readers)
        return self.keeps_history and all(m.startswith("langgraph.checkpoint.") for m in modules)

    def rows(self, query: Query) -> io.Op[list[Row]]:
        return io.call(self.query, self.aquery, query)

    def named_rows(self, query: Query) -> io.Op[list[dict[str, Any]]]:
        """Only on Postgres."""
        return io.call(self._fetch, self._afetch, query)

    def check_side(self, *, is_async: bool) -> None:
        """Raise where a sync call would block the event loop that has to run its query."""
        if self._is_async and not is_async and io.running_loop() is self.saver.loop:
            raise asyncio.InvalidStateError(
                f"Synchronous calls to {type(self.saver).__name__} must come from another thread. "
                f"On its own event loop use the async methods, such as `graph.ainvoke`."
            )

    def query(self, query: Query) -> list[Row]:
        return list(map(_values, self._fetch(query)))

    async def aquery(self, query: Query) -> list[Row]:
        return list(map(_values, await self._afetch(query)))

    def _fetch(self, query: Query) -> list[Any]:
        saver = self.saver
        if self._is_async:
            self.check_side(is_async=False)
            return asyncio.run_coroutine_threadsafe(self._afetch(query), saver.loop).result()
        if self.dialect is SQLITE:
            with saver.cursor(transaction=False) as cursor:
                return list(cursor.execute(*_statement(query, saver.conn)))
        with saver._cursor(pipeline=bool(saver.pipe)) as cursor:
            if saver.pipe:
                # Before this, the connection cannot tell if it is in a transaction.
                saver.pipe.sync()
            sql, params = _statement(query, cursor.connection)
            return _with_text_decoded(cursor, cursor.execute(sql, params or None).fetchall())

    async def _afetch(self, query: Query) -> list[Any]:
        saver = self.saver
        if not self._is_async:
            return await asyncio.to_thread(self._fetch, query)
        if self.dialect is SQLITE:
            await saver.setup()
            async with saver.lock, saver.conn.execute(*_statement(query, saver.conn)) as cursor:
                return list(await cursor.fetchall())
        async with saver._cursor(pipeline=bool(saver.pipe)) as cursor:
            if saver.pipe:
                await saver.pipe.sync()
            sql, params = _statement(query, cursor.connection)
            await cursor.execute(sql, params or None)
            return _with_text_decoded(cursor, await cursor.fetchall())

    # Writing

    def transaction(
        self, writes: Writes, guard: Statement | None = None, *, waits: bool = True
    ) -> io.Op[bool]:
        """Make all the writes or none. If `guard` changes no row, make none and return False.

        Inside the app's own transaction, the writes become part of that one. `waits=False` raises
        at once if another connection is writing to a SQLite file.
        """
        return io.write(self._transaction, self._atransaction, writes, guard, waits)

    def _transaction(self, writes: Writes, guard: Statement | None, waits: bool) -> bool:
        saver = self.saver
        if self._is_async:
            self.check_side(is_async=False)
            work = self._atransaction(writes, guard, waits)
            return asyncio.run_coroutine_threadsafe(work, saver.loop).result()
        if self.dialect is SQLITE:
            with saver.cursor(transaction=False) as cursor:
                return io.run(_on_sqlite(saver.conn, cursor, writes, guard, waits))
        with saver._cursor() as cursor, cursor.connection.transaction():
            return io.run(_execute(cursor, saver.pipe, writes, guard))

    async def _atransaction(self, writes: Writes, guard: Statement | None, waits: bool) -> bool:
        saver = self.saver
        if not self._is_async:
            return await asyncio.to_thread(self._transaction, writes, guard, waits)
        if self.dialect is SQLITE:
            await saver.setup()
            async with saver.lock, saver.conn.cursor() as cursor:
                return await io.arun(_on_sqlite(saver.conn, cursor, writes, guard, waits))
        async with saver._cursor() as cursor, cursor.connection.transaction():
            return await io.arun(_execute(cursor, saver.pipe, writes, guard))


def is_database_error(error: Exception) -> bool:
    """Whether the error comes from the database or its driver, and not from one thread's data."""
    return type(error).__module__.startswith(("psycopg", "sqlite3"))


def is_missing_table(error: Exception) -> bool:
    return getattr(error, "sqlstate", None) == "42P01" or "no such table" in str(error)


def _on_sqlite(
    conn: Any, cursor: Any, writes: Writes, guard: Statement | None, waits: bool
) -> io.Op[bool]:
    """In SQL, because `conn.commit()` does nothing on a connection with `autocommit=True`."""
    is_inside = conn.in_transaction
    if is_inside:
        yield from io.as_is(cursor.execute, "SAVEPOINT status_saver")
    else:
        yield from _begin_on_sqlite(cursor, waits)
    try:
        is_wanted = yield from _execute(cursor, None, writes, guard)
        yield from io.as_is(cursor.execute, "RELEASE status_saver" if is_inside else "COMMIT")
    except BaseException:
        undo = ["ROLLBACK TO status_saver", "RELEASE status_saver"] if is_inside else ["ROLLBACK"]
        for statement in undo if conn.in_transaction else ():
            yield from io.as_is(cursor.execute, statement)
        raise
    if is_inside and getattr(conn, "autocommit", None) is False:
        # Such a connection is always in a transaction, which the saver commits at each write too.
        yield from io.as_is(conn.commit)
    return is_wanted


def _begin_on_sqlite(cursor: Any, waits: bool) -> io.Op[None]:
    if waits:
        return (yield from io.as_is(cursor.execute, "BEGIN IMMEDIATE"))
    yield from io.as_is(cursor.execute, "PRAGMA busy_timeout")
    (timeout,) = _values((yield from io.call(cursor.fetchone, cursor.fetchone)))
    yield from io.as_is(cursor.execute, "PRAGMA busy_timeout = 0")
    try:
        yield from io.as_is(cursor.execute, "BEGIN IMMEDIATE")
    finally:
        yield from io.as_is(cursor.execute, f"PRAGMA busy_timeout = {timeout}")


def _execute(cursor: Any, pipe: Any, writes: Writes, guard: Statement | None) -> io.Op[bool]:
    """`cursor` is sync under `io.run`, and async under `io.arun`."""
    if guard:
        yield from io.as_is(cursor.execute, *guard)
        if pipe:
            yield from io.as_is(pipe.sync)
        if cursor.rowcount < 1:
            return False
    for sql, rows in writes:
        if rows == [()]:
            yield from io.as_is(cursor.execute, sql)
        elif len(rows) == 1:
            yield from io.as_is(cursor.execute, sql, rows[0])
        elif rows:
            yield from io.as_is(cursor.executemany, sql, rows)
    return True


def _with_text_decoded(cursor: Any, rows: list[Any]) -> list[Any]:
    """On a database with the encoding SQL_ASCII, psycopg gives text as bytes."""
    if cursor.connection.pgconn.parameter_status(b"client_encoding") == b"SQL_ASCII":
        names = [column.name for column in cursor.description if column.type_code != _BYTEA]
        for row in rows:
            row.update({name: row[name].decode() for name in names if type(row[name]) is bytes})
    return rows


def _values(row: Any) -> Row:
    return tuple(row.values() if isinstance(row, dict) else row)


def _statement(query: Query, connection: Connection) -> Statement:
    if isinstance(query, str):
        return query, ()
    return query(connection) if callable(query) else query


def _is_a(saver: Any, module: str, name: str) -> bool:
    """isinstance, without importing a package that the app does not use."""
    kind = getattr(sys.modules.get(f"langgraph.checkpoint.{module}"), name, None)
    return kind is not None and isinstance(saver, kind)
