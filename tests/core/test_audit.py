"""The audit trail and the cursor, from plain values."""

from langgraph.checkpoint.base import CheckpointTuple

from status_saver._format.answers import AnswerLog
from status_saver._format.records import Answer, dump_record
from status_saver._format.status import Position


def at(second):
    return f"2026-01-01T00:00:{second:02}+00:00"


def answer(id, value, resume_no=1, second=None, **fields):
    fields = {"task": "n", "at": second and at(second), **fields}
    return Answer(id, id, value, True, resume_no, **fields)


def trail(*steps, ns=""):
    """Each step is the second of its checkpoint, and its records. Savers list the newest first."""
    found = AnswerLog()
    for second, *records in reversed(steps):
        rows = [(task, *write) for (write,), task in map(dump_record, records)]
        checkpoint = {"id": f"{second:02}", "ts": at(second)}
        config = {"configurable": {"thread_id": "order", "checkpoint_ns": ns}}
        found.add(CheckpointTuple(config, checkpoint, {}, None, rows))
    return [(record.answer, record.outcome) for record in found.records()]


def test_within_a_step_the_count_of_resumes_beats_the_clocks():
    records = answer("c", "third", 3), answer("b", "second", 2, 5), answer("a", "first", 1, 9)
    assert [value for value, _ in trail((1, *records))] == ["first", "second", "third"]


def test_an_answer_to_an_old_checkpoint_comes_when_it_was_given():
    steps = (1, answer("a", "late", 1, 9)), (2, answer("b", "early", 1, 3))
    assert trail(*steps) == [("early", "used"), ("late", "used")]


def test_the_copy_that_an_edit_carried_has_the_last_word():
    typo = answer("a", "typo", 1, 2)
    mended = answer("a", "yes", 2, 6).replacing(typo, "replaced")
    assert trail((1, typo), (5, mended)) == [("typo", "replaced"), ("yes", "used")]


def test_only_what_a_node_took_is_used():
    records = [answer(state, state, state=state) for state in ("held", "spent", "unseen", "unused")]
    records += [
        answer("x", "unbound", task=None),
        answer("y", "once", state="held", was_taken=True),
    ]
    assert [value for value, outcome in trail((1, *records)) if outcome == "used"] == [
        "spent",
        "once",
    ]
    assert trail((1, *records), ns="team:1") == []


def test_a_cursor_is_safe_in_a_url_and_gives_its_place_back():
    for thread_id in ("", "a", "ab", "支払い/???>>>", "\udcff"):
        position = Position("1f0e", thread_id)
        assert position.cursor.replace("-", "").replace("_", "").isalnum()
        assert Position.of(position.cursor) == position
