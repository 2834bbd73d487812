"""Whether a question is still the one that was shown, and which id a changed question gets.

LangGraph's id says where a question is asked, not what it asks: "Pay 10?" and "Pay 9000?" from the
same call have the same id. Under `match_questions`, a question keeps LangGraph's id only if it is
the first to have that id, and the serializer gives its value back unchanged. Any other question
gets an id of ours that contains a digest of its value (see `_store/marks.py`). The id is the only
part of an INTERRUPT write in which such a digest can be stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from langgraph.types import Interrupt

from .._options import QuestionKey
from .._store.digest import Reload, UnserializedValue, contents, digest, same
from .._store.marks import make_question_id, was_made_for


class QuestionMatcher:
    def __init__(self, match_questions: bool | QuestionKey, reload: Reload) -> None:
        self.is_on = bool(match_questions)
        self.reload = reload
        self._key = match_questions if callable(match_questions) else None

    def matches(self, shown: Interrupt, value: Any) -> bool:
        """Whether a `value` that a node is asking now equals a question from the store."""
        asked = self._what_counts(value)
        stored = self._what_counts(shown.value)
        if same(asked, stored):
            return True
        # The serializer may have changed the stored value, for instance a dataclass into a dict.
        by_digest = was_made_for(shown.id, digest(asked))
        if by_digest is not None:
            return by_digest
        reloaded = UnserializedValue(value, self.reload).as_stored
        return any(same(self._what_counts(each), stored) for each in reloaded)

    def id_for(
        self, question: Interrupt, ns: str, is_used: Callable[[str], bool] = lambda id: False
    ) -> str:
        """The id for a new question that the task at `ns` has just asked under LangGraph's id."""
        if self._survives_the_store(question.value) and not is_used(question.id):
            return question.id
        value_digest = digest(self._what_counts(question.value))
        ids = (make_question_id(ns, serial, value_digest) for serial in itertools.count())
        return next(id for id in ids if not is_used(id))

    def changed_keys(self, shown: Interrupt, value: Any) -> list[str]:
        """The paths at which two questions differ, such as "items.0.amount". For log messages."""
        return list(_differences(self._what_counts(shown.value), self._what_counts(value), ""))

    def _survives_the_store(self, value: Any) -> bool:
        if type(value) is str:
            return True
        return any(same(value, each) for each in UnserializedValue(value, self.reload).as_stored)

    def _what_counts(self, value: Any) -> Any:
        try:
            return self._key(value) if self._key else value
        except Exception:  # the user's key function does not know this shape of question
            return value


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if same(old, new):
        return
    old_parts = _parts(old)
    new_parts = _parts(new)
    if old_parts is None or new_parts is None:
        if path:
            yield path
        return
    for key in {**old_parts, **new_parts}:
        child_path = f"{path}.{key}" if path else str(key)
        if key in old_parts and key in new_parts:
            yield from _differences(old_parts[key], new_parts[key], child_path)
        else:
            yield child_path


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    parts = value if isinstance(value, dict) else contents(value)
    return parts if isinstance(parts, dict) else None
