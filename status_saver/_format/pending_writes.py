"""What the pending writes of one checkpoint say about its tasks and questions.

A *step* is the set of tasks that run after a checkpoint. While the step is unfinished, the saver
holds each task's writes: its output, the question that it asked (INTERRUPT), the answers that it
has received (RESUME) and its error (ERROR). Our own records (`records.py`) are stored among them.

A saver never deletes a write, and the order in which it returns writes says nothing about time. So
the state of a task is read by these rules:

1. A task is finished if and only if it has output. RESUME alone never means finished.
2. INTERRUPT holds what the task asked last. That question is open until one of these happens:
   the task finishes; an error handler takes the task over; another task that lists the question
   finishes (a `@task` and its caller both list it); an active answer is on record; or an answer
   found the question changed, and the new question is stored.
3. A task with an ERROR has failed, unless it has finished. When a failed task asks again, we store
   None over its error, so None beside an INTERRUPT is no failure. None alone is a failure, because
   some serializers load every exception as None.
4. If a node raised on its answer, the question is not open. It is *correctable*: clients still see
   it, and a different answer replaces the first.

For example, `pay` and `mail` both asked. Then `pay` was answered "ten" and raised, and `mail` was
answered "yes" and finished:

    pay     INTERRUPT  "How much?"         mail    INTERRUPT  "Send it?"
    pay     ERROR      ValueError(...)     mail    RESUME     ["yes"]
    record  "ten" for pay, live            mail    log        ["sent"]

No question is open. `mail` is finished, `pay` has failed, and "How much?" is correctable.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.types import Interrupt

from .._names import CONTROL, ERROR, INTERRUPT, NULL_TASK_ID, RESUME, TASKS, is_question_id
from .records import (
    Abandoned,
    Answer,
    AskedTimes,
    Attempt,
    Breakpoint,
    Record,
    ToolProgress,
    Write,
    is_claim,
    is_record,
    load_record,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStatus:
    """One task of a step, as its stored writes show it."""

    output: tuple[tuple[str, Any], ...] = ()
    """The task's `(channel, value)` writes. Empty until the task finishes."""
    interrupts: tuple[Interrupt, ...] = ()
    """The questions that the task asked last, answered or not."""
    pending_interrupts: tuple[Interrupt, ...] = ()
    """The questions in `interrupts` that still wait for an answer."""
    error: BaseException | str | None = None
    """The task's last error. Savers give it back as text."""
    name: str | None = None
    """The task's node. Writes do not show it, so it is set only in `ThreadStatus.tasks`."""
    lost: tuple[str, ...] = ()
    """Untracked keys that are missing from the task's stored input or, once the task has finished,
    from the Sends that it made. Set only in `ThreadStatus.tasks`."""

    @property
    def finished(self) -> bool:
        return bool(self.output)


class ListedQuestion(NamedTuple):
    interrupt: Interrupt
    listed_by: list[str]
    """The tasks whose INTERRUPT write has the question: the task that asked, and its callers."""


