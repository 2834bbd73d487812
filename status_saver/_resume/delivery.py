"""Which task, and which of its calls of `interrupt()`, gets which answer.

LangGraph never sees the caller's answers. The run hands them out itself, at one of two moments:

1. When a task starts (`start`). If the task's stored question has a new answer under its id, the
   answer is assigned to the task, after the answers that the task got in earlier runs.
2. When a task calls `interrupt()` and has no answer left (`ask`). An answer that may follow its
   question to a new id (`Answer.any_id`) is assigned to the call, if the question fits.

For example, the node `form` in the subgraph `team` has got "Ada" for "Name?", and waits at "City?".
The caller sends `{id: "Rome"}`:

    start(team)             team lists "City?", but the id was not made in its namespace: no answers
    enter_subgraph(step)    the subgraph's writes show that `form` lists the question
    start(form)             the id is form's own, so its answers are ["Ada", "Rome"]
    ask(form, 0, "Name?")   returns "Ada"
    ask(form, 1, "City?")   returns "Rome"

Had a deploy swapped the two questions, then under `match_questions` each would still get its own
answer, because answers then go by the question's value and not by position.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._names import question_id
from .._store.digest import UnserializedValue
from .._store.keys import KeyedAnswer, keyed_answers
from .._store.marks import was_made_in
from .._store.paused_step import is_asked_in
from .._store.pending_writes import PendingWrites, id_of
from .._store.records import Answer, PreviousAnswer
from .answer_states import AnswerStates
from .matching import QuestionMatcher
from .task_answers import Reply, TaskAncestry, TaskAnswers, TrackedAnswer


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

    def is_asker_of(self, record: Answer, position: int) -> bool:
        if record.task is None:  # the task never started in the run that stored the record
            return self.asked_itself(record.id or "", position)
        return record.task == self.id


class Delivery:
    def __init__(self, states: AnswerStates, matcher: QuestionMatcher) -> None:
        self._states = states
        self._matcher = matcher
        self._running: dict[str, TaskAnswers] = {}
        self._restartable: dict[str, TaskAnswers] = {}  # of tasks that have paused or failed

    def enter_subgraph(self, step: PendingWrites) -> list[str]:
        """A subgraph continues from `step`. Returns the ids of its questions that have new answers.

        From here on, each of these answers can go only to a task that lists the answer's question,
        or to a task below that one.
        """
        states = self._states
        for id, task in step.carried.items():
            answer = states.by_id.get(id)
            if answer and answer.record.task not in (None, task):
                states.follow_edit(answer, task)
        answered = []
        for id, question in step.questions.items():
            answer = states.by_id.get(id)
            if answer and answer.record.task is None:
                states.locate(answer, (*answer.ancestry, *question.listed_by))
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
        if answers := self._restartable.pop(task.id, None):
            self._states.restarted(answers)
            answers.start_attempt()
            self._running[task.id] = answers
            return answers

        self._states.started(task.id, ran_before=task.id in task.step.output)
        recorded = list(self._states.of_task(task.id)) if replay else []
        count = self._count_and_locate(task, recorded, len(resume_values))
        # A finished task runs only in a replay. There, a new answer replaces its last answer.
        reopened = task.step.finished(task.id) and count > 0
        if new := self._new_answer(task, reopened=reopened):
            if self._is_ambiguous(new, task, resume_values):
                return None
            position = count - 1 if reopened else count
            self._assign(new, task, position)
            resume_values = resume_values[:position]
            recorded = self._add_new(new, recorded, task)
        self._running[task.id] = self._arrange(task, resume_values, recorded)
        return self._running[task.id]

    def ask(self, task: Task, position: int, question: Any) -> Reply | None:
        """The reply for one call of `interrupt()`, or None if the task is to pause."""
        answers = self._running.get(task.id)
        if answers:
            reply = answers.ask(position, question)
            if reply and reply.tracked and reply.tracked.record.state == "held":
                self._states.asked_after_all(reply.tracked, max(position, task.stored_answer_count))
        elif self._states.has_started(task.id):
            return None  # the task has ended, and this is a coroutine or thread that outlived it
        else:
            reply = self._ask_without_checkpoints(task, position, question)
        return reply or self._ask_for_any_id(task, position, question, answers)

    def finished(self, ancestry: TaskAncestry) -> None:
        self._running.pop(ancestry[-1], None)
        self._states.finished(ancestry)

    def paused(self, ancestry: TaskAncestry, asked: Collection[str] = ()) -> None:
        """`asked` has the ids of the questions that the task lists now."""
        if self._matcher.is_on and len(ancestry) == 1:
            self._states.hold_unassigned(ancestry[0], asked)
        self._states.paused(ancestry, self._end_unfinished(ancestry[-1]))

    def failed(self, ancestry: TaskAncestry) -> None:
        self._end_unfinished(ancestry[-1])
        self._states.failed(ancestry)

    def id_for(self, task: Task, question: Interrupt) -> tuple[str, Interrupt | None]:
        """The id for the question at which a task has paused, and the open question it replaces."""
        states = self._states
        most_answers = self.most_answers(task)
        stored = [q for q in task.stored_questions if task.asked_itself(id_of(q), most_answers)]
        old = next((q for q in stored if q.id in task.step.open), None)
        if old and old.id in states.by_id and states.by_id[old.id].from_this_run:
            old = None  # it has just been answered
        if old and self._matcher.matches(old, question.value):
            return old.id, None
        used = {q.id for q in stored}
        if any(was_made_in(task.ns, id) for id in used):
            used.add(question.id)  # LangGraph's id was shown before the value first changed

        def is_used(id: str) -> bool:
            return id in used or id in states.by_id or id in states.step.used_ids

        return self._matcher.id_for(question, task.ns, is_used), old

    def most_answers(self, task: Task) -> int:
        """An upper bound on the number of answers that a task has received."""
        recorded = self._states.of_task(task.id)
        return task.stored_answer_count + sum(1 + len(a.record.previous) for a in recorded)

    def passed_over(self, task: Task) -> Interrupt | None:
        """A question that this run has answered, and that the task did not ask again."""
        answers = self._running.get(task.id)
        unused = answers.unused if answers else ()
        return next((r.shown for r in unused if r.tracked and r.tracked.from_this_run), None)

    def find_answer(
        self, thread_id: str, task: Task, position: int, reply: Reply
    ) -> KeyedAnswer | None:
        """The answer on record behind the reply that the call at `position` has got."""
        if reply.tracked:
            *_, own = keyed_answers(thread_id, reply.tracked.record)
            return own
        records = [tracked.record for tracked in self._states.of_task(task.id)]
        # A run does not track the answers that a task is past, unless the task has a new one.
        stored = (*self._states.step.answers.values(), *task.step.answers.values())
        records += [record for record in stored if task.is_asker_of(record, position)]
        on_record = [keyed for record in records for keyed in keyed_answers(thread_id, record)]
        if reply.merged:
            found = [keyed for keyed in on_record if keyed.answer is reply.merged]
        else:  # the reply comes from the task's RESUME write
            found = [k for k in on_record if k.outcome == "used" and k.answer.position == position]
        return max(found, key=lambda keyed: keyed.answer.resume_no, default=None)

    # Starting a task

    def _count_and_locate(self, task: Task, recorded: list[TrackedAnswer], count: int) -> int:
        """Add to `count` the recorded answers that the RESUME write lacks, as after a failure."""
        for answer in sorted(recorded, key=lambda answer: answer.record.position):
            self._states.locate(answer, task.ancestry, task.copies)
            if answer.record.is_active and answer.record.position == count:
                count += 1
                if answer.copies:  # a correction or a crash may have left the copies outdated
                    self._states.change(answer)
        return count

    def _new_answer(self, task: Task, *, reopened: bool) -> TrackedAnswer | None:
        """The unassigned answer to a stored question that this very task asked."""
        stored = task.stored_questions
        for id in map(id_of, stored):
            answer = self._states.by_id.get(id)
            is_unassigned = answer is not None and answer.record.task is None
            if is_unassigned and task.asked_itself(id, self.most_answers(task)):
                return answer
        if stored and reopened and task.pinned:
            return self._any_id_answer(task, stored[0].value)
        return None

    def _is_ambiguous(self, new: TrackedAnswer, task: Task, resume_values: Sequence[Any]) -> bool:
        """Whether `new` could equally be a correction, or the answer to the task's next question.

        An unwrapped saver stores "raised on answer 1" and "failed on the way to question 2" alike.
        """
        if not (resume_values and task.step.failed(task.id)):
            return False
        records = (*self._states.step.answers.values(), *task.step.answers.values())
        was_wrapped = any(r.task == task.id or r.id == new.record.id for r in records)
        names_next_question = new.record.id == question_id(task.ns, len(resume_values))
        is_resent = UnserializedValue(new.value).equals(resume_values[-1])
        return not (was_wrapped or names_next_question or is_resent)

    def _add_new(
        self, new: TrackedAnswer, recorded: list[TrackedAnswer], task: Task
    ) -> list[TrackedAnswer]:
        """Where possible, a new answer overwrites the record of the task's previous answer.

        Otherwise a task that asks in a loop would load one more pending write on every turn.
        """
        is_past = self._states.step.top_level_task_is_past
        last = next((a for a in recorded if is_past(a.record) and a.record.is_delivered), None)
        if last is None or new.record.previous or not new.from_this_run:
            return [*recorded, new]
        if self._shown(new.record, task) or self._shown(last.record, task):
            return [*recorded, new]  # answers that go by value each need a state of their own
        self._states.merge(last, new, task.id)
        return [*(answer for answer in recorded if answer is not last), new]

    def _arrange(
        self, task: Task, resume_values: Sequence[Any], recorded: list[TrackedAnswer]
    ) -> TaskAnswers:
        """Combine a task's RESUME write with its records, which may cover the same answers."""
        recorded = sorted(recorded, key=lambda a: (a.record.resume_no, a.record.position))
        by_position: dict[int, Reply] = dict(enumerate(map(Reply, resume_values)))
        by_value: list[Reply] = []
        if self._matcher.is_on or task.step.carried:
            by_position, by_value = self._split_by_value(task, by_position, recorded)
        for answer in recorded:
            record = answer.record
            is_missing = record.is_active and record.position >= len(resume_values)
            if is_missing and not self._shown(record, task):
                by_position[record.position] = Reply(answer.value, answer)
        return TaskAnswers(by_position, by_value, self._matcher)

    def _split_by_value(
        self, task: Task, from_resume: dict[int, Reply], recorded: list[TrackedAnswer]
    ) -> tuple[dict[int, Reply], list[Reply]]:
        """Take the answers whose questions are on record out of the positional answers."""
        by_position = dict(from_resume)
        by_value = []
        still_positional = {}
        for record, reply in _with_merged_answers(recorded):
            if shown := self._shown(record, task):
                by_value.append(reply._replace(shown=shown))
                by_position.pop(record.position, None)
            elif record.position in from_resume:
                still_positional[record.position] = from_resume[record.position]
        if self._matcher.is_on and _count_in_resume_write(by_value, task) >= len(from_resume):
            # Every answer has a record. After a crash, the positions in RESUME may be outdated.
            by_position = {}
        return by_position | still_positional, by_value

    # A call of `interrupt()`

    def _ask_without_checkpoints(self, task: Task, position: int, question: Any) -> Reply | None:
        """A subgraph without checkpoints has no RESUME writes, so only records have its answers."""
        for answer in self._states.of_task(task.id):
            record = answer.record
            if shown := self._shown(record, task):
                fits = self._matcher.matches(shown, question)
            else:
                fits = record.is_active and record.position == position
            if fits and not answer.consumed:
                self._states.locate(answer, task.ancestry)
                return Reply(answer.value, answer)
        return None

    def _ask_for_any_id(
        self, task: Task, position: int, question: Any, answers: TaskAnswers | None
    ) -> Reply | None:
        answer = self._any_id_answer(task, question)
        if answer is None:
            return None
        self._assign(answer, task, position)
        if not answer.record.question:
            as_stored = UnserializedValue(question, self._matcher.reload).as_stored
            self._states.change(answer, question=as_stored)
        reply = Reply(answer.value, answer, self._shown(answer.record, task))
        if answers:
            answers.add(position, reply)
        return reply

    def _any_id_answer(self, task: Task, question: Any) -> TrackedAnswer | None:
        """An answer that may go to this question, though it was given under another id or none."""
        if not task.takes_any_id:
            return None
        for answer in self._states.within_reach_of(task.ancestry[0]):
            if _may_follow_to(answer, task) and self._fits(answer.record, question):
                return answer
        return None

    def _fits(self, record: Answer, question: Any) -> bool:
        must_match = record.must_match or record.state == "held" or self._matcher.is_on
        if not (must_match and record.question):
            return True
        return self._matcher.matches(_as_question(record), question)

    # Shared

    def _assign(self, answer: TrackedAnswer, task: Task, position: int) -> None:
        self._states.assign(
            answer,
            task.id,
            id=answer.record.id or question_id(task.ns, position),
            root_task=task.ancestry[0],
            position=position,
            state="live",
            must_match=False,
        )
        self._states.locate(answer, task.ancestry, task.copies)

    def _shown(self, record: Answer | PreviousAnswer, task: Task) -> Interrupt | None:
        """The question that an answer was given for, if the answer must go by that value."""
        goes_by_value = self._matcher.is_on or record.id in task.step.carried
        return _as_question(record) if goes_by_value and record.question else None

    def _end_unfinished(self, task: str) -> TaskAnswers | None:
        answers = self._running.pop(task, None)
        if answers:
            self._restartable[task] = answers
        return answers


