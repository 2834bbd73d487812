"""What one loop, a top-level graph's or a subgraph's, is hooked with, and how it starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from .. import _langgraph as lg
from .._locks.turns import Turn
from .._options import Options
from .._rules.delivery import Asker, Ledger, Lineage
from .._rules.status import as_questions, id_of
from . import facts
from .answers import Answers, unhooked_asker
from .caller import Reader
from .editor import Editor
from .inputs import Inputs
from .start import Request, Start, halt
from .tenure import Tenure


class Run:
    """Hooks the loop's `_first`, which LangGraph calls once it has loaded the checkpoint.

    A loop on a new thread, with no untracked value and no answer in play, needs no more. Any other
    gets an `Editor` too.
    """

    def __init__(self, reader: Reader, options: Options) -> None:
        self._loop = loop = reader.loop
        self._options, self._streams = options, reader.streams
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
        self._lineage: Lineage = facts.lineage(parent._lineage, loop.config) if parent else ()
        self._inputs: Inputs = Inputs(loop, options, parent._inputs if parent else None)
        self._tenure: Tenure | None = None
        self._editor: Editor | None = None
        self._first, loop._first = loop._first, self.first
        loop._status_saver = self

    @classmethod
    def attach(cls, reader: Reader, options: Options) -> Run | None:
        """Hook a loop at its first read. None if an earlier read, or an outer wrapper, has."""
        return None if hasattr(reader.loop, "_status_saver") else cls(reader, options)

    def hold(self, turn: Turn) -> None:
        self._tenure = Tenure(self._loop, turn, is_async=self._is_async, streams=self._streams)

    def is_called_by(self, turn: Turn) -> bool:
        """Whether this is another graph, called from a node of the run that holds `turn`."""
        config = var_child_runnable_config.get() or {}
        caller: Run | None = config.get(lg.CONF, {}).get(lg.CONFIG_KEY_RUN)
        if caller is None or (tenure := caller._root._tenure) is None:
            return False
        return tenure.turn is turn and caller._root._loop.nodes is not self._loop.nodes

    def asker(self, config: RunnableConfig) -> Asker:
        """The task that `config` belongs to, in this graph or one below that we cannot see."""
        task = config[lg.CONF][lg.CONFIG_KEY_TASK_ID]
        known = self._editor.askers.get(task) if self._editor else None
        return known or unhooked_asker(config, facts.lineage(self._lineage, config))

    def first(self, **kwargs: Any) -> Any:
        loop, tenure = self._loop, self._root._tenure
        if tenure:
            tenure.follow(loop, self._announce, is_async=self._is_async)
        above = self._parent._editor if self._parent else None
        if (
            loop.checkpoint["channel_versions"]
            or isinstance(loop.input, Command)
            or not self._inputs.idle
            or (above and above.answers)
            or loop.cache is not None
            or (tenure and tenure.turn.can_be_lost and loop.durability == "exit")
        ):
            updated = self._first_with_care(above, kwargs)
        else:
            updated = self._first(**kwargs)
        loop.config = {**loop.config, lg.CONF: {**loop.config[lg.CONF], lg.CONFIG_KEY_RUN: self}}
        return updated

    def _first_with_care(self, above: Editor | None, kwargs: dict[str, Any]) -> Any:
        loop, request = self._loop, self.request
        rows, loaded = loop.checkpoint_pending_writes, loop.checkpoint["id"]
        existed = bool(loop.checkpoint["channel_versions"])
        self._editor = editor = Editor(
            loop,
            self._inputs,
            above=above,
            lineage=self._lineage,
            tenure=self._root._tenure,
            ours=self._ours,
            pinned=self._pinned,
        )
        step = editor.step
        if self._ours and step.input:
            # A bare saver keeps an answer without an id, and hands it to the next question too.
            rows = [row for row in rows if row[:2] != (lg.NULL_TASK_ID, lg.RESUME)]
            loop.checkpoint_pending_writes = rows
        start = Start(loop, request, step) if request else None
        answering = start is not None and start.answering
        if request and request.history and not request.history.superseded:
            facts.keep_finished_tasks(loop)

        with editor.writer.holding():
            updated = self._first(**kwargs)
            # Time travel drops the step's answers, so that its questions are asked again.
            editor.replay &= not _has_answers(rows) or _has_answers(loop.checkpoint_pending_writes)
            moved = loop.checkpoint["id"] != loaded
            fresh = moved and loop.checkpoint_metadata.get("source") == "input"
            if moved and loop.durability != "exit" and not editor.writer.saw_checkpoint:
                raise lg.unsupported("stores checkpoints by a way that it does not know")
            if answering or not fresh:
                self._resume(editor, start if answering else None, updated, moved=moved)
        # The search for earlier answers ends at an input checkpoint, which "exit" does not store.
        if request and existed and (not fresh or loop.durability == "exit"):
            loop.stack.push(self._exit)
        return updated

    def _resume(self, editor: Editor, start: Start | None, updated: Any, *, moved: bool) -> None:
        loop, step = self._loop, editor.step
        marked = self._inputs.has_marks(step)
        tasks = facts.next_tasks(loop, updated) if start or marked else {}
        accepted = start.accept(tasks, strict=self._options.strict) if start else []
        if accepted is None:
            editor.writer.cancelled = True
            return halt(loop, step)

        if not (moved or self._pinned):
            facts.keep_finished_tasks(loop)
        if self._parent:
            self._inputs.inherit(step)
        if marked:
            self._inputs.restore(step, tasks, replaying=facts.is_replaying(loop))
        if moved:
            return
        if self.request and (accepted or step.answers):
            ledger = Ledger.open(step, accepted)
            editor.answers = Answers(ledger, step, facts.write_config(loop))
        elif editor.answers:
            editor.answers.narrow(step)

    def _exit(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """A top-level run ends. Its executor still takes writes."""
        assert self._editor is not None
        paused = isinstance(error, GraphInterrupt)
        if error is not None and paused and not (error.args and error.args[0]):
            self._editor.at_breakpoint()
        if self._editor.answers and (error is None or paused):
            self._editor.answers.report_untaken()

    def _announce(self, questions: Any) -> None:
        """Let a resume that is waiting in this process know what has been asked."""
        tenure, editor = self._root._tenure, self._root._editor
        assert tenure is not None
        for question in as_questions(questions):
            tenure.turn.asked.add(editor.edition(question) if editor else (id_of(question), 0))


def _has_answers(rows: Sequence[Any]) -> bool:
    return any(row[1] == lg.RESUME for row in rows)