class PendingWrites:
    """The pending writes of one checkpoint, sorted by meaning. A `Step` adds its tasks."""

    def __init__(self, writes: Iterable[PendingWrite] | None) -> None:
        # LangGraph's writes, by task id.
        self.output: dict[str, list[Write]] = {}  # has an entry for every task that has any write
        self.asked: dict[str, tuple[Interrupt, ...]] = {}
        self.resume_values: dict[str, list[Any]] = {}  # as of the task's last pause or its output
        self.errors: dict[str, Any] = {}
        self.handled: dict[str, str] = {}  # the node name, if an error handler took the task over
        self.command_writes: list[Write] = []  # the `update` and `goto` of callers' Commands

        # Our records.
        self.answers: dict[str, Answer] = {}  # by `Answer.key`
        self.attempts: dict[str, Attempt] = {}  # by task id
        self.tool_parts: dict[tuple[str, int], ToolProgress] = {}  # by task id and part
        self.asked_at: Mapping[str, str] = {}  # by question id; see `status.py`
        self.breakpoint: Breakpoint | None = None
        self.out_of_steps = False
        self.given_up = False
        self.was_stopped = False
        self.retrying: Collection[str] = ()  # task ids
        self.one_of_many: dict[str, str] = {}
        self.carried: dict[str, str] = {}  # see `Marker`
        self.reworded: dict[str, str] = {}
        self.abandoned: set[str] = set()

        # What follows from both.
        self.answer_to: dict[str | None, Answer] = {}  # the latest answer, by question id
        self.in_progress: list[Answer] = []  # active answers whose top-level task has work left
        self.unanswered: dict[str, tuple[Interrupt, ...]] = {}  # the open part of `asked`
        self.questions: dict[str, ListedQuestion] = {}  # everything in `asked`, by question id
        self.open: dict[str, ListedQuestion] = {}
        self.correctable: dict[str, ListedQuestion] = {}

        for task, channel, value in writes or ():
            self._add_write(str(task), channel, value)
        for task in self.abandoned:
            for by_task in (self.output, self.asked, self.resume_values, self.errors, self.handled):
                by_task.pop(task, None)
        if self.asked or self.answers:
            self._find_open_questions()
            self._find_correctable_questions()

    # Tasks

    def finished(self, task: str | None) -> bool:
        return bool(self.output.get(task or ""))

    def will_not_rerun(self, task: str | None) -> bool:
        return self.finished(task) or task in self.handled or task in self.abandoned

    def waiting(self, task: str | None) -> bool:
        return task in self.unanswered

    def failed(self, task: str) -> bool:
        if task not in self.errors or self.will_not_rerun(task):
            return False
        error_was_cleared = self.errors[task] is None and task in self.asked
        return not error_was_cleared

    @property
    def any_failed(self) -> bool:
        return any(map(self.failed, self.errors))

    def was_cancelled(self, task: str) -> bool:
        """Whether the task's error is only asyncio's CancelledError."""
        error = self.errors.get(task)
        text = error if isinstance(error, str) else repr(error)
        return text.startswith("CancelledError(")

    def recovered(self, task: str) -> bool:
        """Whether the task has succeeded, so that any stored error is from an earlier run."""
        return self.finished(task) and task not in self.handled

    def status(self, task: str, name: str | None = None, lost: tuple[str, ...] = ()) -> TaskStatus:
        return TaskStatus(
            output=tuple(self.output.get(task, ())),
            interrupts=self.asked.get(task, ()),
            pending_interrupts=self.unanswered.get(task, ()),
            error=self.errors.get(task),
            name=name,
            lost=lost,
        )

    @property
    def all_output(self) -> list[Write]:
        return [write for output in self.output.values() for write in output]

    @functools.cached_property
    def tool_progress(self) -> dict[str, ToolProgress]:
        """By task id."""
        whole: dict[str, ToolProgress] = {}
        for (task, _), part in sorted(self.tool_parts.items()):
            whole[task] = whole[task].with_part(part) if task in whole else part._replace(part=0)
        return whole

    def changed_parts(self, progress: ToolProgress) -> list[ToolProgress]:
        """The first comes last, because it has all the calls if 0.4.0 stored it."""

        def is_stored(part: ToolProgress) -> bool:
            old = self.tool_parts.get((part.task, part.part))
            if old is None or old.results.keys() != part.results.keys():
                return False
            return (old.askers, old.numbers) == (part.askers, part.numbers)

        return [part for part in reversed(progress.in_parts()) if not is_stored(part)]

    # Questions

    def listed(self, task: str) -> tuple[Interrupt, ...]:
        """The questions that clients are shown for a task: the open and the correctable ones."""
        correctable = (q.interrupt for q in self.correctable.values() if task in q.listed_by)
        return *self.unanswered.get(task, ()), *correctable

    def open_among(self, tasks: Collection[str]) -> dict[str, ListedQuestion]:
        """The open questions that can still be answered, given the ids of the step's `tasks`.

        `Command(goto=Send(...))` replaces the step's Sends. A replaced Send leaves its question in
        the store, but there is no task left to receive an answer.
        """
        if all(channel != TASKS for channel, _ in self.command_writes):
            return self.open
        return {
            id: question
            for id, question in self.open.items()
            if any(task in tasks for task in question.listed_by)
        }

    def has_paused(self, tasks: Collection[str]) -> bool:
        """Whether a question is open, and each of the step's `tasks` has finished or waits."""
        return bool(self.open) and all(self.will_not_rerun(id) or self.waiting(id) for id in tasks)

    def has_unknown_caller(self, question_id: str, node_tasks: Collection[str]) -> bool:
        """Whether only a `@task` lists the question. `node_tasks` are the step's other tasks.

        A node that waits for two parallel `@task`s pauses with the first question alone. Nothing in
        the store connects the second question to that node.
        """
        return not any(task in node_tasks for task in self.questions[question_id].listed_by)

    @functools.cached_property
    def used_ids(self) -> set[str | None]:
        """Every question id that a record mentions."""
        previous = (old.id for answer in self.answers.values() for old in answer.previous)
        return {*self.answer_to, *self.reworded, *previous}

    # Answers

    def task_is_past(self, answer: Answer) -> bool:
        """Whether the answer's task has received it, and has since finished or asked again."""
        return len(self.resume_values.get(answer.task or "", ())) > answer.position

    def top_level_task_is_past(self, answer: Answer) -> bool:
        return answer.task == answer.root_task and self.task_is_past(answer)

    def can_correct(self, answer: Answer) -> bool:
        """Whether no stored work depends on the answer."""
        is_built_upon = self.task_is_past(answer) or self.will_not_rerun(answer.task)
        return answer.state == "live" and not is_built_upon

    @property
    def answers_at_work(self) -> list[Answer]:
        """The answers whose work a run of this step would continue.

        A subgraph has paid 10, and then failed on 9000. Both answers are `in_progress`, but only
        the second has work left.
        """
        by_task: dict[str, list[Answer]] = {}
        for answer in self.in_progress:
            task = answer.root_task or ""
            if self.failed(task) or not self.waiting(task):
                by_task.setdefault(task, []).append(answer)
        return [
            answer
            for answers in by_task.values()
            for answer in list(filter(self.can_correct, answers)) or latest_resume(answers)
        ]

    @property
    def last_resume(self) -> int:
        """The highest `resume_no` among the answers that were delivered, or 0."""
        return max((answer.last_delivery for answer in self.answers.values()), default=0)

    @property
    def next_resume(self) -> int:
        return 1 + max((answer.resume_no for answer in self.answers.values()), default=0)

    @property
    def at_breakpoint(self) -> bool:
        """Whether a run stopped here at a breakpoint, and no answer has been accepted since."""
        stop = self.breakpoint
        if stop is None or stop.resume_no != self.last_resume:
            return False
        return not any(answer.resume_no > stop.resume_no for answer in self.in_progress)

    # Reading the writes

    def _add_write(self, task: str, channel: str, value: Any) -> None:
        if task == NULL_TASK_ID:
            self.command_writes.append((channel, value))
            return
        if is_record(channel, value):
            self._add_record(load_record(value))
            return
        if is_claim(channel, value):
            return
        output = self.output.setdefault(task, [])
        if channel not in CONTROL:
            output.append((channel, value))
        elif channel == INTERRUPT:
            self.asked[task] = as_questions(value)
        elif channel == RESUME:
            self.resume_values[task] = list(value) if isinstance(value, list) else [value]
        elif channel == ERROR:
            self.errors[task] = value
        else:
            self.handled[task] = value

    def _add_record(self, record: Record) -> None:
        if isinstance(record, Answer):
            self.answers[record.key] = record
        elif isinstance(record, Breakpoint):
            self.breakpoint = record
        elif isinstance(record, Attempt):
            self.attempts[record.task] = record
        elif isinstance(record, ToolProgress):
            self.tool_parts[record.task, record.part] = record
        elif isinstance(record, AskedTimes):
            self.asked_at = record.by_id
        elif isinstance(record, Abandoned):
            self.abandoned.update(record.tasks)
        elif record.kind == "carried":
            self.carried.update(record.tasks)
        elif record.kind == "reworded":
            self.reworded.update(record.tasks)
        elif record.kind == "out_of_steps":
            self.out_of_steps = True
        elif record.kind == "given_up":
            self.given_up = True
        elif record.kind == "stopped":
            self.was_stopped = True
        elif record.kind == "retrying":
            self.retrying = record.tasks
        elif record.kind == "one_of_many":
            self.one_of_many.update(record.tasks)

    def _find_open_questions(self) -> None:
        """Rule 2."""
        for answer in sorted(self.answers.values(), key=lambda answer: answer.resume_no):
            self.answer_to[answer.id] = answer
        self.questions = _by_question_id(self.asked)
        closed = self._closed_ids()
        for task, questions in self.asked.items():
            if closed and not closed.isdisjoint(map(id_of, questions)):
                questions = tuple(q for q in questions if id_of(q) not in closed)
            if questions and not self.will_not_rerun(task):
                self.unanswered[task] = questions
        all_are_open = not closed and len(self.unanswered) == len(self.asked)
        self.open = self.questions if all_are_open else _by_question_id(self.unanswered)

    def _closed_ids(self) -> set[str | None]:
        closed: set[str | None] = set()
        for task in filter(self.will_not_rerun, self.asked):
            closed.update(filter(is_question_id, map(id_of, self.asked[task])))
        for answer in self.answers.values():
            is_dropped = answer.state == "unused" or self._question_was_replaced(answer)
            if is_dropped or self._closes_its_question(answer):
                closed.add(answer.id)
        return closed

    def _question_was_replaced(self, answer: Answer) -> bool:
        """Whether the answer found its question changed, and the new question is stored.

        A `@task` and its caller each store "Pay 9000?" in the place of "Pay 10?". If the worker
        dies between the two writes, one task still lists "Pay 10?", which nothing asks any more.
        """
        if answer.state != "held":
            return False
        stored = (self.asked[id] for id in (answer.task, answer.root_task) if id in self.asked)
        return any(answer.id not in set(map(id_of, questions)) for questions in stored)

    def _closes_its_question(self, answer: Answer) -> bool:
        # Unwrapped before 1.2.20, a task's next question has the same id, and must count as open.
        return bool(answer.id) and answer.is_active and not self.top_level_task_is_past(answer)

    def _find_correctable_questions(self) -> None:
        """Rule 4."""
        self.in_progress = [
            answer
            for answer in self.answers.values()
            if self._closes_its_question(answer) and not self.will_not_rerun(answer.root_task)
        ]
        if not self.errors:
            return
        for answer in filter(self.can_correct, self.in_progress):
            question = self._question_of(answer)
            # A caller that caught the failure of its `@task`, and went on, has not failed itself.
            if question and question.listed_by and all(map(self.failed, question.listed_by)):
                self.correctable[question.interrupt.id] = question

    def _question_of(self, answer: Answer) -> ListedQuestion | None:
        id = answer.id or ""
        if id in self.questions or not answer.question:
            return self.questions.get(id)
        # The answer came before the question was ever stored, for instance after an edit.
        tasks = dict.fromkeys([answer.root_task, answer.task])
        listed_by = [task for task in tasks if task and task in self.output]
        return ListedQuestion(Interrupt(answer.question[0], id), listed_by)


