"""Which events follow from a thread's checkpoints."""

from datetime import datetime, timezone

from status_saver._index.changes import ThreadChanges
from status_saver._store.listed import questions_of
from status_saver._store.marks import CANCELLED
from status_saver._store.pending_writes import PendingWrites

from .rows import A, B, T, U, answered, asks, done, linked, raised, saved

LONG_AGO = datetime(2020, 1, 1, tzinfo=timezone.utc)
LATER = datetime(2030, 1, 1, tzinfo=timezone.utc)
AT = "2026-01-02T04:00:00+00:00"


class Feed:
    """Keeps what the index keeps between two catch-ups."""

    def __init__(self, began=LONG_AGO):
        self.began = began
        self.known = {}
        self.recorded = set()

    def catch_up(self, *newest_first):
        checkpoints = linked(*newest_first)[::-1]
        head = checkpoints[-1]
        listed = questions_of(head, PendingWrites(head.pending_writes), head.checkpoint["ts"])
        changes = ThreadChanges(checkpoints, listed, self.known, self.recorded, self.began)
        events = changes.events()
        self.known = changes.questions()
        self.recorded |= {new.identity for new in events}
        return [(new.event.kind, new.event.question, new.event.answer) for new in events]


def answer(value="yes", **fields):
    return answered(A, value, **{"question": ["a"], "at": AT, **fields})


def finished():
    return saved(nodes="")


def test_an_open_question_is_asked_once():
    feed = Feed()
    assert feed.catch_up(saved(asks(T, A))) == [("asked", "a", None)]
    assert feed.catch_up(saved(asks(T, A))) == []


def test_a_question_that_was_asked_and_answered_between_two_reads_gives_both_events():
    paused = saved(asks(T, A), answer(), done(T))
    assert Feed().catch_up(finished(), paused) == [("asked", "a", None), ("answered", "a", "yes")]


def test_an_answer_leaves_its_sibling_open():
    feed = Feed()
    feed.catch_up(saved(asks(T, A), asks(U, B), nodes="tu"))
    later = saved(asks(T, A), asks(U, B), answer(), done(T), nodes="tu")
    assert feed.catch_up(later) == [("answered", "a", "yes")]
    assert [question.value for question in feed.known.values()] == ["b"]


def test_an_answer_that_its_task_has_yet_to_reach_is_no_event():
    feed = Feed()
    feed.catch_up(saved(asks(T, A)))
    assert feed.catch_up(saved(asks(T, A), answer(seen=False))) == []
    assert [question.is_listed for question in feed.known.values()] == [False]


def test_an_answer_on_which_the_node_raised_is_an_event_and_the_question_stays_listed():
    feed = Feed()
    feed.catch_up(saved(asks(T, A)))
    failed = saved(asks(T, A), answer("maybe"), raised(T))
    assert feed.catch_up(failed) == [("answered", "a", "maybe")]
    assert [question.is_listed for question in feed.known.values()] == [True]


def test_a_question_that_new_input_dropped_is_closed():
    feed = Feed()
    feed.catch_up(saved(asks(T, A)))
    assert feed.catch_up(finished(), saved(asks(T, A))) == [("closed", "a", None)]
    assert feed.known == {}


def test_a_cancel_ends_the_question_of_the_checkpoint_that_it_names():
    cancel, paused = linked(finished(), saved(asks(T, A)))
    cancel.metadata[CANCELLED] = paused.checkpoint["id"]
    assert Feed().catch_up(cancel, paused) == [("asked", "a", None), ("cancelled", "a", None)]


def test_the_feed_begins_with_the_open_questions_and_no_earlier_answers():
    head = saved(asks(T, A), asks(U, B), answer(), done(T), nodes="tu")
    assert Feed(began=LATER).catch_up(head) == [("asked", "b", None)]
