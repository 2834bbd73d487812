"""Turns a loop into events. Each of its methods is wrapped here, and once.

_first                 on_start       it has loaded its checkpoint, and is about to use its input
match_cached_writes    before_tasks   tasks were added, and have not begun
interrupt()            on_ask         a task wants an answer (see `tasks`)
put_writes             on_task_end    a task has finished, asked or failed
submit                 on_store       a write is on its way to the saver
the exit stack         on_end         the graph ends, and can still write
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, PregelExecutableTask

from .. import _io as io
from . import names as lg
from .attempts import before_each_attempt
from .background import BackgroundTasks, is_called_by
from .finishing import finish_if_returned
from .loop import Loop
from .sleep import Sleepers
from .tasks import RunningTask

End = Literal["finished", "paused", "breakpoint", "out of steps", "drained", "failed"]
Writes = Sequence[tuple[str, Any]]
Prepare = Callable[[], io.Steps[None]]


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

    def before_tasks(self, tasks: list[RunningTask], *, new_step: bool) -> Prepare | None:
        """Returns the I/O that must be done before they begin."""

    def on_node_returned(self, task: str) -> None:
        """A task was cancelled, but only after its node had returned."""

    def on_task_end(self, task: str, writes: Writes, keep: Callable[[str, Writes], None]) -> None:
        """Call `keep` with the writes that the loop is to have."""

    def on_checkpoint_id(self, id: str) -> str:
        """Returns the id that a new checkpoint is to have."""

    def on_store(self, write: Batch | NewCheckpoint) -> object:
        """Returns the future of what was passed to `Hooks.submit` in its place."""

    def on_end(self, how: End) -> None: ...

    @property
    def a_task_has_failed(self) -> bool:
        """Whether a node has raised, in any graph of the run."""


class Hooks:
    def __init__(self, loop: Loop, events: Events, parent: Hooks | None) -> None:
        self._loop, self._events = loop, events
        self._event_loop = asyncio.get_running_loop() if loop.is_async else None
        self._subgraph_exits: set[asyncio.Future[object]] = set()
        if parent and loop.is_async and parent._event_loop is self._event_loop:
            self._protect_exit(parent)
        self._attributes = attributes = vars(loop.raw)
        self._first = loop.raw._first
        self._sleepers: Sleepers | None = None
        self._mutex = threading.RLock()  # a sync run's tasks start and end on many threads
        self._background = BackgroundTasks()
        self._finished_late: set[str] = set()
        self._tasks: Mapping[str, PregelExecutableTask] | None = None
        self._known = 0
        attributes.update(_first=self._start, _status_saver=events)

    def _install(self) -> None:
        raw, is_async = self._loop.raw, self._loop.is_async
        self.submit: Callable[..., Any] = raw.submit
        self.save_writes: Callable[..., object] = self._attributes["checkpointer_put_writes"]
        self._save_checkpoint = raw._checkpointer_put_after_previous
        self._put_writes = raw.put_writes
        self._put_checkpoint = raw._put_checkpoint
        self._checkpoint_id = raw.checkpoint["id"]
        match = "amatch_cached_writes" if is_async else "match_cached_writes"
        self._match = getattr(raw, match)
        self._attributes.update(
            {match: self._atasks_added if is_async else self._tasks_added},
            submit=self._submit,
            put_writes=self._task_ended,
            _put_checkpoint=self._make_checkpoint,
        )

    def leave_asleep(self, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """Have its first step not enter these tasks."""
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

    def wait_for_calls_of(self, task: str) -> io.Steps[None]:
        return self._background.wait_for_calls_of(task)

    def forget_calls_of(self, task: str) -> None:
        """The task will call its `@task`s again, under the same ids. They are to count as added."""
        with self._mutex:
            tasks = self._loop.raw.tasks
            for call in list(tasks.values())[: self._known]:
                if is_called_by(call, task):
                    del tasks[call.id]
                    self._known -= 1

    @property
    def a_task_has_failed(self) -> bool:
        return self._events.a_task_has_failed

    def on_left_unfinished(self, task: PregelExecutableTask) -> None:
        self._events.on_node_returned(task.id)

    def on_finished_late(self, task: PregelExecutableTask) -> None:
        if all(channel in lg.CONTROL for channel, _ in task.writes):
            task.writes.append((lg.NO_WRITES, None))
        self._task_ended(task.id, list(task.writes))
        self._finished_late.add(task.id)

    def _start(self, **kwargs: Any) -> set[str] | None:
        loop, raw = self._loop, self._loop.raw

        def begin() -> None:
            loop.updated = self._first(**kwargs)

        self._install()
        try:
            self._events.on_start(begin)
        except BaseException as error:
            if not loop.is_async:
                # Nothing unwinds the stack of a loop that fails as it enters. Its executor's
                # threads would be left to the garbage collector, which can deadlock joining them.
                raw.durability = "async"  # so that it stores nothing on the way out
                raw.__exit__(type(error), error, None)  # type: ignore[union-attr]
            raise
        if isinstance(raw.stack, contextlib.AsyncExitStack):
            raw.stack.push_async_exit(self._aexit)
        else:
            raw.stack.push(self._exit)
        keys = {**raw.config[lg.CONF], lg.CONFIG_KEY_RUN: self._events}
        if not loop.is_nested:
            keys.pop(lg.CONFIG_KEY_RESUME_MAP, None)  # answers are ours to deliver
        raw.config = {**raw.config, "configurable": keys}
        return loop.updated

    def _tasks_added(self) -> object:
        matched = self._match()
        with self._mutex:
            if prepare := self._announce_tasks():
                io.run(prepare())
        return matched

    async def _atasks_added(self) -> object:
        matched = await self._match()
        if prepare := self._announce_tasks():
            await io.arun(prepare())
        return matched

    def _announce_tasks(self) -> Prepare | None:
        loop, tasks = self._loop, self._loop.raw.tasks
        if new_step := tasks is not self._tasks:
            self._tasks, self._known = tasks, 0
            self._background.clear()
        added = list(tasks.values())[self._known :]
        self._known += len(added)
        if loop.is_async and (loop.is_nested or len(tasks) > 1):
            for task in added:
                finish_if_returned(task, self)
        prepare = self._events.before_tasks(list(map(RunningTask, added)), new_step=new_step)
        if prepare and loop.is_async and not new_step:
            # The runner does not know of this `@task` yet. If we awaited the saver here, another
            # `@task` could pause the step meanwhile, and this one would run after the loop's exit.
            for task in added:
                before_each_attempt(task, prepare)
            return None
        return prepare

    def _task_ended(self, task: str, writes: Writes, **kwargs: bool) -> None:
        if task in self._finished_late:
            self._finished_late.discard(task)
            return  # LangGraph reports the cancellation, but the task has finished all the same
        keep: Callable[..., None] = self._put_writes
        if not self._loop.stores_every_step:
            keep = self._keep_until_exit
        try:
            self._events.on_task_end(
                task, writes, functools.partial(keep, **kwargs) if kwargs else keep
            )
        finally:
            self._background.ended(task)

    def _keep_until_exit(self, task: str, writes: Writes, **kwargs: bool) -> None:
        with self._mutex:  # two threads in there at once can lose the only copy of a task's writes
            self._put_writes(task, writes, **kwargs)

    def _make_checkpoint(self, metadata: CheckpointMetadata) -> None:
        self._put_checkpoint(metadata)
        self._settle_checkpoint_id()  # under durability="exit" nothing was submitted

    def _settle_checkpoint_id(self) -> str:
        checkpoint = self._loop.raw.checkpoint
        if checkpoint["id"] != self._checkpoint_id:
            self._checkpoint_id = checkpoint["id"] = self._events.on_checkpoint_id(checkpoint["id"])
        return self._checkpoint_id

    def _submit(self, fn: Callable[..., object], *args: Any, **kwargs: object) -> object:
        if fn == self.save_writes:
            write: Any = self._events.on_store(Batch(fn, args[0], args[1], args[2], args[3:]))
            self._background.storing(args[2], write)
            return write
        if fn == self._save_checkpoint:  # not `is`: some releases bind it anew each time
            checkpoint = args[-3]
            if checkpoint["id"] == self._loop.raw.checkpoint["id"]:
                checkpoint["id"] = self._settle_checkpoint_id()
            return self._events.on_store(NewCheckpoint(fn, args[:-3], checkpoint, args[-2:]))
        future = self.submit(fn, *args, **kwargs)
        if args and isinstance(args[0], PregelExecutableTask):
            self._background.submitted(args[0], future)
        return future

    def _exit(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            io.run(self._background.wait())
        self._end(error)

    async def _aexit(
        self, kind: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        message = error.args[:1] if isinstance(error, asyncio.CancelledError) else ()
        if error is not None:
            await io.arun(self._background.cancel_and_wait(*message))
        if self._subgraph_exits:
            await asyncio.wait(self._subgraph_exits)
        self._end(error)

    def _protect_exit(self, parent: Hooks) -> None:
        """Have an async subgraph's exit run to its end, although the subgraph's task is cancelled.

        When a sibling of that task fails, LangGraph cancels the task twice. The second time would
        cut the exit short, and with it the writes of the nodes that the subgraph has finished.
        """
        stack: Any = self._loop.raw.stack
        unwind = stack.__aexit__

        def aexit(*exc_info: object) -> Awaitable[object]:
            exiting = io.detach(unwind(*exc_info))
            parent._subgraph_exits.add(exiting)
            exiting.add_done_callback(parent._subgraph_exits.discard)
            return io.shielded(exiting)

        stack.__aexit__ = aexit

    def _end(self, error: BaseException | None) -> None:
        status = self._loop.raw.status
        if status == "out_of_steps":
            return self._events.on_end("out of steps")
        if status == "draining" or type(error).__name__ == "GraphDrained":
            return self._events.on_end("drained")
        if not isinstance(error, GraphInterrupt):
            return self._events.on_end("finished" if error is None else "failed")
        if self._sleepers:
            self._sleepers.report(error)
        self._events.on_end("paused" if error.args and error.args[0] else "breakpoint")
