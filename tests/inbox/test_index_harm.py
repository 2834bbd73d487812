"""The index never makes the app's runs or listings fail, lose data, or show too much."""

import contextlib
import dataclasses
import sqlite3
import subprocess
import sys
import time
import tracemalloc

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from status_saver import StatusSaver
from status_saver import _ops as ops
from status_saver._store.reads import read_in_bulk

from ..support import servers
from ..support.app import open_app
from ..support.graphs import State, ask, chain, config
from ..support.listings import WithoutCatchingUp, assert_index_agrees
from ..support.payments import until, with_options
from .test_index import BOTH, POSTGRES, as_role, create_index, feed, has_index, pause

pytestmark = pytest.mark.parametrize("durability", ["sync"])
SQLITE = pytest.mark.parametrize("store", ["sqlite"])
SAVERS_TABLES = "checkpoints, checkpoint_blobs, checkpoint_writes"


@pytest.fixture
def postgres(own_schema):
    return own_schema


def inbox(app, **arguments):
    return sorted(question.thread_id for question in app.questions(**arguments))


def execute(app, statement):
    """On the saver's own connection."""
    return app.do(app.inner.conn.execute, statement)


def let_create_tables(app, other):
    ((schema, role),) = other.sql("SELECT current_schema(), current_user")
    app.sql(f"GRANT CREATE ON SCHEMA {schema} TO {role}")


