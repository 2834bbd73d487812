"""What reaches the store: our records, and the batches of a task."""

from typing import get_args

import pytest
from langgraph.types import Interrupt

from status_saver._format import marks, records
from status_saver._format.marks import Loss
from status_saver._format.pending_writes import PendingWrites
from status_saver._format.put_writes import amend, batches
from status_saver._format.records import (
    Answer,
    Breakpoint,
    Marker,
    PreviousAnswer,
    dump_record,
    load_record,
)

from .rows import ASK, ERROR, GIVEN, HANDLED, NONE, NULL, A, B, T, answered, asks, raised

FULL = Answer("key", "id", "yes", True, 2, "settled", "root", "task", 3, True, ("q",), "d", "at", 0)


def test_an_answer_is_stored_in_the_shape_of_format_1_with_more_keys():
    assert dump_record(FULL) == (
        [(GIVEN, {
            "__status_saver__": 1, "kind": "answer", "key": "key", "id": "id", "value": "yes",
            "by_id": True, "round": 2, "state": "settled", "holder": "root", "asker": "task",
            "slot": 3, "loose": True, "expects": (),
            "question": ("q",), "digest": "d", "at": "at", "by": 0,
        })],
        "d2a5dfd7-f628-59fe-b645-73284704104d",
    )  # fmt: skip
    (((_, plain),), _) = dump_record(Answer(A.id, A.id, "yes", True, 1, root_task=T, task=T))
    assert plain == {**answered(A)[2], "expects": ()}
    assert dump_record(FULL._replace(task=None))[0][0][1]["expects"] == ("q",)


def test_the_stored_keys_do_not_follow_the_names_of_the_fields():
    first = FULL._replace(id="old id", value="no", position=2, resume_no=1)
    answer = FULL._replace(was_taken=True, was_correctable=True, missed=True)
    (((_, stored),), _) = dump_record(answer.replacing(first, "used"))
    assert " ".join(stored) == (
        "__status_saver__ kind key id value by_id round state holder asker slot loose expects "
        "question digest at by earlier was_taken was_correctable missed"
    )
    assert stored["earlier"] == (("used", "old id", "no", "d", True, 1, 2, ("q",), "at", 0),)
    assert get_args(records.AnswerState) == ("live", "settled", "spent", "unseen", "held", "unused")
    in_tables = {*records.ANSWER_KEYS, *records.OPTIONAL_ANSWER_KEYS}
    assert in_tables == set(Answer._fields)
    assert set(records.PREVIOUS_ANSWER_ORDER) == set(PreviousAnswer._fields)


def test_asked_times_are_stored_as_a_note_that_older_releases_pass_over():
    (((_, stored),), _) = dump_record(records.AskedTimes({"id": "time"}))
    assert (stored["kind"], stored["state"], stored["key"]) == ("answer", "unseen", "asked")
    assert (stored["note"], stored["tasks"], stored["asked_at"]) == ("asked", {}, {"id": "time"})


def test_a_breakpoint_is_stored_as_it_was():
    value = {"__status_saver__": 1, "kind": "breakpoint", "round": 2}
    assert dump_record(Breakpoint(2)) == ([(GIVEN, value)], "a00bb4e9-5451-4311-7d2f-86eebdf3bb92")


@pytest.mark.parametrize(
    "record",
    [
        FULL,
        FULL._replace(task=None),
        FULL.replacing(FULL, "used"),
        Breakpoint(2),
        Breakpoint(2, True),
        FULL._replace(was_taken=True, was_correctable=True, missed=True),
        records.Attempt("task", 1, 2),
        records.AskedTimes({"id": "time"}),
        Marker("carried", {"id": "task"}),
    ],
)
def test_a_record_loads_as_it_was_stored_whatever_keys_a_later_release_adds(record):
    (((_, value),), _) = dump_record(record)
    assert load_record({**value, "later": 1}) == record


def test_a_record_of_0_1_0_has_its_question_only_if_it_had_to_match_it():
    assert load_record(answered(A)[2]).question == ()
    record = load_record(answered(A, expects=["a"])[2])
    assert record.question == ("a",)


def test_a_record_keeps_those_that_it_took_over():
    second = FULL._replace(key="second", resume_no=3).replacing(FULL, "used")
    third = FULL._replace(key="third", resume_no=4, state="unseen").replacing(second, "replaced")
    first = PreviousAnswer("used", "id", "yes", "d", True, 2, 3, ("q",), "at", 0)
    assert third.previous == (first, first._replace(outcome="replaced", resume_no=3))
    assert (third.key, second.last_delivery, third.last_delivery) == ("key", 3, 2)
    assert FULL._replace(task=None).last_delivery == 0
    assert load_record(answered(A, earlier=[[*first, "a later field"]])[2]).previous == (first,)


