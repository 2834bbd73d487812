"""The work that is timed. Each takes a saver, and returns what prepares one timed piece of it."""

import itertools
import uuid

from langgraph.graph import END
from langgraph.types import Command, Send, interrupt

from tests.support.graphs import ask, chain, config, fan_out


def new_thread():
    return {**config(uuid.uuid4().hex), "recursion_limit": 100}


def node(call, function):
    """An async run gets async nodes, so that no thread pool dilutes the wrapper's share."""

    async def anode(state):
        return function(state)

    return anode if call.is_async else function


def counter(call, saver):
    builder = chain(count=node(call, lambda state: {"amount": state["amount"] + 1}))
    route = node(call, lambda state: END if state["amount"] == 50 else "count")
    return builder.add_conditional_edges("count", route).compile(checkpointer=saver)


def plain_run(call, saver):
    graph = counter(call, saver)

    async def prepare():
        return lambda: call(graph, "invoke", {"amount": 0}, new_thread())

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


def pause_and_resume(call, saver):
    graph = chain(gate=node(call, ask("pay"))).compile(checkpointer=saver)

    async def work():
        for thread in (new_thread() for _ in range(5)):
            await call(graph, "invoke", {"log": []}, thread)
            await call(graph, "invoke", Command(resume="yes"), thread)

    async def prepare():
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


def answer_one(call, saver, count=1000):
    graph, thread, ids = questions(call, saver, count), new_thread(), []
    turn = itertools.count()

    async def prepare():
        if not ids:
            asked = (await call(graph, "invoke", {"log": []}, thread))["__interrupt__"]
            ids.extend(question.id for question in asked)
        answer = Command(resume={ids[next(turn)]: "yes"})
        return lambda: call(graph, "invoke", answer, thread)

    return prepare


# name: (work, the most wrapped may take over bare in memory, on SQLite, on Postgres and on a pool)
WORKS = {
    "50-step run": (plain_run, (1.02, 1.02, 1.02)),
    "get_state": (get_state, (1.02, 1.02, 1.02)),
    "history": (history, (1.02, 1.02, 1.02)),
    "1,000 Sends": (sends, (1.05, 1.05, 1.05)),
    "pause and resume": (pause_and_resume, (1.15, 1.25, 1.25, 1.25)),
    "500 in a loop": (asks_in_a_loop, (2.0,)),
    "answer 1 of 1,000": (answer_one, (None, 0.80, 0.65)),
}
