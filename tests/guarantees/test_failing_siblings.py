"""A node that has returned does not run again because another task of its step failed."""

import asyncio
import contextlib
import time

import pytest
from langgraph.func import task
from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError

from ..support.graphs import RELEASE, Boom, ask, chain, fails, fan, say

ASYNC = pytest.mark.parametrize("side", ["ainvoke"])


def mail_that_fails_once(once_paid):
    blip = fails()

    def mail(state):
        interrupt("mail")
        deadline = time.monotonic() + 5
        while not once_paid and time.monotonic() < deadline:
            time.sleep(0.001)
        blip()

    return mail


def answer_both(g):
    return Command(resume={question.id: "yes" for question in g.state().interrupts})


@ASYNC
@pytest.mark.parametrize("place", ["beside it", "in a subgraph", "both in a subgraph"])
@pytest.mark.parametrize("streams_events", [False, True])
def test_a_router_that_a_sibling_cancels_is_finished(app, place, streams_events):
    paid = []

    async def pay(state):
        paid.append(interrupt("pay"))
        return {"log": ["paid"]}

    async def route(state):
        await asyncio.sleep(0.1)
        return "ship"

    def with_router(builder):
        return builder.add_node("ship", say("shipped")).add_conditional_edges("pay", route)

    mail = mail_that_fails_once(paid)
    builder = {
        "beside it": with_router(fan(pay=pay, mail=mail)),
        "in a subgraph": fan(team=with_router(chain(pay=pay)).compile(), mail=mail),
        "both in a subgraph": chain(team=with_router(fan(pay=pay, mail=mail)).compile()),
    }[place]
    g = app.start(builder)
    pay_id = g.id_of("pay")
    config = {"configurable": {"thread_id": "t"}}
    with pytest.raises(Boom):
        if streams_events:
            options = {"version": "v2", "durability": app.durability}
            list(app.iterate(g.graph, "stream_events", answer_both(g), config, **options))
        else:
            g.invoke(answer_both(g))
    assert g.waiting == ["mail"]
    assert g.refused(StaleResumeError, Command(resume={pay_id: "no"})).reason == "conflict"
    assert (g.invoke(None)["log"], paid) == (["paid", "shipped"], ["yes"])


@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_node_on_a_thread_that_returns_after_the_failure_keeps_its_output(app, in_a_task):
    began, paid = [], []

    def pay(state):
        began.append(answer := interrupt("pay"))
        time.sleep(0.15)
        paid.append(answer)
        return {"log": ["paid"]}

    node = (lambda state: task(pay)(state).result()) if in_a_task else pay
    g = app.start(fan(pay=node, mail=mail_that_fails_once(began)))
    g.fail(answer_both(g))
    assert (g.invoke(None)["log"], paid) == (["paid"], ["yes"])


@ASYNC
def test_a_node_that_has_not_returned_is_still_cancelled(app):
    began = []

    async def pay(state):
        began.append(interrupt("pay"))
        await asyncio.Event().wait()

    g = app.start(fan(pay=pay, mail=mail_that_fails_once(began)))
    g.fail(answer_both(g))
    assert g.waiting == ["mail", "pay"]


@ASYNC
@pytest.mark.parametrize("place", ["beside it", "in a subgraph", "both in a subgraph"])
def test_a_correction_also_continues_the_answered_node_that_the_failure_cancelled(app, place):
    began = []

    async def pay(state):
        began.append(interrupt("pay"))
        if len(began) == 1:
            await asyncio.Event().wait()
        return {"log": [f"paid on {began[-1]}"]}

    mail = mail_that_fails_once(began)
    builder = {
        "beside it": fan(pay=pay, mail=mail),
        "in a subgraph": fan(team=chain(pay=pay).compile(), mail=mail),
        "both in a subgraph": chain(team=fan(pay=pay, mail=mail).compile()),
    }[place]
    g = app.start(builder)
    g.fail(answer_both(g))
    assert g.answer("mail", "no") == {"log": ["paid on yes"]}


