"""The I/O of a top-level run's first read: take the thread's lock, then read what the run needs."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._core.edits import Node, PausedStep
from .._core.history import History
from .._core.step import Step
from .._core.waiting import Wait
from .._errors import ThreadBusyError
from .._langgraph.names import CONF, CONFIG_KEY_TURN
from .._locks.choose import ANY_STORE, Locks
from .._locks.turns import GRACE, Turn
from .run import Run

logger = logging.getLogger("status_saver")

_PLACE = ("checkpoint_id", "checkpoint_ns")
_BRIEFLY = 1.0  # seconds that new input waits for the lock's reply


def first_read(
    inner: io.Saver, config: RunnableConfig, run: Run, locks: Locks | None
) -> io.Steps[CheckpointTuple | None]:
    if lent := config[CONF].get(CONFIG_KEY_TURN):  # by `recover`, and to this run alone
        run.ends_with(turn := lent.pop())
        turn.is_lent = True
    elif locks:
        resumes = run.waits
        turn = yield from locks.turn(run.thread_id, is_async=run.is_async, resumes=resumes)
        run.ends_with(turn)  # first, so that nothing can come between taking it and this
        if not run.is_called_by(turn.holder()):
            yield from _wait_for(turn, inner, config, run) if resumes else _try(turn, run)
    saved = yield from io.get(inner, config)
    latest = None
    if config[CONF].get("checkpoint_id") and (run.protects or (saved and run.request.answers)):
        latest = yield from io.get(inner, at(config, None))
    if latest:
        run.saw_checkpoint(latest.checkpoint["id"])
    run.history = history = run.new_history(saved, latest)
    if paused := run.paused_step:
        run.subgraphs = yield from subgraphs_of(inner, config, paused)
    if run.request.answers:
        yield from read_back(inner, config, history)
        if history.wants_subgraphs():
            yield from _read_subgraphs(inner, config, history, run.nodes)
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
    if (yield from turn.take_or_do_without(timeout + GRACE)):
        return
    holder = turn.holder() or holder
    if holder is turn or (
        holder and holder.owner is not turn.owner and turn.lock.store == ANY_STORE
    ):
        holder = None  # we cannot know what it has asked on this store
    run.wait = wait = Wait(run.request, holder.asked.copy() if holder else None, timeout)
    while True:
        if wait.should_look(time.monotonic() - began):
            history = run.new_history((yield from io.get(inner, at(config, None))))
            yield from read_back(inner, config, history)
            wait.look(history, time.monotonic() - began)
        patience = began + timeout + GRACE - time.monotonic()
        if wait.repeat or (wait.may_try and (yield from turn.take_or_do_without(patience))):
            return
        if (pause := wait.pause(time.monotonic() - began)) is None:
            raise ThreadBusyError(run.thread_id, timeout)
        yield from io.sleep(pause)


def _read_subgraphs(
    inner: io.Saver, config: RunnableConfig, history: History, nodes: Mapping[str, Node]
) -> io.Steps[None]:
    keys = {k: v for k, v in config[CONF].items() if k not in _PLACE}
    yield from io.scan(inner, {"configurable": keys}, history.add_subgraph)
    if history.subgraphs or not history.head:
        return
    # Valkey's saver lists the top level alone, so look where the step's tasks would have put them.
    steps = [PausedStep(history.head, history.step, nodes)]
    while steps:
        for saved in (yield from subgraphs_of(inner, config, steps.pop())).values():
            history.add_subgraph(saved)
            steps.append(PausedStep(saved, Step(saved.pending_writes), {}))


def subgraphs_of(
    inner: io.Saver, config: RunnableConfig, paused: PausedStep
) -> io.Steps[dict[str, CheckpointTuple]]:
    """The last checkpoint of each subgraph that a task of the step has begun, by that task."""
    found: dict[str, CheckpointTuple] = {}
    for task, ns in paused.subgraph_places():
        keys = {**config[CONF], "checkpoint_ns": ns, "checkpoint_id": None}
        saved = None if task in found else (yield from io.get(inner, {"configurable": keys}))
        if saved and paused.is_below(saved):
            found[task] = saved
    return found


def read_back(inner: io.Saver, config: RunnableConfig, history: History) -> io.Steps[None]:
    while parent := history.wanted():
        history.add((yield from io.get(inner, at(config, parent[CONF]["checkpoint_id"]))))


def at(config: RunnableConfig, checkpoint_id: str | None) -> RunnableConfig:
    """The run's config, whose other keys a saver may need, at another checkpoint or the last."""
    return {**config, "configurable": {**config[CONF], "checkpoint_id": checkpoint_id}}
