"""Small graphs and nodes."""

import importlib.metadata
import inspect
import itertools
import operator
import os
import re
import time
from typing import Annotated, Any

import pytest
from langgraph import channels
from langgraph.channels import UntrackedValue
from langgraph.graph import START, StateGraph
from langgraph.types import Send, interrupt
from typing_extensions import TypedDict

RELEASE = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("langgraph"))[:3]))
NUMBERED_IDS = RELEASE >= (1, 2, 20)  # each question of a task has an id of its own
STRIPS = RELEASE >= (1, 0, 2)  # LangGraph leaves untracked values out of Sends and writes
TYPED_ANSWERS = "response_schema" in inspect.signature(interrupt).parameters
STRICT_MSGPACK = os.environ.get("LANGGRAPH_STRICT_MSGPACK") == "true"
UNKNOWN_ID = "ab" * 16


def config(thread_id="t", **keys):
    return {"configurable": {"thread_id": thread_id, **keys}}


class Boom(ConnectionError):
    pass


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    amount: Any


class WithDb(TypedDict, total=False):
    log: Annotated[list, operator.add]
    item: Any
    db: Annotated[Any, UntrackedValue]


def delta_state(**options):
    """As `State`, but the store builds its log from the writes of earlier checkpoints."""
    if not hasattr(channels, "DeltaChannel"):
        pytest.skip("DeltaChannel came with LangGraph 1.2")
    log = channels.DeltaChannel(lambda old, new: list(itertools.chain(old, *new)), **options)
    return TypedDict("Delta", {"log": Annotated[list, log], "amount": Any}, total=False)


def ask(*questions):
    """A node that puts its questions in order, and logs `question=answer`."""
    return lambda state: {"log": [f"{q}={interrupt(q)}" for q in questions]}


def say(word):
    return lambda state: {"log": [word]}


def fails(times=1):
    """A node, or a line in one, that raises on its first calls."""
    left = [times]

    def blip(state=None):
        left[0] -= 1
        if left[0] >= 0:
            raise Boom

    return blip


def fails_last(times=1):
    """As `fails`, but it gives its siblings time to pause or finish first."""
    left = [times]

    def blip(state=None):
        left[0] -= 1
        if left[0] >= 0:
            time.sleep(0.2)
            raise Boom

    return blip


def chain(schema=State, /, **nodes):
    builder, previous = StateGraph(schema), START
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(previous, name)
        previous = name
    return builder


def fan(schema=State, /, **nodes):
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


def fan_out(work, db="first", items=(1,), arg=None):
    """`setup` opens `db`, and sends it to `work` with each item."""
    arg = arg or (lambda state, item: {"item": item, "db": state["db"]})
    builder = chain(WithDb, setup=lambda state: {"db": db}).add_node("work", work)
    return builder.add_conditional_edges(
        "setup", lambda state: [Send("work", arg(state, item)) for item in items], ["work"]
    )
