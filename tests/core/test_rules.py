"""What happens to all that a caller can send, for each way in which a thread can stand."""

import re
from typing import get_args

import pytest
from langgraph.types import Command, Interrupt, Send

from status_saver._errors import Reason
from status_saver._format.digest import digest
from status_saver._format.pending_writes import PendingWrites
from status_saver._format.records import Answer, Marker, dump_record
from status_saver._names import handler_ids
from status_saver._resume import messages
from status_saver._resume.facts import Sender
from status_saver._resume.rules import decide, refusal_error

from .admitting import NOW, admitted, case, outcome
from .rows import (
    A2,
    ERROR,
    GIVEN,
    HANDLED,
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
        (ONE, {a: 1, UNKNOWN: 2}, "unknown_id"),
        (ONE, {UNKNOWN: 1}, "unknown_id"),
        (TWO, {a: 1, b: None}, {a: 1, b: None}),
        (ONE_LEFT, {a: "yes"}, "repeat"),
        (ONE_LEFT, {a: "no"}, "conflict"),
        (ONE_LEFT, {a: "no", b: 2}, "conflict"),
        (ONE_LEFT, {a: "yes", b: 2}, {b: 2}),
        (ONE_LEFT, {a: "yes", UNKNOWN: 2}, "unknown_id"),
        (SECOND, {a: "no"}, "conflict"),
        (SECOND, {a: "no", a2: 2}, "conflict"),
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
        (NEVER_ASKED, "yes", "no_question"),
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


def test_an_unknown_thread_is_refused_though_langgraph_would_start_it():
    assert outcome([], "yes", tasks=["__start__"]) == "unknown_thread"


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
    assert outcome(failed, {a: "no", b: 2}, options={"strict": False}) == "conflict"
    waiting = [saved(asks(T, B), worked), START]
    assert outcome(waiting, {a: "no", b: 2}, options={"strict": False}) == {b: 2}


@pytest.mark.parametrize(
    ("resume", "reason"),
    [("late", "no_question"), ({UNKNOWN: "late"}, "unknown_id"), ({a: "yes"}, "repeat")],
)
def test_an_update_is_refused_with_an_answer_that_goes_nowhere(resume, reason):
    assert outcome(FINISHED, resume, changes=True) == reason


REWORDED = ("record", GIVEN, dump_record(Marker("reworded", {UNKNOWN: T}))[0][0][1])


@pytest.mark.parametrize(
    ("thread", "sender", "expected"),
    [
        (ONE, Sender(), {a: "new"}),
        ([saved(asks(T, A)), saved(), saved(), START, *FINISHED], Sender(), {a: "new"}),
        (RAISED, Sender(), {a: "new"}),
        ([EDIT, *ONE], Sender(), {FIRST: "new"}),
        ([saved(at_breakpoint()), START], Sender(), {FIRST: "new"}),
        # The turn has had another question, or its input withdrew one.
        (SECOND, Sender(), "id_required"),
        ([saved(asks(T, A), (T, GIVEN, ["unwrapped"])), START], Sender(), "id_required"),
        (ONE_LEFT, Sender(), "id_required"),
        ([saved(asks(U, B), nodes="u"), *[saved()] * 20, PASSED, START], Sender(), "id_required"),
        ([saved(asks(T, A), REWORDED), START], Sender(), "id_required"),
        ([saved(asks(U, B), nodes="u"), START, *ONE], Sender(), "id_required"),
        (BREAKPOINT, Sender(), "id_required"),
        # The sender's own last run showed the question, or stopped at the breakpoint.
        (NEXT_ASKS, Sender(shown={b}), {b: "new"}),
        (NEXT_ASKS, Sender(shown={a}), "id_required"),
        (BREAKPOINT, Sender(shown={HEAD}), {FIRST: "new"}),
        (BREAKPOINT, Sender(shown={a}), "id_required"),
        # The config names the checkpoint.
        (NEXT_ASKS, Sender(named_step=PendingWrites([asks(U, B)])), {b: "new"}),
        (SECOND, Sender(named_step=PendingWrites(SECOND[0].pending_writes)), "id_required"),
    ],
)
def test_by_default_an_answer_without_an_id_must_not_be_for_an_earlier_question(
    thread, sender, expected
):
    assert outcome(thread, "new", options={}, sender=sender) == expected
    assert outcome(thread, "new", options={"require_ids": True}, sender=sender) == "id_required"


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
    assert send(in_subgraph[:2], "no") == "conflict"  # under durability="exit"
    assert send(in_subgraph, "yes") == "repeat"
    assert (
        send(in_subgraph, "yes", options={"protect_answers": False, "require_ids": False}) == GO_ON
    )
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
        (ONE_LEFT, {b: 1}, [a, b], {b: 1}),
        (NEXT_ASKS, {b: 1}, [], {b: 1}),  # its id shows that the sender has seen it
        (ONE, "yes", [a], {a: "yes"}),
        (ONE, "yes", [], "question_changed"),
        (NEXT_ASKS, "no", [a], "conflict"),
        (FINISHED, "yes", [a], "repeat"),
        (RAISED, {a: "no"}, [a], "conflict"),
        (RAISED, {a: "yes"}, [a], "repeat"),
        (RAISED, "no", [a], "conflict"),
        (NEVER_ASKED, "yes", [], "no_question"),
    ],
)
def test_an_answer_that_waited_for_the_lock(thread, resume, seen, expected):
    for changes in (False, True):
        assert outcome(thread, resume, seen=set(seen), changes=changes) == expected


