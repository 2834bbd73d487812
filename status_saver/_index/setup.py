"""Creating and dropping the index, on a live database, by any number of workers at once.

The triggers come first, so that no write is missed. Then the existing threads are put into the
change log in batches, and an ordinary catch-up reads them. The index's own row says how far that
has got, so a creation that was interrupted continues where it stopped.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable

from .. import _ops as ops
from .._sql import index_schema
from .._sql.database import POSTGRES, SQLITE, Database, Row
from .._sql.index_schema import FORMAT_VERSION, Location, locate
from .._sql.index_tables import Index
from .._sql.saver_tables import thread_ids_from
from .._store.store import Store
from .catch_up import catch_up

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


def create_index(store: Store, on_progress: Progress = lambda threads: None) -> ops.Op[None]:
    database = database_for_index(store)
    location = yield from locate(database)
    if location is None:
        raise RuntimeError("The saver's tables do not exist yet. Call saver.setup() first.")
    if location.has_policies:
        raise PermissionError(NOT_UNDER_POLICIES)
    if error := obstacle(location):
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


def up_to_date_index(store: Store) -> ops.Op[Index]:
    """As `require_index`, but an index of an earlier format is migrated, if this role may."""
    index = yield from require_index(store)
    if index.is_current or not index.location.can_write or index.location.is_in_transaction:
        return index
    try:
        yield from _set_up(index.database, index.location, index)
    except PermissionError:
        return index
    return (yield from require_index(store))


def _set_up(database: Database, location: Location, index: Index | None) -> ops.Op[None]:
    version = index.version if index else None
    if index is None and location.has_tables:  # they are empty, and may be of any format
        yield from drop_index(Store(database.saver))
    statements = index_schema.create(database.dialect, location.schema, ops.now(), version=version)
    needed = _TRIGGERS_OF_FORMAT_1[database.dialect] if version == 1 else location.triggers_needed
    if index and location.trigger_count < needed:
        statements += index_schema.fill_again(location.schema)
    yield from _change_schema(database, statements, _NEEDS)


def drop_index(store: Store) -> ops.Op[None]:
    database = database_for_index(store)
    location = yield from locate(database)
    if location is None or not (location.has_tables or location.trigger_count):
        return
    statements = index_schema.drop(database.dialect, location.schema)
    need = "Dropping the index needs OWNERSHIP of the status_saver_* tables and functions"
    yield from _change_schema(database, statements, need)


def _change_schema(database: Database, statements: list[str], need: str) -> ops.Op[None]:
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
        yield from ops.sleep(_RETRY_PAUSE)


def _fill_a_batch(database: Database, on_progress: Progress) -> ops.Op[bool]:
    """Catch up, and put the next threads into the log. Returns False once there are none."""
    index = yield from require_index(Store(database.saver))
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


# Finding out whether a saver's database has the index.

NOT_UNDER_POLICIES = (
    "The checkpoints have row-level security, and the index holds every tenant's questions. Give "
    "each tenant a schema of its own, or do without the index, and remove it with drop_index()."
)


def database_for_index(store: Store) -> Database:
    database = store.tables
    if database is None:
        raise NotImplementedError(
            f"The index and its events need a SQLite or Postgres saver that keeps its history, and "
            f"{type(store.saver).__name__} is not one. threads() and questions() work without it."
        )
    return database


def find_index(store: Store) -> ops.Op[Index | None]:
    """The index, if a listing can rely on it. Otherwise the listing does without."""
    database = store.tables
    if database is None:
        return None
    location = yield from locate(database)
    if not (location and location.has_tables and location.can_read) or obstacle(location):
        return None
    index = yield from Index.open(database, location)
    return index if index and index.is_current and index.is_filled else None


def require_index(store: Store) -> ops.Op[Index]:
    """The index, even if it is still being filled, or has an earlier format."""
    database = database_for_index(store)
    location = yield from locate(database)
    index = None
    if location and location.has_tables:
        if error := obstacle(location):
            raise error
        if not location.can_read:
            tables = f"{location.schema}status_saver_*"
            raise PermissionError(f"Reading events needs the right SELECT on the tables {tables}.")
        index = yield from open_index(database, location)
    if index is None or not (index.is_current or index.version < FORMAT_VERSION):
        raise RuntimeError(
            "Events need the index, which this database does not have. Create it once with "
            "saver.create_index(), or with `status-saver index create`."
        )
    return index


def open_index(database: Database, location: Location) -> ops.Op[Index | None]:
    index = (yield from Index.open(database, location)) if location.has_tables else None
    if index and index.version > FORMAT_VERSION:
        raise ValueError(
            "This database has a status_saver index of a later format. Upgrade status_saver."
        )
    return index


def obstacle(location: Location) -> Exception | None:
    """Why the index would be wrong, or would show too much, on this connection."""
    if location.is_restricted:
        return PermissionError(NOT_UNDER_POLICIES)
    if location.is_subscriber:
        return RuntimeError(
            "The index does not work on a subscriber of logical replication, where no trigger "
            "fires. Use the publisher, and call create_index() here after the cut-over."
        )
    return None
