"""Which tasks a resume skips.

Unwrapped, answering one of 1,000 open questions enters all 1,000 tasks, and 999 of them run up to
their `interrupt()` again. Under `protect_pauses=True`, a task with nothing new to do is skipped.

A task that awaits a correction is always skipped. Otherwise Ann's bad answer would be delivered
again, and raise, in the run that brings Bob's answer to another question. A task that was only
cancelled, as asyncio does when a sibling fails, has not rejected its answer, and so runs again.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import filterfalse

from langgraph.types import Interrupt

from .._format.pending_writes import PendingWrites


def tasks_to_skip(
    step: PendingWrites,
    answered: Collection[str | None],
    node_tasks: Collection[str],
    *,
    skips_waiting: bool,
) -> dict[str, tuple[Interrupt, ...]]:
    """The tasks that would only pause again, each with the questions that it lists.

    Args:
        answered: The ids of the questions that this run brings answers for.
        node_tasks: The ids of the step's tasks that are not `@task`s.
        skips_waiting: Also skip the tasks whose questions are open.
    """
    # A task that crashed after it was given an answer has work to do as well.
    interrupted = {answer.id for answer in step.in_progress if answer.id not in step.correctable}
    with_work = [id for id in step.questions if id in answered or id in interrupted]
    if _any_task_may_be_a_caller(step, answered, with_work, node_tasks):
        return {}

    must_run = {task for id in with_work for task in step.questions[id].listed_by}
    awaiting_correction: list[str] = []
    for id, question in step.correctable.items():
        if id in answered:
            must_run.update(question.listed_by)
        elif any(task in node_tasks for task in question.listed_by):
            awaiting_correction += filterfalse(step.was_cancelled, question.listed_by)
    must_run.update(set(filter(step.failed, step.errors)).difference(awaiting_correction))
    waiting = (*(step.unanswered if skips_waiting else ()), *awaiting_correction)
    return {task: step.listed(task) for task in waiting if task not in must_run}


def _any_task_may_be_a_caller(
    step: PendingWrites,
    answered: Collection[str | None],
    with_work: list[str],
    node_tasks: Collection[str],
) -> bool:
    """Whether a `@task` has work to do, and the store does not show which node would call it."""
    for id in with_work:
        has_finished = any(map(step.will_not_rerun, step.questions[id].listed_by))
        if not has_finished and step.has_unknown_caller(id, node_tasks):
            return True
    # A correction for such a `@task` inside a subgraph. No task of this graph lists its question.
    return any(id in step.answer_to and id not in step.questions for id in answered)
