"""On SQLite and Postgres, a long thread's history is read without its state."""

import pytest
from langgraph.types import Command

from status_saver import StaleResumeError

from .support.graphs import UNKNOWN_ID, ask, chain, config

pytestmark = pytest.mark.parametrize("store", ["sqlite", "encrypted", "postgres"])
TURNS = 25
STRICT = {"require_ids": True}  # or the `update` beside an unknown id would be applied


class CountsStates:
    """A serializer that counts how often the thread's state is loaded."""

    def __init__(self, serde):
        self.serde = serde
        self.loads = 0
        self.dumps_typed = serde.dumps_typed

    def loads_typed(self, data):
        value = self.serde.loads_typed(data)
        values = value.get("channel_values", {}) if isinstance(value, dict) else {"log": value}
        log = values.get("log")
        self.loads += isinstance(log, list) and log[:1] == ["begin"]
        return value


@pytest.fixture
def chat(app):
    """The first question was answered, the second cancelled and the third dropped."""
    g = app.compile(chain(n=ask("pay")), **STRICT)
    g.ids = []
    for turn in range(TURNS):
        (question,) = g.invoke({"log": [turn or "begin"]})["__interrupt__"]
        g.ids.append(question.id)
        if turn == 1:
            app.call(app.saver(), "cancel", "t")
        elif turn != 2:
            g.resume({question.id: turn})
    g.invoke({"log": []})
    app.inner.serde = CountsStates(app.inner.serde)
    return g


def test_the_audit_trail_loads_no_state(app, chat):
    assert [record.answer for record in app.answers()] == [0, *range(3, TURNS)]
    assert app.inner.serde.loads == 0


def test_a_thread_without_answers_differs_from_no_thread(app):
    app.start(chain(n=ask("pay")))
    assert app.answers() == []
    with pytest.raises(LookupError):
        app.answers(config("other"))


@pytest.mark.parametrize(
    "turn, answer, reason",
    [
        (None, 0, "unknown_id"),
        (0, 0, "repeat"),
        (0, "other", "conflict"),
        (1, 0, "cancelled"),
        (2, 0, "question_changed"),
    ],
)
def test_the_search_for_an_old_id_loads_little_state(app, chat, turn, answer, reason):
    id = UNKNOWN_ID if turn is None else chat.ids[turn]
    with pytest.raises(StaleResumeError) as refused:
        chat.invoke(Command(resume={id: answer}, update={"amount": 1}))
    assert refused.value.reason == reason
    assert 0 < app.inner.serde.loads < 15
