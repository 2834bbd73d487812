"""The audit trail: every answer that a thread accepted, from the records on its checkpoints."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite

from .._names import CONF
from .archive import ARCHIVE_NS, Archive
from .checkpoint_ids import time_in
from .keys import KeyedAnswer, keyed_answers
from .pending_writes import PendingWrites
from .records import Answer, Outcome
from .thread_status import parse_time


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
