"""Plain facts about a loop, and the one flag of it that we set."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue, UntrackedValue
from langgraph.types import Command

from .. import _langgraph as lg
from .._rules.delivery import Lineage
from .._rules.values import same


class Task(NamedTuple):
    name: str
    send: int | None  # the index of its Send


def next_tasks(loop: Any, updated_channels: set[str] | None) -> dict[str, Task]:
    """The tasks of the loop's first step, by id, without preparing them to run."""
    tasks = importlib.import_module("langgraph.pregel._algo").prepare_next_tasks(
        loop.checkpoint,
        [],
        loop.nodes,
        loop.channels,
        loop.managed,
        loop.config,
        loop.step,
        loop.stop,
        for_execution=False,
        trigger_to_nodes=loop.trigger_to_nodes,
        updated_channels=updated_channels,
    )
    return {
        id: Task(t.name, t.path[1] if t.path[0] == lg.PUSH else None) for id, t in tasks.items()
    }


def updates(input: Any) -> dict[str, Any]:
    return dict(input._update_as_tuples()) if isinstance(input, Command) and input.update else {}


def has_effect(loop: Any) -> bool:
    """Whether the loop's Command would change the thread even without its answer."""

    def changes(channel: Any, value: Any) -> bool:
        if channel is None or isinstance(channel, UntrackedValue):
            return False
        known = isinstance(channel, LastValue) and channel.is_available()
        return not (known and same(channel.get(), value))

    update = updates(loop.input).items()
    return bool(loop.input.goto) or any(changes(loop.channels.get(k), v) for k, v in update)


def pinned_inside(loop: Any) -> bool:
    """Whether a top-level run was given the config of a subgraph's checkpoint."""
    return any(loop.config[lg.CONF].get("checkpoint_map") or ())


def is_replaying(loop: Any) -> bool:
    """Whether the loop will run the finished tasks of its first step again."""
    return not loop.skip_done_tasks if hasattr(loop, "skip_done_tasks") else bool(loop.is_replaying)


def keep_finished_tasks(loop: Any) -> None:
    """Until 1.2.16, any config with a `checkpoint_id` key means a replay, even a subgraph's."""
    if hasattr(loop, "skip_done_tasks"):
        loop.skip_done_tasks = True
    else:
        loop.is_replaying = False


def write_config(loop: Any) -> RunnableConfig:
    """The config under which the loop stores the writes of its current step."""
    keys = {
        **loop.checkpoint_config[lg.CONF],
        "checkpoint_ns": loop.config[lg.CONF].get("checkpoint_ns", ""),
        "checkpoint_id": loop.checkpoint["id"],
    }
    config: RunnableConfig = {**loop.checkpoint_config, lg.CONF: keys}  # type: ignore[typeddict-item]
    return config


def lineage(above: Lineage, config: RunnableConfig) -> Lineage:
    """The lineage of the task that `config` belongs to, given that of its graph."""
    # Its `checkpoint_ns` would do, but `checkpointer=True` takes the ids out of that.
    ns = config.get("metadata", {}).get("langgraph_checkpoint_ns", "")
    return tuple(dict.fromkeys((*above, *lg.task_ids_in(ns))))
