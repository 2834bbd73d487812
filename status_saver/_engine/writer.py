"""Stands between a loop and its executor, where each write passes, on the run's own thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint

from .._locks.turns import Turn
from .._rules.records import Write
from .answers import Put


class Around(NamedTuple):
    """Writes of ours that must land before and after one of LangGraph's."""

    before: Iterable[Put] = ()
    after: Iterable[Put] = ()


class Editor(Protocol):
    def batch(
        self, config: RunnableConfig, writes: Sequence[Write], task: str
    ) -> tuple[Sequence[Write], Around | None]: ...

    def checkpoint(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Around | None]: ...


class Writer:
    def __init__(self, loop: Any, editor: Editor, turn: Turn | None, *, is_async: bool) -> None:
        self.cancelled = False
        self.saw_checkpoint = False
        self._loop, self._editor, self._turn = loop, editor, turn
        self._submit: Callable[..., Any] = loop.submit
        self._put_writes = loop.checkpointer_put_writes
        self._put_checkpoint = loop._checkpointer_put_after_previous
        self._job = self._arun if is_async else self._run
        self._gate = threading.Lock()
        # Two writes may wait for one record, and MongoDB fails if both insert it at once.
        self._one_at_a_time: Any = asyncio.Lock() if is_async else threading.Lock()
        loop.submit = self.submit

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Let no write land until the block ends, and none ever if it raises."""
        with self._gate:
            try:
                yield
            except BaseException:
                self.cancelled = True
                raise

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if fn == self._put_writes:
            config, writes, task, *path = args
            writes, around = self._editor.batch(config, writes, task)
            if writes:
                return self._queue(fn, (config, writes, task, *path), around)
            return self._queue(None, (), around) if around else None
        if fn == self._put_checkpoint:  # not `is`: some releases bind it anew each time
            self.saw_checkpoint = True
            # The arguments before the last four differ by release.
            checkpoint, around = self._editor.checkpoint(args[-3])
            return self._queue(fn, (*args[:-3], checkpoint, *args[-2:]), around)
        return self._submit(fn, *args, **kwargs)

    def unhook(self) -> None:
        self._loop.submit = self._submit

    def queue(self, puts: Iterable[Put]) -> None:
        """Store `puts` in the background. The loop waits for them as it exits."""
        self._queue(None, (), Around(puts))

    def put(self, puts: Iterable[Put]) -> None:
        with self._one_at_a_time:
            for put in puts:
                self.check_lock()
                self._put_writes(*put)

    async def aput(self, puts: Iterable[Put]) -> None:
        async with self._one_at_a_time:
            for put in puts:
                self.check_lock()
                await self._put_writes(*put)

    def check_lock(self) -> None:
        if self._turn and (error := self._turn.error()):
            raise error

    def _queue(self, fn: Any, args: tuple[Any, ...], around: Around | None) -> Any:
        if around or self.cancelled or self._gate.locked():
            return self._submit(self._job, fn, args, around or Around())
        return self._submit(fn, *args)

    def _run(self, fn: Any, args: tuple[Any, ...], around: Around) -> None:
        with self._gate:
            if self.cancelled:
                return
        self.put(around.before)
        if fn:
            fn(*args)
        self.put(around.after)

    async def _arun(self, fn: Any, args: tuple[Any, ...], around: Around) -> None:
        if self._gate.locked():  # from Python 3.12, LangGraph starts a task as it submits it
            await asyncio.sleep(0)  # nothing awaits while the gate is held, so once is enough
        if self.cancelled:
            return
        await self.aput(around.before)
        if fn:
            await fn(*args)
        await self.aput(around.after)
