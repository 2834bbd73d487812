"""How a listing gets the index."""

from __future__ import annotations

from .. import _io as io
from .._index.catch_up import catch_up
from .._index.find import find_index
from .._sql.index_tables import Index


def index_for_listing(inner: io.Saver, *, catches_up: bool) -> io.Op[Index | None]:
    """The index if there is one, after a catch-up if that is possible without waiting."""
    index = yield from find_index(inner)
    # Inside the app's transaction, a catch-up would keep other readers out until the app commits.
    if index and catches_up and not index.location.is_in_transaction:
        yield from catch_up(index, is_patient=False)
    return index
