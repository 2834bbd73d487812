"""Listing the threads that may match a search: one query on SQLite and Postgres, `list` elsewhere.

The result may contain threads that do not match, but never lacks one that does.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple

from .. import _io as io
from .._habits import SEARCH_LIMIT, lists_everything
from .._index.finished import MAY_BE_UNFINISHED
from .._index.tables import Index
from .._names import CONF, ERROR, INTERRUPT
from .._sql import Database, Statement
from .._store.cursor import Position
from .._store.thread_status import ThreadState, is_known_to_be_done

# The latest top-level checkpoint of every thread. Both queries skip along the primary key from one
# thread to the next, so they read one row for each thread and not one for each checkpoint.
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
_SOME_HEADS = """
    heads(thread_id, checkpoint_id) AS (
        SELECT thread_id, max(checkpoint_id) FROM checkpoints
        WHERE {is_wanted} AND checkpoint_ns = '' GROUP BY thread_id
    )
"""
_SEARCH = """
    WITH RECURSIVE {heads}
    SELECT checkpoint_id, thread_id FROM heads h WHERE checkpoint_id IS NOT NULL {conditions}
    ORDER BY {order} {limit}
"""
_HAS_ROW = """
    AND (SELECT 1 FROM {table} WHERE thread_id = h.thread_id AND checkpoint_ns = ''
         AND checkpoint_id = h.checkpoint_id AND {condition} LIMIT 1) IS NOT NULL
"""
# A thread in one of these states has a pending write with this `idx` on its latest checkpoint.
_ROW_OF_STATE = {"waiting": WRITES_IDX_MAP[INTERRUPT], "failed": WRITES_IDX_MAP[ERROR]}


class Wanted(NamedTuple):
    states: frozenset[ThreadState]
    filter: dict[str, Any] | None
    oldest_first: bool
    after: Position | None
    most: int | None  # the maximum number of candidates


def candidates(inner: io.Saver, wanted: Wanted, index: Index | None) -> io.Op[list[Position]]:
    """In the order that `wanted` asks for. The index has only unfinished threads."""
    if index is None:
        return (yield from scan_threads(inner, wanted))
    changed = yield from index.changed_thread_ids()
    found = yield from changed_threads(index.database, wanted, changed)
    found += yield from index.threads(
        wanted.states,
        leaving_out=changed,
        on_checkpoint=metadata_condition(index.database, wanted.filter),
        oldest_first=wanted.oldest_first,
        after=wanted.after,
        most=wanted.most,
    )
    return sorted(found, reverse=not wanted.oldest_first)[: wanted.most]


def changed_threads(
    database: Database, wanted: Wanted, thread_ids: Collection[str]
) -> io.Op[list[Position]]:
    """The candidates among the threads that are in the index's change log."""
    if not thread_ids:
        return []
    is_changed, param = database.is_one_of("thread_id", thread_ids)
    sql, params = _query(database, wanted, _SOME_HEADS.format(is_wanted=is_changed))
    return list(map(Position._make, (yield from database.rows((sql, [param, *params])))))


def scan_threads(inner: io.Saver, wanted: Wanted) -> io.Op[list[Position]]:
    """The candidates among all threads."""
    database = Database.of(inner)
    if database and database.keeps_history:
        heads = _SQLITE_HEADS if database.kind == "sqlite" else _POSTGRES_HEADS
        rows = yield from database.rows(_query(database, wanted, heads))
        return list(map(Position._make, rows))
    found = yield from _list_every_checkpoint(inner, wanted)
    if after := wanted.after:
        found = {each for each in found if (each > after if wanted.oldest_first else each < after)}
    return sorted(found, reverse=not wanted.oldest_first)[: wanted.most]


def without_nones(filter: dict[str, Any] | None) -> dict[str, Any]:
    """Savers disagree on whether None matches a missing key, so the caller checks those keys."""
    return {key: value for key, value in (filter or {}).items() if value is not None}


