"""A run's hold on its thread's lock.

It ends with the run. People answer from inside the loop that reads a stream, so that of a stream
ends sooner: once its step has paused, and the step's writes have landed.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future

from .._io import detach
from .._langgraph.ending import Ending
from .._langgraph.loop import Loop
from .._langgraph.tasks import RunningTask
from .._locks.turns import Turn


class Hold:
    def __init__(self, loop: Loop, turn: Turn) -> None:
        self.turn, self.streams = turn, loop.streams
        self.ending = Ending(loop, turn)
        self._loop = loop
        self._mutex = threading.Lock()
        self._ended: set[str] = set()  # the tasks of the step that have ended, or will not run
        self._running: set[str] = set()
        self._pausing = False  # one of them has asked
        self._writes: deque[Future[object]] = deque()  # a sync stream's, that may not have landed

    @property
    def can_be_lost(self) -> bool:
        return self.turn.lock.can_be_lost

    def wait_for(self, write: Future[object]) -> None:
        with self._mutex:
            while self._writes and self._writes[0].done():
                self._writes.popleft()
            self._writes.append(write)

    def tasks_added(self, tasks: Iterable[RunningTask]) -> None:
        for task in tasks:
            if task.will_run:
                self._ended.discard(task.id)  # a retry may start a `@task` again
            else:
                self._ended.add(task.id)

    def task_ended(self, task: str, *, pauses: bool) -> None:
        """A top-level task of a stream has ended, and its writes are queued."""
        with self._mutex:
            self._ended.add(task)
            self._running.discard(task)
            self._pausing |= pauses
            if not self._pausing or self._running or self.ending.exiting:
                return
            self._running = self._loop.task_ids - self._ended
            if self._running or self._loop.awaits_handler:
                return
            self._pausing = False
        self._loop.store_now()
        if self._loop.is_async:
            detach(self.ending.arelease())
        else:
            with self._mutex:
                writes = list(self._writes)
            self._release_after(writes)

    def _release_after(self, writes: list[Future[object]]) -> None:
        while writes and writes[-1].done():
            writes.pop()
        if writes:
            writes[-1].add_done_callback(lambda _: self._release_after(writes))
        else:
            self.turn.release()
