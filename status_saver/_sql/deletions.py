"""The rows of a SQLite or Postgres saver's tables that `prune` and `purge` delete."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .. import _ops as ops
from .database import POSTGRES, Database, Dialect, Writes

_VERSIONS = (
    "SELECT v.key, v.value FROM checkpoints, jsonb_each_text(checkpoint->'channel_versions') v"
)
# The size of a row's values, before any compression.
_SIZES = {
    "checkpoints": "length(CAST(checkpoint AS {text})) + length(CAST(metadata AS {text}))",
    "writes": "length(value)",
    "checkpoint_writes": "length(blob)",
    "checkpoint_blobs": "length(blob)",
}


class Rows(NamedTuple):
    table: str
    where: str
    params: Sequence[object]


def of_checkpoints(
    dialect: Dialect, thread_id: str, ids_by_ns: Mapping[str, Collection[str]]
) -> list[Rows]:
    rows = []
    in_ns = f"thread_id = {dialect.param} AND checkpoint_ns = {dialect.param}"
    for ns, ids in ids_by_ns.items():
        is_doomed, doomed = dialect.is_one_of("checkpoint_id", ids)
        params = [thread_id, ns, *doomed]
        tables = ("checkpoints", dialect.writes_table)
        rows += [Rows(table, f"{in_ns} AND {is_doomed}", params) for table in tables]
        if dialect is POSTGRES:
            # Not every unused blob, because a run stores its blobs before their checkpoint.
            unused = f"""
                {in_ns} AND (channel, version) IN (
                    {_VERSIONS} WHERE {in_ns} AND {is_doomed}
                    EXCEPT {_VERSIONS} WHERE {in_ns} AND NOT {is_doomed}
                )
            """
            rows.append(Rows("checkpoint_blobs", unused, [thread_id, ns, *params, *params]))
    return rows


def of_threads(dialect: Dialect, thread_ids: Collection[str], unless_newer_than: str) -> list[Rows]:
    """No rows at all, if one of the threads has a checkpoint that is newer than the given id."""
    is_doomed, ids = dialect.is_one_of("thread_id", thread_ids)
    where = f"""
        {is_doomed} AND NOT EXISTS (
            SELECT 1 FROM checkpoints
            WHERE {is_doomed} AND checkpoint_ns = '' AND checkpoint_id > {dialect.param}
        )
    """
    others = [dialect.writes_table, *(["checkpoint_blobs"] if dialect is POSTGRES else [])]
    return [
        Rows("checkpoints", where, [*ids, *ids, unless_newer_than]),
        *(Rows(table, is_doomed, ids) for table in others),
    ]


def measure(database: Database, rows: Sequence[Rows]) -> ops.Op[tuple[int, int]]:
    """How many rows there are, and how many bytes they hold."""
    count = size = 0
    for table, where, params in rows:
        of_row = _SIZES[table].format(text="TEXT" if database.dialect is POSTGRES else "BLOB")
        sql = f"SELECT count(*), coalesce(sum({of_row}), 0) FROM {table} WHERE {where}"
        ((rows_here, size_here),) = yield from database.rows((sql, params))
        count += rows_here
        size += int(size_here)
    return count, size


def delete(database: Database, rows: Sequence[Rows], also: Writes) -> ops.Op[bool]:
    """All at once, with the writes `also`. If the first of `rows` are none, nothing changes."""
    first, *others = [(f"DELETE FROM {r.table} WHERE {r.where}", tuple(r.params)) for r in rows]
    if database.dialect is not POSTGRES:
        return (yield from database.transaction([*((s, [p]) for s, p in others), *also], first))
    # One statement, because a pooler in statement mode allows no transaction.
    parts = [f"first AS ({first[0]} RETURNING 1)"]
    parts += [f"d{n} AS ({sql} AND EXISTS (TABLE first))" for n, (sql, _) in enumerate(others)]
    params = [param for _, params in (first, *others) for param in params]
    statement = f"WITH {', '.join(parts)} SELECT 1 FROM first LIMIT 1", params
    if also:
        return (yield from database.transaction(also, statement))
    return bool((yield from database.rows(statement)))
