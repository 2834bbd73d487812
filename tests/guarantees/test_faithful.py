"""Programs that are right unwrapped stay right, and no protection fails open."""

import contextlib
import contextvars
import types
import uuid

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command, interrupt
from langgraph_sdk.schema import StreamPart

from status_saver import NotAllowedError, ResumeError, StatusSaver

from ..support.app import T
from ..support.graphs import STRIPS, WithDb, ask, chain, config, fails, fan_out, say
from ..support.savers import spy


def test_a_script_may_leave_its_stream_at_each_question(app):
    def next_question(input):
        with contextlib.closing(g.stream(input)) as stream:
            return next((chunk for chunk in stream if "__interrupt__" in chunk), None)

    g, input = app.compile(chain(a=ask("a"), b=ask("b"), c=ask("c"))), {"log": []}
    while next_question(input):
        input = Command(resume="y")
    assert g.log == ["a=y", "b=y", "c=y"]


def test_each_wsgi_request_is_a_caller_of_its_own():
    def application(environ, start_response):
        for input in environ["inputs"]:
            graph.invoke(input, T)

    def serve(*inputs):
        application({"wsgi.version": (1, 0), "inputs": inputs}, None)

    builder, yes = chain(a=ask("a"), b=ask("b"), c=ask("c")), Command(resume="yes")
    graph = builder.compile(checkpointer=StatusSaver(InMemorySaver()))
    serve({"log": []})
    serve(yes, yes)  # a loop within one request has seen the second question
    with pytest.raises(ResumeError) as caught:
        serve(yes)
    assert caught.value.reason == "id_required"
    assert graph.get_state(T).values["log"] == ["a=yes", "b=yes"]


def test_an_id_that_langchain_generated_is_not_part_of_a_question(app):
    def review(state):
        return {"log": [interrupt([AIMessage("draft", id=f"lc_run--{uuid.uuid4()}")])]}

    g = app.start(chain(review=review))
    assert g.resume({app.status().interrupts[0].id: "yes"})["log"] == ["yes"]


def test_an_id_that_the_app_chose_is_part_of_a_question(app):
    ids = iter(["invoice-1", "invoice-2"])
    g = app.start(chain(review=lambda state: interrupt(AIMessage("draft", id=next(ids)))))
    (again,) = g.resume({app.status().interrupts[0].id: "yes"})["__interrupt__"]
    assert again.value.id == "invoice-2"


def test_a_price_in_text_may_change_twice(app):
    price = [10]
    g = app.start(chain(pay=lambda state: ask(f"Pay {price[0]}?")(state)))
    for price[0] in (20, 30, 30):
        g.resume({app.status().interrupts[0].id: "yes"})
    assert g.log == ["Pay 30?=yes"]


def test_one_error_gives_both_ways_out_of_a_changing_question(app):
    g = app.start(chain(pay=lambda state: interrupt({"amount": 1, "ref": str(uuid.uuid4())})))
    g.request(Command(resume="yes"))
    with pytest.raises(ResumeError, match=r"differs: ref.*match_questions.*resume=\{") as caught:
        g.request(Command(resume="yes"))
    assert caught.value.reason == "id_required"


def test_an_empty_command_is_called_that(app):
    app.start(chain(a=ask("a"))).refused(ResumeError, Command(update={}), match="empty Command")


def test_setting_an_attribute_of_the_inner_saver_reaches_it():
    inner = InMemorySaver()
    inner.supports_pipeline = True
    saver = StatusSaver(inner)
    saver.supports_pipeline, saver.mine = False, 1
    assert (inner.supports_pipeline, saver.mine, hasattr(inner, "mine")) == (False, 1, False)


def test_a_lock_may_call_its_parameter_anything():
    class Lock:
        def acquire(self, name):
            names.append(name)
            return True

        def release(self, name):
            pass

    names = []
    graph = chain(a=ask("a")).compile(checkpointer=StatusSaver(InMemorySaver(), lock=Lock()))
    graph.invoke({"log": []}, T)
    assert graph.invoke(Command(resume="yes"), T) == {"log": ["a=yes"]}
    assert names == ["t", "t"]


