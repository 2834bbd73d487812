"""How the rest of the package uses the index."""

from __future__ import annotations

import logging

from .. import _io as io
from .._index.catch_up import catch_up
from .._index.find import find_index
from .._sql.index_tables import Index

logger = logging.getLogger("status_saver")


def index_for_listing(inner: io.Saver, *, catches_up: bool) -> io.Op[Index | None]:
    """The index if there is one, after a catch-up if that is possible without waiting."""
    index = yield from find_index(inner)
    # Inside the app's transaction, a catch-up would keep other readers out until the app commits.
    if index and catches_up and not index.location.is_in_transaction:
        yield from catch_up(index, is_patient=False)
    return index


def forget_thread(inner: io.Saver, thread_id: str) -> io.Op[None]:
    """Remove a deleted thread from the index now. Otherwise the next catch-up would do it."""
    try:
        index = yield from find_index(inner)
        # Inside the app's transaction, a catch-up would stall every other reader's feed.
        if index and not index.location.is_in_transaction:
            yield from catch_up(index, is_patient=True, only=thread_id)
    except Exception as error:  # the delete itself has succeeded
        logger.warning("Thread %r stays in the index until its next reader: %r", thread_id, error)
