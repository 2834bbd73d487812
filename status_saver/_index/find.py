"""Finding out whether a saver's database has the index."""

from __future__ import annotations

from .. import _io as io
from .._sql.database import Database
from .._sql.index_tables import Index, Location, locate


def database_for_index(inner: io.Saver) -> Database:
    database = Database.of(inner)
    if database is None or not database.keeps_history:
        raise NotImplementedError(
            f"The index and its events need a SQLite or Postgres saver that keeps its history, and "
            f"{type(inner).__name__} is not one. threads() and questions() work without the index."
        )
    return database


def find_index(inner: io.Saver) -> io.Op[Index | None]:
    """The index, if a listing can rely on it. Otherwise the listing does without."""
    database = Database.of(inner)
    if database is None or not database.keeps_history:
        return None
    location = yield from locate(database)
    if not (location and location.has_tables and location.has_triggers and location.can_read):
        return None
    index = yield from Index.open(database, location)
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
    index = yield from Index.open(database, location)
    if index is None:
        raise ValueError(
            "This database has a status_saver index of a later format. Upgrade status_saver."
        )
    return index
