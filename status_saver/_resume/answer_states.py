"""The state of each answer during a run, and which records still have to be stored.

An answer's record is stored before its task starts, because `interrupt()` cannot await a write in
an async run. So the record starts as "live", and what the task then does decides the final state:

    From     When                                                    To
    live     stored work depends on the answer (`work_stored`)       settled
    live     the task fails or pauses before the question            unseen; the question is open
    live     the task finishes without asking                        unused
    live,
    settled  the task pauses without asking the matching question    held
    held     the task asks the matching question after all           live, or settled if it was
    unseen   a retry starts the task again in the same run           live
    live,
    settled  the task asks again under the same id (before 1.2.20)   spent

For example, a node in a subgraph gets the answer "yes", calls the `@task` `pay`, and then raises.
When `pay` finishes, the answer becomes "settled". That record is stored before the result of `pay`,
so there is no moment at which the payment is on record and "no" could still replace the "yes".
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt

from .._store.pending_writes import PendingWrites, id_of
from .._store.records import Answer
from .task_answers import Reply, TaskAncestry, TaskAnswers, TrackedAnswer

_ANY_TASK = ""  # stands for the top-level task of an answer while that task is not known


class AnswerStates:
    """The answers of the step that a run resumes. Not thread-safe: `RunAnswers` has the mutex."""

    def __init__(
        self,
        step: PendingWrites,
        accepted: Iterable[Answer] = (),
        resent: Mapping[str | None, Any] | None = None,
    ) -> None:
        """`step` has the answers of earlier runs. For the other arguments see `Accepted`."""
        self.step = step
        self.by_id: dict[str | None, TrackedAnswer] = {}
        self.unsaved: dict[TrackedAnswer, None] = {}  # an ordered set
        self._of_task: dict[str, list[TrackedAnswer]] = {}
        self._under: dict[str, list[TrackedAnswer]] = {}  # by each task in the answer's ancestry
        self._start_order: dict[str, int] = {}
        self._ran_before: set[str] = set()  # started tasks that an earlier run had started too

        for id, record in step.answer_to.items():
            if record.state not in ("unseen", "unused"):
                self.by_id[id] = self._from_earlier_run(record, resent or {})
        for record in accepted:
            answer = TrackedAnswer(
                record._replace(value=_copy(record.value)),
                record.value,
                from_this_run=True,
                is_correction=record.task is not None,
            )
            self.by_id[record.id] = answer
            self.unsaved[answer] = None
        for answer in self.by_id.values():
            self._index(answer)

    # Finding answers

    def of_task(self, task: str) -> list[TrackedAnswer]:
        """The answers to the task's own questions."""
        return self._of_task.get(task, [])

    def within_reach_of(self, root_task: str) -> list[TrackedAnswer]:
        """The answers that a top-level task, or any task below it, might receive."""
        return self._under.get(root_task, []) + self._under.get(_ANY_TASK, [])

    def concerns(self, ancestry: TaskAncestry) -> bool:
        return ancestry[0] in self._under or _ANY_TASK in self._under

    def has_answers_under(self, task: str) -> bool:
        return any(answer.record.task for answer in self._under.get(task, ()))

    def has_started(self, task: str) -> bool:
        return task in self._start_order

    def asked_again(self, questions: Iterable[Interrupt]) -> list[TrackedAnswer]:
        """The delivered answers whose ids these new questions reuse (before 1.2.20)."""
        answers = filter(None, (self.by_id.get(id_of(question)) for question in questions))
        return [a for a in answers if a.record.is_delivered and a.record.is_active]

    def not_consumed(self) -> list[str]:
        """The ids of the questions whose answers this run brought, and no node has received."""
        answers = (a for a in self.by_id.values() if a.from_this_run and not a.consumed)
        return [answer.record.id for answer in answers if answer.record.id]

    def never_consumed(self, ancestry: TaskAncestry) -> list[TrackedAnswer]:
        """This run's answers under `ancestry` whose tasks have finished without them."""
        answers = self._under.get(ancestry[-1], ()) if ancestry else list(self.by_id.values())
        return [a for a in answers if a.from_this_run and a.record.state == "unused"]

    @property
    def last_resume(self) -> int:
        """As `PendingWrites.last_resume`, counting this run."""
        delivered = [a.record.resume_no for a in self.by_id.values() if a.record.is_delivered]
        return max([self.step.last_resume, *delivered])

    # Giving answers to tasks

    def assign(self, answer: TrackedAnswer, task: str, **fields: Any) -> None:
        """The answer belongs to `task` from now on. `fields` are further changes to its record."""
        if answer.record.id is None:
            self.by_id[fields["id"]] = self.by_id.pop(None)
        self.change(answer, task=task, **fields)
        self._of_task.setdefault(task, []).append(answer)

    def follow_edit(self, answer: TrackedAnswer, task: str) -> None:
        """An edit of a subgraph has given the answer's task a new id."""
        answer.record = answer.record._replace(task=task)
        self._of_task.setdefault(task, []).append(answer)

    def locate(
        self, answer: TrackedAnswer, ancestry: TaskAncestry, copies: Sequence[RunnableConfig] = ()
    ) -> None:
        answer.ancestry = ancestry
        answer.copies = copies
        for task in ancestry:
            under = self._under.setdefault(task, [])
            if answer not in under:
                under.append(answer)

    def merge(self, old: TrackedAnswer, new: TrackedAnswer, task: str) -> None:
        """Store a task's new answer in the record of its previous one, which is kept as history."""
        new.record = new.record.replacing(old.record, "used")
        self.unsaved.pop(old, None)
        self._of_task[task].remove(old)
        self._under[task].remove(old)
        del self.by_id[old.record.id]

    def change(self, answer: TrackedAnswer, **fields: Any) -> None:
        answer.record = answer.record._replace(**fields)
        self.unsaved[answer] = None

    # What tasks do

    def started(self, task: str, *, ran_before: bool) -> None:
        self._start_order[task] = len(self._start_order)
        if ran_before:
            self._ran_before.add(task)

    def restarted(self, answers: TaskAnswers) -> None:
        """A retry of its caller starts a task for the second time in this run."""
        for answer in answers.tracked:
            answer.failed_at = None
            if answer.record.state == "unseen":
                self.change(answer, state="live")

    def consumed(self, answer: TrackedAnswer) -> None:
        answer.consumed = True
        if answer.record.missed:
            self.change(answer, missed=False)

    def asked_after_all(self, answer: TrackedAnswer, position: int) -> None:
        """A task asks the question of a "held" answer."""
        is_final = answer.record.was_taken and not answer.record.was_correctable
        self.change(answer, state="settled" if is_final else "live", position=position)

    def work_stored(self, ancestry: TaskAncestry) -> None:
        """The task at `ancestry` stores a result. Settle the answers that the result depends on."""
        for task in ancestry:
            for answer in self.of_task(task):
                self._settle(answer)
        # A caller may have caught the failure of the task that got an answer, and run a fallback.
        for answer in self._under.get(ancestry[0], ()) if ancestry else ():
            if self._follows_failure(ancestry, answer):
                self._settle(answer)

    def finished(self, ancestry: TaskAncestry) -> None:
        under = self._under.get(ancestry[-1], ())
        for answer in under:
            self._mark_unused(answer)
        if len(ancestry) > 1:  # the output of a top-level task is proof enough
            self.work_stored(ancestry)
            for answer in under:
                self._settle(answer)

    def paused(self, ancestry: TaskAncestry, answers: TaskAnswers | None) -> None:
        if answers and answers.by_value:
            self._renumber(answers.calls)
            for reply in answers.unused:
                if reply.tracked:
                    self._hold(reply.tracked)
        self._withdraw_unconsumed(ancestry)
        if len(ancestry) > 1:  # the RESUME write of a top-level task is proof enough
            for answer in self.of_task(ancestry[-1]):
                self._settle(answer)

    def hold_unassigned(self, root_task: str, asked: Collection[str]) -> None:
        """A top-level task has paused at other questions than those that these answers follow."""
        for answer in self._under.get(root_task, ()):
            record = answer.record
            if record.task is None and record.any_id and record.id not in asked:
                self._hold(answer)

    def failed(self, ancestry: TaskAncestry) -> None:
        self._withdraw_unconsumed(ancestry)
        for answer in self.of_task(ancestry[-1]):
            answer.failed_at = len(self._start_order)

    def spend(self, answer: TrackedAnswer) -> None:
        """A new question under the answer's id is now stored, and must count as open."""
        self.change(answer, state="spent")

    # What the run does

    def step_ended(self) -> None:
        for answer in self.by_id.values():
            if answer.record.question:
                self._mark_unused(answer)

    def reached_breakpoint(self) -> None:
        """An answer that has no task must not wait at the breakpoint for some later question."""
        for answer in self.by_id.values():
            if answer.record.task is None:
                self._withdraw(answer)

    def run_failed(self) -> list[TrackedAnswer]:
        """Mark, and return, the stored answers whose tasks were cancelled before the question."""
        missed = [
            answer
            for answer in self.by_id.values()
            if answer.from_this_run and answer.was_written
            if answer.record.was_used and not answer.consumed
        ]
        for answer in missed:
            self.change(answer, missed=True)
        return missed

    # What to store

    def must_save_before(self, ancestry: TaskAncestry) -> list[TrackedAnswer]:
        """The changed records that must be stored before any write of the task at `ancestry`."""
        return [
            answer
            for answer in self.unsaved
            if answer.record.task is None
            or answer.failed_at is not None
            or _one_is_above_the_other(answer.ancestry, ancestry)
        ]

    def saved(self, answer: TrackedAnswer, record: Answer) -> None:
        """`record` has been stored. If the answer has changed meanwhile, it is still unsaved."""
        self.unsaved[answer] = None
        if answer.record is record:
            del self.unsaved[answer]

    def _from_earlier_run(self, record: Answer, resent: Mapping[str | None, Any]) -> TrackedAnswer:
        id = record.id
        if not record.question and id in self.step.questions and id not in self.step.open:
            # 0.1.0 did not record the question, but the task's INTERRUPT write still has it.
            record = record._replace(question=(self.step.questions[id].interrupt.value,))
        return TrackedAnswer(record, resent[id] if id in resent else _copy(record.value))

    def _index(self, answer: TrackedAnswer) -> None:
        record = answer.record
        if record.task is not None:
            self._of_task.setdefault(record.task, []).append(answer)
        elif record.root_task and record.id in self.step.questions:
            answer.ancestry = tuple(self.step.questions[record.id].listed_by)
        self._under.setdefault(record.root_task or _ANY_TASK, []).append(answer)

    def _follows_failure(self, ancestry: TaskAncestry, answer: TrackedAnswer) -> bool:
        """Whether the task at `ancestry` may exist only because the answer's task has failed.

        What counts is the task at which the two ancestries part. A sibling in the same step, or a
        parallel `@task` that an earlier run had called, would have run in any case.
        """
        branch = next((task for task in ancestry if task not in answer.ancestry), None)
        if answer.failed_at is None or branch is None or branch in self._ran_before:
            return False
        return self._start_order.get(branch, -1) >= answer.failed_at

    def _renumber(self, calls: Mapping[int, Reply]) -> None:
        """Give each record the position that its answer has in the task's new RESUME write."""
        for position, call in enumerate(sorted(calls)):
            answer = calls[call].tracked
            if answer and answer.record.position != position:
                self.change(answer, position=position)

    def _settle(self, answer: TrackedAnswer) -> None:
        if answer.consumed and answer.record.state == "live":
            self.change(answer, state="settled")

    def _hold(self, answer: TrackedAnswer) -> None:
        record = answer.record
        if record.state != "held":
            was_taken = answer.consumed or not (answer.from_this_run or record.missed)
            was_correctable = record.id in self.step.correctable and not answer.consumed
            self.change(answer, state="held", was_taken=was_taken, was_correctable=was_correctable)

    def _mark_unused(self, answer: TrackedAnswer) -> None:
        record = answer.record
        is_undelivered = answer.from_this_run or (record.task is None and record.is_active)
        if is_undelivered and not answer.consumed and record.state != "unused":
            self.change(answer, state="unused")

    def _withdraw_unconsumed(self, ancestry: TaskAncestry) -> None:
        """The task at `ancestry` has ended without finishing."""
        for answer in self.of_task(ancestry[-1]):
            self._withdraw(answer)
        if len(ancestry) == 1:  # the task that an answer is for may never have started
            for answer in self.within_reach_of(ancestry[0]):
                if answer.record.task is None or answer.is_correction:
                    self._withdraw(answer)

    def _withdraw(self, answer: TrackedAnswer) -> None:
        if answer.consumed or not answer.record.is_active:
            return
        if answer.is_correction:
            # The answer that it replaced is gone, so the question cannot go back to how it was.
            self.change(answer, missed=True)
        elif answer.from_this_run or answer.record.task is None:
            self.change(answer, state="unseen")


def _one_is_above_the_other(first: TaskAncestry, second: TaskAncestry) -> bool:
    return all(a == b for a, b in zip(first, second, strict=False))


def _copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # whether the value can be stored is for the serializer to say
        return value
