"""Our own queries on SQLite and Postgres: how the two differ, and how a query is sent."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from .. import _ops as ops

if TYPE_CHECKING:
    import psycopg

    Connection = psycopg.BaseConnection[object]


# How SQLite and Postgres differ, as far as our queries are concerned.

Statement = tuple[str, Sequence[object]]
Values = Collection[str] | Collection[int]


class Dialect(Protocol):
    param: str
    """The placeholder for a parameter."""
    writes_table: str
    value_column: str
    """The column of `writes_table` that has the serialized value."""
    python_order: str
    """The collation that sorts text as Python does."""
    savers_order: str
    """The collation of the saver's tables. Their keys serve no comparison in any other."""
    skip_locked: str
    no_blob: str
    """NULL, with the type of `value_column`."""

    def is_one_of(self, column: str, values: Values) -> Statement:
        """A condition, and its parameters."""

    def metadata_matches(self, filter: Mapping[str, Any]) -> Statement:
        """The condition that the saver's own `list(filter=...)` would use. It may be empty."""

    def load_metadata(self, stored: Any) -> Any: ...


# The saver stores NaN and Infinity as Python writes them, which is not JSON. One such thread would
# make a query fail for all.
_METADATA = "CAST(metadata AS TEXT)"
_WITH_NULLS = functools.reduce(
    lambda sql, pair: f"replace({sql}, '{pair[0]}{pair[1]}', '{pair[0]}null')",
    itertools.product((": ", ", ", "["), ("NaN", "Infinity", "-Infinity")),
    _METADATA,
)
_VALID_METADATA = f"CASE WHEN json_valid({_METADATA}) THEN {_METADATA} ELSE {_WITH_NULLS} END"


class Sqlite:
    param = "?"
    writes_table = "writes"
    value_column = "value"
    python_order = ""
    savers_order = ""
    skip_locked = ""
    no_blob = "NULL"

    def is_one_of(self, column: str, values: Values) -> Statement:
        # SQLite's JSON cuts a string off at a NUL, so such a string is a parameter of its own.
        with_nul = [value for value in values if isinstance(value, str) and "\0" in value]
        others = json.dumps([value for value in values if value not in with_nul])
        more = " UNION ALL SELECT ?" * len(with_nul)
        return f"({column} IN (SELECT value FROM json_each(?){more}))", [others, *with_nul]

    def metadata_matches(self, filter: Mapping[str, Any]) -> Statement:
        from langgraph.checkpoint.sqlite.utils import search_where

        where, values = search_where(None, dict(filter))
        return where.removeprefix("WHERE ").replace(_METADATA, _VALID_METADATA), values

    def load_metadata(self, stored: Any) -> Any:
        return json.loads(stored or "{}")


class Postgres:
    param = "%s"
    writes_table = "checkpoint_writes"
    value_column = "blob"
    python_order = 'COLLATE "C"'
    savers_order = 'COLLATE "default"'
    skip_locked = "FOR UPDATE SKIP LOCKED"
    no_blob = "NULL::bytea"

    def is_one_of(self, column: str, values: Values) -> Statement:
        # With `= ANY(...)`, a prepared statement may compare every row with every value.
        kind = "bigint" if isinstance(next(iter(values), ""), int) else "text"
        return f"({column} IN (SELECT unnest(%s::{kind}[])))", [list(values)]

    def metadata_matches(self, filter: Mapping[str, Any]) -> Statement:
        required = without_nones(filter)
        return ("metadata @> %s::jsonb", [json.dumps(required)]) if required else ("", [])

    def load_metadata(self, stored: Any) -> Any:
        return stored


SQLITE: Dialect = Sqlite()
POSTGRES: Dialect = Postgres()


def without_nones(filter: Mapping[str, Any]) -> dict[str, Any]:
    """Savers disagree on whether None matches a missing key, so the caller checks those keys."""
    return {key: value for key, value in filter.items() if value is not None}


