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
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._langgraph.hooks import Batch, Hooks, NewCheckpoint, Writes
from .._langgraph.loop import Loop
from .._store.put_writes import how_task_ended
from .._store.records import Record, dump_record
from .run_lock import RunLock

RecordWrite = tuple[RunnableConfig, Writes, str]
"""The arguments of the `put_writes` call that stores a record."""

_Job = Future[Any] | asyncio.Future[Any]


def record_write(config: RunnableConfig, record: Record) -> RecordWrite:
    writes, task_id = dump_record(record)
    return config, writes, task_id


class ExtraWrites(NamedTuple):
    """Records to store around one of LangGraph's writes. They are produced as the job runs."""

    before: Iterable[RecordWrite] = ()
    after: Iterable[RecordWrite] = ()


class WriteQueue:
    def __init__(self, loop: Loop, hooks: Hooks, lock: RunLock) -> None:
        self._loop = loop
        self._hooks = hooks
        self._run_lock = lock
        self._is_async = loop.is_async
        # An async run finds its unfinished writes through the loop's executor instead.
        self._reports_writes = lock.releases_early and not (loop.is_nested or loop.is_async)
        self._discards = False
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
            try:
                yield
            except BaseException:
                self.discard_all()
                raise

    def discard_all(self) -> None:
        self._discards = True

    def add(self, write: Batch | NewCheckpoint | None, extra: ExtraWrites | None = None) -> object:
        """Store in the background, and return the future. The loop waits for it as it exits."""
        losable = self._run_lock.losable
        if losable and isinstance(write, NewCheckpoint):
            losable.check()  # raise here, so that the next step does not start
        first = self._job_to_wait_for(write)
        if write is None or first or extra or losable or self._discards or self._gate.locked():
            job = self._astore if self._is_async else self._store
            future: _Job = self._hooks.submit(job, write, extra or ExtraWrites(), first)
        else:
            future = self._hooks.submit(write.save, *write.args)
        if isinstance(write, NewCheckpoint):
            self._checkpoint_job = future
        if self._reports_writes:
            self._run_lock.write_submitted(cast("Future[object]", future))
        return future

    def add_records(self, records: Iterable[RecordWrite]) -> None:
        self.add(None, ExtraWrites(records))

    def store_now(self, records: Iterable[RecordWrite]) -> io.Op[None]:
        yield from _wait_for(self._job_to_wait_for(None))
        yield from self._store_records(records)

    def _job_to_wait_for(self, write: Batch | NewCheckpoint | None) -> _Job | None:
        """The job that stores this write's checkpoint, if the write has to wait for that job.

        The checkpoint's job was submitted first, so a waiting write cannot keep it from a worker.
        """
        job = self._checkpoint_job
        if job is None or job.done() or isinstance(write, NewCheckpoint):
            return None
        if self._loop.checkpoints_wait_for_later_writes:
            return None  # the two jobs would wait for each other
        # Output that no later run will read need not wait, which keeps a routine step fast.
        is_output = write is not None and how_task_ended(write.writes) == "finished"
        return None if is_output and self._loop.next_checkpoint_replaces_writes else job

    def _store(
        self, write: Batch | NewCheckpoint | None, extra: ExtraWrites, first: _Job | None
    ) -> None:
        with self._gate:
            pass
        io.run(self._store_in_order(write, extra, first))

    async def _astore(
        self, write: Batch | NewCheckpoint | None, extra: ExtraWrites, first: _Job | None
    ) -> None:
        if self._gate.locked():  # from Python 3.12, LangGraph starts a job as it submits it
            await asyncio.sleep(0)  # nothing awaits while the gate is locked, so once is enough
        await io.arun(self._store_in_order(write, extra, first))

    def _store_in_order(
        self, write: Batch | NewCheckpoint | None, extra: ExtraWrites, first: _Job | None
    ) -> io.Op[None]:
        if self._discards:
            return
        yield from _wait_for(first)
        if extra.before:
            yield from self._store_records(extra.before)
        if write:
            yield from self._write(write.save, write.args)
        if extra.after:
            yield from self._store_records(extra.after)

    def _store_records(self, records: Iterable[RecordWrite]) -> io.Op[None]:
        yield from io.as_is(self._one_record_at_a_time.acquire)
        try:
            for record in records:
                yield from self._write(self._hooks.save_writes, record)
        finally:
            self._one_record_at_a_time.release()

    def _write(self, save: Callable[..., object], args: tuple[object, ...]) -> io.Op[None]:
        if losable := self._run_lock.losable:
            yield from losable.confirm()
        yield from io.as_is(save, *args)


def _wait_for(job: _Job | None) -> io.Op[None]:
    """If the job fails, the loop raises its error as it exits."""
    if job is not None:
        yield from io.call(concurrent.futures.wait, asyncio.wait, [job])
