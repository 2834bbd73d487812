"""The public names. `__init__.py` imports them when the first is asked for."""

import dataclasses
import typing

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
from ._format.answers import AnswerRecord
from ._format.pending_writes import TaskStatus, read_task_statuses
from ._format.status import Question, ThreadStatus
from ._format.step import ThreadState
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
from ._run.get_answer import get_answer
from ._saver import StatusSaver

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


def _give_public_name(kind: type) -> None:
    """A serializer stores the module of a class, and a public name survives any move."""
    hints = typing.get_type_hints(kind)  # only the class's real module can resolve these
    for field in dataclasses.fields(kind):
        field.type = kind.__annotations__[field.name] = hints[field.name]
    kind.__module__ = "status_saver"


for _kind in (AnswerRecord, AnswerRequest, Event, LostInput, Question, TaskStatus, ThreadStatus):
    _give_public_name(_kind)
for _name in __all__:
    if _name.endswith("Error") or _name in ("PostgresLock", "StatusSaver"):
        globals()[_name].__module__ = "status_saver"
