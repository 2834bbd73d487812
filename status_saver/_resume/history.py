"""What a thread's earlier checkpoints say about an answer that the latest one cannot place.

Seen from the latest checkpoint alone, the id of an answered question looks like a typo, and a job
that a queue delivers twice looks like a new answer. `History` does no I/O. It says which checkpoint
it needs next (`wanted`), and the caller loads that checkpoint (`add`). An answer that names an open
question needs no earlier checkpoint at all.

A *turn* is everything that has happened since the thread's last new input.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, PendingWrite

from .._format.digest import UnserializedValue
from .._format.marks import cancelled_checkpoint_id
from .._format.pending_writes import ListedQuestion, PendingWrites, ids_mentioned_in
from .._format.records import Answer, PreviousAnswer
from .._format.step import NO_STEP, Step, input_came_between, scheduled, was_resumed_since_input
from .._names import CONF, EDIT_SOURCES, RESUME
from .request import NO_ID, Request

MAX_LOOKBACK = 8
"""How many checkpoints to read when the answer is refused in any case, to find the exact reason."""

ClosedReason = Literal["answered", "unused", "dropped", "cancelled"]


class ClosedQuestion(NamedTuple):
    """A question that can no longer be answered."""

    id: str | None
    reason: ClosedReason = "answered"
    values: tuple[Any, ...] = ()
    """Its answer. On a thread that was written unwrapped there may be several guesses, or none."""
    digest: str | None = None
    by_id: bool = True
    resume_no: int = 0
    since_last_input: bool = True
    command: str | None = None

    @property
    def was_recorded(self) -> bool:
        """False if the question was answered through an unwrapped saver."""
        return self.resume_no > 0

    def repeats(self, answer: UnserializedValue) -> bool:
        return any(answer.equals(value, self.digest) for value in self.values)

    def contradicts(self, answer: UnserializedValue) -> bool:
        return bool(self.values) and not self.repeats(answer)


class History:
    """The checkpoint that a run starts from (`head`), and as much of its past as is needed."""

    def __init__(
        self,
        head: CheckpointTuple | None,
        request: Request,
        *,
        every_step: bool,
        latest: CheckpointTuple | None = None,
        waited: bool = False,
    ) -> None:
        """
        Args:
            every_step: The app stores every step, so a complete history begins with an input.
            latest: The thread's latest checkpoint, if the config named `head` by its id.
            waited: The run had to wait for the lock.
        """
        self.head = head
        self.step = Step(head) if head else NO_STEP
        self.latest = latest or head
        self.edited = head is not None and _source(head) in EDIT_SOURCES
        # The thread has a later checkpoint than `head`, so this run is a replay or a fork.
        self.superseded = latest is not None and _id(latest) != _id(head)
        self.cancelled = _is_cancelled(head, latest or head)
        # If the config names a checkpoint that does not exist: the step that the run would ignore.
        self.bypassed = PendingWrites(latest.pending_writes if latest and not head else None)
        # If `update_state` has restarted a paused step: that step as it was before the edit.
        self.before_edit: PendingWrites | None = None
        # The latest checkpoint of each subgraph that runs in this step, by namespace.
        self.subgraphs: dict[str, CheckpointTuple] = {}

        self.reads_turn = False  # set this to look back far enough for `is_first_in_turn`

        self._request = request
        self._every_step = every_step
        self._waited = waited
        self._never_asked: set[str] = set()  # the request's ids that no checkpoint mentions
        # The walk back through the checkpoints. Only `add` moves it on.
        self._oldest = head
        self._oldest_is_in_turn = True
        self._oldest_was_resumed = head is not None and was_resumed_since_input(head.checkpoint)
        self._parent_is_gone = False
        self._only_edits_so_far = self.edited and not (self.step.questions or self.cancelled)
        self._input_withdrew_a_question = False
        # `head`, and the checkpoints from which edits alone have led to `head`.
        self.same_step_ids = {_id(head)}

    def find(self, id: str) -> ClosedQuestion | None:
        """The most recent closed question with this id."""
        return self._closed_by_id.get(id)

    @property
    def last_answers(self) -> list[ClosedQuestion]:
        """The answers of the last run that brought any, unless new input has come since."""
        for closed in self._closed_by_step:
            answered = [
                question
                for question in closed
                if question.since_last_input and question.reason in ("answered", "unused")
            ]
            if answered:
                newest = max(question.resume_no for question in answered)
                return [question for question in answered if question.resume_no == newest]
        return []

    @property
    def may_be_pruned(self) -> bool:
        """Whether the checkpoints that would show earlier answers may have been deleted."""
        has_no_parent = self._oldest is not None and self._oldest.parent_config is None
        has_gap = self._parent_is_gone or (has_no_parent and self._every_step)
        return has_gap and self._turn_began_earlier and not self._has_seen_a_question

    def is_first_in_turn(self, ids: Collection[str]) -> bool:
        """Whether the turn has had no question but these, and its input withdrew none."""
        if self._input_withdrew_a_question or not self._asked_in_turn.issubset(ids):
            return False
        # If the turn's beginning has been deleted, any earlier resume may have been an answer.
        return not (self._turn_began_earlier and self._oldest_was_resumed)

    def has_applied(self, command: str, keys: Collection[str]) -> bool:
        """Whether the request is a Command whose `update` and `goto` went through before.

        Args:
            command: The digest of those two.
            keys: The state keys that the update writes.
        """
        step = self.step
        ids: Collection[str | None] = self._request.answers.keys()
        if NO_ID in ids:
            ids = step.open.keys() or [last.id for last in self.last_answers]
        # Under durability="exit", a crash keeps the answer's record and loses the update.
        written = {channel for channel, _ in step.command_writes}
        is_stored_here = self.edited or (bool(written) and written.issuperset(keys))

        def came_with(id: str | None) -> bool:
            if record := step.answer_to.get(id):
                return record.command == command and is_stored_here
            closed = self._closed_by_id.get(id)
            return closed is not None and closed.command == command

        is_new = self.superseded or (step.at_breakpoint and not step.correctable)
        sent_before = [came_with(id) for id in ids if id in step.open or came_with(id)]
        return bool(sent_before) and all(sent_before) and not is_new

    @property
    def hidden(self) -> dict[str, ListedQuestion]:
        """Questions that are open in a subgraph which failed before its parent could list them."""
        return {
            id: question
            for saved in self.subgraphs.values()
            for id, question in Step(saved).open.items()
            if id not in self.step.questions and not self.find(id)
        }

    # Reading earlier checkpoints

    def wanted(self) -> RunnableConfig | None:
        """The config of the next checkpoint to `add`, or None if the history is long enough."""
        oldest = self._oldest
        if oldest is None or self._parent_is_gone or not self._needs_an_earlier_step():
            return None
        if cancelled_id := cancelled_checkpoint_id(oldest):  # a sibling, not always the parent
            return {"configurable": {**oldest.config[CONF], "checkpoint_id": cancelled_id}}
        return oldest.parent_config

    def add(self, parent: CheckpointTuple | None) -> None:
        child = self._oldest
        assert child is not None
        if parent is None:
            self._parent_is_gone = True
            return
        step = Step(parent)
        input_came = input_came_between(parent, child)
        if self._oldest_is_in_turn and input_came:
            self._oldest_is_in_turn = False
            self._input_withdrew_a_question = bool(step.open or step.correctable)
        self._oldest = parent
        self._oldest_was_resumed = was_resumed_since_input(parent.checkpoint)
        self._look_for_step_before_edit(parent, step)
        closed = [
            question._replace(since_last_input=self._oldest_is_in_turn)
            for question in closed_in(step, _what_ended_the_step(child, input_came=input_came))
        ]
        self._closed_by_step.append(closed)
        for question in closed:
            self._closed_by_id.setdefault(question.id, question)
            if self._oldest_is_in_turn:
                self._asked_in_turn.add(question.id)

    @property
    def searches_far(self) -> bool:
        """Whether only the search for an id goes on, which may lead to the thread's beginning."""
        is_only_search = self._names_ids and not self._only_edits_so_far
        # Without a question so far, `may_be_pruned` depends on where the history ends.
        knows_if_pruned = self._has_seen_a_question or not self._turn_began_earlier
        return is_only_search and knows_if_pruned and self._is_past_lookback

    @property
    def sought(self) -> set[str]:
        """The request's ids that no checkpoint so far has had."""
        return set(self._unknown_ids())

    def narrow_search(self, writes: Mapping[str, Sequence[PendingWrite]]) -> set[str]:
        """Takes the INTERRUPT and RESUME writes of the whole thread, by checkpoint id.

        Returns the checkpoints that mention an id which is still sought. For any other checkpoint,
        `add` needs only the id, the parent and the metadata.
        """
        sought = self.sought
        mentions = {id: sought & ids_mentioned_in(each) for id, each in writes.items()}
        self._never_asked = sought.difference(*mentions.values())
        return {id for id, found in mentions.items() if found}

    def wants_subgraphs(self) -> bool:
        """Whether the answer may be for a `hidden` question. If so, call `add_subgraph`."""
        step = self.step
        answers = self._request.answers
        if self._request.kind == "without id":
            if step.open or not step.any_failed:
                return False
            return not any(last.repeats(answers[NO_ID]) for last in self.last_answers)
        if not self._unknown_ids():
            return False
        return step.any_failed or (not self._answers_an_open_question and self._may_have_work_left)

    def add_subgraph(self, saved: CheckpointTuple) -> None:
        """Takes any checkpoint of the thread, and keeps the ones that belong in `subgraphs`."""
        parents = saved.metadata.get("parents") or {}
        if self.head and parents.get("") == _id(self.head):
            ns = saved.config[CONF]["checkpoint_ns"]
            self.subgraphs[ns] = max(self.subgraphs.get(ns, saved), saved, key=_id)

    @functools.cached_property
    def _closed_by_step(self) -> list[list[ClosedQuestion]]:
        """Newest step first."""
        return [closed_in(self.step, None)]

    @functools.cached_property
    def _closed_by_id(self) -> dict[str | None, ClosedQuestion]:
        return {question.id: question for question in reversed(self._closed_by_step[0])}

    @functools.cached_property
    def _asked_in_turn(self) -> set[str | None]:
        return ids_asked_in(self.step)

    @property
    def _has_seen_a_question(self) -> bool:
        return bool(self._closed_by_id or self.step.questions)

    @property
    def _turn_began_earlier(self) -> bool:
        """Whether the walk has yet to reach the turn's input."""
        oldest = self._oldest
        return self._oldest_is_in_turn and oldest is not None and _source(oldest) != "input"

    @property
    def _is_past_lookback(self) -> bool:
        return len(self._closed_by_step) > MAX_LOOKBACK

    def _look_for_step_before_edit(self, parent: CheckpointTuple, step: PendingWrites) -> None:
        assert self.head is not None
        if not (self._only_edits_so_far and self._oldest_is_in_turn):
            self._only_edits_so_far = False
            return
        self.same_step_ids.add(_id(parent))
        if step.open and _node_names(parent) == _node_names(self.head):
            self.before_edit = step
        ends_the_search = bool(step.questions or cancelled_checkpoint_id(parent))
        self._only_edits_so_far = _source(parent) in EDIT_SOURCES and not ends_the_search

    def _needs_an_earlier_step(self) -> bool:
        if self._names_ids:
            is_in_doubt = not self._never_asked.issuperset(self._unknown_ids())
        elif self.reads_turn and self._oldest_is_in_turn and len(self._asked_in_turn) < 2:
            return True
        else:
            is_in_doubt = self._turn_began_earlier and self._may_follow_an_edit_or_answer()
        return is_in_doubt and (not self._is_past_lookback or self._is_worth_a_long_search())

    def _may_follow_an_edit_or_answer(self) -> bool:
        """For an answer without an id: it may be for an edited step, or have been sent before."""
        if self._only_edits_so_far:
            return True
        step = self.step
        stopped_unexpectedly = step.any_failed or not (step.open or step.breakpoint)
        may_be_resent = self._waited or (stopped_unexpectedly and not self.edited)
        return may_be_resent and not self.last_answers

    def _is_worth_a_long_search(self) -> bool:
        """False if the answer will be refused in any case, and the exact reason matters little."""
        if self._only_edits_so_far or self._answers_an_open_question:
            return True
        if self._names_ids and self._request.has_update_or_goto:
            return True  # its sender needs to know whether the same Command went through before
        return self._turn_began_earlier and self._may_have_work_left

    @property
    def _names_ids(self) -> bool:
        return self._request.kind in ("by id", "cancel")

    @property
    def _answers_an_open_question(self) -> bool:
        return not self.step.open.keys().isdisjoint(self._request.answers)

    @functools.cached_property
    def _may_have_work_left(self) -> bool:
        """Whether an answer that is sent again could make the thread run."""
        if self.head is None:
            return False
        return self.superseded or self.step.may_have_stopped

    def _unknown_ids(self) -> Collection[str]:
        ids = self._request.answers
        return [id for id in ids if id not in self.step.open and not self.find(id)]


