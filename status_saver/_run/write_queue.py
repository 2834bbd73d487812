"""One graph's writes, and our records, on their way to the saver in the order of their making.

Unwrapped, each write is a background job, and the jobs race. Here they wait in one queue, and
whoever gets to the queue first stores all that is waiting:

    the run itself      when it would otherwise only wait: for an answer, under `durability="sync"`,
                        and at its end
    a background job    while nodes are at work

On Postgres, writes that wait together share a transaction. So there the background job lets a
routine write linger for a few milliseconds, and twenty quick steps cost a commit or two. An
async run writes to a store in memory at once, because nothing there could keep it waiting.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found] # `signal` is much slower
import asyncio
import contextlib
import contextvars
import dataclasses
import gc
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from types import FrameType
from typing import cast

from .. import _ops as ops
from .._format.records import RecordWrite
from .._langgraph.loop import Loop
from .._locks.worker import Worker
from .._resume.task_answers import TrackedAnswer
from .._sql.database import is_database_error
from .._sql.grouping import Call
from .._store.store import Store, Writing
from .run_lock import RunLock

AnswerWrites = Callable[[Sequence[TrackedAnswer]], Iterator[list[RecordWrite]]]
"""See `Delivery.writes_for`."""

_LINGER = 0.005  # seconds
_WAIT_IN_COLLECTOR = 1.0  # seconds
_MOST_AT_ONCE = 200


class _Collector:
    """The garbage collector may close a dropped stream in the middle of a call of the saver.

    That call holds the saver's mutex, so the stream's last writes must be made on another thread.
    """

    def __init__(self) -> None:
        self._thread: int | None = None
        self._get_ident = threading.get_ident  # a module's names are gone late in a shutdown
        gc.callbacks.append(self._note)

    def _note(self, phase: str, info: object) -> None:
        self._thread = self._get_ident() if phase == "start" else None

    @property
    def is_current_thread(self) -> bool:
        return self._thread == self._get_ident() and not sys.is_finalizing()


_collector = _Collector()


@dataclasses.dataclass(slots=True)
class Write:
    calls: Sequence[Call]
    answers: Sequence[TrackedAnswer]
    """Their records are stored first, as they are by then."""
    outcome: Outcome
    change: ops.Op[None] | None = None
    """Stores the current checkpoint again."""


class WriteQueue:
    """Nothing is stored before `open`, because LangGraph submits a Command that we may refuse."""

    def __init__(
        self, loop: Loop, store: Store | None, lock: RunLock, answer_writes: AnswerWrites
    ) -> None:
        """`store` is None if the writes pass through someone else's saver on their way."""
        self._writing = store.writing(is_async=loop.is_async) if store else Writing()
        direct = None if loop.has_transcripts else store
        self._groups = direct if self._writing.groups else None
        self._instant = direct if self._writing.is_instant else None
        self._lock = lock
        self._answer_writes = answer_writes
        self._put_writes = loop.saver.aput_writes if loop.is_async else loop.saver.put_writes
        self._has_deltas = bool(loop.delta_keys)
        self._waiting: list[Write] = []  # a write stays here until it is stored
        self._diverted: list[Write] | None = None
        self._is_open = False
        self._error: BaseException | None = None
        self._checkpoint: Outcome | None = None  # the newest
        kind = InlineJob if self._instant else TaskJob if loop.is_async else ThreadJob
        self._job: TaskJob | ThreadJob = kind(self._store_all)

    def open(self) -> None:
        self._is_open = True

    @property
    def is_empty(self) -> bool:
        return not (self._waiting and self._is_open)

    def add(
        self,
        records: Sequence[RecordWrite] = (),
        call: Call | None = None,
        *,
        answers: Sequence[TrackedAnswer] = (),
        change: ops.Op[None] | None = None,
    ) -> Outcome:
        """`call` is made only if the answers and records before it were stored.

        The write waits for the next `start`, `hurry` or `flush`.
        """
        calls = self._as_calls(records) if records else []
        if call:
            calls.append(call)
        outcome = self._job.new_future()
        target = self._waiting if self._diverted is None else self._diverted
        target.append(Write(calls, answers, outcome, change))
        if change or (call and call.is_checkpoint):
            self._checkpoint = outcome
        return outcome

    @contextlib.contextmanager
    def diverted(self) -> Iterator[list[Write]]:
        """The block's writes are collected for `extend`, and not stored."""
        writes: list[Write] = []
        self._diverted = writes
        try:
            yield writes
        finally:
            self._diverted = None

    def extend(self, writes: list[Write]) -> None:
        self._waiting += writes

    def start(self, *, may_linger: bool = False) -> None:
        """Store in the background."""
        if self._waiting and self._is_open:
            self._job.start(_LINGER if may_linger and self._groups else 0)

    def hurry(self) -> None:
        """For a caller that is about to wait anyway. A sync run stores on its own thread."""
        if self._waiting and self._is_open:
            self._job.hurry()

    def flush(self) -> ops.Op[None]:
        while self._waiting and self._is_open:
            yield from self._job.finish()

    def store_now(self, answers: Sequence[TrackedAnswer]) -> ops.Op[None]:
        outcome = self.add(answers=answers)
        yield from self.flush()
        outcome.result()

    def wait_for_checkpoint(self) -> ops.Op[None]:
        """Raises if the newest checkpoint could not be stored."""
        outcome = self._checkpoint
        yield from self.flush()
        if outcome:
            outcome.result()

    def close(self, *, raises: bool) -> ops.Op[None]:
        """Store the rest. With `raises`, raise the first error of any write, as LangGraph would."""
        try:
            if _collector.is_current_thread and self._waiting and isinstance(self._job, ThreadJob):
                last = [cast("Future[None]", write.outcome) for write in self._waiting[-1:]]
                self.start()
                wait(last, _WAIT_IN_COLLECTOR)
            else:
                yield from self.flush()
        finally:
            self._job.close()
        if raises and self._error:
            raise self._error

    # Storing

    def _store_all(self) -> ops.Op[None]:
        try:
            yield from self._store_waiting()
        except INTERRUPTIONS as interruption:
            # As when the event loop shuts down. To store a write twice does no harm.
            try:
                yield from self._store_waiting()
            except INTERRUPTIONS:
                for write in self._waiting:
                    self._fail(write, interruption)
                self._waiting.clear()
            raise

    def _store_waiting(self) -> ops.Op[None]:
        while writes := self._waiting[:_MOST_AT_ONCE]:
            store = self._groups
            if self._lock.was_stopped or (
                store and (yield from self._store_as_group(store, writes))
            ):
                self._finish(writes)
            elif self._writing.is_concurrent:
                for wave in waves(writes, self._has_deltas):
                    yield from ops.gather(list(map(self._store_alone, wave)))
                    self._finish(wave)
            else:
                for write in writes:
                    yield from self._store_alone(write)
                    self._finish([write])

    def _store_as_group(self, store: Store, writes: list[Write]) -> ops.Op[bool]:
        """False if the writes must be tried one by one, so that each gets its own error."""
        if self._error or any(write.change for write in writes):
            return False
        answers = list(dict.fromkeys(answer for write in writes for answer in write.answers))
        records = map(self._as_calls, self._answer_writes(answers))
        calls = [*next(records, ()), *(call for write in writes for call in write.calls)]
        try:
            while calls:
                yield from self._lock.thread_lock.confirm()
                yield from store.put_together(calls)
                calls = next(records, [])
        except Exception as error:
            # Any other error may be a signal handler's, such as a time limit, and must not be lost.
            if not (is_database_error(error) or isinstance(error, TypeError | AttributeError)):
                self._error = error
            return False
        return True

    def _store_alone(self, write: Write) -> ops.Op[None]:
        try:
            if write.change:
                yield from write.change
            for records in self._answer_writes(write.answers) if write.answers else ():
                yield from self._make(self._as_calls(records))
            yield from self._make(write.calls)
        except (*INTERRUPTIONS, GeneratorExit):
            raise
        except BaseException as error:
            self._fail(write, error)  # now, so that the run does not wait for the rest of the wave

    def _as_calls(self, records: Sequence[RecordWrite]) -> list[Call]:
        return [Call(self._put_writes, record) for record in records]

    def _make(self, calls: Sequence[Call]) -> ops.Op[None]:
        lock = self._lock.thread_lock
        for call in calls:
            if lock.can_be_lost:
                yield from lock.confirm()
            if self._instant:
                self._instant.put_at_once(call)
            else:
                yield from ops.as_is(call.function, *call.args)

    def _fail(self, write: Write, error: BaseException) -> None:
        self._error = self._error or error
        if not write.outcome.done():
            write.outcome.set_exception(error)
            write.outcome.exception()  # or asyncio would log that nobody has looked at it

    def _finish(self, writes: Sequence[Write]) -> None:
        """These writes, the first of the queue, have ended."""
        for write in writes:
            if not write.outcome.done():  # it has failed, or a run that waited was cancelled
                write.outcome.set_result(None)
        del self._waiting[: len(writes)]