def _list_every_checkpoint(inner: io.Saver, wanted: Wanted) -> io.Op[set[Position]]:
    heads = _Heads(inner)
    try:
        yield from io.scan(inner, None, heads.add)
    except (NotImplementedError, ValueError) as error:
        raise heads.cannot_list(f"its list(None) raised {type(error).__name__}") from error
    heads.check_complete()
    found = heads.positions() if "done" in wanted.states else heads.positions() - heads.done
    filter = without_nones(wanted.filter)
    if not filter:
        return found
    matching = _Heads(inner)
    try:
        yield from io.scan(inner, None, matching.add, filter=filter)
    except ValueError as error:
        raise NotImplementedError(
            f"{type(inner).__name__} cannot filter by the metadata keys {sorted(filter)}. Leave "
            f"out the filter. You can put such values into the thread id, or into the question."
        ) from error
    return found & matching.positions()


def _query(database: Database, wanted: Wanted, heads: str) -> Statement:
    is_sqlite = database.kind == "sqlite"
    collate = database.collate
    conditions = ""
    params: list[object] = []
    if wanted.after:
        comparison = ">" if wanted.oldest_first else "<"
        conditions += f"AND (checkpoint_id {collate}, thread_id {collate}) "
        conditions += f"{comparison} ({database.param}, {database.param})"
        params += wanted.after
    if wanted.states <= _ROW_OF_STATE.keys():
        indexes = ", ".join(str(_ROW_OF_STATE[state]) for state in sorted(wanted.states))
        table = "writes" if is_sqlite else "checkpoint_writes"
        conditions += _HAS_ROW.format(table=table, condition=f"idx IN ({indexes})")
    elif "done" not in wanted.states and not is_sqlite:
        conditions += MAY_BE_UNFINISHED
    condition, values = metadata_condition(database, wanted.filter)
    if condition:
        conditions += _HAS_ROW.format(table="checkpoints", condition=condition)
        params += values
    direction = "ASC" if wanted.oldest_first else "DESC"
    sql = _SEARCH.format(
        heads=heads,
        conditions=conditions,
        order=f"checkpoint_id {collate} {direction}, thread_id {collate} {direction}",
        limit=f"LIMIT {wanted.most}" if wanted.most else "",
    )
    return sql, params


def metadata_condition(database: Database, filter: dict[str, Any] | None) -> Statement:
    """The condition that the saver's own `list(filter=...)` would use."""
    if database.kind == "postgres":
        required = without_nones(filter)
        return ("metadata @> %s::jsonb", [json.dumps(required)]) if required else ("", [])
    from langgraph.checkpoint.sqlite.utils import search_where

    where, values = search_where(None, filter or {})
    return where.removeprefix("WHERE "), values


class _Heads:
    """The last checkpoint of each thread, from a listing in any order."""

    def __init__(self, inner: io.Saver) -> None:
        self._inner = inner
        self._heads: dict[str, str] = {}
        self._listed = 0
        self.done: set[Position] = set()

    def add(self, saved: CheckpointTuple) -> None:
        self._listed += 1
        if not saved.config[CONF].get("checkpoint_ns"):
            id = str(saved.config[CONF]["thread_id"])
            if saved.checkpoint["id"] > self._heads.get(id, ""):
                self._heads[id] = saved.checkpoint["id"]
                if is_known_to_be_done(saved):
                    self.done.add(Position(saved.checkpoint["id"], id))

    def positions(self) -> set[Position]:
        return {Position(head, id) for id, head in self._heads.items()}

    def check_complete(self) -> None:
        """Some savers return a short list instead of raising."""
        if lists_everything(self._inner):
            return
        if self._listed == 0:
            raise self.cannot_list(
                "its list(None) gave nothing, which some savers do when they are not empty"
            )
        if self._listed == SEARCH_LIMIT:
            raise self.cannot_list(f"its list(None) stopped at {SEARCH_LIMIT:,} checkpoints")

    def cannot_list(self, why: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self._inner).__name__} cannot list its threads: {why}. Keep the thread ids "
            f"yourself, and call status(thread_id) for each."
        )
