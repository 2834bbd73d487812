"""Several of a run's writes in one Postgres transaction.

We write no checkpoint SQL. The saver's own `put` and `put_writes` run on a copy of the saver whose
cursor only notes the statements. Those are then sent in one pipeline, which the server runs as one
transaction.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .._format.put_writes import batches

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

    @property
    def config(self) -> RunnableConfig:
        return cast(RunnableConfig, self.args[-4 if self.is_checkpoint else 0])

    def make(self, put: Callable[..., object], put_writes: Callable[..., object]) -> None:
        """With these methods in place of `function`."""
        if self.is_checkpoint:
            put(*self.args[-4:])
            return
        config, writes, *task = self.args
        for batch in batches(writes, self.task):
            put_writes(config, batch, *task)


def is_free(saver: Any) -> bool:
    """False in the app's own pipeline or transaction, which one bad write would abort."""
    conn = saver.conn
    if saver.pipe or not hasattr(conn, "cursor"):
        return not saver.pipe
    return conn.autocommit and conn.info.transaction_status.name not in ("INTRANS", "INERROR")


def send(saver: Any, calls: Sequence[Call]) -> None:
    statements = _statements(saver, calls)
    with saver._cursor(pipeline=len(statements) > 1) as cursor:
        for method, sql, params in statements:
            getattr(cursor, method)(sql, params)


async def asend(saver: Any, calls: Sequence[Call]) -> None:
    if type(saver.serde) is JsonPlusSerializer:  # it holds the GIL, on a thread too
        statements = _statements(saver, calls)
    else:
        statements = await asyncio.to_thread(_statements, saver, calls)
    async with saver._cursor(pipeline=len(statements) > 1) as cursor:
        for method, sql, params in statements:
            await getattr(cursor, method)(sql, params)


def _statements(saver: Any, calls: Sequence[Call]) -> list[_Statement]:
    """The sync saver's methods serve an async saver too, because no I/O is done."""
    from langgraph.checkpoint.postgres import PostgresSaver

    cursor = _NotingCursor()
    clone = copy.copy(saver)
    vars(clone)["_cursor"] = cursor.open
    for call in calls:
        call.make(partial(PostgresSaver.put, clone), partial(PostgresSaver.put_writes, clone))
    return cursor.statements


class _NotingCursor:
    def __init__(self) -> None:
        self.statements: list[_Statement] = []

    @contextlib.contextmanager
    def open(self, *, pipeline: bool) -> Iterator[_NotingCursor]:
        yield self

    def execute(self, sql: str, params: object) -> None:
        self.statements.append(("execute", sql, params))

    def executemany(self, sql: str, params: Sequence[object]) -> None:
        lone = [("execute", sql, params[0])] if len(params) == 1 else []  # this needs no pipeline
        self.statements += lone or [("executemany", sql, params)]