def test_where_questions_share_an_id_an_answer_that_waited_goes_to_no_later_one():
    thread = [saved(asks(T, A), (T, GIVEN, ["yes"]), answered(A, state="spent")), START]
    assert outcome(thread, {a: "yes"}, seen={a}) == "repeat"
    assert outcome(thread, {a: "yes"}) == {a: "yes"}


def test_an_answer_that_a_live_run_has_is_a_repeat():
    assert outcome(DIED, {a: "yes"}, seen=set(), repeat=True, changes=True) == "repeat"


@pytest.mark.parametrize(
    "input", [None, {}, Command(update={"a": 1}), Command(goto="t"), Command(graph="g")]
)
def test_what_has_no_answer_runs_unless_it_is_an_empty_command(input):
    assert outcome(ONE, None, input=input, options={"protect_pauses": False}) == GO_ON
    assert outcome(ONE, None, input=Command()) == "unclear"


@pytest.mark.parametrize("edit", [{"changes": True}, {"goto": "t"}])
def test_a_command_that_edits_is_refused_whole_for_a_different_answer(edit):
    for thread in (ONE_LEFT, NEXT_ASKS, [saved(asks(U, B), nodes="u"), START, *FINISHED]):
        assert outcome(thread, {a: "no"}, **edit) == "conflict"
        assert outcome(thread, {a: "no", b: 1}, **edit) == "conflict"
        assert outcome(thread, {a: "yes", b: 1}, **edit) == {b: 1}
    assert outcome(RAISED, {a: "no"}, **edit) == {a: "no"}


def test_an_answer_from_before_new_input_lets_nothing_go_on():
    thread = [saved(raised(T)), START, *FINISHED]
    assert (outcome(thread, {a: "yes"}), outcome(thread, {a: "no"})) == ("repeat", "conflict")
    assert outcome([saved(raised(T)), START, *ONE], {a: "yes"}) == "question_changed"
    assert outcome([EDIT, START, *ONE], {a: "yes"}) == "question_changed"
    assert outcome(thread, "no") == "no_question"


def test_a_record_is_compared_by_its_digest():
    record = answered(A, "as it loads", state="settled", digest=digest("as it was sent"))
    thread = [saved(asks(T, A), record, raised(T)), START]
    for wrap in (lambda value: value, lambda value: {a: value}):
        assert admitted(thread, wrap("as it was sent")).resent == {a: "as it was sent"}
        assert outcome(thread, wrap("as it loads")) == "conflict"
    assert admitted(RAISED, "no").resent == {}


def test_an_answer_that_no_task_took_is_no_repeat():
    untaken = saved(asks(T, A), (T, GIVEN, ["yes"]), answered(A, state="unseen"), done(T))
    assert outcome([saved(nodes=""), untaken, START], {a: "yes"}) == "question_changed"
    assert outcome([saved(raised(U), nodes="u"), untaken, START], {a: "yes"}) == GO_ON


def test_an_answer_whose_row_was_taken_over_is_still_known():
    used = ["used", a, "yes", None, True, 1, 0, ["a"], None, None]
    record = answered(A2, key=a, slot=1, round=3, earlier=[used, ["replaced", b, *used[2:]]])
    thread = [saved(nodes=""), saved(record), START]
    assert [outcome(thread, r) for r in ({a: "yes"}, {a: "no"}, {b: "yes"})] == [
        "repeat",
        "conflict",
        "unknown_id",
    ]


