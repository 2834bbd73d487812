"""The hooks on one loop, a top-level graph's or a subgraph's, and the part that each one calls.

_first                 the checkpoint is loaded      check the resume, restore inputs
match_cached_writes    tasks were added, not begun   hand them their answers, store the records
put_writes             a task has ended              follow its answers, end the turn at a pause
submit                 a write is on its way         amend it, and order our records around it
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import Checkpoint
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from .. import _langgraph as lg
from .._locks.turns import Turn
from .._options import Options
from .._rules import answers as answer_rules
from .._rules.delivery import Asker, Entry, Ledger, Lineage, UnclearAnswerError
from .._rules.records import Breakpoint, Write, dump_record
from .._rules.status import Step, as_questions, id_of
from .._rules.writes import amend
from . import facts
from .answers import Answers, unhooked_asker
from .inputs import Inputs
from .start import Request, Start, halt, logger
from .tenure import Tenure
from .writer import Around, Writer

_NO_STEP = Step(None)


class Run:
    def __init__(self, loop: Any, options: Options) -> None:
        self._loop, self._options = loop, options
        self._is_async = hasattr(loop, "__aenter__")
        parent: Run | None = loop.config[lg.CONF].get(lg.CONFIG_KEY_RUN) if loop.is_nested else None
        self._parent = parent
        self._root: Run = parent._root if parent else self
        self.request = None if loop.is_nested else Request.of(loop)
        self._pinned = bool(loop.checkpoint_config[lg.CONF].get("checkpoint_id"))
        # A subgraph that a node resumes with a Command of its own is left to LangGraph.
        self._ours: bool = not loop.is_nested or (
            parent is not None
            and parent._ours
            and not (isinstance(loop.input, Command) and loop.input.resume is not None)
        )
        self._answers: Answers | None = parent._answers if parent else None
        self._lineage: Lineage = facts.lineage(parent._lineage, loop.config) if parent else ()
        self._inputs: Inputs = Inputs(loop, options, parent._inputs if parent else None)
        self._tenure: Tenure | None = None
        self._mutex = threading.RLock()  # a sync run's tasks start and end on many threads
        self._tasks: Any = None  # the loop's dict for the current step
        self._task_count = 0
        self._askers: dict[str, Asker] = {}
        self._unwritten: set[str] = set()  # tasks whose writes were loaded, and not replaced
        self._first, loop._first = loop._first, self.first
        loop._status_saver = self

    @classmethod
    def attach(cls, loop: Any, options: Options) -> Run | None:
        """Hook a loop at its first read. None if an earlier read, or an outer wrapper, has."""
        return None if hasattr(loop, "_status_saver") else cls(loop, options)

    def hold(self, turn: Turn) -> None:
        self._tenure = Tenure(self._loop, turn, is_async=self._is_async)

    def is_called_by(self, turn: Turn) -> bool:
        """Whether this is another graph, called from a node of the run that holds `turn`."""
        config = var_child_runnable_config.get() or {}
        caller: Run | None = config.get(lg.CONF, {}).get(lg.CONFIG_KEY_RUN)
        if caller is None or (tenure := caller._root._tenure) is None:
            return False
        return tenure.turn is turn and caller._root._loop.nodes is not self._loop.nodes

    # Hooks

    def first(self, **kwargs: Any) -> Any:
        loop, request = self._loop, self.request
        rows = loop.checkpoint_pending_writes
        self._step, self._step_id = Step(rows), loop.checkpoint["id"]
        self._unwritten = {row[0] for row in rows}
        if self._ours and self._step.input:
            # A bare saver keeps an answer without an id, and hands it to the next question too.
            rows = [row for row in rows if row[:2] != (lg.NULL_TASK_ID, lg.RESUME)]
            loop.checkpoint_pending_writes = rows
        start = Start(loop, request, self._step) if request else None
        if request and request.history and not request.history.superseded:
            facts.keep_finished_tasks(loop)
        existed = bool(loop.checkpoint["channel_versions"])
        self._hook()

        with self._writer.holding():
            updated = self._first(**kwargs)
            loop.config = {
                **loop.config,
                lg.CONF: {**loop.config[lg.CONF], lg.CONFIG_KEY_RUN: self},
            }
            # Time travel drops the step's answers, so that its questions are asked again.
            self._replay = not _has_answers(rows) or _has_answers(loop.checkpoint_pending_writes)
            moved = loop.checkpoint["id"] != self._step_id
            fresh = moved and loop.checkpoint_metadata.get("source") == "input"
            if moved and loop.durability != "exit" and not self._writer.saw_checkpoint:
                raise lg.unsupported("stores checkpoints by a way that it does not know")
            if not fresh or (request and request.history):
                self._resume(start, updated, moved=moved)
        # The search for earlier answers ends at an input checkpoint, which "exit" does not store.
        if request and existed and (not fresh or loop.durability == "exit"):
            loop.stack.push(self._exit)
        return updated

    def match_cached_writes(self) -> Any:
        matched = self._match()
        with self._mutex:
            if entries := self._start_tasks():
                assert self._answers is not None
                self._writer.put(self._answers.puts(entries))
        return matched

    async def amatch_cached_writes(self) -> Any:
        matched = await self._match()
        if entries := self._start_tasks():
            assert self._answers is not None
            await self._writer.aput(self._answers.puts(entries))
        return matched

    def put_writes(self, task: str, writes: Sequence[Write], **kwargs: Any) -> None:
        if task == lg.NULL_TASK_ID and self._ours:
            writes = [write for write in writes if write[0] != lg.RESUME]
        if not writes:
            return
        with self._mutex:
            self._unwritten.discard(task)
            if self._answers and task in self._askers:
                self._follow(self._answers, self._askers[task].lineage, writes)
            if writes[0][0] == lg.INTERRUPT and (tenure := self._root._tenure):
                # Before it is streamed: an answer may come sooner than the store shows it.
                tenure.turn.asked.update(map(self._root._edition, as_questions(writes[0][1])))
            self._put_writes(task, writes, **kwargs)
            if self._tenure:
                self._tenure.reported(task, writes)

    # What the writer and the answers ask of us

    def batch(
        self, config: RunnableConfig, writes: Sequence[Write], task: str
    ) -> tuple[Sequence[Write], Around | None]:
        if task in self._unwritten and config[lg.CONF]["checkpoint_id"] == self._checkpoint_id:
            return (), None  # before 1.2.13, durability="exit" stores again all that it loaded
        asked = writes[0][1] if writes and writes[0][0] == lg.INTERRUPT else None
        if not self._inputs.idle:
            writes = self._inputs.batch(writes, task)
        writes = amend(writes, task, self._stored(), recorded=self._ours)
        if not (answers := self._answers):
            return writes, None
        lineage = self._askers[task].lineage if task in self._askers else self._lineage
        before, spent = answers.unsaved(lineage), []
        if asked is not None and len(lineage) == 1:
            spent = answers.ledger.asked_anew(as_questions(asked))
        if before or spent:
            return writes, Around(answers.puts(before), answers.spending(spent))
        return writes, None

    def checkpoint(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Around | None]:
        if not self._inputs.idle:
            checkpoint = self._inputs.checkpoint(checkpoint)
        if not (answers := self._answers):
            return checkpoint, None
        with answers.mutex:
            answers.ledger.stores(self._lineage)
        before = answers.unsaved(self._lineage)
        return checkpoint, Around(answers.puts(before)) if before else None

    def queued(self, write: Any) -> None:
        if tenure := self._root._tenure:
            tenure.expect(write)

    def lock_error(self) -> Exception | None:
        tenure = self._root._tenure
        return tenure.turn.error() if tenure else None

    def asker(self, config: RunnableConfig) -> Asker:
        """The task that `config` belongs to, in this graph or one below that we cannot see."""
        known = self._askers.get(config[lg.CONF][lg.CONFIG_KEY_TASK_ID])
        return known or unhooked_asker(config, facts.lineage(self._lineage, config))

    # Steps of the hooks

    def _hook(self) -> None:
        loop = self._loop
        self._writer = Writer(loop, self, is_async=self._is_async)
        self._put_writes, loop.put_writes = loop.put_writes, self.put_writes
        if self._is_async:
            self._match = loop.amatch_cached_writes
            loop.amatch_cached_writes = self.amatch_cached_writes
        else:
            self._match = loop.match_cached_writes
            loop.match_cached_writes = self.match_cached_writes

    def _resume(self, start: Start | None, updated: Any, *, moved: bool) -> None:
        loop, request, step = self._loop, self.request, self._step
        answering = request is not None and request.history is not None
        marked = self._inputs.has_marks(step)
        tasks = facts.next_tasks(loop, updated) if answering or marked else {}
        accepted = start.accept(tasks, strict=self._options.strict) if start and answering else []
        if accepted is None:
            self._writer.cancelled = True
            return halt(loop, step)

        if not (moved or self._pinned):
            facts.keep_finished_tasks(loop)
        if self._parent:
            self._inputs.inherit(step)
        if marked:
            self._inputs.restore(step, tasks, replaying=facts.is_replaying(loop))
        if request:
            if not moved and (accepted or step.answers):
                self._answers = Answers(Ledger.open(step, accepted), facts.write_config(loop))
        elif self._answers and not moved:
            with self._answers.mutex:
                self._answers.ledger.narrow(step)

    def _start_tasks(self) -> list[Entry]:
        """Prepare the tasks that the loop has added. Returns the entries to store first."""
        tasks = self._loop.tasks
        if new_step := tasks is not self._tasks:
            if self._loop.durability == "exit" and (error := self.lock_error()):
                raise error  # the next write may be far off
            if self._answers and self.request and self._tasks is not None:
                self._report_untaken(self._answers)
                self._answers = None  # answers are for the step that the run resumed
            self._tasks, self._task_count, self._askers = tasks, 0, {}
            if not self._inputs.idle:
                self._inputs.step_starts()
        added = list(tasks.values())[self._task_count :]
        self._task_count += len(added)
        if self._tenure:
            self._tenure.started(added, new_step=new_step)
        if not (answers := self._answers):
            return []

        entries = answers.unsaved(()) if self.request and new_step else []
        step, places = self._stored(), self._places()
        for task in added:
            if not task.writes:
                lineage = facts.lineage(self._lineage, task.config)
                ns = task.config[lg.CONF]["checkpoint_ns"]
                self._askers[task.id] = Asker(task.id, ns, lineage, step, places, self._pinned)
                try:
                    entries += answers.start(task, self._askers[task.id], replay=self._replays())
                except UnclearAnswerError:
                    assert self._root.request is not None
                    thread_id = self._root.request.thread_id
                    raise answer_rules.unclear_answer(thread_id, self._root._step) from None
        return list(dict.fromkeys(entries))

    @staticmethod
    def _follow(answers: Answers, lineage: Lineage, writes: Sequence[Write]) -> None:
        with answers.mutex:
            if writes[0][0] == lg.INTERRUPT:
                answers.ledger.paused(lineage)
            elif writes[-1][0] == lg.ERROR:
                answers.ledger.failed(lineage)
            else:
                answers.ledger.finished(lineage)

    def _exit(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """A resumed top-level run ends. Its executor still takes writes."""
        answers = self._answers
        if isinstance(error, GraphInterrupt) and not (error.args and error.args[0]):
            round = self._stored().round
            if answers and self._checkpoint_id == self._step_id:
                with answers.mutex:
                    answers.ledger.stopped()
                round = max(round, answers.ledger.round)
                self._writer.queue(answers.puts(answers.unsaved(())))
            record = dump_record(Breakpoint(round))
            self._writer.queue([(facts.write_config(self._loop), *record)])
        if answers and (error is None or isinstance(error, GraphInterrupt)):
            self._report_untaken(answers)

    def _report_untaken(self, answers: Answers) -> None:
        assert self.request is not None
        for id in answers.ledger.untaken():
            logger.warning(
                "Thread %r: the answer to %s was not used, because its task did not ask that "
                "question again.",
                self.request.thread_id,
                id,
            )

    def _edition(self, question: Any) -> tuple[str, int]:
        anew = self._answers.ledger.asked_anew([question]) if self._answers else ()
        if anew:
            return id_of(question), anew[0].record.round
        return self._stored().edition(id_of(question))

    def _replays(self) -> bool:
        return self._replay and (self._parent is None or self._parent._replays())

    def _places(self) -> tuple[RunnableConfig, ...]:
        """The checkpoints that this subgraph and those above it are at."""
        return (*self._parent._places(), facts.write_config(self._loop)) if self._parent else ()

    def _stored(self) -> Step:
        """What the store held for the loop's current step when the loop began."""
        return self._step if self._checkpoint_id == self._step_id else _NO_STEP

    @property
    def _checkpoint_id(self) -> str:
        return self._loop.checkpoint["id"]  # type: ignore[no-any-return]


def _has_answers(rows: Sequence[Any]) -> bool:
    return any(row[1] == lg.RESUME for row in rows)
