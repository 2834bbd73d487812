"""A lock covers exactly its thread, for exactly as long as its run or its transaction."""

import asyncio
import contextlib
import gc
import os
import pwd
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import psycopg
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import interrupt

from status_saver import PostgresLock, ResumeError, StatusSaver
from status_saver import _ops as ops
from status_saver._locks.sqlite import FileLock

from ..support import servers
from ..support.app import App, Graph, T, open_app
from ..support.graphs import chain, say
from ..support.payments import (
    PAID,
    arm,
    go_on,
    holders,
    other_worker,
    own_lock_function,
    paused,
    paying,
    sql,
    until,
)
from ..support.processes import CONTEXT, Child
from ..support.savers import Forwarding

pytestmark = [pytest.mark.processes]
SHARED = pytest.mark.parametrize("store", ["sqlite", "postgres", "pool", "pgbouncer"])
ONE_CONNECTION = pytest.mark.parametrize("store", ["postgres", "pipeline", "pgbouncer"])


@pytest.fixture
def app(store, address, side):
    with open_app(store, address, side == "ainvoke", "sync") as app:
        yield app


def execute(app, statement):
    app.do(app.inner.conn.execute, statement)
    if app.inner.pipe:
        app.do(app.inner.pipe.sync)


@ONE_CONNECTION
@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_inside_a_transaction_the_lock_lasts_until_it_ends(app, end):
    paying(app).invoke({"log": []})
    execute(app, "BEGIN")
    assert paying(app).resume("yes") == PAID
    assert other_worker(app) == "busy"
    execute(app, end)
    assert holders(app.address) == []
    assert ("__interrupt__" in other_worker(app)) == (end == "ROLLBACK")


@pytest.mark.parametrize("store", ["postgres"])
def test_without_autocommit_a_node_that_commits_keeps_the_lock(app):
    conn, seen = app.inner.conn, []
    app.do(conn.set_autocommit, False)
    look = lambda state: seen.append(len(holders(app.address)))  # noqa: E731
    app.start(chain(commit=lambda state: app.do(conn.commit), look=look))
    app.do(conn.commit)
    assert (seen, holders(app.address)) == ([1], [])


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.parametrize("begun", ["before the run", "by the node"])
def test_a_transaction_that_is_aborted_leaves_no_lock(app, begun):
    def bad_query():
        if begun == "by the node":
            execute(app, "BEGIN")
        execute(app, "SELECT 1 / 0")

    g = paused(app, bad_query)
    if begun == "before the run":
        execute(app, "BEGIN")
    with pytest.raises(psycopg.Error):
        g.resume("yes")
    execute(app, "ROLLBACK")
    until(lambda: holders(app.address) == [])


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("own_lock", [False, True])
@pytest.mark.filterwarnings("ignore:This run is inside a transaction")
def test_a_resume_that_would_read_an_old_snapshot_is_refused(app, level, own_lock):
    options = {"lock": PostgresLock(app.address)} if own_lock else {}
    execute(app, f"BEGIN ISOLATION LEVEL {level}")
    g = paused(app, **options)  # new input is not
    assert g.refused(ResumeError, None, match=level).reason == "isolation_level"
    execute(app, "COMMIT")
    execute(app, f"SET default_transaction_isolation = '{level}'")
    assert g.resume("yes") == PAID


@pytest.mark.parametrize("store", ["postgres"])
def test_a_lock_that_cannot_last_until_the_commit_says_so(app):
    g = paused(app, lock=PostgresLock(app.address))
    execute(app, "BEGIN")
    with pytest.warns(RuntimeWarning, match="inside a transaction.*not kept apart"):
        assert g.resume("yes") == PAID


@pytest.mark.parametrize("kind", ["postgres", "pool"])
def test_the_lock_follows_the_search_path_of_each_request(kind, postgres, postgres_server, side):
    options = {"pool_size": 1} if kind == "pool" else {}
    with (
        servers.schema(postgres_server) as tenant,
        open_app(kind, postgres, side == "ainvoke", "sync", **options) as app,
    ):
        seen = []
        g = paused(app, lambda: seen.append((len(holders(postgres)), len(holders(tenant)))))
        g.resume("yes")
        conn = app.do(app.inner.conn.getconn) if kind == "pool" else app.inner.conn
        app.do(conn.execute, f"SET search_path = {sql(tenant, 'SELECT current_schema()')[0]}")
        if kind == "pool":
            app.do(app.inner.conn.putconn, conn)
        g.invoke({"log": []})
        assert (g.resume("yes"), seen) == (PAID, [(1, 0), (0, 1)])


@pytest.mark.parametrize("store", ["memory"])
def test_savers_whose_store_is_unknown_take_turns_and_separate_memories_do_not(app):
    def request(inner, during=lambda: None):
        builder = chain(pay=lambda s: [{"log": [interrupt("pay")]}, during()][0])
        return Graph(app, builder.compile(checkpointer=StatusSaver(inner, lock_timeout=0.1)))

    def meanwhile(inner):
        return lambda: seen.append(app.background(request(inner).invoke, None).exception())

    seen, apart = [], InMemorySaver()
    request(apart).invoke({"log": []})
    for first, second in ((Forwarding(app.inner), Forwarding(app.inner)), (app.inner, apart)):
        request(first).invoke({"log": []})
        request(first, meanwhile(second)).resume("yes")
    assert [error and error.reason for error in seen] == ["busy", None]