def _may_follow_to(answer: TrackedAnswer, task: Task) -> bool:
    record = answer.record
    if record.task is not None or not record.any_id:
        return False
    if not set(answer.ancestry) <= set(task.ancestry):
        return False
    # A task that has a stored question kept its id, so an answer for another id is not its own.
    kept_its_id = task.id in task.step.asked and not task.pinned
    return not (kept_its_id and record.id and record.state != "held")


def _with_merged_answers(
    recorded: list[TrackedAnswer],
) -> list[tuple[Answer | PreviousAnswer, Reply]]:
    """A task's answers, preceded by the older ones that survive only inside their records."""
    merged = {old.position: old for answer in recorded for old in answer.record.used_before}
    for answer in recorded:
        if answer.record.state != "held":
            merged.pop(answer.record.position, None)
    return [
        *((old, Reply(old.value, merged=old)) for old in merged.values()),
        *((answer.record, Reply(answer.value, answer)) for answer in recorded),
    ]


def _count_in_resume_write(by_value: list[Reply], task: Task) -> int:
    """How many of these answers can be in the task's RESUME write.

    That write was made when the task paused, so it cannot hold the answer to the paused question.
    """
    paused_at = set(map(id_of, task.stored_questions))
    earlier = [reply for reply in by_value if not (reply.tracked and reply.tracked.from_this_run)]
    return sum(1 for reply in earlier if reply.shown and reply.shown.id not in paused_at)


def _as_question(record: Answer | PreviousAnswer) -> Interrupt:
    return Interrupt(record.question[0], record.id or "")
