"""An event of the feed, and its cursor."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from .._store.cursor import decode_cursor, encode_cursor

EventKind = Literal["asked", "answered", "cancelled", "closed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """Something that happened to a question. Fields that do not apply are None."""

    kind: EventKind
    """`closed` means that the question ended in any way but an accepted answer or a cancel."""
    thread_id: str
    question_id: str | None
    question: Any
    answer: Any = None
    by: Any = None
    """The `answered_by` of the resume or the cancel."""
    at: datetime
    metadata: dict[str, Any] = field(default_factory=dict)
    """The app's own metadata on the question's checkpoint."""
    cursor: str = ""
    """Pass this to `events` as `after`, to get the events that follow this one."""


class EventPosition(NamedTuple):
    feed: str
    """When the index was created. An index that is created again numbers its events afresh."""
    number: int

    @property
    def cursor(self) -> str:
        return encode_cursor("event", *self)

    @classmethod
    def of(cls, cursor: str) -> EventPosition:
        match decode_cursor(cursor):
            case ["event", str(feed), int(number)]:
                return cls(feed, number)
        raise ValueError("after must be the cursor of an earlier event, unchanged.")
