"""Finding out whether a saver's database has the index, and reading the index's tables."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _io as io
from .._sql import Database, Row, Statement
from .._store.cursor import Position
from .._store.listed import QuestionPosition, sortable
from .._store.thread_status import ThreadState, parse_time
from . import schema
from .events import Event, EventPosition

if TYPE_CHECKING:
    from .._sql import Connection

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

    def table(self, name: str) -> str:
        return self.location.schema + name

    def changed_thread_ids(self) -> io.Op[list[str]]:
        """Read these before any other table: a catch-up in between then only makes it fresher."""
        rows = yield from self.database.rows(
            f"SELECT DISTINCT thread_id FROM {self.table(schema.CHANGES)}"
        )
        return [thread_id for (thread_id,) in rows]

    def threads(
        self,
        states: Collection[ThreadState],
        *,
        leaving_out: Collection[str],
        on_checkpoint: Statement,
        oldest_first: bool,
        after: Position | None,
        most: int | None,
    ) -> io.Op[list[Position]]:
        """`on_checkpoint` is a condition on the thread's row in `checkpoints`, and may be empty."""
        where, params = self._thread_conditions(states, leaving_out, on_checkpoint)
        columns = ("checkpoint_id", "thread_id")
        page, page_params = self._page(columns, oldest_first, after, most)
        sql = (
            f"SELECT {', '.join(columns)} FROM {self.table(schema.THREADS)} i WHERE {where} {page}"
        )
        rows = yield from self.database.rows((sql, [*params, *page_params]))
        return list(map(Position._make, rows))

    def count_threads(
        self,
        states: Collection[ThreadState],
        *,
        leaving_out: Collection[str],
        on_checkpoint: Statement,
    ) -> io.Op[int]:
        where, params = self._thread_conditions(states, leaving_out, on_checkpoint)
        sql = f"SELECT count(*) FROM {self.table(schema.THREADS)} i WHERE {where}"
        ((count,),) = yield from self.database.rows((sql, params))
        return int(count)

    def listed_questions(
        self,
        *,
        leaving_out: Collection[str],
        on_checkpoint: Statement,
        asked_by: str | None,
        oldest_first: bool,
        after: QuestionPosition | None,
        most: int | None,
    ) -> io.Op[list[tuple[QuestionPosition, str]]]:
        """Each question's position, with the id of its thread's latest checkpoint."""
        where, params = self._common_conditions(leaving_out, on_checkpoint)
        if asked_by:
            where += f" AND asked_at <= {self.database.param}"
            params = [*params, asked_by]
        columns = ("asked_at", "thread_id", "question_id")
        page, page_params = self._page(columns, oldest_first, after, most)
        sql = (
            f"SELECT {', '.join(columns)}, checkpoint_id FROM {self.table(schema.QUESTIONS)} i "
            f"WHERE is_listed = 1 {where} {page}"
        )
        rows = yield from self.database.rows((sql, [*params, *page_params]))
        return [(QuestionPosition(*position), checkpoint_id) for *position, checkpoint_id in rows]

    def events(self, after: int, since: datetime | None, most: int) -> io.Op[list[Event]]:
        param = self.database.param
        # A thread may have been deleted since the last catch-up.
        sql = f"""
            SELECT number, kind, thread_id, question_id, at, type, blob
            FROM {self.table(schema.EVENTS)} WHERE number > {param} AND at >= {param}
            AND thread_id NOT IN (
                SELECT thread_id FROM {self.table(schema.CHANGES)} WHERE is_deleted = 1
            ) ORDER BY number LIMIT {most}
        """
        rows = yield from self.database.rows((sql, [after, sortable(since) if since else ""]))
        return list(map(self._as_event, rows))

    def load(self, type: str, blob: bytes) -> Any:
        return self.database.saver.serde.loads_typed((type, bytes(blob)))

    def dump(self, value: Any) -> tuple[str, bytes]:
        """With the saver's serializer, so that an encrypted store stays encrypted."""
        type, blob = self.database.saver.serde.dumps_typed(value)
        return type, blob

    def _as_event(self, row: Row) -> Event:
        number, kind, thread_id, question_id, at, type, blob = row
        stored = self.load(type, blob)
        return Event(
            kind=kind,
            thread_id=thread_id,
            question_id=question_id,
            question=stored["question"],
            answer=stored["answer"],
            by=stored["by"],
            at=parse_time(at),
            metadata=stored["metadata"],
            cursor=EventPosition(self.created_at, number).cursor,
        )

    def _thread_conditions(
        self,
        states: Collection[ThreadState],
        leaving_out: Collection[str],
        on_checkpoint: Statement,
    ) -> Statement:
        where, params = self._common_conditions(leaving_out, on_checkpoint)
        names = ", ".join(f"'{state}'" for state in sorted(states))
        return f"state IN ({names}) {where}", params

    def _common_conditions(
        self, leaving_out: Collection[str], on_checkpoint: Statement
    ) -> Statement:
        where = ""
        params: list[object] = []
        if leaving_out:
            is_left_out, value = self.database.is_one_of("thread_id", leaving_out)
            where += f" AND NOT {is_left_out}"
            params.append(value)
        condition, values = on_checkpoint
        if condition:
            # The saver's primary key serves only comparisons in its own collation.
            collate = 'COLLATE "default"' if self.database.kind == "postgres" else ""
            where += _HAS_METADATA.format(condition=condition, collate=collate)
            params += values
        return where, params

    def _page(
        self,
        columns: tuple[str, ...],
        oldest_first: bool,
        after: tuple[str, ...] | None,
        most: int | None,
    ) -> Statement:
        """The end of a query: where its page starts, its order and its limit."""
        sorted_by = [f"{column} {self.database.collate}" for column in columns]
        sql = ""
        if after:
            placeholders = ", ".join(self.database.param for _ in columns)
            sql = f"AND ({', '.join(sorted_by)}) {'>' if oldest_first else '<'} ({placeholders})"
        direction = "ASC" if oldest_first else "DESC"
        sql += f" ORDER BY {', '.join(f'{column} {direction}' for column in sorted_by)}"
        return f"{sql} LIMIT {most}" if most else sql, after or ()


