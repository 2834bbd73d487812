"""On SQLite and Postgres, a long thread's history is read without its state."""

import pytest
from langgraph.types import Command

from status_saver import StaleResumeError

from ..support.graphs import UNKNOWN_ID, ask, chain, config

pytestmark = pytest.mark.parametrize("store", ["sqlite", "encrypted", "postgres"])
TURNS = 25
STRICT = {"require_ids": True}  # or the `update` beside an unknown id would be applied


def count_loads_of_the_state(serde, monkeypatch):
    load = serde.loads_typed
    loads = []

    def counting(data):
        value = load(data)
        values = value.get("channel_values", {}) if isinstance(value, dict) else {"log": value}
        log = values.get("log")
        if isinstance(log, list) and log[:1] == ["begin"]:
            loads.append(log)
        return value

    monkeypatch.setattr(serde, "loads_typed", counting)
    return loads


@pytest.fixture
def chat(app, monkeypatch):
    """The first question was answered, the second cancelled and the third dropped."""
    g = app.compile(chain(n=ask("pay")), protect_pauses=False)
    g.ids = []
    for turn in range(TURNS):
        (question,) = g.invoke({"log": [turn or "begin"]})["__interrupt__"]
        g.ids.append(question.id)
        if turn == 1:
            app.call(app.saver(), "cancel", "t")
        elif turn != 2:
            g.resume({question.id: turn})
    g.invoke({"log": []})
    g.loads = count_loads_of_the_state(app.inner.serde, monkeypatch)
    return g


def test_the_audit_trail_loads_no_state(app, chat):
    assert [record.answer for record in app.answers()] == [0, *range(3, TURNS)]
    assert chat.loads == []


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
@pytest.mark.slow
def test_the_search_for_an_old_id_loads_little_state(app, chat, turn, answer, reason):
    id = UNKNOWN_ID if turn is None else chat.ids[turn]
    with pytest.raises(StaleResumeError) as refused:
        chat.invoke(Command(resume={id: answer}, update={"amount": 1}))
    assert refused.value.reason == reason
    assert 0 < len(chat.loads) < 15
