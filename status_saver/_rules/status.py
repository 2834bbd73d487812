"""From the writes of an open step to the status of its tasks, and what each reader is shown.

The order of rows says nothing about time, so these rules never rest on it:

1. A task is finished if and only if it has output. RESUME alone never means finished.
2. Its INTERRUPT is what it last asked. A question is open until its task finishes, an error
   handler takes the task over, another task that lists it finishes (a `@task` and its caller
   both list it), or an answer record stands for it.
3. Its ERROR is the last one it raised. It counts while the task is unfinished; asking again
   stores None over it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.base import PendingWrite
from langgraph.types import Interrupt

from .._langgraph import (
    CONTROL,
    ERROR,
    ERROR_SOURCE_NODE,
    INTERRUPT,
    NULL_TASK_ID,
    RESUME,
    TASKS,
    is_question_id,
)
from .records import Answer, Write, is_record, load_record

_CHANNEL = operator.itemgetter(1)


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
    holders: list[str]  # the tasks that list it: the one that asked, and its callers


class Step:
    """The writes of one checkpoint, sorted by meaning."""

    def __init__(self, rows: Iterable[PendingWrite] | None) -> None:
        self.output: dict[str, list[Write]] = {}  # has every task that has a row
        self.asked: dict[str, tuple[Any, ...]] = {}
        self.pending: dict[str, tuple[Any, ...]] = {}  # the open ones of `asked`
        self.errors: dict[str, Any] = {}
        self.given: dict[str, list[Any]] = {}  # each task's answers, up to its last pause or output
        self.handled: set[str] = set()  # tasks that an error handler took over
        self.answers: dict[str, Answer] = {}
        self.breakpoint: int | None = None  # the round after which a run stopped at a breakpoint
        self.input: list[Write] = []  # what Commands wrote to the step
        if rows:
            self._read(rows)

    def _read(self, rows: Iterable[PendingWrite]) -> None:
        output, asked, errors = self.output, self.asked, self.errors
        for task, channel, value in rows:
            task = str(task)
            if task == NULL_TASK_ID:
                self.input.append((channel, value))
            elif is_record(channel, value):
                if isinstance(record := load_record(value), Answer):
                    self.answers[record.key] = record
                else:
                    self.breakpoint = record.round
            elif channel not in CONTROL:
                output.setdefault(task, []).append((channel, value))
            else:
                output.setdefault(task, [])
                if channel == INTERRUPT:
                    asked[task] = as_questions(value)
                elif channel == RESUME:
                    self.given[task] = list(value) if isinstance(value, list) else [value]
                elif channel == ERROR:
                    errors[task] = value
                elif channel == ERROR_SOURCE_NODE:
                    self.handled.add(task)

        over = {task for task in asked if output[task] or task in self.handled}
        closed = {id_of(q) for task in over for q in asked[task] if is_question_id(id_of(q))}
        closed.update(a.id for a in self.answers.values() if a.id and self._closes(a))
        for task, questions in asked.items():
            if closed:
                questions = tuple(q for q in questions if id_of(q) not in closed)
            if questions and task not in over:
                self.pending[task] = questions

    @functools.cached_property
    def questions(self) -> dict[str, Question]:
        """Every question that a task lists, by id."""
        return _by_id(self.asked)

    @functools.cached_property
    def open(self) -> dict[str, Question]:
        return _by_id(self.pending)

    def status(self, task: str, name: str | None = None, lost: tuple[str, ...] = ()) -> TaskStatus:
        return TaskStatus(
            output=tuple(self.output.get(task, ())),
            interrupts=self.asked.get(task, ()),
            pending_interrupts=self.pending.get(task, ()),
            error=self.errors.get(task),
            name=name,
            lost=lost,
        )

    def _closes(self, answer: Answer) -> bool:
        # Before 1.2.20 a node's next question has the same id. The run marks the record as spent,
        # but it may have died first, or have run unwrapped.
        return answer.stands and not (answer.asker == answer.holder and self.moved_past(answer))

    def moved_past(self, answer: Answer) -> bool:
        """Whether its task has finished or asked again since, as far as these writes show."""
        return len(self.given.get(answer.asker or "", ())) > answer.slot

    def finished(self, task: str | None) -> bool:
        return bool(self.output.get(task or ""))

    def over(self, task: str | None) -> bool:
        """Whether the task will not run again."""
        return self.finished(task) or task in self.handled

    def failed(self, task: str) -> bool:
        return self.errors.get(task) is not None and not self.over(task)

    def recovered(self, task: str) -> bool:
        """Whether any error that it has is past."""
        return self.finished(task) and task not in self.handled

    def waiting(self, task: str | None) -> bool:
        return task in self.pending

    @property
    def round(self) -> int:
        """The last round in which a task took an answer."""
        return max((a.round for a in self.answers.values() if a.taken), default=0)

    def edition(self, question: str) -> tuple[str, int]:
        """Tells a question from an earlier one that was asked under the same id."""
        answer = self.answers.get(question)
        return question, answer.round if answer and answer.taken else 0


def read_task_statuses(pending_writes: Iterable[PendingWrite] | None) -> dict[str, TaskStatus]:
    """The status of each task that has writes in a `CheckpointTuple.pending_writes`, by task id."""
    step = Step(pending_writes)
    return {task: step.status(task) for task in step.output}


def open_questions(step: Step, tasks: Collection[str]) -> dict[str, Question]:
    """The open questions of a step whose own tasks are `tasks`.

    A Send that `Command(goto=Send(...))` replaced leaves its question behind, with no task to take
    an answer. Any other holder that is not in `tasks` is a `@task` or an error handler.
    """
    if all(channel != TASKS for channel, _ in step.input):
        return step.open
    return {id: q for id, q in step.open.items() if any(task in tasks for task in q.holders)}


def view(rows: list[PendingWrite], *, latest: bool, for_state: bool) -> list[PendingWrite]:
    """The rows to show a reader that is not a run.

    The latest state has open questions only. `get_state` is also spared errors that are past, and
    the answers of unfinished tasks, which it takes for output before 1.2.13.
    """
    step = Step(rows)
    shown = []
    for row in rows:
        task, channel = str(row[0]), row[1]
        if task not in step.output:
            pass
        elif channel == INTERRUPT and latest:
            if not step.waiting(task):
                continue
            if len(step.pending[task]) < len(step.asked[task]):
                row = (row[0], channel, list(step.pending[task]))
        elif for_state and (
            (channel == RESUME and not step.finished(task))
            or (channel == ERROR and latest and step.recovered(task))
        ):
            continue
        shown.append(row)
    return shown


def needs_view(rows: Iterable[PendingWrite] | None) -> bool:
    """False for the rows of most steps, where `view` would change nothing."""
    return not CONTROL.isdisjoint(map(_CHANNEL, rows or ()))


def as_questions(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def id_of(question: Any) -> str:
    return getattr(question, "id", "")


def _by_id(listed: dict[str, tuple[Any, ...]]) -> dict[str, Question]:
    index: dict[str, Question] = {}
    for task, questions in listed.items():
        for question in questions:
            if (id := id_of(question)) in index:
                index[id].holders.append(task)
            else:
                index[id] = Question(question, [task])
    return index
