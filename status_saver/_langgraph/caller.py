"""Who is calling the saver.

`get_state`, `update_state` and a starting run all call `get_tuple` with the same arguments, but
only a run needs the lock and the rules. LangGraph passes nothing that tells the callers apart, so
this module looks at the call stack.
"""

from __future__ import annotations

import sys
from collections.abc import Collection
from types import FrameType
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import END
from langgraph.pregel import Pregel

from .. import _names as lg
from .._format.step import StateKeys
from .graphs import delta_keys, keys_without_reducer, state_keys, untracked_keys
from .intercept import UpdateStateCall
from .loop import Loop


class Reader(NamedTuple):
    loop: Loop | None = None
    """The loop of a graph that is starting."""
    edit: UpdateStateCall | None = None
    for_state: bool = False
    """The caller is `get_state` or `get_state_history`."""
    unknown: bool = False
    """LangGraph is not on the call stack."""


class EditInProgress(NamedTuple):
    untracked: tuple[str, ...]
    """The untracked keys of the graph."""
    schema: StateKeys
    loaded: CheckpointTuple | None
    """The checkpoint that is being edited. None on a new thread."""
    gives_up_step: bool
    """The edit has `as_node=END`."""
    config: RunnableConfig
    """What the edit has read."""
    delta_keys: Collection[str]


_GET_STATE = Reader(for_state=True)
_GRAPH_GLOBALS = vars(sys.modules[Pregel.__module__])


def reader() -> Reader:
    """Who called the saver method that is calling this function."""
    direct_caller = sys._getframe(2)
    if _is_graph_method(direct_caller, lg.STATE_FRAMES):
        return _GET_STATE  # a shortcut, because `get_state` takes only microseconds
    frame = _nearest_langgraph_frame(direct_caller)
    if frame is None:
        return Reader(unknown=True)
    function = frame.f_code.co_name
    if function in lg.RUN_FRAMES and frame.f_globals["__name__"] == lg.LOOP_MODULE:
        caller_of_stream = frame.f_back and frame.f_back.f_back
        is_invoke = _is_graph_method(caller_of_stream, lg.INVOKE_FRAMES)
        raw = frame.f_locals["self"]
        graph = frame.f_back.f_locals.get("self") if frame.f_back else None
        is_async = function == "__aenter__"
        return Reader(Loop(raw, is_async=is_async, streams=not is_invoke, graph=graph))
    if _is_graph_method(frame, lg.UPDATE_FRAMES):
        return Reader(edit=UpdateStateCall(frame))
    return Reader(for_state=_is_graph_method(frame, lg.STATE_FRAMES))


def may_be_run(config: RunnableConfig) -> bool:
    """Whether the caller may be a run or an edit, on a LangGraph where `reader` may be wrong."""
    frame = _nearest_langgraph_frame(sys._getframe(1))
    if frame is None:
        return lg.CONFIG_KEY_RUNTIME in config.get(lg.CONF, {})
    while frame is not None and frame.f_code.co_name not in lg.STATE_FRAMES:
        frame = _nearest_langgraph_frame(frame.f_back)
    return frame is None


def is_of_top_level_run(config: RunnableConfig) -> bool:
    keys = config.get(lg.CONF, {})
    return lg.CONFIG_KEY_RUNTIME in keys and lg.CONFIG_KEY_TASK_ID not in keys


def edit_in_progress() -> EditInProgress | None:
    """The call of `update_state` that is making the current write, if there is one."""
    frame = _nearest_langgraph_frame(sys._getframe(1))
    while frame is not None and _is_langgraph(frame):
        if frame.f_code.co_name in lg.UPDATE_FRAMES:
            graph = frame.f_locals["self"]
            return EditInProgress(
                untracked_keys(graph.channels),
                state_keys(graph),
                loaded=frame.f_locals.get("saved"),
                gives_up_step=frame.f_locals.get("as_node") == END,
                config=frame.f_locals["config"],
                delta_keys=delta_keys(graph.channels),
            )
        frame = frame.f_back
    return None


def callers_keys_without_reducer() -> list[str]:
    """Of the graph whose method is making the current call, if there is one."""
    frame = _nearest_langgraph_frame(sys._getframe(1))
    graph = frame.f_locals.get("self") if frame else None
    return keys_without_reducer(getattr(graph, "channels", {}))


def _nearest_langgraph_frame(frame: FrameType | None) -> FrameType | None:
    """It need not be the direct caller, because someone else's saver may wrap ours.

    `aget_state_history` reads in a comprehension, which has its own frame before Python 3.12.
    """
    while frame is not None and (not _is_langgraph(frame) or frame.f_code.co_name == "<listcomp>"):
        frame = frame.f_back
    return frame


def _is_langgraph(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(lg.PREGEL_PACKAGE))


def _is_graph_method(frame: FrameType | None, names: frozenset[str]) -> bool:
    return frame is not None and frame.f_globals is _GRAPH_GLOBALS and frame.f_code.co_name in names
