"""A stored step together with what the deployed graph knows about its nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from langgraph.checkpoint.base import CheckpointTuple

from .. import _names as lg
from .marks import was_made_in
from .next_tasks import ScheduledTask, scheduled
from .pending_writes import PendingWrites, id_of, next_step_number


class NodeFacts(NamedTuple):
    """What the graph knows about a node, and the store does not."""

    triggers: Collection[str] = ()
    subgraph_keys: Collection[str] = ()  # the channels of the subgraphs that the node contains


class StateKeys(NamedTuple):
    all: Collection[str] = ()
    public: Collection[str] = ()
    """The keys of the graph's output. An agent's middleware also has private ones."""


class PausedStep:
    def __init__(
        self, saved: CheckpointTuple, step: PendingWrites, nodes: Mapping[str, NodeFacts]
    ) -> None:
        self.saved = saved
        self.step = step
        self.nodes = nodes
        self.ns: str = saved.config[lg.CONF].get("checkpoint_ns", "")
        self.tasks = self.tasks_at(saved.checkpoint["id"], next_step_number(saved))

    def tasks_at(
        self, checkpoint_id: str, step_number: int, rename: Callable[[str], str] = str
    ) -> dict[str, ScheduledTask]:
        """The step's tasks, under the ids that they would have after the given checkpoint."""
        tasks = {}
        for task in scheduled(self.saved.checkpoint, self.step.command_writes):
            name = rename(task.name)
            path = task.path
            if path[0] == lg.PULL and name in self.nodes:
                path = (lg.PULL, *sorted(self.nodes[name].triggers))
            id = lg.task_id(checkpoint_id, step_number, name, *path, ns=self.ns)
            tasks[id] = task._replace(name=name)
        return tasks

    def subgraph_keys(self, task: str) -> Collection[str]:
        return self.nodes.get(self.tasks[task].name, NodeFacts()).subgraph_keys

    @property
    def has_sends(self) -> bool:
        """Whether a task of this step or the next has an input of its own."""
        written = (channel for output in self.step.output.values() for channel, _ in output)
        return lg.TASKS in written or any(task.arg is not None for task in self.tasks.values())

    def subgraph_namespaces(self) -> Iterator[tuple[str, str]]:
        """Each task that may have started a subgraph, with a namespace to look for it under."""
        for id, task in self.tasks.items():
            if self.step.will_not_rerun(id):
                continue
            if self.subgraph_keys(id) or self.step.failed(id) or not self.asks_itself(id):
                ns = lg.task_ns(self.ns, task.name, id)
                yield id, ns
                yield id, lg.without_task_ids(ns)  # where `checkpointer=True` stores

    def is_parent_of(self, subgraph: CheckpointTuple) -> bool:
        parents = subgraph.metadata.get("parents") or {}
        return parents.get(self.ns) == self.saved.checkpoint["id"]

    def asks_itself(self, task: str) -> bool:
        """Whether the task asked all its questions itself, not through a subgraph or `@task`."""
        step = self.step
        ns = lg.task_ns(self.ns, self.tasks[task].name, task)
        most_answers = len(step.resume_values.get(task, ())) + len(step.answers)
        return all(
            step.carried.get(id) == task or is_asked_in(ns, id, most_answers)
            for id in map(id_of, step.asked.get(task, ()))
        )


def is_asked_in(ns: str, question_id: str, most_answers: int) -> bool:
    """Whether the task at `ns` itself asked under this id, after at most so many answers."""
    if was_made_in(ns, question_id):
        return True
    return any(question_id == lg.question_id(ns, n) for n in range(most_answers, -1, -1))
