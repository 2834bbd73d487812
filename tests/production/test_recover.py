"""Telling a live run from a dead one, and going on with the dead one alone."""

import asyncio
import collections
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langgraph.errors import GraphRecursionError
from langgraph.types import Command

from status_saver import PostgresLock, StatusSaver

from ..support.app import Graph
from ..support.graphs import ask, chain, config, fails, fan, say
from ..support.processes import Child, note
from ..support.savers import Forwarding, open_saver

SHARED = pytest.mark.parametrize("store", ["sqlite", "postgres", "pool"])
EACH_STEP = pytest.mark.parametrize("durability", ["sync"])


@pytest.fixture(autouse=True)
def with_a_lock_that_can_be_seen(store):
    if store not in ("memory", "sqlite", "postgres", "pool", "pipeline", "encrypted"):
        pytest.skip("here recover is behind another wrapper, or needs a lock of the user's")


def where(app, thread="t", **options):
    status = app.call(app.saver(**options), "status", thread)
    return status.state, status.reason


def stop_unrecorded(app, builder, **stops):
    """A bare saver stops with nothing on record, which leaves what a crash at that point would."""
    app.compile(builder, bare=True).invoke({"log": []}, config(tenant="acme"), **stops)


class OwnLock:
    def __init__(self):
        self.lock = threading.Lock()

    def acquire(self, thread_id):
        return self.lock.acquire(blocking=False)

    def release(self, thread_id):
        self.lock.release()


@EACH_STEP
def test_a_live_run_is_seen_and_left_alone(app):
    inside, leave = threading.Event(), threading.Event()
    g = app.compile(chain(n=lambda s: (inside.set(), leave.wait(30), {"log": ["n"]})[-1]))
    with ThreadPoolExecutor() as pool:
        run = pool.submit(g.invoke, {"log": []})
        inside.wait(30)
        while not app.count():
            time.sleep(0.01)
        try:
            assert where(app) == ("pending", "running") and g.recover() is False
            assert [thread.reason for thread in app.threads()] == ["running"]
        finally:
            leave.set()
        assert run.result() == {"log": ["n"]}
    assert where(app) == ("done", None)


def test_a_stopped_thread_goes_on_with_its_metadata_and_the_given_context(app):
    def second(state, config, runtime):
        return {"log": [config["metadata"]["tenant"], runtime.context, where(app)[1]]}

    builder = chain(a=say("a"), b=second)
    stop_unrecorded(app, builder, interrupt_before=["b"])
    g = app.compile(builder)
    assert where(app) == ("pending", "stopped")
    assert g.recover("t", context="db") is True
    assert g.log == ["a", "acme", "db", "running"]
    assert (g.recover(), where(app)) == (False, ("done", None))
    assert app.status().metadata == {"tenant": "acme"}


