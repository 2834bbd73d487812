"""`protect_pauses`: waiting tasks stay asleep, and new input does not end a pause."""

import pytest
from langgraph.func import task
from langgraph.graph import START
from langgraph.types import Command, Send, interrupt

from status_saver import AmbiguousResumeError, StaleResumeError, ThreadWaitingError

from ..production.test_turns import Gate, waiting
from ..support.graphs import Boom, ask, chain, fails_last, fan, fan_out, say
from .test_corrections import number

PROTECT = {"protect_pauses": True}


def shapes(node, names):
    """Graphs in which `node(name)` runs for each name, side by side."""
    nodes = {name: node(name) for name in names}
    sends = chain().add_node("w", lambda name: nodes[name](None))
    as_task = task(lambda name: nodes[name](None)["log"], name="w")

    def calls(state):
        futures = [as_task(name) for name in names]
        errors = [error for future in futures if (error := future.exception())]
        if errors:  # a failure first, or else all of the questions
            failures = [error for error in errors if isinstance(error, Boom)]
            raise (
                failures[0] if failures else type(errors[0])([q for e in errors for q in e.args[0]])
            )
        return {"log": [line for future in futures for line in future.result()]}

    first, *rest = names
    return {
        "nodes": fan(**nodes),
        "sends": sends.add_conditional_edges(START, lambda s: [Send("w", n) for n in names]),
        "subgraph": chain(team=fan(**nodes).compile()),
        "beside a subgraph": fan(x=nodes[first], y=fan(**{n: nodes[n] for n in rest}).compile()),
        "@tasks": chain(n=calls),
    }


SHAPES = pytest.mark.parametrize("shape", shapes(ask, "ab"))


@SHAPES
@pytest.mark.parametrize("how", ["invoke", "updates", "tasks"])
def test_an_answer_enters_only_its_own_task_and_the_others_stay_listed(app, shape, how):
    entered = []

    def node(name):
        return lambda state: entered.append(name) or ask(name, *["again"] * (name == "b"))(state)

    g = app.start(shapes(node, "abc")[shape], **PROTECT)
    for words in ("b", "again", "a"):
        before = {q.value: q.id for q in g.state().interrupts}
        click = Command(resume={before.pop(words): "ok"})
        if how == "invoke":
            shown = g.invoke(click)["__interrupt__"]
        else:
            chunks = [
                c for mode, c in g.stream(click, stream_mode=["updates", how]) if mode == "updates"
            ]
            shown = [q for chunk in chunks for q in chunk.get("__interrupt__", ())]
        listed = {q.value: q.id for q in shown}
        assert listed == {q.value: q.id for q in g.state().interrupts}
        assert len(shown) == len(listed) and before.items() <= listed.items()
    assert sorted(g.answer("c", "ok")["log"]) == ["a=ok", "again=ok", "b=ok", "c=ok"]
    assert sorted(entered) == list("aabbbcc")


@SHAPES
def test_a_bad_answer_waits_for_its_correction_and_fails_nobody_else(app, shape):
    g = app.start(shapes(lambda name: lambda s: {"log": [number(name)]}, "abc")[shape], **PROTECT)
    ids = {name: g.id_of(name) for name in "abc"}
    g.fail(Command(resume={ids["b"]: "ten"}))
    assert (
        sorted(q.value for q in g.resume({ids["c"]: 3})["__interrupt__"]) == g.waiting == ["a", "b"]
    )
    error = g.refused(AmbiguousResumeError, Command(resume=2))
    assert (error.reason, set(error.open_ids)) == ("several_open", {ids["a"], ids["b"]})
    g.resume({ids["a"]: 1})
    assert (app.status().state, g.waiting) == ("failed", ["b"])
    g.fail(Command(resume={ids["b"]: "ten"}))
    assert sorted(g.resume({ids["b"]: 2})["log"]) == [1, 2, 3]


@pytest.mark.parametrize("how", ["None", "update", "goto"])
def test_anything_but_answers_alone_enters_the_waiting_tasks(app, how):
    entered = []
    builder = fan(a=ask("a"), b=lambda s: entered.append(1) or ask("b")(s)).add_node("c", say("c"))
    g = app.start(builder, **PROTECT)
    fields = {"update": {"amount": 1}} if how == "update" else {"goto": "c"}
    g.invoke(None) if how == "None" else g.answer("a", "ok", **fields)
    assert entered == [1, 1]


