"""The parallel calls of a plain `ToolNode`: each runs once, and gets its own answers."""

import asyncio
import importlib.util
import inspect
import itertools
import sys
import time
from typing import Annotated, Any

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.channels import UntrackedValue
from langgraph.func import task
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt

from status_saver import StaleResumeError, ThreadWaitingError, get_answer

from ..support.graphs import Boom, ask, chain, fails, fan
from ..support.payments import until


def calls(*amounts, same_id=False):
    made = [
        {"name": "pay", "args": {"amount": n}, "id": "c" if same_id else f"c{n}"} for n in amounts
    ]
    return {"messages": [AIMessage("", tool_calls=made)]}


def results(state):
    return [message.content for message in state["messages"] if message.type == "tool"]


def paying(paid, question="Pay {}?", after=lambda amount: None):
    """The calls reach their questions in a new order on each run. An amount of 0 asks nothing."""
    lags = itertools.cycle([0.01, 0, 0.005, 0.002, 0.007])

    def pay(amount: int) -> str:
        """Pay."""
        time.sleep(next(lags))
        answer = interrupt(question.format(amount)) if amount else "free"
        if amount:
            assert get_answer().answer == answer
        else:
            with pytest.raises(LookupError):
                get_answer()
        paid.append((amount, answer))
        after(amount)
        return f"{amount}={answer}"

    return ToolNode([pay], handle_tool_errors=False)  # on 1.0.0, the default catches all errors


def answer_in_turn(app, g, *answers):
    for answer in answers:
        (question,) = app.status().interrupts
        result = g.resume({question.id: answer})
    return result


@pytest.mark.parametrize("shape", ["node", "subgraph", "with_config", "equal ids", "unmatched"])
@pytest.mark.parametrize("question", ["Pay {}?", "Sure?"])
def test_each_call_runs_once_with_its_own_answer(app, shape, question):
    node = paying(paid := [], question)
    builder = chain(
        MessagesState, tools=node.with_config(tags=["x"]) if shape == "with_config" else node
    )
    if shape == "subgraph":
        builder = chain(MessagesState, team=builder.compile())
    g = app.compile(builder, match_questions=shape != "unmatched")
    g.invoke(calls(10, 0, 20, 30, same_id=shape == "equal ids"))
    assert results(answer_in_turn(app, g, "a", "b", "c")) == ["10=a", "0=free", "20=b", "30=c"]
    assert sorted(paid) == [(0, "free"), (10, "a"), (20, "b"), (30, "c")]
    assert len({record.key for record in app.answers()}) == 3
    assert [record.outcome for record in app.answers()] == ["used"] * 3


def test_finished_calls_stay_finished_through_an_edit(app):
    g = app.compile(chain(MessagesState, tools=paying(paid := [])))
    g.invoke(calls(10, 20, 0))
    answer_in_turn(app, g, "a")
    g.update({"messages": []})
    assert results(answer_in_turn(app, g, "b")) == ["10=a", "20=b", "0=free"]
    assert len(paid) == 3


@pytest.mark.parametrize("retries", [False, True])
def test_a_call_that_fails_does_not_make_its_siblings_run_again(app, retries):
    blip = fails()
    node = paying(paid := [], after=lambda amount: amount == 20 and blip())
    policy = RetryPolicy(initial_interval=0, jitter=False) if retries else None
    builder = chain(MessagesState).add_node("tools", node, retry_policy=policy)
    g = app.compile(builder.set_entry_point("tools"))
    g.invoke(calls(10, 20, 0))
    answer_in_turn(app, g, "a")
    if retries:
        result = answer_in_turn(app, g, "b")
    else:
        with pytest.raises(Boom):
            answer_in_turn(app, g, "b")
        result = answer_in_turn(app, g, "corrected")
    assert results(result) == ["10=a", "20=b" if retries else "20=corrected", "0=free"]
    assert sorted(amount for amount, _ in paid) == [0, 10, 20, 20]


def test_the_answer_of_a_call_that_has_paid_is_final_though_a_sibling_fails(app):
    blip = fails(2)
    node = paying(paid := [], after=lambda amount: amount or blip())
    g = app.compile(chain(MessagesState, tools=node))
    (question,) = g.invoke(calls(10, 0))["__interrupt__"]
    g.fail(Command(resume={question.id: "yes"}))
    assert g.refused(StaleResumeError, Command(resume={question.id: "no"})).reason == "conflict"
    assert results(g.invoke(None)) == ["10=yes", "0=free"]
    assert paid.count((10, "yes")) == 1


