"""One graph of a run, the top-level one or a subgraph: it takes the events of that graph's loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command, Interrupt

from .._core.checkpoint_ids import id_after
from .._core.codec import Breakpoint, Note, dump_record
from .._core.delivery import Task
from .._core.refusals import UNCLEAR_BARE
from .._core.replies import Entry, Stack
from .._core.step import NO_STEP, Step, as_questions, id_of
from .._core.values import Reload
from .._core.words import is_asked_in
from .._core.writes import amend
from .._langgraph import names as lg
from .._langgraph.hooks import Batch, End, Hooks, NewCheckpoint, Prepare, Writes
from .._langgraph.loop import Loop, call_stack
from .._langgraph.release import unsupported
from .._langgraph.tasks import RunningTask, UnhookedCall
from .._options import Options
from .answers import Answers, TaskAnswers
from .queue import Around, WriteQueue
from .retries import Retries
from .run import Run
from .untracked import Untracked


class GraphRun:
    def __init__(self, loop: Loop, options: Options, reload: Reload) -> None:
        parent = cast("GraphRun | None", loop.parent)
        self.run: Run = parent.run if parent else Run(loop, options, reload)
        self._loop, self._parent, self._pinned = loop, parent, loop.pinned
        self._stack: Stack = call_stack(parent._stack, loop.config) if parent else ()
        self._untracked: Untracked = Untracked(loop, options, parent._untracked if parent else None)
        # A subgraph that a node resumes with a Command of its own is left to LangGraph.
        resumed = isinstance(loop.input, Command) and loop.input.resume is not None
        self._ours: bool = not loop.is_nested or bool(parent and parent._ours and not resumed)
        self._replay: bool = parent._replay if parent else True  # stored answers go to their tasks
        self._loaded = ""  # the id of the checkpoint that it loaded, and `_step` its writes
        self._step = NO_STEP
        self._unwritten: set[str] = set()  # the tasks whose loaded writes are still their last
        self._tasks: dict[str, Task] = {}  # those of the current step that answers may concern
        self._asleep: Mapping[str, Sequence[Interrupt]] = {}
        self._saw_checkpoint = self._stepped = False
        self._failed: set[str] = set()  # the tasks whose error this run has stored
        self._past_answers: Answers | None = None
        self._hooks: Hooks = Hooks(loop, self, parent._hooks if parent else None)
        self._retries: Retries = Retries(
            loop, self._hooks, parent._retries if parent else None, self.run.has_answers_under
        )

    @property
    def a_task_has_failed(self) -> bool:
        return self.run.a_task_has_failed

    def on_start(self, begin: Callable[[], None]) -> None:
        loop, hold = self._loop, self.run.hold
        if hold:
            hold.ending.include(loop, self._hooks.submit)
        self._queue = WriteQueue(
            self._hooks, hold, is_async=loop.is_async, is_root=not loop.is_nested
        )
        self._existed = bool(loop.checkpoint["channel_versions"])
        if self._existed:
            self.run.saw_checkpoint(loop.checkpoint["id"])
        may_be_refused = self._existed or isinstance(loop.input, Command)
        with self._queue if may_be_refused else contextlib.nullcontext():
            self._start(begin)

    def on_read(self, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        """A fork must sort after the latest checkpoint, which newer releases read as they start."""
        if saved:
            self.run.saw_checkpoint(saved.checkpoint["id"])
        return saved

    def on_checkpoint_id(self, id: str) -> str:
        id = id_after(self.run.newest_checkpoint, id)
        self.run.saw_checkpoint(id)
        return id

    def on_node_returned(self, task: str) -> None:
        if self.run.answers and task in self._tasks:
            self.run.answers.node_returned(self._tasks[task].stack)

    def _start(self, begin: Callable[[], None]) -> None:
        loop, run = self._loop, self.run
        self._loaded, self._unwritten = loop.checkpoint["id"], {row[0] for row in loop.rows}
        self._step = step = Step(loop.rows) if loop.is_nested else run.history.step
        if self._ours and step.input:
            loop.forget_stored_answer()
        if not loop.is_nested:
            run.before_input()
        had_answers = _has_answers(loop)
        begin()
        # Time travel drops the step's answers, so that its questions are asked again.
        self._replay &= not had_answers or _has_answers(loop)
        moved = loop.checkpoint["id"] != self._loaded
        if moved and loop.stores_every_step and not self._saw_checkpoint:
            raise unsupported("stores checkpoints by a way that it does not know")

        fresh = moved and loop.took_input
        if loop.is_nested and not moved:
            run.admit_subgraph(loop, step)
        if not (loop.is_nested or run.admit(moved=moved)):
            self._queue.cancelled = True
            self._hooks.halt({task: step.listed(task) for task in step.output if step.listed(task)})
        elif not fresh:
            if not (moved or self._pinned):
                loop.keep_finished_tasks()
            loop.pass_breakpoint()
            loop.count_deltas_once()
            if run.answered is not None and not (moved or loop.reruns_finished_tasks):
                self._asleep = step.asleep(run.answered, loop.next_tasks())
                self._hooks.leave_asleep(self._asleep)
            self._untracked.restore(step, self._asleep)

    def before_tasks(self, tasks: list[RunningTask], *, new_step: bool) -> Prepare | None:
        loop, run = self._loop, self.run
        if new_step:
            self._start_step()
        stored = self._stored()
        if new_step and stored.handled and not loop.reruns_finished_tasks:
            loop.keep_finished_handlers()
        if run.hold and run.hold.streams and not loop.is_nested:
            run.hold.tasks_added(tasks)
        for task in tasks:
            self._retries.prepare(task, stored)
        if not (answers := run.answers):
            return None
        due = answers.due(()) if new_step and not loop.is_nested else []
        copies = self._copies()
        for task in tasks:
            if task.id in self._asleep:
                task.sleep(self._asleep[task.id])
            elif task.will_run:
                due += self._hand_answers(answers, task, copies)
        return (lambda: self._queue.put(answers.puts(due))) if due else None

    def on_task_end(self, task: str, writes: Writes, keep: Callable[[str, Writes], None]) -> None:
        run = self.run
        if task == lg.NULL_TASK_ID and self._ours:
            writes = [write for write in writes if write[0] != lg.RESUME]
        if not writes:
            return
        self._unwritten.discard(task)
        if writes[0][0] == lg.INTERRUPT and task not in self._asleep:
            writes = self._asked(task, writes)
            stack = call_stack(self._stack, self._loop.task_config(task))
            if attempts := self._retries.question_asked(stack):
                self._queue.add(None, Around(attempts))
        elif writes[-1][0] == lg.ERROR:
            self._failed.add(task)
            cancelled = isinstance(writes[-1][1], asyncio.CancelledError)
            run.a_task_has_failed |= not (cancelled or self._loop.is_call(task))
        if run.answers and task in self._tasks:
            run.answers.task_ended(self._tasks[task].stack, writes)
        if not (run.hold and run.hold.streams):
            return keep(task, writes)
        if asks := writes[0][0] == lg.INTERRUPT:
            run.announce(as_questions(writes[0][1]))  # a stream may show them before the store does
        keep(task, writes)
        if not self._loop.is_nested:
            run.hold.task_ended(task, pauses=asks and not self._loop.is_call(task))

    def on_store(self, write: Batch | NewCheckpoint) -> object:
        if isinstance(write, NewCheckpoint):
            self._saw_checkpoint = True
            if not self._untracked.idle:
                write = write._replace(checkpoint=self._untracked.checkpoint(write.checkpoint))
            answers = self.run.answers
            around = answers.around_checkpoint(self._stack) if answers else None
            return self._queue.add(write, around)

        writes, task, now = write.writes, write.task, self._loop.checkpoint["id"]
        if task in self._unwritten and write.config[lg.CONF]["checkpoint_id"] == now:
            return None  # before 1.2.16, durability="exit" stores again all that it loaded
        around, awaits_correction = None, False
        if answers := self.run.answers:
            asked = as_questions(writes[0][1]) if writes and writes[0][0] == lg.INTERRUPT else ()
            # One that awaits a correction is listed again, but has not been asked again.
            anew = [question for question in asked if id_of(question) not in self.run.awaiting]
            known, awaits_correction = self._tasks.get(task), len(anew) < len(asked)
            around = answers.around_writes(
                known.stack if known else self._stack, anew if known else ()
            )
        if not self._untracked.idle:
            writes = self._untracked.batch(writes, task)
        if now == self._loaded or answers or self._failed:
            writes = amend(
                writes,
                task,
                self._stored(),
                self.run.words.reload,
                recorded=self._ours,
                awaits_correction=awaits_correction,
                failed_before=task in self._failed,
            )
        if writes is not write.writes:
            write = write._replace(writes=writes)
        if not (writes or around):
            return None
        return self._queue.add(write if writes else None, around)

    def on_end(self, how: End) -> None:
        loop, answers = self._loop, self.run.answers
        moved = loop.checkpoint["id"] != self._loaded
        if loop.is_nested:
            if how in ("finished", "breakpoint"):
                self._stop_if_lost(self._stack)
            self.run.subgraph_at_breakpoint |= how == "breakpoint"
            if how == "finished" and self._existed:
                # Otherwise its caller, if that runs again, would find the subgraph still paused.
                loop.store_now()
            return
        if how == "drained" and answers and not moved:
            self._queue.add(None, Around(answers.puts(answers.due(()))))
            return
        if self._past_answers and (due := self._past_answers.due(())):
            # Under durability="exit", no write has followed the end of the step that they were for.
            self._queue.add(None, Around(self._past_answers.puts(due)))
        if how == "failed" and answers and (missed := answers.run_failed()):
            self._queue.add(None, Around(answers.puts(missed)))
        if how == "out of steps":
            note = Note("out_of_steps", {})
            self._queue.add(None, Around([(loop.write_config, *dump_record(note))]))
        if answers and moved and self.run.words.match:
            answers.step_ended()
        lost = self.run.has_lost(())
        at_breakpoint = how == "breakpoint" or (how == "paused" and self.run.subgraph_at_breakpoint)
        if at_breakpoint or (lost and how != "paused"):
            last_resume = 0 if moved else self._step.last_resume
            if answers:
                self._queue.add(None, Around(answers.stopped()))
                last_resume = 0 if moved else answers.delivery.last_resume
            put = (
                loop.write_config,
                *dump_record(Breakpoint(last_resume, lost and how != "paused")),
            )
            self._queue.add(None, Around([put]))
        if lost and how != "failed":
            self.run.report_lost()
        elif answers and how != "failed":
            answers.report_untaken()

    def _stop_if_lost(self, stack: Stack) -> None:
        """Let nothing follow on a task under `stack` that finished without its answer."""
        run = self.run
        if run.answers and run.words.match and not stack:
            run.answers.step_ended()
        if run.has_lost(stack):
            run.report_lost()
            self._loop.pause(())

    def _asked(self, id: str, writes: Writes) -> Writes:
        """A task has paused. If its answers go by words, its question's id has to follow them."""
        run, step = self.run, self._stored()
        if not (run.words.match or step.carried):
            return writes
        config = self._loop.task_config(id)
        task = self._tasks.get(id) or Task(
            id, config[lg.CONF]["checkpoint_ns"], call_stack(self._stack, config), step
        )
        known = run.answers.delivery.count(task) if run.answers else 0
        for question in as_questions(writes[0][1]):
            if is_asked_in(task.ns, id_of(question), known):
                if run.answers:
                    run.answers.rename(task, question)
                    self._tasks[id] = task
                else:
                    question.id = run.words.id_for(question, task.ns)
        if len(writes) == 1 and step.given.get(id):  # a bare saver would hand those to new words
            return [*writes, (lg.RESUME, [])]
        return writes

    def _start_step(self) -> None:
        loop, run = self._loop, self.run
        later, self._stepped, self._tasks = self._stepped, True, {}
        if later and run.answers and not loop.is_nested:
            self._stop_if_lost(())
            run.answers.report_untaken()
            self._past_answers = run.answers
            run.answers = None  # they are for the step that the run resumed
        if not self._untracked.idle:
            self._untracked.step_starts()
        if not loop.stores_every_step and run.hold and run.hold.can_be_lost:
            run.hold.turn.lock.check()  # the next write may be far off

    def _hand_answers(
        self, answers: Answers, running: RunningTask, copies: tuple[RunnableConfig, ...]
    ) -> list[Entry]:
        """Returns the entries to store before the task begins."""
        stack = call_stack(self._stack, running.config)
        if not answers.delivery.concerns(stack):
            return []
        self._stop_if_lost(self._stack or stack[:1])
        task = Task(running.id, running.ns, stack, self._stored(), copies, self._pinned, self._ours)
        self._tasks[task.id] = task
        if (replies := answers.start(task, running.given, replay=self._replay)) is None:
            raise self.run.error(UNCLEAR_BARE)
        running.follow_questions(TaskAnswers(answers, task, replies), replies.in_a_row)
        if len(stack) == 1:
            running.follow_unhooked(functools.partial(_answer_unhooked, answers))
        return replies.entries

    def _copies(self) -> tuple[RunnableConfig, ...]:
        """The checkpoints that this subgraph and those above it are at."""
        return (*self._parent._copies(), self._loop.write_config) if self._parent else ()

    def _stored(self) -> Step:
        """What the store held for the loop's current step when the loop began."""
        return self._step if self._loop.checkpoint["id"] == self._loaded else NO_STEP


def _answer_unhooked(answers: Answers, call: UnhookedCall) -> Any:
    stack = call_stack(cast(GraphRun, call.graph)._stack, call.config)
    id, ns = "|".join(map(str, (stack[0], *call.place))), call.config[lg.CONF]["checkpoint_ns"]
    reply = answers.ask(Task(id, ns, stack, NO_STEP), call.position, call.question)
    if reply is None or reply.entry is None or reply.value is None:
        return None
    answers.took(reply.entry)
    return reply.value


def _has_answers(loop: Loop) -> bool:
    return any(row[1] == lg.RESUME for row in loop.rows)
