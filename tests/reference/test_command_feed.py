"""The subcommands `questions`, `events` and `index`."""

import dataclasses
import json
import os
import pty
import subprocess
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from status_saver._cli.arguments import Time

from ..inbox.test_index import as_role, our_objects
from ..support.app import App
from ..support.command import run
from ..support.graphs import ask, chain, config, fan
from ..support.savers import AES_KEY
from .test_command import BOTH, COMMAND, SQLITE, complaint


@dataclasses.dataclass
class Bill:
    amount: Decimal
    due: date
    tags: set


@pytest.fixture
def postgres(own_schema):
    return own_schema


@pytest.fixture
def app(store, address):
    with App(store, address, False, "sync") as app:
        app.graph = app.compile(chain(n=ask("Pay 10?")))
        app.graph.invoke({"log": []}, config("a", tenant=7))
        app.graph.invoke({"log": []}, config("b", tenant="7"))
        yield app


def objects(*arguments, **env):
    result = run(*arguments, "--json", **env)
    assert (result.returncode, result.stderr) == (0, "")
    return [json.loads(line) for line in result.stdout.splitlines()]


def approve(app, thread_id):
    app.graph.resume("yes", {**config(thread_id), "metadata": {"answered_by": "ann"}})


@BOTH
@pytest.mark.parametrize("has_index", [False, True])
def test_questions_as_a_table_and_as_json(app, has_index):
    if has_index:
        app.saver().create_index()
    app.compile(fan(x=ask("x"), y=ask("y"))).invoke({"log": []}, config("c"))
    found = objects("questions", app.address, "--oldest-first")
    assert not has_index or app.sql("SELECT 1 FROM status_saver_changes"), "it must only read"
    first = app.questions(oldest_first=True)[0]
    assert [question["thread_id"] for question in found] == ["a", "b", "c", "c"]
    assert found[0] == {
        "id": first.id,
        "value": "Pay 10?",
        "thread_id": "a",
        "asked_at": first.asked_at.isoformat(),
        "correctable": False,
        "metadata": {"tenant": 7},
        "cursor": first.cursor,
    }
    sevens = ["questions", app.address, "--filter", "tenant=7"]
    headings, row, _, hint = run(*sevens, "--limit", "1").stdout.splitlines()
    assert headings.split() == ["THREAD", "ID", "STATE", "AGE", "QUESTION"]
    assert row.split()[:3] == ["b", found[1]["id"], "open"]
    assert objects(*sevens, *hint.split()[-2:]) == found[:1]
    assert run(*sevens, "--older-than", "1 day").stdout == "No questions match.\n"


@BOTH
def test_the_index_is_created_read_and_dropped(app):
    assert "status-saver index create" in complaint("events", app.address)
    for _ in range(2):
        assert run("index", "create", app.address).stdout == "The index is ready.\n"
    approve(app, "a")
    found = objects("events", STATUS_SAVER_DB=app.address)
    last = app.events()[-1]
    assert [event["kind"] for event in found] == ["asked", "asked", "answered"]
    assert found[-1] == {**dataclasses.asdict(last), "at": last.at.isoformat()}
    assert objects("events", app.address, "--after", found[0]["cursor"], "--limit", "1") == [
        found[1]
    ]
    assert objects("events", app.address, "--since", found[-1]["at"]) == found[-1:]

    *_, row, _, hint = run("events", app.address, "--since", "1h").stdout.splitlines()
    assert row.split()[1:] == ["answered", "a", "ann", "yes", "Pay", "10?"]
    assert run("events", app.address, *hint.split()[-2:]).stdout == "No events match.\n"
    assert "cursor" in complaint("events", app.address, "--after", "page 2")
    for _ in range(2):
        assert run("index", "drop", app.address).returncode == 0
    assert our_objects(app) == []


