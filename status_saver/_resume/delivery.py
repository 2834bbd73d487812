"""The one owner of a run's answers: which task gets which, and when their records are stored.

LangGraph never sees the caller's answers. The run hands them out itself, at one of two moments:

1. When a task starts (`start`). If the task's stored question has a new answer under its id, the
   answer is assigned to the task, beside the answers that the task got in earlier runs.
2. When a task calls `interrupt()` and none of its answers fits (`ask`). An answer that may follow
   its question to a new id (`Answer.any_id`) is assigned to the call, if the question matches.

For example, the node `form` in the subgraph `team` has got "Ada" for "Name?", and waits at "City?".
The caller sends `{id: "Rome"}`:

    start(team)             team lists "City?", but the id was not made in its namespace: no answers
    enter_subgraph(step)    the subgraph's writes show that `form` lists the question
    start(form)             the id is form's own, so its answers are "Ada" and "Rome"
    ask(form, 0, "Name?")   returns "Ada"
    ask(form, 1, "City?")   returns "Rome"
    finished(form)          both answers are final

This module does no I/O. It has a mutex, because a run's tasks start and end on many threads.
"""

from __future__ import annotations

import copy
import itertools
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._format.digest import UnserializedValue, same
from .._format.marks import was_made_in
from .._format.pending_writes import NO_WRITES_YET, PendingWrites, id_of
from .._format.records import Answer, Marker, RecordWrite, record_write
from .._format.step import is_asked_in
from .._names import is_question_id, question_id
from .matching import QuestionMatcher, ShownQuestion
from .task_answers import (
    Reply,
    Task,
    TaskAncestry,
    TaskAnswers,
    TrackedAnswer,
    load_replies,
    shown_for,
)

_ANY_TASK = ""  # stands for the top-level task of an answer while that task is not known


class Accepted(NamedTuple):
    """What a run brings to the step that it resumes."""

    answers: Sequence[Answer] = ()
    resent: Mapping[str | None, Any] = {}
    """By question id: answers already on record, which the request has sent again."""
    with_update: bool = False
    """The Command has an `update`, which may make a question needless."""


class ChangedQuestion(NamedTuple):
    shown: ShownQuestion | Interrupt
    asked: Interrupt
    times: int
    """How many answers in a row have found their question changed."""


