"""One running graph, a top-level one or a subgraph, as plain facts and a few actions."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, PendingWrite
from langgraph.constants import START
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, Interrupt, Send

from .._core.edits import Node
from . import graphs
from . import names as lg

if TYPE_CHECKING:
    from langgraph.pregel._loop import AsyncPregelLoop, SyncPregelLoop

_RESUME: Command[str] = Command(resume={})


class NextTask(NamedTuple):
    node: str
    send: int | None  # the index of its Send


class Loop:
    __slots__ = ("_next", "is_async", "is_nested", "raw", "streams", "updated")

    def __init__(
        self, raw: SyncPregelLoop | AsyncPregelLoop, *, is_async: bool, streams: bool
    ) -> None:
        self.raw = raw  # for this package alone
        self.is_async, self.is_nested = is_async, raw.is_nested
        self.streams = streams  # its caller gets control back before the run has ended
        self.updated: set[str] | None = None  # the channels that trigger its first step
        self._next: dict[str, NextTask] | None = None

    # What it was asked to do

    @property
    def input(self) -> Any:
        return self.raw.input

    @property
    def update(self) -> dict[str, Any]:
        """The `update` of its Command, by key."""
        input = self.raw.input
        has_update = isinstance(input, Command) and input.update
        return dict(cast("Command[str]", input)._update_as_tuples()) if has_update else {}

    @property
    def config(self) -> RunnableConfig:
        return self.raw.config

    @property
    def thread_id(self) -> str:
        return str(self.raw.checkpoint_config[lg.CONF].get("thread_id"))

    @property
    def stores_every_step(self) -> bool:
        return self.raw.durability != "exit"

    @property
    def pinned(self) -> bool:
        """Before it has loaded: whether the caller chose its checkpoint."""
        return bool(self.raw.checkpoint_config[lg.CONF].get("checkpoint_id"))

    @property
    def pinned_inside(self) -> bool:
        """Whether a top-level run was given the config of a subgraph's checkpoint."""
        return any(self.raw.config[lg.CONF].get("checkpoint_map") or ())

    @property
    def listener(self) -> object:
        """What takes its events. None until it is hooked."""
        return getattr(self.raw, "_status_saver", None)

    @property
    def parent(self) -> object:
        """What takes the events of the graph that it is a subgraph of."""
        return self.raw.config[lg.CONF].get(lg.CONFIG_KEY_RUN) if self.is_nested else None

    def reenters(self, metadata: CheckpointMetadata) -> bool:
        """Whether LangGraph will take its input for a resume, as it is that of the same run."""
        run_id = self.raw.config.get("metadata", {}).get("run_id")
        return run_id is not None and run_id == metadata.get("run_id")

    # Its graph

    def runs_same_graph(self, other: Loop) -> bool:
        return self.raw.nodes is other.raw.nodes

    @property
    def nodes(self) -> Collection[str]:
        return self.raw.nodes.keys()

    @property
    def is_state_graph(self) -> bool:
        return START in self.raw.nodes

    @property
    def keys(self) -> Collection[str]:
        return self.raw.specs.keys()

    @property
    def untracked_keys(self) -> tuple[str, ...]:
        return graphs.untracked_keys(self.raw.specs)

    @property
    def untracked_keys_below(self) -> set[str]:
        return set(graphs.untracked_below(self.raw.nodes))

    @property
    def overwriting_keys(self) -> list[str]:
        return graphs.overwriting_keys(self.raw.specs)

    @property
    def node_facts(self) -> dict[str, Node]:
        return graphs.node_facts(self.raw.nodes)

    # Where it stands, once it has loaded

    @property
    def checkpoint(self) -> Checkpoint:
        return self.raw.checkpoint

    @property
    def took_input(self) -> bool:
        """Whether its current checkpoint was made from new input."""
        return self.raw.checkpoint_metadata.get("source") == "input"

    @property
    def rows(self) -> list[PendingWrite]:
        """The writes of its current step, stored or not."""
        return self.raw.checkpoint_pending_writes

    @property
    def write_config(self) -> RunnableConfig:
        """The config under which it stores the writes of its current step."""
        keys = {
            **self.raw.checkpoint_config[lg.CONF],
            "checkpoint_ns": self.raw.config[lg.CONF].get("checkpoint_ns", ""),
            "checkpoint_id": self.raw.checkpoint["id"],
        }
        return {**self.raw.checkpoint_config, "configurable": keys}

    def read(self, key: str, default: Any = None) -> Any:
        channel = self.raw.channels.get(key)
        return channel.get() if channel and channel.is_available() else default

    def write(self, key: str, values: Sequence[Any]) -> None:
        self.raw.channels[key].update(values)

    def next_tasks(self) -> dict[str, NextTask]:
        """The tasks of its first step, by id, without preparing them to run."""
        if self._next is None:
            raw, channels = self.raw, dict(self.raw.channels)
            self._next = {}
            if raw.checkpoint["v"] > 1 and (sends := self.read(lg.TASKS)):
                # There may be thousands, and LangGraph takes ten times as long over each.
                del channels[lg.TASKS]
                place = raw.checkpoint["id"], raw.step
                ns = raw.config[lg.CONF].get("checkpoint_ns", "")
                for n, send in enumerate(sends):
                    if isinstance(send, Send) and send.node in raw.nodes:
                        id = lg.task_id(*place, send.node, lg.PUSH, str(n), ns=ns)
                        self._next[id] = NextTask(send.node, n)
            others = sys.modules["langgraph.pregel._algo"].prepare_next_tasks(
                *(raw.checkpoint, [], raw.nodes, channels, raw.managed),
                *(raw.config, raw.step, raw.stop),
                for_execution=False,
                trigger_to_nodes=raw.trigger_to_nodes,
                updated_channels=self.updated,
            )
            for id, task in others.items():
                self._next[id] = NextTask(
                    task.name, task.path[1] if task.path[0] == lg.PUSH else None
                )
        return self._next

    def writes_of(self, task: str) -> Sequence[tuple[str, Any]]:
        """What a task of the current step has written, with nothing left out for the store."""
        if task == lg.NULL_TASK_ID:
            return [row[1:] for row in self.rows if row[0] == task]
        running = getattr(self.raw, "tasks", {}).get(task)
        return running.writes if running else ()

    def task_config(self, task: str) -> RunnableConfig:
        return self.raw.tasks[task].config

    def is_call(self, task: str) -> bool:
        """Whether it is a `@task`, whose question pauses the step only if its caller lets it."""
        return self.raw.tasks[task].path[-1] is True

    @property
    def task_ids(self) -> set[str]:
        return set(list(self.raw.tasks))  # noqa: C414  (a list first, as other threads add to it)

    @property
    def node_task_ids(self) -> set[str]:
        """The tasks of the current step that are not `@task`s."""
        return {task.id for task in list(self.raw.tasks.values()) if task.path[-1] is not True}

    @property
    def awaits_handler(self) -> bool:
        """Whether a task has failed whose error handler is not yet among the tasks."""
        tasks = list(self.raw.tasks.values())
        handled = sum(bool(t.writes) and t.writes[-1][0] == lg.ERROR_SOURCE_NODE for t in tasks)
        return handled > sum(lg.HANDLER in task.path for task in tasks)

    @property
    def reruns_finished_tasks(self) -> bool:
        skips = getattr(self.raw, "skip_done_tasks", None)  # it became is_replaying in 1.1
        return self.raw.is_replaying if skips is None else not skips

    # Actions

    def keep_finished_tasks(self) -> None:
        """Until 1.2.16, any config with a `checkpoint_id` key means a replay, even a subgraph's."""
        if hasattr(self.raw, "skip_done_tasks"):
            self.raw.skip_done_tasks = True
        else:
            self.raw.is_replaying = False

    def keep_finished_handlers(self) -> None:
        """LangGraph gives stored output back to a resumed step's tasks, but not to its handlers."""
        for task in self.raw.tasks.values():
            if lg.HANDLER in task.path and not task.writes:
                own = (row[1:] for row in self.rows if row[0] == task.id)
                task.writes.extend(write for write in own if write[0] not in lg.CONTROL)

    def pass_breakpoint(self) -> None:
        """Mark every channel as seen by the breakpoint that a resume is passing.

        LangGraph marks only the channels that the graph still has. After a deploy drops a state key
        or renames a node, the old channel looks new at every resume, and the breakpoint stops the
        run again (langgraph issue 9001).
        """
        checkpoint = self.raw.checkpoint
        if (seen := checkpoint["versions_seen"].get(lg.INTERRUPT)) is not None:
            seen.update(checkpoint["channel_versions"])

    def take_answer_away(self) -> None:
        """Before it begins: leave the delivery of its Command's answer to us."""
        if not self.raw.config[lg.CONF].get(lg.CONFIG_KEY_STRICT_RESUME):
            # An empty map still tells LangGraph that this is a resume, and not time travel. Where
            # it was told to check the answer itself, it keeps it and raises its own errors.
            command = self.input
            only_answers = not (command.update or command.goto or command.graph)
            self.raw.input = _RESUME if only_answers else dataclasses.replace(command, resume={})

    def forget_stored_answer(self) -> None:
        """A bare saver keeps an answer without an id, and hands it to the next question too."""
        kept = [row for row in self.rows if row[:2] != (lg.NULL_TASK_ID, lg.RESUME)]
        self.raw.checkpoint_pending_writes = kept

    def snapshot_deltas(self) -> None:
        """Have the next checkpoint hold each DeltaChannel whole, not rest on this step's rows."""
        cast("dict[str, Any]", self.raw.checkpoint_metadata).update(
            graphs.snapshots_due(self.raw.specs)
        )

    def count_deltas_once(self) -> None:
        """Under `durability="exit"`, old releases store again the delta rows that they load."""
        if not (self.stores_every_step or hasattr(self.raw, "_stored_delta_writes")):
            deltas = graphs.delta_keys(self.raw.specs)
            if any(row[1] in deltas for row in self.rows):
                self.snapshot_deltas()

    def follow_defer(self, checkpoint: Checkpoint) -> None:
        graphs.follow_defer(checkpoint, self.raw.specs)

    def store_now(self) -> None:
        """Under `durability="exit"`, store what it would store as it exits, and nothing then."""
        if not self.stores_every_step:
            self.raw._suppress_interrupt(Exception, Exception(), None)
            self.raw.durability = "async"

    def pause(self, questions: Sequence[Interrupt]) -> NoReturn:
        """Have it run no further. A subgraph hands these questions to its parent."""
        raise GraphInterrupt(tuple(questions))

    def report(self, task: str, questions: Sequence[Interrupt]) -> None:
        """Put a task's questions into the stream and the result, as if it had asked them."""
        self.raw.output_writes(task, [(lg.INTERRUPT, tuple(questions))])


def calling_graph() -> object:
    """What takes the events of the graph whose node is making this call."""
    return (var_child_runnable_config.get() or {}).get(lg.CONF, {}).get(lg.CONFIG_KEY_RUN)


def call_stack(above: tuple[str, ...], config: RunnableConfig) -> tuple[str, ...]:
    """The ids of the task that `config` belongs to and of its callers, given those of its graph."""
    # Its `checkpoint_ns` would do, but `checkpointer=True` takes the ids out of that.
    ns = config.get("metadata", {}).get("langgraph_checkpoint_ns", "")
    return tuple(dict.fromkeys((*above, *lg.task_ids_in(ns))))
