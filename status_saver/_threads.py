"""The methods that `StatusSaver` adds to a saver's own: those about whole threads."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from datetime import timedelta
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from . import _io as io
from ._core.audit import AnswerRecord
from ._core.threads import ThreadState, ThreadStatus
from ._langgraph import release
from ._langgraph.names import CONF
from ._locks.choose import Locks
from ._options import Options, checked_ids
from ._run import edits
from ._run.recover import recover
from ._run.turn import in_turn
from ._search.search import Search
from ._search.status import answers, head_config, status


class ThreadMethods:
    inner: BaseCheckpointSaver[Any]
    _locks: Locks | None
    _options: Options
    _unsupported: str | None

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
        """The threads that match, newest first. The body of the loop may resume each.

        Args:
            state: One state, or several.
            filter: What the metadata of the last checkpoint must have.
            older_than: Only threads with no checkpoint and no answer for this long.
            oldest_first: Turn the order round.
            after: The `cursor` of the last thread of the page before.
            limit: The most to give.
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
        """How many `threads` would give. It loads each thread that may match."""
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
        return io.run(answers(self.inner, head_config(thread)))

    async def alist_answers(self, thread: str | RunnableConfig) -> list[AnswerRecord]:
        """`list_answers`, for `await`."""
        return await io.arun(answers(self.inner, head_config(thread)))

    def cancel(
        self, thread: str | RunnableConfig, ids: Iterable[str] | None = None
    ) -> ThreadStatus:
        """End what is open or left to run, and keep the thread's state and history.

        With `ids`, it raises `StaleResumeError` unless those questions are still open.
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
        """Go on with a thread whose worker died, and with no other. Returns whether it did.

        `kwargs`, such as `context`, go to `graph.invoke`.
        """
        return io.run(recover(self.inner, self._locks, graph, thread, kwargs))

    async def arecover(
        self, graph: Pregel[Any, Any, Any, Any], thread: str | RunnableConfig, **kwargs: Any
    ) -> bool:
        """`recover`, for `await`."""
        return await io.arun(recover(self.inner, self._locks, graph, thread, kwargs))

    def _cancel(
        self, config: RunnableConfig, ids: Collection[str] | None
    ) -> io.Steps[ThreadStatus]:
        if self._unsupported:
            raise release.unsupported(self._unsupported)
        work = functools.partial(edits.cancel, self.inner, config, ids)
        return in_turn(self._locks, config[CONF]["thread_id"], self._options.lock_timeout, work)
