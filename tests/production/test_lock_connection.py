"""The connection that holds the locks, on servers that move, fail and fall silent."""

import asyncio
import contextlib
import socket
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command

from status_saver import PostgresLock, StatusSaver, ThreadBusyError
from status_saver._locks.postgres.pool_lock import PoolLock

from ..support import servers
from ..support.app import Graph, open_app
from ..support.graphs import chain, config, say
from ..support.payments import (
    PAID,
    arm,
    holders,
    other_worker,
    own_lock_function,
    paused,
    paying,
    sql,
    until,
    with_options,
)

pytestmark = pytest.mark.processes
KILL = "pg_terminate_backend(pid, 5000)"


@pytest.fixture
def pooled(side):
    """Opens an app on a pool."""
    with contextlib.ExitStack() as stack:
        yield lambda uri, kind="pool", **options: stack.enter_context(
            open_app(kind, uri, side == "ainvoke", "sync", **options)
        )


@pytest.fixture
def role(postgres):
    """The name of a role that may use the tables, with the password "first"."""
    name = f"app_{uuid.uuid4().hex}"
    (owner,) = sql(postgres, "SELECT current_user")
    sql(postgres, f"CREATE ROLE {name} LOGIN PASSWORD 'first' IN ROLE {owner}")
    yield name
    sql(postgres, f"DROP ROLE {name}")


@pytest.fixture
def spare(spare_server):
    with servers.schema(spare_server) as conninfo:
        yield conninfo


def lock_session(app, uri, column):
    """`column` of the session that holds the app's locks."""
    found = []
    paying(app).invoke({"log": []}, config("probe"))
    paying(app, lambda: found.extend(holders(uri, column, "probe"))).resume("yes", config("probe"))
    (value,) = found
    return value


@pytest.mark.parametrize("how", ["conninfo", "connection_class", "PostgresLock"])
def test_a_new_connection_has_the_password_of_the_day(pooled, postgres, role, side, how):
    now = {"user": role, "password": "first"}
    base = psycopg.AsyncConnection if side == "ainvoke" else psycopg.Connection

    class Current(base):
        @classmethod
        def connect(cls, conninfo="", **kwargs):
            return super().connect(conninfo, **{**kwargs, **now})

    def uri():
        return with_options(postgres, **now)

    app = pooled(postgres, connection_class=Current) if how == "connection_class" else pooled(uri)
    options, seen = {"lock": PostgresLock(uri)} if how == "PostgresLock" else {}, []
    g = paused(app, lambda: seen.extend(holders(postgres, "usename")), **options)
    sql(postgres, f"ALTER ROLE {role} PASSWORD 'second'")
    now["password"] = "second"
    locking = f"usename = '{role}' AND query LIKE '%pg_advisory_unlock%'"
    assert sql(postgres, f"SELECT {KILL} FROM pg_stat_activity WHERE {locking}") == [True]
    assert (g.resume("yes"), seen) == (PAID, [role])


@pytest.mark.parametrize("old_server", ["up", "down"])
def test_after_a_failover_the_lock_is_on_the_new_server(pooled, postgres, spare, old_server):
    now, seen = [postgres], []
    app = pooled(lambda: now[0])
    pid = lock_session(app, postgres, "pid")
    now[0] = spare
    app.do(app.inner.conn.drain)
    if old_server == "down":
        sql(postgres, f"SELECT pg_terminate_backend({pid}, 5000)")
    assert paused(app, lambda: seen.append(len(holders(spare)))).resume("yes") == PAID
    assert seen == [1]
    until(lambda: not sql(postgres, f"SELECT 1 FROM pg_stat_activity WHERE pid = {pid}"))


def test_a_run_whose_pool_moves_under_it_writes_no_more(pooled, postgres, spare):
    now = [postgres]
    app = pooled(lambda: now[0])

    def fail_over():
        now[0] = spare
        app.do(app.inner.conn.drain)

    with pytest.raises(psycopg.OperationalError, match="was lost"):
        paused(app, fail_over).resume("yes")
    assert sql(spare, "SELECT 1 FROM checkpoint_writes UNION SELECT 1 FROM checkpoints") == []


