"""A run's writes are stored in order, in groups on Postgres, and never later than they must be."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
import time
from random import Random

import psycopg
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import StatusSaver

from ..support.app import T
from ..support.graphs import ask, chain, config, fan, say
from ..support.payments import until
from ..support.processes import Child
from ..support.savers import AES_KEY, spy

POSTGRES = pytest.mark.parametrize("store", ["postgres", "pool"])
EACH_STEP = pytest.mark.parametrize("durability", ["async"])


def counter(steps, each=lambda amount: None):
    def count(state):
        each(state["amount"])
        return {"amount": state["amount"] + 1, "log": [state["amount"]]}

    builder = chain(count=count)
    return builder.add_conditional_edges("count", lambda s: "count" if s["amount"] < steps else END)


def rows(app, thread_id):
    """Without ids and versions, which are random."""
    return [
        (
            saved.metadata["step"],
            saved.checkpoint["channel_values"],
            sorted((write[1:] for write in saved.pending_writes), key=repr),
        )
        for saved in app.iterate(app.inner, "list", config(thread_id))
    ]


def transactions(app):
    return app.sql("SELECT count(DISTINCT xmin::text) FROM checkpoints")[0][0]


@POSTGRES
def test_grouping_changes_no_row(app):
    for name, bare in {"bare": True, "wrapped": False}.items():
        app.compile(counter(10), bare=bare).invoke({"amount": 0}, config(name))
    assert rows(app, "wrapped") == rows(app, "bare")


@POSTGRES
@EACH_STEP
def test_writes_that_wait_together_share_a_transaction(app, monkeypatch):
    monkeypatch.setattr("status_saver._run.write_queue._LINGER", 2)
    app.compile(counter(3)).invoke({"amount": 0})
    assert (len(rows(app, "t")), transactions(app)) == (5, 1)


@POSTGRES
@EACH_STEP
def test_a_replaced_put_sees_every_write(app):
    @contextlib.contextmanager
    def note(name, args):
        names.append(name)
        yield

    names = []
    spy(app.inner, note, is_async=app.is_async)
    app.compile(counter(3)).invoke({"amount": 0})
    assert (names.count("put"), names.count("put_writes"), transactions(app)) == (5, 4, 5)


@POSTGRES
@EACH_STEP
def test_a_slow_node_does_not_hold_back_the_writes_before_it(app):
    def wait_for_them(amount):
        until(lambda: app.sql("SELECT count(*) FROM checkpoints") == [(amount + 2,)])

    assert app.compile(counter(3, wait_for_them)).invoke({"amount": 0})["amount"] == 3


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize("durability", ["sync"])
def test_under_sync_a_steps_writes_are_stored_before_the_next_step(app):
    table = "writes" if app.kind == "sqlite" else "checkpoint_writes"
    query, seen = f"SELECT count(*) FROM {table} WHERE channel = 'log'", []
    app.compile(counter(5, lambda amount: seen.append(app.sql(query)[0][0]))).invoke({"amount": 0})
    assert seen == [0, 1, 2, 3, 4]


@POSTGRES
@EACH_STEP
def test_a_bad_write_has_its_own_error_and_takes_no_other_with_it(app):
    nodes = {"good": say("good"), "bad": lambda state: {"log": [threading.Lock()]}}
    g = app.compile(fan(**nodes, gate=ask("pay")))
    with pytest.raises(TypeError, match="not msgpack serializable"):
        g.invoke({"log": []})
    assert (g.log, g.waiting) == (["good"], ["pay"])


@POSTGRES
@EACH_STEP
def test_a_write_that_the_server_refuses_takes_no_other_with_it(app):
    refusal = "CONSTRAINT refusal CHECK (channel <> 'amount')"
    app.sql(f"ALTER TABLE checkpoint_writes ADD {refusal}")
    try:
        g = app.compile(fan(good=say("good"), bad=lambda state: {"amount": 1}, gate=ask("pay")))
        with pytest.raises(psycopg.errors.CheckViolation):
            g.invoke({"log": []})
    finally:
        app.sql("ALTER TABLE checkpoint_writes DROP CONSTRAINT refusal")
    assert (g.log, g.waiting) == (["good"], ["pay"])


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.parametrize("side", ["invoke"])
def test_the_apps_transaction_takes_the_writes_with_it(app):
    g = app.compile(counter(3))
    with app.inner.conn.transaction(force_rollback=True):
        g.invoke({"amount": 0})
        assert g.state().values["amount"] == 3
    assert rows(app, "t") == []


@POSTGRES
@pytest.mark.parametrize("durability", ["exit"])
def test_input_that_stops_a_stream_waits_for_the_release_of_its_lock(app):
    g = app.compile(chain(a=say("a"), b=say("b")), lock_timeout=0)
    with contextlib.closing(g.stream({"log": []})) as stream:
        next(stream)
        assert g.invoke({"log": ["again"]})["log"] == ["again", "a", "b"]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize("side", ["invoke"])
@EACH_STEP
@pytest.mark.slow
def test_a_stream_that_is_collected_inside_a_read_does_not_block_the_saver(app):
    class Collecting(JsonPlusSerializer):
        def loads_typed(self, data):
            dropped.clear()
            gc.collect()
            return super().loads_typed(data)

    dropped = [[]]
    graph = chain(a=say("a"), b=say("b")).compile(checkpointer=StatusSaver(app.inner))
    dropped[0] += [dropped[0], graph.stream({"log": []}, T)]
    next(dropped[0][1])
    until(lambda: graph.get_state(T).values.get("log") == ["a"])
    app.inner.serde = Collecting()
    reader = threading.Thread(target=graph.get_state, args=[T], daemon=True)
    reader.start()
    reader.join(20)
    assert not reader.is_alive()
    assert graph.invoke(None, T)["log"] == ["a", "b"]


def test_a_failed_checkpoint_stops_the_run_as_soon_as_it_does_unwrapped():
    class Failing(InMemorySaver):
        def put(self, config, checkpoint, *args):
            if checkpoint["channel_values"].get("amount") == 1:
                until(lambda: 1 in steps)
                raise ConnectionError
            return super().put(config, checkpoint, *args)

        def put_writes(self, config, writes, task_id, task_path=""):
            time.sleep(0.9 if ("amount", 1) in writes else 0)
            super().put_writes(config, writes, task_id, task_path)

    def steps_run(saver):
        steps.clear()
        graph = counter(3, lambda n: (steps.append(n), time.sleep(0.4 if n == 1 else 0)))
        with pytest.raises(ConnectionError):
            graph.compile(checkpointer=saver).invoke({"amount": 0}, T)
        return list(steps)

    steps = []
    assert steps_run(StatusSaver(Failing())) == steps_run(Failing())


def test_siblings_writes_stay_concurrent_on_another_saver():
    class Remote(InMemorySaver):
        def put(self, *args):
            time.sleep(0.2)  # meanwhile, both siblings finish
            return super().put(*args)

        def put_writes(self, config, writes, *args):
            if writes[0][1] == ["sibling"]:
                both.wait(10)
            super().put_writes(config, writes, *args)

    both = threading.Barrier(2)
    graph = fan(a=say("sibling"), b=say("sibling")).compile(checkpointer=StatusSaver(Remote()))
    assert graph.invoke({"log": []}, T) == {"log": ["sibling"] * 2}


@POSTGRES
@EACH_STEP
@pytest.mark.parametrize("side", ["ainvoke"])
def test_a_cancelled_run_stores_the_steps_that_it_has_made(app):
    async def hang(state):
        has_begun.set()
        await asyncio.sleep(60)

    async def cancel_it():
        run = asyncio.ensure_future(g.graph.ainvoke({"log": []}, T))
        await has_begun.wait()
        run.cancel()
        await asyncio.wait([run])

    has_begun = asyncio.Event()
    g = app.compile(chain(a=say("a"), b=say("b"), hang=hang))
    app.wait(cancel_it())
    assert (g.log, g.state().next) == (["a", "b"], ("hang",))


def interrupted_in_writes(app):
    """Ctrl-C arrives while the run's own thread serializes or sends its writes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    random, lost = Random(0), []

    class Interrupting(type(app.inner.serde)):
        def dumps_typed(self, value):
            if value == ["paid"] and timers:
                timers.pop().start()
            return super().dumps_typed(value)

    app.inner.serde = Interrupting()
    g = app.compile(chain(pay=lambda state: interrupt("pay") and {"log": ["paid"]}))
    for name in map(str, range(20)):
        timers = []
        g.invoke({"log": []}, config(name))
        timers = [threading.Timer(random.random() / 2000, os.kill, [os.getpid(), signal.SIGINT])]
        with contextlib.suppress(KeyboardInterrupt):
            g.invoke(Command(resume="yes"), config(name))
            until(lambda: False)  # the signal may still be on its way
        if g.state(config(name)).values["log"] != ["paid"]:
            lost.append(name)
    return lost


