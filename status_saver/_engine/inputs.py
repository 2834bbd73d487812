"""One graph's untracked values: marks what is lost as it is stored, and puts it back on resume."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langgraph.channels import UntrackedValue
from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START
from langgraph.types import Send

from .. import _langgraph as lg
from .._options import Options
from .._rules import inputs as rules
from .._rules import records
from .._rules.records import Loss, Write
from .._rules.status import Step
from . import facts


def untracked_keys(channels: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(key for key, channel in channels.items() if isinstance(channel, UntrackedValue))


class Inputs:
    def __init__(self, loop: Any, options: Options, parent: Inputs | None) -> None:
        self._loop, self._options, self._parent = loop, options, parent
        self._own = untracked_keys(loop.specs)
        self._supplied: dict[str, Any] = parent._supplied if parent else facts.updates(loop.input)
        # Supplied keys that stood in for a loss. They are for this run only, so are never stored.
        self._lent: set[str] = parent._lent if parent else set()
        self._foreign: tuple[str, ...] = ()  # untracked above, and unknown to this graph
        self._inherited: dict[str, Any] = {}
        if parent:
            self._foreign = tuple(k for k in parent._own + parent._foreign if k not in loop.specs)
            given = loop.input if isinstance(loop.input, dict) else {}
            keys = self._own + self._foreign
            self._inherited = {k: given[k] for k in keys if given.get(k) is not None}
        # Losses that a live Send no longer shows, by its id(). The Send is kept to hold that id.
        self._known: dict[int, tuple[Send, Loss]] = {}
        self.idle = not (self._own or self._supplied or (self._foreign and options.scrub))

    def restore(self, step: Step, tasks: Mapping[str, facts.Task], *, replaying: bool) -> None:
        """Give each task that will run its lost values, or raise. No task is left with a mark."""
        loop = self._loop
        done = set() if replaying else {id for id in tasks if step.finished(id)}
        running = {task.send for id, task in tasks.items() if id not in done}
        rows, channel = loop.checkpoint_pending_writes, loop.channels.get(lg.TASKS)
        sends = list(channel.get()) if channel and channel.is_available() else []
        # A Send whose sender finished beside a paused task is still among the step's writes.
        queued = [n for n, row in enumerate(rows) if row[1] == lg.TASKS and row[0] in done]
        packets = [(send, n in running) for n, send in enumerate(sends)]
        packets += [(rows[n][2], True) for n in queued]
        start = loop.channels.get(START)
        if start and start.is_available():
            starting = any(id not in done and task.send is None for id, task in tasks.items())
            packets.append((Send(START, start.get()), starting))

        whole = self._refilled(packets)
        if not self._known:
            return
        self.idle = False
        if sends:
            channel.update(whole[: len(sends)])
        for n, send in zip(queued, whole[len(sends) :], strict=False):
            rows[n] = (rows[n][0], lg.TASKS, send)
        if start and start.is_available():
            start.update([whole[-1].arg])

    def has_marks(self, step: Step) -> bool:
        """Whether `restore` has anything to do."""
        values = self._loop.checkpoint["channel_values"]
        writes = (*step.input, *(write for output in step.output.values() for write in output))
        sends = (
            *(values.get(lg.TASKS) or ()),
            *(v for channel, v in writes if channel == lg.TASKS),
        )
        args = (values.get(START), *(getattr(send, "arg", None) for send in sends))
        return any(isinstance(arg, dict) and records.MARK in arg for arg in args)

    def inherit(self, step: Step) -> None:
        """A resumed subgraph ignores its input, so put the parent's values into its channels."""
        checkpoint = self._loop.checkpoint
        versions = checkpoint["versions_seen"].get(records.INHERITED, {})
        for output in step.output.values():
            for write in output:
                for key in records.load_overwritten(*write):
                    versions.pop(key, None)
        for key, version in versions.items():
            current = checkpoint["channel_versions"].get(key)
            if key in self._inherited and key in self._own and version == current:
                self._loop.channels[key].update([self._inherited[key]])

    def step_starts(self) -> None:
        """Under `durability="exit"` a Send is stored after its task, which may pop its keys."""
        channel = self._loop.channels.get(lg.TASKS)
        if self._loop.durability == "exit" and channel and channel.is_available():
            queued = [row[2] for row in self._loop.checkpoint_pending_writes if row[1] == lg.TASKS]
            losses = ((send, self._loss(send)) for send in (*channel.get(), *queued))
            self._known = {id(send): (send, loss) for send, loss in losses if loss}

    def batch(self, writes: Sequence[Write], task: str) -> Sequence[Write]:
        """A batch that LangGraph is about to store, marked and scrubbed."""
        loop = self._loop
        if any(channel == lg.TASKS for channel, _ in writes):
            stripped = loop.durability != "exit"
            whole = self._whole_sends(task) if stripped else iter(())
            writes = [
                (c, self._marked(next(whole, v), v) if c == lg.TASKS else v) for c, v in writes
            ]
        if task == lg.NULL_TASK_ID:
            writes = [write for write in writes if not self._for_this_run(write[0])]
        if self._options.scrub:
            writes = self._scrubber().writes(writes)
        if self._inherited and writes and (keys := self._overwritten(task)):
            writes = [*writes, records.dump_overwritten(keys)]
        return writes

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """The loop's own copy of a checkpoint that it is about to store, marked and scrubbed."""
        channels, values = self._loop.channels, checkpoint["channel_values"]
        if values.get(lg.TASKS):
            values[lg.TASKS] = list(map(self._marked, channels[lg.TASKS].get(), values[lg.TASKS]))
        if versions := {
            key: checkpoint["channel_versions"][key]
            for key, value in self._inherited.items()
            if key in self._own and channels[key].is_available() and channels[key].get() is value
        }:
            checkpoint["versions_seen"].setdefault(records.INHERITED, {}).update(versions)
        return self._scrubber().checkpoint(checkpoint) if self._options.scrub else checkpoint

    def _refilled(self, packets: list[tuple[Any, bool]]) -> list[Any]:
        """Each Send without its mark and, if it is to run, with its lost values."""
        split = [records.split_loss(getattr(send, "arg", None)) for send, _ in packets]
        gaps = [
            rules.Gap(send.node, arg, loss)
            for (send, runs), (arg, loss) in zip(packets, split, strict=True)
            if loss and runs
        ]
        options, above = self._options, set(self._channels_above())
        sources = rules.Sources(
            self._supplied, self._inherited, above, options.restore, options.allow_missing
        )
        filled = iter(rules.refill(gaps, sources, self._loop.config))
        self._lent.update(key for gap in gaps for key in gap.loss.keys if key in self._supplied)
        whole = []
        for (send, runs), (arg, loss) in zip(packets, split, strict=True):
            if loss:
                send = rules.with_arg(send, next(filled) if runs else arg)
                self._known[id(send)] = (send, loss)
            whole.append(send)
        return whole

    def _loss(self, send: Any) -> Loss | None:
        if id(send) in self._known:
            return self._known[id(send)][1]
        return rules.loss_of(getattr(send, "arg", None), self._own, self._inherited)

    def _marked(self, whole: Any, stored: Any) -> Any:
        """`stored`, with a mark for what it lacks of the `whole` Send."""
        if (loss := self._loss(whole)) is None:
            return stored
        if stored is not whole:
            # LangGraph has stripped it, into a new Send and dict that nothing else holds.
            stored.arg[records.MARK] = records.mark(loss)
            return stored
        if self._options.scrub or any(key not in whole.arg for key in loss.keys):
            return rules.with_arg(whole, rules.strip(whole.arg, loss))
        return whole  # under durability="exit", and before 1.0.2, LangGraph stores it whole

    def _whole_sends(self, task: str) -> Iterator[Any]:
        """The Sends of the batch being stored, as the loop keeps them in memory."""
        if task == lg.NULL_TASK_ID:
            writes = [row[1:] for row in self._loop.checkpoint_pending_writes if row[0] == task]
        else:
            writes = self._loop.tasks[task].writes
        return (value for channel, value in writes if channel == lg.TASKS)

    def _overwritten(self, task: str) -> list[str]:
        """The inherited keys that a task has finished by writing another value to."""
        running = getattr(self._loop, "tasks", {}).get(task)
        writes = dict(running.writes) if running else {}
        if lg.ERROR in writes and lg.ERROR_SOURCE_NODE not in writes:
            return []
        return [k for k, v in self._inherited.items() if k in writes and writes[k] is not v]

    def _for_this_run(self, key: str) -> bool:
        """Whether a key of `Command(update=...)` only brings a value for lost inputs."""
        if key in self._lent:
            return key in self._own or key not in self._loop.specs
        if key not in self._supplied or key in self._loop.specs:
            return False
        return self._options.scrub or key in _untracked_below(self._loop.nodes)

    def _scrubber(self) -> rules.Scrubber:
        if START in self._loop.nodes:
            return rules.Scrubber(self._own, self._inherited, ignored=self._foreign)
        return rules.Scrubber(self._own + self._foreign, self._inherited)  # an entrypoint reads all

    def _channels_above(self) -> Iterator[str]:
        if self._parent:
            yield from self._parent._loop.specs
            yield from self._parent._channels_above()


def _untracked_below(nodes: Mapping[str, Any]) -> Iterator[str]:
    for node in nodes.values():
        for graph in node.subgraphs:
            yield from untracked_keys(getattr(graph, "channels", {}))
            yield from _untracked_below(getattr(graph, "nodes", {}))
