"""The I/O of a top-level run's first read: take the thread's lock, then read what the run needs."""

from __future__ import annotations

import time

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._core.history import History
from .._core.waiting import Wait
from .._errors import ThreadBusyError
from .._langgraph.names import CONF
from .._locks.turns import Turn, Turns
from .run import Run


def first_read(
    inner: io.Saver, config: RunnableConfig, run: Run, turns: Turns | None
) -> io.Steps[CheckpointTuple | None]:
    if turns:
        turn = yield from io.call(turns.turn, turns.aturn, run.thread_id)
        holder = turn.holder()
        if (yield from io.call(turn.take, turn.atake)) or (
            yield from _wait(inner, config, run, turn, turn.holder() or holder)
        ):
            run.took(turn)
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


_PLACE = ("checkpoint_id", "checkpoint_ns")


def _wait(
    inner: io.Saver, config: RunnableConfig, run: Run, turn: Turn, holder: Turn | None
) -> io.Steps[bool]:
    """Returns whether the lock was taken. If not, the run goes on without it, or to be refused."""
    if not run.request.resumes or (holder and run.is_called_by(holder)):
        return False
    timeout, began = run.options.lock_timeout, time.monotonic()
    run.wait = wait = Wait(run.request, holder.asked.copy() if holder else None, timeout)
    while True:
        if wait.should_look(time.monotonic() - began):
            head = yield from io.get(inner, _at(config, None))
            history = run.new_history(head)
            yield from _read_back(inner, config, history)
            wait.look(history, time.monotonic() - began)
        if wait.repeat:
            return False
        if wait.may_try and (yield from io.call(turn.take, turn.atake)):
            return True
        if (pause := wait.pause(time.monotonic() - began)) is None:
            raise ThreadBusyError(run.thread_id, timeout)
        yield from io.sleep(pause)


def _read_back(inner: io.Saver, config: RunnableConfig, history: History) -> io.Steps[None]:
    while parent := history.wanted():
        history.add((yield from io.get(inner, _at(config, parent[CONF]["checkpoint_id"]))))


def _at(config: RunnableConfig, checkpoint_id: str | None) -> RunnableConfig:
    """The run's config, whose other keys a saver may need, at another checkpoint or the last."""
    return {**config, "configurable": {**config[CONF], "checkpoint_id": checkpoint_id}}
