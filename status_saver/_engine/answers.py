"""Hands a run's answers to the tasks that ask, in place of LangGraph's own delivery.

`interrupt()` first looks in its task's `scratchpad.resume`, which is filled here before the task
starts. Failing that it calls `get_null_resume`, which falls through from every subgraph and `@task`
to the top-level task: that is where a question under an unforeseen id is met.
"""

from __future__ import annotations

import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from .. import _langgraph as lg
from .._rules.answers import unclear_answer
from .._rules.delivery import Asker, Entry, Ledger, Lineage, UnclearAnswerError
from .._rules.records import Write, dump_record
from .._rules.status import Step

logger = logging.getLogger("status_saver")

Put = tuple[RunnableConfig, Sequence[Write], str]  # the arguments of `put_writes`


class Answers:
    """A `Ledger` that the graphs and threads of one run share."""

    def __init__(self, ledger: Ledger, step: Step, config: RunnableConfig) -> None:
        self.ledger = ledger
        self._mutex = threading.Lock()
        self._step, self._thread_id = step, str(config[lg.CONF]["thread_id"])
        self._config = config  # of the top-level checkpoint, whose records are the ones that count

    def start(self, task: Any, asker: Asker, *, replay: bool) -> list[Entry]:
        """Prepare a task that is about to run. Returns the entries to store first."""
        keys = task.config[lg.CONF]
        scratchpad = keys[lg.CONFIG_KEY_SCRATCHPAD]
        with self._mutex:
            try:
                entries = self.ledger.start(asker, scratchpad.resume, replay=replay)
            except UnclearAnswerError:
                raise unclear_answer(self._thread_id, self._step) from None
        if len(asker.lineage) == 1:
            object.__setattr__(scratchpad, "get_null_resume", self._offer)
        if entries:
            _Watch(task, entries)
        return entries

    def narrow(self, step: Step) -> None:
        with self._mutex:
            self.ledger.narrow(step)

    def follow(self, lineage: Lineage, writes: Sequence[Write]) -> None:
        """A task has ended with `writes`."""
        if not self.ledger.concerns(lineage):
            return  # most do not, and a thousand threads would queue for the mutex
        with self._mutex:
            if writes[0][0] == lg.INTERRUPT:
                self.ledger.paused(lineage)
            elif writes[-1][0] == lg.ERROR:
                self.ledger.failed(lineage)
            else:
                self.ledger.finished(lineage)

    def stores(self, lineage: Lineage) -> list[Entry]:
        """A graph is about to store a checkpoint. Returns the entries to store first."""
        with self._mutex:
            self.ledger.stores(lineage)
            return self.ledger.unsaved(lineage)

    def stopped(self) -> list[Entry]:
        """The run ends at a breakpoint. Returns the entries to store."""
        with self._mutex:
            self.ledger.stopped()
            return self.ledger.unsaved(())

    def report_untaken(self) -> None:
        for id in self.ledger.untaken():
            logger.warning(
                "Thread %r: the answer to %s was not used, because its task did not ask that "
                "question again.",
                self._thread_id,
                id,
            )

    def unsaved(self, lineage: Lineage) -> list[Entry]:
        if self.ledger.all_saved:
            return []
        with self._mutex:
            return self.ledger.unsaved(lineage)

    def puts(self, entries: Iterable[Entry]) -> Iterator[Put]:
        """The writes that store `entries`. Make each before you take the next.

        Two graphs may store one entry at once, and the older state may land last. So whoever finds
        that the entry has changed under its write stores it again.
        """
        for entry in entries:
            while self.ledger.is_unsaved(entry):
                record = entry.record
                for config in (self._config, *entry.places):
                    yield config, *dump_record(record)
                with self._mutex:
                    self.ledger.saved(entry, record)

    def spending(self, entries: Iterable[Entry]) -> Iterator[Put]:
        for entry in entries:
            with self._mutex:
                self.ledger.spend(entry)
            yield from self.puts([entry])

    def _offer(self, consume: bool = False) -> Any:
        if not consume:
            return None
        config = get_config()
        keys = config[lg.CONF]
        asker = keys[lg.CONFIG_KEY_RUN].asker(config)
        slot = len(keys[lg.CONFIG_KEY_SCRATCHPAD].resume)
        with self._mutex:
            entry = self.ledger.ask(asker, slot, _question())
        return None if entry is None else entry.value


class _Watch:
    """Notes when a task's `interrupt()` returns an answer, and replays it on a retry."""

    def __init__(self, task: Any, entries: list[Entry]) -> None:
        keys = task.config[lg.CONF]
        self._writes, self._entries = task.writes, entries
        self._send: Callable[[Sequence[Write]], None] = keys[lg.CONFIG_KEY_SEND]
        self._slots = itertools.count()
        self._answered = False
        keys[lg.CONFIG_KEY_SEND] = self.send
        object.__setattr__(keys[lg.CONFIG_KEY_SCRATCHPAD], "interrupt_counter", self.next_slot)

    def send(self, writes: Sequence[Write]) -> None:
        """`interrupt()` writes RESUME once for each answer, after it has validated it."""
        self._send(writes)
        if writes and writes[0][0] == lg.RESUME:
            self._answered = True
            returned = self._returned()
            for entry in self._entries:
                entry.seen |= returned > entry.record.slot

    def next_slot(self) -> int:
        # A retry policy clears the task's writes. Before 1.2.20 it lets the count run on, and the
        # node would ask again after work may have been stored for its answer.
        if self._answered and not self._returned():
            self._answered, self._slots = False, itertools.count()
        return next(self._slots)

    def _returned(self) -> int:
        return sum(channel == lg.RESUME for channel, _ in list(self._writes))


def unhooked_asker(config: RunnableConfig, lineage: Lineage) -> Asker:
    """A task of a subgraph without checkpoints, whose id is new on every run."""
    metadata, ns = config["metadata"], config[lg.CONF]["checkpoint_ns"]
    names = [part.partition(":")[0] for part in ns.split("|")]
    position = (lineage[0], *names, metadata["langgraph_step"], metadata["langgraph_path"])
    return Asker("|".join(map(str, position)), ns, lineage, Step(None))


def _question() -> Any:
    """The value of the `interrupt()` call in progress, which its hook is not given."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "interrupt" and frame.f_back:
        frame = frame.f_back
    return frame.f_locals.get("value")
