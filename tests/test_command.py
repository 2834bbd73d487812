"""The `status-saver` command, run as a process."""

import contextlib
import dataclasses
import json
import os
import pty
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from langgraph.types import Command

from .support import servers
from .support.app import App
from .support.graphs import STRIPS, ask, chain, config, fails, fan_out, say
from .support.savers import AES_KEY

pytestmark = pytest.mark.processes
COMMAND = [sys.executable, "-m", "status_saver"]
BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"])
SQLITE = pytest.mark.parametrize("store", ["sqlite"])


def run(*arguments, command=COMMAND, **env):
    env = {**os.environ, **env}
    return subprocess.run([*command, *arguments], capture_output=True, encoding="utf-8", env=env)


def listed(*arguments, **env):
    result = run("threads", *arguments, "--json", **env)
    assert (result.returncode, result.stderr) == (0, "")
    return [json.loads(line) for line in result.stdout.splitlines()]


def ids(*arguments, **env):
    return [thread["thread_id"] for thread in listed(*arguments, **env)]


def complaint(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode != 0 and result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("status-saver: ") and "hunter" not in line
    return line


@pytest.fixture
def app(store, address):
    with App(store, address, False, "sync") as app:
        app.compile(chain(n=say("n"))).invoke({"log": []}, config("done", tenant=7))
        app.compile(fan_out(fails())).fail({"log": []}, config("failed", tenant="7"))
        app.compile(chain(gate=ask("Pay 10?"))).invoke({"log": []}, config("waiting", tenant="b"))
        yield app


@BOTH
def test_threads_as_a_table_and_as_json(app):
    assert re.sub(
        r"\d+s +", "0s ", re.sub(r" +", " ", run("threads", app.address).stdout)
    ).splitlines()[:3] == [
        "THREAD STATE AGE QUESTION OR ERROR",
        "waiting waiting 0s Pay 10?",
        "failed failed 0s Boom()",
    ]
    status = app.status("waiting")
    assert listed("--state", "waiting", STATUS_SAVER_DB=app.address) == [
        {
            "thread_id": "waiting",
            "state": "waiting",
            "next": ["gate"],
            "interrupts": [{"id": status.interrupts[0].id, "value": "Pay 10?"}],
            "updated_at": status.updated_at.isoformat(),
        }
    ]
    assert ids(app.address, "--filter", "tenant=7") == ["failed", "done"]
    assert ids(app.address, "--limit", "2") == ["waiting", "failed"]


@BOTH
def test_show_gives_a_line_that_resumes_the_thread(app):
    names = {"Command": Command, "answer": "yes", "db": "new"}
    for thread, builder, log in (
        ("waiting", chain(gate=ask("Pay 10?")), ["Pay 10?=yes"]),
        ("failed", fan_out(lambda arg: {"log": [arg["db"]]}), ["new" if STRIPS else "first"]),
    ):
        line = run("show", app.address, thread).stdout.splitlines()[-1]
        assert eval(line, {**names, "graph": app.compile(builder).graph})["log"] == log


@SQLITE
def test_show_as_json_has_tasks_errors_and_lost_inputs(app):
    (task,) = json.loads(run("show", "failed", "--json", STATUS_SAVER_DB=app.address).stdout)[
        "tasks"
    ]
    lost = ["db"] if STRIPS else []
    assert task == {
        "id": task["id"],
        "name": "work",
        "state": "failed",
        "error": "Boom()",
        "lost": lost,
    }


@SQLITE
def test_an_idle_sqlite_file_is_left_exactly_as_it_is(app):
    app.inner.conn.close()
    path = Path(app.address).rename(Path(app.address).with_name("my runs #1.db"))
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    for name in (str(path), f"sqlite:///{path}", f"sqlite+aiosqlite:///{path}"):
        assert ids(name) == ["waiting", "failed", "done"]
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg"])
def test_a_postgres_uri_with_a_read_only_role(app, scheme):
    conn = app.inner.conn
    schema = conn.execute("SELECT current_schema()").fetchone()["current_schema"]
    role = f"reader_{schema}"
    conn.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2'")
    try:
        conn.execute(f"ALTER ROLE {role} SET search_path TO {schema}")
        uri = f"{scheme}://{role}:hunter2@{conn.info.host}:{conn.info.port}/{conn.info.dbname}"
        assert "no checkpoint tables" in complaint("threads", uri)
        conn.execute(f"GRANT USAGE ON SCHEMA {schema} TO {role}")
        assert "permission denied" in complaint("threads", uri)
        conn.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}")
        assert ids(uri) == ["waiting", "failed", "done"]
    finally:
        conn.execute(f"DROP OWNED BY {role}")
        conn.execute(f"DROP ROLE {role}")


