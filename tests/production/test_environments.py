"""Pythons and databases that are set up differently from the usual ones."""

import contextlib
import sys
import uuid
from datetime import timedelta

import psycopg
import pytest
from langgraph.checkpoint.postgres.shallow import ShallowPostgresSaver

from status_saver import StatusSaver, ThreadBusyError

from ..support import command, servers
from ..support.app import open_app
from ..support.graphs import ask, chain, config
from ..support.listings import assert_index_agrees
from ..support.payments import PAID, paused, paying, with_options


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these locks")
@pytest.mark.parametrize("store", ["sqlite"])
def test_sqlite_is_locked_on_a_python_without_the_ofd_constants(app, monkeypatch):
    for name in ("F_OFD_SETLK", "F_OFD_GETLK"):
        monkeypatch.delattr(f"fcntl.{name}", raising=False)

    def second_resume():
        with pytest.raises(ThreadBusyError):
            app.background(paying(app, lock_timeout=0).invoke, None).result()

    assert paused(app, second_resume).resume("yes") == PAID
    assert app.status().state == "done"


@pytest.fixture(scope="module")
def ascii_database(postgres_server):
    name = f"ascii_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
        yield with_options(postgres_server, dbname=name)
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.parametrize("kind", ["postgres", "pool"])
def test_a_database_with_the_encoding_sql_ascii(ascii_database, kind, side):
    thread = config("order-7")
    with (
        servers.schema(ascii_database) as uri,
        open_app(kind, uri, side == "ainvoke", "sync") as app,
    ):
        app.call(app.saver(), "create_index")
        g = app.compile(chain(a=ask("a"), team=chain(b=ask("b")).compile()), protect_pauses=True)
        g.invoke({"log": []}, config("other"))
        g.invoke({"log": []}, thread)
        g.update({"amount": 1}, thread=thread)
        g.resume(1, thread)
        assert [(q.thread_id, q.value) for q in app.questions()] == [
            ("order-7", "b"),
            ("other", "a"),
        ]
        assert_index_agrees(app)
        assert g.resume(2, thread)["log"][-1] == "b=2"
        assert app.status(thread).state == "done"
        assert [record.answer for record in app.answers(thread)] == [1, 2]
        assert [event.answer for event in app.events() if event.kind == "answered"] == [1, 2]
        assert "order-7" in command.run("threads", uri, "--state", "done").stdout


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_older_than_sees_a_subgraphs_activity_on_a_shallow_saver(postgres_server):
    schema = f"shallow_{uuid.uuid4().hex}"
    uri = with_options(postgres_server, options=f"-c search_path={schema}")
    with ShallowPostgresSaver.from_conn_string(uri) as inner, contextlib.ExitStack() as stack:
        inner.conn.execute(f"CREATE SCHEMA {schema}")
        stack.callback(inner.conn.execute, f"DROP SCHEMA {schema} CASCADE")
        inner.setup()
        saver = StatusSaver(inner)
        graph = chain(team=chain(n=ask("pay")).compile()).compile(checkpointer=saver)
        graph.invoke({"log": []}, config(), durability="sync")

        def backdate(condition):
            old = """'{"ts": "2020-01-01T00:00:00+00:00"}'"""
            inner.conn.execute(
                f"UPDATE checkpoints SET checkpoint = checkpoint || {old} {condition}"
            )

        backdate("WHERE checkpoint_ns = ''")
        inner.conn.execute("CLUSTER checkpoints USING checkpoints_pkey")  # the top level first
        assert saver.count_threads(older_than=timedelta(days=1)) == 0
        backdate("")
        assert saver.count_threads(older_than=timedelta(days=1)) == 1


@pytest.mark.parametrize("durability", ["sync"])
def test_only_mysql_takes_two_spellings_for_one_thread_as_the_manual_says(app):
    app.compile(chain(n=ask("pay"))).invoke({"log": []}, config("Order-7"))
    found = app.call(app.inner, "get_tuple", config("order-7"))
    assert (found is not None) == (app.kind == "mariadb")
