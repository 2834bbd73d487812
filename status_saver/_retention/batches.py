"""Goes through all the threads that match a filter, a batch at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.marks import lacks_keys_set_to_none, time_in
from .._format.status import STATES, Position, last_activity
from .._query.candidates import scan_threads
from .._query.search import check_filter, time_before
from .._sql.saver_tables import Page, thread_ids_from, threads_that_may_match
from .._store.reads import raise_if_store_is_to_blame
from .._store.store import Store

logger = logging.getLogger("status_saver")

_THREADS_IN_QUERY = 1000
_THREADS_IN_BATCH = 50


class OldThreads:
    """The threads that match `filter`, and have been idle for `older_than`."""

    def __init__(
        self,
        store: Store,
        older_than: timedelta,
        filter: dict[str, Any] | None,
        on_progress: Callable[[int], None] = lambda threads: None,
    ) -> None:
        check_filter(filter)
        self._store = store
        self._idle_since = time_before(older_than)
        self._filter: Mapping[str, Any] = filter or {}
        self._on_progress = on_progress

    def for_each_batch(self, work: Callable[[list[Position]], ops.Op[None]]) -> ops.Op[None]:
        """A batch has candidates. Check each with `still_matches`."""
        database = self._store.tables
        if database is None:
            found = yield from scan_threads(self._store, frozenset(STATES), self._filter, Page())
            return (yield from self._in_batches(found, work))
        first: str | None = ""
        while first is not None:
            ids = yield from thread_ids_from(database, first, _THREADS_IN_QUERY + 1)
            first = ids.pop() if len(ids) > _THREADS_IN_QUERY else None
            found = yield from threads_that_may_match(
                database, frozenset(STATES), self._filter, Page(), among=ids
            )
            yield from self._in_batches(found, work)
            self._on_progress(len(ids))

    def still_matches(self, listed: Position, latest: CheckpointTuple) -> bool:
        return (
            latest.checkpoint["id"] == listed.checkpoint_id
            and lacks_keys_set_to_none(latest.metadata, self._filter)
            and last_activity(latest) <= self._idle_since
        )

    def _in_batches(
        self, found: list[Position], work: Callable[[list[Position]], ops.Op[None]]
    ) -> ops.Op[None]:
        old = [p for p in found if time_in(p.checkpoint_id) <= self._idle_since]
        for start in range(0, len(old), _THREADS_IN_BATCH):
            yield from work(old[start : start + _THREADS_IN_BATCH])


# What a `prune` or a `purge` has removed, or would remove.


@dataclass
class Tally:
    is_dry_run: bool = False
    measures: bool = False
    """Count rows and bytes too, which takes more queries."""
    threads: int = 0
    rows: int = 0
    bytes: int = 0
    busy: int = 0
    unreadable: dict[str, Exception] = field(default_factory=dict)
    """By thread id."""

    def skip_unreadable(self, store: Store, thread_id: str, error: Exception) -> ops.Op[None]:
        yield from raise_if_store_is_to_blame(store, error)
        logger.warning("Skipped thread %r, which cannot be read: %r", thread_id, type(error))
        self.unreadable[thread_id] = error