@SQLITE
def test_stored_classes_are_not_imported_and_stored_text_stays_text(app, tmp_path):
    (tmp_path / "app_types.py").write_text("raise SystemExit('imported')")
    payment = dataclasses.make_dataclass("Payment", ["total"])
    payment.__module__ = "app_types"
    text = "[red]支払い[/red] :smile: \x1b[2J\x9b\u202e\n"
    for thread, question in (("class", payment(10)), ("text\x1b]0;", text)):
        app.compile(chain(n=ask(question))).invoke({"log": []}, config(thread))
    found = listed(app.address, "--limit", "2", PYTHONPATH=str(tmp_path))
    assert [thread["interrupts"][0]["value"] for thread in found] == [text, {"total": 10}]
    for arguments in (["threads"], ["threads", "--json"], ["show"]):
        thread = ["text\x1b]0;"] * (arguments == ["show"])
        output = run(*arguments, app.address, *thread).stdout
        assert "[red]支払い[/red] :smile: " in output and not set(output) & set("\x1b\x9b\u202e")


@pytest.mark.parametrize("store", ["encrypted"])
def test_encrypted_rows_need_the_key(app):
    assert "set LANGGRAPH_AES_KEY" in complaint("threads", app.address)
    assert "not with" in complaint("show", app.address, "done", LANGGRAPH_AES_KEY="x" * 16)
    assert "16, 24 or 32" in complaint("threads", app.address, LANGGRAPH_AES_KEY="hunter2")
    assert ids(app.address, LANGGRAPH_AES_KEY=AES_KEY) == ["waiting", "failed", "done"]


@SQLITE
def test_one_unreadable_thread_does_not_hide_the_others(app):
    with app.inner.conn as conn:
        conn.execute("UPDATE checkpoints SET checkpoint = x'c1' WHERE thread_id = 'failed'")
    result = run("threads", app.address, "--json")
    assert [json.loads(line)["thread_id"] for line in result.stdout.splitlines()] == [
        "waiting",
        "done",
    ]
    assert result.returncode == 1 and re.fullmatch(
        r".*thread 'failed': it is damaged.*\n", result.stderr
    )


@SQLITE
def test_bad_input_gets_one_line(app, tmp_path):
    (tmp_path / "notes.txt").write_text("no database " * 20)
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as conn:
        conn.execute("CREATE TABLE other (x)")
    down = f"127.0.0.1:{servers.free_port()}"
    for arguments, words in (
        (["threads", f"{tmp_path}/missing.db"], "no file"),
        (["threads", f"{tmp_path}/notes.txt"], "not a database"),
        (["threads", f"{tmp_path}/other.db"], "no checkpoint tables"),
        (["threads", f"postgres://me:hunter2@{down}/app"], "server is down"),
        (["threads", f"postgres://me:hunter%zz@{down}/app"], "no valid Postgres URI"),
        (["threads", f"mysql://me:hunter2@{down}/app"], "SQLite path or URL"),
        (["threads", f"me:hunter2@{down}/app"], "no file"),
        (["threads", "host=127.0.0.1", "password=hunter2"], "extra argument"),
        (["threads", app.address, "--state", "paused"], "'waiting', 'failed'"),
        (["threads", app.address, "--filter", "tenant"], "KEY=VALUE"),
        (["threads"], "STATUS_SAVER_DB"),
        (["show", app.address, "nobody"], "'nobody' has no checkpoint"),
    ):
        assert words in complaint(*arguments)
    assert not (tmp_path / "missing.db").exists()


@SQLITE
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(app, flags):
    read, write = os.pipe()
    os.close(read)
    command = [*COMMAND, "threads", app.address, *flags]
    result = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (result.returncode, result.stderr) == (0, b"")


@SQLITE
def test_a_terminal_is_shown_progress(app):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    subprocess.run(
        [*COMMAND, "threads", app.address], stdout=subprocess.PIPE, stderr=theirs, env=env
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Reading threads" in terminal.read(4096)
