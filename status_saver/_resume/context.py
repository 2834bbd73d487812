"""The facts that the rules in `rules.py` look at."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from .._names import is_question_id
from .._options import Options
from .._store.digest import UnserializedValue
from .._store.pending_writes import PendingWrites
from .history import ClosedReason, closed_in, ids_asked_in
from .request import NO_ID, Request
from .thread_facts import Match, QuestionState, ThreadFacts, restarts


class EditConflicts(NamedTuple):
    """The ways in which a paused step would miss an update. `_edit/conflicts.py` finds them."""

    in_subgraph: bool = False
    in_send: bool = False
    is_overwritten: bool = False
    cannot_carry: bool = False
    changes_route: bool = False


NO_CONFLICTS = EditConflicts()


class Sender(NamedTuple):
    """What shows which question an answer without an id is for."""

    shown: Collection[str] = ()
    """What the sender's own last run of the thread returned. See `_run/shown.py`."""
    named_step: PendingWrites | None = None
    """The step at the checkpoint that the config names."""


UNKNOWN_SENDER = Sender()


class ResumeContext:
    """A request, and the thread that the request finds."""

    def __init__(
        self,
        request: Request,
        thread: ThreadFacts,
        options: Options,
        *,
        sender: Sender = UNKNOWN_SENDER,
        is_running: bool = False,
        drops_approved_work: bool = False,
        closes_calls: bool = False,
        conflicts: EditConflicts = NO_CONFLICTS,
    ) -> None:
        """
        Args:
            is_running: A live run has the same answers, so this request did not wait for the lock.
            drops_approved_work: The request is new input, and the thread has work left from an
                answer. See `unfinished.py`.
            closes_calls: The request is a message to an agent that tells its model which calls the
                message has cut off, and no approved call's result would be lost.
        """
        self.request = request
        self.thread = thread
        self.history = thread.history
        self.options = options
        self.sender = sender
        self.is_running = is_running
        self.drops_approved_work = drops_approved_work
        self.closes_calls = closes_calls
        self.conflicts = conflicts
        self.matches: dict[str, Match] = {
            id: thread.match_without_id(answer) if id == NO_ID else thread.match(id, answer)
            for id, answer in request.answers.items()
        }
        self._states = {match.state for match in self.matches.values()}

    @property
    def is_fork(self) -> bool:
        """Whether the config names an earlier checkpoint, and so leaves the pause on purpose."""
        return self.history.superseded and self.history.head is not None

    @property
    def pause_is_protected(self) -> bool:
        return self.options.protect_pauses and not self.is_fork

    @property
    def bypassed_ids(self) -> list[str]:
        """If the config names a checkpoint that does not exist: the questions of the real one."""
        return [*self.history.bypassed.open, *self.history.bypassed.correctable]

    def has(self, *states: QuestionState) -> bool:
        """Whether any of the request's answers is for a question in one of these states."""
        return not self._states.isdisjoint(states)

    @property
    def stale_ids(self) -> list[str]:
        """The ids whose answers can go nowhere, and are no repeats either."""
        harmless = ("open", "repeat", "passed")
        return [id for id, match in self.matches.items() if match.state not in harmless]

    def has_work_left_from(self, *states: QuestionState) -> bool:
        """Whether the thread still has work to run from an answer in one of these states.

        That is so after a failure or a crash, and in a replay of an old checkpoint.
        """
        matches = self.matches.values()
        found = any(match.since_last_input and match.state in states for match in matches)
        would_run = self.history.superseded or self.thread.crashed_or_failed
        return found and would_run and not self.thread.waited

    @property
    def replays_same_answers(self) -> bool:
        """Whether the config names an old checkpoint, which has had all these answers before."""
        if not self.thread.is_replay:
            return False
        step = self.history.step
        closed = closed_in(step, None)
        for id, answer in self.request.answers.items():
            is_for_open_question = step.open if id == NO_ID else id in step.open
            earlier = (question for question in closed if id in (NO_ID, question.id))
            if is_for_open_question or not any(question.repeats(answer) for question in earlier):
                return False
        return True

    @property
    def open_before_edit(self) -> Collection[str]:
        """The ids of the questions that were open before an `update_state` restarted the step."""
        before = self.history.before_edit
        return before.open if before else ()

    @property
    def edit_restarts_a_task(self) -> bool:
        before = self.history.before_edit
        return before is not None and any(restarts(before, q) for q in before.open.values())

    @property
    def closed_reasons(self) -> set[ClosedReason | None]:
        """For `cancel`: why the named questions that are not open closed. None for unknown ids."""
        step = self.history.step
        closed = (self.history.find(id) for id in self.request.answers if id not in step.open)
        return {question.reason if question else None for question in closed}

    # For a request whose answer has no id

    @property
    def answer(self) -> UnserializedValue:
        return self.request.answers[NO_ID]

    @property
    def is_empty_dict(self) -> bool:
        return isinstance(self.answer.value, dict) and not self.answer.value

    @property
    def mixes_id_with_other_keys(self) -> bool:
        value = self.answer.value
        if not isinstance(value, dict):
            return False
        return any(is_question_id(id) and id in value for id in self.thread.asking)

    @property
    def sender_saw_question(self) -> bool:
        """Whether the sender's last run, or its config, points to the one question at stake."""
        ids = set(self.ambiguous_ids)
        shown, named_step = self.sender
        if named_step and ids_asked_in(named_step) <= ids:
            return True
        at_same_breakpoint = not self.history.same_step_ids.isdisjoint(shown)
        return ids.issubset(shown) if ids else at_same_breakpoint

    @property
    def may_be_for_earlier_question(self) -> bool:
        if self.options.require_ids is False or self.sender_saw_question:
            return False
        return not self.history.is_first_in_turn(self.ambiguous_ids)

    @property
    def is_resent(self) -> bool:
        """Whether the answer equals the thread's last answer, which had no id either."""
        return self.thread.repeats_last(self.answer, by_id=False)

    @property
    def repeats_an_answer(self) -> bool:
        """Whether the answer equals the thread's last answer, or one that can be corrected."""
        correctable = self.thread.correctable
        repeats = any(self.answer.equals(old.value, old.digest) for old in correctable)
        return repeats or self.thread.repeats_last(self.answer)

    @property
    def caller_never_saw_question(self) -> bool:
        """Whether a sibling raised in the run that asked, so that run returned no question."""
        askers = [task for question in self.thread.asking.values() for task in question.listed_by]
        sibling_raised = any(task not in askers for task in self.thread.failed)
        return sibling_raised and not self.sender_saw_question

    @property
    def candidates(self) -> list[str]:
        """The ids that the answer could be meant for, on a thread with no open question."""
        return [*self.history.hidden, *(answer.id or "" for answer in self.thread.correctable)]

    @property
    def candidate(self) -> Match:
        """What the answer finds, if there is just one question that it could be meant for."""
        ids = self.candidates
        return self.thread.match(ids[0], self.answer) if len(ids) == 1 else Match("unknown")

    @property
    def ambiguous_ids(self) -> list[str]:
        """The ids of all the questions that the answer could go to."""
        if self.thread.asking:
            return list({**self.thread.asking, **self.thread.step.correctable})
        return self.candidates or list(self.open_before_edit)


class RunFindings(NamedTuple):
    """Facts that show only after a run has started, in a subgraph or in a task."""

    answered_node_is_gone: bool = False
    waiting_node_is_gone: bool = False
    answer_is_ambiguous: bool = False
    answer_was_never_consumed: bool = False
    remote_graph_asks_again: bool = False
    calls_would_repeat: bool = False
