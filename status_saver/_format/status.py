"""What the app is shown of a thread: its status, its questions, and their places in a listing."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from .._names import CONF, EDIT_SOURCES, TASKS
from .marks import (
    cancelled_checkpoint_id,
    configurable_keys,
    lost_inside,
    split_loss,
    user_metadata,
)
from .pending_writes import PendingWrites, TaskStatus, id_of
from .records import LaterFormatError, Write
from .step import ScheduledTask, Step, ThreadState, shows_triggers

# A thread's position in a listing, and the cursor text that encodes the position.

_VERSION = 1


class Position(NamedTuple):
    """Checkpoint ids sort by time. The thread id breaks ties, as copied threads share those ids."""

    checkpoint_id: str
    thread_id: str

    @property
    def cursor(self) -> str:
        return encode_cursor(*self)

    @classmethod
    def of(cls, cursor: str) -> Position:
        match decode_cursor(cursor):
            case [str(checkpoint_id), str(thread_id)]:
                return cls(checkpoint_id, thread_id)
        raise ValueError("after must be the cursor of a thread from an earlier page, unchanged.")


def encode_cursor(*parts: str | int) -> str:
    data = json.dumps([_VERSION, *parts]).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decode_cursor(cursor: str) -> list[object]:
    """The parts that were encoded, or none if this is not a cursor."""
    with contextlib.suppress(TypeError, ValueError):
        match json.loads(base64.urlsafe_b64decode(cursor + "==")):
            case [version, *parts] if version == _VERSION:
                return parts
    return []


# The status of a thread, from its latest top-level checkpoint alone.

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
    step = Step(saved)
    tasks = step.tasks
    state = step.state
    thread_id = str(saved.config[CONF]["thread_id"])
    return ThreadStatus(
        thread_id=thread_id,
        state=state,
        next=tuple(task.name for id, task in tasks.items() if not step.finished(id)),
        interrupts=step.listed_questions,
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
        step = Step(listed)
    except LaterFormatError:
        return False
    return step.state == "done"


def last_activity(saved: CheckpointTuple) -> datetime:
    """When the checkpoint was made, or when it last accepted an answer."""
    answers = Step(saved).answers.values()
    times = [saved.checkpoint["ts"], *(answer.at for answer in answers if answer.at)]
    return max(map(parse_time, times))


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 does not know "Z"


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


# The questions that a thread lists, and when each was asked.
#
# A question that is asked as soon as its step starts has the time of its checkpoint, and costs no
# extra write. Any later question has its time in the step's `AskedTimes` record: a node's second
# question, a question that has changed, or one that was asked after a breakpoint or a retry.


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """A question that can be answered now."""

    id: str
    value: Any
    thread_id: str
    asked_at: datetime
    correctable: bool = False
    """The question has an answer, on which its node raised. A new answer replaces that one."""
    config: RunnableConfig = field(default_factory=RunnableConfig)
    """A config that resumes the thread, with its metadata and `configurable` keys."""
    cursor: str = ""
    """Pass this to `questions` as `after`, to get the questions that follow this one."""


class QuestionPosition(NamedTuple):
    """A question's place in a listing."""

    asked_at: str  # see `sortable`
    thread_id: str
    id: str

    @property
    def cursor(self) -> str:
        return encode_cursor("question", *self)

    @classmethod
    def of(cls, cursor: str) -> QuestionPosition:
        match decode_cursor(cursor):
            case ["question", str(asked_at), str(thread_id), str(id)]:
                return cls(asked_at, thread_id, id)
        raise ValueError("after must be the cursor of a question from an earlier page, unchanged.")


def questions_of(step: Step, step_began: str) -> list[Question]:
    """The listed questions of a thread's latest checkpoint.

    `step_began` is the time of that checkpoint, or of the one from which edits have carried `step`.
    """
    saved = step.saved
    thread_id = str(saved.config[CONF]["thread_id"])
    metadata = user_metadata(saved)
    keys = {**configurable_keys(saved.metadata), "thread_id": thread_id}
    questions = []
    for interrupt in step.listed_questions:
        id = id_of(interrupt)
        asked_at = parse_time(step.asked_at.get(id, step_began))
        questions.append(
            Question(
                id=id,
                value=getattr(interrupt, "value", interrupt),
                thread_id=thread_id,
                asked_at=asked_at,
                correctable=id in step.correctable,
                config={"configurable": dict(keys), "metadata": dict(metadata)},
                cursor=QuestionPosition(sortable(asked_at), thread_id, id).cursor,
            )
        )
    return questions


def position_of(question: Question) -> QuestionPosition:
    return QuestionPosition(sortable(question.asked_at), question.thread_id, question.id)


def sortable(time: datetime) -> str:
    """Text of a fixed length, which sorts in the order of time in Python and in SQL."""
    return time.astimezone(timezone.utc).isoformat(timespec="microseconds")