# Our own queries, sent through the connection of a SQLite or Postgres saver.
#
# Any query can be made sync or async, whether the saver itself is sync or async.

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
        return own if own.is_running() else ops.running_loop() or own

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

    def rows(self, query: Query) -> ops.Op[list[Row]]:
        return ops.call(self.query, self.aquery, query)

    def named_rows(self, query: Query) -> ops.Op[list[dict[str, Any]]]:
        """Only on Postgres."""
        return ops.call(self._fetch, self._afetch, query)

    def check_side(self, *, is_async: bool) -> None:
        """Raise where a sync call would block the event loop that has to run its query."""
        if self._is_async and not is_async and ops.running_loop() is self.saver.loop:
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
    ) -> ops.Op[bool]:
        """Make all the writes or none. If `guard` changes no row, make none and return False.

        Inside the app's own transaction, the writes become part of that one. `waits=False` raises
        at once if another connection is writing to a SQLite file.
        """
        return ops.write(self._transaction, self._atransaction, writes, guard, waits)

    def _transaction(self, writes: Writes, guard: Statement | None, waits: bool) -> bool:
        saver = self.saver
        if self._is_async:
            self.check_side(is_async=False)
            work = self._atransaction(writes, guard, waits)
            return asyncio.run_coroutine_threadsafe(work, saver.loop).result()
        if self.dialect is SQLITE:
            with saver.cursor(transaction=False) as cursor:
                return ops.run(_on_sqlite(saver.conn, cursor, writes, guard, waits))
        with saver._cursor() as cursor, cursor.connection.transaction():
            return ops.run(_execute(cursor, saver.pipe, writes, guard))

    async def _atransaction(self, writes: Writes, guard: Statement | None, waits: bool) -> bool:
        saver = self.saver
        if not self._is_async:
            return await asyncio.to_thread(self._transaction, writes, guard, waits)
        if self.dialect is SQLITE:
            await saver.setup()
            async with saver.lock, saver.conn.cursor() as cursor:
                return await ops.arun(_on_sqlite(saver.conn, cursor, writes, guard, waits))
        async with saver._cursor() as cursor, cursor.connection.transaction():
            return await ops.arun(_execute(cursor, saver.pipe, writes, guard))


def is_database_error(error: Exception) -> bool:
    """Whether the error comes from the database or its driver, and not from one thread's data."""
    return type(error).__module__.startswith(("psycopg", "sqlite3"))


def is_missing_table(error: Exception) -> bool:
    return getattr(error, "sqlstate", None) == "42P01" or "no such table" in str(error)


def _on_sqlite(
    conn: Any, cursor: Any, writes: Writes, guard: Statement | None, waits: bool
) -> ops.Op[bool]:
    """In SQL, because `conn.commit()` does nothing on a connection with `autocommit=True`."""
    is_inside = conn.in_transaction
    if is_inside:
        yield from ops.as_is(cursor.execute, "SAVEPOINT status_saver")
    else:
        yield from _begin_on_sqlite(cursor, waits)
    try:
        is_wanted = yield from _execute(cursor, None, writes, guard)
        yield from ops.as_is(cursor.execute, "RELEASE status_saver" if is_inside else "COMMIT")
    except BaseException:
        undo = ["ROLLBACK TO status_saver", "RELEASE status_saver"] if is_inside else ["ROLLBACK"]
        for statement in undo if conn.in_transaction else ():
            yield from ops.as_is(cursor.execute, statement)
        raise
    if is_inside and getattr(conn, "autocommit", None) is False:
        # Such a connection is always in a transaction, which the saver commits at each write too.
        yield from ops.as_is(conn.commit)
    return is_wanted


def _begin_on_sqlite(cursor: Any, waits: bool) -> ops.Op[None]:
    if waits:
        return (yield from ops.as_is(cursor.execute, "BEGIN IMMEDIATE"))
    yield from ops.as_is(cursor.execute, "PRAGMA busy_timeout")
    (timeout,) = _values((yield from ops.call(cursor.fetchone, cursor.fetchone)))
    yield from ops.as_is(cursor.execute, "PRAGMA busy_timeout = 0")
    try:
        yield from ops.as_is(cursor.execute, "BEGIN IMMEDIATE")
    finally:
        yield from ops.as_is(cursor.execute, f"PRAGMA busy_timeout = {timeout}")


def _execute(cursor: Any, pipe: Any, writes: Writes, guard: Statement | None) -> ops.Op[bool]:
    """`cursor` is sync under `ops.run`, and async under `ops.arun`."""
    if guard:
        yield from ops.as_is(cursor.execute, *guard)
        if pipe:
            yield from ops.as_is(pipe.sync)
        if cursor.rowcount < 1:
            return False
    for sql, rows in writes:
        if rows == [()]:
            yield from ops.as_is(cursor.execute, sql)
        elif len(rows) == 1:
            yield from ops.as_is(cursor.execute, sql, rows[0])
        elif rows:
            yield from ops.as_is(cursor.executemany, sql, rows)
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
