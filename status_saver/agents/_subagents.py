"""What subagents have done for tool calls that are closed before they return."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.marks import cancelled_checkpoint_id
from .._format.step import Step
from .._names import CONF, task_ids_in
from .._store.reads import config_at, scan_thread
from .._store.store import Store


def results_by_call(
    store: Store, config: RunnableConfig, latest: CheckpointTuple
) -> ops.Op[dict[str | None, list[ToolMessage]]]:
    """The tool results in the subgraphs of a cancelled step, by the id of the call above them.

    The key is None where all calls share one task, as in a plain `ToolNode`.
    """
    cancelled_id = cancelled_checkpoint_id(latest)
    step = (yield from store.get(config_at(config, cancelled_id))) if cancelled_id else None
    if step is None:
        return {}
    tasks = Step(step).tasks
    found: defaultdict[str | None, dict[object, ToolMessage]] = defaultdict(dict)

    def collect(saved: CheckpointTuple) -> None:
        ns = saved.config[CONF]["checkpoint_ns"]
        if task := next((tasks[id] for id in task_ids_in(ns) if id in tasks), None):
            for result in _results_in(saved):
                found[_call_id(task.arg)][ns, result.tool_call_id] = result

    yield from scan_thread(store, config, collect)
    return {id: list(results.values()) for id, results in found.items()}


def _results_in(saved: CheckpointTuple) -> Iterator[ToolMessage]:
    """The writes count too, because a checkpoint lacks the value of a `DeltaChannel`."""
    written = (value for _, _, value in saved.pending_writes or ())
    for value in (*saved.checkpoint["channel_values"].values(), *written):
        items = value if isinstance(value, list) else [value]
        yield from (item for item in items if isinstance(item, ToolMessage))


def _call_id(send_arg: Any) -> str | None:
    match send_arg:
        case [{"id": str(id)}] | {"tool_call": {"id": str(id)}}:
            return id
    return None
