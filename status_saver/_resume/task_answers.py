"""An answer during a run, and the call of `interrupt()` that gets it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._format.pending_writes import PendingWrites, id_of
from .._format.records import Answer, PreviousAnswer
from .._format.step import is_asked_in
from .._names import question_id
from .matching import QuestionMatcher, ShownQuestion

# The state of one answer during a run.
#
# An answer's record is stored before its task starts, because `interrupt()` cannot await a write in
# an async run. So the record starts as "live", and what the task then does decides the final state:
#
#     From     When                                                    To
#     live     stored work depends on the answer                       settled
#     live     the task fails or pauses before the question            unseen; the question is open
#     live     the task finishes without asking                        unused
#     live,
#     settled  the task pauses without asking the matching question    held
#     held     the task asks the matching question after all           live, or settled if it was
#     unseen   a retry starts the task again in the same run           live
#
# For example, a node in a subgraph gets the answer "yes", calls the `@task` `pay`, and then raises.
# When `pay` finishes, the answer becomes "settled". That record is stored before the result of
# `pay`, so there is no moment at which the payment is on record and "no" could still replace the
# "yes".

TaskAncestry = tuple[str, ...]
"""The ids of a task's callers, outermost first, followed by the task's own id."""


@dataclass(eq=False, slots=True)
class TrackedAnswer:
    """An answer's record, together with what the current run knows about the answer."""

    record: Answer
    value: Any
    """The object that the node receives, and may change. The record has a copy of its own."""
    unsaved: dict[TrackedAnswer, None]
    """The run's ordered set of answers to store. Each change adds this answer to the set."""
    from_this_run: bool = False
    is_correction: bool = False
    ancestry: TaskAncestry = ()
    """The ancestry of the answer's task. Until there is one: the callers that are known so far."""
    copies: Sequence[RunnableConfig] = ()
    """The subgraph checkpoints that store the record too, beside the top-level checkpoint."""
    consumed: bool = False
    """`interrupt()` has returned the answer in this run."""
    was_written: bool = False
    """This run has begun to store the record."""
    failed_at: int | None = None
    """If the answer's task has failed: how many tasks the run had started by then."""

    def change(self, **fields: Any) -> None:
        self.record = self.record._replace(**fields)
        self.unsaved[self] = None

    def consume(self) -> None:
        self.consumed = True
        if self.record.missed:
            self.change(missed=False)

    def settle(self) -> None:
        if self.consumed and self.record.state == "live":
            self.change(state="settled")

    def hold(self, *, is_correctable: bool) -> None:
        record = self.record
        if record.state != "held":
            was_taken = self.consumed or not (self.from_this_run or record.missed)
            was_correctable = is_correctable and not self.consumed
            self.change(state="held", was_taken=was_taken, was_correctable=was_correctable)

    def release(self, position: int) -> None:
        """The task asks the question of this "held" answer after all."""
        is_final = self.record.was_taken and not self.record.was_correctable
        self.change(state="settled" if is_final else "live", position=position)

    def withdraw(self) -> None:
        """The task has ended without finishing. If the answer did not reach it, reopen."""
        if self.consumed or not self.record.is_active:
            return
        if self.is_correction:
            # The answer that it replaced is gone, so the question cannot go back to how it was.
            self.change(missed=True)
        elif self.from_this_run or self.record.task is None:
            self.change(state="unseen")

    def miss(self) -> bool:
        """The task was cut off. Returns whether that was before the answer had reached it."""
        is_missed = self.from_this_run and self.record.was_used and not self.consumed
        if is_missed:
            self.change(missed=True)
        return is_missed

    def restart(self) -> None:
        """A retry of its caller starts the task for the second time in this run."""
        self.failed_at = None
        if self.record.state == "unseen":
            self.change(state="live")

    def expire(self) -> None:
        """The task has finished. If the answer did not reach it, the answer never will."""
        record = self.record
        is_undelivered = self.from_this_run or (record.task is None and record.is_active)
        if is_undelivered and not self.consumed and record.state != "unused":
            self.change(state="unused")


