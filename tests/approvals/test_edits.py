"""`update_state` under `protect_pauses` keeps the pause or is refused; `cancel` ends it."""

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START
from langgraph.types import Command, Send, StateUpdate, interrupt

from status_saver import StaleResumeError, StatusSaver, ThreadBusyError, ThreadWaitingError

from ..agents.test_agents import APPROVE, bank
from ..production.test_turns import Gate, slow, waiting
from ..support.app import T
from ..support.graphs import (
    RELEASE,
    UNKNOWN_ID,
    State,
    ask,
    chain,
    config,
    delta_state,
    fails,
    fan,
    say,
)
from .test_corrections import number


def prep(state):
    return {"amount": 5}


def pay(state):
    return {"log": [f"{interrupt('pay')}:{state['amount']}"]}


def quote(*more):
    return lambda state: ask(f"pay {state['amount']}", *more)(state)


def refused_edit(g, values, match):
    before = g.app.stored()
    with pytest.raises(ThreadWaitingError, match=match) as caught:
        g.update(values)
    assert (caught.value.reason, g.app.stored()) == ("edit", before)


def by_goto(node):
    builder = chain(prep=lambda s: Command(goto="gate", update={"amount": 5}))
    return builder.add_node("gate", node)


@pytest.mark.parametrize("paused", [{}, {"bare": True}], ids=["wrapped", "bare"])
@pytest.mark.parametrize("shape", ["edge", "goto", "subgraph", "own memory"])
def test_an_edit_keeps_the_question_and_its_id_and_rewrites_no_history(app, shape, paused):
    mails = []
    team = chain(mail=mails.append, gate=pay).compile(checkpointer=shape == "own memory" or None)
    builder = {"edge": chain(prep=prep, gate=pay), "goto": by_goto(pay)}.get(shape)
    builder, nested = builder or chain(prep=prep, team=team), builder is None
    app.start(builder, **paused)
    g = app.compile(builder)
    thread = g.state().tasks[0].state if nested else T
    stored_at = {"configurable": {**g.state(thread).config["configurable"], "checkpoint_id": None}}
    (question,), before = g.state().interrupts, app.stored(stored_at)
    for amount in (6, 7):
        made = g.update({"amount": amount}, thread=thread)
        assert g.state(thread).config["configurable"] == made["configurable"]
        assert (
            g.state().interrupts
            == g.state(thread).interrupts
            == app.status().interrupts
            == (question,)
        )
    after = app.stored(stored_at)
    assert all(each in after for each in before) and len(after) == len(before) + 2
    assert (g.resume({question.id: "yes"}), len(mails)) == ({"log": ["yes:7"], "amount": 7}, nested)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("answered", [False, True])
def test_an_old_approval_never_covers_edited_words(app, nested, answered):
    gate = chain(gate=quote("memo")).compile() if nested else quote("memo")
    g = app.start(chain(prep=prep, gate=gate))
    if answered:
        g.answer("pay 5", "yes")
    g.update({"amount": 500}, thread=g.state().tasks[0].state or T)
    g.resume("rent" if answered else "yes")
    assert (g.log, g.waiting) == ([], ["pay 500"])
    g.answer("pay 500", "no")
    if not answered:
        g.answer("memo", "rent")
    assert g.log == ["pay 500=no", "memo=rent"]


@pytest.mark.parametrize("schema", [lambda: State, delta_state], ids=["plain", "delta"])
def test_an_edit_keeps_finished_work_earlier_answers_and_updates(app, schema):
    done = []
    builder = fan(schema(), a=ask("x", "y", "z"), b=lambda s: done.append(1) or {"log": ["b"]})
    g = app.start(builder)
    g.answer("x", 1)
    g.answer("y", 2, update={"amount": 1, "log": ["note"]})
    id, edit = g.id_of("z"), {"amount": 6, "log": ["edit"]}
    if schema is delta_state and RELEASE < (1, 2, 9):  # its update_state stores no snapshot
        with pytest.raises(ThreadWaitingError, match="DeltaChannel"):
            g.update(edit)
        assert g.resume({id: 3}) == {"log": ["note", "x=1", "y=2", "z=3", "b"], "amount": 1}
        return
    g.update(edit)
    g.invoke(None)
    assert (
        g.resume({id: 3})
        == g.state().values
        == {"log": ["note", "edit", "x=1", "y=2", "z=3", "b"], "amount": 6}
    )
    assert done == [1]


