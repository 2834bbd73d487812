"""Turns a plan into a real graph."""

import asyncio
import operator
from typing import Annotated

from langchain_core.messages import AIMessage
from langgraph.func import task
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy, Send
from typing_extensions import TypedDict

from ..support.graphs import Boom
from .plans import question_names

RETRY = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2, retry_on=Boom)


class Input(TypedDict):
    where: str  # the rounds and Sends that lead here, which make each question's name unique


class Output(TypedDict):
    log: Annotated[list, operator.add]


class State(Input, Output, total=False):
    base: str
    round: int
    notes: Annotated[list, operator.add]


def build(plan, world, is_async, is_subgraph=False):
    schemas = {"input_schema": Input, "output_schema": Output} if is_subgraph else {}
    builder = StateGraph(State, **schemas).add_node(begin_round).add_edge(START, "begin_round")
    previous = "begin_round"
    for number, stage in enumerate(plan.stages):
        join = f"join{number}"
        builder.add_node(join, do_nothing)
        for node in stage:
            action = make_node(node, world, is_async)
            retry_policy = RETRY if node.has_retry_policy else None
            builder.add_node(node.name, action, retry_policy=retry_policy)
            if node.sends:
                builder.add_conditional_edges(previous, sends_to(node), [node.name])
            else:
                builder.add_edge(previous, node.name)
            if node.has_router:
                builder.add_conditional_edges(node.name, slow_router if is_async else router, [END])
        builder.add_edge([node.name for node in stage], join)
        previous = join

    def again(state):
        return "begin_round" if state["round"] + 1 < plan.rounds else END

    return builder.add_conditional_edges(previous, again, ["begin_round", END])


def begin_round(state):
    base, round = state.get("base") or state["where"], state.get("round", -1) + 1
    return {"base": base, "round": round, "where": f"{base}.{round}"}


def do_nothing(state):
    return None


def router(state):
    return END


async def slow_router(state):
    await asyncio.sleep(0.002)  # time for a sibling's failure to cancel it
    return END


def sends_to(node):
    def send(state):
        return [Send(node.name, {"where": f"{state['where']}[{n}]"}) for n in range(node.sends)]

    send.__name__ = f"send_to_{node.name}"
    return send


def make_node(node, world, is_async):
    if node.kind == "a ToolNode":
        return tool_graph(node, world)
    if node.child is None:
        make = async_leaf if is_async and not node.is_sync else sync_leaf
        return make(node, world)
    child = build(node.child, world, is_async, is_subgraph=True).compile(
        interrupt_before=node.child.stop_before, interrupt_after=node.child.stop_after
    )

    def call(state):
        world.enter()
        return child.invoke({"where": state["where"]})

    async def acall(state):
        world.enter()
        return await child.ainvoke({"where": state["where"]})

    if node.kind == "is a subgraph":
        return child
    return acall if is_async else call


def ask_and_pay(world, names):
    answers = {name: world.ask(name) for name in names}
    for name, answer in answers.items():
        world.pay(name, answer)


def tool_graph(node, world):
    """A subgraph, because a `ToolNode` needs a state with messages."""

    class Chat(Input, Output):
        messages: Annotated[list, operator.add]

    def pay(name: str) -> str:
        """Pay."""
        world.enter()
        ask_and_pay(world, [name])
        return name

    def model(state):
        names = question_names(state["where"], node)
        calls = [{"name": "pay", "args": {"name": name}, "id": name} for name in names]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    def report(state):
        return {"log": [message.content for message in state["messages"][1:]]}

    builder = StateGraph(Chat, input_schema=Input, output_schema=Output)
    builder.add_sequence([model, ("tools", ToolNode([pay], handle_tool_errors=False)), report])
    return builder.add_edge(START, "model").compile()


def sync_leaf(node, world):
    @task
    def pay(name, answer):
        world.enter()
        world.pay(name, answer)

    @task
    def approve(name):
        world.enter()
        ask_and_pay(world, [name])

    def leaf(state):
        world.enter()
        names = question_names(state["where"], node)
        if node.kind == "asks, then a @task pays":
            for name in names:
                pay(name, world.ask(name)).result()
        elif node.kind == "@tasks in turn":
            for name in names:
                approve(name).result()
        elif node.kind == "@tasks in parallel":
            for future in [approve(name) for name in names]:
                future.result()
        else:
            ask_and_pay(world, names)
        return {"log": names}

    return leaf


def async_leaf(node, world):
    @task
    async def pay(name, answer):
        world.enter()
        world.pay(name, answer)

    @task
    async def approve(name):
        world.enter()
        ask_and_pay(world, [name])

    async def leaf(state):
        world.enter()
        names = question_names(state["where"], node)
        if node.kind == "asks, then a @task pays":
            for name in names:
                await pay(name, world.ask(name))
        elif node.kind == "@tasks in turn":
            for name in names:
                await approve(name)
        elif node.kind == "@tasks in parallel":
            await asyncio.gather(*map(approve, names))
        else:
            ask_and_pay(world, names)
        return {"log": names}

    return leaf
