"""The methods about whole threads that `StatusSaver` adds to the saver interface."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from datetime import timedelta
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from . import _io as io
from ._edit.cancel import cancel
from ._locks.choose import Locks
from ._locks.waiting import with_thread_lock
from ._names import CONF
from ._options import Options, checked_ids
from ._query.audit import list_answers
from ._query.recover import recover
from ._query.search import Search
from ._query.status import status
from ._reads import head_config
from ._selftest import Feature
from ._store.answer_log import AnswerRecord
from ._store.thread_status import ThreadState, ThreadStatus


class ThreadMethods:
    inner: BaseCheckpointSaver[Any]
    _locks: Locks | None
    _options: Options

    def _check_supported(self, *features: Feature) -> None:
        """Raise if a feature does not work on the installed LangGraph."""
        raise NotImplementedError

    def status(self, thread: str | RunnableConfig) -> ThreadStatus:
        """Where a thread stands, given its id or config. Raises LookupError if there is none."""
        return io.run(status(self.inner, self._locks, head_config(thread)))

    async def astatus(self, thread: str | RunnableConfig) -> ThreadStatus:
        """`status`, for `await`."""
        return await io.arun(status(self.inner, self._locks, head_config(thread)))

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
        search = Search(self.inner, state, filter, older_than, oldest_first, after, limit)
        return search.run(self._locks)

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
        search = Search(self.inner, state, filter, older_than, oldest_first, after, limit)
        return search.arun(self._locks)

    def count_threads(
        self,
        state: ThreadState | Collection[ThreadState] | None = None,
        *,
        filter: dict[str, Any] | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """How many threads `threads` would yield."""
        return io.run(Search(self.inner, state, filter, older_than).count())

    async def acount_threads(
        self,
        state: ThreadState | Collection[ThreadState] | None = None,
        *,
        filter: dict[str, Any] | None = None,
        older_than: timedelta | None = None,
    ) -> int:
        """`count_threads`, for `await`."""
        return await io.arun(Search(self.inner, state, filter, older_than).count())

    def list_answers(self, thread: str | RunnableConfig) -> list[AnswerRecord]:
        """Every answer that a thread has accepted, in subgraphs and forks too, oldest first."""
        return io.run(list_answers(self.inner, head_config(thread)))

    async def alist_answers(self, thread: str | RunnableConfig) -> list[AnswerRecord]:
        """`list_answers`, for `await`."""
        return await io.arun(list_answers(self.inner, head_config(thread)))

    def cancel(
        self, thread: str | RunnableConfig, ids: Iterable[str] | None = None
    ) -> ThreadStatus:
        """End all of a thread's open questions and remaining work. Its state and history stay.

        `ids` is a precondition: unless those questions are still open, this raises
        `StaleResumeError` and changes nothing.
        """
        return io.run(self._cancel(head_config(thread), checked_ids(ids)))

    async def acancel(
        self, thread: str | RunnableConfig, ids: Iterable[str] | None = None
    ) -> ThreadStatus:
        """`cancel`, for `await`."""
        return await io.arun(self._cancel(head_config(thread), checked_ids(ids)))

    def recover(
        self, graph: Pregel[Any, Any, Any, Any], thread: str | RunnableConfig, **kwargs: Any
    ) -> bool:
        """Continue a thread if its worker died, and return whether the thread was continued.

        `kwargs`, such as `context`, go to `graph.invoke`.
        """
        return io.run(recover(self.inner, self._locks, graph, thread, kwargs))

    async def arecover(
        self, graph: Pregel[Any, Any, Any, Any], thread: str | RunnableConfig, **kwargs: Any
    ) -> bool:
        """`recover`, for `await`."""
        return await io.arun(recover(self.inner, self._locks, graph, thread, kwargs))

    def _cancel(self, config: RunnableConfig, ids: Collection[str] | None) -> io.Op[ThreadStatus]:
        self._check_supported("runs", "cancel")
        work = functools.partial(cancel, self.inner, config, ids)
        thread_id = config[CONF]["thread_id"]
        return with_thread_lock(self._locks, thread_id, self._options.lock_timeout, work)
