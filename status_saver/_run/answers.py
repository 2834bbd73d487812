"""A run's answers: hands them to its tasks, on whichever thread, and stores their records."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._core.codec import Note, dump_record
from .._core.delivery import Delivery, Task
from .._core.replies import Entry, Replies, Reply, Stack
from .._core.step import Step, as_questions, id_of
from .._langgraph import names as lg
from .._langgraph.hooks import Writes
from .queue import Around, Put

logger = logging.getLogger("status_saver")


class Answers:
    """A `Delivery` that the graphs and threads of one run share."""

    def __init__(self, delivery: Delivery, config: RunnableConfig) -> None:
        self.delivery, self._words = delivery, delivery.words
        self._mutex = threading.Lock()
        self._config = config  # of the top-level checkpoint, whose records are the ones that count
        self._notes: dict[str, Note] = {}  # to store before a task's new question, by the task

    def enter_subgraph(self, step: Step) -> list[str]:
        with self._mutex:
            return self.delivery.enter_subgraph(step)

    def start(self, task: Task, given: Sequence[Any], *, replay: bool) -> Replies | None:
        with self._mutex:
            return self.delivery.start(task, given, replay=replay)

    def ask(self, task: Task, position: int, question: Any) -> Reply | None:
        with self._mutex:
            reply = self.delivery.ask(task, position, question)
        record = reply.entry.record if reply and reply.entry and not reply.shown else None
        if record and record.question and record.id:
            shown = Interrupt(record.question[0], record.id)
            if not self._words.reads_as(shown, question):
                self._warn(
                    shown,
                    question,
                    "and has been given the answer all the same. Pass match_questions=True to have "
                    "such a question asked again",
                )
        return reply

    def rename(self, task: Task, question: Interrupt) -> None:
        """Give a question that a task has just paused at the id that its words are to have."""
        with self._mutex:
            question.id, old = self.delivery.name(task, question)
            passed_over = self.delivery.passed_over(task)
        if old:
            self._notes[task.id] = Note("reworded", {old.id: task.id})
        if shown := old or passed_over:
            self._warn(
                shown,
                question.value,
                "and is asked anew. If that part is fresh each time, as a uuid or a time is, pass "
                "match_questions a function that leaves it out",
            )

    def task_ended(self, stack: Stack, writes: Writes) -> None:
        with self._mutex:
            if writes[0][0] == lg.INTERRUPT:
                self.delivery.paused(stack, list(map(id_of, as_questions(writes[0][1]))))
            elif writes[-1][0] in (lg.ERROR, lg.ERROR_SOURCE_NODE):
                self.delivery.failed(stack)
            else:
                self.delivery.finished(stack)

    def took(self, entry: Entry) -> None:
        with self._mutex:
            self.delivery.took(entry)

    def node_returned(self, stack: Stack) -> None:
        with self._mutex:
            self.delivery.stores(stack)

    def step_ended(self) -> None:
        with self._mutex:
            self.delivery.step_ended()

    def around_writes(self, stack: Stack, asked: Collection[Interrupt]) -> Around | None:
        before, note = self.due(stack), self._notes.pop(stack[-1], None) if stack else None
        spent = self.delivery.asked_again(asked) if len(stack) == 1 else []
        if not (before or spent or note):
            return None
        notes = [(self._config, *dump_record(note))] if note else []
        return Around(itertools.chain(notes, self.puts(before)), self._spending(spent))

    def around_checkpoint(self, stack: Stack) -> Around | None:
        with self._mutex:
            self.delivery.stores(stack)
        before = self.due(stack)
        return Around(self.puts(before)) if before else None

    def stopped(self) -> Iterator[Put]:
        with self._mutex:
            self.delivery.stopped()
        return self.puts(self.due(()))

    def run_failed(self) -> list[Entry]:
        with self._mutex:
            return self.delivery.run_failed()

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
                record, entry.was_written = entry.record, True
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

    def _warn(self, shown: Interrupt, question: Any, then: str) -> None:
        keys = self._words.changes(shown, question)
        logger.warning(
            "Thread %r: question %s has changed since it was shown%s, %s.",
            self._config[lg.CONF]["thread_id"],
            shown.id,
            f" (under {', '.join(keys[:10])})" if keys else "",
            then,
        )

    def _spending(self, entries: Iterable[Entry]) -> Iterator[Put]:
        for entry in entries:
            with self._mutex:
                self.delivery.spend(entry)
            yield from self.puts([entry])


class TaskAnswers:
    """Takes the `on_ask` events of one task."""

    def __init__(self, answers: Answers, task: Task, replies: Replies) -> None:
        self._answers, self._task, self._replies = answers, task, replies
        self.on_retry = replies.retry

    def on_ask(self, position: int, question: Any) -> tuple[Any, ...]:
        replies = self._replies
        reply = None if replies.by_words else replies.by_position.get(position)
        if reply is None or reply.entry:  # else it is an old one, and a loop may have hundreds
            reply = self._answers.ask(self._task, position, question)
        return reply[:1] if reply else ()

    def on_answer(self, position: int) -> None:
        if (reply := self._replies.calls.get(position)) and reply.entry:
            self._answers.took(reply.entry)
