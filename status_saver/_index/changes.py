"""Which events follow from a thread's checkpoints. Everything here is pure.

A reader may come long after the fact, or in the middle of a run. So events are not derived from
single writes, but by comparing what the checkpoints show with what the index already knows. For
example, the index knows that "Pay 10?" is open, and the checkpoints now show:

    checkpoint 2   "Pay 10?", with the record of Ann's answer
    checkpoint 3   "Ship it?", open, and then cancelled by checkpoint 4

That gives three events: answered "Pay 10?", asked "Ship it?" and cancelled "Ship it?".

A question is identified by its idempotency key, because ids can be shared (see `_store/keys.py`).
Each event has an `identity`, by which it is recorded only once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple

from .._names import CONF
from .._store.digest import same
from .._store.keys import KeyedAnswer, key_of_question, keyed_answers
from .._store.listed import Question
from .._store.marks import cancelled_checkpoint_id
from .._store.pending_writes import PendingWrites
from .._store.records import Answer
from .._store.thread_status import parse_time, user_metadata
from .events import Event, EventKind


class IndexedQuestion(NamedTuple):
    """A question as one checkpoint shows it. The index keeps those that have not ended."""

    id: str | None
    value: Any
    metadata: dict[str, Any]
    asked_at: datetime
    checkpoint_id: str
    is_listed: bool = False
    """False while a run has an answer that may still be taken back, and once the question ends."""
    version: str = ""
    """Changes when the question's task may have asked something else under the same id."""


class NewEvent(NamedTuple):
    identity: str
    event: Event


