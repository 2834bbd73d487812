"""Queries on the tables of a SQLite or Postgres saver. None of them writes."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import WRITES_IDX_MAP

from .. import _ops as ops
from .._format.status import Position
from .._format.step import ThreadState
from .._names import BRANCH_PREFIX, ERROR, INTERRUPT, JOIN_PREFIX, RESUME, TASKS
from .database import POSTGRES, SQLITE, Database, Dialect, Row, Statement

# Each of these fails unless the database has the tables of a PostgresSaver that keeps its history.
POSTGRES_TABLE_CHECKS = (
    "SELECT FROM checkpoints, checkpoint_blobs, checkpoint_writes LIMIT 0",
    "SELECT checkpoint_id FROM checkpoints LIMIT 0",
)

# The latest top-level checkpoint of every thread. Both queries skip along the primary key from one
# thread to the next, so they read one row for each thread and not one for each checkpoint.
ALL_HEADS = {
    SQLITE: """
        threads(id) AS (
            SELECT min(thread_id) FROM checkpoints
            UNION ALL
            SELECT (SELECT min(thread_id) FROM checkpoints WHERE thread_id > id)
            FROM threads WHERE id IS NOT NULL
        ), heads(thread_id, checkpoint_id) AS (
            SELECT id, (
                SELECT max(checkpoint_id) FROM checkpoints
                WHERE thread_id = id AND checkpoint_ns = ''
            ) FROM threads LIMIT -1  -- so that each head is looked up once, not once for each use
        )
    """,
    POSTGRES: """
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
    """,
}
_SOME_HEADS = """
    heads(thread_id, checkpoint_id) AS (
        SELECT thread_id, max(checkpoint_id) FROM checkpoints
        WHERE {is_wanted} AND checkpoint_ns = '' GROUP BY thread_id
    )
"""
_HAS_ROW = """
    AND (SELECT 1 FROM {table} WHERE thread_id = h.thread_id AND checkpoint_ns = ''
         AND checkpoint_id = h.checkpoint_id AND {condition} LIMIT 1) IS NOT NULL
