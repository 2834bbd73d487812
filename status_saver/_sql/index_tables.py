"""Queries on the tables of the index."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .. import _io as io
from .._store.cursor import Position
from .._store.listed import QuestionPosition
from .._store.thread_status import ThreadState
from . import index_schema as schema
from .database import Database, Row
from .dialects import SQLITE, Statement, Values
from .saver_tables import MAY_BE_UNFINISHED, Page

if TYPE_CHECKING:
    from .database import Connection

# The index belongs in the schema of the `checkpoints` table that the `search_path` leads to.
_LOCATE_ON_POSTGRES = """
    SELECT c.relnamespace::regnamespace::text AS schema,
        (SELECT count(*) FROM pg_trigger t
         WHERE t.tgrelid IN (c.oid, to_regclass('checkpoint_writes'))
         AND starts_with(t.tgname::text, 'status_saver_log_') AND t.tgenabled <> 'D') AS triggers,
        m.oid IS NOT NULL AS has_tables,
        has_table_privilege(m.oid, 'SELECT') AS can_read,
        has_table_privilege(m.oid, 'UPDATE')
            AND current_setting('transaction_read_only') = 'off' AS can_write
    FROM pg_class c
    LEFT JOIN pg_class m ON m.relname = 'status_saver_index' AND m.relnamespace = c.relnamespace
    WHERE c.oid = to_regclass('checkpoints')
"""
_LOCATE_ON_SQLITE = """
    SELECT name FROM sqlite_master
    WHERE name GLOB 'status_saver_on_*' OR name = 'status_saver_index'
    UNION ALL SELECT 'query_only' FROM pragma_query_only WHERE query_only
"""
_HAS_METADATA = """
    AND EXISTS (SELECT 1 FROM checkpoints c WHERE c.thread_id = i.thread_id
        AND c.checkpoint_ns = '' AND c.checkpoint_id = i.checkpoint_id {collate} AND {condition})
