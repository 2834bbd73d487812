"""A decision binds its tool call, behind LangChain's own review middleware."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware

from status_saver import StaleResumeError, agents

from ..support.graphs import Boom, config, fails
from ..support.savers import spy
from ..support.teller import APPROVE, REJECT, RESPOND, STORED, Teller, edit_to, needs_rules

MODES = pytest.mark.parametrize("mode", ["batched", "per_call"])
WHERE = pytest.mark.parametrize("subagent", [False, True], ids=["agent", "subagent"])


def relax(teller, how):
    if how == "limit":
        teller.limit = 1000
    else:
        teller.deploy(None)


@needs_rules
@MODES
@WHERE
@pytest.mark.parametrize("how", ["limit", "rule"])
def test_each_decision_holds_after_the_review_has_been_lifted(app, mode, subagent, how):
    teller = Teller(app, mode, subagent=subagent)
    teller.order("pay 10 20 30 40")
    relax(teller, how)
    teller.decide(REJECT, APPROVE, RESPOND, edit_to(4))
    assert (teller.paid, app.status().state) == ([4, 20], "done")
    assert all(key for _, key in teller.runs)


@needs_rules
@MODES
def test_two_rejections_hold_when_only_one_call_is_still_reviewed(app, mode):
    teller = Teller(app, mode)
    teller.order("pay 500 50")
    teller.limit = 100
    teller.decide(REJECT, REJECT)
    assert (teller.paid, app.status().state) == ([], "done")


@needs_rules
@MODES
@WHERE
def test_approve_and_always_allow_runs_the_turn_to_its_end(app, mode, subagent):
    teller = Teller(app, mode, subagent=subagent)
    teller.order("pay 10 20, 10")
    teller.limit = 1000
    teller.decide(*[APPROVE] * (2 if mode == "batched" else 1))
    assert (teller.paid, app.status().state, teller.runs[-1]) == ([10, 10, 20], "done", (10, None))


@pytest.mark.parametrize("decision", [APPROVE, REJECT])
def test_a_subclass_that_skips_its_review_in_its_own_way(app, decision):
    class Trusting(HumanInTheLoopMiddleware):
        def after_model(self, state, runtime):
            self.calls = getattr(self, "calls", 0) + 1
            seen.append(self.calls)
            return None if is_trusted else super().after_model(state, runtime)

    is_trusted, seen = False, []
    teller = Teller(app, kind=Trusting)
    teller.order("pay 10")
    is_trusted = True
    teller.decide(decision)
    assert (teller.paid, seen) == ([10] * (decision is APPROVE), [1, 2, 3])


@needs_rules
@MODES
def test_a_rejection_that_met_a_new_description_holds_once_the_rule_is_gone(app, mode):
    teller = Teller(app, mode)
    teller.order("pay 10")
    teller.deploy({"description": "Sure?"})
    assert "Sure?" in repr(teller.decide(REJECT)["__interrupt__"])
    teller.deploy(None)
    teller.invoke(None)
    assert teller.paid == []


@needs_rules
def test_a_decision_that_the_old_rule_did_not_allow_stays_invalid(app):
    teller = Teller(app, "per_call")
    teller.deploy({"allowed_decisions": ["approve", "reject"]})
    teller.order("pay 10")
    teller.deploy(None)
    with pytest.raises(ValueError, match="edit"):
        teller.decide(edit_to(9000))
    teller.decide(REJECT)
    assert teller.paid == []


@WHERE
def test_an_edit_holds_after_a_deploy_has_removed_the_middleware(app, subagent):
    teller = Teller(app, subagent=subagent)
    teller.order("pay 900")
    teller.while_paying = fails()
    teller.fail(teller.decision(edit_to(9)))
    teller.deploy(reviews=False)
    teller.invoke(None)
    assert teller.runs == [(9, f"{app.answers()[0].key}-c1-0")] * 2


def test_a_rejection_holds_where_the_middleware_cannot_be_reached(app, monkeypatch):
    monkeypatch.setattr("status_saver._langgraph.agents._MODULE", "has.moved")
    teller = Teller(app)
    teller.order("pay 10")
    teller.deploy(None)
    with pytest.raises(StaleResumeError):
        teller.decide(REJECT)
    assert "not run" in teller.invoke(None)["messages"][2].content
    assert teller.paid == []


@WHERE
@pytest.mark.parametrize("prunes", [False, True])
def test_a_call_keeps_its_key_in_a_later_run(app, subagent, prunes):
    if prunes and app.kind not in ("memory", "sqlite", "postgres", "pool"):
        pytest.skip("this saver cannot be pruned")
    teller = Teller(app, subagent=subagent)
    teller.order("pay 10")
    teller.while_paying = fails(2)
    teller.fail(teller.decision(APPROVE))
    teller.fail(None)
    if prunes:
        app.call(app.saver(), "prune", ["t"])
    teller.invoke(None)
    assert teller.runs == [(10, f"{app.answers()[0].key}-c1-0")] * 3


def test_a_long_call_id_is_hashed(app):
    teller = Teller(app)
    teller.model.id_prefix = "x" * 600
    teller.order("pay 1 2")
    teller.decide(APPROVE, APPROVE)
    key = app.answers()[0].key
    assert sorted(teller.runs) == [
        (1, f"{key}-f5561f101a1bdbcf738c98cf944fef51"),
        (2, f"{key}-62e1657ebbeb24afd09fc8e21763cf14"),
    ]


@MODES
@WHERE
@pytest.mark.parametrize("retries", ["inside", "outside"])
def test_a_call_that_a_middleware_retries_keeps_its_answer_and_key(app, mode, subagent, retries):
    teller = Teller(app, mode, subagent=subagent, retries=retries)
    teller.order("pay 900, 20")
    teller.while_paying = fails()
    teller.decide(edit_to(9))
    teller.decide(APPROVE)
    assert ([amount for amount, _ in teller.runs], len(set(teller.runs))) == ([9, 9, 20], 2)
    assert (app.status().state, len(app.answers())) == ("done", 2)


@MODES
def test_the_retry_of_a_subagent_continues_the_attempt_that_has_paid(app, mode):
    teller = Teller(app, mode, subagent=True, retries="outside")
    teller.order("pay 10")
    teller.model.before_done = fails()
    teller.decide(APPROVE)
    assert (teller.paid, app.status().state) == ([10], "done")


@needs_rules
def test_a_subagent_that_asks_only_in_its_second_attempt_gets_its_answer(app):
    teller = Teller(app, subagent=True, retries="outside")
    blip, generate = fails(), type(teller.model)._generate
    vars(teller.model)["_generate"] = lambda *a, **kw: blip() or generate(teller.model, *a, **kw)
    teller.order("pay 10")
    teller.decide(APPROVE)
    assert (teller.paid, app.status().state) == ([10], "done")


@needs_rules
@MODES
@pytest.mark.parametrize("allowed", [["approve", "reject"], ["approve"]], ids=["reject", "cancel"])
def test_a_message_lets_no_waiting_call_run(app, mode, allowed):
    teller = Teller(app, mode)
    teller.deploy({"allowed_decisions": allowed})
    teller.order("pay 10 20")
    teller.limit = 1000
    app.call(agents, "send_message", teller.graph, config(), "stop", finish_approved=True)
    assert (teller.paid, app.status().state) == ([], "done")


@pytest.mark.parametrize("store", ["memory"])
def test_reads_do_not_grow_with_the_chat_and_an_agent_that_never_asks_makes_none(app):
    def reads_of(call, *args):
        names.clear()
        with contextlib.suppress(Boom):
            call(*args)
        return names.count("get_tuple")

    @contextlib.contextmanager
    def around(name, args):
        names.append(name)
        yield

    names = []
    spy(app.inner, around, is_async=app.is_async)
    teller = Teller(app)
    counts = set()
    for _ in range(4):
        teller.order("pay 10")
        teller.while_paying = fails()
        counts.add(
            (reads_of(teller.invoke, teller.decision(APPROVE)), reads_of(teller.invoke, None))
        )
    assert counts == {(1, 2)}
    teller.deploy(reviews=False)
    teller.while_paying = fails(2)
    assert [reads_of(teller.order, "pay 1"), *(reads_of(teller.invoke, None) for _ in "12")] == [
        1
    ] * 3


@needs_rules
@pytest.mark.parametrize("store", ["sqlite"])
def test_threads_that_0_4_0_left_under_its_own_middleware_resume_with_the_same_keys(app):
    with contextlib.closing(sqlite3.connect(app.address)) as conn:
        conn.executescript((Path(__file__).parents[1] / "stores/review-middleware.sql").read_text())
    keys = {}
    for name, subagent in STORED.items():
        teller = Teller(app, subagent=subagent)
        thread = config(name)
        teller.invoke(teller.decision(APPROVE, thread=thread) if "waits" in name else None, thread)
        ((_, keys[name]),) = teller.runs
        assert (keys[name], app.status(name).state) == (f"{app.answers(name)[0].key}-c1-0", "done")
    assert (
        keys.items()
        >= {
            "failed": "c3517197f6674feafb2c4475c21a5aba-c1-0",
            "subagent failed": "8a8b6d371b4a6e8d49bf5c9facde648a-c1-0",
        }.items()
    )