def fork_and_stand(app, children):
    def during():
        if (pid := os.fork()) == 0:
            children.put(os.getpid())
        time.sleep(60)
        os._exit(pid)

    paying(app, during).resume("yes")


@SHARED
def test_the_lock_ends_with_its_worker_though_a_child_lives_on(app):
    paused(app)
    children = CONTEXT.SimpleQueue()
    worker = Child(app, fork_and_stand, children)
    child = children.get()
    try:
        assert go_on(app, {}) == "busy"  # the child has not ended its parent's lock either
        worker.process.kill()
        assert go_on(app, {"lock_timeout": 20}) == PAID
    finally:
        os.kill(child, signal.SIGKILL)
        worker.result()


def test_a_timeout_that_ends_the_event_loop_leaves_no_lock():
    calls, gave_up = [], threading.Event()

    class SlowLock:
        def acquire(self, thread_id):
            calls.append("acquire")
            return gave_up.wait(30)  # the reply is on its way

        def release(self, thread_id):
            calls.append("release")

    graph = chain(n=say("n")).compile(checkpointer=StatusSaver(InMemorySaver(), lock=SlowLock()))
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(graph.ainvoke(None, T), 0.2))
    gave_up.set()
    until(lambda: calls == ["acquire", "release"])


@pytest.mark.parametrize("store", ["memory"])
@pytest.mark.parametrize("side", ["invoke"])
def test_the_lock_of_a_run_whose_event_loop_was_closed_is_freed_for_other_workers(app, postgres):
    saver = app.saver(lock=PostgresLock(postgres))
    stream = chain(a=say("a"), b=say("b")).compile(checkpointer=saver).astream({"log": []}, T)

    async def begin():
        await anext(stream)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(begin())
        assert len(holders(postgres)) == 1
    until(lambda: holders(postgres) == [])


def press_ctrl_c_while_locking(app, uri):
    def press():
        until(lambda: holders(uri, "wait_event") == ["PgSleep"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    g = paused(app)
    arm(uri)
    app.background(press)
    with pytest.raises(KeyboardInterrupt):
        g.resume("yes")
    until(lambda: holders(uri) == [])
    return g.resume("yes")


@pytest.mark.parametrize("kind", ["postgres", "pool"])
def test_ctrl_c_while_the_lock_is_being_taken_leaves_none(kind, postgres):
    slow = "PERFORM pg_catalog.pg_try_advisory_lock(key), pg_sleep(1); RETURN true;"
    with own_lock_function(postgres, f"IF ARMED THEN {slow} END IF;") as uri:
        assert (
            Child(App(kind, uri, False, "sync"), press_ctrl_c_while_locking, uri).result() == PAID
        )


@SHARED
@pytest.mark.parametrize("side", ["invoke"])
def test_a_dropped_stream_may_be_collected_in_the_middle_of_a_read(app):
    class Collects(JsonPlusSerializer):
        def loads_typed(self, data):
            if cycle:
                cycle.clear()
                gc.collect()
            return super().loads_typed(data)

    cycle, app.inner.serde = [], Collects()
    g = paused(app)
    next(stream := g.graph.stream(None, T, stream_mode="values"))
    cycle.append(stream)
    del stream
    assert g.waiting == ["pay"] and not cycle
    assert "__interrupt__" in other_worker(app, lock_timeout=20)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes two users")
@pytest.mark.parametrize("made_before", [False, True])
def test_a_lock_file_that_root_made_belongs_to_the_owner_of_the_database(side, made_before):
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "runs.db")).touch(0o640)
        os.chown(path, user.pw_uid, user.pw_gid)
        if made_before:
            Path(f"{path}-locks").touch(0o600)
        with open_app("sqlite", path, side == "ainvoke", "sync") as app:
            paused(app)
        found = os.stat(f"{path}-locks")
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == (user.pw_uid, user.pw_gid, 0o640)


@pytest.mark.parametrize("store", ["sqlite"])
def test_a_backup_that_reads_the_lock_file_lets_nobody_in(app, tmp_path):
    def back_up():
        shutil.copy(f"{app.address}-locks", tmp_path / "backup")
        seen.append(other_worker(app))

    seen = []
    assert (paused(app, back_up).resume("yes"), seen) == (PAID, ["busy"])


@pytest.mark.parametrize("store", ["memory"])
def test_a_lock_that_fails_stops_every_run(app):
    class Broken:
        def acquire(self, thread_id):
            raise ConnectionError("no route")

        release = acquire

    paused(app)
    g = paying(app, lock=Broken(), protect_pauses=False)
    g.refused(ConnectionError, None)
    g.refused(ConnectionError, {"log": []})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a lock without taking it")
def test_a_file_lock_is_released_while_another_thread_keeps_the_file_open(tmp_path):
    first, second = (FileLock(str(tmp_path / "runs.db"), thread) for thread in "ab")
    assert first.acquire() and second.acquire()
    first.release()
    assert (ops.run(first.is_held()), ops.run(second.is_held())) == (False, True)
    second.release()