"""
_QUESTION_COLUMNS = "key, question_id, checkpoint_id, asked_at, is_listed, version, type, blob"
_EVENT_COLUMNS = "number, at, thread_id, identity, kind, question_id, type, blob"


class Progress(NamedTuple):
    """How far readers have brought the index."""

    generation: int
    last_event: int


class NewRows(NamedTuple):
    """What a catch-up has worked out for a batch of threads."""

    log_ids: Sequence[int]
    """The rows of the change log that the batch has dealt with."""
    thread_ids: Sequence[str]
    deleted_thread_ids: Sequence[str]
    threads: list[Row]
    questions: list[Row]
    events: list[Row]


class Location(NamedTuple):
    """Where the index is, or would be, and what this connection may do with it."""

    schema: str  # to put before a table's name: quoted and with a dot, or empty on SQLite
    has_tables: bool
    has_triggers: bool
    can_read: bool = True
    can_write: bool = True
    is_in_transaction: bool = False


@dataclass(frozen=True)
class Index:
    database: Database
    location: Location
    created_at: str
    is_filled: bool
    has_changes: bool
    """Whether the change log had any row when the index was opened."""

    @classmethod
    def open(cls, database: Database, location: Location) -> io.Op[Index | None]:
        """None for an index of another format."""
        meta = location.schema + schema.META
        ((version,),) = yield from database.rows(f"SELECT version FROM {meta}")
        if version != schema.FORMAT_VERSION:
            return None
        ((created_at, filled_to, has_changes),) = yield from database.rows(
            f"SELECT created_at, filled_to, "
            f"EXISTS (SELECT 1 FROM {location.schema}{schema.CHANGES}) FROM {meta}"
        )
        return cls(database, location, created_at, filled_to is None, bool(has_changes))

    def load(self, type: str, blob: bytes) -> Any:
        return self.database.saver.serde.loads_typed((type, bytes(blob)))

    def dump(self, value: Any) -> tuple[str, bytes]:
        """With the saver's serializer, so that an encrypted store stays encrypted."""
        type, blob = self.database.saver.serde.dumps_typed(value)
        return type, blob

    # Listings. The index is out of date for the threads in its change log, so those are left out.

    def changed_thread_ids(self) -> io.Op[list[str]]:
        """Read these before any other table: a catch-up in between then only makes it fresher."""
        sql = f"SELECT DISTINCT thread_id FROM {self._table(schema.CHANGES)}"
        return [thread_id for (thread_id,) in (yield from self.database.rows(sql))]

    def threads(
        self,
        states: Collection[ThreadState],
        filter: Mapping[str, Any],
        page: Page,
        leaving_out: Collection[str],
    ) -> io.Op[list[Position]]:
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
    ) -> io.Op[int]:
        source, params = self._matching_threads(states, filter, leaving_out)
        ((count,),) = yield from self.database.rows((f"SELECT count(*) FROM {source}", params))
        return int(count)

    def listed_questions(
        self,
        asked_by: str | None,
        filter: Mapping[str, Any],
        page: Page,
        leaving_out: Collection[str],
    ) -> io.Op[list[tuple[QuestionPosition, str]]]:
        """Each question's position, with the id of its thread's latest checkpoint."""
        where, params = self._conditions(filter, leaving_out)
        if asked_by:
            where += f" AND asked_at <= {self._param}"
            params = [*params, asked_by]
        columns = ("asked_at", "thread_id", "question_id")
        end, page_params = page.as_sql(self.database.dialect, columns)
        sql = (
            f"SELECT {', '.join(columns)}, checkpoint_id FROM {self._table(schema.QUESTIONS)} i "
            f"WHERE is_listed = 1 {where} {end}"
        )
        rows = yield from self.database.rows((sql, [*params, *page_params]))
        return [(QuestionPosition(*position), checkpoint_id) for *position, checkpoint_id in rows]

    def event_rows(self, after: int, since: str, most: int) -> io.Op[list[Row]]:
        # A thread may have been deleted since the last catch-up.
        sql = f"""
            SELECT number, kind, thread_id, question_id, at, type, blob
            FROM {self._table(schema.EVENTS)} WHERE number > {self._param} AND at >= {self._param}
            AND thread_id NOT IN (
                SELECT thread_id FROM {self._table(schema.CHANGES)} WHERE is_deleted = 1
            ) ORDER BY number LIMIT {most}
        """
        return self.database.rows((sql, [after, since]))

    # Catching up

    def progress(self) -> io.Op[Progress]:
        sql = f"SELECT generation, last_event FROM {self._table(schema.META)}"
        (row,) = yield from self.database.rows(sql)
        return Progress(*row)

    def last_log_id(self) -> io.Op[int]:
        sql = f"SELECT coalesce(max(id), 0) FROM {self._table(schema.CHANGES)}"
        ((last_id,),) = yield from self.database.rows(sql)
        return int(last_id)

    def log_between(self, after: int, last: int, only: str | None, most: int) -> io.Op[list[Row]]:
        """The id and the thread id of log rows, in order. `only` is the id of one thread."""
        sql = f"SELECT id, thread_id FROM {self._table(schema.CHANGES)} "
        sql += f"WHERE id > {self._param} AND id <= {self._param} "
        params: list[object] = [after, last]
        if only is not None:
            sql += f"AND thread_id = {self._param} "
            params.append(only)
        return self.database.rows((f"{sql} ORDER BY id LIMIT {most}", params))

    def log_of(self, thread_ids: Collection[str]) -> io.Op[list[Row]]:
        return self._rows_of(thread_ids, schema.CHANGES, "id, checkpoint_id, is_deleted")

    def questions_of(self, thread_ids: Collection[str]) -> io.Op[list[Row]]:
        return self._rows_of(thread_ids, schema.QUESTIONS, _QUESTION_COLUMNS)

    def event_identities_of(self, thread_ids: Collection[str]) -> io.Op[list[Row]]:
        return self._rows_of(thread_ids, schema.EVENTS, "identity")

    def commit(self, began_at: Progress, new: NewRows) -> io.Op[bool]:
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
            self._insert(schema.THREADS, "thread_id, checkpoint_id, state", new.threads),
            self._insert(schema.QUESTIONS, f"thread_id, {_QUESTION_COLUMNS}", new.questions),
            self._insert(schema.EVENTS, _EVENT_COLUMNS, numbered),
        ]
        return self.database.transaction(writes, (guard, guard_params))

    # Filling a new index

    def filled_to(self) -> io.Op[str | None]:
        sql = f"SELECT filled_to FROM {self._table(schema.META)}"
        ((thread_id,),) = yield from self.database.rows(sql)
        return cast("str | None", thread_id)

    def fill(self, thread_ids: Collection[str], start: str, end: str | None) -> io.Op[bool]:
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
        return self.database.transaction([(insert, [(ids,)])], (guard, [end, start]))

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
            params.append(ids)
        matches, values = dialect.metadata_matches(filter)
        if matches:
            where += _HAS_METADATA.format(condition=matches, collate=dialect.savers_order)
            params += values
        return where, params

    def _rows_of(self, thread_ids: Collection[str], table: str, columns: str) -> io.Op[list[Row]]:
        """Each row begins with its thread id."""
        is_wanted, ids = self.database.dialect.is_one_of("thread_id", thread_ids)
        sql = f"SELECT thread_id, {columns} FROM {self._table(table)} WHERE {is_wanted}"
        return self.database.rows((sql, [ids]))

    def _delete(self, table: str, column: str, values: Values) -> tuple[str, list[Row]]:
        is_one_of, param = self.database.dialect.is_one_of(column, values)
        return f"DELETE FROM {self._table(table)} WHERE {is_one_of}", [(param,)] if values else []

    def _insert(self, table: str, columns: str, rows: list[Row]) -> tuple[str, list[Row]]:
        placeholders = ", ".join(self._param for _ in columns.split(","))
        return f"INSERT INTO {self._table(table)} ({columns}) VALUES ({placeholders})", rows


def locate(database: Database) -> io.Op[Location | None]:
    """None if the saver's own tables do not exist."""
    if database.dialect is SQLITE:
        names = {name for (name,) in (yield from database.rows(_LOCATE_ON_SQLITE))}
        has_triggers = names.issuperset(schema.SQLITE_TRIGGERS)
        return Location("", schema.META in names, has_triggers, can_write="query_only" not in names)
    is_in_transaction = []

    def statement(connection: Connection) -> Statement:
        is_idle = connection.autocommit and connection.info.transaction_status.name == "IDLE"
        is_in_transaction.append(not is_idle)
        return _LOCATE_ON_POSTGRES, ()

    for name, triggers, has_tables, can_read, can_write in (yield from database.rows(statement)):
        has_triggers = triggers == len(schema.POSTGRES_TRIGGERS)
        return Location(
            f"{name}.", has_tables, has_triggers, can_read, can_write, is_in_transaction[0]
        )
    return None
