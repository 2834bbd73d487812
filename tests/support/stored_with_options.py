"""Threads that hold what only the options, `cancel` and the audit trail store. See stored.py."""

import contextlib

import pytest
from langgraph.errors import GraphRecursionError
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError

from .graphs import Boom, ask, chain, config, fan, say

OPTIONS = {"require_ids": True, "match_questions": True, "protect_pauses": True}


def form(app, price=10):
    def pay(state):
        name, verdict = interrupt("name"), interrupt(f"pay {price}")
        if verdict == "maybe":
            raise Boom
        return {"log": [name, verdict, state.get("amount")]}

    return app.compile(fan(pay=pay, memo=ask("memo")), **OPTIONS)


def steps(app):
    return app.compile(chain(a=say("a"), b=say("b"), c=say("c")), **OPTIONS)


def listed(app, name):
    return {question.value: question.id for question in app.status(name).interrupts}


def answer(g, name, question, value):
    thread = {**config(name), "metadata": {"answered_by": "reviewer"}}
    return g.invoke(Command(resume={listed(g.app, name)[question]: value}), thread)


def pause_all(app):
    g = form(app)
    for name in ("edited", "reworded", "corrected", "cancelled"):
        g.invoke({"log": []}, config(name))
        answer(g, name, "name", "desk")
    g.update({"amount": 2}, thread=config("edited"))
    answer(form(app, price=9000), "reworded", "pay 10", "yes")
    with contextlib.suppress(Boom):
        answer(g, "corrected", "pay 10", "maybe")
    answer(g, "corrected", "pay 10", "no")
    app.call(app.saver(), "cancel", "cancelled")
    with contextlib.suppress(GraphRecursionError):
        steps(app).invoke({"log": []}, {**config("out of steps"), "recursion_limit": 2})


def trail(app, name):
    return [(each.question, each.answer, each.by, each.outcome) for each in app.answers(name)]


def check_and_finish_all(app):
    g, named = form(app), ("name", "desk", "reviewer", "used")
    answer(g, "edited", "pay 10", "yes")
    assert answer(g, "edited", "memo", 1)["log"] == ["memo=1", "desk", "yes", 2]

    assert sorted(listed(app, "reworded")) == ["memo", "pay 9000"]
    assert trail(app, "reworded") == [named, ("pay 10", "yes", "reviewer", "unused")]
    answer(dearer := form(app, price=9000), "reworded", "pay 9000", "no")
    assert answer(dearer, "reworded", "memo", 1)["log"] == ["memo=1", "desk", "no", None]

    assert trail(app, "corrected") == [
        named,
        ("pay 10", "maybe", "reviewer", "replaced"),
        ("pay 10", "no", "reviewer", "used"),
    ]
    assert answer(g, "corrected", "memo", 1)["log"] == ["memo=1", "desk", "no", None]

    assert app.status("cancelled").reason == "cancelled"
    paused = g.history(config("cancelled"))[1]
    with pytest.raises(StaleResumeError) as refused:
        g.resume({question.id: "yes" for question in paused.interrupts}, config("cancelled"))
    assert refused.value.reason == "cancelled"

    assert steps(app).recover("out of steps") is False
    assert steps(app).invoke(None, config("out of steps"))["log"] == ["a", "b", "c"]
