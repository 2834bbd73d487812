"""Timing two things in turns, and the stores to time them on."""

import asyncio
import contextlib
import gc
import random
import statistics
import tempfile
import time

from tests.support import servers
from tests.support.savers import aopen_saver, open_saver

STORES = ("memory", "sqlite", "postgres")


class Side:
    """Calls the sync or the async form of a method, from a coroutine."""

    def __init__(self, is_async):
        self.is_async = is_async

    async def __call__(self, target, method, *args):
        if self.is_async:
            return await getattr(target, "a" + method)(*args)
        return getattr(target, method)(*args)

    async def all(self, target, method, *args):
        if self.is_async:
            return [item async for item in getattr(target, "a" + method)(*args)]
        return list(getattr(target, method)(*args))

    @contextlib.asynccontextmanager
    async def saver(self, store, address):
        if self.is_async:
            async with aopen_saver(store, address) as saver:
                yield saver
        else:
            with open_saver(store, address) as saver:
                yield saver


@contextlib.contextmanager
def address(store, postgres):
    """Where an empty store of this kind is."""
    if store in ("postgres", "pool"):
        with servers.schema(postgres) as conninfo:
            yield conninfo
    elif store.startswith("pgbouncer"):
        with servers.schema(postgres) as conninfo, servers.pgbouncer(conninfo) as pooled:
            yield pooled
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/runs.db"


def is_wanted(options, label):
    return all(word in label for word in options.only)


def ready(function, *args):
    """For `compare`: a plain function that needs no preparing."""

    async def work():
        function(*args)

    async def prepare():
        return work

    return prepare


async def timed(work):
    gc.collect(1)
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began


async def compare(prepare_base, prepare_ours, seconds, least=6):
    """Time both in pairs, in random order. Each `prepare` returns the work to time."""
    pairs, deadline = [], time.monotonic() + seconds
    gc.collect()
    gc.freeze()
    while len(pairs) < least + (least > 2) or time.monotonic() < deadline:
        order = random.choice((1, -1))
        works = [await prepare() for prepare in (prepare_base, prepare_ours)[::order]]
        pairs.append([await timed(work) for work in works][::order])
        await asyncio.sleep(0)
    gc.unfreeze()
    pairs = pairs[least > 2 :]  # the first warms up, unless it is too long for that to matter
    ratios = [ours / base for base, ours in pairs] * (2 if len(pairs) == 1 else 1)
    low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
    base, ours = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    return {"ratio": ratio, "low": low, "high": high, "base_ms": base, "ours_ms": ours}
