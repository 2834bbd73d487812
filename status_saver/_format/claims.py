"""Claims: how workers take turns at a thread when no lock keeps them apart. A stored format.

A saver ignores an ordinary write at an index that is already used. So if three workers each write a
random token under the same task id, the store keeps the first, and that worker has won. Claims are
numbered, and a worker asks for the next once the last has ended:

    task id made from     value
    "claim 0"             {"number": 0, "token": "7be0..."}
    "end 7be0..."         {"ended": "7be0..."}
    "claim 1"             {"number": 1, "token": "c41a..."}      this one holds the thread
    "beat c41a..."        {"alive": "c41a...", "beats": 12}      replaced about once a second

These are pending writes of a *page*: an empty checkpoint in a namespace of our own. Unlike the
thread's own checkpoints, a page can exist before the first run, and stays in place while a run goes
on. A full page is followed by a new one, so a read stays small and `prune` can delete old pages.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from .._names import CONF, NO_WRITES, RESUME, as_uuid
from .records import CLAIM, MARK, Write, is_claim, short_hash

CLAIMS_NS = f"{MARK}claims"
PAGE_METADATA: CheckpointMetadata = {"source": "update", "step": -2, "parents": {}}

_CLAIMS_ON_A_PAGE = 8
_PAGE_ID_PREFIX = "00000000-0000-6000-8001-"  # older than any checkpoint of a graph

Batch = tuple[list[Write], str]
"""The `writes` and `task_id` arguments of `put_writes`."""


class Claim(NamedTuple):
    number: int
    token: str
    beats: int = 0
    has_ended: bool = False
    was_overwritten: bool = False
    """The saver has kept the second of two writes to one index, so no claim can be trusted."""


# Pages


def page_config(thread: RunnableConfig, claim_number: int | None = None) -> RunnableConfig:
    """The config of the page that has this claim. By default, that of the newest page."""
    keys = {**thread[CONF], "checkpoint_ns": CLAIMS_NS}
    if claim_number is not None:
        keys["checkpoint_id"] = _page_id(claim_number)
    return {CONF: keys}


def new_page(claim_number: int) -> Checkpoint:
    return empty_checkpoint(_page_id(claim_number))


def empty_checkpoint(id: str) -> Checkpoint:
    return {
        "v": 4,
        "id": id,
        "ts": "1970-01-01T00:00:00+00:00",
        "channel_values": {},
        "channel_versions": {},
        "versions_seen": {},
        "updated_channels": None,
    }


def is_page(saved: CheckpointTuple) -> bool:
    return saved.checkpoint["id"].startswith(_PAGE_ID_PREFIX)


def has_room_for(page: CheckpointTuple | None, claim_number: int) -> bool:
    return page is not None and page.checkpoint["id"] == _page_id(claim_number)


def _page_id(claim_number: int) -> str:
    return f"{_PAGE_ID_PREFIX}{claim_number // _CLAIMS_ON_A_PAGE:012d}"


# Reading a page


def newest_claim(page: CheckpointTuple | None) -> Claim | None:
    rows = list(_rows(page))
    newest = max((row for row in rows if "number" in row), key=lambda r: r["number"], default=None)
    if newest is None:
        return None
    token = newest["token"]
    return Claim(
        newest["number"],
        token,
        beats=max((row["beats"] for row in rows if row.get("alive") == token), default=0),
        has_ended=any(row.get("ended") == token for row in rows),
        was_overwritten="is_second" in newest,
    )


def next_number(page: CheckpointTuple | None) -> int:
    if claim := newest_claim(page):
        return claim.number + 1
    page_number = int(page.checkpoint["id"].removeprefix(_PAGE_ID_PREFIX)) if page else 0
    return page_number * _CLAIMS_ON_A_PAGE


def _rows(page: CheckpointTuple | None) -> Iterator[dict[str, Any]]:
    writes = (page and page.pending_writes) or ()
    return (value[CLAIM] for _, channel, value in writes if is_claim(channel, value))


# Writing to a page


def dump_claim(number: int, token: str) -> Batch:
    return _dump(NO_WRITES, f"claim {number}", number=number, token=token)


def dump_second_claim(number: int, token: str) -> Batch:
    """A write to the same index as the claim. A saver that can hold claims ignores this write."""
    return _dump(NO_WRITES, f"claim {number}", number=number, token=token, is_second=True)


def dump_beat(token: str, beats: int) -> Batch:
    """A RESUME write, because a saver replaces the earlier one."""
    return _dump(RESUME, f"beat {token}", alive=token, beats=beats)


def dump_end(token: str) -> Batch:
    return _dump(NO_WRITES, f"end {token}", ended=token)


def _dump(channel: str, name: str, **fields: object) -> Batch:
    return [(channel, {CLAIM: fields})], as_uuid(short_hash(f"{CLAIM} {name}"))
