"""Gives a graph's tasks their answers, and hears their calls of `interrupt()`.

`Delivery` decides who gets which answer. This module connects it to the tasks that LangGraph is
about to start, and to the calls of a `ToolNode` among them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, Interrupt, PregelExecutableTask

from .. import _names as lg
from .._format.answers import AnswerRecord, as_record, key_without_record, keyed_answers
from .._format.pending_writes import NO_WRITES_YET, as_questions, id_of
from .._format.put_writes import how_task_ended
from .._format.records import RecordWrite, ToolProgress, record_write
from .._format.step import is_asked_in
from .._langgraph import agents
from .._langgraph.hooks import Writes
from .._langgraph.loop import Loop, ancestry_of
from .._langgraph.tasks import RunningTask, UnhookedAnswer, UnhookedCall
from .._langgraph.versions import unsupported
from .._resume import messages as refuse
from .._resume import reviews
from .._resume.delivery import Delivery
from .._resume.task_answers import Reply, Task, TaskAncestry, TaskAnswers, TrackedAnswer
from .get_answer import LastAnswer, current_call, last_answer
from .reviewed_calls import Reviewed, Reviews, TaskReview
from .run import Run
from .tool_calls import ToolCalls


class Answering:
    """For one graph of a run, top-level or subgraph."""

    def __init__(self, loop: Loop, run: Run, parent: Answering | None) -> None:
        self.run = run
        self.ancestry: TaskAncestry = ancestry_of(loop.config, parent.ancestry) if parent else ()
        # A subgraph that a node resumes with a Command of its own gets that answer from LangGraph.
        has_own_answer = isinstance(loop.input, Command) and loop.input.resume is not None
        self.we_deliver: bool = not loop.is_nested or bool(
            parent and parent.we_deliver and not has_own_answer
        )
        # False in time travel, which asks answered questions again.
        self.replays_answers: bool = parent.replays_answers if parent else True
        self.pinned = loop.pinned
        self.stored_step = NO_WRITES_YET  # what earlier runs stored for the current step
        self.skipped: Mapping[str, Sequence[Interrupt]] = {}
        self.tasks: dict[str, Task] = {}  # the tasks of the current step that concern an answer
        self.tool_calls: dict[str, ToolCalls] = {}  # by task id, for the current step
        self._loop = loop
        self._parent = parent
        self._tool_nodes = loop.tool_nodes
        self._reviews: Reviews | None = None  # set in a resume of an agent

    def look_for_reviews(self) -> None:
        """Call this as a resume starts."""
        if self._tool_nodes and self.run.first.request.resumes:
            root_task = self.ancestry[0] if self.ancestry else None
            message = reviews.last_from_model(self._loop.read("messages"))
            self._reviews = Reviews(self.run.thread_id, self.run.answers_so_far, root_task, message)

    def prepare(self, tasks: list[PregelExecutableTask], *, new_step: bool) -> list[TrackedAnswer]:
        """Returns the answers whose records must be stored before these tasks start."""
        if new_step:
            self.tasks = {}
            self.tool_calls = {}
        for task in tasks:
            if task.name in self._tool_nodes and not (task.writes or self._loop.is_call(task.id)):
                self._prepare_tool_calls(RunningTask(task))
        if not (self.stored_step.asked or self.run.delivery.is_resumed_step):
            return []
        return self._prepare_answers(map(RunningTask, tasks), new_step=new_step)

    def ancestry_of(self, task: str) -> TaskAncestry:
        """That of the graph itself, for a task that no answer concerns."""
        return self.tasks[task].ancestry if task in self.tasks else self.ancestry

    def give_ids(self, id: str, ancestry: TaskAncestry, questions: Sequence[Interrupt]) -> None:
        """Answers go by the question's value, so a changed question needs a new id."""
        ns = self._loop.task_config(id)[lg.CONF]["checkpoint_ns"]
        task = self.tasks.get(id) or Task(id, ns, ancestry, self.stored_step)
        for question in questions if self.we_deliver else ():
            if is_asked_in(ns, id_of(question), self._loop.calls_answered(id)):
                question.id = self.run.delivery.id_for(task, question)

    def tool_progress(
        self, task: str, writes: Writes, scrub: Callable[[Any], Any]
    ) -> list[RecordWrite]:
        calls = self.tool_calls.pop(task, None)
        if calls is None or (how := how_task_ended(writes)) == "finished":
            return []
        progress = calls.progress(as_questions(writes[0][1]) if how == "paused" else ())
        if progress is None:
            return []
        results = {key: scrub(r) for key, r in progress.results.items()}
        parts = self.stored_step.changed_parts(progress._replace(results=results))
        return [record_write(self._loop.write_config, part) for part in parts]

    def stop_if_an_answer_is_lost(self, ancestry: TaskAncestry) -> None:
        """Stop if a task under `ancestry` has finished without asking for its answer."""
        if self.run.delivery.has_lost_an_answer(ancestry):
            self.run.report_lost_answer()
            self._loop.pause(())

    def _prepare_answers(
        self, tasks: Iterable[RunningTask], *, new_step: bool
    ) -> list[TrackedAnswer]:
        """Give each task its answers, or skip it. Returns the answers to store first."""
        to_store = self.run.delivery.unsaved() if new_step and not self._loop.is_nested else []
        copies = self._subgraph_configs()
        for task in tasks:
            if task.id in self.skipped:
                task.skip(self.skipped[task.id])
            elif task.will_run:
                to_store += self._give_answers(task, copies)
        return to_store

    def _prepare_tool_calls(self, task: RunningTask) -> None:
        node = self._tool_nodes[task.name]
        step = self.stored_step
        if not agents.can_take_over(node):
            if task.id in step.asked and agents.count_calls(node, task.input) > 1:
                raise unsupported(
                    "has a ToolNode whose finished calls would run again",
                    " Or route with one Send for each tool call.",
                )
            return
        stored = None if step.finished(task.id) else step.tool_progress.get(task.id)
        progress = stored or ToolProgress(task.id, agents.messages_key(node))
        calls = ToolCalls(task, progress, self.run, functools.partial(self._review_of, task))
        self.tool_calls[task.id] = calls
        task.replace_node(lambda node: agents.with_runner(node, calls))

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
        calls = self.tool_calls.get(task.id)
        if not (calls or agents.middleware_in(node)):
            return None
        delivery = self.run.delivery
        records = [r for r in delivery.records_for(task) if any(map(reviews.is_review, r.question))]
        stored = [q for q in task.stored_questions if reviews.is_review(getattr(q, "value", None))]
        if not (records or (stored and self.run.keeps_all_reviews)):
            return None
        answered = [Interrupt(record.question[0], record.id or "") for record in records]
        review = TaskReview([*stored, *answered], records)
        if calls:
            if not agents.passes_calls_on(self._tool_nodes[running.name]):
                raise unsupported("has a ToolNode in which a rejected call could run")
            calls.review = review
        elif questions := review.batched_questions:
            message = reviews.last_from_model(self._loop.read("messages"))
            delivery.note_message(records, message.id if message else None)
            running.replace_node(
                lambda node: agents.with_questions_kept(node, questions, review.pop_has_asked)
            )
        return review

    def _give_answers(
        self, running: RunningTask, copies: tuple[RunnableConfig, ...]
    ) -> list[TrackedAnswer]:
        """Returns the task's answers, whose records must be stored before the task starts."""
        ancestry = ancestry_of(running.config, self.ancestry)
        delivery = self.run.delivery
        may_get_an_answer = delivery.concerns(ancestry)
        if not (may_get_an_answer or running.id in self.stored_step.asked):
            return []
        self.stop_if_an_answer_is_lost(self.ancestry or ancestry[:1])
        task = Task(
            running.id,
            running.ns,
            ancestry,
            self.stored_step,
            copies,
            self.pinned,
            self.we_deliver,
        )
        self.tasks[task.id] = task
        answers = delivery.start(task, running.resume_values, replay=self.replays_answers)
        if answers is None:
            raise self.run.error(refuse.AMBIGUOUS_AFTER_UNWRAPPED_FAILURE)
        if calls := self.tool_calls.get(task.id):
            calls.answers = answers
            answers.askers = calls.askers
        elif task.id in self.stored_step.one_of_many.values() and self.run.options.protect_answers:
            raise self.run.error(refuse.CALLS_WOULD_REPEAT)
        review = self._keep_under_review(running, task)
        running.listen_to_questions(TaskListener(delivery, task, answers, review))
        if may_get_an_answer and len(ancestry) == 1:
            running.listen_to_unhooked_calls(self._answer_unhooked_call)
        return [reply.tracked for reply in answers.replies if reply.tracked]

    def _answer_unhooked_call(self, call: UnhookedCall) -> UnhookedAnswer | None:
        ancestry = ancestry_of(call.config, cast(Any, call.listener).answering.ancestry)
        id = "|".join(map(str, (ancestry[0], *call.location)))
        task = Task(id, call.config[lg.CONF]["checkpoint_ns"], ancestry, NO_WRITES_YET)
        delivery = self.run.delivery
        reply = delivery.ask(task, call.position, call.question)
        if reply is None or reply.tracked is None or reply.value is None:
            return None
        on_answer = functools.partial(answer_is_returned, delivery, task, call.position, reply)
        return UnhookedAnswer(reply.value, on_answer)

    def _subgraph_configs(self) -> tuple[RunnableConfig, ...]:
        """The current checkpoints of this subgraph and of the subgraphs that contain it."""
        if self._parent is None:
            return ()
        return *self._parent._subgraph_configs(), self._loop.write_config


