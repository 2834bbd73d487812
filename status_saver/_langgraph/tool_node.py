"""Runs a `ToolNode`'s calls through an object of ours, on a copy of the node.

A `ToolNode` reads its calls with `_parse_input`, and then runs `_run_one` for each on a thread, or
`_arun_one` under `asyncio.gather`. Those two pass the call through the agent's middleware, to
`_execute_tool_sync` or `_execute_tool_async`. The copy belongs to one task, so the app's
node stays as it is.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, cast

from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable, RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.tools import BaseTool

Node = Runnable[Any, Any]

_CLASS_NAMES = ("ToolNode", "_ToolNode")  # the agents of LangChain before 1.0.3 have the second
_PACKAGES = ("langgraph.", "langchain.")
_METHODS = ("_func", "_afunc", "_parse_input", "_run_one", "_arun_one")
_IS_OUR_COPY = "_status_saver"


class CallRunner(Protocol):
    def begin(self, calls: Sequence[ToolCall]) -> None:
        """An attempt of the task is about to run these calls."""

    def run(self, call: ToolCall, execute: Callable[[], Any]) -> Any: ...

    async def arun(
        self, call: ToolCall, execute: Callable[[], Awaitable[Any]], *, on_thread: bool
    ) -> Any:
        """`on_thread`: the tool is a plain function, which no cancellation can stop."""

    def execute(self, request: Any, tool: Callable[[Any], Any]) -> Any:
        """The middleware has passed a `ToolCallRequest` on. It may do so again after a failure."""

    async def aexecute(self, request: Any, tool: Callable[[Any], Awaitable[Any]]) -> Any: ...


def tool_node_in(node: object) -> Node | None:
    """The `ToolNode` that a graph's node is: alone, in a pipe, or with retries or fallbacks."""
    kind: type = type(node)
    if _is_tool_node(kind):
        return node  # type: ignore[return-value]
    parts = _parts_of(node)
    found = [each for part in parts if (each := tool_node_in(part))] if parts else []
    is_clear = len(found) == 1 or (found and isinstance(node, RunnableWithFallbacks))
    return found[0] if is_clear else None


def _parts_of(node: object) -> list[Node]:
    """With `vars`, because `getattr` on a node with fallbacks evaluates type hints."""
    values = (vars(node)[field] for field in _fields_of(type(node)))  # type: ignore[arg-type]
    return [part for value in values for part in (value if _is_list(value) else [value])]


def _is_list(value: object) -> bool:
    return type(value) in (list, tuple)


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
    """A copy of the node, if `tool_node_in` finds a `ToolNode` in it. Otherwise the node itself."""
    if tool_node_in(node) is None:
        return cast(Node, node)
    if not _is_tool_node(type(node)):  # type: ignore[arg-type]

        def changed(value: Any) -> Any:
            if _is_list(value):
                return list(map(changed, value))
            return with_runner(value, runner)

        fields = _fields_of(type(node))  # type: ignore[arg-type]
        wrapper: Node = node.model_copy(update={name: changed(vars(node)[name]) for name in fields})
        return wrapper

    def execute(request: Any, *args: Any) -> Any:
        return runner.execute(request, lambda each: node._execute_tool_sync(each, *args))

    def aexecute(request: Any, *args: Any) -> Awaitable[Any]:
        return runner.aexecute(request, lambda each: node._execute_tool_async(each, *args))

    inner = copy.copy(node)
    vars(inner).update(_execute_tool_sync=execute, _execute_tool_async=aexecute)
    clone = copy.copy(node)

    def parse_input(*args: Any) -> Any:
        calls, input_type = node._parse_input(*args)
        runner.begin(calls)
        return calls, input_type

    def run_one(call: ToolCall, *args: Any) -> Any:
        return runner.run(call, functools.partial(inner._run_one, call, *args))

    def arun_one(call: ToolCall, *args: Any) -> Awaitable[Any]:
        on_thread = _runs_on_thread(node.tools_by_name.get(call["name"]))
        return runner.arun(
            call, functools.partial(inner._arun_one, call, *args), on_thread=on_thread
        )

    vars(clone).update(func=clone._func, afunc=clone._afunc, _parse_input=parse_input)
    vars(clone).update(_run_one=run_one, _arun_one=arun_one, **{_IS_OUR_COPY: True})
    return clone  # type: ignore[no-any-return]


def passes_calls_on(tool_node: Node) -> bool:
    """Whether `CallRunner.execute` will be called."""
    return hasattr(tool_node, "_execute_tool_sync") and hasattr(tool_node, "_execute_tool_async")


def is_foreign_tool_node(node: object) -> bool:
    """Whether it is a `ToolNode` whose calls do not go through a `CallRunner`."""
    kind: type = type(node)
    return _is_tool_node(kind) and _IS_OUR_COPY not in vars(node)


def _runs_on_thread(tool: BaseTool | None) -> bool:
    if hasattr(tool, "coroutine"):  # a tool that was made from a function
        return tool.coroutine is None  # type: ignore[union-attr]
    return getattr(type(tool), "_arun", None) is BaseTool._arun


# These two run for each node of each run, and `isinstance` on a `Runnable` is slow.


@functools.lru_cache(maxsize=256)
def _fields_of(kind: type) -> tuple[str, ...]:
    """The fields in which a kind of `Runnable` keeps the ones that it wraps."""
    if issubclass(kind, RunnableBindingBase):
        return ("bound",)
    if issubclass(kind, RunnableWithFallbacks):
        return ("runnable", "fallbacks")
    return ("first", "middle", "last") if issubclass(kind, RunnableSequence) else ()


@functools.lru_cache(maxsize=256)
def _is_tool_node(kind: type) -> bool:
    """By name, because importing `langgraph.prebuilt` is slow, and fails on some 1.0 installs.

    An app's own class of that name counts only if it is a copy of LangGraph's.
    """
    named = (base for base in kind.__mro__ if base.__name__ in _CLASS_NAMES)
    return any(base.__module__.startswith(_PACKAGES) or can_take_over(base) for base in named)
