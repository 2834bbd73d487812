"""Our own queries, sent through the connection of a SQLite or Postgres saver.

Each query can be made from either side, whichever side the saver is on.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

Row = tuple[Any, ...]
Note = Callable[[Any], None]


class Database:
    def __init__(self, saver: Any, kind: Literal["sqlite", "postgres"], *, is_async: bool) -> None:
        self.saver, self.kind, self._is_async = saver, kind, is_async

    @classmethod
    def of(cls, saver: Any) -> Database | None:
        if _is_a(saver, "sqlite", "SqliteSaver"):
            return cls(saver, "sqlite", is_async=False)
        if _is_a(saver, "sqlite.aio", "AsyncSqliteSaver"):
            return cls(saver, "sqlite", is_async=True)
        if _is_a(saver, "postgres.base", "BasePostgresSaver") and hasattr(saver, "_cursor"):
            return cls(saver, "postgres", is_async=isinstance(saver.lock, asyncio.Lock))
        return None

    @property
    def keeps_history(self) -> bool:
        """False for the shallow Postgres savers, whose tables differ."""
        shallow = ("ShallowPostgresSaver", "AsyncShallowPostgresSaver")
        return not any(_is_a(self.saver, "postgres.shallow", name) for name in shallow)

    def query(self, sql: str, params: Sequence[Any] = (), note: Note | None = None) -> list[Row]:
        """The rows of `sql`. On Postgres, `note` is shown the connection that ran it."""
        saver = self.saver
        if self._is_async:
            if _running_loop() is saver.loop:
                raise asyncio.InvalidStateError(
                    f"Synchronous calls to {type(saver).__name__} must come from another thread. "
                    f"On its own event loop use the async methods, such as `graph.ainvoke`."
                )
            rows = asyncio.run_coroutine_threadsafe(self.aquery(sql, params, note), saver.loop)
            return rows.result()
        if self.kind == "sqlite":
            with saver.cursor(transaction=False) as cursor:
                return [tuple(row) for row in cursor.execute(sql, params)]
        with saver._cursor(pipeline=bool(saver.pipe)) as cursor:
            cursor.execute(sql, params or None, prepare=False if note else None)
            return _rows(cursor.fetchall(), cursor.connection, note)

    async def aquery(
        self, sql: str, params: Sequence[Any] = (), note: Note | None = None
    ) -> list[Row]:
        saver = self.saver
        if not self._is_async:
            return await asyncio.to_thread(self.query, sql, params, note)
        if self.kind == "sqlite":
            await saver.setup()
            async with saver.lock, saver.conn.execute(sql, params) as cursor:
                return [tuple(row) for row in await cursor.fetchall()]
        async with saver._cursor(pipeline=bool(saver.pipe)) as cursor:
            await cursor.execute(sql, params or None, prepare=False if note else None)
            return _rows(await cursor.fetchall(), cursor.connection, note)


def _rows(rows: list[dict[str, Any]], connection: Any, note: Note | None) -> list[Row]:
    if note:
        note(connection)
    return [tuple(row.values()) for row in rows]


def _is_a(saver: Any, module: str, name: str) -> bool:
    """isinstance, without importing a package that the app does not use."""
    kind = getattr(sys.modules.get(f"langgraph.checkpoint.{module}"), name, None)
    return kind is not None and isinstance(saver, kind)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