@pytest.mark.parametrize("stop", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
@pytest.mark.parametrize("how", ["at run time", "compiled", "unrecorded", "unrecorded below"])
def test_no_breakpoint_is_passed(app, stop, how):
    builder, compiled = chain(a=say("a"), b=say("b")), {} if how == "at run time" else stop
    if how == "unrecorded below":
        builder, compiled = chain(team=builder.compile(**stop)), {}
    first = app.compile(builder, bare=how.startswith("unrecorded"), **compiled)
    first.invoke({"log": []}, **stop if how == "at run time" else {})
    before = app.stored()
    assert where(app) == ("pending", "stopped" if how.startswith("unrecorded") else "breakpoint")
    assert app.compile(builder, **compiled).recover() is False
    assert app.stored() == before


def test_a_recovered_run_stops_at_the_next_breakpoint(app):
    builder = chain(a=say("a"), b=say("b"), c=say("c"))
    stop_unrecorded(app, builder, interrupt_before=["b"])
    g = app.compile(builder, interrupt_before=["c"])
    assert (g.recover(), g.recover(), g.log) == (True, False, ["a", "b"])
    assert where(app) == ("pending", "breakpoint")


def test_what_a_person_or_an_error_stopped_is_left(app):
    g = app.start(chain(n=ask("pay"), m=fails(), last=say("last")))
    assert (where(app), g.recover()) == (("waiting", None), False)
    with contextlib.suppress(ConnectionError):
        g.resume("yes")
    assert (where(app), g.recover()) == (("failed", None), False)
    g.update({"log": ["fixed"]}, "m")
    assert (where(app), g.recover()) == (("pending", "edited"), False)
    assert app.call(app.saver(), "cancel", "t").reason == "cancelled"
    assert (where(app), g.recover()) == (("done", "cancelled"), False)


def test_a_run_that_reached_its_recursion_limit_is_not_sent_round_again(app):
    g = app.compile(chain(n=say("n")).add_edge("n", "n"))
    with pytest.raises(GraphRecursionError):
        g.invoke({"log": []}, {**config(), "recursion_limit": 3})
    assert (where(app), g.recover(), len(g.log)) == (("pending", "stopped"), False, 3)


@EACH_STEP
def test_locks_that_cannot_see_or_cannot_exclude(app, caplog):
    builder = chain(a=say("a"), b=say("b"))
    stop_unrecorded(app, builder, interrupt_before=["b"])
    for saver in (StatusSaver(app.inner, lock=None), StatusSaver(Forwarding(app.inner))):
        assert app.call(saver, "status", "t").reason == "unknown"
        with pytest.raises(ValueError, match="no lock keeps other workers out"):
            app.call(saver, "recover", builder.compile(checkpointer=saver), "t")
    with pytest.raises(TypeError, match="compiled with this StatusSaver"):
        app.call(app.saver(), "recover", app.compile(builder, bare=True).graph, "t")
    assert app.compile(chain(other=say("x"))).recover() is False
    assert "this graph has no ['b']" in caplog.text
    lock = OwnLock()
    g = app.compile(builder, lock=lock)
    with pytest.raises(LookupError):
        g.recover("nobody")
    with lock.lock:
        assert (where(app, lock=lock), g.recover()) == (("pending", "unknown"), False)
    assert (g.recover(), g.log, lock.lock.locked()) == (True, ["a", "b"], False)


@EACH_STEP
@pytest.mark.parametrize("store", ["sqlite"])
def test_a_postgres_lock_sees_other_workers(app, postgres):
    stop_unrecorded(app, chain(a=say("a")), interrupt_before=["a"])
    with contextlib.closing(PostgresLock(postgres)) as ours:
        with contextlib.closing(PostgresLock(postgres)) as theirs:
            assert theirs.acquire("t") and where(app, lock=ours) == ("pending", "running")
            theirs.release("t")
        assert where(app, lock=ours) == ("pending", "stopped")


def pipeline(app, folder, dies_at=None):
    """Each task notes that it has finished, or kills its worker before it can."""

    def work(name):
        def node(state, config):
            thread_id = config["configurable"]["thread_id"]
            if name == dies_at:
                while name == "right" and app_has_left(thread_id):
                    time.sleep(0.002)
                os.kill(os.getpid(), signal.SIGKILL)
            note(Path(folder) / "finished", f"{thread_id} {name}")
            return {"log": [name]}

        return node

    def app_has_left(thread_id):
        return "left" in app.status(thread_id).next

    builder = chain(first=work("first"), left=work("left"))
    builder.add_node("right", work("right")).add_edge("first", "right")
    builder.add_node("last", work("last")).add_edge(["left", "right"], "last")
    builder.add_node("gate", lambda s: ask("pay")(s) if s["amount"] else {})
    return app.compile(builder.add_edge("last", "gate"))


def die(app, folder, number, node):
    pipeline(app, folder, node).invoke({"amount": number % 2}, config(f"t{number}"))


def sweep(app, folder):
    g, recovered = pipeline(app, folder), []
    while True:
        over = (Path(folder) / "over").exists()
        threads = list(app.threads("pending"))
        recovered += [t.thread_id for t in threads if g.recover(t.config)]
        if over and not threads:
            return recovered
        time.sleep(0.3)


@pytest.mark.processes
@EACH_STEP
@pytest.mark.parametrize("store, side", [("sqlite", "invoke"), ("postgres", "ainvoke")])
@pytest.mark.slow
def test_three_sweepers_finish_200_threads_whose_workers_were_killed(app, tmp_path):
    draw = random.Random(0)
    sweepers = [Child(app, sweep, tmp_path) for _ in range(3)]
    try:
        for start in range(0, 200, 4):
            deaths = [(n, draw.choice(["first", "right", "last"])) for n in range(start, start + 4)]
            workers = [Child(app, die, tmp_path, *death) for death in deaths]
            assert [worker.result() for worker in workers] == [None] * 4
    finally:
        (tmp_path / "over").touch()
    recovered = [id for sweeper in sweepers for id in sweeper.result()]
    assert sorted(recovered) == sorted(f"t{n}" for n in range(200))
    assert (app.count("done"), app.count("waiting")) == (100, 100)
    finished = collections.Counter((tmp_path / "finished").read_text().splitlines())
    assert (len(finished), set(finished.values())) == (800, {1})


def die_with_the_answer(app):
    def node(state):
        ask("pay")(state)
        os.kill(os.getpid(), signal.SIGKILL)

    app.compile(fan(n=node)).resume("yes")


@pytest.mark.processes
@SHARED
def test_an_answer_that_a_killed_worker_had_accepted_is_carried_out(app):
    g = app.compile(fan(n=ask("pay")), interrupt_before=["n"])
    g.invoke({"log": []})
    g.invoke(None)
    assert Child(app, die_with_the_answer).result() is None
    while where(app) == ("pending", "running"):  # the server has yet to see the connection go
        time.sleep(0.01)
    assert (where(app), g.recover(), g.log) == (("pending", "stopped"), True, ["pay=yes"])


@pytest.mark.parametrize("side", ["ainvoke"])
@pytest.mark.parametrize("kind", ["alone", "parallel", "entrypoint"])
def test_a_run_whose_task_was_cancelled_is_left_to_a_person(app, kind):
    entered = []

    async def slow(_):
        entered.append(True)
        await asyncio.sleep(30 if len(entered) == 1 else 0)
        return {"log": ["slow"]}

    async def start_and_cancel():
        run = asyncio.ensure_future(g.graph.ainvoke({}, config(), durability=app.durability))
        while not entered:
            await asyncio.sleep(0.01)
        run.cancel()
        await asyncio.wait([run])

    g = app.compile(fan(n=slow, **{"m": lambda s: {}} if kind == "parallel" else {}))
    g = app.entrypoint(slow) if kind == "entrypoint" else g
    app.wait(start_and_cancel())
    while where(app)[1] == "running":
        time.sleep(0.01)
    assert (where(app), g.recover()) == (("pending", "stopped"), False)
    assert g.invoke(None)["log"] == ["slow"]


@pytest.mark.parametrize("other_store", ["memory", "sqlite", "sqlite in memory", "a copy"])
def test_a_graph_on_another_store_is_refused(other_store, tmp_path):
    ran = []
    builder = chain(a=say("a"), wire=lambda state: ran.append(1))
    path = {"sqlite in memory": ":memory:"}.get(other_store, str(tmp_path / "other.db"))
    with (
        open_saver("sqlite", str(tmp_path / "runs.db")) as ours,
        open_saver("memory" if other_store == "memory" else "sqlite", path) as theirs,
    ):
        builder.compile(checkpointer=ours).invoke({"log": []}, config(), interrupt_before=["wire"])
        graph = builder.compile(checkpointer=StatusSaver(theirs))
        if other_store == "a copy":
            ours.conn.backup(theirs.conn)
        else:
            graph.invoke({"log": []}, config(), interrupt_before=["wire"])
        with pytest.raises(ValueError, match="another store"):
            StatusSaver(ours).recover(graph, "t")
    assert ran == []


@pytest.mark.parametrize("store", ["memory"])
def test_after_a_deploy_recover_needs_to_be_told_that_the_graph_is_the_right_one(app):
    g = app.start(chain(gate=ask("pay"), pay=say("paid")))
    stream = g.stream(Command(resume="yes"), durability="sync")
    next(stream)
    stream.close()
    deployed = app.compile(chain(gate=ask("pay"), pay=say("paid"), mail=say("mailed")))
    assert (deployed.recover(), deployed.recover(any_graph=True)) == (False, True)
    assert deployed.log == ["pay=yes", "paid", "mailed"]


@pytest.mark.parametrize("was_approved", [False, True])
def test_a_run_that_its_caller_stopped_is_continued_only_for_approved_work(app, was_approved):
    g = app.compile(chain(first=ask("pay") if was_approved else say("a"), second=say("b")))
    stream = g.stream(Command(resume="yes") if was_approved and g.invoke({}) else {"log": []})
    next(stream)
    stream.close()
    assert (g.recover(), where(app)[0]) == ((True, "done") if was_approved else (False, "pending"))


@EACH_STEP
def test_a_thread_that_another_graph_ran_is_left_although_it_has_had_no_answer(app):
    def named(name, node):
        return Graph(app, chain(work=node).compile(checkpointer=app.saver(), name=name))

    named("payroll", fails()).fail({"log": []})
    saved = app.call(app.inner, "get_tuple", config())
    app.call(app.inner, "delete_thread", "t")  # and store it again without the error, as a crash
    versions = saved.checkpoint["channel_versions"]
    app.call(app.inner, "put", saved.parent_config, saved.checkpoint, saved.metadata, versions)
    assert named("leave", say("leave")).recover() is False
    g = named("payroll", say("paid"))
    assert (g.recover(), g.log) == (True, ["paid"])
    assert not [key for state in g.history() for key in state.metadata if key.startswith("__")]