def database_for_index(inner: io.Saver) -> Database:
    database = Database.of(inner)
    if database is None or not database.keeps_history:
        raise NotImplementedError(
            f"The index and its events need a SQLite or Postgres saver that keeps its history, and "
            f"{type(inner).__name__} is not one. threads() and questions() work without the index."
        )
    return database


def locate(database: Database) -> io.Op[Location | None]:
    """None if the saver's own tables do not exist."""
    if database.kind == "sqlite":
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


def find_index(inner: io.Saver) -> io.Op[Index | None]:
    """The index, if a listing can rely on it. Otherwise the listing does without."""
    database = Database.of(inner)
    if database is None or not database.keeps_history:
        return None
    location = yield from locate(database)
    if not (location and location.has_tables and location.has_triggers and location.can_read):
        return None
    index = yield from _open(database, location)
    return index if index and index.is_filled else None


def require_index(inner: io.Saver) -> io.Op[Index]:
    """The index, even if it is still being filled."""
    database = database_for_index(inner)
    location = yield from locate(database)
    if not (location and location.has_tables and location.has_triggers):
        raise RuntimeError(
            "Events need the index, which this database does not have. Create it once with "
            "saver.create_index(), or with `status-saver index create`."
        )
    if not location.can_read:
        raise PermissionError(
            f"Reading events needs the right SELECT on the tables {location.schema}status_saver_*."
        )
    return (yield from open_index(database, location))


def open_index(database: Database, location: Location) -> io.Op[Index]:
    index = yield from _open(database, location)
    if index is None:
        raise ValueError(
            "This database has a status_saver index of a later format. Upgrade status_saver."
        )
    return index


def _open(database: Database, location: Location) -> io.Op[Index | None]:
    """None for an index of another format."""
    ((version,),) = yield from database.rows(f"SELECT version FROM {location.schema}{schema.META}")
    if version != schema.FORMAT_VERSION:
        return None
    ((created_at, filled_to, has_changes),) = yield from database.rows(
        f"SELECT created_at, filled_to, EXISTS (SELECT 1 FROM {location.schema}{schema.CHANGES}) "
        f"FROM {location.schema}{schema.META}"
    )
    return Index(database, location, created_at, filled_to is None, bool(has_changes))
