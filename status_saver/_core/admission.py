"""What happens to all that a caller can send. The first row of `TABLE` that applies decides.

docs/promises.md has the same rows, and a test keeps the two alike.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from .._langgraph.names import is_question_id
from . import refusals as refuse
from .codec import Answer, Outcome
from .edits import Edit
from .questions import Fit, Standing, Thread, restarts
from .refusals import Refuse
from .request import NO_ID, Request


class Rules(NamedTuple):
    require_ids: bool = False
    match_questions: bool = False
    protect_pauses: bool = False


class Case:
    """A request, and the thread that it finds."""

    def __init__(
        self,
        request: Request,
        thread: Thread,
        rules: Rules,
        *,
        changes: bool = False,
        is_running: bool = False,
        edit: Edit | None = None,
    ) -> None:
        """
        Args:
            changes: The Command's `update` or `goto` would change the thread.
            is_running: A live run has the same answers, so this one did not wait for the lock.
            edit: What the request's update would meet, under `protect_pauses`.
        """
        self.request, self.thread, self.history = request, thread, thread.history
        self.rules, self.changes, self.is_running, self.edit = rules, changes, is_running, edit
        self.fits: dict[str, Fit] = {
            id: thread.fit(id, answer) if id else thread.fit_without_id(answer)
            for id, answer in request.answers.items()
        }
        self._standings = {fit.standing for fit in self.fits.values()}
        if request.kind == "without id":
            self.answer = request.answers[NO_ID]

    @property
    def guards_the_pause(self) -> bool:
        is_fork = self.history.superseded and self.history.head is not None
        return self.rules.protect_pauses and not is_fork

    @property
    def bypassed_ids(self) -> list[str]:
        return [*self.history.bypassed.open, *self.history.bypassed.correctable]

    def has(self, *standings: Standing) -> bool:
        return not self._standings.isdisjoint(standings)

    def could_go_on_with(self, *standings: Standing) -> bool:
        """Whether work is left, or is replayed, that followed on such an answer."""
        thread = self.thread
        found = any(fit.current and fit.standing in standings for fit in self.fits.values())
        return found and not thread.waited and (self.history.superseded or thread.stalled)

    @property
    def sent_again(self) -> bool:
        """Whether it repeats the last answer, which had no id either."""
        return self.thread.repeats_last(self.answer, by_id=False)

    @property
    def failed_beside(self) -> bool:
        """Whether the run that asked the question raised, so that its caller never saw it."""
        listed_by = [task for q in self.thread.asking.values() for task in q.listed_by]
        return any(task not in listed_by for task in self.thread.failed)

    @property
    def edited_away(self) -> Collection[str]:
        before = self.history.before_edit
        return before.open if before else ()

    @property
    def restarts(self) -> bool:
        before = self.history.before_edit
        return before is not None and any(restarts(before, q) for q in before.open.values())

    @property
    def candidates(self) -> list[str]:
        """The questions that an answer could be for, on a thread that lists none as open."""
        return [*self.history.hidden, *(answer.id or "" for answer in self.thread.correctable)]

    def open_ids(self, why: Refuse) -> list[str]:
        """The questions to name in a refusal."""
        if why is refuse.SEVERAL:
            asking = self.thread.asking and {**self.thread.asking, **self.thread.step.correctable}
            return list(asking or self.candidates or self.edited_away)
        return self.thread.listed or self.bypassed_ids


class Go(NamedTuple):
    """Let the run go ahead."""

    does: str
    records: Callable[[Case], dict[str, Answer]] = lambda c: {}  # by the key in `Request.answers`
    warning: str = ""


class Row(NamedTuple):
    when: str
    applies: Callable[[Case], object]
    then: Go | Refuse


def _open(c: Case) -> dict[str, Answer]:
    return {id: fit.record for id, fit in c.fits.items() if fit.record}


def _the_candidate(c: Case) -> dict[str, Answer]:
    record = c.thread.fit(c.candidates[0], c.answer).record
    return {NO_ID: record} if record else {}


def _is_empty_dict(c: Case) -> bool:
    return isinstance(c.answer.value, dict) and not c.answer.value


def _mixes_ids(c: Case) -> bool:
    value = c.answer.value
    return isinstance(value, dict) and any(
        is_question_id(k) and k in value for k in c.thread.asking
    )


def _repeats(c: Case) -> bool:
    corrects = any(c.answer.equals(a.value, a.digest) for a in c.thread.correctable)
    return corrects or c.thread.repeats_last(c.answer)


RUN = Go("It runs")
GO_ON = Go("The run goes on, and no question gets it")
DELIVER = Go("It is delivered", _open)
TO_FIRST = Go("The step's first question gets it", lambda c: {NO_ID: c.thread.for_first_question()})
SENT_AGAIN = GO_ON._replace(warning="the answer, which repeats the last one, reaches no question.")


# The parts of the table.
PROTECTED = "With `protect_pauses`: anything that would go on with a paused step"
WITHOUT_ANSWER = "No answer"
ANY_ANSWER = "Any answer"
BY_ID = "Answers by id"
ASKING = "An answer without an id, while a question is open"
HELD = "An answer without an id, at a breakpoint, an edit or an old checkpoint"
STALLED = "An answer without an id, after a failure or a crash"
NOWHERE = "Any answer that no row above has taken"

# fmt: off
TABLE: dict[str, tuple[Row, ...]] = {
    PROTECTED: (
        Row("`update_state` names a checkpoint that the thread lacks, while a question is listed",
            lambda c: c.bypassed_ids and c.request.kind == "edit", refuse.EDIT_NOWHERE),
        Row("New input, an `update` or a `goto` names such a checkpoint",
            lambda c: c.bypassed_ids and (c.request.edits or not c.request.resumes),
            refuse.INPUT_NOWHERE),
        Row("A deploy renamed or removed a node whose question is listed",
            lambda c: c.request.resumes and c.thread.drops_a_question and not c.has("removed"),
            refuse.ORPHAN),
        Row("A subgraph that has begun has its own copy of an updated value",
            lambda c: c.edit and c.edit.in_subgraph, refuse.IN_SUBGRAPH),
        Row("A pending Send holds an updated value",
            lambda c: c.edit and c.edit.in_send, refuse.IN_SEND),
        Row("A write of the paused step would overwrite the update",
            lambda c: c.edit and c.edit.is_hidden, refuse.HIDDEN),
        Row("`update_state` cannot keep all of the step's work and answers",
            lambda c: c.edit and c.request.kind == "edit" and not c.edit.can_be_carried,
            refuse.CANNOT_CARRY),
    ),
    WITHOUT_ANSWER: (
        Row("`Command(resume=None)`, and nothing else",
            lambda c: c.request.kind == "empty command", refuse.NO_ANSWER),
        Row("With `protect_pauses`: new input while a question is listed, unless it is a fork",
            lambda c: c.request.kind == "new input" and c.guards_the_pause and c.thread.listed,
            refuse.NEW_INPUT),
        Row("New input, `None`, an edit, or a Command with only an `update` or `goto`",
            lambda c: True, RUN),
    ),
    ANY_ANSWER: (
        Row("With `require_ids`: it has no id",
            lambda c: c.rules.require_ids and c.request.kind == "without id", refuse.ID_REQUIRED),
        Row("A live run has the same answer",
            lambda c: c.is_running, refuse.RUNNING),
        Row("A deploy renamed or removed the node that asked",
            lambda c: c.has("removed"), refuse.REMOVED),
        Row("The thread was cancelled while it was open, and no other id is open",
            lambda c: c.has("cancelled") and (c.request.edits or not c.has("open")),
            refuse.CANCELLED),
    ),
    BY_ID: (
        Row("One was answered otherwise, and its task would go on with that",
            lambda c: c.has("in use"), refuse.IN_USE),
        Row("One was answered otherwise, and the Command has an `update` or `goto`",
            lambda c: c.request.edits and c.has("conflict"), refuse.CONFLICT),
        Row("One is open, or its answer can be corrected; the others are logged",
            lambda c: c.has("open"), DELIVER),
        Row("With `match_questions`: one's task finished without taking its answer",
            lambda c: c.rules.match_questions and c.has("unused"), refuse.LOST),
        Row("One was answered otherwise, in a subgraph that a replay would not enter",
            lambda c: c.history.superseded and c.could_go_on_with("conflict"), refuse.REPLAYED),
        Row("One was answered otherwise, and the thread failed or crashed since",
            lambda c: c.could_go_on_with("conflict"), refuse.IN_USE),
        Row("One was answered so before a failure or crash, or is replayed",
            lambda c: c.could_go_on_with("repeat", "passed", "unused"), GO_ON),
    ),
    ASKING: (
        Row("Several are open, in any graph",
            lambda c: len(c.thread.asking) > 1, refuse.SEVERAL),
        Row("The answer is `{}`",
            _is_empty_dict, refuse.EMPTY),
        Row("The answer is a dict that mixes the id with other keys",
            _mixes_ids, refuse.MIXED),
        Row("It repeats the last answer, and the run that asked has failed",
            lambda c: c.has("open") and c.failed_beside and c.sent_again, SENT_AGAIN),
        Row("With `protect_pauses`: one is open, and the answer to another can be corrected",
            lambda c: c.rules.protect_pauses and c.thread.step.correctable, refuse.SEVERAL),
        Row("One is open, and the answer to another can be corrected",
            lambda c: c.has("open") and c.thread.step.correctable,
            Go("The open one gets it, with a warning", _open, "an answer without an id went to "
               "the open question, though another can be corrected. Send answers by id.")),
        Row("One is open, or is asked again by a replay",
            lambda c: c.has("open"), DELIVER),
        Row("It was answered otherwise, in a subgraph that a replay would not enter",
            lambda c: c.has("conflict", "in use") and not c.thread.waited, refuse.REPLAYED),
        Row("It was answered so, in such a subgraph",
            lambda c: not c.thread.waited, GO_ON),
    ),
    HELD: (
        Row("A run was stopped here because a task did not take its answer",
            lambda c: c.thread.step.lost_answer, refuse.LOST),
        Row("It repeats the last answer, and the thread has failed",
            lambda c: c.thread.failed and c.sent_again, SENT_AGAIN),
        Row("Several questions were open before the edit",
            lambda c: len(c.edited_away) > 1, refuse.SEVERAL),
        Row("The edit restarts a task that was past its first question",
            lambda c: c.restarts, refuse.RESTARTED),
        Row("Otherwise",
            lambda c: True, TO_FIRST),
    ),
    STALLED: (
        Row("It repeats the last answer",
            _repeats, GO_ON),
        Row("It could correct several answers, or be for questions that subgraphs hide",
            lambda c: len(c.candidates) > 1, refuse.SEVERAL),
        Row("One answer can be corrected",
            lambda c: c.thread.correctable, Go("It replaces that answer", _the_candidate)),
        Row("Work rests on a different answer",
            lambda c: c.thread.contradicts_last(c.answer), refuse.IN_USE),
        Row("A subgraph that failed hides one question",
            lambda c: c.candidates, Go("It is delivered", _the_candidate)),
        Row("The thread failed before it asked",
            lambda c: c.thread.failed,
            GO_ON._replace(warning="the answer reaches no question, as none was asked.")),
        Row("Otherwise: it may be at a breakpoint that left no record",
            lambda c: True, TO_FIRST),
    ),
    NOWHERE: (
        Row("Its `update` or `goto` changes something, it did not wait, and `require_ids` is off",
            lambda c: c.changes and not (c.thread.waited or c.rules.require_ids),
            Go("That is applied; the answer is logged", warning="the answer reaches no question.")),
        Row("There is no such thread",
            lambda c: c.history.head is None, refuse.NO_THREAD),
        Row("The question was answered otherwise",
            lambda c: c.has("conflict"), refuse.CONFLICT),
        Row("An edit restarts its task, or left two questions that read alike",
            lambda c: c.has("dropped") and c.edited_away, refuse.RESTARTED),
        Row("It was dropped or left unanswered, or was asked while the answer waited",
            lambda c: c.has("dropped", "passed", "unused"), refuse.CHANGED),
        Row("The answer has no id",
            lambda c: c.has("unknown") and c.request.kind == "without id", refuse.NO_QUESTION),
        Row("No such id is open, or was answered lately",
            lambda c: c.has("unknown"), refuse.UNKNOWN_ID),
        Row("It was given this very answer",
            lambda c: True, refuse.REPEAT),
    ),
}
# fmt: on


def decide(c: Case) -> Row:
    for part in (PROTECTED, *_parts(c)) if c.guards_the_pause else _parts(c):
        for row in TABLE[part]:
            if row.applies(c):
                return row
    raise AssertionError("The last row always applies.")


def _parts(c: Case) -> tuple[str, ...]:
    thread = c.thread
    if not c.request.answers:
        return (WITHOUT_ANSWER,)
    if c.request.kind == "by id":
        return ANY_ANSWER, BY_ID, NOWHERE
    if thread.asking:
        return ANY_ANSWER, ASKING, NOWHERE
    if thread.waited or not thread.tasks:
        return ANY_ANSWER, NOWHERE
    return ANY_ANSWER, HELD if thread.held else STALLED


class Admitted(NamedTuple):
    accepted: list[Answer]
    repeated: dict[str | None, Any]  # by id, answers on record that were sent again
    warnings: list[str]


def admit(c: Case, go: Go, *, at: str, by: Any) -> Admitted:
    """The records of the answers that a run takes in, each with what it replaces."""
    step, answers, records = c.thread.step, c.request.answers, go.records(c)
    resume_no = step.next_resume
    accepted = []
    for id, record in records.items():
        answer, earlier = answers[id], step.answer_to.get(record.id)
        new = record._replace(
            value=answer.value,
            digest=answer.digest,
            by_id=bool(id),
            resume_no=resume_no,
            at=at,
            by=by,
            earlier=(),
            was_taken=False,
            missed=False,
        )
        accepted.append(new.after(earlier, _outcome(earlier, record)) if earlier else new)
    repeated = {
        record.id: sent.value
        for record in step.unfinished
        if (sent := answers.get(record.id or NO_ID) or answers.get(NO_ID))
        and sent.equals(record.value, record.digest)
    }
    warnings = [go.warning] if go.warning else []
    warnings += [
        f"the answer to {id} reaches no open question."
        for id in answers
        if id and id not in records
    ]
    return Admitted(accepted, repeated, warnings)


def _outcome(earlier: Answer, record: Answer) -> Outcome:
    if record is earlier or (earlier.was_taken and not earlier.taken):
        return "replaced"
    return "used" if earlier.taken else "unused"