def test_an_edit_keeps_sends_a_failure_and_the_threads_metadata(app):
    app.needs_metadata()
    builder = chain().add_node("w", lambda name: {"log": [number(name)]})
    g = app.compile(builder.add_conditional_edges(START, lambda s: [Send("w", n) for n in "ab"]))
    g.invoke({"log": []}, {**T, "metadata": {"tenant": "acme"}})
    ids = g.id_of("a"), g.id_of("b")
    g.fail(Command(resume={ids[0]: "ten"}))
    g.update({"amount": 6})
    assert (g.waiting, g.state().metadata["tenant"]) == (["a", "b"], "acme")
    assert g.resume(dict(zip(ids, (1, 2), strict=True))) == {"log": [1, 2], "amount": 6}


def test_an_agents_last_message_may_be_edited(app):
    g, paid, id = bank(app, [10])
    last = g.state().values["messages"][-1]
    calls = [{**last.tool_calls[0], "args": {"amount": 9000}}]
    g.update({"messages": [AIMessage("", id=last.id, tool_calls=calls)]})
    (question,) = g.resume({id: {"decisions": [APPROVE]}})["__interrupt__"]
    assert paid == [] and "9000" in str(question.value)
    g.resume({question.id: {"decisions": [APPROVE]}})
    assert paid == [9000]


@pytest.mark.parametrize("how", ["update_state", "Command"])
@pytest.mark.parametrize("where", ["subgraph", "called", "breakpoint", "Send", "value", "sibling"])
def test_an_update_that_would_be_missed_is_refused(app, where, how):
    child, builder = chain(gate=pay).compile(), chain(prep=prep)
    if where in ("Send", "value"):
        builder.add_node("gate", lambda arg: pay(arg if where == "Send" else {"amount": arg}))
        arg = lambda s: {"amount": s["amount"] + 0.0} if where == "Send" else s["amount"]  # noqa: E731
        builder.add_conditional_edges("prep", lambda s: [Send("gate", arg(s))])
    elif where == "sibling":
        builder.add_node("gate", pay).add_node("b", prep).add_edge("prep", "gate").add_edge(
            "prep", "b"
        )
    else:
        hidden = {"graph": child}
        team = {
            "subgraph": child,
            "called": lambda s: hidden["graph"].invoke(s),
            "breakpoint": chain(gate=pay).compile(interrupt_before=["gate"]),
        }[where]
        builder.add_node("team", team).add_edge("prep", "team")
    g = app.start(builder)
    way_out = {"Send": "as_node", "value": "as_node", "sibling": "has ended"}.get(
        where, r"tasks\[n\]"
    )
    if how == "update_state":
        refused_edit(g, {"amount": 2}, way_out)
    else:
        g.refused(ThreadWaitingError, Command(resume="yes", update={"amount": 2}), match=way_out)
    assert g.resume("yes", update={"amount": 5})["log"] in (["yes:5"], ["yes:5.0"])


def test_an_update_of_a_key_that_the_subgraph_lacks_comes_with_the_answer(app):
    child = chain(
        type("Own", (dict,), {"__annotations__": {"x": int}}), n=lambda s: interrupt(1) and None
    )
    g = app.start(chain(prep=prep, team=child.compile()))
    refused_edit(g, {"amount": 2}, r"Command\(update")
    assert g.resume("yes", update={"amount": 2})["amount"] == 2


