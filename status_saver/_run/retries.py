"""Keeps a retry policy from losing the questions and answers of `@task`s and subgraphs.

LangGraph gives the `@task`s and subgraphs of each attempt new ids (see `_langgraph/tasks.py`),
so they all start afresh. That suits a node that rejects a model's output and wants another try.
It is wrong once a question is involved. There are two cases:

1. A question has been asked in or below the node. The retry then uses the ids of the attempt before
   it, as a resume would. Finished `@task`s return their stored results, subgraphs continue from
   their checkpoints, and answers reach their questions.
2. No question has been asked yet. The retry starts afresh, as it does unwrapped. If the new attempt
   asks, an `Attempt` record stores where its counting began, so that a resume finds the same ids.
"""

from __future__ import annotations

from collections.abc import Callable

from .. import _ops as ops
from .._format.pending_writes import PendingWrites
from .._format.records import Attempt, RecordWrite, record_write
from .._langgraph.hooks import Hooks
from .._langgraph.loop import Loop
from .._langgraph.tasks import CallCounters, RunningTask
from .._resume.task_answers import TaskAncestry


class Retries:
    """The retries in the current step of one graph."""

    def __init__(
        self,
        loop: Loop,
        hooks: Hooks,
        parent: Retries | None,
        has_answers: Callable[[str], bool],
    ) -> None:
        """`has_answers` tells whether the run has an answer for a task, or for one below it."""
        self._loop = loop
        self._hooks = hooks
        self._parent = parent
        self._has_answers = has_answers
        self._attempts: dict[str, Attempt] = {}  # the current attempt, by task id
        self._unsaved: set[str] = set()
        self._asked: set[str] = set()  # tasks that have asked in this run, and their callers

    def prepare(self, task: RunningTask, stored: PendingWrites) -> None:
        """Call this before a task starts, if the task has a retry policy or a stored `Attempt`.

        `stored` is what earlier runs wrote for its step.
        """
        attempt = self._attempts.get(task.id) or stored.attempts.get(task.id)
        self._attempts[task.id] = attempt or Attempt(task.id, 0, 0)
        counters = task.take_over_counters()
        self._rewind(task.id, counters)
        task.before_each_retry(lambda: self._before_retry(task.id, counters, stored))

    def question_asked(self, ancestry: TaskAncestry) -> list[RecordWrite]:
        """The task at the end of `ancestry` has asked. Returns the records for a later resume."""
        self._asked.update(ancestry)
        records = self._parent.question_asked(ancestry) if self._parent else []
        for task_id in self._unsaved.intersection(ancestry):
            self._unsaved.discard(task_id)
            records.append(record_write(self._loop.write_config, self._attempts[task_id]))
        return records

    def _before_retry(
        self, task_id: str, counters: CallCounters, stored: PendingWrites
    ) -> ops.Op[None]:
        # A `@task` of the failed attempt may be about to ask, or be in the middle of a payment.
        yield from self._hooks.wait_for_calls_of(task_id)
        if self._involves_a_question(task_id, stored):
            self._hooks.forget_calls_of(task_id)
            self._rewind(task_id, counters)
            return
        attempt = Attempt(task_id, counters.calls.next, counters.subgraphs.next)
        if attempt != self._attempts[task_id]:
            self._attempts[task_id] = attempt
            self._unsaved.add(task_id)

    def _involves_a_question(self, task_id: str, stored: PendingWrites) -> bool:
        if task_id in self._asked or task_id in stored.asked or task_id in stored.attempts:
            return True
        if self._has_answers(task_id):
            return True
        nodes = self._loop.node_task_ids
        return any(stored.has_unknown_caller(id, nodes) for id in stored.questions)

    def _rewind(self, task_id: str, counters: CallCounters) -> None:
        counters.calls.next = self._attempts[task_id].calls
        counters.subgraphs.next = self._attempts[task_id].subgraphs
