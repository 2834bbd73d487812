"""The I/O of a top-level run's first read: take the thread's lock, then read what the run needs."""

from __future__ import annotations

import logging
import time

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._core.history import History
from .._core.waiting import Wait
from .._errors import ThreadBusyError
from .._langgraph.names import CONF
from .._locks.choose import ANY_STORE, Locks
from .._locks.turns import Turn
from .run import Run

logger = logging.getLogger("status_saver")

_PLACE = ("checkpoint_id", "checkpoint_ns")
_BRIEFLY = 1.0  # seconds that new input waits for the lock's reply
_GRACE = 6.0  # and that a resume does, beyond `lock_timeout`


def first_read(
    inner: io.Saver, config: RunnableConfig, run: Run, locks: Locks | None
) -> io.Steps[CheckpointTuple | None]:
    if locks:
        resumes = run.request.resumes
        turn = yield from locks.turn(run.thread_id, is_async=run.is_async, resumes=resumes)
        run.ends_with(turn)  # first, so that nothing can come between taking it and this
        if not run.is_called_by(turn.holder()):
            yield from _wait_for(turn, inner, config, run) if resumes else _try(turn, run)
    saved = yield from io.get(inner, config)
    superseded = False
    if saved and run.request.answers and config[CONF].get("checkpoint_id"):
        latest = yield from io.get(inner, _at(config, None))
        superseded = latest is not None and latest.checkpoint["id"] != saved.checkpoint["id"]
    run.history = history = run.new_history(saved, superseded=superseded)
    if run.request.answers:
        yield from _read_back(inner, config, history)
        if history.wants_subgraphs():
            keys = {k: v for k, v in config[CONF].items() if k not in _PLACE}
            yield from io.scan(inner, {"configurable": keys}, history.add_subgraph)
    return saved


def _try(turn: Turn, run: Run) -> io.Steps[None]:
    """New input is neither refused nor kept waiting for want of the lock."""
    try:
        if (yield from turn.take(_BRIEFLY)):
            return
    except Exception as error:
        logger.warning("Thread %r starts without its lock: %r", run.thread_id, error)
    turn.take_when_free()


def _wait_for(turn: Turn, inner: io.Saver, config: RunnableConfig, run: Run) -> io.Steps[None]:
    """Until the run has the lock, or finds that the holder has its answer."""
    timeout, began = run.options.lock_timeout, time.monotonic()
    holder = turn.holder()
    if (yield from turn.take_or_do_without(timeout + _GRACE)):
        return
    holder = turn.holder() or holder
    if holder is turn or (
        holder and holder.owner is not turn.owner and turn.lock.store == ANY_STORE
    ):
        holder = None  # we cannot know what it has asked on this store
    run.wait = wait = Wait(run.request, holder.asked.copy() if holder else None, timeout)
    while True:
        if wait.should_look(time.monotonic() - began):
            history = run.new_history((yield from io.get(inner, _at(config, None))))
            yield from _read_back(inner, config, history)
            wait.look(history, time.monotonic() - began)
        patience = began + timeout + _GRACE - time.monotonic()
        if wait.repeat or (wait.may_try and (yield from turn.take_or_do_without(patience))):
            return
        if (pause := wait.pause(time.monotonic() - began)) is None:
            raise ThreadBusyError(run.thread_id, timeout)
        yield from io.sleep(pause)


def _read_back(inner: io.Saver, config: RunnableConfig, history: History) -> io.Steps[None]:
    while parent := history.wanted():
        history.add((yield from io.get(inner, _at(config, parent[CONF]["checkpoint_id"]))))


def _at(config: RunnableConfig, checkpoint_id: str | None) -> RunnableConfig:
    """The run's config, whose other keys a saver may need, at another checkpoint or the last."""
    return {**config, "configurable": {**config[CONF], "checkpoint_id": checkpoint_id}}
