"""`authorize` decides who may answer, before anything is stored."""

import logging
import pickle

import pytest
from langchain_core.messages import AIMessage
from langgraph.errors import GraphInterrupt
from langgraph.func import task
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from status_saver import AnswerRequest, NotAllowedError, ResumeError, StatusSaver

from ..support.graphs import Boom, ask, chain, config, fails, fan, say
from ..support.savers import Forwarding


def sent_by(name, **metadata):
    return {**config(), "metadata": {"answered_by": name, **metadata}}


def not_the_requester(request):
    return request.by is not None and request.by != request.metadata["requester"]


def requested(app, builder, authorize=not_the_requester, input=None, **options):
    app.needs_metadata()
    g = app.compile(builder, authorize=authorize, **options)
    g.invoke(input or {"log": []}, {**config(), "metadata": {"requester": "rob"}})
    return g


def noting(requests):
    return lambda request: requests.append(request) or not_the_requester(request)


@task
def asking_task():
    return interrupt("pay")


def asking_tool() -> str:
    """Pay."""
    return interrupt("pay")


CALL = {"messages": [AIMessage("", tool_calls=[{"name": "asking_tool", "args": {}, "id": "1"}])]}
PLACES = {
    "node": (lambda: chain(n=ask("pay")), None),
    "subgraph": (lambda: chain(team=chain(n=ask("pay")).compile()), None),
    "@task": (lambda: chain(n=lambda state: {"log": [asking_task().result()]}), None),
    "tool": (lambda: chain(MessagesState, tools=ToolNode([asking_tool])), CALL),
}


