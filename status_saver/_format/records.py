"""The records that this library stores beside LangGraph's own pending writes.

A record is a plain dict, stored as a `__resume__` write under a task id that no real task has.
Unwrapped LangGraph ignores such a write. Every saver replaces an earlier `__resume__` write of the
same task, so storing a record again updates it.

For example, Ann answers "yes" to the question "Pay 10?". Before the node runs, the run stores:

    {"__status_saver__": 1, "kind": "answer", "key": "9f3c...", "id": "9f3c...", "value": "yes",
     "by_id": True, "round": 1, "state": "live", "holder": "<task id>", "asker": "<task id>",
     "slot": 0, "loose": True, "expects": (), "question": ("Pay 10?",), "by": "ann", ...}

Users' stores must open in every later release, and workers of different releases share stores. So:

- The tables `ANSWER_KEYS`, `OPTIONAL_ANSWER_KEYS` and `PREVIOUS_ANSWER_ORDER` are the stored
  format. A Python field may be renamed, but its stored key and the state strings may not.
- Readers ignore keys that they do not know, so a new key needs no new format version.
- Readers of format 1 fail on an unknown `kind`. Other records therefore pose as unseen answers.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from langchain_core.runnables import RunnableConfig

from .._names import NO_WRITES, RESUME, as_uuid

MARK = "__status_saver__"  # the key that identifies a dict as ours; its value is the format version
CLAIM = f"{MARK}:claim:1"  # the key of a claim; see `claims.py`
FORMAT_VERSION = 1
# Only for the later parts of a `ToolProgress`. A reader that ignored them would repeat tool calls.
_FORMAT_WITH_PARTS = 2
_CALLS_IN_PART = 4

Write = tuple[str, Any]  # a channel and a value
RecordWrite = tuple[RunnableConfig, Sequence[Write], str]  # the arguments of `put_writes`
Outcome = Literal["used", "replaced", "unused"]

# The states of an answer. `_resume/task_answers.py` shows how an answer moves between them.
AnswerState = Literal[
    "live",  # accepted; if its node raises, a different answer may correct it
    "settled",  # stored work depends on it, so it is final
    "spent",  # final, and its task asked again under the same id (stored before 0.4.0)
    "unseen",  # its task failed or paused before the question, which is therefore open again
    "held",  # its task asked something else; kept in case the original question comes later
    "unused",  # its task finished without asking the question
]


class LaterFormatError(ValueError):
    def __init__(self, found: object) -> None:
        super().__init__(
            f"This thread holds a status_saver record of format {found!r}, which this release "
            f"cannot read. Upgrade status_saver."
        )


class Answer(NamedTuple):
    """An answer that a run accepted. The record is stored on the checkpoint of the question."""

    key: str
    """Determines the task id under which the record is stored. Usually the question's id."""
    id: str | None
    """The question's id. None if the answer is for whichever question the step asks first."""
    value: Any
    by_id: bool
    """Whether the caller sent `{id: value}`, rather than the value alone."""
    resume_no: int
    """1 for the first run that brought answers to this checkpoint, 2 for the second, and so on."""
    state: AnswerState = "live"
    root_task: str | None = None
    """The top-level task in or below which the question is asked."""
    task: str | None = None
    """The task that calls `interrupt()`. None until that task has started."""
    position: int = 0
    """0 for that task's first call of `interrupt()`, 1 for its second, and so on."""
    any_id: bool = False
    """Until it has a task: the answer may follow its question to a new id, as after a fork."""

    # 0.1.0 stored none of the following.
    question: tuple[Any, ...] = ()
    """`(value,)` of the question as it was shown, or `()` if that is not known."""
    digest: str | None = None
    """The digest of `value`, taken before the serializer could change its classes."""
    at: str | None = None
    by: Any = None
    previous: tuple[PreviousAnswer, ...] = ()
    """The answers that were stored under the same key before this one, oldest first."""
    was_taken: bool = False
    """A node had received the answer before its state became "held"."""
    was_correctable: bool = False
    """That node had raised on the answer, which could therefore still be corrected."""
    missed: bool = False
    """Its task failed before the question, and the answer waits for the task's next attempt."""
    graph: str | None = None
    """The fingerprint of the graph that took the answer."""
    command: str | None = None
    """The digest of the `update` and `goto` that came with the answer."""
    message: str | None = None
    """For the review of an agent's tool calls: the id of the model's message that made them."""

    @property
    def is_active(self) -> bool:
        """Whether the answer closes its question, and is delivered again if its task reruns."""
        return self.state in ("live", "settled")

    @property
    def is_delivered(self) -> bool:
        """Whether the answer belongs to a call of `interrupt()`."""
        return self.task is not None and self.state in ("live", "settled", "spent")

    @property
    def was_used(self) -> bool:
        """Whether a node has received the answer."""
        return (self.is_delivered and not self.missed) or self.was_taken

    @property
    def last_delivery(self) -> int:
        """The `resume_no` of the latest answer under this key that was delivered, or 0."""
        if self.is_delivered:
            return self.resume_no
        return max((answer.resume_no for answer in self.used_before), default=0)

    @property
    def last_use(self) -> int:
        """The `resume_no` of the latest answer under this key that a node has received, or 0."""
        received = [old.resume_no for old in self.previous if old.outcome != "unused"]
        return self.resume_no if self.was_used else max(received, default=0)

    @property
    def used_before(self) -> list[PreviousAnswer]:
        """The answers to the task's earlier questions, as opposed to corrected ones."""
        return [answer for answer in self.previous if answer.outcome == "used"]

    def replacing(self, old: Answer, outcome: Outcome) -> Answer:
        """This answer, stored under the key of `old`, with `old` added to its history."""
        fields = {name: getattr(old, name) for name in PreviousAnswer._fields if name != "outcome"}
        replaced = PreviousAnswer(outcome=outcome, **fields)
        return self._replace(key=old.key, previous=(*old.previous, replaced, *self.previous))


