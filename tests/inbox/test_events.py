"""`events`: what happened to each question, once and in order."""

import asyncio
import itertools
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
from langgraph.types import Command, interrupt

from status_saver import Event, StaleResumeError

from ..support.graphs import Boom, ask, chain, config, fails, fan

SAFE = {
    "require_ids": True,
    "match_questions": True,
    "protect_pauses": True,
    "protect_answers": True,
}
ANY_OPTIONS = pytest.mark.parametrize("options", [{}, SAFE], ids=["default", "safe"])
pytestmark = pytest.mark.parametrize("store", ["sqlite", "postgres"])


@pytest.fixture
def postgres(own_schema):
    return own_schema


@pytest.fixture(params=["at once", "afterwards"])
def look(request, app):
    """Creates the index. The feed must be the same whether or not `look` makes it catch up."""
    app.call(app.saver(), "create_index")
    return app.events if request.param == "at once" else lambda: None


def by(name, thread_id="t"):
    return {**config(thread_id), "metadata": {"answered_by": name}}


def story(app):
    return [(event.kind, event.question, event.answer, event.by) for event in app.events()]


def asked(question):
    return "asked", question, None, None


def closed(question):
    return "closed", question, None, None


def test_an_event_has_every_field(app, look):
    g = app.compile(chain(n=ask({"pay": Decimal("1.50")})))
    g.invoke({"log": []}, {**config(), "metadata": {"tenant": "acme"}})
    look()
    (question,) = app.status().interrupts
    g.resume({question.id: "yes"}, by("ann"))
    first, second = app.events()
    common = {"thread_id": "t", "question_id": question.id, "question": {"pay": Decimal("1.50")}}
    common["metadata"] = {"tenant": "acme"}
    assert first == Event(kind="asked", at=first.at, cursor=first.cursor, **common)
    at, common["key"] = app.answers()[0].at, app.answers()[0].key
    assert second == Event(
        kind="answered", answer="yes", by="ann", at=at, cursor=second.cursor, **common
    )
    assert first.at <= second.at


@ANY_OPTIONS
@pytest.mark.parametrize("nested", [False, True])
def test_each_question_of_a_node_is_asked_and_answered_once(app, look, options, nested):
    node = chain(n=ask("who", "sum")).compile() if nested else ask("who", "sum")
    g = app.start(chain(form=node, ship=ask("ship")), **options)
    expected = []
    for question, name in (("who", "ann"), ("sum", "bob"), ("ship", "ann")):
        look()
        g.invoke(None)  # asks again, unchanged
        look()
        g.resume({g.id_of(question): name.upper()}, by(name))
        expected += [asked(question), ("answered", question, name.upper(), name)]
    assert story(app) == expected


def test_a_correction_is_an_event_and_a_refused_answer_is_not(app, look):
    blip = fails()
    g = app.start(chain(n=lambda state: {"log": [interrupt("sum"), blip()]}))
    id = g.id_of("sum")
    g.fail(Command(resume={id: "ten"}), by("ann"))
    look()
    g.resume({id: 10}, {**config(), "metadata": {"answered_by": "bob", "takes_over_from": "ann"}})
    for again in (10, 20):
        look()
        with pytest.raises(StaleResumeError):
            g.resume({id: again}, by("eve"))
    assert story(app) == [
        asked("sum"),
        ("answered", "sum", "ten", "ann"),
        ("answered", "sum", 10, "bob"),
    ]


def test_a_retry_of_an_answer_is_no_event(app, look):
    blip = fails(2)
    g = app.start(chain(n=lambda state: {"log": [interrupt("pay"), blip()]}))
    for _ in range(2):
        g.fail(Command(resume="yes"), by("ann"))
        look()
    g.invoke(None)
    assert story(app) == [asked("pay"), ("answered", "pay", "yes", "ann")]


def test_an_answer_that_never_reached_its_question_is_no_event(app, look):
    def pay(state):
        if outage:
            raise outage.pop()
        interrupt("pay")

    outage = []
    g = app.start(chain(n=pay))
    id = g.id_of("pay")
    outage.append(Boom)
    g.fail(Command(resume={id: "yes"}), by("ann"))
    look()
    g.resume({id: "no"}, by("bob"))
    assert story(app) == [asked("pay"), ("answered", "pay", "no", "bob")]


def test_a_cancel_names_who_did_it(app, look):
    g = app.start(fan(a=ask("a"), b=ask("b")))
    g.answer("a", "yes")
    look()
    app.call(app.saver(), "cancel", by("ann"))
    look()
    g.update({"amount": 1})
    assert story(app)[2:] == [("answered", "a", "yes", None), ("cancelled", "b", None, "ann")]


def test_an_edit_that_keeps_a_question_is_no_event(app, look):
    g = app.start(chain(n=ask("pay")), **SAFE)
    for amount in range(2):
        look()
        g.update({"amount": amount})
    look()
    g.answer("pay", "yes")
    assert story(app) == [asked("pay"), ("answered", "pay", "yes", None)]


@ANY_OPTIONS
def test_a_question_whose_text_changes_is_closed(app, options):
    app.call(app.saver(), "create_index")
    app.start(chain(n=ask("Pay 10?")), **options)
    app.events()
    app.compile(chain(n=ask("Pay 20?")), **options).invoke(None)
    assert story(app) == [asked("Pay 10?"), closed("Pay 10?"), asked("Pay 20?")]


