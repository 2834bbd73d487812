"""`purge`, `purge_events` and erasure, and the subcommands `prune` and `purge`."""

import io
import subprocess
import sys
from datetime import timedelta

import pytest
from langgraph.channels import LastValue
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.types import Command, interrupt

from status_saver._retention import batches
from status_saver._retention import purge as purge_module

from ..inbox.test_index import BOTH, POSTGRES, as_role, create_index, feed
from ..reference.test_command import COMMAND, complaint
from ..support import servers
from ..support.app import Graph, open_app
from ..support.command import run
from ..support.graphs import Boom, ask, chain, config, fails, say
from ..support.savers import AES_KEY
from .test_prune import Bill, namespaces, prune

NOW = timedelta(0)
ALL = pytest.mark.parametrize("store", ["memory", "sqlite", "postgres", "pool"])
pytestmark = pytest.mark.parametrize("durability", ["sync"])


@pytest.fixture
def postgres(own_schema):
    return own_schema


def purge(app, older_than=NOW, **arguments):
    return app.call(app.saver(), "purge", older_than=older_than, **arguments)


def approved(app, *thread_ids, **metadata):
    g = app.compile(chain(team=chain(n=ask("pay")).compile(), b=say("b")))
    for id in thread_ids:
        g.invoke({"log": []}, {**config(id), "metadata": metadata})
        g.resume("yes", config(id))
    return g


def left(app):
    return sorted(thread.thread_id for thread in app.threads())


def tables_that_have(app, thread_id):
    savers = ["writes"] if app.kind == "sqlite" else ["checkpoint_writes", "checkpoint_blobs"]
    ours = [f"status_saver_{name}" for name in ("changes", "threads", "questions", "followed")]
    tables = ["checkpoints", *savers, *ours, "status_saver_events"]
    return [t for t in tables if app.sql(f"SELECT 1 FROM {t} WHERE thread_id = '{thread_id}'")]


@ALL
def test_it_takes_only_threads_that_have_finished(app):
    approved(app, "done")
    app.compile(chain(n=ask("pay"))).invoke({}, config("waiting"))
    app.compile(chain(n=ask("pay"))).invoke({}, config("cancelled"))
    app.call(app.saver(), "cancel", "cancelled")
    app.compile(chain(n=fails())).fail({}, config("failed"))
    app.compile(chain(n=say("n")), interrupt_before=["n"]).invoke({}, config("pending"))
    node = NodeBuilder().subscribe_only("in").do(lambda value: value).write_to("out")
    channels = {"in": LastValue(int), "out": LastValue(int)}
    raw = Pregel(nodes={"n": node}, channels=channels, input_channels="in", output_channels="out")
    raw.checkpointer = app.saver()
    Graph(app, raw).invoke(1, config("raw"), interrupt_before=["n"])
    assert purge(app, timedelta(hours=1), keep_events=False) == 0
    assert purge(app, keep_events=False) == 2
    assert left(app) == ["failed", "pending", "raw", "waiting"]


@ALL
def test_a_filter_and_many_batches(app, monkeypatch):
    monkeypatch.setattr(batches, "_THREADS_IN_QUERY", 3)
    monkeypatch.setattr(batches, "_THREADS_IN_BATCH", 2)
    approved(app, *"abcdefg", tenant="acme")
    approved(app, "kept", tenant="acme", hold=True)
    approved(app, "other", tenant="bolt")
    assert purge(app, filter={"tenant": "acme", "hold": None}, keep_events=False) == 7
    assert left(app) == ["kept", "other"]


@ALL
@pytest.mark.parametrize("side", ["invoke"])
def test_a_thread_that_is_running_again_is_skipped(app):
    counts = []

    def purges_meanwhile(state):
        counts.append(app.background(purge, app, keep_events=False).result())

    approved(app, "t", "idle")
    app.compile(chain(n=purges_meanwhile)).invoke({}, durability="exit")
    assert (counts, left(app)) == ([1], ["t"])


@BOTH
def test_a_thread_that_starts_to_wait_at_the_last_moment_is_kept(app, monkeypatch):
    delete = purge_module.Purge._delete

    def after_new_input(self, batch):
        with open_app(app.kind, app.address, False, "sync") as other:
            other.compile(chain(n=ask("again")), bare=True).invoke({})
        return delete(self, batch)

    approved(app, "t")
    monkeypatch.setattr(purge_module.Purge, "_delete", after_new_input)
    assert (purge(app, keep_events=False), app.status().state) == (0, "waiting")


