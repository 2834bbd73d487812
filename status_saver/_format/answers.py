"""What the app is shown of a thread's answers: their idempotency keys, and the audit trail."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite

from .._names import CONF
from .archive import ARCHIVE_NS, Archive
from .marks import time_in
from .pending_writes import PendingWrites
from .records import Answer, Outcome, PreviousAnswer, short_hash
from .status import parse_time

# Idempotency keys: one question has one key.
#
# A payment provider remembers the keys that it has seen, so the values made here are a stored
# format. They must never change, and a test pins them.
#
# A key is a hash of the thread id, the question's id, and which use of that id this is. The last
# part matters before LangGraph 1.2.20, where all the questions of one task share an id. For
# example, a node asks "Pay 10?" and then "Pay 20?", both under the id 9f3c:
#
#     position  answer                      use
#     0         "ten", and the node raises  0
#     0         "yes", a correction         0     the same question, so the same key
#     1         "yes"                       1
#     1         "no", in a fork             1     the same question again


class KeyedAnswer(NamedTuple):
    answer: Answer | PreviousAnswer
    outcome: Outcome
    key: str


def keyed_answers(thread_id: str, record: Answer) -> Iterator[KeyedAnswer]:
    """The answers that a record holds, oldest first: those that it overwrote, and then its own."""
    used_positions: dict[str | None, set[int]] = {}  # by question id
    outcomes: list[tuple[Answer | PreviousAnswer, Outcome]] = [
        *((previous, previous.outcome) for previous in record.previous),
        (record, "used" if record.was_used else "unused"),
    ]
    for answer, outcome in outcomes:
        positions = used_positions.setdefault(answer.id, set())
        use = sum(position < answer.position for position in positions)
        # An answer has no id if it was sent ahead of any question, and never reached one.
        yield KeyedAnswer(answer, outcome, _key("id", thread_id, answer.id or answer.at, use))
        if outcome == "used":
            positions.add(answer.position)


def first_key(thread_id: str, id: str) -> str:
    """The key of the first question under this id, which an answer will get."""
    return _key("id", thread_id, id, 0)


def key_without_record(thread_id: str, ns: str, position: int) -> str:
    """The key of an answer that only LangGraph has stored, as an unwrapped saver does."""
    return _key("position", thread_id, ns, position)


def _key(*parts: str | int | None) -> str:
    return short_hash(json.dumps(parts))


# The audit trail: every answer that a thread accepted, from the records on its checkpoints.


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRecord:
    """An answer that a thread accepted. Fields that 0.1.0 did not store are None."""

    id: str | None
    """The id of the question."""
    question: Any
    """The question's value, as it was shown."""
    answer: Any
    by: Any
    """`config["metadata"]["answered_by"]` of the resume."""
    at: datetime | None
    outcome: Outcome
    """`used` by its node, `replaced` by a correction, or `unused`: no node has received it."""
    key: str = ""
    """The question's idempotency key."""


class AnswerLog:
    """Takes a thread's checkpoints in any order, and keeps only their answers."""

    def __init__(self) -> None:
        self.is_empty = True  # no checkpoint has been added
        self._thread_id = ""
        self._checkpoints: dict[str, list[Answer]] = {}

    def add(self, saved: CheckpointTuple) -> None:
        self.is_empty = False
        keys = saved.config[CONF]
        if keys.get("checkpoint_ns") == ARCHIVE_NS:
            self.add_archive(Archive(saved))
        elif not keys.get("checkpoint_ns"):  # a subgraph has only copies of the top-level records
            self.add_writes(str(keys["thread_id"]), saved.checkpoint["id"], saved.pending_writes)

    def add_archive(self, archive: Archive) -> None:
        """A checkpoint may still exist beside its stub, and have later answers."""
        for stub in archive.stubs:
            if stub.checkpoint["id"] not in self._checkpoints:
                self.add(stub)

    def add_writes(
        self, thread_id: str, checkpoint_id: str, writes: Iterable[PendingWrite] | None
    ) -> None:
        """The writes of a top-level checkpoint. Only its RESUME writes are needed."""
        self._thread_id = thread_id
        if answers := list(PendingWrites(writes).answers.values()):
            self._checkpoints[checkpoint_id] = answers

    def records(self) -> list[AnswerRecord]:
        """Oldest first.

        An edit copies records to its new checkpoint. Each answer is listed once, with the outcome
        from its latest copy.
        """
        records: dict[object, AnswerRecord] = {}
        order: dict[object, datetime] = {}
        for checkpoint_id, answers in sorted(self._checkpoints.items()):
            time = time_in(checkpoint_id)
            for keyed in in_resume_order(self._thread_id, answers):
                record = as_record(keyed)
                # Within one step `resume_no` is more reliable than the workers' clocks.
                time = max(time, record.at or time)
                identity = (record.id or checkpoint_id, keyed.answer.resume_no, record.at)
                order.setdefault(identity, time)
                records[identity] = record
        return [records[identity] for identity in sorted(records, key=order.__getitem__)]


def as_record(keyed: KeyedAnswer) -> AnswerRecord:
    answer = keyed.answer
    return AnswerRecord(
        id=answer.id,
        question=answer.question[0] if answer.question else None,
        answer=answer.value,
        by=answer.by,
        at=parse_time(answer.at) if answer.at else None,
        outcome=keyed.outcome,
        key=keyed.key,
    )


def in_resume_order(thread_id: str, records: Iterable[Answer]) -> list[KeyedAnswer]:
    """All the answers that one checkpoint's records hold."""
    by_id = sorted(records, key=lambda record: record.id or "")
    answers = (keyed for record in by_id for keyed in keyed_answers(thread_id, record))
    return sorted(answers, key=lambda keyed: keyed.answer.resume_no)
