"""One running graph, top-level or subgraph, as plain facts and a few actions.

LangGraph makes a `PregelLoop` for each graph of each run. The loop loads a checkpoint, applies the
input, and runs one step after another. `Loop` wraps that private object, so that the rest of the
package needs none of its attribute names.
"""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, PendingWrite
from langgraph.constants import START
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command, Interrupt, PregelExecutableTask, Send

from .. import _names as lg
from .. import _ops as ops
from .._format.put_writes import how_task_ended, with_latest_values
from .._format.step import NodeFacts, StateKeys, scheduled
from .._options import Options
from .._store.store import locks_of
from . import graphs
from .agents import closes_dangling_calls, tool_node_in

if TYPE_CHECKING:
    from langgraph.pregel._loop import AsyncPregelLoop, SyncPregelLoop

_EMPTY_RESUME: Command[str] = Command(resume={})
_LISTENER = "_status_saver"  # the attribute of a PregelLoop that shows it is ours


class NextTask(NamedTuple):
    node: str
    send_index: int | None


class Loop:
    def __init__(
        self,
        raw: SyncPregelLoop | AsyncPregelLoop,
        *,
        is_async: bool,
        streams: bool,
        graph: object,
    ) -> None:
        self.raw = raw  # only this package may use it
        self._graph = graph
        self.is_async = is_async
        self.runner = asyncio.current_task() if is_async else None
        self.is_nested = raw.is_nested
        self.delta_keys = graphs.delta_keys(raw.specs)
        self.untracked_keys = graphs.untracked_keys(raw.specs)
        found = ((name, tool_node_in(node.bound)) for name, node in raw.nodes.items())
        self.tool_nodes = {name: node for name, node in found if node}
        self.stores_every_step = raw.durability != "exit"
        self.streams = streams  # the caller gets control back before the run has ended
        self.updated_channels: set[str] | None = None  # the channels that trigger the first step
        self._next_tasks: dict[str, NextTask] | None = None

    # Attaching to the loop

    def attach(self) -> bool:
        """True the first time only. A loop may read twice, or through two `StatusSaver`s."""
        is_new = _LISTENER not in vars(self.raw)
        vars(self.raw).setdefault(_LISTENER, None)
        return is_new

    def first_options(self, options: Options) -> Options:
        """Those of the outermost `StatusSaver`, which is the first to call this."""
        first: Options = vars(self.raw).setdefault(f"{_LISTENER}_options", options)
        return first

    @property
    def listener(self) -> object:
        """The `GraphRun` attached to this loop, or None if there is none yet."""
        return vars(self.raw).get(_LISTENER)

    @listener.setter
    def listener(self, listener: object) -> None:
        vars(self.raw)[_LISTENER] = listener

    @property
    def parent_listener(self) -> object:
        """For a subgraph: the `GraphRun` of the graph that contains it."""
        return self.raw.config[lg.CONF].get(lg.CONFIG_KEY_RUN) if self.is_nested else None

    # What the caller asked for

    @property
    def input(self) -> Any:
        return self.raw.input

    @property
    def update(self) -> dict[str, Any]:
        """The `update` of the caller's Command, by key."""
        input = self.raw.input
        has_update = isinstance(input, Command) and input.update
        return dict(cast("Command[str]", input)._update_as_tuples()) if has_update else {}

    @property
    def tracked_update(self) -> dict[str, Any]:
        tracked = set(self.keys).difference(self.untracked_keys)
        return {key: value for key, value in self.update.items() if key in tracked}

    @property
    def config(self) -> RunnableConfig:
        return self.raw.config

    @property
    def saver(self) -> ops.Saver:
        return cast(ops.Saver, self.raw.checkpointer)

    @property
    def thread_id(self) -> str:
        return str(self.raw.checkpoint_config[lg.CONF].get("thread_id"))

    @property
    def pinned(self) -> bool:
        """Whether the config names a checkpoint. Only valid before the loop has loaded one."""
        return bool(self.raw.checkpoint_config[lg.CONF].get("checkpoint_id"))

    @property
    def pinned_inside(self) -> bool:
        """Whether a top-level run was given the config of a subgraph's checkpoint."""
        return any(self.raw.config[lg.CONF].get("checkpoint_map") or ())

    def reenters(self, metadata: CheckpointMetadata) -> bool:
        """Whether the run has the checkpoint's `run_id`, so that LangGraph ignores its input."""
        run_id = self.raw.config.get("metadata", {}).get("run_id")
        return run_id is not None and run_id == metadata.get("run_id")

    # The graph

    def runs_same_graph(self, other: Loop) -> bool:
        return self.raw.nodes is other.raw.nodes

    @property
    def nodes(self) -> Collection[str]:
        return self.raw.nodes.keys()

    def node(self, name: str) -> Runnable[Any, Any] | None:
        node = self.raw.nodes.get(name)
        return node.bound if node else None

    @property
    def closes_dangling_calls(self) -> bool:
        return closes_dangling_calls(self.raw.nodes)

    @property
    def fingerprint(self) -> str:
        return graphs.fingerprint(getattr(self._graph, "name", ""), self.raw.nodes)

    @property
    def is_plain(self) -> bool:
        """Whether the names of its nodes, which any checkpoint shows, say all about the graph."""
        has_name = getattr(self._graph, "name", "") != "LangGraph"
        has_subgraphs = any(node.subgraphs for node in self.raw.nodes.values())
        return not (has_name or has_subgraphs or self.tool_nodes or self.untracked_keys)

    @property
    def node_facts(self) -> dict[str, NodeFacts]:
        return graphs.node_facts(self.raw.nodes)

    @property
    def is_state_graph(self) -> bool:
        """False in the functional API."""
        return START in self.raw.nodes

    @property
    def keys(self) -> Collection[str]:
        return self.raw.specs.keys()

    @property
    def schema(self) -> StateKeys:
        return graphs.state_keys(self._graph)

    def reads(self, node: str, key: str) -> bool:
        """Whether the key is in the node's input schema."""
        return node in self.raw.nodes and key in self.raw.nodes[node].channels

    def triggered_nodes(self) -> list[str]:
        """The nodes that edges lead to next. Unlike a Send's task, these read the channels."""
        channels = self.raw.channels
        return [
            name
            for name, node in self.raw.nodes.items()
            if name != START and any(channels[each].is_available() for each in node.triggers)
        ]

    @property
    def has_transcripts(self) -> bool:
        """LangGraph may have to store such a graph's checkpoint twice, and so must do so itself."""
        return any("Transcript" in type(channel).__name__ for channel in self.raw.specs.values())

    @property
    def waits_for_each_step(self) -> bool:
        return self.raw.durability == "sync"

    @property
    def untracked_keys_below(self) -> set[str]:
        return set(graphs.untracked_below(self.raw.nodes))

    @property
    def keys_without_reducer(self) -> list[str]:
        return graphs.keys_without_reducer(self.raw.specs)

    # The current step. These are valid once the loop has loaded its checkpoint.

    @property
    def checkpoint(self) -> Checkpoint:
        return self.raw.checkpoint

    @property
    def is_finished(self) -> bool:
        return not scheduled(self.checkpoint, ())

    @property
    def took_input(self) -> bool:
        """Whether the current checkpoint was made from new input."""
        return self.raw.checkpoint_metadata.get("source") == "input"

    @property
    def pending_writes(self) -> list[PendingWrite]:
        """The writes of the current step, whether they are stored yet or not."""
        return self.raw.checkpoint_pending_writes

    @property
    def write_config(self) -> RunnableConfig:
        """The config under which the writes of the current step are stored."""
        keys = {
            **self.raw.checkpoint_config[lg.CONF],
            "checkpoint_ns": self._ns,
            "checkpoint_id": self.raw.checkpoint["id"],
        }
        return {**self.raw.checkpoint_config, "configurable": keys}

    def read(self, key: str, default: Any = None) -> Any:
        channel = self.raw.channels.get(key)
        return channel.get() if channel and channel.is_available() else default

    def write(self, key: str, values: Sequence[Any]) -> None:
        self.raw.channels[key].update(values)

    def next_tasks(self) -> dict[str, NextTask]:
        """The tasks of the first step, by id, before the loop has prepared them."""
        if self._next_tasks is None:
            self._next_tasks = self._find_next_tasks()
        return self._next_tasks

    def writes_of(self, task: str) -> Sequence[tuple[str, Any]]:
        """What a task has written, before LangGraph removes untracked values for the store."""
        if task == lg.NULL_TASK_ID:
            return [write[1:] for write in self.pending_writes if write[0] == task]
        running = getattr(self.raw, "tasks", {}).get(task)
        return running.writes if running else ()

    def task_config(self, task: str) -> RunnableConfig:
        return self.raw.tasks[task].config

    def calls_answered(self, task: str) -> int:
        """The number by which LangGraph makes the id of the task's next question."""
        return len(self.task_config(task)[lg.CONF][lg.CONFIG_KEY_SCRATCHPAD].resume)

    @property
    def calling_task(self) -> str:
        """For a subgraph: the id of the task that has called it."""
        return str(self.raw.config[lg.CONF].get(lg.CONFIG_KEY_TASK_ID))

    @property
    def has_paused_task(self) -> bool:
        return any(write[1] == lg.INTERRUPT for write in self.pending_writes)

    def own_task_in(self, ancestry: Sequence[str]) -> str:
        """The innermost of these tasks that belongs to this graph."""
        return next((task for task in reversed(ancestry) if task in self.raw.tasks), "")

    @property
    def remembers(self) -> bool:
        """Whether this subgraph has `checkpointer=True`, so that its state outlives the call."""
        return ":" not in self._ns

    def stores_like(self, other: Loop) -> bool:
        """Under strict msgpack each graph has a clone of the saver, and all clones share locks."""
        ours, theirs = self.saver, other.saver
        is_same_saver = ours is theirs or (locks_of(ours) or ours) is locks_of(theirs)
        return is_same_saver and self.is_async == other.is_async

    def has_finished(self, task: str) -> bool:
        writes = self.writes_of(task)
        has_output = any(channel not in lg.CONTROL for channel, _ in writes)
        return has_output and how_task_ended(list(writes)) == "finished"

    def is_call(self, task: str) -> bool:
        """Whether the task is a `@task`, whose caller may catch its pause or its failure."""
        return _is_call(self.raw.tasks[task])

    @property
    def step_has_one_task(self) -> bool:
        return len(getattr(self.raw, "tasks", ())) == 1

    @property
    def task_ids(self) -> set[str]:
        return {task.id for task in self._tasks}

    @property
    def node_task_ids(self) -> set[str]:
        """The ids of the step's tasks that are not `@task`s."""
        return {task.id for task in self._tasks if not _is_call(task)}

    @property
    def node_tasks_without_output(self) -> set[str]:
        """The ids of the tasks, other than `@task`s, that have neither finished nor failed."""
        nodes = (task for task in self._tasks if not _is_call(task))
        return {task.id for task in nodes if all(write[0] == lg.RESUME for write in task.writes)}

    @property
    def awaits_handler(self) -> bool:
        """Whether a task has failed, and its error handler is not yet among the step's tasks."""
        tasks = self._tasks
        failed = sum(how_task_ended(task.writes) == "handled" for task in tasks)
        return failed > sum(lg.HANDLER in task.path for task in tasks)

    @property
    def reruns_finished_tasks(self) -> bool:
        skip_done_tasks = getattr(self.raw, "skip_done_tasks", None)  # is_replaying from 1.1
        return self.raw.is_replaying if skip_done_tasks is None else not skip_done_tasks

    def step_is_only(self, subgraph: Loop) -> bool:
        """Whether the step's one task is a node that is this subgraph, with no router after it."""
        tasks = self._tasks
        node = self.raw.nodes.get(tasks[0].name) if len(tasks) == 1 else None
        if node is None or len(node.flat_writers) > 1:
            return False
        return getattr(node.bound, "nodes", None) is subgraph.raw.nodes

    # Actions

    def keep_finished_tasks(self) -> None:
        """Before 1.2.16, a `checkpoint_id` key in any config meant a replay, even a subgraph's."""
        if hasattr(self.raw, "skip_done_tasks"):
            self.raw.skip_done_tasks = True
        else:
            self.raw.is_replaying = False

    def stop_waiting_for_later_writes(self) -> None:
        """In 1.2.12, storing a checkpoint waits for all delta writes so far, even the next step's.

        Those are behind the checkpoint in our queue, and the earlier ones are ahead of it anyway.
        """
        save: Any = self.raw._checkpointer_put_after_previous
        if self.delta_keys and "delta_write_futs" not in inspect.signature(save).parameters:
            self.raw._delta_write_futs = None

    def add_checkpoint_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Store these keys with each new checkpoint. Nodes and tracers do not see them."""
        config = self.raw.checkpoint_config
        merged = {**metadata, **config.get("metadata", {})}
        self.raw.checkpoint_config = {**config, "metadata": merged}

    def unpin(self) -> None:
        """Before the input is applied: run as if the config had named no checkpoint."""
        raw = self.raw
        pins = ("checkpoint_id", "checkpoint_map")
        keys = {key: value for key, value in raw.config[lg.CONF].items() if key not in pins}
        raw.config = {**raw.config, "configurable": keys}
        self.keep_finished_tasks()
        if hasattr(raw, "_addressed"):  # from 1.2.16
            raw._addressed = False

    def before_step_ends(self, callback: Callable[[], None]) -> None:
        """Once, when all the tasks of the current step have finished."""
        attributes = vars(self.raw)
        if "after_tick" in attributes:
            return  # a task was skipped, so the step will pause

        def after_tick() -> None:
            del attributes["after_tick"]
            callback()
            self.raw.after_tick()

        attributes["after_tick"] = after_tick

    def hand_over(self, command: Command[Any], calling_task: RunnableConfig) -> NoReturn:
        """End a subgraph with a Command for its parent, in the form that LangGraph passes up."""
        raise ParentCommand(
            dataclasses.replace(command, graph=calling_task[lg.CONF]["checkpoint_ns"])
        )

    def keep_finished_handlers(self) -> None:
        """LangGraph gives stored output back to a resumed step's tasks, but not to its handlers."""
        for task in self._tasks:
            if lg.HANDLER in task.path and not task.writes:
                stored = (write[1:] for write in self.pending_writes if write[0] == task.id)
                task.writes.extend(write for write in stored if write[0] not in lg.CONTROL)

    def pass_breakpoint(self) -> None:
        """Mark every channel as seen by the breakpoint that a resume is passing.

        LangGraph marks only the channels that the graph still has. After a deploy drops a state key
        or renames a node, the old channel looks new at every resume, and the breakpoint stops the
        run again (langgraph issue 9001).
        """
        checkpoint = self.raw.checkpoint
        seen = checkpoint["versions_seen"].get(lg.INTERRUPT)
        if seen is not None:
            seen.update(checkpoint["channel_versions"])

    def remove_answers_from_input(self) -> None:
        """Before the input is applied: leave the delivery of the Command's answers to us."""
        if self.raw.config[lg.CONF].get(lg.CONFIG_KEY_STRICT_RESUME):
            return  # the caller asked LangGraph to check the answers, and expects its errors
        # An empty map still tells LangGraph that this run is a resume, and not time travel.
        command = self.input
        has_more = command.update or command.goto or command.graph
        self.raw.input = dataclasses.replace(command, resume={}) if has_more else _EMPTY_RESUME

    def forget_stored_answer(self) -> None:
        """Unwrapped, an answer without an id stays stored, and goes to later questions too."""
        stale = (lg.NULL_TASK_ID, lg.RESUME)
        self.raw.checkpoint_pending_writes = [w for w in self.pending_writes if w[:2] != stale]

    def let_latest_update_win(self) -> None:
        """Before the input is applied. See `_format/put_writes.py`."""
        self.raw.checkpoint_pending_writes = with_latest_values(
            self.pending_writes, self.keys_without_reducer, self.update.items()
        )

    def remove_changes_from_input(self) -> None:
        """Before the input is applied. Untracked values stay, because no run has stored those."""
        tracked = self.tracked_update
        rest = {key: value for key, value in self.update.items() if key not in tracked}
        self.raw.input = dataclasses.replace(self.input, update=rest or None, goto=())

    def snapshot_deltas(self) -> None:
        """Make the next checkpoint hold each DeltaChannel's whole value, and not only writes."""
        metadata = cast("dict[str, Any]", self.raw.checkpoint_metadata)
        metadata.update(graphs.metadata_forcing_snapshots(self.raw.specs))

    def count_deltas_once(self) -> None:
        """Under `durability="exit"`, old releases store the loaded delta writes a second time."""
        if self.stores_every_step or hasattr(self.raw, "_stored_delta_writes"):
            return
        if any(write[1] in self.delta_keys for write in self.pending_writes):
            self.snapshot_deltas()

    def convert_joins(self, checkpoint: Checkpoint) -> None:
        graphs.convert_joins(checkpoint, self.raw.specs)

    def store_now(self) -> None:
        """Under `durability="exit"`: store the checkpoint and its writes now, and not on exit."""
        if not self.stores_every_step:
            self.raw._suppress_interrupt(Exception, Exception(), None)
            self.raw.durability = "async"
            self.stores_every_step = True

    def pause(self, questions: Sequence[Interrupt]) -> NoReturn:
        """Stop the graph. A subgraph passes these questions to its parent."""
        raise GraphInterrupt(tuple(questions))

    def report(self, task: str, questions: Sequence[Interrupt]) -> None:
        """Put questions into the stream and the result, as if the task had just asked them."""
        self.raw.output_writes(task, [(lg.INTERRUPT, tuple(questions))])

    @property
    def _ns(self) -> str:
        return str(self.raw.config[lg.CONF].get("checkpoint_ns", ""))

    @property
    def _tasks(self) -> list[PregelExecutableTask]:
        return list(self.raw.tasks.values())  # a copy, because other threads add `@task`s

    def _find_next_tasks(self) -> dict[str, NextTask]:
        raw = self.raw
        channels = dict(raw.channels)
        tasks = {}
        if raw.checkpoint["v"] > 1 and (sends := self.read(lg.TASKS)):
            # There may be thousands of Sends, and LangGraph takes ten times as long over each.
            del channels[lg.TASKS]
            checkpoint_id = raw.checkpoint["id"]
            ns = self._ns
            for index, send in enumerate(sends):
                if isinstance(send, Send) and send.node in raw.nodes:
                    id = lg.task_id(checkpoint_id, raw.step, send.node, lg.PUSH, str(index), ns=ns)
                    tasks[id] = NextTask(send.node, index)
        others = sys.modules["langgraph.pregel._algo"].prepare_next_tasks(
            raw.checkpoint,
            [],
            raw.nodes,
            channels,
            raw.managed,
            raw.config,
            raw.step,
            raw.stop,
            for_execution=False,
            trigger_to_nodes=raw.trigger_to_nodes,
            updated_channels=self.updated_channels,
        )
        for id, task in others.items():
            tasks[id] = NextTask(task.name, task.path[1] if task.path[0] == lg.PUSH else None)
        return tasks


def calling_listener() -> object:
    """The `GraphRun` of the graph whose node is making the current call, or None."""
    config = var_child_runnable_config.get() or {}
    return config.get(lg.CONF, {}).get(lg.CONFIG_KEY_RUN)


def ancestry_of(config: RunnableConfig, above: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The ids of the task that has `config` and of its callers. `above` is its graph's ancestry."""
    # `checkpoint_ns` has the ids too, except in a subgraph with `checkpointer=True`.
    ns = config.get("metadata", {}).get("langgraph_checkpoint_ns", "")
    return tuple(dict.fromkeys((*above, *lg.task_ids_in(ns))))


def _is_call(task: PregelExecutableTask) -> bool:
    return task.path[-1] is True
