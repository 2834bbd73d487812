"""The search for threads, in the order of their latest checkpoints."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from datetime import datetime, timezone

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._habits import may_renew_on_read
from .._locks.choose import Locks
from .._reads.through_saver import head_config, read_latest_by_listing
from .._sql.database import Database
from .._sql.index_tables import Index
from .._sql.saver_tables import Page, threads_that_may_match
from .._store.cursor import Position
from .._store.thread_status import (
    STATES,
    ThreadState,
    ThreadStatus,
    is_known_to_be_done,
    last_activity,
    thread_status,
)
from .candidates import scan_threads
from .read_ahead import ReadAhead
from .search import Candidate, Criteria, OpenIndex, Search
from .status import with_reason

States = ThreadState | Collection[ThreadState] | None


class ThreadSearch(Search[ThreadStatus]):
    def __init__(
        self,
        inner: io.Saver,
        open_index: OpenIndex,
        criteria: Criteria,
        state: States,
        locks: Locks | None = None,
    ) -> None:
        self._states = _checked_states(state)
        self._database = Database.of(inner)
        self._locks = locks
        if "done" in self._states:
            open_index = _no_index  # the index has only unfinished threads
        after = None if criteria.after is None else Position.of(criteria.after)
        super().__init__(
            inner,
            open_index,
            criteria,
            after,
            ReadAhead(inner, locks, is_page=criteria.limit is not None),
        )

    def count(self) -> io.Op[int]:
        needs_loading = self._older_than is not None or None in self._filter.values()
        count = 0 if needs_loading else (yield from self._with_index(self._count_in_index))
        while (yield from self._next()):
            count += 1
        return count

    def _count_in_index(self, index: Index | None) -> io.Op[int]:
        """Count the threads for which the index is up to date, and make the others candidates."""
        if index is None:
            return 0
        changed = yield from index.changed_thread_ids()
        found = yield from threads_that_may_match(
            index.database, self._states, self._filter, Page(), among=changed
        )
        count = yield from index.count_threads(self._states, self._filter, leaving_out=changed)
        self._candidates.extend(map(_as_candidate, found))
        self._next_page = None
        return count

    def _list(self, index: Index | None, page: Page) -> io.Op[list[Candidate]]:
        if index is None:
            found = yield from scan_threads(self._inner, self._states, self._filter, page)
        else:
            changed = yield from index.changed_thread_ids()
            found = yield from threads_that_may_match(
                index.database, self._states, self._filter, page, among=changed
            )
            found += yield from index.threads(self._states, self._filter, page, changed)
        return list(map(_as_candidate, found))

    def _load_if_it_matches(self, candidate: Candidate) -> io.Op[ThreadStatus | None]:
        thread_id = candidate.place.thread_id
        saved = yield from self._read_without_renewing(thread_id)
        if saved is None:
            return None
        status = thread_status(saved)
        if status.state not in self._states:
            return None
        if not (yield from self._matches_filter(saved, candidate)):
            return None
        if not (yield from self._is_old_enough(saved, status)):
            return None
        status = yield from with_reason(
            self._inner, self._locks, head_config(thread_id), status, self._reader.is_held
        )
        if status.state not in self._states:
            return None
        return dataclasses.replace(status, cursor=candidate.place.cursor)

    def _read_without_renewing(self, thread_id: str) -> io.Op[CheckpointTuple | None]:
        """A search must not keep finished threads from expiring."""
        if "done" in self._states and may_renew_on_read(self._inner) and not self._database:
            saved = yield from read_latest_by_listing(self._inner, thread_id)
            if saved and is_known_to_be_done(saved):
                return saved
        return (yield from self._read(thread_id))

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


def _as_candidate(position: Position) -> Candidate:
    return Candidate(position, position.checkpoint_id)


def _no_index() -> io.Op[None]:
    yield from ()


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
