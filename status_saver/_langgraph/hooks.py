"""Turns one of LangGraph's loops into events, by wrapping a few methods of that one object.

    LangGraph's method     Event              When
    _first                 on_start           the checkpoint is loaded; the input is not yet applied
    match_cached_writes    before_tasks       tasks were added to the step, and have not started
    put_writes             on_task_end        a task has finished, asked or failed
    _put_checkpoint        on_checkpoint_id   a step has ended, and its checkpoint has an id
    submit                 on_batch           a task's writes are on their way to the saver
    submit                 on_checkpoint      a checkpoint is on its way to the saver
    the exit stack         on_end             the graph is ending, and can still write
    the exit stack         on_exit            the graph has ended

Calls of `interrupt()` are events too: see `tasks.py`.

These events fire on every step of every run, so even a function call on the way has a measurable
cost. After a change here or in the listener, run `python -m benchmarks ratios --only steps`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol

from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, PregelExecutableTask

from .. import _names as lg
from .. import _ops as ops
from .._sql.grouping import Call
from . import graphs
from .background import BackgroundTasks, is_called_by
from .finishing import finish_if_returned
from .loop import Loop
from .skip_tasks import SkippedTasks
from .tasks import RunningTask

GraphEnd = Literal[
    "finished", "paused", "breakpoint", "out of steps", "drained", "failed", "cancelled", "closed"
]
"""A graph is "closed" if the app left its stream before the end."""
Writes = Sequence[tuple[str, Any]]
Prepare = Callable[[], ops.Op[None]]


class Listener(Protocol):
    def on_start(self, apply_input: Callable[[], None]) -> None:
        """Call `apply_input`. Raise to refuse the run."""

    def before_tasks(self, tasks: list[PregelExecutableTask], *, new_step: bool) -> Prepare | None:
        """Returns I/O that must be done before the tasks start. It may be run more than once."""

    def on_node_returned(self, task: str) -> None:
        """A task was cancelled after its node had returned, and could not be finished."""

    def on_task_end(self, task: str, writes: Writes, keep: Callable[[str, Writes], None]) -> None:
        """Call `keep` with the writes that the loop is to have."""

    def on_checkpoint_id(self, id: str) -> str:
        """Returns the id that the new checkpoint is to have instead."""

    def on_batch(self, call: Call) -> object:
        """Make this call of `put_writes`, and return its future. Or drop it, and return None."""

    def on_checkpoint(self, call: Call) -> object:
        """Make this call, and return its future. Its checkpoint is a copy, and may be changed."""

    def on_exit(self, *, has_error: bool) -> ops.Op[None]:
        """LangGraph has submitted its last write."""

    def on_end(self, how: GraphEnd) -> None: ...

    @property
    def a_task_has_failed(self) -> bool:
        """Whether a node has raised, in any graph of the run."""


class Hooks:
    def __init__(self, loop: Loop, listener: Listener, parent: Hooks | None) -> None:
        """Called during the loop's first read, before the loop has an executor."""
        self._loop = loop
        self._listener = listener
        self._mutex = threading.RLock()  # a sync run's tasks start and end on many threads
        self._event_loop = asyncio.get_running_loop() if loop.is_async else None
        self._skipped: SkippedTasks | None = None
        self._background = BackgroundTasks()
        self._finished_late: set[str] = set()
        self._uncancellable: set[asyncio.Future[Any]] = set()  # the loop's exit waits for these
        self._runner = loop.runner
        # Of each async subgraph of this step: its asyncio task, its end, and its calling task's id.
        self._subgraphs: list[tuple[asyncio.Future[Any], asyncio.Future[None], str]] = []
        self._step_tasks: Mapping[str, PregelExecutableTask] | None = None
        self._announced = 0  # how many of `_step_tasks` the listener knows

        loop.listener = listener
        self._original_first = loop.raw._first
        vars(loop.raw)["_first"] = self._first
        stack: Any = loop.raw.stack
        drive = ops.arun if loop.is_async else ops.run
        push = stack.push_async_exit if loop.is_async else stack.push
        push(lambda kind, *_: drive(listener.on_exit(has_error=kind is not None)))
        if parent and loop.is_async and parent._event_loop is self._event_loop:
            self._protect_exit(parent)

    # Actions for the listener

    def skip(self, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """Leave these tasks out of the first step, and report their questions as still open."""
        self._skipped = SkippedTasks(self._loop, questions)

    def halt(self, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """Make the loop run nothing, and report these tasks' questions as a pause would."""
        loop = self._loop
        tick = loop.raw.tick

        def last_tick() -> bool:
            if tick():
                for task in loop.raw.tasks:
                    if task in questions:
                        loop.report(task, questions[task])
            loop.raw.status = "done"
            return False

        vars(loop.raw)["tick"] = last_tick

    def clear_error(self, task: str) -> None:
        self._keep(task, [(lg.ERROR, None)])

    def wait_for_calls_of(self, task: str) -> ops.Op[None]:
        return self._background.wait_for_calls_of(task)

    def forget_calls_of(self, task: str) -> None:
        """The task will call its `@task`s again under the same ids. Announce those as new tasks."""
        with self._mutex:
            tasks = self._loop.raw.tasks
            for call in list(tasks.values())[: self._announced]:
                if is_called_by(call, task):
                    del tasks[call.id]
                    self._announced -= 1

    # The start

    def _first(self, **kwargs: Any) -> set[str] | None:
        loop = self._loop
        raw = loop.raw

        def apply_input() -> None:
            loop.updated_channels = self._original_first(**kwargs)

        self._wrap_methods()
        try:
            self._listener.on_start(apply_input)
        except BaseException as error:
            if not loop.is_async:
                # Nothing unwinds the stack of a loop that raises in `__enter__`. Its executor's
                # threads would be left to the garbage collector, which can deadlock joining them.
                raw.durability = "async"  # so that the loop stores nothing on its way out
                raw.__exit__(type(error), error, None)  # type: ignore[union-attr]
            raise
        if isinstance(raw.stack, contextlib.AsyncExitStack):
            raw.stack.push_async_exit(self._aexit)
        else:
            raw.stack.push(self._exit)
        keys = {**raw.config[lg.CONF], lg.CONFIG_KEY_RUN: self._listener}  # for its subgraphs
        if not loop.is_nested:
            keys.pop(lg.CONFIG_KEY_RESUME_MAP, None)  # we deliver the answers
        raw.config = {**raw.config, "configurable": keys}
        return loop.updated_channels

    def _wrap_methods(self) -> None:
        raw = self._loop.raw
        attributes = vars(raw)
        self.submit: Callable[..., Any] = raw.submit
        self._save_writes = attributes["checkpointer_put_writes"]
        self._save_checkpoint = raw._checkpointer_put_after_previous
        self._loop.stop_waiting_for_later_writes()
        self._original_put_writes = raw.put_writes
        self._original_put_checkpoint = raw._put_checkpoint
        self._checkpoint_id = raw.checkpoint["id"]
        self._keys_changed_in_place = graphs.keys_changed_in_place(raw.specs)
        attributes["submit"] = self._submit
        attributes["put_writes"] = self._put_writes
        self._keep: Callable[..., None] = self._original_put_writes
        if not self._loop.stores_every_step:
            self._keep = self._keep_until_exit
            attributes["_put_checkpoint"] = self._put_checkpoint  # `_submit` sees only the last one
        if self._loop.is_async:
            self._original_match: Callable[[], Any] = raw.amatch_cached_writes
            attributes["amatch_cached_writes"] = self._amatch_cached_writes
        else:
            self._original_match = raw.match_cached_writes
            attributes["match_cached_writes"] = self._match_cached_writes

    # Tasks start. LangGraph looks in its cache at the start of a step, and for each `@task`.

    def _match_cached_writes(self) -> object:
        matched = self._original_match()
        with self._mutex:
            if prepare := self._announce_tasks():
                ops.run(prepare())
        return matched

    async def _amatch_cached_writes(self) -> object:
        matched = await self._original_match()
        if prepare := self._announce_tasks():
            await ops.arun(self._prepare_in_task(prepare) if self._loop.is_nested else prepare())
        return matched

    def _announce_tasks(self) -> Prepare | None:
        loop = self._loop
        tasks = loop.raw.tasks
        added = list(tasks.values())
        new_step = tasks is not self._step_tasks
        if new_step:
            self._step_tasks = tasks
            self._announced = 0
            self._background.started.clear()
            self._subgraphs.clear()
        else:
            added = added[self._announced :]
        self._announced += len(added)
        may_have_siblings = loop.is_nested or len(tasks) > 1
        if may_have_siblings and loop.is_async:
            for task in added:
                finish_if_returned(task, self)
        prepare = self._listener.before_tasks(added, new_step=new_step)
        if prepare and loop.is_async and not new_step:
            # The runner does not know of this `@task` yet. If we awaited the saver here, another
            # `@task` could pause the step meanwhile, and this one would run after the loop's exit.
            for running in map(RunningTask, added):
                running.before_each_attempt(functools.partial(self._prepare_in_task, prepare))
            return None
        return prepare

    def _prepare_in_task(self, prepare: Prepare) -> ops.Op[None]:
        """psycopg closes a connection whose query is cancelled twice, as a task can be."""
        return ops.as_is(lambda: self._run_to_its_end(ops.arun(prepare())))

    # Tasks end

    def _put_writes(self, task: str, writes: Writes, **kwargs: bool) -> None:
        if task in self._finished_late:
            self._finished_late.discard(task)
            return  # LangGraph reports the cancellation, but the task has finished all the same
        keep = functools.partial(self._keep, **kwargs) if kwargs else self._keep
        try:
            self._listener.on_task_end(task, writes, keep)
        finally:
            if started := self._background.started.get(task):
                started.has_ended = True

    def _keep_until_exit(self, task: str, writes: Writes, **kwargs: bool) -> None:
        # LangGraph's method is not thread-safe, and could lose the only copy of a task's writes.
        with self._mutex:
            self._original_put_writes(task, writes, **kwargs)

    # The next three members are for `finishing.py`.

    @property
    def a_task_has_failed(self) -> bool:
        return self._listener.a_task_has_failed

    def on_finished_late(self, task: PregelExecutableTask) -> None:
        if all(channel in lg.CONTROL for channel, _ in task.writes):
            task.writes.append((lg.NO_WRITES, None))
        self._put_writes(task.id, list(task.writes))
        self._finished_late.add(task.id)

    def on_left_unfinished(self, task: PregelExecutableTask) -> None:
        self._listener.on_node_returned(task.id)

    # Writes go to the saver

    def _put_checkpoint(self, metadata: CheckpointMetadata) -> None:
        self._original_put_checkpoint(metadata)
        self._settle_checkpoint_id()

    def _settle_checkpoint_id(self) -> str:
        checkpoint = self._loop.raw.checkpoint
        if checkpoint["id"] != self._checkpoint_id:
            self._checkpoint_id = self._listener.on_checkpoint_id(checkpoint["id"])
            checkpoint["id"] = self._checkpoint_id
        return self._checkpoint_id

    def _submit(self, function: Callable[..., object], *args: Any, **kwargs: object) -> object:
        # `==` and not `is`, because some releases bind these methods anew for each call.
        if function == self._save_writes:
            task = args[2]
            write: Any = self._listener.on_batch(Call(function, args))
            if started := self._background.started.get(task):
                started.write = write
            return write
        if function == self._save_checkpoint:
            checkpoint = args[-3]
            if checkpoint["id"] == self._loop.raw.checkpoint["id"]:
                checkpoint["id"] = self._settle_checkpoint_id()
            if self._keys_changed_in_place:  # the next step may run before the saver does
                graphs.copy_containers(checkpoint, self._keys_changed_in_place)
            return self._listener.on_checkpoint(Call(function, args, is_checkpoint=True))
        future = self.submit(function, *args, **kwargs)
        if args and isinstance(args[0], PregelExecutableTask):
            self._background.submitted(args[0], future)
        return future

    # The end. These callbacks are the last on the exit stack, so they run before LangGraph's own.

    def _exit(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            ops.run(self._background.wait())
        self._listener.on_end(self._how_it_ended(error))

    async def _aexit(
        self, kind: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is not None:
            message = error.args[:1] if isinstance(error, asyncio.CancelledError) else ()
            await ops.arun(self._background.cancel_and_wait(*message))
        if isinstance(error, Exception):
            await self._wait_for_orphans()
        if self._uncancellable:
            await asyncio.wait(self._uncancellable)
        self._listener.on_end(self._how_it_ended(error))

    async def _wait_for_orphans(self) -> None:
        """Wait for the subgraphs that a task has left running as it paused or failed.

        A node gathers two subgraphs, and one asks. `gather` raises at once, but the other subgraph
        works on, and the resume would start that work a second time.
        """
        while orphans := [
            (runner, has_ended)
            for runner, has_ended, caller in self._subgraphs
            if not (runner.done() or has_ended.done() or self._loop.has_finished(caller))
            if runner is not asyncio.current_task() and runner is not self._runner
        ]:
            await asyncio.wait(orphans[0], return_when=asyncio.FIRST_COMPLETED)

    def _how_it_ended(self, error: BaseException | None) -> GraphEnd:
        status = self._loop.raw.status
        if status == "out_of_steps":
            return "out of steps"
        if status == "draining" or type(error).__name__ == "GraphDrained":  # both from 1.2
            return "drained"
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            return "closed" if isinstance(error, GeneratorExit) else "cancelled"
        if not isinstance(error, GraphInterrupt):
            return "finished" if error is None else "failed"
        if self._skipped:
            self._skipped.add_questions_to(error)
        return "paused" if error.args and error.args[0] else "breakpoint"

    def _protect_exit(self, parent: Hooks) -> None:
        """Make an async subgraph's exit run to its end, even if the subgraph's task is cancelled.

        When a sibling of that task fails, LangGraph cancels the task twice. The second time would
        cut the exit short, and with it the writes of the nodes that the subgraph has finished.
        """
        stack: Any = self._loop.raw.stack
        unwind = stack.__aexit__
        has_ended = asyncio.get_running_loop().create_future()
        if self._runner:
            parent._subgraphs.append((self._runner, has_ended, self._loop.calling_task))

        async def aexit(*exc_info: object) -> object:
            try:
                return await unwind(*exc_info)
            finally:
                has_ended.set_result(None)

        stack.__aexit__ = lambda *exc_info: parent._run_to_its_end(aexit(*exc_info))

    def _run_to_its_end(self, work: Coroutine[object, None, object]) -> Awaitable[object]:
        """If the awaiting task is cancelled, `work` goes on, and this loop's exit waits for it."""
        running = ops.detach(work)
        self._uncancellable.add(running)
        running.add_done_callback(self._uncancellable.discard)
        return ops.shielded(running)


# Finds the moment when a top-level run is over: on every way out, and after its last write.
#
# The loop's exit stack is the usual way out, but it is not unwound in two cases: when `__enter__`
# raises, and under an anyio cancel scope, which cancels `__aexit__` before it begins. So we also
# listen to the run's error callback, and move an exit after an error into a task of its own.


class Releasable(Protocol):
    """What the run gives up at its end. Either method may be called more than once."""

    def release(self) -> None: ...
    async def arelease(self) -> None: ...


class Queue(Protocol):
    """A graph's writes. See `_run/write_queue.py`."""

    @property
    def is_empty(self) -> bool: ...

    def flush(self) -> ops.Op[None]: ...


class RunExitHook:
    def __init__(self, loop: Loop, lock: Releasable) -> None:
        self.is_exiting = False
        self._lock = lock
        self._event_loop = asyncio.get_running_loop() if loop.is_async else None
        self._executor_tasks: list[Collection[asyncio.Future[object]]] = []
        self._queues: list[Queue] = []
        self._is_detached = False  # the release runs in a task that no caller can cancel

        stack: Any = loop.raw.stack
        manager: Any = loop.raw.manager
        self._on_chain_error = manager.on_chain_error
        if loop.is_async:
            self._unwind = stack.__aexit__
            stack.__aexit__ = self._aexit
            manager.on_chain_error = self._aon_error
        else:
            self._unwind = stack.__exit__
            stack.__exit__ = self._exit
            manager.on_chain_error = self._on_error

    def include(self, loop: Loop, submit: Any, queue: Queue) -> None:
        """Also wait for this graph's tasks and writes. `submit` is the method of its executor."""
        if loop.is_async and asyncio.get_running_loop() is self._event_loop:
            self._executor_tasks.append(submit.__self__.tasks)
            self._queues.append(queue)
        elif not loop.is_nested:
            self._queues.append(queue)

    def release(self) -> None:
        """For a sync run that has yet to exit."""
        for queue in self._queues:
            ops.run(queue.flush())
        self._lock.release()

    async def arelease(self) -> None:
        """Release after the writes that LangGraph does not wait for: those made as it exits."""
        try:
            while self.has_unfinished_work:
                if unfinished := self._unfinished_tasks():
                    await asyncio.wait(unfinished)
                for queue in list(self._queues):
                    await ops.arun(queue.flush())
        except asyncio.CancelledError:
            # If detached, the event loop itself is ending. Otherwise `_aon_error` comes next.
            if self._is_detached:
                await self._lock.arelease()
            raise
        await self._lock.arelease()

    @property
    def has_unfinished_work(self) -> bool:
        has_writes = not all(queue.is_empty for queue in list(self._queues))
        return has_writes or bool(self._unfinished_tasks())

    def _unfinished_tasks(self) -> list[asyncio.Future[object]]:
        return [task for tasks in self._executor_tasks for task in list(tasks) if not task.done()]

    def _exit(self, *exc_info: object) -> object:
        self.is_exiting = True
        try:
            return self._unwind(*exc_info)
        finally:
            self._lock.release()

    def _aexit(self, kind: object, error: object, traceback: object) -> Awaitable[object]:
        self.is_exiting = True
        if error is None or isinstance(error, GraphInterrupt):
            return self._aunwind(kind, error, traceback)  # if cancelled, `_aon_error` takes over
        # Tasks may still be running, and a second cancellation must not cut the wait short.
        self._is_detached = True
        return ops.shielded(ops.detach(self._aunwind(kind, error, traceback)))

    async def _aunwind(self, *exc_info: object) -> object:
        try:
            return await self._unwind(*exc_info)
        finally:
            await self.arelease()

    def _on_error(self, error: BaseException, **kwargs: object) -> object:
        self._lock.release()
        return self._on_chain_error(error, **kwargs)

    async def _aon_error(self, error: BaseException, **kwargs: object) -> object:
        if not self._is_detached:
            self._is_detached = True
            await self.arelease()
        return await self._on_chain_error(error, **kwargs)
