"""What a resume keeps track of while it waits for another run to release the thread's lock.

Suppose that Ann double-clicks "yes". The first click takes the lock, pays, and asks the next
question. If the second click simply waited and then ran, it would approve a question that Ann has
never seen. So an answer that has to wait may go only to a question that existed when the answer
arrived: one that was stored, or that a run in this process had already streamed.
"""

from __future__ import annotations

from collections.abc import Collection

from .history import History
from .request import NO_ID, Request

_STREAM_LEAD = 0.05
"""Seconds by which a run in another process may stream a question before the store shows it."""


class WaitingResume:
    def __init__(self, request: Request, streamed: Collection[str] | None) -> None:
        """`streamed` is what the lock's holder has asked, or None if it is in another process."""
        self.seen = set(streamed or ())
        """The ids of the questions that the sender can have seen."""
        self.is_repeat = False
        """The holder is working on the same answers, so there is nothing to wait for."""
        self.may_take_lock = not request.answers
        """False until `seen` is complete."""
        self._request = request
        self._holder_is_remote = streamed is None
        self._next_look = 0.0

    def should_look(self, elapsed: float) -> bool:
        """Whether it is time to read the thread again. The intervals double."""
        return bool(self._request.answers) and elapsed >= self._next_look

    def look(self, history: History, elapsed: float) -> None:
        """Take in the present state of the thread, which the holder is still changing."""
        step = history.step
        if not self.may_take_lock:
            self.seen.update(step.open)
            has_answers = any(answer.is_active for answer in step.answers.values())
            is_first_look = self._next_look == 0
            question_may_be_on_its_way = self._holder_is_remote and not (step.open or has_answers)
            self.may_take_lock = not (is_first_look and question_may_be_on_its_way)
        self.is_repeat = self._holder_has_the_answers(history)
        self._next_look = max(_STREAM_LEAD, 2 * elapsed)

    def _holder_has_the_answers(self, history: History) -> bool:
        still_open = {id for id in self.seen if not _is_answered(history, id)}
        answers = self._request.answers
        if NO_ID in answers:
            is_resent = any(last.repeats(answers[NO_ID]) for last in history.last_answers)
            return is_resent and not still_open
        for id, answer in answers.items():
            closed = history.find(id)
            if id in still_open or closed is None or not closed.repeats(answer):
                return False
        return True


def _is_answered(history: History, id: str) -> bool:
    return id not in history.step.open and history.find(id) is not None
