"""A warning for a `ToolNode` that is resumed with several tool calls.

The calls of one `ToolNode` are one task. If the model calls `pay(10)` and `pay(20)` and both ask,
the task runs again from its top for each answer, and the call that was approved first pays twice.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

from langchain_core.runnables import Runnable

from .._langgraph.graphs import is_tool_node, tool_node_messages_key

_has_warned: weakref.WeakSet[Runnable[Any, Any]] = weakref.WeakSet()


def warn_if_calls_repeat(name: str, node: Runnable[Any, Any] | None, input: Any) -> None:
    """Warns once for each node.

    `input` is that of a task which has asked, and is about to rerun.
    """
    if node is None or not is_tool_node(node) or node in _has_warned:
        return
    if _count_calls(input, tool_node_messages_key(node)) < 2:
        return
    _has_warned.add(node)
    warnings.warn(
        f"The ToolNode {name!r} is resumed with several tool calls. They are one task, so a call "
        f"that was already approved runs again. Route with one Send for each call: "
        f"[Send({name!r}, [call]) for call in message.tool_calls].",
        RuntimeWarning,
        stacklevel=1,
    )


def _count_calls(input: Any, messages_key: str) -> int:
    """A `ToolNode` takes a state with messages, a list of messages, or a list of calls."""
    messages: Any
    if isinstance(input, list):
        messages = input
    elif isinstance(input, dict):
        messages = input.get(messages_key, ())
    else:
        messages = getattr(input, messages_key, ())
    if all(isinstance(item, dict) and item.get("type") == "tool_call" for item in messages):
        return len(messages)
    calls = (message.tool_calls for message in reversed(messages) if hasattr(message, "tool_calls"))
    return len(next(calls, ()))
