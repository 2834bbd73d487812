"""What follows from a decision of the rule table: records to store, or an error to raise."""

from __future__ import annotations

from typing import Any

from .._errors import ResumeError, error_for
from .._store.records import Answer, Outcome
from .context import ResumeContext
from .delivery import Accepted
from .messages import Refuse
from .request import NO_ID
from .rules import Allow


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
