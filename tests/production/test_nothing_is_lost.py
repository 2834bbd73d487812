"""`prune`, `purge` and the index beside other features and other callers."""

import asyncio
import contextlib
import itertools
import operator
import sqlite3
from datetime import timedelta
from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from status_saver import ResumeError, StatusSaver

from ..agents.test_tool_node import answer_in_turn, calls, results
from ..guarantees.test_portability import STORES, copy_threads
from ..support.app import T, needs_async_context
from ..support.command import run
from ..support.graphs import State, ask, chain, config, delta_state, fails, say
from ..support.payments import until
from ..support.savers import aopen_saver, spy
from .test_prune import prune
from .test_purge import approved, postgres, purge  # noqa: F401 (a fixture)

SQL = pytest.mark.parametrize("store", ["sqlite", "postgres"])
SQLITE = pytest.mark.parametrize("store", ["sqlite"])
PRUNABLE = pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])


class Remembering(State, total=False):
    memory: Annotated[list, operator.add]


@PRUNABLE
def test_a_subgraph_keeps_its_memory_for_a_retry_with_the_states_config(app):
    def think(state):
        outage()
        return {"memory": [state["amount"]], "amount": [*state["memory"], state["amount"]]}

    outage = fails(0)
    g = app.compile(chain(agent=chain(Remembering, think=think).compile(checkpointer=True)))
    g.invoke({"amount": 1}), g.invoke({"amount": 2})
    outage = fails()
    g.fail({"amount": 3})
    prune(app)
    assert g.invoke(None, g.state().config)["amount"] == [1, 2, 3]


@PRUNABLE
def test_nothing_starts_at_a_pruned_checkpoint(app):
    g = app.start(chain(a=say("a")))
    old = g.state().config
    g.invoke({"log": []})
    prune(app)
    for input in ({"log": ["edited"]}, Command(update={"amount": 1}), None):
        assert g.refused(ResumeError, input, old, match="was pruned").reason == "pruned"
    for as_node in (None, "a"):
        with pytest.raises(ResumeError, match="was pruned"):
            g.update({"log": ["edited"]}, as_node, old)
    assert g.log == ["a", "a"]


@PRUNABLE
@pytest.mark.parametrize("durability", ["sync"])
def test_a_fork_during_a_prune_waits_and_is_refused(app):
    @contextlib.contextmanager
    def fork_meanwhile(name, args):
        if name == "get_tuple" and is_pruning and not forks:
            forks.append(None)
            forks[0] = app.background(g.update, {"log": ["fork"]}, "a", old)
            if not app.is_async:
                until(lambda: forks[0].done() or len(reads) > 1)
        elif forks:
            reads.append(name)
        yield

    is_pruning, forks, reads = False, [], []
    g = app.start(chain(delta_state(), a=say("a")))
    old = g.state().config
    g.invoke({"log": []})
    g.graph = chain(delta_state(snapshot_frequency=1), a=say("a")).compile(g.graph.checkpointer)
    g.invoke({"log": []})
    spy(app.inner, fork_meanwhile, is_async=app.is_async)
    is_pruning = True
    prune(app)
    with pytest.raises(ResumeError, match="was pruned"):
        forks[0].result()
    assert g.log == ["a"] * 3


@SQL
@pytest.mark.parametrize("kind", ["NULL", "'recheck'"])
def test_a_row_that_create_index_logs_during_a_purge_erases_no_event(app, kind):
    app.call(app.saver(), "create_index")
    approved(app, "t")
    before = app.events()
    purge(app)
    checkpoint_id = "''" if kind == "NULL" else "'1'"
    app.sql(
        "INSERT INTO status_saver_changes (thread_id, checkpoint_id, kind) "
        f"VALUES ('t', {checkpoint_id}, {kind})"
    )
    assert app.events() == before != []


@SQL
@pytest.mark.parametrize("side", ["invoke"])
def test_a_copy_through_the_wrapper_keeps_the_audit_trail(app):
    g = app.start(chain(pay=ask("pay"), b=say("b")))
    g.resume("yes")
    prune(app)
    copy = StatusSaver(InMemorySaver())
    copy_threads(app.saver(), copy)
    assert copy.list_answers("t") == app.answers() != []
    assert all(w[1] == "__resume__" for s in copy.list(T) for w in s.pending_writes)


@SQLITE
def test_another_stores_key_encrypts_nothing(app):
    g = app.start(chain(pay=ask("pay"), b=say("b")))
    g.resume("yes")
    before = app.answers()
    assert run("prune", app.address, "--yes", LANGGRAPH_AES_KEY="k" * 16).returncode == 0
    assert (app.answers(), len(g.history())) == (before, 1)


@SQLITE
@pytest.mark.parametrize("age", ["6M", "6m", "0.01 M", "10:30"])
def test_an_age_that_reads_in_two_ways_is_refused(app, age):
    approved(app, "t")
    for command in ("prune", "purge"):
        result = run(command, app.address, "--older-than", age, "--yes")
        assert (result.returncode, "two ways" in result.stderr) == (2, True)
    assert run("prune", app.address, "--older-than", "1h30m", "--yes").returncode == 0


def test_delete_thread_takes_a_config(app):
    app.start(chain(pay=ask("pay")))
    with pytest.raises(TypeError, match="one thread id"):
        app.call(app.saver(), "delete_thread", ["t"])
    app.call(app.saver(), "delete_thread", app.status().config)
    assert app.stored() == []


