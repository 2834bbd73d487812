"""One call of `invoke` or `stream`: what its graphs share, and whether it may go ahead."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from .._core import answers as rules
from .._core.delivery import Delivery
from .._core.history import History
from .._core.request import Request
from .._core.step import Step, id_of
from .._core.values import Live, Reload
from .._core.waiting import Wait
from .._errors import ResumeError, StaleResumeError
from .._langgraph.loop import Loop
from .._locks.turns import Turn
from .._options import Options
from .answers import Answers
from .hold import Hold

logger = logging.getLogger("status_saver")


class Run:
    history: History  # from the first read

    def __init__(self, loop: Loop, options: Options, reload: Reload) -> None:
        self.options, self.thread_id = options, loop.thread_id
        self.request = Request.of(loop.input, reload)
        self.hold: Hold | None = None
        self.wait: Wait | None = None  # if it found the thread in use
        self.answers: Answers | None = None  # while it is in the step that it resumed
        self._loop, self._reload = loop, reload
        self._changes = False
        self._resume = getattr(loop.input, "resume", None)

    def new_history(self, head: CheckpointTuple | None, latest: CheckpointTuple | None) -> History:
        history = History(head, self._resume, every_step=self._loop.stores_every_step)
        if head:
            history.compare(latest)
        return history

    def took(self, turn: Turn) -> None:
        self.hold = Hold(self._loop, turn)

    def is_called_by(self, turn: Turn) -> bool:
        """Whether this is another graph, called from a node of the run that holds `turn`."""
        caller: Run | None = getattr(self._loop.called_by, "run", None)
        if caller is None or caller.hold is None:
            return False
        return caller.hold.turn is turn and not caller._loop.runs_same_graph(self._loop)

    def prepare(self) -> None:
        """The top-level graph has loaded its checkpoint, and has not yet used its input."""
        loop = self._loop
        if self.request.kind == "empty command":
            raise rules.no_answer(self.thread_id, self.history.step)
        if self.request.answers:
            self._changes = self.request.has_goto or (self.request.has_update and self._updates())
            loop.take_answer_away()
            if not self.history.superseded:
                loop.keep_finished_tasks()

    def admit(self, loop: Loop, step: Step, *, moved: bool) -> bool:
        """A graph has used its input. Raises if it is refused; False if it is to run nothing."""
        if loop.is_nested:
            if self.answers and not moved:
                self.answers.enter_subgraph(step)
            return True
        accepted = []
        if self.request.answers:
            wait = self.wait
            situation = rules.Situation(
                self.thread_id,
                self.history,
                step,
                loop.next_tasks(),
                self._changes,
                loop.pinned_inside,
                wait and wait.seen,
                bool(wait and wait.repeat),
            )
            try:
                plan = rules.route(self._resume, situation)
            except StaleResumeError as error:
                if self.options.strict:
                    raise
                logger.warning("Dropped an answer, and ran nothing. %s", error)
                return False
            for what in plan.dropped:
                logger.warning("Thread %r: %s reaches no open question.", self.thread_id, what)
            accepted = plan.accepted
        if not moved and (accepted or step.answers):
            self.answers = Answers(Delivery(step, accepted), loop.write_config, self._reload)
        return True

    def unclear_answer(self) -> ResumeError:
        return rules.unclear_answer(self.thread_id, self.history.step)

    def announce(self, questions: Iterable[Interrupt]) -> None:
        """Let a resume that is waiting in this process know what has been asked."""
        assert self.hold is not None
        history = self.history
        resumed = history.head and history.head.checkpoint["id"] == self._loop.checkpoint["id"]
        for question in questions:
            again = self.answers.delivery.asked_again([question]) if self.answers else []
            version = history.step.version(id_of(question)) if resumed else (id_of(question), 0)
            self.hold.turn.asked.add((version[0], again[0].record.resume_no) if again else version)

    def _updates(self) -> bool:
        """Whether the Command's `update` would change the thread."""
        loop, untracked = self._loop, self._loop.untracked_keys
        return any(
            not (loop.overwrites(key) and Live(value, self._reload).equals(loop.read(key)))
            for key, value in loop.update.items()
            if key in loop.keys and key not in untracked
        )
