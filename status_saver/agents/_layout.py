"""Where an agent's graph keeps its messages, and where it goes back to its model."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph

from .._langgraph import agents
from .._resume.unfinished import calls_the_model

Agent = CompiledStateGraph[Any, Any, Any, Any]


def messages_key(agent: Agent) -> str:
    return next(map(agents.messages_key, _tool_nodes(agent).values()), "messages")


def stops_before_model(agent: Agent) -> set[str]:
    """The nodes before which a run must stop, if it is to run tools and call no model."""
    first = {end for start, end in agent.builder.edges if start == START}
    return model_nodes(agent) | first.intersection(agent.nodes).difference(_tool_nodes(agent))


def model_nodes(agent: Agent) -> set[str]:
    """The model's node, and the nodes that run with it each time.

    A hand-built graph may give its model any name. That node is on the way from the start to the
    tools, and the tools lead back to it.
    """
    builder = agent.builder
    tools = _tool_nodes(agent)
    routes = [
        (node, end)
        for node, branches in builder.branches.items()
        for branch in branches.values()
        for end in (branch.ends or {}).values()
    ]
    before_tools = _reached_from([START], builder.edges, not_past=tools)
    after_tools = _reached_from(tools, [*builder.edges, *routes], not_past=())
    found = {*filter(calls_the_model, agent.nodes), *(before_tools & after_tools)}
    return found.intersection(agent.nodes).difference(tools)


def _tool_nodes(agent: Agent) -> dict[str, agents.Node]:
    found = ((name, agents.tool_node_in(node.bound)) for name, node in agent.nodes.items())
    return {name: node for name, node in found if node}


def _reached_from(
    starts: Iterable[str], edges: Collection[tuple[str, str]], not_past: Collection[str]
) -> set[str]:
    reached: set[str] = set()
    frontier = set(starts)
    while frontier:
        ends = {end for start, end in edges if start in frontier and start not in not_past}
        frontier = ends - reached
        reached |= ends
    return reached