class PreviousAnswer(NamedTuple):
    """An answer whose record was overwritten by a later answer under the same key."""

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
    """A run stopped at this checkpoint on purpose. Without the record, that looks like a crash."""

    resume_no: int
    """The last resume before the stop. Once a later answer is delivered, the record is outdated."""
    lost_answer: bool = False
    """The run was stopped because a task finished without asking for its answer."""


class Marker(NamedTuple):
    """A fact about a step that LangGraph's own writes do not show.

    carried        An edit copied these questions from the previous checkpoint.
    reworded       These questions were never answered, and their tasks now ask something else.
    varies         These questions have changed only in a part that their key leaves out.
    out_of_steps   A run reached its recursion limit here, which otherwise looks like a crash.
    given_up       `update_state(..., as_node=END)` made this checkpoint, to give up a step.
    stopped        The caller cancelled the run here, or closed its stream.
    retrying       A run has started these failed or stopped tasks again, and has not ended.
    one_of_many    One of several calls of a `ToolNode` that we cannot reach asked these questions.
    """

    kind: Literal[
        "carried",
        "reworded",
        "varies",
        "out_of_steps",
        "given_up",
        "stopped",
        "retrying",
        "one_of_many",
    ]
    tasks: Mapping[str, str]
    """The task of each question that the marker is about, by question id."""


class Attempt(NamedTuple):
    """How many `@task`s and subgraphs a task had called before the retry that asked a question."""

    task: str
    calls: int
    subgraphs: int


class AskedTimes(NamedTuple):
    """When questions were asked, for those that were not asked at their checkpoint's time."""

    by_id: Mapping[str, str]


class Abandoned(NamedTuple):
    """Tasks of the previous checkpoint that a cancel, an edit or new input left unfinished.

    The shallow Redis saver returns the writes of all of a thread's checkpoints together. Without
    this record, those tasks' questions would look open for ever.
    """

    tasks: Sequence[str]