def test_new_input_closes_a_question(app, look):
    g = app.start(chain(n=lambda state: interrupt(state.get("amount", 1))), protect_pauses=False)
    look()
    g.invoke({"amount": 2})
    assert story(app) == [asked(1), closed(1), asked(2)]


def test_an_unwrapped_worker_asks_and_closes(app, look):
    g = app.start(chain(a=ask("a"), b=ask("b")), bare=True)
    look()
    g.resume("yes")
    assert story(app) == [asked("a"), closed("a"), asked("b")]


def test_a_reader_inside_a_run_sees_the_answer_once(app):
    app.call(app.saver(), "create_index")

    def pay(state):
        interrupt("pay")
        app.background(app.events).result()

    app.start(chain(pay=pay, ship=ask("ship"))).resume("yes")
    assert story(app) == [asked("pay"), ("answered", "pay", "yes", None), asked("ship")]


def test_the_feed_starts_with_the_questions_that_are_open(app):
    g = app.start(fan(a=ask("answered before"), b=ask("open")))
    g.answer("answered before", "yes")
    app.compile(chain(n=ask("gone"))).invoke({"log": []}, config("cancelled"))
    app.call(app.saver(), "cancel", "cancelled")
    app.call(app.saver(), "create_index")
    assert story(app) == [asked("open")]
    assert app.events()[0].at == app.questions()[0].asked_at


def test_after_since_and_limit(app, look):
    g = app.start(chain(n=ask("a", "b")))
    look()
    noon = datetime.now(timezone(timedelta(hours=-5)))
    g.resume("yes")
    g.resume("yes")
    events = app.events()
    assert [event.kind for event in events] == ["asked", "answered"] * 2
    assert app.events(after=events[0].cursor, limit=2) == events[1:3]
    assert app.events(after=events[-1].cursor) == app.events(limit=0) == []
    assert app.events(since=noon) == events[1:]


def test_pruning_keeps_recorded_events_and_deleting_a_thread_removes_them(app, look):
    g = app.compile(chain(a=ask("a"), b=ask("b")))
    for thread_id in ("pruned", "deleted", "deleted unwrapped"):
        g.invoke({"log": []}, config(thread_id))
        g.resume("yes", config(thread_id))
    kept = [event for event in app.events() if event.thread_id == "pruned"]
    head = g.state(config("pruned")).config["configurable"]["checkpoint_id"]
    app.sql(f"DELETE FROM checkpoints WHERE thread_id = 'pruned' AND checkpoint_id < '{head}'")
    look()
    app.call(app.saver(), "delete_thread", "deleted")
    assert ("deleted",) not in app.sql("SELECT thread_id FROM status_saver_events")
    app.call(app.inner, "delete_thread", "deleted unwrapped")
    assert (len(kept), app.events()) == (3, kept)
    for table in ("events", "questions", "threads"):
        assert app.sql(f"SELECT DISTINCT thread_id FROM status_saver_{table}") == [("pruned",)]


def test_a_thread_that_is_deleted_and_started_again_has_only_new_events(app, look):
    app.start(chain(n=ask("old"))).resume("yes")
    look()
    app.call(app.inner, "delete_thread", "t")
    app.start(chain(n=ask("new")))
    assert story(app) == [asked("new")]


@pytest.mark.parametrize("durability", ["sync"])
def test_errors_say_what_to_do(app):
    saver = app.saver()
    app.start(chain(n=ask("pay")))
    with pytest.raises(RuntimeError, match=r"saver.create_index\(\)"):
        app.events()
    app.call(saver, "create_index")
    (event,) = app.events()
    with pytest.raises(ValueError, match="cursor of an earlier event"):
        app.events(after=app.questions()[0].cursor)
    with pytest.raises(ValueError, match="time zone"):
        app.events(since=datetime(2026, 1, 1))
    app.call(saver, "drop_index")
    app.call(saver, "create_index")
    with pytest.raises(ValueError, match="dropped and created again"):
        app.events(after=event.cursor)


def test_a_question_that_changes_only_where_its_key_does_not_look_is_asked_once(app, look):
    nonces = itertools.count()
    builder = chain(n=lambda state: {"log": [interrupt({"amount": 10, "nonce": next(nonces)})]})
    g = app.start(builder, match_questions=lambda question: question["amount"])
    look()
    g.invoke(None)
    look()
    g.resume("yes")
    assert [event.kind for event in app.events()] == ["asked", "answered"]


@pytest.mark.parametrize("side", ["ainvoke"])
def test_another_thread_reads_the_feed_of_an_async_saver(app, look):
    app.start(chain(n=ask("pay"))).resume("yes")
    assert [event.kind for event in app.saver().events()] == ["asked", "answered"]


@pytest.mark.parametrize("side", ["invoke"])
def test_async_calls_on_a_sync_saver_raise_instead_of_finding_nothing(app):
    async def read():
        return [event async for event in saver.aevents()]

    saver = app.saver()
    app.start(chain(n=ask("pay"))).resume("yes")
    with pytest.raises(NotImplementedError):
        asyncio.run(saver.apurge(older_than=timedelta(0), keep_events=False))
    saver.create_index()
    app.start(chain(n=ask("ship")))
    with pytest.raises(NotImplementedError):
        asyncio.run(read())
    assert story(app) == [asked("ship")]
