"""`threads` and `status` beside `get_state`."""

import statistics
import tracemalloc

from langgraph.graph import END
from langgraph.types import interrupt

from status_saver import StatusSaver
from tests.support.graphs import ask, chain, config, say
from tests.support.savers import open_saver

from .fill import TABLES, fill
from .measure import Side, address, compare, is_wanted, timed
from .works import new_thread, questions


def pipeline(saver):
    """19 nodes that each log a line. A thread has 20 checkpoints at its question, 21 when done."""
    steps = {f"step{n}": say(f"step {n} went well") for n in range(18)}
    return chain(**steps, gate=ask("pay")).compile(checkpointer=saver)


def counter(saver):
    """As many checkpoints from one node and one number, the least that `get_state` can cost."""

    def step(state):
        if state["amount"] == 18:
            interrupt("pay")
        return {"amount": state["amount"] + 1}

    builder = chain(step=step)
    builder.add_conditional_edges("step", lambda state: END if state["amount"] == 19 else "step")
    return builder.compile(checkpointer=saver)


async def search(store, inner, build, count):
    graph, saver = build(inner), StatusSaver(inner)
    fill(store, inner, graph, count)

    async def by_search():
        assert sum(1 for _ in saver.threads("waiting")) == count // 100

    async def by_get_state():
        waiting = sum(bool(graph.get_state(config(f"t{n + 1}")).interrupts) for n in range(count))
        assert waiting == count // 100

    seconds = statistics.median([await timed(by_search) for _ in range(9)])
    tracemalloc.start()
    await by_search()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    speedup = await timed(by_get_state) / seconds
    return {
        "threads": count,
        "search_ms": 1000 * seconds,
        "peak_kb": peak / 1024,
        "speedup": speedup,
    }


async def threads(options, postgres):
    for store in TABLES:
        for build, count in ((pipeline, 10_000), (counter, 10_000)):
            if not is_wanted(options, f"{store} {build.__name__}"):
                continue
            with address(store, postgres) as place, open_saver(store, place) as inner:
                figures = await search(store, inner, build, count)
            yield {"store": store, "graph": build.__name__, **figures}


async def status(options, postgres):
    """On a thread with 1,000 open questions."""
    call = Side(False)
    for store in TABLES:
        with address(store, postgres) as place, open_saver(store, place) as inner:
            graph, saver, thread = questions(call, inner), StatusSaver(inner), new_thread()
            graph.invoke({"log": []}, thread)

            async def by_get_state(graph=graph, thread=thread):
                return lambda: call(graph, "get_state", thread)

            async def by_status(saver=saver, thread=thread):
                return lambda: call(saver, "status", thread)

            figures = await compare(by_get_state, by_status, options.seconds)
            yield {
                "store": store,
                "get_state_ms": figures["base_ms"],
                "speedup": 1 / figures["ratio"],
            }