# The answers of one task, and which of its calls of `interrupt()` gets which.
#
# An answer goes by the value of its question. Suppose that a node has got "Ada" for "Name?" and
# "Rome" for "City?", and that a deploy then swaps the two calls. Each call still gets its own
# answer. Only an answer whose question nobody recorded goes by position, as it does unwrapped.

ANY_QUESTION = object()
"""What a finished tool call asks in order to take its own answers again."""


class Task(NamedTuple):
    """A task that is about to start, or is calling `interrupt()`."""

    id: str
    """In a subgraph without checkpoints, where ids change with every run: the task's location."""
    ns: str
    ancestry: TaskAncestry
    step: PendingWrites
    """What earlier runs stored for the current step of the task's own graph."""
    copies: Sequence[RunnableConfig] = ()
    """The current checkpoints of the subgraphs that contain the task."""
    pinned: bool = False
    """The caller's config named the checkpoint of the task's graph."""
    takes_any_id: bool = True
    """False in a subgraph that a node resumes with a Command of its own."""

    @property
    def stored_questions(self) -> tuple[Interrupt, ...]:
        return self.step.asked.get(self.id, ())

    @property
    def stored_answer_count(self) -> int:
        return len(self.step.resume_values.get(self.id, ()))

    def asked_itself(self, id: str, most_answers: int) -> bool:
        """Whether a question that the task lists is its own, and not that of a task below it."""
        if id == question_id(self.ns, self.stored_answer_count):
            return True
        return self.step.carried.get(id) == self.id or is_asked_in(self.ns, id, most_answers)


class Reply(NamedTuple):
    """What one call of `interrupt()` is to return."""

    value: Any
    position: int
    shown: ShownQuestion | None = None
    """The question that the answer was given for, if that is on record."""
    tracked: TrackedAnswer | None = None
    """None for an answer that the run only reads, because it has no record of its own here."""
    source: tuple[Answer, Answer | PreviousAnswer] | None = None
    """For such an answer: a record that mentions it, and the answer's entry in that record."""

    @classmethod
    def of(cls, answer: TrackedAnswer) -> Reply:
        return cls(answer.value, answer.record.position, shown_for(answer.record), answer)


class TaskAnswers:
    """A call gets the first reply that fits, of those that no call of this attempt has got."""

    def __init__(self, replies: Iterable[Reply], matcher: QuestionMatcher) -> None:
        self._matcher = matcher
        self.askers: dict[str, str] = {}  # in a `ToolNode`: the call that asked, by question id
        replies = list(replies)
        # A reply that could fit several questions must not get ahead of a question's own reply.
        loose = (reply for reply in replies if not self.is_for_approval(reply))
        self.replies = list(filter(self.is_for_approval, replies))
        self.replies += sorted(loose, key=lambda reply: reply.position)
        self.start_attempt()

    def start_attempt(self) -> None:
        self.calls: dict[int, Reply] = {}  # what each call of this attempt has got, by position
        self.unused = list(self.replies)
        self.repeats: dict[int, Reply] = {}  # what a retried tool call has got again, by position
        self._repeatable: list[Reply] = []

    def retry(self, tool_call: str) -> None:
        """A tool call starts over within the task's attempt, and may ask its questions again."""
        others = [reply for reply in self._repeatable if not self._is_of(reply, tool_call)]
        self._repeatable = others + [r for r in self.calls.values() if self._is_of(r, tool_call)]

    def ask_again(self, position: int, question: Any, tool_call: str | None) -> Reply | None:
        for index, reply in enumerate(self._repeatable):
            if self._fits(reply, position, question, tool_call):
                self.repeats[position] = self._repeatable.pop(index)
                return reply
        return None

    def _is_of(self, reply: Reply, tool_call: str) -> bool:
        return reply.shown is not None and self.askers.get(reply.shown.id) == tool_call

    def ask(self, position: int, question: Any, tool_call: str | None = None) -> Reply | None:
        for index, reply in enumerate(self.unused):
            if self._fits(reply, position, question, tool_call):
                self.calls[position] = self.unused.pop(index)
                if tool_call and reply.shown:
                    self.askers[reply.shown.id] = tool_call
                return reply
        return None

    def _fits(self, reply: Reply, position: int, question: Any, tool_call: str | None) -> bool:
        shown = reply.shown
        if shown is None:
            return reply.position == position and question is not ANY_QUESTION
        asker = self.askers.get(shown.id)
        if question is ANY_QUESTION:
            return asker == tool_call and not _is_held(reply)
        return asker in (None, tool_call) and self._matcher.matches(shown, question)

    def replies_of(self, tool_call: str) -> list[Reply]:
        return [r for r in self.replies if self._is_of(r, tool_call) and not _is_held(r)]

    def add(self, position: int, reply: Reply, tool_call: str | None = None) -> None:
        """The call at `position` has got an answer that the task did not have when it started."""
        self.calls[position] = reply
        self.replies.append(reply)
        if tool_call and reply.shown:
            self.askers[reply.shown.id] = tool_call

    def is_for_approval(self, reply: Reply) -> bool:
        return reply.shown is not None and self._matcher.is_approval(reply.shown.value)

    def renumber(self) -> None:
        """Give each record the position that its answer has in the task's new RESUME write."""
        for position, call in enumerate(sorted(self.calls)):
            answer = self.calls[call].tracked
            if answer and answer.record.position != position:
                answer.change(position=position)


