"""A thread's position in a listing, and the cursor text that encodes the position."""

from __future__ import annotations

import base64
import contextlib
import json
from typing import NamedTuple

_VERSION = 1


class Position(NamedTuple):
    """Checkpoint ids sort by time. The thread id breaks ties, as copied threads share those ids."""

    checkpoint_id: str
    thread_id: str

    @property
    def cursor(self) -> str:
        return encode_cursor(*self)

    @classmethod
    def of(cls, cursor: str) -> Position:
        match decode_cursor(cursor):
            case [str(checkpoint_id), str(thread_id)]:
                return cls(checkpoint_id, thread_id)
        raise ValueError("after must be the cursor of a thread from an earlier page, unchanged.")


def encode_cursor(*parts: str | int) -> str:
    data = json.dumps([_VERSION, *parts]).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decode_cursor(cursor: str) -> list[object]:
    """The parts that were encoded, or none if this is not a cursor."""
    with contextlib.suppress(TypeError, ValueError):
        match json.loads(base64.urlsafe_b64decode(cursor + "==")):
            case [version, *parts] if version == _VERSION:
                return parts
    return []
