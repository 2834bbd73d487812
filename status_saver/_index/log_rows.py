"""The change log's rows as changes for the feed, and the feed's state as rows. This is pure."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import ormsgpack  # langgraph-checkpoint requires it
from langgraph.checkpoint.serde.base import SerializerProtocol

from .._format.marks import time_in
from .._format.pending_writes import as_questions, id_of
from .._format.records import Answer, Marker, is_record, load_record
from .._format.repairs import repaired_write
from .._format.status import sortable
from .._names import ERROR, INTERRUPT, RESUME
from .._sql.index_rows import CHECKPOINT, OUTPUT, FollowedRow, LogRow
from .events import Stored
from .feed import Change, Followed, Listed, NewEvent, ThreadFeed, Unconfirmed

_ORDER_IN_A_STEP = (CHECKPOINT, RESUME, INTERRUPT, ERROR, OUTPUT)


def as_change(row: LogRow, serde: SerializerProtocol) -> Change | None:
    """None for a row that means nothing to the feed."""
    at = row.at or sortable(time_in(row.checkpoint_id))
    change = Change(at, row.checkpoint_id, row.metadata or "{}", row.task_id)
    if row.kind in (CHECKPOINT, ERROR, OUTPUT):
        return change._replace(has_failed=row.kind == ERROR, has_finished=row.kind == OUTPUT)
    if row.type is None or row.blob is None:
        return None
    value = serde.loads_typed((row.type, row.blob))
    if row.kind == INTERRUPT:
        _, _, value = repaired_write(("", INTERRUPT, value))
        questions = as_questions(value)
        blobs = _apart(row.type, row.blob, len(questions))
        listed = [
            Listed(id_of(question), question.value, Stored("questions", row.type, blob))
            for question, blob in zip(questions, blobs, strict=True)
            if id_of(question)
        ]
        return change._replace(listed=listed)
    record = load_record(value) if is_record(RESUME, value) else None
    if isinstance(record, Answer | Marker):
        return change._replace(record=(record, Stored("record", row.type, row.blob)))
    return None


def _apart(type: str, blob: bytes, count: int) -> list[bytes]:
    """The bytes of a list of questions, as those of one list for each, where the format allows."""
    if type != "msgpack" or count < 2:
        return [blob] * count
    items = ormsgpack.unpackb(blob, ext_hook=ormsgpack.Ext, option=ormsgpack.OPT_NON_STR_KEYS)
    return [ormsgpack.packb([item], option=ormsgpack.OPT_NON_STR_KEYS) for item in items]


def fold_log(
    feed: ThreadFeed, rows: Sequence[LogRow], serde: SerializerProtocol
) -> tuple[list[tuple[int, NewEvent]], list[LogRow]]:
    """Returns each event with the id of the row that caused it, and the rows that must wait.

    A write waits for its checkpoint, because an edit that is killed before that never happened.
    """
    events = []
    waiting: list[LogRow] = []
    for row in rows:
        if row.lacks_its_checkpoint:
            waiting.append(row)
        elif change := as_change(row, serde):
            if row.kind == CHECKPOINT:
                own = (as_change(w, serde) for w in waiting if w.checkpoint_id == row.checkpoint_id)
                feed.add_checkpoint(change, list(filter(None, own)))
                waiting = [write for write in waiting if write.checkpoint_id > row.checkpoint_id]
            else:
                feed.add_write(change)
        events += [(row.id, event) for event in feed.events]
        feed.events.clear()
    return events, waiting


def fold_stored_rows(
    feed: ThreadFeed,
    rows: Iterable[LogRow],
    serde: SerializerProtocol,
    asked_at: Mapping[str, str],
    feed_began: str,
) -> list[NewEvent]:
    """The events of writes that no trigger has logged, from what the store still has of them.

    Args:
        asked_at: The times of the questions that the thread lists now, by id.
    """
    changes = [(row, change) for row in rows if (change := as_change(row, serde))]
    changes.sort(key=lambda pair: _likely_order(*pair))
    checkpoint = None
    for row, change in changes:
        if row.kind == CHECKPOINT:
            checkpoint = change
            own = [c for r, c in changes if r.task_id and r.checkpoint_id == row.checkpoint_id]
            feed.add_checkpoint(change, own)
    if checkpoint:
        feed.end_unlisted(checkpoint)

    for id in asked_at.keys() & feed.followed.keys():
        feed.followed[id].asked_at = asked_at[id]
    events = [
        event._replace(at=asked_at.get(event.question_id, event.at))
        if event.kind == "asked"
        else event
        for event in feed.events
    ]
    is_news = {event.question_id for event in events if event.at >= feed_began} | asked_at.keys()
    return [
        event
        for event in events
        if event.at >= feed_began or (event.kind == "asked" and event.question_id in is_news)
    ]


def _likely_order(row: LogRow, change: Change) -> tuple[str, int, int]:
    record = change.record[0] if change.record else None
    resume_no = record.resume_no if isinstance(record, Answer) else 0
    return row.checkpoint_id, _ORDER_IN_A_STEP.index(row.kind or ""), resume_no


def without_recorded(
    events: Iterable[tuple[int, NewEvent]], recorded: Collection[str]
) -> Iterator[tuple[int, NewEvent]]:
    """An answer's record is stored several times, and again by each edit."""
    answered = set()
    for id, event in events:
        if event.identity not in recorded and event.identity not in answered:
            yield id, event
            if event.kind == "answered":
                answered.add(event.identity)


def dump_followed(question: Followed) -> FollowedRow:
    facts = {field.name: getattr(question, field.name) for field in dataclasses.fields(question)}
    answer = question.answer
    facts["stored"] = question.stored[:2]
    facts["answer"] = answer and answer._asdict() | {"stored": answer.stored[:2]}
    answer_blob = answer.stored.blob if answer else None
    return FollowedRow(question.id, json.dumps(facts), question.stored.blob, answer_blob)


def load_followed(row: FollowedRow) -> Followed:
    facts = json.loads(row.facts)
    facts["stored"] = Stored._make([*facts["stored"], bytes(row.blob)])
    if answer := facts.get("answer"):
        stored = Stored._make([*answer["stored"], bytes(row.answer_blob or b"")])
        facts["answer"] = Unconfirmed(**answer | {"stored": stored})
    return Followed(**facts)
