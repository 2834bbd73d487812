"""When a run releases its thread's lock.

`invoke()` releases the lock when the run exits. `stream()` releases it earlier, once the step is
interrupted and its writes are saved. Otherwise a caller who resumes inside
`for chunk in graph.stream(...)` would wait for their own lock.

A stream does nothing unless it is read. So a script that breaks out of its loop in mid-run, and
then sends the next message, would wait for ever. New input therefore stops a stream of the same
process that is *idle*: no node is at work, no write is under way, and nobody has read on for a
while. The stopped stream stores nothing more, and raises if it is read again.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable

from .. import _ops as ops
from .._errors import TakenOverError
from .._langgraph.hooks import Queue, RunExitHook
from .._langgraph.loop import Loop, calling_listener
from .._langgraph.tasks import RunningTask
from .._locks.base import Lock
from .._locks.lease import Advice, LockLease, wait_for_lock

# Seconds for which a stream must be idle, before new input stops it.
_IDLE_IF_OWN = 0.05  # the caller has started the stream, and so is not reading it
_IDLE_IF_ANOTHERS = 2.0  # the stream's reader may only be slow


class RunLock:
    """A run's hold on its thread. This base class is for a run that has no lock."""

    lease: LockLease | None = None
    was_stopped = False  # by new input

    @property
    def thread_lock(self) -> Lock:
        """If this lock `can_be_lost`, the run must check it before each write."""
        return self.lease.lock if self.lease else Lock(None)

    def check_not_stopped(self) -> None:
        if self.lease and self.was_stopped:
            raise TakenOverError(self.lease.thread_id, "nobody was reading this stream")


NO_LOCK = RunLock()


class HeldRunLock(RunLock):
    lease: LockLease

    def __init__(self, loop: Loop, lease: LockLease, run_id: object) -> None:
        self.lease = lease
        self.run_id = run_id
        self.is_of_stream = loop.streams  # then the lock needs to hear about the run's tasks
        self._loop = loop
        self._exit_hook = RunExitHook(loop, lease)
        self._mutex = threading.Lock()
        self._ended: set[str] = set()  # the top-level tasks that have ended, or will not run
        self._running: set[str] = set()
        self._step_is_pausing = False
        self._at_work: set[str] = set()  # the top-level tasks that have begun, and not ended
        self._last_active = time.monotonic()

    def covers(self, holder: LockLease, loop: Loop) -> bool:
        """Whether a run on `loop`, started from one of this run's nodes, can share this lock.

        A node that invokes its own graph on its own thread is a second resume, and must wait.
        """
        return holder is self.lease and not self._loop.runs_same_graph(loop)

    def graph_started(self, loop: Loop, submit: Callable[..., object], queue: Queue) -> None:
        self._exit_hook.include(loop, submit, queue)

    def tasks_added(self, tasks: Iterable[RunningTask]) -> None:
        for task in tasks:
            if task.will_run:
                self._ended.discard(task.id)  # a retry may start a `@task` a second time
                task.before_each_attempt(functools.partial(self._task_begins, task.id))
            else:
                self._ended.add(task.id)
        self._last_active = time.monotonic()
        self.lease.stream = self

    def _task_begins(self, task: str) -> ops.Op[None]:
        """LangGraph hands a chunk to the reader between preparing a task and running it."""
        with self._mutex:
            self.check_not_stopped()
            self._at_work.add(task)
        yield from ()

    def is_idle_for(self, seconds: float) -> bool:
        if self._at_work or self._exit_hook.has_unfinished_work:
            return False
        is_ending = self._exit_hook.is_exiting or self.lease.stream is None
        return not is_ending and time.monotonic() >= self._last_active + seconds

    def stop_if_idle_for(self, seconds: float) -> ops.Op[None]:
        with self._mutex:
            self.was_stopped |= self.is_idle_for(seconds)
        if self.was_stopped:
            yield from ops.call(self.lease.release, self.lease.arelease)

    def questions_streamed(self, ids: Iterable[str]) -> None:
        """Resumes that wait in this process may answer these, though they are not stored yet."""
        self.lease.streamed.update(ids)

    def task_ended(self, task: str, *, pauses: bool) -> None:
        """A top-level task of a stream has ended, and its writes are submitted."""
        with self._mutex:
            self._ended.add(task)
            self._running.discard(task)
            self._at_work.discard(task)
            self._last_active = time.monotonic()
            self._step_is_pausing |= pauses
            if not self._step_is_pausing or self._running or self._exit_hook.is_exiting:
                return
            self._running = self._loop.task_ids - self._ended
            if self._running or self._loop.awaits_handler:
                return
            self._step_is_pausing = False
            self.lease.stream = None  # the lock is about to be released in any case
        self._loop.store_now()
        if self._loop.is_async:
            ops.detach(self._exit_hook.arelease())
        else:
            self._exit_hook.release()


def wait_as_new_input(
    lease: LockLease,
    timeout: float,
    callers_last_run_id: object,
    may_stop_a_stream: Callable[[], ops.Op[bool]] | None = None,
) -> ops.Op[None]:
    """As `wait_for_lock`, but an idle stream of this process is stopped."""

    def stop_idle_stream(elapsed: float) -> ops.Op[Advice]:
        holder = lease.holder()
        if stream := holder and holder.stream:
            is_own = stream.run_id is callers_last_run_id
            seconds = min(_IDLE_IF_OWN if is_own else _IDLE_IF_ANOTHERS, timeout / 2)
            if not stream.is_idle_for(seconds):
                return "try"
            if may_stop_a_stream is None or (yield from may_stop_a_stream()):
                yield from stream.stop_if_idle_for(seconds)
        return "try"

    return wait_for_lock(lease, timeout, stop_idle_stream)


def calling_lock() -> RunLock:
    """The lock of the run whose node is making the current call."""
    return getattr(calling_listener(), "lock", NO_LOCK)
