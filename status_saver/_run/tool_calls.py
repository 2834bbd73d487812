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
import dataclasses
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt, interrupt

from .._format.answers import AnswerRecord, as_record, keyed_answers
from .._format.pending_writes import id_of
from .._format.records import Answer, ToolProgress
from .._langgraph.agents import Middleware, reviewer_for
from .._langgraph.finishing import wait_despite_cancellation
from .._langgraph.tasks import RunningTask
from .._resume import reviews
from .._resume.reviews import Decision
from .._resume.task_answers import ANY_QUESTION, TaskAnswers
from .get_answer import acting_on, current_call
from .run import Run

_SUBGRAPHS = "subgraph_counter"


class ToolCalls:
    """The calls of one task. See `CallRunner`."""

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
        """What must still stand between a call and its tool. See `tool_calls.py`."""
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


# Makes a person's decision bind its tool call, behind LangChain's `HumanInTheLoopMiddleware`.
#
# Two things can come between a decision and its call:
#
# 1. The middleware's rules change, so that the resumed task no longer asks. `TaskReview` keeps the
#    task's stored questions under review. See `_langgraph/agents.py`.
# 2. In batched mode, the call runs in a later step than the question, perhaps in a later run.
#    `Reviews` finds the answer there, by the id of the model's message, which is in the record.
#    That gives the tool its `get_answer()`. It is also the last defence: a call about to run
#    against its decision, as when a deploy has removed the middleware, is stopped or corrected.

_ANY_DECISION = ("approve", "edit", "reject", "respond")


class Reviewed(NamedTuple):
    """A call's batched review."""

    decision: Decision
    record: AnswerRecord


class Reviews:
    """The batched answers that one graph's tool calls may have had."""

    def __init__(
        self,
        thread_id: str,
        records: Callable[[], Iterable[Answer]],
        root_task: str | None,
        loaded_message: AIMessage | None,
    ) -> None:
        """
        Args:
            root_task: For a subgraph: the top-level task above it.
            loaded_message: The model's last message when the graph started. An answer that 0.4.0
                took names no message, and can only be about this one.
        """
        self._thread_id = thread_id
        self._records = records
        self._root_task = root_task
        self._loaded_id = loaded_message.id if loaded_message else None

    def of(self, call: ToolCall, message: AIMessage, send_index: int | None) -> Reviewed | None:
        records = (r for r in self._records() if self._is_for(r, message))
        for record in sorted(records, key=lambda record: -record.resume_no):
            if decision := reviews.decision_on(record, message, call):
                *_, keyed = keyed_answers(self._thread_id, record)
                shares_its_id = sum(each["id"] == call["id"] for each in message.tool_calls) > 1
                key = reviews.key_of_call(
                    keyed.key, call["id"], send_index if shares_its_id else None
                )
                return Reviewed(decision, dataclasses.replace(as_record(keyed), key=key))
        return None

    def _is_for(self, record: Answer, message: AIMessage) -> bool:
        if not reviews.is_batched_answer(record):
            return False
        if record.message is not None:
            return record.message == message.id
        return message.id == self._loaded_id and self._root_task in (None, record.root_task)


class TaskReview:
    """The review questions that a resumed task must ask again, and their answers so far."""

    def __init__(self, questions: Sequence[Interrupt], records: Sequence[Answer]) -> None:
        """Both have the newest first."""
        self._questions = questions
        self._records = records
        self._asked: list[Any] = []
        self._stand_ins: dict[str | None, Middleware] = {}  # by call id

    @property
    def batched_questions(self) -> list[Any]:
        return [q.value for q in self._questions if reviews.action_requests(q.value)]

    def on_ask(self, question: Any) -> None:
        self._asked.append(question)

    def pop_has_asked(self) -> bool:
        asked, self._asked = self._asked, []
        return bool(asked)

    def stand_in_for(self, call: ToolCall) -> Middleware | None:
        """A middleware that asks the call's per-call question, if the agent's own has not."""
        has_asked = any(_is_per_call_about(question, call["id"]) for question in self._asked)
        stored = next((q for q in self._questions if _is_own_question(q.value, call)), None)
        if stored and not has_asked:
            allowed = reviews.allowed_by_schema(getattr(stored, "response_schema", None))
            self._stand_ins[call["id"]] = reviewer_for(stored.value, allowed or _ANY_DECISION)
        return self._stand_ins.get(call["id"])

    def decision_on(self, call: ToolCall) -> Decision | None:
        """The newest per-call decision on the call."""
        own = (r for r in self._records if r.was_used and _is_own_question(r.question[0], call))
        return next((decision for r in own for decision in reviews.decisions_in(r.value)), None)


def _is_per_call_about(question: Any, call_id: str | None) -> bool:
    return reviews.is_per_call(question) and question["tool_call_id"] == call_id


def _is_own_question(question: Any, call: ToolCall) -> bool:
    return reviews.is_per_call(question) and reviews.is_about(question, call)


class LastDefence:
    """Stands where a middleware would, around a call that is about to run against its decision."""

    def __init__(self, decision: Decision) -> None:
        self._decision = decision

    @classmethod
    def if_needed(cls, decision: Decision, made: ToolCall, now: ToolCall) -> LastDefence | None:
        """`made` is the call as the model made it, and `now` as the middleware has passed it on."""
        edit_is_lost = decision["type"] == "edit" and reviews.is_same_action(now, made)
        return cls(decision) if edit_is_lost or decision["type"] in ("reject", "respond") else None

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        edited = self._edited(request)
        return handler(edited) if edited else self._reply(request.tool_call)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        edited = self._edited(request)
        return await handler(edited) if edited else self._reply(request.tool_call)

    def _edited(self, request: Any) -> Any:
        action = self._decision.get("edited_action") if self._decision["type"] == "edit" else None
        if not action or action["name"] != request.tool_call["name"]:
            return None
        return dataclasses.replace(request, tool_call={**request.tool_call, "args": action["args"]})

    def _reply(self, call: ToolCall) -> ToolMessage:
        is_response = self._decision["type"] == "respond"
        text = self._decision.get("message") or "A reviewer has turned this call down."
        return ToolMessage(
            text if is_response else f"The call was not run. {text}",
            name=call["name"],
            tool_call_id=call["id"],
            status="success" if is_response else "error",
        )
