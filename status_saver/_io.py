"""Lets a piece of I/O be written once, for the sync and the async side.

It is a generator that yields each call in both forms. `run` makes the one, and `arun` the other.
"""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from datetime import datetime, timezone
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

T = TypeVar("T")
Saver = BaseCheckpointSaver[Any]  # its versions are of the user's type
_Call = tuple[Callable[..., object], Callable[..., Awaitable[object]], tuple[object, ...]]
Steps = Generator[_Call, object, T]

_detached: set[object] = set()


def call(sync: Callable[..., T], twin: Callable[..., Awaitable[T]], *args: object) -> Steps[T]:
    return (yield sync, twin, args)  # type: ignore[return-value]


def as_is(function: Callable[..., object], *args: object) -> Steps[None]:
    """Call a function that is already of the right side."""
    yield function, function, args  # type: ignore[misc]


def run(steps: Steps[T]) -> T:
    resume: Callable[..., _Call] = steps.send
    outcome: object = None
    while True:
        try:
            function, _, args = resume(outcome)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            resume, outcome = steps.send, function(*args)
        except BaseException as error:
            resume, outcome = steps.throw, error


async def arun(steps: Steps[T]) -> T:
    resume: Callable[..., _Call] = steps.send
    outcome: object = None
    while True:
        try:
            _, function, args = resume(outcome)
        except StopIteration as end:
            return cast(T, end.value)
        try:
            resume, outcome = steps.send, await function(*args)
        except BaseException as error:
            resume, outcome = steps.throw, error


def sleep(seconds: float) -> Steps[None]:
    return call(time.sleep, asyncio.sleep, seconds)


def get(saver: Saver, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
    return call(saver.get_tuple, saver.aget_tuple, config)


def takes_path(put_writes: Callable[..., object]) -> bool:
    """Whether a saver's method takes a task's path, as an older saver's does not."""
    return "task_path" in inspect.signature(put_writes).parameters


def put_writes(saver: Saver, *args: object) -> Steps[None]:
    """`args` end with a task's path."""
    method = saver.aput_writes if (yield from is_async()) else saver.put_writes
    yield from as_is(method, *(args if takes_path(method) else args[:-1]))


def is_async() -> Steps[bool]:
    return call(lambda: False, lambda: asyncio.sleep(0, True))


def now() -> str:
    return datetime.now(timezone.utc).isoformat()


def scan(
    saver: Saver,
    config: RunnableConfig | None,
    visit: Callable[[CheckpointTuple], None],
    limit: int | None = None,
    filter: dict[str, Any] | None = None,
) -> Steps[None]:
    """Show `visit` each checkpoint under `config`. It must not call the saver, which is locked."""

    def each() -> None:
        for saved in saver.list(config, filter=filter, limit=limit):
            visit(saved)

    async def aeach() -> None:
        async for saved in saver.alist(config, filter=filter, limit=limit):
            visit(saved)

    return call(each, aeach)


def detach(work: Coroutine[object, None, T]) -> asyncio.Future[T]:
    """Run `work` in a task that its caller's cancellation does not reach."""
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
