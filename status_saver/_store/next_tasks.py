"""Which tasks run after a stored checkpoint, worked out without the graph.

A task is scheduled by a stored Send, or by a trigger channel that is ready and newer than the
version that its node has seen. The channel names give the nodes away: `branch:to:pay` triggers
`pay`, and `join:a+b:ship` triggers `ship` once `a` and `b` have run. The checkpoint's
`updated_channels` would be simpler, but edits and forks leave it out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.constants import END, START
from langgraph.types import Send

from .._names import BRANCH_PREFIX, INTERRUPT, JOIN_PREFIX, PULL, PUSH, RETURN, TASKS, task_id
from .pending_writes import PendingWrites, next_step_number
from .records import Write


class ScheduledTask(NamedTuple):
    name: str
    path: tuple[str, ...]  # with the name and the checkpoint, this determines the task's id
    arg: Any = None  # the input of a Send, or of the graph


def scheduled(checkpoint: Checkpoint, command_writes: Sequence[Write]) -> list[ScheduledTask]:
    """The tasks of the step after `checkpoint`, given what Commands have written to that step."""
    return [
        *_sends(checkpoint, command_writes),
        *_input_task(checkpoint),
        *_triggered_nodes(checkpoint, command_writes),
    ]


def tasks_by_id(saved: CheckpointTuple, step: PendingWrites) -> dict[str, ScheduledTask]:
    """The scheduled tasks of a top-level checkpoint. That leaves out `@task`s and handlers."""
    checkpoint = saved.checkpoint
    tasks = {
        task_id(checkpoint["id"], next_step_number(saved), task.name, *task.path): task
        for task in scheduled(checkpoint, step.command_writes)
    }
    # An id also depends on things that the store may not show: the name of an `@entrypoint`, or a
    # join that nothing has reached yet. If just one task has no writes, and some writes have no
    # task, the two belong together.
    silent = [id for id, task in tasks.items() if id not in step.output and task.path[0] == PULL]
    if len(silent) != 1:
        return tasks
    unclaimed = [id for id in step.output if id not in tasks]
    real_id = next(_possible_ids(tasks[silent[0]], step, unclaimed), silent[0])
    return {real_id if id == silent[0] else id: task for id, task in tasks.items()}


def shows_triggers(checkpoint: Checkpoint) -> bool:
    """False for a graph built directly on `Pregel`, whose channel names say nothing."""
    channels = checkpoint["channel_versions"]
    return any(channel == START or channel.startswith(BRANCH_PREFIX) for channel in channels)


def input_came_between(parent: CheckpointTuple, child: CheckpointTuple) -> bool:
    if child.metadata.get("source") == "input":
        return True
    # `durability="exit"` stores no checkpoint for an input.
    before = _input_version(parent.checkpoint)
    after = _input_version(child.checkpoint)
    return before is not None and after is not None and before != after


def _input_version(checkpoint: Checkpoint) -> Any:
    """The version of the latest new input, or None if the checkpoint does not show it."""
    if START in checkpoint.get("channel_values", ()):
        return checkpoint["channel_versions"].get(START)
    readers = checkpoint.get("versions_seen", {}).items()
    return max(
        (seen[START] for node, seen in readers if START in seen and node != INTERRUPT), default=None
    )


def was_resumed_since_input(checkpoint: Checkpoint) -> bool:
    """Each resume notes the version of every channel, and later checkpoints keep that note."""
    at_resume = checkpoint.get("versions_seen", {}).get(INTERRUPT, {}).get(START)
    at_input = _input_version(checkpoint)
    return at_resume is not None and (at_input is None or at_resume >= at_input)


def schedules_tasks(channel: str) -> bool:
    return channel in (START, TASKS) or channel.startswith((BRANCH_PREFIX, JOIN_PREFIX))


def may_have_run_last(saved: CheckpointTuple, parent: CheckpointTuple | None) -> list[str]:
    """The nodes of the previous step. If that step was not stored, every node that has ever run."""
    if parent and next_step_number(parent) == saved.metadata.get("step"):
        command_writes = PendingWrites(parent.pending_writes).command_writes
        return [task.name for task in scheduled(parent.checkpoint, command_writes)]
    return [node for node in saved.checkpoint["versions_seen"] if not node.startswith("__")]


def _sends(checkpoint: Checkpoint, command_writes: Sequence[Write]) -> Iterator[ScheduledTask]:
    from_goto = [value for channel, value in command_writes if channel == TASKS]
    for index, send in enumerate(from_goto or checkpoint["channel_values"].get(TASKS) or ()):
        if isinstance(send, Send):
            yield ScheduledTask(send.node, (PUSH, str(index)), send.arg)


def _input_task(checkpoint: Checkpoint) -> Iterator[ScheduledTask]:
    values = checkpoint["channel_values"]
    versions = checkpoint["channel_versions"]
    seen = checkpoint["versions_seen"]
    if START not in values or START not in versions:
        return
    # In the functional API, the input goes straight to the entrypoint.
    readers = (node for node in seen if START in seen[node] and not node.startswith("__"))
    name = next(readers, START)
    if _is_newer(versions[START], seen.get(name, {}).get(START)):
        yield ScheduledTask(name, (PULL, START), values[START])


def _triggered_nodes(
    checkpoint: Checkpoint, command_writes: Sequence[Write]
) -> Iterator[ScheduledTask]:
    values = checkpoint["channel_values"]
    nodes = {_target(channel) for channel, _ in command_writes if channel.startswith(BRANCH_PREFIX)}
    triggers: dict[str, set[str]] = {}
    for channel, version in checkpoint["channel_versions"].items():
        if not channel.startswith((BRANCH_PREFIX, JOIN_PREFIX)):
            continue
        node = _target(channel)
        triggers.setdefault(node, set()).add(channel)
        is_ready = channel in values and _is_ready(channel, values[channel])
        if is_ready and _is_newer(version, checkpoint["versions_seen"].get(node, {}).get(channel)):
            nodes.add(node)
    for node in sorted(nodes - {END}):
        channels = sorted({BRANCH_PREFIX + node, *triggers.get(node, ())})
        yield ScheduledTask(node, (PULL, *channels))


def _possible_ids(task: ScheduledTask, step: PendingWrites, unclaimed: list[str]) -> Iterator[str]:
    """The `unclaimed` task ids that may belong to `task` and not to a `@task`, likeliest first."""
    channels = {id: [channel for channel, _ in step.output[id]] for id in unclaimed}
    if task.path == (PULL, START):
        yield from (id for id in unclaimed if END in channels[id])
        yield from (id for id in unclaimed if step.failed(id) and not step.open)
        yield from (id for id in unclaimed if not step.finished(id))
    elif len(unclaimed) == 1:
        (id,) = unclaimed
        if step.finished(id) and RETURN not in channels[id]:
            yield id


def _target(channel: str) -> str:
    return channel.rpartition(":")[2]


def _is_ready(channel: str, value: Any) -> bool:
    is_deferred = isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], bool)
    if is_deferred:
        value, is_released = value
        if not is_released:
            return False
    if channel.startswith(BRANCH_PREFIX):
        return True
    # A join's value is the set of nodes that have run. Node names may contain "+" themselves.
    sources = channel.removeprefix(JOIN_PREFIX).rpartition(":")[0]
    return sorted("+".join(value).split("+")) == sorted(sources.split("+"))


def _is_newer(version: Any, seen: Any) -> bool:
    return seen is None or bool(version > seen)
