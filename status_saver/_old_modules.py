"""Keeps checkpoints loadable that hold one of our classes, from before its module moved.

A node may put `get_answer()` or a `ThreadStatus` into the state. The serializer then stores the
name of the class's module, and imports that module when it loads the checkpoint. So importing the
package registers each name under which a store can hold such a class.
"""

from __future__ import annotations

import sys
import types

from ._options import LostInput
from ._store.answer_log import AnswerRecord
from ._store.pending_writes import TaskStatus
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
    "_core.step": (TaskStatus,),
    "_core.threads": (ThreadStatus,),
    "_core.untracked": (LostInput,),
}


def register() -> None:
    for name, classes in _OLD_HOMES.items():
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module).update({each.__name__: each for each in classes}, __path__=[])
        sys.modules[module.__name__] = module
