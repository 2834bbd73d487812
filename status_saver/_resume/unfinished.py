"""Whether a thread has approved work left, which new input would drop.

Suppose that Ann approves a payment, and the worker dies between the nodes `approve` and `pay`:

    checkpoint 1   the input
    checkpoint 2   next: approve     has Ann's answer
    checkpoint 3   next: pay         the latest

No question is open, so nothing at checkpoint 3 shows that `pay` was approved. To find that out, we
walk back until a checkpoint either has an answer, or shows that the run began or rested there.
"""

from __future__ import annotations

from langgraph.checkpoint.base import CheckpointTuple

from .._store.next_tasks import scheduled, shows_triggers, tasks_by_id
from .._store.pending_writes import PendingWrites


def has_unfinished_answer(saved: CheckpointTuple) -> bool | None:
    """What one checkpoint shows, walking back from the latest. None means: ask its parent."""
    step = PendingWrites(saved.pending_writes)
    if step.at_breakpoint or not _has_work_to_run(saved, step):
        return False
    if _took_an_answer(step):
        return True
    # A finished thread can be started again by new input, or by a Command with a `goto`.
    had_finished = shows_triggers(saved.checkpoint) and not any(scheduled(saved.checkpoint, ()))
    if had_finished or saved.metadata.get("source") == "input":
        return False
    return None


def _has_work_to_run(saved: CheckpointTuple, step: PendingWrites) -> bool:
    """False if the step has no tasks, or if all that is left of the step waits for answers."""
    tasks = tasks_by_id(saved, step)
    if not tasks:
        return step.any_failed  # the tasks of a graph that is built on `Pregel` cannot be listed
    if not step.open:
        return True
    return not all(
        step.will_not_rerun(task) or (step.waiting(task) and not step.failed(task))
        for task in tasks
    )


def _took_an_answer(step: PendingWrites) -> bool:
    on_record = any(answer.is_active or answer.was_used for answer in step.answers.values())
    return on_record or any(step.resume_values.values())  # an unwrapped saver has only the latter
