"""A thread's position in a listing, and the cursor text that encodes the position."""

from __future__ import annotations

import base64
import json
from typing import NamedTuple

_VERSION = 1


class Position(NamedTuple):
    """Checkpoint ids sort by time. The thread id breaks ties, as copied threads share those ids."""

    checkpoint_id: str
    thread_id: str

    @property
    def cursor(self) -> str:
        data = json.dumps([_VERSION, *self]).encode()
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    @classmethod
    def of(cls, cursor: str) -> Position:
        try:
            match json.loads(base64.urlsafe_b64decode(cursor + "==")):
                case [version, str(checkpoint_id), str(thread_id)] if version == _VERSION:
                    return cls(checkpoint_id, thread_id)
        except (TypeError, ValueError):
            pass
        raise ValueError("after must be the cursor of a thread from an earlier page, unchanged.")