class Delivery:
    """The answers of one top-level step. Only the step that a run resumes has any."""

    def __init__(
        self,
        matcher: QuestionMatcher,
        step: PendingWrites = NO_WRITES_YET,
        config: RunnableConfig | None = None,
        accepted: Accepted = Accepted(),  # noqa: B008 (it is immutable)
    ) -> None:
        """`step` has the answers of earlier runs, and `config` names its checkpoint."""
        self.is_resumed_step = config is not None
        self.changed: list[ChangedQuestion] = []  # the questions that were asked anew
        self._matcher = matcher
        self._step = step
        self._configs = [config] if config else []
        self._with_update = accepted.with_update
        self._mutex = threading.Lock()

        self._by_id: dict[str | None, TrackedAnswer] = {}
        self._of_task: dict[str, list[TrackedAnswer]] = {}  # to the task's own questions
        # By each task in the answer's ancestry. The values are ordered sets.
        self._under: dict[str, dict[TrackedAnswer, None]] = {}
        self._unsaved: dict[TrackedAnswer, None] = {}
        self._markers: dict[str, Marker] = {}  # to store before a task's new question

        self._running: dict[str, TaskAnswers] = {}
        self._restartable: dict[str, TaskAnswers] = {}  # of tasks that have paused or failed
        self._start_order: dict[str, int] = {}
        self._ran_before: set[str] = set()  # started tasks that an earlier run had started too
        self._load(accepted)

    def _load(self, accepted: Accepted) -> None:
        step = self._step
        for id, record in step.answer_to.items():
            if record.state in ("unseen", "unused"):
                continue
            if not record.question and id in step.questions and id not in step.open:
                # 0.1.0 did not record the question, but the task's INTERRUPT write still has it.
                record = record._replace(question=(step.questions[id].interrupt.value,))
            value = accepted.resent[id] if id in accepted.resent else _copy(record.value)
            self._by_id[id] = TrackedAnswer(record, value, self._unsaved)
        for record in accepted.answers:
            answer = TrackedAnswer(record, record.value, self._unsaved, from_this_run=True)
            answer.is_correction = record.task is not None
            answer.change(value=_copy(record.value))
            self._by_id[record.id] = answer
        for answer in self._by_id.values():
            record = answer.record
            if record.task is not None:
                self._of_task.setdefault(record.task, []).append(answer)
            elif record.root_task and record.id in step.questions:
                answer.ancestry = tuple(step.questions[record.id].listed_by)
            self._under.setdefault(record.root_task or _ANY_TASK, {})[answer] = None

    # Facts

    def has(self, question_id: str) -> bool:
        return question_id in self._by_id

    def concerns(self, ancestry: TaskAncestry) -> bool:
        """Whether the task at `ancestry` could receive an answer, or settle one."""
        return ancestry[0] in self._under or _ANY_TASK in self._under

    def records(self) -> list[Answer]:
        """The latest state of every answer of the step."""
        with self._mutex:
            tracked = {id: answer.record for id, answer in self._by_id.items()}
        return list({**self._step.answer_to, **tracked}.values())

    def records_for(self, task: Task) -> list[Answer]:
        """The answers that a task has had or may get, whatever their state. Newest first."""
        records = (
            record
            for record in self.records()
            if record.task == task.id
            or (
                record.task is None
                and record.any_id
                and record.root_task in (None, task.ancestry[0])
            )
        )
        return sorted(records, key=lambda record: -record.resume_no)

    def note_message(self, records: Iterable[Answer], message_id: str | None) -> None:
        """These answers are about the tool calls of this message."""
        with self._mutex:
            for answer in filter(None, (self._by_id.get(record.id) for record in records)):
                if answer.record.message != message_id:
                    answer.change(message=message_id)

    def has_answers_under(self, task: str) -> bool:
        return any(answer.record.task for answer in self._under.get(task, ()))

    def has_untaken_answer(self, ancestry: TaskAncestry) -> bool:
        """Whether this run has an answer for the task's stored question that no call has taken."""
        near = self._within_reach_of(ancestry[0])
        return any(a.from_this_run and not a.consumed and ancestry[-1] in a.ancestry for a in near)

    def has_lost_an_answer(self, ancestry: TaskAncestry = ()) -> bool:
        """Whether a task under `ancestry` has finished without asking for this run's approval."""
        if self._with_update:
            return False
        answers = self._under.get(ancestry[-1], ()) if ancestry else list(self._by_id.values())
        unused = (a.record for a in answers if a.from_this_run and a.record.state == "unused")
        # A `NodeInterrupt` has no id of this form, and no way to take an answer.
        awaited = (record for record in unused if record.id is None or is_question_id(record.id))
        return any(all(map(self._matcher.is_approval, record.question)) for record in awaited)

    def most_answers(self, task: Task) -> int:
        """An upper bound on the number of answers that a task has received."""
        recorded = self._of_task.get(task.id, ())
        return task.stored_answer_count + sum(1 + len(a.record.previous) for a in recorded)

    @property
    def last_resume(self) -> int:
        """As `PendingWrites.last_resume`, counting this run."""
        delivered = [a.record.resume_no for a in self._by_id.values() if a.record.is_delivered]
        return max([self._step.last_resume, *delivered])

    # Tasks start

    def enter_subgraph(self, step: PendingWrites) -> list[str]:
        """A subgraph continues from `step`. Returns the ids of its questions that have new answers.

        From here on, each of these answers can go only to a task that lists the answer's question,
        or to a task below that one.
        """
        answered = []
        with self._mutex:
            for id, task in step.carried.items():  # an edit has given each task a new id
                answer = self._by_id.get(id)
                if answer and answer.record.task not in (None, task):
                    answer.record = answer.record._replace(task=task)
                    self._of_task.setdefault(task, []).append(answer)
            for id, question in step.questions.items():
                answer = self._by_id.get(id)
                if answer and answer.record.task is None:
                    self._locate(answer, (*answer.ancestry, *question.listed_by))
                    if id in step.open:
                        answered.append(id)
        return answered

    def start(
        self, task: Task, resume_values: Sequence[Any], *, replay: bool
    ) -> TaskAnswers | None:
        """The answers of a task that is about to start. None if its new answer is ambiguous.

        Args:
            resume_values: The answers in the task's RESUME write.
            replay: Deliver recorded answers again. False in time travel, which asks anew.
        """
        with self._mutex:
            if answers := self._restartable.pop(task.id, None):
                for answer in filter(None, (reply.tracked for reply in answers.replies)):
                    answer.restart()
                answers.start_attempt()
            else:
                answers = self._first_start(task, resume_values, replay=replay)
            if answers:
                self._running[task.id] = answers
            return answers

    def _first_start(
        self, task: Task, resume_values: Sequence[Any], *, replay: bool
    ) -> TaskAnswers | None:
        self._start_order[task.id] = len(self._start_order)
        if task.id in task.step.output:
            self._ran_before.add(task.id)

        recorded = list(self._of_task.get(task.id, ())) if replay else []
        count = len(resume_values)
        for answer in sorted(recorded, key=lambda answer: answer.record.position):
            self._locate(answer, task.ancestry, task.copies)
            if answer.record.is_active and answer.record.position == count:
                count += 1  # the RESUME write lacks this answer, as after a failure
                if answer.copies:  # a correction or a crash may have left the copies outdated
                    answer.change()

        # A finished task runs only in a replay. There, a new answer replaces its last answer.
        reopened = task.step.finished(task.id) and count > 0
        if new := self._new_answer(task, reopened=reopened):
            if self._is_ambiguous(new, task, resume_values):
                return None
            position = count - 1 if reopened else count
            self._assign(new, task, position)
            resume_values = resume_values[:position]
            recorded.append(new)
        replies = load_replies(task, recorded, resume_values, self._stored_records(task))
        return TaskAnswers(replies, self._matcher)

    def _new_answer(self, task: Task, *, reopened: bool) -> TrackedAnswer | None:
        """The unassigned answer to a stored question that this very task asked."""
        stored = task.stored_questions
        for id in map(id_of, stored):
            answer = self._by_id.get(id)
            is_unassigned = answer is not None and answer.record.task is None
            if is_unassigned and task.asked_itself(id, self.most_answers(task)):
                return answer
        if stored and reopened and task.pinned:
            return self._follower(task, stored[0].value)
        return None

    def _is_ambiguous(self, new: TrackedAnswer, task: Task, resume_values: Sequence[Any]) -> bool:
        """Whether `new` could equally be a correction, or the answer to the task's next question.

        An unwrapped saver stores "raised on answer 1" and "failed on the way to question 2" alike.
        """
        if not (resume_values and task.step.failed(task.id)):
            return False
        records = self._stored_records(task)
        was_wrapped = any(r.task == task.id or r.id == new.record.id for r in records)
        names_next_question = new.record.id == question_id(task.ns, len(resume_values))
        is_resent = UnserializedValue(new.value).equals(resume_values[-1])
        return not (was_wrapped or names_next_question or is_resent)

    def _stored_records(self, task: Task) -> Iterable[Answer]:
        return itertools.chain(self._step.answers.values(), task.step.answers.values())

    def _assign(self, answer: TrackedAnswer, task: Task, position: int) -> None:
        id = answer.record.id or question_id(task.ns, position)
        self._by_id[id] = self._by_id.pop(answer.record.id)
        answer.change(
            id=id, task=task.id, root_task=task.ancestry[0], position=position, state="live"
        )
        self._of_task.setdefault(task.id, []).append(answer)
        self._locate(answer, task.ancestry, task.copies)

    def _locate(
        self, answer: TrackedAnswer, ancestry: TaskAncestry, copies: Sequence[RunnableConfig] = ()
    ) -> None:
        answer.ancestry = ancestry
        answer.copies = copies
        for task in ancestry:
            self._under.setdefault(task, {})[answer] = None

    # Tasks ask

    def ask(
        self, task: Task, position: int, question: Any, tool_call: str | None = None
    ) -> Reply | None:
        """The reply for one call of `interrupt()`, or None if the task is to pause."""
        with self._mutex:
            answers = self._running.get(task.id)
            if answers is None:
                if task.id in self._start_order:
                    return None  # the task has ended, and a coroutine or thread has outlived it
                answers = self._answers_without_checkpoints(task)
            if reply := answers.ask_again(position, question, tool_call):
                return reply
            reply = answers.ask(position, question, tool_call)
            if reply and reply.tracked and reply.tracked.record.state == "held":
                reply.tracked.release(max(position, task.stored_answer_count))
            if reply is None and (answer := self._follower(task, question)):
                self._assign(answer, task, position)
                if not answer.record.question:
                    as_stored = UnserializedValue(question, self._matcher.reload).as_stored
                    answer.change(question=as_stored)
                reply = Reply.of(answer)
                answers.add(position, reply, tool_call)
            return reply

    def consumed(self, answer: TrackedAnswer) -> None:
        """A call of `interrupt()` is returning the answer."""
        with self._mutex:
            answer.consume()

    def _answers_without_checkpoints(self, task: Task) -> TaskAnswers:
        """In a subgraph without checkpoints we hear of a task only when the task asks."""
        waiting = [answer for answer in self._of_task.get(task.id, ()) if not answer.consumed]
        for answer in waiting:
            self._locate(answer, task.ancestry)
        return TaskAnswers(map(Reply.of, waiting), self._matcher)

    def _follower(self, task: Task, question: Any) -> TrackedAnswer | None:
        """The newest answer that may go to this question, though given under another id or none."""
        near = self._within_reach_of(task.ancestry[0])
        fitting = (a for a in near if _may_follow_to(a, task) and self._is_for(a.record, question))
        return max(fitting, key=lambda answer: answer.record.resume_no, default=None)

    def _is_for(self, record: Answer, question: Any) -> bool:
        shown = shown_for(record)
        if shown is None:
            return True
        if record.by_id and not record.root_task and not self._matcher.is_approval(shown.value):
            return same(shown.value, question)  # nothing else tells the step's tasks apart
        return self._matcher.matches(shown, question)

    def _within_reach_of(self, root_task: str) -> list[TrackedAnswer]:
        return [*self._under.get(root_task, ()), *self._under.get(_ANY_TASK, ())]

    def id_for(self, task: Task, question: Interrupt) -> str:
        """The id for the question at which a task has just paused. No id is ever used twice."""
        with self._mutex:
            most_answers = self.most_answers(task)
            stored = [q for q in task.stored_questions if task.asked_itself(id_of(q), most_answers)]
            old = next((q for q in stored if q.id in task.step.open), None)
            if old and not (old.id in self._by_id and self._by_id[old.id].from_this_run):
                if self._matcher.matches(old, question.value):
                    is_restated = not same(old.value, question.value)
                    if is_restated and self._matcher.is_approval(old.value):
                        self._markers[task.id] = Marker("varies", {old.id: task.id})
                    return old.id
                self._markers[task.id] = Marker("reworded", {old.id: task.id})
                self.changed.append(ChangedQuestion(old, question, times=0))
            used = {q.id for q in stored}
            if any(was_made_in(task.ns, id) for id in used):
                used.add(question.id)  # LangGraph's id was shown before the value first changed
            if not is_asked_in(task.ns, question.id, most_answers):
                used.add(question.id)  # parallel tool calls have pushed LangGraph's numbering on

            def is_used(id: str) -> bool:
                return id in used or id in self._by_id or id in self._step.used_ids

            return self._matcher.id_for(question, task.ns, is_used)

    # Tasks end

    def finished(self, ancestry: TaskAncestry) -> None:
        with self._mutex:
            self._running.pop(ancestry[-1], None)
            under = self._under.get(ancestry[-1], ())
            for answer in under:
                answer.expire()
            if len(ancestry) > 1:  # the output of a top-level task is proof enough
                for answer in (*self._depended_on_by(ancestry), *under):
                    answer.settle()

    def paused(self, ancestry: TaskAncestry, asked: Sequence[Interrupt]) -> None:
        """`asked` has the questions that the task lists now."""
        with self._mutex:
            for answer in self._passed_over(ancestry, asked):
                self._hold(answer, asked)
            self._end_unfinished(ancestry)
            if len(ancestry) > 1:  # the RESUME write of a top-level task is proof enough
                for answer in self._of_task.get(ancestry[-1], ()):
                    answer.settle()

    def failed(self, ancestry: TaskAncestry) -> None:
        with self._mutex:
            self._end_unfinished(ancestry)
            for answer in self._of_task.get(ancestry[-1], ()):
                answer.failed_at = len(self._start_order)
            for answer in self._under.get(ancestry[-1], ()):  # a task below may have been cut off
                answer.miss()

    def work_is_done(self, ancestry: TaskAncestry) -> None:
        """The task at `ancestry` has a result, so the answers behind that result are final."""
        with self._mutex:
            for answer in self._depended_on_by(ancestry):
                answer.settle()

    def settle(self, answers: Iterable[TrackedAnswer]) -> None:
        with self._mutex:
            for answer in answers:
                answer.settle()

    def _passed_over(
        self, ancestry: TaskAncestry, asked: Sequence[Interrupt]
    ) -> Iterator[TrackedAnswer]:
        """The answers whose questions a task has not asked on its way to `asked`."""
        if answers := self._running.get(ancestry[-1]):
            answers.renumber()
            approvals = filter(answers.is_for_approval, answers.unused)
            yield from (reply.tracked for reply in approvals if reply.tracked)
        if len(ancestry) == 1:
            ids = set(map(id_of, asked))
            for answer in self._under.get(ancestry[0], ()):
                record = answer.record
                if record.task is None and record.any_id and record.id not in ids:
                    yield answer

    def _hold(self, answer: TrackedAnswer, asked: Sequence[Interrupt]) -> None:
        answer.hold(is_correctable=answer.record.id in self._step.correctable)
        record = answer.record
        shown = shown_for(record)
        if not (answer.from_this_run and shown and asked):
            return
        # Count the task's answers that were passed over, back to the last one that a node took.
        siblings = (a.record for a in self._within_reach_of(record.root_task or _ANY_TASK))
        own = [other for other in siblings if other.task == record.task]
        last_taken = max((other.last_use for other in own), default=0)
        missed = {r.resume_no for r in own if r.state == "held" and r.resume_no > last_taken}
        self.changed.append(ChangedQuestion(shown, asked[0], times=len(missed)))

    def _end_unfinished(self, ancestry: TaskAncestry) -> None:
        if answers := self._running.pop(ancestry[-1], None):
            self._restartable[ancestry[-1]] = answers
        for answer in self._of_task.get(ancestry[-1], ()):
            answer.withdraw()
        if len(ancestry) == 1:  # the task that an answer is for may never have started
            for answer in self._within_reach_of(ancestry[0]):
                if answer.record.task is None or answer.is_correction:
                    answer.withdraw()

    def _depended_on_by(self, ancestry: TaskAncestry) -> Iterator[TrackedAnswer]:
        for task in ancestry:
            yield from self._of_task.get(task, ())
        # A caller may have caught the failure of the task that got an answer, and run a fallback.
        for answer in self._under.get(ancestry[0], ()) if ancestry else ():
            if self._follows_failure(ancestry, answer):
                yield answer

    def _follows_failure(self, ancestry: TaskAncestry, answer: TrackedAnswer) -> bool:
        """Whether the task at `ancestry` may exist only because the answer's task has failed.

        What counts is the task at which the two ancestries part. A sibling in the same step, or a
        parallel `@task` that an earlier run had called, would have run in any case.
        """
        branch = next((task for task in ancestry if task not in answer.ancestry), None)
        if answer.failed_at is None or branch is None or branch in self._ran_before:
            return False
        return self._start_order.get(branch, -1) >= answer.failed_at

    # The step or the run ends

    def step_ended(self) -> None:
        with self._mutex:
            for answer in self._by_id.values():
                if answer.record.question:
                    answer.expire()

    def reached_breakpoint(self) -> None:
        """An answer that has no task must not wait at the breakpoint for some later question."""
        with self._mutex:
            for answer in self._by_id.values():
                if answer.record.task is None:
                    answer.withdraw()

    def run_failed(self) -> list[TrackedAnswer]:
        """Mark, and return, the stored answers whose tasks were cancelled before the question."""
        with self._mutex:
            return [
                answer for answer in self._by_id.values() if answer.was_written and answer.miss()
            ]

    # Storing records

    def unsaved(self, ancestry: TaskAncestry = ()) -> list[TrackedAnswer]:
        """The answers to store before a write at `ancestry`. By default, all that have changed."""
        if not self._unsaved:
            return []  # the usual case; a thousand threads should not queue for the mutex
        with self._mutex:
            return [
                answer
                for answer in self._unsaved
                if answer.record.task is None
                or answer.failed_at is not None
                or all(a == b for a, b in zip(answer.ancestry, ancestry, strict=False))
            ]

    def markers_before(self, ancestry: TaskAncestry) -> list[RecordWrite]:
        """What must precede the write of the task at `ancestry`, besides its answers."""
        marker = self._markers.pop(ancestry[-1], None) if ancestry else None
        return [record_write(config, marker) for config in self._configs] if marker else []

    def writes_for(self, answers: Collection[TrackedAnswer]) -> Iterator[list[RecordWrite]]:
        """The writes that store `answers`. Make them all before asking for more.

        Two graphs may store the same answer at once, and the older state may arrive last. So
        whoever finds that an answer has changed during its write stores the answer again.
        """
        while records := {answer: answer.record for answer in answers if answer in self._unsaved}:
            for answer in records:
                answer.was_written = True
            yield [
                record_write(config, record)
                for answer, record in records.items()
                for config in (*self._configs, *answer.copies)
            ]
            with self._mutex:
                for answer, record in records.items():
                    self._unsaved[answer] = None
                    if answer.record is record:
                        del self._unsaved[answer]


def _may_follow_to(answer: TrackedAnswer, task: Task) -> bool:
    record = answer.record
    if record.task is not None or not (record.any_id and task.takes_any_id):
        return False
    if not set(answer.ancestry) <= set(task.ancestry):
        return False
    # A task that has a stored question kept its id, so an answer for another id is not its own.
    kept_its_id = task.id in task.step.asked and not task.pinned
    return not (kept_its_id and record.id and record.state != "held")


def _copy(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # whether the value can be stored is for the serializer to say
        return value
