"""One call of `invoke` or `stream`: what its graphs share, and whether it may go ahead."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from .._core import admission, refusals
from .._core.admission import Case
from .._core.delivery import Delivery
from .._core.history import History
from .._core.questions import Thread, lost_a_node
from .._core.refusals import Refuse
from .._core.request import Request
from .._core.step import Step, id_of
from .._core.values import Live, Reload
from .._core.waiting import Wait
from .._errors import ResumeError, StaleResumeError, refusal
from .._langgraph.loop import Loop
from .._locks.turns import Turn
from .._options import Options
from .answers import Answers
from .hold import Hold

logger = logging.getLogger("status_saver")


class Run:
    history: History  # from the first read

    def __init__(self, loop: Loop, options: Options, reload: Reload) -> None:
        self.options, self.thread_id, self.is_async = options, loop.thread_id, loop.is_async
        self.request = Request.of(loop.input, reload)
        self.hold: Hold | None = None
        self.wait: Wait | None = None  # if it found the thread in use
        self.answers: Answers | None = None  # while it is in the step that it resumed
        self.reload = reload
        self._loop, self._changes = loop, False

    def new_history(self, head: CheckpointTuple | None, *, superseded: bool = False) -> History:
        return History(
            head,
            self.request,
            every_step=self._loop.stores_every_step,
            superseded=superseded,
            waited=self.wait is not None,
        )

    def ends_with(self, turn: Turn) -> None:
        self.hold = Hold(self._loop, turn)

    def is_called_by(self, turn: Turn | None) -> bool:
        """Whether this is another graph, called from a node of the run that holds `turn`."""
        caller: Run | None = getattr(self._loop.called_by, "run", None) if turn else None
        if caller is None or caller.hold is None:
            return False
        return caller.hold.turn is turn and not caller._loop.runs_same_graph(self._loop)

    def before_input(self) -> None:
        """The top-level graph has loaded its checkpoint, and has yet to apply its input."""
        loop, request = self._loop, self.request
        if not request.answers:
            self._admit(Case(request, Thread(self.history, (), loop.nodes)))
            return
        self._changes = request.has_goto or (request.has_update and self._updates())
        loop.take_answer_away()
        if self.history.superseded:
            # The store keeps the first output of a task, which a DeltaChannel would be built from.
            loop.snapshot_deltas()
        else:
            loop.keep_finished_tasks()

    def admit(self, *, moved: bool) -> bool:
        """It has applied its input, so its tasks are known. False if it is to run nothing."""
        loop, request, wait, step = self._loop, self.request, self.wait, self.history.step
        admitted: admission.Admitted | None = admission.Admitted([], {}, [])
        if request.answers:
            thread = Thread(
                self.history,
                loop.next_tasks(),
                loop.nodes,
                seen=wait.seen if wait else None,
                pinned_inside=loop.pinned_inside,
                redirected=request.has_goto,
            )
            is_running = wait is not None and wait.repeat
            admitted = self._admit(
                Case(request, thread, changes=self._changes, is_running=is_running)
            )
        if admitted and not moved and (admitted.accepted or step.answers):
            delivery = Delivery(step, admitted.accepted, admitted.repeated)
            self.answers = Answers(delivery, loop.write_config, self.reload)
        return admitted is not None

    def admit_subgraph(self, loop: Loop, step: Step) -> None:
        """A subgraph goes on from `step`. Only now can its nodes be seen."""
        if not self.answers:
            return
        answered = self.answers.enter_subgraph(step)
        if answered and lost_a_node(loop.checkpoint, step, loop.nodes):
            tasks = loop.next_tasks().keys()
            if any(tasks.isdisjoint(step.open[id].listed_by) for id in answered):
                self._refuse(self.error(refusals.REMOVED))
                loop.pause([question.interrupt for question in step.open.values()])

    def error(self, refuse: Refuse, case: Case | None = None) -> ResumeError:
        ids = case.open_ids(refuse) if case else self.history.step.open
        problem = refuse.problem
        if case and case.thread.is_finished:
            problem += " It has finished: give it new input to run it again."
        return refusal(self.thread_id, refuse.reason, problem, ids)

    def _admit(self, case: Case) -> admission.Admitted | None:
        then = admission.decide(case).then
        if isinstance(then, Refuse):
            self._refuse(self.error(then, case))
            return None
        if not self.request.answers:
            return None
        now = datetime.now(timezone.utc).isoformat()
        admitted = admission.admit(case, then, at=now, by=self._answered_by())
        for warning in admitted.warnings:
            logger.warning("Thread %r: %s", self.thread_id, warning)
        return admitted

    def _refuse(self, error: ResumeError) -> None:
        if self.options.strict or not isinstance(error, StaleResumeError):
            raise error
        logger.warning("Dropped an answer, and ran nothing. %s", error)

    def _answered_by(self) -> Any:
        by = self._loop.config.get("metadata", {}).get("answered_by")
        # Metadata may hold any object, and that must not fail the resume.
        return by if by is None or Live(by, self.reload).as_stored else str(by)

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
            not (loop.overwrites(key) and Live(value, self.reload).equals(loop.read(key)))
            for key, value in loop.update.items()
            if key in loop.keys and key not in untracked
        )
