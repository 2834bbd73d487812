"""Which of one task's calls of `interrupt()` gets which of its answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .codec import Answer
from .words import Words

Stack = tuple[str, ...]  # the ids of a task's callers, outermost first, and then its own


@dataclass(eq=False, slots=True)
class Entry:
    """An answer in the hands of a run."""

    record: Answer
    value: Any  # what the node gets, and may change; the record keeps a copy
    brought: bool = False  # by this run
    corrects: bool = False  # it stands in for one that its task took, so it cannot be taken back
    stack: Stack = ()  # its task's; until it has one, the tasks that are known to lie above it
    copies: Sequence[RunnableConfig] = ()  # the subgraph checkpoints that store the record too
    taken: bool = False  # interrupt() has returned it in this run
    was_written: bool = False  # this run has begun to store the record
    failed_at: int | None = None  # how many tasks had started when its own failed


class Reply(NamedTuple):
    value: Any
    entry: Entry | None = None  # None if it has no record of its own
    shown: Interrupt | None = None  # if set, only a question that reads as this one gets it


class Replies:
    """A call takes the first unused answer that was given for its words, or else the one that is
    bound to no words and stands at the call's position."""

    def __init__(self, by_position: dict[int, Reply], by_words: list[Reply], words: Words) -> None:
        self.by_position, self.by_words, self._words = by_position, by_words, words
        self.retry()

    def retry(self) -> None:
        self.calls: dict[int, Reply] = {}  # what this attempt has been given
        self.unused = list(self.by_words)  # those for words that it has not asked

    def ask(self, position: int, question: Any) -> Reply | None:
        for n, reply in enumerate(self.unused):
            if reply.shown and self._words.reads_as(reply.shown, question):
                self.calls[position] = self.unused.pop(n)
                return reply
        if found := self.by_position.get(position):
            self.calls[position] = found
        return found

    def add(self, position: int, reply: Reply) -> None:
        """An answer that had no task has gone to this call."""
        self.calls[position] = reply
        if reply.shown:
            self.by_words.append(reply)
        else:
            self.by_position[position] = reply

    @property
    def in_a_row(self) -> int:
        """How many calls, from the first on, are sure to get an answer whatever they ask."""
        return next(n for n in range(len(self.by_position) + 1) if n not in self.by_position)

    @property
    def entries(self) -> list[Entry]:
        return [r.entry for r in (*self.by_position.values(), *self.by_words) if r.entry]
