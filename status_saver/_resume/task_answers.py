"""The answers of one task, and which of its calls of `interrupt()` gets which."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._store.records import Answer, PreviousAnswer
from .matching import QuestionMatcher

TaskAncestry = tuple[str, ...]
"""The ids of a task's callers, outermost first, followed by the task's own id."""


@dataclass(eq=False, slots=True)
class TrackedAnswer:
    """An answer's record, together with what the current run knows about the answer."""

    record: Answer
    value: Any
    """The object that the node receives, and may change. The record has a copy of its own."""
    from_this_run: bool = False
    is_correction: bool = False
    ancestry: TaskAncestry = ()
    """The ancestry of the answer's task. Until there is one: the callers that are known so far."""
    copies: Sequence[RunnableConfig] = ()
    """The subgraph checkpoints that store the record too, beside the top-level checkpoint."""
    consumed: bool = False
    """`interrupt()` has returned the answer in this run."""
    was_written: bool = False
    """This run has begun to store the record."""
    failed_at: int | None = None
    """If the answer's task has failed: how many tasks the run had started by then."""


class Reply(NamedTuple):
    """What one call of `interrupt()` is to return."""

    value: Any
    tracked: TrackedAnswer | None = None
    """None for an old answer that has no record of its own."""
    shown: Interrupt | None = None
    """If set, only a question that matches this one may get the reply."""
    merged: PreviousAnswer | None = None
    """For a reply by value that has no record of its own: its entry in a later answer's record."""


class TaskAnswers:
    """A call gets the first unused reply in `by_value` whose question matches the call's question.

    Failing that, it gets the reply in `by_position` for its position, as it would unwrapped.
    """

    def __init__(
        self, by_position: dict[int, Reply], by_value: list[Reply], matcher: QuestionMatcher
    ) -> None:
        self.by_position = by_position
        self.by_value = by_value
        self._matcher = matcher
        self.start_attempt()

    def start_attempt(self) -> None:
        self.calls: dict[int, Reply] = {}  # what each call of this attempt has got, by position
        self.unused = list(self.by_value)

    def ask(self, position: int, question: Any) -> Reply | None:
        for index, candidate in enumerate(self.unused):
            if candidate.shown and self._matcher.matches(candidate.shown, question):
                self.calls[position] = self.unused.pop(index)
                return candidate
        reply = self.by_position.get(position)
        if reply:
            self.calls[position] = reply
        return reply

    def add(self, position: int, reply: Reply) -> None:
        """The call at `position` has got an answer that had no task when this task started."""
        self.calls[position] = reply
        if reply.shown:
            self.by_value.append(reply)
        else:
            self.by_position[position] = reply

    @property
    def certain_calls(self) -> int:
        """How many calls, from the first on, will get an answer whatever they ask."""
        return next(n for n in itertools.count() if n not in self.by_position)

    @property
    def tracked(self) -> list[TrackedAnswer]:
        replies = (*self.by_position.values(), *self.by_value)
        return [reply.tracked for reply in replies if reply.tracked]