@BOTH
def test_events_stay_until_they_are_purged_or_erased(app):
    create_index(app)
    approved(app, "a", "b")
    prune(app, "b")
    assert purge(app) == 2
    story = [("asked", "a"), ("answered", "a"), ("asked", "b"), ("answered", "b")]
    assert (feed(app), tables_that_have(app, "a")) == (story, ["status_saver_events"])
    create_index(app)
    cursor = app.events()[1].cursor

    app.call(app.saver(), "delete_thread", "a")
    assert (tables_that_have(app, "a"), feed(app)) == ([], story[2:])
    counts = [app.call(app.saver(), "purge_events", older_than=age) for age in (timedelta(1), NOW)]
    assert (counts, tables_that_have(app, "b")) == ([0, 2], [])
    approved(app, "c")
    assert [event.thread_id for event in app.events(after=cursor)] == ["c", "c"]


@BOTH
def test_a_purged_id_can_start_again_and_keeps_its_old_events(app):
    create_index(app)
    approved(app, "t")
    purge(app)
    where = config(checkpoint_ns="", checkpoint_id="a write that overtakes its checkpoint")
    app.call(app.inner, "put_writes", where, [("log", [])], "task")
    assert len(feed(app)) == 2
    approved(app, "t")
    assert len(feed(app)) == 4


@BOTH
def test_keep_events_false_and_delete_thread_leave_nothing(app):
    create_index(app)
    approved(app, "a", "b")
    prune(app, "a", "b")
    app.call(app.saver(), "delete_thread", "a")
    assert purge(app, keep_events=False) == 1
    assert tables_that_have(app, "a") == tables_that_have(app, "b") == []


@ALL
def test_answers_that_no_feed_holds_are_not_deleted(app):
    approved(app, "early", "pruned")
    prune(app, "pruned")
    app.start(chain(n=say("never asks")))
    if app.kind != "memory":
        create_index(app)
        approved(app, "late")
    with pytest.raises(
        RuntimeError, match=r"left 2 whose answers no feed holds.*keep_events=False"
    ):
        purge(app)
    assert (left(app), purge(app, keep_events=False)) == (["early", "pruned"], 2)


@BOTH
def test_the_event_of_an_answer_in_an_unfinished_step_is_never_repeated(app):
    create_index(app)
    g = app.start(chain(n=ask("a", "b")))
    g.resume(1)
    assert app.call(app.saver(), "purge_events", older_than=NOW) == 2
    cursor = app.events()[-1].cursor
    g.update({"amount": 1})
    assert app.events(after=cursor) == []


@POSTGRES
def test_a_role_that_cannot_keep_or_erase_events_is_told(app):
    create_index(app)
    approved(app, "purged")
    purge(app)
    approved(app, "t")
    with as_role(app, "SELECT", "INSERT", "UPDATE", "DELETE") as worker:
        ((role,),) = worker.sql("SELECT current_user")
        app.sql(f"REVOKE DELETE ON status_saver_changes FROM {role}")
        with pytest.raises(PermissionError, match="DELETE"):
            purge(worker)
        with pytest.raises(PermissionError, match="events of thread 'purged' are left"):
            worker.call(worker.saver(), "delete_thread", "purged")
    assert left(app) == ["t"]


@POSTGRES
def test_behind_pgbouncer(app):
    with (
        servers.required(servers.pgbouncer(app.address)) as address,
        open_app("pool", address, app.is_async, "sync") as pooled,
    ):
        create_index(pooled)
        approved(pooled, "t")
        prune(pooled)
        assert (namespaces(pooled), len(pooled.answers()), purge(pooled)) == ([""], 1, 1)
    assert tables_that_have(app, "t") == ["status_saver_events"]


