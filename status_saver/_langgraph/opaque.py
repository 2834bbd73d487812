"""Reads a checkpoint without deserializing the app's objects, so that it can be stored again.

`cancel` copies the state into a new checkpoint, and `prune` copies questions and answers.
LangGraph's serializer loads an object as a plain dict if it cannot import the class, or if the
class is not on its allowlist (under LANGGRAPH_STRICT_MSGPACK only the graph's own copy of the saver
has that list). Storing such a dict would replace the object for good.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import ormsgpack  # langgraph-checkpoint requires it
from langgraph.checkpoint.base import BaseCheckpointSaver

from .._store.store import Store

_OBJECT_CODES = range(7)  # the msgpack extension types that hold objects and arrays
_DELTA_SNAPSHOT_CODE = 7


def with_opaque_objects(store: Store) -> Store:
    """A copy of `store` that loads each object as its stored bytes, which serialize unchanged."""
    return store.around(_opaque(store.saver, {}))


def _opaque(value: Any, clones: dict[int, Any]) -> Any:
    """Copies a saver or a serializer, and whichever savers and serializers it wraps.

    `clones` has the copies so far, by the id of the original.
    """
    if isinstance(value, Store):  # of a `StatusSaver` inside another wrapper
        return value.around(_opaque(value.saver, clones))
    if inspect.ismethod(value):
        owner = _opaque(value.__self__, clones)
        return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
    if type(value) is dict and all(map(inspect.ismethod, value.values())) and value:
        return {name: _opaque(method, clones) for name, method in value.items()}
    is_serializer = hasattr(type(value), "loads_typed") and hasattr(value, "__dict__")
    if not (is_serializer or isinstance(value, BaseCheckpointSaver)):
        return value
    if own := is_serializer and getattr(type(value), "with_opaque_objects", None):  # the command's
        return own(value)
    if id(value) not in clones:
        clone = clones[id(value)] = object.__new__(type(value))
        # The class has the default serializer.
        attributes = vars(value) if is_serializer else {"serde": value.serde, **vars(value)}
        vars(clone).update({name: _opaque(each, clones) for name, each in attributes.items()})
        if load := attributes.get("_unpack_ext_hook"):
            vars(clone)["_unpack_ext_hook"] = _keeping_objects(load)
    return clones[id(value)]


def _keeping_objects(load: Callable[[int, bytes], Any]) -> Callable[[int, bytes], Any]:
    def keep(code: int, data: bytes) -> Any:
        if code in _OBJECT_CODES:
            return ormsgpack.Ext(code, data)
        if code == _DELTA_SNAPSHOT_CODE:  # savers look for this class around the value
            value = ormsgpack.unpackb(data, ext_hook=keep, option=ormsgpack.OPT_NON_STR_KEYS)
            return type(load(code, ormsgpack.packb(None)))(value)
        return load(code, data)

    return keep
