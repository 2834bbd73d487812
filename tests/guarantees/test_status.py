"""Finished means finished, and the latest state is true."""

import inspect

import pytest
from langgraph.func import task
from langgraph.graph import END, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from status_saver import AmbiguousResumeError

from ..support.graphs import Boom, WithDb, ask, chain, fails, fails_last, fan, say
from ..support.savers import LosesErrors

needs_handlers = pytest.mark.skipif(
    "error_handler" not in inspect.signature(StateGraph.add_node).parameters,
    reason="error handlers came with LangGraph 1.2",
)


def test_an_answered_question_leaves_the_latest_state_and_stays_in_the_record(app):
    g = app.start(fan(a=ask("legal"), b=ask("budget")))
    g.answer("legal", "ok")
    state = g.state()
    assert (g.waiting, state.next) == (["budget"], ("b",))
    for record in (g.history()[0], g.state(state.config)):
        assert sorted(i.value for i in record.interrupts) == ["budget", "legal"]


def test_an_answered_question_leaves_the_state_of_its_subgraph(app):
    g = app.start(chain(team=fan(a=ask("legal"), b=ask("budget")).compile()))
    g.answer("legal", "ok")
    inner = g.state(subgraphs=True).tasks[0].state
    assert g.waiting == [i.value for i in inner.interrupts] == ["budget"]
    assert inner.next == ("b",)


def test_a_task_at_its_second_question_is_unfinished(app):
    g = app.start(chain(form=ask("name", "city")))
    g.resume("Ada")
    for state in (g.state(), g.history()[0]):
        assert (state.next, state.tasks[0].result) == (("form",), None)
        assert [i.value for i in state.interrupts] == ["city"]


@pytest.mark.parametrize("output", [None, {}, {"db": "open"}])
def test_a_resumed_task_without_stored_output_runs_once(app, output):
    sent = []
    g = app.start(fan(WithDb, a=lambda s: sent.append(interrupt("mail")) or output, b=ask("pay")))
    g.answer("mail", "go")
    assert (g.waiting, g.state().next) == (["pay"], ("b",))
    g.answer("pay", "ok")
    assert sent == ["go"]


def test_a_node_that_only_opens_a_resource_opens_it_again(app):
    builder = fan(WithDb, open=lambda s: {"db": "open"}, gate=ask("pay"))
    builder.add_node("use", lambda s: {"log": [s["db"]]}).add_edge("gate", "use")
    assert app.start(builder).resume("ok")["log"] == ["pay=ok", "open"]


def test_finished_work_inside_a_subgraph_runs_once(app):
    done = []

    @task
    def mail():
        done.append("task")

    def gate(state):
        mail().result()
        return ask("pay")(state)

    g = app.start(chain(team=fan(a=lambda s: done.append("node"), b=gate).compile()))
    assert g.resume("ok")["log"] == ["pay=ok"]
    assert sorted(done) == ["node", "task"]


def test_resuming_with_the_config_of_the_latest_state_repeats_nothing(app):
    done = []
    team = chain(mail=lambda s: done.append("inner"), gate=ask("pay")).compile()
    g = app.start(fan(a=lambda s: done.append("outer"), team=team))
    assert g.resume("ok", g.state().config)["log"] == ["pay=ok"]
    assert sorted(done) == ["inner", "outer"]


def test_output_is_applied_once_however_often_the_step_pauses(app):
    g = app.start(fan(a=ask("a"), b=ask("b1", "b2", "b3")))
    for question in ("a", "b1", "b2", "b3"):
        g.answer(question, "ok")
    assert g.log == ["a=ok", "b1=ok", "b2=ok", "b3=ok"]


def test_a_finished_task_has_all_its_answers_stored(app):
    g = app.start(fan(a=ask("one", "two"), b=ask("other")))
    g.answer("one", 1)
    g.answer("two", 2)
    a = next(t.id for t in g.state().tasks if t.name == "a")
    assert [v for t, c, v in app.stored()[0][2] if (t, c) == (a, "__resume__")] == [[1, 2]]


def test_a_task_that_raised_on_its_answer_is_failed_and_lists_its_question(app):
    blip = fails()
    g = app.start(chain(pay=lambda s: {"log": [interrupt("pay"), blip()]}))
    g.fail(Command(resume="yes"))
    state = g.state()
    assert (state.next, g.waiting, state.tasks[0].error) == (("pay",), ["pay"], "Boom()")


