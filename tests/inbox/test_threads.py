"""Status from the store alone, and finding threads by it."""

import uuid
from datetime import datetime

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import END, START
from langgraph.types import Command, interrupt

from status_saver import StatusSaver

from ..support.graphs import Boom, ask, chain, config, fails, fan, fan_out, say
from ..support.savers import Forwarding

WRITTEN = pytest.mark.parametrize("bare", [False, True], ids=["wrapped", "bare"])


def summary(status):
    return status.state, status.next, [question.value for question in status.interrupts]


@WRITTEN
def test_a_thread_goes_through_each_state(app, bare):
    team = fan(b=ask("budget"), c=say("c")).compile()
    builder = (
        fan(a=ask("legal"), team=team).add_node("ship", fails()).add_edge(["a", "team"], "ship")
    )
    g = app.start(builder, interrupt_before=["ship"], bare=bare)
    status = app.status()
    assert summary(status) == ("waiting", ("a", "team"), ["legal", "budget"])
    assert status.updated_at == datetime.fromisoformat(g.state().created_at)
    assert {id: t.name for id, t in status.tasks.items()} == {t.id: t.name for t in g.state().tasks}
    g.resume({status.interrupts[0].id: "ok"})
    assert summary(app.status("t")) == ("waiting", ("team",), ["budget"])
    g.resume({status.interrupts[1].id: "ok"})
    assert summary(app.status()) == ("pending", ("ship",), [])
    g.fail(None)
    assert summary(app.status()) == ("failed", ("ship",), [])
    assert [t.error for t in app.status().tasks.values()] == ["Boom()"]
    g.invoke(None)
    assert (summary(app.status()), app.status().tasks) == (("done", (), []), {})


@WRITTEN
def test_a_task_that_failed_after_its_answer(app, bare):
    g = app.start(chain(n=lambda s: [interrupt("pay"), fails()()]), bare=bare)
    g.fail(Command(resume="yes"))
    status = app.status()
    assert summary(status) == ("waiting" if bare else "failed", ("n",), ["pay"])
    assert [t.error for t in status.tasks.values()] == ["Boom()"]


def test_joins_deferred_nodes_and_edits_agree_with_get_state(app):
    builder = fan(**{"a+b": say(1), "c": say(2)}).add_node("d", say(3)).add_edge("c", "d")
    builder.add_node("join", say(4)).add_edge(["a+b", "d"], "join")
    builder.add_node("late", say(5), defer=True).add_edge("c", "late")
    builder.add_node("last", lambda s: Command(goto=END), defer=True).add_edge(
        ["late", "join"], "last"
    )
    g = app.start(builder, interrupt_before="*")
    g.update(None, "__copy__")
    steps = []
    while next := g.state().next:
        assert summary(app.status()) == ("pending", next, [])
        steps.append(next)
        g.invoke(None)
    assert steps == [("a+b", "c"), ("d",), ("join",), ("late",), ("last",)]
    assert app.status().state == "done"


def test_a_finished_node_that_also_has_an_unreached_join_is_not_next(app):
    builder = fan(a=ask("pay"), b=say("b")).add_node("x", say("x")).add_node("y", say("y"))
    app.start(builder.add_edge(["x", "y"], "b"))
    assert summary(app.status()) == ("waiting", ("a",), ["pay"])


def test_a_question_reached_by_goto_is_found(app):
    g = app.start(chain(a=say("a")).add_node("help", ask("help")))
    g.invoke(Command(goto="help"))
    assert summary(app.status()) == ("waiting", ("help",), ["help"])


def test_an_entrypoint_goes_through_each_state(app):
    blip, broken, gate = fails(), task(fails(9), name="broken"), task(interrupt, name="gate")

    def order(value):
        with pytest.raises(Boom):
            broken().result()
        return [gate("pay").result(), blip()]

    g = app.entrypoint(order)
    g.invoke(1)
    assert summary(app.status()) == ("waiting", (START,), ["pay"])
    g.fail(Command(resume="yes"))
    assert summary(app.status()) == ("failed", (START,), [])
    g.invoke(None)
    assert summary(app.status()) == ("done", (), [])
    g.invoke(2)
    assert summary(app.status()) == ("waiting", ("order",), ["pay"])


def test_lost_inputs_are_shown(app):
    app.start(fan_out(ask("pay")))
    assert [(t.name, t.lost) for t in app.status().tasks.values()] == [("work", ("db",))]


