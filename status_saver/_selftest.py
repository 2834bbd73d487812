"""Checks that a LangGraph release which our tests have not seen behaves as we expect.

Each feature has small scenarios, which run on an `InMemorySaver`, untraced, at most once in a
process, and only if the feature is in use. If a scenario fails, that feature raises instead of
giving wrong results. Reads always work.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import operator
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from langchain_core.runnables import RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, Send, interrupt
from langsmith import tracing_context  # langchain-core requires it
from typing_extensions import TypedDict

from . import _ops as ops
from ._errors import ResumeError
from ._langgraph import versions

Feature = Literal["runs", "update_state", "cancel"]
# The class `StatusSaver`. It is passed in, because its module imports this one.
Wrap = Callable[..., Any]

_is_testing = contextvars.ContextVar("is_testing", default=False)
_THREAD: RunnableConfig = {"configurable": {"thread_id": "self-test"}}
_ALL_WAIT = "send send node a? b? c?"


def problem(wrap: Wrap, features: list[Feature]) -> str | None:
    """The message of the error that using these features must raise on this release, if any."""
    if versions.IS_SEEN or _is_testing.get():
        return None
    for feature in features:
        if why := _why_unsupported(wrap, feature):
            way_out = "" if feature == "runs" else f" Only {feature} is affected."
            return str(versions.unsupported(why, way_out))
    return None


def misbehaviour(wrap: Wrap, feature: Feature) -> str | None:
    """Run a feature's scenarios, sync and async. Returns what went wrong, if anything did."""

    def both_sides() -> None:
        _is_testing.set(True)
        with tracing_context(enabled=False):
            for scenario in _SCENARIOS[feature]:
                ops.run(scenario(wrap))
                if sys.version_info >= (3, 11):  # before that, interrupt() fails in any async run
                    asyncio.run(ops.arun(scenario(wrap)))

    # A new thread and context, because the caller may be in an event loop, or in a node.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(contextvars.Context().run, both_sides).exception()
    return " ".join(f"{type(error).__name__}: {error}".split()) if error else None


@functools.cache
def _why_unsupported(wrap: Wrap, feature: Feature) -> str | None:
    if feature == "runs" and (moved := list(versions.moved_names())):
        return f"has moved private names that it uses ({'; '.join(moved)})"
    found = misbehaviour(wrap, feature)
    return found and f"failed a self-test ({found})"


# The scenarios


class _State(TypedDict, total=False):
    log: Annotated[list[object], operator.add]
    amount: int
    db: Annotated[str, UntrackedValue]


class _Lock:
    is_held = False

    def acquire(self, thread_id: str) -> bool:
        was_free = not self.is_held
        self.is_held = True
        return was_free

    def release(self, thread_id: str) -> None:
        self.is_held = False


class _Client:
    """Sends input to a graph, and checks where the thread stands afterwards."""

    def __init__(self, builder: Any, wrap: Wrap, stop_before: str = "", **options: object) -> None:
        self.lock = _Lock()
        self.saver = wrap(InMemorySaver(), lock=self.lock, lock_timeout=0, **options)
        self.graph = builder.compile(checkpointer=self.saver, interrupt_before=stop_before.split())
        self.ids: dict[str, str] = {}  # of every question so far, by its value

    def send(self, input: object, then: str, *, refusal: str | None = None) -> ops.Op[None]:
        """`then` is the expected status: the nodes that are next, and the open questions."""
        reason = None
        try:
            yield from ops.call(self.graph.invoke, self.graph.ainvoke, input, _THREAD)
        except ResumeError as error:
            reason = error.reason
        _expect("the refusal", reason, refusal)
        yield from self.expect_status(then)

    def answer(self, question: str, answer: str, **fields: Any) -> Command[str]:
        return Command(resume={self.ids[question]: answer}, **fields)

    def edit(self, values: _State, as_node: str | None = None) -> ops.Op[object]:
        return ops.call(self.graph.update_state, self.graph.aupdate_state, _THREAD, values, as_node)

    def expect_status(self, expected: str) -> ops.Op[None]:
        state = yield from ops.call(self.graph.get_state, self.graph.aget_state, _THREAD)
        for view in (state, self.saver.status(_THREAD)):
            found = " ".join([*view.next, *(f"{question.value}?" for question in view.interrupts)])
            _expect("the status", found, expected)
        _expect("the lock being held", self.lock.is_held, False)
        self.ids.update({question.value: question.id for question in state.interrupts})

    def expect_log(self, expected: list[object]) -> None:
        _expect("the state", self.graph.get_state(_THREAD).values["log"], expected)


def _new_graph() -> Any:
    from langgraph.graph import StateGraph  # slow to import, and most processes never get here

    return StateGraph(_State)


