"""Approved work happens once: with several reviewers, resent Commands, bad stores and deploys."""

import asyncio
import operator
import time
from typing import Annotated

import pytest
from langgraph.channels import Topic
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from typing_extensions import TypedDict

from status_saver import StaleResumeError, StatusSaver, ThreadWaitingError, get_answer

from ..support.app import T
from ..support.graphs import RELEASE, Boom, State, ask, chain, delta_state, fails, fan, say


def by(name, **metadata):
    return {**T, "metadata": {"answered_by": name, **metadata}}


def trail(app):
    return [(record.answer, record.by, record.outcome) for record in app.answers()]


@pytest.mark.parametrize("by_id", [True, False])
class TestSeveralReviewers:
    def test_another_reviewers_different_answer_is_a_conflict_unless_it_takes_over(
        self, app, by_id
    ):
        blip = fails()
        g = app.start(chain(pay=lambda state: [ask("pay")(state), blip()][0]))
        id = g.id_of("pay")
        yes, no = (Command(resume={id: answer} if by_id else answer) for answer in ("yes", "no"))
        g.fail(yes, by("ann"))
        for stale in (by("bob"), T, by("bob", takes_over_from="cy")):
            assert g.refused(StaleResumeError, no, stale, "takes_over_from").reason == "conflict"
        assert g.invoke(no, by("bob", takes_over_from="ann"))["log"] == ["pay=no"]
        assert trail(app) == [("yes", "ann", "replaced"), ("no", "bob", "used")]
        assert app.status().metadata == {}

    def test_the_same_answer_from_another_person_is_that_persons(self, app, by_id):
        keys = set()

        def pay(state):
            interrupt("pay")
            keys.add(get_answer().key)
            if get_answer().by == "rob":
                raise Boom
            return {"log": [get_answer().by]}

        g = app.start(chain(pay=pay))
        yes = Command(resume={g.id_of("pay"): "yes"} if by_id else "yes")
        for retry in (by("rob"), by("rob"), T):
            g.fail(yes, retry)
        assert (g.invoke(yes, by("ann"))["log"], len(keys)) == (["ann"], 1)
        assert trail(app) == [("yes", "rob", "replaced"), ("yes", "ann", "used")]


@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize("where", ["before asking", "after the answer", "next node", "and an edit"])
def test_a_command_that_is_sent_again_updates_once(app, where, by_id):
    blip = fails(2)

    def pay(state):
        if where == "before asking" and state.get("amount"):
            blip()
        result = ask("pay")(state)
        return (where in ("after the answer", "and an edit") and blip()) or result

    g = app.start(chain(pay=pay, ship=lambda state: blip() if where == "next node" else None))
    resume = {g.id_of("pay"): "yes"} if by_id else "yes"
    command = Command(resume=resume, update={"log": ["credit"], "amount": 1})
    g.fail(command)
    if where == "and an edit":
        g.update({"amount": 2})
    g.fail(command)
    assert g.invoke(command) == {
        "log": ["credit", "pay=yes"],
        "amount": 1 + (where == "and an edit"),
    }


def test_the_same_update_beside_each_new_answer_is_applied_each_time(app):
    g = app.start(chain(a=ask("a", "b"), c=ask("c")))
    for _ in range(3):
        result = g.resume("yes", update={"log": ["credit"]})
    assert result["log"].count("credit") == 3


def test_a_later_command_replaces_what_an_earlier_one_set(app):
    g = app.start(chain(n=lambda state: ask("a", "b", f"pay {state.get('amount')}")(state)))
    g.resume("A", update={"amount": 1, "log": [1]})
    g.resume("B", update={"amount": 2, "log": [2]})
    g.invoke(Command(update={"amount": 3}))
    assert (g.state().values, g.waiting) == ({"amount": 3, "log": [1, 2]}, ["pay 3"])
    g.update({"log": [4]})
    assert g.resume("yes") == {"amount": 3, "log": [1, 2, 4, "a=A", "b=B", "pay 3=yes"]}


def before_each_put(app, action):
    """Call this before `compile`, which clones the saver under strict msgpack."""
    put, aput = app.inner.put, app.inner.aput

    async def slow_aput(config, checkpoint, *rest):
        await asyncio.sleep(0.01)
        action(checkpoint["channel_values"])
        return await aput(config, checkpoint, *rest)

    def slow_put(config, checkpoint, *rest):
        time.sleep(0.01)
        action(checkpoint["channel_values"])
        return put(config, checkpoint, *rest)

    vars(app.inner).update({"aput": slow_aput} if app.is_async else {"put": slow_put})


@pytest.mark.parametrize("durability", ["async"])
def test_a_checkpoint_that_is_stored_late_has_the_joins_and_topics_of_its_own_step(app):
    class Packed(TypedDict):
        seen: Annotated[list, Topic(str, accumulate=True)]

    stored = []
    before_each_put(app, lambda values: stored.append(repr(values)))
    builder = fan(Packed, stock=lambda s: {"seen": "stock"}, pack=lambda s: None)
    builder.add_node("check", lambda s: {"seen": "check"}).add_edge("pack", "check")
    app.compile(
        builder.add_node("ship", lambda s: None).add_edge(["stock", "check"], "ship")
    ).invoke({})
    (before_check,) = [values for values in stored if "branch:to:check" in values]
    assert "'seen': ['stock']" in before_check and "ship': {'stock'}" in before_check


