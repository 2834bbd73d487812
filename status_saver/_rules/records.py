"""Everything of ours that reaches the store. All of it is plain data with a format version.

A change to any of these shapes needs a new VERSION, and a reader for the old one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from .._langgraph import NO_WRITES, RESUME

MARK = "__status_saver__"
VERSION = 1

Write = tuple[str, Any]

# An entry of a subgraph's `versions_seen`, which follows forks as metadata does not: for each
# untracked channel that holds the parent's value, its version. A later version is not the parent's.
INHERITED = f"{MARK}:{VERSION}"

BREAKPOINT = "breakpoint"


class Answer(NamedTuple):
    """An answer that a run accepted, stored on the checkpoint of its question.

    `state` is `live` while it can be corrected, `settled` once stored work rests on it, `spent`
    once a question was asked anew under the same id, and `unseen` if its node never got to it.
    """

    key: str  # the question's id, or a stand-in when no question was stored
    id: str | None
    value: Any
    by_id: bool
    round: int  # counts the runs that brought answers to this checkpoint
    state: Literal["live", "settled", "spent", "unseen"] = "live"
    holder: str | None = None  # the top-level task under which the question is asked
    asker: str | None = None  # the task that calls interrupt(), once that is known
    slot: int = 0  # which of the asker's questions it is
    # Until there is an asker: may a task that asks under another id take it (`loose`), and if
    # `expects` has an item, only for a question with that value.
    loose: bool = False
    expects: tuple[Any, ...] = ()

    @property
    def stands(self) -> bool:
        """Whether it closes its question, and is given to its task on a retry."""
        return self.state in ("live", "settled")

    @property
    def taken(self) -> bool:
        return self.asker is not None and self.state != "unseen"


class Breakpoint(NamedTuple):
    """A resumed run stopped at this checkpoint on purpose, which a crash would look like."""

    round: int

    @property
    def key(self) -> str:
        return BREAKPOINT


Record = Answer | Breakpoint


class Loss(NamedTuple):
    """The untracked keys left out of a stored dict, and which held the parent graph's value."""

    keys: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()


def dump_record(record: Record) -> tuple[list[Write], str]:
    """The batch and the private task id that store a record, replacing its earlier state."""
    h = hashlib.blake2s(f"{MARK}{record.key}".encode(), digest_size=16).hexdigest()
    kind = "answer" if isinstance(record, Answer) else BREAKPOINT
    value = {MARK: VERSION, "kind": kind, **record._asdict()}
    # Shaped like LangGraph's own ids, for savers that keep them in a UUID column.
    return [(RESUME, value)], f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


def is_record(channel: str, value: Any) -> bool:
    return channel == RESUME and isinstance(value, dict) and MARK in value


def load_record(value: Mapping[str, Any]) -> Record:
    _check(value[MARK])
    if value["kind"] == BREAKPOINT:
        return Breakpoint(value["round"])
    return Answer(*(value[field] for field in Answer._fields))


def mark(loss: Loss) -> tuple[Any, ...]:
    return VERSION, *loss


def mark_loss(arg: Mapping[str, Any], loss: Loss) -> dict[str, Any]:
    """`arg` with its loss written into it, so that the two are stored and forked as one."""
    return {**arg, MARK: mark(loss)}


def split_loss(arg: Any) -> tuple[Any, Loss | None]:
    """`arg` without our mark, and the loss that the mark records."""
    if not isinstance(arg, dict) or MARK not in arg:
        return arg, None
    arg = dict(arg)
    version, *fields = arg.pop(MARK)
    _check(version)
    return arg, Loss(*map(tuple, fields))


def dump_overwritten(keys: Iterable[str]) -> Write:
    """A write to say that a subgraph's task replaced these inherited, untracked values."""
    return NO_WRITES, mark_loss({}, Loss(tuple(keys)))


def load_overwritten(channel: str, value: Any) -> tuple[str, ...]:
    loss = split_loss(value)[1] if channel == NO_WRITES else None
    return loss.keys if loss else ()


def _check(version: Any) -> None:
    if version != VERSION:
        raise ValueError(
            f"This thread holds a status_saver record of format {version!r}, and this release "
            f"reads format {VERSION}. Upgrade status_saver."
        )
