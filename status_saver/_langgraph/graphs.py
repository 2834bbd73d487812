"""What a compiled graph's channels and nodes say, for a loop and for an edit alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from langgraph.channels import LastValue, UntrackedValue
from langgraph.checkpoint.base import Checkpoint

from .._core.edits import Node
from . import names as lg

if TYPE_CHECKING:
    from langgraph.pregel._read import PregelNode

Channels = Mapping[str, object]


def untracked_keys(channels: Channels) -> tuple[str, ...]:
    return tuple([key for key, channel in channels.items() if isinstance(channel, UntrackedValue)])


def overwriting_keys(channels: Channels) -> list[str]:
    """Those without a reducer."""
    return [key for key, channel in channels.items() if isinstance(channel, LastValue)]


def delta_keys(channels: Channels) -> list[str]:
    return [key for key, channel in channels.items() if hasattr(channel, "snapshot_frequency")]


def snapshots_due(channels: Channels) -> dict[str, Any]:
    """Metadata after which the next checkpoint holds each DeltaChannel whole."""
    due = dict.fromkeys(delta_keys(channels), (1 << 60, 0))
    return {lg.DELTA_COUNTERS: due} if due else {}


def untracked_below(nodes: Mapping[str, PregelNode]) -> Iterator[str]:
    for node in nodes.values():
        for graph in node.subgraphs:
            yield from untracked_keys(getattr(graph, "channels", {}))
            yield from untracked_below(getattr(graph, "nodes", {}))


def node_facts(nodes: Mapping[str, PregelNode]) -> dict[str, Node]:
    def subgraph_keys(node: PregelNode) -> list[str]:
        return [key for graph in node.subgraphs for key in getattr(graph, "channels", ())]

    return {name: Node(node.triggers, subgraph_keys(node)) for name, node in nodes.items()}


def follow_defer(checkpoint: Checkpoint, channels: Channels) -> None:
    """A join is stored in another shape if its node is deferred, which a deploy may change."""
    values = checkpoint["channel_values"]
    for key, value in values.items():
        if key.startswith(lg.JOIN_PREFIX) and (channel := channels.get(key)):
            deferred = hasattr(channel, "finished")
            if deferred and isinstance(value, set):
                values[key] = value, value == getattr(channel, "names", None)
            elif not deferred and isinstance(value, list | tuple) and isinstance(value[0], set):
                values[key] = value[0]
