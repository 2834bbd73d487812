"""How LangGraph spells its private channels, config keys and ids. This imports nothing of ours."""

from __future__ import annotations

import re
from typing import Final

from xxhash import xxh3_128_hexdigest  # LangGraph requires it

# Channels and ids, as they appear in the store.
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
HANDLER_PREFIX = "__error_handler__"  # followed by the name of the node that it handles
DEFAULT_HANDLER = "__default_error_handler__"
DELTA_COUNTERS = "counters_since_delta_snapshot"  # in a checkpoint's metadata, from 1.2
OVERWRITE = "__overwrite__"  # from 1.0.2
BRANCH_PREFIX = "branch:to:"
JOIN_PREFIX = "join:"

EDIT_SOURCES = ("update", "fork")  # the `source` in the metadata of a checkpoint that no step made

CONTROL = frozenset({ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME})
# A task has at most one write on each of these channels. A later write replaces the earlier one.
REPLACEABLE = frozenset({ERROR, INTERRUPT, RESUME})

# Keys of config["configurable"].
CONF: Final = "configurable"
CONFIG_KEY_CHECKPOINTER = "__pregel_checkpointer"
CONFIG_KEY_RESUME_MAP = "__pregel_resume_map"
CONFIG_KEY_RUNTIME = "__pregel_runtime"
CONFIG_KEY_SCRATCHPAD = "__pregel_scratchpad"
CONFIG_KEY_SEND = "__pregel_send"
CONFIG_KEY_TASK_ID = "__pregel_task_id"
CONFIG_KEY_STRICT_RESUME = "__pregel_strict_resume"  # from 1.2.20
# Our own keys. LangGraph passes them to subgraphs; the prefix keeps them out of stored metadata.
CONFIG_KEY_RUN = "__pregel_status_saver"
CONFIG_KEY_EDIT = "__pregel_status_saver_edit"
CONFIG_KEY_FOR_MESSAGE = "__pregel_status_saver_for_message"
CONFIG_KEY_LEASE = "__pregel_status_saver_lease"

# A saver is not told who calls it, so `_langgraph/caller.py` looks for these on the call stack.
PREGEL_PACKAGE = "langgraph.pregel."
LOOP_MODULE = "langgraph.pregel._loop"
GRAPH_MODULE = "langgraph.pregel.main"
REMOTE_MODULE = "langgraph.pregel.remote"
RUN_FRAMES = frozenset({"__enter__", "__aenter__"})
INVOKE_FRAMES = frozenset({"invoke", "ainvoke"})
STATE_FRAMES = frozenset({"get_state", "aget_state", "get_state_history", "aget_state_history"})
UPDATE_FRAMES = frozenset({"perform_superstep", "aperform_superstep"})

_QUESTION_ID = re.compile("[0-9a-f]{32}")


def is_question_id(key: object) -> bool:
    """Whether `key` has the form of the ids that `interrupt()` makes."""
    return isinstance(key, str) and _QUESTION_ID.fullmatch(key) is not None


def question_id(ns: str, position: int) -> str:
    """The id of a task's question at `position`. Before 1.2.20 all have the id of the first."""
    return xxh3_128_hexdigest((f"{ns}|{position}" if position else ns).encode())


def task_id(checkpoint_id: str, step: int, node: str, *path: str, ns: str = "") -> str:
    """The id that the graph at `ns` gives a task. The store has only this id, and not the node."""
    parts = "".join((_below(ns, node), str(step), node, *path))
    checkpoint_bytes = bytes.fromhex(checkpoint_id.replace("-", ""))
    return as_uuid(xxh3_128_hexdigest(checkpoint_bytes + parts.encode()))


def as_uuid(digits: str) -> str:
    """32 hex digits, with the hyphens of a UUID."""
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def handler_ids(checkpoint_id: str, step: int, node: str, task: str, *, ns: str) -> list[str]:
    """The ids that the error handler of `task` may have: as its node's own, or as the default."""
    under = task_ns(ns, node, task)
    names = (HANDLER_PREFIX + node, DEFAULT_HANDLER)
    return [task_id(checkpoint_id, step, name, PUSH, HANDLER, task, ns=under) for name in names]


def task_ids_in(ns: str) -> list[str]:
    """The tasks that run in a namespace such as `team:ID|gate:ID`, outermost first."""
    ids: list[str] = []
    for part in ns.split("|"):
        if part.startswith((HANDLER_PREFIX, DEFAULT_HANDLER)):
            del ids[-1:]  # a handler is named below the task that failed, but runs in its place
        if ":" in part:
            ids.append(part.rpartition(":")[2])
    return ids


def without_task_ids(ns: str) -> str:
    """`team|gate` for `team:ID|gate:ID`."""
    return "|".join(part.partition(":")[0] for part in ns.split("|"))


def _below(ns: str, name: str) -> str:
    return f"{ns}|{name}" if ns else name


def task_path(node: str, send: int | None) -> str:
    """The `task_path` argument of `put_writes`, by which savers order the writes of a step."""
    return f"~{PULL}, {node}" if send is None else f"~{PUSH}, {send:010d}, {0:010d}"


def task_ns(ns: str, node: str, task: str) -> str:
    return _below(ns, f"{node}:{task}")


def is_overwrite(value: object) -> bool:
    """Whether a write is an `Overwrite`, which bypasses its channel's reducer, in any form."""
    if isinstance(value, dict):
        return set(value) == {OVERWRITE} or (value.get("type") == OVERWRITE and "value" in value)
    return (type(value).__module__, type(value).__name__) == ("langgraph.types", "Overwrite")
