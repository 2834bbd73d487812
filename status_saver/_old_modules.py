"""Keeps checkpoints loadable that hold one of our classes under a name from before 0.5.0.

A node may put `get_answer()` or a `ThreadStatus` into the state. The serializer then stores the
name of the class's module, and imports that module when it loads the checkpoint. So importing the
package registers each name under which a store can hold such a class.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Collection

_OLD_HOMES = {
    "AnswerRecord": ("_core.audit", "_store.answer_log"),
    "AnswerRequest": ("_options",),
    "Event": ("_index.events",),
    "LostInput": ("_rules.inputs", "_core.untracked", "_options"),
    "Question": ("_store.listed",),
    "TaskStatus": ("_rules.status", "_core.step", "_store.pending_writes"),
    "ThreadStatus": ("_rules.threads", "_core.threads", "_store.thread_status"),
}
_STILL_THERE = ("_options", "_index.events")


def register() -> None:
    package = sys.modules[__package__]
    for name in {"_rules", "_core"}.union(*_OLD_HOMES.values()).difference(_STILL_THERE):
        module = types.ModuleType(f"{__package__}.{name}")
        vars(module).update(__getattr__=lambda name: getattr(package, name), __path__=[])
        sys.modules[module.__name__] = module


def with_old_names(allowlist: Collection[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Under strict msgpack, a graph allows the classes of its state, by module and name."""
    ours = [entry[-1] for entry in allowlist if entry[0] == __package__]
    old = ((f"{__package__}.{home}", name) for name in ours for home in _OLD_HOMES.get(name, ()))
    return [*allowlist, *old]