@pytest.mark.parametrize("by_id", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_it_is_asked_once_with_what_the_thread_has_stored(app, place, by_id):
    requests = []
    build, input = PLACES[place]
    g = requested(app, build(), noting(requests), input)
    id = g.id_of("pay")
    click = Command(resume={id: "yes"} if by_id else "yes")
    for thread in (sent_by("rob"), config(), sent_by("rob", requester="someone")):
        assert g.refused(NotAllowedError, click, thread).reason == "not_allowed"
    requests.clear()
    g.invoke(click, sent_by("ann"))
    facts = {"id": id, "question": "pay", "answer": "yes", "by": "ann"}
    assert requests == [AnswerRequest(thread_id="t", metadata={"requester": "rob"}, **facts)]
    assert [(record.answer, record.by) for record in app.answers()] == [("yes", "ann")]


def test_a_refusal_raises_under_strict_false_and_is_logged_without_the_answer(app, caplog):
    g = requested(app, chain(n=ask("pay")), strict=False)
    click = Command(resume={g.id_of("pay"): "secret"}, update={"amount": 1})
    with caplog.at_level(logging.WARNING):
        error = g.refused(NotAllowedError, click, sent_by("rob", team="other"))
    assert "'rob'" in caplog.text and g.id_of("pay") in caplog.text
    assert "secret" not in caplog.text + str(error)
    assert isinstance(pickle.loads(pickle.dumps(error)), ResumeError)


def test_if_one_of_several_answers_is_refused_none_is_taken(app):
    g = requested(app, fan(a=ask("a"), b=ask("b")), lambda request: request.question == "a")
    g.refused(NotAllowedError, Command(resume={g.id_of("a"): 1, g.id_of("b"): 2}))
    assert g.answer("a", 1)["log"] == ["a=1"]


def test_a_correction_is_checked_and_a_retry_is_not(app):
    requests, blip = [], fails(4)
    g = requested(app, chain(n=lambda s: {"log": [interrupt("pay"), blip()]}), noting(requests))
    id = g.id_of("pay")
    g.fail(Command(resume={id: "yes"}), sent_by("ann"))
    g.fail(None)
    g.fail(Command(resume={id: "yes"}), sent_by("ann"))
    g.fail(Command(resume={id: "yes"}))
    assert len(requests) == 1
    g.refused(NotAllowedError, Command(resume={id: "yes"}), sent_by("rob"))
    g.refused(NotAllowedError, Command(resume={id: "no"}), sent_by("rob", takes_over_from="ann"))
    assert g.resume({id: "no"}, sent_by("ann"))["log"] == ["no", None]


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
def test_recover_does_not_ask_again(app):
    requests = []
    g = requested(app, chain(n=ask("pay"), ship=say("shipped")), noting(requests))
    stream = g.stream(Command(resume={g.id_of("pay"): "yes"}), sent_by("ann"), durability="sync")
    next(stream)
    stream.close()
    assert (g.recover(), g.log, len(requests)) == (True, ["pay=yes", "shipped"], 1)


def test_an_answer_ahead_of_its_question_is_refused(app):
    g = requested(app, chain(n=ask("pay")), lambda request: True, interrupt_before=["n"])
    g.refused(NotAllowedError, Command(resume="yes"), match="before any question")
    g.invoke(None)
    assert g.answer("pay", "yes")["log"] == ["pay=yes"]


def test_an_old_checkpoint_does_not_bring_back_the_old_team(app):
    g = requested(app, chain(n=ask("pay")))
    old, id = g.state().config, g.id_of("pay")
    g.update({"amount": 1}, thread={**config(), "metadata": {"requester": "ann"}})
    g.refused(
        NotAllowedError, Command(resume={id: "yes"}), {**old, "metadata": {"answered_by": "ann"}}
    )


def test_its_own_error_reaches_the_caller(app):
    g = requested(app, chain(n=ask("pay")), fails())
    g.refused(Boom, Command(resume="yes"))


def test_an_async_function_never_counts_as_a_yes(app):
    async def refuse(request):
        return False

    for wrong in (refuse, True):
        with pytest.raises(TypeError, match="plain function"):
            StatusSaver(app.inner, authorize=wrong)
    awaitable = refuse(None)
    awaitable.close()
    g = requested(app, chain(n=ask("pay")), lambda request: awaitable)
    g.refused(TypeError, Command(resume="yes"), match="awaitable")


@pytest.mark.parametrize("store", ["memory"])
def test_a_second_wrapping_keeps_the_rule(app):
    requested(app, builder := chain(n=ask("pay")))
    saver = StatusSaver.for_approvals(StatusSaver(app.inner, authorize=not_the_requester))
    graph = builder.compile(checkpointer=saver)
    with pytest.raises(NotAllowedError):
        graph.invoke(Command(resume={app.status().interrupts[0].id: "yes"}), sent_by("rob"))


def test_a_nodes_answer_to_its_own_subgraph_is_checked(app):
    def lead(state):
        return team.invoke(Command(resume="yes") if requests else {"log": []})

    def only_for_ann(request):
        requests.append((request.question, request.answer))
        return request.by == "ann"

    requests, team = [], chain(n=ask("pay")).compile()
    g = requested(app, chain(lead=lead), only_for_ann)
    requests.append("the node answers from now on")
    with pytest.raises(NotAllowedError):
        g.invoke(None, sent_by("rob"))
    assert g.log == []
    assert g.invoke(None, sent_by("ann"))["log"] == ["pay=yes"]
    assert requests[1:] == [("pay", "yes")] * 2


def test_a_job_with_the_config_of_another_graphs_node_is_checked(app):
    """A node has queued a job with what JSON can hold of its config. LangGraph sees a subgraph."""

    def enqueue(state, config):
        keys.update({k: v for k, v in config["configurable"].items() if isinstance(v, str)})

    def job(input, name):
        return g.invoke(input, {"configurable": keys, "metadata": {"answered_by": name}})

    keys = {}
    chain(enqueue=enqueue).compile().invoke({"log": []}, config())
    g = app.compile(chain(n=ask("pay")), authorize=lambda request: request.by == "ann")
    with pytest.raises(GraphInterrupt):
        job({"log": []}, "rob")
    with pytest.raises(NotAllowedError, match="may not give"):
        job(Command(resume="yes"), "rob")
    with pytest.raises(NotAllowedError, match="no answer can be checked"):
        job(None, "rob")
    assert job(Command(resume="yes"), "ann")["log"] == ["pay=yes"]


@pytest.mark.parametrize("store", ["memory"])
def test_a_wrapper_between_two_status_savers_does_not_switch_authorize_off(app):
    g = requested(app, chain(n=ask("pay")))
    app.inner = Forwarding(g.graph.checkpointer)
    with pytest.raises(RuntimeError, match="the outermost"):
        app.compile(chain(n=ask("pay"))).resume("yes", sent_by("rob"))
    assert g.resume("yes", sent_by("ann"))["log"] == ["pay=yes"]
