"""One graph's untracked values: marking what is lost when storing, and restoring it on resume."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START
from langgraph.types import Send

from .. import _names as lg
from .._errors import MissingInputError
from .._format import marks
from .._format.marks import Loss
from .._format.pending_writes import PendingWrites
from .._format.put_writes import how_task_ended
from .._format.records import MARK, Write
from .._langgraph.loop import Loop
from .._options import LostInput, Options, RestoreFactory
from . import losses


class _Input(NamedTuple):
    """A stored Send, or the graph's own input in the form of a Send."""

    send: Any
    will_run: bool


class UntrackedValues:
    def __init__(self, loop: Loop, options: Options, parent: UntrackedValues | None) -> None:
        self._loop = loop
        self._options = options
        self._parent = parent
        self._own_keys = loop.untracked_keys
        # The `update` of the caller's Command.
        self._supplied: dict[str, Any] = parent._supplied if parent else loop.update
        # The supplied keys that replaced a lost value. They serve this run, and are never stored.
        self._restored_keys: set[str] = parent._restored_keys if parent else set()
        # Keys that are untracked in a graph above, and that this graph does not have.
        self._foreign_keys: tuple[str, ...] = ()
        # The untracked values in this subgraph's input.
        self._inherited: dict[str, Any] = {}
        if parent:
            above = parent._own_keys + parent._foreign_keys
            self._foreign_keys = tuple(key for key in above if key not in loop.keys)
            input = loop.input if isinstance(loop.input, dict) else {}
            keys = self._own_keys + self._foreign_keys
            self._inherited = {key: input[key] for key in keys if input.get(key) is not None}
        # Losses that a Send in memory no longer shows, by `id(send)`. Each entry keeps its Send.
        self._known_losses: dict[int, tuple[Send, Loss]] = {}
        # The keys that have a factory, had a value before the run, and may be empty now.
        self._to_restore: list[str] = []
        self._guesses_losses = False
        scrubs_foreign_keys = self._foreign_keys and options.scrub
        self.is_idle = not (self._own_keys or self._supplied or scrubs_foreign_keys)

    # Resuming

    def restore(self, step: PendingWrites, skipped: Collection[str], *, is_marked: bool) -> None:
        """Give each task that will run its lost values, or raise `MissingInputError`.

        `is_marked` is False if the step may have been stored unwrapped, with no record of losses.
        """
        written = self._loop.checkpoint["channel_versions"]
        self._to_restore = [
            k for k in self._own_keys if k in self._options.restore and k in written
        ]
        self._guesses_losses = bool(self._to_restore) and not (is_marked or self._has_marks(step))
        if self._parent:
            self._restore_inherited(step)
        if self._guesses_losses or self._has_marks(step):
            self._restore_inputs(step, skipped)
        self.restore_channels()

    def restore_channels(self) -> None:
        """Before each step of a resume: a factory also serves the plain nodes that read its key."""
        loop = self._loop
        for key in list(self._to_restore):
            readers = [node for node in loop.triggered_nodes() if loop.reads(node, key)]
            if readers and loop.read(key) is None:
                state = {k: v for k in loop.schema.public if (v := loop.read(k)) is not None}
                lost = LostInput(key, readers[0], state, loop.config)
                loop.write(key, [self._make(self._options.restore[key], lost)])
            if readers:
                self._to_restore.remove(key)

    def _restore_inherited(self, step: PendingWrites) -> None:
        """A resumed subgraph ignores its input, so put the parent's values into its channels."""
        checkpoint = self._loop.checkpoint
        versions = checkpoint["versions_seen"].get(marks.INHERITED, {})
        for write in step.all_output:
            for key in marks.load_overwritten(*write):
                versions.pop(key, None)
        for key, version in versions.items():
            is_still_the_parents = version == checkpoint["channel_versions"].get(key)
            if is_still_the_parents and key in self._inherited and key in self._own_keys:
                self._loop.write(key, [self._inherited[key]])

    def _has_marks(self, step: PendingWrites) -> bool:
        values = self._loop.checkpoint["channel_values"]
        writes = (*step.command_writes, *step.all_output)
        sends = [value for channel, value in writes if channel == lg.TASKS]
        sends += values.get(lg.TASKS) or ()
        args = (values.get(START), *(getattr(send, "arg", None) for send in sends))
        if any(isinstance(arg, dict) and MARK in arg for arg in args):
            return True
        return not self.is_idle and any(map(marks.lost_inside, args))

    def _restore_inputs(self, step: PendingWrites, skipped: Collection[str]) -> None:
        """Inputs are in three places, which are handled together. Afterwards none has a mark."""
        loop = self._loop
        finished = self._finished_tasks(step)
        running = {
            task.send_index
            for id, task in loop.next_tasks().items()
            if id not in finished and id not in skipped
        }
        # 1. The Sends of this step.
        sends = list(loop.read(lg.TASKS, ()))
        inputs = [_Input(send, index in running) for index, send in enumerate(sends)]
        # 2. Sends for the next step, from tasks that finished beside a paused one.
        writes = loop.pending_writes
        queued = [
            n for n, write in enumerate(writes) if write[1] == lg.TASKS and write[0] in finished
        ]
        inputs += [_Input(writes[n][2], True) for n in queued]
        # 3. The graph's own input, if the first step has not run yet.
        graph_input = loop.read(START)
        if graph_input is not None:
            inputs.append(_Input(Send(START, graph_input), None in running))

        restored = self._restored(inputs)
        if all(new is old.send for new, old in zip(restored, inputs, strict=True)):
            return
        self.is_idle = False
        if sends:
            loop.write(lg.TASKS, restored[: len(sends)])
        for n, send in zip(queued, restored[len(sends) :], strict=False):
            writes[n] = (writes[n][0], lg.TASKS, send)
        if graph_input is not None:
            loop.write(START, [restored[-1].arg])

    def _finished_tasks(self, step: PendingWrites) -> set[str]:
        if self._loop.reruns_finished_tasks:
            return set()
        tasks = step.output if step.handled else self._loop.next_tasks()  # error handlers count too
        return set(filter(step.finished, tasks))

    def _restored(self, inputs: list[_Input]) -> list[Any]:
        """Each Send without its mark and, if its task will run, with its lost values."""
        sends = [input.send for input in inputs]
        gaps = {index: gap for index, send in enumerate(sends) if (gap := self._gap_in(send))}
        sources = losses.Sources(
            supplied=self._supplied,
            parent=self._inherited,
            above=set(self._channels_above()),
            factories=self._options.restore,
            optional=self._options.allow_missing,
        )
        # Check all tasks before calling any factory, which may open a connection.
        missing = losses.missing((gap for n, gap in gaps.items() if inputs[n].will_run), sources)
        if missing.keys:
            raise self._error(missing.keys, updatable=missing.updatable)
        for index, gap in gaps.items():
            arg = self._fill(gap, sources) if inputs[index].will_run else gap.arg
            send = losses.with_arg(sends[index], arg)
            sends[index] = send
            if keys := tuple(key for key in gap.loss.keys if key not in gap.inside):
                self._known_losses[id(send)] = (send, gap.loss._replace(keys=keys))
        return sends

    def _gap_in(self, send: Any) -> losses.Gap | None:
        arg, loss = marks.split_loss(getattr(send, "arg", None))
        loss = loss or Loss()
        if self._guesses_losses and isinstance(arg, dict):
            lacking = (key for key in self._to_restore if key not in arg)
            loss = Loss(tuple(key for key in lacking if self._loop.reads(send.node, key)))
        inside = tuple(key for key in marks.lost_inside(arg) if key not in loss.keys)
        loss = loss._replace(keys=loss.keys + inside)
        return losses.Gap(send.node, arg, loss, inside) if loss.keys else None

    def _fill(self, gap: losses.Gap, sources: losses.Sources) -> Any:
        values = {}
        for key in gap.loss.keys:
            if (factory := sources.find(key, gap.loss)) is not None:
                rest = dict(marks.fields_of(losses.filled(gap.arg, {})))
                values[key] = self._make(factory, LostInput(key, gap.node, rest, self._loop.config))
        self._restored_keys.update(key for key in gap.loss.keys if key in self._supplied)
        at_top = {key: value for key, value in values.items() if key not in gap.inside}
        return losses.with_fields(losses.filled(gap.arg, values), at_top)

    def _make(self, factory: RestoreFactory, lost: LostInput) -> Any:
        try:
            return _not_a_coroutine(factory(lost))
        except Exception as error:
            raise self._error({lost.node: [lost.key]}, factory_error=error) from error

    def _error(self, missing: dict[str, list[str]], **details: Any) -> MissingInputError:
        protected = self._options.protect_pauses
        return MissingInputError(self._loop.thread_id, missing, protected=protected, **details)

    def _channels_above(self) -> Iterator[str]:
        if self._parent:
            yield from self._parent._loop.keys
            yield from self._parent._channels_above()

    # Storing

    def remember_sends(self) -> None:
        """Under `durability="exit"` a Send is stored after its task ran, which may pop its keys."""
        if self.is_idle or not (sends := self._loop.read(lg.TASKS)):
            return
        queued = [write[2] for write in self._loop.pending_writes if write[1] == lg.TASKS]
        found = ((send, self._loss_of(send)) for send in (*sends, *queued))
        self._known_losses = {id(send): (send, loss) for send, loss in found if loss}

    def for_batch(self, writes: Sequence[Write], task: str) -> Sequence[Write]:
        """A batch that LangGraph is about to store, marked and scrubbed."""
        if any(channel == lg.TASKS for channel, _ in writes):
            writes = self._with_marked_sends(writes, task)
        if task == lg.NULL_TASK_ID:
            writes = [write for write in writes if not self._is_for_this_run_only(write[0])]
        if self._options.scrub:
            writes = self._scrubber().writes(writes)
        if self._inherited and writes and (keys := self._overwritten_keys(task)):
            writes = [*writes, marks.dump_overwritten(keys)]
        return writes

    def for_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """The loop's own copy of a checkpoint that it is about to store, marked and scrubbed."""
        loop = self._loop
        values = checkpoint["channel_values"]
        if values.get(lg.TASKS):
            values[lg.TASKS] = list(map(self._marked, loop.read(lg.TASKS), values[lg.TASKS]))
        inherited_versions = {
            key: checkpoint["channel_versions"][key]
            for key, value in self._inherited.items()
            if key in self._own_keys and loop.read(key) is value
        }
        if inherited_versions:
            checkpoint["versions_seen"].setdefault(marks.INHERITED, {}).update(inherited_versions)
        return self._scrubber().checkpoint(checkpoint) if self._options.scrub else checkpoint

    def for_result(self, result: Any) -> Any:
        """A result that we store although LangGraph would not. It may be for a graph above."""
        if not self.is_idle:
            result = losses.Scrubber(self._own_keys).result(result)
        return self._parent.for_result(result) if self._parent else result

    def _with_marked_sends(self, writes: Sequence[Write], task: str) -> list[Write]:
        # LangGraph has already stripped the Sends in `writes`, except under durability="exit".
        originals = self._loop.writes_of(task) if self._loop.stores_every_step else ()
        original_sends = (value for channel, value in originals if channel == lg.TASKS)
        marked = []
        for channel, value in writes:
            if channel == lg.TASKS:
                value = self._marked(next(original_sends, value), value)
            marked.append((channel, value))
        return marked

    def _marked(self, original: Any, to_store: Any) -> Any:
        """The Send `to_store`, with a mark that names what it lacks of the `original`."""
        loss = self._loss_of(original)
        if loss is None:
            return to_store
        if to_store is not original:
            # LangGraph has stripped it, into a new Send and dict that nothing else refers to.
            to_store.arg[MARK] = marks.dump_loss(loss)
            return to_store
        if self._options.scrub or any(key not in original.arg for key in loss.keys):
            return losses.with_arg(original, losses.strip(original.arg, loss))
        return original  # under durability="exit", and before 1.0.2, LangGraph stores it whole

    def _loss_of(self, send: Any) -> Loss | None:
        if id(send) in self._known_losses:
            return self._known_losses[id(send)][1]
        return losses.loss_of(getattr(send, "arg", None), self._own_keys, self._inherited)

    def _overwritten_keys(self, task: str) -> list[str]:
        """The inherited keys to which a task that has finished wrote a value of its own."""
        writes = self._loop.writes_of(task) if task != lg.NULL_TASK_ID else ()
        if how_task_ended(writes) == "failed":
            return []
        written = dict(writes)
        return [
            key for key, value in self._inherited.items() if written.get(key, value) is not value
        ]

    def _is_for_this_run_only(self, key: str) -> bool:
        """Whether a key of `Command(update=...)` only supplies a value for lost inputs."""
        if key in self._restored_keys:
            return key in self._own_keys or key not in self._loop.keys
        if key not in self._supplied or key in self._loop.keys:
            return False
        return self._options.scrub or key in self._loop.untracked_keys_below

    def _scrubber(self) -> losses.Scrubber:
        if self._loop.is_state_graph:
            return losses.Scrubber(
                self._own_keys, self._inherited, self._foreign_keys, self._loop.schema
            )
        # An `@entrypoint` receives its whole input, including the keys that it does not declare.
        return losses.Scrubber(self._own_keys + self._foreign_keys, self._inherited)


def _not_a_coroutine(value: Any) -> Any:
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("A restore factory returned a coroutine. Await it, and use update=.")
    return value