@ASYNC
def test_an_answer_is_final_once_its_node_has_returned_though_its_router_hangs(app, monkeypatch):
    monkeypatch.setattr("status_saver._langgraph.finishing.FINISH_TIMEOUT", 0.05)
    paid = []

    async def pay(state):
        paid.append(interrupt("pay"))

    async def hang(state):
        await asyncio.Event().wait()
        return END

    g = app.start(fan(pay=pay, mail=mail_that_fails_once(paid)).add_conditional_edges("pay", hang))
    pay_id = g.id_of("pay")
    g.fail(answer_both(g))
    assert g.refused(StaleResumeError, Command(resume={pay_id: "no"})).reason == "conflict"


def test_a_subgraph_that_finished_is_not_run_again_when_its_caller_asks(app):
    paid = []
    child = chain(pay=lambda state: paid.append(interrupt("pay"))).compile()
    g = app.start(chain(n=lambda state: child.invoke({"log": []}) and ask("receipt")(state)))
    g.answer("pay", "yes")
    assert (g.answer("receipt", "no")["log"], paid) == (["receipt=no"], ["yes"])


def test_work_that_a_sibling_stores_after_a_bad_answer_does_not_prevent_its_correction(app):
    noted, rejected = [], []

    def amount(state):
        if (answer := interrupt("amount")) == "ten":
            while not noted:  # or an async run would cancel `note` before it had its answer
                time.sleep(0.001)
            rejected.append(answer)
            raise Boom
        return {"log": [answer]}

    def note(state):
        noted.append(interrupt("note"))
        while not rejected:
            time.sleep(0.001)
        time.sleep(0.05)
        task(lambda: "noted", name="write")().result()

    g = app.start(chain(team=fan(amount=amount, note=note).compile()))
    amount_id = g.id_of("amount")
    g.fail(Command(resume={amount_id: "ten", g.id_of("note"): "ok"}))
    assert g.resume({amount_id: 10})["log"] == [10]


@pytest.mark.skipif(RELEASE < (1, 2), reason="error handlers came with LangGraph 1.2")
@pytest.mark.parametrize("nested", [False, True])
def test_a_finished_error_handler_does_not_run_again_when_a_sibling_is_resumed(app, nested):
    handled = []

    def handler(state):
        handled.append(1)
        return {"log": ["handled"]}

    builder = fan(b=ask("b")).add_node("a", fails(9), error_handler=handler).set_entry_point("a")
    g = app.compile(chain(team=builder.compile()) if nested else builder)
    with contextlib.suppress(Boom):  # some releases raise a handled error beside a parallel task
        g.invoke({"log": []})
    assert (sorted(g.answer("b", "yes")["log"]), handled) == (["b=yes", "handled"], [1])


@ASYNC
@pytest.mark.parametrize("store", ["memory"])
def test_a_sibling_that_fails_does_not_cancel_the_write_of_an_answer(app):
    """psycopg closes the saver's connection if a query is cancelled twice."""
    is_storing = asyncio.Event()
    cancelled = []
    put_writes = app.inner.aput_writes

    async def slow_put_writes(config, writes, task_id, task_path=""):
        record = writes[0][1]
        if isinstance(record, dict) and record.get("value") == "pay it" and record["asker"]:
            is_storing.set()
            try:
                await asyncio.sleep(0.05)
            except asyncio.CancelledError:
                cancelled.append(record)
                raise
        await put_writes(config, writes, task_id, task_path)

    @task
    async def approve():
        return interrupt("pay")

    async def pay(state):
        await approve()

    async def mail(state):
        interrupt("mail")
        await asyncio.wait_for(is_storing.wait(), 5)
        raise Boom

    app.inner.aput_writes = slow_put_writes
    g = app.start(fan(pay=pay, mail=mail))
    g.fail(Command(resume={g.id_of("pay"): "pay it", g.id_of("mail"): "yes"}))
    assert cancelled == []


@pytest.mark.parametrize("side", ["ainvoke"])
def test_get_state_shows_the_question_of_a_task_whose_caller_was_cancelled(app):
    asked = asyncio.Event()

    @task
    async def approve():
        return interrupt("pay")

    async def caller(state):
        future = approve()
        await asyncio.wait([future])
        asked.set()
        await asyncio.sleep(0 if future.exception() is None else 30)
        return {"log": [await future]}

    async def sibling(state):
        await asked.wait()
        blip()

    blip = fails()
    g = app.compile(fan(caller=caller, sibling=sibling))
    g.fail({"log": []})
    assert g.waiting == ["pay"]
    assert g.answer("pay", "yes")["log"] == ["yes"]
