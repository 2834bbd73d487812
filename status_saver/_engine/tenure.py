"""Ends a top-level run's turn: once, on every way out, and only after its last write."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from .. import _langgraph as lg
from .._locks.turns import Turn, detach
from .._rules.records import Write


class Tenure:
    def __init__(self, loop: Any, turn: Turn, *, is_async: bool) -> None:
        self.turn = turn
        self._queued: deque[Any] = deque()  # the futures of writes that may not have landed
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._loop, self._is_async = loop, is_async
        self._exiting = False
        self._running: set[str] = set()
        self._handlers_due = 0
        self._asked = False
        # The stack is never unwound if the loop fails as it enters, so listen for errors as well.
        self._on_error = loop.manager.on_chain_error
        if is_async:
            self._exit, loop.stack.__aexit__ = loop.stack.__aexit__, self._aexit
            loop.manager.on_chain_error = self._afailed
        else:
            self._exit, loop.stack.__exit__ = loop.stack.__exit__, self._sync_exit
            loop.manager.on_chain_error = self._failed

    def expect(self, write: Any) -> None:
        """Take note of a write that a graph of the run has queued."""
        # A subgraph on another event loop, or on none, waits for its own.
        if (write.get_loop() if asyncio.isfuture(write) else None) is self._event_loop:
            self._queued.append(write)

    def started(self, tasks: Iterable[Any], *, new_step: bool) -> None:
        if new_step:
            self._handlers_due, self._asked = 0, False
            while self._queued and self._queued[0].done():
                self._queued.popleft()
        for task in tasks:
            self._handlers_due -= not new_step and "node_error_handler" in task.path
            if not task.writes:
                self._running.add(task.id)

    def reported(self, task: str, writes: Sequence[Write]) -> None:
        """End the turn early if the step has paused: its reader may answer before it reads on."""
        if task not in self._running:
            return
        self._running.remove(task)
        self._handlers_due += writes[-1][0] == lg.ERROR_SOURCE_NODE
        # A `@task`'s question pauses the step only if its caller lets it through.
        self._asked |= writes[0][0] == lg.INTERRUPT and self._loop.tasks[task].path[-1] is not True
        if self._running or self._handlers_due or not self._asked or self._exiting:
            return
        if self._loop.durability == "exit":
            # Have the loop store now what it would store as it exits, and nothing then.
            self._loop._suppress_interrupt(Exception, Exception(), None)
            self._loop.durability = "async"
        if self._is_async:
            detach(self._arelease())
        else:
            self._release_after(list(self._queued))

    def _release_after(self, futures: list[Any]) -> None:
        while futures and futures[-1].done():
            futures.pop()
        if futures:
            futures[-1].add_done_callback(lambda _: self._release_after(futures))
        else:
            self.turn.release()

    async def _arelease(self) -> None:
        # LangGraph does not wait for the writes of tasks that it cancels as it exits.
        try:
            while futures := [future for future in self._queued if not future.done()]:
                await asyncio.wait(futures)
        finally:
            await self.turn.arelease()

    def _sync_exit(self, *exc_info: Any) -> Any:
        self._exiting = True
        try:
            return self._exit(*exc_info)
        finally:
            self.turn.release()

    def _aexit(self, *exc_info: Any) -> Awaitable[Any]:
        # Not a coroutine: an anyio cancel scope cancels the caller's task before it starts, and a
        # second cancel() would cut the wait for the last writes short.
        self._exiting = True
        return _shielded(detach(self._aclose(*exc_info)))

    async def _aclose(self, *exc_info: Any) -> Any:
        try:
            return await self._exit(*exc_info)
        finally:
            await self._arelease()

    def _failed(self, *args: Any, **kwargs: Any) -> Any:
        self.turn.release()
        return self._on_error(*args, **kwargs)

    async def _afailed(self, *args: Any, **kwargs: Any) -> Any:
        if not self._exiting:
            await self.turn.arelease()
        return await self._on_error(*args, **kwargs)


async def _shielded(task: asyncio.Future[Any]) -> Any:
    return await asyncio.shield(task)
