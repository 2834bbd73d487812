"""Answers that go by their question's words, and the ids that follow those words."""

import dataclasses

import pytest
from langgraph.types import Interrupt

from status_saver._format.records import Marker, dump_record
from status_saver._format.step import is_asked_in
from status_saver._names import is_question_id
from status_saver._resume.matching import QuestionMatcher

from .rows import A2, GIVEN, A, B, T, U, answered, asks, raised
from .test_delivery import INNER, Run, new, task

Refund, Charge = (dataclasses.make_dataclass(name, ["amount"]) for name in ("Refund", "Charge"))
NS = f"t:{T}"


def lossy(value):
    return vars(value) if dataclasses.is_dataclass(value) else value


def note(what, **tasks):
    (write,), id = dump_record(Marker(what, tasks))
    return id, *write


def test_a_question_that_the_store_gives_back_whole_keeps_langgraphs_id_unless_it_is_used():
    words = QuestionMatcher(True, lossy)
    for value in ("a", {"n": (1,)}):
        assert words.id_for(Interrupt(value, A.id), NS) == A.id
    first = words.id_for(A, NS, [A.id].__contains__)
    second = words.id_for(A, NS, [A.id, first].__contains__)
    assert first == "5a01000055fb3bf1776455041f5e29e5" != second and is_question_id(second)
    assert is_asked_in(NS, second, 0) and not is_asked_in("other", second, 9)
    assert is_asked_in(NS, A2.id, 1) and is_asked_in(NS, A.id, 1) and not is_asked_in(NS, A2.id, 0)


def test_an_id_of_ours_knows_what_the_store_has_lost():
    words = QuestionMatcher(True, lossy)
    shown = Interrupt({"amount": 1}, words.id_for(Interrupt(Refund(1), A.id), NS))
    asked = (Refund(1), Charge(1), Refund(2), {"amount": 1})
    assert [words.matches(shown, each) for each in asked] == [True, False, False, True]
    bare = Interrupt({"amount": 1}, A.id)
    assert [words.matches(bare, each) for each in asked] == [True, True, False, True]


def test_a_key_picks_what_counts_and_a_question_that_it_cannot_read_counts_whole():
    words = QuestionMatcher(lambda question: question.amount, lossy)
    shown = Interrupt({"amount": 1}, words.id_for(Interrupt(Refund(1), A.id), NS))
    assert words.matches(shown, Charge(1)) and not words.matches(shown, Refund(2))
    assert words.matches(A, "a") and not words.matches(A, "b")


def test_changes_name_keys_and_no_values():
    before = {"same": 1, "items": [Refund(1)], "gone": 1, "text": "x"}
    after = {"same": 1, "items": [Refund(2)], "new": 1, "text": {"a": 1}}
    changes = QuestionMatcher(True, lossy).what_differs
    assert changes(Interrupt(before), after) == "items.0.amount, gone, text, new"
    assert changes(Interrupt("Pay 10?"), "Pay 90?") == "its text, from character 5 on"
    assert changes(Interrupt(1), 2) == "its value"


def test_questions_whose_key_is_none_are_alike_and_come_after_the_others():
    def key(question):
        return None if question.startswith("a") else question

    run = matching([*FORM, answered(B, "ok", slot=1, question=["b"])], match=key)
    assert asked(run, "c", "b", "another", "again") == [None, "ok", "yes", None]


def matching(rows, *accepted, given=(), match=True):
    run = Run(rows, *accepted, match=match)
    run.delivery.start(task(T, rows=rows), given, replay=True)
    return run


def asked(run, *words):
    return [run.ask(each, T, position=n, rows=run.rows) for n, each in enumerate(words)]


FORM = [asks(T, A2), (T, GIVEN, ["yes"]), answered(A, question=["a"])]


def test_calls_take_the_answers_for_their_words_in_any_order_and_each_once():
    run = matching(FORM, new(A2), given=["yes"])
    assert asked(run, "a2", "a", "a") == ["new", "yes", None]
    run.end("paused", T)
    assert [(run.record(q).position, run.record(q).state) for q in (A2, A)] == [
        (0, "live"),
        (1, "live"),
    ]
    assert asked(run, "a2") == [None]  # the task has ended


