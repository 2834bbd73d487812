"""The index's part in deleting checkpoints, threads and events."""

from __future__ import annotations

import dataclasses
import logging
from datetime import datetime

from .. import _ops as ops
from .._format.status import sortable
from .._sql.index_schema import locate
from .._sql.index_tables import Index
from .._store.store import Store
from .catch_up import catch_up
from .setup import obstacle, open_index, up_to_date_index

logger = logging.getLogger("status_saver")

_EVENTS_IN_BATCH = 2000
_NEEDS_RIGHTS = "This needs the rights INSERT, UPDATE and DELETE on the status_saver_* tables"


def index_to_change(store: Store, *, is_needed: bool) -> ops.Op[Index | None]:
    """The database's index, if it has one. If we may not change it: an error, or else None."""
    database = store.tables
    location = (yield from locate(database)) if database else None
    if not (location and location.has_tables):
        return None
    try:
        index = yield from up_to_date_index(store)
        if not (index.is_current and index.location.can_write):
            raise PermissionError(f"{_NEEDS_RIGHTS}, and an index that this release has migrated.")
    except (PermissionError, RuntimeError):
        if is_needed:
            raise
        return None
    return index


def read_new_rows(index: Index) -> ops.Op[bool]:
    """Catch up with what the log has now, and not with what it had when `index` was opened."""
    return catch_up(dataclasses.replace(index, has_changes=True), is_patient=True)


def read_the_log(store: Store) -> ops.Op[None]:
    index = yield from index_to_change(store, is_needed=False)
    # Inside the app's transaction, a catch-up would stall every other reader's feed.
    if index and not index.location.is_in_transaction:
        yield from catch_up(index, is_patient=True)


def forget_thread(store: Store, thread_id: str) -> ops.Op[None]:
    """Remove a deleted thread from the index now. Otherwise the next catch-up would do it."""
    try:
        index = yield from _readable_index(store)
        is_unlogged = index and (
            not index.is_current or (yield from index.would_miss_deletion_of(thread_id))
        )
    except Exception as error:  # the delete itself has succeeded
        return logger.warning("Thread %r may still be in the index: %r", thread_id, error)
    if index and is_unlogged:
        if not index.location.can_write:
            raise PermissionError(f"The events of thread {thread_id!r} are left. {_NEEDS_RIGHTS}.")
        yield from index.erase(thread_id)
    try:
        if index and not index.location.is_in_transaction:
            with_new_rows = dataclasses.replace(index, has_changes=True)
            yield from catch_up(with_new_rows, is_patient=True, only=thread_id)
    except Exception as error:  # the log has the deletion, so no reader sees the thread's events
        logger.warning("Thread %r stays in the index until its next reader: %r", thread_id, error)


def _readable_index(store: Store) -> ops.Op[Index | None]:
    database = store.tables
    location = (yield from locate(database)) if database else None
    if not (database and location and location.can_read) or obstacle(location):
        return None
    return (yield from open_index(database, location))


def purge_events(store: Store, before: datetime) -> ops.Op[int]:
    yield from up_to_date_index(store)  # which raises if there is none
    index = yield from index_to_change(store, is_needed=True)
    assert index is not None
    yield from catch_up(index, is_patient=True)
    count = 0
    after = 0
    while numbers := (yield from index.events_before(sortable(before), after, _EVENTS_IN_BATCH)):
        yield from index.delete_events(numbers)
        count += len(numbers)
        after = numbers[-1]
    return count
