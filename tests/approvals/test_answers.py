"""An answer reaches the question that it was given for, once."""

import copy
import time

import pytest
from langgraph.func import task
from langgraph.graph import START
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from status_saver import AmbiguousResumeError, StaleResumeError

from ..support.graphs import (
    NUMBERED_IDS,
    STRICT_MSGPACK,
    Boom,
    ask,
    chain,
    config,
    delta_state,
    fails,
    fails_last,
    fan,
    say,
)

SHAPES = {
    "one node": lambda: chain(n=ask("draft", "send", "wire")),
    "three nodes": lambda: chain(a=ask("draft"), b=ask("send"), c=ask("wire")),
    "subgraph": lambda: chain(team=chain(a=ask("draft", "send"), b=ask("wire")).compile()),
    "two deep": lambda: chain(
        outer=chain(inner=chain(n=ask("draft", "send", "wire")).compile()).compile()
    ),
    "own memory": lambda: chain(
        team=chain(a=ask("draft"), b=ask("send", "wire")).compile(checkpointer=True)
    ),
    "no checkpoints": lambda: chain(
        team=chain(a=ask("draft"), b=ask("send", "wire")).compile(checkpointer=False)
    ),
}


def not_under_sync(app):
    if app.durability == "sync":
        pytest.skip("LangGraph cannot run a subgraph without checkpoints under durability='sync'")


@task
def sign(page):
    return interrupt(page)


@task
def lookup():
    raise Boom


@pytest.mark.parametrize("shape", SHAPES)
def test_each_answer_is_used_once_and_never_replayed(app, shape):
    if shape == "no checkpoints":
        not_under_sync(app)
    g = app.start(SHAPES[shape]())
    g.resume("one")
    g.invoke(None)
    assert g.waiting == ["send"]
    g.answer("send", "two")
    g.invoke(None)
    assert g.waiting == ["wire"]
    assert g.resume("three")["log"] == ["draft=one", "send=two", "wire=three"]


@pytest.mark.parametrize("caught_failure", [False, True])
def test_tasks_that_ask_in_turn_each_get_their_own_answer(app, caught_failure):
    progress = []

    def contract(pages):
        if caught_failure:
            lookup().exception()
        signed = ""
        for page in range(pages):
            signed += sign(page).result()
            progress.append(signed)
        return signed

    async def acontract(pages):
        if caught_failure:
            with pytest.raises(Boom):
                await lookup()
        signed = ""
        for page in range(pages):
            signed += await sign(page)
            progress.append(signed)
        return signed

    g = app.entrypoint(acontract if app.is_async else contract)
    g.invoke(5)
    reached = [(g.resume(digit), progress[-1])[1] for digit in "12335"]
    assert reached == ["1", "12", "123", "1233", "12335"]


def test_parallel_tasks_are_answered_by_id(app):
    def contract(pages):
        return [future.result() for future in [sign(page) for page in pages]]

    g = app.entrypoint(contract)
    g.invoke(["a", "b"])
    ids = {i.value: i.id for i in app.status().interrupts}
    g.refused(AmbiguousResumeError, Command(resume="x"))
    g.resume({ids["b"]: 2})
    assert g.resume({ids["a"]: 1}) == [1, 2]


def test_sends_to_one_node_get_their_own_answers(app):
    builder = chain().add_node("w", lambda q: ask(q)(None))
    g = app.start(builder.add_conditional_edges(START, lambda s: [Send("w", q) for q in "ab"]))
    assert g.resume({g.id_of("b"): 2, g.id_of("a"): 1})["log"] == ["a=1", "b=2"]


