"""What the rows of a checkpoint mean, and what each reader is shown of them."""

import pytest
from langgraph.types import Interrupt

from status_saver._format.pending_writes import PendingWrites, TaskStatus, read_task_statuses
from status_saver._format.state_view import view
from status_saver._format.step import Step
from status_saver._names import handler_ids

from .rows import (
    ASK,
    ERROR,
    GIVEN,
    HANDLED,
    HEAD,
    NULL,
    A,
    B,
    T,
    U,
    answered,
    asks,
    at_breakpoint,
    done,
    raised,
    saved,
)

HANDLER, DEFAULT_HANDLER = handler_ids(HEAD, 1, "t", T, ns="")


@pytest.mark.parametrize(
    ("rows", "finished", "pending"),
    [
        ([asks(T, A)], False, (A,)),
        ([(T, ASK, A), (T, GIVEN, "one")], False, (A,)),
        ([asks(T, A), raised(T)], False, (A,)),
        ([asks(T, A), (T, GIVEN, ["yes"]), done(T)], True, ()),
        ([asks(T, A), (T, HANDLED, "t")], False, ()),
        ([asks(T, A, B), asks("child", A), done("child")], False, (B,)),
        ([asks(T, "no id"), asks(U, "nor this"), done(U)], False, ("no id",)),
        ([asks(T, A, B), answered(A)], False, (B,)),
        ([asks(T, A), answered(A, state="settled")], False, ()),
        ([asks(T, A), answered(A, state="spent")], False, (A,)),
        ([asks(T, A), answered(A, state="unseen")], False, (A,)),
        ([asks(T, A), (T, GIVEN, ["yes"]), answered(A)], False, (A,)),
        ([asks(T, A), (T, GIVEN, ["yes"]), answered(A, slot=1)], False, ()),
        ([asks(T, A), (U, GIVEN, ["yes"]), answered(A, asker=U)], False, ()),
        ([asks(T, A), asks(U, A), answered(A, asker=U, state="held")], False, (A,)),
        ([asks(T, A), asks(U, B), answered(A, asker=U, state="held")], False, ()),
    ],
)
def test_status_from_rows_in_either_order(rows, finished, pending):
    for ordered in (rows, rows[::-1]):
        status = read_task_statuses(ordered)[T]
        assert (status.finished, status.pending_interrupts) == (finished, pending)


def test_a_replaced_question_is_closed_when_only_the_callers_write_was_stored():
    step = PendingWrites([asks(T, B), asks(U, A), answered(A, asker=U, state="held")])
    assert list(step.open) == [B.id]


def test_a_status_has_all_that_the_rows_show():
    assert read_task_statuses([asks(T, A), raised(T), (T, "log", 1), (U, GIVEN, [1])]) == {
        T: TaskStatus(output=(("log", 1),), interrupts=(A,), error="Boom()"),
        U: TaskStatus(),
    }


def test_a_question_knows_each_task_that_lists_it_and_a_lone_answer_is_a_list():
    step = PendingWrites([asks(T, A), asks(U, A, B), (T, GIVEN, "one"), answered(B, slot=1)])
    assert (step.open, step.resume_values) == ({A.id: (A, [T, U])}, {T: ["one"]})
    assert not PendingWrites([asks(T, A), answered(A)]).waiting(T)
    assert not PendingWrites([asks(T, "no id"), done(T)]).waiting(T)


def test_input_and_our_records_are_no_tasks():
    assert read_task_statuses([(NULL, GIVEN, "yes"), (NULL, "log", 1), answered(A)]) == {}
    assert read_task_statuses(None) == {}


@pytest.mark.parametrize(
    ("rows", "failed"),
    [
        ([asks(T, A)], False),
        ([raised(T)], True),
        ([(T, ERROR, None)], True),
        ([(T, ERROR, {})], True),
        ([(T, ERROR, None), asks(T, A)], False),
        ([raised(T), asks(T, A)], True),
        ([raised(T), done(T)], False),
        ([raised(T), (T, HANDLED, "t")], False),
    ],
)
def test_the_error_row(rows, failed):
    assert PendingWrites(rows).failed(T) is PendingWrites(rows).any_failed is failed