"""
# A thread in one of these states has a pending write with this `idx` on its latest checkpoint.
_ROW_OF_STATE = {"waiting": WRITES_IDX_MAP[INTERRUPT], "failed": WRITES_IDX_MAP[ERROR]}

# On Postgres: whether a channel can schedule a task.
_SCHEDULES = f"""(
    {{0}} IN ('__start__', '{TASKS}') OR starts_with({{0}}, '{BRANCH_PREFIX}')
    OR starts_with({{0}}, '{JOIN_PREFIX}')
)"""

# A condition on `h`, a thread's latest checkpoint, that passes over certainly finished threads.
# Such a checkpoint has no pending writes, and no value in any channel that can schedule a task.
# Only Postgres can see that: its checkpoint is JSON, and the other channel values are rows of
# `checkpoint_blobs`. A doubtful thread passes the condition, for example one with a join, or one
# whose empty list of Sends (0x90 in msgpack) is encrypted.
MAY_BE_UNFINISHED = {
    SQLITE: "",
    POSTGRES: f"""
    AND (
        (SELECT 1 FROM checkpoint_writes w WHERE w.thread_id = h.thread_id
         AND w.checkpoint_ns = '' AND w.checkpoint_id = h.checkpoint_id LIMIT 1) IS NOT NULL
        OR (
            SELECT c.checkpoint->>'v' <> '4' OR EXISTS (
                SELECT FROM jsonb_each_text(c.checkpoint->'channel_versions') v
                WHERE {_SCHEDULES.format("v.key")}
                AND (coalesce(c.checkpoint->'channel_values' ? v.key, false) OR (
                    SELECT b.type <> 'empty'
                        AND NOT (v.key = '{TASKS}' AND b.type = 'msgpack' AND b.blob = '\\x90')
                    FROM checkpoint_blobs b WHERE b.thread_id = c.thread_id
                    AND b.checkpoint_ns = '' AND b.channel = v.key AND b.version = v.value
                ))
            )
            FROM checkpoints c WHERE c.thread_id = h.thread_id AND c.checkpoint_ns = ''
            AND c.checkpoint_id = h.checkpoint_id
        )
    )
    """,
}


class Page(NamedTuple):
    """A part of a listing."""

    oldest_first: bool = False
    after: tuple[str, ...] | None = None
    """The position of the last item of the previous page."""
    most: int | None = None

    def has_reached(self, position: tuple[str, ...]) -> bool:
        """Whether `position` comes after the previous page."""
        if self.after is None:
            return True
        return position > self.after if self.oldest_first else position < self.after

    def as_sql(self, dialect: Dialect, columns: Sequence[str]) -> Statement:
        """The end of a query that is sorted by `columns`: a condition, the order and the limit."""
        sorted_by = [f"{column} {dialect.python_order}" for column in columns]
        sql = ""
        if self.after:
            placeholders = ", ".join(dialect.param for _ in columns)
            comparison = ">" if self.oldest_first else "<"
            sql = f"AND ({', '.join(sorted_by)}) {comparison} ({placeholders})"
        direction = "ASC" if self.oldest_first else "DESC"
        sql += f" ORDER BY {', '.join(f'{column} {direction}' for column in sorted_by)}"
        return f"{sql} LIMIT {self.most}" if self.most else sql, self.after or ()


def threads_that_may_match(
    database: Database,
    states: frozenset[ThreadState],
    filter: Mapping[str, Any],
    page: Page,
    among: Collection[str] | None = None,
) -> ops.Op[list[Position]]:
    """`among` has thread ids. By default all threads are searched."""
    dialect = database.dialect
    heads = ALL_HEADS[dialect]
    params: list[object] = []
    if among is not None:
        if not among:
            return []
        is_wanted, ids = dialect.is_one_of("thread_id", among)
        heads = _SOME_HEADS.format(is_wanted=is_wanted)
        params += ids
    conditions = ""
    if states <= _ROW_OF_STATE.keys():
        indexes = ", ".join(str(_ROW_OF_STATE[state]) for state in sorted(states))
        conditions += _HAS_ROW.format(table=dialect.writes_table, condition=f"idx IN ({indexes})")
    elif "done" not in states:
        conditions += MAY_BE_UNFINISHED[dialect]
    matches, values = dialect.metadata_matches(filter)
    if matches:
        conditions += _HAS_ROW.format(table="checkpoints", condition=matches)
    end, page_params = page.as_sql(dialect, ("checkpoint_id", "thread_id"))
    sql = f"""
        WITH RECURSIVE {heads}
        SELECT checkpoint_id, thread_id FROM heads h WHERE checkpoint_id IS NOT NULL
        {conditions} {end}
    """
    rows = yield from database.rows((sql, [*params, *values, *page_params]))
    return list(map(Position._make, rows))


def count_all_threads(database: Database) -> ops.Op[int]:
    sql = "SELECT count(*) FROM (SELECT DISTINCT thread_id FROM checkpoints) threads"
    ((count,),) = yield from database.rows(sql)
    return int(count)


def thread_ids_from(database: Database, first: str, most: int) -> ops.Op[list[str]]:
    sql = f"""
        SELECT DISTINCT thread_id FROM checkpoints WHERE thread_id >= {database.dialect.param}
        ORDER BY thread_id LIMIT {most}
    """
    return [thread_id for (thread_id,) in (yield from database.rows((sql, [first])))]


def thread_exists(database: Database, thread_id: str) -> ops.Op[bool]:
    sql = f"SELECT 1 FROM checkpoints WHERE thread_id = {database.dialect.param} LIMIT 1"
    return bool((yield from database.rows((sql, [thread_id]))))


def special_writes(
    database: Database, thread_id: str, channels: Collection[str]
) -> ops.Op[list[Row]]:
    """The checkpoint id, task id, channel, type and bytes of a thread's top-level writes."""
    dialect = database.dialect
    indexes = ", ".join(str(WRITES_IDX_MAP[channel]) for channel in channels)
    sql = f"""
        SELECT checkpoint_id, task_id, channel, type, {dialect.value_column}
        FROM {dialect.writes_table} w
        WHERE thread_id = {dialect.param} AND checkpoint_ns = '' AND idx IN ({indexes}) AND (
            SELECT 1 FROM checkpoints c WHERE c.thread_id = w.thread_id AND c.checkpoint_ns = ''
            AND c.checkpoint_id = w.checkpoint_id
        ) IS NOT NULL
    """
    return database.rows((sql, [thread_id]))


