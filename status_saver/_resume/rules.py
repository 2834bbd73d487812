"""The rule table, which decides what happens to everything that a caller can send.

Three things go into a decision: the request (`request.py`), the state of each question that the
request names (`facts.py`), and the options. `ResumeContext` holds all three. The table has
sections, `_sections_for` picks the ones that apply, and the first rule that matches decides. A rule
either allows the request, or refuses it with a message from `messages.py`.

For example, Ann answers "yes" by id, and the payment is made. Then Bob sends "no" for the same id:

1. The history shows a different answer for that id, so the question's state is "conflict".
2. The sections are ANY_ANSWER, BY_ID and UNPLACED. No rule in the first two matches: the question
   is not open, and the thread has not failed.
3. In UNPLACED, "The question already has a different answer" matches. Bob gets a
   `StaleResumeError` with the reason "conflict", and nothing is stored.

In the rules, `c` is the `ResumeContext`. A *replay* is a run from an old checkpoint. The few
refusals that can show only once the run has started are listed in `messages.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import ResumeError, error_for
from .._format.records import Answer, Outcome
from . import messages as refuse
from .delivery import Accepted
from .facts import ResumeContext
from .messages import Refuse
from .request import NO_ID


class Allow(NamedTuple):
    """The request may go ahead."""

    description: str
    records: Callable[[ResumeContext], dict[str, Answer]] = lambda c: {}
    """Which answers are accepted: a blank record for each, by its key in `Request.answers`."""


@dataclass(frozen=True)
class Rule:
    when: str
    applies: Callable[[ResumeContext], object]
    then: Allow | Refuse


def _for_open_questions(c: ResumeContext) -> dict[str, Answer]:
    return {id: match.record for id, match in c.matches.items() if match.record}


def _for_only_candidate(c: ResumeContext) -> dict[str, Answer]:
    record = c.candidate.record
    return {NO_ID: record} if record else {}


def _for_first_question(c: ResumeContext) -> dict[str, Answer]:
    return {NO_ID: c.thread.record_for_first_question()}


RUN = Allow("Allowed")
CONTINUE = Allow("The run continues, and the answer is not delivered")
DELIVER = Allow("The answer is delivered", _for_open_questions)
DELIVER_TO_FIRST = Allow("The first question that the step asks gets it", _for_first_question)

_NOT_FOR_AN_EARLIER_QUESTION: Rule = Rule(
    "Unless `require_ids=False`: the answer may be meant for an earlier question",
    lambda c: c.may_be_for_earlier_question,
    refuse.MAY_BE_FOR_EARLIER,
)

PROTECTED = "Checked first, unless the request is a fork"
WITHOUT_ANSWER = "A request with no answer"
ANY_ANSWER = "Any answer"
BY_ID = "Answers by id"
WHILE_ASKING = "An answer without an id, while a question is open"
WHILE_STOPPED = "An answer without an id, at a breakpoint, after an edit or at an old checkpoint"
AFTER_FAILURE = "An answer without an id, after a failure or a crash"
UNPLACED = "Any answer that no rule above has decided"
CANCEL = "`cancel` with `ids`"

# fmt: off
TABLE: dict[str, tuple[Rule, ...]] = {
    PROTECTED: (
        Rule("A question is listed, and `update_state` names a checkpoint that does not exist",
             lambda c: c.bypassed_ids and c.request.kind == "edit",
             refuse.EDIT_AT_UNKNOWN_CHECKPOINT),
        Rule("Unless `protect_pauses=False`: a question is listed, and new input, an `update` or a "
             "`goto` names such a checkpoint",
             lambda c: c.options.protect_pauses and c.bypassed_ids
             and (c.request.has_update_or_goto or not c.request.resumes),
             refuse.INPUT_AT_UNKNOWN_CHECKPOINT),
        Rule("Continuing would drop a question, because a deploy renamed or removed its node",
             lambda c: c.request.resumes and c.thread.would_drop_a_question
             and not c.has("removed"),
             refuse.WOULD_DROP_QUESTION),
        Rule("A router would now choose other tasks, and those cannot simply replace the step",
             lambda c: c.conflicts.changes_route,
             refuse.EDIT_CHANGES_ROUTE),
        Rule("The update changes a value of which a started subgraph has its own copy",
             lambda c: c.conflicts.in_subgraph,
             refuse.EDIT_MISSES_SUBGRAPH),
        Rule("The update changes a value that a pending Send holds",
             lambda c: c.conflicts.in_send,
             refuse.EDIT_MISSES_SEND),
        Rule("A finished task of the paused step would overwrite the update",
             lambda c: c.conflicts.is_overwritten,
             refuse.EDIT_IS_OVERWRITTEN),
        Rule("`update_state` cannot keep all of the step's finished work and answers",
             lambda c: c.conflicts.cannot_carry and c.request.kind == "edit",
             refuse.CANNOT_CARRY),
    ),
    WITHOUT_ANSWER: (
        Rule("The request is `Command(resume=None)` and nothing else",
             lambda c: c.request.kind == "empty command",
             refuse.NO_ANSWER),
        Rule("A message goes to a deep agent, which closes the calls that wait or were stopped",
             lambda c: c.closes_calls,
             RUN),
        Rule("Unless `protect_answers=False`: new input would drop work that is left from an "
             "answer, and the next rule has no open question to report",
             lambda c: c.options.protect_answers and c.drops_approved_work
             and not (c.pause_is_protected and c.thread.open),
             refuse.UNFINISHED),
        Rule("Unless `protect_pauses=False`: new input, but for a fork, on a waiting thread",
             lambda c: c.request.kind == "new input" and c.pause_is_protected and c.thread.listed,
             refuse.NEW_INPUT),
        Rule("New input, `None`, an edit, or a Command with only an `update` or `goto`",
             lambda c: True,
             RUN),
    ),
    ANY_ANSWER: (
        Rule("With `require_ids=True`: the answer has no id",
             lambda c: c.options.require_ids and c.request.kind == "without id",
             refuse.ID_REQUIRED),
        Rule("Another run is working on the same answer right now",
             lambda c: c.is_running,
             refuse.RUNNING),
        Rule("A deploy renamed or removed the node that asked",
             lambda c: c.has("removed"),
             refuse.NODE_REMOVED),
        Rule("Unless `protect_answers=False`: the config names an old checkpoint that has had "
             "this answer",
             lambda c: c.options.protect_answers and c.replays_same_answers
             and not c.has("cancelled"),
             refuse.REPLAYED),
        Rule("With `strict=False`: some of the answers are for open questions, and no other is for "
             "a task that would continue. The Command has no `update` or `goto`",
             lambda c: not c.options.strict and c.has("open") and c.stale_ids
             and not (c.has("in use", "answered by someone else") or c.request.has_update_or_goto),
             Allow("Those are delivered, and the others are logged", _for_open_questions)),
        Rule("A question was cancelled",
             lambda c: c.has("cancelled"),
             refuse.CANCELLED),
    ),
    BY_ID: (
        Rule("A question has a different, final answer, with which its task would now continue",
             lambda c: c.has("in use"),
             refuse.IN_USE),
        Rule("A correctable question has a different answer from another `answered_by`, whom "
             "`takes_over_from` does not name",
             lambda c: c.has("answered by someone else"),
             refuse.ANOTHERS_ANSWER),
        Rule("A question is open or correctable, and every other answer is too or is a repeat",
             lambda c: c.has("open") and not c.stale_ids,
             DELIVER),
        Rule("The last run was stopped because the question's task finished without asking",
             lambda c: c.has("unused") and c.thread.stopped_for_lost_answer,
             refuse.NEVER_CONSUMED),
        Rule("The question's task finished without asking for its answer",
             lambda c: c.has("unused"),
             refuse.UNUSED),
        Rule("A replay brings a different answer for a subgraph that has finished",
             lambda c: c.history.superseded and c.has_work_left_from("conflict"),
             refuse.NOT_REPLAYED),
        Rule("A question has a different answer, and the run failed or crashed afterwards",
             lambda c: c.has_work_left_from("conflict"),
             refuse.IN_USE),
        Rule("Only accepted answers are sent again, and the work that is left follows from another",
             lambda c: c.has_work_left_from("repeat") and not c.stale_ids
             and not c.names_answer_at_work,
             refuse.WORK_OF_ANOTHER_ANSWER),
        Rule("Only accepted answers are sent again, after a failure or crash, or in a replay",
             lambda c: c.has_work_left_from("repeat", "answer not stored") and not c.stale_ids,
             CONTINUE),
    ),
    WHILE_ASKING: (
        Rule("Several questions are open, counting subgraphs",
             lambda c: len(c.thread.asking) > 1,
             refuse.SEVERAL_OPEN),
        Rule("The answer is `{}`",
             lambda c: c.is_empty_dict,
             refuse.EMPTY_DICT),
        Rule("The answer is a dict that mixes the question's id with other keys",
             lambda c: c.mixes_id_with_other_keys,
             refuse.MIXED_KEYS),
        Rule("One question is open, and another is correctable",
             lambda c: len(c.ambiguous_ids) > 1,
             refuse.SEVERAL_OPEN),
        Rule("Unless `require_ids=False`: the answer may be meant for an earlier question",
             lambda c: c.has("open") and c.may_be_for_earlier_question,
             refuse.MAY_BE_FOR_EARLIER),
        Rule("The answer repeats the last one, whose run raised instead of returning the question",
             lambda c: c.has("open") and c.caller_never_saw_question and c.is_resent,
             CONTINUE),
        Rule("One question is open, or a replay will ask it again",
             lambda c: c.has("open"),
             DELIVER),
        Rule("A replay brings a different answer for a subgraph that has finished",
             lambda c: c.has("conflict", "in use") and not c.thread.waited,
             refuse.NOT_REPLAYED),
        Rule("A replay brings the same answer for a subgraph that has finished",
             lambda c: not c.thread.waited,
             CONTINUE),
    ),
    WHILE_STOPPED: (
        Rule("The last run was stopped because a task finished without asking for its answer",
             lambda c: c.thread.stopped_for_lost_answer,
             refuse.NEVER_CONSUMED),
        Rule("The answer repeats the last one, and the thread has failed",
             lambda c: c.thread.failed and c.is_resent,
             CONTINUE),
        Rule("Several questions were open before the edit",
             lambda c: len(c.open_before_edit) > 1,
             refuse.SEVERAL_OPEN),
        Rule("The edit restarts a task that was past its first question",
             lambda c: c.edit_restarts_a_task,
             refuse.RESTARTED),
        _NOT_FOR_AN_EARLIER_QUESTION,
        Rule("Otherwise",
             lambda c: True,
             DELIVER_TO_FIRST),
    ),
    AFTER_FAILURE: (
        Rule("The answer repeats the last one, and is not another person's after a failure",
             lambda c: c.repeats_an_answer and not (c.thread.correctable and c.candidate.record),
             CONTINUE),
        Rule("Several questions are correctable, or open inside failed subgraphs",
             lambda c: len(c.candidates) > 1,
             refuse.SEVERAL_OPEN),
        Rule("The correctable question has a different answer from another `answered_by`",
             lambda c: c.candidate.state == "answered by someone else",
             refuse.ANOTHERS_ANSWER),
        Rule("No question is correctable, and stored work depends on a different answer",
             lambda c: not c.thread.correctable and c.thread.contradicts_last(c.answer),
             refuse.IN_USE),
        Rule("The thread failed before it asked anything",
             lambda c: c.thread.failed and not c.candidates,
             refuse.FAILED_BEFORE_ASKING),
        _NOT_FOR_AN_EARLIER_QUESTION,
        Rule("One question is correctable, or open inside a subgraph that failed",
             lambda c: c.candidates,
             Allow("The answer is delivered, and replaces any earlier one", _for_only_candidate)),
        Rule("Otherwise, because the thread may be at a breakpoint that left no record",
             lambda c: True,
             DELIVER_TO_FIRST),
    ),
    UNPLACED: (
        Rule("The thread does not exist",
             lambda c: c.history.head is None,
             refuse.NO_THREAD),
        Rule("The question already has a different answer",
             lambda c: c.has("conflict"),
             refuse.CONFLICT),
        Rule("An edit restarts the question's task, or left two questions with the same value",
             lambda c: c.has("dropped") and c.open_before_edit,
             refuse.RESTARTED),
        Rule("The question was dropped, or was first asked while the answer waited for the lock",
             lambda c: c.has("dropped") or (c.has("answer not stored") and not c.has("unknown")),
             refuse.CHANGED),
        Rule("The answer has no id, and no question is open",
             lambda c: c.has("unknown") and c.request.kind == "without id",
             refuse.NO_QUESTION),
        Rule("The id is neither open nor among the recently answered",
             lambda c: c.has("unknown"),
             refuse.UNKNOWN_ID),
        Rule("The question already has this same answer",
             lambda c: True,
             refuse.REPEAT),
    ),
    CANCEL: (
        Rule("One of the questions has been answered",
             lambda c: c.closed_reasons & {"answered", "unused"},
             refuse.not_cancelled("conflict")),
        Rule("One of the questions was dropped",
             lambda c: "dropped" in c.closed_reasons,
             refuse.not_cancelled("question_changed")),
        Rule("The thread is already cancelled, and that cancel ended these questions",
             lambda c: c.closed_reasons == {"cancelled"} and c.history.cancelled,
             RUN),
        Rule("An earlier cancel ended one of the questions",
             lambda c: "cancelled" in c.closed_reasons,
             refuse.not_cancelled("cancelled")),
        Rule("One of the ids is unknown",
             lambda c: c.closed_reasons,
             refuse.not_cancelled("unknown_id")),
        Rule("All of the questions are open",
             lambda c: True,
             RUN),
    ),
}
# fmt: on


def decide(context: ResumeContext) -> Allow | Refuse:
    """The decision of the first rule that applies. Each list of sections ends in a catch-all."""
    sections = _sections_for(context)
    if not (context.is_fork or context.request.kind == "cancel"):
        sections = (PROTECTED, *sections)
    rules = (rule for section in sections for rule in TABLE[section])
    return next(rule.then for rule in rules if rule.applies(context))


def _sections_for(context: ResumeContext) -> tuple[str, ...]:
    request = context.request
    thread = context.thread
    if request.kind == "cancel":
        return (CANCEL,)
    if not request.answers:
        return (WITHOUT_ANSWER,)
    if request.kind == "by id":
        return ANY_ANSWER, BY_ID, UNPLACED
    if thread.asking:
        return ANY_ANSWER, WHILE_ASKING, UNPLACED
    if thread.waited or not thread.tasks:
        return ANY_ANSWER, UNPLACED
    return ANY_ANSWER, WHILE_STOPPED if thread.stopped_on_purpose else AFTER_FAILURE


# What follows from a decision of the rule table: records to store, or an error to raise.


def accept(
    context: ResumeContext,
    allow: Allow,
    *,
    at: str,
    graph: str | None = None,
    command: str | None = None,
) -> Accepted:
    """Fill in the blank records that the rule has chosen. See `Answer` for the keywords."""
    step = context.thread.step
    sent = context.request.answers
    blanks = allow.records(context)
    resume_no = step.next_resume
    answers = []
    for id, blank in blanks.items():
        answer = blank._replace(
            value=sent[id].value,
            digest=sent[id].digest,
            by_id=id != NO_ID,
            resume_no=resume_no,
            at=at,
            by=context.thread.reviewer.name,
            graph=graph,
            command=command,
            # For a correction, the blank is the old record, so clear what was true only of that.
            previous=(),
            was_taken=False,
            missed=False,
        )
        if old := step.answer_to.get(blank.id):
            answer = answer.replacing(old, _outcome(old, is_corrected=blank is old))
        answers.append(answer)
    return Accepted(answers, _resent(context), with_update=context.request.has_update)


def check(thread_id: str, context: ResumeContext) -> None:
    """Raises if the table refuses a request that brings no answer."""
    decision = decide(context)
    if isinstance(decision, Refuse):
        raise refusal_error(thread_id, decision, context)


def refusal_error(thread_id: str, refuse: Refuse, context: ResumeContext) -> ResumeError:
    problem = refuse.problem
    if context.request.kind == "cancel":
        ids = list(context.thread.step.open)
    elif refuse.reason == "several_open":
        ids = context.ambiguous_ids
    else:
        ids = context.thread.listed or context.bypassed_ids
    if context.request.kind in ("by id", "without id") and context.thread.is_finished:
        problem += " It has finished: give it new input to run it again."
    if context.has("open") and context.stale_ids:
        problem += f" No answer was taken. Send them again without {', '.join(context.stale_ids)}."
    elif context.request.answers and context.request.has_update_or_goto:
        problem += " The Command's update or goto was not applied."
    return error_for(thread_id, refuse.reason, problem, ids)


def _resent(context: ResumeContext) -> dict[str | None, Any]:
    """The caller's own objects are better than stored copies, whose classes may be lost."""
    sent = context.request.answers
    resent = {}
    for record in context.thread.step.in_progress:
        answer = sent.get(record.id or NO_ID) or sent.get(NO_ID)
        if answer and answer.equals(record.value, record.digest):
            resent[record.id] = answer.value
    return resent


def _outcome(old: Answer, *, is_corrected: bool) -> Outcome:
    """What became of an answer whose record a new answer under the same id overwrites."""
    if is_corrected:
        return "replaced" if old.was_used else "unused"
    if old.is_delivered:
        return "used"  # it answered the task's previous question, which had the same id
    return "replaced" if old.was_taken else "unused"
