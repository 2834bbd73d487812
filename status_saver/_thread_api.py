"""The methods about whole threads that `StatusSaver` adds to the saver interface."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from . import _ops as ops
from ._edit.cancel import cancel
from ._edit.rename import Renaming, rename_node
from ._format.answers import AnswerRecord
from ._format.status import Question, ThreadStatus
from ._format.step import ThreadState
from ._index.events import Event
from ._index.setup import create_index, drop_index
from ._langgraph.graphs import node_facts
from ._locks.base import CANCEL, EDIT
from ._locks.locked_work import with_thread_lock
from ._options import Options, checked_ids
from ._query.audit import list_answers
from ._query.event_search import EventSearch
from ._query.questions import QuestionSearch
from ._query.recover import recover
from ._query.search import Criteria, index_for_listing
from ._query.threads import ThreadSearch, status
from ._selftest import Feature
from ._sql.index_tables import Index
from ._store.reads import head_config
from ._store.store import Store


class ThreadMethods:
    _store: Store
    _options: Options
    _catches_up = True  # whether a read may bring the index up to date

    def _check_supported(self, *features: Feature) -> None:
        """Raise if a feature does not work on the installed LangGraph."""
        raise NotImplementedError

    def status(self, thread: str | RunnableConfig) -> ThreadStatus:
        """Where a thread stands, given its id or config. Raises LookupError if there is none."""
        return ops.run(status(self._store, head_config(thread)))

    async def astatus(self, thread: str | RunnableConfig) -> ThreadStatus:
        """`status`, for `await`."""
        return await ops.arun(status(self._store, head_config(thread)))

    def threads(
        self,
        state: ThreadState | Collection[ThreadState] | None = None,
        *,
        filter: dict[str, Any] | None = None,
        older_than: timedelta | None = None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[ThreadStatus]:
        """The threads that match, newest first. Your loop may resume each thread as it goes.

        Args:
            state: One state, or several.
            filter: Keys and values that the latest checkpoint's metadata must have.
            older_than: Only threads with no checkpoint and no answer for this long.
            oldest_first: Reverse the order.
            after: The `cursor` of the last thread of the previous page.
            limit: The maximum number of threads.
        """
        criteria = Criteria(filter, older_than, oldest_first, after, limit)
        return ThreadSearch(self._store, self._index, criteria, state).run()

    def athreads(
        self,
        state: ThreadState | Collection[ThreadState] | None = None,
        *,
        filter: dict[str, Any] | None = None,
        older_than: timedelta | None = None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[ThreadStatus]:
        """`threads`, for `async for`."""
        criteria = Criteria(filter, older_than, oldest_first, after, limit)
        return ThreadSearch(self._store, self._index, criteria, state).arun()

    def count_threads(
        self,
        state: ThreadState | Collection[ThreadState] | None = None,
        *,
        filter: dict[str, Any] | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """How many threads `threads` would yield."""
        search = ThreadSearch(
            self._store, self._index, Criteria(filter, older_than), state, is_count=True
        )
        return ops.run(search.count())

    async def acount_threads(
        self,
        state: ThreadState | Collection[ThreadState] | None = None,
        *,
        filter: dict[str, Any] | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """`count_threads`, for `await`."""
        search = ThreadSearch(
            self._store, self._index, Criteria(filter, older_than), state, is_count=True
        )
        return await ops.arun(search.count())

    def questions(
        self,
        *,
        filter: dict[str, Any] | None = None,
        where: Callable[[Question], object] | None = None,
        older_than: timedelta | None = None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Question]:
        """The open and correctable questions of all threads, the most recently asked first.

        Args:
            filter: Keys and values that the metadata of the question's thread must have.
            where: Only questions for which this function returns true.
            older_than: Only questions that were asked this long ago, and have had no answer.
            oldest_first: Reverse the order.
            after: The `cursor` of the last question of the previous page.
            limit: The maximum number of questions.
        """
        criteria = Criteria(filter, older_than, oldest_first, after, limit)
        return QuestionSearch(self._store, self._index, criteria, where).run()

    def aquestions(
        self,
        *,
        filter: dict[str, Any] | None = None,
        where: Callable[[Question], object] | None = None,
        older_than: timedelta | None = None,
        oldest_first: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[Question]:
        """`questions`, for `async for`."""
        criteria = Criteria(filter, older_than, oldest_first, after, limit)
        return QuestionSearch(self._store, self._index, criteria, where).arun()

    def events(
        self,
        *,
        filter: dict[str, Any] | None = None,
        after: str | None = None,
        since: datetime | None = None,
        limit: int | None = None,
    ) -> Iterator[Event]:
        """What has happened to the questions of all threads, oldest first. This needs the index.

        Args:
            filter: Keys and values that the event's metadata must have.
            after: The `cursor` of the last event that you have handled.
            since: Only events at or after this time.
            limit: The maximum number of events.
        """
        return EventSearch(
            self._store, after, since, limit, filter, catches_up=self._catches_up
        ).run()

    def aevents(
        self,
        *,
        filter: dict[str, Any] | None = None,
        after: str | None = None,
        since: datetime | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[Event]:
        """`events`, for `async for`."""
        return EventSearch(
            self._store, after, since, limit, filter, catches_up=self._catches_up
        ).arun()

    def create_index(self) -> None:
        """Add tables and triggers to a SQLite or Postgres database, for fast listings and `events`.

        It is safe to call this again, from several workers at once, and while runs are going on.
        """
        ops.run(create_index(self._store))

    async def acreate_index(self) -> None:
        """`create_index`, for `await`."""
        await ops.arun(create_index(self._store))

    def drop_index(self) -> None:
        """Remove all that `create_index` added, including the events. No index is no error."""
        ops.run(drop_index(self._store))

    async def adrop_index(self) -> None:
        """`drop_index`, for `await`."""
        await ops.arun(drop_index(self._store))

    def list_answers(self, thread: str | RunnableConfig) -> list[AnswerRecord]:
        """Every answer that a thread has accepted, in subgraphs and forks too, oldest first."""
        return ops.run(list_answers(self._store, head_config(thread)))

    async def alist_answers(self, thread: str | RunnableConfig) -> list[AnswerRecord]:
        """`list_answers`, for `await`."""
        return await ops.arun(list_answers(self._store, head_config(thread)))

    def cancel(
        self, thread: str | RunnableConfig, ids: Iterable[str] | None = None
    ) -> ThreadStatus:
        """End all of a thread's open questions and remaining work. Its finished work stays.

        `ids` is a precondition: each must be an open question's id, or the `key` of an answer whose
        work is unfinished. Otherwise this raises `StaleResumeError` and changes nothing.
        If `thread` is a config, the `answered_by` of its metadata is recorded.
        """
        return ops.run(self._cancel(thread, checked_ids(ids)))

    async def acancel(
        self, thread: str | RunnableConfig, ids: Iterable[str] | None = None
    ) -> ThreadStatus:
        """`cancel`, for `await`."""
        return await ops.arun(self._cancel(thread, checked_ids(ids)))

    def rename_node(
        self, graph: Pregel[Any, Any, Any, Any], thread: str | RunnableConfig, old: str, new: str
    ) -> ThreadStatus:
        """Move what a thread has left to do from the node `old` to the node `new` of `graph`.

        Nothing runs. The node's questions keep their ids, their answers and their keys.
        """
        return ops.run(self._rename_node(graph, thread, Renaming(old, new)))

    async def arename_node(
        self, graph: Pregel[Any, Any, Any, Any], thread: str | RunnableConfig, old: str, new: str
    ) -> ThreadStatus:
        """`rename_node`, for `await`."""
        return await ops.arun(self._rename_node(graph, thread, Renaming(old, new)))

    def recover(
        self,
        graph: Pregel[Any, Any, Any, Any],
        thread: str | RunnableConfig,
        *,
        any_graph: bool = False,
        **kwargs: Any,
    ) -> bool:
        """Continue a thread if its worker died, and return whether the thread was continued.

        A thread that another graph was running is left alone, unless `any_graph` is True.
        `kwargs`, such as `context`, go to `graph.invoke`.
        """
        return ops.run(recover(self._store, graph, thread, kwargs, any_graph=any_graph))

    async def arecover(
        self,
        graph: Pregel[Any, Any, Any, Any],
        thread: str | RunnableConfig,
        *,
        any_graph: bool = False,
        **kwargs: Any,
    ) -> bool:
        """`recover`, for `await`."""
        return await ops.arun(recover(self._store, graph, thread, kwargs, any_graph=any_graph))

    def _index(self) -> ops.Op[Index | None]:
        return index_for_listing(self._store, catches_up=self._catches_up)

    def _cancel(
        self, thread: str | RunnableConfig, ids: Collection[str] | None
    ) -> ops.Op[ThreadStatus]:
        config = head_config(thread)
        self._check_supported("runs", "cancel")
        work = functools.partial(cancel, self._store, thread, ids)
        return with_thread_lock(self._store, config, CANCEL, self._options.lock_timeout, work)

    def _rename_node(
        self, graph: Pregel[Any, Any, Any, Any], thread: str | RunnableConfig, renaming: Renaming
    ) -> ops.Op[ThreadStatus]:
        if renaming.old in graph.nodes or renaming.new not in graph.nodes:
            raise ValueError(
                f"rename_node takes the deployed graph, which has the node {renaming.new!r} and no "
                f"longer has {renaming.old!r}."
            )
        config = head_config(thread)
        self._check_supported("runs", "update_state")
        # Under strict msgpack, only the graph's own copy of the saver may load the app's classes.
        store = self._store.around(getattr(graph.checkpointer, "inner", self._store.saver))
        work = functools.partial(rename_node, store, config, node_facts(graph.nodes), renaming)
        return with_thread_lock(self._store, config, EDIT, self._options.lock_timeout, work)
