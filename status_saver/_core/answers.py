"""Which question an answer is for, decided before a run starts anything.

An answer is *accepted* for one question, is a *repeat* that lets a stalled run go on without
reaching any question, or is refused. In order of precedence it is for: an open question; a
question that its node raised on; whatever is asked first, after a breakpoint or an edit.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import AmbiguousResumeError, StaleResumeError
from .._langgraph.names import is_question_id
from .codec import Answer
from .history import History, is_map
from .step import Question, Step
from .values import same

Edition = tuple[str, int]

_GO_ON = "graph.invoke(None, config)"
_BY_ID = "Command(resume={id: answer})"
_UNKNOWN_THREAD = "does not exist, so it has no question to answer. Check the thread id."
_FINISHED = "has finished, so it has no question to answer. Give it new input to run it again."
_NOT_OPEN = (
    f"has no open question under the id given: it was answered already, or never asked. Answer "
    f"an open id, or go on without an answer with {_GO_ON}."
)
_CONFLICT = (
    f"took a different answer, and work may rest on it. Go on with that answer with {_GO_ON}, or "
    f"fork from an earlier checkpoint to be asked again."
)
_REPEAT = "is already being run with this answer. There is no need to send it again."
_LATE = (
    "was in use by another run, and the question that this answer was for is no longer open. "
    "Read the state again before you answer."
)
_RESTARTED = (
    f"was edited with update_state, so its task starts again and may not ask what this answer is "
    f"for. Have it ask again with {_GO_ON}."
)
_REPLAYED = (
    f"has moved past this checkpoint, and its subgraph would not ask again. Have it ask with "
    f"{_GO_ON} from the checkpoint before, or resume from the subgraph's own checkpoint."
)


@dataclass(frozen=True, slots=True)
class Situation:
    """What a top-level run knows when it is about to start."""

    thread_id: str
    history: History
    step: Step
    tasks: Collection[str]  # the ids of the step's own tasks, finished ones included
    has_effect: bool = False  # the Command's update or goto changes something
    pinned_inside: bool = False  # the config names a checkpoint of a subgraph
    arrival: Collection[Edition] | None = None  # what was open when the run began to wait
    repeat: bool = False  # it did not wait, because a live run has the same answer


@dataclass(slots=True)
class Plan:
    accepted: list[Answer] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # what goes nowhere, for the log


class _Target(NamedTuple):
    id: str | None
    root_task: str | None = None
    loose: bool = False
    expects: tuple[Any, ...] = ()


def route(resume: Any, situation: Situation) -> Plan:
    """Where the answers in `resume` go. Raises if they are refused."""
    router = _Router(situation)
    if not situation.history.exists:
        return router.nowhere(_UNKNOWN_THREAD, ["the answer"])
    if situation.repeat:
        raise router.stale(_REPEAT)
    return router.by_id(resume) if is_map(resume) else router.without_id(resume)


def no_answer(thread_id: str, step: Step) -> AmbiguousResumeError:
    return AmbiguousResumeError(
        thread_id,
        f"was sent Command(resume=None), which carries no answer. To answer None, send "
        f"Command(resume={{id: None}}); to go on without an answer, call {_GO_ON}.",
        step.open,
    )


def unclear_answer(thread_id: str, step: Step) -> StaleResumeError:
    return StaleResumeError(
        thread_id,
        f"failed with an answer while it was not wrapped, and the store does not show whether this "
        f"one corrects it or is for the next question. Go on with the old answer with {_GO_ON}, or "
        f"fork from an earlier checkpoint to be asked again.",
        step.open,
    )


def is_repeat(resume: Any, history: History, arrival: Collection[Edition]) -> bool:
    """Whether a resume that finds the thread busy brings only answers that were taken already."""
    waiting = {id for id, round in arrival if not _answered_since(history, id, round)}
    if not is_map(resume):
        return not waiting and any(taken.repeats(resume) for taken in history.last)
    return all(
        id not in waiting and (taken := history.find(id)) and taken.repeats(value)
        for id, value in resume.items()
    )


def _answered_since(history: History, id: str, round: int) -> bool:
    if answer := history.step.answers.get(id):
        return answer.state != "unseen" and answer.resume_no > round
    return history.find(id) is not None  # the thread has moved on


class _Router:
    def __init__(self, situation: Situation) -> None:
        self.at = situation
        self.step = step = situation.step
        self.history = situation.history
        self.waited = situation.arrival is not None
        self.round = 1 + max((a.resume_no for a in step.answers.values()), default=0)
        self.open = step.open_among(situation.tasks)
        self.failed = [task for task in step.errors if step.failed(task) and task in self.at.tasks]
        self.in_progress = [
            a
            for a in step.answers.values()
            if a.stands and (a.id or a.task) and not step.over(a.root_task)
            if not step.is_past(a)
        ]

    def by_id(self, answers: dict[str, Any]) -> Plan:
        plan = Plan()
        repeated = contradicted = False
        for id, value in answers.items():
            if target := self._target_of(id):
                plan.accepted.append(self._accept(target, value, by_id=True))
                continue
            record = next((a for a in self.in_progress if a.id == id), None)
            if record and not same(value, record.value) and not self.waited:
                if self._correctable(record):
                    plan.accepted.append(
                        record._replace(value=value, resume_no=self.round, by_id=True)
                    )
                    continue
                if record.root_task in self.failed or not self.step.waiting(record.root_task):
                    raise self.stale(_CONFLICT)  # else the task would go on with the other answer
            taken = self.history.find(id)
            contradicted |= taken is not None and taken.contradicts(value)
            repeated |= taken is not None or self.history.forgotten
            plan.dropped.append(f"the answer to {id}")

        if plan.accepted:
            return plan
        if self.history.dropped and not self.history.dropped.open.keys().isdisjoint(answers):
            return self.nowhere(_RESTARTED, plan.dropped)
        if self.history.superseded and repeated and not self.waited:
            if contradicted:
                raise self.stale(_REPLAYED)
            return plan
        if self._stalled() and not self.waited:
            if contradicted:
                raise self.stale(_CONFLICT)
            if repeated:
                return plan
        return self.nowhere(_NOT_OPEN if self.at.tasks else _FINISHED, plan.dropped)

    def without_id(self, value: Any) -> Plan:
        questions = self.open or self._reopened()
        self._check_clear(value, questions)
        if questions:
            ((id, question),) = questions.items()
            if self.waited and set(self.at.arrival or ()) != {self.step.version(id)}:
                raise self.stale(_LATE)
            if self._sent_again(value) and set(self.failed).difference(question.listed_by):
                # The run that asked this question raised, so its caller never saw it.
                return Plan(dropped=["the answer, which repeats the last one,"])
            if id not in self.open and not self._asks_again(id):
                if (taken := self.history.find(id)) and taken.contradicts(value):
                    raise self.stale(_REPLAYED)
                return Plan()
            return self._only(self._target(id, question), value)
        if self.waited or not self.at.tasks:
            return self.nowhere(_FINISHED, ["the answer"])
        if self._is_held():
            return self._after_hold(value)
        return self._after_stall(value)

    def _check_clear(self, value: Any, questions: dict[str, Question]) -> None:
        if len(questions) > 1:
            raise self.ambiguous(questions)
        if not (questions and isinstance(value, dict)):
            return
        if not value:
            problem = (
                "was sent Command(resume={}), which could be an empty answer or no answers at "
                "all. To answer with an empty dict, send Command(resume={id: {}})."
            )
        elif any(id in value for id in questions if is_question_id(id)):
            problem = f"was sent a dict that mixes a question's id with other keys. Send {_BY_ID}."
        else:
            return
        raise AmbiguousResumeError(self.at.thread_id, problem, questions)

    def _after_hold(self, value: Any) -> Plan:
        """No question is stored, because the thread was stopped or edited on purpose."""
        if self.failed and self._sent_again(value):
            return Plan(dropped=["the answer, which repeats the last one,"])
        if dropped := self.history.dropped:
            if len(dropped.open) > 1:
                raise self.ambiguous(dropped.open)
            if _restarts(dropped, *dropped.open.values()):
                raise self.stale(_RESTARTED)
        return self._only(_Target(None, loose=True), value)

    def _after_stall(self, value: Any) -> Plan:
        """No question is listed, because the last run failed or died."""
        last = self.history.last
        correctable = [a for a in self.in_progress if self._correctable(a)]
        if any(t.repeats(value) for t in last) or any(same(value, a.value) for a in correctable):
            return Plan()
        hidden = self.history.hidden
        if len(correctable) + len(hidden) > 1:
            raise self.ambiguous([*hidden, *(a.id for a in correctable if a.id)])
        if correctable:
            return Plan([correctable[0]._replace(value=value, resume_no=self.round, by_id=False)])
        # Only a thread written wrapped tells a crash from a breakpoint.
        if any(t.contradicts(value) and (self.failed or t.round) for t in last):
            raise self.stale(_CONFLICT)
        if hidden:
            return self._only(_Target(next(iter(hidden))), value)
        if self.failed:
            return Plan(dropped=["the answer, for which no question was asked,"])
        return self._only(_Target(None, loose=True), value)

    def _target_of(self, id: str) -> _Target | None:
        """The question that `id` names, if it can take an answer."""
        if self.waited:
            edition = self.step.version(id)
            if id not in self.open or (edition[1] and edition not in (self.at.arrival or ())):
                return None
        if question := self.open.get(id):
            return self._target(id, question, by_id=True)
        if id in self.history.hidden:
            return _Target(id)
        if self.history.superseded and id in self.step.questions and self._asks_again(id):
            return self._target(id, self.step.questions[id], by_id=True)
        if (dropped := self.history.dropped) and (question := dropped.open.get(id)):
            # The task will ask under a new id, so only its words can identify the question.
            asked = question.interrupt.value
            twins = sum(same(asked, q.interrupt.value) for q in dropped.questions.values())
            if twins == 1 and not _restarts(dropped, question) and not self.history.find(id):
                return _Target(id, loose=True, expects=(asked,))
        return None

    def _target(self, id: str, question: Question, *, by_id: bool = False) -> _Target:
        holder = next((task for task in question.listed_by if task in self.at.tasks), None)
        # After a fork or an edit of a subgraph, or in one without checkpoints, the question comes
        # under a new id. That is safe to follow if the holder has no other.
        if holder:
            loose = all(other.id == id for other in self.step.pending.get(holder, ()))
        else:
            # Its task is gone (`goto` replaced it, or the checkpoint was migrated), unless it is a
            # `@task` or an error handler under one that has begun.
            begun = (task for task in self.step.output if task in self.at.tasks)
            loose = all(self.step.finished(task) for task in begun) and not self.step.handled
        return _Target(id, holder, loose, (question.interrupt.value,) if by_id and loose else ())

    def _accept(self, target: _Target, value: Any, *, by_id: bool) -> Answer:
        taken = sum(a.taken for a in self.step.answers.values())
        return Answer(
            key=target.id or f"any-{taken}",
            value=value,
            by_id=by_id,
            resume_no=self.round,
            id=target.id,
            root_task=target.root_task,
            any_id=target.loose,
            same_words=bool(target.expects),
            question=target.expects,
        )

    def _only(self, target: _Target, value: Any) -> Plan:
        return Plan([self._accept(target, value, by_id=False)])

    def _reopened(self) -> dict[str, Question]:
        """Every task of a checkpoint that the thread has moved past runs again."""
        return self.step.questions if self.history.superseded and not self.waited else {}

    def _asks_again(self, id: str) -> bool:
        """Whether a replay asks an answered question again. A finished subgraph does not."""
        holders = self.step.questions[id].listed_by
        record = self.step.answers.get(id)
        if record and record.taken:
            return self.at.pinned_inside or record.task in holders
        return self.at.pinned_inside or any(task in self.step.given for task in holders)

    def _correctable(self, answer: Answer) -> bool:
        if not self.step.can_correct(answer):
            return False
        return not self.history.superseded

    def _sent_again(self, value: Any) -> bool:
        return any(not taken.by_id and taken.repeats(value) for taken in self.history.last)

    def _at_breakpoint(self) -> bool:
        return self.step.breakpoint == self.step.last_resume

    def _is_held(self) -> bool:
        if self._at_breakpoint() or self.history.superseded or self.at.pinned_inside:
            return True
        offered = any(a.id is None for a in self.step.answers.values())
        return (self.history.edited or offered) and not self.in_progress

    def _stalled(self) -> bool:
        """Whether work is left that waits neither for an answer nor at a breakpoint."""
        if self.failed:
            return True
        if not self.at.tasks or self._at_breakpoint():
            return False
        if self.history.edited and not self.in_progress:
            return False
        idle = (t for t in self.at.tasks if not self.step.over(t) and not self.step.waiting(t))
        return not self.open or any(idle) or any(self._correctable(a) for a in self.in_progress)

    def nowhere(self, problem: str, dropped: list[str]) -> Plan:
        if self.waited:
            raise self.stale(_LATE)
        if not self.at.has_effect:
            raise self.stale(problem)
        return Plan(dropped=dropped)

    def stale(self, problem: str) -> StaleResumeError:
        return StaleResumeError(self.at.thread_id, problem, self.open)

    def ambiguous(self, ids: Iterable[str]) -> AmbiguousResumeError:
        # Apps and LangGraph's own tests look for the words of its error for this case.
        return AmbiguousResumeError(
            self.at.thread_id,
            f"was sent an answer without an id. When there are multiple pending interrupts, you "
            f"must specify the interrupt id when resuming. Send {_BY_ID}.",
            ids,
        )


def _restarts(step: Step, question: Question) -> bool:
    """Whether the question's task had earlier questions, which it would now ask first."""
    earlier = [a.root_task for a in step.answers.values() if a.taken]
    return any(task in step.given or task in earlier for task in question.listed_by)
