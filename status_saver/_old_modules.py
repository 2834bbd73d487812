"""Keeps objects loadable that earlier releases pickled.

A pickle names each class by the module that defined it, and those modules have moved. Importing the
package registers the old module names, each with the classes that users may have pickled from it.
"""

from __future__ import annotations

import sys
import types

from ._locks.postgres.by_uri import PostgresLock
from ._options import LostInput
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


def register() -> None:
    for name, classes in _OLD_HOMES.items():
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module).update({each.__name__: each for each in classes}, __path__=[])
        sys.modules[module.__name__] = module
