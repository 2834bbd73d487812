"""A thread keeps its metadata, and with it its place in a team's inbox."""

import dataclasses
from datetime import timedelta

import pytest
from langgraph.graph import END
from langgraph.types import Command, interrupt

from ..support.graphs import ask, chain, config, delta_state, fails, fan, say
from ..support.listings import assert_index_agrees

ACME = {"tenant": "acme", "team": "sales"}


def with_metadata(**metadata):
    return {**config(), "metadata": metadata}


def started(app, builder, input=None, **options):
    app.needs_metadata()
    g = app.compile(builder, **options)
    g.invoke(input or {"log": []}, with_metadata(**ACME))
    return g


def inbox(app, **filter):
    return [question.value for question in app.questions(filter=filter)]


def test_a_resume_keeps_it_and_new_input_starts_afresh(app):
    g = started(app, chain(lead=ask("lead"), cfo=ask("cfo")))
    g.resume({g.id_of("lead"): "yes"}, with_metadata(answered_by="ann"))
    assert (app.status().metadata, inbox(app, tenant="acme")) == (ACME, ["cfo"])
    g.resume({g.id_of("cfo"): "yes"}, with_metadata(team=None, level=2))
    assert app.status().metadata == {"tenant": "acme", "level": 2}
    g.invoke({"log": []}, with_metadata(team="legal"))
    assert app.status().metadata == {"team": "legal"}


@pytest.mark.parametrize("passed", [{}, {"team": "legal"}])
@pytest.mark.parametrize("how", ["edit", "as_node", "END", "cancel", "edit when done"])
def test_edits_and_cancel_keep_it_and_the_callers_keys_win(app, how, passed):
    g = started(app, chain(a=say("a"), n=ask("pay")))
    thread = with_metadata(answered_by="ann", **passed)
    if how == "edit when done":
        g.resume("yes")
    if how == "cancel":
        app.call(app.saver(), "cancel", thread)
    elif how == "END":
        g.update(None, END, thread)
    else:
        g.update({"amount": 1}, "a" if how == "as_node" else None, thread)
    assert app.status().metadata == ACME | passed


def review(state):
    return {"log": [interrupt(f"{state['amount']}: pay?")]}


@pytest.mark.parametrize("has_deltas", [False, True])
def test_a_question_that_is_reassigned_twice_moves_between_inboxes(app, has_deltas):
    schema = [delta_state()] if has_deltas else []
    g = started(app, chain(*schema, a=say("a"), review=review), {"amount": "sales"})
    checkpoints = len(g.history())
    for team in ("legal", "board"):
        g.invoke(Command(update={"amount": team}), with_metadata(team=team))
    assert [inbox(app, team=team) for team in ("sales", "legal")] == [[], []]
    assert inbox(app, tenant="acme", team="board") == ["board: pay?"]
    assert len(g.history()) == checkpoints
    assert g.answer("board: pay?", "yes")["log"] == ["a", "yes"]


@pytest.mark.parametrize("store", ["inside"])
def test_a_reassigned_question_has_a_history_through_someone_elses_wrapper(app):
    g = started(app, chain(review=review), {"amount": "sales"})
    for team in ("legal", "board"):
        g.invoke(Command(update={"amount": team}))
    assert g.history()[0].next == ("review",)


@pytest.mark.parametrize("then", ["asks", "fails", "skips", "subgraph"])
def test_new_keys_take_effect_when_the_run_makes_no_checkpoint(app, then):
    blip = fails()
    builder = {
        "asks": chain(n=ask("a", "b")),
        "fails": chain(n=lambda state: interrupt("a") and blip()),
        "skips": fan(a=ask("a"), b=ask("b")),
        "subgraph": chain(team=chain(a=ask("a"), b=ask("b")).compile()),
    }[then]
    g = started(app, builder, protect_pauses=True)
    click = Command(resume={g.id_of("a"): "yes"})
    (g.fail if then == "fails" else g.invoke)(click, with_metadata(team="legal", answered_by="ann"))
    assert app.status().metadata == {"tenant": "acme", "team": "legal"}
    assert "answered_by" not in g.state().metadata
    assert inbox(app, team="legal") == ["a" if then == "fails" else "b"]


@dataclasses.dataclass
class Bill:
    amount: int


def test_new_keys_change_nothing_else(app):
    g = started(app, chain(n=ask("pay")), {"log": ["first"], "amount": Bill(10)})
    before = app.stored()
    g.invoke(None, with_metadata(team="legal"))
    before[0][1]["team"] = "legal"
    assert app.stored() == before[:1] * (app.kind == "valkey") + before  # its list has it twice


def test_two_answers_in_turn_may_set_one_plain_key(app):
    g = app.start(fan(a=ask("a"), b=ask("b")))
    g.answer("a", 1, update={"amount": "first"})
    assert g.answer("b", 2, update={"amount": "second"})["amount"] == "second"


def test_a_deadline_passes_over_a_question_that_has_had_an_answer(app):
    blip = fails()
    g = app.start(chain(n=lambda state: interrupt("refund") and blip()))
    assert len(app.questions(older_than=timedelta(0))) == 1
    g.fail(Command(resume="yes"))
    assert (len(app.questions()), app.questions(older_than=timedelta(0))) == (1, [])


class TestWithTheIndex:
    @pytest.fixture
    def postgres(self, own_schema):
        return own_schema

    @pytest.mark.parametrize("store", ["sqlite", "postgres"])
    def test_each_team_reads_only_its_own_events(self, app):
        app.call(app.saver(), "create_index")
        g = started(app, chain(review=review), {"amount": "sales"})
        g.invoke(Command(update={"amount": "legal"}), with_metadata(team="legal"))
        assert len(assert_index_agrees(app, filter={"team": "legal"})["questions"]) == 1
        g.answer("legal: pay?", "yes")

        def feed(**arguments):
            return [(event.kind, event.question) for event in app.events(**arguments)]

        assert feed(filter={"team": "sales"}) == [
            ("asked", "sales: pay?"),
            ("closed", "sales: pay?"),
        ]
        legal = [("asked", "legal: pay?"), ("answered", "legal: pay?")]
        assert feed(filter={"team": "legal"}) == legal
        assert feed(filter={"team": "legal"}, limit=1) == legal[:1]
        assert feed(filter={"tenant": "other"}) == []
