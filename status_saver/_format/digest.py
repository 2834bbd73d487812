"""Whether two answers, or two questions, are the same.

`==` is not good enough: it takes True for 1, and raises for arrays. Comparing what the serializer
gives back is not either: `Approve(by="ann")` and `Reject(by="ann")` may load as the same dict.

So a value is identified by a digest of its contents and its classes, which is the same in every
process. Only containers that every store confuses count as equal: a tuple and a list, a set and a
frozenset, bytes and a bytearray.
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import hashlib
import io
import pickle
import re
import types
import uuid
from collections.abc import Callable
from typing import Any

from langgraph.types import Interrupt
from pydantic import BaseModel  # LangGraph requires it

Reload = Callable[[Any], Any]
"""Serializes a value with the saver's serializer, and deserializes the result."""

_SCALARS = frozenset({str, int, float, bool, bytes, types.NoneType})
_GENERATED_ID = re.compile(r"(lc_|lc_run--|run--?)[0-9a-f-]{36}(-\d+)?")
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class UnserializedValue:
    """A value straight from the caller or a node, to be compared with values from the store."""

    __slots__ = ("_digest", "_reload", "value")

    def __init__(self, value: Any, reload: Reload = lambda value: value) -> None:
        self.value = value
        self._reload = reload
        self._digest: str | None = None

    @property
    def digest(self) -> str:
        if self._digest is None:
            self._digest = digest(self.value)
        return self._digest

    @property
    def as_stored(self) -> tuple[Any, ...]:
        """`(value,)` as the store would give it back, or `()` if it cannot be serialized."""
        try:
            return (self._reload(self.value),)
        except Exception:
            return ()

    def equals(self, stored: Any, stored_digest: str | None = None) -> bool:
        """Compare by digest if one was stored. Otherwise compare as the store sees both values."""
        if stored_digest is not None:
            return self.digest == stored_digest
        return same(self.value, stored) or any(same(value, stored) for value in self.as_stored)


def same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) in (str, int) and type(first) is type(second):
        return bool(first == second)
    if _is_identical_plain_data(first, second):
        return True
    return _canonical_repr(first) == _canonical_repr(second)


def digest(value: Any, *, ignores_generated_ids: bool = False) -> str:
    """Records hold these digests, so `_canonical_repr` is part of the stored format.

    LangChain gives each new message and content block a random id, which no person is shown.
    """
    text = _canonical_repr(value, (), ignores_generated_ids)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


class _PlainPickler(pickle.Pickler):
    """Refuses all but the built-in scalars and containers, and `Interrupt`s of those."""

    def reducer_override(self, value: Any) -> Any:
        if value is Interrupt or type(value) is Interrupt:
            return NotImplemented
        raise pickle.PicklingError


def _is_identical_plain_data(first: Any, second: Any) -> bool:
    """A shortcut for large values, many times as fast as `_canonical_repr`. False proves nothing.

    Unlike `==`, equal pickles tell True from 1. The pickles are only compared, and never loaded.
    """
    if type(first) in _SCALARS:
        return False
    try:
        return _plain_pickle(first) == _plain_pickle(second)
    except (pickle.PicklingError, ValueError, RecursionError):  # the last two for a cycle
        return False


def _plain_pickle(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = _PlainPickler(file, protocol=5)
    pickler.fast = True  # otherwise the bytes would depend on which parts are the same object
    pickler.dump(value)
    return file.getvalue()


def _canonical_repr(value: Any, parents: tuple[int, ...] = (), skips_ids: bool = False) -> str:
    """Like `repr`, with dicts and sets sorted. `parents` has the ids of the enclosing objects."""
    kind = type(value)
    if kind in _SCALARS:
        return ascii(value)
    if id(value) in parents:
        return f"^{parents.index(id(value))}"  # a cycle
    parents = (*parents, id(value))

    def inner(part: Any) -> str:
        return _canonical_repr(part, parents, skips_ids)

    if kind in (list, tuple):
        return "[" + ",".join(map(inner, value)) + "]"
    if kind in _DICTS:
        if skips_ids and "type" in value and _is_generated_id(value.get("id")):
            value = {**value, "id": None}
        items = [f"{inner(key)}:{inner(item)}" for key, item in value.items()]
        return "{" + ",".join(sorted(items)) + "}"
    if kind in (set, frozenset):
        return "<" + ",".join(sorted(map(inner, value))) + ">"
    if kind is bytearray:
        return ascii(bytes(value))
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return _name(value)
    return f"{_name(kind)}({inner(contents(value))})"


def _is_generated_id(id: object) -> bool:
    return isinstance(id, str) and _GENERATED_ID.fullmatch(id) is not None


def contents(value: Any) -> Any:
    """The data inside an object, such as the fields of a dataclass."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {
            **{k: v for k, v in vars(value).items() if k in fields},
            **(value.model_extra or {}),
        }
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    for container in (dict, set, frozenset):  # pickle would give their items in any order
        if isinstance(value, container):
            return container(value), getattr(value, "__dict__", None)
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> Any:
    """The arguments, state and items that pickle would store for an object."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(2)
    except Exception:
        return repr(value)
    if isinstance(parts, str):
        return parts
    return [*parts[1:3], *(list(items or ()) for items in parts[3:5])]


def _name(thing: Any) -> str:
    # A process that multiprocessing spawns knows the main module by another name.
    return f"{thing.__module__}.{thing.__qualname__}".replace("__mp_main__", "__main__")
