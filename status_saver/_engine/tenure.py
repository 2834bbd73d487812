"""Ends a top-level run's turn: once, on every way out, and only after its last write."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langgraph.errors import GraphInterrupt

from .. import _langgraph as lg
from .._locks.turns import Turn, detach
from .._rules.records import Write

_WRITES_ARGS = 4  # `put_writes` is submitted with at most these; a checkpoint with more


class Tenure:
    def __init__(self, loop: Any, turn: Turn, *, is_async: bool, streams: bool) -> None:
        self.turn = turn
        self.streams = streams  # its caller gets control back before the run has ended
        self.reported: set[str] = set()  # the tasks of the step that have ended, or will not run
        self.queued: deque[Any] = deque()  # the writes of a sync stream that may not have landed
        self.pausing = False  # a task of the step has asked
        self._executors: list[Any] = []  # the unfinished work of each async graph of the run
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._loop, self._is_async = loop, is_async
        self._running: set[str] = set()
        self._mutex = threading.Lock()
        self._exiting = False
        self._detached = False  # the release is in a task that no caller can cancel
        # The stack is never unwound if the loop fails as it enters, so listen for errors as well.
        self._on_error = loop.manager.on_chain_error
        if is_async:
            self._exit, loop.stack.__aexit__ = loop.stack.__aexit__, self._aexit
            loop.manager.on_chain_error = self._afailed
        else:
            self._exit, loop.stack.__exit__ = loop.stack.__exit__, self._sync_exit
            loop.manager.on_chain_error = self._failed

    def follow(self, loop: Any, announce: Callable[[Any], None], *, is_async: bool) -> None:
        """Take in a graph of the run as it starts. The steps of a plain `invoke` get no hook."""
        if is_async and asyncio.get_running_loop() is self._event_loop:
            self._executors.append(loop.submit.__self__.tasks)
        if self.streams or self.turn.can_be_lost:
            _Tether(loop, self, announce, is_async=is_async)

    def end_if_paused(self, task: str) -> None:
        """End the turn once every task has reported: a stream's reader may answer at once."""
        with self._mutex:
            self._running.discard(task)
            if self._running or self._exiting or not self._all_reported():
                return
            self.pausing = False
            if self._loop.durability == "exit":
                # Have the loop store now what it would store as it exits, and nothing then.
                self._loop._suppress_interrupt(Exception, Exception(), None)
                self._loop.durability = "async"
        if self._is_async:
            detach(self._arelease())
        else:
            self._release_after(list(self.queued))

    def _all_reported(self) -> bool:
        tasks = list(self._loop.tasks.values())
        self._running = {task.id for task in tasks} - self.reported
        if self._running:
            return False
        handled = sum(bool(t.writes) and t.writes[-1][0] == lg.ERROR_SOURCE_NODE for t in tasks)
        return handled <= sum(lg.HANDLER in task.path for task in tasks)

    def _release_after(self, futures: list[Any]) -> None:
        while futures and futures[-1].done():
            futures.pop()
        if futures:
            futures[-1].add_done_callback(lambda _: self._release_after(futures))
        else:
            self.turn.release()

    def _unfinished(self) -> list[Any]:
        return [work for executor in self._executors for work in executor if not work.done()]

    async def _arelease(self) -> None:
        # LangGraph does not wait for the writes of tasks that it cancels as it exits.
        try:
            while work := self._unfinished():
                await asyncio.wait(work)
        except asyncio.CancelledError:
            if self._detached:  # the event loop is ending; else `_afailed` is on its way
                await self.turn.arelease()
            raise
        await self.turn.arelease()

    def _sync_exit(self, *exc_info: Any) -> Any:
        self._exiting = True
        try:
            return self._exit(*exc_info)
        finally:
            self.turn.release()

    def _aexit(self, kind: Any, error: BaseException | None, traceback: Any) -> Awaitable[Any]:
        self._exiting = True
        if error is None or isinstance(error, GraphInterrupt):
            return self._aclose(kind, error, traceback)  # if it is cancelled, `_afailed` takes over
        # Tasks may still be running. An anyio cancel scope would cancel the loop's exit before it
        # began, and a second cancel() would cut it short, so it gets a task of its own.
        self._detached = True
        return _shielded(detach(self._aclose(kind, error, traceback)))

    async def _aclose(self, *exc_info: Any) -> Any:
        try:
            return await self._exit(*exc_info)
        finally:
            await self._arelease()

    def _failed(self, *args: Any, **kwargs: Any) -> Any:
        self.turn.release()
        return self._on_error(*args, **kwargs)

    async def _afailed(self, *args: Any, **kwargs: Any) -> Any:
        if not self._detached:
            self._detached = True
            await self._arelease()
        return await self._on_error(*args, **kwargs)


class _Tether:
    """Tells a tenure of the writes and questions of one graph, and stops it if the lock is lost."""

    def __init__(
        self, loop: Any, tenure: Tenure, announce: Callable[[Any], None], *, is_async: bool
    ) -> None:
        self._loop, self._tenure, self._announce = loop, tenure, announce
        self._watches = tenure.streams and not loop.is_nested
        self._queues, self._fragile = self._watches and not is_async, tenure.turn.can_be_lost
        self._fail = _araise if is_async else _raise
        if self._queues or self._fragile:
            self._submit, loop.submit = loop.submit, self.submit
        if tenure.streams:
            self._put_writes, loop.put_writes = loop.put_writes, self.put_writes

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:  # a task, or the wait for a stream's next chunk
            return self._submit(fn, *args, **kwargs)
        tenure = self._tenure
        if self._fragile and (error := tenure.turn.error()):
            if len(args) > _WRITES_ARGS:
                raise error  # so that the next step does not start
            fn, args = self._fail, (error,)  # raised here, it could be lost in a task's callback
        future = self._submit(fn, *args)
        if self._queues:
            queued = tenure.queued
            while len(args) > _WRITES_ARGS and queued and queued[0].done():  # between two steps
                queued.popleft()
            queued.append(future)
        return future

    def put_writes(self, task: str, writes: Sequence[Write], **kwargs: Any) -> None:
        tenure = self._tenure
        if writes and writes[0][0] == lg.INTERRUPT:
            self._announce(writes[0][1])  # before it is streamed, which may be before it is stored
            # A `@task`'s question pauses the step only if its caller lets it through.
            if self._watches and self._loop.tasks[task].path[-1] is not True:
                tenure.pausing = True
        self._put_writes(task, writes, **kwargs)
        if self._watches:
            tenure.reported.add(task)
            if tenure.pausing:
                tenure.end_if_paused(task)


async def _shielded(task: asyncio.Future[Any]) -> Any:
    return await asyncio.shield(task)


def _raise(error: Exception) -> None:
    raise error


async def _araise(error: Exception) -> None:
    raise error
