"""Trustworthy pause and resume for LangGraph: `compile(checkpointer=StatusSaver(inner))`."""

from ._core.step import TaskStatus, read_task_statuses
from ._core.threads import ThreadStatus
from ._core.untracked import LostInput
from ._errors import (
    AmbiguousResumeError,
    MissingInputError,
    ResumeError,
    StaleResumeError,
    ThreadBusyError,
)
from ._locks.postgres import PostgresLock
from ._saver import StatusSaver

__all__ = [
    "AmbiguousResumeError",
    "LostInput",
    "MissingInputError",
    "PostgresLock",
    "ResumeError",
    "StaleResumeError",
    "StatusSaver",
    "TaskStatus",
    "ThreadBusyError",
    "ThreadStatus",
    "read_task_statuses",
]
