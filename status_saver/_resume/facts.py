"""The state of each question of a thread, at the moment when an answer arrives for it.

    asked --> open --> answered --> received by its node --> stored work depends on the answer
               |          |               |
               |          |               +-- the node raises or crashes: correctable
               |          +-- the node fails before it reaches the question: open again
               +-- an edit, new input or a deploy drops the question

This module only establishes facts. The table in `rules.py` decides what is done about them.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Literal, NamedTuple

from langgraph.checkpoint.base import Checkpoint
from langgraph.constants import START

from .._format.digest import UnserializedValue, same
from .._format.pending_writes import ListedQuestion, PendingWrites
from .._format.records import Answer
from .._format.step import scheduled
from .._names import is_question_id
from .._options import Options
from .history import ClosedReason, History, closed_in, ids_asked_in
from .request import NO_ID, NOBODY, Request, Reviewer

QuestionState = Literal[
    "open",  # it can take this answer, as its first answer or as a correction
    "removed",  # the graph no longer has the node that asked it
    "in use",  # it has a different, final answer, with which its task would continue
    "answered by someone else",  # and correctable, but this reviewer has not taken over
    "repeat",  # it already has this same answer
    "conflict",  # it already has a different answer
    "answer not stored",  # the thread has gone past it
    "unused",  # its task finished without asking for the answer that it was given
    "dropped",  # it was never answered, and the thread no longer asks it
    "cancelled",
    "unknown",
]


class Match(NamedTuple):
    """What one answer finds."""

    state: QuestionState
    record: Answer | None = None
    """For an open question: the answer's record, with the answer itself still blank."""
    since_last_input: bool = False
    """For a closed question: the thread has had no new input since the question closed."""


