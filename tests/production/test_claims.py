"""Workers that no lock keeps apart take turns by claims in the store."""

import asyncio
import contextlib
import math
import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import ResumeError, StatusSaver, ThreadBusyError, get_answer
from status_saver import _ops as ops
from status_saver._locks import claim_lock
from status_saver._locks.base import PRUNE, Need
from status_saver._locks.locked_work import with_thread_lock

from ..support import servers
from ..support.app import App, Graph, T, open_app
from ..support.graphs import Boom, ask, chain, config, fails, fan
from ..support.habits import RedisLikeSaver
from ..support.payments import until
from ..support.processes import CONTEXT, Child, note
from ..support.savers import Forwarding

pytestmark = [pytest.mark.processes, pytest.mark.parametrize("durability", ["async"])]
ROUNDS = 10


@pytest.fixture(params=["statement mode", "mongodb", "mariadb", "valkey"])
def unlocked(request, side, durability):
    if request.param == "valkey":
        pytest.importorskip("langgraph_checkpoint_aws")
    elif request.param != "statement mode":
        pytest.importorskip(f"langgraph.checkpoint.{request.param.replace('mariadb', 'mysql')}")
    kind = "pool" if request.param == "statement mode" else request.param
    address = request.getfixturevalue(request.param.replace(" ", "_"))
    with open_app(kind, address, side == "ainvoke", durability) as app:
        for name in ("t", *map(str, range(ROUNDS))):
            app.call(app.inner, "delete_thread", name)
        yield app


def paying(app, ledger, names="a", **options):
    def node(name):
        def pay(state, config):
            interrupt(name)
            note(ledger, f"{config['configurable']['thread_id']} {name}")
            time.sleep(0.01)
            return {"log": [name]}

        return pay

    builder = fan(**{name: node(name) for name in names})
    builder.add_node(
        "ship", lambda state, config: note(ledger, f"{config['configurable']['thread_id']} ship")
    )
    return app.compile(builder.add_edge(list(names), "ship"), **options)


def click(app, ledger, names, ids, start):
    g = paying(app, ledger, names)
    outcomes = []
    for round, id in enumerate(ids):
        start.wait()
        try:
            outcomes.append(g.resume({id: "yes"}, config(str(round))) and "ran")
        except ResumeError as error:
            outcomes.append(error.reason)
    return outcomes


@pytest.mark.parametrize("clicks", ["aaa", "abc"])
@pytest.mark.slow
def test_of_three_workers_one_gets_each_answer(unlocked, tmp_path, clicks):
    ledger, names = tmp_path / "ledger", sorted(set(clicks))
    g = paying(unlocked, ledger, names)
    asked = [g.invoke({}, config(str(round)))["__interrupt__"] for round in range(ROUNDS)]
    start = CONTEXT.Barrier(3)
    workers = [
        Child(
            unlocked,
            click,
            ledger,
            names,
            [q.id for qs in asked for q in qs if q.value == name],
            start,
        )
        for name in clicks
    ]
    outcomes = zip(*(worker.result() for worker in workers), strict=True)
    expected = ["ran", "repeat", "repeat"] if clicks == "aaa" else ["ran"] * 3
    assert [sorted(each) for each in outcomes] == [expected] * ROUNDS
    paid = [f"{round} {name}" for round in range(ROUNDS) for name in (*names, "ship")]
    assert sorted(ledger.read_text().splitlines()) == sorted(paid)


def standing(app, folder, where, **options):
    def work(name):
        note(folder / "ledger", name)
        if where == name and not (folder / "reached").exists():
            (folder / "reached").touch()
            until((folder / "leave").exists)

    builder = chain(
        gate=lambda s: {"log": [interrupt("pay")], "amount": work("gate")},
        pay=lambda s: work("pay"),
    )
    return app.compile(builder, **options)


def stand(app, folder, where, id):
    standing(app, folder, where).invoke(Command(resume={id: "yes"}), durability="sync")


@pytest.fixture
def quick(monkeypatch):
    """A claim counts as silent after three seconds, in which a live one beats twice."""
    monkeypatch.setattr(claim_lock, "SILENCE_LIMIT", 3)


@contextlib.contextmanager
def at_work_elsewhere(app, folder, where="pay"):
    """Another process has taken an answer, and stands in the node `where`."""
    g = standing(app, folder, where, lock_timeout=0.1)
    (question,) = g.invoke({})["__interrupt__"]
    worker = Child(app, stand, folder, where, question.id)
    until((folder / "reached").exists)
    try:
        yield g, question.id, worker
    finally:
        (folder / "leave").touch()


def ledger_of(folder):
    return sorted((folder / "ledger").read_text().split())