@pytest.mark.parametrize("what", ["@task", "bare answer"])
def test_an_edit_that_cannot_keep_the_work_is_refused(app, what):
    mail = task(lambda: "sent", name="mail")
    builder = chain(n=lambda s: ask("a", "b")(what == "@task" and mail().result()))
    app.start(builder, bare=what != "@task").resume("one")
    refused_edit(app.compile(builder), {"amount": 1}, "cannot keep its pause")


def test_other_edits_do_what_they_do_bare(app):
    def states(thread, **options):
        g = app.compile(chain(prep=prep, gate=pay, last=say("last")), **options)
        supersteps = [[StateUpdate({"amount": 2})], [StateUpdate({"log": ["edit"]})]]
        g.update({"amount": 1}, thread=thread)
        g.invoke(None, thread)
        g.update({"log": ["skipped"]}, "gate", thread)
        app.call(g.graph, "bulk_update_state", thread, supersteps)
        assert supersteps[0] == [StateUpdate({"amount": 2})]
        return [(state.values, state.next, state.metadata["source"]) for state in g.history(thread)]

    assert states(T) == states(config("bare"), bare=True)


def test_an_edit_waits_for_a_run(app):
    gate = Gate()
    g = app.start(chain(prep=prep, slow=slow(gate, "slow"), gate=pay))
    with gate.holding(app, g.resume, "ok"):
        edit = waiting(app, g.update, {"amount": 6})
    edit.result()
    (question,) = g.invoke(None)["__interrupt__"]
    assert (g.resume({question.id: "yes"})["log"], gate.passed) == (["slow=ok", "yes:6"], ["ok"])


def cancel(app, *args, thread="t", **options):
    return app.call(StatusSaver(app.inner, **options), "cancel", thread, *args)


def joined():
    builder = chain(prep=prep, gate=ask("pay")).add_node("stock", say("stock"))
    builder.add_node("join", say("join"), defer=True).add_edge(START, "stock")
    return builder.add_edge(["stock", "gate"], "join")


CANCELLED = {
    "node": lambda: chain(prep=prep, gate=ask("pay")),
    "goto": lambda: by_goto(ask("pay")),
    "join": joined,
    "subgraph": lambda: chain(prep=prep, team=chain(gate=ask("pay")).compile()),
    "sends": lambda: (
        chain(prep=prep)
        .add_node("w", ask("pay"))
        .add_conditional_edges("prep", lambda s: [Send("w", {})])
    ),
    "finished sibling": lambda: fan(gate=ask("pay"), done=say("done")),
    "delta": lambda: fan(delta_state(), gate=ask("pay"), done=say("done")),
}


@pytest.mark.parametrize("shape", CANCELLED)
def test_cancel_ends_the_thread_and_keeps_its_state_and_history(app, shape):
    g = app.compile(CANCELLED[shape]())
    g.invoke({"log": ["in"]})
    id, paused, before = g.id_of("pay"), g.state().config, app.stored()
    values = g.state().values
    for ids in ([id], None, id):
        status = cancel(app, ids)
        assert (status.state, status.next, g.state().next, g.state().values) == (
            "done",
            (),
            (),
            values,
        )
    assert all(each in app.stored() for each in before) and len(app.stored()) == len(before) + 1
    for late in (
        Command(resume={id: 1}),
        Command(resume=1),
        Command(resume={id: 1}, update={"amount": 9}),
    ):
        for thread in (T, paused):
            assert g.refused(StaleResumeError, late, thread).reason == "cancelled"
    assert g.invoke(None) == values
    g.invoke({"log": ["again"]})
    assert g.refused(StaleResumeError, Command(resume={id: 1})).reason == "cancelled"
    log = g.resume("yes")["log"]
    assert log == g.log and (log.count("pay=yes"), log.count("done"), log.count("join")) == (
        1,
        2 * (shape in ("finished sibling", "delta")),
        shape == "join",
    )