@pytest.mark.parametrize("asks", [False, True])
def test_a_task_whose_router_raised_runs_again(app, asks):
    blip = fails()
    builder = chain(a=ask("a") if asks else say("a=ok")).add_node("sink", say("sink"))
    g = app.compile(builder.add_conditional_edges("a", lambda s: blip() or "sink", ["sink"]))
    if asks:
        g.invoke({"log": []})
    g.fail(Command(resume="ok") if asks else {"log": []})
    assert (g.state().next, g.log) == (("a",), [])
    assert g.invoke(None)["log"] == ["a=ok", "sink"]


@pytest.mark.parametrize("then", [say("a"), ask("a")], ids=["succeeds", "asks"])
def test_an_error_is_gone_once_its_task_gets_further(app, then):
    blip = fails_last()
    g = app.compile(fan(a=lambda s: blip(s) or then(s), b=ask("b")))
    g.fail({"log": []})
    assert [t.error for t in g.state().tasks] == ["Boom()", None]
    g.invoke(None)
    assert [t.error for t in g.state().tasks] == [None, None]


def test_a_second_error_replaces_the_first(app):
    blip = fails()

    def route(state):
        raise Boom("router")

    builder = chain(a=lambda s: blip() or {"log": ["a"]}).add_conditional_edges("a", route, [END])
    g = app.compile(builder)
    g.fail({"log": []})
    g.fail(None)
    assert g.state().tasks[0].error == "Boom('router')"


@pytest.mark.parametrize("where", ["asker", "next node"])
def test_a_question_answered_in_a_subgraph_is_listed_only_if_its_own_node_failed(app, where):
    blip = fails()
    if where == "asker":
        team = chain(a=lambda s: [ask("draft")(s), blip()][0])
    else:
        team = chain(a=ask("draft"), b=blip)
    g = app.start(chain(team=team.compile()))
    g.fail(Command(resume="yes"))
    inner = g.state(subgraphs=True).tasks[0].state
    assert g.waiting == [i.value for i in inner.interrupts] == ["draft"] * (where == "asker")
    assert g.invoke(None)["log"] == ["draft=yes"]


def test_a_failed_subgraph_keeps_its_other_question_open(app):
    blip = fails_last()
    team = fan(a=lambda s: [ask("legal")(s), blip(s)][0], b=ask("budget")).compile()
    g = app.start(chain(team=team))
    g.fail(Command(resume={g.id_of("legal"): "ok"}))
    assert g.waiting == ["budget", "legal"]
    assert g.refused(AmbiguousResumeError, Command(resume="fine")).reason == "several_open"
    g.answer("budget", "fine")
    assert g.waiting == ["legal"]
    assert g.invoke(None)["log"] == ["legal=ok", "budget=fine"]


def test_a_retry_policy_keeps_the_answers(app):
    blip = fails(2)
    builder = chain().add_node(
        "pay",
        lambda s: [ask("who", "sum")(s), blip()][0],
        retry_policy=RetryPolicy(initial_interval=0.001, jitter=False),
    )
    g = app.start(builder.set_entry_point("pay"))
    g.resume("Ada")
    assert g.resume(10)["log"] == ["who=Ada", "sum=10"]


@needs_handlers
def test_an_error_handler_takes_over_an_answered_task(app):
    builder = chain().add_node(
        "pay", lambda s: [interrupt("pay"), fails()()], error_handler=ask("refund")
    )
    g = app.start(builder.set_entry_point("pay"))
    assert [i.value for i in g.resume("yes")["__interrupt__"]] == ["refund"]
    assert g.resume("yes")["log"] == ["refund=yes"]


@needs_handlers
@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_an_error_handlers_questions_are_listed_and_each_gets_its_answer(app, by_id, nested):
    builder = chain().add_node("n", fails(9), error_handler=ask("retry?", "note"))
    builder.set_entry_point("n")
    g = app.start(chain(n=builder.compile()) if nested else builder)
    for question in ("retry?", "note"):
        state, status = g.state(subgraphs=True), app.status()
        assert (g.waiting, state.next) == ([question], ("n",))
        assert (status.interrupts, status.next) == (state.interrupts, state.next)
        assert not nested or state.tasks[0].state.interrupts == state.interrupts
        g.resume({g.id_of(question): "ok"} if by_id else "ok")
    assert g.log == ["retry?=ok", "note=ok"]


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("store", ["memory"])
def test_a_failure_shows_though_the_serializer_loads_errors_as_none(app, asks):
    app.inner.serde = LosesErrors()
    g = app.compile(chain(n=lambda s: [asks and interrupt("pay"), fails()()]))
    if asks:
        g.invoke({"log": []})
    g.fail(Command(resume="yes") if asks else {"log": []})
    assert (app.status().state, g.waiting) == ("failed", ["pay"] * asks)