class ToolProgress(NamedTuple):
    """What the parallel calls of a `ToolNode` have done, while their task is unfinished."""

    task: str
    messages_key: str
    results: Mapping[str, Any] = {}
    """What each finished call returned, by the call's key."""
    askers: Mapping[str, str] = {}
    """The key of the call that asked each question, by question id."""
    numbers: Mapping[str, Sequence[int]] = {}
    """The numbers that each call's subgraphs and `@task`s have been given."""
    part: int = 0

    def in_parts(self) -> list[ToolProgress]:
        """As it is stored. A pause stores only the parts that have changed, because the index's log
        keeps a copy of every write."""
        results = list(self.results.items())
        askers = list(self.askers.items())
        return [
            self._replace(
                results=dict(results[start : start + _CALLS_IN_PART]),
                askers=dict(askers[start : start + _CALLS_IN_PART]),
                numbers={} if start else self.numbers,
                part=start // _CALLS_IN_PART,
            )
            for start in range(0, max(len(results), len(askers), 1), _CALLS_IN_PART)
        ]

    def with_part(self, later: ToolProgress) -> ToolProgress:
        results = {**self.results, **later.results}
        return self._replace(results=results, askers={**self.askers, **later.askers})


Record = Answer | Breakpoint | Marker | Attempt | AskedTimes | Abandoned | ToolProgress

# The stored key of each field of `Answer`. These are always stored.
ANSWER_KEYS = {
    "key": "key",
    "id": "id",
    "value": "value",
    "by_id": "by_id",
    "resume_no": "round",
    "state": "state",
    "root_task": "holder",
    "task": "asker",
    "position": "slot",
    "any_id": "loose",
}
# These are stored only if they differ from the field's default.
OPTIONAL_ANSWER_KEYS = {
    "question": "question",
    "digest": "digest",
    "at": "at",
    "by": "by",
    "previous": "earlier",
    "was_taken": "was_taken",
    "was_correctable": "was_correctable",
    "missed": "missed",
    "graph": "graph",
    "command": "command",
    "message": "message",
}
# Always stored: the question that an answer may follow to a new id, or `()` once it has a task.
FOLLOWS_KEY = "expects"
# A `PreviousAnswer` is stored as a list of its fields, in this order.
PREVIOUS_ANSWER_ORDER = (
    "outcome",
    "id",
    "value",
    "digest",
    "by_id",
    "resume_no",
    "position",
    "question",
    "at",
    "by",
)


# The two tables are in the order of the fields of `Answer`.
_required_values = operator.itemgetter(*ANSWER_KEYS.values())
_optional_values = operator.itemgetter(*OPTIONAL_ANSWER_KEYS.values())
_OPTIONAL_DEFAULTS = {key: Answer._field_defaults[f] for f, key in OPTIONAL_ANSWER_KEYS.items()}


def dump_record(record: Record) -> tuple[list[Write], str]:
    """The `writes` and `task_id` arguments of the `put_writes` call that stores a record."""
    if isinstance(record, Answer):
        key = record.key
        stored = _dump_answer(record)
    elif isinstance(record, Breakpoint):
        key = "breakpoint"
        stored = {MARK: FORMAT_VERSION, "kind": "breakpoint", "round": record.resume_no}
        if record.lost_answer:
            stored["lost_answer"] = True
    elif isinstance(record, Marker):
        key = f"{record.kind}-{min(record.tasks, default='')}"
        if record.kind == "retrying":  # each replaces the last
            key = record.kind
        stored = _dump_marker(key, record.kind, record.tasks)
    elif isinstance(record, AskedTimes):
        key = "asked"
        stored = _dump_marker(key, "asked", {})
        stored["asked_at"] = dict(record.by_id)
    elif isinstance(record, ToolProgress):
        key = f"tools-{record.task}" + (f"-{record.part}" if record.part else "")
        stored = _dump_marker(key, "tools", {})
        stored["tools"] = list(record)
        if record.part:
            stored[MARK] = _FORMAT_WITH_PARTS
    elif isinstance(record, Abandoned):
        key = f"abandoned-{min(record.tasks)}"
        stored = _dump_marker(key, "abandoned", {})
        stored["abandoned"] = list(record.tasks)
    else:
        key = f"attempt-{record.task}"
        stored = _dump_marker(key, "attempt", {})
        stored["attempt"] = [record.task, record.calls, record.subgraphs]
    return [(RESUME, stored)], _task_id_for(key)


