"""The `status-saver` command."""

import contextlib
import dataclasses
import json
import os
import pty
import re
import sqlite3
import subprocess
import sys
import typing
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
from langgraph.types import Command, interrupt

import status_saver
from status_saver import StatusSaver
from status_saver._cli import commands
from status_saver._cli.arguments import Duration
from status_saver._cli.stores import open_saver

from ..support import servers
from ..support.app import App
from ..support.command import run
from ..support.graphs import TYPED_ANSWERS, ask, chain, config, fails, fan_out, say
from ..support.savers import AES_KEY

COMMAND = [sys.executable, "-m", "status_saver"]
BOTH = pytest.mark.parametrize("store", ["sqlite", "postgres"])
SQLITE = pytest.mark.parametrize("store", ["sqlite"])


def run_as_process(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, encoding="utf-8")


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
            "reason": None,
            "next": ["gate"],
            "interrupts": [{"id": status.interrupts[0].id, "value": "Pay 10?"}],
            "updated_at": status.updated_at.isoformat(),
            "error": None,
            "metadata": {"tenant": "b"},
            "cursor": status.cursor,
        }
    ]
    assert ids(app.address, "--filter", "tenant=7") == ["failed", "done"]
    assert ids(app.address, "--limit", "2") == ["waiting", "failed"]


@BOTH
def test_show_gives_a_line_that_resumes_the_thread(app):
    names = {"Command": Command, "answer": "yes", "db": "new"}
    for thread, builder, log in (
        ("waiting", chain(gate=ask("Pay 10?")), ["Pay 10?=yes"]),
        ("failed", fan_out(lambda arg: {"log": [arg["db"]]}), ["new"]),
    ):
        line = run("show", app.address, thread).stdout.splitlines()[-1]
        assert eval(line, {**names, "graph": app.compile(builder).graph})["log"] == log
    assert ids(app.address, "--filter", "tenant=b", "--state", "done") == ["waiting"]


@BOTH
def test_several_states_ages_pages_and_the_count(app):
    both = [app.address, "--state", "failed", "--state", "done", "--oldest-first"]
    done, failed = listed(*both)
    assert (done["error"], failed["error"]) == (None, "Boom()")
    line = run("threads", *both, "--limit", "1").stdout.splitlines()[-1]
    assert ids(*both, *line.split()[-2:]) == ["failed"]
    assert run("threads", app.address, "--count", "--filter", "tenant=7").stdout == "2\n"
    assert listed(app.address, "--count", "--older-than", "0s") == [{"count": 3}]
    assert ids(app.address, "--older-than", "2 days", "--limit", "9" * 30) == []


@pytest.mark.parametrize("text", ["90m", "1.5h", "1h30m", " 90 Minutes", "1 hour, 30 mins"])
def test_a_duration_as_people_type_it(text):
    assert Duration().convert(text, None, None) == timedelta(minutes=90)


@BOTH
@pytest.mark.processes
def test_the_reason_shows_a_run_in_another_process(app):
    def look(state):
        output = run_as_process("threads", app.address, "--state", "pending", "--json").stdout
        return {"log": [json.loads(output)["reason"]]}

    g = app.start(chain(look=look, ship=say("ship")), interrupt_before=["ship"])
    assert g.log == ["running"]
    assert " pending (breakpoint) " in run("threads", app.address).stdout


@BOTH
def test_answers_as_a_table_and_as_json(app):
    assert run("answers", app.address, "waiting").stdout == "No answers are on record.\n"
    by = {**config("waiting"), "metadata": {"answered_by": "[red]ann\x1b[2J"}}
    app.compile(chain(gate=ask("Pay 10?"))).resume("yes\u202e", by)
    (record,) = app.answers("waiting")
    assert json.loads(run("answers", app.address, "waiting", "--json").stdout) == {
        "id": record.id,
        "question": "Pay 10?",
        "answer": "yes\u202e",
        "by": "[red]ann\x1b[2J",
        "at": record.at.isoformat(),
        "outcome": "used",
        "key": record.key,
    }
    row = run("answers", app.address, "waiting").stdout.splitlines()[1]
    assert row.split()[1:] == [r"[red]ann\x1b[2J", "used", r"yes\u202e", "Pay", "10?"]
    assert "'nobody' has no checkpoint" in complaint("answers", app.address, "nobody")


