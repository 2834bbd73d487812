"""Which call of `interrupt()` gets which answer, and what has become of each answer since.

An answer's record is stored before its task starts, because `interrupt()` cannot wait for a write
in an async run. If the task then ends without reaching the question, the record is taken back.

A task's *stack* is the ids of its callers, outermost first, and then its own.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._langgraph.names import question_id
from .codec import Answer
from .step import Step, id_of
from .values import Live

Stack = tuple[str, ...]
_ANY_TASK = ""


@dataclass(eq=False, slots=True)
class Entry:
    """An answer in the hands of a run."""

    record: Answer
    value: Any  # what the node gets, and may change; the record keeps a copy
    new: bool  # this run brought it, so it can be taken back
    stack: Stack = ()  # its task's; until it has one, the tasks that are known to lie above it
    copies: Sequence[RunnableConfig] = ()  # the subgraph checkpoints that store the record too
    taken: bool = False  # interrupt() has returned it in this run
    failed_at: int | None = None  # how many tasks had started when its own failed


class Task(NamedTuple):
    """A task that is about to start, or is calling `interrupt()`."""

    id: str  # in a subgraph without checkpoints, where ids change, its place in the graph
    ns: str
    stack: Stack
    step: Step  # the stored writes of its own graph
    copies: Sequence[RunnableConfig] = ()  # the checkpoints of the subgraphs that it lies in
    pinned: bool = False  # its graph was sent to a checkpoint of the caller's choice


class Reply(NamedTuple):
    """What one call of `interrupt()` gets."""

    value: Any
    entry: Entry | None = None  # None for an answer from LangGraph's own RESUME row


class Delivery:
    """The answers of the step that a run resumes. The caller makes one call at a time."""

    def __init__(
        self,
        step: Step,
        accepted: Iterable[Answer],
        repeated: Mapping[str | None, Any] | None = None,
    ) -> None:
        """`repeated` has answers that were sent again, which are truer than what the store has."""
        self.entries: dict[str | None, Entry] = {}  # by the id of the question
        self.unsaved: dict[Entry, None] = {}
        self._step = step
        self._of_task: dict[str, list[Entry]] = {}
        self._under: dict[str, list[Entry]] = {}  # by each id in the stack
        self._started: dict[str, int] = {}
        self._past: dict[str | None, Answer] = {}  # by task, the last answer that it got past
        for id, record in step.answer_to.items():
            if step.is_past(record):
                self._past[record.task] = record
            elif record.stands:
                value = repeated[id] if repeated and id in repeated else _copy(record.value)
                self.entries[id] = Entry(record, value, new=False)
        for record in accepted:
            kept = record._replace(value=_copy(record.value))
            self.entries[record.id] = entry = Entry(kept, record.value, new=record.task is None)
            self.unsaved[entry] = None
        for entry in self.entries.values():
            record = entry.record
            if record.task is not None:
                self._of_task.setdefault(record.task, []).append(entry)
            elif record.root_task and (question := step.questions.get(record.id or "")):
                entry.stack = tuple(question.listed_by)
            self._under.setdefault(record.root_task or _ANY_TASK, []).append(entry)

    def concerns(self, stack: Stack) -> bool:
        """Whether any answer is for a task under the same top-level task, or for any task."""
        return stack[0] in self._under or _ANY_TASK in self._under

    # Which call gets which answer

    def enter_subgraph(self, step: Step) -> list[str]:
        """A subgraph goes on from `step`. Returns its open questions that have an answer.

        Only a task that lists such a question, or lies under one that does, may take the answer.
        """
        answered = []
        for id, question in step.questions.items():
            if (entry := self.entries.get(id)) and entry.record.task is None:
                entry.stack += tuple(question.listed_by)
                answered += [id] * (id in step.open)
        return answered

    def start(self, task: Task, given: Sequence[Any], *, replay: bool) -> list[Reply] | None:
        """A task's answers in order: those `given` in its RESUME row, then those on record.

        None if it failed on a bare saver, and it is not clear which question its new answer is for.
        """
        self._started[task.id] = len(self._started)
        replies = list(map(Reply, given))
        recorded = self._of_task.get(task.id, ()) if replay else ()
        for entry in sorted(recorded, key=lambda entry: entry.record.position):
            self._place(entry, task)
            if len(replies) == entry.record.position:
                replies.append(Reply(entry.value, entry))
                if entry.copies:  # a correction, or a crash, leaves the copies behind
                    self.unsaved[entry] = None
        if not (asked := task.step.asked.get(task.id)):
            return replies
        # A finished task that runs again is being replayed, and its last question is the open one.
        reopened = task.step.finished(task.id) and bool(replies)
        position = len(replies) - reopened
        new = self._named(task, position, asked)
        if new is None and reopened and task.pinned:
            new = self._offered(task, Live(asked[0].value))
        if new is None:
            return replies
        if replies and task.step.failed(task.id) and self._is_unclear(new, task, replies):
            return None
        self._bind(new, task, position)
        past = self._past.get(task.id)
        if past and past.taken and not new.record.earlier and new.new:
            # One row serves a task, or one that asks in a loop would load a row for each turn.
            new.record = new.record.after(past, "used")
        return [*replies[:position], Reply(new.value, new)]

    def ask(self, task: Task, position: int, question: Live) -> Entry | None:
        """The answer for a question that `start` had none for, if there is one."""
        if task.id not in self._started:  # in a subgraph without checkpoints
            for entry in self._of_task.get(task.id, ()):
                if entry.record.position == position and not entry.taken:
                    self._place(entry, task)
                    return entry
        if offered := self._offered(task, question):
            self._bind(offered, task, position)
            if not offered.record.question:
                self._change(offered, offered.record._replace(question=question.as_stored))
        return offered

    # What becomes of it

    def stores(self, stack: Stack) -> None:
        """Work is being stored under `stack`: settle the answers that it may rest on."""
        for task in stack:
            for entry in self._of_task.get(task, ()):
                self._settle(entry)
        # A caller may have caught the failure of the task that took an answer, and gone on.
        for entry in self._under.get(stack[0], ()) if stack else ():
            if entry.failed_at is not None and self._started.get(stack[-1], -1) >= entry.failed_at:
                self._settle(entry)

    def finished(self, stack: Stack) -> None:
        for entry in self._under.get(stack[-1], ()):
            self._withdraw(entry)
        if len(stack) > 1:  # a top-level task's own output says as much
            self.stores(stack)
            for entry in self._under.get(stack[-1], ()):
                self._settle(entry)

    def paused(self, stack: Stack) -> None:
        self._take_back(stack)
        if len(stack) > 1:
            for entry in self._of_task.get(stack[-1], ()):
                self._settle(entry)

    def failed(self, stack: Stack) -> None:
        self._take_back(stack)
        for entry in self._of_task.get(stack[-1], ()):
            entry.failed_at = len(self._started)

    def stopped(self) -> None:
        """The run ends at a breakpoint: what no task took must not wait there for one."""
        for entry in self.entries.values():
            if entry.record.task is None:
                self._withdraw(entry)

    def asked_again(self, questions: Iterable[Interrupt]) -> list[Entry]:
        """The answers that were taken under the id of a question that is now being asked."""
        entries = (self.entries.get(id_of(question)) for question in questions)
        return [entry for entry in entries if entry and entry.record.taken]

    def spend(self, entry: Entry) -> None:
        """The question that was asked again is stored, so the answer must stop closing its id."""
        self._change(entry, entry.record._replace(state="spent"))

    @property
    def last_resume(self) -> int:
        taken = (entry.record.resume_no for entry in self.entries.values() if entry.record.taken)
        return max((self._step.last_resume, *taken))

    def untaken(self) -> list[str]:
        """The questions whose new answer no node has seen."""
        return [e.record.id for e in self.entries.values() if e.new and not e.taken and e.record.id]

    # What to store

    def due(self, stack: Stack) -> list[Entry]:
        """The entries to store before anything else is stored under `stack`."""
        return [
            entry
            for entry in self.unsaved
            if entry.record.task is None
            or entry.failed_at is not None
            or all(a == b for a, b in zip(entry.stack, stack, strict=False))
        ]

    def saved(self, entry: Entry, record: Answer) -> None:
        """Note that `record` was stored, which is not enough if the entry has changed since."""
        self.unsaved[entry] = None
        if entry.record is record:
            del self.unsaved[entry]

    def _named(self, task: Task, position: int, asked: Collection[Interrupt]) -> Entry | None:
        """The answer under the id of a question that this very task asked."""
        for id in map(id_of, asked):
            entry = self.entries.get(id)
            free = entry is not None and entry.record.task is None
            if free and any(id == question_id(task.ns, n) for n in (position, *range(position))):
                return entry
        return None

    def _offered(self, task: Task, question: Live) -> Entry | None:
        """An answer that may go to a question under another id than it was given for."""
        asked_before = task.id in task.step.asked and not task.pinned
        for entry in self._offered_to(task.stack[0]):
            record = entry.record
            if (
                record.task is None
                and record.any_id
                and not (asked_before and record.id)
                and set(entry.stack).issubset(task.stack)
                and not (record.same_words and not question.equals(record.question[0]))
            ):
                return entry
        return None

    def _offered_to(self, root_task: str) -> list[Entry]:
        return self._under.get(root_task, []) + self._under.get(_ANY_TASK, [])

    def _is_unclear(self, entry: Entry, task: Task, replies: Sequence[Reply]) -> bool:
        """Bare, "raised on answer 1" and "failed on the way to question 2" are stored alike."""
        records = (*self._step.answers.values(), *task.step.answers.values())
        recorded = any(r.task == task.id or r.id == entry.record.id for r in records)
        numbered = entry.record.id == question_id(task.ns, len(replies))
        return not (recorded or numbered or Live(entry.value).equals(replies[-1].value))

    def _bind(self, entry: Entry, task: Task, position: int) -> None:
        record = entry.record._replace(
            id=entry.record.id or question_id(task.ns, position),
            state="live",
            root_task=task.stack[0],
            task=task.id,
            position=position,
            same_words=False,
        )
        if entry.record.id is None:
            self.entries[record.id] = self.entries.pop(None)
        self._change(entry, record)
        self._of_task.setdefault(task.id, []).append(entry)
        self._place(entry, task)

    def _place(self, entry: Entry, task: Task) -> None:
        entry.stack, entry.copies = task.stack, task.copies
        for id in task.stack:
            if entry not in (under := self._under.setdefault(id, [])):
                under.append(entry)

    def _settle(self, entry: Entry) -> None:
        if entry.taken and entry.record.state == "live":
            self._change(entry, entry.record._replace(state="settled"))

    def _take_back(self, stack: Stack) -> None:
        for entry in self._of_task.get(stack[-1], ()):
            self._withdraw(entry)
        if len(stack) == 1:
            for entry in self._offered_to(stack[0]):
                if entry.record.task is None:
                    self._withdraw(entry)

    def _withdraw(self, entry: Entry) -> None:
        record = entry.record
        if record.stands and not entry.taken and (entry.new or record.task is None):
            self._change(entry, record._replace(state="unseen"))

    def _change(self, entry: Entry, record: Answer) -> None:
        entry.record = record
        self.unsaved[entry] = None


def _copy(value: Any) -> Any:
    with contextlib.suppress(Exception):  # the serializer has the last word on what can be stored
        return copy.deepcopy(value)
    return value
