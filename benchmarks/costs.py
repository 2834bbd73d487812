"""Saver calls and stored bytes, how the wrapper's own time grows, and what memory it keeps."""

import contextlib
import cProfile
import gc
import pstats
import sys
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import status_saver
from status_saver import StatusSaver
from tests.support.graphs import ask, chain
from tests.support.savers import open_saver, spy

from .measure import Side, address
from .works import WORKS, answer_one, new_thread, sends

PACKAGE = str(Path(status_saver.__file__).parent)
BYTES = """
    SELECT (SELECT total(length(checkpoint) + length(metadata)) FROM checkpoints)
         + (SELECT total(length(value)) FROM writes)
"""


async def storage(options, postgres):
    """Of one timed piece of each work, on SQLite."""
    for name in ("20 plain steps", "1,000 Sends", "approval", "answer 1 of 1,000"):
        work = WORKS[name].make
        row = {"work": name}
        for label, wrap in (("unwrapped", lambda saver: saver), ("wrapped", StatusSaver)):
            calls = []

            @contextlib.contextmanager
            def count(name, args, calls=calls):
                calls.append(name)
                yield

            with address("sqlite", None) as path, open_saver("sqlite", path) as inner:
                inner.setup()
                piece = await work(Side(False), wrap(spy(inner, count)))()
                calls.clear()
                (before,) = inner.conn.execute(BYTES).fetchone()
                await piece()
                row[f"{label}_calls"] = len(calls)
                row[f"{label}_bytes"] = int(inner.conn.execute(BYTES).fetchone()[0] - before)
        yield row


async def growth(options, postgres):
    """Profiled time in the package's own functions and the built-ins that they call."""
    for name, work in (("Sends", sends), ("answer 1 of", answer_one)):
        for count in (100, 1000, 10_000):
            piece = await work(Side(True), StatusSaver(InMemorySaver()), count)()
            gc.collect()
            gc.disable()
            with cProfile.Profile(builtins=False) as profile:
                await piece()
            gc.enable()
            times = pstats.Stats(profile).stats.items()
            own = sum(time[2] for (file, _, _), time in times if file.startswith(PACKAGE))
            yield {"work": name, "tasks": count, "own_us_per_task": 1e6 * own / count}


async def memory(options, postgres):
    """The blocks that the whole process holds, as threads are paused, resumed and deleted."""
    inner = InMemorySaver()
    graph = chain(gate=ask("pay")).compile(checkpointer=StatusSaver(inner))
    for count in range(1, 20_001):
        thread = new_thread()
        graph.invoke({"log": []}, thread, durability="exit")
        graph.invoke(Command(resume="yes"), thread, durability="exit")
        inner.delete_thread(thread["configurable"]["thread_id"])
        if count in (1000, 20_000):
            gc.collect()
            yield {"threads": count, "blocks": sys.getallocatedblocks()}
