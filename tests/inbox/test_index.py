"""The index: creating and dropping it, and that the listings are the same with it and without."""

import contextlib
import logging
import threading
from datetime import timedelta

import psycopg
import pytest

from status_saver import StatusSaver
from status_saver import _ops as ops
from status_saver._index import setup
from status_saver._index.setup import find_index
from status_saver._sql.index_tables import Index

from ..support import servers, stored, stored_with_options
from ..support.app import App, open_app
from ..support.graphs import Boom, ask, chain, config, fails, say
from ..support.listings import assert_index_agrees
from ..support.payments import with_options
from ..support.savers import spy

EVERY_STORE = pytest.mark.parametrize(
    "store", ["sqlite", "encrypted", "postgres", "pool", "pipeline"]
)
BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"])
POSTGRES = pytest.mark.parametrize("store", ["postgres"])
pytestmark = pytest.mark.parametrize("durability", ["sync"])


@pytest.fixture
def postgres(own_schema):
    return own_schema


def pause(app, *thread_ids, **options):
    g = app.compile(chain(n=ask("secret question")), **options)
    for thread_id in thread_ids:
        g.invoke({"log": []}, {**config(thread_id), "metadata": {"team": thread_id[0]}})
    return g


def create_index(app):
    app.call(app.saver(), "create_index")


def has_index(app):
    op = find_index(app.saver()._store)
    return bool(app.wait(ops.arun(op)) if app.is_async else ops.run(op))


def feed(app):
    return [(event.kind, event.thread_id) for event in app.events()]


def our_objects(app):
    if app.kind in ("sqlite", "encrypted"):
        return app.sql("SELECT name FROM sqlite_master WHERE name LIKE '%status_saver%'")
    here = "current_schema()::regnamespace"
    return app.sql(
        f"""SELECT name FROM (
            SELECT relname FROM pg_class WHERE relnamespace = {here}
            UNION SELECT proname FROM pg_proc WHERE pronamespace = {here}
            UNION SELECT tgname FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
            WHERE relnamespace = {here}
        ) objects(name) WHERE name LIKE '%status_saver%'"""
    )