def test_resetting_the_pools_counters_does_not_hide_a_move(pooled, postgres, spare):
    now = [postgres]
    app = pooled(lambda: now[0])
    pool = app.inner.conn

    def fail_over():
        now[0] = spare
        connections = [app.do(pool.getconn) for _ in range(pool.max_size)]
        for connection in connections:
            app.do(connection.close)
            app.do(pool.putconn, connection)
        until(lambda: pool.get_stats()["pool_available"] == pool.max_size)
        pool.pop_stats()

    g = paused(app, fail_over)
    pool.pop_stats()
    with pytest.raises(psycopg.OperationalError, match="was lost"):
        g.resume("yes")
    assert sql(spare, "SELECT 1 FROM checkpoint_writes UNION SELECT 1 FROM checkpoints") == []


def test_a_run_whose_busy_pool_moves_under_it_writes_no_more(pooled, postgres, spare):
    """Draining a pool whose connections are all in use changes none of the pool's counters."""
    now = [postgres]
    app = pooled(lambda: now[0])
    pool = app.inner.conn

    def until_queued(count):
        until(lambda: pool.get_stats()["requests_waiting"] >= count)

    def another_request():
        app.do(pool.putconn, app.do(pool.getconn))

    def give_back_once_the_run_waits(connections):
        until_queued(2)
        for connection in connections:
            app.do(pool.putconn, connection)

    def fail_over():
        in_use = [app.do(pool.getconn) for _ in range(pool.max_size)]
        others.submit(another_request)
        until_queued(1)
        now[0] = spare
        app.do(pool.drain)
        others.submit(give_back_once_the_run_waits, in_use)

    with ThreadPoolExecutor() as others, pytest.raises(psycopg.OperationalError, match="was lost"):
        paused(app, fail_over).resume("yes")
    assert sql(spare, "SELECT 1 FROM checkpoint_writes UNION SELECT 1 FROM checkpoints") == []


def test_a_standby_is_passed_over_or_refused(postgres):
    with servers.Cluster(standby=True) as standby:
        with pytest.raises(ValueError, match="standby"):
            PostgresLock(standby.uri).acquire("t")
        main = psycopg.conninfo.conninfo_to_dict(postgres)
        both = {"host": f"127.0.0.1,{main['host']}", "port": f"{standby.port},{main['port']}"}
        with contextlib.closing(PostgresLock(with_options(postgres, **both))) as lock:
            assert (lock.acquire("t"), lock.acquire("t"), len(holders(postgres))) == (
                True,
                False,
                1,
            )


@pytest.mark.parametrize("kind", ["pool", "postgres"])
@pytest.mark.parametrize("granted", ["", "PERFORM pg_catalog.pg_try_advisory_lock(key);"])
def test_a_cancelled_query_fails_no_run_and_leaves_no_lock(pooled, postgres, kind, granted):
    with own_lock_function(
        postgres, f"IF ARMED THEN {granted} RAISE query_canceled; END IF;"
    ) as uri:
        app, other = pooled(uri, kind), config("other")
        paying(app).invoke({"log": []}, other)

        def another_request():
            arm(uri)
            assert app.background(paying(app).resume, "yes", other).result() == PAID

        assert paused(app, another_request).resume("yes") == PAID
        assert sql(uri, "SELECT is_called FROM tries") == [True]
        assert holders(uri) == holders(uri, thread_id="other") == []


@pytest.fixture
def relay(postgres):
    with servers.Relay(int(psycopg.conninfo.conninfo_to_dict(postgres)["port"])) as relay:
        relay.uri = with_options(postgres, port=relay.port)
        yield relay


