"""The pace of a resume that finds its thread held, and what it saw when it arrived.

An answer that has to wait may only go to a question that its sender can have seen: one that was
stored, or streamed by a run of this process, at the moment that it came.
"""

from __future__ import annotations

from collections.abc import Collection

from .answers import Edition, is_repeat
from .history import History
from .request import Request

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
# A run in another process streams a question a moment before the store shows it.
_STREAM_LEAD = 0.05


class Wait:
    def __init__(self, request: Request, asked: Collection[Edition] | None, timeout: float) -> None:
        """`asked` is None if the holder is in another process."""
        self.seen = set(asked or ())
        self.repeat = False
        values = {id: answer.value for id, answer in request.answers.items()}
        self._answer, self._timeout = values.get("", values or None), timeout
        self._remote = asked is None
        self._arrived = False
        self._next_look = 0.0
        self._pause = _FIRST_PAUSE

    def should_look(self, elapsed: float) -> bool:
        return self._answer is not None and elapsed >= self._next_look

    def look(self, history: History, elapsed: float) -> None:
        """Take in the state of the thread, which the holder is still changing."""
        step = history.step
        if not self._arrived:
            self.seen.update(map(step.version, step.open))
            idle = not (step.open or any(answer.stands for answer in step.answers.values()))
            self._arrived = not (self._remote and idle and self._next_look == 0)
        self.repeat = is_repeat(self._answer, history, self.seen)
        self._next_look = max(_STREAM_LEAD, 2 * elapsed)

    @property
    def may_try(self) -> bool:
        """False until it has seen what it will count as open on arrival."""
        return self._arrived or self._answer is None

    def pause(self, elapsed: float) -> float | None:
        """How long to sleep before the next try. None if the time is up."""
        if elapsed >= self._timeout:
            return None
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return min(pause, self._timeout - elapsed)
