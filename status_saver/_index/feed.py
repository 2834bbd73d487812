"""Which events follow from a thread's writes. Everything here is pure.

The feed is a fold over the writes, in the order in which they were stored. So it does not depend on
when it is read, or on what has been overwritten or pruned since. For example:

    write                                        event
    task `pay` lists "Pay 10?"                   asked "Pay 10?"
    the record of Ann's "yes"                    none yet, because the answer may be taken back
    task `pay` has output                        answered "Pay 10?"
    a checkpoint, and `ship` lists "Ship it?"    asked "Ship it?"
    a checkpoint that `cancel` made              cancelled "Ship it?"

An event has the stored bytes of its question or record. A value is loaded only to be looked at, so
a reader that lacks the app's classes damages nothing.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._format.answers import first_key, keyed_answers
from .._format.digest import same
from .._format.marks import CANCELLED
from .._format.records import Answer, Marker
from .events import EventKind, Stored


class Listed(NamedTuple):
    """One question of an INTERRUPT write."""

    id: str
    value: Any
    stored: Stored


class Change(NamedTuple):
    """One row of the change log. It is a checkpoint, unless it has a `task`."""

    at: str
    checkpoint_id: str
    metadata: str = "{}"
    """Of the checkpoint, as JSON."""
    task: str | None = None
    listed: Sequence[Listed] | None = None
    record: tuple[Answer | Marker, Stored] | None = None
    has_failed: bool = False
    has_finished: bool = False

    @property
    def question_ids(self) -> list[str | None]:
        record = self.record[0] if self.record else None
        return [record.id] if isinstance(record, Answer) else [q.id for q in self.listed or ()]


class NewEvent(NamedTuple):
    at: str
    identity: str
    """An answer's event is recorded only once, however often its record is copied."""
    kind: EventKind
    question_id: str
    stored: Stored
    metadata: str


class Unconfirmed(NamedTuple):
    """An answer that is on record, and whose task may yet end without reaching the question."""

    identity: str
    at: str
    tasks: Sequence[str | None]
    """The answer's own task, and the top-level task above that one."""
    is_final: bool
    stored: Stored
    metadata: str


@dataclass
class Followed:
    """A question of the thread's current step."""

    id: str
    stored: Stored
    metadata: str
    checkpoint_id: str
    asked_at: str
    tasks: list[str] = field(default_factory=list)
    """The tasks that list the question."""
    is_announced: bool = True
    """False if only an answer's record has shown the question, as when it was answered ahead."""
    has_answer: bool = False
    is_correctable: bool = False
    may_vary: bool = False
    """Its value has a part that the app's key function ignores."""
    answer: Unconfirmed | None = None


