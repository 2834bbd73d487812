"""The status of a thread, from its latest top-level checkpoint alone."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from .._names import CONF, EDIT_SOURCES, TASKS
from .cursor import Position
from .marks import cancelled_checkpoint_id, lost_inside, split_loss
from .metadata import configurable_keys, user_metadata
from .next_tasks import ScheduledTask, shows_triggers, tasks_by_id
from .pending_writes import PendingWrites, TaskStatus, error_handlers, id_of
from .records import LaterFormatError, Write

ThreadState = Literal["waiting", "failed", "pending", "done"]
StateReason = Literal[
    "running", "breakpoint", "answer_unused", "edited", "stopped", "unknown", "cancelled"
]
STATES: tuple[ThreadState, ...] = get_args(ThreadState)


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadStatus:
    """Where a thread stands, as the store shows it."""

    thread_id: str
    state: ThreadState
    """`waiting` for an answer, `failed`, `pending` (a breakpoint, crash or live run) or `done`."""
    next: tuple[str, ...]
    """The nodes of the current step that have not finished."""
    interrupts: tuple[Interrupt, ...]
    """The open questions, in subgraphs too, and the questions whose answer can be corrected."""
    tasks: dict[str, TaskStatus]
    """The tasks of the current step, by id."""
    updated_at: datetime
    """When the thread's latest checkpoint was made."""
    reason: StateReason | None = None
    """`running` in any state. Otherwise why the thread is `pending`, or that it was `cancelled`."""
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The app's own metadata on the latest checkpoint, without `answered_by` and `run_id`."""
    cursor: str = ""
    """Pass this to `threads` as `after`, to get the threads that follow this one."""
    _configurable: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def config(self) -> RunnableConfig:
        """A new config that resumes the thread, with its metadata and `configurable` keys."""
        keys = {**self._configurable, "thread_id": self.thread_id}
        return {"configurable": keys, "metadata": dict(self.metadata)}


def thread_status(saved: CheckpointTuple) -> ThreadStatus:
    """The store cannot tell a live run from a crashed one, so both have the reason `unknown`."""
    step = PendingWrites(saved.pending_writes)
    tasks = tasks_by_id(saved, step)
    state = _state(step, tasks)
    thread_id = str(saved.config[CONF]["thread_id"])
    return ThreadStatus(
        thread_id=thread_id,
        state=state,
        next=tuple(task.name for id, task in tasks.items() if not step.finished(id)),
        interrupts=listed_questions(saved, step, tasks),
        tasks=_task_statuses(step, tasks),
        updated_at=parse_time(saved.checkpoint["ts"]),
        reason=_reason(saved, step, state),
        metadata=user_metadata(saved),
        cursor=Position(saved.checkpoint["id"], thread_id).cursor,
        _configurable=configurable_keys(saved.metadata),
    )


def is_known_to_be_done(listed: CheckpointTuple) -> bool:
    """For a checkpoint from a listing, in which a saver may have left the pending writes out."""
    if listed.pending_writes is None or not shows_triggers(listed.checkpoint):
        return False
    try:
        step = PendingWrites(listed.pending_writes)
    except LaterFormatError:
        return False
    return _state(step, tasks_by_id(listed, step)) == "done"


def last_activity(saved: CheckpointTuple) -> datetime:
    """When the checkpoint was made, or when it last accepted an answer."""
    answers = PendingWrites(saved.pending_writes).answers.values()
    times = [saved.checkpoint["ts"], *(answer.at for answer in answers if answer.at)]
    return max(map(parse_time, times))


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 does not know "Z"


def may_have_stopped(saved: CheckpointTuple, step: PendingWrites) -> bool:
    """False if the store proves that the last run finished, paused or reached a breakpoint."""
    if step.any_failed or not shows_triggers(saved.checkpoint):
        return True
    if any(step.can_correct(answer) or answer.id in step.questions for answer in step.in_progress):
        return True
    tasks = tasks_by_id(saved, step)
    if step.at_breakpoint or not tasks:
        return False
    every_task_ended = all(step.will_not_rerun(task) or step.waiting(task) for task in tasks)
    return not (step.open and every_task_ended)


def _state(step: PendingWrites, tasks: dict[str, ScheduledTask]) -> ThreadState:
    if step.open_among(tasks):
        return "waiting"
    # Usually only scheduled tasks count, because a caller may have caught the error of a `@task`.
    counted = [*tasks, *step.output] if step.handled or not tasks else tasks
    if any(step.failed(id) and not step.was_cancelled(id) for id in counted):
        return "failed"
    return "pending" if tasks else "done"


def _reason(saved: CheckpointTuple, step: PendingWrites, state: ThreadState) -> StateReason | None:
    if state == "done" and cancelled_checkpoint_id(saved):
        return "cancelled"
    if state != "pending":
        return None
    if step.at_breakpoint:
        return "answer_unused" if step.breakpoint and step.breakpoint.lost_answer else "breakpoint"
    if saved.metadata.get("source") in EDIT_SOURCES and not step.in_progress:
        return "edited"
    return "unknown"


def listed_questions(
    saved: CheckpointTuple, step: PendingWrites, tasks: dict[str, ScheduledTask]
) -> tuple[Interrupt, ...]:
    """In the order of `get_state`, followed by the questions that only a `@task` lists."""
    handlers = error_handlers(saved, step)
    listed = {
        id_of(question): question
        for task in tasks
        for question in step.listed(handlers.get(task, task))
    }
    for id, question in (step.open_among(tasks) | step.correctable).items():
        listed.setdefault(id, question.interrupt)
    return tuple(listed.values())


def _task_statuses(step: PendingWrites, tasks: dict[str, ScheduledTask]) -> dict[str, TaskStatus]:
    statuses = {id: step.status(id) for id in step.output if id not in tasks}
    for id, task in tasks.items():
        statuses[id] = step.status(id, task.name, _lost_keys(task, step.output.get(id)))
    for id in filter(step.recovered, step.errors):
        statuses[id] = dataclasses.replace(statuses[id], error=None)
    return statuses


def _lost_keys(task: ScheduledTask, output: list[Write] | None) -> tuple[str, ...]:
    if output:
        args = [getattr(send, "arg", None) for channel, send in output if channel == TASKS]
    else:
        args = [task.arg]
    losses = [split_loss(arg)[1] for arg in args]
    keys = (key for loss in losses if loss for key in loss.keys)
    return tuple(dict.fromkeys((*keys, *(key for arg in args for key in lost_inside(arg)))))
