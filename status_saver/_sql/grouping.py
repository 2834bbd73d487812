"""How a store takes a run's writes: in one transaction, side by side, or one after another.

We write no checkpoint SQL. To group writes on Postgres, the saver's own `put` and `put_writes` run
on a copy of the saver whose cursor only notes the statements. Those are then sent in one pipeline,
which the server runs as one transaction.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .. import _io as io
from .._local_writes import note_write
from .._names import CONF
from .._store.put_writes import batches
from .database import Database
from .dialects import POSTGRES

_Statement = tuple[str, str, Any]  # the cursor's method, the SQL, and the parameters


class Call(NamedTuple):
    function: Callable[..., object]
    """LangGraph's function that stores a checkpoint, or the saver's `put_writes`."""
    args: tuple[Any, ...]
    """A checkpoint's arguments differ between releases, and end with those of `put`."""
    is_checkpoint: bool = False

    @property
    def task(self) -> str:
        """Empty for a checkpoint."""
        return "" if self.is_checkpoint else str(self.args[2])


class Writer:
    def __init__(self, saver: io.Saver | None, *, is_async: bool, may_group: bool) -> None:
        """`saver` is None if the writes pass through someone else's code on their way."""
        names = ("aput", "aput_writes") if is_async else ("put", "put_writes")
        is_standard = all(_is_langgraphs_own(getattr(saver, name, None)) for name in names)
        # The memory and SQL savers gain nothing from concurrent writes.
        self.is_concurrent = not is_standard
        self._saver: Any = saver
        self.groups = is_standard and may_group and _can_group(saver)

    def store_together(self, calls: Sequence[Call]) -> io.Op[None]:
        yield from io.call(self._send, self._asend, calls)
        first = calls[0]
        note_write(first.args[-4 if first.is_checkpoint else 0][CONF]["thread_id"])

    def _send(self, calls: Sequence[Call]) -> None:
        statements = self._statements(calls)
        with self._saver._cursor(pipeline=True) as cursor:
            for method, sql, params in statements:
                getattr(cursor, method)(sql, params)

    async def _asend(self, calls: Sequence[Call]) -> None:
        if type(self._saver.serde) is JsonPlusSerializer:  # it holds the GIL, on a thread too
            statements = self._statements(calls)
        else:
            statements = await asyncio.to_thread(self._statements, calls)
        async with self._saver._cursor(pipeline=True) as cursor:
            for method, sql, params in statements:
                await getattr(cursor, method)(sql, params)

    def _statements(self, calls: Sequence[Call]) -> list[_Statement]:
        """The sync saver's methods serve an async saver too, because no I/O is done."""
        from langgraph.checkpoint.postgres import PostgresSaver

        cursor = _NotingCursor()
        saver = copy.copy(self._saver)
        vars(saver)["_cursor"] = cursor.open
        for call in calls:
            if call.is_checkpoint:
                PostgresSaver.put(saver, *call.args[-4:])
                continue
            config, writes, *task = call.args
            for batch in batches(writes, call.task):
                PostgresSaver.put_writes(saver, config, batch, *task)
        return cursor.statements


class _NotingCursor:
    def __init__(self) -> None:
        self.statements: list[_Statement] = []

    @contextlib.contextmanager
    def open(self, *, pipeline: bool) -> Iterator[_NotingCursor]:
        yield self

    def execute(self, sql: str, params: object) -> None:
        self.statements.append(("execute", sql, params))

    def executemany(self, sql: str, params: object) -> None:
        self.statements.append(("executemany", sql, params))


def _can_group(saver: Any) -> bool:
    """Not in the app's own pipeline or transaction, which one bad write would abort."""
    database = Database.of(saver)
    if not (database and database.dialect is POSTGRES and database.keeps_history) or saver.pipe:
        return False
    if database.is_pool:
        return True
    status = saver.conn.info.transaction_status.name
    return saver.conn.autocommit and status not in ("INTRANS", "INERROR")


def _is_langgraphs_own(method: Any) -> bool:
    """False for a method that an app has overridden, patched or instrumented."""
    function = getattr(method, "__func__", None)
    if not inspect.isfunction(function):
        return False
    return str(function.__globals__["__name__"]).startswith(_STANDARD_MODULES)


_STANDARD_MODULES = tuple(
    f"langgraph.checkpoint.{name}" for name in ("memory", "sqlite", "postgres")
)
