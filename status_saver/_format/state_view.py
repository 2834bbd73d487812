"""The pending writes that readers other than a run are shown, such as `get_state`."""

from __future__ import annotations

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.types import Interrupt

from .._names import CONTROL, ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME
from .pending_writes import PendingWrites
from .step import Step


def view(saved: CheckpointTuple, *, latest: bool, for_state: bool) -> CheckpointTuple:
    """A checkpoint without the writes that would mislead its reader.

    Args:
        latest: The reader wants the thread's present state, which leaves out answered questions.
            A read by checkpoint id is history, and keeps all questions.
        for_state: The reader is `get_state` or `get_state_history`.
    """
    writes = saved.pending_writes
    if not writes or CONTROL.isdisjoint([write[1] for write in writes]):
        return saved
    step = Step(saved)
    questions = {task: step.listed(task) for task in step.output} if latest else dict(step.asked)
    from_handlers = _questions_of_handlers(step, questions) if for_state else {}
    questions |= from_handlers
    if for_state and latest and step.errors:
        questions |= _questions_of_calls(step, questions)

    shown: list[PendingWrite] = []
    for write in writes:
        task = str(write[0])
        if write[1] != INTERRUPT:
            if not (for_state and _misleads_get_state(step, write, latest, task in from_handlers)):
                shown.append(write)
        elif _are_identical(questions.get(task, ()), step.asked.get(task, ())):
            shown.append(write)  # exactly as it was stored, which may not be a list
            questions.pop(task, None)
    shown += [(task, INTERRUPT, list(listed)) for task, listed in questions.items() if listed]
    return saved._replace(pending_writes=shown)


def _questions_of_handlers(
    step: Step, questions: dict[str, tuple[Interrupt, ...]]
) -> dict[str, tuple[Interrupt, ...]]:
    """`get_state` has no task for an error handler, so the failed task shows its questions."""
    handlers = step.error_handlers
    return {task: questions[id] for task, id in handlers.items() if questions.get(id)}


def _questions_of_calls(
    step: Step, questions: dict[str, tuple[Interrupt, ...]]
) -> dict[str, tuple[Interrupt, ...]]:
    """A `@task` has asked, and a sibling's failure cancelled its caller before that could pause.

    `get_state` has no task for a `@task`, so the cancelled task shows the question.
    """
    if step.ns or step.handled:
        return {}
    nodes = step.tasks
    cancelled = [task for task in nodes if step.failed(task) and step.was_cancelled(task)]
    unseen = [q.interrupt for id, q in step.open.items() if step.has_unknown_caller(id, nodes)]
    if not (cancelled and unseen):
        return {}
    return {cancelled[0]: (*questions.get(cancelled[0], ()), *unseen)}


def _misleads_get_state(
    step: PendingWrites, write: PendingWrite, latest: bool, handler_asks: bool
) -> bool:
    task = str(write[0])
    channel = write[1]
    if task not in step.output:
        return False  # a record, or a Command's write
    if channel == RESUME:
        return not step.finished(task)  # before 1.2.13, `get_state` takes RESUME for output
    if channel == ERROR:
        return latest and step.recovered(task)
    return channel == ERROR_SOURCE_NODE and handler_asks


def _are_identical(first: tuple[Interrupt, ...], second: tuple[Interrupt, ...]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))
