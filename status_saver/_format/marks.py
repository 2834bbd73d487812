"""What this library stores inside LangGraph's own data, where a separate record would not do.

Records stay behind on their checkpoint when a thread is forked or edited. The marks here travel
with the Send, question or checkpoint that they describe. All of them are stored formats.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, get_checkpoint_metadata
from pydantic import BaseModel

from .._names import CONF, DELTA_COUNTERS, NO_WRITES
from .digest import contents
from .records import MARK, LaterFormatError, Write, short_hash

# Cancelling

CANCELLED = f"{MARK}:cancelled:1"
"""A metadata key of the checkpoint that `cancel` makes. It holds the cancelled checkpoint's id."""


def cancelled_checkpoint_id(saved: CheckpointTuple) -> str | None:
    """If `cancel` made this checkpoint, the id of the checkpoint whose step it ended."""
    return cast("str | None", saved.metadata.get(CANCELLED))


# Metadata keys of each top-level checkpoint that a run makes. The app is not shown these.

GRAPH = f"{MARK}:graph:1"
"""The fingerprint of a graph that has a name, tools, subgraphs or untracked keys."""
RESUMED_AT = f"{MARK}:resumed:1"
"""In a long resume: the id of the checkpoint that the run loaded. A search jumps there."""
CONFIGURABLE = f"{MARK}:configurable:1"
"""Which keys came from the config's `configurable`. A saver mixes those with the metadata."""


def without_run_marks(saved: CheckpointTuple) -> CheckpointTuple:
    if saved.metadata.keys().isdisjoint((GRAPH, RESUMED_AT, CONFIGURABLE)):
        return saved
    metadata: Any = dict(saved.metadata)
    for key in (GRAPH, RESUMED_AT, CONFIGURABLE):
        metadata.pop(key, None)
    return saved._replace(metadata=metadata)


# Question ids that depend on the question's value (see `_resume/matching.py`). Such an id has the
# 32 hex digits of LangGraph's ids:
#
#     5a01     0000     55fb3bf177645             5041f5e29e5
#     prefix   serial   hash of the namespace     hash of the first three parts and the value

_ID_PREFIX = "5a01"
_NAMESPACE_PART = slice(8, 21)
_VALUE_PART = slice(21, 32)


def make_question_id(ns: str, serial: int, value_digest: str) -> str:
    start = f"{_ID_PREFIX}{serial % 0x10000:04x}{_namespace_hash(ns)}"
    return start + _value_hash(start, value_digest)


def was_made_in(ns: str, question_id: str) -> bool:
    """Whether `make_question_id` made this id for the task with the namespace `ns`."""
    is_ours = question_id.startswith(_ID_PREFIX)
    return is_ours and question_id[_NAMESPACE_PART] == _namespace_hash(ns)


def was_made_for(question_id: str, value_digest: str) -> bool | None:
    """Whether the id was made for a value with this digest. None if LangGraph made the id."""
    if not question_id.startswith(_ID_PREFIX):
        return None
    return question_id[_VALUE_PART] == _value_hash(question_id[: _VALUE_PART.start], value_digest)


def _namespace_hash(ns: str) -> str:
    return short_hash(ns)[:13]


def _value_hash(start: str, value_digest: str) -> str:
    return short_hash(start + value_digest)[:11]


# Handoffs that wait for their step to finish (see `_run/handoffs.py`)

_HANDOFF = f"{MARK}:handoff:1"


def dump_handoff(command: Any) -> Write:
    return NO_WRITES, {_HANDOFF: command}


def load_handoff(channel: str, value: Any) -> Any:
    """The Command, if the write is a handoff. Otherwise None."""
    return value.get(_HANDOFF) if channel == NO_WRITES and isinstance(value, dict) else None


# Untracked values

_LOSS_VERSION = 1

INHERITED = f"{MARK}:1"
"""An entry in a subgraph's `versions_seen`, which follows forks where metadata would not.

It has the version of each untracked channel that holds the parent graph's value. A channel with a
later version holds something that the subgraph wrote itself.
"""


LOST = f"{MARK}:lost:1"
"""Stands in the place of an untracked value inside an object, or inside a copy of the state."""


class Loss(NamedTuple):
    """The untracked keys that were left out of a stored dict."""

    keys: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()
    """Those of `keys` that held the parent graph's value."""


def dump_loss(loss: Loss) -> tuple[Any, ...]:
    return _LOSS_VERSION, loss.keys, loss.inherited


def mark_loss(arg: Mapping[str, Any], loss: Loss) -> dict[str, Any]:
    """A Send's dict with the loss written into it, so that both are stored and forked together."""
    return {**arg, MARK: dump_loss(loss)}


def split_loss(arg: Any) -> tuple[Any, Loss | None]:
    """The reverse of `mark_loss`. An argument that has no mark is returned unchanged."""
    if not isinstance(arg, dict) or MARK not in arg:
        return arg, None
    arg = dict(arg)
    version, *fields = arg.pop(MARK)
    if version != _LOSS_VERSION:
        raise LaterFormatError(version)
    keys, inherited = fields
    return arg, Loss(tuple(keys), tuple(inherited))


