"""Whether an edit changes where the graph goes.

Unwrapped, `update_state` runs the last node's routers on the new state. Apps rely on that: they set
`withdrawn=True`, the router returns END, and the waiting payment is gone. So before we keep a
pause, we ask those routers in a dry run, and compare their tasks with the paused ones.

A router's result may differ for a reason other than the edit, such as a `goto` that its node also
returned. So after a difference we ask again, with the state from before the edit.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple

from .. import _names as lg
from .. import _ops as ops
from .._format.digest import same
from .._format.records import MARK
from .._format.step import ScheduledTask, scheduled
from .._langgraph import graphs
from .._langgraph.intercept import UpdateStateCall
from .._store.reads import read_existing
from .._store.store import Store


class Routing(NamedTuple):
    verdict: Literal[
        "no router",
        "same",  # the routers give the paused tasks
        "other inputs",  # the same nodes, but a Send differs
        "other nodes",
        "unclear",  # the paused tasks are in doubt, and no one result could replace them
    ]
    checkpoint: Checkpoint | None = None
    """With other inputs or nodes: what LangGraph's own edit would store."""


def ask_routers(
    store: Store,
    call: UpdateStateCall,
    saved: CheckpointTuple,
    edited: Checkpoint,
    untracked_values: Mapping[str, Any],
) -> ops.Op[Routing]:
    """`edited` is the checkpoint of `saved` with the new values."""
    last_nodes = graphs.last_run_nodes(saved.checkpoint, call.nodes)
    with_router = list(filter(call.has_router, last_nodes))
    if not with_router:
        return Routing("no router")
    ignored = {MARK, *graphs.untracked_keys(call.channels)}

    def routed(checkpoint: Checkpoint) -> ops.Op[list[Checkpoint]]:
        head = saved._replace(checkpoint={**checkpoint, "id": saved.checkpoint["id"]})
        results = []
        for node in with_router:
            results.append((yield from call.dry_run_as(node, store, head, untracked_values)))
        return [result.checkpoint for result in results]

    paused = _tasks([saved.checkpoint], ignored)
    try:
        after = yield from routed(edited)
        new = _tasks(after, ignored)
        if same(new, paused):
            return Routing("same")
        # Loaded again, because a reducer may have changed a value in place.
        before = yield from routed((yield from read_existing(store, saved.config)).checkpoint)
    except Exception:  # for instance, the router needs an untracked value
        return Routing("no router")
    has_same_nodes = [name for name, _ in new] == [name for name, _ in paused]
    if not same(new, _tasks(before, ignored)):
        if len(last_nodes) > 1:
            return Routing("unclear")
        return Routing("other inputs" if has_same_nodes else "other nodes", after[0])
    if has_same_nodes:
        return Routing("same")
    is_only_cause = len(last_nodes) == 1 and _led_to_step(saved.checkpoint, call, last_nodes[0])
    return Routing("unclear" if is_only_cause else "no router")


def _tasks(checkpoints: Sequence[Checkpoint], ignored: set[str]) -> list[tuple[str, Any]]:
    def input_of(task: ScheduledTask) -> Any:
        if not isinstance(task.arg, dict):
            return task.arg
        return {key: value for key, value in task.arg.items() if key not in ignored}

    return [(task.name, input_of(task)) for each in checkpoints for task in scheduled(each, ())]


def _led_to_step(checkpoint: Checkpoint, call: UpdateStateCall, node: str) -> bool:
    """False if Sends have run since the node, which a checkpoint does not show otherwise.

    The end of a step empties the triggers of its nodes and fills those of the next, under one
    version.
    """
    versions = checkpoint["channel_versions"]
    emptied = {versions.get(channel) for channel in call.nodes[node].triggers}
    tasks = scheduled(checkpoint, ())
    filled = (lg.TASKS if task.path[0] == lg.PUSH else task.path[1] for task in tasks)
    return any(versions.get(channel) in emptied for channel in filled)
