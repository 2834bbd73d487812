"""The work that is timed. Each takes a saver, and returns what prepares one timed piece of it."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from langgraph.graph import END
from langgraph.types import Command, Send, interrupt

from tests.support.graphs import ask, chain, config, fan_out

from .measure import STORES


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


def pause_and_resume(call, saver):
    graph = chain(gate=node(call, ask("pay"))).compile(checkpointer=saver)

    async def work():
        for thread in (new_thread() for _ in range(5)):
            (asked,) = (await call(graph, "invoke", {"log": []}, thread))["__interrupt__"]
            await call(graph, "invoke", Command(resume={asked.id: "yes"}), thread)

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


SKIPPING = ("protect_pauses",)  # passed as True, so that an answer runs no other waiting task
FINE = 200  # pairs, where the cost is a few percent and a short run would show mostly noise
WORKS = {
    "50-step run": Work(plain_run, pairs=FINE),
    "50-step run, existing thread": Work(plain_run_again, pairs=FINE),
    "get_state": Work(get_state),
    "history": Work(history),
    "1,000 Sends": Work(sends),
    "pause and resume": Work(
        pause_and_resume, stores=(*STORES, "pool", "pgbouncer", "pgbouncer pool")
    ),
    "500 in a loop": Work(asks_in_a_loop, stores=("memory",), pairs=2),
    "answer 1 of 1,000": Work(answer_one),
    "skipping: 1 of 100": Work(partial(answer_one, count=100), SKIPPING),
    "skipping: 1 of 1,000": Work(answer_one, SKIPPING),
    "skipping: all of 200": Work(answer_all, SKIPPING, pairs=1),
}