def closed_in(step: PendingWrites, ended_by: ClosedReason | None) -> list[ClosedQuestion]:
    """The closed questions of one step. Where several share an id, the most recent comes first.

    `ended_by` is what became of the questions that look open. It is None if the step has not ended.
    """
    closed = [*_answered_on_record(step, ended_by), *_unanswered_on_record(step)]
    if ended_by == "cancelled":
        closed = [*(ClosedQuestion(id, ended_by) for id in step.correctable), *closed]
    recorded_ids = {question.id for question in closed}
    for id, question in step.questions.items():
        if id in step.open and ended_by != "answered":
            if ended_by:
                closed.insert(0, ClosedQuestion(id, ended_by))
        elif id not in recorded_ids:
            closed.append(_closed_without_record(step, id, question))
    return closed


def ids_asked_in(step: PendingWrites) -> set[str | None]:
    """The ids of all the questions that a step has had. None stands for any that have no record."""
    ids = {*step.questions, *(question.id for question in closed_in(step, None))}
    for task, answers in step.resume_values.items():
        if len(answers) > (0 if step.waiting(task) else 1):
            ids.add(None)  # the task had questions before the one that it lists
    return ids


def _answered_on_record(
    step: PendingWrites, ended_by: ClosedReason | None
) -> Iterator[ClosedQuestion]:
    answers = step.answers.values()
    for answer in sorted(answers, key=lambda answer: -answer.resume_no):
        # An answer that has no task yet counts only while a task could still take it.
        awaits_its_task = answer.is_active and answer.id and ended_by != "answered"
        if answer.is_delivered or awaits_its_task:
            yield _answered(answer)
    for answer in answers:
        yield from map(_answered, reversed(answer.used_before))