def waves(writes: Sequence[Write], has_deltas: bool) -> Iterator[list[Write]]:
    """The writes that may go to the saver at once: a step's tasks, and the next checkpoint.

    A task's writes follow their own checkpoint, or the sync Redis saver would hide a question. A
    `DeltaChannel` is rebuilt from the writes before a checkpoint, so there those come first too.
    """
    wave: list[Write] = []
    tasks: set[str] = set()
    for write in writes:
        own_tasks = {call.task for call in write.calls}
        is_checkpoint = "" in own_tasks
        must_wait = write.answers or write.change or (is_checkpoint and has_deltas)
        if wave and (must_wait or "" in tasks or own_tasks & tasks):
            yield wave
            wave, tasks = [], set()
        wave.append(write)
        tasks |= {""} if write.change else own_tasks
    yield wave


# Where a `WriteQueue` does its storing: on a thread for a sync run, in a task for an async one.

Outcome = Future[None] | asyncio.Future[None]
INTERRUPTIONS = (KeyboardInterrupt, asyncio.CancelledError)

_IDLE_SECONDS = 1.0  # then a thread ends
_timer = Worker(linger=_IDLE_SECONDS)  # shared, so that a quick run needs no thread of its own


class ThreadJob:
    """Does the work in the background, or on the thread of whoever waits for it."""

    def __init__(self, work: Callable[[], ops.Op[None]]) -> None:
        self._work = work
        self._context = contextvars.copy_context()
        self._turn = threading.Lock()
        self._is_wanted = False
        self._has_timer = False
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._has_thread = threading.Lock()

    def new_future(self) -> Outcome:
        return Future()

    def start(self, delay: float) -> None:
        self._is_wanted = True
        if not delay:
            self._wake()
        elif not self._has_timer:
            self._has_timer = True
            due = time.monotonic() + delay
            _timer.submit(lambda: self._wake_at(due))

    def hurry(self) -> None:
        with _ctrl_c_put_off(), self._turn:
            self._is_wanted = False
            ops.run(self._work())

    def finish(self) -> ops.Op[None]:
        return ops.as_is(self.hurry)

    def close(self) -> None:
        self._wakeups.put(False)

    def _wake_at(self, due: float) -> None:
        time.sleep(max(due - time.monotonic(), 0))
        self._has_timer = False
        if self._is_wanted:
            self._wake()

    def _wake(self) -> None:
        self._wakeups.put(True)
        if self._has_thread.acquire(blocking=False):
            run = self._context.copy().run
            threading.Thread(target=run, args=[self._serve], name="status_saver writes").start()

    def _serve(self) -> None:
        """After giving up `_has_thread`, look once more: a wakeup may have come just before."""
        while True:
            with contextlib.suppress(queue.Empty):
                while self._wakeups.get(timeout=_IDLE_SECONDS):
                    with contextlib.suppress(*INTERRUPTIONS):  # the write's outcome has it
                        self.hurry()
            self._has_thread.release()
            if self._wakeups.empty() or not self._has_thread.acquire(blocking=False):
                return


