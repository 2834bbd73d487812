"""When a run releases its thread's lock.

`invoke()` releases the lock when the run exits. `stream()` releases it earlier, once the step is
interrupted and its writes are saved. Otherwise a caller who resumes inside
`for chunk in graph.stream(...)` would wait for their own lock.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from .._io import detach
from .._langgraph.loop import Loop, calling_listener
from .._langgraph.run_end import RunExitHook
from .._langgraph.tasks import RunningTask
from .._locks.base import Lock
from .._locks.lease import LockLease


class RunLock:
    """What a run tells its lock. This base class is for a run that has no lock."""

    lease: LockLease | None = None
    thread_lock = Lock(None)  # if it `can_be_lost`, the run must check it before each write
    releases_early = False  # the run is a stream, so the lock needs to hear about its tasks

    def covers(self, holder: LockLease, loop: Loop) -> bool:
        """Whether a run on `loop`, started from one of this run's nodes, can share this lock."""
        return False

    def graph_started(self, loop: Loop, submit: Callable[..., object]) -> None:
        pass

    def write_submitted(self, write: Future[object]) -> None:
        pass

    def tasks_added(self, tasks: Iterable[RunningTask]) -> None:
        pass

    def questions_streamed(self, ids: Iterable[str]) -> None:
        pass

    def task_ended(self, task: str, *, pauses: bool) -> None:
        pass


NO_LOCK = RunLock()


class HeldRunLock(RunLock):
    lease: LockLease

    def __init__(self, loop: Loop, lease: LockLease) -> None:
        self.lease = lease
        self.thread_lock = lease.lock
        self.releases_early = loop.streams
        self._loop = loop
        self._exit_hook = RunExitHook(loop, lease)
        self._mutex = threading.Lock()
        self._ended: set[str] = set()  # the top-level tasks that have ended, or will not run
        self._running: set[str] = set()
        self._step_is_pausing = False
        self._writes: deque[Future[object]] = deque()  # a sync stream's writes, until they are done

    def covers(self, holder: LockLease, loop: Loop) -> bool:
        # A node that invokes its own graph on its own thread is a second resume, and must wait.
        return holder is self.lease and not self._loop.runs_same_graph(loop)

    def graph_started(self, loop: Loop, submit: Callable[..., object]) -> None:
        self._exit_hook.include(loop, submit)

    def write_submitted(self, write: Future[object]) -> None:
        with self._mutex:
            while self._writes and self._writes[0].done():
                self._writes.popleft()
            self._writes.append(write)

    def tasks_added(self, tasks: Iterable[RunningTask]) -> None:
        for task in tasks:
            if task.will_run:
                self._ended.discard(task.id)  # a retry may start a `@task` a second time
            else:
                self._ended.add(task.id)

    def questions_streamed(self, ids: Iterable[str]) -> None:
        """Resumes that wait in this process may answer these, though they are not stored yet."""
        self.lease.streamed.update(ids)

    def task_ended(self, task: str, *, pauses: bool) -> None:
        """A top-level task of a stream has ended, and its writes are submitted."""
        with self._mutex:
            self._ended.add(task)
            self._running.discard(task)
            self._step_is_pausing |= pauses
            if not self._step_is_pausing or self._running or self._exit_hook.is_exiting:
                return
            self._running = self._loop.task_ids - self._ended
            if self._running or self._loop.awaits_handler:
                return
            self._step_is_pausing = False
        self._loop.store_now()
        if self._loop.is_async:
            detach(self._exit_hook.arelease())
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
            self.lease.release()


def calling_lock() -> RunLock:
    """The lock of the run whose node is making the current call."""
    return getattr(calling_listener(), "lock", NO_LOCK)
