"""Threads outlive the wrapper, the saver and the release that wrote them."""

import contextlib
import dataclasses
import importlib
import itertools
import sqlite3
import typing
from pathlib import Path

import pytest
from langgraph.types import Command, interrupt

import status_saver
from status_saver import MissingInputError, StaleResumeError, StatusSaver, get_answer

from ..support import stored, stored_in_parts, stored_with_options
from ..support.app import App
from ..support.graphs import (
    NUMBERED_IDS,
    STRICT_MSGPACK,
    STRIPS,
    ask,
    chain,
    config,
    fails,
    fan,
    fan_out,
)
from ..support.listings import assert_index_agrees

STORES = sorted((Path(__file__).parents[1] / "stores").glob("*format-*.sql"))


@pytest.mark.parametrize("bare", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_run_of_a_thread_may_be_wrapped_or_bare(app, bare):
    builder = fan(a=ask("one", "two"), team=chain(n=ask("three")).compile())
    first, second, third = (app.compile(builder, bare=each) for each in bare)
    first.invoke({"log": []})
    second.resume({second.id_of("one"): 1, second.id_of("three"): 3})
    assert app.compile(builder).waiting == ["two"]
    if bare == (bare[0], False, True) and not NUMBERED_IDS:
        # It does not know the id that we made, and asks again under its own.
        third.invoke(None, durability="sync")
    assert third.answer("two", 2)["log"] == ["one=1", "two=2", "three=3"]


def test_an_answer_without_an_id_that_a_bare_saver_kept_is_not_replayed(app):
    app.start(chain(n=ask("draft", "wire")), bare=True).resume("yes")
    g = app.compile(chain(n=ask("draft", "wire")))
    g.invoke(None)
    assert g.resume("no")["log"] == ["draft=yes", "wire=no"]


def test_a_thread_unwrapped_after_a_failure_asks_again(app):
    blip = fails()
    builder = chain(n=lambda s: {"log": [interrupt("pay"), blip()]})
    app.start(builder).fail(Command(resume="yes"))
    assert app.compile(builder, bare=True).resume("no")["log"] == ["no", None]


def test_a_thread_that_failed_bare_on_its_answer_does_not_ignore_a_new_one(app):
    blip = fails()
    builder = chain(n=lambda s: {"log": [interrupt("pay"), blip()]})
    app.start(builder, bare=True).fail(Command(resume="yes"))
    g = app.compile(builder)
    g.refused(StaleResumeError, Command(resume={g.id_of("pay"): "no"}), match="not wrapped")
    assert g.answer("pay", "yes")["log"] == ["yes", None]


@pytest.mark.skipif(not STRIPS, reason="this LangGraph stores a Send whole")
@pytest.mark.parametrize("paused_bare", [False, True])
def test_a_loss_is_refused_only_if_both_runs_are_wrapped(app, paused_bare):
    builder = fan_out(lambda arg: {"log": [interrupt("ok?"), arg.get("db")]})
    app.start(builder, bare=paused_bare)
    assert app.compile(builder, bare=not paused_bare).resume("yes")["log"] == ["yes", None]


def copy_threads(source, target):
    for saved in sorted(source.list(None), key=lambda saved: saved.checkpoint["id"]):
        keys = {**saved.config["configurable"], "checkpoint_id": None}
        versions = saved.checkpoint["channel_versions"]
        parent = saved.parent_config or {"configurable": keys}
        target.put(parent, saved.checkpoint, saved.metadata, versions)
        for task_id in {row[0] for row in saved.pending_writes}:
            writes = [row[1:] for row in saved.pending_writes if row[0] == task_id]
            target.put_writes(saved.config, writes, task_id)


@pytest.mark.parametrize("wrap", [lambda saver: saver, StatusSaver], ids=["inner", "wrapped"])
@pytest.mark.parametrize("side", ["invoke"])
def test_threads_copied_from_another_saver_finish(app, wrap, tmp_path):
    if app.kind in ("mongodb", "dynamodb"):
        pytest.skip("its saver counts versions in numbers, and cannot go on from SQLite's")
    with App("sqlite", tmp_path / "old.db", False, app.durability) as old:
        stored.pause_all(old)
        copy_threads(wrap(old.inner), wrap(app.inner))
    unaided = app.compile(stored.CASES["lost send"].build(None))
    unaided.refused(MissingInputError, Command(resume="yes"), config("lost send"))
    stored.check_and_finish_all(app)


@pytest.mark.parametrize("dump", STORES, ids=lambda path: path.stem)
@pytest.mark.parametrize("store", ["sqlite"])
def test_a_store_from_an_earlier_release_opens_and_finishes(app, dump):
    with contextlib.closing(sqlite3.connect(app.address)) as conn:
        conn.executescript(dump.read_text())
    stored.check_and_finish_all(app)
    if dump.name != "format-1.sql":  # 0.1.0 had no options
        stored_with_options.check_and_finish_all(app)
    if dump.name.startswith("release-"):
        stored_in_parts.check_and_finish_all(app)


@pytest.mark.parametrize("dump", ["format-1-with-index.sql", "index-format-2.sql"])
@pytest.mark.parametrize("store", ["sqlite"])
def test_the_feed_of_a_stored_index_continues(app, dump):
    with contextlib.closing(sqlite3.connect(app.address)) as conn:
        conn.executescript(STORES[0].with_name(dump).read_text())
    assert_index_agrees(app)
    before = app.events()
    stories = [(e.kind, e.question, e.answer) for e in before if e.thread_id == "second question"]
    assert stories == [("asked", "a", None), ("answered", "a", "yes"), ("asked", "b", None)]
    keys = [e.key for e in before if e.thread_id == "second question"]
    assert keys == [None, app.answers("second question")[0].key, None]
    assert [e.kind for e in before if e.thread_id == "cancelled"][-2:] == ["cancelled"] * 2

    before_ids = {q.value: q.id for q in app.status("second question").interrupts}
    g = app.compile(stored.CASES["second question"].build(None))
    g.resume({before_ids["b"]: "no"}, config("second question"))
    (new,) = app.events(after=before[-1].cursor)
    assert (new.kind, new.question, new.answer) == ("answered", "b", "no")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_rules.inputs", "LostInput"),
        ("_rules.threads", "ThreadStatus"),
        ("_core.audit", "AnswerRecord"),
        ("_core.step", "TaskStatus"),
        ("_options", "LostInput"),
        ("_store.answer_log", "AnswerRecord"),
        ("_store.listed", "Question"),
        ("_store.pending_writes", "TaskStatus"),
        ("_store.thread_status", "ThreadStatus"),
        ("_index.events", "Event"),
    ],
)
def test_a_class_in_a_stored_state_is_found_under_the_name_that_any_release_stored(module, name):
    found = getattr(importlib.import_module(f"status_saver.{module}"), name)
    assert found is getattr(status_saver, name)


@pytest.mark.processes
@pytest.mark.skipif(STRICT_MSGPACK, reason="it loads only the classes of the state's schema")
@pytest.mark.parametrize("store", ["sqlite"])
def test_an_answer_record_that_an_earlier_release_put_into_the_state_loads(app, old_worker):
    assert old_worker(app, keep_the_record) is None
    assert app.compile(chain(n=ask("pay"))).log == app.answers()


def keep_the_record(app):
    app.start(chain(n=lambda s: interrupt("pay") and {"log": [get_answer()]})).resume("yes")


@pytest.mark.parametrize(
    "name", ["AnswerRecord", "Event", "Question", "TaskStatus", "ThreadStatus"]
)
def test_a_public_class_is_stored_under_the_packages_name_and_keeps_its_type_hints(name):
    kind = getattr(status_saver, name)
    assert kind.__module__ == "status_saver"
    assert typing.get_type_hints(kind).keys() == {field.name for field in dataclasses.fields(kind)}