@pytest.mark.parametrize("where", ["gate", "pay"])
@pytest.mark.slow
def test_no_call_takes_over_from_a_live_run(unlocked, tmp_path, quick, where):
    with at_work_elsewhere(unlocked, tmp_path, where) as (g, id, worker):
        assert g.refused(ResumeError, Command(resume={id: "yes"})).reason == "repeat"
        standing(unlocked, tmp_path, where, lock_timeout=4).refused(ThreadBusyError, None)
        for method in ("cancel", "delete_thread"):
            with pytest.raises(ThreadBusyError):
                unlocked.call(g.graph.checkpointer, method, "t")
    worker.result()
    assert (ledger_of(tmp_path), unlocked.status().state) == (["gate", "pay"], "done")


@pytest.mark.slow
def test_only_the_callers_word_takes_approved_work_from_a_dead_run(unlocked, tmp_path, quick):
    with at_work_elsewhere(unlocked, tmp_path) as (g, id, worker):
        worker.process.kill()
        assert g.refused(ResumeError, Command(resume={id: "yes"})).reason == "repeat"
        g.refused(ThreadBusyError, Command(update={"amount": 1}), match="invoke.None")
        assert g.invoke(None)["log"] == ["yes"]
    assert ledger_of(tmp_path) == ["gate", "pay", "pay"]


def chat(app, during=lambda: None, **options):
    return app.compile(chain(think=lambda state: during()), **options)


def send_and_stand(app, reached, seconds):
    return chat(app, lambda: [reached.set(), time.sleep(seconds)][1]).invoke({"log": ["first"]})


def block_the_event_loop(app, reached):
    async def think(state):
        reached.set()
        time.sleep(5)

    return app.compile(chain(think=think)).invoke({"log": ["first"]})


def die_while_pruning(app):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)
        yield

    saver = StatusSaver(app.inner)
    work = with_thread_lock(saver._store, T, PRUNE, 0, lambda lock: die())
    app.wait(ops.arun(work)) if app.is_async else ops.run(work)


@pytest.mark.parametrize("store", ["claims"])
class TestOnAnySaver:
    @pytest.mark.parametrize("earlier", [[], ["hello"]], ids=["new thread", "second turn"])
    def test_two_messages_from_two_workers_both_count(self, app, earlier):
        if earlier:
            chat(app).invoke({"log": earlier})
        list(app.iterate(app.inner, "list", T))  # which makes the tables
        worker = Child(app, send_and_stand, reached := CONTEXT.Event(), 0.7)
        assert reached.wait(30)
        assert chat(app).invoke({"log": ["second"]})["log"] == [*earlier, "first", "second"]
        assert worker.result()["log"] == [*earlier, "first"]

    @pytest.mark.slow
    def test_a_dead_run_without_approved_work_does_not_block_the_next_message(self, app, quick):
        chat(app).invoke({"log": []})
        worker = Child(app, send_and_stand, reached := CONTEXT.Event(), 60)
        assert reached.wait(30)
        worker.process.kill()
        assert chat(app, lock_timeout=0).invoke({"log": ["second"]})["log"][-1] == "second"

    @pytest.mark.slow
    def test_a_killed_prune_does_not_block_an_answer(self, app, quick):
        g = app.start(chain(n=ask("a")))
        assert Child(app, die_while_pruning).result() is None
        assert g.answer("a", "yes")["log"] == ["a=yes"]

    @pytest.mark.slow
    def test_a_frozen_worker_that_wakes_after_a_takeover_writes_no_more(self, app, tmp_path, quick):
        with at_work_elsewhere(app, tmp_path, "gate") as (g, _, worker):
            time.sleep(0.3)  # between two heartbeats, when it does not have SQLite's write lock
            os.kill(worker.process.pid, signal.SIGSTOP)
            g.invoke(None)
            before = app.stored()
            os.kill(worker.process.pid, signal.SIGCONT)
        assert (worker.result().reason, app.stored()) == ("taken_over", before)
        assert ledger_of(tmp_path) == ["gate", "gate", "pay"]

    def test_a_deletion_leaves_no_row_and_a_mistyped_id_makes_none(self, app):
        g = app.start(chain(n=ask("a")))
        app.call(g.graph.checkpointer, "delete_thread", "t")
        g.refused(ResumeError, Command(resume="yes"))
        app.call(g.graph.checkpointer, "delete_thread", "t")
        with contextlib.closing(sqlite3.connect(app.address)) as conn:
            tables = ("checkpoints", "writes")
            assert [conn.execute(f"SELECT * FROM {table}").fetchall() for table in tables] == [
                [],
                [],
            ]

    def test_purge_leaves_a_thread_whose_new_input_is_not_stored_yet(self, app):
        chat(app).invoke({"log": ["hello"]})
        with App(app.kind, app.address, app.is_async, "exit") as exiting:
            worker = Child(exiting, send_and_stand, reached := CONTEXT.Event(), 2.5)
        assert reached.wait(30)
        arguments = {"older_than": timedelta(0), "keep_events": False}
        assert app.call(StatusSaver(app.inner), "purge", **arguments) == 0
        assert worker.result()["log"] == ["hello", "first"]
        assert app.call(StatusSaver(app.inner), "purge", **arguments) == 1
        assert list(app.iterate(app.inner, "list", None)) == []


