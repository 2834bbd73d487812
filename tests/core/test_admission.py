"""What happens to all that a caller can send, for each way in which a thread can stand."""

import pytest
from langgraph.types import Interrupt, Send

from .admitting import outcome
from .rows import (
    A2,
    GIVEN,
    HEAD,
    NULL,
    SENDS,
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

GO_ON = {}  # the run goes on, and no question gets an answer
FIRST = None  # stands for the first question that the step asks
a, a2, b = A.id, A2.id, B.id

START = saved(source="input", nodes="")
ONE = [saved(asks(T, A)), START]
TWO = [saved(asks(T, A), asks(U, B), nodes="tu"), START]
ONE_LEFT = [saved(asks(T, A), answered(A), done(T), asks(U, B), nodes="tu"), START]
SECOND = [saved(asks(T, A2), (T, GIVEN, ["yes"]), answered(A)), START]
PASSED = saved(asks(T, A), answered(A), done(T))
PASSED_WITHOUT_ID = saved(asks(T, A), answered(A, by_id=False), done(T))
PASSED_BARE = saved(asks(T, A), (T, GIVEN, ["yes"]), done(T))
FINISHED = [saved(nodes=""), PASSED, START]
NEXT_ASKS = [saved(asks(U, B), nodes="u"), PASSED, START]
NEXT_FAILED = [saved(raised(U), nodes="u"), PASSED, START]
NEXT_DIED = [saved(nodes="u"), PASSED, START]
RAISED = [saved(asks(T, A), answered(A), raised(T)), START]
DIED = [saved(asks(T, A), answered(A)), START]
WORKED = [saved(asks(T, A), answered(A, state="settled"), raised(T)), START]
NEVER_ASKED = [saved(raised(T)), START]
BREAKPOINT = [saved(at_breakpoint(), nodes="u"), PASSED, START]
EDIT = saved(source="update")
IN_SUBGRAPH = saved(asks("inner", B), ns="t:1", parents={"": HEAD})


@pytest.mark.parametrize(
    ("thread", "resume", "expected"),
    [
        (ONE, {a: 1}, {a: 1}),
        (ONE, {a: 1, UNKNOWN: 2}, {a: 1}),
        (ONE, {UNKNOWN: 1}, "unknown_id"),
        (TWO, {a: 1, b: None}, {a: 1, b: None}),
        (ONE_LEFT, {a: "yes"}, "repeat"),
        (ONE_LEFT, {a: "no"}, "conflict"),
        (ONE_LEFT, {a: "no", b: 2}, {b: 2}),
        (ONE_LEFT, {a: "yes", UNKNOWN: 2}, "unknown_id"),
        (SECOND, {a: "no"}, "conflict"),
        (SECOND, {a: "no", a2: 2}, {a2: 2}),
        ([], {a: 1}, "unknown_thread"),
        (FINISHED, {a: "yes"}, "repeat"),
        (FINISHED, {a: "no"}, "conflict"),
        (NEXT_ASKS, {a: "yes"}, "repeat"),
        (NEXT_FAILED, {a: "yes"}, GO_ON),
        (NEXT_FAILED, {a: "no"}, "conflict"),
        (NEXT_FAILED, {UNKNOWN: "yes"}, "unknown_id"),
        (NEXT_DIED, {a: "yes"}, GO_ON),
        (NEXT_DIED, {a: "no"}, "conflict"),
        (RAISED, {a: "yes"}, GO_ON),
        (RAISED, {a: "no"}, {a: "no"}),
        (DIED, {a: "no"}, {a: "no"}),
        (WORKED, {a: "yes"}, GO_ON),
        (WORKED, {a: "no"}, "conflict"),
        (NEVER_ASKED, {a: 1}, "unknown_id"),
        (BREAKPOINT, {a: "yes"}, "repeat"),
        ([EDIT, *ONE], {a: 1}, {a: 1}),
        ([EDIT, EDIT, *ONE], {a: 1}, {a: 1}),
        ([EDIT, *SECOND], {a2: 1}, "question_changed"),
        ([EDIT, *NEXT_ASKS], {a: "yes"}, "repeat"),
        ([saved(source="update", nodes="u"), *ONE], {a: 1}, "question_changed"),
        ([saved(raised(U), nodes="u"), PASSED_BARE, START], {a: "yes"}, GO_ON),
        ([saved(raised(U), nodes="u"), PASSED_BARE, START], {a: "no"}, "conflict"),
    ],
)
def test_answers_by_id(thread, resume, expected):
    assert outcome(thread, resume) == expected


@pytest.mark.parametrize(
    ("thread", "resume", "expected"),
    [
        (ONE, "yes", {a: "yes"}),
        (ONE, False, {a: False}),
        (ONE, {"form": 1}, {a: {"form": 1}}),
        (ONE, {}, "unclear"),
        (ONE, {a: 1, "typo": 2}, "unclear"),
        (TWO, "yes", "several_open"),
        (ONE_LEFT, "yes", {b: "yes"}),
        (NEXT_ASKS, "yes", {b: "yes"}),
        ([], "yes", "unknown_thread"),
        (FINISHED, "yes", "no_question"),
        (NEXT_FAILED, "yes", GO_ON),
        (NEXT_FAILED, "no", "conflict"),
        (NEXT_DIED, "yes", GO_ON),
        (NEXT_DIED, "no", "conflict"),
        (RAISED, "yes", GO_ON),
        (RAISED, "no", {a: "no"}),
        (WORKED, "yes", GO_ON),
        (WORKED, "no", "conflict"),
        (NEVER_ASKED, "yes", GO_ON),
        (BREAKPOINT, "no", {FIRST: "no"}),
        (BREAKPOINT, {}, {FIRST: {}}),
        ([saved(), START], "yes", {FIRST: "yes"}),
        ([EDIT, *ONE], "yes", {FIRST: "yes"}),
        ([EDIT, *SECOND], "yes", "question_changed"),
        ([saved(source="update", nodes="tu"), *TWO], "yes", "several_open"),
        # Written bare, a breakpoint and a crash look alike.
        ([saved(nodes="u"), PASSED_BARE, START], "no", {FIRST: "no"}),
        ([saved(raised(U), nodes="u"), PASSED_BARE, START], "no", "conflict"),
    ],
)
def test_an_answer_without_an_id(thread, resume, expected):
    assert outcome(thread, resume) == expected


def test_a_correction_without_an_id_needs_one_question_to_correct():
    rows = (asks(T, A), answered(A), raised(T), asks(U, B), answered(B, "ok", by=U), raised(U))
    thread = [saved(*rows, nodes="tu"), START]
    assert outcome(thread, "new") == "several_open"
    assert outcome(thread, "ok") == GO_ON


def test_a_job_sent_again_reaches_no_question_that_was_asked_beside_the_failure():
    head = saved(raised(T), asks(U, B), nodes="tu")
    assert outcome([head, PASSED_WITHOUT_ID, START], "yes") == GO_ON
    assert outcome([head, PASSED_WITHOUT_ID, START], "no") == {b: "no"}
    assert outcome([head, PASSED, START], "yes") == {b: "yes"}
    own_failure = saved(raised(U), asks(U, B), nodes="u")
    assert outcome([own_failure, PASSED_WITHOUT_ID, START], "yes") == {b: "yes"}


def test_an_answer_for_a_breakpoint_may_be_sent_again_after_a_failure():
    offer = answered(A, key="any-0", id=None, by_id=False, asker=None, state="unseen")
    assert outcome([saved(offer, raised(T)), START], "yes") == {FIRST: "yes"}
    taken = answered(A, key="any-0", by_id=False)
    thread = [saved(taken, done(T), at_breakpoint(1), raised(U), nodes="tu"), START]
    assert outcome(thread, "yes") == GO_ON
    assert outcome(thread, "no") == {FIRST: "no"}


def test_a_form_is_refused_whole_if_its_task_would_go_on_with_another_answer():
    worked = answered(A, state="settled", asker="inner")
    failed = [saved(asks(T, A, B), worked, raised(T)), START]
    assert outcome(failed, {a: "no", b: 2}) == "conflict"
    assert outcome(failed, {a: "yes", b: 2}) == {b: 2}
    assert outcome([saved(asks(T, B), worked), START], {a: "no", b: 2}) == {b: 2}


@pytest.mark.parametrize("resume", ["late", {UNKNOWN: "late"}, {a: "yes"}])
def test_an_update_goes_through_beside_an_answer_that_goes_nowhere(resume):
    assert outcome(FINISHED, resume, changes=True) == GO_ON


def test_a_question_that_only_a_failed_subgraph_lists_takes_its_answer():
    assert outcome(NEVER_ASKED, {b: 1}, subgraphs=[IN_SUBGRAPH]) == {b: 1}
    assert outcome(NEVER_ASKED, "yes", subgraphs=[IN_SUBGRAPH]) == {b: "yes"}
    assert outcome(RAISED, "no", subgraphs=[IN_SUBGRAPH]) == "several_open"
    earlier_step = saved(asks("inner", B), ns="t:1", parents={"": "another"})
    assert outcome(NEVER_ASKED, {b: 1}, subgraphs=[earlier_step]) == "unknown_id"
    moved_on = saved(ns="t:1", id=f"{HEAD}0", parents={"": HEAD})
    for order in ([IN_SUBGRAPH, moved_on], [moved_on, IN_SUBGRAPH]):
        assert outcome(NEVER_ASKED, {b: 1}, subgraphs=order) == "unknown_id"


def test_where_history_was_pruned_a_job_sent_again_still_goes_on():
    assert outcome([saved(raised(T))], {a: "yes"}) == GO_ON
    assert outcome([saved(raised(T))], {a: "yes"}, every_step=False) == "unknown_id"


@pytest.mark.parametrize("by_id", [False, True])
def test_at_a_checkpoint_that_the_thread_has_moved_past(by_id):
    def send(rows, value, **more):
        return outcome([saved(*rows), START], {a: value} if by_id else value, moved=True, **more)

    assert send(PASSED.pending_writes, "no") == {a: "no"}
    assert send(PASSED_BARE.pending_writes, "no") == {a: "no"}
    in_subgraph = (asks(T, A), answered(A, asker="inner", state="settled"), done(T))
    assert send(in_subgraph, "no") == "conflict"
    assert send(in_subgraph, "yes") == GO_ON
    assert send(in_subgraph, "no", pinned_inside=True) == {a: "no"}


def test_after_an_edit_two_questions_that_read_alike_cannot_be_told_apart():
    twins = saved(asks(T, A), asks(U, Interrupt("a", b)), nodes="tu")
    assert outcome([saved(source="update", nodes="tu"), twins, START], {a: 1}) == "question_changed"


def test_a_question_whose_send_was_replaced_is_not_open():
    rows = (asks("old send", A), (NULL, SENDS, Send("u", 1)), asks(U, B))
    assert outcome([saved(*rows, nodes="u"), START], "yes") == {b: "yes"}


@pytest.mark.parametrize(
    ("thread", "resume", "seen", "expected"),
    [
        (ONE_LEFT, {b: 1}, [(a, 0), (b, 0)], {b: 1}),
        (NEXT_ASKS, {b: 1}, [], {b: 1}),  # its id shows that the sender has seen it
        (ONE, "yes", [(a, 0)], {a: "yes"}),
        (ONE, "yes", [], "question_changed"),
        (NEXT_ASKS, "no", [(a, 0)], "conflict"),
        (FINISHED, "yes", [(a, 0)], "repeat"),
        (RAISED, {a: "no"}, [(a, 0)], "conflict"),
        (RAISED, {a: "yes"}, [(a, 0)], "repeat"),
        (RAISED, "no", [(a, 0)], "conflict"),
        (NEVER_ASKED, "yes", [], "no_question"),
    ],
)
def test_an_answer_that_waited_for_the_lock(thread, resume, seen, expected):
    for changes in (False, True):
        assert outcome(thread, resume, seen=set(seen), changes=changes) == expected


def test_where_questions_share_an_id_an_answer_that_waited_is_for_the_one_that_it_saw():
    thread = [saved(asks(T, A), (T, GIVEN, ["yes"]), answered(A, state="spent")), START]
    assert outcome(thread, {a: "yes"}, seen={(a, 0)}) == "repeat"
    assert outcome(thread, {a: "yes"}, seen={(a, 1)}) == {a: "yes"}
    assert outcome(thread, {a: "yes"}) == {a: "yes"}


def test_an_answer_that_a_live_run_has_is_a_repeat():
    assert outcome(DIED, {a: "yes"}, seen=set(), repeat=True, changes=True) == "repeat"
