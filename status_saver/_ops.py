"""Lets I/O be written once, for both the sync and the async methods.

An `Op` is a generator that yields each call in its sync and its async form. `run` makes the sync
calls, and `arun` awaits the async ones. Read `yield from` as `await`:

    def latest_id(saver, config) -> Op[str]:
        saved = yield from get(saver, config)     # saver.get_tuple, or await saver.aget_tuple
        return saved.checkpoint["id"]

    run(latest_id(saver, config))
    await arun(latest_id(saver, config))
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from datetime import datetime, timezone
from typing import Any, TypeVar, cast

from langchain_core.runnables.config import ContextThreadPoolExecutor
from langgraph.checkpoint.base import BaseCheckpointSaver

T = TypeVar("T")
Saver = BaseCheckpointSaver[Any]  # its versions are of the user's type
_Call = tuple[Callable[..., object], Callable[..., Awaitable[object]], tuple[object, ...]]
Op = Generator[_Call, object, T]

_MOST_THREADS = 16
_detached: set[object] = set()


def call(sync: Callable[..., T], twin: Callable[..., Awaitable[T]], *args: object) -> Op[T]:
    """`sync(*args)` under `run`, and `await twin(*args)` under `arun`."""
    return (yield sync, twin, args)  # type: ignore[return-value]


def as_is(function: Callable[..., object], *args: object) -> Op[None]:
    """Call a function that is already sync under `run`, and async under `arun`."""
    yield function, function, args  # type: ignore[misc]


def run(op: Op[T]) -> T:
    advance: Callable[..., _Call] = op.send
    outcome: object = None
    while True:
        try:
            function, _, args = advance(outcome)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            outcome = function(*args)
            advance = op.send
        except BaseException as error:
            outcome = error
            advance = op.throw


async def arun(op: Op[T]) -> T:
    advance: Callable[..., _Call] = op.send
    outcome: object = None
    while True:
        try:
            _, function, args = advance(outcome)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            outcome = await function(*args)
            advance = op.send
        except BaseException as error:
            outcome = error
            advance = op.throw


def nothing() -> Op[None]:
    yield from ()


def sleep(seconds: float) -> Op[None]:
    return call(time.sleep, asyncio.sleep, seconds)


def gather(ops: Sequence[Op[T]]) -> Op[list[T]]:
    """Run the ops side by side."""
    if len(ops) == 1:
        return [(yield from ops[0])]

    def on_threads() -> list[T]:
        with ContextThreadPoolExecutor(_MOST_THREADS) as executor:
            return list(executor.map(run, ops))

    return (yield from call(on_threads, lambda: asyncio.gather(*map(arun, ops))))


def write(sync: Callable[..., T], twin: Callable[..., Awaitable[T]], *args: object) -> Op[T]:
    """As `call`, but a cancellation takes effect only once the call has ended.

    A write that is cancelled before its commit would keep SQLite's write lock from every worker.
    """

    async def to_its_end(*args: object) -> T:
        task = detach(twin(*args))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            raise

    return call(sync, to_its_end, *args)


def is_async() -> Op[bool]:
    return call(lambda: False, lambda: asyncio.sleep(0, True))


def now() -> str:
    return datetime.now(timezone.utc).isoformat()


def detach(work: Awaitable[T]) -> asyncio.Future[T]:
    """Run `work` in a task of its own, which continues if the caller is cancelled."""
    task = asyncio.ensure_future(work)
    _detached.add(task)  # the event loop keeps only a weak reference
    task.add_done_callback(_detached.discard)
    return task


async def shielded(task: asyncio.Future[T]) -> T:
    return await asyncio.shield(task)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
