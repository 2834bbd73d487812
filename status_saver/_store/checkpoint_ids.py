"""Keeps checkpoint ids in order when a worker's clock is behind.

Savers take the checkpoint with the greatest id for the latest, and LangGraph makes each id (a
UUIDv6) from the clock. Suppose that a thread paused at 12:00:05, and a worker whose clock says
12:00:03 finishes it. The new checkpoints sort before the paused one, so the thread still looks
unfinished, and `recover` runs the approved work again.
"""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

_UUID6 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-6([0-9a-f]{3})(-[0-9a-f]{4}-[0-9a-f]{12})")
_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=timezone.utc)


def id_after(previous: str, new: str) -> str:
    """`new`, or if that does not sort after `previous`, an id one clock tick after `previous`.

    Ids of any other format are left alone, because their order has no known meaning.
    """
    if new > previous:
        return new
    previous_parts = _UUID6.fullmatch(previous)
    new_parts = _UUID6.fullmatch(new)
    if not (previous_parts and new_parts):
        return new
    timestamp = int("".join(previous_parts.group(1, 2, 3)), 16) + 1
    digits = f"{timestamp:015x}"
    return f"{digits[:8]}-{digits[8:12]}-6{digits[12:]}{new_parts[4]}"


def was_made_before(id: object, other: str) -> bool:
    """False for an id that LangGraph has not made."""
    return bool(_UUID6.fullmatch(str(id))) and str(id) < other


def time_in(id: str) -> datetime:
    """When an id was made. An id of another format counts as older than any other."""
    parts = _UUID6.fullmatch(id)
    ticks = int("".join(parts.group(1, 2, 3)), 16) if parts else 0  # of 100 nanoseconds
    return _UUID_EPOCH + timedelta(microseconds=ticks // 10)