@dataclasses.dataclass
class Order:
    amount: int


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has autocommit from Python 3.12")
@pytest.mark.parametrize("autocommit", [True, False])
def test_on_sqlite_with_autocommit_nothing_stays_uncommitted(tmp_path, autocommit, durability):
    path = tmp_path / "runs.db"
    with contextlib.closing(
        sqlite3.connect(path, check_same_thread=False, autocommit=True)
    ) as conn:
        saver = StatusSaver(SqliteSaver(conn))
        saver.setup()
        conn.autocommit = autocommit
        saver.create_index()
        chain(n=ask("pay")).compile(checkpointer=saver).invoke({}, config())
        assert len(list(saver.questions())) == len(list(saver.events())) == 1
        with contextlib.closing(sqlite3.connect(path, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert other.execute("SELECT kind FROM status_saver_events").fetchall() == [("asked",)]


@SQLITE
def test_on_sqlite_a_read_leaves_the_apps_transaction_open(app):
    create_index(app)
    app.sql("CREATE TABLE ledger (amount)")
    pause(app, "a")
    execute(app, "INSERT INTO ledger VALUES (9000)")
    assert (inbox(app), feed(app)) == (["a"], [("asked", "a")])
    app.do(app.inner.conn.rollback)
    assert (app.sql("SELECT * FROM ledger"), feed(app)) == ([], [("asked", "a")])


@SQLITE
def test_on_sqlite_a_listing_does_not_wait_for_a_writer(app):
    create_index(app)
    pause(app, "a")
    execute(app, "PRAGMA busy_timeout = 600000")
    with contextlib.closing(sqlite3.connect(app.address)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert inbox(app) == ["a"]
    assert app.do(execute(app, "PRAGMA busy_timeout").fetchone) == (600000,)


@BOTH
def test_a_listing_does_without_an_index_that_is_dropped_meanwhile(app):
    class Unlucky(StatusSaver):
        def _index(self):
            index = yield from super()._index()
            app.sql("ALTER TABLE status_saver_changes RENAME TO gone")
            return index

    create_index(app)
    pause(app, "a")
    assert [q.thread_id for q in app.iterate(Unlucky(app.inner), "questions")] == ["a"]
    app.sql("ALTER TABLE gone RENAME TO status_saver_changes")
    assert app.call(Unlucky(app.inner), "count_threads", "waiting") == 1


@SQLITE
def test_a_thread_id_with_a_nul_and_a_huge_number_in_metadata(app):
    create_index(app)
    g = pause(app, "a", "a\0b")
    g.invoke({}, {**config("big"), "metadata": {"wei": 2**70}})
    assert len(assert_index_agrees(app)["questions"]) == 3
    events = [(event.thread_id, event.metadata) for event in app.events()]
    assert events == [("a", {"team": "a"}), ("a\0b", {"team": "a"}), ("big", {"wei": 2**70})]


def restrict_to_own_threads(app):
    for table in SAVERS_TABLES.split(", "):
        app.sql(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
        app.sql(f"CREATE POLICY own ON {table} USING (starts_with(thread_id, 'acme'))")


@POSTGRES
def test_the_index_is_refused_under_row_level_security(app):
    restrict_to_own_threads(app)
    with pytest.raises(PermissionError, match="row-level security"):
        create_index(app)


@POSTGRES
def test_a_policy_that_comes_later_keeps_a_tenant_away_from_the_index(app):
    with as_role(app, "ALL") as tenant:
        create_index(app)
        restrict_to_own_threads(app)
        pause(app, "bolt")
        pause(tenant, "acme")
        with pytest.raises(PermissionError, match="row-level security"):
            tenant.events()
        assert inbox(tenant) == ["acme"]
        tenant.call(tenant.saver(), "delete_thread", "bolt")
    assert (inbox(app), feed(app)) == (["acme", "bolt"], [("asked", "bolt"), ("asked", "acme")])


@POSTGRES
def test_runs_and_the_index_go_on_after_the_schema_is_renamed(app):
    create_index(app)
    ((name,),) = app.sql("SELECT current_schema()")
    app.sql(f'ALTER SCHEMA {name} RENAME TO "Moved{name}"')
    try:
        address = with_options(app.address, options=f'-c search_path="Moved{name}"')
        with open_app("postgres", address, app.is_async, "sync") as moved:
            pause(moved, "a", "b")
            moved.call(moved.inner, "delete_thread", "b")
            assert (has_index(moved), feed(moved)) == (True, [("asked", "a")])
    finally:
        app.sql(f'ALTER SCHEMA "Moved{name}" RENAME TO {name}')


@POSTGRES
def test_a_sequence_that_starts_again_harms_neither_a_run_nor_the_order(app):
    """As after a cut-over by logical replication, which copies rows and no sequence."""
    create_index(app)
    g = pause(app, "a")
    app.sql("ALTER SEQUENCE status_saver_changes_serial RESTART")
    g.resume("yes", config("a"))
    assert feed(app) == [("asked", "a"), ("answered", "a")]


@POSTGRES
@pytest.mark.slow
def test_a_subscriber_of_logical_replication_does_not_trust_its_index(app):
    with (
        servers.Cluster(settings=["wal_level=logical"]) as source,
        servers.Cluster() as target,
        open_app("postgres", source.uri, False, "sync") as publisher,
        open_app("postgres", target.uri, app.is_async, "sync") as subscriber,
    ):
        for each in (publisher, subscriber):
            each.do(each.inner.setup)
        create_index(subscriber)
        pause(publisher, "a")
        publisher.sql(f"CREATE PUBLICATION copies FOR TABLE {SAVERS_TABLES}")
        subscriber.sql(f"CREATE SUBSCRIPTION copy CONNECTION '{source.uri}' PUBLICATION copies")
        until(
            lambda: not subscriber.sql("SELECT 1 FROM pg_subscription_rel WHERE srsublsn IS NULL")
        )
        assert inbox(subscriber) == ["a"]
        with pytest.raises(RuntimeError, match="subscriber"):
            subscriber.events()

        subscriber.sql("DROP SUBSCRIPTION copy")
        create_index(subscriber)
        assert (inbox(subscriber), feed(subscriber)) == (["a"], [("asked", "a")])


@POSTGRES
def test_a_role_that_cannot_read_the_checkpoints_creates_nothing(app):
    pause(app, "a")
    with as_role(app, "TRIGGER") as migrator:
        let_create_tables(app, migrator)
        with pytest.raises(PermissionError, match="SELECT and TRIGGER"):
            create_index(migrator)
        app.call(app.inner, "delete_thread", "a")


@POSTGRES
def test_the_documented_rights_suffice_and_losing_them_fails_no_write(app):
    g = pause(app, "a", "b")
    with as_role(app, "SELECT", "TRIGGER") as migrator:
        let_create_tables(app, migrator)
        create_index(migrator)
        ((role,),) = migrator.sql("SELECT current_user")
        app.sql(f"REVOKE SELECT ON {SAVERS_TABLES} FROM {role}")
        g.resume("yes", config("a"))
        app.call(app.inner, "delete_thread", "b")
        assert feed(app) == [("asked", "a"), ("answered", "a")]
        app.call(app.saver(), "drop_index")


@POSTGRES
def test_a_role_that_may_not_delete_still_lists(app):
    create_index(app)
    pause(app, "a")
    with as_role(app, "SELECT", "INSERT", "UPDATE") as worker:
        assert inbox(worker) == ["a"]


@BOTH
def test_empty_tables_are_no_index_until_it_is_created(app):
    """As after `pg_dump --schema-only`."""
    create_index(app)
    app.sql("DELETE FROM status_saver_index")
    pause(app, "a")
    assert inbox(app) == ["a"]
    with pytest.raises(RuntimeError, match="create_index"):
        app.events()
    create_index(app)
    assert (has_index(app), feed(app)) == (True, [("asked", "a")])


@BOTH
def test_create_index_repairs_the_counts_after_writes_were_deleted(app):
    create_index(app)
    pause(app, "a", "b")
    assert app.count("waiting") == 2
    table = "writes" if app.kind == "sqlite" else "checkpoint_writes"
    app.sql(f"DELETE FROM {table} WHERE thread_id = 'a'")
    create_index(app)
    assert (app.count("waiting"), app.count("pending")) == (1, 1)


@POSTGRES
def test_a_delete_in_an_open_transaction_does_not_stall_the_feed(app):
    create_index(app)
    pause(app, "a")
    feed(app)
    with open_app("postgres", app.address, False, "sync") as other, other.inner.conn.transaction():
        other.saver().delete_thread("a")
        pause(app, "b")
        assert feed(app) == [("asked", "a"), ("asked", "b")]
    assert feed(app) == [("asked", "b")]


@BOTH
def test_a_read_only_reader_does_not_see_the_events_of_a_deleted_thread(app):
    create_index(app)
    pause(app, "a", "b")
    feed(app)
    app.call(app.inner, "delete_thread", "a")
    assert [e.thread_id for e in app.iterate(WithoutCatchingUp(app.inner), "events")] == ["b"]


@BOTH
@pytest.mark.parametrize("later_events", [0, 3])
def test_a_cursor_from_a_read_that_was_rolled_back_is_noticed(app, later_events):
    create_index(app)
    pause(app, "old")
    (kept,) = app.events()
    execute(app, "BEGIN")
    pause_in_transaction = app.kind == "postgres"
    if pause_in_transaction:
        pause(app, "lost")
    else:  # this saver commits each write
        execute(app, "ROLLBACK")
        pause(app, "lost")
        execute(app, "BEGIN")
    (lost,) = app.events(after=kept.cursor)
    execute(app, "ROLLBACK")
    app.call(app.inner, "delete_thread", "lost")
    pause(app, *map(str, range(later_events)))
    with pytest.raises(ValueError, match="since="):
        app.events(after=lost.cursor)
    assert len(app.events(after=kept.cursor)) == later_events


@SQLITE
@pytest.mark.processes
@pytest.mark.slow
def test_a_reader_without_the_apps_classes_damages_no_event(app):
    create_index(app)
    app.start(chain(n=lambda state: interrupt(Order(10)) and None)).resume(Order(20))
    code = "import sqlite3, sys, status_saver, langgraph.checkpoint.sqlite as s\n"
    code += "list(status_saver.StatusSaver(s.SqliteSaver(sqlite3.connect(sys.argv[1]))).events())"
    subprocess.run([sys.executable, "-I", "-c", code, app.address], check=True, capture_output=True)
    assert app.sql("SELECT count(*) FROM status_saver_events") == [(2,)]
    assert [(e.question, e.answer) for e in app.events()] == [
        (Order(10), None),
        (Order(10), Order(20)),
    ]


class Counting(JsonPlusSerializer):
    loads = 0

    def loads_typed(self, data):
        self.loads += 1
        return super().loads_typed(data)


def many_questions(app, count):
    builder = StateGraph(State).add_node("ask", lambda n: {"log": [interrupt(n)]})
    return app.start(
        builder.add_conditional_edges(START, lambda s: [Send("ask", n) for n in range(count)])
    )


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
def test_a_slow_loop_loads_a_thread_once_and_still_sees_a_change(app):
    g = many_questions(app, 30)
    app.inner.serde = counting = Counting()
    found = app.iterate(app.saver(), "questions", oldest_first=True)
    first = next(found)
    loads = counting.loads
    seen = [next(found) for _ in range(10) if not time.sleep(0.001)]
    assert counting.loads == loads
    rest = {q.id for q in app.status().interrupts} - {q.id for q in (first, *seen)}
    g.resume({rest.pop(): "yes"})
    assert {question.id for question in found} == rest


@BOTH
def test_a_loop_sees_what_an_unwrapped_worker_does_meanwhile(app):
    pause(app, "a", "b", "c")
    found = app.iterate(app.saver(), "questions", oldest_first=True)
    assert next(found).thread_id == "a"
    app.compile(chain(n=ask("secret question")), bare=True).resume("yes", config("b"))
    assert [question.thread_id for question in found] == ["c"]


@BOTH
def test_a_page_goes_on_past_many_questions_that_where_turns_down(app):
    create_index(app)
    many_questions(app, 150)
    last = app.questions()[-2:]
    assert app.questions(where=lambda q: q.id in {each.id for each in last}, limit=2) == last


@SQLITE
@pytest.mark.slow
@pytest.mark.parametrize("side", ["invoke"])
def test_the_memory_of_a_first_read_does_not_grow_with_the_unread_approvals(app):
    def peak(approvals):
        for _ in range(approvals):
            g.invoke({"log": ["x" * 1000]})
            g.invoke(Command(resume="y" * 20_000))
        tracemalloc.start()
        app.events(limit=1)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    create_index(app)
    g = app.compile(chain(n=lambda state: interrupt("pay") and None))
    assert peak(300) < 2 * peak(60)


@POSTGRES
def test_threads_are_read_in_bulk_through_the_savers_private_name(app):
    pause(app, "a", "b")
    read = read_in_bulk(app.saver()._store, ["a", "b"])
    assert len(app.wait(ops.arun(read)) if app.is_async else ops.run(read)) == 2
