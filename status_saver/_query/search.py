"""The threads that match a search.

`candidates.py` lists the threads that may match. Each is then loaded and checked by the same rules
as `status`, just before it is yielded. So no database cursor or saver lock is held between two
results, and the caller's loop is free to resume the threads.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._habits import may_renew_on_read
from .._index.tables import Index
from .._locks.choose import Locks
from .._reads import head_config, read_latest_by_listing
from .._sql import Database
from .._store.cursor import Position
from .._store.records import LaterFormatError
from .._store.thread_status import (
    STATES,
    ThreadState,
    ThreadStatus,
    is_known_to_be_done,
    last_activity,
    thread_status,
)
from .candidates import Wanted, candidates, changed_threads, metadata_condition, without_nones
from .read_ahead import ReadAhead
from .status import with_reason

logger = logging.getLogger("status_saver")

States = ThreadState | Collection[ThreadState] | None

OpenIndex = Callable[[], io.Op[Index | None]]

# How many candidates beyond `limit` the first query asks for, because some will not match.
_SPARE = 1000
_SPARE_WITH_INDEX = 50


class Search:
    def __init__(
        self,
        inner: io.Saver,
        locks: Locks | None,
        open_index: OpenIndex,
        state: States,
        filter: dict[str, Any] | None,
        older_than: timedelta | None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> None:
        check_arguments(filter, older_than, oldest_first, limit)
        start = None if after is None else Position.of(after)
        self._inner = inner
        self._database = Database.of(inner)
        self._locks = locks
        self._open_index = open_index
        self._states = _checked_states(state)
        self._filter = filter or {}
        self._older_than = older_than
        self._remaining = limit
        self._reader = ReadAhead(inner, locks)
        self._listed: collections.deque[Position] = collections.deque()
        self._wanted = Wanted(self._states, filter, oldest_first, start, None)
        self._has_listed = False
        self._may_be_more = True

    def run(self) -> Iterator[ThreadStatus]:
        while status := io.run(self._next()):
            self._reader.caller_takes_over()
            yield status
            self._reader.caller_is_back()

    async def arun(self) -> AsyncIterator[ThreadStatus]:
        while status := await io.arun(self._next()):
            self._reader.caller_takes_over()
            yield status
            self._reader.caller_is_back()

    def count(self) -> io.Op[int]:
        count = yield from self._count_in_index()
        while (yield from self._next()):
            count += 1
        return count

    def _count_in_index(self) -> io.Op[int]:
        """Count the threads for which the index is up to date, and leave the others listed."""
        needs_loading = self._older_than is not None or None in self._filter.values()
        if needs_loading or not (index := (yield from self._index())):
            return 0
        changed = yield from index.changed_thread_ids()
        self._listed.extend((yield from changed_threads(index.database, self._wanted, changed)))
        self._may_be_more = False
        on_checkpoint = metadata_condition(index.database, self._filter)
        return (
            yield from index.count_threads(
                self._states, leaving_out=changed, on_checkpoint=on_checkpoint
            )
        )

    def _next(self) -> io.Op[ThreadStatus | None]:
        while self._remaining != 0 and (position := (yield from self._next_candidate())):
            try:
                status = yield from self._load_if_it_matches(position)
            except LaterFormatError as error:
                logger.warning("Skipped thread %r. %s", position.thread_id, error)
                continue
            if status:
                if self._remaining:
                    self._remaining -= 1
                # The thread may have moved since it was listed. The next page continues from here.
                return dataclasses.replace(status, cursor=position.cursor)
        return None

    def _next_candidate(self) -> io.Op[Position | None]:
        """The first query lists little more than `limit`. A second, if needed, lists all."""
        if not self._listed and self._may_be_more:
            index = yield from self._index()
            most = None
            if self._remaining and self._remaining <= 100 * _SPARE and not self._has_listed:
                most = self._remaining + (_SPARE_WITH_INDEX if index else _SPARE)
            found = yield from candidates(self._inner, self._wanted._replace(most=most), index)
            self._listed.extend(found)
            self._has_listed = True
            self._may_be_more = len(found) == most
            if found:
                self._wanted = self._wanted._replace(after=found[-1])
        return self._listed.popleft() if self._listed else None

    def _index(self) -> io.Op[Index | None]:
        return None if "done" in self._states else (yield from self._open_index())

    def _load_if_it_matches(self, position: Position) -> io.Op[ThreadStatus | None]:
        config = head_config(position.thread_id)
        saved = yield from self._load(position.thread_id)
        if saved is None:
            return None  # deleted since it was listed
        status = thread_status(saved)
        if status.state not in self._states:
            return None
        if not (yield from matches_filter(self._inner, self._filter, saved, position)):
            return None
        if not (yield from self._is_old_enough(saved, status)):
            return None
        status = yield from with_reason(
            self._inner, self._locks, config, status, self._reader.is_held
        )
        return status if status.state in self._states else None

    def _load(self, thread_id: str) -> io.Op[CheckpointTuple | None]:
        if "done" in self._states and may_renew_on_read(self._inner) and not self._database:
            saved = yield from read_latest_by_listing(self._inner, thread_id)
            if saved and is_known_to_be_done(saved):
                return saved  # a search must not keep finished threads from expiring
        upcoming = islice(self._listed, self._remaining and min(self._remaining - 1, _SPARE))
        return (yield from self._reader.head(thread_id, (each.thread_id for each in upcoming)))

    def _is_old_enough(self, saved: CheckpointTuple, status: ThreadStatus) -> io.Op[bool]:
        if self._older_than is None:
            return True
        now = datetime.now(timezone.utc)
        times = [last_activity(saved)]
        if status.state != "done" and now - times[0] >= self._older_than:
            # A subgraph may have been active since. Not all savers list the newest first.
            limit = 1 if self._database and self._database.keeps_history else None
            thread: RunnableConfig = {"configurable": {"thread_id": status.thread_id}}
            yield from io.scan(self._inner, thread, lambda s: times.append(last_activity(s)), limit)
        return now - max(times) >= self._older_than


def matches_filter(
    inner: io.Saver, filter: dict[str, Any], saved: CheckpointTuple, listed_as: Position
) -> io.Op[bool]:
    """The checks on a candidate's metadata that the query for candidates could not make."""
    must_be_absent = (key for key, value in filter.items() if value is None)
    if any(saved.metadata.get(key) is not None for key in must_be_absent):
        return False
    required = without_nones(filter)
    if saved.checkpoint["id"] == listed_as.checkpoint_id or not required:
        return True
    # The thread has a new checkpoint since it was listed. Only the saver knows how it filters.
    found: list[CheckpointTuple] = []
    yield from io.scan(inner, saved.config, found.append, filter=required)
    return any(each.checkpoint["id"] == saved.checkpoint["id"] for each in found)


def check_arguments(
    filter: object, older_than: object, oldest_first: object, limit: object
) -> None:
    if not isinstance(filter, dict | None):
        raise TypeError("filter must be a dict of metadata keys and values.")
    check_limit(limit)
    if not isinstance(older_than, timedelta | None):
        raise TypeError("older_than must be a timedelta, such as timedelta(days=2).")
    if older_than is not None and older_than < timedelta(0):
        raise ValueError("older_than must not be negative.")
    if not isinstance(oldest_first, bool):
        raise TypeError("oldest_first must be True or False.")


def check_limit(limit: object) -> None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise ValueError("limit must be a whole number, 0 or more.")


def _checked_states(state: States) -> frozenset[ThreadState]:
    if state is None:
        return frozenset(STATES)
    states = [state] if isinstance(state, str) or not isinstance(state, Collection) else state
    for each in states:
        if each not in STATES:
            raise ValueError(f"Unknown state {each!r}. Use one of: {', '.join(STATES)}.")
    if not states:
        raise ValueError("state is empty. Give at least one, or None for all.")
    return frozenset(states)
