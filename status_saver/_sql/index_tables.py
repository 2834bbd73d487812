"""Queries on the tables of the index."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from .. import _ops as ops
from .._format.status import Position, QuestionPosition
from .._format.step import ThreadState
from .._names import ERROR
from . import index_schema as schema
from .database import POSTGRES, Database, Row, Statement, Values, Writes
from .index_rows import (
    CHECKPOINT,
    OUTPUT,
    RECHECK,
    EventRow,
    FollowedRow,
    LogRow,
    NewRows,
    Progress,
)
from .index_schema import Location
from .saver_tables import ALL_HEADS, MAY_BE_UNFINISHED, Page

_QUESTION_COLUMNS = ("thread_id", "question_id", "checkpoint_id", "asked_at")
_HAS_METADATA = """
    AND EXISTS (SELECT 1 FROM checkpoints c WHERE c.thread_id = i.thread_id
        AND c.checkpoint_ns = '' AND c.checkpoint_id = i.checkpoint_id {collate} AND {condition})
"""


@dataclass(frozen=True)
class Index:
    database: Database
    location: Location
    version: int
    created_at: str
    is_filled: bool
    has_changes: bool
    """Whether the change log had any row when the index was opened."""

    @classmethod
    def open(cls, database: Database, location: Location) -> ops.Op[Index | None]:
        """None if the tables are empty, as after `pg_dump --schema-only`."""
        meta = location.schema + schema.META
        for (version,) in (yield from database.rows(f"SELECT version FROM {meta}")):
            if version > schema.FORMAT_VERSION:
                return cls(database, location, version, "", is_filled=False, has_changes=False)
            ((created_at, filled_to, has_changes),) = yield from database.rows(
                f"SELECT created_at, filled_to, "
                f"EXISTS (SELECT 1 FROM {location.schema}{schema.CHANGES}) FROM {meta}"
            )
            return cls(
                database, location, version, created_at, filled_to is None, bool(has_changes)
            )
        return None

    @property
    def is_current(self) -> bool:
        return self.version == schema.FORMAT_VERSION and self.location.has_triggers

    # Listings. The index is out of date for the threads in its change log, so those are left out.

    def changed_thread_ids(self) -> ops.Op[list[str]]:
        """Read these before any other table: a catch-up in between then only makes it fresher."""
        sql = f"SELECT DISTINCT thread_id FROM {self._table(schema.CHANGES)}"
        return [thread_id for (thread_id,) in (yield from self.database.rows(sql))]

    def threads(
        self,
        states: Collection[ThreadState],
        filter: Mapping[str, Any],
        page: Page,
        leaving_out: Collection[str],
    ) -> ops.Op[list[Position]]:
        source, params = self._matching_threads(states, filter, leaving_out)
        end, page_params = page.as_sql(self.database.dialect, ("checkpoint_id", "thread_id"))
        sql = f"SELECT checkpoint_id, thread_id FROM {source} {end}"
        rows = yield from self.database.rows((sql, [*params, *page_params]))
        return list(map(Position._make, rows))

    def count_threads(
        self,
        states: Collection[ThreadState],
        filter: Mapping[str, Any],
        leaving_out: Collection[str],
    ) -> ops.Op[int]:
        source, params = self._matching_threads(states, filter, leaving_out)
        ((count,),) = yield from self.database.rows((f"SELECT count(*) FROM {source}", params))
        return int(count)

    def listed_questions(
        self,
        asked_by: str | None,
        filter: Mapping[str, Any],
        page: Page,
        leaving_out: Collection[str],
    ) -> ops.Op[list[tuple[QuestionPosition, str]]]:
        """Each question's position, with the id of its thread's latest checkpoint."""
        where, params = self._conditions(filter, leaving_out)
        if asked_by:
            where += f" AND asked_at <= {self._param}"
            params = [*params, asked_by]
        columns = ("asked_at", "thread_id", "question_id")
        end, page_params = page.as_sql(self.database.dialect, columns)
        sql = (
            f"SELECT {', '.join(columns)}, checkpoint_id FROM {self._table(schema.QUESTIONS)} i "
            f"WHERE true {where} {end}"
        )
        rows = yield from self.database.rows((sql, [*params, *page_params]))
        return [(QuestionPosition(*position), checkpoint_id) for *position, checkpoint_id in rows]

    def event_rows(self, after: int, since: str, most: int) -> ops.Op[list[EventRow]]:
        form, metadata = ("form", "metadata") if self.version > 1 else ("NULL AS f", "NULL AS m")
        # A thread may have been deleted since the last catch-up.
        sql = f"""
            SELECT number, thread_id, at, identity, kind, question_id,
                {form}, type, blob, {metadata}
            FROM {self._table(schema.EVENTS)} WHERE number > {self._param} AND at >= {self._param}
            AND thread_id NOT IN (
                SELECT thread_id FROM {self._table(schema.CHANGES)} WHERE is_deleted = 1
            ) ORDER BY number LIMIT {most}
        """
        return list(map(EventRow._make, (yield from self.database.rows((sql, [after, since])))))

    def event_at(self, number: int) -> ops.Op[Row | None]:
        """The thread id, time, identity and kind of an event, unless the event has been deleted."""
        sql = f"SELECT thread_id, at, identity, kind FROM {self._table(schema.EVENTS)} "
        rows = yield from self.database.rows((f"{sql} WHERE number = {self._param}", [number]))
        return next(iter(rows), None)

    # Catching up

    def progress(self) -> ops.Op[Progress]:
        sql = f"SELECT generation, last_event FROM {self._table(schema.META)}"
        (row,) = yield from self.database.rows(sql)
        return Progress(*row)

    def last_log_id(self) -> ops.Op[int]:
        sql = f"SELECT coalesce(max(id), 0) FROM {self._table(schema.CHANGES)}"
        ((last_id,),) = yield from self.database.rows(sql)
        return int(last_id)

    def log_sizes(self, after: int, last: int, only: str | None, most: int) -> ops.Op[list[Row]]:
        """The id, thread id and size of log rows, in order. `only` is the id of one thread."""
        sql = f"SELECT id, thread_id, length(blob) FROM {self._table(schema.CHANGES)} "
        sql += f"WHERE id > {self._param} AND id <= {self._param} "
        params: list[object] = [after, last]
        if only is not None:
            sql += f"AND thread_id = {self._param} "
            params.append(only)
        return self.database.rows((f"{sql} ORDER BY id LIMIT {most}", params))

    def log_of(self, thread_ids: Collection[str], up_to: int) -> ops.Op[list[LogRow]]:
        is_wanted, ids = self.database.dialect.is_one_of("thread_id", thread_ids)
        sql = f"""
            SELECT {", ".join(LogRow._fields)} FROM {self._table(schema.CHANGES)}
            WHERE {is_wanted} AND id <= {self._param} ORDER BY id
        """
        return list(map(LogRow._make, (yield from self.database.rows((sql, [*ids, up_to])))))

    def stored_rows(self, thread_id: str, since: str) -> ops.Op[tuple[list[int], list[LogRow]]]:
        """The ids of a thread's log rows, and in their place the saver's rows from `since` on.

        One statement reads both, so that each write is either among these rows or logged later.
        """
        dialect = self.database.dialect
        own = f"thread_id = {self._param} AND checkpoint_ns = '' AND checkpoint_id >= {self._param}"
        sql = f"""
            SELECT 0 AS id, thread_id, checkpoint_id, 0 AS is_deleted,
                CASE WHEN idx < 0 THEN channel ELSE '{OUTPUT}' END AS kind, NULL AS at, task_id,
                type, CASE WHEN idx < 0 AND channel <> '{ERROR}' THEN {dialect.value_column} END
                AS blob, '{{}}' AS metadata
            FROM {dialect.writes_table} WHERE {own}
            UNION ALL
            SELECT 0, thread_id, checkpoint_id, 0, '{CHECKPOINT}', NULL, NULL, NULL,
                {dialect.no_blob}, CAST(metadata AS TEXT)
            FROM checkpoints WHERE {own}
            UNION ALL
            SELECT id, thread_id, '', 0, NULL, NULL, NULL, NULL, {dialect.no_blob}, NULL
            FROM {self._table(schema.CHANGES)} WHERE thread_id = {self._param} AND is_deleted = 0
        """
        params = [thread_id, since, thread_id, since, thread_id]
        rows = list(map(LogRow._make, (yield from self.database.rows((sql, params)))))
        return [row.id for row in rows if not row.kind], [row for row in rows if row.kind]

    def metadata_if_logged_before(self, row: LogRow) -> ops.Op[str | None]:
        """The metadata of a write's checkpoint, unless that is missing or is later in the log."""
        sql = f"""
            SELECT CAST(metadata AS TEXT) FROM checkpoints c WHERE thread_id = {self._param}
            AND checkpoint_ns = '' AND checkpoint_id = {self._param} AND NOT EXISTS (
                SELECT 1 FROM {self._table(schema.CHANGES)} l WHERE l.thread_id = c.thread_id
                AND l.checkpoint_id = c.checkpoint_id AND kind = '{CHECKPOINT}'
                AND id > {self._param}
            )
        """
        rows = yield from self.database.rows((sql, [row.thread_id, row.checkpoint_id, row.id]))
        return next((metadata for (metadata,) in rows), None)

    def followed_of(self, thread_ids: Collection[str]) -> ops.Op[list[tuple[str, FollowedRow]]]:
        is_wanted, ids = self.database.dialect.is_one_of("thread_id", thread_ids)
        columns = ", ".join(FollowedRow._fields)
        sql = f"SELECT thread_id, {columns} FROM {self._table(schema.FOLLOWED)} WHERE {is_wanted}"
        return [(id, FollowedRow(*row)) for id, *row in (yield from self.database.rows((sql, ids)))]

    def recorded(
        self, thread_ids: Collection[str], identities: Collection[str]
    ) -> ops.Op[list[Row]]:
        """The thread id and the identity of each such event."""
        if not (thread_ids and identities):
            return []
        is_of_thread, ids = self.database.dialect.is_one_of("thread_id", thread_ids)
        is_wanted, wanted = self.database.dialect.is_one_of("identity", identities)
        sql = f"SELECT thread_id, identity FROM {self._table(schema.EVENTS)} "
        sql += f"WHERE {is_of_thread} AND {is_wanted}"
        return (yield from self.database.rows((sql, [*ids, *wanted])))

    def commit(self, began_at: Progress, new: NewRows, *, waits: bool) -> ops.Op[bool]:
        """Returns False if another reader has committed since `began_at`, or is doing so now."""
        meta = self._table(schema.META)
        guard = f"""
            UPDATE {meta} SET generation = generation + 1, last_event = {self._param}
            WHERE generation = (
                SELECT generation FROM {meta} WHERE generation = {self._param}
                AND created_at = {self._param} {self.database.dialect.skip_locked}
            )
        """
        guard_params = [began_at.last_event + len(new.events), began_at.generation, self.created_at]
        numbered = [(n, *row) for n, row in enumerate(new.events, began_at.last_event + 1)]
        writes = [
            self._delete(schema.CHANGES, "id", new.log_ids),
            self._delete(schema.EVENTS, "thread_id", new.deleted_thread_ids),
            self._delete(schema.THREADS, "thread_id", new.thread_ids),
            self._delete(schema.QUESTIONS, "thread_id", new.thread_ids),
            self._delete(schema.FOLLOWED, "thread_id", new.thread_ids),
            self._insert(schema.THREADS, ("thread_id", "checkpoint_id", "state"), new.threads),
            self._insert(schema.QUESTIONS, _QUESTION_COLUMNS, new.questions),
            self._insert(schema.FOLLOWED, ("thread_id", *FollowedRow._fields), new.followed),
            self._insert(schema.EVENTS, EventRow._fields, numbered),
        ]
        return self.database.transaction(writes, (guard, guard_params), waits=waits)

    # Filling a new index

    def filled_to(self) -> ops.Op[str | None]:
        sql = f"SELECT filled_to FROM {self._table(schema.META)}"
        ((thread_id,),) = yield from self.database.rows(sql)
        return cast("str | None", thread_id)

    def fill(self, thread_ids: Collection[str], start: str, end: str | None) -> ops.Op[bool]:
        """Put threads into the log. Returns False if another worker has got past `start`."""
        dialect = self.database.dialect
        is_in_batch, ids = dialect.is_one_of("thread_id", thread_ids)
        insert = f"""
            INSERT INTO {self._table(schema.CHANGES)} (thread_id, checkpoint_id)
            SELECT thread_id, '' FROM (
                SELECT thread_id, max(checkpoint_id) AS checkpoint_id FROM checkpoints
                WHERE {is_in_batch} AND checkpoint_ns = '' GROUP BY thread_id
            ) h WHERE true {MAY_BE_UNFINISHED[dialect]}
        """
        meta = self._table(schema.META)
        guard = f"UPDATE {meta} SET filled_to = {self._param} WHERE filled_to = {self._param}"
        return self.database.transaction([(insert, [tuple(ids)])], (guard, [end, start]))

    def check_again(self) -> ops.Op[bool]:
        """Log the threads that may have changed without a trigger.

        No trigger sees a dropped partition, writes that are deleted without their checkpoint, or
        rows that logical replication has brought.
        """
        log, threads = self._table(schema.CHANGES), self._table(schema.THREADS)
        known = f"""
            INSERT INTO {log} (thread_id, checkpoint_id, kind)
            SELECT thread_id, checkpoint_id, '{RECHECK}' FROM {threads}
        """
        unknown = f"""
            WITH RECURSIVE {ALL_HEADS[POSTGRES]}
            INSERT INTO {log} (thread_id, checkpoint_id) SELECT thread_id, '' FROM heads h
            WHERE NOT EXISTS (SELECT FROM {log} l WHERE l.thread_id = h.thread_id)
            {MAY_BE_UNFINISHED[POSTGRES]}
        """
        statements = [known, unknown] if self.database.dialect is POSTGRES else [known]
        return self.database.transaction([(statement, [()]) for statement in statements])

    # Deleting threads and events

    def unread_among(self, thread_ids: Collection[str]) -> ops.Op[list[str]]:
        """The threads that have rows in the log, other than writes whose checkpoint never came."""
        is_wanted, ids = self.database.dialect.is_one_of("thread_id", thread_ids)
        sql = f"""
            SELECT DISTINCT thread_id FROM {self._table(schema.CHANGES)} WHERE {is_wanted}
            AND (metadata IS NOT NULL OR coalesce(kind, '{RECHECK}') = '{RECHECK}')
        """
        return [thread_id for (thread_id,) in (yield from self.database.rows((sql, ids)))]

    def unlog(self, thread_ids: Collection[str]) -> Writes:
        """For the transaction that purges threads. Its log rows would erase their events."""
        tables = (schema.CHANGES, schema.FOLLOWED)
        return [self._delete(table, "thread_id", thread_ids) for table in tables]

    def would_miss_deletion_of(self, thread_id: str) -> ops.Op[bool]:
        """A purged thread has events, but no checkpoint whose deletion a trigger could log."""
        of_thread = f"WHERE thread_id = {self._param}"
        sql = f"""
            SELECT 1 FROM {self._table(schema.EVENTS)} {of_thread}
            AND NOT EXISTS (SELECT 1 FROM checkpoints {of_thread})
            AND NOT EXISTS (
                SELECT 1 FROM {self._table(schema.CHANGES)} {of_thread} AND is_deleted = 1
            ) LIMIT 1
        """
        return bool((yield from self.database.rows((sql, [thread_id] * 3))))

    def erase(self, thread_id: str) -> ops.Op[bool]:
        """Delete what the index has of a thread. The log's row is for a reader in mid-batch."""
        tables = [schema.EVENTS, schema.QUESTIONS, schema.THREADS, schema.CHANGES]
        tables += [schema.FOLLOWED] if self.version > 1 else []
        columns = ("thread_id", "checkpoint_id", "is_deleted")
        writes = [self._delete(table, "thread_id", [thread_id]) for table in tables]
        return self.database.transaction(
            [*writes, self._insert(schema.CHANGES, columns, [(thread_id, "", 1)])]
        )

    def is_unfinished(self, thread_id: str) -> ops.Op[bool]:
        sql = f"SELECT 1 FROM {self._table(schema.THREADS)} WHERE thread_id = {self._param}"
        return bool((yield from self.database.rows((sql, [thread_id]))))

    def events_before(self, time: str, after: int, most: int) -> ops.Op[list[int]]:
        """Their numbers. Not of an unfinished step's answers, which an edit would report again."""
        sql = f"""
            SELECT number FROM {self._table(schema.EVENTS)} e
            WHERE number > {self._param} AND at <= {self._param}
            AND NOT (kind = 'answered' AND EXISTS (
                SELECT 1 FROM {self._table(schema.FOLLOWED)} f
                WHERE f.thread_id = e.thread_id AND f.question_id = e.question_id
            )) ORDER BY number LIMIT {most}
        """
        return [number for (number,) in (yield from self.database.rows((sql, [after, time])))]

    def delete_events(self, numbers: Collection[int]) -> ops.Op[bool]:
        return self.database.transaction([self._delete(schema.EVENTS, "number", numbers)])

    # Parts of queries

    @property
    def _param(self) -> str:
        return self.database.dialect.param

    def _table(self, name: str) -> str:
        return self.location.schema + name

    def _matching_threads(
        self,
        states: Collection[ThreadState],
        filter: Mapping[str, Any],
        leaving_out: Collection[str],
    ) -> Statement:
        where, params = self._conditions(filter, leaving_out)
        names = ", ".join(f"'{state}'" for state in sorted(states))
        return f"{self._table(schema.THREADS)} i WHERE state IN ({names}) {where}", params

    def _conditions(self, filter: Mapping[str, Any], leaving_out: Collection[str]) -> Statement:
        dialect = self.database.dialect
        where = ""
        params: list[object] = []
        if leaving_out:
            is_left_out, ids = dialect.is_one_of("thread_id", leaving_out)
            where += f" AND NOT {is_left_out}"
            params += ids
        matches, values = dialect.metadata_matches(filter)
        if matches:
            where += _HAS_METADATA.format(condition=matches, collate=dialect.savers_order)
            params += values
        return where, params

    def _delete(self, table: str, column: str, values: Values) -> tuple[str, list[Row]]:
        is_one_of, params = self.database.dialect.is_one_of(column, values)
        rows = [tuple(params)] if values else []
        return f"DELETE FROM {self._table(table)} WHERE {is_one_of}", rows

    def _insert(self, table: str, columns: Sequence[str], rows: list[Row]) -> tuple[str, list[Row]]:
        placeholders = ", ".join(self._param for _ in columns)
        return (
            f"INSERT INTO {self._table(table)} ({', '.join(columns)}) VALUES ({placeholders})",
            rows,
        )
