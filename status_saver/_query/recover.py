"""Continuing a thread whose worker died, and no other thread.

In the store, a crashed run, a live run and a breakpoint can all look alike. The lock rules out a
live run. A `Breakpoint` record, or failing that the graph's own settings, rules out a breakpoint.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .. import _ops as ops
from .._format.marks import GRAPH
from .._format.pending_writes import PendingWrites
from .._format.status import Position, ThreadStatus, thread_status
from .._format.step import Step
from .._langgraph.graphs import fingerprint
from .._locks.base import Need
from .._locks.lease import LOCK_REPLY_TIMEOUT, LockLease, Locks
from .._locks.locked_work import Handover
from .._names import CONF
from .._resume.reviews import newest
from .._resume.unfinished import only_model_call_is_left
from .._store.reads import find_unfinished_answer, head_config, read_existing
from .._store.store import Store, locks_of

logger = logging.getLogger("status_saver")

Graph = Pregel[Any, Any, Any, Any]

_OTHER_STORE = "recover was given a graph whose checkpointer is on another store."
_ANOTHER_GRAPH = (
    "Thread %r is left: a graph with another name, other nodes or other tools was running it. If "
    "this is a later version of that graph, pass any_graph=True."
)
_NO_LOCK = (
    "recover cannot tell a dead worker from a live one, because no lock keeps other workers out of "
    "this store. Pass lock=PostgresLock(uri), or a lock of your own, to every worker."
)


def recover(
    store: Store,
    graph: Graph,
    thread: str | RunnableConfig,
    kwargs: Mapping[str, Any],
    *,
    any_graph: bool,
) -> ops.Op[bool]:
    saver = getattr(graph, "checkpointer", None)
    if not isinstance(saver, BaseCheckpointSaver) or type(saver) is type(store.saver):
        raise TypeError("recover takes a graph that was compiled with this StatusSaver.")
    head = head_config(thread)
    lease = yield from _new_lease(store.locks, locks_of(saver), head)
    if not (yield from _status_if_stopped(store, head)):
        return False  # checked before taking the lock, so that a sweep does not hold up live runs

    held = Handover(lease)
    try:
        if not (yield from lease.take(LOCK_REPLY_TIMEOUT)):
            return False
        if not lease.lock.keeps_all_out:  # some locks show that only once they have been tried
            raise ValueError(_NO_LOCK)
        status = yield from _status_if_stopped(store, head)
        if not status or not (yield from _may_continue(store, graph, head, status, kwargs)):
            return False
        saved = yield from read_existing(store, head)
        answered = yield from find_unfinished_answer(store, head, saved)
        if (yield from _was_stopped_on_purpose(graph, head, saved, answered)):
            return False
        if not any_graph and _was_run_by_another(graph, saved, answered):
            logger.warning(_ANOTHER_GRAPH, status.thread_id)
            return False
        given: RunnableConfig = thread if isinstance(thread, Mapping) else {}
        metadata = {**status.metadata, **(given.get("metadata") or {})}
        keys = {**status.config[CONF], **head[CONF]}
        config = held.config({**given, "configurable": keys, "metadata": metadata})
        yield from ops.call(
            lambda: graph.invoke(None, config, **kwargs),
            lambda: graph.ainvoke(None, config, **kwargs),
        )
        return True
    finally:
        yield from held.release_unless_taken()


def _new_lease(
    locks: Locks | None, graphs_locks: Locks | None, head: RunnableConfig
) -> ops.Op[LockLease]:
    if locks is None:
        raise ValueError(_NO_LOCK)
    lease = yield from locks.lease(head, Need())
    if not lease.lock.keeps_all_out:
        raise ValueError(_NO_LOCK)
    if graphs_locks and (yield from locks.is_on_another_store_than(graphs_locks)):
        raise ValueError(_OTHER_STORE)
    return lease


def _status_if_stopped(store: Store, head: RunnableConfig) -> ops.Op[ThreadStatus | None]:
    """The thread's status, if it has work left and no run has recorded a reason for stopping."""
    saved = yield from read_existing(store, head)
    status = thread_status(saved)
    hit_recursion_limit = Step(saved).out_of_steps
    return status if status.reason == "unknown" and not hit_recursion_limit else None


