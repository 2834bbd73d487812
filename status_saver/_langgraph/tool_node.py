"""Runs a `ToolNode`'s calls through an object of ours, on a copy of the node.

A `ToolNode` reads its calls with `_parse_input`, and then runs `_run_one` for each on a thread, or
`_arun_one` under `asyncio.gather`. The copy belongs to one task, so the app's node stays as it is.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable, RunnableBinding
from langchain_core.tools import BaseTool

Node = Runnable[Any, Any]

_CLASS_NAMES = ("ToolNode", "_ToolNode")  # the agents of LangChain before 1.0.3 have the second
_PACKAGES = ("langgraph.", "langchain.")
_METHODS = ("_func", "_afunc", "_parse_input", "_run_one", "_arun_one")


class CallRunner(Protocol):
    def begin(self, calls: Sequence[ToolCall]) -> None:
        """An attempt of the task is about to run these calls."""

    def run(self, call: ToolCall, execute: Callable[[], Any]) -> Any: ...

    async def arun(
        self, call: ToolCall, execute: Callable[[], Awaitable[Any]], *, on_thread: bool
    ) -> Any:
        """`on_thread`: the tool is a plain function, which no cancellation can stop."""


def tool_node_in(node: object) -> Node | None:
    """The `ToolNode` that a graph's node is, perhaps behind `with_config`."""
    kind: type = type(node)
    if _is_binding(kind):
        return tool_node_in(vars(node)["bound"])
    return node if _is_tool_node(kind) else None  # type: ignore[return-value]


def messages_key(tool_node: Node) -> str:
    """The state key that a `ToolNode` reads and writes. The attribute was public in 1.0.0."""
    return str(getattr(tool_node, "_messages_key", getattr(tool_node, "messages_key", "messages")))


def tool_names(tool_node: Node) -> list[str]:
    return sorted(getattr(tool_node, "tools_by_name", ()))


def can_take_over(tool_node: Node | type) -> bool:
    return all(hasattr(tool_node, name) for name in _METHODS)


def count_calls(tool_node: Node, input: Any) -> int:
    """A `ToolNode` takes a state with messages, a list of messages, or a list of calls."""
    messages: Any = input
    if isinstance(input, dict):
        messages = input.get(messages_key(tool_node), ())
    elif not isinstance(input, list):
        messages = getattr(input, messages_key(tool_node), ())
    if all(isinstance(item, dict) and item.get("type") == "tool_call" for item in messages):
        return len(messages)
    calls = (message.tool_calls for message in reversed(messages) if hasattr(message, "tool_calls"))
    return len(next(calls, ()))


def with_runner(node: Any, runner: CallRunner) -> Node:
    """A copy of a node for which `tool_node_in` finds a `ToolNode`."""
    if isinstance(node, RunnableBinding):
        return node.model_copy(update={"bound": with_runner(node.bound, runner)})
    clone = copy.copy(node)

    def parse_input(*args: Any) -> Any:
        calls, input_type = node._parse_input(*args)
        runner.begin(calls)
        return calls, input_type

    def run_one(call: ToolCall, *args: Any) -> Any:
        return runner.run(call, functools.partial(node._run_one, call, *args))

    def arun_one(call: ToolCall, *args: Any) -> Awaitable[Any]:
        on_thread = _runs_on_thread(node.tools_by_name.get(call["name"]))
        return runner.arun(
            call, functools.partial(node._arun_one, call, *args), on_thread=on_thread
        )

    vars(clone).update(func=clone._func, afunc=clone._afunc, _parse_input=parse_input)
    vars(clone).update(_run_one=run_one, _arun_one=arun_one)
    return clone  # type: ignore[no-any-return]


def _runs_on_thread(tool: BaseTool | None) -> bool:
    if hasattr(tool, "coroutine"):  # a tool that was made from a function
        return tool.coroutine is None  # type: ignore[union-attr]
    return getattr(type(tool), "_arun", None) is BaseTool._arun


# These two run for each node of each run, and `isinstance` on a `Runnable` is slow.


@functools.lru_cache(maxsize=256)
def _is_binding(kind: type) -> bool:
    return issubclass(kind, RunnableBinding)


@functools.lru_cache(maxsize=256)
def _is_tool_node(kind: type) -> bool:
    """By name, because importing `langgraph.prebuilt` is slow, and fails on some 1.0 installs.

    An app's own class of that name counts only if it is a copy of LangGraph's.
    """
    named = (base for base in kind.__mro__ if base.__name__ in _CLASS_NAMES)
    return any(base.__module__.startswith(_PACKAGES) or can_take_over(base) for base in named)
