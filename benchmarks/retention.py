"""What `prune` removes from a long chat, and how `purge` compares with a loop of deletes."""

import itertools
import os
import time
from datetime import timedelta

from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from status_saver import StatusSaver
from tests.support.graphs import ask, chain, config
from tests.support.savers import open_saver

from .fill import TABLES, fill
from .index import peak_megabytes
from .measure import address, is_wanted

TURNS = (30, 300)
STORED = {
    "sqlite": """
        SELECT (SELECT total(length(checkpoint) + length(metadata)) FROM checkpoints)
             + (SELECT total(length(value)) FROM writes)
    """,
    "postgres": """
        SELECT (SELECT sum(length(checkpoint::text) + length(metadata::text)) FROM checkpoints)
             + (SELECT sum(length(blob)) FROM checkpoint_blobs)
             + (SELECT sum(length(blob)) FROM checkpoint_writes)
    """,
}


def stored_bytes(store, inner):
    row = inner.conn.execute(STORED[store]).fetchone()
    return int(next(iter(row.values() if isinstance(row, dict) else row)))


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def reply(state):
    return {"messages": [("ai", f"{interrupt('pay')} {os.urandom(20).hex()}")]}


async def prune(options, postgres):
    """Each turn has a message, an approval and a reply."""
    for store, turns in itertools.product(TABLES, TURNS):
        with address(store, postgres) as place, open_saver(store, place) as inner:
            saver = StatusSaver(inner)
            graph = chain(MessagesState, reply=reply).compile(checkpointer=saver)
            for _ in range(turns):
                graph.invoke({"messages": [("user", os.urandom(20).hex())]}, config())
                graph.invoke(Command(resume="yes"), config())
            before = stored_bytes(store, inner)
            took = seconds(lambda: saver.prune(["t"]))  # noqa: B023
            after = stored_bytes(store, inner)
            assert len(saver.list_answers("t")) == turns
            removed = 100 * (1 - after / before)
            yield {"store": store, "turns": turns, "bytes": before, "percent": removed, "s": took}


def on_new_store(store, postgres, threads, measure, work):
    """Both sides have the index, whose triggers they pay for. It has read its log."""
    with address(store, postgres) as place, open_saver(store, place) as inner:
        saver = StatusSaver(inner)
        graph = chain(gate=ask("pay")).compile(checkpointer=saver)
        fill(store, inner, graph, threads)
        saver.create_index()
        if work is purge_all:  # as if the index had been there first
            inner.conn.execute("UPDATE status_saver_index SET created_at = '2000-01-01T00:00:00Z'")
            inner.conn.commit()
        figure = measure(lambda: work(saver, threads))
        assert saver.count_threads() == threads // 100
        return figure


def delete_each(saver, threads):
    for n in range(1, threads + 1):
        if n % 100:
            saver.inner.delete_thread(f"t{n}")


def purge_all(saver, threads):
    saver.purge(older_than=timedelta(0))


async def purge(options, postgres):
    """Of the threads, 1% wait. The loop is told which have finished, and checks nothing."""
    for store in TABLES:
        for threads in (10_000, 100_000):
            if is_wanted(options, f"{store} {threads}."):
                loop = on_new_store(store, postgres, threads, seconds, delete_each)
                ours = on_new_store(store, postgres, threads, seconds, purge_all)
                peak = on_new_store(store, postgres, threads, peak_megabytes, purge_all)
                figures = {"loop_s": loop, "purge_s": ours, "ratio": ours / loop, "peak_mb": peak}
                yield {"store": store, "threads": threads, **figures}
