"""Where each question of a thread stands, when an answer comes for it.

    asked --> open --> answered --> taken by its node --> work rests on it
               |          |               |
               |          |               +-- the node raises or dies: it can be corrected
               |          +-- the node fails before it asks again: it is open again
               +-- an edit, new input or a deploy drops it

These are facts. What is done about them is the table in `admission`.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Literal, NamedTuple

from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START

from .codec import Answer
from .history import History
from .step import Question, Step, Version, handlers
from .threads import scheduled
from .values import Live, same

Standing = Literal[
    "open",  # it can take this answer, as its first or as a correction
    "removed",  # the graph has no node of the name that asked it
    "in use",  # its task would go on with another answer, which cannot be corrected
    "repeat",  # it was given this very answer
    "conflict",  # it was given another
    "passed",  # the thread went past it, and the store does not show with which answer
    "unused",  # its task finished without taking the answer that it was given
    "dropped",  # it was left unanswered, or gave way to other words
    "cancelled",
    "unknown",
]


class Fit(NamedTuple):
    """How one answer fits the thread."""

    standing: Standing
    record: Answer | None = None  # if it is open: the answer's record, less the answer itself
    current: bool = False  # if it is closed: that was since the last new input


class Thread:
    """What a top-level run knows when it is about to start."""

    def __init__(
        self,
        history: History,
        tasks: Collection[str],
        nodes: Collection[str],
        *,
        seen: Collection[Version] | None = None,
        pinned_inside: bool = False,
        redirected: bool = False,
    ) -> None:
        """
        Args:
            tasks: The ids of the step's own tasks, finished ones included.
            nodes: The graph's nodes, as it is deployed now.
            seen: If the run had to wait for the lock, what was open when it came.
            pinned_inside: The config names a checkpoint of a subgraph.
            redirected: The run's Command has a `goto`.
        """
        self.history, self.step = history, history.step
        if history.head is None:
            tasks = ()  # LangGraph would take the Command for input, and start the thread
        elif self.step.handled:
            tasks = {*tasks, *handlers(history.head, self.step).values()}
        self.tasks, self.seen, self.waited = tasks, seen or (), seen is not None
        self.open = self.step.open_among(tasks)
        self.failed = [t for t in self.step.errors if self.step.failed(t) and t in tasks]
        self._nodes, self._pinned_inside, self._redirected = nodes, pinned_inside, redirected

    @property
    def listed(self) -> list[str]:
        return [*self.open, *self.step.correctable]

    @property
    def is_finished(self) -> bool:
        """Whether it exists, and has nothing left to run or to answer."""
        return self.history.head is not None and not (self.tasks or self.step.output)

    @property
    def asking(self) -> dict[str, Question]:
        """The open questions. Every task of a checkpoint that the thread has left runs again."""
        replayed = self.history.superseded and not self.waited
        return self.open or (self.step.questions if replayed else {})

    @property
    def drops_a_question(self) -> bool:
        """Whether to go on would leave a listed question behind, as its node is gone."""
        listed = (*self.open.values(), *self.step.correctable.values())
        orphans = any(not any(task in self.tasks for task in q.listed_by) for q in listed)
        return orphans and not self._redirected and self._lost_a_node

    @property
    def correctable(self) -> list[Answer]:
        if self.history.superseded or self.waited:
            return []
        return list(filter(self.step.can_correct, self.step.unfinished))

    @property
    def stalled(self) -> bool:
        """Whether work is left that waits neither for an answer nor at a breakpoint."""
        step = self.step
        if self.failed:
            return True
        if not self.tasks or step.at_breakpoint or (self.history.edited and not step.unfinished):
            return False
        idle = any(not (step.over(task) or step.waiting(task)) for task in self.tasks)
        return not self.open or idle or bool(self.correctable)

    @property
    def held(self) -> bool:
        """Whether it stands where it does on purpose: at a breakpoint, an edit or a replay."""
        if self.step.at_breakpoint or self.history.superseded or self._pinned_inside:
            return True
        offered = None in self.step.answer_to
        return (self.history.edited or offered) and not self.step.unfinished

    def fit(self, id: str, answer: Live) -> Fit:
        """How an answer fits the question that `id` names."""
        if self.history.cancelled and self.history.superseded:
            return Fit("cancelled")  # its sender has named the checkpoint that was cancelled
        if found := self._if_open(id):
            return found
        record = next((a for a in self.step.unfinished if a.id == id), None)
        if record and self._is_removed([record.root_task]):
            return Fit("removed")
        if record and not self.waited and not answer.equals(record.value, record.digest):
            if record in self.correctable:
                return Fit("open", record)
            if record.root_task in self.failed or not self.step.waiting(record.root_task):
                return Fit("in use")
        if (closed := self.history.find(id)) is None:
            if not self.history.forgotten:
                return Fit("unknown")
            return Fit("cancelled") if self.history.cancelled else Fit("passed", current=True)
        if closed.fate != "answered":
            return Fit(closed.fate, current=closed.current)
        if not closed.values:
            return Fit("passed", current=closed.current)
        return Fit("repeat" if closed.repeats(answer) else "conflict", current=closed.current)

    def fit_without_id(self, answer: Live) -> Fit:
        """How an answer fits the one question that is asked, if its sender can have seen it."""
        if self.history.cancelled:
            return Fit("cancelled")
        if len(self.asking) == 1:
            (id,) = self.asking
            if not self.waited or set(self.seen) == {self.step.version(id)}:
                return self._if_open(id, by_id=False) or self.fit(id, answer)
        if self.waited and self.history.last:
            return Fit("repeat" if self.repeats_last(answer) else "conflict")
        return Fit("dropped" if self.waited and self.open else "unknown")

    def repeats_last(self, answer: Live, *, by_id: bool | None = None) -> bool:
        return any(by_id in (None, q.by_id) and q.repeats(answer) for q in self.history.last)

    def contradicts_last(self, answer: Live) -> bool:
        # Only a thread that was written wrapped tells a crash from a breakpoint.
        return any(
            q.contradicts(answer) and (self.failed or q.resume_no) for q in self.history.last
        )

    def for_first_question(self) -> Answer:
        """The record for an answer that is to go to whatever the step asks first."""
        before = self.history.before_edit
        shown = tuple(q.interrupt.value for q in before.open.values()) if before else ()
        return Answer(
            f"any-{self.step.next_resume}", None, None, False, 0, any_id=True, question=shown
        )

    def _if_open(self, id: str, *, by_id: bool = True) -> Fit | None:
        step, history = self.step, self.history
        if self.waited and (id not in self.open or not self._was_seen(id)):
            return None
        if id in self.open or (history.superseded and id in step.questions and self._replays(id)):
            return self._asked(step.questions[id], by_id=by_id)
        if question := history.hidden.get(id):
            return Fit("open", _record(question))
        before, closed = history.before_edit, history.find(id)
        if before and id in before.open and closed and closed.fate == "dropped":
            # The task will ask under a new id, so only its words can identify the question.
            question = before.open[id]
            words = question.interrupt.value
            twins = sum(same(words, q.interrupt.value) for q in before.questions.values())
            if self._is_removed([]):
                return Fit("removed")
            if twins == 1 and not restarts(before, question):
                return Fit("open", _record(question)._replace(any_id=True, same_words=True))
        return None

    def _asked(self, question: Question, *, by_id: bool) -> Fit:
        step, id = self.step, question.interrupt.id
        root = next((task for task in question.listed_by if task in self.tasks), None)
        if root:
            # After a fork or an edit of a subgraph, or in one without checkpoints, the question
            # comes under a new id. That is safe to follow if its task has no other.
            any_id = all(other.id == id for other in step.pending.get(root, ()))
        elif self._is_removed(question.listed_by):
            return Fit("removed")
        else:
            # Its task is gone (`goto` replaced it, or the checkpoint was migrated), unless it is a
            # `@task` under one that has begun.
            begun = (task for task in step.output if task in self.tasks)
            any_id = all(map(step.finished, begun)) and not step.handled
        fields = {"root_task": root, "any_id": any_id, "same_words": any_id and by_id}
        return Fit("open", _record(question)._replace(**fields))  # type: ignore[arg-type]

    def _was_seen(self, id: str) -> bool:
        version = self.step.version(id)
        return not version[1] or version in self.seen

    def _replays(self, id: str) -> bool:
        """Whether a replay asks an answered question again. A finished subgraph does not."""
        tasks, record = self.step.questions[id].listed_by, self.step.answer_to.get(id)
        if record and record.taken:
            return self._pinned_inside or record.task in tasks
        return self._pinned_inside or any(task in self.step.given for task in tasks)

    def _is_removed(self, tasks: Collection[str | None]) -> bool:
        if self._redirected or any(task in self.tasks for task in tasks):
            return False
        return not self.tasks or self._lost_a_node

    @functools.cached_property
    def _lost_a_node(self) -> bool:
        head = self.history.head
        return head is not None and lost_a_node(head.checkpoint, self.step, self._nodes)


def lost_a_node(checkpoint: Checkpoint, step: Step, nodes: Collection[str]) -> bool:
    """Whether the step was to run a node that the graph no longer has."""
    names = {task.name for task in scheduled(checkpoint, step.input)} - {START}
    return not all(name in nodes for name in names)


def restarts(step: Step, question: Question) -> bool:
    """Whether the question's task had earlier questions, which it would now ask first."""
    earlier = [answer.root_task for answer in step.answers.values() if answer.taken]
    return any(task in step.given or task in earlier for task in question.listed_by)


def _record(question: Question) -> Answer:
    id = question.interrupt.id
    return Answer(id, id, None, True, 0, question=(question.interrupt.value,))
