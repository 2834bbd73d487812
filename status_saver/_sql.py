"""Our own queries, sent through the connection of a SQLite or Postgres saver.

Any query can be made sync or async, whether the saver itself is sync or async.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from . import _io as io

if TYPE_CHECKING:
    import psycopg

    Connection = psycopg.BaseConnection[object]

Row = tuple[Any, ...]
Statement = tuple[str, Sequence[object]]
# On Postgres, a function can choose the statement for the connection that is about to run it.
Query = str | Statement | Callable[["Connection"], Statement]


class Database:
    def __init__(self, saver: Any, kind: Literal["sqlite", "postgres"], *, is_async: bool) -> None:
        self.saver = saver
        self.kind = kind
        self._is_async = is_async

    @classmethod
    def of(cls, saver: Any) -> Database | None:
        if _is_a(saver, "sqlite", "SqliteSaver"):
            return cls(saver, "sqlite", is_async=False)
        if _is_a(saver, "sqlite.aio", "AsyncSqliteSaver"):
            return cls(saver, "sqlite", is_async=True)
        if _is_a(saver, "postgres.base", "BasePostgresSaver") and hasattr(saver, "_cursor"):
            is_async = inspect.isasyncgenfunction(inspect.unwrap(saver._cursor))
            return cls(saver, "postgres", is_async=is_async)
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

    def rows(self, query: Query) -> io.Op[list[Row]]:
        return io.call(self.query, self.aquery, query)

    def check_side(self, *, is_async: bool) -> None:
        """Raise where a sync call would block the event loop that has to run its query."""
        if self._is_async and not is_async and io.running_loop() is self.saver.loop:
            raise asyncio.InvalidStateError(
                f"Synchronous calls to {type(self.saver).__name__} must come from another thread. "
                f"On its own event loop use the async methods, such as `graph.ainvoke`."
            )

    def query(self, query: Query) -> list[Row]:
        saver = self.saver
        if self._is_async:
            self.check_side(is_async=False)
            return asyncio.run_coroutine_threadsafe(self.aquery(query), saver.loop).result()
        if self.kind == "sqlite":
            with saver.cursor(transaction=False) as cursor:
                return [tuple(row) for row in cursor.execute(*_statement(query, saver.conn))]
        with saver._cursor(pipeline=bool(saver.pipe)) as cursor:
            if saver.pipe:
                # Before this, the connection cannot tell if it is in a transaction.
                saver.pipe.sync()
            sql, params = _statement(query, cursor.connection)
            return [tuple(row.values()) for row in cursor.execute(sql, params or None).fetchall()]

    async def aquery(self, query: Query) -> list[Row]:
        saver = self.saver
        if not self._is_async:
            return await asyncio.to_thread(self.query, query)
        if self.kind == "sqlite":
            await saver.setup()
            async with saver.lock, saver.conn.execute(*_statement(query, saver.conn)) as cursor:
                return [tuple(row) for row in await cursor.fetchall()]
        async with saver._cursor(pipeline=bool(saver.pipe)) as cursor:
            if saver.pipe:
                await saver.pipe.sync()
            sql, params = _statement(query, cursor.connection)
            await cursor.execute(sql, params or None)
            return [tuple(row.values()) for row in await cursor.fetchall()]


def _statement(query: Query, connection: Connection) -> Statement:
    if isinstance(query, str):
        return query, ()
    return query(connection) if callable(query) else query


def _is_a(saver: Any, module: str, name: str) -> bool:
    """isinstance, without importing a package that the app does not use."""
    kind = getattr(sys.modules.get(f"langgraph.checkpoint.{module}"), name, None)
    return kind is not None and isinstance(saver, kind)
