"""Reads a checkpoint without deserializing the app's objects, so that it can be stored again.

`cancel` copies the state into a new checkpoint, and `prune` copies questions and answers.
LangGraph's serializer loads an object as a plain dict if it cannot import the class, or if the
class is not on its allowlist (under LANGGRAPH_STRICT_MSGPACK only the graph's own copy of the saver
has that list). Storing such a dict would replace the object for good.
"""

from __future__ import annotations

import copy
from typing import Any

import ormsgpack  # langgraph-checkpoint requires it
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from .. import _io as io

_OBJECT_CODES = range(7)  # the msgpack extension types that hold objects and arrays
_DELTA_SNAPSHOT_CODE = 7


def with_opaque_objects(saver: io.Saver) -> io.Saver:
    """A copy of `saver` that loads each object as its stored bytes, which serialize unchanged."""
    clone = copy.copy(saver)
    vars(clone)["serde"] = _opaque(saver.serde)
    return clone


def _opaque(serde: object) -> object:
    if own := getattr(serde, "with_opaque_objects", None):  # the command's serializer
        return own()
    if isinstance(serde, EncryptedSerializer):
        clone = copy.copy(serde)
        vars(clone)["serde"] = _opaque(serde.serde)
        return clone
    load = getattr(serde, "_unpack_ext_hook", None)
    if load is None:
        return serde  # not LangGraph's serializer

    def keep(code: int, data: bytes) -> Any:
        if code in _OBJECT_CODES:
            return ormsgpack.Ext(code, data)
        if code == _DELTA_SNAPSHOT_CODE:  # savers look for this class around the value
            value = ormsgpack.unpackb(data, ext_hook=keep, option=ormsgpack.OPT_NON_STR_KEYS)
            return type(load(code, ormsgpack.packb(None)))(value)
        return load(code, data)

    opaque = copy.copy(serde)
    vars(opaque)["_unpack_ext_hook"] = keep
    return opaque
