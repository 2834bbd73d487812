"""The questions that a thread lists, and when each was asked.

A question that is asked as soon as its step starts has the time of its checkpoint, and costs no
extra write. Any later question has its time in the step's `AskedTimes` record: a node's second
question, a question that has changed, or one that was asked after a breakpoint or a retry.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .._names import CONF
from .cursor import decode_cursor, encode_cursor
from .metadata import configurable_keys, user_metadata
from .next_tasks import tasks_by_id
from .pending_writes import PendingWrites, id_of
from .thread_status import listed_questions, parse_time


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


def questions_of(saved: CheckpointTuple, step: PendingWrites, step_began: str) -> list[Question]:
    """The listed questions of a thread's latest checkpoint.

    `step_began` is the time of that checkpoint, or of the one from which edits have carried `step`.
    """
    thread_id = str(saved.config[CONF]["thread_id"])
    metadata = user_metadata(saved)
    keys = {**configurable_keys(saved.metadata), "thread_id": thread_id}
    questions = []
    for interrupt in listed_questions(saved, step, tasks_by_id(saved, step)):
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
