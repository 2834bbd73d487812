"""Trustworthy pause and resume for LangGraph: `compile(checkpointer=StatusSaver(inner))`."""

from . import _old_modules
from ._errors import (
    AmbiguousResumeError,
    MissingInputError,
    NotAllowedError,
    Reason,
    ResumeError,
    StaleResumeError,
    ThreadBusyError,
    ThreadWaitingError,
)
from ._index.events import Event
from ._locks.postgres.by_uri import PostgresLock
from ._options import (
    AnswerRequest,
    LostInput,
    OptionKeywords,
    QuestionKey,
    RestoreFactory,
    ThreadLock,
)
from ._run.answering import get_answer
from ._saver import StatusSaver
from ._store.answer_log import AnswerRecord
from ._store.listed import Question
from ._store.pending_writes import TaskStatus, read_task_statuses
from ._store.thread_status import ThreadState, ThreadStatus

_old_modules.register()

__all__ = [
    "AmbiguousResumeError",
    "AnswerRecord",
    "AnswerRequest",
    "Event",
    "LostInput",
    "MissingInputError",
    "NotAllowedError",
    "OptionKeywords",
    "PostgresLock",
    "Question",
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
    "get_answer",
    "read_task_statuses",
]
