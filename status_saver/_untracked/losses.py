"""What a stored dict has lost, what may replace the lost values, and what `scrub` leaves out.

A router sends `Send("ship", {"item": 1, "db": connection})`, and `db` is an `UntrackedValue`.
LangGraph stores the Send without `db`. If `ship` pauses, it later resumes without its connection.
So we store `{"item": 1, "__status_saver__": [1, ["db"], []]}` instead, and a resume must find a
source for `db` before the task may run.

An input may also be an object, or hold a copy of the state, as an agent's Sends do. An object has
no room for such a mark, so there the value is replaced by the text `LOST`. Everything here is pure.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.constants import START
from langgraph.types import Command, Send

from .._format.marks import LOST, Loss, fields_of, is_lost, mark_loss, split_loss
from .._format.records import Write
from .._format.step import StateKeys, schedules_tasks
from .._names import TASKS
from .._options import RestoreFactory

_MANAGED_KEYS = ("remaining_steps", "is_last_step")  # in a state, and yet no channels


class Gap(NamedTuple):
    """An unfinished task that lost part of its input."""

    node: str
    arg: Any
    loss: Loss
    inside: tuple[str, ...] = ()
    """Those of the lost keys that belong where `arg` has `LOST`, and not at its top level."""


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
    for node, _, loss, _ in gaps:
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
    schema: StateKeys = StateKeys()  # noqa: RUF009 (it is immutable)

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

    def edited(
        self, checkpoint: Checkpoint, before: CheckpointTuple | None, *, scrubs: bool
    ) -> Checkpoint:
        """The checkpoint of an edit, whose routers have made Sends without the untracked values."""
        values = dict(checkpoint["channel_values"])
        if before and values.get(TASKS):
            values[TASKS] = [self._with_earlier_loss(send, before) for send in values[TASKS]]
        marked: Checkpoint = {**checkpoint, "channel_values": values}
        return self.checkpoint(marked) if scrubs else marked

    def _with_earlier_loss(self, send: Any, before: CheckpointTuple) -> Any:
        """A Send lacks what earlier Sends to its node had or, if it copies the state, the state."""
        arg = getattr(send, "arg", None)
        if not isinstance(arg, dict):
            return send
        checkpoint = before.checkpoint
        written = (value for _, channel, value in before.pending_writes or () if channel == TASKS)
        earlier = [
            s
            for s in (*checkpoint["channel_values"].get(TASKS, ()), *written)
            if s.node == send.node
        ]
        keys = [key for s in earlier if (loss := split_loss(s.arg)[1]) for key in loss.keys]
        state = {key for key in checkpoint["channel_values"] if not schedules_tasks(key)}
        if not earlier and state and state <= arg.keys():
            keys = [key for key in self.untracked if key in checkpoint["channel_versions"]]
        lacking = tuple(dict.fromkeys(key for key in keys if arg.get(key) is None))
        return with_arg(send, strip(arg, Loss(lacking))) if lacking else send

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
        if not isinstance(arg, dict):
            return self._hidden(arg, (*self.untracked, *self.ignored))
        arg = strip(arg, loss_of(arg, self.untracked, self.inherited))
        is_agents = arg.get("__type") == "tool_call_with_context"
        copies = {
            name: self._hidden(self._public_part(value) if is_agents else value, self.untracked)
            for name, value in arg.items()
            if self._is_copy_of_state(value)
        }
        return {**arg, **copies} if copies else arg

    def _is_copy_of_state(self, value: Any) -> bool:
        fields = fields_of(value)
        if not any(key in fields for key in self.untracked):
            return False
        return all(key in self.schema.all or key in _MANAGED_KEYS for key in fields)

    def _public_part(self, state: Any) -> Any:
        """A middleware's private, untracked keys, such as its counters, last for one run anyway."""
        return _without(state, [key for key in self.untracked if key not in self.schema.public])

    def _hidden(self, container: Any, keys: Collection[str]) -> Any:
        fields = fields_of(container)
        return with_fields(container, {key: LOST for key in keys if fields.get(key) is not None})


def with_fields(container: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of a dict, a dataclass or a model, which may be frozen."""
    if not fields:
        return container
    if isinstance(container, dict):
        return {**container, **fields}
    clone = copy.copy(container)
    for name, value in fields.items():
        object.__setattr__(clone, name, value)
    return clone


def filled(arg: Any, values: Mapping[str, Any]) -> Any:
    """`arg` with these values wherever their keys are `LOST`. A key with no value gets None."""

    def fill(container: Any) -> Any:
        lost = [key for key, value in fields_of(container).items() if is_lost(value)]
        return with_fields(container, {key: values.get(key) for key in lost})

    return (
        {name: fill(value) for name, value in arg.items()} if isinstance(arg, dict) else fill(arg)
    )


def _without(arg: Any, keys: Collection[str]) -> Any:
    if not isinstance(arg, dict):
        return arg
    return {key: value for key, value in arg.items() if key not in keys}