@pytest.mark.parametrize("then", ["new input", "resume"])
@pytest.mark.slow
def test_a_connection_that_falls_silent_stops_no_run(pooled, postgres, relay, then):
    app, seen = pooled(relay.uri), []
    g = paused(app, lambda: seen.append(len(holders(postgres))), lock_timeout=0)
    relay.silent.add(lock_session(app, postgres, "client_port"))
    if then == "new input":
        assert "__interrupt__" in g.invoke({"log": []}, config("other"))
    assert (g.resume("yes"), seen) == (PAID, [1])


def test_a_run_finds_out_that_its_lock_has_fallen_silent(pooled, postgres, relay, monkeypatch):
    monkeypatch.setattr("status_saver._locks.postgres.raw_connection.HELD_DEADLINE", 1)
    app = pooled(relay.uri)

    def cut_off():
        relay.silent.update(holders(postgres, "client_port"))
        with pytest.raises(ThreadBusyError):  # its thread is still taken, in this process
            app.background(paying(app, lock_timeout=0).invoke, None).result()
        app.background(lock_session, app, postgres, "pid").result()

    with pytest.raises(psycopg.OperationalError, match="was lost"):
        paused(app, cut_off).resume("yes")
    assert paying(app).invoke(None) == PAID  # though the server never heard the old session end