class ThreadFacts:
    """What a top-level run knows about its thread just before the run starts."""

    def __init__(
        self,
        history: History,
        tasks: Collection[str],
        nodes: Collection[str],
        *,
        seen: Collection[str] | None = None,
        pinned_inside: bool = False,
        redirected: bool = False,
        reviewer: Reviewer = NOBODY,
    ) -> None:
        """
        Args:
            tasks: The ids of the step's scheduled tasks, including the finished ones.
            nodes: The names of the nodes in the graph as it is deployed now.
            seen: If the run had to wait for the lock, the questions that were open when it arrived.
            pinned_inside: The config names a checkpoint of a subgraph.
            redirected: The run's Command has a `goto`.
        """
        self.history = history
        self.step = history.step
        if history.head is None:
            tasks = ()  # LangGraph would take the Command for input, and start the thread
        elif self.step.handled:
            tasks = {*tasks, *self.step.error_handlers.values()}
        self.tasks = tasks
        self.waited = seen is not None
        self.open = self.step.open_among(tasks)
        self.failed = [id for id in self.step.errors if id in tasks and self.step.failed(id)]
        self.reviewer = reviewer
        self._seen = seen or ()
        self._nodes = nodes
        self._pinned_inside = pinned_inside
        self._redirected = redirected

    # The thread

    @property
    def listed(self) -> list[str]:
        """The ids of the questions that clients are shown."""
        return [*self.open, *self.step.correctable]

    @property
    def is_finished(self) -> bool:
        """Whether the thread exists, and has nothing left to run or to answer."""
        return self.history.head is not None and not (self.tasks or self.step.output)

    @property
    def is_replay(self) -> bool:
        """Whether the config names an old checkpoint of the thread, or a subgraph's checkpoint."""
        return self.history.superseded or self._pinned_inside

    @property
    def asking(self) -> dict[str, ListedQuestion]:
        """The open questions. A replay of an old checkpoint asks its answered questions again."""
        is_replay = self.history.superseded and not self.waited
        return self.open or (self.step.questions if is_replay else {})

    @property
    def correctable(self) -> list[Answer]:
        """The answers that this request may replace.

        A request that waited for the lock corrects nothing: its sender cannot have seen the
        failure.
        """
        if self.history.superseded or self.waited:
            return []
        return list(filter(self.step.can_correct, self.step.in_progress))

    @property
    def would_drop_a_question(self) -> bool:
        """Whether continuing would leave a listed question behind, because its node is gone."""
        listed = (*self.open.values(), *self.step.correctable.values())
        orphans = [question for question in listed if self._root_task(question) is None]
        return any(not self._is_replaced(q.listed_by) for q in orphans) and self._lost_a_node

    @property
    def crashed_or_failed(self) -> bool:
        """Whether work is left that waits neither for an answer nor at a breakpoint."""
        step = self.step
        if self.failed:
            return True
        was_just_edited = self.history.edited and not step.in_progress
        if not self.tasks or step.at_breakpoint or was_just_edited:
            return False
        return bool(self.correctable) or not (self.open and step.has_paused(self.tasks))

    @property
    def stopped_on_purpose(self) -> bool:
        """Whether the thread is at a breakpoint, was just edited, or is being replayed."""
        if self.step.at_breakpoint or self.is_replay:
            return True
        has_unplaced_answer = None in self.step.answer_to
        return (self.history.edited or has_unplaced_answer) and not self.step.in_progress

    @property
    def stopped_for_lost_answer(self) -> bool:
        return self.step.breakpoint is not None and self.step.breakpoint.lost_answer

    # One answer

    def match(self, id: str, answer: UnserializedValue) -> Match:
        """What an answer finds under a question id."""
        if self.history.cancelled and self.history.superseded:
            return Match("cancelled")  # the config names the checkpoint that was cancelled
        return (
            self._match_open(id)
            or self._match_in_progress(id, answer)
            or self._match_closed(id, answer)
        )

    def match_without_id(self, answer: UnserializedValue) -> Match:
        """An answer without an id is for the one open question, if its sender could see it."""
        if self.history.cancelled:
            return Match("cancelled")
        if len(self.asking) == 1:
            (id,) = self.asking
            if not self.waited or (set(self._seen) == {id} and not self._is_reused(id)):
                return self._match_open(id) or self.match(id, answer)
        if self.waited and self.history.last_answers:
            return Match("repeat" if self.repeats_last(answer) else "conflict")
        return Match("dropped" if self.waited and self.open else "unknown")

    def repeats_last(self, answer: UnserializedValue, *, by_id: bool | None = None) -> bool:
        """With `by_id`, only earlier answers count that were sent with, or without, an id."""
        return any(
            last.repeats(answer) and by_id in (None, last.by_id)
            for last in self.history.last_answers
        )

    def contradicts_last(self, answer: UnserializedValue) -> bool:
        # On a thread that was written unwrapped, a stop with no error may just be a breakpoint.
        return any(
            last.contradicts(answer) and (self.failed or last.was_recorded)
            for last in self.history.last_answers
        )

    def record_for_first_question(self) -> Answer:
        """The blank record of an answer that is to go to whatever the step asks first."""
        before = self.history.before_edit
        shown = tuple(q.interrupt.value for q in before.open.values()) if before else ()
        key = f"any-{self.step.next_resume}"
        return Answer(key, None, None, by_id=False, resume_no=0, any_id=True, question=shown)

    def _match_open(self, id: str) -> Match | None:
        if self.waited and (id not in self.open or self._is_reused(id)):
            return None
        if id in self.open or self._replay_asks(id):
            return self._match_listed(self.step.questions[id])
        if question := self.history.hidden.get(id):
            return Match("open", _blank_record(question))
        return self._match_edited_away(id)

    def _match_listed(self, question: ListedQuestion) -> Match:
        """Decide whether the answer may follow its question to another id.

        After a fork or an edit of a subgraph, and in a subgraph without checkpoints, the question
        comes back under a new id. Following it is safe if no other question could be confused.
        """
        step = self.step
        root = self._root_task(question)
        if root:
            any_id = all(
                other.id == question.interrupt.id for other in step.unanswered.get(root, ())
            )
        elif self._is_removed(question.listed_by):
            return Match("removed")
        else:
            # Either a `goto` replaced the task, or the question belongs to a parallel `@task` of a
            # task that has started. Only in the first case is every started task finished.
            started = (task for task in step.output if task in self.tasks)
            any_id = all(map(step.finished, started)) and not step.handled
        return Match("open", _blank_record(question)._replace(root_task=root, any_id=any_id))

    def _match_edited_away(self, id: str) -> Match | None:
        """For a question that was open until an `update_state` with `as_node` restarted its task.

        The task will ask under a new id, so only the question's value can identify the question.
        """
        before = self.history.before_edit
        closed = self.history.find(id)
        if not (before and id in before.open and closed and closed.reason == "dropped"):
            return None
        if id in self.step.reworded:  # the edit has changed the task's input
            return None
        if self._is_removed([]):
            return Match("removed")
        question = before.open[id]
        values = [other.interrupt.value for other in before.questions.values()]
        is_unique = sum(same(question.interrupt.value, value) for value in values) == 1
        if not is_unique or restarts(before, question):
            return None
        return Match("open", _blank_record(question)._replace(any_id=True))

    def _match_in_progress(self, id: str, answer: UnserializedValue) -> Match | None:
        """For a question that has an answer, and whose top-level task has not finished."""
        record = next((record for record in self.step.in_progress if record.id == id), None)
        if record is None:
            return None
        if self._is_removed([record.root_task]):
            return Match("removed")
        is_correctable = record in self.correctable
        if self.waited or answer.equals(record.value, record.digest):
            # The node may have raised because of who answered, so another person's "yes" is new.
            has_raised = is_correctable and id in self.step.correctable
            is_new = has_raised and self.reviewer.is_other_person_than(record.by)
            return Match("open", record) if is_new else None
        if is_correctable:
            may_replace = self.reviewer.may_replace_answer_of(record.by)
            return Match("open", record) if may_replace else Match("answered by someone else")
        if record.root_task in self.failed or not self.step.waiting(record.root_task):
            return Match("in use")
        return None

    def _match_closed(self, id: str, answer: UnserializedValue) -> Match:
        closed = self.history.find(id)
        if closed is None:
            if not self.history.may_be_pruned:
                return Match("unknown")
            if self.history.cancelled:
                return Match("cancelled")
            return Match("answer not stored", since_last_input=True)
        state: QuestionState
        if closed.reason != "answered":
            state = closed.reason
        elif not closed.values:
            state = "answer not stored"
        else:
            state = "repeat" if closed.repeats(answer) else "conflict"
        return Match(state, since_last_input=closed.since_last_input)

    def _root_task(self, question: ListedQuestion) -> str | None:
        return next((task for task in question.listed_by if task in self.tasks), None)

    def _is_reused(self, id: str) -> bool:
        """Whether a worker of an earlier release has asked a second question under this id."""
        answer = self.step.answer_to.get(id)
        return answer is not None and answer.is_delivered

    def _replay_asks(self, id: str) -> bool:
        """A replay reruns the checkpoint's own tasks, but does not enter a finished subgraph."""
        if not self.history.superseded or id not in self.step.questions:
            return False
        if self._pinned_inside:
            return True
        listed_by = self.step.questions[id].listed_by
        record = self.step.answer_to.get(id)
        if record and record.is_delivered:
            return record.task in listed_by
        return any(task in self.step.resume_values for task in listed_by)

    def _is_removed(self, tasks: Collection[str | None]) -> bool:
        """Whether none of these tasks will run, because a deploy has taken a node away."""
        if self._is_replaced(tasks) or any(task in self.tasks for task in tasks):
            return False
        return not self.tasks or self._lost_a_node

    def _is_replaced(self, tasks: Collection[str | None]) -> bool:
        """Whether a `goto` may stand in for these tasks, and ask their questions under new ids.

        Not once a task has had an answer: its payment would be sent again under a new key.
        """
        answers = self.step.answers.values()
        return self._redirected and not any(a.was_used and a.root_task in tasks for a in answers)

    @functools.cached_property
    def _lost_a_node(self) -> bool:
        head = self.history.head
        return head is not None and lost_a_node(head.checkpoint, self.step, self._nodes)


def lost_a_node(checkpoint: Checkpoint, step: PendingWrites, nodes: Collection[str]) -> bool:
    """Whether the step was scheduled to run a node that the graph no longer has."""
    names = {task.name for task in scheduled(checkpoint, step.command_writes)} - {START}
    return not all(name in nodes for name in names)


def restarts(step: PendingWrites, question: ListedQuestion) -> bool:
    """Whether the question's task had earlier questions, which a restart would ask first."""
    answered = [answer.root_task for answer in step.answers.values() if answer.is_delivered]
    return any(task in step.resume_values or task in answered for task in question.listed_by)


def _blank_record(question: ListedQuestion) -> Answer:
    id = question.interrupt.id
    return Answer(id, id, None, by_id=True, resume_no=0, question=(question.interrupt.value,))


# The facts that the rules in `rules.py` look at.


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
        harmless = ("open", "repeat", "answer not stored")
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
    def names_answer_at_work(self) -> bool:
        """Whether the work that is left follows from one of these answers, or may."""
        at_work = self.history.step.answers_at_work or self.history.last_answers
        if self.history.superseded or self.has("answer not stored") or not at_work:
            return True
        return any(answer.id in self.request.answers for answer in at_work)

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