def links_after(database: Database, thread_id: str, checkpoint_id: str) -> ops.Op[list[Row]]:
    """The id, the parent's id and the metadata of each later top-level checkpoint."""
    param = database.dialect.param
    sql = f"""
        SELECT checkpoint_id, parent_checkpoint_id, metadata FROM checkpoints
        WHERE thread_id = {param} AND checkpoint_ns = '' AND checkpoint_id > {param}
    """
    rows = yield from database.rows((sql, [thread_id, checkpoint_id]))
    return [(id, parent, database.dialect.load_metadata(stored)) for id, parent, stored in rows]


def links_of_thread(database: Database, thread_id: str) -> ops.Op[list[Row]]:
    """Of each checkpoint: its namespace, id, parent's id, metadata, and whether it has asked."""
    dialect = database.dialect
    sql = f"""
        SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata, (
            SELECT 1 FROM {dialect.writes_table} w WHERE w.thread_id = c.thread_id
            AND w.checkpoint_ns = c.checkpoint_ns AND w.checkpoint_id = c.checkpoint_id
            AND idx IN ({WRITES_IDX_MAP[INTERRUPT]}, {WRITES_IDX_MAP[RESUME]}) LIMIT 1
        ) AS has_asked
        FROM checkpoints c WHERE thread_id = {dialect.param}
    """
    rows = yield from database.rows((sql, [thread_id]))
    return [(*ids, dialect.load_metadata(stored), bool(asked)) for *ids, stored, asked in rows]


def first_checkpoint_ids(database: Database, thread_ids: Collection[str]) -> ops.Op[list[Row]]:
    """Each thread's id with that of its oldest checkpoint, in any namespace."""
    is_wanted, ids = database.dialect.is_one_of("thread_id", thread_ids)
    sql = f"SELECT thread_id, min(checkpoint_id) FROM checkpoints WHERE {is_wanted} GROUP BY 1"
    return database.rows((sql, ids))


def latest_checkpoints(
    database: Database, thread_ids: Sequence[str]
) -> ops.Op[list[dict[str, Any]]]:
    """On Postgres: the saver's own row for each thread's latest checkpoint."""
    join = """
        JOIN unnest(%s::text[]) AS wanted(wanted_thread)
        ON thread_id = wanted_thread AND checkpoint_ns = '' AND checkpoint_id = (
            SELECT max(c.checkpoint_id) FROM checkpoints c
            WHERE c.thread_id = wanted_thread AND c.checkpoint_ns = ''
        )
    """
    return database.named_rows((database.saver.SELECT_SQL + join, [list(thread_ids)]))


def without_state(saver: ops.Saver) -> ops.Saver:
    """A copy of a Postgres saver that fetches only the blobs of channels that schedule tasks."""
    if not (select := getattr(saver, "SELECT_SQL", None)):
        return saver
    join = "and bl.channel = jsonb_each_text.key"
    clone = copy.copy(saver)
    vars(clone)["SELECT_SQL"] = select.replace(
        join, f"{join} and {_SCHEDULES.format('bl.channel')}"
    )
    return clone


def head_versions(database: Database, thread_ids: Collection[str]) -> ops.Op[dict[str, Row]]:
    """For each thread: values that change whenever its latest step does."""
    dialect = database.dialect
    is_wanted, ids = dialect.is_one_of("thread_id", thread_ids)
    # Replacing a row gives it a new rowid on SQLite, and a new xmin on Postgres.
    version = "rowid" if dialect is SQLITE else "xmin::text::bigint"
    sums = (
        f"(SELECT sum({version}) FROM {table} WHERE thread_id = h.thread_id AND checkpoint_ns = '' "
        f"AND checkpoint_id = h.checkpoint_id) AS in_{table}"
        for table in ("checkpoints", dialect.writes_table)
    )
    sql = f"""
        WITH {_SOME_HEADS.format(is_wanted=is_wanted)}
        SELECT thread_id, checkpoint_id, {", ".join(sums)} FROM heads h
    """
    return {row[0]: row for row in (yield from database.rows((sql, ids)))}


def sqlite_path(database: Database) -> ops.Op[str]:
    """Empty for a database in memory."""
    sql = "SELECT file FROM pragma_database_list WHERE name = 'main'"
    ((path,),) = yield from database.rows(sql)
    return str(path)