def record_write(config: RunnableConfig, record: Record) -> RecordWrite:
    writes, task_id = dump_record(record)
    return config, writes, task_id


def is_record(channel: str, value: Any) -> bool:
    return channel == RESUME and isinstance(value, dict) and MARK in value


def is_claim(channel: str, value: Any) -> bool:
    """Threads that 0.4.0 has run also have claims among the writes of their own checkpoints."""
    return channel in (NO_WRITES, RESUME) and isinstance(value, dict) and CLAIM in value


def load_record(stored: Mapping[str, Any]) -> Record:
    kind = stored.get("kind")
    versions = (FORMAT_VERSION, _FORMAT_WITH_PARTS) if "tools" in stored else (FORMAT_VERSION,)
    if stored[MARK] not in versions or kind not in ("answer", "breakpoint"):
        raise LaterFormatError(stored[MARK])
    if kind == "breakpoint":
        return Breakpoint(stored["round"], lost_answer="lost_answer" in stored)
    if "attempt" in stored:
        task, calls, subgraphs = stored["attempt"]
        return Attempt(task, calls, subgraphs)
    if "tools" in stored:
        return ToolProgress(*stored["tools"][: len(ToolProgress._fields)])
    if "asked_at" in stored:
        return AskedTimes(stored["asked_at"])
    if "abandoned" in stored:
        return Abandoned(stored["abandoned"])
    if "note" in stored:
        return Marker(stored["note"], stored["tasks"])
    return _load_answer(stored)


def short_hash(text: str) -> str:
    """32 hex digits. Stored ids are made with this function, so it must never change."""
    return hashlib.blake2s(text.encode(), digest_size=16).hexdigest()


def _dump_answer(answer: Answer) -> dict[str, Any]:
    stored: dict[str, Any] = {MARK: FORMAT_VERSION, "kind": "answer"}
    fields = answer._asdict()
    if answer.previous:
        fields["previous"] = tuple(map(_dump_previous, answer.previous))
    for field, key in ANSWER_KEYS.items():
        stored[key] = fields[field]
    stored[FOLLOWS_KEY] = answer.question if answer.any_id and answer.task is None else ()
    for field, key in OPTIONAL_ANSWER_KEYS.items():
        # `is`, because `by` is the user's value, whose `==` could do anything.
        if fields[field] is not Answer._field_defaults[field]:
            stored[key] = fields[field]
    return stored


def _load_answer(stored: Mapping[str, Any]) -> Answer:
    """A node that has asked 500 questions loads 500 records at each resume."""
    question, digest, at, by, previous, *rest = _optional_values({**_OPTIONAL_DEFAULTS, **stored})
    question = tuple(question or stored[FOLLOWS_KEY])
    previous = tuple(map(_load_previous, previous)) if previous else ()
    return Answer._make((*_required_values(stored), question, digest, at, by, previous, *rest))


def _dump_previous(answer: PreviousAnswer) -> tuple[Any, ...]:
    return tuple(getattr(answer, field) for field in PREVIOUS_ANSWER_ORDER)


def _load_previous(stored: Sequence[Any]) -> PreviousAnswer:
    # Not strict, because a later release may append fields.
    return PreviousAnswer(**dict(zip(PREVIOUS_ANSWER_ORDER, stored, strict=False)))


def _dump_marker(key: str, kind: str, tasks: Mapping[str, str]) -> dict[str, Any]:
    disguise = Answer(key, id=key, value=None, by_id=True, resume_no=0, state="unseen")
    return {**_dump_answer(disguise), "note": kind, "tasks": dict(tasks)}


def _task_id_for(key: str) -> str:
    """Shaped like LangGraph's own task ids, for savers that keep those in a UUID column."""
    return as_uuid(short_hash(f"{MARK}{key}"))