def test_answers_for_words_that_were_not_asked_are_held_and_taken_up_later():
    run = matching(FORM, new(A2), given=["yes"])
    assert asked(run, "other") == [None]
    run.end("paused", T, asked=[B])
    assert run.delivery.changed == [((A2.value, A2.id), B, 1)]
    rows = [(id, *write) for q in (A, A2) for (write,), id in [dump_record(run.record(q))]]
    assert [run.record(q).state for q in (A, A2)] == ["held", "held"]
    later = matching([*rows, (T, GIVEN, ["yes"])], given=["yes"])  # it died before its RESUME row
    assert asked(later, "other", "a2", "a") == [None, "new", "yes"]
    assert [later.record(q).state for q in (A, A2)] == ["settled", "live"]


def test_an_answer_without_words_on_record_goes_by_position():
    run = matching(FORM[:2], new(A2), given=["yes"])
    assert asked(run, "anything", "a2") == ["yes", "new"]
    in_progress = [asks(T, A), answered(A), raised(T)]  # of 0.1.0, but its question is still stored
    assert asked(matching(in_progress), "other", "a") == [None, "yes"]


def test_answers_that_share_a_row_keep_their_words():
    used = ["used", A.id, "one", None, True, 1, 0, ["a"], None, None]
    record = answered(A2, "two", key=A.id, slot=1, round=2, question=["a2"], earlier=[used])
    run = matching([record, (T, GIVEN, ["one", "two"])], given=["one", "two"])
    assert asked(run, "other", "a2", "a") == [None, "two", "one"]


def test_an_edit_of_a_subgraph_moves_its_answers_to_the_new_tasks():
    run = Run([answered(INNER, asker="old", question=["inner"], state="settled")], match=True)
    rows = [note("carried", **{INNER.id: "new"}), ("new", GIVEN, ["yes"])]
    run.delivery.enter_subgraph(task(T, rows=rows).step)
    run.delivery.start(task(T, "new", rows=rows), ["yes"], replay=True)
    assert [run.ask(words, T, "new", rows=rows) for words in ("edited", "inner")] == [None, "yes"]


@pytest.mark.parametrize(
    ("rows", "accepted", "words", "same_id", "replaces"),
    [
        ([asks(T, A)], [], "a", True, None),
        ([asks(T, A)], [], "new words", False, A),
        ([asks(T, A)], [new(A)], "a", False, None),  # it asks the same again
        ([asks(T, B)], [], "a", True, None),  # that is the question of a task under it
        ([note("reworded", **{A.id: T})], [], "a", False, None),
        (
            [
                asks(
                    T,
                    Interrupt("x", QuestionMatcher(True, lossy).id_for(A, NS, [A.id].__contains__)),
                )
            ],
            [],
            "c",
            False,
            ...,
        ),
    ],
)
def test_the_id_of_a_question_that_a_task_pauses_at(rows, accepted, words, same_id, replaces):
    delivery = matching(rows, *accepted).delivery
    id = delivery.id_for(task(T, rows=rows), Interrupt(words, A.id))
    old = next((change.shown for change in delivery.changed), None)
    assert (id == A.id, old) == (same_id, rows[0][2][0] if replaces is ... else replaces)


def test_an_answer_is_lost_if_its_task_or_its_step_ends_without_it():
    run = matching([asks(T, A), asks(U, B), answered(A2, slot=1)], new(A), new(B, root=U))
    run.delivery.finished((T,))
    assert [run.delivery.has_lost_an_answer(stack) for stack in ((), (T,), (U,))] == [
        True,
        True,
        False,
    ]
    run.delivery.step_ended()
    assert [run.record(q).state for q in (A, B, A2)] == ["unused", "unused", "live"]


def test_an_answer_whose_question_comes_under_a_new_id_is_held_for_its_words():
    for still_listed, state in (([A], "unseen"), ([B], "held")):
        run = Run([asks(T, A)], new(A, any_id=True), match=True)
        assert run.ask("other", T, "fresh") is None
        run.end("paused", T, asked=still_listed)
        assert run.record().state == state
    assert run.ask("a", T, "old", rows=[asks("old", B)]) == "new"


@pytest.mark.parametrize("excuse", [{"match": False}, {"match": True, "with_update": True}])
def test_an_answer_is_not_lost_if_its_question_was_no_approval_or_was_made_needless(excuse):
    run = Run([asks(T, A)], new(A), **excuse)
    run.start(T, takes=False)
    run.delivery.finished((T,))
    assert (run.delivery.has_lost_an_answer(), run.record().state) == (False, "unused")
