"""Finds the moment when a top-level run is over: on every way out, and after its last write.

The loop's exit stack is the usual way out, but it is not unwound in two cases: when `__enter__`
raises, and under an anyio cancel scope, which cancels `__aexit__` before it begins. So this module
also listens to the run's error callback, and moves an exit after an error into its own task.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any, Protocol

from langgraph.errors import GraphInterrupt

from .. import _io as io
from .._io import detach, shielded
from .loop import Loop


class Releasable(Protocol):
    """What the run gives up at its end. Either method may be called more than once."""

    def release(self) -> None: ...
    async def arelease(self) -> None: ...


class Queue(Protocol):
    """A graph's writes. See `_run/write_queue.py`."""

    @property
    def is_empty(self) -> bool: ...

    def flush(self) -> io.Op[None]: ...


class RunExitHook:
    def __init__(self, loop: Loop, lock: Releasable) -> None:
        self.is_exiting = False
        self._lock = lock
        self._event_loop = asyncio.get_running_loop() if loop.is_async else None
        self._executor_tasks: list[Collection[asyncio.Future[object]]] = []
        self._queues: list[Queue] = []
        self._is_detached = False  # the release runs in a task that no caller can cancel

        stack: Any = loop.raw.stack
        manager: Any = loop.raw.manager
        self._on_chain_error = manager.on_chain_error
        if loop.is_async:
            self._unwind = stack.__aexit__
            stack.__aexit__ = self._aexit
            manager.on_chain_error = self._aon_error
        else:
            self._unwind = stack.__exit__
            stack.__exit__ = self._exit
            manager.on_chain_error = self._on_error

    def include(self, loop: Loop, submit: Any, queue: Queue) -> None:
        """Also wait for this graph's tasks and writes. `submit` is the method of its executor."""
        if loop.is_async and asyncio.get_running_loop() is self._event_loop:
            self._executor_tasks.append(submit.__self__.tasks)
            self._queues.append(queue)
        elif not loop.is_nested:
            self._queues.append(queue)

    def release(self) -> None:
        """For a sync run that has yet to exit."""
        for queue in self._queues:
            io.run(queue.flush())
        self._lock.release()

    async def arelease(self) -> None:
        """Release after the writes that LangGraph does not wait for: those made as it exits."""
        try:
            while self.has_unfinished_work:
                if unfinished := self._unfinished_tasks():
                    await asyncio.wait(unfinished)
                for queue in list(self._queues):
                    await io.arun(queue.flush())
        except asyncio.CancelledError:
            # If detached, the event loop itself is ending. Otherwise `_aon_error` comes next.
            if self._is_detached:
                await self._lock.arelease()
            raise
        await self._lock.arelease()

    @property
    def has_unfinished_work(self) -> bool:
        has_writes = not all(queue.is_empty for queue in list(self._queues))
        return has_writes or bool(self._unfinished_tasks())

    def _unfinished_tasks(self) -> list[asyncio.Future[object]]:
        return [task for tasks in self._executor_tasks for task in list(tasks) if not task.done()]

    def _exit(self, *exc_info: object) -> object:
        self.is_exiting = True
        try:
            return self._unwind(*exc_info)
        finally:
            self._lock.release()

    def _aexit(self, kind: object, error: object, traceback: object) -> Awaitable[object]:
        self.is_exiting = True
        if error is None or isinstance(error, GraphInterrupt):
            return self._aunwind(kind, error, traceback)  # if cancelled, `_aon_error` takes over
        # Tasks may still be running, and a second cancellation must not cut the wait short.
        self._is_detached = True
        return shielded(detach(self._aunwind(kind, error, traceback)))

    async def _aunwind(self, *exc_info: object) -> object:
        try:
            return await self._unwind(*exc_info)
        finally:
            await self.arelease()

    def _on_error(self, error: BaseException, **kwargs: object) -> object:
        self._lock.release()
        return self._on_chain_error(error, **kwargs)

    async def _aon_error(self, error: BaseException, **kwargs: object) -> object:
        if not self._is_detached:
            self._is_detached = True
            await self.arelease()
        return await self._on_chain_error(error, **kwargs)
