"""Which events follow from which writes."""

import json

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Interrupt

from status_saver._format.marks import CANCELLED
from status_saver._format.records import Marker, dump_record
from status_saver._index import log_rows
from status_saver._index.events import as_event, load_question
from status_saver._index.feed import ThreadFeed
from status_saver._sql.index_rows import EventRow, LogRow

from .rows import A2, ASK, ERROR, GIVEN, A, B, T, U, answered, asks, done, raised

SERDE = JsonPlusSerializer()
BEGAN = "2026-01-02T00:00:00"
LATER = "2026-01-02T03:00:00"


def checkpoint(id, **metadata):
    return LogRow(0, "t", id, 0, "checkpoint", None, None, None, None, json.dumps(metadata))


def write(pending, at="1", metadata="{}"):
    task, channel, value = pending
    kind = channel if channel in (ASK, GIVEN, ERROR) else "output"
    return LogRow(0, "t", at, 0, kind, None, task, *SERDE.dumps_typed(value), metadata)


def record(question=A, value="yes", **fields):
    return answered(question, value, **{"question": [question.value], "at": LATER, **fields})


def marker(kind):
    (stored,), task = dump_record(Marker(kind, {A.id: T}))
    return task, *stored


def new_feed(followed=()):
    return ThreadFeed("t", followed, lambda stored, id: load_question(SERDE, stored, id))


def as_rows(writes):
    rows = [each if isinstance(each, LogRow) else write(each) for each in writes]
    return [row._replace(id=n, at=f"2026-01-02T01:00:{n:02}") for n, row in enumerate(rows)]


def shown(events):
    rows = (EventRow(1, "t", *event[:4], *event.stored, event.metadata) for event in events)
    return [as_event(SERDE, row, "feed") for row in rows]


def fold(*writes):
    """The events, which must be the same if the state is stored and loaded after every row."""
    rows = as_rows(writes)
    at_once, _ = log_rows.fold_log(new_feed(), rows, SERDE)
    one_by_one, followed, waiting = [], [], []
    for row in rows:
        feed = new_feed(map(log_rows.load_followed, followed))
        events, waiting = log_rows.fold_log(feed, [*waiting, row], SERDE)
        one_by_one += events
        followed = list(map(log_rows.dump_followed, feed.followed.values()))
    assert one_by_one == at_once
    return shown(event for _, event in log_rows.without_recorded(at_once, ()))


def story(events):
    return ", ".join(" ".join(filter(None, (e.kind, e.question, e.answer))) for e in events)


REPLACED = ["replaced", A.id, "yes", None, True, 1, 0, ["a"], LATER, None]
CORRECTION = record(value="no", round=2, earlier=[REPLACED])
CANCEL = checkpoint("2", **{CANCELLED: "1"})
CHANGED = Interrupt("changed", A.id)


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([], ""),
        ([asks(T, A)], ""),
        ([asks(U, A), checkpoint("1")], ""),
        ([record()], ""),
        ([record(), done(U), raised(U), (T, GIVEN, ["yes"])], ""),
        ([record(), done(T)], "answered a yes"),
        ([record(), raised(T)], "answered a yes"),
        ([record(), checkpoint("2")], "answered a yes"),
        ([record(), asks(T, A2)], "answered a yes, asked a2"),
        ([record(asker="inner"), raised(T)], "answered a yes"),
        ([record(state="settled")], "answered a yes"),
        ([record(), done(T), record(state="settled"), checkpoint("2")], "answered a yes"),
        ([record(), record(state="unseen"), raised(T)], ""),
        ([record(), record(missed=True), raised(T)], ""),
        ([record(), record(state="held"), asks(T, A2)], "closed a, asked a2"),
        ([record(), record(state="unused"), done(T)], "closed a"),
        ([record(), raised(T), CORRECTION], "answered a yes"),
        ([record(), raised(T), CORRECTION, done(T)], "answered a yes, answered a no"),
        ([record(), CORRECTION, done(T)], "answered a yes, answered a no"),
        ([done(T)], "closed a"),
        ([checkpoint("2")], "closed a"),
        ([asks(T, A2)], "closed a, asked a2"),
        ([asks(U, A), asks(T, A2)], "asked a2"),
        ([asks(T, CHANGED)], "closed a, asked changed"),
        ([marker("varies"), asks(T, CHANGED)], ""),
        ([marker("reworded"), asks(T, CHANGED)], "closed a, asked changed"),
        ([record(), asks(T, CHANGED)], "answered a yes, asked changed"),
        ([CANCEL], "cancelled a"),
        ([record(), raised(T), CANCEL], "answered a yes, cancelled a"),
        ([record(), raised(T), done(T), CANCEL], "answered a yes"),
        ([record(state="settled"), raised(T), CANCEL], "answered a yes"),
        ([record(), CANCEL], "answered a yes"),
        ([record(B, by=U), done(U)], "asked b, answered b yes"),
        ([record(B, by=U), record(B, by=U, state="unseen"), checkpoint("2")], "closed a"),
        # An edit stores its writes before its checkpoint, and may die in between.
        ([write(asks(U, A), "2", None), checkpoint("2")], ""),
        ([write(asks(U, A), "2", None), checkpoint("2"), done(T)], ""),
        ([write(asks(U, B), "2", None)], ""),
        ([write(asks(U, B), "2", None), checkpoint("2")], "closed a, asked b"),
        ([write(asks(U, B), "2", None), checkpoint("3")], "closed a"),
        (
            [record(), done(T), write(record(by=U), "2", None), checkpoint("2"), done(U)],
            "answered a yes",
        ),
    ],
)
def test_what_follows_a_question(writes, expected):
    assert story(fold(asks(T, A), *writes)) == ", ".join(filter(None, ["asked a", expected]))


def test_an_event_has_the_time_the_person_and_the_metadata_of_its_own_write():
    asked = write(asks(T, A, B), metadata='{"team": "a", "step": 1}')
    answer = write(record(**{"state": "settled"}), metadata='{"team": "b"}')
    cancel = checkpoint("2", **{CANCELLED: "1", "answered_by": "eve", "team": "c"})
    events = [(e.at.isoformat()[11:], e.by, e.metadata) for e in fold(asked, answer, cancel)]
    assert events == [
        ("01:00:00", None, {"team": "a"}),
        ("01:00:00", None, {"team": "a"}),
        ("03:00:00", None, {"team": "b"}),
        ("01:00:02", "eve", {"team": "a"}),
    ]


def test_each_question_of_a_write_keeps_only_its_own_bytes():
    listed = log_rows.as_change(write(asks(T, A, B)), SERDE).listed
    assert [SERDE.loads_typed(each.stored[1:]) for each in listed] == [[A], [B]]


@pytest.mark.parametrize(
    ("writes", "listed", "expected"),
    [
        ([asks(T, A)], [A], "asked a"),
        ([done(T), asks(T, A), record(at="2026-01-01T00:00:00")], [], ""),
        ([done(T), asks(T, A), record()], [], "asked a, answered a yes"),
        ([asks(T, A2), record(at="2026-01-01T00:00:00")], [A2], "asked a2"),
    ],
)
def test_stored_rows_give_only_what_is_listed_or_is_newer_than_the_feed(writes, listed, expected):
    rows = [*map(write, writes), checkpoint("1")]
    asked_at = {question.id: "2026-01-01T12:00:00" for question in listed}
    assert (
        story(shown(log_rows.fold_stored_rows(new_feed(), rows, SERDE, asked_at, BEGAN)))
        == expected
    )