@pytest.mark.parametrize("thread", [ONE, TWO, RAISED, [EDIT, *ONE]])
def test_an_answer_for_a_node_that_is_gone_is_refused(thread):
    assert outcome(thread, {a: 1, b: 2}, nodes="u") == "question_changed"
    moved = outcome(thread, {a: 1}, nodes="u", tasks=["new"], goto="u")
    assert moved == ("question_changed" if thread is RAISED else {a: 1})
    assert outcome(thread, {a: 1}, tasks=["the same node, with new triggers"]) == {a: 1}


def test_an_answer_does_not_drop_the_question_of_another_node_that_is_gone():
    assert decide(case(TWO, {b: 2}, nodes="u")) is messages.WOULD_DROP_QUESTION
    assert outcome(ONE, "yes", nodes="u") == "question_changed"


def test_an_error_handlers_question_is_answered_and_corrected_like_any_other():
    handler = handler_ids(HEAD, 1, "t", T, ns="")[0]
    rows = (raised(T), (T, HANDLED, "t"), asks(handler, B))
    assert admitted([saved(*rows), START], {b: 1}).answers[0].root_task == handler
    assert outcome([saved(*rows, answered(B, by=handler), raised(handler)), START], 1) == {b: 1}


@pytest.mark.parametrize(
    ("thread", "resume", "more", "fields"),
    [
        (ONE, {a: 1}, {}, {"root_task": T, "any_id": True}),
        (ONE, 1, {}, {"root_task": T, "any_id": True, "by_id": False}),
        ([saved(asks(T, A, B))], {a: 1}, {}, {"root_task": T}),
        ([saved(asks("@task", A), asks(T, B))], {a: 1}, {}, {}),
        (
            [saved(asks("gone", A), done(T), nodes="tu")],
            {a: 1},
            {},
            {"any_id": True},
        ),
        ([saved(asks("@task", A), (U, HANDLED, "u"))], {a: 1}, {}, {}),
        ([EDIT, *ONE], {a: 1}, {}, {"any_id": True}),
        ([EDIT, *ONE], 1, {}, {"key": "any-1", "id": None, "by_id": False, "any_id": True}),
        (NEVER_ASKED, {a: 1}, {"subgraphs": [saved(asks("x", A), ns="t", parents={"": HEAD})]}, {}),
    ],
)
def test_the_record_has_the_question_who_answered_and_when(thread, resume, more, fields):
    record = Answer(a, a, 1, True, 1, question=("a",), digest=digest(1), at=NOW, by="ann")
    assert admitted(thread, resume, metadata={"answered_by": "ann"}, **more).answers == [
        record._replace(**fields)
    ]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ((answered(A), raised(T)), "replaced"),
        ((answered(A, state="unseen"), raised(T)), "unused"),
        ((answered(A, state="spent"), (T, GIVEN, ["yes"])), "used"),
    ],
)
def test_the_record_keeps_the_one_that_it_replaces(rows, reason):
    (record,) = admitted([saved(asks(T, A), *rows), START], {a: "no"}).answers
    if reason == "replaced":  # and again
        again = (T, *dump_record(record)[0][0])
        (third,) = admitted([saved(asks(T, A), again, raised(T)), START], {a: 3}).answers
        assert [each.value for each in third.previous] == ["yes", "no"]
    assert (record.resume_no, record.value) == (2, "no")
    assert [(each.value, each.outcome) for each in record.previous] == [("yes", reason)]


@pytest.mark.parametrize(
    ("thread", "resume", "ids"),
    [
        (TWO, 1, [a, b]),
        ([saved(source="update", nodes="tu"), *TWO], 1, [a, b]),
        (RAISED, {UNKNOWN: 1}, [a]),
        (ONE_LEFT, {UNKNOWN: 1}, [b]),
    ],
)
def test_a_refusal_names_the_questions_that_can_be_answered(thread, resume, ids):
    c = case(thread, resume)
    assert list(refusal_error("t", decide(c), c).open_ids) == ids
    assert not c.thread.is_finished and case(FINISHED, 1).thread.is_finished


SUBGRAPH_DONE = [saved(asks(T, A), answered(A, asker="inner", state="settled"), done(T)), START]