@pytest.mark.slow
def test_the_wait_ends_though_the_lock_never_replies(pooled, postgres, monkeypatch):
    monkeypatch.setattr("status_saver._locks.lease.LOCK_REPLY_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        lock = PostgresLock(with_options(postgres, port=deaf.getsockname()[1], connect_timeout=99))
        paused(app := pooled(postgres))
        g = paying(app, lock=lock, lock_timeout=0.1)
        g.refused(ThreadBusyError, None)


@pytest.mark.slow
def test_runs_go_on_and_the_app_is_told_if_no_more_connections_can_be_had(pooled, postgres, role):
    sql(postgres, f"ALTER ROLE {role} CONNECTION LIMIT 2")
    app = pooled(with_options(postgres, user=role, password="first"))
    with pytest.warns(RuntimeWarning, match="not kept apart"):
        g = paused(app, lock_timeout=0, protect_answers=False)
    with contextlib.closing(PostgresLock(postgres)) as other:
        assert other.acquire("t")
        with pytest.raises(ThreadBusyError):
            g.resume("yes")
        other.release("t")
    with pytest.warns(RuntimeWarning, match="not kept apart"):
        assert g.resume("yes") == PAID


@pytest.mark.parametrize("kind", ["pool", "postgres", "PostgresLock"])
def test_locks_that_keep_nobody_out_are_found_out(pooled, postgres, kind, monkeypatch):
    monkeypatch.setattr("status_saver._locks.postgres.probe._excluding", {})  # as in a new process
    with own_lock_function(postgres, "RETURN true;") as uri:
        if kind == "PostgresLock":
            with pytest.raises(ValueError, match="keep nobody out"):
                PostgresLock(uri).acquire("t")
            return
        app = pooled(uri, kind)
        assert paused(app).resume("yes") == PAID
        assert "__status_saver__:claim" in repr(list(app.iterate(app.inner, "list", None)))


@pytest.mark.parametrize("mode", ["session", "transaction"])
@pytest.mark.slow
def test_a_user_may_vouch_for_a_pooler_in_session_mode(pooled, postgres, mode):
    app, seen = pooled(postgres), []
    with servers.required(servers.pgbouncer(postgres, mode)) as uri:
        lock = PostgresLock(uri, session_mode=True)
        paused(app)
        g = paying(app, lambda: seen.append(other_worker(app, lock=lock)), lock=lock)
        if mode == "session":
            assert (g.resume("yes"), seen) == (PAID, ["busy"])
        else:
            g.refused(ValueError, None, match="not in session mode")
        lock.close()


def test_no_connection_outlives_the_pool(pooled, postgres):
    name = uuid.uuid4().hex
    app = pooled(with_options(postgres, application_name=name))
    sessions = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"
    for _ in range(2):  # a saver object for each request
        app.inner = app.do(_another_saver, app)
        paused(app).resume("yes")
    assert len(sql(postgres, sessions)) == 3
    app.do(app.inner.conn.close)
    until(lambda: sql(postgres, sessions) == [])


def _another_saver(app):
    async def on_loop():
        return type(app.inner)(app.inner.conn)

    return on_loop() if app.is_async else type(app.inner)(app.inner.conn)


def test_a_saver_whose_mutex_was_replaced_still_locks(pooled, postgres):
    app, seen = pooled(postgres), []
    app.inner.lock = contextlib.nullcontext()
    assert paused(app, lambda: seen.append(other_worker(app))).resume("yes") == PAID
    assert seen == ["busy"]


@pytest.mark.parametrize("side", ["invoke"])
def test_a_subclass_that_gets_its_connections_elsewhere_still_locks(pooled, postgres):
    class Elsewhere(PostgresSaver):
        def _cursor(self, *, pipeline=False):
            return app.inner._cursor(pipeline=pipeline)

    app, seen = pooled(postgres), []
    saver = StatusSaver(Elsewhere(type("Engine", (), {})()))
    builder = chain(a=lambda state: seen.append(len(holders(postgres))), b=say("b"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        Graph(app, builder.compile(checkpointer=saver)).invoke({"log": []})
    assert seen == [1]


def test_under_protect_answers_no_resume_runs_without_its_lock(pooled, postgres, role):
    sql(postgres, f"ALTER ROLE {role} CONNECTION LIMIT 2")
    app = pooled(with_options(postgres, user=role, password="first"))
    with pytest.warns(RuntimeWarning, match="not kept apart"):
        paused(app)
    g = paying(app, protect_answers=True)
    for _ in range(2):  # the second time, the failure to connect is remembered
        g.refused(psycopg.OperationalError, Command(resume="yes"), match="too many connections")


@pytest.mark.parametrize("side", ["ainvoke"])
def test_runs_that_queue_for_a_pool_share_their_questions_to_the_server(pooled, postgres):
    app = pooled(postgres)
    graph = paying(app).graph
    runs = 40

    async def approval(n):
        await graph.ainvoke({"log": []}, config(f"t{n}"))
        return await graph.ainvoke(Command(resume="yes"), config(f"t{n}"))

    async def all_at_once():
        return await asyncio.gather(*map(approval, range(runs)))

    app.wait(approval("first"))
    before = app.inner.conn.get_stats()["requests_num"]
    assert app.wait(all_at_once()) == [PAID] * runs
    queries = app.inner.conn.get_stats()["requests_num"] - before
    assert queries < 11 * runs  # an approval's reads and writes are nine
    assert [holders(postgres, thread_id=f"t{n}") for n in range(runs)] == [[]] * runs


def test_a_pool_that_keeps_its_connections_is_asked_for_its_server_once(
    pooled, postgres, monkeypatch
):
    asked = []
    fingerprint = PoolLock._fingerprint
    monkeypatch.setattr(PoolLock, "_fingerprint", lambda lock: asked.append(1) or fingerprint(lock))
    app = pooled(postgres)
    assert paused(app).resume("yes") == PAID
    assert len(asked) == 1
    app.do(app.inner.conn.drain)
    paused(app)
    assert len(asked) == 2


def test_requests_that_share_a_query_each_get_their_own_result(postgres):
    with (
        contextlib.closing(PostgresLock(postgres)) as ours,
        contextlib.closing(PostgresLock(postgres)) as theirs,
    ):
        assert theirs.acquire("taken")
        gate = threading.Event()
        ours._lock_connection.worker.submit(gate.wait)  # so that the requests queue up
        locks = [ours._lock_on(thread_id) for thread_id in ("a", "taken", "b", "a")]
        attempts = [lock.acquire() for lock in locks]
        gate.set()
        assert [attempt.result() for attempt in attempts] == [True, False, True, False]
        for release in [lock.release() for lock in locks[1:]]:
            release.result()
        assert (theirs.acquire("a"), theirs.acquire("b")) == (False, True)