@pytest.mark.parametrize("store", ["mongodb"])
@pytest.mark.parametrize("side", ["ainvoke"])
@pytest.mark.slow
def test_a_node_that_blocks_its_event_loop_is_not_taken_for_dead(app, quick):
    worker = Child(app, block_the_event_loop, reached := CONTEXT.Event())
    assert reached.wait(30)
    assert chat(app).invoke({"log": ["second"]})["log"] == ["first", "second"]
    assert worker.result() == {"log": ["first"]}


def test_prune_removes_old_claims(statement_mode, side, durability):
    with open_app("pool", statement_mode, side == "ainvoke", durability) as app:
        saver = StatusSaver(app.inner)
        app.call(saver, "delete_thread", "t")
        for turn in range(30):
            chat(app).invoke({"log": [turn]})
        app.call(saver, "prune", ["t"])
        left = list(app.iterate(app.inner, "list", T))
        assert (len(left), sum(len(saved.pending_writes) for saved in left)) == (2, 14)
        assert chat(app).invoke({"log": [30]})["log"] == list(range(31))
        assert app.call(saver, "purge", older_than=timedelta(0), keep_events=False) >= 1
        assert list(app.iterate(app.inner, "list", T)) == []


@pytest.mark.parametrize("store", ["outside"])
@pytest.mark.parametrize("limit", [None, 1, 4, 100])
def test_a_listing_shows_no_claims(app, limit):
    for turn in range(20):
        chat(app).invoke({"log": [turn]})
    listed = list(app.iterate(StatusSaver(app.inner), "list", T, limit=limit))
    own = app.iterate(app.inner, "list", config(checkpoint_ns=""), limit=limit)
    assert [saved.config for saved in listed] == [saved.config for saved in own]


@pytest.mark.parametrize("store", ["memory"])
def test_a_saver_that_buffers_writes_takes_input_and_refuses_a_resume_at_once(app):
    buffered = []

    class Buffering(Forwarding):
        def put_writes(self, *args):
            buffered.append(args)

        async def aput_writes(self, *args):
            buffered.append(args)

    builder = chain(n=ask("a"))
    saver = StatusSaver(Buffering(app.inner), lock_timeout=math.inf)
    g = Graph(app, builder.compile(checkpointer=saver))
    g.invoke({})
    for args in buffered:
        app.inner.put_writes(*args)
    error = g.refused(ResumeError, Command(resume="yes"), match="buffers writes.*lock=None")
    assert error.reason == "no_lock"
    g = Graph(app, builder.compile(checkpointer=StatusSaver(saver, lock=None)))
    assert g.resume("yes")["log"] == ["a=yes"]


def test_a_sync_run_reads_only_on_its_callers_thread(durability):
    readers = set()

    class ConnectionForEachThread(Forwarding):
        def get_tuple(self, config):
            readers.add(threading.current_thread())
            return super().get_tuple(config)

    saver = StatusSaver(ConnectionForEachThread(InMemorySaver()))
    graph = chain(n=ask("a"), slow=lambda state: time.sleep(1.2)).compile(checkpointer=saver)
    graph.invoke({}, T)
    assert graph.invoke(Command(resume="yes"), T)["log"] == ["a=yes"]
    saver.delete_thread("t")
    assert readers == {threading.current_thread()}


def test_a_saver_that_ignores_namespaces_is_not_overwritten(durability):
    class OneNamespace(Forwarding):
        def get_tuple(self, config):
            return super().get_tuple(at_top_level(config))

        def put(self, config, *args):
            return super().put(at_top_level(config), *args)

    def at_top_level(config):
        return {"configurable": {**config["configurable"], "checkpoint_ns": ""}}

    graph = chain(n=lambda state: None).compile(StatusSaver(OneNamespace(InMemorySaver())))
    graph.invoke({"log": [1]}, T)
    assert graph.invoke({"log": [2]}, T)["log"] == [1, 2]
    with pytest.raises(ResumeError, match="ignores checkpoint_ns"):
        graph.invoke(None, T)


