"""A task of a loop, and the event for each of its calls of `interrupt()`.

`interrupt()` first tests its task's `scratchpad.resume` for truth, and then looks in it. So a list
of ours in that place sees each question in time to put the answer there. A subgraph without
checkpoints never reads from the saver, so its tasks cannot be hooked; their calls fall through to
the `get_null_resume` of the top-level task.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, PregelExecutableTask

from .. import _io as io
from . import names as lg
from .attempts import CallCounters, before_each_attempt


class Asking(Protocol):
    """Takes one task's calls of `interrupt()`. Each attempt of a retry counts from 0 again."""

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        """The answer, as the only item, or nothing if the task is to pause."""

    def on_answer(self, position: int) -> None:
        """The call has validated its answer, and returns it."""

    def on_retry(self) -> None: ...


class UnhookedCall(NamedTuple):
    """A call of `interrupt()` in a subgraph without checkpoints."""

    config: RunnableConfig
    graph: object  # what takes the events of the nearest graph above it that has them
    place: tuple[object, ...]  # where its task stands, as its id is new on every run
    position: int
    question: Any


class RunningTask:
    __slots__ = ("_task", "config", "id")

    def __init__(self, task: PregelExecutableTask) -> None:
        self._task, self.id, self.config = task, task.id, task.config

    @property
    def will_run(self) -> bool:
        """False if it has its output from the store or the cache."""
        return not self._task.writes

    @property
    def ns(self) -> str:
        return str(self.config[lg.CONF]["checkpoint_ns"])

    @property
    def given(self) -> list[Any]:
        """The answers that LangGraph has for it, from earlier runs."""
        return list(self.config[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD].resume)

    @property
    def has_retry_policy(self) -> bool:
        return bool(self._task.retry_policy)

    def take_over_counters(self) -> CallCounters:
        return CallCounters(self._task)

    def before_each_retry(self, callback: Callable[[], io.Steps[None]]) -> None:
        attempts = itertools.count()

        def prepare() -> io.Steps[None]:
            if next(attempts):
                yield from callback()

        before_each_attempt(self._task, prepare)

    def follow_questions(self, asking: Asking, count: int) -> None:
        """`count` is the number of its answers that go by position."""
        keys = self.config[lg.CONF]
        resume = _Resume(count, asking, self._task.writes, keys[lg.CONFIG_KEY_SEND])
        keys[lg.CONFIG_KEY_SEND] = resume.send
        object.__setattr__(keys[lg.CONFIG_KEY_SCRATCHPAD], "resume", resume)

    def sleep(self, questions: Sequence[Interrupt]) -> None:
        """Have a `@task` pause at these questions again, without entering it."""

        def pause(input: object) -> None:
            raise GraphInterrupt(tuple(questions))

        async def apause(input: object) -> None:
            pause(input)

        object.__setattr__(self._task, "proc", RunnableLambda(pause, apause, self._task.name))

    def follow_unhooked(self, on_ask: Callable[[UnhookedCall], Any]) -> None:
        """`on_ask` returns the answer. Here `interrupt()` takes None for "no answer"."""

        def get_null_resume(consume: bool = False) -> Any:
            call = _unhooked_call() if consume else None
            return call and on_ask(call)

        scratchpad = self.config[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD]
        object.__setattr__(scratchpad, "get_null_resume", get_null_resume)


class _Resume(list[Any]):
    __slots__ = ("_asking", "_calls", "_first", "_send", "_sent", "_taken", "_writes")

    def __init__(
        self,
        count: int,
        asking: Asking,
        writes: Sequence[object],
        send: Callable[[Sequence[tuple[str, Any]]], None],
    ) -> None:
        super().__init__([None] * count)  # its length numbers the id of the next question
        self._asking, self._writes, self._send = asking, writes, send
        self._sent = 0
        self._first: int | None = 0  # the index of this attempt's first call
        self._taken: list[Any] = []
        self._calls: dict[int, tuple[int, Any]] = {}  # those that have an answer, by OS thread

    def __bool__(self) -> bool:
        call = sys._getframe(1).f_locals
        index = call["idx"]
        self._notice_retry()
        if self._first is None:
            self._first = index  # before 1.2.20 the count runs on through a retry
        position = max(index - self._first, 0)
        if not (found := self._asking.on_ask(position, call["value"])):
            return False
        if index >= len(self):
            self.extend([None] * (index + 1 - len(self)))
        self[index] = found[0]
        self._calls[threading.get_ident()] = position, found[0]
        return True

    def send(self, writes: Sequence[tuple[str, Any]]) -> None:
        """`interrupt()` writes RESUME once for each answer, after it has validated it."""
        self._notice_retry()
        if writes and writes[0][0] == lg.RESUME:
            if call := self._calls.pop(threading.get_ident(), None):
                self._taken.append(call[1])
                self._asking.on_answer(call[0])
            else:  # LangGraph delivered it: a node has resumed its own subgraph
                self._taken.append(self[-1])
            writes = [(lg.RESUME, self._taken[:])]
        self._send(writes)
        self._sent = len(self._writes)

    def _notice_retry(self) -> None:
        if len(self._writes) < self._sent:  # a retry policy has cleared the task's writes
            self._sent, self._first, self._taken = 0, None, []
            self._asking.on_retry()


def _unhooked_call() -> UnhookedCall | None:
    config = get_config()
    keys, metadata = config[lg.CONF], config["metadata"]
    resume = keys[lg.CONFIG_KEY_SCRATCHPAD].resume
    if isinstance(resume, _Resume):
        return None
    frame = sys._getframe(1)
    while frame.f_code.co_name != "interrupt" and frame.f_back:
        frame = frame.f_back
    nodes = [part.partition(":")[0] for part in keys["checkpoint_ns"].split("|")]
    place = (*nodes, metadata["langgraph_step"], metadata["langgraph_path"])
    return UnhookedCall(
        config, keys[lg.CONFIG_KEY_RUN], place, len(resume), frame.f_locals.get("value")
    )
