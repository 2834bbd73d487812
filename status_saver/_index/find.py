"""Finding out whether a saver's database has the index."""

from __future__ import annotations

from .. import _io as io
from .._sql.database import Database
from .._sql.index_location import Location, locate
from .._sql.index_schema import FORMAT_VERSION
from .._sql.index_tables import Index

NOT_UNDER_POLICIES = (
    "The checkpoints have row-level security, and the index holds every tenant's questions. Give "
    "each tenant a schema of its own, or do without the index, and remove it with drop_index()."
)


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
    if not (location and location.has_tables and location.can_read) or obstacle(location):
        return None
    index = yield from Index.open(database, location)
    return index if index and index.is_current and index.is_filled else None


def require_index(inner: io.Saver) -> io.Op[Index]:
    """The index, even if it is still being filled, or has an earlier format."""
    database = database_for_index(inner)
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


def open_index(database: Database, location: Location) -> io.Op[Index | None]:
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
