"""The one owner of a run's answers.

The pure classes `Delivery` and `AnswerStates` make the decisions. `RunAnswers` puts a mutex around
them, because a run's tasks start and end on many threads, and turns changed records into writes.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._langgraph.hooks import Writes
from .._langgraph.tasks import RunningTask
from .._resume.acceptance import Accepted
from .._resume.answer_states import AnswerStates
from .._resume.delivery import Delivery, Task
from .._resume.matching import QuestionMatcher
from .._resume.task_answers import Reply, TaskAncestry, TaskAnswers, TrackedAnswer
from .._store.answer_log import AnswerRecord, as_record
from .._store.pending_writes import NO_WRITES_YET, PendingWrites, as_questions, id_of
from .._store.put_writes import how_task_ended
from .._store.records import Marker
from .last_answer import set_last_answer, without_record
from .write_queue import ExtraWrites, RecordWrite, record_write

logger = logging.getLogger("status_saver")

_KEYS_SHOWN = 10


class RunAnswers:
    """Answers belong to the top-level step that the run resumes.

    `open` is called as that step starts, and `close` when it has ended. Outside that time, and in a
    run that has no answers, the methods do nothing.
    """

    def __init__(self, matcher: QuestionMatcher, thread_id: str) -> None:
        self._matcher = matcher
        self._thread_id = thread_id
        self._mutex = threading.Lock()
        self.is_open = False
        self._states = AnswerStates(NO_WRITES_YET)
        self._delivery = Delivery(self._states, matcher)
        self._config: RunnableConfig = {}  # of the top-level checkpoint, whose records count
        self._markers: dict[str, Marker] = {}  # to store before a task's new question, by task id

    def open(self, step: PendingWrites, accepted: Accepted, config: RunnableConfig) -> None:
        self._states = AnswerStates(step, accepted.answers, accepted.resent)
        self._delivery = Delivery(self._states, self._matcher)
        self._config = config
        self.is_open = True

    def close(self) -> None:
        self.log_unconsumed()
        self.is_open = False

    def log_unconsumed(self) -> None:
        for id in self._states.not_consumed() if self.is_open else ():
            logger.warning(
                "Thread %r: the answer to %s was not used, because its task did not ask that "
                "question again.",
                self._thread_id,
                id,
            )

    # Facts

    def has(self, question_id: str) -> bool:
        return question_id in self._states.by_id

    def concerns(self, ancestry: TaskAncestry) -> bool:
        """Whether the task at `ancestry` could receive an answer, or settle one."""
        return self.is_open and self._states.concerns(ancestry)

    def has_answers_under(self, task: str) -> bool:
        return self.is_open and self._states.has_answers_under(task)

    def any_never_consumed(self, ancestry: TaskAncestry) -> bool:
        return self.is_open and bool(self._states.never_consumed(ancestry))

    def resume_no_under(self, question_id: str) -> int:
        """If a task has got an answer under this id: the answer's `resume_no`. Otherwise 0."""
        reused = self._states.asked_again([Interrupt(None, question_id)]) if self.is_open else []
        return reused[0].record.resume_no if reused else 0

    @property
    def last_resume(self) -> int:
        return self._states.last_resume

    # Tasks start and ask

    def enter_subgraph(self, step: PendingWrites) -> list[str]:
        with self._mutex:
            return self._delivery.enter_subgraph(step) if self.is_open else []

    def give_to(
        self, running: RunningTask, task: Task, *, replay: bool
    ) -> list[TrackedAnswer] | None:
        """Prepare a task that is about to start.

        Returns its answers, or None if one is ambiguous.
        """
        with self._mutex:
            answers = self._delivery.start(task, running.resume_values, replay=replay)
        if answers is None:
            return None
        running.listen_to_questions(_QuestionListener(self, task, answers), answers.certain_calls)
        return answers.tracked

    def ask(self, task: Task, position: int, question: Any) -> Reply | None:
        with self._mutex:
            reply = self._delivery.ask(task, position, question)
        if reply and reply.tracked and not reply.shown:
            self._warn_if_changed(reply.tracked, question)
        return reply

    def consumed(self, task: Task, position: int, reply: Reply) -> None:
        """A call of `interrupt()` is returning `reply`."""
        if reply.tracked:
            with self._mutex:
                self._states.consumed(reply.tracked)
        set_last_answer(task.ns, functools.partial(self._record_of, task, position, reply))

    def delivered_by_langgraph(self, task: Task, position: int, answer: Any) -> None:
        """`interrupt()` is returning an answer from the task's RESUME write."""
        self.consumed(task, position, Reply(answer))

    def most_answers(self, task: Task) -> int:
        return self._delivery.most_answers(task) if self.is_open else 0

    def set_id(self, task: Task, question: Interrupt) -> None:
        """Give the question at which a task has just paused the id that suits its value."""
        if not self.is_open:
            question.id = self._matcher.id_for(question, task.ns)
            return
        with self._mutex:
            question.id, replaced = self._delivery.id_for(task, question)
            passed_over = self._delivery.passed_over(task)
        if replaced:
            self._markers[task.id] = Marker("reworded", {replaced.id: task.id})
        if shown := replaced or passed_over:
            self._warn_of_change(
                shown,
                question.value,
                "and is asked anew. If that part is fresh each time, as a uuid or a time is, pass "
                "match_questions a function that leaves it out",
            )

    # Tasks and the run end

    def task_ended(self, ancestry: TaskAncestry, writes: Writes) -> None:
        how = how_task_ended(writes)
        with self._mutex:
            if how == "paused":
                self._delivery.paused(ancestry, list(map(id_of, as_questions(writes[0][1]))))
            elif how == "finished":
                self._delivery.finished(ancestry)
            else:
                self._delivery.failed(ancestry)

    def node_returned(self, ancestry: TaskAncestry) -> None:
        """The node's side effects have happened, though its output is lost.

        Its answers are final.
        """
        with self._mutex:
            self._states.work_stored(ancestry)

    def step_ended(self) -> None:
        """Under `match_questions`, an answer that no task has asked for by now is lost."""
        if self.is_open and self._matcher.is_on:
            with self._mutex:
                self._states.step_ended()

    def reached_breakpoint(self) -> None:
        if self.is_open:
            with self._mutex:
                self._states.reached_breakpoint()

    def run_failed(self) -> list[TrackedAnswer]:
        with self._mutex:
            return self._states.run_failed() if self.is_open else []

    # Storing records

    def around_writes(
        self, ancestry: TaskAncestry, asked: Collection[Interrupt]
    ) -> ExtraWrites | None:
        """The records to store around the writes of a task, which has just `asked` or has not."""
        before = self.unsaved(ancestry)
        marker = self._markers.pop(ancestry[-1], None) if ancestry else None
        spent = self._states.asked_again(asked) if len(ancestry) == 1 else []
        if not (before or marker or spent):
            return None
        markers = [record_write(self._config, marker)] if marker else []
        return ExtraWrites(itertools.chain(markers, self.writes_for(before)), self._spend(spent))

    def around_checkpoint(self, ancestry: TaskAncestry) -> ExtraWrites | None:
        """The records to store before a checkpoint of the graph that runs at `ancestry`."""
        with self._mutex:
            self._states.work_stored(ancestry)
        before = self.unsaved(ancestry)
        return ExtraWrites(self.writes_for(before)) if before else None

    def unsaved(self, ancestry: TaskAncestry = ()) -> list[TrackedAnswer]:
        """The answers to store before a write at `ancestry`. By default, all that have changed."""
        if not self._states.unsaved:
            return []  # the usual case; a thousand threads should not queue for the mutex
        with self._mutex:
            return self._states.must_save_before(ancestry)

    def writes_for(self, answers: Iterable[TrackedAnswer]) -> Iterator[RecordWrite]:
        """The writes that store `answers`. Make each write before asking for the next.

        Two graphs may store the same answer at once, and the older state may arrive last. So
        whoever finds that the answer has changed during its write stores the answer again.
        """
        for answer in answers:
            while answer in self._states.unsaved:
                record = answer.record
                answer.was_written = True
                for config in (self._config, *answer.copies):
                    yield record_write(config, record)
                with self._mutex:
                    self._states.saved(answer, record)

    def _spend(self, answers: Iterable[TrackedAnswer]) -> Iterator[RecordWrite]:
        for answer in answers:
            with self._mutex:
                self._states.spend(answer)
            yield from self.writes_for([answer])

    def _record_of(self, task: Task, position: int, reply: Reply) -> AnswerRecord:
        with self._mutex:
            keyed = self._delivery.find_answer(self._thread_id, task, position, reply)
        if keyed is None:
            return without_record(self._thread_id, task.ns, position, reply.value)
        return dataclasses.replace(as_record(keyed), answer=reply.value, outcome="used")

    def _warn_if_changed(self, answer: TrackedAnswer, question: Any) -> None:
        record = answer.record
        if not (record.question and record.id):
            return
        shown = Interrupt(record.question[0], record.id)
        if not self._matcher.matches(shown, question):
            self._warn_of_change(
                shown,
                question,
                "and has been given the answer all the same. Pass match_questions=True to have "
                "such a question asked again",
            )

    def _warn_of_change(self, shown: Interrupt, question: Any, consequence: str) -> None:
        keys = self._matcher.changed_keys(shown, question)
        logger.warning(
            "Thread %r: question %s has changed since it was shown%s, %s.",
            self._thread_id,
            shown.id,
            f" (under {', '.join(keys[:_KEYS_SHOWN])})" if keys else "",
            consequence,
        )


class _QuestionListener:
    """Receives one task's calls of `interrupt()`."""

    def __init__(self, owner: RunAnswers, task: Task, answers: TaskAnswers) -> None:
        self._owner = owner
        self._task = task
        self._answers = answers

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        reply = None if self._answers.by_value else self._answers.by_position.get(position)
        # An old answer with no record needs no bookkeeping, and a loop may replay hundreds of them.
        if reply is None or reply.tracked:
            reply = self._owner.ask(self._task, position, question)
        return (reply.value,) if reply else ()

    def on_answer(self, position: int, answer: Any) -> None:
        reply = self._answers.calls.get(position) or self._answers.by_position.get(position)
        self._owner.consumed(self._task, position, reply or Reply(answer))

    def on_retry(self) -> None:
        self._answers.start_attempt()
