"""A step: one checkpoint with its writes, its tasks, and what is left to do."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, empty_checkpoint
from langgraph.constants import END, START
from langgraph.types import Interrupt, Send

from .. import _names as lg
from .._names import BRANCH_PREFIX, INTERRUPT, JOIN_PREFIX, PULL, PUSH, RETURN, TASKS
from .marks import was_made_in
from .pending_writes import PendingWrites, id_of
from .records import Write

# Which tasks run after a stored checkpoint, worked out without the graph.
#
# A task is scheduled by a stored Send, or by a trigger channel that is ready and newer than the
# version that its node has seen. The channel names give the nodes away: `branch:to:pay` triggers
# `pay`, and `join:a+b:ship` triggers `ship` once `a` and `b` have run. The checkpoint's
# `updated_channels` would be simpler, but edits and forks leave it out.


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


# A step: one checkpoint with its writes, its tasks, and what is left to do.
#
# Status, admission, edits, recovery, the index and `prune` all ask a `Step`, so they cannot
# disagree on a task's id, or on whether a thread has work left.

ThreadState = Literal["waiting", "failed", "pending", "done"]


class NodeFacts(NamedTuple):
    """What the graph knows about a node, and the store does not."""

    triggers: Collection[str] = ()
    subgraph_keys: Collection[str] = ()  # the channels of the subgraphs that the node contains


class StateKeys(NamedTuple):
    all: Collection[str] = ()
    public: Collection[str] = ()
    """The keys of the graph's output. An agent's middleware also has private ones."""


class Step(PendingWrites):
    def __init__(self, saved: CheckpointTuple) -> None:
        super().__init__(saved.pending_writes)
        self.saved = saved
        self.checkpoint = saved.checkpoint
        self.ns: str = saved.config[lg.CONF].get("checkpoint_ns", "")
        self.number: int = saved.metadata.get("step", -1) + 1
        self.nodes: Mapping[str, NodeFacts] = {}

    def in_graph(self, nodes: Mapping[str, NodeFacts]) -> Step:
        """The same step, with what the deployed graph knows about its nodes."""
        step = copy.copy(self)
        step.nodes = nodes
        vars(step)["tasks"] = step.tasks_at(self.checkpoint["id"], self.number)
        return step

    # Tasks

    @functools.cached_property
    def tasks(self) -> dict[str, ScheduledTask]:
        """The scheduled tasks, by id. That leaves out `@task`s and error handlers."""
        tasks = self.tasks_at(self.checkpoint["id"], self.number)
        # An id also depends on things that the store may not show: the name of an `@entrypoint`, or
        # a join that nothing has reached yet. If just one task has no writes, and some writes have
        # no task, the two belong together.
        silent = [id for id in tasks if id not in self.output and tasks[id].path[0] == PULL]
        if len(silent) != 1:
            return tasks
        strays = [id for id in self.output if id not in tasks]
        real_id = next(_possible_ids(tasks[silent[0]], self, strays), silent[0])
        return {real_id if id == silent[0] else id: task for id, task in tasks.items()}

    def tasks_at(
        self, checkpoint_id: str, step_number: int, rename: Callable[[str], str] = str
    ) -> dict[str, ScheduledTask]:
        """The step's tasks, under the ids that they would have after the given checkpoint."""
        tasks = {}
        for task in scheduled(self.checkpoint, self.command_writes):
            name = rename(task.name)
            path = task.path
            if path[0] == PULL and name in self.nodes:
                path = (PULL, *sorted(self.nodes[name].triggers))
            id = lg.task_id(checkpoint_id, step_number, name, *path, ns=self.ns)
            tasks[id] = task if name == task.name else task._replace(name=name)
        return tasks

    @property
    def next_nodes(self) -> list[str]:
        return [task.name for task in scheduled(self.checkpoint, self.command_writes)]

    @property
    def error_handlers(self) -> dict[str, str]:
        """The task id of each error handler that has writes, by the id of the task that failed."""
        return {
            task: handler
            for task, node in self.handled.items()
            for handler in lg.handler_ids(
                self.checkpoint["id"], self.number, node, task, ns=self.ns
            )
            if handler in self.output
        }

    @property
    def has_sends(self) -> bool:
        """Whether a task of this step or the next has an input of its own."""
        written = (channel for channel, _ in self.all_output)
        return lg.TASKS in written or any(task.arg is not None for task in self.tasks.values())

    @property
    def listed_questions(self) -> tuple[Interrupt, ...]:
        """In the order of `get_state`, followed by the questions that only a `@task` lists."""
        handlers = self.error_handlers
        listed = {
            id_of(question): question
            for task in self.tasks
            for question in self.listed(handlers.get(task, task))
        }
        for id, question in (self.open_among(self.tasks) | self.correctable).items():
            listed.setdefault(id, question.interrupt)
        return tuple(listed.values())

    # What is left to do

    @property
    def state(self) -> ThreadState:
        tasks = self.tasks
        if self.open_among(tasks):
            return "waiting"
        # Usually only scheduled tasks count, because a caller may have caught a `@task`'s error.
        counted = [*tasks, *self.output] if self.handled or not tasks else tasks
        failed = (id for id in counted if self.failed(id) and id not in self.retrying)
        if not all(map(self.was_cancelled, failed)):
            return "failed"
        return "pending" if tasks else "done"

    @property
    def has_work_to_run(self) -> bool:
        """False if the step has no tasks, or if all that is left of it waits for answers."""
        if not self.tasks:
            return self.any_failed  # the tasks of a graph built on `Pregel` cannot be listed
        return any(map(self.failed, self.tasks)) or not self.has_paused(self.tasks)

    @property
    def may_have_stopped(self) -> bool:
        """False if the store proves that the last run finished, paused or reached a breakpoint."""
        if self.any_failed or not shows_triggers(self.checkpoint):
            return True
        if any(self.can_correct(each) or each.id in self.questions for each in self.in_progress):
            return True
        return self.has_work_to_run and not self.at_breakpoint

    # Subgraphs

    def subgraph_keys(self, task: str) -> Collection[str]:
        return self.nodes.get(self.tasks[task].name, NodeFacts()).subgraph_keys

    def subgraph_namespaces(self) -> Iterator[tuple[str, str]]:
        """Each task that may have started a subgraph, with a namespace to look for it under."""
        for id, task in self.tasks.items():
            if self.will_not_rerun(id):
                continue
            if self.subgraph_keys(id) or self.failed(id) or not self.asks_itself(id):
                ns = lg.task_ns(self.ns, task.name, id)
                yield id, ns
                yield id, lg.without_task_ids(ns)  # where `checkpointer=True` stores

    def is_parent_of(self, subgraph: CheckpointTuple) -> bool:
        parents = subgraph.metadata.get("parents") or {}
        return parents.get(self.ns) == self.checkpoint["id"]

    def asks_itself(self, task: str) -> bool:
        """Whether the task asked all its questions itself, not through a subgraph or `@task`."""
        ns = lg.task_ns(self.ns, self.tasks[task].name, task)
        most_answers = len(self.resume_values.get(task, ())) + len(self.answers)
        return all(
            self.carried.get(id) == task or is_asked_in(ns, id, most_answers)
            for id in map(id_of, self.asked.get(task, ()))
        )


