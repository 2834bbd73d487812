"""Lets a node that has returned finish its task, although a sibling's failure cancels the task.

A task runs its node, then the writers that apply the node's output, then its routers. In an async
run, LangGraph cancels the other tasks as soon as one raises. Suppose that `pay` has charged a card
and returned, and its router is running when `mail` raises. LangGraph drops the output of `pay`, so
the next resume charges the card again.

`FinishingProc` remembers what the node returned. After such a cancellation, it runs the writers and
routers again on the remembered output, and hands the result to the loop. A plain `def` node runs on
a thread that cannot be cancelled, so that node is waited for, as it would be in a sync run.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import run_in_executor
from langgraph.types import PregelExecutableTask

FINISH_TIMEOUT = 30.0  # seconds for which finishing a task may hold up the sibling's error


class Finisher(Protocol):
    @property
    def a_task_has_failed(self) -> bool:
        """False if the cancellation can only be the caller's, which must not be held up."""

    def on_finished_late(self, task: PregelExecutableTask) -> None:
        """`task.writes` now holds the task's whole output."""

    def on_left_unfinished(self, task: PregelExecutableTask) -> None:
        """The node has returned, but its output is lost."""


def finish_if_returned(task: PregelExecutableTask, finisher: Finisher) -> None:
    if hasattr(task.proc, "steps"):  # otherwise the task has no writers
        object.__setattr__(task, "proc", FinishingProc(task, finisher))


class FinishingProc:
    """Stands in for the `proc` of one async task."""

    def __init__(self, task: PregelExecutableTask, finisher: Finisher) -> None:
        self._task = task
        self.proc = task.proc
        self._finisher = finisher

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        node, proc = self._attempt()
        try:
            return await proc.ainvoke(input, config)
        except asyncio.CancelledError:
            await self._finish(node, lambda: proc.ainvoke(input, config))
            raise

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        node, proc = self._attempt()

        async def run_again() -> None:
            async for _ in proc.astream(input, config):
                pass

        try:
            async for chunk in proc.astream(input, config):
                yield chunk
        except asyncio.CancelledError:
            await self._finish(node, run_again)
            raise

    def _attempt(self) -> tuple[_RememberingNode, Runnable[Any, Any]]:
        """A copy of the task's sequence, in which the node remembers its output."""
        proc = copy.copy(self.proc)
        node, *writers = vars(proc)["steps"]
        remembering = _RememberingNode(node, self._task)
        vars(proc)["steps"] = [remembering, *writers]
        return remembering, proc

    async def _finish(
        self, node: _RememberingNode, run_again: Callable[[], Awaitable[object]]
    ) -> None:
        if self._finisher.a_task_has_failed and node.will_end():
            node.drop_later_writes()
            if await _succeeds(run_again()):
                self._finisher.on_finished_late(self._task)
                return
        if node.has_returned:
            self._finisher.on_left_unfinished(self._task)


async def _succeeds(work: Awaitable[object]) -> bool:
    finishing = asyncio.ensure_future(work)
    await wait_despite_cancellation([finishing])
    timed_out = finishing.cancel()
    return not (timed_out or finishing.cancelled() or finishing.exception())


async def wait_despite_cancellation(jobs: Collection[asyncio.Future[Any]]) -> None:
    deadline = time.monotonic() + FINISH_TIMEOUT
    while not all(job.done() for job in jobs) and (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(asyncio.CancelledError):  # each graph above cancels again
            await asyncio.wait(jobs, timeout=left)


class _RememberingNode:
    """Runs a node on the first call, and repeats the node's output on the second."""

    def __init__(self, node: Runnable[Any, Any], task: PregelExecutableTask) -> None:
        self._node = node
        self._writes = task.writes
        self._output: list[Any] | None = None  # the chunks, once the node has returned
        self._own_writes = 0  # how many of the task's writes the node made itself
        self._thread_result: Future[Any] | None = None

        # LangGraph gives a `def` node the async form `partial(run_in_executor, None, function)`.
        async_form: Any = getattr(node, "afunc", None)
        if getattr(async_form, "func", None) is run_in_executor:
            self._function = async_form.args[1]
            self._node = copy.copy(node)
            vars(self._node)["afunc"] = self._call_in_thread

    @property
    def has_returned(self) -> bool:
        return self._output is not None

    def will_end(self) -> bool:
        """Whether the node has returned, or has started on a thread where it cannot be stopped."""
        if self._output is not None:
            return True
        return self._thread_result is not None and not self._thread_result.cancel()

    def drop_later_writes(self) -> None:
        """Remove what the writers and routers wrote before the cancellation."""
        while self._output is not None and len(self._writes) > self._own_writes:
            self._writes.pop()

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        if self._output is None:
            self._output = [await self._node.ainvoke(input, config)]
            self._own_writes = len(self._writes)
        return self._output[0]

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        if self._output is not None:
            for chunk in self._output:
                yield chunk
            return
        chunks = []
        async for chunk in self._node.astream(input, config):
            chunks.append(chunk)
            yield chunk
        self._output = chunks
        self._own_writes = len(self._writes)

    async def _call_in_thread(self, *args: Any, **kwargs: Any) -> Any:
        if self._thread_result is not None:
            return await asyncio.wrap_future(self._thread_result)
        result: Future[Any] = Future()
        self._thread_result = result

        def call() -> Any:
            if not result.set_running_or_notify_cancel():
                raise CancelledError
            try:
                result.set_result(self._function(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)
                raise
            return result.result()

        return await run_in_executor(None, call)
