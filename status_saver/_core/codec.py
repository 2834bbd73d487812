"""Everything of ours that reaches the store. All of it is plain data with a format version.

Readers pass over keys that they do not know, so a new key needs no new version, and old and new
workers can share a store. Any other change needs one, and a reader for the old shape.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .._langgraph.names import NO_WRITES, RESUME

MARK = "__status_saver__"
ANSWER_VERSION = BREAKPOINT_VERSION = LOSS_VERSION = 1

# An entry of a subgraph's `versions_seen`, which follows forks as metadata does not: for each
# untracked channel that holds the parent's value, its version. A later version is not the parent's.
INHERITED = f"{MARK}:1"
# In the metadata of the checkpoint that `cancel` makes: the id of the one whose step it ended.
CANCELLED = f"{MARK}:cancelled:1"
_OWN_ID = "5a01"  # the start of a question's id that we have made, in its format 1

Write = tuple[str, Any]
Outcome = Literal["used", "replaced", "unused"]


class LaterFormatError(ValueError):
    def __init__(self, found: object) -> None:
        super().__init__(
            f"This thread holds a status_saver record of format {found!r}, which this release "
            f"cannot read. Upgrade status_saver."
        )


class Answer(NamedTuple):
    """An answer that a run accepted, stored on the checkpoint of its question.

    `state` is `live` while it can be corrected, `settled` once stored work rests on it, `spent`
    once another question was asked under the same id, `unseen` if its node never got to it, `held`
    if its node asked other words, and `unused` if its node finished without it.
    """

    key: str  # names its row: the id of the first question that the row was for, or a stand-in
    id: str | None
    value: Any
    by_id: bool
    resume_no: int  # counts the runs that brought answers to this checkpoint
    state: Literal["live", "settled", "spent", "unseen", "held", "unused"] = "live"
    root_task: str | None = None  # the top-level task under which the question is asked
    task: str | None = None  # the task that calls interrupt(), once that is known
    position: int = 0  # which of that task's questions it is
    # Until it has a task: whether it may go to a question with another id, and if so, whether only
    # to one that reads the same.
    any_id: bool = False
    same_words: bool = False
    # 0.1.0 stored none of the rest.
    question: tuple[Any, ...] = ()  # its value as it was shown, as the only item
    digest: str | None = None  # of `value`, before the store had it
    at: str | None = None
    by: Any = None
    earlier: tuple[Sequence[Any], ...] = ()  # the fields of each `Earlier`, oldest first
    was_taken: bool = False  # before it was held
    was_correctable: bool = False  # before it was held
    missed: bool = False  # it stands for the next attempt, but no node has received it yet

    @property
    def stands(self) -> bool:
        """Whether it closes its question, and is given to its task on a retry."""
        return self.state in ("live", "settled")

    @property
    def taken(self) -> bool:
        return self.task is not None and self.state in ("live", "settled", "spent")

    @property
    def was_used(self) -> bool:
        """Whether a node has received it."""
        return (self.taken and not self.missed) or self.was_taken

    @property
    def last_taken(self) -> int:
        """The last resume whose answer under this key a task took, or 0."""
        if self.taken:
            return self.resume_no
        return max((e.resume_no for e in self.predecessors if e.outcome == "used"), default=0)

    @property
    def predecessors(self) -> list[Earlier]:
        return [Earlier._make(fields[: len(Earlier._fields)]) for fields in self.earlier]

    def after(self, other: Answer, outcome: Outcome) -> Answer:
        """This answer in the place of another, which it keeps."""
        kept = outcome, *(getattr(other, name) for name in Earlier._fields[1:])
        return self._replace(key=other.key, earlier=(*other.earlier, kept, *self.earlier))


class Earlier(NamedTuple):
    """An answer whose record was taken over: by its correction, or by its task's next answer."""

    outcome: Outcome
    id: str | None
    value: Any
    digest: str | None
    by_id: bool
    resume_no: int
    position: int
    question: Sequence[Any]
    at: str | None
    by: Any


class Breakpoint(NamedTuple):
    """A run stopped at this checkpoint on purpose, which a crash would look like."""

    resume_no: int
    lost_answer: bool = False  # it stopped because a task finished without its answer


class Note(NamedTuple):
    """Of some questions, by id: that an edit `carried` each to a task, or that it was `reworded`.
    Or, with no id, that a run ran `out_of_steps` here, which a crash would look like.

    It is stored as an answer that no task has seen, which 0.1.0 passes over.
    """

    what: Literal["carried", "reworded", "out_of_steps"]
    tasks: Mapping[str, str]


class Attempt(NamedTuple):
    """How many `@task`s and subgraphs a task had called before the retry that asked a question.

    It is stored as a `Note` about no questions, which earlier releases pass over.
    """

    task: str
    calls: int
    subgraphs: int


