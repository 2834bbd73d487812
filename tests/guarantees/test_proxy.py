"""The wrapper stands in for its saver, and leaves no trace on what it does not need."""

import asyncio
import contextlib
import copy
import gc
import inspect
import os
import pickle
import re
import subprocess
import sys
import threading
import time
import weakref

import pytest
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import status_saver
from status_saver import MissingInputError, StaleResumeError, StatusSaver

from ..support.app import T, needs_async_context
from ..support.graphs import RELEASE, Boom, ask, chain, config, fails, fan, fan_out, say
from ..support.savers import Forwarding, aopen_saver, spy

BASE_METHODS = [
    name
    for name, member in vars(BaseCheckpointSaver).items()
    if inspect.isfunction(member) and not name.startswith("_") and name != "with_allowlist"
]


class SyncOnly(BaseCheckpointSaver):
    """A user's own saver: no async side, no deletion, and no `task_path`."""

    def __init__(self):
        super().__init__()
        self.memory = InMemorySaver()

    def get_tuple(self, config):
        return self.memory.get_tuple(config)

    def put(self, config, checkpoint, metadata, new_versions):
        return self.memory.put(config, checkpoint, metadata, new_versions)

    def put_writes(self, config, writes, task_id):
        self.memory.put_writes(config, writes, task_id)


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
async def test_the_conformance_report_is_that_of_the_bare_saver(store, address):
    async def report(wrap):
        @checkpointer_test(name=store)
        async def factory():
            async with aopen_saver(store, address) as saver:
                yield wrap(saver)

        results = (await validate(factory)).to_dict()["results"]
        return {name: {**result, "failures": None} for name, result in results.items()}

    wrapped = await report(StatusSaver)
    bare = await report(lambda saver: saver)
    if prune := wrapped.pop("prune", None):  # which we add
        assert (prune["tests_passed"] > 0, prune["tests_failed"]) == (True, 0)
        del bare["prune"]
    assert wrapped == bare
    assert wrapped["put_writes"]["tests_passed"] > 0


@pytest.mark.parametrize("inner", [InMemorySaver(), SyncOnly(), SqliteSaver(None)], ids=type)
def test_it_overrides_what_its_saver_overrides_and_adds_only_prune(inner):
    def overridden(saver):
        base = BaseCheckpointSaver
        return {n for n in BASE_METHODS if getattr(type(saver), n) is not getattr(base, n)}

    saver = StatusSaver(inner)
    added = set() if isinstance(inner, SyncOnly) else {"prune", "aprune"}.intersection(BASE_METHODS)
    assert overridden(saver) == overridden(inner) | added
    assert hasattr(saver, "__enter__") == hasattr(inner, "__enter__")
    assert isinstance(saver, StatusSaver) and saver.inner is inner and saver


@pytest.mark.parametrize(
    "name",
    sorted(
        set(BASE_METHODS)
        - {a + n for a in ("", "a") for n in ("get_tuple", "list", "put", "put_writes", "prune")}
    ),
)
async def test_every_other_method_of_the_base_class_is_forwarded(name):
    def method(self, *args, **kwargs):
        return args, kwargs

    async def amethod(self, *args, **kwargs):
        return args, kwargs

    is_async = inspect.iscoroutinefunction(getattr(BaseCheckpointSaver, name))
    inner = type("Capable", (SyncOnly,), {name: amethod if is_async else method})()
    result = getattr(StatusSaver(inner), name)(1, key=2)
    assert (await result if is_async else result) == ((1,), {"key": 2})


def test_a_users_own_saver_pauses_and_resumes():
    graph = chain(n=ask("a", "b")).compile(checkpointer=StatusSaver(SyncOnly()))
    graph.invoke({"log": []}, T)
    graph.invoke(Command(resume=1), T)
    assert graph.invoke(Command(resume=2), T) == {"log": ["a=1", "b=2"]}
    with pytest.raises(NotImplementedError):
        graph.checkpointer.delete_thread("t")


async def test_attributes_serde_and_context_managers_are_the_inner_savers():
    inner, closed = InMemorySaver(), []
    inner.stack.callback(closed.append, True)
    inner.aget_iter = "a shortcut around the proxy"
    saver = StatusSaver(inner)
    expected = saver if inner.__enter__() is inner else inner.stack  # langgraph-checkpoint 2
    with saver as entered:
        assert entered is expected
    async with saver as entered:
        assert entered is expected
    saver.serde = serde = JsonPlusSerializer()
    assert (closed, inner.serde, saver.storage) == ([True], serde, inner.storage)
    assert not hasattr(saver, "aget_iter") and not hasattr(saver, "setup")
    copy.copy(saver).serde = JsonPlusSerializer()
    assert inner.serde is serde


def test_a_deep_copy_has_its_own_store_and_the_same_options():
    saver = StatusSaver(InMemorySaver(), strict=False)
    chain(n=ask("pay")).compile(checkpointer=saver).invoke({"log": []}, T)
    graph = chain(n=ask("pay")).compile(checkpointer=copy.deepcopy(saver))
    graph.invoke(Command(resume=1), T)
    assert graph.invoke(Command(resume=2), T) == {"log": ["pay=1"]}
    assert saver.status("t").state == "waiting"


