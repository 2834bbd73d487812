"""What a stored dict has lost, what may replace the lost values, and what `scrub` leaves out.

A router sends `Send("ship", {"item": 1, "db": connection})`, and `db` is an `UntrackedValue`.
LangGraph stores the Send without `db`. If `ship` pauses, it later resumes without its connection.
So we store `{"item": 1, "__status_saver__": [1, ["db"], []]}` instead, and a resume must find a
source for `db` before the task may run. Everything here is pure.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START
from langgraph.types import Command, Send

from .._names import TASKS
from .._options import RestoreFactory
from .._store.marks import Loss, mark_loss, split_loss
from .._store.records import Write


class Gap(NamedTuple):
    """An unfinished task that lost part of its input."""

    node: str
    arg: dict[str, Any]
    loss: Loss


@dataclass(frozen=True, slots=True)
class Sources:
    """Where one graph of a run may find a lost value."""

    supplied: Mapping[str, Any]  # by the caller's Command(update=...)
    parent: Mapping[str, Any]  # in this subgraph's input
    above: Collection[str]  # the channels of the graphs above it
    factories: Mapping[str, RestoreFactory]
    optional: Collection[str]  # the `allow_missing` option

    def find(self, key: str, loss: Loss) -> RestoreFactory | None:
        """The caller's value, else a factory, else the parent's value if that is what was sent."""
        is_inherited = key in loss.inherited and key in self.parent
        if key in self.supplied:
            # The caller's value is meant for the outermost graph that has the key. It must not
            # stand in for a value that a subgraph wrote itself, such as another tenant's
            # connection.
            if is_inherited:
                is_meant_for_it = self.parent[key] is self.supplied[key]
            else:
                is_meant_for_it = key not in self.above
            if is_meant_for_it:
                return lambda lost: self.supplied[key]
        if key in self.factories:
            return self.factories[key]
        return (lambda lost: self.parent[key]) if is_inherited else None


class Missing(NamedTuple):
    keys: dict[str, list[str]]  # by node
    updatable: bool  # whether `Command(update=...)` could supply them all


def missing(gaps: Iterable[Gap], sources: Sources) -> Missing:
    """The lost keys that have no source, and may not be left out."""
    keys: dict[str, list[str]] = {}
    updatable = True
    for node, _, loss in gaps:
        for key in loss.keys:
            if sources.find(key, loss) is None and key not in sources.optional:
                if key not in keys.setdefault(node, []):
                    keys[node].append(key)
                updatable &= key in loss.inherited or key not in sources.above
    return Missing(keys, updatable)


def loss_of(arg: Any, untracked: Collection[str], inherited: Mapping[str, Any]) -> Loss | None:
    """What `arg` loses if its untracked keys are left out."""
    if not isinstance(arg, dict):
        return None
    keys = tuple(filter(arg.__contains__, untracked))
    if not keys:
        return None
    return Loss(keys, tuple(k for k in keys if k in inherited and inherited[k] is arg[k]))


def strip(arg: Any, loss: Loss | None) -> Any:
    """`arg` as it is stored: without the keys of `loss`, and with a mark that names them."""
    if loss is None:
        return arg
    arg, earlier = split_loss(arg)
    if earlier:
        loss = _merge(earlier, loss)
    return mark_loss({key: value for key, value in arg.items() if key not in loss.keys}, loss)


def _merge(first: Loss, second: Loss) -> Loss:
    keys = dict.fromkeys(first.keys + second.keys)
    inherited = dict.fromkeys(first.inherited + second.inherited)
    return Loss(tuple(keys), tuple(inherited))


def with_arg(send: Send, arg: Any) -> Send:
    if arg is send.arg:
        return send
    clone = copy.copy(send)  # a Send's other fields differ by release
    clone.arg = arg
    return clone


@dataclass(frozen=True, slots=True)
class Scrubber:
    """Takes a graph's untracked values out of what is about to be stored."""

    untracked: Collection[str]
    inherited: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ignored: Collection[str] = ()  # a parent's untracked keys, which this graph's input discards

    def writes(self, writes: Iterable[Write]) -> list[Write]:
        return [
            (channel, self._value(channel, value))
            for channel, value in writes
            if channel not in self.untracked
        ]

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        values = dict(checkpoint["channel_values"])
        if START in values:
            values[START] = self._value(START, values[START])
        if values.get(TASKS):
            values[TASKS] = [self._value(TASKS, send) for send in values[TASKS]]
        return {**checkpoint, "channel_values": values}

    def result(self, value: Any) -> Any:
        """What a node or a tool has returned, which may be a Command or a list that has some."""
        if isinstance(value, list):
            return list(map(self.result, value))
        if not isinstance(value, Command):
            return value
        goto = value.goto if isinstance(value.goto, list | tuple) else [value.goto]
        goto = [self._value(TASKS, send) for send in goto]
        return dataclasses.replace(value, update=_without(value.update, self.untracked), goto=goto)

    def _value(self, channel: str, value: Any) -> Any:
        if channel == TASKS and isinstance(value, Send):
            return with_arg(value, self._dict(value.arg))
        if channel != START:
            return value
        if isinstance(value, Command):  # the input of a thread that a Command started
            return self.result(value)
        return self._dict(_without(value, self.ignored) if self.ignored else value)

    def _dict(self, arg: Any) -> Any:
        return strip(arg, loss_of(arg, self.untracked, self.inherited))


def _without(arg: Any, keys: Collection[str]) -> Any:
    if not isinstance(arg, dict):
        return arg
    return {key: value for key, value in arg.items() if key not in keys}
