"""Keeps objects loadable that earlier releases pickled.

A pickle names each class by the module that defined it, and those modules have moved. Importing the
package registers the old module names, each with the classes that users may have pickled from it.
Some classes have also gained fields, which an old pickle lacks.
"""

from __future__ import annotations

import dataclasses
import sys
import types
from typing import Any

from ._locks.postgres.by_uri import PostgresLock
from ._options import LostInput, Options
from ._store.answer_log import AnswerRecord
from ._store.pending_writes import TaskStatus
from ._store.records import LaterFormatError
from ._store.thread_status import ThreadStatus

_OLD_HOMES: dict[str, tuple[type, ...]] = {
    # 0.1.0
    "_rules": (),
    "_rules.inputs": (LostInput,),
    "_rules.status": (TaskStatus,),
    "_rules.threads": (ThreadStatus,),
    # 0.2.0
    "_core": (),
    "_core.audit": (AnswerRecord,),
    "_core.codec": (LaterFormatError,),
    "_core.step": (TaskStatus,),
    "_core.threads": (ThreadStatus,),
    "_core.untracked": (LostInput,),
    "_locks.by_uri": (PostgresLock,),
}


def _set_state_with_defaults(self: Any, values: list[Any]) -> None:
    """A frozen dataclass with slots is pickled as a list of its fields. New fields come last."""
    for index, field in enumerate(dataclasses.fields(self)):
        value = values[index] if index < len(values) else field.default
        object.__setattr__(self, field.name, value)


def register() -> None:
    for grown in (AnswerRecord, Options):
        setattr(grown, "__setstate__", _set_state_with_defaults)  # noqa: B010
    for name, classes in _OLD_HOMES.items():
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module).update({each.__name__: each for each in classes}, __path__=[])
        sys.modules[module.__name__] = module