@pytest.mark.parametrize("below", ["subgraph", "@task"])
@pytest.mark.parametrize("side", ["invoke"])
def test_each_call_continues_its_own_subgraph_or_task(app, below):
    team = chain(n=lambda state: ask(state["amount"])(state)).compile()
    approve = task(lambda amount: f"{amount}={interrupt(amount)}", name="approve")
    lags = itertools.cycle([0.01, 0, 0.005, 0.002])

    def pay(amount: int) -> str:
        """Pay."""
        time.sleep(next(lags))
        return (
            approve(amount).result()
            if below == "@task"
            else team.invoke({"amount": amount})["log"][0]
        )

    g = app.compile(chain(MessagesState, tools=ToolNode([pay])))
    g.invoke(calls(10, 20, 30))
    for amount in (10, 20, 30):
        result = g.answer(amount, f"for {amount}")
    assert results(result) == ["10=for 10", "20=for 20", "30=for 30"]


@pytest.mark.parametrize("store", ["memory"])
def test_a_stored_result_keeps_its_command_and_no_untracked_value(app):
    class Chat(MessagesState):
        total: int
        db: Annotated[Any, UntrackedValue]

    def pay(amount: int) -> Command:
        """Pay."""
        reply = ToolMessage(interrupt("pay") if amount else "free", tool_call_id=f"c{amount}")
        return Command(
            update={"messages": [reply]} | ({} if amount else {"total": 1, "db": "secret"})
        )

    g = app.compile(chain(Chat, tools=ToolNode([pay])))
    g.invoke(calls(0, 10))
    assert "secret" not in repr(app.stored())
    result = g.resume("yes")
    assert (results(result), result["total"]) == (["free", "yes"], 1)


def test_cancel_keeps_the_result_of_a_call_that_has_paid(app):
    g = app.compile(chain(MessagesState, tools=paying([])))
    g.invoke(calls(10, 20))
    answer_in_turn(app, g, "yes")
    app.call(app.saver(), "cancel", "t")
    assert results(g.state().values) == ["10=yes"]


@pytest.mark.parametrize("amounts", [(10,), (10, 0)], ids=str)
def test_a_tool_on_a_thread_keeps_its_result_when_another_node_fails(app, amounts):
    def fails_while_it_pays(state):
        interrupt("other")
        until(lambda: (10, "yes") in paid)
        blip()

    blip = fails()
    tools = paying(paid := [], after=lambda amount: time.sleep(0.1))
    g = app.compile(fan(MessagesState, tools=tools, other=fails_while_it_pays))
    asked = g.invoke(calls(*amounts))["__interrupt__"]
    g.fail(Command(resume={question.id: "yes" for question in asked}))
    assert (results(g.invoke(None))[0], len(paid)) == ("10=yes", len(amounts))


def test_an_unrelated_class_named_tool_node_is_an_ordinary_node(app):
    class ToolNode(Runnable):
        def invoke(self, state, config=None):
            ids = [call["id"] for call in state["messages"][-1].tool_calls]
            answer = interrupt("Run them all?")
            return {"messages": [ToolMessage(answer, tool_call_id=id) for id in ids]}

    g = app.compile(chain(MessagesState, tools=ToolNode()))
    g.invoke(calls(10, 20))
    assert results(answer_in_turn(app, g, "yes")) == ["yes", "yes"]


def test_a_copy_of_tool_node_in_the_app_runs_each_call_once(app, monkeypatch):
    spec = importlib.util.spec_from_file_location("vendored", inspect.getfile(ToolNode))
    vendored = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "vendored", vendored)
    spec.loader.exec_module(vendored)
    tools = list(paying(paid := []).tools_by_name.values())

    g = app.compile(chain(MessagesState, tools=vendored.ToolNode(tools, handle_tool_errors=False)))
    g.invoke(calls(10, 20))
    answer_in_turn(app, g, "a", "b")
    assert paid == [(10, "a"), (20, "b")]