@pytest.mark.parametrize("store", ["memory", "sqlite"])
def test_new_input_after_a_long_failed_run_reads_little(app):
    @contextlib.contextmanager
    def count(name, args):
        calls.append(name)
        yield

    blip, calls = fails(), []
    builder = chain(n=lambda s: blip() if s["amount"] == 40 else {"amount": s["amount"] + 1})
    builder.add_conditional_edges("n", lambda s: "n" if s["amount"] > 0 else "__end__")
    spy(app.inner, count, is_async=app.is_async)
    g = app.compile(builder)
    g.fail({"amount": 0}, {**T, "recursion_limit": 100})
    calls.clear()
    assert g.invoke({"amount": -5})["amount"] == -4
    assert calls.count("get_tuple") <= 3


class Reviewers(set):
    def __call__(self, request):
        return request.by in self


def test_an_authorize_that_is_falsy_is_called(app):
    g = app.start(chain(a=ask("a")), authorize=Reviewers())
    g.refused(NotAllowedError, Command(resume="yes"))


def test_an_answer_that_a_node_gives_its_subgraph_is_authorized(app):
    child, inputs = chain(pay=ask("pay")).compile(checkpointer=True), [{"log": []}]
    g = app.start(chain(n=lambda state: child.invoke(inputs[-1])), authorize=Reviewers())
    inputs.append(Command(resume="yes"))
    with pytest.raises(NotAllowedError):
        g.invoke(None)
    assert g.log == []


def test_the_caller_is_told_that_a_remote_graph_got_no_answer():
    def stream(thread_id, input=None, command=None, **kwargs):
        """Stands in for the server, and runs a real graph."""
        out = contextvars.Context().run(far.invoke, Command(**command) if command else input, T)
        questions = [{"value": q.value, "id": q.id} for q in out.pop("__interrupt__")]
        yield StreamPart("updates", {"__interrupt__": questions})

    far = chain(a=ask("pay")).compile(checkpointer=InMemorySaver())
    client = types.SimpleNamespace(runs=types.SimpleNamespace(stream=stream))
    remote = RemoteGraph("far", sync_client=client, client=client)
    graph = chain(far=remote).compile(checkpointer=StatusSaver(InMemorySaver()))
    (question,) = graph.invoke({"log": []}, T)["__interrupt__"]
    with pytest.raises(ResumeError, match="RemoteGraph"):
        graph.invoke(Command(resume={question.id: "yes"}), T)


def test_a_subgraph_that_finished_before_its_callers_question_runs_once(app):
    runs = []
    child = chain(work=lambda state: runs.append(1) or {"log": ["worked"]}).compile()
    g = app.start(chain(n=lambda s: {"log": [*child.invoke({"log": []})["log"], interrupt("on?")]}))
    assert (g.resume("yes")["log"], runs) == (["worked", "yes"], [1])


def use(state):
    return {"log": [interrupt("ok?"), state.get("db")]}


def test_restore_serves_a_plain_node(app):
    g = app.compile(chain(WithDb, use=use), restore={"db": lambda lost: f"for {lost.node}"})
    g.invoke({"db": "first"})
    assert g.resume("yes")["log"] == ["yes", "for use"]


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_restore_serves_a_thread_from_before_the_swap(app):
    app.start(fan_out(use), bare=True)
    g = app.compile(fan_out(use), restore={"db": lambda lost: "again"})
    assert g.resume("yes")["log"] == ["yes", "again" if STRIPS else "first"]


def test_the_config_of_a_question_keeps_the_runs_configurable_keys(app):
    def pay(state, config):
        return {"log": [interrupt("ok?"), config["configurable"].get("tenant")]}

    app.needs_metadata()
    g = app.compile(chain(pay=pay))
    g.invoke({"log": []}, config(tenant="acme"))
    (question,) = app.questions()
    assert g.resume({question.id: "yes"}, question.config)["log"] == ["yes", "acme"]


def test_a_run_that_was_stopped_for_an_unused_answer_has_its_own_reason(app):
    id = app.start(chain(gate=ask("ok"), pay=say("paid"))).id_of("ok")
    deployed = app.compile(chain(gate=say("skipped"), pay=say("paid")))
    with pytest.raises(ResumeError):
        deployed.resume({id: "no"})
    assert (app.status().state, app.status().reason) == ("pending", "answer_unused")
