"""The first read of a top-level run: take the thread's lock, then load what the rules will need.

This is the run's only chance to wait. Everything after it, up to the first task, happens inside
LangGraph's `_first`, which is a plain function even in an async run.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._langgraph.loop import Loop
from .._locks.choose import ANY_STORE, Locks
from .._locks.lease import LockLease
from .._locks.waiting import Advice, wait_for_lock
from .._names import CONF, CONFIG_KEY_LEASE
from .._options import Options
from .._reads.through_saver import (
    config_at,
    has_approved_work_left,
    read_all_subgraphs,
    read_history,
    read_subgraphs,
)
from .._resume.history import MAX_LOOKBACK, History
from .._resume.overlap import WaitingResume
from .._resume.request import Request
from .._store.digest import Reload
from .._store.paused_step import PausedStep
from .run_lock import NO_LOCK, HeldRunLock, RunLock, calling_lock

logger = logging.getLogger("status_saver")

NEW_INPUT_LOCK_WAIT = 1.0
"""Seconds that new input waits to hear whether the lock is free, before it starts without it."""


class FirstRead(NamedTuple):
    request: Request
    history: History
    lock: RunLock = NO_LOCK
    waited: WaitingResume | None = None
    """Set if another run had the thread when this run arrived."""
    latest_id: str = ""
    """The id of the thread's latest checkpoint, if the config named a checkpoint and it was read.
    """
    paused: PausedStep | None = None
    """Under `protect_pauses`: the step that the Command's `update` must be checked against."""
    subgraphs: Mapping[str, CheckpointTuple] = {}
    """The subgraphs that the tasks of `paused` have started."""
    drops_approved_work: bool = False


def first_read(
    inner: io.Saver,
    config: RunnableConfig,
    loop: Loop,
    options: Options,
    reload: Reload,
    locks: Locks | None,
) -> io.Op[FirstRead]:
    request = Request.of(loop.input, reload)
    lock, waited = yield from _take_lock(inner, config, loop, options, request, locks)

    saved = yield from io.get(inner, config)
    latest = None
    may_be_refused = options.guards_new_input or (saved and request.answers)
    if config[CONF].get("checkpoint_id") and may_be_refused:
        latest = yield from io.get(inner, config_at(config, None))
    if saved:
        loop.convert_joins(saved.checkpoint)
        if options.guards_new_input and not request.resumes and loop.reenters(saved.metadata):
            request = Request("no answer", {})
    history = History(
        saved, request, every_step=loop.stores_every_step, latest=latest, waited=bool(waited)
    )
    if request.answers:
        yield from read_history(inner, config, history)
        if history.wants_subgraphs():
            yield from read_all_subgraphs(inner, config, history, loop.node_facts)

    first = FirstRead(request, history, lock, waited, latest.checkpoint["id"] if latest else "")
    if not request.resumes:
        drops = yield from _drops_approved_work(inner, config, loop, options, saved, latest)
        return first._replace(drops_approved_work=drops)
    if options.protect_pauses and request.has_update and saved:
        paused = PausedStep(saved, history.step, loop.node_facts)
        subgraphs = yield from read_subgraphs(inner, config, paused)
        return first._replace(paused=paused, subgraphs=subgraphs)
    return first


def _drops_approved_work(
    inner: io.Saver,
    config: RunnableConfig,
    loop: Loop,
    options: Options,
    saved: CheckpointTuple | None,
    latest: CheckpointTuple | None,
) -> io.Op[bool]:
    """For new input. A fork from an earlier checkpoint is deliberate, and does not count."""
    if not config[CONF].get("checkpoint_id"):
        latest = saved
    if latest is None or loop.reenters(latest.metadata):
        return False
    if saved and saved.checkpoint["id"] != latest.checkpoint["id"]:
        return False
    max_reads = math.inf if options.protect_answers else MAX_LOOKBACK  # for a mere warning
    return (yield from has_approved_work_left(inner, config, latest, max_reads=max_reads))


def _take_lock(
    inner: io.Saver,
    config: RunnableConfig,
    loop: Loop,
    options: Options,
    request: Request,
    locks: Locks | None,
) -> io.Op[tuple[RunLock, WaitingResume | None]]:
    if handed_over := config[CONF].get(CONFIG_KEY_LEASE):
        # `recover` holds the lock already. It passes the lease in a list, which this run empties.
        return HeldRunLock(loop, handed_over.pop()), None
    if locks is None:
        return NO_LOCK, None

    must_wait = request.resumes or options.guards_new_input
    lease = yield from locks.lease(loop.thread_id, is_async=loop.is_async, resumes=must_wait)
    lock = HeldRunLock(loop, lease)  # before taking the lease, so that any failure releases it
    holder = lease.holder()
    if holder and calling_lock().covers(holder, loop):
        return lock, None
    if not must_wait:
        yield from _take_if_free(lease, loop.thread_id)
        return lock, None
    watcher = _ThreadWatcher(inner, config, loop, request, lease)
    lease.is_required = options.protect_answers and request.resumes
    yield from wait_for_lock(lease, options.lock_timeout, watcher.before_retry)
    return lock, watcher.waited


def _take_if_free(lease: LockLease, thread_id: str) -> io.Op[None]:
    """Unwrapped, new input never waits or fails for want of a lock, so it does not here either."""
    try:
        if (yield from lease.take(NEW_INPUT_LOCK_WAIT)):
            return
    except Exception as error:
        logger.warning("Thread %r starts without its lock: %r", thread_id, error)
    lease.take_when_free()


class _ThreadWatcher:
    """Reads the thread for a `WaitingResume`, between attempts to take the lock."""

    def __init__(
        self,
        inner: io.Saver,
        config: RunnableConfig,
        loop: Loop,
        request: Request,
        lease: LockLease,
    ) -> None:
        self.waited: WaitingResume | None = None
        self._inner = inner
        self._config = config
        self._loop = loop
        self._request = request
        self._lease = lease
        self._holder_on_arrival = lease.holder()

    def before_retry(self, elapsed: float) -> io.Op[Advice]:
        if self.waited is None:
            holder = self._local_holder()
            self.waited = WaitingResume(self._request, holder.streamed.copy() if holder else None)
        if self.waited.should_look(elapsed):
            saved = yield from io.get(self._inner, config_at(self._config, None))
            every_step = self._loop.stores_every_step
            history = History(saved, self._request, every_step=every_step, waited=True)
            yield from read_history(self._inner, self._config, history)
            self.waited.look(history, elapsed)
        if self.waited.is_repeat:
            return "stop waiting"
        return "try" if self.waited.may_take_lock else "not yet"

    def _local_holder(self) -> LockLease | None:
        """The run in this process that holds the thread, if it is certainly on the same store."""
        lease = self._lease
        holder = lease.holder() or self._holder_on_arrival
        if holder is None or holder is lease:
            return None
        may_be_on_another_store = lease.lock.store == ANY_STORE and holder.owner is not lease.owner
        return None if may_be_on_another_store else holder
