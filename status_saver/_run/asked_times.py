"""Records when a top-level step asked its questions, if its checkpoint's time would be wrong.

Suppose that a node asks "Who?" on Monday, gets its answer on Friday, and then asks "How much?".
Both questions belong to Monday's checkpoint, so a deadline of two days would end the second
question at once. The run therefore stores the time of each such late question. All the times go
into one record, which is written when the step's last task has ended.
"""

from __future__ import annotations

import threading
from collections.abc import Collection
from datetime import timedelta

from langgraph.types import Interrupt

from .. import _io as io
from .._langgraph.loop import Loop
from .._resume.matching import QuestionMatcher
from .._store.digest import same
from .._store.pending_writes import PendingWrites, id_of
from .._store.records import AskedTimes, record_write
from .._store.thread_status import parse_time
from .write_queue import WriteQueue

_CLOSE_ENOUGH = timedelta(seconds=1)


class AskedTimesRecorder:
    """For the one step of a run in which questions are asked, as the run ends with that step."""

    def __init__(self, loop: Loop, matcher: QuestionMatcher, queue: WriteQueue) -> None:
        self._loop = loop
        self._matcher = matcher
        self._queue = queue
        self._mutex = threading.Lock()
        self._paused: set[str] = set()
        self._times: dict[str, str] = {}
        self._still_running: set[str] = set()
        self._checkpoint_id = ""
        self.has_unsaved = False

    def task_paused(
        self,
        task: str,
        questions: Collection[Interrupt],
        stored: PendingWrites | None,
        skipped: Collection[str],
    ) -> None:
        """`stored` is what earlier runs wrote for the step, or None if this run began the step."""
        now = io.now()
        with self._mutex:
            self._paused.add(task)
            late = [id_of(q) for q in questions if self._is_late(q, stored, now)]
            if not late:
                return
            if self._checkpoint_id != self._loop.checkpoint["id"]:
                self._checkpoint_id = self._loop.checkpoint["id"]
                self._times = _times_to_keep(stored) if stored else {}
                self._still_running = self._loop.node_tasks_without_output - {*skipped}
                self._still_running -= self._paused
            self._times |= dict.fromkeys(late, now)
            self.has_unsaved = True

    def task_ended(self, task: str) -> None:
        """Store before a stream's reader gets the last question, and with it the thread's lock."""
        with self._mutex:
            self._still_running.discard(task)
            is_last = not self._still_running
        if is_last:
            self.store()

    def store(self) -> None:
        if self.has_unsaved and self._checkpoint_id == self._loop.checkpoint["id"]:
            self._queue.add([record_write(self._loop.write_config, AskedTimes(dict(self._times)))])
        self.has_unsaved = False

    def _is_late(self, question: Interrupt, stored: PendingWrites | None, now: str) -> bool:
        if stored is None:
            delay = parse_time(now) - parse_time(self._loop.checkpoint["ts"])
            # Under durability="exit", the checkpoint gets the time at which the run ends.
            return self._loop.stores_every_step and delay > _CLOSE_ENOUGH
        id = id_of(question)  # a question that is compared gets a new id when it changes
        before = stored.open.get(id) or stored.correctable.get(id)
        if before is None:
            return True
        is_compared = self._matcher.is_approval(question.value)
        return not (is_compared or same(before.interrupt.value, question.value))


def _times_to_keep(stored: PendingWrites) -> dict[str, str]:
    return {id: time for id, time in stored.asked_at.items() if id in stored.questions}
