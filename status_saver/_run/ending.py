"""What a run stores as its top-level graph ends, so that later readers can tell why it stopped.

In the store, a breakpoint, the recursion limit and a crash all leave a checkpoint with work to do.
`recover` must continue only the last, so the other two get a record.
"""

from __future__ import annotations

from .._langgraph.hooks import GraphEnd
from .._langgraph.loop import Loop
from .._resume.task_answers import TrackedAnswer
from .._store.records import Breakpoint, Marker, Record
from .run import Run
from .write_queue import WriteQueue, record_write


class RunEnding:
    def __init__(self, run: Run, loop: Loop, queue: WriteQueue, *, has_moved_on: bool) -> None:
        """`has_moved_on` says that the run has made a checkpoint since the one that it loaded."""
        self._run = run
        self._answers = run.answers
        self._loop = loop
        self._queue = queue
        self._has_moved_on = has_moved_on

    def finish(self, how: GraphEnd) -> None:
        """Raises if a task finished without asking for its answer, under `match_questions`."""
        answers = self._answers
        if how == "drained" and not self._has_moved_on:
            self._store_answers(answers.unsaved())  # no task has started, so none is stored yet
            return
        if not answers.is_open:
            # Under durability="exit", no write has followed the end of the resumed step.
            self._store_answers(answers.unsaved())
        if how == "failed":
            self._store_answers(answers.run_failed())
        if how == "out of steps":
            self._store_record(Marker("out_of_steps", {}))
        if self._has_moved_on:
            answers.step_ended()

        lost_answer = self._run.has_lost_an_answer(())
        if how == "paused":
            if self._run.tasks_at_breakpoints:
                self._store_breakpoint(lost_answer=False)
        elif how == "breakpoint" or lost_answer:
            self._store_breakpoint(lost_answer=lost_answer)
        if how == "failed":
            return
        if lost_answer:
            self._run.report_lost_answer()
        else:
            answers.log_unconsumed()

    def _store_breakpoint(self, *, lost_answer: bool) -> None:
        answers = self._answers
        last_resume = self._run.first.history.step.last_resume
        if answers.is_open:
            answers.reached_breakpoint()
            self._store_answers(answers.unsaved())
            last_resume = answers.last_resume
        self._store_record(Breakpoint(0 if self._has_moved_on else last_resume, lost_answer))

    def _store_answers(self, answers: list[TrackedAnswer]) -> None:
        if answers:
            self._queue.add_records(self._answers.writes_for(answers))

    def _store_record(self, record: Record) -> None:
        self._loop.store_now()  # a record must not be stored before its checkpoint
        self._queue.add_records([record_write(self._loop.write_config, record)])
