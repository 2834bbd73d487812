"""What a thread's earlier checkpoints say about an answer that its last one cannot place.

At the head, a spent id looks like a typo, and a job sent again looks like a new answer. `History`
says which checkpoint it needs next; an answer to an open question needs none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .._langgraph.names import CONF, RESUME, is_question_id
from .step import Question, Step
from .threads import scheduled
from .values import same

_EDITS = ("update", "fork")


class Taken(NamedTuple):
    """An answer that a task took."""

    id: str | None
    values: tuple[Any, ...]  # a thread written bare may leave several candidates, or none
    by_id: bool
    round: int  # 0 if written bare

    def repeats(self, value: Any) -> bool:
        return any(same(value, candidate) for candidate in self.values)

    def contradicts(self, value: Any) -> bool:
        return bool(self.values) and not self.repeats(value)


def is_map(resume: Any) -> bool:
    """Whether `resume` is answers by id, rather than an answer that happens to be a dict."""
    return isinstance(resume, dict) and bool(resume) and all(map(is_question_id, resume))


def taken_in(step: Step, *, passed: bool) -> list[Taken]:
    """The answers taken in a step, newest first. All its questions were, if the thread `passed`."""
    records = [a for a in step.answers.values() if a.taken or (a.stands and a.id and not passed)]
    taken = [Taken(a.id, (a.value,), a.by_id, a.resume_no) for a in records]
    without_id = [value for channel, value in step.input if channel == RESUME]
    recorded = {a.id for a in records}
    for id, question in step.questions.items():
        if id not in recorded and (passed or id not in step.open):
            given = [
                value for task in question.listed_by for value in step.given.get(task, [])[-1:]
            ]
            taken.append(Taken(id, (*given, *without_id), not without_id, 0))
    return sorted(taken, key=lambda t: -t.round)


class History:
    """The checkpoint that a run starts from, and as much of its past as `resume` needs."""

    def __init__(self, head: CheckpointTuple | None, resume: Any, *, every_step: bool) -> None:
        """`every_step`: the app stores each step, so a thread begins with an input checkpoint."""
        self.step = Step(head.pending_writes if head else None)
        self.exists = head is not None
        self.edited = head is not None and head.metadata.get("source") in _EDITS
        self.taken = taken_in(self.step, passed=False)  # newest first
        self.last = _latest(self.taken)  # those of the last run that brought any
        self.dropped: Step | None = None  # the step that update_state left, if it is to run anew
        self.hidden: dict[str, Question] = {}  # open in a subgraph, but not listed by its parent
        self.superseded = False  # the thread has moved past this checkpoint
        self._resume, self._every_step = resume, every_step
        self._cut_off = False
        self._heads: dict[str, CheckpointTuple] = {}
        self.head = self._oldest = head
        self._only_edits = self.edited and not self.step.questions

    def wanted(self) -> RunnableConfig | None:
        """The next checkpoint to `add`, if any."""
        oldest = self._oldest
        if oldest is None or not self._in_doubt() or oldest.metadata.get("source") == "input":
            return None
        self._cut_off = oldest.parent_config is None and self._every_step
        return oldest.parent_config

    def add(self, parent: CheckpointTuple | None) -> None:
        child, self._oldest = self._oldest, parent
        assert child is not None and self.head is not None
        if parent is None or parent.checkpoint["id"] == child.checkpoint["id"]:
            self._oldest, self._cut_off = None, True  # a shallow saver ignores the id
            return
        step = Step(parent.pending_writes)
        edited = child.metadata.get("source") in _EDITS
        if self._only_edits and step.open and _nodes(parent) == _nodes(self.head):
            self.dropped = step
        self._only_edits &= not step.questions and parent.metadata.get("source") in _EDITS
        taken = taken_in(step, passed=not edited)
        self.taken += taken
        self.last = self.last or _latest(taken)

    def _in_doubt(self) -> bool:
        step = self.step
        if is_map(self._resume):
            return step.open.keys().isdisjoint(self._resume) and bool(self._unknown_ids())
        if self._only_edits:
            return True
        if self.last or self.edited:
            return False
        return self._any_failed() or not (step.open or step.breakpoint is not None)

    def compare(self, latest: CheckpointTuple | None) -> None:
        """For a run that was given a checkpoint id: take in the thread's latest checkpoint."""
        assert self.head is not None
        ours = self.head.checkpoint["id"]
        self.superseded = latest is not None and latest.checkpoint["id"] != ours

    def wants_subgraphs(self) -> bool:
        """Whether to `add_subgraphs`: one that failed or died may hold a question of its own."""
        if not self.exists:
            return False
        if is_map(self._resume):
            placed = not self.step.open.keys().isdisjoint(self._resume)
            return bool(self._unknown_ids()) and (self._any_failed() or not placed)
        repeat = any(taken.repeats(self._resume) for taken in self.last)
        return self._any_failed() and not self.step.open and not repeat

    def add_subgraph(self, saved: CheckpointTuple) -> None:
        """Take in any checkpoint of the thread."""
        heads, self.hidden = self._heads, {}
        if self.lies_under(saved):
            ns = saved.config[CONF]["checkpoint_ns"]
            heads[ns] = max(heads.get(ns, saved), saved, key=lambda s: s.checkpoint["id"])
        known = {taken.id for taken in self.taken} | self.step.questions.keys()
        for saved in heads.values():
            for id, question in Step(saved.pending_writes).open.items():
                if id not in known:
                    self.hidden[id] = question

    def lies_under(self, saved: CheckpointTuple) -> bool:
        """Whether `saved` is a checkpoint of a subgraph that runs in this step."""
        parents = saved.metadata.get("parents") or {}
        return self.head is not None and parents.get("") == self.head.checkpoint["id"]

    @property
    def forgotten(self) -> bool:
        """Whether the checkpoints that would show earlier answers may have been pruned."""
        return self._cut_off and not (self.taken or self.step.questions)

    def find(self, id: str) -> Taken | None:
        return next((taken for taken in self.taken if taken.id == id), None)

    def _unknown_ids(self) -> set[str]:
        known = {taken.id for taken in self.taken} | self.step.open.keys()
        return set(self._resume).difference(known, self.dropped.open if self.dropped else ())

    def _any_failed(self) -> bool:
        return any(map(self.step.failed, self.step.errors))


def _latest(taken: list[Taken]) -> list[Taken]:
    return [t for t in taken if t.round == taken[0].round]


def _nodes(saved: CheckpointTuple) -> list[str]:
    return [task.name for task in scheduled(saved.checkpoint, ())]
