"""Claims: how workers take turns at a thread when no lock keeps them apart.

A saver ignores an ordinary write at an index that is already used. So if three workers each write a
random token under the same task id, the store keeps the first, and that worker has won. A
checkpoint's claims are numbered, and a worker asks for the next once the last has ended:

    task id made from     value
    "claim 1"             {"number": 1, "token": "7be0..."}
    "end 7be0..."         {"ended": "7be0..."}
    "claim 2"             {"number": 2, "token": "c41a..."}      this one holds the thread

LangGraph ignores these writes, because no task has their ids. They are a stored format.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from langgraph.checkpoint.base import PendingWrite

from .._names import NO_WRITES, as_uuid
from .records import MARK, Write, short_hash

_CLAIM = f"{MARK}:claim:1"

Batch = tuple[list[Write], str]
"""The `writes` and `task_id` arguments of `put_writes`."""


class Claim(NamedTuple):
    number: int
    token: str
    has_ended: bool


def dump_claim(number: int, token: str) -> Batch:
    return _dump(f"claim {number}", number=number, token=token)


def dump_end(token: str) -> Batch:
    return _dump(f"end {token}", ended=token)


def dump_probe(token: str) -> list[Batch]:
    """Two writes to one index, to find out which of them a saver keeps."""
    return [_dump(f"probe {token}", probe=token, is_first=is_first) for is_first in (True, False)]


def is_claim(channel: str, value: Any) -> bool:
    return channel == NO_WRITES and isinstance(value, dict) and _CLAIM in value


def newest_claim(writes: Iterable[PendingWrite] | None) -> Claim | None:
    found = list(_load(writes))
    ended = {each["ended"] for each in found if "ended" in each}
    claims = [Claim(c["number"], c["token"], c["token"] in ended) for c in found if "number" in c]
    return max(claims, default=None)


def kept_first_probe(writes: Iterable[PendingWrite] | None, token: str) -> bool | None:
    """None if the writes do not show the probe yet."""
    return next((each["is_first"] for each in _load(writes) if each.get("probe") == token), None)


def _dump(name: str, **fields: object) -> Batch:
    return [(NO_WRITES, {_CLAIM: fields})], as_uuid(short_hash(f"{_CLAIM} {name}"))


def _load(writes: Iterable[PendingWrite] | None) -> Iterator[dict[str, Any]]:
    return (value[_CLAIM] for _, channel, value in writes or () if is_claim(channel, value))
