"""An event of the feed, how it is loaded from its row, and its cursor."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from .._format.marks import own_keys
from .._format.pending_writes import as_questions, id_of
from .._format.records import Answer, load_record, short_hash
from .._format.status import decode_cursor, encode_cursor, parse_time
from .._sql.index_rows import EventRow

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
    key: str | None = None
    """The idempotency key of an answer, as `get_answer()` gave it."""
    at: datetime
    metadata: dict[str, Any] = field(default_factory=dict)
    """The app's own metadata on the question's checkpoint."""
    cursor: str = ""
    """Pass this to `events` as `after`, to get the events that follow this one."""


class Stored(NamedTuple):
    """Bytes that the saver has stored, and that have a question in them."""

    form: Literal["questions", "record"] | None
    """An INTERRUPT write, or an answer's record. None for the dict that format 1 stored."""
    type: str
    blob: bytes


class EventPosition(NamedTuple):
    feed: str
    """When the index was created. An index that is created again numbers its events afresh."""
    number: int
    check: str | None = None
    """After a restore or a rollback, another event may have the number. 0.3.0 made no check."""

    @property
    def cursor(self) -> str:
        return encode_cursor("event", self.feed, self.number, self.check or "")

    @classmethod
    def of(cls, cursor: str) -> EventPosition:
        match decode_cursor(cursor):
            case ["event", str(feed), int(number)]:
                return cls(feed, number)
            case ["event", str(feed), int(number), str(check)]:
                return cls(feed, number, check)
        raise ValueError("after must be the cursor of an earlier event, unchanged.")


def check_of(thread_id: str, at: str, identity: str, kind: str) -> str:
    return short_hash(json.dumps([thread_id, at, identity, kind]))[:12]


def load_question(serde: SerializerProtocol, stored: Stored, id: str | None) -> Any:
    return _fields_in(serde, stored, id)["question"]


def metadata_of(serde: SerializerProtocol, row: EventRow) -> dict[str, Any]:
    if row.form is None:
        return dict(serde.loads_typed((row.type, bytes(row.blob)))["metadata"])
    return own_keys(json.loads(row.metadata or "{}"))


def as_event(serde: SerializerProtocol, row: EventRow, feed: str) -> Event:
    stored = Stored._make([row.form, row.type, bytes(row.blob)])
    fields = _fields_in(serde, stored, row.question_id)
    if row.kind == "cancelled" and row.metadata:
        fields = {**fields, "answer": None, "by": json.loads(row.metadata).get("answered_by")}
    has_person = row.kind in ("answered", "cancelled")
    return Event(
        kind=row.kind,
        thread_id=row.thread_id,
        question_id=row.question_id,
        question=fields["question"],
        answer=fields.get("answer") if has_person else None,
        by=fields.get("by") if has_person else None,
        key=row.identity.split()[1] if row.kind == "answered" else None,
        at=parse_time(row.at),
        metadata=metadata_of(serde, row),
        cursor=EventPosition(feed, row.number, check_of(*row[1:5])).cursor,
    )


def _fields_in(serde: SerializerProtocol, stored: Stored, id: str | None) -> dict[str, Any]:
    value = serde.loads_typed((stored.type, stored.blob))
    if stored.form == "questions":
        return {"question": next(q.value for q in as_questions(value) if id_of(q) == id)}
    if stored.form == "record" and isinstance(record := load_record(value), Answer):
        question = record.question[0] if record.question else None
        return {"question": question, "answer": record.value, "by": record.by}
    return dict(value)
