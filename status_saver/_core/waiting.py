"""The pace of a resume that finds its thread held, and what it saw when it came.

An answer that has to wait may only go to a question that its sender can have seen: one that was
stored, or streamed by a run of this process, at the moment that it came.
"""

from __future__ import annotations

from collections.abc import Collection

from .history import History
from .request import NO_ID, Request
from .step import Version

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
# A run in another process streams a question a moment before the store shows it.
_STREAM_LEAD = 0.05


class Wait:
    def __init__(self, request: Request, asked: Collection[Version] | None, timeout: float) -> None:
        """`asked` is what the holder has streamed, or None if it is in another process."""
        self.seen = set(asked or ())
        self.repeat = False  # the holder has the same answers, so there is nothing to wait for
        self.may_try = not request.answers  # not before it knows what its sender can have seen
        self._request, self._timeout = request, timeout
        self._remote = asked is None
        self._next_look = 0.0
        self._pause = _FIRST_PAUSE

    def should_look(self, elapsed: float) -> bool:
        return bool(self._request.answers) and elapsed >= self._next_look

    def look(self, history: History, elapsed: float) -> None:
        """Take in the state of the thread, which the holder is still changing."""
        step = history.step
        if not self.may_try:
            self.seen.update(map(step.version, step.open))
            idle = not (step.open or any(answer.stands for answer in step.answers.values()))
            self.may_try = not (self._remote and idle and self._next_look == 0)
        self.repeat = self._is_repeat(history)
        self._next_look = max(_STREAM_LEAD, 2 * elapsed)

    def pause(self, elapsed: float) -> float | None:
        """How long to sleep before the next try. None if the time is up."""
        if elapsed >= self._timeout:
            return None
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return min(pause, self._timeout - elapsed)

    def _is_repeat(self, history: History) -> bool:
        waiting = {version[0] for version in self.seen if not _answered_since(history, version)}
        answers = self._request.answers
        if NO_ID in answers:
            return not waiting and any(closed.repeats(answers[NO_ID]) for closed in history.last)
        return all(
            id not in waiting and (closed := history.find(id)) and closed.repeats(answer)
            for id, answer in answers.items()
        )


def _answered_since(history: History, version: Version) -> bool:
    id, resume_no = version
    if answer := history.step.answer_to.get(id):
        return answer.state != "unseen" and answer.resume_no > resume_no
    return history.find(id) is not None  # the thread has moved on
