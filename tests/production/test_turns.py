"""Runs of one thread take turns, and a lock lasts exactly as long as its run."""

import asyncio
import contextlib
import threading
import time

import anyio
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import InvalidUpdateError
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, StatusSaver, ThreadBusyError

from ..support.app import Graph, T, needs_async_context
from ..support.graphs import Boom, ask, chain, config, fan, say
from ..support.savers import Forwarding, aopen_saver, spy


class Gate:
    """A line in a node that holds its first run until the test opens it."""

    def __init__(self):
        self.reached, self._open, self.passed = threading.Event(), threading.Event(), []

    def __call__(self, value=None):
        self.passed.append(value)
        self.reached.set()
        assert self._open.wait(30)

    def open(self):
        self._open.set()

    @contextlib.contextmanager
    def holding(self, app, call, *args):
        """Run `call` in the background, and have it stand here for the length of the block."""
        future = app.background(call, *args)
        assert self.reached.wait(30)
        try:
            yield future
        finally:
            self.open()
            future.exception()


def slow(gate, question):
    return lambda state: {"log": [gate(answer := interrupt(question)) or f"{question}={answer}"]}


def waiting(app, call, *args):
    """Start a call that has to wait for the lock, and give it time to find that out."""
    future = app.background(call, *args)
    time.sleep(0.25)
    assert not future.done(), future.exception()
    return future


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("where", ["asker", "later node"])
def test_a_repeat_is_refused_while_the_first_is_at_work(app, by_id, where):
    gate = Gate()
    nodes = {"pay": slow(gate, "pay")} if where == "asker" else {"ok": ask("pay"), "pay": gate}
    g = app.start(chain(**nodes, next=ask("more")))
    click = {g.id_of("pay"): "yes"} if by_id else "yes"
    with gate.holding(app, g.resume, click), pytest.raises(StaleResumeError, match="already"):
        g.resume(click)
    assert (len(gate.passed), g.waiting) == (1, ["more"])


def test_a_repeat_that_came_before_the_answer_was_stored_is_refused_all_the_same(app):
    storing, working = Gate(), Gate()

    class Slow(Forwarding):
        def put_writes(self, *args):
            storing()
            super().put_writes(*args)

        async def aput_writes(self, *args):
            await asyncio.to_thread(storing)
            await super().aput_writes(*args)

    builder = chain(ok=ask("pay"), pay=working)
    app.start(builder)
    options = {"lock": None} if app.kind == "habits" else {}  # no claim holds on that saver
    g = Graph(app, builder.compile(checkpointer=StatusSaver(Slow(app.inner), **options)))
    with storing.holding(app, g.resume, "yes"):
        second = waiting(app, g.resume, "yes")
        storing.open()
        try:
            assert isinstance(second.exception(timeout=10), StaleResumeError)
        finally:
            working.open()


def test_an_answer_to_another_question_waits_and_goes_through(app):
    gate = Gate()
    g = app.start(fan(a=slow(gate, "legal"), b=ask("budget")))
    budget = g.id_of("budget")
    with gate.holding(app, g.answer, "legal", "ok"):
        second = waiting(app, g.resume, {budget: "fine"})
    assert (second.result()["log"], gate.passed) == (["legal=ok", "budget=fine"], ["ok"])


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("then", ["asks", "raises"])
def test_an_answer_that_waited_neither_corrects_nor_reaches_a_new_question(app, by_id, then):
    gate = Gate()

    def node(state):
        gate(interrupt("pay"))
        if then == "raises":
            raise Boom
        return ask("more")(state)

    g = app.start(chain(n=node))
    id = g.id_of("pay")
    with gate.holding(app, g.resume, "yes"):
        second = waiting(app, g.resume, {id: "no"} if by_id else "no")
    assert isinstance(second.exception(), StaleResumeError)
    assert (gate.passed, g.waiting) == (["yes"], ["more" if then == "asks" else "pay"])


def test_an_answer_sent_before_its_question_was_asked_is_refused(app):
    gate = Gate()
    g = app.compile(chain(work=gate, n=ask("pay")))
    with gate.holding(app, g.invoke, {"log": []}):
        early = waiting(app, g.resume, "yes")
    assert isinstance(early.exception(), StaleResumeError)
    assert g.waiting == ["pay"]


def test_without_strict_a_repeat_runs_nothing(app):
    gate = Gate()
    g = app.start(chain(pay=slow(gate, "pay")), strict=False)
    with gate.holding(app, g.resume, "yes"):
        assert g.resume("yes") == {"log": []}
    assert gate.passed == ["yes"]


