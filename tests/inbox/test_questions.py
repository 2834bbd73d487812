"""`questions`: the inbox across threads, which needs no index."""

import contextlib
import time
from datetime import datetime, timedelta, timezone

import pytest
from langgraph.func import task
from langgraph.types import Command, interrupt

from status_saver import StatusSaver
from status_saver._run import run

from ..support.graphs import Boom, ask, chain, config, fan, say
from ..support.savers import spy

SAFE = {
    "require_ids": True,
    "match_questions": True,
    "protect_pauses": True,
    "protect_answers": True,
}


def review(state):
    verdict = interrupt({"assignee": state["amount"]})
    if verdict == "malformed":
        raise Boom
    return {"log": [verdict]}


@pytest.fixture
def desk(app):
    """Threads 0 to 4, which ask Ann and Bob in turn. The first three belong to Acme."""
    g = app.compile(chain(review=review))
    for n in range(5):
        thread = {**config(str(n)), "metadata": {"tenant": "acme" if n < 3 else "initech"}}
        g.invoke({"log": [], "amount": ["ann", "bob"][n % 2]}, thread)
    return g


def threads_of(questions):
    return "".join(question.thread_id for question in questions)


def times(app):
    return {question.value: question.asked_at for question in app.questions()}


def now():
    return datetime.now(timezone.utc)


def test_questions_are_ordered_filtered_and_can_be_answered_as_they_are(app, desk):
    app.needs_metadata()

    def is_anns(question):
        return question.value["assignee"] == "ann"

    assert threads_of(app.questions()) == "43210"
    assert threads_of(app.questions(oldest_first=True)) == "01234"
    assert threads_of(app.questions(filter={"tenant": "acme"})) == "210"
    assert threads_of(app.questions(filter={"tenant": "acme"}, where=is_anns, limit=1)) == "2"
    assert app.questions(limit=0) == []
    for question in app.iterate(app.saver(), "questions", where=is_anns):
        assert desk.resume({question.id: "yes"}, question.config)["log"] == ["yes"]
    assert threads_of(app.questions()) == "31"
    assert app.status("0").metadata == {"tenant": "acme"}


@pytest.mark.parametrize(("oldest_first", "expected"), [(False, "43210"), (True, "01234")])
def test_pages_miss_nothing_while_their_questions_are_answered(app, desk, oldest_first, expected):
    seen = []
    after = None
    while page := app.questions(oldest_first=oldest_first, after=after, limit=2):
        seen += page
        after = page[-1].cursor
        desk.resume({page[-1].id: "yes"}, page[-1].config)
    assert threads_of(seen) == expected


def test_a_page_may_end_between_two_questions_of_one_thread(app):
    app.start(fan(a=ask("a"), b=ask("b"), team=chain(n=ask("c")).compile()))
    (first,) = app.questions(limit=1)
    assert sorted(q.value for q in [first, *app.questions(after=first.cursor)]) == ["a", "b", "c"]


def test_a_malformed_answer_leaves_its_question_in_the_inbox(app, desk):
    (before,) = app.questions(limit=1)
    desk.fail(Command(resume={before.id: "malformed"}), before.config)
    (after,) = app.questions(limit=1)
    assert (before.correctable, after.correctable) == (False, True)
    assert (after.id, after.value, after.asked_at) == (before.id, before.value, before.asked_at)
    assert desk.resume({after.id: "yes"}, after.config)["log"] == ["yes"]
    assert threads_of(app.questions()) == "3210"


def test_finished_cancelled_and_stopped_threads_have_no_questions(app, desk):
    desk.resume("yes", config("0"))
    app.call(app.saver(), "cancel", "1")
    app.start(chain(n=say("n")), interrupt_before=["n"])
    assert threads_of(app.questions()) == "432"


@pytest.mark.parametrize("options", [{}, SAFE], ids=["default", "safe"])
@pytest.mark.parametrize("where", ["node", "subgraph", "task"])
def test_only_a_new_question_has_a_new_time(app, options, where):
    def in_a_task(state):
        return task(ask("first", "second"), name="ask")(state).result()

    nodes = {"node": ask("first", "second"), "task": in_a_task}
    form = nodes.get(where) or chain(n=ask("first", "second")).compile()
    g = app.start(fan(form=form, other=ask("other"), sibling=ask("sibling")), **options)
    asked = times(app)
    g.answer("sibling", "yes")
    g.invoke(None)
    del asked["sibling"]
    assert times(app) == asked

    answered_at = now()
    g.answer("first", "yes")
    asked_later = times(app)
    assert asked_later["other"] == asked["other"]
    assert answered_at < asked_later["second"] < now()
    if options and where == "node":
        g.update({"amount": 1})
    g.invoke(None)
    assert times(app) == asked_later


@pytest.mark.parametrize("options", [{}, SAFE], ids=["default", "safe"])
def test_a_question_whose_text_changes_starts_a_new_deadline(app, options):
    app.start(chain(n=ask("Pay 10?")), **options)
    deployed_at = now()
    app.compile(chain(n=ask("Pay 20?")), **options).invoke(None)
    assert times(app)["Pay 20?"] > deployed_at


def test_a_question_after_slow_work_has_its_own_time(app, monkeypatch):
    monkeypatch.setattr(run, "_CLOSE_ENOUGH", timedelta(seconds=0.01))
    worked_until = []

    def slow(state):
        time.sleep(0.02)
        worked_until.append(now())
        interrupt("late")

    app.start(chain(n=slow))
    assert times(app)["late"] > worked_until[0]


def test_older_than_goes_by_the_questions_own_age(app):
    g = app.start(fan(a=ask("old"), b=ask("first", "new")))
    time.sleep(0.6)
    g.answer("first", "yes")
    age = now() - times(app)["old"]
    assert [question.value for question in app.questions(older_than=age)] == ["old"]
    assert app.questions(older_than=timedelta.max) == []


@pytest.mark.parametrize("store", ["memory"])
def test_many_late_questions_take_one_write_for_their_times(app):
    stored = []

    @contextlib.contextmanager
    def note(name, args):
        if name == "put_writes":
            stored.extend(v for _, v in args[1] if isinstance(v, dict) and "asked_at" in v)
        yield

    g = app.start(fan(**{f"n{n}": ask(n, f"then {n}") for n in range(10)}))
    spy(app.inner, note)
    g.resume({question.id: "yes" for question in app.questions()})
    assert [len(record["asked_at"]) for record in stored] == [10]


def test_a_thread_that_was_paused_unwrapped_has_its_checkpoints_time(app):
    app.start(chain(n=ask("pay")), bare=True)
    assert times(app) == {"pay": app.status().updated_at}


async def is_async_predicate(question):
    return True


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"where": {"assignee": "ann"}}, TypeError, "plain function"),
        ({"where": is_async_predicate}, TypeError, "plain function"),
        ({"filter": "acme"}, TypeError, "dict"),
        ({"older_than": 60}, TypeError, "timedelta"),
        ({"limit": -1}, ValueError, "whole number"),
        ({"after": "page 2"}, ValueError, "cursor of a question"),
    ],
)
@pytest.mark.parametrize("store", ["memory"])
@pytest.mark.parametrize("durability", ["sync"])
def test_a_bad_argument_raises_at_the_call(app, arguments, error, words):
    saver = StatusSaver(app.inner)
    with pytest.raises(error, match=words):
        (saver.aquestions if app.is_async else saver.questions)(**arguments)


def test_a_threads_cursor_is_not_taken_for_a_questions(app, desk):
    with pytest.raises(ValueError, match="cursor of a question"):
        app.questions(after=app.status("0").cursor)