class ThreadFeed:
    def __init__(
        self,
        thread_id: str,
        followed: Iterable[Followed],
        load_question: Callable[[Stored, str], Any],
    ) -> None:
        self.followed = {question.id: question for question in followed}
        self.events: list[NewEvent] = []
        self._thread_id = thread_id
        self._load_question = load_question

    def add_checkpoint(self, checkpoint: Change, early_writes: Sequence[Change] = ()) -> None:
        """`early_writes` were stored before their checkpoint, as an edit stores what it carries."""
        carried = {id for write in early_writes for id in write.question_ids}
        for question in self._in_order():
            if question.checkpoint_id >= checkpoint.checkpoint_id:
                continue
            if question.id in carried:
                question.checkpoint_id = checkpoint.checkpoint_id
                question.tasks = []
            else:
                self._end(question, checkpoint)
        for write in early_writes:
            self.add_write(write._replace(metadata=checkpoint.metadata))

    def add_write(self, write: Change) -> None:
        if write.record:
            self._add_record(write, *write.record)
            return
        # The task has ended, and a run takes back an answer before it stores that.
        for question in self._in_order():
            if question.answer and write.task in question.answer.tasks:
                self._confirm(question, has_failed=write.has_failed)
        if write.listed is not None:
            self._add_questions(write, write.listed)
        elif write.has_finished:
            for question in self._in_order():
                if write.task in question.tasks:
                    question.is_correctable = False
                    if not question.has_answer:
                        self._end(question, write)

    def end_unlisted(self, change: Change) -> None:
        """End the questions that no task lists, and that have had no answer."""
        for question in self._in_order():
            is_open = question.is_announced and not (question.has_answer or question.answer)
            if is_open and not question.tasks:
                self._end(question, change)

    def _in_order(self) -> list[Followed]:
        """The same order, whether the questions were loaded from the index or have just come."""
        return sorted(self.followed.values(), key=lambda each: (each.asked_at, each.id))

    def _add_questions(self, write: Change, listed: Sequence[Listed]) -> None:
        task = str(write.task)
        ids = {each.id for each in listed}
        for question in self._in_order():
            if task in question.tasks and question.id not in ids:
                question.tasks.remove(task)
                question.is_correctable = False
                if not (question.tasks or question.has_answer or question.answer):
                    self._end(question, write)
        for each in listed:
            known = self.followed.get(each.id)
            if known and known.is_announced and self._has_changed(known, each):
                self._end(known, write)
            question = self._follow(each.id, each.stored, write)
            if not (question.is_announced or question.has_answer):
                question.stored = each.stored
                self._announce(question)
            if task not in question.tasks:
                question.tasks.append(task)

    def _has_changed(self, known: Followed, now: Listed) -> bool:
        """A question that is not compared keeps its id when its value changes, as unwrapped."""
        if known.may_vary or known.stored == now.stored:
            return False
        return not same(self._load_question(known.stored, known.id), now.value)

    def _add_record(self, write: Change, record: Answer | Marker, stored: Stored) -> None:
        if isinstance(record, Marker):
            for id in record.tasks.keys() & self.followed.keys():
                self.followed[id].may_vary |= record.kind == "varies"
            return
        if record.id is None or not (record.was_used or record.id in self.followed):
            return
        question = self._follow(record.id, stored, write)
        *_, own = keyed_answers(self._thread_id, record)
        identity = f"answered {own.key} {record.resume_no} {record.at}"
        replaces_used = bool(record.previous) and record.previous[-1].outcome != "unused"
        if question.answer and question.answer.identity != identity and replaces_used:
            self._confirm(question)  # its run was killed, and then the answer was corrected
        question.answer = None
        if not record.was_used:
            return
        is_final = record.state != "live"
        tasks = (record.task, record.root_task)
        at = record.at or write.at
        question.answer = Unconfirmed(identity, at, tasks, is_final, stored, write.metadata)
        if is_final:
            self._confirm(question)

    def _follow(self, id: str, stored: Stored, write: Change) -> Followed:
        new = Followed(
            id, stored, write.metadata, write.checkpoint_id, write.at, is_announced=False
        )
        question = self.followed.setdefault(id, new)
        question.checkpoint_id = max(question.checkpoint_id, write.checkpoint_id)
        return question

    def _announce(self, question: Followed, identity: str | None = None) -> None:
        question.is_announced = True
        identity = identity or self._identity("asked", question)
        self._emit(
            question.asked_at, identity, "asked", question, question.stored, question.metadata
        )

    def _confirm(self, question: Followed, *, has_failed: bool = False) -> None:
        answer = question.answer
        if answer is None:
            return
        if not question.is_announced:
            question.asked_at = min(question.asked_at, answer.at)
            self._announce(question, answer.identity)
        question.answer = None
        question.has_answer = True
        question.is_correctable = has_failed and not answer.is_final
        at = max(answer.at, question.asked_at)
        self._emit(at, answer.identity, "answered", question, answer.stored, answer.metadata)

    def _end(self, question: Followed, cause: Change) -> None:
        self._confirm(question, has_failed=question.is_correctable)
        del self.followed[question.id]
        if not question.is_announced:
            return
        at = max(cause.at, question.asked_at)
        identity = self._identity("ended", question)
        metadata = json.loads(cause.metadata) if cause.task is None else {}
        if CANCELLED in metadata and (question.is_correctable or not question.has_answer):
            with_name = {
                **json.loads(question.metadata),
                "answered_by": metadata.get("answered_by"),
            }
            self._emit(at, identity, "cancelled", question, question.stored, json.dumps(with_name))
        elif not question.has_answer:
            self._emit(at, identity, "closed", question, question.stored, question.metadata)

    def _identity(self, word: str, question: Followed) -> str:
        return f"{word} {first_key(self._thread_id, question.id)}"

    def _emit(
        self, at: str, identity: str, kind: EventKind, of: Followed, stored: Stored, metadata: str
    ) -> None:
        self.events.append(NewEvent(at, identity, kind, of.id, stored, metadata))
