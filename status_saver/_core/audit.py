"""Every answer that a thread has accepted, from the records on its top-level checkpoints."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .._langgraph.names import CONF
from .codec import Answer, Earlier, Outcome
from .step import Step
from .threads import time_of


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRecord:
    """An answer that a thread accepted. What 0.1.0 did not store is None."""

    id: str | None
    """The id of its question."""
    question: Any
    """The question's value, as it was shown."""
    answer: Any
    by: Any
    """`config["metadata"]["answered_by"]` of the resume."""
    at: datetime | None
    outcome: Outcome
    """`used` by its node, `replaced` by a correction, or `unused`: no node has taken it."""


class Trail:
    """Takes a thread's checkpoints in any order, and keeps only their answers."""

    def __init__(self) -> None:
        self.is_empty = True
        self._steps: dict[str, tuple[datetime, list[Answer]]] = {}

    def add(self, saved: CheckpointTuple) -> None:
        self.is_empty = False
        if saved.config[CONF].get("checkpoint_ns"):
            return  # a subgraph has only copies
        if answers := list(Step(saved.pending_writes).answers.values()):
            self._steps[saved.checkpoint["id"]] = time_of(saved.checkpoint["ts"]), answers

    def records(self) -> list[AnswerRecord]:
        """Oldest first. An edit copies records, and its copy knows more of what became of each."""
        records: dict[object, AnswerRecord] = {}
        times: dict[object, datetime] = {}
        for checkpoint_id, (time, answers) in sorted(self._steps.items()):
            for each, outcome in sorted(_unfolded(answers), key=lambda pair: pair[0].resume_no):
                at = time_of(each.at) if each.at else None
                time = max(time, at or time)  # within a step, the count is truer than the clocks
                key = each.id or checkpoint_id, each.resume_no, at
                times.setdefault(key, time)
                records[key] = AnswerRecord(
                    id=each.id,
                    question=each.question[0] if each.question else None,
                    answer=each.value,
                    by=each.by,
                    at=at,
                    outcome=outcome,
                )
        return [records[key] for key in sorted(records, key=times.__getitem__)]


def _unfolded(answers: Iterable[Answer]) -> Iterator[tuple[Answer | Earlier, Outcome]]:
    for answer in sorted(answers, key=lambda answer: answer.id or ""):
        yield from ((earlier, earlier.outcome) for earlier in answer.predecessors)
        yield answer, "used" if answer.was_used else "unused"
