"""The search for questions across threads, in the order in which they were asked.

Only the index knows when each question was asked. Without it, the listing of candidates has to load
every thread that has asked or failed.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.records import LaterFormatError
from .._format.status import Position, Question, QuestionPosition, position_of, sortable
from .._format.step import ThreadState
from .._options import is_plain_function
from .._sql.index_tables import Index
from .._sql.saver_tables import Page, threads_that_may_match
from .._store.reads import read_questions
from .._store.store import Store
from .candidates import scan_threads
from .search import Candidate, Criteria, OpenIndex, ReadAhead, Search, log_skipped, time_before

_MAY_LIST_QUESTIONS: frozenset[ThreadState] = frozenset({"waiting", "failed"})


class QuestionSearch(Search[Question]):
    def __init__(
        self,
        store: Store,
        open_index: OpenIndex,
        criteria: Criteria,
        where: Callable[[Question], object] | None,
    ) -> None:
        if not (where is None or is_plain_function(where)):
            raise TypeError(
                "where must be a plain function of a Question, as in "
                "lambda question: question.value['assignee'] == 'ann'."
            )
        after = None if criteria.after is None else QuestionPosition.of(criteria.after)
        super().__init__(
            store, open_index, criteria, after, ReadAhead(store, is_page=criteria.limit is not None)
        )
        self._where = where
        self._last_read: tuple[CheckpointTuple, dict[str, Question]] | None = None

    def _list(self, index: Index | None, page: Page) -> ops.Op[list[Candidate]]:
        found = []
        if index is None:
            to_load = yield from scan_threads(
                self._store, _MAY_LIST_QUESTIONS, self._filter, Page()
            )
        else:
            changed = yield from index.changed_thread_ids()
            to_load = yield from threads_that_may_match(
                index.database, _MAY_LIST_QUESTIONS, self._filter, Page(), among=changed
            )
            rows = yield from index.listed_questions(self._asked_by(), self._filter, page, changed)
            found = list(map(Candidate._make, rows))
        return found + (yield from self._list_by_loading(to_load, page))

    def _list_by_loading(self, threads: list[Position], page: Page) -> ops.Op[list[Candidate]]:
        reader = ReadAhead(self._store, is_page=True)
        waiting = collections.deque(threads)
        found = []
        while waiting:
            thread = waiting.popleft()
            saved = yield from reader.head(thread.thread_id, (each.thread_id for each in waiting))
            try:
                questions = (yield from read_questions(self._store, saved)) if saved else []
            except LaterFormatError as error:
                log_skipped(thread.thread_id, error)
                continue
            for position in map(position_of, questions):
                if self._is_old_enough(position) and page.has_reached(position):
                    found.append(Candidate(position, thread.checkpoint_id))
        return found

    def _load_if_it_matches(self, candidate: Candidate) -> ops.Op[Question | None]:
        position = candidate.place
        assert isinstance(position, QuestionPosition)
        saved = yield from self._read(position.thread_id, may_need_all=self._where is not None)
        if saved is None:
            return None
        if self._last_read is None or self._last_read[0] is not saved:
            questions = yield from read_questions(self._store, saved)
            self._last_read = (saved, {question.id: question for question in questions})
        question = self._last_read[1].get(position.id)
        if question is None or not self._is_old_enough(position_of(question)):
            return None
        if question.correctable and self._older_than is not None:
            return None  # a deadline must not overrule an answer that may have been acted on
        if not (yield from self._matches_filter(saved, candidate)):
            return None
        if self._where is not None and not self._where(question):
            return None
        return dataclasses.replace(question, cursor=position.cursor)

    def _is_old_enough(self, position: QuestionPosition) -> bool:
        asked_by = self._asked_by()
        return asked_by is None or position.asked_at <= asked_by

    def _asked_by(self) -> str | None:
        """The latest time at which a matching question can have been asked."""
        return None if self._older_than is None else sortable(time_before(self._older_than))
