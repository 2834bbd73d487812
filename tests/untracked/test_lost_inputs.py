"""No Send task runs without its untracked input: it is refused, supplied or restored."""

import functools
import threading
from types import SimpleNamespace

import pytest
from langgraph.graph import START
from langgraph.types import Command, RetryPolicy, Send, interrupt

from status_saver import MissingInputError

from ..support.graphs import STRIPS, Boom, WithDb, ask, chain, fails, fails_last, fan, fan_out


class Work:
    """A node that keeps what it was sent, and first fails or asks."""

    def __init__(self, failures=0, asks=False):
        self.seen, self._blip, self._asks = [], fails(failures), asks

    def __call__(self, arg):
        self.seen.append(dict(arg))
        self._blip()
        if self._asks:
            interrupt("ok?")
        return {"log": [arg.get("db")]}


def stopped(app, how, **options):
    """A thread whose Send task has lost `db`, its node, and the input that resumes it."""
    work = Work(failures=how == "failure", asks=how == "question")
    stop = ["work"] if how == "breakpoint" else None
    g = app.compile(fan_out(work), interrupt_before=stop, **options)
    (g.fail if how == "failure" else g.invoke)({"log": []})
    work.seen.clear()
    return g, work, Command(resume="yes") if how == "question" else None


def stores_sends_whole(app):
    """Whether LangGraph does, so that only `scrub` makes a Send lose anything."""
    return app.durability == "exit" or not STRIPS


STOPS = pytest.mark.parametrize("how", ["failure", "question", "breakpoint"])


@STOPS
def test_the_resume_is_refused(app, how):
    g, work, resume = stopped(app, how)
    error = g.refused(MissingInputError, resume)
    assert (error.thread_id, error.node, error.keys) == ("t", "work", ("db",))
    assert work.seen == []


@STOPS
def test_a_factory_restores_the_value(app, how):
    calls = []
    g, work, resume = stopped(app, how, restore={"db": lambda lost: calls.append(lost) or "new"})
    g.state(), g.history(), app.status()
    assert calls == []
    assert g.invoke(resume)["log"] == ["new"]
    assert work.seen == [{"item": 1, "db": "new"}]
    assert [(c.key, c.node, c.arg, c.config["configurable"]["thread_id"]) for c in calls] == [
        ("db", "work", {"item": 1}, "t")
    ]


@STOPS
def test_an_update_supplies_the_value_and_wins_over_a_factory(app, how):
    g, work, resume = stopped(app, how, restore={"db": lambda lost: pytest.fail("called")})
    g.invoke(Command(resume=resume and "yes", update={"db": "given"}))
    assert work.seen == [{"item": 1, "db": "given"}]


@STOPS
def test_an_allowed_key_may_be_missing(app, how):
    g, work, resume = stopped(app, how, allow_missing={"db"})
    g.invoke(resume)
    assert work.seen == [{"item": 1}]


def test_every_way_out_in_the_message_works(app):
    import status_saver

    g, _, _ = stopped(app, "failure")
    lines = str(g.refused(MissingInputError, None)).splitlines()[1:]
    names = {"StatusSaver": status_saver.StatusSaver, "Command": Command, "inner": app.inner}
    names.update(graph=g, config={"configurable": {"thread_id": "t"}}, db="pasted", new_input={})
    names["saver"] = SimpleNamespace(cancel=functools.partial(app.call, app.saver(), "cancel"))
    statements = (statement for line in lines for statement in line.split(";"))
    restoring, supplied, allowing, _, restarted = (eval(each, names) for each in statements)
    assert restoring._options.restore["db"](None) == "pasted"
    assert allowing._options.allow_missing == {"db"}
    assert (supplied["log"], restarted["log"]) == (["pasted"], ["pasted", "first"])


def test_a_supplied_value_is_for_that_run_only(app):
    work = Work(failures=2)
    g = app.compile(fan_out(work))
    g.fail({"log": []})
    g.fail(Command(update={"db": threading.Lock()}))
    g.refused(MissingInputError, None)
    assert g.invoke(Command(update={"db": "third"}))["log"] == ["third"]


