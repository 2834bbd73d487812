"""Follows accepted answers through a run, from their tasks' start to the work that rests on them.

A record is stored before its task starts, because `interrupt()` cannot wait for a write in an
async run. If the task then ends without reaching the question, the record is taken back.

A *lineage* is the ids of a task's callers, outermost first, then its own.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._langgraph import question_id
from .records import Answer
from .status import Step, id_of
from .values import same

Lineage = tuple[str, ...]


@dataclass(eq=False, slots=True)
class Entry:
    """An answer in the hands of a run."""

    record: Answer
    value: Any  # what the node gets, and may change; the record keeps a copy
    new: bool  # this run accepted it, so it can be taken back
    earlier: Answer | None = None  # the record that it replaced
    lineage: Lineage = ()  # its asker's; until there is one, the tasks known to lie above it
    places: Sequence[Any] = ()  # the subgraph checkpoints that keep a copy, for `get_state`
    seen: bool = False
    failed_at: int | None = None


class Asker(NamedTuple):
    """A task that is about to start, or is calling `interrupt()`."""

    address: str  # its id; in a subgraph without checkpoints, where ids change, its position
    ns: str
    lineage: Lineage
    step: Step  # the stored writes of its own graph
    places: Sequence[Any] = ()
    pinned: bool = False  # its graph was sent to a checkpoint of the caller's choice


class UnclearAnswerError(Exception):
    """A task that failed on a bare saver may be handed its old answer instead of the new one."""


@dataclass(slots=True)
class Ledger:
    """The answers of the step that a top-level run resumes. The caller keeps its calls apart."""

    entries: dict[str, Entry] = field(default_factory=dict)
    _unsaved: dict[Entry, None] = field(default_factory=dict)
    _by_asker: dict[str, list[Entry]] = field(default_factory=dict)
    _under: dict[str, list[Entry]] = field(default_factory=dict)  # by each id in the lineage
    _started: dict[str, int] = field(default_factory=dict)
    _clock: Callable[[], int] = field(default_factory=lambda: itertools.count().__next__)

    @classmethod
    def open(cls, step: Step, accepted: Iterable[Answer]) -> Ledger:
        ledger = cls()
        for record in step.answers.values():
            if record.stands:
                ledger.entries[record.key] = Entry(record, _copy(record.value), new=False)
        for record in accepted:
            earlier = step.answers.get(record.key)
            corrects = earlier is not None and earlier.stands and record.asker is not None
            kept = record._replace(value=_copy(record.value))
            ledger.entries[record.key] = entry = Entry(kept, record.value, not corrects, earlier)
            ledger._unsaved[entry] = None
        for entry in ledger.entries.values():
            record = entry.record
            if record.asker is not None:
                ledger._by_asker.setdefault(record.asker, []).append(entry)
            elif record.holder and (question := step.questions.get(record.key)):
                entry.lineage = tuple(question.holders)
            ledger._under.setdefault(record.holder or "", []).append(entry)
        return ledger

    def narrow(self, step: Step) -> None:
        """A subgraph goes on from `step`: only tasks under a question's holders may take it."""
        for id, question in step.questions.items():
            if (entry := self.entries.get(id)) and entry.record.asker is None:
                entry.lineage += tuple(question.holders)

    def start(self, task: Asker, given: list[Any], *, replay: bool) -> list[Entry]:
        """Add to `given`, a task's earlier answers, those that are known to be for it."""
        self._started[task.address] = self._clock()
        entries = sorted(self._by_asker.get(task.address, ()), key=lambda e: e.record.slot)
        placed = [entry for entry in entries if replay and self._replays(entry, task, given)]
        if not (asked := task.step.asked.get(task.address)):
            return placed
        # A finished task that runs again is being replayed, and its last question is the open one.
        reopened = task.step.finished(task.address) and bool(given)
        slot = len(given) - reopened
        entry = self._named(task, slot, asked)
        if entry is None and reopened and task.pinned:
            entry = self._loose(task, asked[0].value)
        if entry is None:
            return placed
        if given and task.step.failed(task.address):
            self._check_clear(entry, task, given)
        given[slot:] = [entry.value]
        self._bind(entry, task, slot)
        return [*placed, entry]

    def ask(self, task: Asker, slot: int, value: Any) -> Entry | None:
        """The answer for a question that comes under an id that no answer names, if any."""
        unhooked = task.address not in self._started  # else `start` has dealt with its retry
        for entry in self._by_asker.get(task.address, ()) if unhooked else ():
            if entry.record.slot == slot and not entry.seen:
                self._place(entry, task)
                break
        else:
            if (loose := self._loose(task, value)) is None or loose.value is None:
                return None  # interrupt() takes None for "no answer" here
            self._bind(entry := loose, task, slot)
        entry.seen = True
        return entry

    def stores(self, lineage: Lineage) -> None:
        """Work is being stored under `lineage`: settle the answers that it may rest on."""
        for task in lineage:
            for entry in self._by_asker.get(task, ()):
                self._settle(entry)
        # A caller may have caught the failure of the task that took an answer, and gone on.
        for entry in self._under.get(lineage[0], ()) if lineage else ():
            if entry.failed_at is not None and self._started.get(lineage[-1], -1) > entry.failed_at:
                self._settle(entry)

    def finished(self, lineage: Lineage) -> None:
        if len(lineage) > 1:  # a top-level task's own output says as much
            self.stores(lineage)
            for entry in self._under.get(lineage[-1], ()):
                self._settle(entry)

    def paused(self, lineage: Lineage) -> None:
        self._take_back(lineage)
        if len(lineage) > 1:
            for entry in self._by_asker.get(lineage[-1], ()):
                self._settle(entry)

    def failed(self, lineage: Lineage) -> None:
        self._take_back(lineage)
        for entry in self._by_asker.get(lineage[-1], ()):
            entry.failed_at = self._clock()

    def stopped(self) -> None:
        """The run ends at a breakpoint: what no task took must not wait there for one."""
        for entry in self.entries.values():
            if entry.record.asker is None:
                self._unsee(entry)

    def asked_anew(self, questions: Iterable[Any]) -> list[Entry]:
        """The answers that were taken under the id of a question that is now being asked."""
        entries = (self.entries.get(id_of(question)) for question in questions)
        return [entry for entry in entries if entry and entry.record.taken]

    def spend(self, entry: Entry) -> None:
        """The question asked anew is stored, so the answer must stop closing its id."""
        self._change(entry, entry.record._replace(state="spent"))

    def unsaved(self, lineage: Lineage) -> list[Entry]:
        """The entries to store before anything else is stored under `lineage`."""
        return [
            entry
            for entry in self._unsaved
            if entry.record.asker is None
            or entry.failed_at is not None
            or all(a == b for a, b in zip(entry.lineage, lineage, strict=False))
        ]

    def concerns(self, lineage: Lineage) -> bool:
        """Whether any answer is for a task under the same top-level task, or for any task."""
        return lineage[0] in self._under or "" in self._under

    @property
    def all_saved(self) -> bool:
        return not self._unsaved

    def is_unsaved(self, entry: Entry) -> bool:
        return entry in self._unsaved

    def saved(self, entry: Entry, record: Answer) -> None:
        """Note that `record` was stored, which is not enough if the entry has changed since."""
        self._unsaved[entry] = None
        if entry.record is record:
            del self._unsaved[entry]

    @property
    def round(self) -> int:
        return max((e.record.round for e in self.entries.values() if e.record.taken), default=0)

    def untaken(self) -> list[str]:
        """The questions whose new answer no node has seen."""
        return [e.record.id for e in self.entries.values() if e.new and not e.seen and e.record.id]

    def _replays(self, entry: Entry, task: Asker, given: list[Any]) -> bool:
        self._place(entry, task)
        if len(given) != entry.record.slot:
            return False
        given.append(entry.value)
        if entry.places:  # a correction, or a crash, leaves the subgraphs' copies behind
            self._unsaved[entry] = None
        return True

    def _named(self, task: Asker, slot: int, questions: Collection[Any]) -> Entry | None:
        """The answer under the id of a question that this very task asked."""
        for id in map(id_of, questions):
            entry = self.entries.get(id)
            unbound = entry is not None and entry.record.asker is None
            if unbound and any(id == question_id(task.ns, n) for n in range(slot + 1)):
                return entry
        return None

    def _loose(self, task: Asker, value: Any) -> Entry | None:
        asked_before = task.address in task.step.asked and not task.pinned
        for entry in self._offered_to(task.lineage[0]):
            record = entry.record
            if (
                record.asker is None
                and record.loose
                and not (asked_before and record.id)
                and set(entry.lineage).issubset(task.lineage)
                and all(same(value, expected) for expected in record.expects)
            ):
                return entry
        return None

    def _offered_to(self, holder: str) -> list[Entry]:
        return self._under.get(holder, []) + self._under.get("", [])

    def _check_clear(self, entry: Entry, task: Asker, given: list[Any]) -> None:
        recorded = entry.earlier is not None or task.address in self._by_asker
        recorded |= any(a.asker == task.address for a in task.step.answers.values())
        numbered = entry.record.id == question_id(task.ns, len(given))
        if not (recorded or numbered or same(entry.value, given[-1])):
            raise UnclearAnswerError

    def _bind(self, entry: Entry, task: Asker, slot: int) -> None:
        record = entry.record._replace(
            id=entry.record.id or question_id(task.ns, slot),
            state="live",
            holder=task.lineage[0],
            asker=task.address,
            slot=slot,
            expects=(),
        )
        self._change(entry, record)
        self._by_asker.setdefault(task.address, []).append(entry)
        self._place(entry, task)

    def _place(self, entry: Entry, task: Asker) -> None:
        entry.lineage, entry.places = task.lineage, task.places
        for id in task.lineage:
            if entry not in (under := self._under.setdefault(id, [])):
                under.append(entry)

    def _settle(self, entry: Entry) -> None:
        if entry.seen and entry.record.state == "live":
            self._change(entry, entry.record._replace(state="settled"))

    def _take_back(self, lineage: Lineage) -> None:
        for entry in self._by_asker.get(lineage[-1], ()):
            self._unsee(entry)
        if len(lineage) == 1:
            for entry in self._offered_to(lineage[0]):
                if entry.record.asker is None:
                    self._unsee(entry)

    def _unsee(self, entry: Entry) -> None:
        record = entry.record
        if record.stands and not entry.seen and (entry.new or record.asker is None):
            self._change(entry, record._replace(state="unseen"))

    def _change(self, entry: Entry, record: Answer) -> None:
        entry.record = record
        self._unsaved[entry] = None


def _copy(value: Any) -> Any:
    with contextlib.suppress(Exception):  # the serializer has the last word on what can be stored
        return copy.deepcopy(value)
    return value
