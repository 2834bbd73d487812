"""A search across threads: the part that `threads` and `questions` have in common.

A search first lists candidates, which is cheap and may give too many. Each candidate is then loaded
and checked by the same rules as `status`, just before it is yielded. So no database cursor or saver
lock is held between two results, and the caller's loop is free to resume the threads.
"""

from __future__ import annotations

import abc
import collections
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._sql.database import is_missing_table
from .._sql.dialects import without_nones
from .._sql.index_tables import Index
from .._sql.saver_tables import Page
from .._store.cursor import Position
from .._store.listed import QuestionPosition
from .._store.records import LaterFormatError
from .read_ahead import ReadAhead

logger = logging.getLogger("status_saver")

Result = TypeVar("Result")
OpenIndex = Callable[[], io.Op[Index | None]]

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
        inner: io.Saver,
        open_index: OpenIndex,
        criteria: Criteria,
        after: Position | QuestionPosition | None,
        reader: ReadAhead,
    ) -> None:
        self._inner = inner
        self._open_index = open_index
        self._filter = criteria.filter or {}
        self._older_than = criteria.older_than
        self._reader = reader
        self._remaining = criteria.limit
        self._next_page: Page | None = Page(criteria.oldest_first, after)
        self._is_first_page = True
        self._candidates: collections.deque[Candidate] = collections.deque()

    def run(self) -> Iterator[Result]:
        while result := io.run(self._next()):
            yield result

    async def arun(self) -> AsyncIterator[Result]:
        while result := await io.arun(self._next()):
            yield result

    @abc.abstractmethod
    def _list(self, index: Index | None, page: Page) -> io.Op[list[Candidate]]:
        """The candidates of a page, in any order. There may be more than `page.most`."""

    @abc.abstractmethod
    def _load_if_it_matches(self, candidate: Candidate) -> io.Op[Result | None]:
        """The result has the candidate's cursor, even if its thread has moved since the listing."""

    def _next(self) -> io.Op[Result | None]:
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

    def _list_more(self, page: Page) -> io.Op[None]:
        """The first query lists little more than `limit`. A second, if needed, lists the rest."""
        if self._is_first_page and self._remaining and self._remaining <= _LARGEST_PAGE:
            page = page._replace(most=self._remaining + _SPARE)
        self._is_first_page = False
        found = yield from self._with_index(lambda index: self._list(index, page))
        found = sorted(found, reverse=not page.oldest_first)[: page.most]
        self._candidates.extend(found)
        may_be_more = len(found) == page.most
        self._next_page = Page(page.oldest_first, found[-1].place) if may_be_more else None

    def _with_index(self, read: Callable[[Index | None], io.Op[io.T]]) -> io.Op[io.T]:
        """If someone drops the index meanwhile, do without."""
        try:
            return (yield from read((yield from self._open_index())))
        except Exception as error:
            if not is_missing_table(error):
                raise
        return (yield from read(None))

    def _read(self, thread_id: str, *, may_need_all: bool = False) -> io.Op[CheckpointTuple | None]:
        """A thread's latest checkpoint. None if the thread was deleted since the listing."""
        most = None if may_need_all or not self._remaining else min(self._remaining - 1, _SPARE)
        upcoming = (each.place.thread_id for each in islice(self._candidates, most))
        return self._reader.head(thread_id, upcoming)

    def _matches_filter(self, saved: CheckpointTuple, candidate: Candidate) -> io.Op[bool]:
        """The checks on a candidate's metadata that the listing could not make."""
        must_be_absent = (key for key, value in self._filter.items() if value is None)
        if any(saved.metadata.get(key) is not None for key in must_be_absent):
            return False
        required = without_nones(self._filter)
        if saved.checkpoint["id"] == candidate.checkpoint_id or not required:
            return True
        # The thread has a new checkpoint since it was listed. Only the saver knows how it filters.
        found: list[CheckpointTuple] = []
        yield from io.scan(self._inner, saved.config, found.append, filter=required)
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
