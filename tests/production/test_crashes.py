"""A process is killed before and after each saver call of a resume, and a new one finishes."""

import contextlib
import itertools
import os
import signal

import pytest
from langgraph.func import task
from langgraph.types import Command, interrupt

from status_saver import StatusSaver

from ..support.graphs import ask, chain, config, fan, fan_out, say
from ..support.processes import Child, note
from ..support.savers import spy

pytestmark = [
    pytest.mark.processes,
    pytest.mark.parametrize("store", ["sqlite", "postgres", "pgbouncer"]),
    pytest.mark.parametrize("durability", ["sync"]),
]


def asking(ledger, *questions):
    def node(state):
        log = []
        for question in questions:
            log.append(f"{question}={interrupt(question)}")
            note(ledger, log[-1])
        return {"log": log + ([state["db"]] if "db" in state else [])}

    return node


SCENARIOS = {
    "plain": lambda ledger: chain(a=asking(ledger, "pay", "next"), b=asking(ledger, "last")),
    "parallel": lambda ledger: fan(a=asking(ledger, "pay"), b=asking(ledger, "next", "last")),
    "subgraph": lambda ledger: chain(
        team=chain(a=asking(ledger, "pay", "next"), b=asking(ledger, "last")).compile()
    ),
    "subgraph steps": lambda ledger: chain(
        team=chain(a=asking(ledger, "pay"), b=asking(ledger, "next", "last")).compile()
    ),
    "restored": lambda ledger: fan_out(asking(ledger, "pay", "next", "last"), db="open"),
    "edited": lambda ledger: chain(prep=lambda s: None, a=asking(ledger, "pay", "next", "last")),
}


def compiled(app, scenario, ledger):
    return app.compile(SCENARIOS[scenario](ledger), restore={"db": lambda lost: "open"})


def die_at(app, moment):
    """Have the process killed before or after a call of the saver."""
    moments = itertools.count()

    def maybe_die():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextlib.contextmanager
    def around(name, args):
        maybe_die()
        yield
        maybe_die()

    spy(app.inner, around, is_async=app.is_async)


def resume_and_die(app, scenario, ledger, thread, answer, moment):
    die_at(app, moment)
    return compiled(app, scenario, ledger).resume(answer, thread)


def finish(app, scenario, ledger, thread):
    """Go on without an answer, then answer each question that is left with its own name."""
    g = compiled(app, scenario, ledger)
    state, status = g.state(thread), app.status(thread)
    assert (status.next, status.interrupts) == (state.next, state.interrupts)
    assert status.state != "done"
    shown = [question.value for question in status.interrupts]
    result, asked = g.invoke(None, thread), []
    while questions := result.get("__interrupt__"):
        asked += [question.value for question in questions]
        result = g.resume({question.id: question.value for question in questions}, thread)
    return shown, asked, result["log"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_no_accepted_answer_is_lost_or_moved(app, scenario, tmp_path):
    for moment in itertools.count():
        thread, ledger = config(f"t{moment}"), tmp_path / f"ledger{moment}"
        g = compiled(app, scenario, ledger)
        asked = g.invoke({"log": []}, thread)["__interrupt__"]
        answer = "yes" if len(asked) == 1 else {q.id: "yes" for q in asked if q.value == "pay"}
        if scenario == "edited":
            g.update({"amount": 1}, "prep", thread)
        survived = Child(app, resume_and_die, scenario, ledger, thread, answer, moment).result()
        seen = ledger.exists()

        shown, asked, log = Child(app, finish, scenario, ledger, thread).result()
        lost = "pay" in asked
        assert not (seen and lost) and ("pay" in shown) <= lost
        expected = ["pay=pay" if lost else "pay=yes", "next=next", "last=last"]
        assert log == expected + ["open"] * (scenario == "restored")
        assert set(ledger.read_text().split()) == set(expected)
        if survived is not None:
            assert isinstance(survived, dict) and moment >= 6
            break


def protected(app):
    return app.compile(fan(a=ask("name", "pay"), b=say("b")), protect_pauses=True)


def change_and_die(app, change, thread, moment):
    die_at(app, moment)
    if change == "cancel":
        return app.call(StatusSaver(app.inner), "cancel", thread)
    return protected(app).update({"amount": 6, "log": ["edit"]}, thread=thread)


@pytest.mark.parametrize("change", ["edit", "cancel"])
@pytest.mark.slow
def test_an_edit_or_a_cancel_is_made_whole_or_not_at_all(app, change):
    g, outcomes = protected(app), []
    rest = ["name=Ada", "pay=yes", "b"]
    for moment in itertools.count():
        g.invoke({"log": []}, thread := config(f"t{moment}"))
        (question,) = g.resume("Ada", thread, update={"log": ["note"]})["__interrupt__"]
        survived = Child(app, change_and_die, change, thread, moment).result()
        if app.status(thread).state == "done":
            assert g.state(thread).values == {"log": ["note", "b"]}  # "b" had finished
            outcomes.append(True)
        else:
            assert app.status(thread).interrupts == (question,)
            result = g.resume({question.id: "yes"}, thread)
            outcomes.append("amount" in result)
            assert result["log"] == ["note", *["edit"] * outcomes[-1], *rest]
        if survived is not None:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}


def priced(app, price):
    @task
    def pay():
        return f"{price}={interrupt(price)}"

    return app.compile(chain(caller=lambda state: {"log": [pay().result()]}))


def reprice_and_die(app, thread, input, moment):
    die_at(app, moment)
    return priced(app, 9000).invoke(input, thread)


@pytest.mark.parametrize("side", ["invoke"])
@pytest.mark.parametrize("is_answered", [True, False])
@pytest.mark.slow
def test_a_worker_dies_while_a_task_replaces_its_question(app, is_answered):
    g = priced(app, 9000)
    for moment in itertools.count():
        thread = config(f"t{moment}")
        (old,) = priced(app, 10).invoke({"log": []}, thread)["__interrupt__"]
        stale_answer = Command(resume={old.id: "for 10"})
        input = stale_answer if is_answered else None
        survived = Child(app, reprice_and_die, thread, input, moment).result()

        shown = [question.value for question in app.status(thread).interrupts]
        if is_answered:  # otherwise both may be listed, as the manual's limits say
            assert shown in ([], [10], [9000])
        if shown != [9000]:
            g.invoke(stale_answer if 10 in shown else None, thread)
        (new,) = app.status(thread).interrupts
        assert g.resume({new.id: "for 9000"}, thread)["log"] == ["9000=for 9000"]
        if survived is not None:
            break
