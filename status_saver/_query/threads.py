"""`status` and `threads`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from datetime import datetime, timezone

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.status import (
    STATES,
    Position,
    ThreadStatus,
    is_known_to_be_done,
    last_activity,
    thread_status,
)
from .._format.step import ThreadState
from .._sql.index_tables import Index
from .._sql.saver_tables import Page, threads_that_may_match
from .._store.reads import head_config, read_existing, read_latest_by_listing
from .._store.store import Store
from .candidates import scan_threads
from .search import Candidate, Criteria, OpenIndex, ReadAhead, Search

# The status of one thread: what the store shows, and what the thread's lock adds.


def status(store: Store, config: RunnableConfig) -> ops.Op[ThreadStatus]:
    saved = yield from read_existing(store, config)
    return (yield from with_reason(store, config, thread_status(saved)))


def with_reason(
    store: Store,
    config: RunnableConfig,
    status: ThreadStatus,
    looked: dict[str, bool | None] | None = None,
) -> ops.Op[ThreadStatus]:
    """Set the reason to "running" if a run holds the lock, or turn "unknown" into "stopped".

    `looked` may have the result of a look at the lock, taken after `status` was read.
    """
    while store.locks:
        if looked and status.thread_id in looked:
            is_held = looked.pop(status.thread_id)
        else:
            is_held = yield from store.locks.is_held(status.thread_id)
        if is_held:
            return dataclasses.replace(status, reason="running")
        if is_held is None or status.reason != "unknown":
            break
        # A run may have ended normally between our read and our look at the lock, so read again.
        before = status
        saved = yield from store.get(config)
        status = thread_status(saved) if saved else before
        if status.cursor == before.cursor and status.reason == "unknown":
            return dataclasses.replace(status, reason="stopped")
    return status


# The search for threads, in the order of their latest checkpoints.

States = ThreadState | Collection[ThreadState] | None


class ThreadSearch(Search[ThreadStatus]):
    def __init__(
        self,
        store: Store,
        open_index: OpenIndex,
        criteria: Criteria,
        state: States,
        *,
        is_count: bool = False,
    ) -> None:
        self._states = _checked_states(state)
        self._database = store.database
        self._is_count = is_count
        if "done" in self._states:
            open_index = ops.nothing  # the index has only unfinished threads
        after = None if criteria.after is None else Position.of(criteria.after)
        super().__init__(
            store,
            open_index,
            criteria,
            after,
            ReadAhead(store, is_page=criteria.limit is not None, looks_at_locks=not is_count),
        )

    def count(self) -> ops.Op[int]:
        needs_loading = self._older_than is not None or None in self._filter.values()
        count = 0 if needs_loading else (yield from self._with_index(self._count_in_index))
        while (yield from self._next()):
            count += 1
        return count

    def _count_in_index(self, index: Index | None) -> ops.Op[int]:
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

    def _list(self, index: Index | None, page: Page) -> ops.Op[list[Candidate]]:
        if index is None:
            found = yield from scan_threads(self._store, self._states, self._filter, page)
        else:
            changed = yield from index.changed_thread_ids()
            found = yield from threads_that_may_match(
                index.database, self._states, self._filter, page, among=changed
            )
            found += yield from index.threads(self._states, self._filter, page, changed)
        return list(map(_as_candidate, found))

    def _load_if_it_matches(self, candidate: Candidate) -> ops.Op[ThreadStatus | None]:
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
        if not self._is_count:
            config = head_config(thread_id)
            status = yield from with_reason(self._store, config, status, self._reader.is_held)
        if status.state not in self._states:
            return None
        return dataclasses.replace(status, cursor=candidate.place.cursor)

    def _read_without_renewing(self, thread_id: str) -> ops.Op[CheckpointTuple | None]:
        """A search must not keep finished threads from expiring."""
        if "done" in self._states and self._store.may_renew_on_read and not self._database:
            saved = yield from read_latest_by_listing(self._store, thread_id)
            if saved and is_known_to_be_done(saved):
                return saved
        return (yield from self._read(thread_id))

    def _is_old_enough(self, saved: CheckpointTuple, status: ThreadStatus) -> ops.Op[bool]:
        if self._older_than is None:
            return True
        now = datetime.now(timezone.utc)
        times = [last_activity(saved)]
        if status.state != "done" and now - times[0] >= self._older_than:
            # A subgraph may have been active since. Not all savers list the newest first.
            limit = 1 if self._database and self._database.keeps_history else None
            thread: RunnableConfig = {"configurable": {"thread_id": status.thread_id}}
            yield from self._store.scan(thread, lambda s: times.append(last_activity(s)), limit)
        return now - max(times) >= self._older_than


def _as_candidate(position: Position) -> Candidate:
    return Candidate(position, position.checkpoint_id)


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
