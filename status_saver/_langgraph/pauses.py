"""Where a task's pause came from, as the traceback of its `GraphInterrupt` shows.

Two origins matter, and a graph's nodes show neither, because a node's own function may call them.
"""

from __future__ import annotations

import sys
import traceback
from typing import Literal

from .._names import GRAPH_MODULE, REMOTE_MODULE
from .tool_node import is_foreign_tool_node

Origin = Literal["one of many tool calls", "remote graph"]


def origin_of_pause() -> Origin | None:
    """Call this as a task ends, when LangGraph's `commit` is on the stack with the exception."""
    commits = (f for f, _ in traceback.walk_stack(sys._getframe()) if f.f_code.co_name == "commit")
    pause = next((frame.f_locals.get("exception") for frame in commits), None)
    for frame, _ in traceback.walk_tb(getattr(pause, "__traceback__", None)):
        module = frame.f_globals.get("__name__")
        if module == GRAPH_MODULE:
            break  # a subgraph, which answers for its own tasks
        if module == REMOTE_MODULE:
            return "remote graph"
        if frame.f_code.co_name in ("_func", "_afunc"):
            calls = frame.f_locals.get("tool_calls", ())
            if is_foreign_tool_node(frame.f_locals.get("self")) and len(calls) > 1:
                return "one of many tool calls"
    return None
