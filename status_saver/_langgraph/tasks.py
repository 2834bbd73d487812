"""One task of a loop, and how its calls of `interrupt()` become events.

`interrupt()` begins like this:

    idx = scratchpad.interrupt_counter()
    if scratchpad.resume:
        if idx < len(scratchpad.resume):
            return scratchpad.resume[idx]

So we replace the task's `scratchpad.resume` with a list whose `__bool__` reads the question from
the calling frame, and puts the right answer at `idx` just in time.

A subgraph with `checkpointer=False` never calls the saver, so we never see its tasks. Their calls
of `interrupt()` fall back on `get_null_resume` of the top-level task, which we replace as well.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, PregelExecutableTask

from .. import _names as lg
from .. import _ops as ops
from .finishing import FinishingProc


class QuestionListener(Protocol):
    """Receives one task's calls of `interrupt()`. Positions start at 0 in each attempt."""

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        """Returns `(answer,)`, or `()` if the task is to pause."""

    def on_answer(self, position: int, answer: Any) -> bool:
        """The call has validated its answer against any `response_schema`, and returns it.

        Returns False if an earlier call of this attempt has had the same answer.
        """

    def on_retry(self) -> None: ...


class UnhookedCall(NamedTuple):
    """A call of `interrupt()` in a subgraph without checkpoints."""

    config: RunnableConfig
    listener: object
    """The `GraphRun` of the nearest enclosing graph that has checkpoints."""
    location: tuple[object, ...]
    """Identifies the task across runs, which its id does not."""
    position: int
    question: Any


class UnhookedAnswer(NamedTuple):
    value: Any
    """Never None, which on this path means "no answer" to `interrupt()`."""
    on_answer: Callable[[], None]
    """Called each time that `interrupt()` returns the value."""


class RunningTask:
    __slots__ = ("_task", "config", "id")

    def __init__(self, task: PregelExecutableTask) -> None:
        self._task = task
        self.id = task.id
        self.config = task.config

    @property
    def name(self) -> str:
        return self._task.name

    @property
    def input(self) -> Any:
        return self._task.input

    @property
    def will_run(self) -> bool:
        """False if the task already has its output, from the store or the cache."""
        return not self._task.writes

    @property
    def ns(self) -> str:
        return str(self.config[lg.CONF]["checkpoint_ns"])

    @property
    def resume_values(self) -> list[Any]:
        """The answers in the task's stored RESUME write."""
        return list(self._scratchpad.resume)

    def take_over_counters(self) -> CallCounters:
        return CallCounters(self._task)

    def wrap_counters(self, draw: Callable[[str, Callable[[], int]], int]) -> None:
        """`draw` gets the name of a counter of `@task`s or subgraphs, and the counter itself."""
        for name in ("call_counter", "subgraph_counter"):
            wrapped = functools.partial(draw, name, getattr(self._scratchpad, name))
            object.__setattr__(self._scratchpad, name, wrapped)

    @property
    def send_index(self) -> int | None:
        kind, index, *_ = self._task.path
        return index if kind == lg.PUSH and isinstance(index, int) else None

    def replace_node(self, change: Callable[[Runnable[Any, Any]], Runnable[Any, Any]]) -> None:
        """Call this before any method that wraps the task.

        `change` gets each step of the task: its node, or the parts of a pipe, and its writers.
        """
        holder: Any = self._task.proc if isinstance(self._task.proc, FinishingProc) else self._task
        proc = copy.copy(holder.proc)
        proc.steps = list(map(change, proc.steps))
        object.__setattr__(holder, "proc", proc)

    def around_each_attempt(
        self, manager: Callable[[RunningTask], contextlib.AbstractContextManager[None]]
    ) -> None:
        """If the context manager suppresses an error, the task ends with the writes that it has."""
        proc = _WrappedProc(self._task.proc, manager=functools.partial(manager, self))
        object.__setattr__(self._task, "proc", proc)

    def add_output(self, write: tuple[str, Any]) -> None:
        self._task.writes.append(write)

    def before_each_attempt(self, callback: Callable[[], ops.Op[None]]) -> None:
        object.__setattr__(self._task, "proc", _WrappedProc(self._task.proc, callback))

    def before_each_retry(self, callback: Callable[[], ops.Op[None]]) -> None:
        attempts = itertools.count()

        def prepare() -> ops.Op[None]:
            if next(attempts) > 0:
                yield from callback()

        self.before_each_attempt(prepare)

    def listen_to_questions(self, listener: QuestionListener) -> None:
        keys = self.config[lg.CONF]
        resume = _ResumeList(listener, self._task.writes, keys[lg.CONFIG_KEY_SEND])
        keys[lg.CONFIG_KEY_SEND] = resume.send
        object.__setattr__(self._scratchpad, "resume", resume)

    def listen_to_unhooked_calls(
        self, on_ask: Callable[[UnhookedCall], UnhookedAnswer | None]
    ) -> None:
        def get_null_resume(consume: bool = False) -> Any:
            call = _unhooked_call() if consume else None
            answer = on_ask(call) if call else None
            if call is None or answer is None:
                return None
            answer.on_answer()
            _RetriedResumeList.of(call.config).on_answer[call.position] = answer.on_answer
            return answer.value

        object.__setattr__(self._scratchpad, "get_null_resume", get_null_resume)

    def skip(self, questions: Sequence[Interrupt]) -> None:
        """Make a `@task` pause at these questions again, without running its function."""

        def pause(input: object) -> None:
            raise GraphInterrupt(tuple(questions))

        async def apause(input: object) -> None:
            pause(input)

        object.__setattr__(self._task, "proc", RunnableLambda(pause, apause, self._task.name))

    @property
    def _scratchpad(self) -> Any:
        return self.config[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD]