@pytest.mark.processes
@POSTGRES
@EACH_STEP
@pytest.mark.parametrize("side", ["invoke"])
def test_ctrl_c_in_a_write_loses_nothing(app):
    assert Child(app, interrupted_in_writes).result() == []


@pytest.mark.parametrize("store", ["sqlite"])
@pytest.mark.parametrize("side", ["ainvoke"])
@EACH_STEP
def test_a_write_that_a_shutdown_cancels_is_stored_all_the_same(app):
    """At its end, `asyncio.run` cancels every task, and so also the one that is writing."""

    @contextlib.contextmanager
    def cancelled_once(method, args):
        if method == "put_writes" and ("log", ["paid"]) in args[1] and not attempts:
            attempts.append("cancelled")
            raise asyncio.CancelledError
        yield

    attempts = []
    spy(app.inner, cancelled_once, is_async=True)
    g = app.start(fan(pay=say("paid"), gate=ask("go")))
    assert (attempts, g.log, g.state().next) == (["cancelled"], ["paid"], ("gate",))


@POSTGRES
def test_grouped_writes_are_encrypted(app):
    app.inner.serde = EncryptedSerializer.from_pycryptodome_aes(key=AES_KEY.encode())
    g = app.start(chain(a=say("a"), pay=ask("pay")))
    assert g.resume("yes")["log"] == ["a", "pay=yes"]
    assert app.sql("SELECT type FROM checkpoint_writes WHERE type NOT LIKE '%+aes'") == []
