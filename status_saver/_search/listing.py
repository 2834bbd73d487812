"""Finding the threads of a store: one query on SQLite and Postgres, `list` elsewhere.

Both give the threads that may be in a wanted state, in order. The caller checks each by the rules.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple

from .. import _io as io
from .._core.cursor import Position
from .._core.threads import ThreadState
from .._databases import Database, Statement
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
    SELECT checkpoint_id, thread_id FROM heads h WHERE checkpoint_id IS NOT NULL {conditions}
    ORDER BY {order} {limit}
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


class Wanted(NamedTuple):
    states: frozenset[ThreadState]
    filter: dict[str, Any] | None
    oldest_first: bool
    after: Position | None
    most: int | None


def positions(inner: io.Saver, wanted: Wanted) -> io.Steps[list[Position]]:
    database = Database.of(inner)
    if database and database.keeps_history:
        return list(map(Position._make, (yield from database.rows(_query(database, wanted)))))
    every, matching = _Heads(inner), _Heads(inner)
    try:
        yield from io.scan(inner, None, every.add)
    except (NotImplementedError, ValueError) as error:
        raise every.unlistable(error) from error
    every.check_whole()
    found = every.positions()
    if filter := without_nones(wanted.filter):
        yield from io.scan(inner, None, matching.add, filter=filter)
        found &= matching.positions()
    if after := wanted.after:
        found = {each for each in found if (each > after if wanted.oldest_first else each < after)}
    return sorted(found, reverse=not wanted.oldest_first)[: wanted.most]


def without_nones(filter: dict[str, Any] | None) -> dict[str, Any]:
    """Savers disagree on whether None matches a missing key, so the caller checks those keys."""
    return {key: value for key, value in (filter or {}).items() if value is not None}


def _query(database: Database, wanted: Wanted) -> Statement:
    sqlite = database.kind == "sqlite"
    heads, c, mark = (_SQLITE_HEADS, "", "?") if sqlite else (_POSTGRES_HEADS, 'COLLATE "C"', "%s")
    direction, beyond = ("ASC", ">") if wanted.oldest_first else ("DESC", "<")
    conditions, params = "", list[object](wanted.after or ())
    if wanted.after:
        conditions += f"AND (checkpoint_id {c}, thread_id {c}) {beyond} ({mark}, {mark})"
    if wanted.states <= _ROW_OF_STATE.keys():
        rows = ", ".join(str(_ROW_OF_STATE[state]) for state in sorted(wanted.states))
        table = "writes" if sqlite else "checkpoint_writes"
        conditions += _HAS_ROW.format(table=table, condition=f"idx IN ({rows})")
    if filter := (wanted.filter if sqlite else without_nones(wanted.filter)):
        if sqlite:
            from langgraph.checkpoint.sqlite.utils import search_where

            where, values = search_where(None, filter)
        else:
            where, values = "metadata @> %s::jsonb", [json.dumps(filter)]
        conditions += _HAS_ROW.format(table="checkpoints", condition=where.removeprefix("WHERE "))
        params += values
    order = f"checkpoint_id {c} {direction}, thread_id {c} {direction}"
    limit = f"LIMIT {wanted.most}" if wanted.most else ""
    return _SEARCH.format(heads=heads, conditions=conditions, order=order, limit=limit), params


class _Heads:
    """The last checkpoint of each thread, from a listing in any order."""

    def __init__(self, inner: io.Saver) -> None:
        self._inner = inner
        self._heads: dict[str, str] = {}
        self._listed = 0

    def add(self, saved: CheckpointTuple) -> None:
        self._listed += 1
        if not saved.config[CONF].get("checkpoint_ns"):
            id = str(saved.config[CONF]["thread_id"])
            self._heads[id] = max(saved.checkpoint["id"], self._heads.get(id, ""))

    def positions(self) -> set[Position]:
        return {Position(head, id) for id, head in self._heads.items()}

    def check_whole(self) -> None:
        known = getattr(self._inner.list, "__module__", "").startswith(_LISTS_ALL)
        if not known and self._listed in (0, _SEARCH_LIMIT):
            raise self.unlistable(
                "its list(None) gave nothing, which some savers do when they are not empty"
                if not self._listed
                else f"its list(None) stopped at {_SEARCH_LIMIT:,} checkpoints"
            )

    def unlistable(self, why: object) -> NotImplementedError:
        reason = why if isinstance(why, str) else f"its list(None) raised {type(why).__name__}"
        return NotImplementedError(
            f"{type(self._inner).__name__} cannot list its threads: {reason}. Keep the thread ids "
            f"yourself, and call status(thread_id) for each."
        )