@contextlib.contextmanager
def _ctrl_c_put_off() -> Iterator[None]:
    """The first Ctrl-C takes effect after the block, and a second one at once.

    Unwrapped, writes are made on other threads, which no signal reaches. One that interrupted
    psycopg in a pipeline would leave the app's connection unusable.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler):
        yield
        return
    received = []

    def put_off(number: int, frame: FrameType | None) -> None:
        received.append((number, frame))
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in received:
            handler(*arguments)


class TaskJob:
    """Does the work in a task that the run's cancellation does not reach."""

    def __init__(self, work: Callable[[], ops.Op[None]]) -> None:
        self._work = work
        self._event_loop = asyncio.get_running_loop()
        self._task: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def new_future(self) -> Outcome:
        return self._event_loop.create_future()

    def start(self, delay: float) -> None:
        if ops.running_loop() is not self._event_loop:
            self._event_loop.call_soon_threadsafe(self.start, delay)
        elif not delay:
            self.hurry()
        elif self._timer is None:
            self._timer = self._event_loop.call_later(delay, self.hurry)

    def hurry(self) -> None:
        self.close()
        if self._task is None or self._task.done():
            self._task = ops.detach(ops.arun(self._work()))

    def finish(self) -> ops.Op[None]:
        self.hurry()
        return ops.as_is(asyncio.wait, [self._task])

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class InlineJob(TaskJob):
    """For a store in memory, where a task would take longer than the work."""

    def hurry(self) -> None:
        ops.run(self._work())

    def finish(self) -> ops.Op[None]:
        self.hurry()
        return ops.nothing()
