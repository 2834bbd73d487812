"""Leaves tasks of a loop's first step asleep, and ends that step as the pause that it is."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, Send

from . import names as lg
from .loop import Loop

_SHOW_TASKS = frozenset({"checkpoints", "debug", "tasks"})


class Sleepers:
    def __init__(self, loop: Loop, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """`questions` are those that each task lists."""
        self._loop, self._questions = loop, questions
        self._tasks: dict[str, Any] = {}
        self._tick, vars(loop.raw)["tick"] = loop.raw.tick, self._first_tick

    def report(self, pause: GraphInterrupt) -> None:
        """The step has paused: put their questions into the stream, the result and the pause."""
        raw, asked = self._loop.raw, list(pause.args[0] if pause.args else ())
        if self._tasks:
            awake, raw.tasks = raw.tasks, self._tasks
            for id in self._tasks:
                self._loop.report(id, self._questions[id])
                asked += self._questions[id]
            raw.tasks, pause.args = awake, (tuple(asked),)

    def _first_tick(self) -> bool:
        raw = self._loop.raw
        del vars(raw)["tick"]
        shows_tasks = raw.stream and not _SHOW_TASKS.isdisjoint(raw.stream.modes)
        if not (self._tick() if shows_tasks else self._tick_quickly()):
            return False
        self._tasks |= {id: raw.tasks.pop(id) for id in list(raw.tasks) if id in self._questions}
        if self._tasks:
            vars(raw)["after_tick"] = _pause
        return True

    def _tick_quickly(self) -> bool:
        """To prepare a task is most of what it costs, and scans all of the step's rows."""
        raw, asleep, tasks = self._loop.raw, self._questions, self._loop.next_tasks()
        raw.checkpoint_pending_writes = [
            row
            for row in raw.checkpoint_pending_writes
            if row[0] not in asleep and not (row[1] == lg.RESUME and isinstance(row[2], dict))
        ]
        sends = {
            task.send: id for id, task in tasks.items() if task.send is not None and id in asleep
        }
        if not 0 < len(sends) < len(tasks):  # a step with no task would end the graph
            return self._tick()
        for n, id in sends.items():  # all that a report needs of a task
            config = {"tags": raw.nodes[tasks[id].node].tags or ()}
            self._tasks[id] = SimpleNamespace(config=config, path=(lg.PUSH, n, False))
        channels: Any = raw.channels
        channel, some = channels[lg.TASKS], _SomeSends(self._loop.read(lg.TASKS), sends)
        channels[lg.TASKS] = SimpleNamespace(is_available=lambda: True, get=lambda: some)
        try:
            return self._tick()
        finally:
            channels[lg.TASKS] = channel


class _SomeSends(list[Send]):
    """LangGraph goes through a step's Sends, and passes over one whose index is out of range.

    If a release does that otherwise, it prepares them all, which only takes longer.
    """

    def __init__(self, sends: Sequence[Send], skipped: Collection[int]) -> None:
        super().__init__(sends)
        self._skipped, self._count = skipped, len(sends)

    def __iter__(self) -> Iterator[Send]:
        whole = self._count
        for n in range(whole):
            self._count = 0 if n in self._skipped else whole
            yield self[n]
        self._count = whole

    def __len__(self) -> int:
        return self._count


def _pause() -> None:
    raise GraphInterrupt(())