@BOTH
def test_a_bad_argument_deletes_nothing(app):
    approved(app, "t")
    for error, arguments in [
        (ValueError, {"older_than": timedelta(days=-1)}),
        (TypeError, {"older_than": 90}),
        (TypeError, {"older_than": None}),
        (TypeError, {"filter": "acme"}),
        (TypeError, {"keep_events": "no"}),
    ]:
        with pytest.raises(error, match=next(iter(arguments))):
            purge(app, **{"keep_events": False, **arguments})
    with pytest.raises(ValueError, match="negative"):
        app.call(app.saver(), "purge_events", older_than=timedelta(days=-1))
    with pytest.raises(RuntimeError, match="create_index"):
        app.call(app.saver(), "purge_events", older_than=NOW)
    assert left(app) == ["t"]


@pytest.mark.parametrize("side", ["invoke"])
class TestTheCommand:
    @BOTH
    @pytest.mark.parametrize("verb", ["prune", "purge"])
    def test_it_asks_first_and_says_what_it_has_removed(self, app, verb, monkeypatch):
        create_index(app)
        approved(app, "a", "b", tenant=7)
        approved(app, "other")
        before = len(namespaces(app))
        arguments = [verb, app.address, "--older-than", "0s", "--filter", "tenant=7"]
        planned = run(*arguments, "--dry-run").stdout
        assert planned.startswith(f"Would {verb} 2 threads: ") and planned.endswith("B.\n")
        for typed in ("", "n\n"):
            monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
            refused = run(*arguments)
            assert (refused.returncode, "--yes" in refused.stderr) == (1, True)
        assert run(verb, app.address, "--older-than", "1d").stdout.startswith(f"Would {verb} 0")
        assert len(namespaces(app)) == before

        monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
        done = run(*arguments)
        summary = planned.removeprefix(f"Would {verb}")
        assert (done.returncode, done.stdout.endswith(f"{verb.title()}d{summary}")) == (0, True)
        assert len(namespaces(app)) == before // 3 + 2 * (verb == "prune")
        assert len(feed(app)) == 6

    @BOTH
    def test_purge_needs_an_age_and_names_the_answers_that_it_leaves(self, app):
        approved(app, "t")
        assert "--older-than" in complaint("purge", app.address, "--yes")
        result = run("purge", app.address, "--older-than", "0s", "--yes")
        assert (result.returncode, "--no-keep-events" in result.stderr) == (1, True)
        run("purge", app.address, "--older-than", "0s", "--yes", "--no-keep-events")
        assert left(app) == []

    @pytest.mark.processes
    @pytest.mark.parametrize("store", ["sqlite", "encrypted", "postgres"])
    def test_prune_changes_no_object_whose_class_it_lacks(self, app):
        nodes = {"n": lambda state: {"amount": interrupt(Bill(10))}, "a": say("a"), "ship": fails()}
        g = app.start(chain(**nodes))
        with pytest.raises(Boom):
            g.invoke(Command(resume=Bill(20)))
        before = (app.answers(), g.state().values)
        key = {"LANGGRAPH_AES_KEY": AES_KEY} if app.kind == "encrypted" else {}
        command = [COMMAND[0], "-I", *COMMAND[1:], "prune", app.address, "--yes"]
        subprocess.run(command, check=True, env=key, capture_output=True)
        assert (namespaces(app), app.answers(), g.state().values) == ([""], *before)
        assert not key or "Bill" not in repr(app.sql("SELECT * FROM writes"))

    @pytest.mark.parametrize("store", ["encrypted"])
    @pytest.mark.parametrize("verb", ["prune", "purge"])
    def test_a_thread_that_it_cannot_read_is_left_as_it_is(self, app, verb):
        approved(app, "t")
        before = app.stored()
        result = run(verb, app.address, "--older-than", "0s", "--yes")
        assert (result.returncode, "LANGGRAPH_AES_KEY" in result.stderr) == (1, True)
        assert app.stored() == before


@POSTGRES
def test_a_thread_with_a_value_of_an_unknown_type_does_not_stop_the_purge(app):
    approved(app, "a", "b", "c")
    app.sql("UPDATE checkpoint_blobs SET type = 'unknown' WHERE thread_id = 'b'")
    assert purge(app, keep_events=False) == 2
    assert app.sql("SELECT DISTINCT thread_id FROM checkpoints") == [("b",)]


@ALL
def test_threads_are_pruned_and_purged_with_the_lock_turned_off(app):
    approved(app, "t")
    saver = app.saver(lock=None)
    app.call(saver, "prune", ["t"])
    assert namespaces(app) == [""]
    assert app.call(saver, "purge", older_than=NOW, keep_events=False) == 1
