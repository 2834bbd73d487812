"""Workers that no lock keeps apart take turns by claims in the store."""

import asyncio
import contextlib
import os
import signal
import time

import pytest
from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import ResumeError, StatusSaver, ThreadBusyError, get_answer
from status_saver import _io as io

from .support import servers
from .support.app import Graph, T, open_app
from .support.graphs import Boom, ask, chain, config, fails, fan
from .support.habits import RedisLikeSaver
from .support.payments import until
from .support.processes import CONTEXT, Child, note
from .support.savers import Forwarding

pytestmark = [pytest.mark.processes, pytest.mark.parametrize("durability", ["async"])]
ROUNDS = 10


@pytest.fixture(params=["pgbouncer", "mongodb", "mariadb", "valkey"])
def unlocked(request, side, durability):
    if request.param == "valkey":
        pytest.importorskip("langgraph_checkpoint_aws")
    elif request.param != "pgbouncer":
        pytest.importorskip(f"langgraph.checkpoint.{request.param.replace('mariadb', 'mysql')}")
    kind = "pool" if request.param == "pgbouncer" else request.param
    address = request.getfixturevalue(request.param)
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


@pytest.mark.parametrize("where", ["gate", "pay"])
@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.slow
def test_a_run_elsewhere_is_not_taken_for_a_crash_unless_the_caller_says_so(
    unlocked, tmp_path, where, dies
):
    g = standing(unlocked, tmp_path, where, lock_timeout=0.1)
    (question,) = g.invoke({})["__interrupt__"]
    worker = Child(unlocked, stand, tmp_path, where, question.id)
    until((tmp_path / "reached").exists)
    if dies:
        os.kill(worker.process.pid, signal.SIGKILL)
    assert g.refused(ResumeError, Command(resume={question.id: "yes"})).reason == "repeat"
    g.refused(ThreadBusyError, Command(resume={question.id: "no"}), match="invoke.None")
    with pytest.raises(ThreadBusyError):
        unlocked.call(g.graph.checkpointer, "cancel", "t")
    with pytest.raises(ThreadBusyError):
        g.update({"amount": 1})
    if dies:
        g.invoke(None)
    (tmp_path / "leave").touch()
    worker.result()
    assert sorted((tmp_path / "ledger").read_text().split()) == sorted(
        ["gate", "pay"] + [where] * dies
    )
    assert (unlocked.status().state, g.log) == ("done", ["yes"])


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

    def test_the_step_of_a_dead_claim_can_be_given_up(self, app, g):
        g.invoke({})
        dead = g.graph.checkpointer._locks
        taken = io.run(dead.lease(T, is_async=False, resumes=True)).lock.acquire()
        assert taken.result()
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
        locks = [
            io.run(wrapped._locks.lease(T, is_async=False, resumes=True)).lock for _ in range(8)
        ]
        for round in (1, 2):
            attempts = [lock.acquire() for lock in locks]
            (winner,) = [lock for lock, won in zip(locks, attempts, strict=True) if won.result()]
            winner.release().result()
            locks.remove(winner)
            assert len(client.keys()) == round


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