def _answers(wrap: Wrap) -> ops.Op[None]:
    """A subgraph with two questions, beside a Send that has lost an untracked value."""
    mails = []
    team = _new_graph()
    team.add_node("mail", lambda state: mails.append("sent"))
    team.add_node("form", lambda state: {"log": [interrupt("name"), interrupt("city")]})
    builder = _new_graph()
    builder.add_node("team", team.set_entry_point("mail").set_entry_point("form").compile())
    builder.add_node("pay", lambda s: {"log": [interrupt("pay"), s["db"], client.lock.is_held]})
    builder.add_node("ship", lambda state: None).add_edge(["team", "pay"], "ship")
    builder.set_conditional_entry_point(lambda state: ["team", Send("pay", {"db": "open"})])
    client: _Client = _Client(builder, wrap, stop_before="ship")

    both_wait = "pay team pay? name?"
    yield from client.send({"log": []}, both_wait)
    yield from client.send(Command(resume="yes"), both_wait, refusal="several_open")
    yield from client.send(client.answer("pay", "yes"), both_wait, refusal="missing_input")
    yield from client.send(client.answer("pay", "yes", update={"db": "new"}), "team name?")
    yield from client.send(client.answer("pay", "no"), "team name?", refusal="conflict")
    yield from client.send(Command(resume="Ada"), "team city?")
    yield from client.send(None, "team city?")
    yield from client.send(Command(resume="Rome"), "ship")
    client.expect_log(["Ada", "Rome", "yes", "new", True])
    _expect("the finished work", mails, ["sent"])
    yield from client.edit({"db": "secret"}, as_node="pay")
    _expect("a secret being stored", "secret" in repr(list(client.saver.list(_THREAD))), False)


def _changed_question(wrap: Wrap) -> ops.Op[None]:
    """A price changes while its question waits."""
    prices = ["10"]
    builder = _new_graph().add_node("pay", lambda state: {"log": [interrupt(prices[-1])]})
    client = _Client(builder.set_entry_point("pay"), wrap)

    yield from client.send({"log": []}, "pay 10?")
    prices.append("9000")
    yield from client.send(client.answer("10", "yes"), "pay 9000?")
    yield from client.send(client.answer("10", "yes"), "pay 9000?", refusal="question_changed")
    yield from client.send(client.answer("9000", "no"), "")
    client.expect_log(["no"])


def _three_wait(wrap: Wrap, entered: list[str]) -> ops.Op[_Client]:
    """Two Sends and a plain node ask."""

    def ask(name: str) -> _State:
        entered.append(name)
        return {"log": [interrupt(name)]}

    builder = _new_graph().add_node("send", ask).add_node("node", lambda state: ask("c"))
    builder.set_conditional_entry_point(
        lambda state: [Send("send", "a"), Send("send", "b"), "node"]
    )
    client = _Client(builder, wrap, protect_pauses=True)
    yield from client.send({"log": []}, _ALL_WAIT)
    return client


def _skipping(wrap: Wrap) -> ops.Op[None]:
    """Three questions wait, through new input and each other's answers."""
    entered: list[str] = []
    client = yield from _three_wait(wrap, entered)
    yield from client.send({"log": ["hello"]}, _ALL_WAIT, refusal="new_input")
    yield from client.send(client.answer("b", "B"), "send node a? c?")
    yield from client.send(client.answer("c", "C"), "send a?")
    yield from client.send(client.answer("a", "A"), "")
    _expect("the tasks that were entered", "".join(sorted(entered)), "aabbcc")


def _edit(wrap: Wrap) -> ops.Op[None]:
    client = yield from _three_wait(wrap, [])
    ids_before = dict(client.ids)
    yield from client.edit({"amount": 5})
    yield from client.expect_status(_ALL_WAIT)
    _expect("the ids after an edit", client.ids, ids_before)
    yield from client.send(client.answer("b", "B"), "send node a? c?")
    _expect("the edit", client.graph.get_state(_THREAD).values["amount"], 5)


def _cancel(wrap: Wrap) -> ops.Op[None]:
    builder = _new_graph().add_node("pay", lambda state: {"log": [interrupt("pay")]})
    client = _Client(builder.set_entry_point("pay"), wrap)

    yield from client.send({"log": ["first"]}, "pay pay?")
    yield from ops.call(client.saver.cancel, client.saver.acancel, _THREAD)
    yield from client.send(client.answer("pay", "yes"), "", refusal="cancelled")
    yield from client.edit({"log": ["note"]})
    yield from client.send(None, "")
    yield from client.send({"log": ["second"]}, "pay pay?")
    client.expect_log(["first", "note", "second"])


_SCENARIOS: dict[Feature, list[Callable[[Wrap], ops.Op[None]]]] = {
    "runs": [_answers, _changed_question, _skipping],
    "update_state": [_edit],
    "cancel": [_cancel],
}


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what} was {found!r}, not {expected!r}")