@pytest.mark.parametrize("durability", ["async", "sync"])
def test_after_an_answer_no_node_runs_ahead_of_a_checkpoint_that_cannot_be_stored(app):
    ran, is_down = [], [True]

    def outage(values):
        if is_down and values.get("log"):
            raise Boom

    nodes = {name: lambda state, name=name: ran.append(name) for name in ("pay", "ship")}
    before_each_put(app, outage)
    g = app.start(chain(gate=ask("pay"), **nodes))
    g.fail(Command(resume="yes"))
    assert ran == []
    is_down.clear()
    assert (g.invoke(None)["log"], ran) == (["pay=yes"], ["pay", "ship"])


class TestARenamedNode:
    def deploy(self, app, name, keys, blip, shape):
        def pay(state):
            answers = [interrupt("who"), interrupt("pay")]
            keys.add(get_answer().key)
            return blip() or {"log": answers}

        builder = StateGraph(delta_state() if shape == "delta" else State)
        builder.add_node(name, pay).add_node("mail", say("mail")).add_edge(START, "mail")
        if shape == "send":
            builder.add_conditional_edges(START, lambda state: [Send(name, {})])
        else:
            builder.add_edge(START, name)
        return app.compile(builder.add_node("ship", say("ship")).add_edge(["mail", name], "ship"))

    @pytest.mark.parametrize("shape", ["edge", "send", "delta"])
    @pytest.mark.parametrize("has_charged", [False, True])
    def test_its_question_moves_unanswered_and_keeps_its_key(self, app, shape, has_charged):
        keys, blip = set(), fails(has_charged)
        old, new = (self.deploy(app, name, keys, blip, shape) for name in ("old", "a_new"))
        old.invoke({"log": []})
        old.answer("who", "ann")
        yes = {(id := old.id_of("pay")): "yes"}
        if has_charged:
            old.fail(Command(resume=yes))
        for input in (
            Command(resume=yes),
            Command(resume=yes, goto="a_new"),
            Command(goto="a_new"),
        ):
            new.refused(StaleResumeError, input, match="rename_node")

        for _ in range(2):
            status = app.call(StatusSaver(app.inner), "rename_node", new.graph, "t", "old", "a_new")
            assert (status.next, [q.id for q in status.interrupts]) == (("a_new",), [id])
        assert sorted(new.resume(yes)["log"]) == sorted(new.log) == ["ann", "mail", "ship", "yes"]
        assert keys == {app.answers()[1].key} and len(app.answers()) == 2

    def test_a_wrong_name_or_a_started_subgraph_is_refused(self, app):
        team = chain(n=ask("pay")).compile()
        app.start(chain(old=team))
        graph = app.compile(chain(new=team)).graph
        with pytest.raises(ValueError, match="deployed graph"):
            app.call(StatusSaver(app.inner), "rename_node", graph, "t", "new", "old")
        with pytest.raises(ThreadWaitingError, match="Keep the old name"):
            app.call(StatusSaver(app.inner), "rename_node", graph, "t", "old", "new")


@pytest.mark.parametrize("order", ["move asks first", "both at once", "move asks nothing"])
def test_a_handoff_waits_for_its_siblings_question(app, order):
    ran = []

    def move(state):
        if order == "move asks nothing":
            time.sleep(0.1)
        else:
            interrupt("move")
        ran.append("move")
        return Command(graph=Command.PARENT, goto="desk", update={"log": ["moved"]})

    def pay(state):
        interrupt("pay")
        time.sleep(0.02)
        ran.append("pay")

    team = (
        fan(move=move, pay=pay)
        .add_node("next", lambda s: ran.append("next"))
        .add_edge("pay", "next")
    )
    g = app.start(chain(team=team.compile()).add_node("desk", say("desk")))
    if order == "move asks first":
        g.answer("move", "yes")
    assert "pay" in g.waiting
    result = g.resume({question.id: "yes" for question in g.state().interrupts})
    assert (result["log"], sorted(ran)) == (["moved", "desk"], ["move", "pay"])


@pytest.mark.parametrize("answers", [False, True])
def test_the_config_that_a_subgraphs_edit_returns_continues_from_the_edit(app, answers):
    mails = []
    team = chain(mail=lambda state: mails.append("sent"), gate=ask("pay")).compile()
    g = app.start(chain(team=team))
    edited = g.update({"amount": 7}, thread=g.state().tasks[0].state)
    if not answers:
        g.invoke(None, edited)
    result = g.resume({g.id_of("pay"): "yes"}, edited if answers else T)
    assert (result, mails) == ({"amount": 7, "log": ["pay=yes"]}, ["sent"])


@pytest.mark.skipif(RELEASE < (1, 2, 12), reason="older releases replay no finished task")
def test_a_subgraphs_edit_is_replayed_once_a_task_there_has_finished_on_an_answer(app):
    g = app.start(chain(team=fan(a=ask("a"), b=ask("b")).compile()))
    edited = g.update({"amount": 7}, thread=g.state().tasks[0].state)
    g.invoke(None, edited)
    g.answer("a", "yes")
    assert g.waiting == ["b"]
    g.invoke(None, edited)
    assert g.waiting == ["a", "b"]


def test_cancel_keeps_finished_output_beside_an_update_of_the_same_key(app):
    class Totals(TypedDict, total=False):
        log: Annotated[list, operator.add]
        amount: int

    g = app.start(fan(Totals, a=lambda s: {"amount": interrupt("a"), "log": ["paid"]}, b=ask("b")))
    g.answer("a", 2, update={"amount": 1})
    app.call(StatusSaver(app.inner), "cancel", "t")
    assert g.state().values == {"amount": 2, "log": ["paid"]}
    assert g.invoke({"log": ["new"]})["log"] == ["paid", "new"]