NO_WRITES_YET = PendingWrites(None)


def latest_resume(answers: Collection[Answer]) -> list[Answer]:
    """Those of the answers that the last of their resumes brought."""
    last = max((answer.resume_no for answer in answers), default=0)
    return [answer for answer in answers if answer.resume_no == last]


def read_task_statuses(pending_writes: Iterable[PendingWrite] | None) -> dict[str, TaskStatus]:
    """The status of each task that has writes in a `CheckpointTuple.pending_writes`, by task id."""
    step = PendingWrites(pending_writes)
    return {task: step.status(task) for task in step.output}


def abandoned_by_leaving(saved: CheckpointTuple) -> Abandoned | None:
    """The record for a checkpoint that follows `saved` without finishing its step, if any."""
    if saved.parent_config:
        return None  # a saver that keeps history also keeps each checkpoint's writes apart
    step = PendingWrites(saved.pending_writes)
    tasks = sorted(task for task in step.output if not step.finished(task))
    return Abandoned(tasks) if tasks else None


def ids_mentioned_in(writes: Iterable[PendingWrite]) -> set[str | None]:
    """The id of every question that the writes ask or have a record about."""
    step = PendingWrites(writes)
    return {*step.questions, *step.used_ids}


def as_questions(value: Any) -> tuple[Interrupt, ...]:
    """The value of an INTERRUPT write, which old releases may store as a single question."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def id_of(question: object) -> str:
    """A question's id. Apps can write anything to the INTERRUPT channel, so there may be none."""
    return getattr(question, "id", "")


def _by_question_id(by_task: dict[str, tuple[Interrupt, ...]]) -> dict[str, ListedQuestion]:
    by_id: dict[str, ListedQuestion] = {}
    for task, questions in by_task.items():
        for question in questions:
            id = id_of(question)
            if id in by_id:
                by_id[id].listed_by.append(task)
            else:
                by_id[id] = ListedQuestion(question, [task])
    return by_id