@pytest.mark.parametrize("between", [lambda saver: saver, Forwarding], ids=["twice", "sandwich"])
def test_wrapping_twice_is_harmless(between):
    saver = StatusSaver(between(StatusSaver(InMemorySaver())), lock_timeout=0)
    graph = chain(n=ask("pay")).compile(checkpointer=saver)
    graph.invoke({"log": []}, T)
    assert graph.invoke(Command(resume=1), T) == {"log": ["pay=1"]}
    with pytest.raises(StaleResumeError):
        graph.invoke(Command(resume=1), T)


def test_a_second_wrapping_keeps_the_options_of_the_first():
    saver = StatusSaver(StatusSaver(InMemorySaver(), restore={"db": lambda lost: "new"}))
    blip = fails()
    graph = fan_out(lambda arg: blip() or {"log": [arg["db"]]}, "new").compile(checkpointer=saver)
    with pytest.raises(Boom):
        graph.invoke({"log": []}, T)
    assert graph.invoke(None, T)["log"] == ["new"]


@pytest.mark.parametrize(("again", "seconds"), [({}, 0), ({"lock_timeout": 30}, 30)])
def test_a_second_wrapping_may_set_lock_timeout_back_to_its_default(again, seconds):
    saver = StatusSaver(StatusSaver(InMemorySaver(), lock_timeout=0), **again)
    assert saver._options.lock_timeout == seconds


def test_the_types_in_our_signatures_are_exported():
    members = {**vars(status_saver._thread_api.ThreadMethods), **vars(StatusSaver)}
    public = [m for n, m in members.items() if n == "__init__" or n[0] != "_"]
    hints = [str(getattr(member, "__annotations__", "")) for member in public]
    names = set(re.findall(r"\b[A-Z]\w+", " ".join(hints)))
    scope = {**vars(status_saver._thread_api), **vars(status_saver._saver)}
    found = {name: scope.get(name) for name in names}
    ours = {n for n, kind in found.items() if "status_saver" in f"{kind}" or "Literal" in f"{kind}"}
    assert {"ThreadLock", "ThreadState", "RestoreFactory"} <= ours <= set(status_saver.__all__)


@pytest.mark.parametrize("method", ["get_tuple", "put", "put_writes"])
@pytest.mark.parametrize("store", ["memory"])
def test_the_inner_savers_error_reaches_the_caller_unchanged(app, method):
    error, broken = Boom(), [method]

    @contextlib.contextmanager
    def around(name, args):
        if name in broken:
            raise error
        yield

    g = app.start(chain(a=ask("a"), b=ask("b")), lock_timeout=0)
    spy(app.inner, around, is_async=app.is_async)
    with pytest.raises(Boom) as caught:
        g.resume("yes")
    assert caught.value is error
    broken.clear()
    assert "__interrupt__" in g.invoke(None)


@pytest.mark.parametrize(
    ("inner", "advice"),
    [
        (True, "subgraph needs no wrapping"),
        (None, "Pass a saver"),
        ("runs.db", "Pass a saver"),
        (InMemorySaver, "not the class"),
        (SqliteSaver.from_conn_string(":memory:"), "open it first"),
    ],
    ids=["True", "None", "path", "class", "unopened"],
)
def test_what_is_no_saver_is_told_what_to_pass(inner, advice):
    with pytest.raises(TypeError, match=advice):
        StatusSaver(inner)


