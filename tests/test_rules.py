"""The rules, on plain values."""

import dataclasses

import pytest
from langgraph.types import Interrupt

from status_saver import read_task_statuses
from status_saver._core.codec import Answer, dump_record, split_loss
from status_saver._core.values import same
from status_saver._core.view import view
from status_saver._core.writes import batches
from status_saver._locks.backend import key

from .core.rows import saved

ASK, GIVEN, ERROR, NONE = "__interrupt__", "__resume__", "__error__", "__no_writes__"
NULL = "00000000-0000-0000-0000-000000000000"
A, B = Interrupt("a", "a" * 32), Interrupt("b", "b" * 32)


def record(question, **fields):
    ((write,), task) = dump_record(Answer(question.id, question.id, "yes", True, 1, **fields))
    return (task, *write)


@pytest.mark.parametrize(
    ("rows", "finished", "pending"),
    [
        ([("t", ASK, [A])], False, (A,)),
        ([("t", ASK, A), ("t", GIVEN, ["one"])], False, (A,)),
        ([("t", ASK, [A]), ("t", ERROR, "Boom()")], False, (A,)),
        ([("t", ASK, [A]), ("t", GIVEN, ["yes"]), ("t", NONE, None)], True, ()),
        ([("t", ASK, [A]), ("t", "__error_source_node__", "n")], False, ()),
        ([("t", ASK, [A, B]), ("child", ASK, [A]), ("child", "__return__", None)], False, (B,)),
        ([("t", ASK, [A, B]), record(A)], False, (B,)),
        ([("t", ASK, [A]), record(A, state="spent")], False, (A,)),
        ([("t", ASK, [A]), record(A, state="unseen")], False, (A,)),
        ([("t", ASK, [A]), ("t", GIVEN, ["yes"]), record(A, root_task="t", task="t")], False, (A,)),
    ],
)
def test_status_from_rows_in_either_order(rows, finished, pending):
    for ordered in (rows, rows[::-1]):
        status = read_task_statuses(ordered)["t"]
        assert (status.finished, status.pending_interrupts) == (finished, pending)


def test_input_and_our_records_are_no_tasks():
    assert read_task_statuses([(NULL, GIVEN, "yes"), (NULL, "log", 1), record(A)]) == {}
    assert read_task_statuses(None) == {}


def test_an_unknown_reader_loses_only_answered_questions():
    rows = [("t", ASK, [A]), ("t", ERROR, "old"), ("t", "log", 1), ("u", GIVEN, [1])]
    assert view(saved(*rows), latest=True, for_state=False).pending_writes == rows[1:]
    assert view(saved(*rows), latest=False, for_state=False).pending_writes == rows
    assert view(saved(*rows), latest=True, for_state=True).pending_writes == [rows[2]]


@pytest.mark.parametrize(
    ("writes", "stored"),
    [
        ([], []),
        ([(GIVEN, [1])], [[(GIVEN, [1]), (NONE, None)]]),
        ([(GIVEN, [1, 2]), ("log", 1)], [[(GIVEN, [1, 2]), ("log", 1)], [(GIVEN, [1, 2])]]),
        ([(ASK, [A]), (GIVEN, [1])], [[(ASK, [A]), (GIVEN, [1])]]),
        ([("log", 1), (ERROR, "e")], [[(ERROR, "e")]]),
        ([(ERROR, "e"), ("log", 1)], [[(ERROR, "e"), ("log", 1)]]),
    ],
)
def test_what_is_stored_for_a_batch(writes, stored):
    assert batches(writes, "t") == stored


def test_the_runs_own_answer_is_never_marked_finished():
    assert batches([(GIVEN, "yes")], NULL) == [[(GIVEN, "yes")]]


@dataclasses.dataclass
class Form:
    total: int


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((1, {"a": 1, "b": 2}), [1, {"b": 2, "a": 1}], True),
        (Form(1), {"total": 1}, False),
        (float("nan"), float("nan"), True),
        ([True], [1], False),
        (Form(1), Form(2), False),
        ("1", 1, False),
    ],
)
def test_values_are_compared_as_they_would_be_stored(a, b, expected):
    assert same(a, b) is expected


def test_a_record_of_a_later_format_is_an_error():
    with pytest.raises(ValueError, match="Upgrade status_saver"):
        read_task_statuses([("t", GIVEN, {"__status_saver__": 2})])
    with pytest.raises(ValueError, match="Upgrade status_saver"):
        split_loss({"__status_saver__": [2, "anything"]})


def test_lock_keys_stay_the_same_so_that_mixed_releases_share_locks():
    assert key("public", "order-7") == 822624750049816642
