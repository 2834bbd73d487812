"""One graph of a run, top-level or subgraph. It listens to the events of `_langgraph/hooks.py`."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import cast

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, Interrupt, PregelExecutableTask

from .. import _names as lg
from .. import _ops as ops
from .._format.marks import GRAPH, load_handoff
from .._format.pending_writes import (
    NO_WRITES_YET,
    PendingWrites,
    abandoned_by_leaving,
    as_questions,
    id_of,
)
from .._format.put_writes import TaskEnd, amend, how_task_ended
from .._format.records import Marker, record_write
from .._langgraph.agents import origin_of_pause
from .._langgraph.hooks import GraphEnd, Hooks, Prepare, Writes
from .._langgraph.loop import Loop, ancestry_of
from .._langgraph.tasks import RunningTask
from .._langgraph.versions import unsupported
from .._resume.skipping import tasks_to_skip
from .._resume.task_answers import TaskAncestry, TrackedAnswer
from .._sql.grouping import Call
from .._untracked.restore import UntrackedValues
from .answering import Answering
from .handoffs import Handoffs
from .retries import Retries
from .run import AskedTimesRecorder, Run
from .run_lock import HeldRunLock
from .write_queue import Write, WriteQueue


class GraphRun:
    def __init__(self, loop: Loop, run: Run, parent: GraphRun | None, queue: WriteQueue) -> None:
        self.run = run
        self.lock = run.lock
        self._held = run.lock if isinstance(run.lock, HeldRunLock) else None
        self._stream = self._held if self._held and self._held.is_of_stream else None
        self._loop = loop
        self._parent = parent
        self.answering: Answering = Answering(loop, run, parent.answering if parent else None)

        # What the loop loaded. `on_start` fills these in.
        self._loaded_id = ""
        self._loaded_step = NO_WRITES_YET
        self._has_moved_on = False  # the loop has made a checkpoint since the one that it loaded
        self._was_stored = False
        self._unchanged_tasks: set[str] = set()  # their loaded writes are still their latest

        self._finished_subgraphs: list[tuple[TaskAncestry, list[Write]]] = []  # not stored yet
        self._failed_tasks: set[str] = set()
        self._has_started_a_step = False
        # A kill would cost routine work at most, and never an approval.
        self._may_linger = not (run.first.request.resumes or loop.waits_for_each_step)

        self._hooks: Hooks = Hooks(loop, self, parent._hooks if parent else None)
        self._queue = queue
        self._asked_times = AskedTimesRecorder(loop, run.matcher, self._queue)
        self._untracked: UntrackedValues = UntrackedValues(
            loop, run.options, parent._untracked if parent else None
        )

    @functools.cached_property
    def _retries(self) -> Retries:
        parent = self._parent._retries if self._parent else None
        return Retries(
            self._loop, self._hooks, parent, lambda task: self.run.delivery.has_answers_under(task)
        )

    # The graph starts

    def on_start(self, apply_input: Callable[[], None]) -> None:
        loop = self._loop
        if self._held:
            self._held.graph_started(loop, self._hooks.submit, self._queue)
        self._note_what_was_loaded()

        def apply_and_check() -> None:
            had_answers = _has_resume_writes(loop)
            apply_input()
            if had_answers and not _has_resume_writes(loop):
                self.answering.replays_answers = False
            if loop.checkpoint["id"] != self._loaded_id and not self._has_moved_on:
                raise unsupported("stores checkpoints in a way that status_saver does not know")

        if loop.is_nested:
            if self._loaded_step.open or isinstance(loop.input, Command):
                self.run.authorize_in_subgraph(loop, self._loaded_step)
            apply_and_check()
            if not self._has_moved_on:
                self.run.enter_subgraph(loop, self._loaded_step)
        elif not self.run.start(apply_and_check):
            self._run_nothing()
            return
        loop.count_deltas_once()
        if self._has_moved_on and loop.took_input:
            self._abandon_loaded_step()
        else:
            self._prepare_to_resume()
        self._queue.open()

    def _note_what_was_loaded(self) -> None:
        loop = self._loop
        self._loaded_id = loop.checkpoint["id"]
        self._was_stored = bool(loop.checkpoint["channel_versions"])
        self._unchanged_tasks = {write[0] for write in loop.pending_writes}
        if loop.is_nested:
            self._loaded_step = PendingWrites(loop.pending_writes)
        else:
            self._loaded_step = self.run.first.history.step
        self.answering.stored_step = self._loaded_step
        if self._was_stored:
            self.run.saw_checkpoint(self._loaded_id)
        if self.answering.we_deliver and self._loaded_step.command_writes:
            loop.forget_stored_answer()

    def _run_nothing(self) -> None:
        """Under `strict=False`, a refused run returns the state and its questions."""
        step = self._loaded_step
        self._hooks.halt({task: step.listed(task) for task in step.output if step.listed(task)})

    def _abandon_loaded_step(self) -> None:
        head = self.run.first.history.head
        if head and not self._loop.is_nested and (record := abandoned_by_leaving(head)):
            self._queue.add([record_write(self._loop.write_config, record)])

    def _prepare_to_resume(self) -> None:
        loop = self._loop
        if not (self._has_moved_on or self.answering.pinned):
            loop.keep_finished_tasks()
        loop.pass_breakpoint()
        self.answering.look_for_reviews()
        answered_ids = self.run.admitted.answered_ids
        skips_waiting = self.run.options.skips_waiting_tasks
        may_skip = skips_waiting or self._loaded_step.correctable
        is_same_step = not (self._has_moved_on or loop.reruns_finished_tasks)
        if answered_ids is not None and may_skip and is_same_step:
            self.answering.skipped = tasks_to_skip(
                self._loaded_step, answered_ids, loop.next_tasks(), skips_waiting=skips_waiting
            )
            self._hooks.skip(self.answering.skipped)
            if not loop.is_nested:
                self.run.shows(
                    id_of(q) for listed in self.answering.skipped.values() for q in listed
                )
        head = self.run.first.history.head
        is_marked = head is not None and GRAPH in head.metadata
        self._untracked.restore(self._loaded_step, self.answering.skipped, is_marked=is_marked)

    # Tasks start

    def before_tasks(self, tasks: list[PregelExecutableTask], *, new_step: bool) -> Prepare | None:
        if new_step:
            self._start_step()
        stored = self.answering.stored_step
        to_store = self.answering.prepare(tasks, new_step=new_step)
        # These wrap a task, and so come after all that replaces its node.
        for task in tasks:
            if task.retry_policy or task.id in stored.attempts:
                self._retries.prepare(RunningTask(task), stored)
        if new_step and self._parent and len(tasks) + len(self.answering.skipped) > 1:
            self._prepare_handoffs(list(map(RunningTask, tasks)))
        if self._stream and not self._loop.is_nested:
            self._stream.tasks_added(map(RunningTask, tasks))
        waits = new_step and self._has_moved_on and self.run.first.request.resumes
        if new_step and not (self._has_moved_on or self._loop.is_nested):
            waits = self.run.note_retry(self._tasks_that_run_again(tasks), self._queue)
        if to_store or waits:
            return functools.partial(self._store_first, to_store, waits)
        self._queue.start(may_linger=self._may_linger)
        return None

    def _tasks_that_run_again(self, tasks: list[PregelExecutableTask]) -> list[str]:
        step = self._loaded_step
        ids = (task.id for task in tasks if not (task.writes or task.id in self.answering.skipped))
        return [id for id in ids if step.was_stopped or step.failed(id)]

    def _store_first(
        self, answers: list[TrackedAnswer], waits_for_checkpoint: bool
    ) -> ops.Op[None]:
        """A resume never runs ahead of the store, or a failed write would repeat approved work."""
        if waits_for_checkpoint:
            yield from self._queue.wait_for_checkpoint()
        if answers:
            yield from self._queue.store_now(answers)

    def _prepare_handoffs(self, tasks: list[RunningTask]) -> None:
        loop = self._loop
        step = self.answering.stored_step
        handoffs = Handoffs(
            has_question=bool(step.asked), is_async=loop.is_async, scrub=self._untracked.for_result
        )
        for task in tasks:
            task.around_each_attempt(handoffs.around_attempt)

        def hand_over() -> None:
            stored = (load_handoff(*write) for task in tasks for write in loop.writes_of(task.id))
            if command := next(filter(None, (*handoffs.waiting.values(), *stored)), None):
                caller = cast(GraphRun, self._parent)._loop.task_config(self.answering.ancestry[-1])
                loop.hand_over(command, caller)

        loop.before_step_ends(hand_over)

    def _start_step(self) -> None:
        self.lock.check_not_stopped()
        loop = self._loop
        resumed_step_has_ended = self._has_started_a_step and not loop.is_nested
        self._has_started_a_step = True
        self._finished_subgraphs = []
        if resumed_step_has_ended and self.run.delivery.is_resumed_step:
            self.run.delivery.step_ended()
            self.answering.stop_if_an_answer_is_lost(())
            self.run.leave_resumed_step(self._queue)
        if self.answering.stored_step.handled and not loop.reruns_finished_tasks:
            loop.keep_finished_handlers()
        if not loop.stores_every_step:
            self._untracked.remember_sends()
            self.lock.thread_lock.check()  # the next write, which would check too, may be far off

    # Tasks end

    @property
    def a_task_has_failed(self) -> bool:
        return self.run.a_task_has_failed

    def on_node_returned(self, task: str) -> None:
        if task in self.answering.tasks:
            # The node's side effects have happened, though its output is lost.
            self.run.delivery.work_is_done(self.answering.tasks[task].ancestry)

    def on_task_end(self, task: str, writes: Writes, keep: Callable[[str, Writes], None]) -> None:
        if task == lg.NULL_TASK_ID and self.answering.we_deliver:
            writes = [write for write in writes if write[0] != lg.RESUME]
        if not writes:
            return
        self._unchanged_tasks.discard(task)
        how = how_task_ended(writes)
        if how != "finished":
            self._stays_at_loaded_checkpoint()
            self._store_finished_subgraphs(task)
        if how == "paused":
            writes = self._task_paused(task, writes)
        elif how != "finished":
            self._task_failed(task, how, error=writes[-1][1])
        elif task in self.answering.tasks:
            self.run.delivery.finished(self.answering.tasks[task].ancestry)
        if self._asked_times.has_unsaved:
            self._asked_times.task_ended(task)
        if self._stream and how == "paused":  # before `keep`, which streams the questions
            self._stream.questions_streamed(map(id_of, as_questions(writes[0][1])))
        keep(task, writes)
        # After a step's only task, the loop goes straight on to its next step, or to its end.
        loop = self._loop
        ends_stream = self._stream and how == "paused" and not loop.is_nested  # see `run_lock.py`
        if (loop.streams and not ends_stream) or how == "handled" or not loop.step_has_one_task:
            self._queue.start(may_linger=self._may_linger and how == "finished")
        if self._stream and not loop.is_nested:
            self._stream.task_ended(task, pauses=how == "paused" and not loop.is_call(task))

    def _stays_at_loaded_checkpoint(self) -> None:
        """A reassigned question must have its new team's metadata by the time it is stored."""
        if not (self._has_moved_on or self._loop.is_nested):
            self.run.store_new_metadata(self._queue)

    def _task_failed(self, task: str, how: TaskEnd, error: object) -> None:
        if task in self.answering.tasks:
            self.run.delivery.failed(self.answering.tasks[task].ancestry)
        if how == "failed":
            self._failed_tasks.add(task)
            if not (isinstance(error, asyncio.CancelledError) or self._loop.is_call(task)):
                self.run.a_task_has_failed = True

    def _task_paused(self, id: str, writes: Writes) -> Writes:
        questions = as_questions(writes[0][1])
        if id not in self.answering.skipped:
            self._task_asked(id, questions)
        if id in self.answering.tasks:
            self.run.delivery.paused(self.answering.tasks[id].ancestry, questions)
        consumed_nothing = len(writes) == 1 and id not in self.answering.skipped
        if (
            consumed_nothing
            and self.answering.we_deliver
            and self.answering.stored_step.resume_values.get(id)
        ):
            # Clear the old answers. An unwrapped worker would give them to the new question.
            return [*writes, (lg.RESUME, [])]
        return writes

    def _task_asked(self, id: str, questions: Sequence[Interrupt]) -> None:
        loop = self._loop
        delivery = self.run.delivery
        ancestry = ancestry_of(loop.task_config(id), self.answering.ancestry)
        if attempts := self._retries.question_asked(ancestry):
            self._queue.add(attempts)

        self.answering.give_ids(id, ancestry, questions)
        origin = origin_of_pause()
        if origin == "remote graph" and delivery.has_untaken_answer(ancestry):
            self.run.remote_graph_asks_again = True
        if origin == "one of many tool calls":
            marker = Marker("one_of_many", dict.fromkeys(map(id_of, questions), id))
            self._queue.add([record_write(loop.write_config, marker)])

        if not loop.is_nested:
            self.run.shows(map(id_of, questions))
            stored = None if self._has_moved_on else self.answering.stored_step
            self._asked_times.task_paused(id, questions, stored, self.answering.skipped)

    # Writes go to the saver

    def on_checkpoint_id(self, id: str) -> str:
        self._has_moved_on = True
        self.answering.stored_step = NO_WRITES_YET
        if not self._untracked.is_idle:
            self._untracked.restore_channels()
        return self.run.id_for_new_checkpoint(id)

    def on_checkpoint(self, call: Call) -> object:
        *first, checkpoint, metadata, new_versions = call.args
        if not self._untracked.is_idle:
            checkpoint.update(self._untracked.for_checkpoint(checkpoint))
        if not self._loop.is_nested and (marks := self.run.marks(metadata["step"])):
            call = call._replace(args=(*first, checkpoint, metadata | marks, new_versions))
        self.lock.thread_lock.check()  # raise here, so that the next step does not start
        delivery = self.run.delivery
        if delivery.is_resumed_step:
            delivery.work_is_done(self.answering.ancestry)
        markers = delivery.markers_before(self.answering.ancestry)
        outcome = self._queue.add(markers, call, answers=delivery.unsaved(self.answering.ancestry))
        if self._loop.waits_for_each_step:
            self._queue.hurry()
        return outcome

    def on_batch(self, call: Call) -> object:
        config, writes, task, *path = call.args
        if task in self._unchanged_tasks and self._is_for_current_step(config):
            return None  # before 1.2.16, durability="exit" stores again all that it loaded
        delivery = self.run.delivery
        ancestry = self.answering.ancestry_of(task)
        answers = delivery.unsaved(ancestry)
        records = delivery.markers_before(ancestry) + self.answering.tool_progress(
            task, writes, self._untracked.for_result
        )
        if not self._untracked.is_idle:
            writes = self._untracked.for_batch(writes, task)
        if not self._has_moved_on or delivery.is_resumed_step or self._failed_tasks:
            writes = amend(
                writes,
                task,
                self.answering.stored_step,
                self.run.matcher.reload,
                recorded=self.answering.we_deliver,
                awaits_correction=self._awaits_correction(writes),
                failed_before=task in self._failed_tasks,
            )
        if not (writes or records or answers):
            return None
        call = Call(call.function, (config, writes, task, *path))
        return self._queue.add(records, call if writes else None, answers=answers)

    def _awaits_correction(self, writes: Writes) -> bool:
        """Whether a task lists a question that was skipped, and so must keep its error."""
        skipped_ids = self.run.admitted.awaiting_correction
        if not skipped_ids or how_task_ended(writes) != "paused":
            return False
        return any(id_of(question) in skipped_ids for question in as_questions(writes[0][1]))

    # The graph ends

    def on_end(self, how: GraphEnd) -> None:
        was_cut_off = how in ("failed", "cancelled", "closed")
        if not was_cut_off:
            self.lock.check_not_stopped()
        # LangGraph stores nothing for a task whose subgraph reaches a breakpoint. If the task had
        # raised on an answer that has now been corrected, the thread would still look failed.
        for task in self.run.tasks_at_breakpoints & self._unchanged_tasks:
            if self.answering.stored_step.failed(task) and task in self.answering.stored_step.asked:
                self._unchanged_tasks.discard(task)
                self._hooks.clear_error(task)
        # When a subgraph is cancelled, LangGraph stores nothing for the subgraph's tasks.
        for task in list(self.answering.tool_calls) if was_cut_off else ():
            ancestry = self.answering.ancestry_of(task)
            records = self.answering.tool_progress(
                task, [(lg.ERROR, None)], self._untracked.for_result
            )
            self._queue.add(records, answers=self.run.delivery.unsaved(ancestry))
        if how != "finished":
            self._store_finished_subgraphs()
        if self._loop.is_nested:
            self._subgraph_ended(how)
        else:
            self._stays_at_loaded_checkpoint()
            self._asked_times.store()
            self.run.end(how, self._queue, has_moved_on=self._has_moved_on)

    def on_exit(self, *, has_error: bool) -> ops.Op[None]:
        return self._queue.close(raises=not has_error)

    def _subgraph_ended(self, how: GraphEnd) -> None:
        if how in ("finished", "breakpoint"):
            self.answering.stop_if_an_answer_is_lost(self.answering.ancestry)
        if how == "breakpoint":
            self.run.tasks_at_breakpoints.update(self.answering.ancestry)
        elif how == "finished" and self._caller_may_not_finish():
            self._keep_finished_subgraph()

    def _keep_finished_subgraph(self) -> None:
        """Under `durability="exit"`, LangGraph does not store a subgraph that finishes.

        A caller that then pauses or fails would run the subgraph again. A subgraph that was paused
        has done approved work, and is stored at once. Any other is stored only if it comes to that.
        """
        parent = self._parent
        loop = self._loop
        if self._was_stored or loop.remembers or not (parent and loop.stores_like(parent._loop)):
            loop.store_now()
        elif not loop.stores_every_step:
            with self._queue.diverted() as writes:
                self._loop.store_now()
            parent._finished_subgraphs.append((self.answering.ancestry, writes))

    def _store_finished_subgraphs(self, task: str | None = None) -> None:
        """Those that a task has called, or those of all the tasks that have not finished."""
        for entry in list(self._finished_subgraphs):
            ancestry, writes = entry
            is_needed = not self._loop.has_finished(self._loop.own_task_in(ancestry))
            if is_needed and (task is None or task in ancestry):
                self._finished_subgraphs.remove(entry)
                self._queue.extend(writes)

    def _caller_may_not_finish(self) -> bool:
        """Whether the calling task could still pause, fail or be cancelled after this graph."""
        parent = self._parent
        if parent is None:
            return self._loop.is_nested
        return not parent._loop.step_is_only(self._loop) or parent._caller_may_not_finish()

    # Facts

    def _is_for_current_step(self, config: RunnableConfig) -> bool:
        return bool(config[lg.CONF]["checkpoint_id"] == self._loop.checkpoint["id"])


def _has_resume_writes(loop: Loop) -> bool:
    return any(write[1] == lg.RESUME for write in loop.pending_writes)
