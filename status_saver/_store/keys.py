"""Idempotency keys: one question has one key.

A payment provider remembers the keys that it has seen, so the values made here are a stored format.
They must never change, and a test pins them.

A key is a hash of the thread id, the question's id, and which use of that id this is. The last part
matters before LangGraph 1.2.20, where all the questions of one task share an id. For example, a
node asks "Pay 10?" and then "Pay 20?", both under the id 9f3c:

    position  answer                      use
    0         "ten", and the node raises  0
    0         "yes", a correction         0     the same question, so the same key
    1         "yes"                       1
    1         "no", in a fork             1     the same question again
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NamedTuple

from .records import Answer, Outcome, PreviousAnswer, short_hash


class KeyedAnswer(NamedTuple):
    answer: Answer | PreviousAnswer
    outcome: Outcome
    key: str


def keyed_answers(thread_id: str, record: Answer) -> Iterator[KeyedAnswer]:
    """The answers that a record holds, oldest first: those that it overwrote, and then its own."""
    used_positions: dict[str | None, set[int]] = {}  # by question id
    outcomes: list[tuple[Answer | PreviousAnswer, Outcome]] = [
        *((previous, previous.outcome) for previous in record.previous),
        (record, "used" if record.was_used else "unused"),
    ]
    for answer, outcome in outcomes:
        positions = used_positions.setdefault(answer.id, set())
        use = sum(position < answer.position for position in positions)
        # An answer has no id if it was sent ahead of any question, and never reached one.
        yield KeyedAnswer(answer, outcome, _key("id", thread_id, answer.id or answer.at, use))
        if outcome == "used":
            positions.add(answer.position)


def key_of_question(thread_id: str, id: str, record: Answer | None, *, is_open: bool) -> str:
    """The key that a stored question has, or will have. `record` is the latest under its id."""
    answers = list(keyed_answers(thread_id, record)) if record else []
    if answers and not is_open:
        return answers[-1].key
    used = (keyed.answer for keyed in answers if keyed.outcome == "used")
    return _key("id", thread_id, id, len({answer.position for answer in used if answer.id == id}))


def key_without_record(thread_id: str, ns: str, position: int) -> str:
    """The key of an answer that only LangGraph has stored, as an unwrapped saver does."""
    return _key("position", thread_id, ns, position)


def _key(*parts: str | int | None) -> str:
    return short_hash(json.dumps(parts))