class TaskListener:
    """Receives one task's calls of `interrupt()`. See `_langgraph/tasks.py`."""

    def __init__(
        self, delivery: Delivery, task: Task, answers: TaskAnswers, review: TaskReview | None
    ) -> None:
        self._review = review
        self._delivery = delivery
        self._task = task
        self._answers = answers

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        if self._review:
            self._review.on_ask(question)
        reply = self._delivery.ask(self._task, position, question, current_call.get())
        return (reply.value,) if reply else ()

    def on_answer(self, position: int, answer: Any) -> bool:
        repeat = self._answers.repeats.get(position)
        reply = repeat or self._answers.calls.get(position)
        if reply is None:  # LangGraph delivered the answer: a node has resumed its own subgraph
            reply = Reply(answer, position)
            self._answers.add(position, reply)
        answer_is_returned(self._delivery, self._task, position, reply)
        return repeat is None

    def on_retry(self) -> None:
        self._answers.start_attempt()


def answer_is_returned(delivery: Delivery, task: Task, position: int, reply: Reply) -> None:
    """Call this from within `interrupt()`, so that the variable is set in the caller's context."""
    if reply.tracked:
        delivery.consumed(reply.tracked)
    last_answer.set(LastAnswer(task.ns, functools.partial(_record_of, task.ns, position, reply)))


def _record_of(ns: str, position: int, reply: Reply, thread_id: str) -> AnswerRecord:
    source = (reply.tracked.record,) * 2 if reply.tracked else reply.source
    if source is None:  # the answer was not accepted through a `StatusSaver`
        key = key_without_record(thread_id, ns, position)
        return AnswerRecord(
            id=None, question=None, answer=reply.value, by=None, at=None, outcome="used", key=key
        )
    record, entry = source
    keyed = next(keyed for keyed in keyed_answers(thread_id, record) if keyed.answer is entry)
    return dataclasses.replace(as_record(keyed), answer=reply.value, outcome="used")
