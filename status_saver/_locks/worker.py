"""Does a lock's I/O on a background thread, where it cannot be interrupted halfway.

Ctrl-C, a cancelled task or a closing event loop then ends only the wait for a query. The query
itself completes, and the release that follows runs after it. `submit` takes no mutex, because the
garbage collector may close a stream, and so release a lock, in the middle of any other code.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .. import _ops as ops

T = TypeVar("T")


class Worker:
    """Runs jobs in order. The thread starts with the first job, and ends when it is idle."""

    def __init__(self, tick: Callable[[], float | None] = lambda: None, linger: float = 0) -> None:
        """
        Args:
            tick: Called between jobs. Returns the seconds until its next call, or None if idle.
            linger: Seconds for which an idle thread waits for another job.
        """
        self._tick = tick
        self._linger = linger
        self._reset()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        context = contextvars.copy_context()

        def run() -> None:
            try:
                future.set_result(context.run(job))
            except BaseException as error:
                future.set_exception(error)

        if self._pid != os.getpid():
            self._reset()  # a forked child has neither our thread nor a use for our jobs
        self._jobs.put(run)
        if self._running.acquire(blocking=False):
            threading.Thread(target=self._serve, name="status_saver locks", daemon=True).start()
        return future

    def wake(self) -> None:
        """Make sure that the thread is running."""
        if self._pid != os.getpid() or not self._running.locked():
            self.submit(lambda: None)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running = threading.Lock()
        self._pid = os.getpid()

    def _serve(self) -> None:
        """After giving up `_running`, look once more: a job may have arrived just before."""
        while True:
            pause = self._tick()
            try:
                self._jobs.get(timeout=self._linger if pause is None else pause)()
            except queue.Empty:
                if pause is None and self._tick() is None:
                    self._running.release()
                    if self._jobs.empty() or not self._running.acquire(blocking=False):
                        return


def wait(future: Future[T], seconds: float) -> ops.Op[None]:
    """Wait until the future is done or the time is up. This never cancels the future."""
    return ops.call(_wait, _await, future, min(seconds, threading.TIMEOUT_MAX))


def _wait(future: Future[T], seconds: float) -> None:
    done = threading.Lock()
    done.acquire()
    future.add_done_callback(lambda _: done.release())
    done.acquire(timeout=seconds)


async def _await(future: Future[T], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    thread = threading.get_ident()
    over = loop.create_future()

    def end() -> None:
        if not over.done():
            over.set_result(None)

    def done(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            if threading.get_ident() == thread:
                end()
            else:
                loop.call_soon_threadsafe(end)

    future.add_done_callback(done)
    timer = loop.call_later(seconds, end)
    try:
        await over
    finally:
        timer.cancel()
