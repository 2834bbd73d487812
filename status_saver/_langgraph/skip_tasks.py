"""Leaves waiting tasks out of a loop's first step, and still ends that step as a pause."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, Send

from .. import _names as lg
from .loop import Loop

_MODES_THAT_SHOW_TASKS = frozenset({"checkpoints", "debug", "tasks"})


class SkippedTasks:
    def __init__(self, loop: Loop, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """`questions` has the listed questions of each task to skip, by task id."""
        self._loop = loop
        self._questions = questions
        self._removed: dict[str, Any] = {}
        self._tick = loop.raw.tick
        vars(loop.raw)["tick"] = self._first_tick

    def add_questions_to(self, pause: GraphInterrupt) -> None:
        """The step has paused. Put the skipped questions into the stream, result and `pause`."""
        if not self._removed:
            return
        raw = self._loop.raw
        questions = list(pause.args[0] if pause.args else ())
        tasks_that_ran = raw.tasks
        raw.tasks = self._removed  # the loop reports only on tasks that it has
        for id in self._removed:
            self._loop.report(id, self._questions[id])
            questions += self._questions[id]
        raw.tasks = tasks_that_ran
        pause.args = (tuple(questions),)

    def _first_tick(self) -> bool:
        """`tick` prepares a step's tasks, and `after_tick` applies their writes."""
        raw = self._loop.raw
        del vars(raw)["tick"]
        shows_tasks = raw.stream and not _MODES_THAT_SHOW_TASKS.isdisjoint(raw.stream.modes)
        has_tasks = self._tick() if shows_tasks else self._tick_without_skipped_sends()
        if not has_tasks:
            return False
        for id in list(raw.tasks):
            if id in self._questions:
                self._removed[id] = raw.tasks.pop(id)
        if self._removed:
            vars(raw)["after_tick"] = _pause  # even if all the other tasks finish
        return True

    def _tick_without_skipped_sends(self) -> bool:
        """Preparing a task scans all of the step's writes, which is slow with 1,000 Sends."""
        raw = self._loop.raw
        tasks = self._loop.next_tasks()
        raw.checkpoint_pending_writes = [
            (task, channel, value)
            for task, channel, value in raw.checkpoint_pending_writes
            if task not in self._questions
            if not (channel == lg.RESUME and isinstance(value, dict))  # our own records
        ]
        skipped = {
            task.send_index: id
            for id, task in tasks.items()
            if task.send_index is not None and id in self._questions
        }
        if not skipped or len(skipped) == len(tasks):  # a step with no task would end the graph
            return self._tick()
        for index, id in skipped.items():  # stand-ins, with just what a report reads from a task
            config = {"tags": raw.nodes[tasks[id].node].tags or ()}
            self._removed[id] = SimpleNamespace(config=config, path=(lg.PUSH, index, False))
        channels: Any = raw.channels
        real_channel = channels[lg.TASKS]
        sends = _SendsWithGaps(self._loop.read(lg.TASKS), skipped)
        channels[lg.TASKS] = SimpleNamespace(is_available=lambda: True, get=lambda: sends)
        try:
            return self._tick()
        finally:
            channels[lg.TASKS] = real_channel


class _SendsWithGaps(list[Send]):
    """A list of Sends that looks empty while LangGraph is looking at a skipped one.

    A Send's task id depends on its index, so skipped Sends cannot simply be removed. But LangGraph
    ignores a Send whose index is not below `len(sends)`. If a release stops doing so, it prepares
    every Send, which is only slower.
    """

    def __init__(self, sends: Sequence[Send], skipped: Collection[int]) -> None:
        super().__init__(sends)
        self._skipped = skipped
        self._shown_length = len(sends)

    def __iter__(self) -> Iterator[Send]:
        length = super().__len__()
        for index in range(length):
            self._shown_length = 0 if index in self._skipped else length
            yield self[index]
        self._shown_length = length

    def __len__(self) -> int:
        return self._shown_length


def _pause() -> None:
    raise GraphInterrupt(())