def test_cancel_ends_an_entrypoint_a_failure_and_a_breakpoint(app):
    flow = app.entrypoint(lambda value: [value, interrupt("pay")])
    flow.invoke(1)
    assert (cancel(app).state, flow.state().next) == ("done", ())
    flow.invoke(2)
    assert flow.resume("yes") == [2, "yes"]
    g, other = app.compile(chain(a=fails(), b=say("b")), interrupt_before=["b"]), config("other")
    g.fail({"log": []}, other)
    assert cancel(app, thread=other).state == "done"
    g.invoke({"log": []}, other)
    assert (cancel(app, thread=other).state, g.invoke(None, other)) == ("done", {"log": []})


def test_cancel_keeps_an_update_and_what_was_answered_before_it(app):
    g = app.start(fan(a=ask("a"), b=ask("b")))
    id = g.id_of("a")
    g.resume({id: "yes"}, update={"amount": 7, "log": ["note"]})
    cancel(app)
    assert g.refused(StaleResumeError, Command(resume={id: "yes"})).reason == "repeat"
    assert g.state().values == {"log": ["note", "a=yes"], "amount": 7}
    assert g.invoke({"log": ["new"]})["log"] == ["note", "a=yes", "new"]


def test_a_deadline_does_not_cancel_what_a_person_has_just_answered(app):
    gate = Gate()
    g = app.start(chain(a=slow(gate, "a"), b=ask("b")))
    id = g.id_of("a")
    with gate.holding(app, g.resume, "yes"):
        with pytest.raises(ThreadBusyError):
            cancel(app, lock_timeout=0.05)
        deadline = waiting(app, cancel, app, [id])
    error = deadline.exception()
    assert (error.reason, error.open_ids, g.waiting) == ("conflict", (g.id_of("b"),), ["b"])


@pytest.mark.parametrize(
    ("thread", "ids", "error"),
    [
        ("nobody", None, LookupError),
        ("t", [], ValueError),
        ("t", [1], TypeError),
        ("t", [UNKNOWN_ID], StaleResumeError),
    ],
)
def test_cancel_says_what_is_wrong(app, thread, ids, error):
    g = app.start(chain(n=ask("pay")))
    with pytest.raises(error):
        cancel(app, ids, thread=thread)
    assert g.waiting == ["pay"]


@pytest.mark.skipif(RELEASE < (1, 0, 2), reason="Overwrite came with LangGraph 1.0.2")
@pytest.mark.parametrize("spelling", ["class", "dict"])
def test_an_edit_that_a_finished_siblings_overwrite_would_hide_is_refused(app, spelling):
    from langgraph.types import Overwrite

    value = Overwrite(["old"]) if spelling == "class" else {"__overwrite__": ["old"]}
    g = app.start(fan(load=lambda state: {"log": value}, gate=ask("ok")))
    with pytest.raises(ThreadWaitingError, match="would overwrite"):
        g.update({"log": ["edit"]})


def test_a_checkpoint_id_that_the_thread_lacks_is_no_way_around_the_pause(app):
    g = app.start(chain(gate=ask("pay")))
    id, nowhere = g.id_of("pay"), config(checkpoint_id="nowhere")
    for input in ({"log": ["hello"]}, Command(update={"amount": 1})):
        error = g.refused(ThreadWaitingError, input, nowhere, match="no checkpoint")
        assert (error.reason, error.open_ids) == ("new_input", (id,))
    with pytest.raises(ThreadWaitingError, match="no checkpoint"):
        g.update({"amount": 1}, thread=nowhere)
    assert g.id_of("pay") == id


async def test_an_edit_works_on_an_async_saver_that_takes_no_task_path():
    class Old(InMemorySaver):
        async def aput_writes(self, config, writes, task_id):
            self.put_writes(config, writes, task_id)

    graph = chain(n=ask("a")).compile(checkpointer=StatusSaver(Old()))
    (question,) = graph.invoke({"log": []}, T)["__interrupt__"]
    await graph.aupdate_state(T, {"amount": 1})
    assert graph.invoke(Command(resume={question.id: 2}), T) == {"log": ["a=2"], "amount": 1}
