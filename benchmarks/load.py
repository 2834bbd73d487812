"""Many approvals at once, long threads and large questions."""

import asyncio
import contextlib

from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, StatusSaver
from tests.support.graphs import UNKNOWN_ID, ask, chain
from tests.support.savers import aopen_saver, open_saver

from .measure import STORES, Side, address, compare, is_wanted, ready
from .works import new_thread, node

AT_ONCE = 200
TURNS = 2000


def approvals_at_once(saver):
    graph = chain(gate=node(Side(True), ask("pay"))).compile(checkpointer=saver)

    async def approval():
        thread = new_thread()
        (asked,) = (await graph.ainvoke({"log": []}, thread))["__interrupt__"]
        result = await graph.ainvoke(Command(resume={asked.id: "yes"}), thread)
        assert result["log"] == ["pay=yes"]

    async def prepare():
        return lambda: asyncio.gather(*(approval() for _ in range(AT_ONCE)))

    return prepare


def chat(saver, turns):
    """A thread whose state grows with each turn. Every turn has an approval, and the last waits."""
    graph = chain(gate=ask("pay")).compile(checkpointer=saver)
    thread = new_thread()
    for turn in range(turns):
        message = {"role": "user", "content": f"Please pay invoice {turn}."}
        graph.invoke({"log": [message]}, thread, durability="sync")
        if turn < turns - 1:
            graph.invoke(Command(resume="yes"), thread, durability="sync")
    return graph, thread


def refused(graph, command, thread):
    with contextlib.suppress(StaleResumeError):
        graph.invoke(command, thread)
        raise AssertionError("The unknown id was not refused.")


def large_question(saver):
    rows = [{"sku": f"item-{n:06}", "count": n, "price": n / 7} for n in range(20_000)]
    graph = chain(gate=lambda state: {"log": [interrupt({"rows": rows})]})
    graph = graph.compile(checkpointer=saver)

    async def prepare():
        thread = new_thread()
        (asked,) = graph.invoke({"log": []}, thread)["__interrupt__"]
        return await ready(graph.invoke, Command(resume={asked.id: "yes"}), thread)()

    return prepare


async def at_once(options, postgres):
    with address("pool", postgres) as place:
        async with aopen_saver("pool", place, pool_size=10) as inner:
            works = approvals_at_once(inner), approvals_at_once(StatusSaver(inner))
            figures = await compare(*works, 3 * options.seconds)
            yield {"work": "200 at once", "store": "pool", **figures}


async def long_threads(options, postgres):
    for store in ("sqlite", "postgres"):
        with address(store, postgres) as place, open_saver(store, place) as inner:
            saver = StatusSaver(inner)
            _, short = chat(StatusSaver(inner), TURNS // 10)
            _, long = chat(StatusSaver(inner), TURNS)
            works = ready(saver.list_answers, short), ready(saver.list_answers, long)
            figures = await compare(*works, options.seconds)
            yield {"work": "list_answers, 10 times as long", "store": store, **figures}

            graph = chain(gate=ask("pay")).compile(checkpointer=saver)
            answer = {UNKNOWN_ID: "yes"}
            commands = Command(resume=answer), Command(resume=answer, update={"amount": 1})
            works = [ready(refused, graph, command, long) for command in commands]
            figures = await compare(*works, options.seconds)
            yield {"work": "unknown id, with an update", "store": store, **figures}


async def large_questions(options, postgres):
    for store in STORES:
        with address(store, postgres) as place, open_saver(store, place) as inner:
            works = large_question(inner), large_question(StatusSaver(inner))
            figures = await compare(*works, options.seconds / 2)
        yield {"work": "1 MB question", "store": store, **figures}


async def run(options, postgres):
    for part in (at_once, long_threads, large_questions):
        if is_wanted(options, part.__name__):
            async for row in part(options, postgres):
                yield row