def shown_for(record: Answer | PreviousAnswer) -> ShownQuestion | None:
    return ShownQuestion(record.question[0], record.id or "") if record.question else None


def _is_held(reply: Reply) -> bool:
    return reply.tracked is not None and reply.tracked.record.state == "held"


def load_replies(
    task: Task,
    recorded: Iterable[TrackedAnswer],
    resume_values: Sequence[Any],
    other_records: Iterable[Answer],
) -> list[Reply]:
    """A task's answers, oldest first, in whichever form they were stored.

    Args:
        recorded: The answers that have records of their own.
        resume_values: The task's RESUME write. An unwrapped saver stores answers only there.
        other_records: Where else to look for the questions of `resume_values`. A fork of the
            top-level checkpoint has no records, but the subgraph's checkpoint still has copies.
    """
    # Held answers come last. Once a key function makes them match, the newest answer must win.
    recorded = sorted(
        recorded, key=lambda a: (a.record.state == "held", a.record.resume_no, a.record.position)
    )
    replies = [*_inside_later_records(recorded), *map(Reply.of, recorded)]

    # The RESUME write was made when the task paused, so it lacks the paused question's answer.
    paused_at = set(map(id_of, task.stored_questions))
    earlier = (reply for reply in replies if not (reply.tracked and reply.tracked.from_this_run))
    on_record = sum(not (reply.shown and reply.shown.id in paused_at) for reply in earlier)
    if on_record >= len(resume_values):
        return replies  # after a crash, the positions in the RESUME write may even be outdated

    covered = {reply.position for reply in replies}
    sources = _sources_by_position(task, other_records, len(resume_values))
    unrecorded = []
    for position, value in enumerate(resume_values):
        if position not in covered:
            source = sources.get(position)
            shown = shown_for(source[1]) if source else None
            unrecorded.append(Reply(value, position, shown, source=source))
    return [*unrecorded, *replies]


def _inside_later_records(recorded: list[TrackedAnswer]) -> Iterator[Reply]:
    """The answers whose records were overwritten by the answer to the task's next question."""
    records = [answer.record for answer in recorded]
    taken = {record.position for record in records if record.state != "held"}
    inside = {old.position: (record, old) for record in records for old in record.used_before}
    for position, (record, old) in inside.items():
        if position not in taken:
            yield Reply(old.value, position, shown_for(old), source=(record, old))


def _sources_by_position(
    task: Task, records: Iterable[Answer], most_answers: int
) -> dict[int, tuple[Answer, Answer | PreviousAnswer]]:
    """The latest answer on record that each of the task's calls has used."""
    sources: dict[int, tuple[Answer, Answer | PreviousAnswer]] = {}
    for record in sorted(records, key=lambda record: record.resume_no):
        is_unassigned = record.task is None  # the task never started in the run that stored it
        is_own = is_unassigned and task.asked_itself(record.id or "", most_answers)
        if is_own or record.task == task.id:
            sources |= {old.position: (record, old) for old in record.used_before}
            if record.is_delivered and record.was_used:
                sources[record.position] = (record, record)
    return sources
