"""The tasks that a loop runs in the background, until their writes have reached the loop.

LangGraph does not wait for these writes in two places where they matter:

- When one task raises, the loop exits and stores what it has. A sibling that returns a moment
  later loses its output, and so runs again on the next resume.
- When a node is retried, a `@task` of the failed attempt may still be running.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import PregelExecutableTask

from .. import _ops as ops
from .loop import ancestry_of

AnyFuture = Future[object] | asyncio.Future[object]

_FIRST_POLL = 0.0005
_LONGEST_POLL = 0.02
# LangGraph passes on a task's writes in a callback of the task's future. Ctrl-C can prevent that
# callback from being registered, so the wait for the callback is limited to this many seconds.
_CALLBACK_TIMEOUT = 1.0


@dataclass(slots=True)
class StartedTask:
    task: PregelExecutableTask
    future: AnyFuture
    has_ended: bool = False  # its writes have reached the loop
    write: AnyFuture | None = None  # the saver call that stores its writes
    was_cancelled: bool = False  # by `BackgroundTasks.cancel_and_wait`

    @property
    def is_running(self) -> bool:
        if self.has_ended:
            return self.write is not None and not self.write.done()
        return not self.future.done()

    @property
    def awaits_callback(self) -> bool:
        if self.has_ended:
            return False
        if self.future.cancelled():
            return True
        error = self.future.exception()
        if isinstance(error, GraphInterrupt):
            return bool(error.args[0])  # a subgraph's breakpoint leaves no writes
        return not isinstance(error, GraphBubbleUp)


@dataclass
class BackgroundTasks:
    """The background tasks of a loop's current step, by id. `Hooks` keeps them up to date."""

    started: dict[str, StartedTask] = field(default_factory=dict)

    def submitted(self, task: PregelExecutableTask, future: AnyFuture) -> None:
        self.started[task.id] = StartedTask(task, future)

    def wait_for_calls_of(self, task_id: str) -> ops.Op[None]:
        """Wait for every `@task` that a task has called, directly or through another `@task`."""
        return _wait(lambda: [s for s in self._all() if is_called_by(s.task, task_id)])

    def wait(self) -> ops.Op[None]:
        """Wait until the writes of every task have reached the loop."""
        return _wait(lambda: [started for started in self._all() if not started.has_ended])

    def cancel_and_wait(self, *message: object) -> ops.Op[None]:
        """As `wait`, after cancelling each task as the executor of an async loop would."""

        def cancelled() -> list[StartedTask]:
            unended = [started for started in self._all() if not started.has_ended]
            for started in unended:
                if not started.was_cancelled:
                    started.was_cancelled = True
                    started.future.cancel(*message)
            return unended

        return _wait(cancelled)

    def _all(self) -> list[StartedTask]:
        return list(self.started.values())  # a copy, because other threads add to the dict


def is_called_by(task: PregelExecutableTask, caller_id: str) -> bool:
    return caller_id in ancestry_of(task.config)[:-1]


def _wait(select: Callable[[], list[StartedTask]]) -> ops.Op[None]:
    """Poll, which works alike for threads and asyncio, and sees tasks that start meanwhile."""
    pause = _FIRST_POLL
    last_seen_running = time.monotonic()
    while tasks := select():
        if any(started.is_running for started in tasks):
            last_seen_running = time.monotonic()
        elif any(started.awaits_callback for started in tasks):
            if time.monotonic() > last_seen_running + _CALLBACK_TIMEOUT:
                return
        elif not any(started.is_running for started in select()):  # one may have just changed
            return
        yield from ops.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL)
