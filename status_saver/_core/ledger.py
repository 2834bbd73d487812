"""What becomes of each answer in a run, and which records are still to be stored.

An answer's record is stored before its task starts, because `interrupt()` cannot wait for a write
in an async run. What the task then does decides its state:

    it takes the answer              live, and settled once work is stored that may rest on it
    it fails, and never asked        unseen: the question is open again
    it asks other words, and pauses  held, in case it asks the first ones later
    it finishes, and never asked     unused
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .codec import Answer
from .replies import Entry, Replies, Stack
from .step import Step, id_of
from .words import Words

_ANY_TASK = ""


class Ledger:
    """The answers of the step that a run resumes. The caller makes one call at a time."""

    def __init__(
        self,
        step: Step,
        words: Words,
        accepted: Iterable[Answer] = (),
        repeated: Mapping[str | None, Any] | None = None,
    ) -> None:
        """`repeated` has answers that were sent again, which are truer than what the store has."""
        self.entries: dict[str | None, Entry] = {}  # by the id of the question
        self.unsaved: dict[Entry, None] = {}
        self.step, self.words = step, words
        self._of_task: dict[str, list[Entry]] = {}
        self._under: dict[str, list[Entry]] = {}  # by each id in the stack
        self._started: dict[str, int] = {}
        self._ran_before: set[str] = set()  # the started tasks that an earlier run had called
        self._replies: dict[str, Replies] = {}
        self._restartable: dict[str, Replies] = {}  # of the tasks that have paused or failed
        for id, record in step.answer_to.items():
            if record.state not in ("unseen", "unused"):
                if not record.question and id in step.questions and id not in step.open:
                    record = record._replace(question=(step.questions[id].interrupt.value,))
                value = repeated[id] if repeated and id in repeated else _copy(record.value)
                self.entries[id] = Entry(record, value)
        for record in accepted:
            kept = record._replace(value=_copy(record.value))
            entry = Entry(kept, record.value, brought=True, corrects=record.task is not None)
            self.entries[record.id], self.unsaved[entry] = entry, None
        for entry in self.entries.values():
            record = entry.record
            if record.task is not None:
                self._of_task.setdefault(record.task, []).append(entry)
            elif record.root_task and record.id in step.questions:
                entry.stack = tuple(step.questions[record.id].listed_by)
            self._under.setdefault(record.root_task or _ANY_TASK, []).append(entry)

    def concerns(self, stack: Stack) -> bool:
        """Whether any answer is for a task under the same top-level task, or for any task."""
        return stack[0] in self._under or _ANY_TASK in self._under

    def has_answers_under(self, task: str) -> bool:
        return any(entry.record.task for entry in self._under.get(task, ()))

    def took(self, entry: Entry) -> None:
        """`interrupt()` has returned the answer."""
        entry.taken = True
        if entry.record.missed:
            self._change(entry, missed=False)

    def stores(self, stack: Stack) -> None:
        """Work is being stored under `stack`: settle the answers that it may rest on."""
        for task in stack:
            for entry in self._of_task.get(task, ()):
                self._settle(entry)
        # A caller may have caught the failure of the task that took an answer, and gone on.
        for entry in self._under.get(stack[0], ()) if stack else ():
            if self._follows_failure(stack, entry):
                self._settle(entry)

    def _follows_failure(self, stack: Stack, entry: Entry) -> bool:
        """Whether the task at `stack` may exist only because the task of `entry` has failed.

        What counts is the task at which the two stacks part. A sibling in the same step, or a
        parallel `@task` that an earlier run had called, would have run in any case.
        """
        branch = next((task for task in stack if task not in entry.stack), None)
        if entry.failed_at is None or branch is None or branch in self._ran_before:
            return False
        return self._started.get(branch, -1) >= entry.failed_at

    def finished(self, stack: Stack) -> None:
        self._replies.pop(stack[-1], None)
        for entry in self._under.get(stack[-1], ()):
            self._give_up(entry)
        if len(stack) > 1:  # a top-level task's own output says as much
            self.stores(stack)
            for entry in self._under.get(stack[-1], ()):
                self._settle(entry)

    def paused(self, stack: Stack, asked: Collection[str] = ()) -> None:
        """`asked` are the ids that the task lists now."""
        replies = self._end_unfinished(stack[-1])
        if replies and replies.by_words:
            for position, call in enumerate(sorted(replies.calls)):  # as its RESUME row has them
                if (entry := replies.calls[call].entry) and entry.record.position != position:
                    self._change(entry, position=position)
            for reply in replies.unused:
                self._hold(reply.entry)
        for entry in self._under.get(stack[0], ()) if self.words.match and len(stack) == 1 else ():
            if entry.record.task is None and entry.record.any_id and entry.record.id not in asked:
                self._hold(entry)
        self._take_back(stack)
        if len(stack) > 1:
            for entry in self._of_task.get(stack[-1], ()):
                self._settle(entry)

    def failed(self, stack: Stack) -> None:
        self._end_unfinished(stack[-1])
        self._take_back(stack)
        for entry in self._of_task.get(stack[-1], ()):
            entry.failed_at = len(self._started)

    def stopped(self) -> None:
        """The run ends at a breakpoint: what no task took must not wait there for one."""
        for entry in self.entries.values():
            if entry.record.task is None:
                self._withdraw(entry)

    def run_failed(self) -> list[Entry]:
        """Returns the stored answers whose tasks were cancelled before they could take them."""
        missed = [
            entry
            for entry in self.entries.values()
            if entry.brought and entry.record.was_used and not entry.taken
            if entry.was_written
        ]
        for entry in missed:
            self._change(entry, missed=True)
        return missed

    def step_ended(self) -> None:
        for entry in self.entries.values():
            if entry.record.question:
                self._give_up(entry)

    def asked_again(self, questions: Iterable[Interrupt]) -> list[Entry]:
        """The answers that were taken under the id of a question that is now being asked."""
        entries = (self.entries.get(id_of(question)) for question in questions)
        return [entry for entry in entries if entry and entry.record.taken and entry.record.stands]

    def spend(self, entry: Entry) -> None:
        """The question that was asked again is stored, so the answer must stop closing its id."""
        self._change(entry, state="spent")

    @property
    def last_resume(self) -> int:
        taken = (entry.record.resume_no for entry in self.entries.values() if entry.record.taken)
        return max((self.step.last_resume, *taken))

    def untaken(self) -> list[str]:
        """The questions whose answer this run brought, and no node has seen."""
        return [
            e.record.id for e in self.entries.values() if e.brought and not e.taken and e.record.id
        ]

    def lost(self, stack: Stack) -> list[Entry]:
        """What this run brought for tasks under `stack`, which finished without it."""
        entries = self._under.get(stack[-1], ()) if stack else list(self.entries.values())
        return [entry for entry in entries if entry.brought and entry.record.state == "unused"]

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

    def _end_unfinished(self, task: str) -> Replies | None:
        if replies := self._replies.pop(task, None):
            self._restartable[task] = replies
        return replies

    def _restart(self, task: str) -> Replies | None:
        """A retry of its caller starts a task for the second time in this run."""
        if (replies := self._restartable.pop(task, None)) is None:
            return None
        for entry in replies.entries:
            entry.failed_at = None
            if entry.record.state == "unseen":
                self._change(entry, state="live")
        replies.retry()
        self._replies[task] = replies
        return replies

    def _offered_to(self, root_task: str) -> list[Entry]:
        return self._under.get(root_task, []) + self._under.get(_ANY_TASK, [])

    def _place(self, entry: Entry, stack: Stack, copies: Sequence[RunnableConfig] = ()) -> None:
        entry.stack, entry.copies = stack, copies
        for id in stack:
            if entry not in (under := self._under.setdefault(id, [])):
                under.append(entry)

    def _settle(self, entry: Entry) -> None:
        if entry.taken and entry.record.state == "live":
            self._change(entry, state="settled")

    def _hold(self, entry: Entry | None) -> None:
        if entry and entry.record.state != "held":
            was_taken = entry.taken or not (entry.brought or entry.record.missed)
            was_correctable = entry.record.id in self.step.correctable and not entry.taken
            self._change(entry, state="held", was_taken=was_taken, was_correctable=was_correctable)

    def _take_up(self, entry: Entry, position: int) -> None:
        is_final = entry.record.was_taken and not entry.record.was_correctable
        self._change(entry, state="settled" if is_final else "live", position=position)

    def _give_up(self, entry: Entry) -> None:
        unbound = entry.record.task is None and entry.record.stands
        if not entry.taken and (entry.brought or unbound) and entry.record.state != "unused":
            self._change(entry, state="unused")

    def _take_back(self, stack: Stack) -> None:
        for entry in self._of_task.get(stack[-1], ()):
            self._withdraw(entry)
        if len(stack) == 1:
            for entry in self._offered_to(stack[0]):
                if entry.record.task is None or entry.corrects:
                    self._withdraw(entry)

    def _withdraw(self, entry: Entry) -> None:
        is_new = entry.record.task is None or (entry.brought and not entry.corrects)
        if entry.record.stands and not entry.taken:
            if is_new:
                self._change(entry, state="unseen")
            elif entry.brought:  # the answer that it replaced is gone, so it waits for a retry
                self._change(entry, missed=True)

    def _change(self, entry: Entry, **fields: Any) -> None:
        entry.record = entry.record._replace(**fields)
        self.unsaved[entry] = None


def _copy(value: Any) -> Any:
    with contextlib.suppress(Exception):  # the serializer has the last word on what can be stored
        return copy.deepcopy(value)
    return value
