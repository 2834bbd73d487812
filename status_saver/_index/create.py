"""Creating and dropping the index, on a live database, by any number of workers at once.

The triggers come first, so that no write is missed. Then the existing threads are put into the
change log in batches, and an ordinary catch-up reads them. The index's own row says how far that
has got, so a creation that was interrupted continues where it stopped.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Sequence

from .. import _io as io
from .._sql import Database, Row, Statement
from . import schema
from .catch_up import catch_up
from .finished import MAY_BE_UNFINISHED
from .tables import Index, Location, database_for_index, locate, open_index

Progress = Callable[[int], None]
"""Called with the number of threads that have been gone through since the last call."""

_THREADS_IN_BATCH = 2000
# A statement that waits for a table's lock makes the app's writes wait behind it. So it gives up
# soon, and is tried again.
_GIVE_WAY = "SET LOCAL lock_timeout = '200ms'"
_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('status_saver index'))"
_MOST_ATTEMPTS = 150
_RETRY_PAUSE = 0.2  # seconds

_LOCK_NOT_AVAILABLE = "55P03"
_DEADLOCK = "40P01"
_ALREADY_THERE = ("42723", "42710")  # a function or a trigger, which another worker has created
_NOT_ALLOWED = ("42501", "25006")  # no right, or a read-only transaction


def create_index(inner: io.Saver, on_progress: Progress = lambda threads: None) -> io.Op[None]:
    database = database_for_index(inner)
    location = yield from locate(database)
    if location is None:
        raise RuntimeError("The saver's tables do not exist yet. Call saver.setup() first.")
    rights = "CREATE on the schema, and TRIGGER on checkpoints and checkpoint_writes"
    if location.has_tables:
        yield from open_index(database, location)  # raises for a later format
    if not (location.has_tables and location.has_triggers):
        for statements in _creation(database, location):
            yield from _change_schema(database, statements, f"Creating the index needs {rights}")
    while (yield from _fill_a_batch(database, on_progress)):
        pass


def drop_index(inner: io.Saver) -> io.Op[None]:
    database = database_for_index(inner)
    location = yield from locate(database)
    if location is None or not (location.has_tables or location.has_triggers):
        return
    is_sqlite = database.kind == "sqlite"
    statements = schema.drop_on_sqlite() if is_sqlite else schema.drop_on_postgres(location.schema)
    need = "Dropping the index needs OWNERSHIP of the status_saver_* tables and functions"
    yield from _change_schema(database, statements, need)


def count_all_threads(inner: io.Saver) -> io.Op[int]:
    """The total that the progress of `create_index` adds up to."""
    sql = "SELECT count(*) FROM (SELECT DISTINCT thread_id FROM checkpoints) threads"
    ((count,),) = yield from database_for_index(inner).rows(sql)
    return int(count)


def _creation(database: Database, location: Location) -> list[list[str]]:
    """The statements of each transaction."""
    meta = location.schema + schema.META
    first_row = (
        f"INSERT INTO {meta} SELECT {schema.FORMAT_VERSION}, '{io.now()}', '', 0, 0 "
        f"WHERE NOT EXISTS (SELECT 1 FROM {meta})"
    )
    # If a trigger was missing, writes may have gone unlogged, so every thread is read again.
    start_again = [
        f"UPDATE {meta} SET filled_to = ''",
        f"INSERT INTO {location.schema}{schema.CHANGES} (thread_id, checkpoint_id) "
        f"SELECT thread_id, '' FROM {location.schema}{schema.THREADS}",
    ]
    if database.kind == "sqlite":
        return [[*schema.create_on_sqlite(), first_row, *start_again]]
    tables = [*schema.create_tables_on_postgres(location.schema), first_row]
    triggers = [
        statement
        for function, table, definition in schema.POSTGRES_TRIGGERS
        for statement in (
            *([f"DROP TRIGGER IF EXISTS {function} ON {table}"] if location.has_tables else []),
            schema.create_trigger_on_postgres(location.schema, function, table, definition),
        )
    ]
    return [[*triggers, *start_again]] if location.has_tables else [[*tables, *triggers]]


def _change_schema(database: Database, statements: Sequence[str], need: str) -> io.Op[None]:
    if database.kind == "postgres":
        statements = [_ONE_AT_A_TIME, _GIVE_WAY, *statements]
    writes: list[tuple[str, list[Row]]] = [(statement, [()]) for statement in statements]
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        try:
            yield from database.transaction(writes)
            return
        except Exception as error:
            code = getattr(error, "sqlstate", None)
            is_sqlite_error = isinstance(error, sqlite3.OperationalError)
            if code in _ALREADY_THERE:
                return
            if code in _NOT_ALLOWED:
                raise PermissionError(f"{need}. Postgres said: {error}") from error
            if is_sqlite_error and "readonly" in str(error):
                raise PermissionError("The index needs write access to the SQLite file.") from error
            is_busy = code in (_LOCK_NOT_AVAILABLE, _DEADLOCK)
            if not (attempts_left and (is_busy or (is_sqlite_error and "locked" in str(error)))):
                raise
        yield from io.sleep(_RETRY_PAUSE)


def _fill_a_batch(database: Database, on_progress: Progress) -> io.Op[bool]:
    """Catch up, and put the next threads into the log. Returns False once there are none."""
    location = yield from locate(database)
    assert location is not None
    index = yield from open_index(database, location)
    if not (index.is_filled or location.can_write):
        raise PermissionError(
            "Filling the index needs INSERT, UPDATE and DELETE on the status_saver_* tables."
        )
    yield from catch_up(index, is_patient=True)
    meta = index.table(schema.META)
    ((filled_to,),) = yield from database.rows(f"SELECT filled_to FROM {meta}")
    if filled_to is None:
        return False

    param = database.param
    # Batches overlap by one thread, as the empty string is both "nothing yet" and a possible id.
    rows = yield from database.rows(
        (
            f"SELECT DISTINCT thread_id FROM checkpoints WHERE thread_id >= {param} "
            f"ORDER BY thread_id LIMIT {_THREADS_IN_BATCH}",
            [filled_to],
        )
    )
    thread_ids = [thread_id for (thread_id,) in rows]
    reached = thread_ids[-1] if len(thread_ids) == _THREADS_IN_BATCH else None
    guard = f"UPDATE {meta} SET filled_to = {param} WHERE filled_to = {param}", [reached, filled_to]
    sql, params = _put_into_log(index, thread_ids)
    if (yield from database.transaction([(sql, [tuple(params)])], guard)):
        on_progress(len(thread_ids) - (reached is not None))
    return True


def _put_into_log(index: Index, thread_ids: Sequence[str]) -> Statement:
    is_in_batch, param = index.database.is_one_of("thread_id", thread_ids)
    condition = MAY_BE_UNFINISHED if index.database.kind == "postgres" else ""
    sql = f"""
        INSERT INTO {index.table(schema.CHANGES)} (thread_id, checkpoint_id)
        SELECT thread_id, '' FROM (
            SELECT thread_id, max(checkpoint_id) AS checkpoint_id FROM checkpoints
            WHERE {is_in_batch} AND checkpoint_ns = '' GROUP BY thread_id
        ) h WHERE true {condition}
    """
    return sql, [param]
