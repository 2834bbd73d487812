"""When two answers, or two questions, are the same.

`==` will not do: it takes True for 1, and has no truth value for arrays. Nor will what a serializer
gives back, which may be one dict for both `Approve(by)` and `Reject(by)`. So a value is known by a
digest of its contents and classes, which is the same in every process. Only containers that every
store confuses count as one: a tuple and a list, a set and a frozenset, bytes and a bytearray.
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import hashlib
import types
import uuid
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel  # LangGraph requires it

Reload = Callable[[Any], Any]  # puts a value through the saver's serializer, and back

_SCALARS = frozenset({str, int, float, bool, bytes, types.NoneType})
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class Live:
    """A value that has not been through the store, to compare with those that have."""

    __slots__ = ("_digest", "_reload", "value")

    def __init__(self, value: Any, reload: Reload = lambda value: value) -> None:
        self.value, self._reload = value, reload
        self._digest: str | None = None

    @property
    def digest(self) -> str:
        self._digest = self._digest or digest(self.value)
        return self._digest

    @property
    def as_stored(self) -> tuple[Any, ...]:
        """What the store would give back, as the only item. Empty if it cannot be stored."""
        try:
            return (self._reload(self.value),)
        except Exception:
            return ()

    def equals(self, stored: Any, stored_digest: str | None = None) -> bool:
        """Without the digest that `stored` had while it was live, only the store's view is left."""
        if stored_digest is not None:
            return self.digest == stored_digest
        return same(self.value, stored) or any(same(value, stored) for value in self.as_stored)


def same(a: Any, b: Any) -> bool:
    return a is b or _spell(a, ()) == _spell(b, ())


def digest(value: Any) -> str:
    """Records hold these, so the spelling below is part of the stored format."""
    return hashlib.blake2b(_spell(value, ()).encode(), digest_size=16).hexdigest()


def _spell(value: Any, within: tuple[int, ...]) -> str:
    kind = type(value)
    if kind in _SCALARS:
        return ascii(value)
    if id(value) in within:
        return f"^{within.index(id(value))}"
    within = (*within, id(value))
    if kind is list or kind is tuple:
        return f"[{','.join([_spell(item, within) for item in value])}]"
    if kind in _DICTS:
        items = [f"{_spell(k, within)}:{_spell(v, within)}" for k, v in value.items()]
        return f"{{{','.join(sorted(items))}}}"
    if kind is set or kind is frozenset:
        return f"<{','.join(sorted([_spell(item, within) for item in value]))}>"
    if kind is bytearray:
        return ascii(bytes(value))
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return _name(value)
    return f"{_name(kind)}({_spell(contents(value), within)})"


def contents(value: Any) -> Any:
    """What an object of a class holds."""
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
