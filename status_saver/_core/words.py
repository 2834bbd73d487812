"""Whether a question reads as the one that was shown, and the id that it is asked under.

LangGraph's id says where a question is asked, not what it asks. A question keeps that id if it is
the first to have it, and the store gives its value back whole. Any other gets an id of ours, which
holds a digest of its words: the id is the only place where one can ride with the INTERRUPT write.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from langgraph.types import Interrupt

from .._langgraph.names import question_id
from .codec import asked_in, fits_id, own_id
from .values import Live, Reload, contents, digest, same

QuestionKey = Callable[[Any], Any]


class Words:
    def __init__(self, match: bool | QuestionKey, reload: Reload) -> None:
        self.match = bool(match)  # every answer goes by its question's words
        self.reload = reload
        self._key = match if callable(match) else None

    def reads_as(self, shown: Interrupt, question: Any) -> bool:
        """Whether a live `question` has the words of one that the store has given back."""
        words, stored = self._of(question), self._of(shown.value)
        if same(words, stored):
            return True
        if (fits := fits_id(shown.id, digest(words))) is not None:
            return fits
        return any(same(self._of(value), stored) for value in Live(question, self.reload).as_stored)

    def id_for(
        self, question: Interrupt, ns: str, is_used: Callable[[str], bool] = lambda id: False
    ) -> str:
        """The id for new words, which the task at `ns` has just asked under LangGraph's."""
        value = question.value
        whole = type(value) is str or any(
            same(value, v) for v in Live(value, self.reload).as_stored
        )
        if whole and not is_used(question.id):
            return question.id
        words = digest(self._of(value))
        ids = (own_id(ns, serial, words) for serial in itertools.count())
        return next(id for id in ids if not is_used(id))

    def changes(self, shown: Interrupt, question: Any) -> list[str]:
        """The keys under which two questions differ. It never has a value."""
        return list(_differences(self._of(shown.value), self._of(question), ""))

    def _of(self, question: Any) -> Any:
        try:
            return self._key(question) if self._key else question
        except Exception:  # a question of a shape that the key does not know is compared whole
            return question


def is_asked_in(ns: str, id: str, calls: int) -> bool:
    """Whether the task at `ns` made this id itself, after at most so many `calls`."""
    return asked_in(ns, id) or any(id == question_id(ns, n) for n in range(calls, -1, -1))


def _differences(a: Any, b: Any, path: str) -> Iterator[str]:
    if same(a, b):
        return
    a, b = _parts(a), _parts(b)
    if a is None or b is None:
        yield from filter(None, [path])
        return
    for key in {**a, **b}:
        below = f"{path}.{key}" if path else str(key)
        yield from _differences(a[key], b[key], below) if key in a and key in b else [below]


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    parts = value if isinstance(value, dict) else contents(value)
    return parts if isinstance(parts, dict) else None