@SQLITE
def test_an_app_that_starts_while_an_idle_file_is_read_is_seen(app):
    app.inner.conn.close()
    with open_saver(app.address) as reader:
        assert len(list(reader.list(None, limit=1))) == 1
        with App("sqlite", app.address, False, "sync") as started:
            started.start(chain(n=say("n")))
            assert StatusSaver(reader).count_threads() == 4
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            reader.conn.execute("DELETE FROM checkpoints")


def test_a_shallow_savers_tables_are_named(postgres_server):
    from langgraph.checkpoint.postgres.shallow import ShallowPostgresSaver

    with servers.schema(postgres_server) as conninfo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with ShallowPostgresSaver.from_conn_string(conninfo) as inner:
            tables = "checkpoints, checkpoint_blobs, checkpoint_writes, checkpoint_migrations"
            inner.conn.execute(f"DROP TABLE {tables}")
            inner.setup()
        assert "shallow" in complaint("threads", conninfo)


@SQLITE
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["threads", "--older-than", "30"], "with its unit"),
        (["threads", "--older-than", "9" * 20 + "d"], "no duration"),
        (["threads", "--after", "page 2"], "cursor"),
        (["threads", "--filter", "k=\udcff"], "not valid text"),
        (["show", "\udcff"], "not valid text"),
    ],
)
def test_an_odd_argument_is_named_and_exits_2(app, arguments, words):
    result = run(*arguments, STATUS_SAVER_DB=app.address)
    assert result.returncode == 2 and words in result.stderr and "Error" not in result.stderr


@SQLITE
def test_show_as_json_has_tasks_errors_and_lost_inputs(app):
    (task,) = json.loads(run("show", "failed", "--json", STATUS_SAVER_DB=app.address).stdout)[
        "tasks"
    ]
    assert task == {
        "id": task["id"],
        "name": "work",
        "state": "failed",
        "error": "Boom()",
        "lost": ["db"],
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
@pytest.mark.processes
@pytest.mark.slow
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
        output = run_as_process(*arguments, app.address, *thread).stdout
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
@pytest.mark.processes
@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(app, flags):
    read, write = os.pipe()
    os.close(read)
    command = [*COMMAND, "threads", app.address, *flags]
    result = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    import_notices = run_as_process("--help").stderr  # early LangGraph 1.0 releases print one
    assert (result.returncode, result.stderr.decode()) == (0, import_notices)


@SQLITE
@pytest.mark.processes
def test_a_terminal_is_shown_progress(app):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    subprocess.run(
        [*COMMAND, "threads", app.address], stdout=subprocess.PIPE, stderr=theirs, env=env
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Reading threads" in terminal.read(4096)


@SQLITE
def test_an_unreadable_subgraph_checkpoint_does_not_end_a_search_by_age(app):
    app.compile(chain(team=chain(n=ask("ok")).compile())).invoke({"log": []}, config("nested"))
    with app.inner.conn as conn:
        conn.execute("UPDATE checkpoints SET checkpoint = x'c1' WHERE checkpoint_ns != ''")
    result = run("threads", app.address, "--older-than", "0s", "--json")
    found = [json.loads(line)["thread_id"] for line in result.stdout.splitlines()]
    assert found == ["nested", "waiting", "failed", "done"]
    assert result.returncode == 1 and "thread 'nested': it is damaged" in result.stderr


@SQLITE
def test_the_readings_of_a_filter_are_merged_in_the_order_asked_for(app):
    assert ids(app.address, "--filter", "tenant=7", "--oldest-first") == ["done", "failed"]


@SQLITE
@pytest.mark.skipif(not TYPED_ANSWERS, reason="this LangGraph has no response_schema")
def test_a_question_is_shown_with_its_response_schema(app):
    schema = {"type": "integer"}
    g = app.compile(chain(gate=lambda state: interrupt("How much?", response_schema=schema)))
    (question,) = g.invoke({"log": []}, config("typed"))["__interrupt__"]
    shown = json.loads(run("show", app.address, "typed", "--json").stdout)
    expected = {"id": question.id, "value": "How much?", "response_schema": schema}
    assert shown["interrupts"] == [expected]
    assert '{"type": "integer"}' in run("show", app.address, "typed").stdout


@pytest.mark.processes
def test_help_does_not_import_langgraph():
    code = (
        "import sys; from status_saver._cli import run_command; run_command(['purge', '--help']);"
        "assert 'langgraph' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, "--older-than" in result.stdout) == (0, True)


def test_the_command_offers_every_state():
    assert typing.get_args(status_saver.ThreadState) == commands.STATES
