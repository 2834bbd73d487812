"""The work that is timed. Each takes a saver, and returns what prepares one timed piece of it."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END
from langgraph.types import Command, Send, interrupt

from status_saver import StatusSaver, agents
from tests.support.graphs import ask, chain, config, fan_out

from .measure import STORES


def new_thread():
    return {**config(uuid.uuid4().hex), "recursion_limit": 100}


def node(call, function):
    """An async run gets async nodes, so that no thread pool dilutes the wrapper's share."""

    async def anode(state):
        return function(state)

    return anode if call.is_async else function


def counter(call, saver, steps=50):
    builder = chain(count=node(call, lambda state: {"amount": state["amount"] + 1}))
    route = node(call, lambda state: END if state["amount"] == steps else "count")
    return builder.add_conditional_edges("count", route).compile(checkpointer=saver)


def plain_run(call, saver, steps=50):
    graph = counter(call, saver, steps)

    async def prepare():
        return lambda: call(graph, "invoke", {"amount": 0}, new_thread())

    return prepare


def plain_run_again(call, saver):
    """A thread's later runs must first read what the earlier run left."""
    graph = counter(call, saver)

    async def prepare():
        thread = new_thread()
        await call(graph, "invoke", {"amount": 49}, thread)
        return lambda: call(graph, "invoke", {"amount": 0}, thread)

    return prepare


def _reading(call, saver, read):
    graph, threads = counter(call, saver), []

    async def prepare():
        if not threads:
            threads.append(new_thread())
            await call(graph, "invoke", {"amount": 0}, threads[0])
        return lambda: read(graph, threads[0])

    return prepare


def get_state(call, saver):
    async def read(graph, thread):
        for _ in range(20):
            await call(graph, "get_state", thread)

    return _reading(call, saver, read)


def history(call, saver):
    return _reading(call, saver, lambda graph, thread: call.all(graph, "get_state_history", thread))


def sends(call, saver, count=1000):
    builder = fan_out(node(call, lambda arg: {"log": [arg["item"]]}), items=range(count))
    graph = builder.compile(checkpointer=saver)

    async def prepare():
        return lambda: call(graph, "invoke", {"log": []}, new_thread())

    return prepare


def gate(call, saver, nested=False):
    builder = chain(gate=node(call, ask("pay")))
    return (chain(team=builder.compile()) if nested else builder).compile(checkpointer=saver)


def approval(call, saver, nested=False, through="invoke"):
    """The ask and the answer."""
    graph = gate(call, saver, nested)

    async def send(input, thread):
        if through == "invoke":
            return await call(graph, "invoke", input, thread)
        if through == "stream":
            return (await call.all(graph, "stream", input, thread))[-1]
        events = [event async for event in graph.astream_events(input, thread)]
        return [e["data"]["chunk"] for e in events if e["event"] == "on_chain_stream"][-1]

    async def work():
        (asked,) = (await send({"log": []}, thread := new_thread()))["__interrupt__"]
        await send(Command(resume={asked.id: "yes"}), thread)

    async def prepare():
        return work

    return prepare


def on_waiting_thread(call, saver, act):
    graph = gate(call, saver)

    async def prepare():
        await call(graph, "invoke", {"log": []}, thread := new_thread())
        return lambda: act(graph, thread)

    return prepare


def edit(call, saver):
    return on_waiting_thread(
        call, saver, lambda graph, thread: call(graph, "update_state", thread, {"amount": 1})
    )


def cancel(call, saver):
    """Unwrapped, the nearest thing is an edit that ends the step."""

    def act(graph, thread):
        if isinstance(saver, StatusSaver):
            return call(saver, "cancel", thread)
        return call(graph, "update_state", thread, None, END)

    return on_waiting_thread(call, saver, act)


class Model(GenericFakeChatModel):
    """Calls its tool for each message of the user's."""

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        wire = {"name": "wire", "args": {"amount": 1}, "id": uuid.uuid4().hex}
        reply = AIMessage("", tool_calls=[wire] * (messages[-1].content == "pay"))
        return ChatResult(generations=[ChatGeneration(message=reply)])


def wire(amount: int) -> str:
    """Send money."""
    return "Sent."


def agent(saver):
    review = HumanInTheLoopMiddleware({"wire": True})
    return create_agent(Model(messages=iter(())), [wire], middleware=[review], checkpointer=saver)


