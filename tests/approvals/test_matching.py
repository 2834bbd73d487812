"""`require_ids` and `match_questions`: an answer goes only to the words that were shown."""

import asyncio
import dataclasses
import itertools
import uuid

import pytest
from langgraph.func import task
from langgraph.types import Command, RetryPolicy, interrupt

from status_saver import AmbiguousResumeError, StaleResumeError

from ..support.graphs import UNKNOWN_ID, Boom, ask, chain, fails, fan, say
from ..support.savers import LosesClasses


def priced(price, *more):
    return lambda state: ask(f"pay {price[0]}", *more)(state)


@task
def sign(words):
    return f"{words}={interrupt(words)}"


def only_id(g):
    (question,) = g.state().interrupts
    return question.id


def test_require_ids_refuses_an_answer_without_one_and_a_command_that_answers_nothing(app):
    g = app.start(chain(n=ask("pay")), require_ids=True)
    error = g.refused(AmbiguousResumeError, Command(resume="yes"))
    assert (error.reason, error.open_ids) == ("id_required", (only_id(g),))
    late = Command(resume={UNKNOWN_ID: "yes"}, update={"amount": 1})
    assert g.refused(StaleResumeError, late).reason == "unknown_id"
    assert g.answer("pay", "yes", update={"amount": 2}) == {"log": ["pay=yes"], "amount": 2}


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("where", ["node", "two deep", "@task", "no checkpoints"])
def test_words_that_changed_are_asked_under_a_new_id(app, where, by_id, caplog):
    price = [10]
    node = {
        "node": priced(price),
        "two deep": chain(a=chain(b=priced(price)).compile()).compile(),
        "@task": lambda s: {"log": [sign(f"pay {price[0]}").result()]},
        "no checkpoints": chain(a=priced(price)).compile(checkpointer=False),
    }[where]
    if where == "no checkpoints" and app.durability == "sync":
        app.durability = "async"  # LangGraph cannot run that
    g = app.start(chain(n=node))
    old, price[0] = only_id(g), 9000
    (shown,) = g.resume({old: "yes"} if by_id else "yes")["__interrupt__"]
    assert (shown.value, g.state().interrupts) == ("pay 9000", (shown,))
    assert g.refused(StaleResumeError, Command(resume={old: "yes"})).reason == "question_changed"
    assert g.resume({shown.id: "no"})["log"] == ["pay 9000=no"]
    assert "9000" not in caplog.text.replace(old, "")


def test_words_that_change_with_no_answer_get_a_new_id_and_others_keep_theirs(app):
    price = [10]
    g = app.start(fan(pay=priced(price), legal=ask("legal"), memo=ask("memo")))
    ids, memo = [g.id_of("pay 10")], g.id_of("memo")
    for price[0], input in ((20, Command(resume={g.id_of("legal"): "ok"})), (10, None), (10, None)):
        g.invoke(input)
        ids.append(g.id_of(f"pay {price[0]}"))
    assert (len(set(ids[:3])), ids[3], g.id_of("memo")) == (3, ids[2], memo)
    for old in ids[:2]:
        assert g.refused(StaleResumeError, Command(resume={old: 1})).reason == "question_changed"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("then", [{}, {"bare": True}], ids=["wrapped", "bare"])
def test_an_earlier_answer_is_checked_on_a_replay_and_kept_from_any_saver(app, nested, then):
    price = [10]
    builder = chain(n=priced(price, "memo"))
    builder = chain(team=builder.compile()) if nested else builder
    g = app.start(builder)
    g.answer("pay 10", "yes")
    price[0] = 9000
    g.answer("memo", "rent")
    g = app.compile(builder, **then)
    (shown,) = g.invoke(None)["__interrupt__"]
    assert shown.value == "pay 9000"
    result = g.resume({shown.id: "no"})
    if then:  # only a wrapped saver takes up a held answer
        result = g.resume({result["__interrupt__"][0].id: "rent"})
    assert result["log"] == ["pay 9000=no", "memo=rent"]


def test_a_retry_that_asks_other_words_does_not_get_the_answer(app):
    price, blip = [10], fails()

    def node(state):
        result, price[0] = priced(price)(state), 9000
        return blip() or result

    policy = RetryPolicy(initial_interval=0, jitter=False)
    g = app.start(chain().add_node("n", node, retry_policy=policy).set_entry_point("n"))
    g.answer("pay 10", "yes")
    assert g.answer("pay 9000", "no")["log"] == ["pay 9000=no"]