def _answered(answer: Answer | PreviousAnswer) -> ClosedQuestion:
    closed = ClosedQuestion(
        answer.id, "answered", (answer.value,), answer.digest, answer.by_id, answer.resume_no
    )
    return closed._replace(command=answer.command) if isinstance(answer, Answer) else closed


def _unanswered_on_record(step: PendingWrites) -> Iterator[ClosedQuestion]:
    for answer in step.answers.values():
        if answer.state == "unused":
            yield ClosedQuestion(answer.id, "unused", resume_no=answer.resume_no)
        elif answer.state == "held":
            yield ClosedQuestion(answer.id, "dropped", resume_no=answer.resume_no)
    for id in step.reworded:
        yield ClosedQuestion(id, "dropped")


def _closed_without_record(
    step: PendingWrites, id: str, question: ListedQuestion
) -> ClosedQuestion:
    if id in step.answer_to:
        return ClosedQuestion(id)  # the task went on without the answer that we recorded
    # The question was answered unwrapped. Its answer is probably the last one that its task got.
    from_tasks = [
        value for task in question.listed_by for value in step.resume_values.get(task, [])[-1:]
    ]
    without_id = [value for channel, value in step.command_writes if channel == RESUME]
    return ClosedQuestion(id, values=(*from_tasks, *without_id), by_id=not without_id)


def _what_ended_the_step(next_checkpoint: CheckpointTuple, *, input_came: bool) -> ClosedReason:
    if cancelled_checkpoint_id(next_checkpoint):
        return "cancelled"
    return "dropped" if input_came or _source(next_checkpoint) in EDIT_SOURCES else "answered"


def _is_cancelled(head: CheckpointTuple | None, latest: CheckpointTuple | None) -> bool:
    """Whether a cancel came last, and `head` is either its checkpoint or the one that it ended."""
    if head is None or latest is None:
        return False
    cancelled_id = cancelled_checkpoint_id(latest)
    return bool(cancelled_id) and _id(head) in (cancelled_id, _id(latest))


def _id(saved: CheckpointTuple | None) -> str:
    return saved.checkpoint["id"] if saved else ""


def _source(saved: CheckpointTuple) -> str | None:
    return saved.metadata.get("source")


def _node_names(saved: CheckpointTuple) -> list[str]:
    return [task.name for task in scheduled(saved.checkpoint, ())]
