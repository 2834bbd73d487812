"""Trustworthy pause and resume for LangGraph: `compile(checkpointer=StatusSaver(inner))`."""

from ._core.audit import AnswerRecord
from ._core.step import TaskStatus, read_task_statuses
from ._core.threads import ThreadState, ThreadStatus
from ._core.untracked import LostInput, RestoreFactory
from ._core.words import QuestionKey
from ._errors import (
    AmbiguousResumeError,
    MissingInputError,
    Reason,
    ResumeError,
    StaleResumeError,
    ThreadBusyError,
    ThreadWaitingError,
)
from ._locks.by_uri import PostgresLock
from ._options import ThreadLock
from ._saver import StatusSaver

__all__ = [
    "AmbiguousResumeError",
    "AnswerRecord",
    "LostInput",
    "MissingInputError",
    "PostgresLock",
    "QuestionKey",
    "Reason",
    "RestoreFactory",
    "ResumeError",
    "StaleResumeError",
    "StatusSaver",
    "TaskStatus",
    "ThreadBusyError",
    "ThreadLock",
    "ThreadState",
    "ThreadStatus",
    "ThreadWaitingError",
    "read_task_statuses",
]