def _may_continue(
    store: Store,
    graph: Graph,
    head: RunnableConfig,
    status: ThreadStatus,
    kwargs: Mapping[str, Any],
) -> ops.Op[bool]:
    state = yield from ops.call(
        lambda: graph.get_state(head, subgraphs=True),
        lambda: graph.aget_state(head, subgraphs=True),
    )
    if state.config[CONF].get("checkpoint_id") != Position.of(status.cursor).checkpoint_id:
        again = yield from _status_if_stopped(store, head)
        if again and again.cursor == status.cursor:
            raise ValueError(_OTHER_STORE)
        return False  # an edit, which need not wait for the lock, has just moved the thread on
    if missing := sorted({*status.next} - {START, *graph.nodes}):
        logger.warning("Thread %r is left: this graph has no %s.", status.thread_id, missing)
        return False
    return not (yield from _is_at_breakpoint(store, graph, state, kwargs))


def _was_stopped_on_purpose(
    graph: Graph, head: RunnableConfig, saved: CheckpointTuple, answered: CheckpointTuple | None
) -> ops.Op[bool]:
    """A server that shuts down cancels its runs too, so approved work is finished all the same."""
    step = Step(saved)
    if step.retrying or not step.was_stopped:
        return False
    if answered is None:
        return True
    values = (yield from ops.call(graph.get_state, graph.aget_state, head)).values
    messages = values.get("messages") if isinstance(values, Mapping) else None
    return only_model_call_is_left(saved, answered.checkpoint, messages)


def _was_run_by_another(
    graph: Graph, saved: CheckpointTuple, answered: CheckpointTuple | None
) -> bool:
    """An answer counts first, because a later version of the graph may have taken it."""
    answer = newest(PendingWrites(answered.pending_writes if answered else None).answers.values())
    ran_it = (answer and answer.graph) or saved.metadata.get(GRAPH)
    if ran_it is None:
        have_run = (node for node in saved.checkpoint["versions_seen"] if not node.startswith("__"))
        return not all(node in graph.nodes for node in have_run)
    return ran_it != fingerprint(graph.get_name(), graph.nodes)


def _is_at_breakpoint(
    store: Store, graph: Graph, state: StateSnapshot, kwargs: Mapping[str, Any]
) -> ops.Op[bool]:
    """Whether the graph would have stopped here, had the worker lived to record the breakpoint."""
    saved = yield from store.get(state.config)
    if saved and not Step(saved).output:  # no task of the step has ended
        parent = (yield from store.get(saved.parent_config)) if saved.parent_config else None
        before = (graph.interrupt_before_nodes, kwargs.get("interrupt_before"))
        after = (graph.interrupt_after_nodes, kwargs.get("interrupt_after"))
        if _names_any(before, state.next) or _names_any(after, _may_have_run_last(saved, parent)):
            return True
    subgraphs = dict(graph.get_subgraphs())
    for task in state.tasks:
        subgraph = subgraphs.get(task.name)
        if not (isinstance(subgraph, Pregel) and isinstance(task.state, StateSnapshot)):
            continue
        if task.state.next and (yield from _is_at_breakpoint(store, subgraph, task.state, {})):
            return True
    return False


def _may_have_run_last(saved: CheckpointTuple, parent: CheckpointTuple | None) -> list[str]:
    """The nodes of the previous step. If that step was not stored, every node that has ever run."""
    if parent and (step := Step(parent)).number == saved.metadata.get("step"):
        return step.next_nodes
    return [node for node in saved.checkpoint["versions_seen"] if not node.startswith("__")]


def _names_any(settings: Iterable[Any], nodes: Iterable[str]) -> bool:
    """Whether an `interrupt_before` or `interrupt_after` setting covers any of these nodes."""
    names = set(nodes) - {START}
    return bool(names) and any(s == "*" or not names.isdisjoint(s or ()) for s in settings)
