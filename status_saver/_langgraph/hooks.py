"""Turns a loop into events. Each of its methods is wrapped here, and once.

_first                 on_start       it has loaded its checkpoint, and is about to use its input
match_cached_writes    before_tasks   tasks were added, and have not begun
interrupt()            on_ask         a task wants an answer (see `tasks`)
put_writes             on_task_end    a task has finished, asked or failed
submit                 on_store       a write is on its way to the saver
the exit stack         on_end         the graph ends, and can still write
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, PregelExecutableTask

from .. import _io as io
from . import names as lg
from .loop import Loop
from .sleep import Sleepers
from .tasks import RunningTask

End = Literal["finished", "paused", "breakpoint", "out of steps", "failed"]
Writes = Sequence[tuple[str, Any]]


class Batch(NamedTuple):
    """A task's writes, on their way to the saver."""

    save: Callable[..., object]
    config: RunnableConfig
    writes: Writes
    task: str
    path: tuple[str, ...] = ()

    @property
    def args(self) -> tuple[object, ...]:
        return self.config, self.writes, self.task, *self.path


class NewCheckpoint(NamedTuple):
    """A checkpoint on its way to the saver. The arguments around it differ by release."""

    save: Callable[..., object]
    before: tuple[object, ...]
    checkpoint: Checkpoint
    after: tuple[object, ...]

    @property
    def args(self) -> tuple[object, ...]:
        return *self.before, self.checkpoint, *self.after


class Events(Protocol):
    def on_start(self, begin: Callable[[], None]) -> None:
        """Call `begin`, which applies the input. Raise to refuse the run."""

    def before_tasks(self, tasks: list[RunningTask], *, new_step: bool) -> io.Steps[None] | None:
        """Returns the I/O that must be done before they begin."""

    def on_task_end(self, task: str, writes: Writes, keep: Callable[[str, Writes], None]) -> None:
        """Call `keep` with the writes that the loop is to have."""

    def on_store(self, write: Batch | NewCheckpoint) -> object:
        """Returns the future of what was passed to `Hooks.submit` in its place."""

    def on_end(self, how: End) -> None: ...


class Hooks:
    """Only `on_start` comes at first, so that the steps of a plain run pass through no hook."""

    def __init__(self, loop: Loop, events: Events) -> None:
        self._loop, self._events = loop, events
        self._attributes = attributes = vars(loop.raw)
        self._first = loop.raw._first
        self._sleepers: Sleepers | None = None
        self._mutex = threading.RLock()  # a sync run's tasks start and end on many threads
        attributes.update(_first=self._start, _status_saver=events)

    def follow_writes(self) -> None:
        """Send `on_store` too."""
        raw = self._loop.raw
        self.submit: Callable[..., object] = raw.submit
        self.save_writes: Callable[..., object] = self._attributes["checkpointer_put_writes"]
        self._save_checkpoint = raw._checkpointer_put_after_previous
        self._attributes["submit"] = self._submit

    def follow_task_ends(self) -> None:
        """Send `on_task_end` too."""
        self._put_writes = self._loop.raw.put_writes
        self._attributes["put_writes"] = self._task_ended

    def follow_tasks(self) -> None:
        """Send `before_tasks` too."""
        name = "amatch_cached_writes" if self._loop.is_async else "match_cached_writes"
        self._match = getattr(self._loop.raw, name)
        self._tasks: Mapping[str, PregelExecutableTask] | None = None
        self._known = 0
        self._attributes[name] = self._atasks_added if self._loop.is_async else self._tasks_added

    def follow_end(self) -> None:
        """Send `on_end` too."""
        self._loop.raw.stack.push(self._exit)

    def unfollow_tasks(self) -> None:
        del self._attributes[self._match.__name__]

    def leave_asleep(self, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """Have its first step not enter these tasks. It needs `follow_end`."""
        self._sleepers = Sleepers(self._loop, questions)

    def halt(self, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """Have the loop run nothing, and report these questions of its tasks as a pause would."""
        loop, tick = self._loop, self._loop.raw.tick

        def last_tick() -> bool:
            if tick():
                for task in filter(questions.__contains__, loop.raw.tasks):
                    loop.report(task, questions[task])
            loop.raw.status = "done"
            return False

        self._attributes["tick"] = last_tick

    def _start(self, **kwargs: Any) -> set[str] | None:
        loop, raw = self._loop, self._loop.raw

        def begin() -> None:
            loop.updated = self._first(**kwargs)

        try:
            self._events.on_start(begin)
        except BaseException as error:
            if not loop.is_async:
                # Nothing unwinds the stack of a loop that fails as it enters. Its executor's
                # threads would be left to the garbage collector, which can deadlock joining them.
                raw.durability = "async"  # so that it stores nothing on the way out
                raw.__exit__(type(error), error, None)  # type: ignore[union-attr]
            raise
        keys = {**raw.config[lg.CONF], lg.CONFIG_KEY_RUN: self._events}
        if not loop.is_nested:
            keys.pop(lg.CONFIG_KEY_RESUME_MAP, None)  # answers are ours to deliver
        raw.config = {**raw.config, "configurable": keys}
        return loop.updated

    def _tasks_added(self) -> object:
        matched = self._match()
        with self._mutex:
            if steps := self._announce_tasks():
                io.run(steps)
        return matched

    async def _atasks_added(self) -> object:
        matched = await self._match()
        if steps := self._announce_tasks():
            await io.arun(steps)
        return matched

    def _announce_tasks(self) -> io.Steps[None] | None:
        tasks = self._loop.raw.tasks
        if new_step := tasks is not self._tasks:
            self._tasks, self._known = tasks, 0
        added = list(map(RunningTask, list(tasks.values())[self._known :]))
        self._known += len(added)
        return self._events.before_tasks(added, new_step=new_step)

    def _task_ended(self, task: str, writes: Writes, **kwargs: bool) -> None:
        keep: Callable[..., None] = self._put_writes
        if not self._loop.stores_every_step:
            keep = self._keep_until_exit
        self._events.on_task_end(
            task, writes, functools.partial(keep, **kwargs) if kwargs else keep
        )

    def _keep_until_exit(self, task: str, writes: Writes, **kwargs: bool) -> None:
        with self._mutex:  # two threads in there at once can lose the only copy of a task's writes
            self._put_writes(task, writes, **kwargs)

    def _submit(self, fn: Callable[..., object], *args: Any, **kwargs: object) -> object:
        if fn == self.save_writes:
            return self._events.on_store(Batch(fn, args[0], args[1], args[2], args[3:]))
        if fn == self._save_checkpoint:  # not `is`: some releases bind it anew each time
            return self._events.on_store(NewCheckpoint(fn, args[:-3], args[-3], args[-2:]))
        return self.submit(fn, *args, **kwargs)

    def _exit(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if self._loop.raw.status == "out_of_steps":
            return self._events.on_end("out of steps")
        if not isinstance(error, GraphInterrupt):
            return self._events.on_end("finished" if error is None else "failed")
        if self._sleepers:
            self._sleepers.report(error)
        self._events.on_end("paused" if error.args and error.args[0] else "breakpoint")
