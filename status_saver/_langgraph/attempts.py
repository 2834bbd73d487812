"""The attempts of a task that has a retry policy, and how each numbers what it calls.

The id of a `@task`, and the namespace of a subgraph, depend on how many the node has called before.
LangGraph keeps counting through a retry. So the `@task` that was call 0 in the first attempt is
call 1 in the second: a new task, which has neither the stored result nor the answer of call 0.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.types import PregelExecutableTask

from .. import _io as io
from .. import _names as lg


class CallCounters:
    """Replaces a task's counters of `@task` calls and subgraph calls with ones that can be set."""

    def __init__(self, task: PregelExecutableTask) -> None:
        self.calls = _Counter()
        self.subgraphs = _Counter()
        scratchpad = task.config[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD]
        object.__setattr__(scratchpad, "call_counter", self.calls)
        object.__setattr__(scratchpad, "subgraph_counter", self.subgraphs)


class _Counter:
    def __init__(self) -> None:
        self.next = 0
        self._mutex = threading.Lock()

    def __call__(self) -> int:
        with self._mutex:
            self.next += 1
            return self.next - 1


def before_each_attempt(task: PregelExecutableTask, prepare: Callable[[], io.Op[None]]) -> None:
    object.__setattr__(task, "proc", _PreparedProc(task.proc, prepare))


class _PreparedProc:
    """Stands in for a task's `proc`, which LangGraph calls once for each attempt."""

    def __init__(self, proc: Runnable[Any, Any], prepare: Callable[[], io.Op[None]]) -> None:
        self._proc = proc
        self._prepare = prepare

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        io.run(self._prepare())
        return self._proc.invoke(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        await io.arun(self._prepare())
        return await self._proc.ainvoke(input, config)

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        await io.arun(self._prepare())
        async for chunk in self._proc.astream(input, config):
            yield chunk


def around_each_attempt(
    task: PregelExecutableTask, manager: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """If the context manager suppresses an error, the task ends with the writes that it has."""
    object.__setattr__(task, "proc", _ManagedProc(task.proc, manager))


class _ManagedProc:
    def __init__(
        self,
        proc: Runnable[Any, Any],
        manager: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._proc = proc
        self._manager = manager

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        with self._manager():
            return self._proc.invoke(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        with self._manager():
            return await self._proc.ainvoke(input, config)

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        with self._manager():
            async for chunk in self._proc.astream(input, config):
                yield chunk