@pytest.mark.parametrize(("version", "kind"), [(2, "answer"), (2, "breakpoint"), (1, "another")])
def test_a_record_of_a_later_format_is_an_error(version, kind):
    with pytest.raises(ValueError, match=f"format {version}.*Upgrade status_saver"):
        PendingWrites([(T, GIVEN, {"__status_saver__": version, "kind": kind})])


def test_a_loss_is_marked_in_the_dict_that_lost_it():
    loss = Loss(("db", "key"), ("db",))
    marked = marks.mark_loss({"item": 1}, loss)
    assert marked == {"item": 1, "__status_saver__": (1, ("db", "key"), ("db",))}
    assert marks.split_loss(marked) == ({"item": 1}, loss)
    assert marks.INHERITED == "__status_saver__:1"
    assert marks.split_loss("text") == ("text", None)
    assert marks.load_overwritten(*marks.dump_overwritten(["db"])) == ("db",)
    assert marks.load_overwritten("log", marked) == marks.load_overwritten(NONE, None) == ()
    with pytest.raises(ValueError, match="format 2"):
        marks.split_loss({"__status_saver__": [2, "anything"]})


@pytest.mark.parametrize(
    ("writes", "stored"),
    [
        ([], []),
        ([("log", 1)], [[("log", 1)]]),
        ([(GIVEN, [1])], [[(GIVEN, [1]), (NONE, None)]]),
        ([(GIVEN, "two"), ("log", 1)], [[(GIVEN, "two"), ("log", 1)]]),
        ([(GIVEN, [1, 2]), ("log", 1)], [[(GIVEN, [1, 2]), ("log", 1)], [(GIVEN, [1, 2])]]),
        ([(ASK, [A]), (GIVEN, [1, 2])], [[(ASK, [A]), (GIVEN, [1, 2])]]),
        ([(ASK, [A, B])], [[(ASK, [A, B])]]),
        ([("log", 1), (GIVEN, [1]), (ERROR, "e")], [[(GIVEN, [1]), (ERROR, "e")]]),
        ([(ERROR, ["e", 2]), ("log", 1)], [[(ERROR, ["e", 2]), ("log", 1)]]),
        ([(ERROR, "e"), (HANDLED, "n")], [[(ERROR, "e"), (HANDLED, "n")], [(ERROR, "e")]]),
        ([answered(A)[1:]], [[answered(A)[1:]]]),
    ],
)
def test_what_is_stored_for_a_batch(writes, stored):
    assert batches(writes, T) == stored


def test_the_runs_own_answer_is_never_marked_finished():
    assert batches([(GIVEN, "yes")], NULL) == [[(GIVEN, "yes")]]


@pytest.mark.parametrize(
    ("rows", "writes", "stored"),
    [
        ([], [(ASK, (A,))], ...),
        ([asks(T, A)], [(ASK, (A,))], []),
        ([asks(T, A)], [("log", 1)], ...),
        ([(T, GIVEN, [1])], [(ASK, (A,))], ...),
        ([asks(T, A)], [(ASK, (Interrupt("new words", A.id),))], ...),
        ([asks(T, A)], [(ASK, (A,)), (GIVEN, [1])], ...),
        ([asks(T, A), (T, GIVEN, [1])], [(ASK, (A,)), (GIVEN, [1])], []),
        ([asks(T, A), (T, GIVEN, [1])], [(ASK, (A,))], []),
        ([asks(T, A), raised(T)], [(ASK, (A,))], [(ASK, (A,)), (ERROR, None)]),
        ([(T, ERROR, None)], [(ASK, (A,))], [(ASK, (A,)), (ERROR, None)]),
        ([], [(GIVEN, [1]), (ERROR, "e")], [(ERROR, "e")]),
        ([], [(GIVEN, [1]), (ERROR, "e"), (HANDLED, "n")], ...),
    ],
)
def test_a_runs_batch_is_amended_by_what_the_store_has(rows, writes, stored):
    assert amend(writes, T, PendingWrites(rows), str, recorded=True) == (
        writes if stored is ... else stored
    )


def test_an_error_that_would_load_as_none_is_stored_as_text():
    writes = [(GIVEN, [1]), (ERROR, KeyError("k"))]
    stored = amend(writes, T, PendingWrites(None), lambda value: None, recorded=False)
    assert stored == [(GIVEN, [1]), (ERROR, "KeyError('k')")]
    assert amend(writes, T, PendingWrites(None), lambda value: value, recorded=False) == writes
