"""An answer that its node raised on can be retried or replaced, until work rests on it."""

import contextlib
import dataclasses
import inspect
from datetime import datetime, timezone

import pytest
from langgraph.func import task
from langgraph.types import Command, interrupt

from status_saver import AmbiguousResumeError, StaleResumeError
from status_saver._format.pending_writes import PendingWrites

from ..support.app import T
from ..support.graphs import Boom, ask, chain, fails, fails_last, fan, say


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


@dataclasses.dataclass
class Approve:
    by: str


@dataclasses.dataclass
class Reject:
    by: str


@pytest.mark.parametrize("by_id", [False, True])
def test_an_answer_of_another_class_is_no_repeat(app, by_id):
    paid, blip = [], fails()
    g = app.start(
        chain(gate=lambda s: interrupt("pay") and None, pay=lambda s: blip() or paid.append(1))
    )
    id = g.id_of("pay")
    approve, reject = (
        Command(resume={id: a} if by_id else a) for a in (Approve("ann"), Reject("ann"))
    )
    g.fail(approve)
    assert (g.refused(StaleResumeError, reject).reason, paid) == ("conflict", [])
    g.invoke(approve)
    assert paid == [1]


@pytest.mark.parametrize("answer", [bytearray(b"x"), {(1, 2)}, (1, (2,)), Approve("ann")], ids=repr)
def test_an_answer_that_the_store_loads_otherwise_may_be_sent_again(app, answer):
    got, blip = [], fails()
    g = app.start(chain(n=lambda s: [got.append(interrupt("q")), charge(1).result(), blip()][2]))
    job = Command(resume={g.id_of("q"): answer})
    g.fail(job)
    g.invoke(job)
    assert [(type(each), each) for each in got] == [(type(answer), answer)] * 2


@pytest.mark.parametrize("how", ["node", "subgraph", "breakpoint", "edit"])
def test_a_question_is_listed_while_its_answer_can_be_corrected(app, how):
    node = lambda s: {"amount": number("sum")}  # noqa: E731
    builder = chain(prep=say("prep"), n=chain(n=node).compile() if how == "subgraph" else node)
    g = app.start(builder, interrupt_before=["n"] if how == "breakpoint" else None)
    if how == "edit":
        g.update({"amount": 0})
    g.fail(Command(resume="ten"))
    status = app.status()
    (question,) = status.interrupts
    assert (status.state, question.value, g.state().interrupts) == ("failed", "sum", (question,))
    assert [thread.thread_id for thread in app.threads("failed")] == ["t"]
    assert g.resume({question.id: 10})["amount"] == 10


def test_a_question_is_not_listed_once_work_rests_on_its_answer(app):
    g = app.start(chain(n=lambda s: [charge(interrupt("sum")).result(), fails()()]))
    g.fail(Command(resume=10))
    assert (g.waiting, app.status().interrupts) == ([], ())


@pytest.mark.parametrize("store", ["memory"])
def test_a_record_keeps_the_question_who_answered_when_and_what_it_replaced(app):
    g = app.start(chain(n=form))
    began = datetime.now(timezone.utc)
    g.resume("Ada", {**T, "metadata": {"answered_by": "ann"}})
    g.fail(Command(resume="ten"), {**T, "metadata": {"answered_by": object}})
    g.resume(10, {**T, "metadata": {"takes_over_from": object}})
    rows = [row for _, _, rows in app.stored() for row in rows]
    name, record = sorted(PendingWrites(rows).answers.values(), key=lambda a: a.position)
    answers = [name, *record.previous, record]
    assert [(*a.question, a.value, a.by) for a in answers] == [
        ("name", "Ada", "ann"),
        ("sum", "ten", "<class 'object'>"),
        ("sum", 10, None),
    ]
    assert [earlier.outcome for earlier in record.previous] == ["replaced"]
    times = [began, *(datetime.fromisoformat(a.at) for a in answers), datetime.now(timezone.utc)]
    assert times == sorted(times)


def test_a_correction_that_leads_a_subgraph_to_its_breakpoint_ends_the_failure(app):
    team = chain(form=lambda s: {"log": [number("sum")]}, ship=say("ship"))
    g = app.start(chain(team=team.compile(interrupt_before=["ship"])))
    id = g.id_of("sum")
    g.fail(Command(resume={id: "ten"}))
    g.resume({id: 10})
    assert (app.status().state, app.status().reason) == ("pending", "breakpoint")
    assert g.invoke(None)["log"] == [10, "ship"]


def test_a_correction_that_never_reached_its_node_is_on_record_as_unused(app):
    outage = []

    def pay(state):
        if outage or interrupt("sum") == "ten":
            raise Boom

    g = app.start(chain(pay=pay))
    id = g.id_of("sum")
    g.fail(Command(resume={id: "ten"}))
    outage.append(True)
    g.fail(Command(resume={id: 10}))
    outage.clear()
    g.resume({id: 11})
    outcomes = [(record.answer, record.outcome) for record in app.answers()]
    assert outcomes == [("ten", "replaced"), (10, "unused"), (11, "used")]
