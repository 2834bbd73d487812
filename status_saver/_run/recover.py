"""Going on with a thread whose worker died."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .. import _io as io
from .._core.cursor import Position
from .._core.step import Step
from .._core.threads import ThreadStatus, may_have_run_last
from .._langgraph.names import CONF, CONFIG_KEY_TURN
from .._locks.choose import Locks
from .._locks.turns import GRACE
from .._search.status import head_config, status_of

logger = logging.getLogger("status_saver")

Graph = Pregel[Any, Any, Any, Any]
_OTHER_STORE = "recover was given a graph whose checkpointer is on another store."
_NO_LOCK = (
    "recover cannot tell a dead worker from a live one, as no lock keeps other workers out of this "
    "store. Pass lock=PostgresLock(uri), or a lock of your own, to each."
)


def recover(
    inner: io.Saver,
    locks: Locks | None,
    graph: Graph,
    thread: str | RunnableConfig,
    kwargs: Mapping[str, Any],
) -> io.Steps[bool]:
    saver = getattr(graph, "checkpointer", None)
    if not isinstance(saver, BaseCheckpointSaver) or type(saver) is type(inner):
        raise TypeError("recover takes a graph that was compiled with this StatusSaver.")
    head, is_async = head_config(thread), (yield from io.is_async())
    thread_id = head[CONF]["thread_id"]
    turn = (yield from locks.turn(thread_id, is_async=is_async, resumes=True)) if locks else None
    if turn is None or not turn.lock.keeps_all_out:
        raise ValueError(_NO_LOCK)
    theirs = getattr(saver, "_locks", None)
    if locks and theirs and (yield from locks.is_on_another_store_than(theirs)):
        raise ValueError(_OTHER_STORE)
    if not (yield from _if_stopped(inner, head)):
        return False  # and a sweep has kept nobody from the lock
    try:
        if not (yield from turn.take(GRACE)):
            return False
        if not turn.lock.keeps_all_out:  # a lock file shows that only once it is tried
            raise ValueError(_NO_LOCK)
        status = yield from _if_stopped(inner, head)
        if not status or not (yield from _may_go_on(inner, graph, head, status, kwargs)):
            return False
        given: RunnableConfig = thread if isinstance(thread, Mapping) else {}
        config: RunnableConfig = {
            **given,
            "configurable": {**head[CONF], CONFIG_KEY_TURN: [turn]},
            "metadata": {**status.metadata, **(given.get("metadata") or {})},
        }
        yield from io.call(
            lambda: graph.invoke(None, config, **kwargs),
            lambda: graph.ainvoke(None, config, **kwargs),
        )
        return True
    finally:
        if not turn.is_lent:
            yield from io.call(turn.release, turn.arelease)


def _if_stopped(inner: io.Saver, head: RunnableConfig) -> io.Steps[ThreadStatus | None]:
    """Its status, if work is left that no run left on purpose."""
    saved = yield from io.get(inner, head)
    status = status_of(saved, head)
    ran_away = saved and Step(saved.pending_writes).out_of_steps
    return status if status.reason == "unknown" and not ran_away else None


def _may_go_on(
    inner: io.Saver,
    graph: Graph,
    head: RunnableConfig,
    status: ThreadStatus,
    kwargs: Mapping[str, Any],
) -> io.Steps[bool]:
    state = yield from io.call(
        lambda: graph.get_state(head, subgraphs=True),
        lambda: graph.aget_state(head, subgraphs=True),
    )
    if state.config[CONF].get("checkpoint_id") != Position.of(status.cursor).checkpoint_id:
        ours = yield from _if_stopped(inner, head)
        if ours and ours.cursor == status.cursor:
            raise ValueError(_OTHER_STORE)
        return False  # new input, which does not wait for the lock, has just moved the thread on
    if missing := sorted({*status.next} - {START, *graph.nodes}):
        logger.warning("Thread %r is left: this graph has no %s.", status.thread_id, missing)
        return False
    return not (yield from _at_breakpoint(inner, graph, state, kwargs))


def _at_breakpoint(
    inner: io.Saver, graph: Graph, state: StateSnapshot, kwargs: Mapping[str, Any]
) -> io.Steps[bool]:
    """Whether the graph would have stopped here, though the worker died before it could say so."""
    saved = yield from io.get(inner, state.config)
    if saved and not Step(saved.pending_writes).output:  # no task of the step has got anywhere
        parent = (yield from io.get(inner, saved.parent_config)) if saved.parent_config else None
        ran = may_have_run_last(saved, parent)
        for nodes, names in (
            (graph.interrupt_before_nodes, state.next),
            (kwargs.get("interrupt_before"), state.next),
            (graph.interrupt_after_nodes, ran),
            (kwargs.get("interrupt_after"), ran),
        ):
            if any(nodes == "*" or name in (nodes or ()) for name in names if name != START):
                return True
    subgraphs = dict(graph.get_subgraphs())
    for task in state.tasks:
        below, subgraph = task.state, subgraphs.get(task.name)
        if not (isinstance(subgraph, Pregel) and isinstance(below, StateSnapshot) and below.next):
            continue
        if (yield from _at_breakpoint(inner, subgraph, below, {})):
            return True
    return False
