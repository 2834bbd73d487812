"""An answer that its node raised on can be retried or replaced, until work rests on it."""

import contextlib
import inspect

import pytest
from langgraph.func import task
from langgraph.types import Command, interrupt

from status_saver import AmbiguousResumeError, StaleResumeError

from .support.graphs import Boom, ask, chain, fails, fails_last, fan, say


def number(question):
    answer = interrupt(question)
    if not isinstance(answer, int):
        raise Boom
    return answer


def form(state):
    return {"log": [interrupt("name"), number("sum")]}


@task
def charge(amount):
    return amount


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_new_answer_replaces_a_bad_one_and_earlier_ones_are_kept(app, by_id, nested):
    g = app.start(chain(n=chain(n=form).compile() if nested else form))
    g.resume("Ada")
    id = g.id_of("sum")
    for bad in ("ten", "ten", "TEN"):
        g.fail(Command(resume={id: bad} if by_id else bad))
    g.fail(None)
    assert g.resume({id: 10} if by_id else 10)["log"] == ["Ada", 10]


@pytest.mark.parametrize("retry", [None, Command(resume={"note": "x"})], ids=["none", "same"])
def test_a_retry_gets_the_answer_as_it_was_given(app, retry):
    blip = fails()
    g = app.start(chain(n=lambda s: {"log": [interrupt("form").pop("note"), blip()]}))
    g.fail(Command(resume={"note": "x"}))
    assert g.invoke(retry and Command(resume={"note": "x"}))["log"] == ["x", None]


@pytest.mark.parametrize("nested", [False, True])
def test_a_question_stays_open_if_its_node_fails_on_the_way_to_it(app, nested):
    broken = []

    def node(state):
        name = interrupt("name")
        if broken:
            raise broken.pop()
        return {"log": [name, interrupt("city")]}

    g = app.start(chain(n=chain(n=node).compile() if nested else node))
    g.resume("Ada")
    broken.append(Boom())
    g.fail(Command(resume="Rome"))
    assert g.waiting == ["city"]
    g.invoke(None)
    assert g.resume("Oslo")["log"] == ["Ada", "Oslo"]


@pytest.mark.parametrize("work", ["task", "subgraph"])
def test_a_different_answer_is_refused_once_work_is_stored(app, work):
    blip = fails(2)
    child = chain(pay=lambda s: {"log": [s["amount"]]}, ship=blip).compile()

    def order(state):
        approved = interrupt("amount")
        if work == "task":
            charged = charge(approved).result()
            blip()
        else:
            (charged,) = child.invoke({"amount": approved})["log"]
        return {"log": [approved, charged]}

    g = app.start(chain(order=order))
    id = g.id_of("amount")
    g.fail(Command(resume=9000))
    g.fail(None)
    for other in (10, {id: 10}):
        g.refused(StaleResumeError, Command(resume=other), match="different answer")
    assert g.resume(9000)["log"] == [9000, 9000]


def test_work_from_before_the_answer_does_not_stop_a_correction(app):
    child = chain(n=say("child")).compile()

    def order(value):
        return [charge(1).result(), child.invoke({"log": []})["log"], number("sum")]

    g = app.entrypoint(order)
    g.invoke(1)
    g.fail(Command(resume="ten"))
    assert g.resume(10) == [1, ["child"], 10]


def test_a_task_that_failed_stored_no_work(app):
    @task
    def check(amount):
        if amount > 100:
            raise Boom
        return amount

    g = app.entrypoint(lambda value: check(interrupt("sum")).result())
    g.invoke(1)
    g.fail(Command(resume=9000))
    assert g.resume(10) == 10


def test_work_done_after_a_caught_failure_stops_a_correction(app):
    blip, checked = fails(), task(lambda: number("sum"), name="checked")

    def order(value):
        amount = 0
        with contextlib.suppress(Boom):
            amount = checked().result()
        charged = charge(amount).result()
        blip()
        return [amount, charged]

    g = app.entrypoint(order)
    g.invoke(1)
    g.fail(Command(resume="ten"))
    g.refused(StaleResumeError, Command(resume=10))


def test_a_siblings_work_does_not_stop_a_correction(app):
    def slow(state):
        if not isinstance(answer := interrupt("sum"), int):
            fails_last()()
        return {"log": [answer]}

    g = app.start(chain(team=fan(a=slow, b=ask("legal")).compile()))
    ids = g.id_of("sum"), g.id_of("legal")
    g.fail(Command(resume=dict(zip(ids, ("ten", "ok"), strict=True))))
    g.refused(StaleResumeError, Command(resume=dict(zip(ids, (10, "no"), strict=True))))
    assert g.resume(dict(zip(ids, (10, "ok"), strict=True)))["log"] == [10, "legal=ok"]


def test_a_correction_needs_an_id_when_two_answers_failed(app):
    def node(name):
        def run(state):
            if (answer := interrupt(name)) == "bad":
                fails_last()()
            return {"log": [answer]}

        return run

    g = app.start(fan(a=node("a"), b=node("b")))
    ids = [g.id_of("a"), g.id_of("b")]
    g.fail(Command(resume=dict.fromkeys(ids, "bad")))
    assert set(g.refused(AmbiguousResumeError, Command(resume="good")).open_ids) == set(ids)
    assert g.resume(dict.fromkeys(ids, "good"))["log"] == ["good", "good"]


def test_an_answer_given_after_an_edit_can_be_corrected(app):
    g = app.start(chain(prep=say("prep"), n=lambda s: {"amount": number("sum")}))
    g.update({"amount": 0})
    g.fail(Command(resume="ten"))
    assert g.resume(10)["amount"] == 10


@pytest.mark.skipif(
    "response_schema" not in inspect.signature(interrupt).parameters, reason="no response_schema"
)
def test_an_answer_that_fails_its_schema_leaves_the_question_open(app):
    g = app.start(chain(n=lambda s: {"amount": interrupt("sum", response_schema=int)}))
    with pytest.raises(ValueError, match="validation"):
        g.resume("ten")
    assert g.waiting == ["sum"]
    assert g.resume(10)["amount"] == 10