@SQLITE
def test_delete_thread_erases_the_events_of_an_index_in_format_1(app):
    with contextlib.closing(sqlite3.connect(app.address)) as conn:
        conn.executescript(STORES[0].with_name("format-1-with-index.sql").read_text())
    count = "SELECT count(*) FROM status_saver_events WHERE thread_id = 'second question'"
    assert app.sql(count) == [(3,)]
    app.call(app.saver(), "delete_thread", "second question")
    assert (app.sql(count), app.sql("SELECT version FROM status_saver_index")) == ([(0,)], [(1,)])


METHODS = {
    "aevents": lambda saver: anext(saver.aevents(), None),
    "aquestions": lambda saver: anext(saver.aquestions(), None),
    "acreate_index": lambda saver: saver.acreate_index(),
    "acancel": lambda saver: saver.acancel("waiting"),
    "aprune": lambda saver: saver.aprune(["done"]),
    "apurge": lambda saver: saver.apurge(older_than=timedelta(0)),
    "apurge_events": lambda saver: saver.apurge_events(older_than=timedelta(0)),
    "adelete_thread": lambda saver: saver.adelete_thread("done"),
    "adrop_index": lambda saver: saver.adrop_index(),
}


@needs_async_context
@pytest.mark.parametrize("method", METHODS)
async def test_a_cancellation_at_any_query_leaves_sqlite_free(method, tmp_path):
    async def cancelling(*args, **kwargs):
        if next(queries) == cancel_at:
            task.cancel()
        return await execute(*args, **kwargs)

    template = tmp_path / "template.db"
    async with aopen_saver("sqlite", template) as inner:
        await inner.setup()
        graph = chain(pay=ask("pay"), b=say("b")).compile(checkpointer=StatusSaver(inner))
        await graph.checkpointer.acreate_index()
        for name in ("waiting", "done"):
            await graph.ainvoke({"log": []}, config(name))
        await graph.ainvoke(Command(resume="yes"), config("done"))

    for cancel_at in itertools.count(step=1):
        path = tmp_path / f"{cancel_at}.db"
        path.write_bytes(template.read_bytes())
        async with aopen_saver("sqlite", path) as inner:
            await inner.setup()
            queries, execute, inner.conn._execute = (
                itertools.count(),
                inner.conn._execute,
                cancelling,
            )
            task = asyncio.ensure_future(METHODS[method](StatusSaver(inner)))
            await asyncio.wait([task])
            await execute(lambda: None)  # whatever was queued has now run
            assert not inner.conn.in_transaction
        if not task.cancelled():
            task.result()
            assert cancel_at > 1
            return


@SQLITE
@pytest.mark.parametrize("indexed", [False, True])
def test_nan_in_one_threads_metadata_breaks_no_listing(app, indexed):
    if indexed:
        app.call(app.saver(), "create_index")
    g = app.compile(chain(pay=ask("pay")))
    for name, score in {"nan": float("nan"), "inf": float("-inf"), "one": 1}.items():
        g.invoke({"log": []}, {**config(name), "metadata": {"team": "NaN", "score": score}})
    assert app.count(filter={"team": "NaN"}) == len(app.questions(filter={"team": "NaN"})) == 3
    assert [thread.thread_id for thread in app.threads(filter={"score": 1})] == ["one"]


def nested(levels):
    value = "yes"
    for _ in range(levels):
        value = [value]
    return value


@PRUNABLE
def test_the_deepest_answer_can_be_pruned_and_a_deeper_one_is_refused(app):
    g = app.start(chain(pay=lambda state: interrupt("pay") and None, b=say("b")))
    assert g.refused(ResumeError, Command(resume=nested(201))).reason == "too_deep"
    g.resume(nested(200))
    prune(app)
    assert [record.answer for record in app.answers()] == [nested(200)]


@SQLITE
@pytest.mark.parametrize("durability", ["async"])
def test_the_log_grows_with_a_tool_nodes_calls_and_not_with_their_square(app):
    def pay(amount: int) -> str:
        """Pay."""
        paid.append((amount, interrupt(amount)))
        return "x" * 5000

    def logged(count):
        app.call(app.saver(), "delete_thread", "t")
        g.invoke(calls(*range(count)))
        assert len(results(answer_in_turn(app, g, *["yes"] * count))) == count
        return app.sql("SELECT sum(length(blob)) FROM status_saver_changes")[0][0]

    paid = []
    app.call(app.saver(), "create_index")
    g = app.compile(chain(MessagesState, tools=ToolNode([pay])))
    assert logged(24) < 4.5 * logged(8)
    assert [amount for amount, _ in paid] == [*range(24), *range(8)]


@pytest.mark.parametrize("store", ["postgres"])
def test_prune_loads_no_old_state(app):
    def counting(data):
        sizes.append(len(data[1]))
        return loads(data)

    g = app.compile(chain(pay=ask("pay")))
    for _ in range(10):
        g.invoke({"log": ["x" * 10_000]})
        g.resume({g.id_of("pay"): "yes"})
    sizes, loads = [], app.inner.serde.loads_typed

    class Counting(type(app.inner.serde)):
        def loads_typed(self, data):
            return counting(data)

    app.inner.serde = Counting()
    prune(app)
    assert sum(size > 20_000 for size in sizes) <= 3
