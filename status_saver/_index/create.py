"""Creating and dropping the index, on a live database, by any number of workers at once.

The triggers come first, so that no write is missed. Then the existing threads are put into the
change log in batches, and an ordinary catch-up reads them. The index's own row says how far that
has got, so a creation that was interrupted continues where it stopped.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable

from .. import _io as io
from .._sql import index_schema
from .._sql.database import Database, Row
from .._sql.dialects import POSTGRES, SQLITE
from .._sql.index_location import Location, locate
from .._sql.index_tables import Index
from .._sql.saver_tables import thread_ids_from
from .catch_up import catch_up
from .find import NOT_UNDER_POLICIES, database_for_index, obstacle, open_index, require_index

Progress = Callable[[int], None]
"""Called with the number of threads that have been gone through since the last call."""

_THREADS_IN_BATCH = 2000
_MOST_ATTEMPTS = 150
_RETRY_PAUSE = 0.2  # seconds

_TRIGGERS_OF_FORMAT_1 = {SQLITE: 3, POSTGRES: 4}
_NEEDS = (
    "Creating the index needs CREATE on the schema, and SELECT and TRIGGER on the saver's tables. "
    "Changing an index that exists needs OWNERSHIP of the status_saver_* tables and functions"
)
_LOCK_NOT_AVAILABLE = "55P03"
_DEADLOCK = "40P01"
_ALREADY_THERE = "42701"  # a column that another worker has added
_NOT_ALLOWED = ("42501", "25006")  # no right, or a read-only transaction


def create_index(inner: io.Saver, on_progress: Progress = lambda threads: None) -> io.Op[None]:
    database = database_for_index(inner)
    location = yield from locate(database)
    if location is None:
        raise RuntimeError("The saver's tables do not exist yet. Call saver.setup() first.")
    if (
        error := PermissionError(NOT_UNDER_POLICIES)
        if location.has_policies
        else obstacle(location)
    ):
        raise error
    if not location.sees_store:
        raise PermissionError(f"{_NEEDS}.")
    index = yield from open_index(database, location)
    if index and index.is_current:
        if location.can_write and index.is_filled:
            yield from index.check_again()
    else:
        yield from _set_up(database, location, index)
    while (yield from _fill_a_batch(database, on_progress)):
        pass


def up_to_date_index(inner: io.Saver) -> io.Op[Index]:
    """As `require_index`, but an index of an earlier format is migrated, if this role may."""
    index = yield from require_index(inner)
    if index.is_current or not index.location.can_write or index.location.is_in_transaction:
        return index
    try:
        yield from _set_up(index.database, index.location, index)
    except PermissionError:
        return index
    return (yield from require_index(inner))


def _set_up(database: Database, location: Location, index: Index | None) -> io.Op[None]:
    version = index.version if index else None
    if index is None and location.has_tables:  # they are empty, and may be of any format
        yield from drop_index(database.saver)
    statements = index_schema.create(database.dialect, location.schema, io.now(), version=version)
    needed = _TRIGGERS_OF_FORMAT_1[database.dialect] if version == 1 else location.triggers_needed
    if index and location.trigger_count < needed:
        statements += index_schema.fill_again(location.schema)
    yield from _change_schema(database, statements, _NEEDS)


def drop_index(inner: io.Saver) -> io.Op[None]:
    database = database_for_index(inner)
    location = yield from locate(database)
    if location is None or not (location.has_tables or location.trigger_count):
        return
    statements = index_schema.drop(database.dialect, location.schema)
    need = "Dropping the index needs OWNERSHIP of the status_saver_* tables and functions"
    yield from _change_schema(database, statements, need)


def _change_schema(database: Database, statements: list[str], need: str) -> io.Op[None]:
    statements = index_schema.for_one_transaction(database.dialect, statements)
    writes: list[tuple[str, list[Row]]] = [(statement, [()]) for statement in statements]
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        try:
            yield from database.transaction(writes)
            return
        except Exception as error:
            code = getattr(error, "sqlstate", None)
            is_sqlite_error = isinstance(error, sqlite3.OperationalError)
            if code == _ALREADY_THERE or (is_sqlite_error and "duplicate column" in str(error)):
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
    index = yield from require_index(database.saver)
    if not (index.is_filled or index.location.can_write):
        raise PermissionError(
            "Filling the index needs INSERT, UPDATE and DELETE on the status_saver_* tables."
        )
    yield from catch_up(index, is_patient=True)
    filled_to = yield from index.filled_to()
    if filled_to is None:
        return False

    # Batches overlap by one thread, as the empty string is both "nothing yet" and a possible id.
    thread_ids = yield from thread_ids_from(database, filled_to, _THREADS_IN_BATCH)
    reached = thread_ids[-1] if len(thread_ids) == _THREADS_IN_BATCH else None
    if (yield from index.fill(thread_ids, filled_to, reached)):
        on_progress(len(thread_ids) - (reached is not None))
    return True
