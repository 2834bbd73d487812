"""Behind PgBouncer in transaction mode, the lock works as it does on a direct connection."""

import contextlib
import time

import psycopg
import pytest
from langgraph.types import Command

from status_saver import PostgresLock, StatusSaver, ThreadBusyError

from ..support import command, servers
from ..support.app import App, T, open_app
from ..support.graphs import config
from ..support.payments import PAID, holders, other_worker, paused, paying, sql, until
from ..support.processes import CONTEXT, Child

pytestmark = [pytest.mark.processes, pytest.mark.parametrize("durability", ["sync"])]
POOLED = pytest.mark.parametrize("store", ["pgbouncer", "pgbouncer pool"])
OPEN_TRANSACTIONS = """
    SELECT pid FROM pg_stat_activity WHERE query LIKE '%advisory%' AND state LIKE 'idle in%'
"""


@contextlib.contextmanager
def behind(postgres, side, **pooler):
    with (
        servers.required(servers.pgbouncer(postgres, **pooler)) as uri,
        open_app("pgbouncer", uri, side == "ainvoke", "sync") as app,
    ):
        yield app


@POOLED
def test_pooled_and_direct_workers_keep_each_other_out(app, postgres):
    seen = []
    with App("postgres", postgres, app.is_async, "sync") as direct:
        for holder, other in ((app, direct), (direct, app)):
            paused(holder, lambda other=other: seen.append(other_worker(other))).resume("yes")
    assert seen == ["busy", "busy"]
    assert "claim" not in repr(list(app.iterate(app.inner, "list", T)))


def stand(app, reached):
    paying(app, lambda: [reached.set(), time.sleep(60)]).resume("yes")


@POOLED
def test_a_killed_workers_thread_is_recovered(app):
    g = paused(app)
    worker = Child(app, stand, reached := CONTEXT.Event())
    assert reached.wait(30)
    assert (app.status().reason, g.recover()) == ("running", False)
    worker.process.kill()
    until(lambda: app.status().reason == "stopped")
    assert (g.recover(), g.log) == (True, ["yes"])


@POOLED
def test_the_transaction_keeps_no_snapshot_and_ends_with_the_last_lock(app, postgres):
    seen = []
    paused(app, lambda: seen.extend(holders(postgres, "(state, backend_xmin)::text"))).resume("yes")
    assert seen == ['("idle in transaction",)']
    assert (holders(postgres), sql(postgres, OPEN_TRANSACTIONS)) == ([], [])


@POOLED
def test_the_lock_outlasts_the_end_of_another_run_in_the_process(app, postgres):
    def approve_another():
        paying(app).invoke({"log": []}, config("other"))
        seen.append((len(holders(postgres)), holders(postgres, thread_id="other")))

    seen = []
    paused(app, lambda: app.background(approve_another).result()).resume("yes")
    assert seen == [(1, [])]


def test_savers_with_a_connection_each_pin_one_server_connection(postgres, side, durability):
    with behind(postgres, side, size=2) as app, App(app.kind, app.address, False, "sync") as other:
        second = paying(other, lock_timeout=0)
        second.invoke({"log": []}, config("other"))
        results = []

        def meanwhile():
            results.append(app.background(second.resume, "yes", config("other")).result())

        assert (paused(app, meanwhile).resume("yes"), results) == (PAID, [PAID])


def test_a_timeout_for_idle_transactions_does_not_end_the_lock(side, durability):
    settings = [
        "idle_in_transaction_session_timeout = 100",
        "default_transaction_isolation = serializable",
    ]
    with (
        servers.Cluster(settings=settings) as cluster,
        servers.schema(cluster.uri) as uri,
        behind(uri, side) as app,
    ):
        seen = []
        g = paused(app, lambda: [time.sleep(0.4), seen.extend(holders(uri, "backend_xmin"))])
        assert (g.resume("yes"), seen) == (PAID, [None])


def test_a_failed_statement_loses_no_lock_and_leaks_none(postgres, pgbouncer, durability):
    with contextlib.closing(PostgresLock(pgbouncer)) as lock:
        assert lock.acquire("t")
        connection = lock._lock_connection
        failing = connection.worker.submit(lambda: connection._raw.query("SELECT 1 / 0"))
        assert isinstance(failing.exception(), psycopg.errors.DivisionByZero)
        assert lock.acquire("other") and len(holders(postgres)) == 1
        lock.release("t")
        lock.release("other")
        assert (holders(postgres), sql(postgres, OPEN_TRANSACTIONS)) == ([], [])


def approve(app, thread_id, start):
    g = paying(app, lambda: time.sleep(0.1))
    start.wait()
    g.invoke({"log": []}, config(thread_id))
    return g.resume("yes", config(thread_id))


@pytest.mark.slow
def test_more_workers_than_server_connections_all_finish(postgres, side, durability):
    with behind(postgres, side, size=2) as app:
        start = CONTEXT.Barrier(8)
        workers = [Child(app, approve, str(n), start) for n in range(8)]
        assert [worker.result() for worker in workers] == [PAID] * 8


@pytest.mark.slow
def test_a_pool_of_one_connection_is_named_as_the_cause(postgres, side, durability):
    with behind(postgres, side, size=1) as app:
        paying(app, lock_timeout=0).refused(ThreadBusyError, {}, match="default_pool_size")
        assert holders(postgres) == []


@pytest.mark.slow
def test_a_busy_pool_makes_a_run_wait_and_not_claim(postgres, side, durability):
    with behind(postgres, side, size=2) as app, contextlib.ExitStack() as hogs:
        g = paused(app)
        for _ in range(2):
            hogs.enter_context(psycopg.connect(app.address)).execute("SELECT 1")
        resume = app.background(g.resume, "yes")
        time.sleep(3)
        hogs.close()
        assert resume.result() == PAID
        assert "claim" not in repr(list(app.iterate(app.inner, "list", T)))


def test_statement_mode_gets_claims_and_no_recovery(postgres, statement_mode, side, durability):
    with open_app("pgbouncer", statement_mode, side == "ainvoke", "sync") as app:
        seen = []
        g = paused(app, lambda: seen.append((other_worker(app), app.status().reason)))
        assert (g.invoke(Command(resume="yes")), seen) == (PAID, [("busy", "running")])
        with pytest.raises(ValueError, match="no lock keeps other workers out"):
            app.call(StatusSaver(app.inner), "recover", g.graph, "t")
    with pytest.raises(ValueError, match="allows no transaction"):
        PostgresLock(statement_mode).acquire("t")


@pytest.mark.parametrize("store", ["pgbouncer"])
@pytest.mark.parametrize("side", ["invoke"])
def test_the_command_sees_the_lock_and_prunes(app):
    seen = []
    g = paused(app, lambda: seen.append(command.run("show", app.address, "t", "--json").stdout))
    g.resume("yes")
    assert '"reason": "running"' in seen[0]
    assert (command.run("prune", app.address, "--yes").returncode, len(g.history())) == (0, 1)
