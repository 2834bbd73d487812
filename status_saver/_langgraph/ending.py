"""Finds the moment when a top-level run is over: on every way out, and after its last write."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Protocol, cast

from langchain_core.callbacks import CallbackManagerForChainRun
from langgraph.errors import GraphInterrupt

from .._io import detach, shielded
from .loop import Loop


class Held(Protocol):
    """What the run gives up then. Either method may be called more than once."""

    def release(self) -> None: ...
    async def arelease(self) -> None: ...


class Ending:
    def __init__(self, loop: Loop, held: Held) -> None:
        self.exiting = False
        self._held = held
        self._event_loop = asyncio.get_running_loop() if loop.is_async else None
        self._executors: list[Collection[asyncio.Future[object]]] = []
        self._detached = False  # the release is in a task that no caller can cancel
        stack, manager = loop.raw.stack, cast("CallbackManagerForChainRun", loop.raw.manager)
        # The stack is not unwound if the loop fails before it starts, so listen for errors too.
        self._on_error: Callable[..., object] = manager.on_chain_error
        name = "__aexit__" if loop.is_async else "__exit__"
        self._exit = getattr(stack, name)
        setattr(stack, name, self._aexit if loop.is_async else self._sync_exit)
        setattr(manager, "on_chain_error", self._afailed if loop.is_async else self._failed)  # noqa: B010

    def include(self, loop: Loop, submit: Callable[..., object]) -> None:
        """Wait for the writes of this graph of the run too. `submit` is its executor's."""
        if loop.is_async and asyncio.get_running_loop() is self._event_loop:
            self._executors.append(submit.__self__.tasks)  # type: ignore[attr-defined]

    async def arelease(self) -> None:
        # LangGraph does not wait for the writes of tasks that it cancels as it exits.
        try:
            while work := [w for executor in self._executors for w in executor if not w.done()]:
                await asyncio.wait(work)
        except asyncio.CancelledError:
            if self._detached:  # the event loop is ending; else `_afailed` is on its way
                await self._held.arelease()
            raise
        await self._held.arelease()

    def _sync_exit(self, *exc_info: object) -> object:
        self.exiting = True
        try:
            return self._exit(*exc_info)
        finally:
            self._held.release()

    def _aexit(self, kind: object, error: object, traceback: object) -> Awaitable[object]:
        self.exiting = True
        if error is None or isinstance(error, GraphInterrupt):
            return self._aclose(kind, error, traceback)  # if it is cancelled, `_afailed` takes over
        # Tasks may still be running. An anyio cancel scope would cancel the loop's exit before it
        # began, and a second cancel() would cut it short, so it gets a task of its own.
        self._detached = True
        return shielded(detach(self._aclose(kind, error, traceback)))

    async def _aclose(self, *exc_info: object) -> object:
        try:
            return await self._exit(*exc_info)
        finally:
            await self.arelease()

    def _failed(self, error: BaseException, **kwargs: object) -> object:
        self._held.release()
        return self._on_error(error, **kwargs)

    async def _afailed(self, error: BaseException, **kwargs: object) -> object:
        if not self._detached:
            self._detached = True
            await self.arelease()
        return await self._on_error(error, **kwargs)  # type: ignore[misc]
