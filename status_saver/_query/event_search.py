"""Reading the feed of events."""

from __future__ import annotations

import collections
import logging
from collections.abc import AsyncIterator, Iterator
from datetime import datetime

from .. import _io as io
from .._index.catch_up import catch_up
from .._index.events import Event, EventPosition
from .._index.find import require_index
from .._sql.database import Row
from .._sql.index_tables import Index
from .._store.listed import sortable
from .._store.thread_status import parse_time
from .search import check_limit

logger = logging.getLogger("status_saver")

_BATCH = 500


class EventSearch:
    def __init__(
        self,
        inner: io.Saver,
        after: str | None,
        since: datetime | None,
        limit: int | None,
        *,
        catches_up: bool,
    ) -> None:
        check_limit(limit)
        if not isinstance(since, datetime | None):
            raise TypeError("since must be a datetime.")
        if since is not None and since.utcoffset() is None:
            raise ValueError("since needs a time zone, as in datetime.now(timezone.utc).")
        self._inner = inner
        self._after = None if after is None else EventPosition.of(after)
        self._since = sortable(since) if since else ""
        self._remaining = limit
        self._catches_up = catches_up
        self._index: Index | None = None
        self._loaded: collections.deque[Event] = collections.deque()
        self._may_be_more = True

    def run(self) -> Iterator[Event]:
        while event := io.run(self._next()):
            yield event

    async def arun(self) -> AsyncIterator[Event]:
        while event := await io.arun(self._next()):
            yield event

    def _next(self) -> io.Op[Event | None]:
        index = self._index or (yield from self._open())
        if not self._loaded and self._may_be_more and self._remaining != 0:
            most = _BATCH if self._remaining is None else min(_BATCH, self._remaining)
            number = self._after.number if self._after else 0
            rows = yield from index.event_rows(number, self._since, most)
            batch = [_as_event(index, row) for row in rows]
            self._loaded.extend(batch)
            self._may_be_more = len(batch) == most
            if self._remaining:
                self._remaining -= len(batch)
            if batch:
                self._after = EventPosition.of(batch[-1].cursor)
        return self._loaded.popleft() if self._loaded else None

    def _open(self) -> io.Op[Index]:
        index = yield from require_index(self._inner)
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
        return index


def _as_event(index: Index, row: Row) -> Event:
    number, kind, thread_id, question_id, at, type, blob = row
    stored = index.load(type, blob)
    return Event(
        kind=kind,
        thread_id=thread_id,
        question_id=question_id,
        question=stored["question"],
        answer=stored["answer"],
        by=stored["by"],
        at=parse_time(at),
        metadata=stored["metadata"],
        cursor=EventPosition(index.created_at, number).cursor,
    )
