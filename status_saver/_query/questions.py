"""The questions that match a search, across threads, in the order in which they were asked.

First the positions of the questions are listed: from the index if there is one, and otherwise by
loading every thread that has asked or failed. Each question is then loaded again and checked just
before it is yielded, as `search.py` does for threads.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import datetime, timedelta, timezone
from itertools import islice
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._index.tables import Index
from .._reads import read_questions
from .._store.cursor import Position
from .._store.listed import Question, QuestionPosition, position_of, sortable
from .._store.records import LaterFormatError
from .candidates import Wanted, changed_threads, metadata_condition, scan_threads
from .read_ahead import ReadAhead
from .search import OpenIndex, check_arguments, matches_filter

logger = logging.getLogger("status_saver")

_SPARE = 200
"""How many questions beyond `limit` the index is first asked for, because some will not match."""

# A question's position, and the id of the checkpoint on which the question was found.
_Candidate = tuple[QuestionPosition, str]


class QuestionSearch:
    def __init__(
        self,
        inner: io.Saver,
        open_index: OpenIndex,
        filter: dict[str, Any] | None,
        where: Callable[[Question], object] | None,
        older_than: timedelta | None,
        oldest_first: bool,
        after: str | None,
        limit: int | None,
    ) -> None:
        check_arguments(filter, older_than, oldest_first, limit)
        if not (where is None or io.is_plain_function(where)):
            raise TypeError(
                "where must be a plain function of a Question, as in "
                "lambda question: question.value['assignee'] == 'ann'."
            )
        self._inner = inner
        self._open_index = open_index
        self._filter = filter or {}
        self._where = where
        self._older_than = older_than
        self._oldest_first = oldest_first
        self._after = None if after is None else QuestionPosition.of(after)
        self._remaining = limit
        self._listed: collections.deque[_Candidate] = collections.deque()
        self._most = None if limit is None or limit > 100 * _SPARE else limit + _SPARE
        self._may_be_more = True
        self._reader = ReadAhead(inner)
        self._last_read: tuple[CheckpointTuple, dict[str, Question]] | None = None

    def run(self) -> Iterator[Question]:
        while question := io.run(self._next()):
            self._reader.caller_takes_over()
            yield question
            self._reader.caller_is_back()

    async def arun(self) -> AsyncIterator[Question]:
        while question := await io.arun(self._next()):
            self._reader.caller_takes_over()
            yield question
            self._reader.caller_is_back()

    def _next(self) -> io.Op[Question | None]:
        while self._remaining != 0 and (self._listed or self._may_be_more):
            if not self._listed:
                yield from self._list_more()
                continue
            position, checkpoint_id = self._listed.popleft()
            self._after = position
            question = yield from self._load_if_it_matches(position, checkpoint_id)
            if question:
                if self._remaining:
                    self._remaining -= 1
                return dataclasses.replace(question, cursor=position.cursor)
        return None

    def _load_if_it_matches(
        self, position: QuestionPosition, checkpoint_id: str
    ) -> io.Op[Question | None]:
        may_be_wanted = (
            None if self._where else self._remaining and min(self._remaining - 1, _SPARE)
        )
        upcoming = (each.thread_id for each, _ in islice(self._listed, may_be_wanted))
        saved = yield from self._reader.head(position.thread_id, upcoming)
        if saved is None:
            return None
        if self._last_read is None or self._last_read[0] is not saved:
            questions = yield from self._questions_of(saved)
            self._last_read = (saved, {question.id: question for question in questions})
        question = self._last_read[1].get(position.id)
        if question is None or not self._is_old_enough(position_of(question)):
            return None
        listed_as = Position(checkpoint_id, position.thread_id)
        if not (yield from matches_filter(self._inner, self._filter, saved, listed_as)):
            return None
        return question if self._where is None or self._where(question) else None

    # Listing the candidates

    def _list_more(self) -> io.Op[None]:
        wanted = Wanted(frozenset({"waiting", "failed"}), self._filter, False, None, None)
        index = yield from self._open_index()
        if index is None:
            found = yield from self._load_positions((yield from scan_threads(self._inner, wanted)))
            self._may_be_more = False
        else:
            found = yield from self._list_from_index(index, wanted)
        found = [each for each in found if self._comes_later(each[0])]
        found.sort(reverse=not self._oldest_first)
        self._listed.extend(found[: self._most if self._may_be_more else None])
        self._may_be_more = self._may_be_more and bool(found)
        self._most = None

    def _list_from_index(self, index: Index, wanted: Wanted) -> io.Op[list[_Candidate]]:
        """The index is out of date for the threads in its change log, so those are loaded."""
        changed = yield from index.changed_thread_ids()
        positions = yield from changed_threads(index.database, wanted, changed)
        from_index = yield from index.listed_questions(
            leaving_out=changed,
            on_checkpoint=metadata_condition(index.database, self._filter),
            asked_by=self._latest_asked_at(),
            oldest_first=self._oldest_first,
            after=self._after,
            most=self._most,
        )
        self._may_be_more = len(from_index) == self._most
        return from_index + (yield from self._load_positions(positions))

    def _load_positions(self, threads: list[Position]) -> io.Op[list[_Candidate]]:
        reader = ReadAhead(self._inner)
        waiting = collections.deque(threads)
        found: list[_Candidate] = []
        while waiting:
            thread = waiting.popleft()
            saved = yield from reader.head(thread.thread_id, (each.thread_id for each in waiting))
            questions = (yield from self._questions_of(saved)) if saved else []
            found += [(position_of(question), thread.checkpoint_id) for question in questions]
        return found

    def _questions_of(self, saved: CheckpointTuple) -> io.Op[list[Question]]:
        try:
            return (yield from read_questions(self._inner, saved))
        except LaterFormatError as error:
            thread_id = saved.config["configurable"]["thread_id"]
            logger.warning("Skipped thread %r. %s", thread_id, error)
            return []

    def _comes_later(self, position: QuestionPosition) -> bool:
        if not self._is_old_enough(position):
            return False
        if self._after is None:
            return True
        return position > self._after if self._oldest_first else position < self._after

    def _is_old_enough(self, position: QuestionPosition) -> bool:
        latest = self._latest_asked_at()
        return latest is None or position.asked_at <= latest

    def _latest_asked_at(self) -> str | None:
        if self._older_than is None:
            return None
        now = datetime.now(timezone.utc)
        all_of_time = now - datetime(1, 1, 2, tzinfo=timezone.utc)
        return sortable(now - min(self._older_than, all_of_time))
