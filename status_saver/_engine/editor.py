"""The hooks on the tasks and writes of a loop that has stored writes, answers or untracked values.

match_cached_writes    tasks were added, and have not begun    hand them their answers
put_writes             a task has ended                        follow its answers
submit (`Writer`)      a write is on its way                   amend it; order our records around it
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint

from .. import _langgraph as lg
from .._rules.delivery import Asker, Entry, Lineage
from .._rules.records import Breakpoint, Write, dump_record
from .._rules.status import Step, as_questions, id_of
from .._rules.writes import amend
from . import facts
from .answers import Answers
from .inputs import Inputs
from .tenure import Tenure
from .writer import Around, Writer

_NO_STEP = Step(None)


class Editor:
    def __init__(
        self,
        loop: Any,
        inputs: Inputs,
        *,
        above: Editor | None,
        lineage: Lineage,
        tenure: Tenure | None,
        ours: bool,
        pinned: bool,
    ) -> None:
        self.step = Step(loop.checkpoint_pending_writes)
        self.answers: Answers | None = above.answers if above else None
        self.replay: bool = above.replay if above else True  # stored answers go to their tasks
        self.askers: dict[str, Asker] = {}
        self._loop, self._inputs, self._above, self._tenure = loop, inputs, above, tenure
        self._lineage, self._ours, self._pinned = lineage, ours, pinned
        self._loaded = loop.checkpoint["id"]
        self._unwritten = {row[0] for row in loop.checkpoint_pending_writes}
        self._tasks: Any = None  # the loop's dict for the current step
        self._task_count = 0
        self._mutex = threading.RLock()  # a sync run's tasks start and end on many threads

        is_async = hasattr(loop, "__aenter__")
        self.writer = Writer(loop, self, tenure.turn if tenure else None, is_async=is_async)
        self._put_writes, loop.put_writes = loop.put_writes, self.put_writes
        self._match_name = "amatch_cached_writes" if is_async else "match_cached_writes"
        self._match = getattr(loop, self._match_name)
        setattr(loop, self._match_name, getattr(self, self._match_name))

    def match_cached_writes(self) -> Any:
        matched = self._match()
        with self._mutex:
            if (entries := self._start_tasks()) and self.answers:
                self.writer.put(self.answers.puts(entries))
        return matched

    async def amatch_cached_writes(self) -> Any:
        matched = await self._match()
        if (entries := self._start_tasks()) and self.answers:
            await self.writer.aput(self.answers.puts(entries))
        return matched

    def put_writes(self, task: str, writes: Sequence[Write], **kwargs: Any) -> None:
        if task == lg.NULL_TASK_ID and self._ours:
            writes = [write for write in writes if write[0] != lg.RESUME]
        if not writes:
            return
        self._unwritten.discard(task)
        if self.answers and task in self.askers:
            self.answers.follow(self.askers[task].lineage, writes)
        if self._loop.durability == "exit":
            # Two threads in there at once can lose a task's writes, the only copy until the exit.
            with self._mutex:
                self._put_writes(task, writes, **kwargs)
        else:
            self._put_writes(task, writes, **kwargs)

    def batch(
        self, config: RunnableConfig, writes: Sequence[Write], task: str
    ) -> tuple[Sequence[Write], Around | None]:
        checkpoint_id = self._loop.checkpoint["id"]
        if task in self._unwritten and config[lg.CONF]["checkpoint_id"] == checkpoint_id:
            return (), None  # before 1.2.16, durability="exit" stores again all that it loaded
        asked = writes[0][1] if writes and writes[0][0] == lg.INTERRUPT else None
        if not self._inputs.idle:
            writes = self._inputs.batch(writes, task)
        if checkpoint_id == self._loaded or self.answers:
            writes = amend(writes, task, self._stored(), recorded=self._ours)
        if not (answers := self.answers):
            return writes, None
        lineage = self.askers[task].lineage if task in self.askers else self._lineage
        before, spent = answers.unsaved(lineage), []
        if asked is not None and len(lineage) == 1:
            spent = answers.ledger.asked_anew(as_questions(asked))
        if before or spent:
            return writes, Around(answers.puts(before), answers.spending(spent))
        return writes, None

    def checkpoint(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Around | None]:
        if not self._inputs.idle:
            checkpoint = self._inputs.checkpoint(checkpoint)
        if self.answers and (before := self.answers.stores(self._lineage)):
            return checkpoint, Around(self.answers.puts(before))
        return checkpoint, None

    def at_breakpoint(self) -> None:
        round = self._stored().round
        if self.answers and self._loop.checkpoint["id"] == self._loaded:
            self.writer.queue(self.answers.puts(self.answers.stopped()))
            round = max(round, self.answers.ledger.round)
        self.writer.queue([(facts.write_config(self._loop), *dump_record(Breakpoint(round)))])

    def edition(self, question: Any) -> tuple[str, int]:
        """What `Step.edition` will say of a question that is being asked, once it is stored."""
        if self.answers and (anew := self.answers.ledger.asked_anew([question])):
            return id_of(question), anew[0].record.round
        return self._stored().edition(id_of(question))

    def _start_tasks(self) -> list[Entry]:
        """Prepare the tasks that the loop has added. Returns the entries to store first."""
        loop = self._loop
        if new_step := loop.tasks is not self._tasks:
            self._start_step()
        added = list(loop.tasks.values())[self._task_count :]
        self._task_count += len(added)
        if self._tenure and self._tenure.streams and not loop.is_nested:
            self._tenure.reported.update(task.id for task in added if task.writes)
        if not (answers := self.answers):
            return []

        entries = answers.unsaved(()) if new_step and not loop.is_nested else []
        step, places = self._stored(), self._places()
        for task in added:
            if not task.writes:
                lineage = facts.lineage(self._lineage, task.config)
                ns = task.config[lg.CONF]["checkpoint_ns"]
                self.askers[task.id] = Asker(task.id, ns, lineage, step, places, self._pinned)
                entries += answers.start(task, self.askers[task.id], replay=self.replay)
        return list(dict.fromkeys(entries))

    def _start_step(self) -> None:
        loop, later = self._loop, self._tasks is not None
        self._tasks, self._task_count, self.askers = loop.tasks, 0, {}
        if later and self.answers and not loop.is_nested:
            self.answers.report_untaken()
            self.answers = None  # they are for the step that the run resumed
        if not self._inputs.idle:
            self._inputs.step_starts()
        elif later and not self.answers and loop.cache is None and loop.durability != "exit":
            self.writer.unhook()  # nothing is left to do, so let the other steps run at full speed
            setattr(loop, self._match_name, self._match)
        if loop.durability == "exit":
            self.writer.check_lock()  # the next write may be far off

    def _places(self) -> tuple[RunnableConfig, ...]:
        """The checkpoints that this subgraph and those above it are at."""
        return (*self._above._places(), facts.write_config(self._loop)) if self._above else ()

    def _stored(self) -> Step:
        """What the store held for the loop's current step when the loop began."""
        return self.step if self._loop.checkpoint["id"] == self._loaded else _NO_STEP