@pytest.mark.parametrize("store", ["sqlite", "encrypted", "postgres"])
def test_the_app_gets_its_own_classes_from_events_that_the_command_recorded(app):
    bill = Bill(Decimal("1.50"), date(2026, 3, 1), {"x", "y"})
    assert run("index", "create", app.address, LANGGRAPH_AES_KEY=AES_KEY).returncode == 0
    app.start(chain(n=ask(bill))).resume({"approved": bill})
    shown = objects("events", app.address, LANGGRAPH_AES_KEY=AES_KEY)[-1]["question"]
    assert (shown["amount"], shown["due"]) == ("1.50", "2026-03-01")
    assert app.sql("SELECT 1 FROM status_saver_changes") == []
    assert (app.events()[-1].question, app.events()[-1].answer) == (bill, {"approved": bill})
    stored_as = "msgpack+aes" if app.kind == "encrypted" else "msgpack"
    assert app.sql("SELECT DISTINCT type FROM status_saver_events") == [(stored_as,)]


@pytest.mark.parametrize("store", ["encrypted"])
def test_without_the_key_nothing_is_recorded_and_nothing_is_lost(app):
    result = run("index", "create", app.address)
    assert result.returncode == 1 and "set LANGGRAPH_AES_KEY" in result.stderr
    assert [event.thread_id for event in app.events()] == ["a", "b"]
    assert "set LANGGRAPH_AES_KEY" in complaint("events", app.address)


@pytest.mark.parametrize("store", ["postgres"])
def test_a_read_only_role_is_told_what_it_cannot_do(app):
    with as_role(app, "SELECT") as reader:
        assert "needs CREATE on the schema" in complaint("index", "create", reader.address)
        app.saver().create_index()
        assert len(objects("events", reader.address)) == 2
        approve(app, "a")
        result = run("events", reader.address, "--json")
        assert (result.returncode, len(result.stdout.splitlines())) == (0, 2)
        assert "behind the store, and this connection is read-only" in result.stderr
        assert [found["thread_id"] for found in objects("questions", reader.address)] == ["b"]


@pytest.mark.parametrize(
    "text", ["2026-03-01T09:00Z", " 2026-03-01 10:00:00+01:00", "2026-03-01t09:00z"]
)
def test_a_time_as_people_type_it(text):
    assert Time().convert(text, None, None) == datetime(2026, 3, 1, 9, tzinfo=timezone.utc)


def test_a_time_may_be_a_local_date_or_a_duration():
    assert Time().convert("2026-03-01", None, None) == datetime(2026, 3, 1).astimezone()
    two_days_ago = Time().convert("2 days", None, None)
    assert (datetime.now(timezone.utc) - two_days_ago) // timedelta(hours=1) == 48


@pytest.mark.parametrize("text", ["10:30", "30", "03/01/2026", "last week"])
def test_an_unclear_time_is_refused(text):
    assert "is no time" in complaint("events", "runs.db", "--since", text)


@SQLITE
@pytest.mark.processes
def test_follow_prints_events_as_they_happen(app):
    app.saver().create_index()
    command = [*COMMAND, "events", app.address, "--follow", "--json", "--limit", "3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        kinds = [json.loads(follower.stdout.readline())["kind"] for _ in range(2)]
        approve(app, "b")
        kinds += [json.loads(line)["kind"] for line in follower.stdout]
    assert (kinds, follower.returncode) == (["asked", "asked", "answered"], 0)


@SQLITE
@pytest.mark.processes
def test_a_terminal_is_shown_the_progress_of_indexing(app):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "index", "create", app.address]
    subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Indexing threads: 2 of 2" in terminal.read(4096)


@BOTH
def test_events_can_be_filtered(app):
    app.saver().create_index()
    app.graph.invoke({"log": []}, config("c", tenant="other"))
    found = objects("events", app.address, "--filter", "tenant=7")
    assert [event["thread_id"] for event in found] == ["a", "b"]
    found = objects("events", app.address, "--filter", "tenant=other", "--limit", "1")
    assert [event["thread_id"] for event in found] == ["c"]
