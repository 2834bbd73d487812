"""`threads` and `status` beside `get_state`."""

import statistics
import timeit
import tracemalloc

from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import StatusSaver
from tests.support.graphs import ask, chain, config, say
from tests.support.savers import open_saver

from .measure import Side, address, compare, timed
from .works import new_thread, questions

TABLES = {
    "sqlite": ("checkpoints", "writes"),
    "postgres": ("checkpoints", "checkpoint_blobs", "checkpoint_writes"),
}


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


def copy_rows(conn, table, key, waiting, done, count):
    """Make `count` copies under new ids: one in a hundred of `waiting`, the others of `done`."""
    columns = [c[0] for c in conn.execute(f"SELECT * FROM {table} LIMIT 0").description]
    values = ", ".join("'t' || n" if name == key else f'"{name}"' for name in columns)
    conn.execute(
        f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) "
        f"INSERT INTO {table} SELECT {values} FROM s JOIN {table} "
        f"ON {key} = CASE WHEN n % 100 = 0 THEN '{waiting}' ELSE '{done}' END"
    )


def fill(store, inner, graph, count):
    """Run one waiting and one finished thread, and put copies in their place."""
    for model in ("waiting", "done"):
        graph.invoke({"amount": 0}, config(model))
    graph.invoke(Command(resume="yes"), config("done"))
    conn = inner.conn
    for table in TABLES[store]:
        copy_rows(conn, table, "thread_id", "waiting", "done", count)
        conn.execute(f"DELETE FROM {table} WHERE thread_id IN ('waiting', 'done')")
        conn.execute(f"ANALYZE {table}") if store == "postgres" else conn.commit()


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
            if not all(word in f"{store} {build.__name__}" for word in options.only):
                continue
            with address(store, postgres) as place, open_saver(store, place) as inner:
                figures = await search(store, inner, build, count)
            yield {"store": store, "graph": build.__name__, **figures}


async def inbox(options, postgres):
    """Pages of 50 and the count, on 100,000 threads of one node, of which 1% wait."""
    for store in TABLES:
        with address(store, postgres) as place, open_saver(store, place) as inner:
            fill(store, inner, chain(gate=ask("pay")).compile(checkpointer=inner), 100_000)
            for name, work in desk(StatusSaver(inner)).items():
                seconds = statistics.median(timeit.repeat(work, number=1, repeat=3))
                tracemalloc.start()
                work()
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                yield {"work": name, "store": store, "ms": 1000 * seconds, "peak_kb": peak / 1024}


def desk(saver):
    late = [thread.cursor for thread in saver.threads("waiting")][900]
    return {
        "whole search": lambda: sum(1 for _ in saver.threads("waiting")),
        "first page": lambda: list(saver.threads("waiting", limit=50)),
        "late page": lambda: list(saver.threads("waiting", after=late, limit=50)),
        "count": lambda: saver.count_threads("waiting"),
    }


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
                "get_state_ms": figures["bare_ms"],
                "speedup": 1 / figures["ratio"],
            }