NO_STEP = Step(CheckpointTuple({lg.CONF: {}}, empty_checkpoint(), {}))
"""Of a thread that has no checkpoint."""


def parent_id_of(saved: CheckpointTuple) -> str | None:
    return saved.parent_config[lg.CONF].get("checkpoint_id") if saved.parent_config else None


def top_level_config(thread_id: str, checkpoint_id: str) -> RunnableConfig:
    return {lg.CONF: {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}


def is_asked_in(ns: str, question_id: str, most_answers: int) -> bool:
    """Whether the task at `ns` itself asked under this id, after at most so many answers."""
    if was_made_in(ns, question_id):
        return True
    return any(question_id == lg.question_id(ns, n) for n in range(most_answers, -1, -1))


def _possible_ids(task: ScheduledTask, step: PendingWrites, strays: list[str]) -> Iterator[str]:
    """The `strays` task ids that may belong to `task` and not to a `@task`, likeliest first."""
    channels = {id: [channel for channel, _ in step.output[id]] for id in strays}
    if task.path == (PULL, START):
        yield from (id for id in strays if END in channels[id])
        yield from (id for id in strays if step.failed(id) and not step.open)
        yield from (id for id in strays if not step.finished(id))
    elif len(strays) == 1:
        (id,) = strays
        if step.finished(id) and RETURN not in channels[id]:
            yield id