@pytest.mark.parametrize("nested", [False, True])
def test_a_sibling_that_failed_without_a_question_runs_again(app, nested):
    blip = fails_last()
    builder = fan(a=ask("pay"), b=lambda s: blip() or {"log": ["b"]})
    g = app.compile(chain(team=builder.compile()) if nested else builder, **PROTECT)
    g.fail({"log": []})
    assert g.resume("yes")["log"] == ["pay=yes", "b"]


def test_only_the_task_that_wakes_has_its_input_restored(app):
    made = []
    builder = fan_out(lambda arg: {"log": [interrupt(arg["item"]), arg["db"]]}, items=(1, 2))
    restore = {"db": lambda lost: made.append(lost.arg["item"]) or "new"}
    g = app.start(builder, restore=restore, **PROTECT)
    g.answer(2, "b")
    assert (g.answer(1, "a")["log"], made) == (["a", "new", "b", "new"], [2, 1])


def test_the_sleeping_questions_may_be_answered_from_inside_the_stream_loop(app):
    g = app.start(fan(a=ask("a"), b=ask("b")), lock_timeout=10, **PROTECT)
    for chunk in g.stream(Command(resume={g.id_of("a"): 1})):
        for question in chunk.get("__interrupt__", ()):
            g.resume({question.id: 2})
    assert g.log == ["a=1", "b=2"]


@pytest.mark.parametrize("input", [{"log": ["new"]}, {}], ids=str)
@pytest.mark.parametrize("raised", [False, True])
def test_new_input_is_refused_while_a_question_is_listed(app, input, raised):
    g = app.start(chain(n=lambda s: {"amount": number("sum")}), **PROTECT)
    id = g.id_of("sum")
    if raised:
        g.fail(Command(resume="ten"))
    for thread in ({"configurable": {"thread_id": "t"}}, g.state().config):
        error = g.refused(ThreadWaitingError, input, thread)
        assert (error.reason, error.open_ids) == ("unfinished" if raised else "new_input", (id,))
    g.resume(10)
    assert g.invoke(input)["__interrupt__"][0].value == "sum"


def test_new_input_may_fork_from_an_earlier_checkpoint_or_pass_a_breakpoint(app):
    g = app.start(chain(a=ask("a"), b=ask("b")), interrupt_before=["a"], **PROTECT)
    g.invoke({"log": ["again"]})
    g.resume("ok")
    earlier = g.history()[1].config
    assert g.invoke({"log": ["fork"]}, earlier)["log"] == ["again", "fork"]


@pytest.mark.parametrize("asks", [False, True])
def test_new_input_waits_its_turn(app, asks):
    gate = Gate()
    g = app.compile(chain(work=gate, n=ask("pay") if asks else say("n")), **PROTECT)
    with gate.holding(app, g.invoke, {"log": ["one"]}):
        second = waiting(app, g.invoke, {"log": ["two"]})
    assert isinstance(second.exception(), ThreadWaitingError) == asks
    assert g.log == (["one"] if asks else ["one", "n", "two", "n"])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("input", ["None", "answer"])
def test_the_question_of_a_renamed_node_is_not_left_behind(app, nested, input):
    def deploy(name):
        builder = fan(**{name: ask("pay")}, other=ask("legal"))
        return app.compile(chain(team=builder.compile()) if nested else builder, **PROTECT)

    deploy("gate").invoke({"log": []})
    g = deploy("approval")
    with pytest.raises(StaleResumeError, match="no longer has"):
        g.invoke(None) if input == "None" else g.answer("legal", "ok")
    assert deploy("gate").waiting == ["legal", "pay"]


@pytest.mark.parametrize("before", [False, True])
def test_a_half_filled_join_survives_a_deploy_that_changes_defer(app, before):
    def joined(defer):
        builder = chain(prep=say("prep"), gate=ask("pay")).add_node("stock", say("stock"))
        builder.add_node("join", say("join"), defer=defer).add_edge(START, "stock")
        return builder.add_edge(["stock", "gate"], "join")

    app.start(joined(before))
    assert app.compile(joined(not before)).resume("yes")["log"][2:] == ["pay=yes", "join"]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_second_of_two_parallel_tasks_can_be_answered_first(app, depth):
    paid = []
    pay = task(lambda n: paid.append((n, interrupt(n))), name="pay")
    builder = chain(both=lambda state: [future.result() for future in [pay(0), pay(1)]] and None)
    for _ in range(depth):
        builder = chain(team=builder.compile())
    g = app.start(builder, **PROTECT)
    ids = {question.value: question.id for question in app.status().interrupts}
    g.resume({ids[1]: "yes"})
    assert (paid, set(g.waiting)) == ([(1, "yes")], {0})