async def factory(lost):
    pass


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"restore": {"db": factory}}, "update="),
        ({"restore": {"db": "value"}}, "must be a function"),
        ({"restore": [print]}, "maps untracked keys"),
        ({"allow_missing": "db"}, "set of keys"),
        ({"scrub": "no"}, "True or False"),
        ({"lock": threading.Lock()}, r"acquire\(thread_id\)"),
        ({"lock": "postgresql://"}, "PostgresLock"),
        ({"lock_timeout": "5"}, "number of seconds"),
        ({"match_questions": "amount"}, "plain function"),
        ({"protect_pauses": 1}, "True or False"),
        ({"lock_timeout": -1}, "0 or more"),
    ],
)
def test_a_bad_option_is_explained(options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        StatusSaver(InMemorySaver(), **options)


@pytest.mark.parametrize(
    "error",
    [
        status_saver.AmbiguousResumeError("t", "is unclear.", ["a", "b"]),
        status_saver.ThreadBusyError("t", 2),
        MissingInputError("t", {"work": ["db"]}),
    ],
    ids=type,
)
def test_errors_survive_pickling(error):
    clone = pickle.loads(pickle.dumps(error))
    assert (type(clone), str(clone), vars(clone)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("store", ["memory"])
def test_a_plain_run_makes_the_calls_that_it_makes_bare(app):
    calls = []

    @contextlib.contextmanager
    def around(name, args):
        calls.append((name, [channel for channel, _ in args[1]] if name == "put_writes" else []))
        yield

    def run(thread, **options):
        g = app.compile(chain(a=say("a"), b=fan(c=say("c"), d=say("d")).compile()), **options)
        g.invoke({"log": []}, thread)
        g.invoke({"log": []}, thread)
        g.state(thread)
        return sorted(calls), calls.clear()

    spy(app.inner, around, is_async=app.is_async)
    bare = run(config("bare"), bare=True)
    assert run(config("wrapped")) == bare
    assert run(config("all"), require_ids=True, match_questions=True, protect_pauses=True) == bare


@pytest.mark.parametrize("store", ["memory"])
def test_only_a_question_that_changed_is_stored_again(app):
    stored, price = [], [10]

    @contextlib.contextmanager
    def around(name, args):
        if name == "put_writes":
            stored.extend(v[0].value for channel, v in args[1] if channel == "__interrupt__")
        yield

    g = app.start(fan(a=ask("a"), b=ask(("b", 1)), c=lambda s: ask(price[0])(s)))
    spy(app.inner, around, is_async=app.is_async)
    price[0] = 10.0
    g.answer("a", "ok")
    assert stored == [10.0]


def test_nothing_is_kept_of_a_run_that_has_ended(app):
    class Value(dict):
        pass

    g = app.start(chain(team=chain(n=ask("a", "b")).compile()))
    value = Value(n=1)
    alive = weakref.ref(value)
    g.resume(value)
    del value
    for _ in range(100):  # a worker thread may take a moment to let go of its last job
        gc.collect()
        if alive() is None:
            break
        time.sleep(0.02)
    assert alive() is None


def test_a_bare_graph_in_the_same_process_is_untouched():
    wrapped = chain(n=ask("pay")).compile(checkpointer=StatusSaver(InMemorySaver()))
    wrapped.invoke({"log": []}, T)
    bare = chain(n=say("n")).compile(checkpointer=InMemorySaver())
    bare.invoke({"log": []}, T)
    assert bare.invoke(Command(resume="late"), T) == {"log": ["n"]}


class Detached(Forwarding):
    """Hides the run, by reading from another task."""

    async def aget_tuple(self, config):
        return await asyncio.create_task(self.inner.aget_tuple(config))


@needs_async_context
@pytest.mark.filterwarnings("ignore:StatusSaver cannot see")
async def test_a_hidden_run_raises_when_it_meets_a_question():
    saver = Detached(StatusSaver(InMemorySaver()))
    plain = chain(n=say("a")).compile(checkpointer=saver)
    assert await plain.ainvoke({"log": []}, config("plain")) == {"log": ["a"]}
    graph = chain(n=ask("a")).compile(checkpointer=saver)
    with pytest.raises(RuntimeError, match="cannot see the run"):
        await graph.ainvoke({"log": []}, T)
        await graph.ainvoke(Command(resume=1), T)
    assert (await graph.aget_state(T)).values == {"log": []}


@needs_async_context
@pytest.mark.filterwarnings("ignore:StatusSaver cannot see")
async def test_a_hidden_run_may_ask_if_the_protections_are_off():
    off = {"match_questions": False, "protect_pauses": False, "protect_answers": False}
    saver = Detached(StatusSaver(InMemorySaver(), **off))
    graph = chain(n=ask("a", "b")).compile(checkpointer=saver)
    await graph.ainvoke({"log": []}, T)
    await graph.ainvoke(Command(resume=1), T)
    assert await graph.ainvoke(Command(resume=2), T) == {"log": ["a=1", "b=2"]}


async def test_a_listing_that_is_closed_early_frees_the_saver(tmp_path):
    async with aopen_saver("sqlite", tmp_path / "runs.db") as inner:
        saver = StatusSaver(inner)
        await chain(a=say("a")).compile(checkpointer=saver).ainvoke({"log": []}, T)
        async with contextlib.aclosing(saver.alist(T)) as listing:
            first = await anext(listing)
        assert (await saver.aget_tuple(T)).config == first.config


STRICT = """
import dataclasses
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import Command, interrupt
from status_saver import StatusSaver

@dataclasses.dataclass
class Order:
    total: int

@dataclasses.dataclass
class State:
    order: Order

builder = StateGraph(State).add_node("n", lambda s: {"order": Order(s.order.total + interrupt(1))})
graph = builder.set_entry_point("n").compile(checkpointer=StatusSaver(InMemorySaver()))
config = {"configurable": {"thread_id": "t"}}
graph.invoke({"order": Order(1)}, config)
print(graph.invoke(Command(resume=2), config))
"""


@pytest.mark.skipif(RELEASE < (1, 0, 10), reason="strict msgpack came with 1.0.10")
def test_under_strict_msgpack_the_allowlist_reaches_the_inner_saver():
    env = {**os.environ, "LANGGRAPH_STRICT_MSGPACK": "true"}
    output = subprocess.check_output([sys.executable, "-c", STRICT], env=env, text=True)
    assert output == "{'order': Order(total=3)}\n"
