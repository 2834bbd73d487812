"""`list_answers`: who answered what, and what became of it."""

import contextlib
import sqlite3
from datetime import datetime, timezone
from pathlib import Path

import pytest
from langgraph.func import task
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, StatusSaver

from ..support import stored
from ..support.graphs import Boom, ask, chain, config, fan, say


def by(name, thread=None, **metadata):
    return {**(thread or config()), "metadata": {"answered_by": name, **metadata}}


def trail(app):
    return [(r.question, r.answer, r.by, r.outcome) for r in app.answers()]


def picky(state):
    first, second = interrupt("who"), interrupt(f"pay {state.get('amount', 10)}")
    if second == "typo":
        raise Boom
    return {"log": [first, second, interrupt("sure")]}


@pytest.mark.parametrize("options", [{}, {"match_questions": True, "protect_pauses": True}])
@pytest.mark.parametrize("nested", [False, True])
def test_questions_in_a_row_with_a_correction(app, options, nested):
    began = datetime.now(timezone.utc)
    g = app.start(chain(n=chain(n=picky).compile() if nested else picky), **options)
    assert app.answers() == []
    first = g.id_of("who")
    g.resume("me", by("ann"))
    g.fail(Command(resume="typo"), by("bob"))
    g.resume("yes", by("cy", takes_over_from="bob"))
    g.resume(True)
    assert trail(app) == [
        ("who", "me", "ann", "used"),
        ("pay 10", "typo", "bob", "replaced"),
        ("pay 10", "yes", "cy", "used"),
        ("sure", True, None, "used"),
    ]
    times = [record.at for record in app.answers()]
    assert times == sorted(times) and began < times[0] < datetime.now(timezone.utc)
    assert app.answers()[0].id == first


def test_a_refused_answer_is_not_listed_and_parallel_ones_keep_their_order(app):
    g = app.start(fan(a=ask("a"), b=ask("b")))
    a, b = g.id_of("a"), g.id_of("b")
    g.resume({b: 1}, by("ann"))
    g.refused(StaleResumeError, Command(resume={b: 2}), by("bob"))
    g.resume({a: 3}, by("cy"))
    g.invoke({"log": []})
    g.resume({g.id_of("a"): 4})
    assert trail(app) == [("b", 1, "ann", "used"), ("a", 3, "cy", "used"), ("a", 4, None, "used")]


def test_the_questions_of_tasks(app):
    step = task(lambda n: interrupt(f"pay {n}"))
    g = app.entrypoint(lambda _: [step(n).result() for n in (1, 2)])
    g.invoke("go")
    g.resume("yes", by("ann"))
    g.resume("no", by("bob"))
    assert trail(app) == [("pay 1", "yes", "ann", "used"), ("pay 2", "no", "bob", "used")]


def test_edits_and_a_cancel_neither_double_nor_lose_an_answer(app):
    g = app.start(chain(n=picky), protect_pauses=True, match_questions=True)
    g.resume("me", by("ann"))
    g.update({"log": ["note"]})
    g.fail(Command(resume="typo"), by("bob"))
    g.update({"log": ["note"]})
    g.resume("yes", by("cy", takes_over_from="bob"))
    app.call(StatusSaver(app.inner), "cancel", "t")
    assert trail(app) == [
        ("who", "me", "ann", "used"),
        ("pay 10", "typo", "bob", "replaced"),
        ("pay 10", "yes", "cy", "used"),
    ]


def test_an_answer_to_words_that_changed_is_unused(app):
    app.start(chain(n=ask("pay 10")), match_questions=True)
    g = app.compile(chain(n=ask("pay 9000")), match_questions=True)
    g.resume("yes", by("ann"))
    g.resume("no", by("bob"))
    assert trail(app) == [("pay 10", "yes", "ann", "unused"), ("pay 9000", "no", "bob", "used")]


def test_both_sides_of_a_fork_are_listed(app):
    g = app.start(chain(first=say("first"), n=ask("pay"), m=ask("ship")))
    paused = g.state().config
    g.resume("yes", by("ann"))
    g.resume("now", by("bob"))
    g.update({"amount": 1}, "first", paused)
    g.invoke(None)
    g.resume("no", by("cy"))
    g.invoke(Command(resume="maybe"), by("di", paused))
    assert trail(app) == [
        ("pay", "yes", "ann", "used"),
        ("ship", "now", "bob", "used"),
        ("pay", "no", "cy", "used"),
        ("pay", "maybe", "di", "used"),
    ]


@pytest.mark.parametrize("store", ["sqlite"])
def test_a_record_of_the_first_release_has_what_it_stored(app):
    with contextlib.closing(sqlite3.connect(app.address)) as conn:
        conn.executescript((Path(__file__).parents[1] / "stores/format-1.sql").read_text())
    thread = config("second question")
    (question,) = app.status(thread).interrupts
    g = app.compile(stored.CASES["second question"].build(None))
    g.resume({question.id: "new"}, {**thread, "metadata": {"answered_by": "bob"}})
    old, new = app.answers(thread)
    assert (old.answer, old.by, old.at, old.outcome) == ("yes", None, None, "used")
    assert (new.question, new.answer, new.by) == ("b", "new", "bob")


def test_an_unknown_thread(app):
    with pytest.raises(LookupError, match="'t' has no checkpoint"):
        app.answers()


def test_a_correction_is_unused_until_its_node_gets_to_it(app):
    outage = []

    def pay(state):
        if outage:
            raise outage.pop()
        return {"amount": int(interrupt("amount"))}

    g = app.start(chain(pay=pay))
    id = g.id_of("amount")
    with pytest.raises(ValueError):
        g.resume({id: "ten"})
    outage.append(Boom())
    g.fail(Command(resume={id: "10"}))
    assert [record.outcome for record in app.answers()] == ["replaced", "unused"]
    assert g.invoke(None)["amount"] == 10
    assert [record.outcome for record in app.answers()] == ["replaced", "used"]


def test_an_answer_that_waited_for_its_question_is_used_once_it_is_taken(app):
    questions = ["pay"]
    g = app.start(chain(n=lambda s: ask(*questions)(s), after=say("done")), match_questions=True)
    questions.insert(0, "name")
    g.answer("pay", "yes")
    assert [record.outcome for record in app.answers()] == ["unused"]
    g.answer("name", "Ada")
    assert [record.outcome for record in app.answers()] == ["used", "used"]