class _ResumeList(list[Any]):
    """Stands in for `scratchpad.resume`. LangGraph numbers the next question's id by its length."""

    __slots__ = ("_consumed", "_first_index", "_listener", "_offered", "_send", "_sent", "_writes")

    def __init__(
        self,
        listener: QuestionListener,
        writes: Sequence[object],
        send: Callable[[Sequence[tuple[str, Any]]], None],
    ) -> None:
        super().__init__()
        self._listener = listener
        self._writes = writes
        self._send = send
        self._sent = 0  # the length of `writes` after the last send
        self._first_index: int | None = 0  # `idx` of this attempt's first call
        self._consumed: list[Any] = []
        # The position and answer of each call that is validating its answer, by OS thread. The
        # parallel calls of a `ToolNode` share one task.
        self._offered: dict[int, tuple[int, Any]] = {}

    def __bool__(self) -> bool:
        call = sys._getframe(1).f_locals
        index = call["idx"]
        self._notice_retry()
        if self._first_index is None:
            self._first_index = index  # before 1.2.20, `idx` keeps counting through a retry
        position = max(index - self._first_index, 0)
        found = self._listener.on_ask(position, call["value"])
        if not found:
            return False
        (answer,) = found
        self.extend([None] * (index + 1 - len(self)))
        self[index] = answer
        self._offered[threading.get_ident()] = (position, answer)
        return True

    def send(self, writes: Sequence[tuple[str, Any]]) -> None:
        """Receives all of the task's writes. `interrupt()` writes RESUME as it returns."""
        self._notice_retry()
        if writes and writes[0][0] == lg.RESUME:
            if offered := self._offered.pop(threading.get_ident(), None):
                position, answer = offered
            else:  # LangGraph delivered this answer: a node has resumed its own subgraph
                position = len(self._consumed)
                answer = self[-1]
            if self._listener.on_answer(position, answer):
                self._consumed.append(answer)
            writes = [(lg.RESUME, list(self._consumed))]
        self._send(writes)
        self._sent = len(self._writes)

    def _notice_retry(self) -> None:
        """LangGraph clears a task's writes before each attempt."""
        if len(self._writes) < self._sent:
            self._sent = 0
            self._first_index = None
            self._consumed = []
            self._listener.on_retry()


class _RetriedResumeList(list[Any]):
    """The `scratchpad.resume` of an unhooked task, from which a retry takes its answers again."""

    def __init__(self, answers: Sequence[Any]) -> None:
        super().__init__(answers)
        self.on_answer: dict[int, Callable[[], None]] = {}  # by position

    @classmethod
    def of(cls, config: RunnableConfig) -> _RetriedResumeList:
        scratchpad = config[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD]
        if not isinstance(scratchpad.resume, cls):
            object.__setattr__(scratchpad, "resume", cls(scratchpad.resume))
        return cast(_RetriedResumeList, scratchpad.resume)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and index in self.on_answer:
            self.on_answer[index]()
        return super().__getitem__(index)


def _unhooked_call() -> UnhookedCall | None:
    config = get_config()
    keys = config[lg.CONF]
    resume = keys[lg.CONFIG_KEY_SCRATCHPAD].resume
    if isinstance(resume, _ResumeList):
        return None  # a task that we have hooked, and for which there was no answer
    frame = sys._getframe(1)
    while frame.f_code.co_name != "interrupt" and frame.f_back:
        frame = frame.f_back
    nodes = lg.without_task_ids(keys["checkpoint_ns"]).split("|")
    location = (*nodes, config["metadata"]["langgraph_step"], config["metadata"]["langgraph_path"])
    question = frame.f_locals.get("value")
    return UnhookedCall(config, keys[lg.CONFIG_KEY_RUN], location, len(resume), question)


# The attempts of a task that has a retry policy, and how each numbers what it calls.
#
# The id of a `@task`, and the namespace of a subgraph, depend on how many the node has called
# before. LangGraph keeps counting through a retry. So the `@task` that was call 0 in the first
# attempt is call 1 in the second: a new task, without the stored result or the answer of call 0.


class CallCounters:
    """Replaces a task's counters of `@task` calls and subgraph calls with ones that can be set."""

    def __init__(self, task: PregelExecutableTask) -> None:
        self.calls = _Counter()
        self.subgraphs = _Counter()
        scratchpad = task.config[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD]
        object.__setattr__(scratchpad, "call_counter", self.calls)
        object.__setattr__(scratchpad, "subgraph_counter", self.subgraphs)


class _Counter:
    def __init__(self) -> None:
        self.next = 0
        self._mutex = threading.Lock()

    def __call__(self) -> int:
        with self._mutex:
            self.next += 1
            return self.next - 1


class _WrappedProc(NamedTuple):
    """Stands in for a task's `proc`, which LangGraph calls once for each attempt."""

    proc: Runnable[Any, Any]
    prepare: Callable[[], ops.Op[None]] = ops.nothing
    manager: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        ops.run(self.prepare())
        with self.manager():
            return self.proc.invoke(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        await ops.arun(self.prepare())
        with self.manager():
            return await self.proc.ainvoke(input, config)

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[Any]:
        await ops.arun(self.prepare())
        with self.manager():
            async for chunk in self.proc.astream(input, config):
                yield chunk
