"""A search across threads: the part that `threads` and `questions` have in common.

A search first lists candidates, which is cheap and may give too many. Each candidate is then loaded
and checked by the same rules as `status`, just before it is yielded. So no database cursor or saver
lock is held between two results, and the caller's loop is free to resume the threads.
"""

from __future__ import annotations

import abc
import collections
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.marks import lacks_keys_set_to_none
from .._format.records import LaterFormatError
from .._format.status import Position, QuestionPosition
from .._index.catch_up import catch_up
from .._index.setup import find_index
from .._sql.database import is_missing_table, without_nones
from .._sql.index_tables import Index
from .._sql.saver_tables import Page, head_versions
from .._store.reads import can_read_in_bulk, head_config, read_in_bulk
from .._store.store import Store, write_count

logger = logging.getLogger("status_saver")

Result = TypeVar("Result")
OpenIndex = Callable[[], ops.Op[Index | None]]

# How many candidates beyond `limit` the first query asks for, because some will not match.
_SPARE = 100
_LARGEST_PAGE = 100_000


@dataclass(frozen=True)
class Criteria:
    """The arguments that every search takes."""

    filter: dict[str, Any] | None = None
    older_than: timedelta | None = None
    oldest_first: bool = False
    after: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        check_filter(self.filter)
        check_limit(self.limit)
        if self.older_than is not None:
            time_before(self.older_than)
        if not isinstance(self.oldest_first, bool):
            raise TypeError("oldest_first must be True or False.")


class Candidate(NamedTuple):
    place: Position | QuestionPosition
    """Its place in the listing."""
    checkpoint_id: str
    """Its thread's latest checkpoint at the time of the listing."""


class Search(abc.ABC, Generic[Result]):
    def __init__(
        self,
        store: Store,
        open_index: OpenIndex,
        criteria: Criteria,
        after: Position | QuestionPosition | None,
        reader: ReadAhead,
    ) -> None:
        self._store = store
        self._open_index = open_index
        self._filter = criteria.filter or {}
        self._older_than = criteria.older_than
        self._reader = reader
        self._remaining = criteria.limit
        self._next_page: Page | None = Page(criteria.oldest_first, after)
        self._is_first_page = True
        self._candidates: collections.deque[Candidate] = collections.deque()

    def run(self) -> Iterator[Result]:
        while result := ops.run(self._next()):
            yield result

    async def arun(self) -> AsyncIterator[Result]:
        while result := await ops.arun(self._next()):
            yield result

    @abc.abstractmethod
    def _list(self, index: Index | None, page: Page) -> ops.Op[list[Candidate]]:
        """The candidates of a page, in any order. There may be more than `page.most`."""

    @abc.abstractmethod
    def _load_if_it_matches(self, candidate: Candidate) -> ops.Op[Result | None]:
        """The result has the candidate's cursor, even if its thread has moved since the listing."""

    def _next(self) -> ops.Op[Result | None]:
        while self._remaining != 0 and (self._candidates or self._next_page):
            if self._next_page and not self._candidates:
                yield from self._list_more(self._next_page)
                continue
            candidate = self._candidates.popleft()
            try:
                result = yield from self._load_if_it_matches(candidate)
            except LaterFormatError as error:
                log_skipped(candidate.place.thread_id, error)
                continue
            if result:
                if self._remaining:
                    self._remaining -= 1
                return result
        return None

    def _list_more(self, page: Page) -> ops.Op[None]:
        """The first query lists little more than `limit`. A second, if needed, lists the rest."""
        if self._is_first_page and self._remaining and self._remaining <= _LARGEST_PAGE:
            page = page._replace(most=self._remaining + _SPARE)
        self._is_first_page = False
        found = yield from self._with_index(lambda index: self._list(index, page))
        found = sorted(found, reverse=not page.oldest_first)[: page.most]
        self._candidates.extend(found)
        may_be_more = len(found) == page.most
        self._next_page = Page(page.oldest_first, found[-1].place) if may_be_more else None

    def _with_index(self, read: Callable[[Index | None], ops.Op[ops.T]]) -> ops.Op[ops.T]:
        """If someone drops the index meanwhile, do without."""
        try:
            return (yield from read((yield from self._open_index())))
        except Exception as error:
            if not is_missing_table(error):
                raise
        return (yield from read(None))

    def _read(
        self, thread_id: str, *, may_need_all: bool = False
    ) -> ops.Op[CheckpointTuple | None]:
        """A thread's latest checkpoint. None if the thread was deleted since the listing."""
        most = None if may_need_all or not self._remaining else min(self._remaining - 1, _SPARE)
        upcoming = (each.place.thread_id for each in islice(self._candidates, most))
        return self._reader.head(thread_id, upcoming)

    def _matches_filter(self, saved: CheckpointTuple, candidate: Candidate) -> ops.Op[bool]:
        """The checks on a candidate's metadata that the listing could not make."""
        if not lacks_keys_set_to_none(saved.metadata, self._filter):
            return False
        required = without_nones(self._filter)
        if saved.checkpoint["id"] == candidate.checkpoint_id or not required:
            return True
        # The thread has a new checkpoint since it was listed. Only the saver knows how it filters.
        found: list[CheckpointTuple] = []
        yield from self._store.scan(saved.config, found.append, filter=required)
        return any(each.checkpoint["id"] == saved.checkpoint["id"] for each in found)


