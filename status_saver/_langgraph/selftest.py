"""Runs one small graph in memory, to see that each hook still does what it is there for."""

from __future__ import annotations

import asyncio
import contextvars
import operator
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated

from langchain_core.runnables import RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, Send, interrupt
from langsmith import tracing_context  # langchain-core requires it
from typing_extensions import TypedDict

from .. import _io as io
from .._errors import ResumeError

if TYPE_CHECKING:
    from .._saver import StatusSaver

Wrap = Callable[..., "StatusSaver"]
is_testing = contextvars.ContextVar("is_testing", default=False)
_THREAD: RunnableConfig = {"configurable": {"thread_id": "self-test"}}


class _State(TypedDict, total=False):
    log: Annotated[list[object], operator.add]
    db: Annotated[str, UntrackedValue]


class _Lock:
    held = False

    def acquire(self, thread_id: str) -> bool:
        free, self.held = not self.held, True
        return free

    def release(self, thread_id: str) -> None:
        self.held = False


def misbehaviour(wrap: Wrap) -> str | None:
    """What went wrong, if anything did."""

    def both_sides() -> None:
        is_testing.set(True)
        with tracing_context(enabled=False):
            io.run(_approval(wrap))
            if sys.version_info >= (3, 11):  # before that, interrupt() fails in any async run
                asyncio.run(io.arun(_approval(wrap)))

    # In a thread and a context of its own, as the caller may be in an event loop, or in a node.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(contextvars.Context().run, both_sides).exception()
    return " ".join(f"{type(error).__name__}: {error}".split()) if error else None


def _approval(wrap: Wrap) -> io.Steps[None]:
    from langgraph.graph import StateGraph

    lock, finished = _Lock(), []
    saver = wrap(InMemorySaver(), scrub=True, lock=lock, lock_timeout=0)
    team = StateGraph(_State).add_node("mail", lambda state: finished.append("mail"))
    team.add_node("form", lambda state: {"log": [interrupt("name"), interrupt("city")]})
    builder = StateGraph(_State)
    builder.add_node("team", team.set_entry_point("mail").set_entry_point("form").compile())
    builder.add_node("pay", lambda state: {"log": [interrupt("pay"), state["db"], lock.held]})
    builder.add_node("ship", lambda state: None).add_edge(["team", "pay"], "ship")
    builder.set_conditional_entry_point(lambda state: ["team", Send("pay", {"db": "open"})])
    graph = builder.compile(checkpointer=saver, interrupt_before=["ship"])

    def send(input: object, then: str, *, refusal: str | None = None) -> io.Steps[dict[str, str]]:
        """`then` is the nodes that are next afterwards, and the questions that are open."""
        reason = None
        try:
            yield from io.call(graph.invoke, graph.ainvoke, input, _THREAD)
        except ResumeError as error:
            reason = error.reason
        _expect("the refusal", reason, refusal)
        state = yield from io.call(graph.get_state, graph.aget_state, _THREAD)
        for view in (state, saver.status(_THREAD)):
            found = " ".join([*view.next, *(f"{q.value}?" for q in view.interrupts)])
            _expect("the status", found, then)
        _expect("the lock being held", lock.held, False)
        return {question.value: question.id for question in state.interrupts}

    paused = "pay team pay? name?"
    ids = yield from send({"log": []}, paused)
    yield from send(Command(resume="yes"), paused, refusal="several_open")
    yield from send(Command(resume={ids["pay"]: "yes"}), paused, refusal="missing_input")
    yield from send(Command(resume={ids["pay"]: "yes"}, update={"db": "new"}), "team name?")
    yield from send(Command(resume={ids["pay"]: "no"}), "team name?", refusal="conflict")
    yield from send(Command(resume="Ada"), "team city?")
    yield from send(None, "team city?")
    yield from send(Command(resume="Rome"), "ship")
    _expect(
        "the state", graph.get_state(_THREAD).values["log"], ["Ada", "Rome", "yes", "new", True]
    )
    _expect("the finished work", finished, ["mail"])
    yield from io.call(graph.update_state, graph.aupdate_state, _THREAD, {"db": "secret"}, "pay")
    _expect("a secret being stored", "secret" in repr(list(saver.list(_THREAD))), False)


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what} was {found!r}, not {expected!r}")