@contextlib.contextmanager
def as_role(app, *rights):
    """An app whose role has these rights on the tables that exist now."""
    ((schema,),) = app.sql("SELECT current_schema()")
    role = f"role_{schema}"
    app.sql(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {schema} TO {role}")
    app.sql(f"GRANT {', '.join(rights)} ON ALL TABLES IN SCHEMA {schema} TO {role}")
    address = with_options(app.address, options=f"-c search_path={schema} -c role={role}")
    try:
        with App(app.kind, address, app.is_async, app.durability) as other:
            yield other
    finally:
        app.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


@EVERY_STORE
def test_it_is_opt_in_can_be_repeated_and_leaves_no_trace(app):
    g = pause(app, "a", "b")
    app.call(app.saver(), "drop_index")
    expected = app.questions()
    assert our_objects(app) == []
    for _ in range(2):
        create_index(app)
        assert has_index(app)
        assert (app.questions(), feed(app)) == (expected, [("asked", "a"), ("asked", "b")])
    app.call(app.saver(), "drop_index")
    assert our_objects(app) == []
    assert g.resume("yes", config("a"))["log"] == ["secret question=yes"]
    assert app.questions() == expected[:1]


@BOTH
@pytest.mark.parametrize("created", ["before", "after"])
@pytest.mark.slow
def test_listings_agree_on_threads_that_paused_in_every_way(app, created):
    if created == "before":
        create_index(app)
    stored.pause_all(app)
    stored_with_options.pause_all(app)
    if created == "after":
        create_index(app)
    found = assert_index_agrees(app)
    assert [found["count", state] for state in ("waiting", "failed", "pending")] == [11, 4, 2]
    assert_index_agrees(app, limit=3, oldest_first=True)
    assert_index_agrees(app, older_than=timedelta(0))
    stored.check_and_finish_all(app)
    stored_with_options.check_and_finish_all(app)
    assert assert_index_agrees(app)["questions"] == []


@EVERY_STORE
def test_filters_and_pages_agree_while_some_threads_are_still_in_the_log(app):
    g = pause(app, "a1", "b1", "a2", "b2")
    create_index(app)
    g.resume("yes", config("a1"))
    pause(app, "a3", "b3", bare=True)
    for catches_up in (False, True):
        found = assert_index_agrees(app, catches_up=catches_up, filter={"team": "a"})
        assert [question.thread_id for question in found["questions"]] == ["a3", "a2"]
        assert_index_agrees(app, catches_up=catches_up, filter={"team": None})
    first = app.questions(limit=2)
    rest = app.questions(after=first[-1].cursor)
    assert [question.thread_id for question in first + rest] == ["b3", "a3", "b2", "a2", "b1"]


@BOTH
def test_a_sweep_and_a_count_load_no_thread_once_the_index_has_caught_up(app):
    pause(app, "a", "b", "c").resume("yes", config("a"))
    create_index(app)
    reads = []
    spy(app.inner, lambda *call: contextlib.nullcontext(reads.append(call)), is_async=app.is_async)
    assert (list(app.threads("pending")), app.count("waiting"), reads) == ([], 2, [])


@POSTGRES
def test_without_the_index_a_sweep_on_postgres_loads_no_finished_thread(app):
    pause(app, "finished").resume("yes", config("finished"))
    app.start(chain(n=say("n")), interrupt_before=["n"])
    loaded = set()

    def note(name, args):
        return contextlib.nullcontext(loaded.add(args[0]["configurable"]["thread_id"]))

    spy(app.inner, note, is_async=app.is_async)
    assert ([thread.thread_id for thread in app.threads("pending")], loaded) == (["t"], {"t"})


@pytest.mark.parametrize("store", ["encrypted"])
def test_an_encrypted_store_stays_encrypted(app):
    g = pause(app, "a", "b")
    create_index(app)
    g.resume("secret answer", config("a"))
    assert app.events()[-1].answer == "secret answer"
    for table in ("events", "followed"):
        rows = app.sql(f"SELECT * FROM status_saver_{table}")
        assert rows and "secret" not in repr(rows)


@BOTH
def test_several_workers_create_it_while_runs_go_on(app, monkeypatch):
    monkeypatch.setattr(setup, "_THREADS_IN_BATCH", 3)
    pause(app, *"abcdefghij")

    def worker(work, *args):
        with App(app.kind, app.address, app.is_async, app.durability) as own:
            work(own, *args)

    jobs = [app.background(worker, create_index) for _ in range(3)]
    jobs.append(app.background(worker, pause, *"klmnopqrst"))
    for job in jobs:
        job.result()
    assert sorted(feed(app)) == [("asked", id) for id in "abcdefghijklmnopqrst"]
    assert assert_index_agrees(app)["count", "waiting"] == 20


@BOTH
def test_a_thread_that_moves_on_while_it_is_being_indexed_lists_its_new_question(app, monkeypatch):
    builder = chain(first=ask("legal"), second=ask("budget"))
    app.start(builder)
    stored_rows = Index.stored_rows

    def answer():
        with App(app.kind, app.address, False, app.durability) as other:
            other.compile(builder).answer("legal", "ok")

    def after_an_answer(*args):
        monkeypatch.undo()
        app.background(answer).result()
        return stored_rows(*args)

    monkeypatch.setattr(Index, "stored_rows", after_an_answer)
    create_index(app)
    assert [question.value for question in app.questions()] == ["budget"]
    assert [(event.kind, event.question) for event in app.events()][-2:] == [
        ("answered", "legal"),
        ("asked", "budget"),
    ]
    assert_index_agrees(app)


@BOTH
def test_an_interrupted_creation_is_not_relied_on_and_continues(app, monkeypatch):
    monkeypatch.setattr(setup, "_THREADS_IN_BATCH", 3)
    pause(app, *"abcdefg")
    op = setup.create_index(app.saver()._store, on_progress=fails())
    with pytest.raises(Boom):
        app.wait(ops.arun(op)) if app.is_async else ops.run(op)
    assert (has_index(app), len(app.questions())) == (False, 7)
    create_index(app)
    assert has_index(app)
    assert sorted(feed(app)) == [("asked", id) for id in "abcdefg"]


@BOTH
def test_an_index_that_has_lost_a_trigger_is_not_relied_on_until_it_is_created_again(app):
    g = pause(app, "a")
    create_index(app)
    triggers = {
        "sqlite": "status_saver_on_writes",
        "postgres": "status_saver_log_write ON checkpoint_writes",
    }
    app.sql(f"DROP TRIGGER {triggers[app.kind]}")
    pause(app, "b")
    g.resume("yes", config("a"))
    assert not has_index(app)
    create_index(app)
    assert [q.thread_id for q in assert_index_agrees(app)["questions"]] == ["b"]
    assert sorted(feed(app)) == [("answered", "a"), ("asked", "a"), ("asked", "b")]


@BOTH
def test_an_index_of_a_later_format_is_left_alone(app):
    create_index(app)
    app.sql("UPDATE status_saver_index SET version = 3")
    pause(app, "a")
    assert len(app.questions()) == 1
    for call in (app.events, lambda: create_index(app)):
        with pytest.raises(ValueError, match="Upgrade status_saver"):
            call()


@POSTGRES
def test_a_read_only_role_gets_right_listings_and_is_told_that_the_feed_is_behind(app, caplog):
    g = pause(app, "a")
    with as_role(app, "SELECT") as reader:
        create_index(app)
        g.resume("yes", config("a"))
        pause(app, "b")
        assert has_index(reader)
        assert [q.thread_id for q in assert_index_agrees(reader)["questions"]] == ["b"]
        with caplog.at_level(logging.WARNING):
            assert feed(reader) == [("asked", "a")]
        assert "behind" in caplog.text
        assert feed(app) == feed(reader) == [("asked", "a"), ("answered", "a"), ("asked", "b")]


@POSTGRES
def test_a_worker_with_no_rights_on_the_index_still_feeds_it(app):
    with as_role(app, "SELECT", "INSERT", "UPDATE", "DELETE") as worker:
        create_index(app)
        ((role,),) = worker.sql("SELECT current_user")
        app.sql(f"REVOKE ALL ON status_saver_index, status_saver_changes FROM {role}")
        pause(worker, "a", "b").resume("yes", config("a"))
        worker.call(worker.saver(), "delete_thread", "b")
        assert worker.questions() == []
        with pytest.raises(PermissionError, match="SELECT"):
            worker.events()
    assert feed(app) == [("asked", "a"), ("answered", "a")]


@POSTGRES
def test_a_missing_right_is_named(app):
    with as_role(app, "SELECT", "INSERT", "UPDATE", "DELETE") as worker:
        with pytest.raises(PermissionError, match="CREATE on the schema, and SELECT and TRIGGER"):
            create_index(worker)
        assert our_objects(app) == []
        create_index(app)
        create_index(worker)  # as every worker may at its start
        with pytest.raises(PermissionError, match="OWNERSHIP"):
            worker.call(worker.saver(), "drop_index")


@POSTGRES
def test_each_tenants_schema_has_its_own_index(app, postgres_server):
    with (
        servers.schema(postgres_server) as address,
        App("postgres", address, app.is_async, "sync") as other,
    ):
        create_index(app)
        pause(app, "a")
        pause(other, "b")
        assert not has_index(other)
        create_index(other)
        assert (feed(app), feed(other)) == ([("asked", "a")], [("asked", "b")])
        other.call(other.saver(), "drop_index")
        assert feed(app) == [("asked", "a")]


@POSTGRES
def test_it_works_behind_pgbouncer(app):
    with (
        servers.required(servers.pgbouncer(app.address)) as address,
        open_app("pool", address, app.is_async, "sync") as pooled,
    ):
        g = pause(pooled, "a", "b", lock=None)
        create_index(pooled)
        g.resume("yes", config("a"))
        assert assert_index_agrees(pooled)["count", "waiting"] == 1
        assert feed(pooled) == [("asked", "a"), ("asked", "b"), ("answered", "a")]
        pooled.call(pooled.saver(), "drop_index")
    assert our_objects(app) == []


@POSTGRES
def test_a_write_that_commits_late_is_not_missed(app):
    from langgraph.checkpoint.postgres import PostgresSaver

    create_index(app)
    with psycopg.connect(app.address, row_factory=psycopg.rows.dict_row) as in_transaction:
        slow = chain(n=ask("slow")).compile(checkpointer=PostgresSaver(in_transaction))
        slow.invoke({"log": []}, config("slow"))
        pause(app, "quick")
        (first,) = app.events()
    assert [event.thread_id for event in app.events(after=first.cursor)] == ["slow"]


@BOTH
def test_a_damaged_thread_does_not_hold_up_the_feed(app, caplog):
    create_index(app)
    pause(app, "a", "damaged", "c")
    table, column = ("writes", "value") if app.kind == "sqlite" else ("checkpoint_writes", "blob")
    app.sql(f"UPDATE {table} SET type = 'unknown' WHERE thread_id = 'damaged' AND {column} <> ''")
    assert feed(app) == [("asked", "a"), ("asked", "c")]
    assert "behind for thread 'damaged'" in caplog.text


@pytest.mark.parametrize("store", ["memory"])
def test_another_saver_is_told_that_it_has_no_index(app):
    saver = StatusSaver(app.inner)
    for call in (lambda: create_index(app), lambda: app.call(saver, "drop_index"), app.events):
        with pytest.raises(NotImplementedError, match="InMemorySaver is not one"):
            call()


@POSTGRES
def test_creating_it_outlasts_a_transaction_that_holds_the_savers_table(app):
    pause(app, "a")
    with psycopg.connect(app.address) as conn:
        conn.execute("UPDATE checkpoints SET type = type")
        threading.Timer(0.3, conn.rollback).start()  # longer than one attempt waits
        create_index(app)
    assert feed(app) == [("asked", "a")]
