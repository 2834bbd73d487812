"""What a thread's earlier checkpoints say about an answer that its last one cannot place.

At the head, a used id looks like a typo, and a job sent again looks like a new answer. `History`
says which checkpoint it needs next; an answer to an open question needs none.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .._langgraph.names import CONF, RESUME
from .request import NO_ID, Request
from .step import Question, Step
from .threads import EDITS, cancelled_step, may_have_stopped, scheduled
from .values import Live

# How far back to look where the answer is refused anyway, and only the reason is in doubt.
LATELY = 8

Fate = Literal["answered", "unused", "dropped", "cancelled"]


class Closed(NamedTuple):
    """A question that can no longer be answered."""

    id: str | None
    fate: Fate = "answered"
    values: tuple[Any, ...] = ()  # its answer; a thread written bare may leave several, or none
    digest: str | None = None
    by_id: bool = True
    resume_no: int = 0  # 0 if written bare
    current: bool = True  # no new input has come since

    def repeats(self, answer: Live) -> bool:
        return any(answer.equals(value, self.digest) for value in self.values)

    def contradicts(self, answer: Live) -> bool:
        return bool(self.values) and not self.repeats(answer)


def closed_in(step: Step, rest: Fate | None) -> list[Closed]:
    """The closed questions of a step. `rest` is what became of the open ones, if it is over."""
    closed = [
        Closed(a.id, "answered", (a.value,), a.digest, a.by_id, a.resume_no)
        for a in sorted(step.answers.values(), key=lambda answer: -answer.resume_no)
        if a.taken or (a.stands and a.id and rest != "answered")
    ]
    closed += [
        Closed(e.id, "answered", (e.value,), e.digest, e.by_id, e.resume_no)
        for answer in step.answers.values()
        for e in reversed(answer.predecessors)
        if e.outcome == "used"
    ]
    closed += [
        Closed(a.id, "unused" if a.state == "unused" else "dropped", resume_no=a.resume_no)
        for a in step.answers.values()
        if a.state in ("unused", "held")
    ]
    closed += [Closed(id, "dropped") for id in step.reworded]
    if rest == "cancelled":
        closed[:0] = [Closed(id, rest) for id in step.correctable]
    recorded = {question.id for question in closed}
    without_id = [value for channel, value in step.input if channel == RESUME]
    for id, question in step.questions.items():
        if id in step.open and rest != "answered":
            closed[:0] = [Closed(id, rest)] if rest else []
        elif id in step.answer_to and id not in recorded:
            closed.append(Closed(id))  # its task went on without the answer
        elif id not in recorded:
            given = [v for task in question.listed_by for v in step.given.get(task, [])[-1:]]
            closed.append(Closed(id, values=(*given, *without_id), by_id=not without_id))
    return closed


class History:
    """The checkpoint that a run starts from, and as much of its past as a request needs."""

    def __init__(
        self,
        head: CheckpointTuple | None,
        request: Request,
        *,
        every_step: bool,
        latest: CheckpointTuple | None = None,
        waited: bool = False,
    ) -> None:
        """
        Args:
            every_step: The app stores each step, so a thread begins with an input checkpoint.
            latest: The thread's last checkpoint, if the run was given the id of `head`.
            waited: The run had to wait for the lock.
        """
        self.head = self._oldest = head
        self.step = Step(head.pending_writes if head else None)
        own, latest = head and head.checkpoint["id"], latest or head
        self.superseded = latest is not None and latest.checkpoint["id"] != own  # by the thread
        # The config names a checkpoint that the thread does not have. LangGraph would start afresh.
        self.bypassed = Step(latest.pending_writes if latest and not head else None)
        # `cancel` made this checkpoint, or ended its step and was the last thing to happen.
        ended = latest and cancelled_step(latest)
        self.cancelled = bool(ended and head) and (ended == own or not self.superseded)
        self.edited = head is not None and _source(head) in EDITS
        self.before_edit: Step | None = None  # the step that update_state left, if it runs anew
        self._request, self._every_step, self._waited = request, every_step, waited
        self._only_edits = self.edited and not (self.step.questions or self.cancelled)
        self._current = True
        self._pruned = False
        self._loaded = 0
        self.subgraphs: dict[str, CheckpointTuple] = {}  # by namespace

    @functools.cached_property
    def _steps(self) -> list[list[Closed]]:
        return [closed_in(self.step, None)]

    @functools.cached_property
    def _by_id(self) -> dict[str | None, Closed]:
        return {question.id: question for question in reversed(self._steps[0])}

    def find(self, id: str) -> Closed | None:
        """The last question that had this id."""
        return self._by_id.get(id)

    @property
    def last(self) -> list[Closed]:
        """The answers of the last run that brought any, unless new input has come since."""
        for closed in self._steps:
            if answered := [q for q in closed if q.current and q.fate in ("answered", "unused")]:
                newest = max(question.resume_no for question in answered)
                return [question for question in answered if question.resume_no == newest]
        return []

    @property
    def forgotten(self) -> bool:
        """Whether the checkpoints that would show earlier answers may have been pruned."""
        return self._pruned and not (self._by_id or self.step.questions)

    @property
    def hidden(self) -> dict[str, Question]:
        """Questions that are open in a subgraph, which failed or died before it could list them."""
        return {
            id: question
            for saved in self.subgraphs.values()
            for id, question in Step(saved.pending_writes).open.items()
            if id not in self.step.questions and not self.find(id)
        }

    # Reading it

    def wanted(self) -> RunnableConfig | None:
        """The next checkpoint to `add`, if any."""
        oldest = self._oldest
        if oldest is None or not self._in_doubt():
            return None
        self._current &= _source(oldest) != "input"
        if not (self._current or self._request.kind == "by id"):
            return None
        if self._loaded >= LATELY and not self._may_change_the_outcome():
            return None
        self._pruned = self._current and oldest.parent_config is None and self._every_step
        if ended := cancelled_step(oldest):  # which may be its sibling
            return {"configurable": {**oldest.config[CONF], "checkpoint_id": ended}}
        return oldest.parent_config

    def add(self, parent: CheckpointTuple | None) -> None:
        child, self._oldest = self._oldest, parent
        assert child is not None and self.head is not None
        if parent is None or parent.checkpoint["id"] == child.checkpoint["id"]:
            self._oldest, self._pruned = None, self._current  # a shallow saver ignores the id
            return
        self._loaded += 1
        step = Step(parent.pending_writes)
        self._only_edits &= self._current
        if self._only_edits and step.open and _nodes(parent) == _nodes(self.head):
            self.before_edit = step
        self._only_edits &= not (step.questions or cancelled_step(parent))
        self._only_edits &= _source(parent) in EDITS
        left = _source(child) in (*EDITS, "input")
        rest: Fate = "cancelled" if cancelled_step(child) else "dropped" if left else "answered"
        closed = closed_in(step, rest)
        if closed := [question._replace(current=self._current) for question in closed]:
            self._steps.append(closed)
        for question in closed:
            self._by_id.setdefault(question.id, question)

    def wants_subgraphs(self) -> bool:
        """Whether to show `add_subgraph` every checkpoint of the thread."""
        step, answers = self.step, self._request.answers
        if self._request.kind == "without id":
            in_doubt = step.any_failed and not step.open
            return in_doubt and not any(q.repeats(answers[NO_ID]) for q in self.last)
        if not self._unknown_ids():
            return False
        placed = not step.open.keys().isdisjoint(answers)
        return step.any_failed or (not placed and self._may_go_on)

    def add_subgraph(self, saved: CheckpointTuple) -> None:
        """Keep the last checkpoint of each subgraph that runs in this step."""
        parents, ns = saved.metadata.get("parents") or {}, saved.config[CONF]["checkpoint_ns"]
        if self.head and parents.get("") == self.head.checkpoint["id"]:
            known = self.subgraphs.get(ns, saved)
            self.subgraphs[ns] = max(known, saved, key=lambda each: each.checkpoint["id"])

    def _in_doubt(self) -> bool:
        step, request = self.step, self._request
        if request.kind == "by id":
            placed = not step.open.keys().isdisjoint(request.answers)
            return (request.edits or not placed) and bool(self._unknown_ids())
        if self._only_edits:
            return True
        stopped = step.any_failed or not (step.open or step.breakpoint is not None)
        return (self._waited or (stopped and not self.edited)) and not self.last

    def _may_change_the_outcome(self) -> bool:
        if self._only_edits or (self._request.kind == "by id" and self._request.edits):
            return True
        return self._current and self._may_go_on

    @functools.cached_property
    def _may_go_on(self) -> bool:
        """Whether an answer that is sent again could make the thread run."""
        return self.head is not None and (self.superseded or may_have_stopped(self.head, self.step))

    def _unknown_ids(self) -> Collection[str]:
        return [
            id for id in self._request.answers if id not in self.step.open and not self.find(id)
        ]


def _source(saved: CheckpointTuple) -> str | None:
    return saved.metadata.get("source")


def _nodes(saved: CheckpointTuple) -> list[str]:
    return [task.name for task in scheduled(saved.checkpoint, ())]
