"""The order in which one graph's writes, and our records, reach the saver.

LangGraph stores each write in a background job, and the jobs run in any order. Where order matters,
as for an answer that must be final before the work that depends on it is stored, both writes go
into one job.

A task's writes also wait for their own checkpoint to be stored. Unwrapped, the two race, and the
sync Redis saver hides a question that wins (langgraph-redis issue 133).
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from .. import _io as io
from .._langgraph.hooks import Hooks, Save, SaveArgs, Writes
from .._langgraph.loop import Loop
from .._store.put_writes import how_task_ended
from .._store.records import RecordWrite
from .run_lock import RunLock

Records = Iterable[RecordWrite]
"""A generator makes each write only as the job reaches it, so the write has the latest state."""

Unsaved = tuple[bool, SaveArgs]
_Job = Future[Any] | asyncio.Future[Any]


class _ReportingExecutor:
    """Submits a sync stream's jobs, and reports each job to the run's lock.

    A stream releases its lock as soon as it has paused, and must first wait for these jobs.
    """

    def __init__(self, hooks: Hooks, lock: RunLock) -> None:
        self._hooks = hooks
        self._lock = lock

    def submit(self, function: Callable[..., object], *args: object) -> Future[object]:
        job: Future[object] = self._hooks.submit(function, *args)
        self._lock.write_submitted(job)
        return job


class WriteQueue:
    def __init__(self, loop: Loop, hooks: Hooks, lock: RunLock) -> None:
        self._loop = loop
        self._hooks = hooks
        self._lock = lock
        self._thread_lock = lock.thread_lock
        self._is_async = loop.is_async
        # An async run finds its unfinished writes through the loop's executor instead.
        reports_writes = lock.releases_early and not (loop.is_nested or loop.is_async)
        self._executor = _ReportingExecutor(hooks, lock) if reports_writes else hooks
        self._is_held_back = False  # no write may go straight to the saver
        self._discards = False
        self._diverted: list[Unsaved] | None = None
        self._gate = threading.Lock()
        self._checkpoint_job: _Job | None = None  # the job that stores the newest checkpoint
        # Two jobs may need the same record, and MongoDB fails if both insert it at once.
        self._one_record_at_a_time = asyncio.Lock() if loop.is_async else threading.Lock()

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """No write is stored during the block, and none ever is if the block raises.

        LangGraph submits a Command's `update` before we can tell whether to refuse the Command.
        """
        with self._gate:
            self._is_held_back = True
            try:
                yield
            except BaseException:
                self.discard_all()
                raise
            self._is_held_back = self._discards  # the block may have called `discard_all`

    def discard_all(self) -> None:
        self._is_held_back = True
        self._discards = True

    @contextlib.contextmanager
    def diverted(self) -> Iterator[list[Unsaved]]:
        """The block's writes are not stored, but collected for `add_unsaved` of another graph."""
        self._diverted = []
        try:
            yield self._diverted
        finally:
            self._diverted = None

    def add_unsaved(self, writes: list[Unsaved]) -> None:
        def store() -> io.Op[None]:
            saver = self._loop.saver
            for is_checkpoint, args in (
                writes if not (self._discards or self._lock.was_stopped) else ()
            ):
                if is_checkpoint:
                    yield from io.call(saver.put, saver.aput, *args[-4:])
                else:
                    yield from self._write(self._hooks.save_writes, args)

        self._executor.submit(self._arun if self._is_async else self._run, store())

    def _divert(self, write: Unsaved) -> _Job:
        assert self._diverted is not None
        self._diverted.append(write)
        job: Future[None] = Future()
        job.set_result(None)
        return job

    # Each `add_` method stores in the background. The loop waits for the job as it exits.

    def add_checkpoint(self, args: SaveArgs, records: Records | None) -> _Job:
        """`records` are stored first."""
        if self._diverted is not None:
            return self._divert((True, args))
        save = self._hooks.save_checkpoint
        if self._thread_lock.can_be_lost:
            self._thread_lock.check()  # raise here, so that the next step does not start
        if records or self._needs_checks:
            self._checkpoint_job = self._submit_in_order(save, args, records, None)
        else:
            self._checkpoint_job = self._executor.submit(save, *args)
        return self._checkpoint_job

    def add_checkpoint_change(self, change: io.Op[None]) -> None:
        """`change` stores the current checkpoint again. Later writes wait for it."""
        if not (self._discards or self._lock.was_stopped):
            run = self._arun if self._is_async else self._run
            self._checkpoint_job = self._executor.submit(run, change)

    def add_batch(self, args: SaveArgs, records: Records | None) -> _Job:
        """`args` are those of the saver's `put_writes`. `records` are stored first."""
        if self._diverted is not None:
            return self._divert((False, args))
        save = self._hooks.save_writes
        first = self._job_to_wait_for(writes=args[1])
        if first or records or self._needs_checks:
            return self._submit_in_order(save, args, records, first)
        return self._executor.submit(save, *args)

    def add_records(self, records: Records) -> _Job:
        return self._submit_in_order(None, (), records, self._job_to_wait_for(None))

    def store_now(self, records: Records) -> io.Op[None]:
        yield from _wait_for(self._job_to_wait_for(None))
        yield from self._store_records(records)

    def wait_for_checkpoint(self) -> io.Op[None]:
        """Raises if the newest checkpoint could not be stored."""
        if job := self._checkpoint_job:
            yield from _wait_for(job)
            job.result()

    @property
    def _needs_checks(self) -> bool:
        """False if a write can go straight to the saver."""
        return self._is_held_back or self._thread_lock.can_be_lost or self._lock.was_stopped

    def _job_to_wait_for(self, writes: Writes | None) -> _Job | None:
        """The job that stores the current checkpoint, if a write has to wait for that job.

        `writes` is a task's batch, or None for records of our own. The checkpoint's job was
        submitted first, so a waiting write cannot keep it from a worker.
        """
        job = self._checkpoint_job
        if job is None or job.done():
            return None
        loop = self._loop
        if loop.has_deltas:
            # Two jobs that waited for each other would deadlock.
            return None if loop.checkpoints_wait_for_later_writes else job
        # Without a DeltaChannel, the next checkpoint replaces the output of a step's only task. No
        # later run will read that output, so it need not wait, which keeps a routine step fast.
        is_output = writes is not None and how_task_ended(writes) == "finished"
        return None if is_output and loop.step_has_one_task else job

    def _submit_in_order(
        self, save: Save | None, args: SaveArgs, records: Records | None, first: _Job | None
    ) -> _Job:
        """Submit one job that waits for `first`, then stores `records`, then calls `save`."""
        work = self._store_in_order(save, args, records, first)
        return self._executor.submit(self._arun if self._is_async else self._run, work)

    def _run(self, work: io.Op[None]) -> None:
        with self._gate:
            pass
        io.run(work)

    async def _arun(self, work: io.Op[None]) -> None:
        if self._gate.locked():  # from Python 3.12, LangGraph starts a job as it submits it
            await asyncio.sleep(0)  # nothing awaits while the gate is locked, so once is enough
        await io.arun(work)

    def _store_in_order(
        self, save: Save | None, args: SaveArgs, records: Records | None, first: _Job | None
    ) -> io.Op[None]:
        if self._discards or self._lock.was_stopped:
            return
        yield from _wait_for(first)
        if records:
            yield from self._store_records(records)
        if save:
            yield from self._write(save, args)

    def _store_records(self, records: Records) -> io.Op[None]:
        yield from io.as_is(self._one_record_at_a_time.acquire)
        try:
            for record in records:
                yield from self._write(self._hooks.save_writes, record)
        finally:
            self._one_record_at_a_time.release()

    def _write(self, save: Save, args: SaveArgs) -> io.Op[None]:
        if self._thread_lock.can_be_lost:
            yield from self._thread_lock.confirm()
        yield from io.as_is(save, *args)


def _wait_for(job: _Job | None) -> io.Op[None]:
    """If the job fails, the loop raises its error as it exits."""
    if job is not None:
        yield from io.call(concurrent.futures.wait, asyncio.wait, [job])