@pytest.mark.parametrize("by_id", [False, True])
def test_an_answer_sent_as_its_question_is_streamed_runs_no_sibling_twice(app, by_id):
    gate = Gate()
    g = app.compile(fan(a=ask("pay"), b=gate))
    for _, chunk in g.stream({"log": []}, stream_mode=["updates", "custom"]):  # at once
        if "__interrupt__" in chunk:
            id = chunk["__interrupt__"][0].id
            answer = waiting(app, g.resume, {id: "yes"} if by_id else "yes")
            gate.open()
    assert (answer.result()["log"], len(gate.passed)) == (["pay=yes"], 1)


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_answering_from_inside_the_stream_loop(app, by_id, nested):
    builder = chain(a=ask("one", "two"), b=ask("three"))
    g = app.compile(chain(team=builder.compile()) if nested else builder, lock_timeout=10)

    def follow(input):
        for chunk in g.stream(input):
            for question in chunk.get("__interrupt__", ()):
                follow(Command(resume={question.id: "yes"} if by_id else "yes"))

    follow({"log": []})
    assert (g.log, g.state().next) == (["one=yes", "two=yes", "three=yes"], ())


def test_a_stream_left_at_its_question_blocks_nothing(app):
    g = app.start(chain(a=ask("name"), b=ask("city")), lock_timeout=10)
    with contextlib.closing(g.stream(Command(resume="Ada"))) as stream:
        next(chunk for chunk in stream if "__interrupt__" in chunk)
        g.resume("Rome")
    assert (g.log, g.state().next) == (["name=Ada", "city=Rome"], ())


def test_a_stream_left_in_mid_run_holds_the_lock_until_it_is_closed(app):
    g = app.compile(chain(a=say("a"), b=say("b"), c=say("c")), lock_timeout=0.1)
    with contextlib.closing(g.stream({"log": []})) as stream:
        next(stream)
        with pytest.raises(ThreadBusyError, match="stream that was left open"):
            g.invoke(None)
    assert g.invoke(None)["log"] == ["a", "b", "c"]


def test_only_runs_of_the_same_thread_wait(app):
    gate = Gate()
    g = app.start(fan(a=slow(gate, "legal"), b=ask("budget")), lock_timeout=0.05)
    budget, other = g.id_of("budget"), config("other")
    with gate.holding(app, g.answer, "legal", "ok"):
        time.sleep(0.1)
        error = g.refused(ThreadBusyError, Command(resume={budget: 1}, update={"amount": 1}))
        assert (error.thread_id, error.timeout) == ("t", 0.05)
        g.invoke({"log": []}, other)
        assert "__interrupt__" in g.invoke(None, other)


@pytest.mark.parametrize(
    ("input", "error"),
    [
        (Command(resume="raise"), Boom),
        (Command(resume="ok", goto=[1]), TypeError),
        (Command(graph=Command.PARENT, resume="ok"), InvalidUpdateError),
        (Command(resume={"ab" * 16: "ok"}), StaleResumeError),
    ],
    ids=["node", "bad goto", "no parent", "refusal"],
)
def test_the_lock_ends_with_a_run_that_fails(app, input, error):
    def node(state):
        if (answer := interrupt("pay")) == "raise":
            raise Boom
        return {"log": [answer]}

    g = app.start(chain(n=node), lock_timeout=0)
    with pytest.raises(error):
        g.invoke(input)
    assert g.resume("ok")["log"] == ["ok"]


@pytest.mark.parametrize("thread_id", ["t", "other"])
def test_a_graph_called_from_a_node_does_not_wait_for_its_caller(app, thread_id):
    helper = chain(n=ask("inner")).compile(checkpointer=app.saver(lock_timeout=1))

    def caller(state):
        helper.invoke({"log": []}, config(thread_id), durability="sync")
        return helper.invoke(Command(resume="auto"), config(thread_id), durability="sync")

    g = app.compile(chain(caller=caller))
    assert g.invoke({"log": []}, durability="exit")["log"] == ["inner=auto"]


@pytest.mark.parametrize("store", ["memory"])
def test_a_lock_of_your_own_is_held_around_each_run_and_checked_before_writes(app):
    class Lock:
        def __init__(self):
            self.calls, self.lost = [], False

        def acquire(self, thread_id):
            self.calls.append(f"acquire {thread_id}")
            return len(self.calls) != 3

        def release(self, thread_id):
            self.calls.append(f"release {thread_id}")

        def check(self, thread_id):
            if self.lost:
                raise Boom

    lock = Lock()
    g = app.start(chain(a=ask("a"), b=lambda s: setattr(lock, "lost", True), c=say("c")), lock=lock)
    g.fail(Command(resume="ok"))
    assert lock.calls == ["acquire t", "release t", "acquire t", "acquire t", "release t"]
    assert "c" not in g.log


