"""The rows of a SQLite or Postgres saver's tables that `prune` and `purge` delete."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from .. import _io as io
from .database import Database, Writes
from .dialects import POSTGRES, Dialect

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
        if dialect is POSTGRES:
            # Not every unused blob, because a run stores its blobs before their checkpoint.
            unused = f"""
                {in_ns} AND (channel, version) IN (
                    {_VERSIONS} WHERE {in_ns} AND {is_doomed}
                    EXCEPT {_VERSIONS} WHERE {in_ns} AND NOT {is_doomed}
                )
            """
            rows.append(Rows("checkpoint_blobs", unused, [thread_id, ns, *params, *params]))
        tables = (dialect.writes_table, "checkpoints")
        rows += [Rows(table, f"{in_ns} AND {is_doomed}", params) for table in tables]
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


def measure(database: Database, rows: Sequence[Rows]) -> io.Op[tuple[int, int]]:
    """How many rows there are, and how many bytes they hold."""
    count = size = 0
    for table, where, params in rows:
        of_row = _SIZES[table].format(text="TEXT" if database.dialect is POSTGRES else "BLOB")
        sql = f"SELECT count(*), coalesce(sum({of_row}), 0) FROM {table} WHERE {where}"
        ((rows_here, size_here),) = yield from database.rows((sql, params))
        count += rows_here
        size += int(size_here)
    return count, size


def delete(database: Database, rows: Sequence[Rows], also: Writes) -> io.Op[bool]:
    """In one transaction, with the writes `also`.

    If `rows` begin with checkpoints and there are none, this changes nothing and returns False.
    """
    statements = [(f"DELETE FROM {table} WHERE {where}", params) for table, where, params in rows]
    guard = statements.pop(0) if rows[0].table == "checkpoints" else None
    writes = [(sql, [tuple(params)]) for sql, params in statements]
    return database.transaction([*writes, *also], guard)
