"""Does a lock's I/O on another thread, where nothing that befalls a run can cut it in half.

Ctrl-C, a cancelled task and a closing event loop then end only the wait for it. The garbage
collector may end a run at any allocation, so handing over a job takes no mutex.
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

from .. import _io as io

T = TypeVar("T")


class Worker:
    """Runs jobs in order. Its thread starts with a job, and ends once `tick` returns None."""

    def __init__(self, tick: Callable[[], float | None] = lambda: None, linger: float = 0) -> None:
        """`tick` is called between jobs, and returns the seconds until it is due again."""
        self._tick, self._linger = tick, linger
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

    def wake(self, *, at_once: bool = True) -> None:
        """Have `tick` called, now or at least when the thread next looks up."""
        if at_once or self._pid != os.getpid() or not self._running.locked():
            self.submit(lambda: None)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running, self._pid = threading.Lock(), os.getpid()

    def _serve(self) -> None:
        while True:
            pause = self._tick()
            try:
                self._jobs.get(timeout=self._linger if pause is None else pause)()
            except queue.Empty:
                if pause is None and self._tick() is None:
                    self._running.release()
                    if self._jobs.empty() or not self._running.acquire(blocking=False):
                        return


def wait(future: Future[T], seconds: float) -> io.Steps[None]:
    """Wait until it is done, or the time is up. It goes on in either case."""
    return io.call(_wait, _await, future, min(seconds, threading.TIMEOUT_MAX))


def _wait(future: Future[T], seconds: float) -> None:
    done = threading.Lock()
    done.acquire()
    future.add_done_callback(lambda _: done.release())
    done.acquire(timeout=seconds)


async def _await(future: Future[T], seconds: float) -> None:
    loop, thread = asyncio.get_running_loop(), threading.get_ident()
    over = loop.create_future()

    def end() -> None:
        if not over.done():
            over.set_result(None)

    def done(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            end() if threading.get_ident() == thread else loop.call_soon_threadsafe(end)

    future.add_done_callback(done)
    timer = loop.call_later(seconds, end)
    try:
        await over
    finally:
        timer.cancel()
