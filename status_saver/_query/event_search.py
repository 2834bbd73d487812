"""Reading the feed of events."""

from __future__ import annotations

import collections
import logging
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from typing import Any

from .. import _ops as ops
from .._format.marks import has_metadata
from .._format.status import sortable
from .._index.catch_up import catch_up
from .._index.events import Event, EventPosition, as_event, check_of, metadata_of
from .._index.setup import up_to_date_index
from .._sql.index_rows import EventRow
from .._sql.index_tables import Index
from .._store.store import Store
from .search import check_filter, check_limit

logger = logging.getLogger("status_saver")

_BATCH = 100


class EventSearch:
    def __init__(
        self,
        store: Store,
        after: str | None,
        since: datetime | None,
        limit: int | None,
        filter: dict[str, Any] | None,
        *,
        catches_up: bool,
    ) -> None:
        check_limit(limit)
        check_filter(filter)
        if not isinstance(since, datetime | None):
            raise TypeError("since must be a datetime.")
        if since is not None and since.utcoffset() is None:
            raise ValueError("since needs a time zone, as in datetime.now(timezone.utc).")
        self._store = store
        self._after = None if after is None else EventPosition.of(after)
        self._since = sortable(since) if since else ""
        self._filter = filter
        self._number = self._after.number if self._after else 0
        self._remaining = limit
        self._catches_up = catches_up
        self._index: Index | None = None
        self._loaded: collections.deque[EventRow] = collections.deque()
        self._may_be_more = True

    def run(self) -> Iterator[Event]:
        while event := ops.run(self._next()):
            yield event

    async def arun(self) -> AsyncIterator[Event]:
        while event := await ops.arun(self._next()):
            yield event

    def _next(self) -> ops.Op[Event | None]:
        index = self._index or (yield from self._open())
        serde = self._store.serde
        while self._remaining != 0 and (self._loaded or self._may_be_more):
            if not self._loaded:
                self._loaded += yield from index.event_rows(self._number, self._since, _BATCH)
                self._may_be_more = len(self._loaded) == _BATCH
                continue
            row = self._loaded.popleft()
            self._number = row.number
            if not self._filter or has_metadata(metadata_of(serde, row), self._filter):
                if self._remaining:
                    self._remaining -= 1
                return as_event(serde, row, index.created_at)
        return None

    def _open(self) -> ops.Op[Index]:
        index = yield from up_to_date_index(self._store)
        self._index = index
        if self._after and self._after.feed != index.created_at:
            raise ValueError(
                "after is a cursor from another index, or from before this index was dropped and "
                "created again. Leave it out to read this feed from its start."
            )
        if self._catches_up and not (yield from catch_up(index, is_patient=True)):
            logger.warning(
                "The feed of events is behind the store, because this connection cannot write to "
                "the index, or cannot read some threads. No event is lost."
            )
        if self._after and not (yield from _is_in_feed(index, self._after)):
            raise ValueError(
                "after is the cursor of an event that this feed no longer has, because the "
                "database was restored, or a transaction that read the feed was rolled back. Read "
                "again with since=, from a time before that, and skip the events that you have "
                "handled."
            )
        return index


def _is_in_feed(index: Index, position: EventPosition) -> ops.Op[bool]:
    """True also if the event has been deleted with its thread, or purged."""
    if position.number > (yield from index.progress()).last_event:
        return False
    row = yield from index.event_at(position.number)
    return row is None or position.check in (None, check_of(*row))