Record = Answer | Breakpoint | Note | Attempt


class Loss(NamedTuple):
    """The untracked keys left out of a stored dict, and which held the parent graph's value."""

    keys: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()


# The stored names of the first fields of `Answer`, which all records have.
_FIRST = ("key", "id", "value", "by_id", "round", "state", "holder", "asker", "slot", "loose")
_ADDED = Answer._fields[len(_FIRST) + 1 :]
_FLAGS = ("was_taken", "was_correctable", "missed")
_first_fields = operator.itemgetter(*_FIRST)


def dump_record(record: Record) -> tuple[list[Write], str]:
    """The batch and the private task id that store a record, replacing its earlier state."""
    value: dict[str, Any]
    if isinstance(record, Attempt):
        key = f"attempt-{record.task}"
        (write,), task = dump_record(Answer(key, key, None, True, 0, "unseen"))
        return [(RESUME, {**write[1], "note": "attempt", "tasks": {}, "attempt": [*record]})], task
    if isinstance(record, Note):
        key = f"{record.what}-{min(record.tasks, default='')}"
        (write,), task = dump_record(Answer(key, key, None, True, 0, "unseen"))
        return [(RESUME, {**write[1], "note": record.what, "tasks": dict(record.tasks)})], task
    if isinstance(record, Answer):
        key, value = record.key, {MARK: ANSWER_VERSION, "kind": "answer"}
        value.update(zip(_FIRST, record, strict=False))
        value["expects"] = record.question if record.same_words else ()
        for name in _ADDED:
            if (field := getattr(record, name)) is not Answer._field_defaults[name] and field != ():
                value[name] = field
    else:
        key = "breakpoint"
        value = {MARK: BREAKPOINT_VERSION, "kind": key, "round": record.resume_no}
        value |= {"lost_answer": True} if record.lost_answer else {}
    h = _hash(f"{MARK}{key}")
    # Shaped like LangGraph's own ids, for savers that keep them in a UUID column.
    return [(RESUME, value)], f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


def is_record(channel: str, value: Any) -> bool:
    return channel == RESUME and isinstance(value, dict) and MARK in value


def load_record(value: Mapping[str, Any]) -> Record:
    get = value.get
    if get("kind") == "answer" and value[MARK] == ANSWER_VERSION:
        if "attempt" in value:
            return Attempt(*value["attempt"])
        if "note" in value:
            return Note(value["note"], value["tasks"])
        question = tuple(get("question") or value["expects"])
        added = question, get("digest"), get("at"), get("by"), tuple(get("earlier", ()))
        return Answer._make(
            (
                *_first_fields(value),
                bool(value["expects"]),
                *added,
                *(flag in value for flag in _FLAGS),
            )
        )
    if get("kind") == "breakpoint" and value[MARK] == BREAKPOINT_VERSION:
        return Breakpoint(value["round"], "lost_answer" in value)
    raise LaterFormatError(value[MARK])


def own_id(ns: str, serial: int, words: str) -> str:
    """An id in LangGraph's form, from a task's namespace and the digest of a question's words."""
    place = f"{_OWN_ID}{serial % 0x10000:04x}{_hash(ns)[:13]}"
    return place + _hash(place + words)[:11]


def asked_in(ns: str, id: str) -> bool:
    return id.startswith(_OWN_ID) and id[8:21] == _hash(ns)[:13]


def fits_id(id: str, words: str) -> bool | None:
    """Whether an id was made for the words with this digest. None if it is not one of ours."""
    return id[21:] == _hash(id[:21] + words)[:11] if id.startswith(_OWN_ID) else None


def _hash(text: str) -> str:
    return hashlib.blake2s(text.encode(), digest_size=16).hexdigest()


def mark(loss: Loss) -> tuple[Any, ...]:
    return LOSS_VERSION, *loss


def mark_loss(arg: Mapping[str, Any], loss: Loss) -> dict[str, Any]:
    """`arg` with its loss written into it, so that the two are stored and forked as one."""
    return {**arg, MARK: mark(loss)}


def split_loss(arg: Any) -> tuple[Any, Loss | None]:
    """`arg` without our mark, and the loss that the mark records."""
    if not isinstance(arg, dict) or MARK not in arg:
        return arg, None
    arg = dict(arg)
    version, *fields = arg.pop(MARK)
    if version != LOSS_VERSION:
        raise LaterFormatError(version)
    return arg, Loss(*map(tuple, fields))


def dump_overwritten(keys: Iterable[str]) -> Write:
    """A write to say that a subgraph's task replaced these inherited, untracked values."""
    return NO_WRITES, mark_loss({}, Loss(tuple(keys)))


def load_overwritten(channel: str, value: Any) -> tuple[str, ...]:
    loss = split_loss(value)[1] if channel == NO_WRITES else None
    return loss.keys if loss else ()