@pytest.mark.parametrize(
    ("rows", "listed"),
    [
        ([asks(T, A), answered(A), raised(T)], (A,)),
        ([asks(T, A, B), answered(A, asker="inner"), raised(T)], (B, A)),
        ([answered(A, question=["a"]), raised(T)], (A,)),
        ([answered(A, by="above", asker=T, question=["a"]), raised(T)], (A,)),
        ([answered(A, question=["a"]), raised(U)], ()),
        ([answered(A), raised(T)], ()),
        ([asks(T, A), answered(A)], ()),
        ([asks(T, A), answered(A), raised(U)], ()),
        ([asks(U, B), answered(B, by=U), raised(U), done(T)], ()),
        ([asks(T, A), answered(A, state="settled"), raised(T)], ()),
        ([asks(T, A), answered(A, asker=U), done(U), raised(T)], ()),
        ([asks(T, A), answered(A, asker=U), (U, GIVEN, ["yes"]), raised(T)], ()),
        ([asks(T, A), answered(A, asker=U), asks(U, A), raised(U)], ()),  # T caught the failure
    ],
)
def test_a_question_is_listed_while_the_answer_that_its_node_raised_on_can_be_corrected(
    rows, listed
):
    assert PendingWrites(rows).listed(T) == listed


def test_a_breakpoint_counts_until_a_later_answer_is_taken():
    assert not PendingWrites([asks(T, A)]).at_breakpoint
    assert PendingWrites([at_breakpoint(0), answered(A, state="unseen")]).at_breakpoint
    assert not PendingWrites([at_breakpoint(0), answered(A)]).at_breakpoint
    assert PendingWrites([at_breakpoint(1), answered(A)]).at_breakpoint


def test_the_last_record_for_an_id_counts():
    rows = [answered(A, round=3), answered(A, key="other", round=2), answered(B, state="unseen")]
    for step in (PendingWrites(rows), PendingWrites(rows[::-1])):
        assert step.answer_to[A.id].resume_no == 3
        assert (step.last_resume, step.next_resume) == (3, 4)
    assert PendingWrites(None).next_resume == 1


def shown(*rows, latest=True, for_state=True):
    return view(saved(*rows), latest=latest, for_state=for_state).pending_writes


def test_an_unknown_reader_loses_only_answered_questions():
    rows = [asks(T, A), raised(T), (T, "log", 1), (U, GIVEN, [1]), answered(A)]
    assert shown(*rows, for_state=False) == rows[1:]
    assert shown(*rows, latest=False, for_state=False) == rows
    assert shown(*rows) == [rows[2], rows[4]]
    assert shown(*rows, latest=False) == [*rows[:3], rows[4]]


def test_get_state_sees_what_is_listed():
    assert shown((T, "log", 1)) == [(T, "log", 1)]
    assert shown((T, ASK, A), raised(T)) == [(T, ASK, A), raised(T)]
    assert shown(asks(T, A, B), answered(A)) == [answered(A), asks(T, B)]
    assert shown((T, GIVEN, [1]), done(T)) == [(T, GIVEN, [1]), done(T)]
    record = answered(A, question=["a"])
    assert shown(record, raised(T)) == [record, raised(T), asks(T, Interrupt("a", A.id))]


@pytest.mark.parametrize("handler", [HANDLER, DEFAULT_HANDLER])
def test_a_handlers_question_is_shown_as_that_of_the_task_that_it_took_over(handler):
    rows = [asks(T, A), raised(T), (T, HANDLED, "t"), asks(handler, B)]
    assert shown(*rows) == shown(*rows, latest=False) == [raised(T), asks(handler, B), asks(T, B)]
    assert shown(*rows, for_state=False) == rows[1:]
    assert shown(*rows, done(handler)) == [raised(T), (T, HANDLED, "t"), done(handler)]


def test_a_handler_is_found_in_a_subgraph_too():
    (inner, _) = handler_ids(HEAD, 5, "t", T, ns="team:1")
    rows = [(T, HANDLED, "t"), asks(inner, B), asks(HANDLER, A)]
    assert Step(saved(ns="team:1", step=4)._replace(pending_writes=rows)).error_handlers == {
        T: inner
    }