@pytest.mark.parametrize("paused", [{}, {"bare": True}], ids=["wrapped", "bare"])
def test_an_answer_is_held_while_a_question_that_a_deploy_put_first_is_asked(app, paused):
    id = only_id(app.start(chain(n=ask("pay")), **paused))
    g = app.compile(chain(n=ask("wipe", "pay")))
    g.resume({id: "yes"})
    assert g.answer("wipe", "no")["log"] == ["wipe=no", "pay=yes"]


def test_a_held_answer_can_be_corrected_once_its_node_has_raised_on_it(app):
    id = only_id(app.start(chain(n=ask("sum"))))
    g = app.compile(chain(n=lambda s: {"log": [interrupt("new"), int(interrupt("sum"))]}))
    g.resume({id: "ten"})
    with pytest.raises(ValueError, match="ten"):
        g.answer("new", "ok")
    assert g.resume({id: "10"})["log"] == ["ok", 10]


@pytest.mark.parametrize("paused", [{}, {"bare": True}], ids=["off", "bare"])
def test_a_form_that_was_begun_without_the_option_goes_on_with_it(app, paused):
    builder = chain(n=ask("a", "b", "c", "d"))
    g = app.start(builder, **paused)
    for answer in "12":
        g.resume(answer)
    g = app.compile(builder)
    g.answer("c", 3)
    assert app.compile(builder).answer("d", 4)["log"] == ["a=1", "b=2", "c=3", "d=4"]


def test_a_question_of_plain_data_keeps_langgraphs_id(app):
    app.start(chain(n=ask({"pay": [1]})))
    bare = app.compile(chain(n=ask({"pay": [1]})), bare=True)
    assert bare.resume({only_id(bare): "yes"})["log"] == ["{'pay': [1]}=yes"]


@pytest.mark.parametrize("nested", [False, True])
def test_each_question_gets_its_own_answer_in_whatever_order_they_are_asked(app, nested):
    orders = itertools.cycle(["abc", "cab", "bca"])
    builder = chain(n=lambda s: ask(*next(orders))(s))
    g = app.start(chain(team=builder.compile()) if nested else builder)
    for _ in range(3):
        (words,) = g.waiting
        g.answer(words, words.upper())
    assert sorted(g.log) == ["a=A", "b=B", "c=C"]


def test_the_same_words_twice_are_two_questions(app):
    g = app.start(chain(n=ask("more?", "more?")))
    click = Command(resume={only_id(g): None})
    g.invoke(click)
    assert g.refused(StaleResumeError, click).reason == "repeat"
    assert g.answer("more?", 2)["log"] == ["more?=None", "more?=2"]


