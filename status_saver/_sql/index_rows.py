"""The rows of the index's tables, as a catch-up reads and writes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._names import ERROR, INTERRUPT, RESUME

# The kinds of row in the change log, beside the three channels INTERRUPT, RESUME and ERROR. A row
# of no kind stands for writes that were not logged: the thread's own rows are read in its place.
CHECKPOINT = "checkpoint"
OUTPUT = "output"
RECHECK = "recheck"  # only the listings may be out of date


class LogRow(NamedTuple):
    id: int
    thread_id: str
    checkpoint_id: str
    is_deleted: int
    kind: str | None
    at: str | None
    task_id: str | None
    type: str | None
    blob: bytes | None
    metadata: str | None

    @property
    def lacks_its_checkpoint(self) -> bool:
        return self.kind in (INTERRUPT, RESUME, ERROR) and self.metadata is None


class FollowedRow(NamedTuple):
    question_id: str
    facts: str
    blob: bytes
    answer_blob: bytes | None


class EventRow(NamedTuple):
    number: int
    thread_id: str
    at: str
    identity: str
    kind: Any
    question_id: str | None
    form: str | None
    type: str
    blob: bytes
    metadata: str | None


class Progress(NamedTuple):
    """How far readers have brought the index."""

    generation: int
    last_event: int


class NewRows(NamedTuple):
    """What a catch-up has worked out for a batch of threads."""

    log_ids: Sequence[int]
    """The rows of the change log that the batch has dealt with."""
    thread_ids: Sequence[str]
    deleted_thread_ids: Sequence[str]
    threads: list[tuple[Any, ...]]
    questions: list[tuple[Any, ...]]
    followed: list[tuple[Any, ...]]
    events: list[tuple[Any, ...]]
    """Without their numbers."""
