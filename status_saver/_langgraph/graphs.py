"""What a compiled graph's channels and nodes show, for a running loop and for an edit alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from langgraph.channels import LastValue, UntrackedValue
from langgraph.checkpoint.base import Checkpoint

from .. import _names as lg
from .._store.paused_step import NodeFacts

if TYPE_CHECKING:
    from langgraph.pregel._read import PregelNode

Channels = Mapping[str, object]


def untracked_keys(channels: Channels) -> tuple[str, ...]:
    return tuple([key for key, channel in channels.items() if isinstance(channel, UntrackedValue)])


def keys_without_reducer(channels: Channels) -> list[str]:
    return [key for key, channel in channels.items() if isinstance(channel, LastValue)]


def delta_keys(channels: Channels) -> list[str]:
    """The keys that are a `DeltaChannel`, a class that exists only from LangGraph 1.2."""
    return [key for key, channel in channels.items() if hasattr(channel, "snapshot_frequency")]


def metadata_forcing_snapshots(channels: Channels) -> dict[str, Any]:
    """Metadata that makes every DeltaChannel overdue, so the next checkpoint holds its value."""
    counters = dict.fromkeys(delta_keys(channels), (1 << 60, 0))
    return {lg.DELTA_COUNTERS: counters} if counters else {}


def untracked_below(nodes: Mapping[str, PregelNode]) -> Iterator[str]:
    """The untracked keys of the subgraphs in these nodes, at any depth."""
    for node in nodes.values():
        for graph in node.subgraphs:
            yield from untracked_keys(getattr(graph, "channels", {}))
            yield from untracked_below(getattr(graph, "nodes", {}))


def node_facts(nodes: Mapping[str, PregelNode]) -> dict[str, NodeFacts]:
    facts = {}
    for name, node in nodes.items():
        subgraph_keys = [key for graph in node.subgraphs for key in getattr(graph, "channels", ())]
        facts[name] = NodeFacts(node.triggers, subgraph_keys)
    return facts


def convert_joins(checkpoint: Checkpoint, channels: Channels) -> None:
    """Bring stored joins into the shape that the deployed graph expects.

    A join stores the set of nodes that have run. If its target has `defer=True`, it stores that set
    and a flag. LangGraph crashes on the wrong shape after a deploy has changed `defer`.
    """
    values = checkpoint["channel_values"]
    for key, value in values.items():
        channel = channels.get(key) if key.startswith(lg.JOIN_PREFIX) else None
        if not channel:
            continue
        is_deferred = hasattr(channel, "finished")
        if is_deferred and isinstance(value, set):
            values[key] = (value, value == getattr(channel, "names", None))
        elif not is_deferred and isinstance(value, list | tuple) and isinstance(value[0], set):
            values[key] = value[0]


def is_tool_node(node: object) -> bool:
    """By name, because importing `langgraph.prebuilt` is slow, and fails on some 1.0 installs."""
    return any(base.__name__ == "ToolNode" for base in type(node).__mro__)


def tool_node_messages_key(node: object) -> str:
    """The state key from which a `ToolNode` reads. The attribute was public in 1.0.0."""
    return str(getattr(node, "_messages_key", None) or getattr(node, "messages_key", "messages"))
