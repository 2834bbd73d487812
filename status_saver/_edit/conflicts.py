"""Whether a paused step would miss an update of the state. Everything here is pure.

A node that reruns reads the updated state. But a Send's task has its input stored with the Send, a
subgraph has its own checkpoints, and a finished sibling's output is applied after the update. In
each case the history would show the new amount while the old amount is paid, so the rule table
refuses the update. When in doubt, this module reports a conflict.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .. import _names as lg
from .._format.digest import Reload, UnserializedValue, contents, digest
from .._format.pending_writes import PendingWrites
from .._format.step import Step
from .._resume.facts import EditConflicts
from .carry import can_carry


def changed_values(
    update: Mapping[str, Any],
    current: Mapping[str, Any],
    *,
    without_reducer: Collection[str],
    untracked: Collection[str],
    reload: Reload = lambda value: value,
    written_in_step: Collection[str] = (),
) -> dict[str, Any]:
    """The stored keys that an update changes, each with its `current` value.

    Clients often send the whole state back, so setting a key to the value it has is no change.
    """

    def is_unchanged(key: str) -> bool:
        is_comparable = key in without_reducer and key in current and key not in written_in_step
        return is_comparable and UnserializedValue(update[key], reload).equals(current[key])

    return {key: current.get(key) for key in update if not (key in untracked or is_unchanged(key))}


def part_digests(value: Any, depth: int = 8) -> set[str]:
    """The digests of a value and of everything inside it, except flags and empty values.

    An agent's Send holds one tool call, which lies three levels down in the `messages` key. If the
    call's digest is among the old parts of that key and not among the new, the edit changed it.
    """
    is_plain = isinstance(value, dict | list | tuple | str | bytes | int | float | None)
    if is_plain and (not value or value is True):
        return set()
    digests = {digest(value)}
    inside = value if is_plain else contents(value)
    if isinstance(inside, dict):
        inside = list(inside.values())
    if depth and isinstance(inside, list | tuple):
        for part in inside:
            digests |= part_digests(part, depth - 1)
    return digests


class Change:
    """What an update does to the state."""

    def __init__(self, old_values: Mapping[str, Any], removed_parts: Collection[str] = ()) -> None:
        """
        Args:
            old_values: The result of `changed_values`.
            removed_parts: The `part_digests` of those values that the new values lack.
        """
        self.keys = old_values.keys()
        self._old_values = old_values
        self._removed_parts = removed_parts

    @property
    def replaces_a_value(self) -> bool:
        """False if the update only fills keys that were empty, as a first note does."""
        return bool(self._removed_parts)

    def is_missed_by(self, input: Any) -> bool:
        """Whether a task with this input would go on with something that the update changes."""
        if self._holds_key_or_value(input):
            return True
        return bool(self._removed_parts) and not part_digests(input).isdisjoint(self._removed_parts)

    @functools.cached_property
    def _old_digests(self) -> set[str]:
        """Of the old values, and of the items of old lists, which a fan-out sends one by one."""
        values = list(self._old_values.values())
        items = [item for value in values if isinstance(value, list) for item in value]
        return {digest(value) for value in (*values, *items) if value and value is not True}

    def _holds_key_or_value(self, data: Any, depth: int = 4) -> bool:
        if self._old_digests and digest(data) in self._old_digests:
            return True
        if not isinstance(data, dict | list | tuple):
            fields = None if isinstance(data, str) else contents(data)
            return isinstance(fields, dict) and not self.keys.isdisjoint(fields)
        if isinstance(data, dict) and not self.keys.isdisjoint(data):
            return True
        parts = data.values() if isinstance(data, dict) else data
        return depth > 0 and any(self._holds_key_or_value(part, depth - 1) for part in parts)


def find_conflicts(
    paused: Step,
    change: Change,
    subgraphs: Mapping[str, CheckpointTuple],
    without_reducer: Collection[str],
    *,
    replaces_sends: bool = False,
    is_update_state: bool = False,
) -> EditConflicts:
    """
    Args:
        subgraphs: The latest checkpoint of each subgraph that has started, by task id.
        without_reducer: The state keys that a later write simply replaces.
        replaces_sends: The update comes with a `goto`, which drops the pending Sends.
        is_update_state: False for the `update` of a Command.
    """
    return EditConflicts(
        in_subgraph=any(
            _subgraph_misses(change, saved, paused.subgraph_keys(task))
            for task, saved in subgraphs.items()
        ),
        in_send=any(map(change.is_missed_by, _send_args(paused, replaces_sends))),
        is_overwritten=any(
            channel in change.keys and (channel in without_reducer or lg.is_overwrite(value))
            for channel, value in paused.all_output
        ),
        cannot_carry=is_update_state and (bool(subgraphs) or not can_carry(paused)),
    )


def has_paused_subgraph(step: PendingWrites, subgraphs: Collection[CheckpointTuple]) -> bool:
    """Whether one of the step's subgraphs is at a breakpoint or a question."""
    if subgraphs and step.at_breakpoint:
        return True
    return any(Step(saved).open for saved in subgraphs)


def has_waiting_send(paused: Step) -> bool:
    """Whether a task of the step has yet to run on an input of its own."""
    sent = (id for id, task in paused.tasks.items() if task.path[0] == lg.PUSH and task.arg)
    return not all(map(paused.will_not_rerun, sent))


def _subgraph_misses(change: Change, saved: CheckpointTuple, schema: Collection[str]) -> bool:
    shares_a_key = not change.keys.isdisjoint({*schema, *saved.checkpoint["channel_versions"]})
    return shares_a_key or change.is_missed_by(saved.checkpoint["channel_values"])


def _send_args(paused: Step, replaces_sends: bool) -> Iterator[Any]:
    """The inputs of the step's unfinished tasks, and of Sends that its finished tasks have made."""
    if not replaces_sends:
        for id, task in paused.tasks.items():
            if not paused.will_not_rerun(id):
                yield task.arg
    for channel, send in paused.all_output:
        if channel == lg.TASKS:
            yield getattr(send, "arg", None)
