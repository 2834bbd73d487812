"""Asks the app's `authorize` function whether someone may give an answer."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import NotAllowedError
from .._options import AnswerRequest, Authorize
from .._store.records import Answer

_REFUSED = "was sent an answer to {id} that its sender may not give. No answer was taken."
_QUESTION_UNKNOWN = (
    "was sent an answer before any question, so authorize cannot judge that answer. Call "
    "graph.invoke(None, config) to be asked, and then answer by id."
)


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
