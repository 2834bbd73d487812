"""An edit of a waiting thread asks the routers, and follows them if they decide otherwise."""

import warnings

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph import errors
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from status_saver import MissingInputError, StaleResumeError, ThreadWaitingError

from ..support.graphs import State, WithDb, ask, chain, fan, fan_out, say


class Order(State, total=False):
    withdrawn: bool
    note: str


def pay(order):
    return {"log": [f"{order['amount']}={interrupt(order['amount'])}"]}


def routed(route, **nodes):
    builder = chain(Order, plan=lambda state: {"amount": 900})
    for name, node in {"pay": pay, **nodes}.items():
        builder.add_node(name, node)
    return builder.add_conditional_edges("plan", route)


def unless_withdrawn(*nodes):
    return lambda state: END if state.get("withdrawn") else list(nodes)


def test_a_flag_that_a_router_reads_withdraws_the_payment(app):
    g = app.start(routed(unless_withdrawn("pay")))
    click = Command(resume={g.id_of(900): "yes"})
    g.update({"withdrawn": True})
    assert (app.status().state, g.waiting) == ("done", [])
    g.refused(StaleResumeError, click)
    assert g.log == []


def test_an_edit_that_no_router_reads_keeps_the_question(app):
    g = app.start(routed(unless_withdrawn("pay")))
    id = g.id_of(900)
    g.update({"note": "checked"})
    assert g.resume({id: "yes"})["log"] == ["900=yes"]


def test_a_send_is_computed_again(app):
    def route(order):
        return [Send("pay", {"cents": order["amount"] * 100})]

    g = app.start(routed(route, pay=lambda arg: pay({"amount": arg["cents"]})))
    click = Command(resume={g.id_of(90000): "yes"})
    g.update({"amount": 9})
    g.refused(StaleResumeError, click)
    g.invoke(None)
    assert g.answer(900, "yes")["log"] == ["900=yes"]


@pytest.mark.parametrize("work", ["a finished task", "an answer"])
def test_another_route_is_refused_once_the_step_has_done_work(app, work):
    other = say("done") if work == "a finished task" else ask("a", "b")
    g = app.start(routed(unless_withdrawn("pay", "other"), other=other))
    if work == "an answer":
        g.answer("a", "yes")
    before = app.stored()
    with pytest.raises(ThreadWaitingError, match="would go to other tasks") as caught:
        g.update({"withdrawn": True})
    assert (caught.value.reason, app.stored()) == ("edit", before)


def test_an_edit_beside_a_send_that_a_node_computed_is_refused(app):
    def plan(state):
        return Command(update={"amount": 900}, goto=Send("pay", {"amount": 90000}))

    g = app.start(chain(Order, plan=plan).add_node(pay))
    with pytest.raises(ThreadWaitingError, match="pending Send"):
        g.update({"amount": 9})
    g.update({"note": "a new key cannot have gone into the Send"})
    assert g.waiting == [90000]


def test_a_tool_message_closes_the_waiting_call(app):
    def tools(state):
        paid.append(interrupt("Pay?"))

    def route(state):
        return "tools" if getattr(state["messages"][-1], "tool_calls", None) else END

    paid, call = [], {"name": "pay", "args": {}, "id": "call"}
    builder = StateGraph(MessagesState).add_node(tools)
    builder.add_node("model", lambda state: {"messages": [AIMessage("", tool_calls=[call])]})
    g = app.compile(builder.add_edge(START, "model").add_conditional_edges("model", route))
    g.invoke({"messages": []})
    click = Command(resume={g.id_of("Pay?"): "yes"})
    g.update({"messages": [ToolMessage("Withdrawn.", tool_call_id="call")]})
    g.refused(StaleResumeError, click)
    assert paid == []


def test_an_edit_mends_the_data_after_a_node_interrupt(app):
    def book(state):
        if state["amount"] > 9:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                raise errors.NodeInterrupt("too many")
        return {"log": ["booked"]}

    g = app.start(chain(load=lambda state: {"amount": 30, "log": ["loaded"]}, book=book))
    g.update({"amount": 3})
    assert g.invoke(None)["log"] == ["loaded", "booked"]


def test_a_send_that_as_node_makes_again_has_lost_its_input(app):
    def work(arg):
        return {"log": [arg["item"], arg.get("db")]}

    builder = fan_out(work, arg=lambda state, item: dict(state))
    g = app.compile(builder, interrupt_before=["work"])
    g.invoke({"log": [], "item": 1})
    g.update({"item": 2}, "setup")
    assert g.refused(MissingInputError, None).keys == ("db",)
    restoring = app.compile(builder, restore={"db": lambda lost: "again"})
    assert restoring.invoke(None)["log"] == [2, "again"]


def test_a_router_that_needs_an_untracked_value_does_not_fail_the_edit(app):
    builder = fan(WithDb, setup=lambda state: {"db": "first"}).add_node("gate", ask("go"))
    g = app.start(builder.add_conditional_edges("setup", lambda state: state["db"] and "gate"))
    g.update({"item": 1})
    assert g.answer("go", "yes")["log"] == ["go=yes"]


def test_an_edit_is_refused_if_it_changes_the_route_of_one_of_two_last_nodes(app):
    builder = fan(Order, plan=lambda state: {"amount": 900}, check=say("checked")).add_node(pay)
    g = app.start(builder.add_conditional_edges("plan", unless_withdrawn("pay")))
    with pytest.raises(ThreadWaitingError, match="which node's router"):
        g.update({"withdrawn": True})
    assert g.answer(900, "yes")["log"] == ["checked", "900=yes"]


def test_an_edit_keeps_a_send_in_which_the_router_puts_a_value_from_outside(app):
    rate = [2]
    g = app.start(routed(lambda order: Send("pay", {"amount": order["amount"] * rate[0]})))
    rate[0] = 3
    g.update({"note": "checked"})
    assert g.answer(1800, "yes")["log"] == ["1800=yes"]


def test_an_edit_is_refused_if_the_router_has_changed_its_mind_since_the_pause(app):
    is_open = [True]
    g = app.start(routed(lambda order: "pay" if is_open else END))
    is_open.clear()
    with pytest.raises(ThreadWaitingError, match="would go to other tasks"):
        g.update({"note": "checked"})
    assert g.waiting == [900]


def test_a_router_has_no_say_in_the_step_after_its_sends(app):
    builder = routed(lambda order: Send("quote", {}), quote=say("quoted"))
    g = app.start(builder.add_edge("quote", "pay"))
    g.update({"note": "checked"})
    assert g.answer(900, "yes")["log"] == ["quoted", "900=yes"]
