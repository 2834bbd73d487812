"""How far back a thread is read, and the pace of a resume that has to wait."""

import itertools

import pytest
from langgraph.types import Command

from status_saver._format.pending_writes import PendingWrites
from status_saver._locks.lease import pauses
from status_saver._resume.history import ClosedQuestion, closed_in
from status_saver._resume.overlap import WaitingResume

from .admitting import read
from .rows import (
    A2,
    GIVEN,
    NULL,
    UNKNOWN,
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

LATELY = 8
STEPS = [saved(done(T))] * 20
START = saved(source="input")
PASSED = saved(asks(T, A), answered(A), done(T))
TYPO = Command(resume={UNKNOWN: 1})


@pytest.mark.parametrize(
    ("head", "input", "loads"),
    [
        (saved(asks(T, A)), Command(resume={A.id: 1}), 0),
        (saved(asks(T, A)), Command(resume="yes"), 0),
        (saved(at_breakpoint()), Command(resume="yes"), 0),
        (saved(asks(T, A), answered(A), raised(T)), Command(resume="yes"), 0),
        (saved(source="update"), Command(resume="yes"), 1),
        # It is refused whatever the past holds.
        (saved(asks(T, A)), TYPO, LATELY),
        (saved(asks(T, A), done(U), nodes="tu"), TYPO, LATELY),
        (saved(asks(T, A), answered(B, asker="inner", state="settled")), TYPO, LATELY),
        (saved(nodes="", values={"branch:to:__end__": None}), TYPO, LATELY),
        (saved(nodes=""), Command(resume="yes", update={"a": 1}), LATELY),
        (saved(at_breakpoint()), TYPO, LATELY),
        # It may be a job that is sent again.
        (saved(raised(T)), TYPO, 21),
        (saved(raised(T), asks(U, B), nodes="tu"), Command(resume="yes"), 21),
        (saved(), TYPO, 21),
        (saved(done(T)), TYPO, 21),
        (saved(asks(T, A), nodes="tu"), TYPO, 21),
        (saved(asks(T, A), answered(B, asker="inner")), TYPO, 21),
        (saved(asks(T, A, B), answered(B, asker="inner", state="settled")), TYPO, 21),
        (saved(asks(T, A)), Command(resume={A.id: 1, UNKNOWN: 1}), 41),
        # Its update must not get in beside a late answer.
        (saved(asks(T, A)), Command(resume={A.id: 1, UNKNOWN: 1}, update={"a": 1}), 41),
        (saved(nodes=""), Command(resume={UNKNOWN: 1}, goto="t"), 41),
    ],
)
def test_how_many_checkpoints_are_read(head, input, loads):
    assert read([head, *STEPS, START, *STEPS], input)[2] == loads


def test_the_search_is_not_bounded_for_a_replay_a_chain_of_edits_or_a_graph_without_triggers():
    assert read([saved(nodes=""), *STEPS], TYPO, superseded=True)[2] == 20
    edits = [saved(at_breakpoint(), source="update")] * 20
    assert read([*edits, saved(asks(T, A)), START], Command(resume="yes"))[1].before_edit.open
    raw = saved(nodes="")
    raw.checkpoint["channel_versions"] = {"own": 1}
    assert read([raw, *STEPS], TYPO)[2] == 20


def test_the_search_ends_where_the_id_is_found():
    assert read([saved(), PASSED, *STEPS], Command(resume={A.id: 1}))[2] == 1


@pytest.mark.parametrize(
    ("head", "resume", "wanted"),
    [
        (saved(asks(T, A)), {UNKNOWN: 1}, False),
        (saved(), {UNKNOWN: 1}, True),
        (saved(asks(T, A), nodes="tu"), {A.id: 1, UNKNOWN: 1}, False),
        (saved(asks(T, A), raised(U)), {A.id: 1, UNKNOWN: 1}, True),
        (saved(asks(T, A), raised(U)), {A.id: 1}, False),
        (saved(asks(T, A), raised(U)), "yes", False),
        (saved(answered(A), raised(T)), "yes", False),
        (saved(answered(A), raised(T)), "no", True),
        (saved(), "yes", False),
    ],
)
def test_subgraphs_are_read_only_if_one_may_hide_the_question(head, resume, wanted):
    assert read([head, START], Command(resume=resume))[1].wants_subgraphs() == wanted


def test_a_saver_that_has_no_parent_to_give_has_forgotten():
    history = read([saved(raised(T)), START], None)[1]
    history.add(None)
    assert history.may_be_pruned and history.wanted() is None


def test_a_thread_that_was_written_bare_shows_the_answers_that_it_may_have_had():
    rows = (asks(T, A2), (T, GIVEN, ["one", "two"]), (NULL, GIVEN, "three"), (NULL, "log", 1))
    (closed,) = read([saved(), saved(*rows), START], Command(resume="x"))[1].last_answers
    assert (closed.id, closed.values, closed.by_id) == (A2.id, ("two", "three"), False)


def test_closed_questions_come_newest_first_with_all_that_their_records_hold():
    used = ["used", A.id, "one", "digest", False, 1, 0, ["a"], None, None]
    rows = [answered(B, "two", round=2, earlier=[used]), answered(A2, "three", round=3)]
    assert closed_in(PendingWrites(rows), None) == [
        ClosedQuestion(A2.id, "answered", ("three",), None, True, 3),
        ClosedQuestion(B.id, "answered", ("two",), None, True, 2),
        ClosedQuestion(A.id, "answered", ("one",), "digest", False, 1),
    ]
    assert closed_in(PendingWrites([asks(T, A)]), "dropped") == [ClosedQuestion(A.id, "dropped")]


def test_new_input_drops_an_open_question_and_ends_what_counts_as_the_last_answer():
    history = read([saved(), START, saved(asks(T, A), answered(B))], TYPO)[1]
    assert (history.find(A.id).reason, history.last_answers, history.may_be_pruned) == (
        "dropped",
        [],
        False,
    )
    assert read([saved(source="fork"), saved(asks(T, A)), START], TYPO)[1].before_edit


def wait(resume, asked=()):
    return WaitingResume(read([], Command(resume=resume))[0], asked)


def look(wait, *thread, at=0.0):
    wait.look(read([*thread, START], Command(resume={A.id: 0}), waited=True)[1], at)
    return wait


def test_pauses_double_up_to_a_limit():
    assert [*itertools.islice(pauses(), 8)] == [0.001 * 2**n for n in range(6)] + [0.05] * 2


def test_it_looks_at_the_thread_ever_less_often_and_only_for_an_answer():
    waiting = wait("yes")
    assert waiting.should_look(0) and waiting.may_take_lock is waiting.is_repeat is False
    assert [look(waiting, saved()).should_look(at) for at in (0.04, 0.05)] == [False, True]
    assert [look(waiting, saved(), at=1).should_look(at) for at in (1.9, 2)] == [False, True]
    assert wait(None).may_take_lock and not wait(None).should_look(9)


def test_it_has_seen_what_was_open_or_streamed_when_it_came():
    waiting = look(wait("yes", [B.id]), saved(asks(T, A)))
    assert waiting.may_take_lock
    assert look(waiting, saved(asks(T, A2)), at=1).seen == {A.id, B.id}


def test_a_question_from_another_process_is_given_a_moment_to_be_stored():
    waiting = look(wait("yes", None), saved())
    assert not waiting.may_take_lock
    assert look(waiting, saved(asks(T, A)), at=0.05).seen == {A.id}
    assert look(look(wait("yes", None), saved()), saved(), at=0.05).may_take_lock
    for head in (saved(asks(T, A)), saved(answered(A))):
        assert look(wait("yes", None), head).may_take_lock


@pytest.mark.parametrize(
    ("resume", "asked", "thread", "repeat"),
    [
        ({A.id: "yes"}, [], [saved(asks(T, A), answered(A))], True),
        ({A.id: "no"}, [], [saved(asks(T, A), answered(A))], False),
        ({A.id: "yes", B.id: 1}, [], [saved(asks(T, A), answered(A))], False),
        ({A.id: "yes"}, [A.id], [saved(), PASSED], True),
        ({A.id: "yes"}, [A.id], [saved(asks(T, A), answered(A))], True),
        ({A.id: "yes"}, [A.id], [saved(asks(T, A), answered(A), (T, GIVEN, ["yes"]))], False),
        ("yes", [A.id], [saved(), PASSED], True),
        ("no", [A.id], [saved(), PASSED], False),
        ("yes", [], [saved(asks(U, B)), PASSED], False),
        ("yes", [], [saved(asks(U, B), answered(B, state="unseen")), PASSED], False),
    ],
)
def test_it_need_not_wait_for_a_run_that_has_its_answer(resume, asked, thread, repeat):
    assert look(wait(resume, asked), *thread).is_repeat == repeat