def fields_of(value: Any) -> Mapping[str, Any]:
    """The items of a dict, or the fields of a dataclass or a pydantic model. Otherwise nothing."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, BaseModel)
    if is_record and not isinstance(value, type):
        return cast("Mapping[str, Any]", contents(value))
    return value if isinstance(value, dict) else {}


def lost_inside(arg: Any) -> tuple[str, ...]:
    """The keys that are `LOST` in a task's input, or in one of the input's values."""
    containers = (arg, *(arg.values() if isinstance(arg, dict) else ()))
    items = (item for container in containers for item in fields_of(container).items())
    return tuple(dict.fromkeys(key for key, value in items if is_lost(value)))


def is_lost(value: object) -> bool:
    return type(value) is str and value == LOST


def dump_overwritten(keys: Iterable[str]) -> Write:
    """A write which says that a subgraph's task replaced these inherited, untracked values."""
    return NO_WRITES, mark_loss({}, Loss(tuple(keys)))


def load_overwritten(channel: str, value: Any) -> tuple[str, ...]:
    if channel != NO_WRITES:
        return ()
    _, loss = split_loss(value)
    return loss.keys if loss else ()


# The app's own metadata, such as a tenant, which a thread keeps until its next new input.
#
# LangGraph stores with each checkpoint only the metadata of the call that made the checkpoint. So a
# resume that passes nothing but `answered_by` would take the thread out of its tenant's inbox.

_LANGGRAPH_METADATA = {"source", "step", "parents", "writes", DELTA_COUNTERS, "thread_id"}
# These describe one run. A resume with the last `run_id` would be taken for that same run, and one
# with the last `answered_by` would go on record under the wrong name.
_RUN_METADATA = {"run_id", "answered_by", "takes_over_from"}
_PRIVATE_PREFIXES = ("__", "checkpoint_", "langgraph_", "ls_", "lc_")


def user_metadata(saved: CheckpointTuple) -> dict[str, Any]:
    """The metadata that the app put on a checkpoint, and that describes the whole thread."""
    # None removes a key, and the DynamoDB saver stores that too.
    return {key: value for key, value in own_keys(saved.metadata).items() if value is not None}


def own_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in metadata.items()
        if key not in _LANGGRAPH_METADATA and key not in _RUN_METADATA
        if not key.startswith(_PRIVATE_PREFIXES)
    }


def kept_metadata(stored: Mapping[str, Any], config: RunnableConfig) -> dict[str, Any]:
    """The thread's keys that a call does not pass. A key that is passed as None is removed."""
    passed = {*(config.get("metadata") or ()), *config.get(CONF, ())}
    return {key: value for key, value in own_keys(stored).items() if key not in passed}


def configurable_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The thread's keys that its runs were given in `configurable`, where nodes look for them."""
    return {key: stored[key] for key in stored.get(CONFIGURABLE, ()) if key in stored}


def configurable_mark(stored: Mapping[str, Any], config: RunnableConfig) -> dict[str, Any]:
    """The metadata that names those keys, after a call with this config."""
    passed = (k for k, v in own_keys(config[CONF]).items() if isinstance(v, str | int | float))
    names = sorted({*stored.get(CONFIGURABLE, ()), *passed})
    return {CONFIGURABLE: names} if names else {}


def metadata_after(stored: Mapping[str, Any], config: RunnableConfig) -> dict[str, Any]:
    """The thread's own metadata after a call that continues the thread."""
    return {**kept_metadata(stored, config), **own_keys(get_checkpoint_metadata(config, {}))}


def lacks_keys_set_to_none(metadata: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    """The part of a filter that no saver is asked about, because savers disagree on it."""
    return all(metadata.get(key) is None for key, wanted in filter.items() if wanted is None)


def has_metadata(metadata: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    """None also matches a missing key, and a dict matches a dict that has at least its items."""

    def matches(found: Any, wanted: Any) -> bool:
        if isinstance(found, Mapping) and isinstance(wanted, Mapping):
            return has_metadata(found, wanted)
        return bool(found == wanted)

    return all(matches(metadata.get(key), wanted) for key, wanted in filter.items())


# Keeps checkpoint ids in order when a worker's clock is behind.
#
# Savers take the checkpoint with the greatest id for the latest, and LangGraph makes each id (a
# UUIDv6) from the clock. Suppose that a thread paused at 12:00:05, and a worker whose clock says
# 12:00:03 finishes it. The new checkpoints sort before the paused one, so the thread still looks
# unfinished, and `recover` runs the approved work again.

_UUID6 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})(-[0-9a-f]{4}-[0-9a-f]{12})")
_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=timezone.utc)


def id_after(previous: str, new: str) -> str:
    """`new`, or if that does not sort after `previous`, an id one clock tick after `previous`.

    Ids of any other format are left alone, because their order has no known meaning.
    """
    if new > previous:
        return new
    previous_parts = _UUID6.fullmatch(previous)
    new_parts = _UUID6.fullmatch(new)
    if not (previous_parts and new_parts):
        return new
    timestamp = int("".join(previous_parts.group(1, 2, 3)), 16) + 1
    digits = f"{timestamp:015x}"
    return f"{digits[:8]}-{digits[8:12]}-6{digits[12:]}{new_parts[4]}"


def was_made_before(id: object, other: str) -> bool:
    """False for an id that LangGraph has not made."""
    return bool(_UUID6.fullmatch(str(id))) and str(id) < other


def time_in(id: str) -> datetime:
    """When an id was made. An id of another format counts as older than any other."""
    parts = _UUID6.fullmatch(id)
    ticks = int("".join(parts.group(1, 2, 3)), 16) if parts else 0  # of 100 nanoseconds
    return _UUID_EPOCH + timedelta(microseconds=ticks // 10)
