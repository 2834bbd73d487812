"""What a compiled graph's channels and nodes show, for a running loop and for an edit alike."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from langgraph.channels import LastValue, Topic, UntrackedValue
from langgraph.checkpoint.base import Checkpoint

from .. import _names as lg
from .._format.records import short_hash
from .._format.step import NodeFacts, StateKeys
from .agents import tool_names, tool_node_in

if TYPE_CHECKING:
    from langgraph.pregel._read import PregelNode

Channels = Mapping[str, object]


def untracked_keys(channels: Channels) -> tuple[str, ...]:
    return tuple([key for key, channel in channels.items() if isinstance(channel, UntrackedValue)])


def state_keys(graph: object) -> StateKeys:
    output = getattr(graph, "output_channels", ())
    return StateKeys(
        getattr(graph, "channels", {}).keys(), [output] if isinstance(output, str) else output
    )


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


def last_run_nodes(checkpoint: Checkpoint, nodes: Mapping[str, PregelNode]) -> list[str]:
    """The nodes that an edge has triggered most recently. `update_state` acts as one of these."""
    seen = [
        (version, name)
        for name, versions in checkpoint["versions_seen"].items()
        for channel, version in versions.items()
        if name in nodes and channel in nodes[name].triggers
    ]
    return sorted({name for version, name in seen if version == max(seen)[0]})


def convert_joins(checkpoint: Checkpoint, channels: Channels) -> None:
    """Bring stored joins into the shape that the deployed graph expects, and let them trigger.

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
        if (updated := checkpoint.get("updated_channels")) is not None and key not in updated:
            updated.append(key)  # unwrapped, a crash can leave a full join that triggers nothing


def keys_changed_in_place(channels: Channels) -> list[str]:
    """The joins and `Topic`s, which go on filling the very containers that a checkpoint holds."""
    return [
        key
        for key, channel in channels.items()
        if key.startswith(lg.JOIN_PREFIX) or (type(channel) is Topic and channel.accumulate)
    ]


def copy_containers(checkpoint: Checkpoint, keys: Iterable[str]) -> None:
    values = checkpoint["channel_values"]
    for key in keys:
        if key in values:
            value = values[key]
            is_deferred_join = isinstance(value, tuple)
            values[key] = tuple(map(copy.copy, value)) if is_deferred_join else copy.copy(value)


def fingerprint(name: str, nodes: Mapping[str, PregelNode]) -> str:
    """Tells one app's graph from another's, although all agents have nodes of the same names."""
    return short_hash(repr((name, _outline(nodes))))


def _outline(nodes: Mapping[str, PregelNode]) -> list[object]:
    outline: list[object] = []
    for name, node in sorted(nodes.items()):
        tool_node = tool_node_in(node.bound)
        subgraphs = [_outline(getattr(graph, "nodes", {})) for graph in node.subgraphs]
        outline.append((name, tool_names(tool_node) if tool_node else [], subgraphs))
    return outline