def agent_approval(call, saver, earlier=200):
    graph = agent(saver)

    async def prepare():
        thread, chat = new_thread(), [("user", f"message {n}") for n in range(earlier)]
        await call(graph, "invoke", {"messages": chat}, thread)

        async def work():
            (asked,) = (await call(graph, "invoke", {"messages": ["pay"]}, thread))["__interrupt__"]
            approve = {"decisions": [{"type": "approve"}]}
            await call(graph, "invoke", Command(resume={asked.id: approve}), thread)

        return work

    return prepare


def message(call, saver):
    """To an agent that waits. Unwrapped, the app rejects the call and then sends the message."""
    graph = agent(saver)

    async def prepare():
        await call(graph, "invoke", {"messages": ["pay"]}, thread := new_thread())

        async def work():
            if isinstance(saver, StatusSaver):
                return await call(agents, "send_message", graph, thread, "hello")
            reject = Command(resume={"decisions": [{"type": "reject"}]})
            await call(graph, "invoke", reject, thread)
            return await call(graph, "invoke", {"messages": ["hello"]}, thread)

        return work

    return prepare


def asks_in_a_loop(call, saver, count=500):
    graph = chain(form=node(call, ask(*range(count)))).compile(checkpointer=saver)

    async def work():
        await call(graph, "invoke", {"log": []}, thread := new_thread())
        for _ in range(count):
            await call(graph, "invoke", Command(resume="yes"), thread)

    async def prepare():
        return work

    return prepare


def questions(call, saver, count=1000):
    builder = chain().add_node("gate", node(call, lambda n: {"log": [interrupt(n)]}))
    builder.set_conditional_entry_point(lambda state: [Send("gate", n) for n in range(count)])
    return builder.compile(checkpointer=saver)


def answer_all(call, saver, count=200):
    graph = questions(call, saver, count)

    async def prepare():
        asked = (await call(graph, "invoke", {"log": []}, thread := new_thread()))["__interrupt__"]

        async def work():
            for question in asked:
                await call(graph, "invoke", Command(resume={question.id: "yes"}), thread)

        return work

    return prepare


def answer_one(call, saver, count=1000):
    graph, thread, ids = questions(call, saver, count), {}, []

    async def prepare():
        if len(ids) <= 0.9 * count:  # so that nearly all are still open
            thread.update(new_thread())
            ids.clear()
            asked = (await call(graph, "invoke", {"log": []}, thread))["__interrupt__"]
            ids.extend(question.id for question in asked)
        answer = Command(resume={ids.pop(): "yes"})
        return lambda: call(graph, "invoke", answer, thread)

    return prepare


class Work(NamedTuple):
    make: Callable
    options: tuple = ()
    stores: tuple = STORES
    pairs: int = 6  # the least to time
    sides: tuple = ("sync", "async")


SKIPPING = ("protect_pauses",)  # passed as True, so that an answer runs no other waiting task
FINE = 100  # pairs, where the cost is a few percent and a short run would show mostly noise
POOLS = ("memory", "sqlite", "pool")
EVERY_STORE = (*STORES, "pool", "pgbouncer pool")
WORKS = {
    "20 plain steps": Work(partial(plain_run, steps=20), stores=EVERY_STORE, pairs=FINE),
    "50 steps, existing thread": Work(plain_run_again),
    "approval": Work(approval, stores=EVERY_STORE, pairs=FINE),
    "approval in a subgraph": Work(partial(approval, nested=True), stores=POOLS, pairs=FINE),
    "approval through stream": Work(partial(approval, through="stream"), stores=POOLS, pairs=FINE),
    "astream_events": Work(partial(approval, through="events"), stores=POOLS, sides=("async",)),
    "update_state": Work(edit, stores=POOLS, pairs=FINE),
    "cancel": Work(cancel, stores=POOLS),
    "agent, 200 messages": Work(agent_approval, stores=POOLS),
    "send_message": Work(message, stores=POOLS),
    "get_state": Work(get_state),
    "history": Work(history),
    "1,000 Sends": Work(sends),
    "500 in a loop": Work(asks_in_a_loop, stores=("memory",), pairs=2),
    "answer 1 of 1,000": Work(answer_one),
    "skipping: 1 of 100": Work(partial(answer_one, count=100), SKIPPING),
    "skipping: 1 of 1,000": Work(answer_one, SKIPPING),
    "skipping: all of 200": Work(answer_all, SKIPPING, pairs=1),
}
