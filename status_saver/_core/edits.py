"""What an update of a paused thread would meet, and the checkpoints of an edit and of a cancel.

Neither rewrites history: each makes one new checkpoint. An edit carries the rows of the paused step
to the ids that its tasks have there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.constants import START

from .._langgraph import names as lg
from .codec import Breakpoint, Note, Record, Write, dump_record, is_record
from .step import Step, id_of
from .threads import Scheduled, scheduled
from .values import contents, digest
from .words import is_asked_in

TaskRows = tuple[list[Write], str, str]  # the writes, their task's id, and its path


class Node(NamedTuple):
    """What the graph knows of a node, and the store does not."""

    triggers: Collection[str] = ()
    subgraph_keys: Collection[str] = ()


class PausedStep:
    """A checkpoint's tasks, by the ids that they have in the graph as it is deployed."""

    def __init__(self, saved: CheckpointTuple, step: Step, nodes: Mapping[str, Node]) -> None:
        self.saved, self.step, self.nodes = saved, step, nodes
        self.ns: str = saved.config[lg.CONF].get("checkpoint_ns", "")
        self.tasks = self._tasks(saved.checkpoint["id"], saved.metadata.get("step", -1) + 1)

    def subgraph_places(self) -> Iterator[tuple[str, str]]:
        """Each task that may have begun a subgraph, with a namespace where that would be stored."""
        for id, task in self.tasks.items():
            known = bool(self.nodes.get(task.name, Node()).subgraph_keys)
            if not self.step.over(id) and (
                known or self.step.failed(id) or not self.asks_itself(id)
            ):
                place = lg.task_ns(self.ns, task.name, id)
                yield id, place
                yield id, "|".join(part.partition(":")[0] for part in place.split("|"))

    @property
    def has_sends(self) -> bool:
        """Whether a task of this step or the next has an input of its own."""
        queued = (channel for output in self.step.output.values() for channel, _ in output)
        return lg.TASKS in queued or any(task.arg is not None for task in self.tasks.values())

    def is_below(self, saved: CheckpointTuple) -> bool:
        return (saved.metadata.get("parents") or {}).get(self.ns) == self.saved.checkpoint["id"]

    def asks_itself(self, id: str) -> bool:
        """Whether each question that a task lists is its own."""
        step, ns = self.step, lg.task_ns(self.ns, self.tasks[id].name, id)
        calls = len(step.given.get(id, ())) + len(step.answers)
        asked = map(id_of, step.asked.get(id, ()))
        return all(step.carried.get(q) == id or is_asked_in(ns, q, calls) for q in asked)

    def carry(self, checkpoint_id: str, number: int) -> list[TaskRows]:
        """The step's rows, for the checkpoint of an edit. `number` is that of its next step."""
        step = self.step
        moved = dict(zip(self.tasks, self._tasks(checkpoint_id, number), strict=True))
        batches: list[TaskRows] = [
            ([w for w in step.input if _schedules(w[0])], lg.NULL_TASK_ID, "")
        ]
        control: dict[str, list[Write]] = {}
        for id, channel, value in self.saved.pending_writes or ():
            if channel in lg.CONTROL and not is_record(channel, value):
                control.setdefault(str(id), []).append((channel, value))
        for id, task in self.tasks.items():
            path = lg.task_path(task.name, int(task.path[1]) if task.path[0] == lg.PUSH else None)
            batches += [(rows.get(id, []), moved[id], path) for rows in (step.output, control)]

        asked = {id_of(q): moved[task] for task in moved for q in step.asked.get(task, ())}
        records: list[Record] = []
        for answer in step.answers.values():
            root, own = (moved.get(id or "", id) for id in (answer.root_task, answer.task))
            records.append(answer._replace(root_task=root, task=own))
            if answer.task in moved:
                ids = (answer.id, *(each.id for each in answer.predecessors))
                asked |= {id: moved[answer.task] for id in ids if id}
        records += [Note("carried", asked)] if asked else []
        records += [Note("reworded", step.reworded)] if step.reworded else []
        if step.breakpoint is not None:
            records.append(Breakpoint(step.breakpoint, step.lost_answer))
        batches += [(*dump_record(record), "") for record in records]
        return [batch for batch in batches if batch[0]]

    def _tasks(self, checkpoint_id: str, number: int) -> dict[str, Scheduled]:
        tasks = {}
        for task in scheduled(self.saved.checkpoint, self.step.input):
            path = task.path
            if path[0] == lg.PULL and task.name in self.nodes:
                path = (lg.PULL, *sorted(self.nodes[task.name].triggers))
            tasks[lg.task_id(checkpoint_id, number, task.name, *path, ns=self.ns)] = task
        return tasks