def log_skipped(thread_id: str, error: LaterFormatError) -> None:
    logger.warning("Skipped thread %r. %s", thread_id, error)


def time_before(older_than: object) -> datetime:
    """The latest time at which something that is `older_than` can have happened."""
    if not isinstance(older_than, timedelta):
        raise TypeError("older_than must be a timedelta, such as timedelta(days=2).")
    if older_than < timedelta(0):
        raise ValueError("older_than must not be negative.")
    now = datetime.now(timezone.utc)
    all_of_time = now - datetime(1, 1, 2, tzinfo=timezone.utc)
    return now - min(older_than, all_of_time)


def check_limit(limit: object) -> None:
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise ValueError("limit must be a whole number, 0 or more.")


def check_filter(filter: object) -> None:
    if not isinstance(filter, dict | None):
        raise TypeError("filter must be a dict of metadata keys and values.")


# How a listing gets the index.


def index_for_listing(store: Store, *, catches_up: bool) -> ops.Op[Index | None]:
    """The index if there is one, after a catch-up if that is possible without waiting."""
    index = yield from find_index(store)
    # Inside the app's transaction, a catch-up would keep other readers out until the app commits.
    if index and catches_up and not index.location.is_in_transaction:
        yield from catch_up(index, is_patient=False)
    return index


# Loads the threads of a listing, in batches where it can, and tells when a load is out of date.
#
# `list(saver.questions(limit=50))` should take one query, not fifty, and a thread with 200
# questions should be loaded once. But a loop whose body answers a question, or waits for a person,
# must get each thread as it is at that moment. So a load is kept only as long as its thread's
# *version* is the same.

_LARGEST_BATCH = 64


class ReadAhead:
    def __init__(self, store: Store, *, is_page: bool, looks_at_locks: bool = False) -> None:
        """
        Args:
            looks_at_locks: Each batch of a page also takes one look at the locks of its threads.
            is_page: The listing has a limit. A query for each version would cost more than the
                whole page, so on Postgres only this process's own writes count.
        """
        self.is_held: dict[str, bool | None] = {}  # by thread id; see `Locks.is_held`
        self._store = store
        self._locks = store.locks if is_page and looks_at_locks else None
        self._size = _LARGEST_BATCH if can_read_in_bulk(store) else 1
        self._database = None if is_page and self._size > 1 else store.tables
        self._loaded: dict[str, CheckpointTuple] = {}
        self._versions: dict[str, object] = {}  # as they were just before the load

    def head(self, thread_id: str, upcoming: Iterable[str]) -> ops.Op[CheckpointTuple | None]:
        """A thread's latest checkpoint. `upcoming` has the threads that may be wanted next."""
        if thread_id not in self._versions:
            return (yield from self._load([thread_id, *islice(upcoming, self._size - 1)]))
        now = yield from self._versions_of([thread_id])
        if now[thread_id] != self._versions[thread_id] or thread_id not in self._loaded:
            self._versions |= now
            yield from self._load_alone(thread_id)
        return self._loaded.get(thread_id)

    def _load(self, thread_ids: Sequence[str]) -> ops.Op[CheckpointTuple | None]:
        distinct = list(dict.fromkeys(thread_ids))
        self._versions = yield from self._versions_of(distinct)
        self._loaded = yield from read_in_bulk(self._store, distinct)
        self.is_held = {}
        if self._locks and self._loaded:
            self.is_held = yield from self._locks.look_at_all(list(self._loaded))
        if distinct[0] not in self._loaded:
            yield from self._load_alone(distinct[0])
        return self._loaded.get(distinct[0])

    def _load_alone(self, thread_id: str) -> ops.Op[None]:
        self._loaded.pop(thread_id, None)
        self.is_held.pop(thread_id, None)  # a look at a lock must come after the read
        if saved := (yield from self._store.get(head_config(thread_id))):
            self._loaded[thread_id] = saved

    def _versions_of(self, thread_ids: Sequence[str]) -> ops.Op[dict[str, object]]:
        stored = (yield from head_versions(self._database, thread_ids)) if self._database else {}
        return {id: (write_count(id), stored.get(id)) for id in thread_ids}