class ThreadChanges:
    def __init__(
        self,
        checkpoints: Sequence[CheckpointTuple],
        listed: Sequence[Question],
        known: Mapping[str, IndexedQuestion],
        recorded: Collection[str],
        feed_began: datetime,
    ) -> None:
        """
        Args:
            checkpoints: Oldest first, and ending with the latest: all that have a question or a
                cancel, from the earliest that has changed or that has a `known` question.
            listed: The questions that the thread lists now.
            known: The index's questions for this thread, by key.
            recorded: The identities of the thread's events so far.
        """
        self._head = checkpoints[-1]
        self._thread_id = str(self._head.config[CONF]["thread_id"])
        self._known = known
        self._recorded = recorded
        self._feed_began = feed_began
        # All by key, except `_answers`, which is by identity.
        self._seen: dict[str, IndexedQuestion] = dict(known)
        self._listed: dict[str, IndexedQuestion] = {}
        self._being_answered: set[str] = set()
        self._cancelled_by: dict[str, CheckpointTuple] = {}
        self._answers: dict[str, KeyedAnswer] = {}

        # An edit of a cancelled thread has the mark too. The cancel itself is the first.
        cancels = {cancelled_checkpoint_id(saved): saved for saved in reversed(checkpoints)}
        for saved in checkpoints:
            step = PendingWrites(saved.pending_writes)
            self._see_answers(saved, step)
            self._see_questions(saved, step, cancels.get(saved.checkpoint["id"]))
        for question in listed:
            self._see_listed(question, step)

    def questions(self) -> dict[str, IndexedQuestion]:
        """What the index is to know from now on, by key."""
        being_answered = (key for key in self._being_answered if self._is_news(key))
        kept = {key: self._seen[key]._replace(is_listed=False) for key in being_answered}
        return kept | self._listed

    def events(self) -> list[NewEvent]:
        """In the order in which they happened."""
        asked = list(self._asked())
        answered = list(self._answered())
        ended = list(self._ended([new.event.at for new in asked]))
        # On equal times, a question that was asked earlier ends before its successor is asked.
        ended_first = [new for new in ended if self._was_asked_before(new)]
        ended_last = [new for new in ended if not self._was_asked_before(new)]
        return sorted([*ended_first, *asked, *answered, *ended_last], key=lambda new: new.event.at)

    # Reading the checkpoints

    def _see_answers(self, saved: CheckpointTuple, step: PendingWrites) -> None:
        is_head = saved is self._head
        for record in step.answers.values():
            earliest = parse_time(saved.checkpoint["ts"])
            for keyed in keyed_answers(self._thread_id, record):
                answer = keyed.answer
                identity = f"answered {keyed.key} {answer.resume_no} {answer.at}"
                if answer.question:
                    asked_at = _when_asked(step, keyed, earliest)
                    self._see(keyed.key, saved, answer.id, answer.question[0], asked_at)
                if keyed.outcome == "used" and answer.at:
                    earliest = parse_time(answer.at)  # the task's next question came after this
                self._answers.pop(identity, None)  # an edit's copy of a record is the newer one
                if answer is record and is_head and _may_be_taken_back(record, step):
                    self._being_answered.add(keyed.key)
                elif keyed.outcome != "unused":
                    self._answers[identity] = keyed

    def _see_questions(
        self, saved: CheckpointTuple, step: PendingWrites, cancel: CheckpointTuple | None
    ) -> None:
        for id, question in (step.questions | step.correctable).items():
            key = self._key(step, id)
            asked_at = parse_time(step.asked_at.get(id, saved.checkpoint["ts"]))
            self._see(key, saved, id, getattr(question.interrupt, "value", None), asked_at)
            if cancel and (id in step.open or id in step.correctable):
                self._cancelled_by[key] = cancel

    def _see(
        self, key: str, saved: CheckpointTuple, id: str | None, value: Any, asked_at: datetime
    ) -> None:
        checkpoint_id = saved.checkpoint["id"]
        first = IndexedQuestion(id, value, user_metadata(saved), asked_at, checkpoint_id)
        self._seen[key] = self._seen.get(key, first)._replace(checkpoint_id=checkpoint_id)

    def _see_listed(self, question: Question, step: PendingWrites) -> None:
        key = self._key(step, question.id)
        tasks = (step.open.get(question.id) or step.correctable[question.id]).listed_by
        answer_count = sum(len(step.resume_values.get(task, ())) for task in tasks)
        now = IndexedQuestion(
            question.id,
            question.value,
            question.config["metadata"],
            question.asked_at,
            self._head.checkpoint["id"],
            is_listed=True,
            version=f"{question.asked_at} {answer_count}",
        )
        before = self._known.get(key)
        if before and before.version == now.version:
            # The value may differ in a part that `match_questions` was told to ignore.
            now = now._replace(value=before.value)
        self._listed[key] = now

    def _key(self, step: PendingWrites, id: str) -> str:
        return key_of_question(self._thread_id, id, step.answer_to.get(id), is_open=id in step.open)

    # Making the events

    def _asked(self) -> Iterator[NewEvent]:
        for key, first_seen in self._seen.items():
            listed = self._listed.get(key)
            is_back = listed and key not in self._known and f"ended {key}" in self._recorded
            if listed and (is_back or self._has_changed_in_place(key)):
                yield NewEvent(f"asked {key}", self._event("asked", listed, listed.asked_at))
            elif f"asked {key}" not in self._recorded and self._is_news(key):
                question = listed or first_seen
                yield NewEvent(f"asked {key}", self._event("asked", question, question.asked_at))

    def _answered(self) -> Iterator[NewEvent]:
        for identity, keyed in self._answers.items():
            if identity in self._recorded or not self._is_new_answer(keyed):
                continue
            answer = keyed.answer
            question = self._seen[keyed.key]
            at = max(parse_time(answer.at), question.asked_at) if answer.at else question.asked_at
            event = self._event("answered", question, at, answer=answer.value, by=answer.by)
            yield NewEvent(identity, event)

    def _ended(self, newly_asked_at: Sequence[datetime]) -> Iterator[NewEvent]:
        answered = {keyed.key for keyed in self._answers.values()}
        answered |= {_key_in(each) for each in self._recorded if each.startswith("answered")}
        for key in self._seen:
            if self._has_changed_in_place(key):
                event = self._event("closed", self._seen[key], self._listed[key].asked_at)
            elif not self._has_just_ended(key):
                continue
            elif key in self._cancelled_by:
                event = self._cancelled(self._seen[key], self._cancelled_by[key])
            elif key in answered:
                continue
            else:
                event = self._closed(self._seen[key], newly_asked_at)
            yield NewEvent(f"ended {key}", event)

    def _cancelled(self, question: IndexedQuestion, cancel: CheckpointTuple) -> Event:
        at = max(parse_time(cancel.checkpoint["ts"]), question.asked_at)
        return self._event("cancelled", question, at, by=cancel.metadata.get("answered_by"))

    def _closed(self, question: IndexedQuestion, newly_asked_at: Sequence[datetime]) -> Event:
        """The store has no time for this, so take the first sign that the thread had moved on."""
        signs = [*newly_asked_at, parse_time(self._head.checkpoint["ts"])]
        at = min((at for at in signs if at > question.asked_at), default=question.asked_at)
        return self._event("closed", question, at)

    def _event(
        self, kind: EventKind, question: IndexedQuestion, at: datetime, **fields: Any
    ) -> Event:
        return Event(
            kind=kind,
            thread_id=self._thread_id,
            question_id=question.id,
            question=question.value,
            at=at,
            metadata=question.metadata,
            **fields,
        )

    def _is_news(self, key: str) -> bool:
        """False for a question that had ended, or had its answer, before the feed began."""
        if key not in self._seen:
            return False
        if key in self._known or key in self._listed or key in self._cancelled_by:
            return True
        if self._seen[key].asked_at >= self._feed_began:
            return True
        return any(k.key == key and self._is_new_answer(k) for k in self._answers.values())

    def _is_new_answer(self, keyed: KeyedAnswer) -> bool:
        if keyed.key not in self._seen:
            return False  # 0.1.0 recorded neither the question nor the time
        if keyed.answer.at is None:
            return keyed.key in self._known or self._seen[keyed.key].asked_at >= self._feed_began
        return parse_time(keyed.answer.at) >= self._feed_began

    def _has_just_ended(self, key: str) -> bool:
        is_still_there = key in self._listed or key in self._being_answered
        if is_still_there and key not in self._cancelled_by:
            return False
        had_ended_at_last_catch_up = key not in self._known and f"asked {key}" in self._recorded
        return self._is_news(key) and not had_ended_at_last_catch_up

    def _has_changed_in_place(self, key: str) -> bool:
        """Without `match_questions`, a question keeps its id when its value changes."""
        if key not in self._known or key not in self._listed:
            return False
        return not same(self._known[key].value, self._listed[key].value)

    def _was_asked_before(self, ended: NewEvent) -> bool:
        key = _key_in(ended.identity)
        return key in self._known or self._seen[key].asked_at < ended.event.at


def _key_in(identity: str) -> str:
    """An identity is "asked KEY", "ended KEY" or "answered KEY RESUME_NO TIME"."""
    return identity.split()[1]


def _may_be_taken_back(record: Answer, step: PendingWrites) -> bool:
    """Whether the answer's task may yet end without reaching the question, which reopens it."""
    if not record.is_active:
        return False
    if not record.was_used:
        return True
    if record not in step.in_progress or not step.can_correct(record):
        return False
    # The error that makes it look correctable may be older than this answer.
    follows_withdrawal = bool(record.previous) and record.previous[-1].outcome == "unused"
    return record.id not in step.correctable or follows_withdrawal


def _when_asked(step: PendingWrites, keyed: KeyedAnswer, earliest: datetime) -> datetime:
    """For an answered question, whose recorded time may have given way to a later question's."""
    answer = keyed.answer
    recorded = step.asked_at.get(answer.id or "")
    if recorded and (answer.at is None or parse_time(recorded) <= parse_time(answer.at)):
        return parse_time(recorded)
    return earliest
