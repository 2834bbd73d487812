"""Leaves tasks of a loop's first step asleep, and ends that step as the pause that it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, PregelExecutableTask

from . import names as lg
from .loop import Loop


class Sleepers:
    def __init__(self, loop: Loop, questions: Mapping[str, Sequence[Interrupt]]) -> None:
        """`questions` are those that each task lists."""
        self._loop, self._questions = loop, questions
        self._tasks: dict[str, PregelExecutableTask] = {}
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
        raw, asleep = self._loop.raw, self._questions
        del vars(raw)["tick"]
        if not (raw.stream and raw.stream.modes & {"checkpoints", "debug"}):
            # LangGraph scans all rows for each task that it prepares, and needs none of these.
            raw.checkpoint_pending_writes = [
                row
                for row in raw.checkpoint_pending_writes
                if row[0] not in asleep and not (row[1] == lg.RESUME and isinstance(row[2], dict))
            ]
        if not self._tick():
            return False
        self._tasks = {id: raw.tasks.pop(id) for id in list(raw.tasks) if id in asleep}
        if self._tasks:
            vars(raw)["after_tick"] = _pause
        return True


def _pause() -> None:
    raise GraphInterrupt(())
