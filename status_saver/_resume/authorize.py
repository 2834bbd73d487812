"""Asks the app's `authorize` function whether someone may give an answer."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import NotAllowedError
from .._format.pending_writes import PendingWrites
from .._format.records import Answer
from .._options import AnswerRequest, Authorize
from .request import NO_ID, Request

_REFUSED = "was sent an answer to {id} that its sender may not give. No answer was taken."
_QUESTION_UNKNOWN = (
    "was sent an answer before any question, so authorize cannot judge that answer. Call "
    "graph.invoke(None, config) to be asked, and then answer by id."
)
PARENT_IS_HIDDEN = (
    "is run as a subgraph of a run that its StatusSaver cannot see, so no answer can be checked by "
    "authorize. Invoke the graph with a config of its own, or pass it Command(resume=...) directly."
)


def answers_in(request: Request, step: PendingWrites, by: Any) -> list[Answer]:
    """The answers of a Command that LangGraph will deliver itself, each with its question."""
    answers = []
    for id, sent in request.answers.items():
        record = Answer(id, id, sent.value, by_id=id != NO_ID, resume_no=0, by=by)
        questions = [q.interrupt for key, q in step.open.items() if id in (key, NO_ID)]
        answers += [record._replace(id=q.id, question=(q.value,)) for q in questions] or [record]
    return answers


def check_allowed(
    authorize: Authorize, thread_id: str, answers: Iterable[Answer], metadata: Mapping[str, Any]
) -> None:
    """Raises `NotAllowedError` at the first new answer that is refused.

    Args:
        metadata: What the thread has stored. The caller's own could name any requester.
    """
    for answer in answers:
        if not (answer.id and answer.question):
            raise NotAllowedError(thread_id, _QUESTION_UNKNOWN)
        request = AnswerRequest(
            thread_id=thread_id,
            id=answer.id,
            question=answer.question[0],
            answer=answer.value,
            by=answer.by,
            metadata=dict(metadata),
        )
        verdict = authorize(request)
        if inspect.isawaitable(verdict):  # it would count as true
            raise TypeError("authorize returned an awaitable. It must return True or False.")
        if not verdict:
            raise NotAllowedError(thread_id, _REFUSED.format(id=answer.id))
