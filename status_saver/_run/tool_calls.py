"""Makes each call of a `ToolNode` run once, and get its own answers.

The calls of one `ToolNode` are one task. Suppose that the model calls `pay(10)` and `pay(20)`, and
both ask. Unwrapped, the task runs again from its top for each answer, so `pay(10)` pays twice, and
whichever call asks first gets the first answer. Here the task remembers its calls in a record:

    run         pay(10)                         pay(20)          the record then has
    first       asks, and is listed             asks             who asked
    answer 1    gets its answer, and pays       asks, is listed  and the result of pay(10)
    answer 2    returns its stored result       gets its answer

The record is stored when the task pauses or fails. A crash before that runs the calls again, under
the same idempotency keys.

A call may also be retried within its task, by `with_retry` or by a middleware. If the task has had
a question, the retry continues the failed attempt: it gets the same answers, and its subgraphs go
on from their checkpoints. Otherwise it starts afresh, as it does unwrapped.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt, interrupt

from .._format.pending_writes import id_of
from .._format.records import ToolProgress
from .._langgraph.agents import Middleware
from .._langgraph.finishing import wait_despite_cancellation
from .._langgraph.tasks import RunningTask
from .._resume.task_answers import ANY_QUESTION, TaskAnswers
from .get_answer import acting_on, current_call
from .reviewed_calls import LastDefence, Reviewed, TaskReview
from .run import Run

_SUBGRAPHS = "subgraph_counter"


class ToolCalls:
    """The calls of one task. This is the `CallRunner` of `_langgraph/agents.py`."""

    def __init__(
        self,
        task: RunningTask,
        stored: ToolProgress,
        run: Run,
        review_of: Callable[[ToolCall], Reviewed | None],
    ) -> None:
        """`review_of` finds the batched review that a call has had in an earlier step."""
        self.review: TaskReview | None = None  # set if the task has a per-call question
        self._review_of = review_of
        self._has_fresh_retry = False
        self.askers = dict(stored.askers)
        self.answers: TaskAnswers | None = None  # set if the task has asked in an earlier run
        self._task = task
        self._stored = stored
        self._run = run
        self._results = dict(stored.results)
        self._numbers = {name: list(numbers) for name, numbers in stored.numbers.items()}
        self._asked: list[tuple[Interrupt, str]] = []  # their ids may still change
        self._mutex = threading.Lock()
        self._has_own_counters = False
        # Of the current attempt.
        self._keys: dict[int, str] = {}  # by `id(call)`, in the order of the calls
        self._calls: dict[str, ToolCall] = {}  # by key
        self._draws: collections.Counter[str] = collections.Counter()
        self._jobs: dict[str, asyncio.Future[None]] = {}  # in an async run
        self._on_threads: set[str] = set()

    def progress(self, listed: Sequence[Interrupt]) -> ToolProgress | None:
        """What to store now that the task has paused at `listed`, or has failed."""
        with self._mutex:
            askers = dict(self.askers)
            for question, key in self._asked:  # the other calls' questions may have the same id
                if any(question is each for each in listed):
                    askers[id_of(question)] = key
            now = self._stored._replace(
                results=dict(self._results), askers=askers, numbers=dict(self._numbers)
            )
        needs_own_numbers = len(self._keys) > 1 or self._has_fresh_retry
        is_needed = now.results or (needs_own_numbers and (now.askers or now.numbers))
        return now if is_needed else None

    def begin(self, calls: Sequence[ToolCall]) -> None:
        for key in self._calls:  # this is not the first attempt
            self._prepare_retry(key)
        self._keys = dict(zip(map(id, calls), _keys_of(calls), strict=True))
        self._calls = dict(zip(self._keys.values(), calls, strict=True))
        self._jobs = {}
        if self.review:
            self.review.pop_has_asked()
        if not self._has_own_counters:
            self._has_own_counters = True
            self._task.wrap_counters(self._draw)
        # In a context of its own, or the other calls would inherit a `get_answer()`.
        contextvars.copy_context().run(self._take_answers_of_finished_calls)

    def run(self, call: ToolCall, execute: Callable[[], Any]) -> Any:
        key = self._keys[id(call)]
        if key not in self._results:
            with self._running(key):
                self._finished(key, execute())
        return self._results[key]

    async def arun(
        self, call: ToolCall, execute: Callable[[], Awaitable[Any]], *, on_thread: bool
    ) -> Any:
        """No call ends before all have.

        `gather` would end the task at the first pause, and leave a sibling in the middle of its
        payment. As in a sync run, the first call in the model's order decides how the task ends.
        """

        async def job() -> None:
            if key not in self._results:
                with self._running(key):
                    self._finished(key, await execute())

        key = self._keys[id(call)]
        self._jobs[key] = asyncio.ensure_future(job())
        if on_thread:
            self._on_threads.add(key)
        try:
            await asyncio.wait([self._jobs[key]])  # meanwhile, the other calls start their jobs
            await asyncio.wait(self._jobs.values())
        except asyncio.CancelledError:
            await self._stop_jobs()
            raise
        errors = [self._jobs[each].exception() for each in self._keys.values()]
        if error := next(filter(None, errors), None):
            raise error
        return self._results[key]

    def execute(self, request: Any, tool: Callable[[Any], Any]) -> Any:
        guard = self._guard_for(request.tool_call)
        with self._may_be_retried():
            return guard.wrap_tool_call(request, tool) if guard else tool(request)

    async def aexecute(self, request: Any, tool: Callable[[Any], Awaitable[Any]]) -> Any:
        guard = self._guard_for(request.tool_call)
        with self._may_be_retried():
            return await (guard.awrap_tool_call(request, tool) if guard else tool(request))

    def _guard_for(self, now: ToolCall) -> Middleware | None:
        """What must still stand between a call and its tool. See `reviewed_calls.py`."""
        made = self._calls.get(current_call.get() or "", now)
        if stand_in := self.review and self.review.stand_in_for(made):
            return stand_in
        reviewed = self._review_of(made)
        own_decision = self.review.decision_on(made) if self.review else None
        decision = own_decision or (reviewed and reviewed.decision)
        return LastDefence.if_needed(decision, made, now) if decision else None

    @contextlib.contextmanager
    def _may_be_retried(self) -> Iterator[None]:
        try:
            yield
        except GraphBubbleUp:
            raise
        except Exception:
            self._prepare_retry(current_call.get() or "", counters=[_SUBGRAPHS])
            raise

    def _prepare_retry(
        self, key: str, counters: Sequence[str] = (_SUBGRAPHS, "call_counter")
    ) -> None:
        if self.answers:
            self.answers.retry(key)
        with self._mutex:
            for name in (f"{counter} {key}" for counter in counters):
                if self._draws.pop(name, 0) and not (self.answers or self._asked):
                    self._numbers.setdefault(f"{name} failed", []).extend(self._numbers.pop(name))
                    self._has_fresh_retry = True

    async def _stop_jobs(self) -> None:
        """A tool on a thread pays in any case. If another node has failed, wait for its result."""
        for key, job in self._jobs.items():
            if not (self._run.a_task_has_failed and key in self._on_threads):
                job.cancel()
        await wait_despite_cancellation(self._jobs.values())
        for job in self._jobs.values():
            if not (job.cancel() or job.cancelled()):
                job.exception()  # or asyncio would log that nobody has looked at it

    @contextlib.contextmanager
    def _running(self, key: str) -> Iterator[None]:
        token = current_call.set(key)
        reviewed = self._review_of(self._calls[key])
        try:
            with acting_on(self._task.ns, reviewed and reviewed.record):
                yield
        except GraphInterrupt as pause:
            self._asked += [(question, key) for question in pause.args[0]]
            raise
        finally:
            current_call.reset(token)

    def _finished(self, key: str, result: Any) -> None:
        with self._mutex:
            self._results[key] = result
        if self.answers:
            self._run.delivery.settle(
                [r.tracked for r in self.answers.replies_of(key) if r.tracked]
            )

    def _take_answers_of_finished_calls(self) -> None:
        """The task's RESUME write must go on listing every answer that the task has had."""
        var_child_runnable_config.set(self._task.config)  # a pipe sets it only for its first step
        for key in self._results:
            current_call.set(key)
            for _ in self.answers.replies_of(key) if self.answers else ():
                interrupt(ANY_QUESTION)

    def _draw(self, counter: str, next_number: Callable[[], int]) -> int:
        """LangGraph numbers a task's subgraphs and `@task`s in the order in which they start.

        A call must get the same numbers in each run, whichever of its siblings still run.
        Otherwise its subgraph would continue from the checkpoint of a sibling's subgraph.
        """
        name = f"{counter} {current_call.get()}"
        with self._mutex:
            own = self._numbers.setdefault(name, [])
            index = self._draws[name]
            self._draws[name] += 1
            if index == len(own):
                lists = (each for other, each in self._numbers.items() if other.startswith(counter))
                taken = {number for each in lists for number in each}
                own.append(next(n for n in iter(next_number, None) if n not in taken))
            return own[index]


def _keys_of(calls: Sequence[ToolCall]) -> Iterator[str]:
    """Some models give several calls one id, or none."""
    seen: collections.Counter[str] = collections.Counter()
    for call in calls:
        name = f"{call['name']} {call.get('id')}"
        yield f"{name} {seen[name]}"
        seen[name] += 1
