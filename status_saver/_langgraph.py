"""LangGraph's private vocabulary, and the check that the installed release still speaks it.

This module spells the names; only `_engine` touches the objects that carry them.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, Final

from xxhash import xxh3_128_hexdigest  # LangGraph requires it

# Channels and ids as they stand in the store.
ERROR = "__error__"
ERROR_SOURCE_NODE = "__error_source_node__"  # from 1.2: an error handler took the task over
INTERRUPT = "__interrupt__"
RESUME = "__resume__"
NO_WRITES = "__no_writes__"
RETURN = "__return__"
TASKS = "__pregel_tasks"
NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"
PUSH = "__pregel_push"
PULL = "__pregel_pull"
HANDLER = "node_error_handler"  # in the path of an error handler's task
BRANCH_PREFIX = "branch:to:"
JOIN_PREFIX = "join:"

CONTROL = frozenset({ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME})
# A task has one row for each of these. Only a batch of nothing else replaces it on every saver.
REPLACEABLE = frozenset({ERROR, INTERRUPT, RESUME})

# Keys of config["configurable"].
CONF: Final = "configurable"
CONFIG_KEY_RESUME_MAP = "__pregel_resume_map"
CONFIG_KEY_RUNTIME = "__pregel_runtime"
CONFIG_KEY_SCRATCHPAD = "__pregel_scratchpad"
CONFIG_KEY_SEND = "__pregel_send"
CONFIG_KEY_TASK_ID = "__pregel_task_id"
CONFIG_KEY_STRICT_RESUME = "__pregel_strict_resume"  # from 1.2.20
# Ours. LangGraph hands it down to subgraphs, and the prefix keeps it out of streams and metadata.
CONFIG_KEY_RUN = "__pregel_status_saver"

# A saver is not told who calls it, so the engine looks for these on the call stack.
PREGEL_PACKAGE = "langgraph.pregel."
LOOP_MODULE = "langgraph.pregel._loop"
GRAPH_MODULE = "langgraph.pregel.main"
RUN_FRAMES = frozenset({"__enter__", "__aenter__"})
STATE_FRAMES = frozenset({"get_state", "aget_state", "get_state_history", "aget_state_history"})
UPDATE_FRAMES = frozenset({"perform_superstep", "aperform_superstep"})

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
        if _resolve(f"langgraph._internal._constants:{name}") != globals()[name]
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


def is_question_id(key: object) -> bool:
    """Whether `key` has the form of the ids that `interrupt()` makes."""
    return isinstance(key, str) and re.fullmatch("[0-9a-f]{32}", key) is not None


def question_id(task_ns: str, slot: int) -> str:
    """The id of a task's question number `slot`. Before 1.2.20 all have the id of number 0."""
    return xxh3_128_hexdigest((f"{task_ns}|{slot}" if slot else task_ns).encode())


def task_id(checkpoint_id: str, step: int, node: str, *path: str) -> str:
    """The id that a top-level graph gives a task, which the store holds without its name."""
    parts = "".join((node, str(step), node, *path))
    h = xxh3_128_hexdigest(bytes.fromhex(checkpoint_id.replace("-", "")) + parts.encode())
    return f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


def task_ids_in(task_ns: str) -> list[str]:
    """The ids in a namespace such as `team:ID|gate:ID`, outermost first."""
    return [part.rpartition(":")[2] for part in task_ns.split("|") if ":" in part]
