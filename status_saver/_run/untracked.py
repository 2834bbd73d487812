"""One graph's untracked values: marks what is lost as it is stored, and puts it back on resume."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START
from langgraph.types import Send

from .._core import codec
from .._core import untracked as rules
from .._core.codec import Loss, Write
from .._core.step import Step
from .._errors import MissingInputError
from .._langgraph import names as lg
from .._langgraph.loop import Loop
from .._options import Options


class Untracked:
    def __init__(self, loop: Loop, options: Options, parent: Untracked | None) -> None:
        self._loop, self._options, self._parent = loop, options, parent
        self._own = loop.untracked_keys
        self._supplied: dict[str, Any] = parent._supplied if parent else loop.update
        # Supplied keys that stood in for a loss. They are for this run only, so are never stored.
        self._lent: set[str] = parent._lent if parent else set()
        self._foreign: tuple[str, ...] = ()  # untracked above, and unknown to this graph
        self._inherited: dict[str, Any] = {}
        if parent:
            self._foreign = tuple(k for k in parent._own + parent._foreign if k not in loop.keys)
            given = loop.input if isinstance(loop.input, dict) else {}
            keys = self._own + self._foreign
            self._inherited = {k: given[k] for k in keys if given.get(k) is not None}
        # Losses that a live Send no longer shows, by its id(). The Send is kept to hold that id.
        self._known: dict[int, tuple[Send, Loss]] = {}
        self.idle = not (self._own or self._supplied or (self._foreign and options.scrub))

    def restore(self, step: Step, asleep: Collection[str]) -> None:
        """The graph resumes: give each task that will run its lost values, or raise."""
        if self._parent:
            self._inherit(step)
        if self._has_marks(step):
            self._refill_sends(step, asleep)

    def _refill_sends(self, step: Step, asleep: Collection[str]) -> None:
        """No task is left with a mark."""
        loop, tasks = self._loop, self._loop.next_tasks()
        done = set() if loop.reruns_finished_tasks else set(filter(step.finished, tasks))
        if not loop.reruns_finished_tasks and step.handled:
            done.update(filter(step.finished, step.output))  # the error handlers too
        running = {task.send for id, task in tasks.items() if id not in done and id not in asleep}
        rows, sends = loop.rows, list(loop.read(lg.TASKS, ()))
        # A Send whose sender finished beside a paused task is still among the step's writes.
        queued = [n for n, row in enumerate(rows) if row[1] == lg.TASKS and row[0] in done]
        packets = [(send, n in running) for n, send in enumerate(sends)]
        packets += [(rows[n][2], True) for n in queued]
        if (input := loop.read(START)) is not None:
            packets.append((Send(START, input), None in running))

        whole = self._refilled(packets)
        if not self._known:
            return
        self.idle = False
        if sends:
            loop.write(lg.TASKS, whole[: len(sends)])
        for n, send in zip(queued, whole[len(sends) :], strict=False):
            rows[n] = (rows[n][0], lg.TASKS, send)
        if input is not None:
            loop.write(START, [whole[-1].arg])

    def _has_marks(self, step: Step) -> bool:
        values = self._loop.checkpoint["channel_values"]
        writes = (*step.input, *(write for output in step.output.values() for write in output))
        sends = (
            *(values.get(lg.TASKS) or ()),
            *(v for channel, v in writes if channel == lg.TASKS),
        )
        args = (values.get(START), *(getattr(send, "arg", None) for send in sends))
        return any(isinstance(arg, dict) and codec.MARK in arg for arg in args)

    def _inherit(self, step: Step) -> None:
        """A resumed subgraph ignores its input, so put the parent's values into its channels."""
        checkpoint = self._loop.checkpoint
        versions = checkpoint["versions_seen"].get(codec.INHERITED, {})
        for output in step.output.values():
            for write in output:
                for key in codec.load_overwritten(*write):
                    versions.pop(key, None)
        for key, version in versions.items():
            current = checkpoint["channel_versions"].get(key)
            if key in self._inherited and key in self._own and version == current:
                self._loop.write(key, [self._inherited[key]])

    def step_starts(self) -> None:
        """Under `durability="exit"` a Send is stored after its task, which may pop its keys."""
        if not self._loop.stores_every_step and (sends := self._loop.read(lg.TASKS)):
            queued = [row[2] for row in self._loop.rows if row[1] == lg.TASKS]
            losses = ((send, self._loss(send)) for send in (*sends, *queued))
            self._known = {id(send): (send, loss) for send, loss in losses if loss}

    def batch(self, writes: Sequence[Write], task: str) -> Sequence[Write]:
        """A batch that LangGraph is about to store, marked and scrubbed."""
        loop = self._loop
        if any(channel == lg.TASKS for channel, _ in writes):
            live = loop.writes_of(task) if loop.stores_every_step else ()  # "exit" strips none
            whole = (value for channel, value in live if channel == lg.TASKS)
            writes = [
                (c, self._marked(next(whole, v), v) if c == lg.TASKS else v) for c, v in writes
            ]
        if task == lg.NULL_TASK_ID:
            writes = [write for write in writes if not self._for_this_run(write[0])]
        if self._options.scrub:
            writes = self._scrubber().writes(writes)
        if self._inherited and writes and (keys := self._overwritten(task)):
            writes = [*writes, codec.dump_overwritten(keys)]
        return writes

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """The loop's own copy of a checkpoint that it is about to store, marked and scrubbed."""
        loop, values = self._loop, checkpoint["channel_values"]
        if values.get(lg.TASKS):
            values[lg.TASKS] = list(map(self._marked, loop.read(lg.TASKS), values[lg.TASKS]))
        if versions := {
            key: checkpoint["channel_versions"][key]
            for key, value in self._inherited.items()
            if key in self._own and loop.read(key) is value
        }:
            checkpoint["versions_seen"].setdefault(codec.INHERITED, {}).update(versions)
        return self._scrubber().checkpoint(checkpoint) if self._options.scrub else checkpoint

    def _refilled(self, packets: list[tuple[Any, bool]]) -> list[Any]:
        """Each Send without its mark and, if it is to run, with its lost values."""
        split = [codec.split_loss(getattr(send, "arg", None)) for send, _ in packets]
        gaps = [
            rules.Gap(send.node, arg, loss)
            for (send, runs), (arg, loss) in zip(packets, split, strict=True)
            if loss and runs
        ]
        options, above = self._options, set(self._channels_above())
        sources = rules.Sources(
            self._supplied, self._inherited, above, options.restore, options.allow_missing
        )
        if (missing := rules.missing(gaps, sources)).keys:
            raise MissingInputError(
                self._loop.thread_id,
                missing.keys,
                updatable=missing.updatable,
                protected=options.protect_pauses,
            )
        filled = iter([self._filled(gap, sources) for gap in gaps])
        self._lent.update(key for gap in gaps for key in gap.loss.keys if key in self._supplied)
        whole = []
        for (send, runs), (arg, loss) in zip(packets, split, strict=True):
            if loss:
                send = rules.with_arg(send, next(filled) if runs else arg)
                self._known[id(send)] = (send, loss)
            whole.append(send)
        return whole

    def _filled(self, gap: rules.Gap, sources: rules.Sources) -> dict[str, Any]:
        whole = dict(gap.arg)
        for key in gap.loss.keys:
            if make := sources.find(key, gap.loss):
                lost = rules.LostInput(key, gap.node, dict(gap.arg), self._loop.config)
                try:
                    whole[key] = _made(make(lost))
                except Exception as error:
                    raise MissingInputError(
                        self._loop.thread_id,
                        {gap.node: [key]},
                        factory_error=error,
                        protected=self._options.protect_pauses,
                    ) from error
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
            stored.arg[codec.MARK] = codec.mark(loss)
            return stored
        if self._options.scrub or any(key not in whole.arg for key in loss.keys):
            return rules.with_arg(whole, rules.strip(whole.arg, loss))
        return whole  # under durability="exit", and before 1.0.2, LangGraph stores it whole

    def _overwritten(self, task: str) -> list[str]:
        """The inherited keys that a task has finished by writing another value to."""
        writes = dict(self._loop.writes_of(task)) if task != lg.NULL_TASK_ID else {}
        if lg.ERROR in writes and lg.ERROR_SOURCE_NODE not in writes:
            return []
        return [k for k, v in self._inherited.items() if k in writes and writes[k] is not v]

    def _for_this_run(self, key: str) -> bool:
        """Whether a key of `Command(update=...)` only brings a value for lost inputs."""
        if key in self._lent:
            return key in self._own or key not in self._loop.keys
        if key not in self._supplied or key in self._loop.keys:
            return False
        return self._options.scrub or key in self._loop.untracked_keys_below

    def _scrubber(self) -> rules.Scrubber:
        if self._loop.is_state_graph:
            return rules.Scrubber(self._own, self._inherited, ignored=self._foreign)
        return rules.Scrubber(self._own + self._foreign, self._inherited)  # an entrypoint reads all

    def _channels_above(self) -> Iterator[str]:
        if self._parent:
            yield from self._parent._loop.keys
            yield from self._parent._channels_above()


def _made(value: Any) -> Any:
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("A restore factory returned a coroutine. Await it, and use update=.")
    return value
