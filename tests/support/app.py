"""Drives a graph through its sync or its async methods, so that one test serves for both."""

import asyncio
import contextlib
import contextvars
import inspect
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.func import entrypoint
from langgraph.types import Command

from status_saver import StatusSaver

from .graphs import Boom, config
from .savers import Forwarding, aopen_saver, open_saver

T = config()
_NO_ASYNC_CONTEXT = "LangGraph's interrupt() needs Python 3.11 in async runs"
needs_async_context = pytest.mark.skipif(sys.version_info < (3, 11), reason=_NO_ASYNC_CONTEXT)
UNORDERED = ("mongodb", "mariadb", "valkey", "dynamodb", "habits")


def open_app(kind, address, is_async, durability, **pool_options):
    if is_async and sys.version_info < (3, 11):
        pytest.skip(_NO_ASYNC_CONTEXT)
    return App(kind, address, is_async, durability, **pool_options)


class App:
    def __init__(self, kind, address, is_async, durability, **pool_options):
        self._pool_options = pool_options
        self.kind, self.address = kind, address
        self.is_async, self.durability = is_async, durability
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        if self.is_async:
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            thread.start()
            self._stack.callback(self._loop.close)
            self._stack.callback(thread.join)
            self._stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            opened = aopen_saver(self.kind, self.address, **self._pool_options)
            self.inner = self.wait(opened.__aenter__())
            self._stack.callback(lambda: self.wait(opened.__aexit__(None, None, None)))
        else:
            self.inner = self._stack.enter_context(
                open_saver(self.kind, self.address, **self._pool_options)
            )
        if self.kind == "outside":
            self.inner = Forwarding(self.inner)
        self.background = self._stack.enter_context(ThreadPoolExecutor(16)).submit
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def wait(self, awaitable):
        """As if this thread had awaited: it keeps the note of which questions it was shown."""

        async def result():
            try:
                return await awaitable
            finally:
                contexts.append(contextvars.copy_context())

        contexts = []
        try:
            return asyncio.run_coroutine_threadsafe(result(), self._loop).result()
        finally:
            for context in contexts:
                for variable, value in context.items():
                    if variable.name == "shown":
                        variable.set(value)

    def call(self, target, method, *args, **kwargs):
        if self.is_async:
            return self.wait(getattr(target, "a" + method)(*args, **kwargs))
        return getattr(target, method)(*args, **kwargs)

    def do(self, function, *args, **kwargs):
        """Call a method of the driver, which has one name on both sides."""
        result = function(*args, **kwargs)
        return self.wait(result) if inspect.isawaitable(result) else result

    def iterate(self, target, method, *args, **kwargs):
        if not self.is_async:
            yield from getattr(target, method)(*args, **kwargs)
            return
        items, end = getattr(target, "a" + method)(*args, **kwargs), object()
        try:
            while (item := self.wait(anext(items, end))) is not end:
                yield item
        finally:
            self.wait(items.aclose())

    def saver(self, bare=False, **options):
        if bare and self.kind == "habits":
            self.inner.hides_early_writes = False  # or an unwrapped run would lose its question
        saver = self.inner if bare else StatusSaver(self.inner, **options)
        return Forwarding(saver) if self.kind == "inside" else saver

    def compile(self, builder, interrupt_before=None, interrupt_after=None, **options):
        has_deltas = any(type(c).__name__ == "DeltaChannel" for c in builder.channels.values())
        if has_deltas and len(builder.nodes) > 1 and self.kind in UNORDERED:
            pytest.skip("bare too, this saver reloads a DeltaChannel's writes out of order")
        stops = {"interrupt_before": interrupt_before, "interrupt_after": interrupt_after}
        return Graph(self, builder.compile(checkpointer=self.saver(**options), **stops))

    def start(self, builder, **options):
        graph = self.compile(builder, **options)
        graph.invoke({"log": []})
        return graph

    def entrypoint(self, function, **options):
        return Graph(self, entrypoint(checkpointer=self.saver(**options))(function))

    def status(self, thread=T):
        return self.call(StatusSaver(self.inner), "status", thread)

    def needs_metadata(self):
        if self.kind == "habits":
            pytest.skip("this saver does not store a config's metadata")

    def needs_listing(self, filter=None):
        if filter:
            self.needs_metadata()
        if self.kind in ("valkey", "dynamodb"):
            pytest.skip("this saver cannot list its threads")

    def threads(self, *args, **kwargs):
        self.needs_listing(kwargs.get("filter"))
        return self.iterate(StatusSaver(self.inner), "threads", *args, **kwargs)

    def count(self, *args, **kwargs):
        self.needs_listing(kwargs.get("filter"))
        return self.call(StatusSaver(self.inner), "count_threads", *args, **kwargs)

    def questions(self, **kwargs):
        self.needs_listing(kwargs.get("filter"))
        return list(self.iterate(StatusSaver(self.inner), "questions", **kwargs))

    def events(self, **kwargs):
        return list(self.iterate(StatusSaver(self.inner), "events", **kwargs))

    def answers(self, thread=T):
        return self.call(StatusSaver(self.inner), "list_answers", thread)

    def sql(self, statement):
        """Run a statement on a connection of its own, and return any rows."""
        if self.kind in ("sqlite", "encrypted", "claims"):
            with contextlib.closing(sqlite3.connect(self.address, isolation_level=None)) as conn:
                return conn.execute(statement).fetchall()
        import psycopg

        with psycopg.connect(self.address, autocommit=True) as conn:
            cursor = conn.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def stored(self, thread=T):
        """Everything that the store holds for a thread, except for what stands in for a lock."""

        return [
            (saved.checkpoint, saved.metadata, sorted(saved.pending_writes, key=lambda w: w[:2]))
            for saved in self.iterate(StatusSaver(self.inner), "list", thread)
        ]