@pytest.mark.parametrize(
    ("thread", "resume", "more", "refusal"),
    [
        (DIED, {a: "yes"}, {"seen": set(), "repeat": True}, messages.RUNNING),
        (SUBGRAPH_DONE, {a: "no"}, {"moved": True}, messages.NOT_REPLAYED),
        (NEXT_FAILED, {a: "no"}, {}, messages.IN_USE),
        (NEXT_ASKS, {a: "no"}, {}, messages.CONFLICT),
        ([EDIT, *SECOND], {a2: 1}, {}, messages.RESTARTED),
        ([EDIT, *ONE], {UNKNOWN: 1}, {}, messages.UNKNOWN_ID),
        ([EDIT, START, *ONE], {a: 1}, {}, messages.CHANGED),
        ([EDIT, saved(asks(T, A2), (T, GIVEN, ["bare"])), START], {a2: 1}, {}, messages.RESTARTED),
        (
            [EDIT, saved(asks(T, B), answered(A, asker="inner")), START],
            {b: 1},
            {},
            messages.RESTARTED,
        ),
        ([EDIT, saved(), *ONE], {a: 1}, {}, messages.CHANGED),
        (
            [EDIT, EDIT._replace(pending_writes=[asks(U, B)]), EDIT, *ONE],
            {a: 1},
            {},
            messages.RESTARTED,
        ),
    ],
)
def test_a_refusal_names_the_way_out_that_fits(thread, resume, more, refusal):
    assert decide(case(thread, resume, **more)) is refusal


def test_each_refusal_has_a_reason_and_a_whole_message():
    for refusal in (each for each in vars(messages).values() if isinstance(each, messages.Refuse)):
        assert refusal.reason in get_args(Reason)
        assert refusal.problem.endswith(".") and not re.search(
            "(with|Send|or) None[.,]", refusal.problem
        )
    assert messages.AMBIGUOUS_AFTER_UNWRAPPED_FAILURE.reason == "conflict"


def test_an_answer_that_can_be_corrected_is_a_repeat_though_a_later_one_came():
    first = answered(A, "lossy", digest=digest("one"))
    rows = (asks(T, A), first, raised(T), answered(B, "two", by=U, round=2), done(U))
    assert outcome([saved(*rows, nodes="tu"), START], "one") == GO_ON
    rows = (asks(T, A), answered(A, "one"), *rows[2:])
    assert outcome([saved(*rows, nodes="tu"), START], "one") == GO_ON


@pytest.mark.parametrize(
    ("rows", "nodes", "expected"),
    [
        ((asks(U, B),), "tu", GO_ON),  # T never began
        ((asks(U, B), answered(A2, by=U, asker="inner")), "u", "repeat"),  # another answer's work
        ((asks(U, B), raised("a @task that was caught")), "u", "repeat"),
        ((asks(U, B), (U, ERROR, None)), "u", "repeat"),
        ((done(U),), "u", GO_ON),  # it died before its checkpoint
    ],
)
def test_a_job_sent_again_goes_on_only_if_work_has_stalled(rows, nodes, expected):
    assert outcome([saved(*rows, nodes=nodes), PASSED, START], {a: "yes"}) == expected


def test_an_old_checkpoint_that_asked_nothing_takes_an_answer_and_corrects_none():
    for more in ({"moved": True}, {"pinned_inside": True}):
        assert outcome(NEXT_FAILED, "no", **more) == {FIRST: "no"}
    assert outcome([saved(answered(A), raised(T)), START], {a: "no"}, moved=True) == "conflict"


def test_a_subgraph_hides_only_what_its_parent_does_not_know():
    known = saved(asks("inner", A), ns="t:1", parents={"": HEAD})
    assert outcome(RAISED, "no", subgraphs=[known]) == {a: "no"}
    assert outcome([saved(answered(A), raised(T)), START], "no", subgraphs=[known]) == {a: "no"}


def test_what_the_store_does_not_show_contradicts_nothing():
    passed_bare = saved(asks(T, A), done(T))
    assert outcome([saved(raised(U), nodes="u"), passed_bare, START], "no") == "no_question"
    assert outcome([saved(raised(U), nodes="u"), PASSED], {UNKNOWN: 1}) == "unknown_id"
    assert outcome([saved(raised(U), nodes="u"), saved(source="fork"), *ONE], "no") == "no_question"


def test_an_answer_that_has_no_task_yet_is_one_only_while_its_step_lasts():
    waiting = answered(A, asker=None)
    assert outcome([saved(asks(T, A), waiting), START], {a: "yes"}) == GO_ON
    assert (
        outcome([saved(nodes=""), saved(asks(T, A), waiting), START], {a: "yes"})
        == "question_changed"
    )
    offer = answered(A, "go", key="any-1", id=None, asker=None)
    assert case([saved(offer), START], "go").history.last_answers == []
