"""One graph of a run, top-level or subgraph. It listens to the events of `_langgraph/hooks.py`."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, Interrupt, PregelExecutableTask

from .. import _io as io
from .. import _names as lg
from .._errors import ResumeError
from .._langgraph import middleware, tool_node
from .._langgraph.hooks import GraphEnd, Hooks, Prepare, Writes
from .._langgraph.loop import Loop, ancestry_of
from .._langgraph.pauses import origin_of_pause
from .._langgraph.tasks import RunningTask, UnhookedAnswer, UnhookedCall
from .._langgraph.versions import unsupported
from .._options import Options
from .._resume import reviews
from .._resume.context import RunFindings
from .._resume.skipping import tasks_to_skip
from .._resume.task_answers import Task
from .._resume.tracked_answer import TaskAncestry, TrackedAnswer
from .._sql.grouping import Call, Writer
from .._store.marks import GRAPH, load_handoff
from .._store.paused_step import is_asked_in
from .._store.pending_writes import (
    NO_WRITES_YET,
    PendingWrites,
    abandoned_by_leaving,
    as_questions,
    id_of,
)
from .._store.put_writes import TaskEnd, amend, how_task_ended
from .._store.records import Marker, RecordWrite, ToolProgress, record_write
from .._untracked.restore import UntrackedValues
from .answering import TaskListener, answer_is_returned
from .asked_times import AskedTimesRecorder
from .handoffs import Handoffs
from .retries import Retries
from .reviews import Reviewed, Reviews, TaskReview
from .run import Run
from .tool_calls import ToolCalls
from .write_queue import Write, WriteQueue


class GraphRun:
    def __init__(
        self, loop: Loop, run: Run, parent: GraphRun | None, options: Options, writer: Writer
    ) -> None:
        """`options` and `writer` are those of the graph's own saver, which may not be the run's."""
        self.run = run
        self.lock = run.lock
        self._loop = loop
        self._parent = parent
        self._options = options
        self._pinned = loop.pinned
        self._ancestry: TaskAncestry = ancestry_of(loop.config, parent._ancestry) if parent else ()
        # A subgraph that a node resumes with a Command of its own gets that answer from LangGraph.
        has_own_answer = isinstance(loop.input, Command) and loop.input.resume is not None
        self._we_deliver: bool = not loop.is_nested or bool(
            parent and parent._we_deliver and not has_own_answer
        )
        # False in time travel, which asks answered questions again.
        self._replays_answers: bool = parent._replays_answers if parent else True

        # What the loop loaded. `on_start` fills these in.
        self._loaded_id = ""
        self._loaded_step = NO_WRITES_YET
        self._has_moved_on = False  # the loop has made a checkpoint since the one that it loaded
        self._stored_step = NO_WRITES_YET  # what earlier runs stored for the current step
        self._was_stored = False
        self._unchanged_tasks: set[str] = set()  # their loaded writes are still their latest
        self._skipped: Mapping[str, Sequence[Interrupt]] = {}

        self._tasks: dict[str, Task] = {}  # the tasks of the current step that concern an answer
        self._tool_nodes = loop.find_tool_nodes()
        self._tool_calls: dict[str, ToolCalls] = {}  # by task id, for the current step
        self._reviews: Reviews | None = None  # set in a resume of an agent
        self._finished_subgraphs: list[tuple[TaskAncestry, list[Write]]] = []  # not stored yet
        self._failed_tasks: set[str] = set()
        self._has_started_a_step = False
        # A kill would cost routine work at most, and never an approval.
        self._may_linger = not (run.first.request.resumes or loop.waits_for_each_step)

        self._hooks: Hooks = Hooks(loop, self, parent._hooks if parent else None)
        self._queue = WriteQueue(loop, writer, run.lock, run.writes_for)
        self._asked_times = AskedTimesRecorder(loop, run.matcher, self._queue)
        self._untracked: UntrackedValues = UntrackedValues(
            loop, self._options, parent._untracked if parent else None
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
        self.lock.graph_started(loop, self._hooks.submit, self._queue)
        self._note_what_was_loaded()

        def apply_and_check() -> None:
            had_answers = _has_resume_writes(loop)
            apply_input()
            if had_answers and not _has_resume_writes(loop):
                self._replays_answers = False
            if loop.checkpoint["id"] != self._loaded_id and not self._has_moved_on:
                raise unsupported("stores checkpoints in a way that status_saver does not know")

        if loop.is_nested:
            if self._loaded_step.open or isinstance(loop.input, Command):
                self.run.authorize_in_subgraph(loop, self._loaded_step, self._options)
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
        self._stored_step = self._loaded_step
        if self._was_stored:
            self.run.saw_checkpoint(self._loaded_id)
        if self._we_deliver and self._loaded_step.command_writes:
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
        if not (self._has_moved_on or self._pinned):
            loop.keep_finished_tasks()
        loop.pass_breakpoint()
        if self._tool_nodes and self.run.first.request.resumes:
            root_task = self._ancestry[0] if self._ancestry else None
            message = reviews.last_from_model(loop.read("messages"))
            self._reviews = Reviews(self.run.thread_id, self.run.answers_so_far, root_task, message)
        answered_ids = self.run.admitted.answered_ids
        skips_waiting = self.run.options.skips_waiting_tasks
        may_skip = skips_waiting or self._loaded_step.correctable
        is_same_step = not (self._has_moved_on or loop.reruns_finished_tasks)
        if answered_ids is not None and may_skip and is_same_step:
            self._skipped = tasks_to_skip(
                self._loaded_step, answered_ids, loop.next_tasks(), skips_waiting=skips_waiting
            )
            self._hooks.skip(self._skipped)
            if not loop.is_nested:
                self.run.shows(id_of(q) for listed in self._skipped.values() for q in listed)
        head = self.run.first.history.head
        is_marked = head is not None and GRAPH in head.metadata
        self._untracked.restore(self._loaded_step, self._skipped, is_marked=is_marked)

    # Tasks start

    def before_tasks(self, tasks: list[PregelExecutableTask], *, new_step: bool) -> Prepare | None:
        if new_step:
            self._start_step()
        stored = self._stored_step
        for task in tasks:
            if task.name in self._tool_nodes and not (task.writes or self._loop.is_call(task.id)):
                self._prepare_tool_calls(RunningTask(task))

        to_store = []
        if stored.asked or self.run.delivery.is_resumed_step:
            to_store = self._prepare_answers(map(RunningTask, tasks), new_step=new_step)
        # These wrap a task, and so come after all that replaces its node.
        for task in tasks:
            if task.retry_policy or task.id in stored.attempts:
                self._retries.prepare(RunningTask(task), stored)
        if new_step and self._parent and len(tasks) + len(self._skipped) > 1:
            self._prepare_handoffs(list(map(RunningTask, tasks)))
        if self.lock.releases_early and not self._loop.is_nested:
            self.lock.tasks_added(map(RunningTask, tasks))
        waits = new_step and self._has_moved_on and self.run.first.request.resumes
        if to_store or waits:
            return functools.partial(self._store_first, to_store, waits)
        self._queue.start(may_linger=self._may_linger)
        return None

    def _store_first(self, answers: list[TrackedAnswer], waits_for_checkpoint: bool) -> io.Op[None]:
        """A resume never runs ahead of the store, or a failed write would repeat approved work."""
        if waits_for_checkpoint:
            yield from self._queue.wait_for_checkpoint()
        if answers:
            yield from self._queue.store_now(answers)

    def _prepare_answers(
        self, tasks: Iterable[RunningTask], *, new_step: bool
    ) -> list[TrackedAnswer]:
        """Give each task its answers, or skip it. Returns the answers to store first."""
        to_store = self.run.delivery.unsaved() if new_step and not self._loop.is_nested else []
        copies = self._subgraph_configs()
        for task in tasks:
            if task.id in self._skipped:
                task.skip(self._skipped[task.id])
            elif task.will_run:
                to_store += self._give_answers(task, copies)
        return to_store

    def _prepare_tool_calls(self, task: RunningTask) -> None:
        node = self._tool_nodes[task.name]
        step = self._stored_step
        if not tool_node.can_take_over(node):
            if task.id in step.asked and tool_node.count_calls(node, task.input) > 1:
                raise unsupported(
                    "has a ToolNode whose finished calls would run again",
                    " Or route with one Send for each tool call.",
                )
            return
        stored = None if step.finished(task.id) else step.tool_progress.get(task.id)
        progress = stored or ToolProgress(task.id, tool_node.messages_key(node))
        calls = ToolCalls(task, progress, self.run, functools.partial(self._review_of, task))
        self._tool_calls[task.id] = calls
        task.replace_node(lambda node: tool_node.with_runner(node, calls))

    def _review_of(self, task: RunningTask, call: ToolCall) -> Reviewed | None:
        message = self._reviews and reviews.last_from_model(self._loop.read("messages"))
        return (
            self._reviews.of(call, message, task.send_index) if self._reviews and message else None
        )

    def _keep_under_review(self, running: RunningTask, task: Task) -> TaskReview | None:
        """Makes a task ask its stored review questions again, whatever the rules say by now.

        A question that has no answer is let go if the step has had only approvals. That is how
        "always allow" reaches the other waiting calls, as it does unwrapped.
        """
        node = self._loop.node(running.name)
        calls = self._tool_calls.get(task.id)
        if not (calls or middleware.middleware_in(node)):
            return None
        delivery = self.run.delivery
        records = [r for r in delivery.records_for(task) if any(map(reviews.is_review, r.question))]
        stored = [q for q in task.stored_questions if reviews.is_review(getattr(q, "value", None))]
        if not (records or (stored and self.run.keeps_all_reviews)):
            return None
        answered = [Interrupt(record.question[0], record.id or "") for record in records]
        review = TaskReview([*stored, *answered], records)
        if calls:
            if not tool_node.passes_calls_on(self._tool_nodes[running.name]):
                raise unsupported("has a ToolNode in which a rejected call could run")
            calls.review = review
        elif questions := review.batched_questions:
            message = reviews.last_from_model(self._loop.read("messages"))
            delivery.note_message(records, message.id if message else None)
            running.replace_node(
                lambda node: middleware.with_questions_kept(node, questions, review.pop_has_asked)
            )
        return review

    def _prepare_handoffs(self, tasks: list[RunningTask]) -> None:
        loop = self._loop
        step = self._stored_step
        handoffs = Handoffs(
            has_question=bool(step.asked), is_async=loop.is_async, scrub=self._untracked.for_result
        )
        for task in tasks:
            task.around_each_attempt(handoffs.around_attempt)

        def hand_over() -> None:
            stored = (load_handoff(*write) for task in tasks for write in loop.writes_of(task.id))
            if command := next(filter(None, (*handoffs.waiting.values(), *stored)), None):
                caller = cast(GraphRun, self._parent)._loop.task_config(self._ancestry[-1])
                loop.hand_over(command, caller)

        loop.before_step_ends(hand_over)

    def _start_step(self) -> None:
        self.lock.check_not_stopped()
        loop = self._loop
        resumed_step_has_ended = self._has_started_a_step and not loop.is_nested
        self._has_started_a_step = True
        self._tasks = {}
        self._tool_calls = {}
        self._finished_subgraphs = []
        if resumed_step_has_ended and self.run.delivery.is_resumed_step:
            self.run.delivery.step_ended()
            self._stop_if_an_answer_is_lost(())
            self.run.leave_resumed_step(self._queue)
        if self._stored_step.handled and not loop.reruns_finished_tasks:
            loop.keep_finished_handlers()
        if not loop.stores_every_step:
            self._untracked.remember_sends()
            self.lock.thread_lock.check()  # the next write, which would check too, may be far off

    def _give_answers(
        self, running: RunningTask, copies: tuple[RunnableConfig, ...]
    ) -> list[TrackedAnswer]:
        """Returns the task's answers, whose records must be stored before the task starts."""
        ancestry = ancestry_of(running.config, self._ancestry)
        delivery = self.run.delivery
        may_get_an_answer = delivery.concerns(ancestry)
        if not (may_get_an_answer or running.id in self._stored_step.asked):
            return []
        self._stop_if_an_answer_is_lost(self._ancestry or ancestry[:1])
        task = Task(
            running.id,
            running.ns,
            ancestry,
            self._stored_step,
            copies,
            self._pinned,
            self._we_deliver,
        )
        self._tasks[task.id] = task
        answers = delivery.start(task, running.resume_values, replay=self._replays_answers)
        if answers is None:
            raise cast(ResumeError, self.run.error_for(RunFindings(answer_is_ambiguous=True)))
        if calls := self._tool_calls.get(task.id):
            calls.answers = answers
            answers.askers = calls.askers
        elif task.id in self._stored_step.one_of_many.values() and self.run.options.protect_answers:
            raise cast(ResumeError, self.run.error_for(RunFindings(calls_would_repeat=True)))
        review = self._keep_under_review(running, task)
        running.listen_to_questions(TaskListener(delivery, task, answers, review))
        if may_get_an_answer and len(ancestry) == 1:
            running.listen_to_unhooked_calls(self._answer_unhooked_call)
        return [reply.tracked for reply in answers.replies if reply.tracked]

    def _answer_unhooked_call(self, call: UnhookedCall) -> UnhookedAnswer | None:
        ancestry = ancestry_of(call.config, cast(GraphRun, call.listener)._ancestry)
        id = "|".join(map(str, (ancestry[0], *call.location)))
        task = Task(id, call.config[lg.CONF]["checkpoint_ns"], ancestry, NO_WRITES_YET)
        delivery = self.run.delivery
        reply = delivery.ask(task, call.position, call.question)
        if reply is None or reply.tracked is None or reply.value is None:
            return None
        on_answer = functools.partial(answer_is_returned, delivery, task, call.position, reply)
        return UnhookedAnswer(reply.value, on_answer)

    # Tasks end

    @property
    def a_task_has_failed(self) -> bool:
        return self.run.a_task_has_failed

    def on_node_returned(self, task: str) -> None:
        if task in self._tasks:
            # The node's side effects have happened, though its output is lost.
            self.run.delivery.work_is_done(self._tasks[task].ancestry)

    def on_task_end(self, task: str, writes: Writes, keep: Callable[[str, Writes], None]) -> None:
        if task == lg.NULL_TASK_ID and self._we_deliver:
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
        elif task in self._tasks:
            self.run.delivery.finished(self._tasks[task].ancestry)
        if self._asked_times.has_unsaved:
            self._asked_times.task_ended(task)
        if self.lock.releases_early:
            self._keep_in_stream(task, writes, how, keep)
        else:
            keep(task, writes)
        # After a step's only task, the loop goes straight on to its next step, or to its end.
        loop = self._loop
        if loop.streams or how == "handled" or not loop.step_has_one_task:
            self._queue.start(may_linger=self._may_linger and how == "finished")

    def _stays_at_loaded_checkpoint(self) -> None:
        """A reassigned question must have its new team's metadata by the time it is stored."""
        if not (self._has_moved_on or self._loop.is_nested):
            self.run.store_new_metadata(self._queue)

    def _keep_in_stream(
        self, task: str, writes: Writes, how: TaskEnd, keep: Callable[[str, Writes], None]
    ) -> None:
        if how == "paused":  # before `keep`, which puts the questions into the stream
            self.lock.questions_streamed(map(id_of, as_questions(writes[0][1])))
        keep(task, writes)
        if not self._loop.is_nested:
            self.lock.task_ended(task, pauses=how == "paused" and not self._loop.is_call(task))

    def _task_failed(self, task: str, how: TaskEnd, error: object) -> None:
        if task in self._tasks:
            self.run.delivery.failed(self._tasks[task].ancestry)
        if how == "failed":
            self._failed_tasks.add(task)
            if not (isinstance(error, asyncio.CancelledError) or self._loop.is_call(task)):
                self.run.a_task_has_failed = True

    def _task_paused(self, id: str, writes: Writes) -> Writes:
        questions = as_questions(writes[0][1])
        if id not in self._skipped:
            self._task_asked(id, questions)
        if id in self._tasks:
            self.run.delivery.paused(self._tasks[id].ancestry, questions)
        consumed_nothing = len(writes) == 1 and id not in self._skipped
        if consumed_nothing and self._we_deliver and self._stored_step.resume_values.get(id):
            # Clear the old answers. An unwrapped worker would give them to the new question.
            return [*writes, (lg.RESUME, [])]
        return writes

    def _task_asked(self, id: str, questions: Sequence[Interrupt]) -> None:
        loop = self._loop
        delivery = self.run.delivery
        config = loop.task_config(id)
        ancestry = ancestry_of(config, self._ancestry)
        if attempts := self._retries.question_asked(ancestry):
            self._queue.add(attempts)

        # Answers go by the question's value, so a changed question needs a new id.
        ns = config[lg.CONF]["checkpoint_ns"]
        task = self._tasks.get(id) or Task(id, ns, ancestry, self._stored_step)
        for question in questions if self._we_deliver else ():
            if is_asked_in(ns, id_of(question), loop.calls_answered(id)):
                question.id = delivery.id_for(task, question)

        origin = origin_of_pause()
        if origin == "remote graph" and delivery.has_untaken_answer(ancestry):
            self.run.remote_graph_asks_again = True
        if origin == "one of many tool calls":
            marker = Marker("one_of_many", dict.fromkeys(map(id_of, questions), id))
            self._queue.add([record_write(loop.write_config, marker)])

        if not loop.is_nested:
            self.run.shows(map(id_of, questions))
            stored = None if self._has_moved_on else self._stored_step
            self._asked_times.task_paused(id, questions, stored, self._skipped)

    # Writes go to the saver

    def on_checkpoint_id(self, id: str) -> str:
        self._has_moved_on = True
        self._stored_step = NO_WRITES_YET
        if not self._untracked.is_idle:
            self._untracked.restore_channels()
        return self.run.id_for_new_checkpoint(id)

    def on_checkpoint(self, call: Call) -> object:
        *first, checkpoint, metadata, new_versions = call.args
        if not self._untracked.is_idle:
            checkpoint.update(self._untracked.for_checkpoint(checkpoint))
        if not self._loop.is_nested:
            call = call._replace(args=(*first, checkpoint, metadata | self.run.marks, new_versions))
        self.lock.thread_lock.check()  # raise here, so that the next step does not start
        delivery = self.run.delivery
        if delivery.is_resumed_step:
            delivery.work_is_done(self._ancestry)
        markers = delivery.markers_before(self._ancestry)
        outcome = self._queue.add(markers, call, answers=delivery.unsaved(self._ancestry))
        if self._loop.waits_for_each_step:
            self._queue.hurry()
        return outcome

    def on_batch(self, call: Call) -> object:
        config, writes, task, *path = call.args
        if task in self._unchanged_tasks and self._is_for_current_step(config):
            return None  # before 1.2.16, durability="exit" stores again all that it loaded
        delivery = self.run.delivery
        ancestry = self._tasks[task].ancestry if task in self._tasks else self._ancestry
        answers = delivery.unsaved(ancestry)
        records = delivery.markers_before(ancestry) + self._tool_progress(task, writes)
        if not self._untracked.is_idle:
            writes = self._untracked.for_batch(writes, task)
        if not self._has_moved_on or delivery.is_resumed_step or self._failed_tasks:
            writes = amend(
                writes,
                task,
                self._stored_step,
                self.run.matcher.reload,
                recorded=self._we_deliver,
                awaits_correction=self._awaits_correction(writes),
                failed_before=task in self._failed_tasks,
            )
        if not (writes or records or answers):
            return None
        call = call._replace(args=(config, writes, task, *path))
        return self._queue.add(records, call if writes else None, answers=answers)

    def _tool_progress(self, task: str, writes: Writes) -> list[RecordWrite]:
        calls = self._tool_calls.pop(task, None)
        if calls is None or (how := how_task_ended(writes)) == "finished":
            return []
        progress = calls.progress(as_questions(writes[0][1]) if how == "paused" else ())
        if progress is None:
            return []
        results = {key: self._untracked.for_result(r) for key, r in progress.results.items()}
        parts = self._stored_step.changed_parts(progress._replace(results=results))
        return [record_write(self._loop.write_config, part) for part in parts]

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
            if self._stored_step.failed(task) and task in self._stored_step.asked:
                self._unchanged_tasks.discard(task)
                self._hooks.clear_error(task)
        # When a subgraph is cancelled, LangGraph stores nothing for the subgraph's tasks.
        for task in list(self._tool_calls) if was_cut_off else ():
            ancestry = self._tasks[task].ancestry if task in self._tasks else self._ancestry
            records = self._tool_progress(task, [(lg.ERROR, None)])
            self._queue.add(records, answers=self.run.delivery.unsaved(ancestry))
        if how != "finished":
            self._store_finished_subgraphs()
        if self._loop.is_nested:
            self._subgraph_ended(how)
        else:
            self._stays_at_loaded_checkpoint()
            self._asked_times.store()
            self.run.end(how, self._queue, has_moved_on=self._has_moved_on)

    def on_exit(self, *, has_error: bool) -> io.Op[None]:
        return self._queue.close(raises=not has_error)

    def _subgraph_ended(self, how: GraphEnd) -> None:
        if how in ("finished", "breakpoint"):
            self._stop_if_an_answer_is_lost(self._ancestry)
        if how == "breakpoint":
            self.run.tasks_at_breakpoints.update(self._ancestry)
        elif how == "finished" and self._caller_may_not_finish():
            self._keep_finished_subgraph()

    def _keep_finished_subgraph(self) -> None:
        """Under `durability="exit"`, LangGraph does not store a subgraph that finishes.

        A caller that then pauses or fails would run the subgraph again. A subgraph that was paused
        has done approved work, and is stored at once. Any other is stored only if it comes to that.
        """
        parent = self._parent
        if self._was_stored:
            self._loop.store_now()
        elif parent and not self._loop.stores_every_step and self._loop.shares_saver(parent._loop):
            with self._queue.diverted() as writes:
                self._loop.store_now()
            parent._finished_subgraphs.append((self._ancestry, writes))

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

    def _stop_if_an_answer_is_lost(self, ancestry: TaskAncestry) -> None:
        """Stop if a task under `ancestry` has finished without asking for its answer."""
        if self.run.delivery.has_lost_an_answer(ancestry):
            self.run.report_lost_answer()
            self._loop.pause(())

    # Facts

    def _is_for_current_step(self, config: RunnableConfig) -> bool:
        return bool(config[lg.CONF]["checkpoint_id"] == self._loop.checkpoint["id"])

    def _subgraph_configs(self) -> tuple[RunnableConfig, ...]:
        """The current checkpoints of this subgraph and of the subgraphs that contain it."""
        if self._parent is None:
            return ()
        return *self._parent._subgraph_configs(), self._loop.write_config


def _has_resume_writes(loop: Loop) -> bool:
    return any(write[1] == lg.RESUME for write in loop.pending_writes)
