"""One graph's writes on their way to the saver, and ours that must land before or after them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple, cast

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._langgraph.hooks import Batch, Hooks, NewCheckpoint, Writes
from .hold import Hold

Put = tuple[RunnableConfig, Writes, str]  # the arguments of `put_writes`


class Around(NamedTuple):
    before: Iterable[Put] = ()
    after: Iterable[Put] = ()


class WriteQueue:
    """In a `with` block no write lands, and none ever does if the block raises."""

    def __init__(self, hooks: Hooks, hold: Hold | None, *, is_async: bool, is_root: bool) -> None:
        self.cancelled = False
        self._submit, self._save, self._hold = hooks.submit, hooks.save_writes, hold
        self._is_async = is_async
        self._fragile = hold.turn.lock if hold and hold.can_be_lost else None
        self._reports = bool(hold and hold.streams and is_root and not is_async)
        self._gate = threading.Lock()
        # Two writes may wait for one record, and MongoDB fails if both insert it at once.
        self._one_at_a_time = asyncio.Lock() if is_async else threading.Lock()

    def __enter__(self) -> None:
        self._gate.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.cancelled |= error is not None
        self._gate.release()

    def add(self, write: Batch | NewCheckpoint | None, around: Around | None = None) -> object:
        """Store in the background. The loop waits for it as it exits."""
        if self._fragile and isinstance(write, NewCheckpoint):
            self._fragile.check()  # so that the next step does not start
        if write is None or around or self._fragile or self.cancelled or self._gate.locked():
            job = self._astore if self._is_async else self._store
            future = self._submit(job, write, around or Around())
        else:
            future = self._submit(write.save, *write.args)
        if self._reports and self._hold:
            self._hold.wait_for(cast("Future[object]", future))
        return future

    def put(self, puts: Iterable[Put]) -> io.Steps[None]:
        """Store at once."""
        lock = self._one_at_a_time
        yield from io.as_is(lock.acquire)
        try:
            for put in puts:
                yield from self._write(self._save, put)
        finally:
            lock.release()

    def _store(self, write: Batch | NewCheckpoint | None, around: Around) -> None:
        with self._gate:
            pass
        io.run(self._in_order(write, around))

    async def _astore(self, write: Batch | NewCheckpoint | None, around: Around) -> None:
        if self._gate.locked():  # from Python 3.12, LangGraph starts a task as it submits it
            await asyncio.sleep(0)  # nothing awaits while the gate is held, so once is enough
        await io.arun(self._in_order(write, around))

    def _in_order(self, write: Batch | NewCheckpoint | None, around: Around) -> io.Steps[None]:
        if not self.cancelled:
            yield from self.put(around.before) if around.before else ()
            if write:
                yield from self._write(write.save, write.args)
            yield from self.put(around.after) if around.after else ()

    def _write(self, save: Callable[..., object], args: tuple[object, ...]) -> io.Steps[None]:
        if self._fragile:
            yield from self._fragile.confirm()
        yield from io.as_is(save, *args)
