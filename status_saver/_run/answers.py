"""A run's answers: hands them to its tasks, on whichever thread, and stores their records."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._core.codec import dump_record
from .._core.delivery import Delivery, Entry, Reply, Stack, Task
from .._core.step import Step, as_questions
from .._core.values import Live, Reload
from .._langgraph import names as lg
from .._langgraph.hooks import Writes
from .queue import Around, Put

logger = logging.getLogger("status_saver")


class Answers:
    """A `Delivery` that the graphs and threads of one run share."""

    def __init__(self, delivery: Delivery, config: RunnableConfig, reload: Reload) -> None:
        self.delivery = delivery
        self._mutex = threading.Lock()
        self._config = config  # of the top-level checkpoint, whose records are the ones that count
        self._reload = reload

    def enter_subgraph(self, step: Step) -> list[str]:
        with self._mutex:
            return self.delivery.enter_subgraph(step)

    def start(self, task: Task, given: Sequence[Any], *, replay: bool) -> list[Reply] | None:
        with self._mutex:
            return self.delivery.start(task, given, replay=replay)

    def ask(self, task: Task, position: int, question: Any) -> Entry | None:
        with self._mutex:
            return self.delivery.ask(task, position, Live(question, self._reload))

    def task_ended(self, stack: Stack, writes: Writes) -> None:
        with self._mutex:
            if writes[0][0] == lg.INTERRUPT:
                self.delivery.paused(stack)
            elif writes[-1][0] in (lg.ERROR, lg.ERROR_SOURCE_NODE):
                self.delivery.failed(stack)
            else:
                self.delivery.finished(stack)

    def around_writes(self, stack: Stack, asked: Sequence[Interrupt]) -> Around | None:
        before = self.due(stack)
        spent = self.delivery.asked_again(as_questions(asked)) if len(stack) == 1 else []
        return Around(self.puts(before), self._spending(spent)) if before or spent else None

    def around_checkpoint(self, stack: Stack) -> Around | None:
        with self._mutex:
            self.delivery.stores(stack)
        before = self.due(stack)
        return Around(self.puts(before)) if before else None

    def stopped(self) -> Iterator[Put]:
        with self._mutex:
            self.delivery.stopped()
        return self.puts(self.due(()))

    def due(self, stack: Stack) -> list[Entry]:
        if not self.delivery.unsaved:
            return []  # most writes find none, and a thousand threads would queue for the mutex
        with self._mutex:
            return self.delivery.due(stack)

    def puts(self, entries: Iterable[Entry]) -> Iterator[Put]:
        """The writes that store `entries`. Make each before you take the next.

        Two graphs may store one entry at once, and the older state may land last. So whoever finds
        that the entry has changed under its write stores it again.
        """
        for entry in entries:
            while entry in self.delivery.unsaved:
                record = entry.record
                for config in (self._config, *entry.copies):
                    yield config, *dump_record(record)
                with self._mutex:
                    self.delivery.saved(entry, record)

    def report_untaken(self) -> None:
        for id in self.delivery.untaken():
            logger.warning(
                "Thread %r: the answer to %s was not used, because its task did not ask that "
                "question again.",
                self._config[lg.CONF]["thread_id"],
                id,
            )

    def _spending(self, entries: Iterable[Entry]) -> Iterator[Put]:
        for entry in entries:
            with self._mutex:
                self.delivery.spend(entry)
            yield from self.puts([entry])


class TaskAnswers:
    """Takes the `on_ask` events of one task."""

    def __init__(self, answers: Answers | None, task: Task, replies: list[Reply]) -> None:
        """With no `answers`, it has only its `replies` to give."""
        self._answers, self._task, self._replies = answers, task, replies

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        replies = self._replies
        is_next = position == len(replies)
        if (
            is_next
            and self._answers
            and (entry := self._answers.ask(self._task, position, question))
        ):
            replies.append(Reply(entry.value, entry))
        return replies[position][:1] if position < len(replies) else ()

    def on_answer(self, position: int) -> None:
        if entry := self._replies[position].entry:
            entry.taken = True