@pytest.mark.parametrize("store", ["memory"])
def test_lock_none_lets_runs_overlap(app):
    gate = Gate()
    g = app.start(chain(a=slow(gate, "a")), lock=None)
    with gate.holding(app, g.resume, "ok"):
        gate.reached.clear()
        second = app.background(g.invoke, None)
        assert gate.reached.wait(30) and gate.passed == ["ok", "ok"]
    second.exception()


@needs_async_context
@pytest.mark.parametrize("how", ["once", "twice", "anyio"])
@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres", "pool"])
async def test_a_cancelled_run_keeps_the_lock_until_its_last_write(store, address, durability, how):
    reached, events, seen = asyncio.Event(), [], []

    async def pay(state):
        seen.append(interrupt("pay"))
        if len(seen) == 1:
            reached.set()
            await asyncio.sleep(30)
        return {"log": [seen[-1]]}

    async def other(state):
        return {"log": [interrupt("other")]}

    async with aopen_saver(store, address) as inner:
        put_writes = inner.aput_writes

        async def slow_writes(config, writes, task_id, task_path=""):
            events.append("begun")
            await asyncio.sleep(0.1)
            await put_writes(config, writes, task_id, task_path)
            events.append("landed")

        graph = fan(other=other, pay=pay).compile(checkpointer=StatusSaver(inner, lock_timeout=10))
        asked = (await graph.ainvoke({"log": []}, T))["__interrupt__"]
        inner.aput_writes = slow_writes
        run = graph.ainvoke(
            Command(resume={i.id: i.value for i in asked}), T, durability=durability
        )
        if how == "anyio":
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: run)
                await reached.wait()
                group.cancel_scope.cancel()
        else:
            task = asyncio.create_task(run)
            await reached.wait()
            task.cancel()
            if how == "twice":
                await asyncio.sleep(0.02)
                task.cancel()
            await asyncio.wait([task])

        in_flight = []

        @contextlib.contextmanager
        def around(name, args):
            if name == "get_tuple":
                in_flight.append(events.count("begun") - events.count("landed"))
            yield

        spy(inner, around, is_async=True)
        assert (await graph.ainvoke(None, T))["log"] == ["other", "pay"]
        assert in_flight == [0], events


@needs_async_context
@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres", "pool"])
async def test_a_resume_cancelled_at_any_moment_leaves_the_lock_free(store, address):
    async with aopen_saver(store, address) as inner:
        graph = chain(n=ask("pay")).compile(checkpointer=StatusSaver(inner, lock_timeout=10))
        for ticks in range(0, 60, 2):
            thread = config(f"t{ticks}")
            await graph.ainvoke({"log": []}, thread)
            task = asyncio.create_task(graph.ainvoke(None, thread))
            for _ in range(ticks):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (await graph.ainvoke(Command(resume="ok"), thread))["log"] == ["pay=ok"]


@pytest.mark.parametrize("shutdown", ["orderly", "abrupt"])
def test_a_run_whose_event_loop_has_closed_holds_no_lock(shutdown):
    saver = StatusSaver(InMemorySaver(), lock_timeout=0)
    graph = chain(a=say("a"), b=say("b"), c=say("c")).compile(checkpointer=saver)

    async def leave():
        async for _ in graph.astream({"log": []}, T, durability="sync"):
            break

    if shutdown == "orderly":
        asyncio.run(leave())
    else:
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(leave())
    assert graph.invoke(None, T)["log"] == ["a", "b", "c"]


@needs_async_context
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.slow
async def test_200_threads_resume_at_once_on_a_small_pool(postgres, size):
    import psycopg

    conninfo = psycopg.conninfo.make_conninfo(postgres, application_name=f"small pool {size}")
    threads = [config(f"t{n}") for n in range(200)]
    async with aopen_saver("pool", conninfo, size) as inner:
        graph = chain(n=ask("pay")).compile(checkpointer=StatusSaver(inner))
        await asyncio.gather(*(graph.ainvoke({"log": []}, t) for t in threads))
        results = await asyncio.gather(*(graph.ainvoke(Command(resume=1), t) for t in threads))
        with psycopg.connect(postgres) as conn:
            sessions = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
            pids = [pid for (pid,) in conn.execute(sessions, [f"small pool {size}"])]
            held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = ANY(%s)"
            assert (len(pids), conn.execute(held, [pids]).fetchone()) == (size + 1, (0,))
    assert results == [{"log": ["pay=1"]}] * 200