@pytest.mark.parametrize("where", ["node", "last node", "subgraph", "@task"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_run_stops_if_a_task_finishes_without_its_answer(app, where, strict, caplog):
    def deploy(limit):
        def decide():
            return interrupt("refund 90") if limit < 90 else checked.append(1) or "yes"

        def refund(answer):
            paid.extend([90] * (answer == "yes"))

        def by_tasks(state):
            task(refund)(task(decide)().result()).result()

        builder = chain(gate=lambda s: {"log": [decide()]}, refund=lambda s: refund(s["log"][0]))
        builder = {
            "node": builder,
            "last node": chain(gate=lambda s: {"log": [decide()]}),
            "subgraph": chain(team=builder.compile()),
            "@task": chain(n=by_tasks),
        }[where]
        return app.compile(builder, strict=strict)

    paid, checked = [], []
    (question,) = deploy(50).invoke({"log": []})["__interrupt__"]
    g = deploy(100)
    for answer in ({question.id: "no"}, {question.id: "no"}, "no"):
        if strict:
            with pytest.raises(StaleResumeError) as caught:
                g.resume(answer)
            assert answer == "no" or "invoke(None, config)" in str(caught.value)
            assert answer == "no" or caught.value.reason == "question_changed"
        else:
            g.resume(answer)
        assert (paid, g.waiting) == ([], [])
    assert strict or "did not take" in caplog.text
    g.invoke(None)
    assert (paid, checked) == ([90] * (where != "last node"), [1])


def test_the_caller_is_told_of_a_lost_answer_though_a_sibling_still_waits(app):
    g = app.start(fan(a=ask("refund"), b=ask("legal")))
    id, legal = g.id_of("refund"), g.id_of("legal")
    with pytest.raises(StaleResumeError, match="did not take") as caught:
        app.compile(fan(a=say("a"), b=ask("legal"))).resume({id: "no"})
    assert caught.value.open_ids == (legal,)


def test_a_key_says_what_counts_and_the_warning_names_it(app, caplog):
    price = [10]
    builder = chain(n=lambda s: {"log": [interrupt({"pay": price[0], "nonce": str(uuid.uuid4())})]})
    g = app.start(builder)
    nonce = g.state().interrupts[0].value["nonce"]
    assert g.resume("yes")["log"] == []
    assert "has changed since it was shown (nonce)" in caplog.text
    assert nonce not in caplog.text
    g, price[0] = app.compile(builder, match_questions=lambda question: question["pay"]), 9000
    assert g.resume("yes")["log"] == []
    assert g.resume("no")["log"] == ["no"]


def test_with_the_option_off_a_changed_question_gets_its_answer(app):
    price = [10]
    g = app.start(chain(a=ask("same"), b=priced(price)), match_questions=False)
    g.resume("yes")
    price[0] = 9000
    assert g.resume("yes")["log"] == ["same=yes", "pay 9000=yes"]


Refund, Charge = (dataclasses.make_dataclass(name, ["amount"]) for name in ("Refund", "Charge"))


@pytest.mark.parametrize("store", ["memory"])
@pytest.mark.parametrize("then", [Refund, Charge])
def test_a_question_whose_class_the_store_loses_is_matched_by_its_id(app, then):
    kind, app.inner.serde = [Refund], LosesClasses(Refund, Charge)
    g = app.start(chain(n=lambda s: {"log": [interrupt(kind[0](90))]}))
    kind[0] = then
    assert g.resume("yes")["log"] == ["yes"] * (then is Refund)


def test_a_question_that_is_read_back_from_the_state_is_unchanged(app):
    builder = chain(a=lambda s: {"amount": (1, (2,))}, b=lambda s: ask({"n": s["amount"]})(s))
    assert len(app.start(builder).resume("yes")["log"]) == 1


@pytest.mark.parametrize("side", ["ainvoke"])
def test_a_coroutine_that_outlives_its_task_gets_no_answer(app):
    got, lag = [], {"read": 0, "drop": 0.05}

    async def tool(name):
        await asyncio.sleep(lag[name])
        got.append((name, interrupt(name)))

    async def tools(state):
        await asyncio.gather(*map(tool, lag))

    g = app.start(chain(tools=tools))
    lag.update(read=0.05, drop=0)
    g.answer("read", "yes")
    app.wait(asyncio.sleep(0.2))
    assert (got, g.waiting) == ([], ["drop"])
    g.answer("drop", "no")
    assert got == [("drop", "no"), ("read", "yes")]


def test_a_failed_node_is_retried_with_its_answer_only_for_the_same_words(app):
    price, blip = [10], fails(2)
    g = app.start(chain(n=lambda s: [priced(price)(s), blip()][0]))
    g.fail(Command(resume="yes"))
    with pytest.raises(Boom):
        g.invoke(None)
    price[0] = 9000
    g.invoke(None)
    assert (app.status().state, g.waiting) == ("waiting", ["pay 9000"])


@pytest.mark.parametrize("first", ["A", "B"])
def test_an_answer_that_was_stored_unwrapped_survives_a_later_failure(app, first):
    blip = fails()
    builder = chain(n=lambda state: {"log": [interrupt("a"), interrupt("b"), blip() or "ok"]})
    app.start(builder, bare=True).answer("a", first)
    g = app.compile(builder)
    g.fail(Command(resume={g.id_of("b"): "B"}))
    assert g.invoke(None) == {"log": [first, "B", "ok"]}


def test_a_bad_answer_that_was_set_aside_for_another_question_can_still_be_corrected(app):
    price = [10]
    g = app.start(chain(n=lambda s: {"log": [interrupt(price[0]), int(interrupt("n"))]}))
    g.answer(10, "yes")
    id = g.id_of("n")
    with pytest.raises(ValueError):
        g.resume({id: "ten"})
    price[0] = 20
    g.invoke(None)
    with pytest.raises(ValueError):
        g.answer(20, "yes")
    assert g.resume({id: 10})["log"] == ["yes", 10]
