"""Comparing a live value with one that has been through a serializer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any


def same(a: Any, b: Any) -> bool:
    """Whether two values would be stored alike.

    `==` will not do: it takes True for 1, tells a tuple from the list that it is loaded as, and
    a model from the dict that strict msgpack gives back, and has no truth value for arrays.
    """
    if a is b:
        return True
    a, b = _plain(a), _plain(b)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(value, b[key]) for key, value in a.items())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if not (isinstance(a, type(b)) or isinstance(b, type(a))):
        return False
    if isinstance(a, bool) != isinstance(b, bool):
        return False
    try:
        return bool(a == b) or bool(a != a and b != b)
    except (TypeError, ValueError):
        return False


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | int | float | dict | list | tuple | type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("model_dump", "tolist"):  # pydantic, numpy
        if callable(convert := getattr(value, method, None)):
            return convert()
    return value