@pytest.mark.parametrize("store", ["inside"])
class TestInOneProcess:
    @pytest.fixture
    def g(self, app):
        """Each node fails once."""
        blips = [fails(), fails()]
        builder = chain(a=lambda s: [ask("a")(s), blips[0]()][0], b=lambda s: blips[1]())
        return Graph(
            app, builder.compile(checkpointer=StatusSaver(Forwarding(app.inner), lock_timeout=1))
        )

    def test_a_repeat_continues_a_run_that_has_stored_an_error(self, g):
        (question,) = g.invoke({})["__interrupt__"]
        command = Command(resume={question.id: "yes"})
        g.fail(command)
        g.fail(command)
        assert g.invoke(command)["log"] == ["a=yes"]

    def test_an_answer_inside_the_stream_loop_does_not_wait_for_its_own_claim(self, app):
        saver = StatusSaver(Forwarding(app.inner), lock_timeout=5)
        g = Graph(app, chain(n=ask("a", "b")).compile(checkpointer=saver))
        g.invoke({})
        for chunk in g.stream(Command(resume="A")):
            assert g.resume({chunk["__interrupt__"][0].id: "B"})["log"] == ["a=A", "b=B"]

    def test_the_step_of_a_dead_claim_can_be_given_up(self, app, g, monkeypatch):
        monkeypatch.setattr(claim_lock, "SILENCE_LIMIT", 0.2)
        g.invoke({})
        assert ops.run(g.graph.checkpointer._store.locks.lease(T, Need())).lock.acquire()
        g.update(None, END)
        assert g.invoke({"log": ["new"]})["__interrupt__"][0].value == "a"
        with contextlib.suppress(Boom):
            g.answer("a", "yes")
        assert app.answers()[0].outcome == "used"


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_where_a_lock_works_no_claim_is_made(app):
    app.start(chain(n=ask("a"))).resume("yes")
    assert "claim" not in repr(list(app.iterate(app.inner, "list", T)))


@pytest.mark.parametrize("store", ["habits"])
def test_a_store_that_allows_neither_a_lock_nor_a_claim_refuses_the_resume(app):
    app.inner._redis = None
    g = app.start(chain(n=ask("a")))
    assert g.refused(ResumeError, Command(resume="yes"), match="lock=None").reason == "no_lock"
    assert app.compile(chain(n=ask("a")), lock=None).resume("yes")["log"] == ["a=yes"]


@pytest.mark.parametrize("store", ["habits"])
def test_one_process_without_a_lock_or_a_claim_pays_once_for_a_double_click(app):
    class Slow(Forwarding):
        """Both clicks have time to read the thread before either has stored its answer."""

        def put_writes(self, *args):
            time.sleep(0.2)
            super().put_writes(*args)

        async def aput_writes(self, *args):
            await asyncio.sleep(0.2)
            await super().aput_writes(*args)

    paid = []
    builder = chain(pay=lambda state: paid.append(interrupt("pay")))
    id = app.start(builder).id_of("pay")
    g = Graph(app, builder.compile(checkpointer=StatusSaver(Slow(app.inner), lock=None)))
    clicks = [app.background(g.resume, {id: "yes"}) for _ in range(2)]
    reasons = [error.reason for click in clicks if (error := click.exception())]
    assert (paid, reasons) == (["yes"], ["repeat"])


def test_on_redis_set_nx_picks_one_of_many_claims(durability):
    redis = pytest.importorskip("redis")
    with servers.required(servers.redis()) as uri, redis.Redis.from_url(uri) as client:
        saver = RedisLikeSaver()
        saver._redis = client
        put_writes = saver.put_writes
        saver.put_writes = lambda *args: time.sleep(0.02) or put_writes(*args)
        wrapped = StatusSaver(saver)
        chain(n=ask("a")).compile(checkpointer=wrapped).invoke({}, T)
        locks = [ops.run(wrapped._store.locks.lease(T, Need())).lock for _ in range(8)]
        for _ in range(2):
            with ThreadPoolExecutor(8) as pool:
                attempts = list(pool.map(lambda lock: lock.acquire(), locks))
            (winner,) = [lock for lock, won in zip(locks, attempts, strict=True) if won]
            winner.release().result()
            locks.remove(winner)
            assert client.keys() == []


@pytest.mark.parametrize("store", ["mariadb"])
@pytest.mark.parametrize("own_lock", [False, True])
def test_on_mysql_two_spellings_have_one_winner_and_one_key(app, own_lock):
    class Lock:
        def acquire(self, thread_id):
            return not locked.append(thread_id)

        def release(self, thread_id):
            pass

    keys, locked, blip = set(), [], fails()
    builder = chain(n=lambda state: [interrupt("pay"), keys.add(get_answer().key), blip()][-1])
    g = app.compile(builder, **({"lock": Lock()} if own_lock else {}))
    (question,) = g.invoke({}, config("Order"))["__interrupt__"]
    g.fail(Command(resume={question.id: "yes"}), config("ORDER"))
    g.invoke(None, config("order"))
    assert keys == {record.key for record in app.answers(config("oRDER"))} and len(keys) == 1
    assert set(locked) == ({"Order"} if own_lock else set())
