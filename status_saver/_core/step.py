"""What the rows of one checkpoint mean.

The order of rows says nothing about time, so these rules never rest on it:

1. A task is finished if and only if it has output. RESUME alone never means finished.
2. Its INTERRUPT is what it last asked. A question is open until its task finishes, an error
   handler takes the task over, another task that lists it finishes (a `@task` and its caller
   both list it), or an answer's record stands for it.
3. A task with an ERROR has failed, unless it has finished, or the value is None and it has an
   INTERRUPT: asking again stores None over an error. Some serializers load any error as None.
4. A question whose node raised on its answer is not open, but it is listed for as long as the
   answer can be corrected.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.types import Interrupt

from .._langgraph.names import (
    CONF,
    CONTROL,
    ERROR,
    INTERRUPT,
    NULL_TASK_ID,
    RESUME,
    TASKS,
    handler_ids,
    is_question_id,
)
from .codec import Answer, Attempt, Note, Write, is_record, load_record

# Before 1.2.20 a task's questions share an id. The last resume that answered it tells them apart.
Version = tuple[str, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStatus:
    """One task of a step, as its stored writes show it."""

    output: tuple[tuple[str, Any], ...] = ()
    """Its `(channel, value)` writes. Empty until it finishes."""
    interrupts: tuple[Interrupt, ...] = ()
    """What it last asked, answered or not."""
    pending_interrupts: tuple[Interrupt, ...] = ()
    """Those of `interrupts` that wait for an answer."""
    error: BaseException | str | None = None
    """Its last error. Savers give it back as text."""
    name: str | None = None
    """Its node. Writes do not tell, so only `ThreadStatus.tasks` has it."""
    lost: tuple[str, ...] = ()
    """Untracked keys missing from its stored input or, once it has finished, from the Sends that
    it made. Only in `ThreadStatus.tasks`."""

    @property
    def finished(self) -> bool:
        return bool(self.output)


class Question(NamedTuple):
    interrupt: Interrupt
    listed_by: list[str]  # the task that asked, and its callers


class Step:
    """The writes of one checkpoint, sorted by meaning."""

    def __init__(self, rows: Iterable[PendingWrite] | None) -> None:
        self.output: dict[str, list[Write]] = {}  # has every task that has a row
        self.asked: dict[str, tuple[Interrupt, ...]] = {}
        self.pending: dict[str, tuple[Interrupt, ...]] = {}  # the open ones of `asked`
        self.errors: dict[str, Any] = {}
        self.given: dict[str, list[Any]] = {}  # each task's answers, up to its last pause or output
        self.handled: dict[str, str] = {}  # the node of each task that an error handler took over
        self.answers: dict[str, Answer] = {}  # by key
        self.answer_to: dict[str | None, Answer] = {}  # the last, by the id of its question
        self.breakpoint: int | None = None  # the resume after which a run stopped at a breakpoint
        self.lost_answer = False  # the run stopped there because an answer was not taken
        self.out_of_steps = False  # a run reached its recursion limit here
        self.carried: dict[str, str] = {}  # the task of each question from before an edit
        self.reworded: dict[str, str] = {}  # and of each that gave way to other words, unanswered
        self.attempts: dict[str, Attempt] = {}  # by task
        self.input: list[Write] = []  # what Commands wrote to the step
        self.unfinished: list[Answer] = []  # the answers whose tasks have yet to get past them
        self.questions: dict[str, Question] = {}  # every question that a task lists, by id
        self.open: dict[str, Question] = {}
        self.correctable: dict[str, Question] = {}  # those of rule 4
        if rows:
            self._sort(rows)
            self._find_questions()

    def _sort(self, rows: Iterable[PendingWrite]) -> None:
        output = self.output
        for task, channel, value in rows:
            task = str(task)
            if task == NULL_TASK_ID:
                self.input.append((channel, value))
            elif channel not in CONTROL:
                output.setdefault(task, []).append((channel, value))
            elif is_record(channel, value):
                if isinstance(record := load_record(value), Answer):
                    self.answers[record.key] = record
                elif isinstance(record, Attempt):
                    self.attempts[record.task] = record
                elif isinstance(record, Note):
                    self.out_of_steps |= record.what == "out_of_steps"
                    noted = self.carried if record.what == "carried" else self.reworded
                    noted.update(record.tasks)
                else:
                    self.breakpoint, self.lost_answer = record
            else:
                output.setdefault(task, [])
                if channel == INTERRUPT:
                    self.asked[task] = as_questions(value)
                elif channel == RESUME:
                    self.given[task] = list(value) if isinstance(value, list) else [value]
                elif channel == ERROR:
                    self.errors[task] = value
                else:
                    self.handled[task] = value

    def _find_questions(self) -> None:
        asked = self.asked
        for answer in sorted(self.answers.values(), key=lambda answer: answer.resume_no):
            self.answer_to[answer.id] = answer
        over = set(filter(self.over, asked))
        standing = [a for a in self.answers.values() if not self.is_past(a) and a.stands]
        closed = {id for task in over for id in map(id_of, asked[task]) if is_question_id(id)}
        closed.update(answer.id for answer in standing if answer.id)
        closed.update(a.id for a in self.answers.values() if a.id and a.state == "unused")
        for task, questions in asked.items():
            if closed and not closed.isdisjoint(map(id_of, questions)):
                questions = tuple([q for q in questions if id_of(q) not in closed])
            if questions and task not in over:
                self.pending[task] = questions
        self.questions = _by_id(asked)
        self.open = _by_id(self.pending) if closed or over else self.questions
        self.unfinished = [a for a in standing if a.id and not self.over(a.root_task)]
        for answer in filter(self.can_correct, self.unfinished) if self.errors else ():
            if question := self._raised_on(answer):
                self.correctable[question.interrupt.id] = question

    def _raised_on(self, answer: Answer) -> Question | None:
        question = self.questions.get(answer.id or "")
        if question is None and answer.question:  # it was answered before it was stored
            tasks = dict.fromkeys(t for t in (answer.root_task, answer.task) if t in self.output)
            question = Question(
                Interrupt(answer.question[0], answer.id or ""), [*filter(None, tasks)]
            )
        # A caller that has caught the failure, and gone on, has not failed itself.
        failed = question and question.listed_by and all(map(self.failed, question.listed_by))
        return question if failed else None

    def status(self, task: str, name: str | None = None, lost: tuple[str, ...] = ()) -> TaskStatus:
        return TaskStatus(
            output=tuple(self.output.get(task, ())),
            interrupts=self.asked.get(task, ()),
            pending_interrupts=self.pending.get(task, ()),
            error=self.errors.get(task),
            name=name,
            lost=lost,
        )

    def listed(self, task: str) -> tuple[Interrupt, ...]:
        """What a task shows to a client: its open questions, and those that can be corrected."""
        pending = self.pending.get(task, ())
        if not self.correctable:
            return pending
        return *pending, *(q.interrupt for q in self.correctable.values() if task in q.listed_by)

    def is_past(self, answer: Answer) -> bool:
        """Whether a top-level task took it, and has finished or asked again since.

        Before 1.2.20 its next question has the same id. The run marks the record as spent, but it
        may have died first, or have run unwrapped.
        """
        task = answer.task
        return task == answer.root_task and len(self.given.get(task or "", ())) > answer.position

    def can_correct(self, answer: Answer) -> bool:
        """Whether no stored work rests on an answer, as far as these rows show."""
        moved_on = len(self.given.get(answer.task or "", ())) > answer.position
        return answer.state == "live" and not (moved_on or self.over(answer.task))

    def finished(self, task: str | None) -> bool:
        return bool(self.output.get(task or ""))

    def over(self, task: str | None) -> bool:
        """Whether the task will not run again."""
        return self.finished(task) or task in self.handled

    def failed(self, task: str) -> bool:
        if task not in self.errors or self.over(task):
            return False
        return self.errors[task] is not None or task not in self.asked

    def was_cancelled(self, task: str) -> bool:
        """Whether its error is asyncio's, which LangGraph stores for some cancelled tasks."""
        error = self.errors.get(task)
        return (error if isinstance(error, str) else repr(error)).startswith("CancelledError(")

    @property
    def any_failed(self) -> bool:
        return any(map(self.failed, self.errors))

    def recovered(self, task: str) -> bool:
        """Whether any error that it has is past."""
        return self.finished(task) and task not in self.handled

    def waiting(self, task: str | None) -> bool:
        return task in self.pending

    @property
    def last_resume(self) -> int:
        """The last in which a task took an answer."""
        return max([answer.last_taken for answer in self.answers.values()], default=0)

    @functools.cached_property
    def used_ids(self) -> set[str | None]:
        """Every id that an answer or a note is on record for."""
        earlier = (each.id for answer in self.answers.values() for each in answer.predecessors)
        return {*self.answer_to, *self.reworded, *earlier}

    @property
    def next_resume(self) -> int:
        return 1 + max([answer.resume_no for answer in self.answers.values()], default=0)

    @property
    def at_breakpoint(self) -> bool:
        if self.breakpoint is None or self.breakpoint != self.last_resume:
            return False
        return not any(answer.resume_no > self.breakpoint for answer in self.unfinished)

    def version(self, question: str) -> Version:
        answer = self.answer_to.get(question)
        return question, answer.resume_no if answer and answer.taken else 0

    def has_unknown_caller(self, question: str, nodes: Collection[str]) -> bool:
        """Whether only a `@task` lists the question. `nodes` are the step's other tasks.

        A node that waits for two parallel `@task`s pauses with the first question alone. Nothing in
        the store connects the second question to that node.
        """
        return not any(task in nodes for task in self.questions[question].listed_by)

    def asleep(
        self, answered: Collection[str | None], nodes: Collection[str]
    ) -> dict[str, tuple[Interrupt, ...]]:
        """The tasks that can only wait, with what they list, given the ids that are `answered`."""
        # A task that died with an answer has work to do, as has one that failed on none.
        busy = {a.id for a in self.unfinished if a.id not in self.correctable}.union(answered)
        for id, question in self.questions.items():
            will_run = id in busy and not any(map(self.over, question.listed_by))
            if will_run and self.has_unknown_caller(id, nodes):
                return {}
        if any(id in self.answer_to and id not in self.questions for id in answered):
            return {}  # a correction for such a `@task`, in a subgraph
        awake = {
            t for id in busy & self.questions.keys() for t in self.questions[id or ""].listed_by
        }
        awake.update(t for id, q in self.correctable.items() if id in answered for t in q.listed_by)
        raised = {
            task
            for id, question in self.correctable.items()
            if any(task in nodes for task in question.listed_by)
            for task in question.listed_by
        }
        awake.update(task for task in self.errors if self.failed(task) and task not in raised)
        return {task: self.listed(task) for task in (*self.pending, *raised) if task not in awake}

    def open_among(self, tasks: Collection[str]) -> dict[str, Question]:
        """The open questions, given the step's own `tasks`.

        A Send that `Command(goto=Send(...))` replaced leaves its question behind, with no task to
        take an answer.
        """
        if all(channel != TASKS for channel, _ in self.input):
            return self.open
        return {id: q for id, q in self.open.items() if any(t in tasks for t in q.listed_by)}


NO_STEP = Step(None)


def read_task_statuses(pending_writes: Iterable[PendingWrite] | None) -> dict[str, TaskStatus]:
    """The status of each task that has writes in a `CheckpointTuple.pending_writes`, by task id."""
    step = Step(pending_writes)
    return {task: step.status(task) for task in step.output}


def handlers(saved: CheckpointTuple, step: Step) -> dict[str, str]:
    """The error handlers that have rows, by the task that each took over."""
    place = saved.checkpoint["id"], saved.metadata.get("step", -1) + 1
    ns = saved.config[CONF].get("checkpoint_ns", "")
    return {
        task: handler
        for task, node in step.handled.items()
        for handler in handler_ids(*place, node, task, ns=ns)
        if handler in step.output
    }


def as_questions(value: Any) -> tuple[Interrupt, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def id_of(question: object) -> str:
    return getattr(question, "id", "")


def _by_id(listed: dict[str, tuple[Interrupt, ...]]) -> dict[str, Question]:
    index: dict[str, Question] = {}
    for task, questions in listed.items():
        for question in questions:
            if (id := id_of(question)) in index:
                index[id].listed_by.append(task)
            else:
                index[id] = Question(question, [task])
    return index
