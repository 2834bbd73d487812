"""What this library stores inside LangGraph's own data, where a separate record would not do.

Records stay behind on their checkpoint when a thread is forked or edited. The marks here travel
with the Send, question or checkpoint that they describe. All of them are stored formats.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

from langgraph.checkpoint.base import CheckpointTuple
from pydantic import BaseModel

from .._names import NO_WRITES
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
"""The fingerprint of the graph."""
RESUMED_AT = f"{MARK}:resumed:1"
"""In a resume: the id of the checkpoint that the run loaded. A search for answers jumps there."""
CONFIGURABLE = f"{MARK}:configurable:1"
"""Which keys came from the config's `configurable`. A saver mixes those with the metadata."""


def without_run_marks(saved: CheckpointTuple) -> CheckpointTuple:
    if GRAPH not in saved.metadata and CONFIGURABLE not in saved.metadata:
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