def test_only_unfinished_tasks_are_restored_over_repeated_failures(app):
    blip, made = fails_last(2), []

    def work(arg):
        if arg["item"] == 2:
            blip()
        return {"log": [arg["db"]]}

    restore = {"db": lambda lost: made.append(lost.arg["item"]) or f"new{len(made)}"}
    g = app.compile(fan_out(work, items=(1, 2, 3)), restore=restore)
    g.fail({"log": []})
    g.fail(None)
    assert (g.invoke(None)["log"], made) == (["first", "new2", "first"], [2, 2])


def test_a_factory_that_raises_stops_the_resume_for_now(app):
    blip = fails()
    g, _, resume = stopped(app, "question", restore={"db": lambda lost: blip() or "new"})
    assert isinstance(g.refused(MissingInputError, resume).__cause__, Boom)
    assert g.invoke(resume)["log"] == ["new"]


def test_a_task_that_pops_the_key_has_still_lost_it(app):
    g = app.compile(fan_out(lambda arg: [arg.pop("db"), fails()()]))
    g.fail({"log": []})
    g.refused(MissingInputError, None)


def test_a_send_that_waits_beside_a_paused_sibling(app):
    work = Work(failures=1)
    builder = fan_out(work).add_node("gate", ask("pay")).add_edge(START, "gate")
    g = app.start(builder, scrub=stores_sends_whole(app))
    g.refused(MissingInputError, Command(resume="yes"))
    app.compile(builder, allow_missing={"db"}).fail(Command(resume="yes"))
    g.refused(MissingInputError, None)
    app.compile(builder, restore={"db": lambda lost: "new"}).invoke(None)
    assert work.seen == [{"item": 1}, {"item": 1, "db": "new"}]


@pytest.mark.parametrize("fork", ["copy", "replay"])
def test_the_loss_follows_a_fork(app, fork):
    work = Work(asks=True)
    g = app.start(fan_out(work))
    pinned = g.update(None, "__copy__") if fork == "copy" else g.state().config
    g.refused(MissingInputError, None, pinned)
    restoring = app.compile(fan_out(work), restore={"db": lambda lost: "new"})
    restoring.invoke(None, pinned)
    g.refused(MissingInputError, Command(resume="yes"))
    assert restoring.resume("yes")["log"] == ["new"]


def test_a_send_from_a_command_is_marked_too(app):
    g, work, _ = stopped(app, "question", scrub=stores_sends_whole(app))
    g.invoke(Command(goto=Send("work", {"item": 2, "db": "fresh"})))
    assert work.seen == [{"item": 2, "db": "fresh"}]
    g.refused(MissingInputError, Command(resume="yes"))
    g.resume("yes", update={"db": "again"})
    assert work.seen[-1] == {"item": 2, "db": "again"}


def test_a_send_handed_up_by_a_subgraph_is_marked(app):
    hop = chain(WithDb, hop=lambda s: Command(graph=Command.PARENT, goto=Send("work", {"db": 1})))
    g = app.compile(chain(WithDb, child=hop.compile()).add_node("work", Work(failures=1)))
    g.fail({"log": []})
    g.refused(MissingInputError, None)


def test_a_send_that_never_had_the_key_blocks_nothing(app):
    g = app.start(fan_out(Work(asks=True), arg=lambda state, item: {"item": item}))
    assert g.resume("yes")["log"] == [None]


def test_a_finished_send_blocks_nothing(app):
    builder = fan_out(Work()).add_node("gate", ask("pay")).add_edge("setup", "gate")
    assert sorted(app.start(builder).resume("yes")["log"]) == ["first", "pay=yes"]


def test_the_thread_can_still_be_read_edited_and_restarted(app):
    g, work, _ = stopped(app, "failure", scrub=False)
    assert g.state().next == g.history()[0].next == ("work",)
    g.update({"db": "edited"}, "setup")
    g.invoke(None)
    g.invoke({"log": []})
    assert [arg["db"] for arg in work.seen] == ["edited", "first"]


def test_a_retry_policy_keeps_the_value(app):
    work, db = Work(failures=1), threading.Lock()
    builder = chain(WithDb, setup=lambda s: {"db": db})
    builder.add_node(
        "work", lambda a: work(a) and None, retry_policy=RetryPolicy(0.001, jitter=False)
    )
    app.start(builder.add_conditional_edges("setup", lambda s: [Send("work", {"db": s["db"]})]))
    assert work.seen == [{"db": db}] * 2


