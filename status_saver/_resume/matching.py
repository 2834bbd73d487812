"""Whether a question is still the one that was shown, and which id a changed question gets.

LangGraph's id says where a question is asked, not what it asks: "Pay 10?" and "Pay 9000?" from the
same call have the same id. So a question keeps LangGraph's id only if it is the first to have that
id, and the serializer gives its value back unchanged. Any other question gets an id of ours that
contains a digest of its value (see `_format/marks.py`). The id is the only part of an INTERRUPT
write in which such a digest can be stored.

Questions are compared by their keys. A question's key is its whole value, unless the user gave a
key function. All questions whose key is None are alike, so they get their answers in order.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

from langgraph.types import Interrupt

from .._format.digest import Reload, UnserializedValue, contents, digest, same
from .._format.marks import make_question_id, was_made_for
from .._options import QuestionKey

_PATHS_SHOWN = 10
_NUMBER = re.compile(r"\d+([.,]\d+)*")


class ShownQuestion(NamedTuple):
    """As an `Interrupt`, which takes several times as long to make."""

    value: Any
    id: str


class QuestionMatcher:
    def __init__(self, match_questions: bool | QuestionKey, reload: Reload) -> None:
        self.reload = reload
        self._key: QuestionKey | None = None
        if match_questions is not True:
            self._key = (lambda question: None) if match_questions is False else match_questions

    def is_approval(self, value: Any) -> bool:
        """False if the key function returns None for the question, as for "please log in"."""
        return self._key is None or self._what_counts(value) is not None

    def matches(self, shown: ShownQuestion | Interrupt, value: Any) -> bool:
        """Whether a `value` that a node is asking now equals a question from the store."""
        asked = self._what_counts(value)
        stored = self._what_counts(shown.value)
        if same(asked, stored):
            return True
        asked_digest = _digest(asked)
        if asked_digest == _digest(stored):
            return True
        # The serializer may have changed the stored value, for instance a dataclass into a dict.
        by_digest = was_made_for(shown.id, asked_digest)
        if by_digest is not None:
            return by_digest or bool(was_made_for(shown.id, digest(asked)))  # as 0.4.0 made it
        reloaded = UnserializedValue(value, self.reload).as_stored
        return any(_digest(self._what_counts(each)) == _digest(stored) for each in reloaded)

    def id_for(
        self, question: Interrupt, ns: str, is_used: Callable[[str], bool] = lambda id: False
    ) -> str:
        """The id for a new question that the task at `ns` has just asked under LangGraph's id."""
        if not is_used(question.id) and self._needs_no_digest(question.value):
            return question.id
        value_digest = _digest(self._what_counts(question.value))
        ids = (make_question_id(ns, serial, value_digest) for serial in itertools.count())
        return next(id for id in ids if not is_used(id))

    def what_differs(self, shown: ShownQuestion | Interrupt, value: Any) -> str:
        """Where two questions differ, such as "items.0.amount". It shows none of their values."""
        old = self._what_counts(shown.value)
        new = self._what_counts(value)
        if isinstance(old, str) and isinstance(new, str):
            alike = itertools.takewhile(bool, map(operator.eq, old, new))
            return f"its text, from character {sum(alike) + 1} on"
        paths = [path for path, _, _ in _differences(old, new, "")]
        return ", ".join(paths[:_PATHS_SHOWN]) or "its value"

    def looks_like_noise(self, shown: ShownQuestion | Interrupt, value: Any) -> bool:
        """Whether two questions look like one that holds a uuid, a time or a model's fresh text.

        False if only numbers differ, as when a price moves, or if the two share nothing.
        """
        old = self._what_counts(shown.value)
        new = self._what_counts(value)
        if all(_differs_only_in_numbers(*parts) for _, *parts in _differences(old, new, "")):
            return False
        if isinstance(old, str) and isinstance(new, str):
            return not set(old.split()).isdisjoint(new.split())
        return (_parts(old) or {}).keys() == (_parts(new) or {}).keys()

    def _needs_no_digest(self, value: Any) -> bool:
        if type(value) is str or not self.is_approval(value):
            return True
        return any(same(value, each) for each in UnserializedValue(value, self.reload).as_stored)

    def _what_counts(self, value: Any) -> Any:
        try:
            return value if self._key is None else self._key(value)
        except Exception:  # the user's key function does not know this shape of question
            return value


def _digest(value: Any) -> str:
    return digest(value, ignores_generated_ids=True)


def _differs_only_in_numbers(old: Any, new: Any) -> bool:
    if isinstance(old, str) and isinstance(new, str):
        return _NUMBER.sub("0", old) == _NUMBER.sub("0", new)
    return isinstance(new, Number)


def _differences(old: Any, new: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """The path of each part that differs, with its old and its new value."""
    if same(old, new) or _digest(old) == _digest(new):
        return
    old_parts = _parts(old)
    new_parts = _parts(new)
    if old_parts is None or new_parts is None:
        yield path, old, new
        return
    for key in {**old_parts, **new_parts}:
        child_path = f"{path}.{key}" if path else str(key)
        if key in old_parts and key in new_parts:
            yield from _differences(old_parts[key], new_parts[key], child_path)
        else:
            yield child_path, old_parts.get(key), new_parts.get(key)


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    parts = value if isinstance(value, dict) else contents(value)
    return parts if isinstance(parts, dict) else None