@pytest.mark.parametrize("durability", ["async"])
class TestSearch:
    @pytest.fixture(autouse=True)
    def g(self, app):
        def gate(state):
            if interrupt("pay") == "fail":
                raise Boom

        g = app.compile(
            chain(team=chain(gate=gate).compile(), end=say("end")), interrupt_before=["end"]
        )
        for n in range(8):
            thread = {**config(f"t{n}"), "metadata": {"tenant": "ab"[n // 4]}}
            g.invoke({"log": []}, thread)
            if n % 4 == 1:
                g.fail(Command(resume="fail"), thread)
            elif n % 4 > 1:
                g.resume("ok", thread)
            if n % 4 == 3:
                g.invoke(None, thread)
        return g

    @pytest.mark.parametrize(
        ("search", "found"),
        [
            ({}, "76543210"),
            ({"state": "waiting"}, "40"),
            ({"state": "failed"}, "51"),
            ({"state": "pending"}, "62"),
            ({"state": "done", "limit": 1}, "7"),
            ({"state": "waiting", "filter": {"tenant": "a"}}, "0"),
            ({"filter": {"tenant": "b"}, "limit": 3}, "765"),
            ({"filter": {"source": "input"}}, ""),
            ({"limit": 0}, ""),
        ],
    )
    def test_threads_come_newest_first(self, app, search, found):
        assert [status.thread_id for status in app.threads(**search)] == [f"t{n}" for n in found]

    def test_the_loop_may_resume_threads_and_each_is_loaded_as_it_is_reached(self, app, g):
        handed = []
        for status in app.threads("waiting"):
            handed.append(status.thread_id)
            g.resume({status.interrupts[0].id: "ok"}, config(status.thread_id))
            g.resume("ok", config("t0"))
        assert (handed, list(app.threads("waiting"))) == (["t4"], [])


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
@pytest.mark.parametrize("durability", ["async"])
def test_an_empty_store_has_no_threads_and_bad_arguments_are_errors(app):
    assert list(app.threads()) == []
    with pytest.raises(LookupError, match="'order-7' has no checkpoint"):
        app.status("order-7")
    with pytest.raises(TypeError, match="thread id"):
        app.status({})
    with pytest.raises(ValueError, match="waiting, failed, pending, done"):
        list(app.threads("paused"))


@pytest.mark.parametrize("how", ["nothing", ValueError, NotImplementedError, "cut off"])
def test_a_saver_that_cannot_list_across_threads_raises(how):
    class Limited(Forwarding):
        def list(self, _, **kwargs):
            if not isinstance(how, str):
                raise how
            yield from [self.get_tuple(config())] * (10_000 if how == "cut off" else 0)

    saver = StatusSaver(Limited(InMemorySaver()))
    chain(n=ask("pay")).compile(checkpointer=saver).invoke({"log": []}, config())
    with pytest.raises(NotImplementedError, match="Limited cannot list its threads"):
        list(saver.threads())
    assert saver.status("t").state == "waiting"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_shallow_postgres_saver_is_searched_and_takes_a_job_again(postgres_server):
    import psycopg
    from langgraph.checkpoint.postgres import ShallowPostgresSaver

    with psycopg.connect(postgres_server, autocommit=True) as conn:
        conn.execute("SET search_path TO pg_temp")
        saver = StatusSaver(ShallowPostgresSaver(conn))
        saver.setup()
        graph = chain(n=ask("pay"), ship=fails()).compile(checkpointer=saver)
        graph.invoke({"log": []}, config())
        (status,) = saver.threads("waiting")
        job = Command(resume={status.interrupts[0].id: "yes"})
        with pytest.raises(Boom):
            graph.invoke(job, config())
        assert graph.invoke(job, config())["log"] == ["pay=yes"]


def test_a_thread_of_a_later_format_is_skipped_with_a_warning(app, caplog):
    g = app.compile(chain(n=ask("pay")))
    for name in "abc":
        g.invoke({"log": []}, config(name))
    later = [("__resume__", {"__status_saver__": 2, "kind": "answer"})]
    app.call(app.inner, "put_writes", g.state(config("b")).config, later, str(uuid.uuid4()))
    assert [thread.thread_id for thread in app.threads("waiting")] == ["c", "a"]
    assert "Skipped thread 'b'" in caplog.text
    with pytest.raises(ValueError, match="Upgrade status_saver"):
        app.status("b")
