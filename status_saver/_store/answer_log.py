"""The audit trail: every answer that a thread accepted, from the records on its checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .._names import CONF
from .pending_writes import PendingWrites
from .records import Answer, Outcome, PreviousAnswer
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


class AnswerLog:
    """Takes a thread's checkpoints in any order, and keeps only their answers."""

    def __init__(self) -> None:
        self.is_empty = True  # no checkpoint has been added
        self._checkpoints: dict[str, tuple[datetime, list[Answer]]] = {}

    def add(self, saved: CheckpointTuple) -> None:
        self.is_empty = False
        if saved.config[CONF].get("checkpoint_ns"):
            return  # a subgraph has only copies of the top-level records
        if answers := list(PendingWrites(saved.pending_writes).answers.values()):
            self._checkpoints[saved.checkpoint["id"]] = parse_time(saved.checkpoint["ts"]), answers

    def records(self) -> list[AnswerRecord]:
        """Oldest first.

        An edit copies records to its new checkpoint. Each answer is listed once, with the outcome
        from its latest copy.
        """
        records: dict[object, AnswerRecord] = {}
        order: dict[object, datetime] = {}
        for checkpoint_id, (time, answers) in sorted(self._checkpoints.items()):
            for answer, outcome in _in_resume_order(answers):
                record = _as_record(answer, outcome)
                # Within one step `resume_no` is more reliable than the workers' clocks.
                time = max(time, record.at or time)
                identity = (answer.id or checkpoint_id, answer.resume_no, record.at)
                order.setdefault(identity, time)
                records[identity] = record
        return [records[identity] for identity in sorted(records, key=order.__getitem__)]


def _as_record(answer: Answer | PreviousAnswer, outcome: Outcome) -> AnswerRecord:
    return AnswerRecord(
        id=answer.id,
        question=answer.question[0] if answer.question else None,
        answer=answer.value,
        by=answer.by,
        at=parse_time(answer.at) if answer.at else None,
        outcome=outcome,
    )


def _in_resume_order(answers: Iterable[Answer]) -> list[tuple[Answer | PreviousAnswer, Outcome]]:
    return sorted(_with_outcomes(answers), key=lambda pair: pair[0].resume_no)


def _with_outcomes(answers: Iterable[Answer]) -> Iterator[tuple[Answer | PreviousAnswer, Outcome]]:
    for answer in sorted(answers, key=lambda answer: answer.id or ""):
        for previous in answer.previous:
            yield previous, previous.outcome
        yield answer, "used" if answer.was_used else "unused"
