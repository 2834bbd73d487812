"""Where a `WriteQueue` does its storing: on a thread for a sync run, in a task for an async one."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from .. import _io as io
from .._locks.worker import Worker

Outcome = Future[None] | asyncio.Future[None]
INTERRUPTIONS = (KeyboardInterrupt, asyncio.CancelledError)

_IDLE_SECONDS = 1.0  # then a thread ends
_timer = Worker(linger=_IDLE_SECONDS)  # shared, so that a quick run needs no thread of its own


class ThreadJob:
    """Does the work in the background, or on the thread of whoever waits for it."""

    def __init__(self, work: Callable[[], io.Op[None]]) -> None:
        self._work = work
        self._context = contextvars.copy_context()
        self._turn = threading.Lock()
        self._is_wanted = False
        self._has_timer = False
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._has_thread = threading.Lock()

    def new_future(self) -> Outcome:
        return Future()

    def start(self, delay: float) -> None:
        self._is_wanted = True
        if not delay:
            self._wake()
        elif not self._has_timer:
            self._has_timer = True
            due = time.monotonic() + delay
            _timer.submit(lambda: self._wake_at(due))

    def hurry(self) -> None:
        with self._turn:
            self._is_wanted = False
            io.run(self._work())

    def finish(self) -> io.Op[None]:
        return io.as_is(self.hurry)

    def close(self) -> None:
        self._wakeups.put(False)

    def _wake_at(self, due: float) -> None:
        time.sleep(max(due - time.monotonic(), 0))
        self._has_timer = False
        if self._is_wanted:
            self._wake()

    def _wake(self) -> None:
        self._wakeups.put(True)
        if self._has_thread.acquire(blocking=False):
            run = self._context.copy().run
            threading.Thread(target=run, args=[self._serve], name="status_saver writes").start()

    def _serve(self) -> None:
        """After giving up `_has_thread`, look once more: a wakeup may have come just before."""
        while True:
            with contextlib.suppress(queue.Empty):
                while self._wakeups.get(timeout=_IDLE_SECONDS):
                    with contextlib.suppress(*INTERRUPTIONS):  # the write's outcome has it
                        self.hurry()
            self._has_thread.release()
            if self._wakeups.empty() or not self._has_thread.acquire(blocking=False):
                return


class TaskJob:
    """Does the work in a task that the run's cancellation does not reach."""

    def __init__(self, work: Callable[[], io.Op[None]]) -> None:
        self._work = work
        self._event_loop = asyncio.get_running_loop()
        self._task: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def new_future(self) -> Outcome:
        return self._event_loop.create_future()

    def start(self, delay: float) -> None:
        if io.running_loop() is not self._event_loop:
            self._event_loop.call_soon_threadsafe(self.start, delay)
        elif not delay:
            self.hurry()
        elif self._timer is None:
            self._timer = self._event_loop.call_later(delay, self.hurry)

    def hurry(self) -> None:
        self.close()
        if self._task is None or self._task.done():
            self._task = io.detach(io.arun(self._work()))

    def finish(self) -> io.Op[None]:
        self.hurry()
        return io.as_is(asyncio.wait, [self._task])

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
