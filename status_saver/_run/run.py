"""One call of `invoke` or `stream`: what its graphs share, and whether it may go ahead."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from .. import _io as io
from .._core import admission, refusals
from .._core.admission import Admitted, Case, Rules
from .._core.delivery import Delivery
from .._core.edits import Edit, Node, PausedStep, part_digests
from .._core.history import History
from .._core.questions import Thread, lost_a_node
from .._core.refusals import Refuse
from .._core.replies import Stack
from .._core.request import Request
from .._core.step import Step, id_of
from .._core.threads import own_tasks
from .._core.values import Live, Reload
from .._core.waiting import Wait
from .._core.words import Words
from .._errors import ResumeError, StaleResumeError, refusal
from .._langgraph.loop import Loop, calling_graph
from .._locks.turns import Turn
from .._options import Options
from .answers import Answers
from .hold import Hold

logger = logging.getLogger("status_saver")
_NOTHING = Admitted([], {}, [])


class Run:
    history: History  # from the first read
    subgraphs: Mapping[str, CheckpointTuple]  # and these, if there is a `paused_step`
    hold: Hold | None = None
    wait: Wait | None = None  # if it found the thread in use
    answers: Answers | None = None  # while it is in the step that it resumed
    awaiting: Collection[str] = ()  # the questions that it leaves to wait for a correction
    _reported = False
    a_task_has_failed = False
    subgraph_at_breakpoint = False
    newest_checkpoint = ""  # the greatest checkpoint id that it has read or made
    answered: set[str | None] | None = None  # if waiting tasks may sleep: the ids that wake one

    def __init__(self, loop: Loop, options: Options, reload: Reload) -> None:
        self.options, self.thread_id, self.is_async = options, loop.thread_id, loop.is_async
        self.request = Request.of(loop.input, reload)
        self.words = Words(options.match_questions, reload)
        self.protects = options.protect_pauses
        self.waits = self.request.resumes or self.protects  # for the lock
        self._loop, self._changes = loop, False
        self._edit: Edit | None = None
        self._old: dict[str, Any] = {}
        self._old_parts: set[str] = set()

    # Its first read

    def ends_with(self, turn: Turn) -> None:
        self.hold = Hold(self._loop, turn)

    def is_called_by(self, turn: Turn | None) -> bool:
        """Whether this is another graph, called from a node of the run that holds `turn`."""
        caller = calling_run() if turn else None
        if caller is None or caller.hold is None:
            return False
        return caller.hold.turn is turn and not caller._loop.runs_same_graph(self._loop)

    def new_history(
        self, head: CheckpointTuple | None, latest: CheckpointTuple | None = None
    ) -> History:
        if head:
            self._loop.follow_defer(head.checkpoint)
            if self.protects and not self.request.resumes and self._loop.reenters(head.metadata):
                self.request = Request("no answer", {})
        every_step, waited = self._loop.stores_every_step, self.wait is not None
        return History(head, self.request, every_step=every_step, latest=latest, waited=waited)

    @functools.cached_property
    def paused_step(self) -> PausedStep | None:
        """The step that the Command's update comes to, if that is to be checked."""
        head = self.history.head
        if not (self.protects and self.request.has_update and head):
            return None
        return PausedStep(head, self.history.step, self.nodes)

    @property
    def nodes(self) -> dict[str, Node]:
        return self._loop.node_facts

    # Its admission

    def before_input(self) -> None:
        """The top-level graph has loaded its checkpoint, and has yet to apply its input."""
        loop, request, history = self._loop, self.request, self.history
        old = self._changed() if request.has_update else {}
        self._changes = request.has_goto or bool(old)
        paused = self.paused_step if old else None
        if paused and (request.answers or self.subgraphs or history.step.open):
            self._old = old
            if paused.has_sends or self.subgraphs:  # now, as a reducer may change them in place
                self._old_parts = part_digests(list(old.values()))
        if not request.answers:
            self._admit_without_answer()
            return
        loop.take_answer_away()
        if history.superseded:
            # The store keeps the first output of a task, which a DeltaChannel would be built from.
            loop.snapshot_deltas()
        else:
            loop.keep_finished_tasks()

    def admit(self, *, moved: bool) -> bool:
        """It has applied its input, so its tasks are known. False if it is to run nothing."""
        loop, request, step, admitted = self._loop, self.request, self.history.step, _NOTHING
        if self._old and self.paused_step:
            removed = self._old_parts and self._old_parts - part_digests(
                [*map(loop.read, self._old)]
            )
            self._edit = Edit(
                self.paused_step,
                self._old,
                removed,
                loop.overwriting_keys,
                self.subgraphs,
                replaces_sends=request.has_goto,
            )
            if not request.answers:
                self._admit_without_answer()
        if request.answers:
            case = self._case(loop.next_tasks())
            if isinstance(then := admission.decide(case).then, Refuse):
                self.refuse(self.error(then, case))
                return False
            admitted = admission.admit(case, then, at=io.now(), by=self._answered_by())
            for warning in admitted.warnings:
                logger.warning("Thread %r: %s", self.thread_id, warning)
            follows = all(answer.root_task for answer in admitted.accepted)
            if case.guards_the_pause and follows and not (request.edits or loop.pinned_inside):
                self.answered = {*admitted.repeated, *(answer.id for answer in admitted.accepted)}
                self.awaiting = step.correctable.keys() - self.answered
        renames = step.questions and (self.words.match or step.carried or self.protects)
        if not moved and (admitted.accepted or step.answers or renames):
            delivery = Delivery(step, self.words, admitted.accepted, admitted.repeated)
            self.answers = Answers(delivery, loop.write_config)
        return True

    def _admit_without_answer(self) -> None:
        history, resumes = self.history, self.request.resumes
        stored = own_tasks(history.head, history.step) if self.protects and history.head else {}
        # New input is refused whatever has become of the node that asked.
        tasks = [id for id, t in stored.items() if t.name in self._loop.nodes or not resumes]
        if isinstance(then := admission.decide(case := self._case(tasks)).then, Refuse):
            raise self.error(then, case)

    def admit_subgraph(self, loop: Loop, step: Step) -> None:
        """A subgraph goes on from `step`. Only now can its nodes be seen."""
        answered = self.answers.enter_subgraph(step) if self.answers else []
        at_stake = step.open if self.protects and self.request.resumes else answered
        if at_stake and lost_a_node(loop.checkpoint, step, loop.nodes):
            tasks = loop.next_tasks().keys()
            if any(tasks.isdisjoint(step.open[id].listed_by) for id in at_stake):
                self.refuse(self.error(refusals.REMOVED if answered else refusals.ORPHAN))
                loop.pause([question.interrupt for question in step.open.values()])

    def error(self, why: Refuse, case: Case | None = None) -> ResumeError:
        ids = case.open_ids(why) if case else self.history.step.open
        problem = why.problem
        if case and case.request.answers and case.thread.is_finished:
            problem += " It has finished: give it new input to run it again."
        return refusal(self.thread_id, why.reason, problem, ids)

    def refuse(self, error: ResumeError) -> None:
        """Raise, or log if the run is to stop quietly."""
        if self.options.strict or not isinstance(error, StaleResumeError):
            raise error
        logger.warning("Dropped an answer, and ran nothing. %s", error)

    def saw_checkpoint(self, id: str) -> None:
        self.newest_checkpoint = max(self.newest_checkpoint, id)

    def has_answers_under(self, task: str) -> bool:
        return self.answers is not None and self.answers.delivery.has_answers_under(task)

    def has_lost(self, stack: Stack) -> bool:
        """Whether a task under `stack` has finished without an answer that it had to take."""
        return bool(self.words.match and self.answers and self.answers.delivery.lost(stack))

    def report_lost(self) -> None:
        if not self._reported:
            delivery = self.answers.delivery if self.answers else None
            ids = [id for id in self.history.step.open if not (delivery and id in delivery.entries)]
            self.refuse(refusal(self.thread_id, *refusals.LOST, ids))
            self._reported = True

    def announce(self, questions: Iterable[Interrupt]) -> None:
        """Let a resume that is waiting in this process know what has been asked."""
        assert self.hold is not None
        history = self.history
        resumed = history.head and history.head.checkpoint["id"] == self._loop.checkpoint["id"]
        for question in questions:
            again = self.answers.delivery.asked_again([question]) if self.answers else []
            version = history.step.version(id_of(question)) if resumed else (id_of(question), 0)
            self.hold.turn.asked.add((version[0], again[0].record.resume_no) if again else version)

    def _case(self, tasks: Iterable[str]) -> Case:
        loop, wait, options = self._loop, self.wait, self.options
        thread = Thread(
            self.history,
            set(tasks),
            loop.nodes,
            seen=wait.seen if wait else None,
            pinned_inside=loop.pinned_inside,
            redirected=self.request.has_goto,
        )
        rules = Rules(options.require_ids, self.words.match, self.protects)
        is_running = wait is not None and wait.repeat
        return Case(
            self.request,
            thread,
            rules,
            changes=self._changes,
            is_running=is_running,
            edit=self._edit,
        )

    def _answered_by(self) -> Any:
        by = self._loop.config.get("metadata", {}).get("answered_by")
        # Metadata may hold any object, and that must not fail the resume.
        return by if by is None or Live(by, self.words.reload).as_stored else str(by)

    def _changed(self) -> dict[str, Any]:
        """Each key that the Command's `update` would change, with the value that it has now."""
        loop, unset = self._loop, object()
        untracked, overwriting = loop.untracked_keys, loop.overwriting_keys
        old = {}
        for key, value in loop.update.items():
            now = loop.read(key, unset)
            same = (
                key in overwriting
                and now is not unset
                and Live(value, self.words.reload).equals(now)
            )
            if key in loop.keys and key not in untracked and not same:
                old[key] = None if now is unset else now
        return old


def calling_run() -> Run | None:
    """The run whose node is making this call."""
    return getattr(calling_graph(), "run", None)
