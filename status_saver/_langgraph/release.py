"""The check that the installed release still has the private names that we use."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from . import names as lg
from .names import GRAPH_MODULE, LOOP_MODULE, STATE_FRAMES, UPDATE_FRAMES

# What the engine uses, by where it is defined or used. `a|b` is a name that changed.
_USED = {
    # No public hook sees a run start, its tasks before they run, or its writes in order.
    f"{LOOP_MODULE}:PregelLoop": """
        _first put_writes output_writes tick _suppress_interrupt submit
        checkpointer_put_writes _checkpointer_put_after_previous
        input config cache manager nodes specs channels managed tasks step stop status durability
        is_nested trigger_to_nodes checkpoint checkpoint_config checkpoint_metadata
        checkpoint_pending_writes skip_done_tasks|is_replaying
    """,  # skip_done_tasks became is_replaying in 1.1
    f"{LOOP_MODULE}:SyncPregelLoop": "match_cached_writes",
    f"{LOOP_MODULE}:SyncPregelLoop.__enter__": "get_tuple _first stack",
    f"{LOOP_MODULE}:AsyncPregelLoop": "amatch_cached_writes",
    f"{LOOP_MODULE}:AsyncPregelLoop.__aenter__": "aget_tuple _first stack",
    "langgraph.pregel._executor:AsyncBackgroundExecutor": "tasks",  # writes that have not landed
    f"{GRAPH_MODULE}:Pregel": " ".join(STATE_FRAMES | UPDATE_FRAMES),
    f"{GRAPH_MODULE}:Pregel.stream": "match_cached_writes on_chain_error",
    f"{GRAPH_MODULE}:Pregel.astream": "amatch_cached_writes on_chain_error",
    # Which tasks a run will start, before it starts them.
    "langgraph.pregel._algo:prepare_next_tasks": "for_execution updated_channels",
    # Where an answer meets its question.
    "langgraph.types:interrupt": "value interrupt_counter resume get_null_resume",
    "langgraph.types:Command": "_update_as_tuples",
}
_CONSTANTS = """
    ERROR INTERRUPT RESUME NO_WRITES RETURN TASKS NULL_TASK_ID PUSH PULL CONFIG_KEY_RESUME_MAP
    CONFIG_KEY_RUNTIME CONFIG_KEY_SCRATCHPAD CONFIG_KEY_SEND CONFIG_KEY_TASK_ID
"""


@functools.cache
def check_release() -> None:
    """Raise if the installed LangGraph lacks a private name that the promises rest on."""
    moved = [
        f"{place.replace(':', '.')}: {name}"
        for place, names in _USED.items()
        for found in [set(_names_in(_resolve(place)))]
        for name in names.split()
        if found.isdisjoint(name.split("|"))
    ]
    moved += [
        f"langgraph._internal._constants: {name}"
        for name in _CONSTANTS.split()
        if _resolve(f"langgraph._internal._constants:{name}") != getattr(lg, name)
    ]
    if moved:
        raise unsupported(f"has moved private names that it uses ({'; '.join(moved)})")


def unsupported(why: str) -> RuntimeError:
    return RuntimeError(
        f"status_saver cannot keep its promises on langgraph "
        f"{importlib.metadata.version('langgraph')}, which {why}. Upgrade status_saver, or pin "
        f"langgraph to the release that you ran before."
    )


def _resolve(place: str) -> Any:
    module, path = place.split(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _names_in(thing: Any) -> Iterator[str]:
    """Every name that a class, function or code object defines or uses."""
    if isinstance(thing, CodeType):
        yield from (thing.co_name, *thing.co_names, *thing.co_varnames)
        for constant in thing.co_consts:
            if isinstance(constant, CodeType):
                yield from _names_in(constant)
    elif isinstance(thing, type):
        for name, member in vars(thing).items():
            yield name
            if not isinstance(member, type):
                yield from _names_in(member)
    elif callable(thing):
        yield from _names_in(getattr(inspect.unwrap(thing), "__code__", None))