class Graph:
    def __init__(self, app, graph):
        self.app, self.graph = app, graph

    def invoke(self, input, thread=T, **kwargs):
        kwargs.setdefault("durability", self.app.durability)
        return self.app.call(self.graph, "invoke", input, thread, **kwargs)

    def stream(self, input, thread=T, **kwargs):
        kwargs.setdefault("durability", self.app.durability)
        return self.app.iterate(self.graph, "stream", input, thread, **kwargs)

    def resume(self, answer, thread=T, **fields):
        return self.invoke(Command(resume=answer, **fields), thread)

    def request(self, input, thread=T):
        """As one request of a web server, which shares no context with any other."""
        return contextvars.Context().run(self.invoke, input, thread)

    def answer(self, question, answer, **fields):
        return self.resume({self.id_of(question): answer}, **fields)

    def fail(self, input, thread=T):
        with pytest.raises(Boom):
            self.invoke(input, thread)

    def refused(self, error, input, thread=T, match=None):
        """The error that `input` is refused with, having left the store as it was."""
        whole = config(thread["configurable"]["thread_id"])
        before = self.app.stored(whole)
        with pytest.raises(error, match=match) as caught:
            self.invoke(input, thread)
        assert self.app.stored(whole) == before
        return caught.value

    def state(self, thread=T, **kwargs):
        return self.app.call(self.graph, "get_state", thread, **kwargs)

    def history(self, thread=T):
        return list(self.app.iterate(self.graph, "get_state_history", thread))

    def update(self, values, as_node=None, thread=T):
        return self.app.call(self.graph, "update_state", thread, values, as_node)

    def recover(self, thread=T, **kwargs):
        kwargs.setdefault("durability", self.app.durability)
        return self.app.call(self.graph.checkpointer, "recover", self.graph, thread, **kwargs)

    def id_of(self, question):
        return next(i.id for i in self.state().interrupts if i.value == question)

    @property
    def waiting(self):
        return sorted(i.value for i in self.state().interrupts)

    @property
    def log(self):
        return self.state().values.get("log", [])
