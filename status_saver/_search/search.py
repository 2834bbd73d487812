"""The threads that match a search, a few at a time."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import AsyncIterator, Collection, Iterator
from datetime import datetime, timedelta, timezone
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._core.codec import LaterFormatError
from .._core.cursor import Position
from .._core.threads import STATES, ThreadState, ThreadStatus, last_activity, thread_status
from .._databases import Database
from .._langgraph.names import CONF
from .._locks.choose import Locks
from .listing import Wanted, positions, without_nones
from .status import head_config, with_reason

logger = logging.getLogger("status_saver")

States = ThreadState | Collection[ThreadState] | None
_SPARE = 1000  # candidates beyond the limit that the first query asks for, as some will not match


class Search:
    """Each thread is loaded as it is reached, so no cursor or saver lock is held in between."""

    def __init__(
        self,
        inner: io.Saver,
        state: States,
        filter: dict[str, Any] | None,
        older_than: timedelta | None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> None:
        if not (filter is None or isinstance(filter, dict)):
            raise TypeError("filter must be a dict of metadata keys and values.")
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise ValueError("limit must be a whole number, 0 or more.")
        if not (older_than is None or isinstance(older_than, timedelta)):
            raise TypeError("older_than must be a timedelta, such as timedelta(days=2).")
        if older_than is not None and older_than < timedelta(0):
            raise ValueError("older_than must not be negative.")
        if not isinstance(oldest_first, bool):
            raise TypeError("oldest_first must be True or False.")
        start = None if after is None else Position.of(after)
        most = None if limit is None or limit > 100 * _SPARE else limit + _SPARE
        self._inner, self._older_than, self._left = inner, older_than, limit
        self._unlisted: Wanted | None = Wanted(_states(state), filter, oldest_first, start, most)
        self._filter = filter or {}
        self._states = self._unlisted.states
        self._listed: Iterator[Position] = iter(())

    def run(self, locks: Locks | None) -> Iterator[ThreadStatus]:
        while status := io.run(self._next(locks)):
            yield status

    async def arun(self, locks: Locks | None) -> AsyncIterator[ThreadStatus]:
        while status := await io.arun(self._next(locks)):
            yield status

    def count(self) -> io.Steps[int]:
        count = 0
        while (yield from self._next(None)):
            count += 1
        return count

    def _next(self, locks: Locks | None) -> io.Steps[ThreadStatus | None]:
        while self._left != 0 and (position := (yield from self._next_candidate())):
            try:
                status = yield from self._load(position, locks)
            except LaterFormatError as error:
                logger.warning("Skipped thread %r. %s", position.thread_id, error)
                continue
            if status:
                self._left = self._left and self._left - 1
                # It may have moved since it was listed, and the next page must go on from here.
                return dataclasses.replace(status, cursor=position.cursor)
        return None

    def _next_candidate(self) -> io.Steps[Position | None]:
        while not (position := next(self._listed, None)) and (wanted := self._unlisted):
            found = yield from positions(self._inner, wanted)
            is_cut = len(found) == wanted.most
            self._unlisted = wanted._replace(after=found[-1], most=None) if is_cut else None
            self._listed = iter(found)
        return position

    def _load(self, position: Position, locks: Locks | None) -> io.Steps[ThreadStatus | None]:
        config = head_config(position.thread_id)
        saved = yield from io.get(self._inner, config)  # it may have been deleted or resumed by now
        if saved is None or (status := thread_status(saved)).state not in self._states:
            return None
        if not (yield from self._matches_filter(saved, position)):
            return None
        if not (yield from self._is_old(saved, status)):
            return None
        status = yield from with_reason(self._inner, locks, config, status)
        return status if status.state in self._states else None

    def _matches_filter(self, saved: CheckpointTuple, listed: Position) -> io.Steps[bool]:
        absent = (key for key, value in self._filter.items() if value is None)
        if any(saved.metadata.get(key) is not None for key in absent):
            return False
        if saved.checkpoint["id"] == listed.checkpoint_id or not without_nones(self._filter):
            return True
        # The thread has a new checkpoint since it was listed. Only the saver knows how it filters.
        found: list[CheckpointTuple] = []
        yield from io.scan(
            self._inner, saved.config, found.append, None, without_nones(self._filter)
        )
        return any(each.checkpoint["id"] == saved.checkpoint["id"] for each in found)

    def _is_old(self, saved: CheckpointTuple, status: ThreadStatus) -> io.Steps[bool]:
        if self._older_than is None:
            return True
        now, times = datetime.now(timezone.utc), [last_activity(saved)]
        if status.state != "done" and now - times[0] >= self._older_than:
            # A subgraph may have gone on since. Only these savers list the newest first.
            limit = 1 if Database.of(self._inner) else None
            thread: Any = {CONF: {"thread_id": status.thread_id}}
            yield from io.scan(self._inner, thread, lambda s: times.append(last_activity(s)), limit)
        return now - max(times) >= self._older_than


def _states(state: States) -> frozenset[ThreadState]:
    if state is None:
        return frozenset(STATES)
    states = [state] if isinstance(state, str) or not isinstance(state, Collection) else state
    for each in states:
        if each not in STATES:
            raise ValueError(f"Unknown state {each!r}. Use one of: {', '.join(STATES)}.")
    if not states:
        raise ValueError("state is empty. Give at least one, or None for all.")
    return frozenset(states)
