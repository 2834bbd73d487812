"""Finding the threads of a store: one query on SQLite and Postgres, `list` elsewhere.

Both give thread ids, newest first, that may be in the wanted state. The caller loads each one as it
gets to it, so no cursor or saver lock is held meanwhile, and checks it by the rules.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple

from .._databases import Database
from .._langgraph.names import CONF, ERROR, INTERRUPT

# Each hops along the primary key from each thread to the next, so it reads one row a thread.
_SQLITE_HEADS = """
    threads(id) AS (
        SELECT min(thread_id) FROM checkpoints
        UNION ALL
        SELECT (SELECT min(thread_id) FROM checkpoints WHERE thread_id > id)
        FROM threads WHERE id IS NOT NULL
    ), heads(thread_id, checkpoint_id) AS (
        SELECT id, (
            SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = id AND checkpoint_ns = ''
        ) FROM threads LIMIT -1  -- the limit has each head looked up once, not once for each use
    )
"""
_POSTGRES_HEADS = """
    heads(thread_id, checkpoint_id) AS (
        (SELECT thread_id, checkpoint_id FROM checkpoints WHERE checkpoint_ns = ''
         ORDER BY thread_id DESC, checkpoint_ns DESC, checkpoint_id DESC LIMIT 1)
        UNION ALL
        SELECT next.* FROM heads h, LATERAL (
            SELECT thread_id, checkpoint_id FROM checkpoints
            WHERE thread_id < h.thread_id AND checkpoint_ns = ''
            ORDER BY thread_id DESC, checkpoint_ns DESC, checkpoint_id DESC LIMIT 1
        ) next
    )
"""
_SEARCH = """
    WITH RECURSIVE {heads}
    SELECT thread_id FROM heads h WHERE checkpoint_id IS NOT NULL {conditions}
    ORDER BY checkpoint_id {collate} DESC
"""
_HAS_ROW = """
    AND (SELECT 1 FROM {table} WHERE thread_id = h.thread_id AND checkpoint_ns = ''
         AND checkpoint_id = h.checkpoint_id AND {condition} LIMIT 1) IS NOT NULL
"""
_ROW_OF_STATE = {"waiting": WRITES_IDX_MAP[INTERRUPT], "failed": WRITES_IDX_MAP[ERROR]}

# Savers whose `list(None)` is known to go through every thread.
_LISTS_ALL = tuple(
    f"langgraph.checkpoint.{name}" for name in ("memory", "sqlite", "postgres", "mongodb", "mysql")
)
_SEARCH_LIMIT = 10_000  # where the Redis saver cuts a listing off, without a word


def thread_ids(inner: BaseCheckpointSaver[Any], state: str | None, filter: Any) -> list[str]:
    database = Database.of(inner)
    if database and database.keeps_history:
        return [id for (id,) in database.query(_query(database, state, filter))]
    heads = _Heads(inner)
    try:
        heads.add(map(_place, inner.list(None)))
    except (NotImplementedError, ValueError) as error:
        raise heads.unlistable(error) from error
    return heads.ids(map(_place, inner.list(None, filter=filter)) if filter else None)


async def athread_ids(inner: BaseCheckpointSaver[Any], state: str | None, filter: Any) -> list[str]:
    database = Database.of(inner)
    if database and database.keeps_history:
        return [id for (id,) in await database.aquery(_query(database, state, filter))]
    heads = _Heads(inner)
    try:
        async for saved in inner.alist(None):
            heads.add([_place(saved)])
    except (NotImplementedError, ValueError) as error:
        raise heads.unlistable(error) from error
    return heads.ids(
        [_place(s) async for s in inner.alist(None, filter=filter)] if filter else None
    )


def _query(database: Database, state: str | None, filter: Any) -> tuple[str, list[Any]]:
    sqlite = database.kind == "sqlite"
    conditions, params = "", []
    if state in _ROW_OF_STATE:
        table = "writes" if sqlite else "checkpoint_writes"
        conditions += _HAS_ROW.format(table=table, condition=f"idx = {_ROW_OF_STATE[state]}")
    if filter:
        if sqlite:
            from langgraph.checkpoint.sqlite.utils import search_where

            where, values = search_where(None, filter)
            condition, params = where.removeprefix("WHERE "), list(values)
        else:
            condition, params = "metadata @> %s::jsonb", [json.dumps(filter)]
        conditions += _HAS_ROW.format(table="checkpoints", condition=condition)
    heads, collate = (_SQLITE_HEADS, "") if sqlite else (_POSTGRES_HEADS, 'COLLATE "C"')
    return _SEARCH.format(heads=heads, conditions=conditions, collate=collate), params


Place = tuple[str, str, str]


def _place(saved: CheckpointTuple) -> Place:
    keys = saved.config[CONF]
    return keys["thread_id"], keys.get("checkpoint_ns", ""), saved.checkpoint["id"]


class _Heads:
    """The last checkpoint of each thread, from a listing in any order."""

    def __init__(self, inner: BaseCheckpointSaver[Any]) -> None:
        self._inner = inner
        self._heads: dict[str, str] = {}
        self._listed = 0

    def add(self, places: Iterable[Place]) -> None:
        for thread_id, ns, checkpoint_id in places:
            self._listed += 1
            if not ns:
                self._heads[thread_id] = max(checkpoint_id, self._heads.get(thread_id, ""))

    def ids(self, matching: Iterable[Place] | None) -> list[str]:
        known = getattr(self._inner.list, "__module__", "").startswith(_LISTS_ALL)
        if not known and self._listed in (0, _SEARCH_LIMIT):
            raise self.unlistable(
                "its list(None) gave nothing, which some savers do when they are not empty"
                if not self._listed
                else f"its list(None) stopped at {_SEARCH_LIMIT:,} checkpoints"
            )
        heads = self._heads
        if matching is not None:
            heads = {id: head for id, ns, head in matching if not ns and heads.get(id) == head}
        return sorted(heads, key=heads.__getitem__, reverse=True)

    def unlistable(self, why: object) -> NotImplementedError:
        reason = why if isinstance(why, str) else f"its list(None) raised {type(why).__name__}"
        return NotImplementedError(
            f"{type(self._inner).__name__} cannot list its threads: {reason}. Keep the thread ids "
            f"yourself, and call status(thread_id) for each."
        )
