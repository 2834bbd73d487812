"""Carrying a paused step over to the checkpoint of an edit. Everything here is pure.

Unwrapped, `update_state` makes a new checkpoint with no pending writes, so the questions, answers
and finished work of the paused step are gone. To keep them, they are copied to the new checkpoint.
A task's id depends on its checkpoint, so each write is stored under the task's new id.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .. import _names as lg
from .._format.pending_writes import PendingWrites, id_of
from .._format.records import Answer, AskedTimes, Marker, Record, Write, dump_record, is_record
from .._format.step import ScheduledTask, Step, schedules_tasks


class TaskWrites(NamedTuple):
    """The arguments of one `put_writes` call, after the config."""

    writes: list[Write]
    task_id: str
    task_path: str = ""


def can_carry(step: Step) -> bool:
    """Whether the whole step can be copied.

    The new ids of `@task`s and error handlers cannot be worked out from the store. And an answer
    whose question is not on record could later be given to a question that the edit has changed.
    """
    unfinished = [id for id in step.tasks if not step.finished(id)]
    has_calls = any(id not in step.tasks for id in step.output)
    # A node that raises `NodeInterrupt` gives its question an id that shows nothing.
    asking = [
        id for id in unfinished if any(map(lg.is_question_id, map(id_of, step.asked.get(id, ()))))
    ]
    if has_calls or step.handled or not all(map(step.asks_itself, asking)):
        return False
    answers: dict[str | None, list[Answer]] = {}
    for answer in step.answers.values():
        answers.setdefault(answer.task, []).append(answer)
    return all(_questions_are_on_record(step, id, answers.get(id, [])) for id in unfinished)


def carry(
    step: Step, new_tasks: Mapping[str, ScheduledTask], updates: Sequence[Write] = ()
) -> list[TaskWrites]:
    """The step's writes and records, as a new checkpoint must have them.

    Args:
        new_tasks: The step's tasks at that checkpoint, from `Step.tasks_at`.
        updates: What earlier Commands wrote to the state, if that checkpoint does not have it.
    """
    new_ids = dict(zip(step.tasks, new_tasks, strict=True))
    gotos = [write for write in step.command_writes if schedules_tasks(write[0])]
    batches = [TaskWrites([*updates, *gotos], lg.NULL_TASK_ID)]
    control = _control_writes(step)
    for id, task in zip(step.tasks, new_tasks.values(), strict=True):
        send_index = int(task.path[1]) if task.path[0] == lg.PUSH else None
        path = lg.task_path(task.name, send_index)
        batches.append(TaskWrites(step.output.get(id, []), new_ids[id], path))
        batches.append(TaskWrites(control.get(id, []), new_ids[id], path))
    began = step.saved.checkpoint["ts"]
    batches += [TaskWrites(*dump_record(record)) for record in _records(step, new_ids, began)]
    return [batch for batch in batches if batch.writes]


def _questions_are_on_record(step: PendingWrites, task: str, answers: list[Answer]) -> bool:
    count = 0
    for answer in answers:
        if answer.is_active and not answer.question and answer.id not in step.correctable:
            return False
        if answer.is_delivered and step.task_is_past(answer):
            count += 1
        count += sum(1 for old in answer.used_before if old.question)
    return count >= len(step.resume_values.get(task, ()))


def _control_writes(step: Step) -> dict[str, list[Write]]:
    """Each task's INTERRUPT, RESUME and ERROR writes, exactly as they were stored."""
    by_task: dict[str, list[Write]] = {}
    for task, channel, value in step.saved.pending_writes or ():
        if channel in lg.CONTROL and not is_record(channel, value):
            by_task.setdefault(str(task), []).append((channel, value))
    return by_task


def _records(step: PendingWrites, new_ids: Mapping[str, str], began: str) -> Iterator[Record]:
    def moved(task: str | None) -> str | None:
        return new_ids.get(task or "", task)

    for answer in step.answers.values():
        yield answer._replace(root_task=moved(answer.root_task), task=moved(answer.task))
    for progress in step.tool_parts.values():
        yield progress._replace(task=new_ids.get(progress.task, progress.task))
    if carried := dict(_question_owners(step, new_ids)):
        yield Marker("carried", carried)
    if ids := [*step.questions, *step.correctable]:
        yield AskedTimes({id: step.asked_at.get(id, began) for id in ids})
    if step.reworded:
        yield Marker("reworded", step.reworded)
    if step.one_of_many:
        yield Marker(
            "one_of_many", {id: moved(task) or task for id, task in step.one_of_many.items()}
        )
    if step.breakpoint:
        yield step.breakpoint


def _question_owners(step: PendingWrites, new_ids: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each question id with its task's new id. The question's id no longer shows its task."""
    for task, new_id in new_ids.items():
        for question in step.asked.get(task, ()):
            yield id_of(question), new_id
    for answer in step.answers.values():
        if owner := new_ids.get(answer.task or ""):
            ids = (answer.id, *(old.id for old in answer.previous))
            yield from ((id, owner) for id in ids if id)