@pytest.mark.parametrize("nested", [False, True])
def test_an_answer_without_an_id_is_refused_while_two_questions_are_open(app, nested):
    builder = fan(a=ask("legal"), b=ask("budget"))
    g = app.start(chain(team=builder.compile()) if nested else builder)
    error = g.refused(
        AmbiguousResumeError, Command(resume="secret", update={} if nested else {"log": ["x"]})
    )
    assert set(error.open_ids) == {g.id_of("legal"), g.id_of("budget")}
    assert all(id in str(error) for id in error.open_ids) and "secret" not in str(error)
    g.answer("legal", "ok")
    assert g.resume("fine")["log"] == ["legal=ok", "budget=fine"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_sibling_that_asks_late_does_not_take_the_answer(app, nested):
    blip = fails_last()
    runs = []

    def seen(state):
        runs.append(1)
        time.sleep(0.2 if len(runs) == 2 else 0)  # so that the other one asks first
        return ask("seen")(state)

    builder = fan(a=lambda s: blip(s) or ask("late")(s), b=seen)
    g = app.compile(chain(team=builder.compile()) if nested else builder)
    g.fail({"log": []})
    g.resume("yes")
    assert g.waiting == ["late"]
    assert g.resume("no")["log"] == ["late=no", "seen=yes"]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_question_that_only_a_failed_subgraph_lists_is_answered_by_id(app, depth):
    builder = fan(a=ask("legal"), b=fails_last())
    for _ in range(depth):
        builder = chain(team=builder.compile())
    g = app.compile(builder)
    g.fail({"log": []})
    state = g.state(subgraphs=True)
    for _ in range(depth):
        state = state.tasks[0].state
    (question,) = state.interrupts
    assert g.resume({question.id: "ok"})["log"] == ["legal=ok"]


@pytest.mark.skipif(not NUMBERED_IDS, reason="all questions of a task share an id")
def test_a_double_click_does_not_answer_the_next_question_of_the_node(app):
    g = app.start(chain(n=ask("draft", "wire")))
    click = Command(resume={g.id_of("draft"): "yes"})
    g.invoke(click)
    assert g.refused(StaleResumeError, click).open_ids == (g.id_of("wire"),)


@pytest.mark.parametrize("answer", [False, 0, "", [], {"a": 1}, {1: 2}])
def test_falsy_answers_and_dicts_are_delivered(app, answer):
    g = app.start(chain(n=lambda s: {"amount": interrupt("form")}))
    assert g.resume(answer)["amount"] == answer


@pytest.mark.parametrize("answer", [None, {}])
def test_an_empty_answer_needs_its_id(app, answer):
    g = app.start(chain(team=chain(n=ask("form")).compile()))
    error = g.refused(AmbiguousResumeError, Command(resume=answer))
    assert f"{{id: {answer}}}" in str(error)
    assert g.answer("form", answer)["log"] == [f"form={answer}"]


def test_a_map_with_a_malformed_id_is_not_taken_for_an_answer(app):
    g = app.start(chain(n=ask("pay")))
    g.refused(AmbiguousResumeError, Command(resume={g.id_of("pay"): False, "typo": False}))


def test_the_callers_objects_are_not_changed(app):
    g = app.start(fan(a=ask("legal"), b=ask("budget")))
    command, thread = Command(resume={g.id_of("legal"): ["ok"]}, update={"log": ["u"]}), config()
    before = copy.deepcopy((command, thread))
    g.invoke(command, thread)
    assert (command, thread) == before


def test_an_update_beside_each_answer_is_applied_once(app):
    g = app.start(chain(n=ask("a", "b", "c")))
    for n in "123":
        g.resume(n, update={"log": [f"u{n}"]})
    assert g.log == ["u1", "u2", "u3", "a=1", "b=2", "c=3"]


def test_new_input_does_not_inherit_an_answer(app):
    def form(value):
        return [interrupt("name"), interrupt("city")]

    g = app.entrypoint(form, protect_pauses=False)
    g.invoke(1)
    g.resume("Ada")
    g.invoke(2)
    assert g.waiting == ["name"]


@pytest.mark.parametrize("by_id", [False, True])
def test_a_new_answer_at_an_old_checkpoint_replaces_the_old_one(app, by_id):
    g = app.start(chain(n=ask("who", "pay")))
    g.resume("Ada")
    pinned, id = g.state().config, g.id_of("pay")
    g.resume("approve")
    g.resume({id: "reject"} if by_id else "reject", pinned)
    assert g.log == ["who=Ada", "pay=reject"]


def test_a_new_answer_at_an_old_checkpoint_is_refused_for_a_finished_subgraph(app):
    g = app.start(chain(prep=say("prep"), team=chain(n=ask("pay")).compile()))
    pinned = g.state().config
    g.resume("approve")
    g.refused(StaleResumeError, Command(resume="reject"), pinned, match="subgraph")


@pytest.mark.parametrize("by_id", [False, True])
def test_an_answer_at_a_subgraphs_own_checkpoint_is_delivered(app, by_id):
    g = app.start(chain(team=chain(n=ask("pay")).compile()))
    inner = g.state(subgraphs=True).tasks[0].state.config
    assert g.resume({g.id_of("pay"): "ok"} if by_id else "ok", inner)["log"] == ["pay=ok"]


def test_a_copy_of_a_checkpoint_asks_from_the_start(app):
    g = app.start(chain(prep=say("prep"), n=ask("draft", "wire")))
    g.resume("yes")
    g.invoke(None, g.update(None, "__copy__"))
    assert g.waiting == ["draft"]


@pytest.mark.parametrize("by_id", [False, True])
def test_an_answer_reaches_its_question_after_an_edit(app, by_id):
    g = app.start(chain(prep=say("prep"), gate=ask("pay")))
    id = g.id_of("pay")
    g.update({"amount": 6})
    g.update({"amount": 7}, "prep")
    assert g.resume({id: "yes"} if by_id else "yes") == {"log": ["prep", "pay=yes"], "amount": 7}


def test_an_answer_by_id_is_not_given_to_a_question_that_an_edit_changed(app, caplog):
    g = app.start(chain(prep=lambda s: {"amount": 5}, gate=lambda s: ask(f"pay {s['amount']}")(s)))
    id = g.id_of("pay 5")
    g.update({"amount": 9000})
    g.resume({id: "yes"})
    assert (g.waiting, g.log) == (["pay 9000"], [])
    assert f"{id} has changed" in caplog.text


def test_after_an_edit_a_second_answer_does_not_land_on_the_first_question(app):
    g = app.start(chain(prep=say("prep"), n=ask("name", "pay")))
    g.resume("Ada")
    g.update({"amount": 6}, "prep")
    g.refused(StaleResumeError, Command(resume="yes"), match="starts again")


def test_after_an_edit_two_questions_still_need_ids(app):
    builder = chain(prep=say("prep"))
    for name in ("legal", "budget"):
        builder.add_node(name, ask(name)).add_edge("prep", name)
    g = app.start(builder)
    answers = {g.id_of("legal"): 1, g.id_of("budget"): 2}
    g.update({"amount": 6})
    g.refused(AmbiguousResumeError, Command(resume="yes"))
    assert g.resume(answers)["log"] == ["prep", "budget=2", "legal=1"]


@pytest.mark.parametrize(("question", "log"), [("old", ["old=yes"]), ("new", [])])
def test_an_answer_follows_its_question_to_a_send_that_goto_makes(app, question, log):
    builder = chain().add_node("skip", say("skip")).add_node("w", lambda q: ask(q)(None))
    builder.add_conditional_edges(START, lambda s: [Send("skip", {}), Send("w", "old")])
    g = app.start(builder)
    assert g.resume("yes", goto=Send("w", question))["log"] == log
    assert [q.value for q in app.status().interrupts] == ([] if log else [question])


def test_a_node_may_answer_its_own_subgraph(app):
    child = chain(n=ask("pay")).compile(checkpointer=True)
    automatic = []

    def auto(state):
        return child.invoke(Command(resume="auto") if automatic else {"log": []})

    g = app.start(chain(auto=auto))
    automatic.append(True)
    assert g.invoke(None)["log"] == ["pay=auto"]


def test_a_subgraph_without_checkpoints_keeps_its_answer_over_a_failure(app):
    not_under_sync(app)
    g = app.start(chain(team=chain(a=ask("pay"), b=fails()).compile(checkpointer=False)))
    g.fail(Command(resume="yes"))
    assert g.invoke(None)["log"] == ["pay=yes"]


def test_a_fork_with_a_delta_channel_reloads_as_it_was_returned(app):
    g = app.compile(chain(delta_state(), gate=ask("pay")))
    g.invoke({"log": ["in"]})
    pinned = g.state().config
    g.resume("approve")
    approved = g.state().config
    assert g.resume("reject", pinned)["log"] == g.log == ["in", "pay=reject"]
    if app.kind != "habits":  # Redis lets any replay overwrite a task's output, as the manual says
        assert g.state(approved).values["log"] == ["in", "pay=approve"]


class Refund(BaseModel):
    amount: int


class Charge(BaseModel):
    amount: int


@pytest.mark.skipif(STRICT_MSGPACK, reason="it loads both classes as one dict: a known limit")
@pytest.mark.parametrize(("amount", "log"), [(6, ["Refund=yes"]), (-1, [])])
def test_after_an_edit_a_question_of_another_class_is_another_question(app, amount, log):
    def gate(state):
        what = (Refund if state["amount"] > 0 else Charge)(amount=90)
        return {"log": [f"{type(what).__name__}={interrupt(what)}"]}

    g = app.start(chain(prep=lambda s: {"amount": 5}, gate=gate))
    id = g.id_of(Refund(amount=90))
    g.update({"amount": amount})
    assert g.resume({id: "yes"})["log"] == log


def test_a_task_that_asks_in_a_loop_keeps_a_record_of_each_answer_and_one_of_times(app):
    g = app.start(chain(n=ask(*range(6))))
    for n in range(5):
        g.resume(str(n))
    records = [value for _, _, value in app.stored()[0][2] if isinstance(value, dict)]
    assert sorted(record.get("note", "answer") for record in records) == [*["answer"] * 5, "asked"]
    assert g.resume("5")["log"] == [f"{n}={n}" for n in range(6)]


def test_an_answer_at_a_subgraphs_breakpoint_leaves_the_next_question_open(app):
    g = app.start(chain(team=chain(n=ask("a", "b")).compile(interrupt_before=["n"])))
    g.resume("one")
    assert g.waiting == ["b"]
    assert g.resume("two")["log"] == ["a=one", "b=two"]