@pytest.mark.parametrize(
    "around",
    [
        lambda node: node.with_retry(
            retry_if_exception_type=(Boom,), wait_exponential_jitter=False
        ),
        lambda node: node.with_fallbacks([RunnableLambda(print)], exceptions_to_handle=(KeyError,)),
        lambda node: (lambda state: state) | node | (lambda update: update),
    ],
    ids=["retry", "fallbacks", "pipe"],
)
def test_a_tool_node_inside_another_runnable_runs_each_call_once(app, around):
    g = app.compile(chain(MessagesState, tools=around(paying(paid := []))))
    g.invoke(calls(10, 0, 20))
    assert results(answer_in_turn(app, g, "a", "b")) == ["10=a", "0=free", "20=b"]
    assert sorted(paid) == [(0, "free"), (10, "a"), (20, "b")]


def test_with_retry_repeats_only_the_call_that_failed_and_does_not_ask_again(app):
    blip = fails()
    node = paying(paid := [], after=lambda amount: amount == 20 and blip())
    retrying = node.with_retry(retry_if_exception_type=(Boom,), wait_exponential_jitter=False)
    g = app.compile(chain(MessagesState, tools=retrying))
    g.invoke(calls(10, 20, 30))
    assert results(answer_in_turn(app, g, "a", "b", "c")) == ["10=a", "20=b", "30=c"]
    assert paid == [(10, "a"), (20, "b"), (20, "b"), (30, "c")]


def test_a_tool_node_in_a_function_is_refused_before_any_call_runs_twice(app):
    node = paying(paid := [])
    g = app.compile(chain(MessagesState, tools=lambda state: node.invoke(state)))
    (question,) = g.invoke(calls(10, 20))["__interrupt__"]
    with pytest.raises(ThreadWaitingError, match="Make the ToolNode itself the node") as caught:
        g.resume({question.id: "a"})
    assert (caught.value.reason, paid, g.waiting) == ("would_repeat", [], ["Pay 10?"])
    answer_in_turn(app, app.compile(chain(MessagesState, tools=node)), "a", "b")
    assert paid == [(10, "a"), (20, "b")]


@pytest.mark.parametrize("amounts", [(10,), (0, 0)], ids=["one call", "the node asks"])
def test_a_tool_node_in_a_function_works_where_no_call_would_repeat(app, amounts):
    def pay(amount: int):
        """Pay."""
        paid.append(amount and interrupt("Pay?"))

    node, paid = ToolNode([pay]), []
    tools = lambda state: (amounts[0] or interrupt("All?")) and node.invoke(state)  # noqa: E731
    g = app.compile(chain(MessagesState, tools=tools))
    g.invoke(calls(*amounts))
    answer_in_turn(app, g, "yes")
    assert len(paid) == len(amounts)


@pytest.mark.parametrize("side", ["ainvoke"])
@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_subgraph_that_is_gathered_beside_one_that_asks_works_once(app):
    async def work(state):
        await asyncio.sleep(0.2)
        done.append(1)

    async def both(state):
        await asyncio.gather(asker.ainvoke({}), worker.ainvoke({}))

    done, asker, worker = [], chain(a=ask("Pay?")).compile(), chain(work=work).compile()
    g = app.start(chain(both=both))
    assert done == [1]
    g.resume("yes")
    assert (done, app.status().state) == ([1], "done")


def test_cancel_keeps_the_update_of_a_call_that_has_returned_a_command(app):
    class Chat(MessagesState):
        total: int

    def pay(amount: int) -> Command:
        """Pay."""
        reply = ToolMessage(interrupt(amount), tool_call_id=f"c{amount}")
        return Command(update={"messages": [reply], "total": amount})

    g = app.compile(chain(Chat, tools=ToolNode([pay])))
    g.invoke(calls(10, 20))
    answer_in_turn(app, g, "yes")
    app.call(app.saver(), "cancel", "t")
    values = g.state().values
    assert (results(values), values["total"]) == (["yes"], 10)


def test_a_tool_node_in_a_function_is_still_refused_after_an_edit(app):
    node = paying(paid := [])
    g = app.compile(chain(MessagesState, tools=lambda state: node.invoke(state)))
    g.invoke(calls(10, 20))
    g.update({"messages": []})
    with pytest.raises(ThreadWaitingError, match="Make the ToolNode itself the node"):
        answer_in_turn(app, g, "a")
    assert paid == []