class Edit:
    """An update that comes to a paused step."""

    def __init__(
        self,
        paused: PausedStep,
        old: Mapping[str, Any],
        removed: Collection[str],
        overwriting: Collection[str],
        subgraphs: Mapping[str, CheckpointTuple],
        *,
        replaces_sends: bool = False,
        follows_input: bool = False,
    ) -> None:
        """
        Args:
            old: Each key that it changes, with the value that the key has now.
            removed: The digests of the parts of those values that the update replaces or deletes.
            overwriting: The keys that have no reducer.
            subgraphs: The last checkpoint of each subgraph that has begun, by its task.
            replaces_sends: It comes with a `goto`.
            follows_input: It is applied after what earlier Commands wrote to the step.
        """
        self._paused, self._step, self._old = paused, paused.step, old
        self._removed = removed
        self._overwriting, self._subgraphs = overwriting, subgraphs
        self._replaces_sends, self._follows_input = replaces_sends, follows_input

    @property
    def in_subgraph(self) -> bool:
        for id, saved in self._subgraphs.items():
            node = self._paused.nodes.get(self._paused.tasks[id].name, Node())
            keys = {*node.subgraph_keys, *saved.checkpoint["channel_versions"]}
            if not keys.isdisjoint(self._old) or self._misses(saved.checkpoint["channel_values"]):
                return True
        return False

    @property
    def in_send(self) -> bool:
        tasks = {} if self._replaces_sends else self._paused.tasks
        args = [task.arg for id, task in tasks.items() if not self._step.over(id)]
        writes = (write for output in self._step.output.values() for write in output)
        args += [getattr(send, "arg", None) for channel, send in writes if channel == lg.TASKS]
        return any(map(self._misses, args))

    @property
    def is_hidden(self) -> bool:
        writes = [write for output in self._step.output.values() for write in output]
        writes += () if self._follows_input else self._step.input
        return any(
            channel in self._old and (channel in self._overwriting or lg.is_overwrite(value))
            for channel, value in writes
        )

    @property
    def can_be_carried(self) -> bool:
        """What runs under a task has ids that the store does not show how to make anew."""
        step, paused = self._step, self._paused
        unfinished = [id for id in paused.tasks if not step.finished(id)]
        under = [id for id in step.output if id not in paused.tasks]
        if self._subgraphs or step.handled or under or not all(map(paused.asks_itself, unfinished)):
            return False
        worded = dict.fromkeys(unfinished, 0)  # an old approval must never cover edited words
        for answer in step.answers.values():
            if answer.task in worded:
                if not answer.question and answer.stands and answer.id not in step.correctable:
                    return False
                used = [each for each in answer.predecessors if each.outcome == "used"]
                passed = answer.taken and len(step.given.get(answer.task, ())) > answer.position
                worded[answer.task] += passed + sum(bool(e.question) for e in used)
        return all(count >= len(step.given.get(id, ())) for id, count in worded.items())

    @functools.cached_property
    def _old_digests(self) -> set[str]:
        """Of the old values, and of the items of a list, which a fan-out sends one by one."""
        values = [*self._old.values()]
        values += [item for value in values if isinstance(value, list) for item in value]
        return {digest(value) for value in values if value and value is not True}

    def _misses(self, data: Any) -> bool:
        """Whether a task with this input would go on with something that the update changes."""
        if self._is_in(data):
            return True
        return bool(self._removed) and not part_digests(data).isdisjoint(self._removed)

    def _is_in(self, data: Any, depth: int = 4) -> bool:
        """Whether a task's input has one of the keys, or one of their old values."""
        if self._old_digests and digest(data) in self._old_digests:
            return True
        parts = data if isinstance(data, dict | list | tuple | str) else contents(data)
        if isinstance(parts, dict):
            if not parts.keys().isdisjoint(self._old):
                return True
            parts = list(parts.values())
        is_open = depth and isinstance(data, dict | list | tuple)
        return bool(is_open) and any(self._is_in(part, depth - 1) for part in parts)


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


def with_values(old: Checkpoint, new: Checkpoint, keys: Collection[str]) -> Checkpoint:
    """`new`, with only `keys` changed from `old`, so that the same tasks are next."""
    values = {k: v for k, v in old["channel_values"].items() if k not in keys}
    values |= {k: v for k, v in new["channel_values"].items() if k in keys}
    versions = {k: v for k, v in new["channel_versions"].items() if k in keys}
    return {
        **new,
        "channel_values": values,
        "channel_versions": {**old["channel_versions"], **versions},
        "versions_seen": old["versions_seen"],
        "updated_channels": None,
    }


class Cancelled(NamedTuple):
    checkpoint: Checkpoint
    updates: list[Write]  # what Commands wrote to the state, which only a graph can apply
    beside: bool  # it is to be a sibling of the paused checkpoint, and not its child


def cancelled(
    saved: CheckpointTuple, step: Step, blank: Checkpoint, next_version: Callable[[Any], Any]
) -> Cancelled:
    """The state of `saved` with nothing left to run, under the id and time of `blank`."""
    old = saved.checkpoint
    emptied = [channel for channel in old["channel_values"] if _schedules(channel)]
    version = next_version(max(old["channel_versions"].values()))
    new: Checkpoint = {**old, "id": blank["id"], "ts": blank["ts"], "channel_values": {}}
    new["channel_versions"] = dict.fromkeys(emptied, version)
    updates = state_writes(step)
    # A DeltaChannel is built from the rows of a checkpoint's ancestors, dropped output and all.
    return Cancelled(
        with_values(old, new, emptied), updates, bool(updates or any(step.output.values()))
    )


def _schedules(channel: str) -> bool:
    return channel in (START, lg.TASKS) or channel.startswith((lg.BRANCH_PREFIX, lg.JOIN_PREFIX))


def state_writes(step: Step) -> list[Write]:
    """What the `update`s of Commands wrote to a step."""
    return [(c, value) for c, value in step.input if not (c in lg.CONTROL or _schedules(c))]
