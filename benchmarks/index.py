"""The inbox with and without the index, on threads of one node, of which 1% wait."""

import contextlib
import statistics
import time
import timeit
import tracemalloc

from status_saver import StatusSaver
from tests.support.graphs import ask, chain
from tests.support.savers import open_saver

from .fill import TABLES, fill
from .measure import Side, address, compare, is_wanted, ready
from .works import approval as approval_work

THREADS = 100_000


def page(saver):
    assert [question.value for question in saver.questions(limit=50)] == ["pay"] * 50


def page_of_threads(saver):
    assert len(list(saver.threads("waiting", limit=50))) == 50


def count(saver):
    assert saver.count_threads("waiting") >= THREADS // 100


def sweep(saver):
    assert list(saver.threads("pending")) == []


READS = (page, page_of_threads, count, sweep)


@contextlib.contextmanager
def filled(store, postgres, threads):
    """A wrapped saver without the index, and a function that adds more threads."""
    with address(store, postgres) as place, open_saver(store, place) as inner:
        saver = StatusSaver(inner)
        graph = chain(gate=ask("pay")).compile(checkpointer=saver)
        fill(store, inner, graph, threads)
        yield saver, lambda more: fill(store, inner, graph, more, first=threads + 1)


def milliseconds(work, repeat=1):
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=repeat))


def peak_megabytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def row(work, store, without=None, with_index=None, **more):
    speedup = without and with_index and without / with_index
    figures = {"without_ms": without, "with_ms": with_index, "speedup": speedup, "peak_mb": None}
    return {"work": work, "store": store, **figures, **more}


async def reads(options, postgres):
    for store in TABLES:
        if not is_wanted(options, store):
            continue
        with filled(store, postgres, THREADS) as (saver, add_threads):
            without = {read: milliseconds(lambda: read(saver), 3) for read in READS}  # noqa: B023
            memory = peak_megabytes(saver.create_index)
            saver.drop_index()
            yield row("create_index", store, None, milliseconds(saver.create_index), peak_mb=memory)
            for read in READS:
                with_index = milliseconds(lambda: read(saver), 101)  # noqa: B023
                yield row(read.__name__, store, without[read], with_index)
            add_threads(10_000)
            began = time.perf_counter()
            page(saver)
            yield row("page, 10,000 behind", store, None, 1000 * (time.perf_counter() - began))


async def approval(options, postgres):
    """What the triggers add to a pause and its resume."""
    call = Side(False)
    for store in TABLES:
        with (
            address(store, postgres) as first,
            address(store, postgres) as second,
            open_saver(store, first) as plain,
            open_saver(store, second) as indexed,
        ):
            StatusSaver(indexed).create_index()
            works = [approval_work(call, StatusSaver(inner)) for inner in (plain, indexed)]
            yield {"store": store, **await compare(*works, 5 * options.seconds)}


async def million(options, postgres):
    """Reads at a million threads over the same at a tenth of that, both with the index."""
    with (
        filled("postgres", postgres, THREADS) as (small, _),
        filled("postgres", postgres, 10 * THREADS) as (large, _),
    ):
        small.create_index()
        large.create_index()
        for read in (page, sweep):
            figures = await compare(ready(read, small), ready(read, large), options.seconds)
            yield {"work": read.__name__, **figures}