# Subgraphs


def test_a_subgraph_entered_by_a_send_gets_the_restored_value(app):
    child = chain(WithDb, echo=lambda s: {"db": s["db"]}, a=Work(asks=True), b=Work(asks=True))
    builder = fan_out(child.compile())
    app.start(builder).refused(MissingInputError, Command(resume="yes"))
    g = app.compile(builder, restore={"db": lambda lost: "new"})
    g.resume("yes")
    assert g.resume("yes", update={"db": "given"})["log"] == ["new", "given"]


def test_a_fan_out_inside_a_subgraph_is_refused_and_then_restored(app):
    work = Work(asks=True)
    builder = chain(team=fan_out(work).compile())
    g = app.start(builder)
    with pytest.raises(MissingInputError, match="node 'work' lost 'db'"):
        g.resume("yes")
    assert (len(work.seen), g.waiting) == (1, ["ok?"])
    assert app.compile(builder, restore={"db": lambda lost: "new"}).resume("yes")["log"] == ["new"]


def test_an_update_supplies_a_key_that_only_the_subgraph_has(app):
    g = app.start(
        chain(team=fan_out(lambda a: {"log": [interrupt(1), a["db"].locked()]}).compile())
    )
    assert g.resume("yes", update={"db": threading.Lock()})["log"] == ["yes", False]


def test_a_subgraphs_sends_get_the_parents_value_if_that_is_what_they_had(app):
    child = chain(WithDb).add_node("inner", Work(asks=True))
    child.add_conditional_edges(START, lambda s: [Send("inner", {"db": s["db"]})])
    g = app.start(fan_out(child.compile()))
    assert g.resume("yes", update={"db": "given"})["log"] == ["given"]


def test_a_subgraphs_own_send_never_gets_the_parents_value(app):
    builder = fan_out(fan_out(Work(asks=True), db="tenant").compile(), db="parent")
    with pytest.raises(MissingInputError) as caught:
        app.start(builder).resume("yes", update={"db": "parent"})
    assert "update=" not in str(caught.value)
    restore = {"db": lambda lost: "tenant again"}
    g = app.compile(builder, restore=restore)
    assert g.resume("yes", update={"db": "parent"})["log"] == ["tenant again"]


@pytest.mark.parametrize("step", ["earlier", "same"])
def test_a_subgraphs_own_channel_never_gets_the_parents_value(app, step):
    def own(state):
        return {"db": "tenant", "item": 1}

    if step == "earlier":
        child = chain(WithDb, own=own, gate=ask("pay"))
    else:
        child = fan(WithDb, own=own, gate=ask("pay"))
    child.add_node("next", ask("more")).add_node("use", Work())
    child.add_edge("gate", "next").add_edge("next", "use")
    g = app.start(fan_out(child.compile()), restore={"db": lambda lost: f"for {lost.node}"})
    g.resume("yes")
    assert g.resume("yes")["log"] == ["pay=yes", "more=yes", "for next"]


def test_under_protect_pauses_the_advice_to_start_over_cancels_first(app):
    g = app.start(fan_out(ask("ship")), protect_pauses=True)
    error = g.refused(MissingInputError, Command(resume="yes"))
    assert "saver.cancel(config); graph.invoke(new_input, config)  # start over" in str(error)


def test_a_factory_that_returns_a_coroutine_is_refused(app):
    async def connect():
        return "again"

    g, work, input = stopped(app, "question", restore={"db": lambda lost: connect()})
    error = g.refused(MissingInputError, input)
    assert ("returned a coroutine" in str(error.__cause__), work.seen) == (True, [])


def test_a_send_that_an_edit_makes_from_the_state_has_lost_the_value(app):
    work = Work()
    builder = fan_out(work, arg=lambda state, item: dict(state))
    builder.add_node("gate", ask("go")).add_edge(START, "gate")
    g = app.compile(chain(WithDb, setup=lambda state: {"db": "first"}, gate=ask("go")))
    g.invoke({"log": [], "item": 1})
    g = app.compile(builder)
    g.update({"item": 2}, "setup")
    assert (g.refused(MissingInputError, None).keys, work.seen) == (("db",), [])
