"""Who is calling the saver. `get_state` and a run make the same call; only the stack tells."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel

from . import names as lg
from .editing import EditCall
from .graphs import untracked_keys
from .loop import Loop


class Reader(NamedTuple):
    loop: Loop | None = None  # that of a run which is starting
    for_state: bool = False  # get_state or get_state_history
    unknown: bool = False  # LangGraph is not on the stack
    edit: EditCall | None = None


_STATE, _OTHER, _UNKNOWN = Reader(for_state=True), Reader(), Reader(unknown=True)
_GRAPH_GLOBALS = vars(sys.modules[Pregel.__module__])


def reader() -> Reader:
    """Who called the saver's method that calls this."""
    frame: FrameType | None = sys._getframe(2)
    if frame and frame.f_globals is _GRAPH_GLOBALS and frame.f_code.co_name in lg.STATE_FRAMES:
        return _STATE  # the short way, as a read of the state takes only microseconds
    if (frame := _nearest(frame)) is None:
        return _UNKNOWN
    name, module = frame.f_code.co_name, frame.f_globals["__name__"]
    if name in lg.RUN_FRAMES and module == lg.LOOP_MODULE:
        outer = frame.f_back and frame.f_back.f_back  # the caller of `stream`
        ours = outer is not None and outer.f_globals is _GRAPH_GLOBALS
        invoked = outer is not None and ours and outer.f_code.co_name in ("invoke", "ainvoke")
        loop = frame.f_locals["self"]
        return Reader(Loop(loop, is_async=name == "__aenter__", streams=not invoked))
    if name in lg.UPDATE_FRAMES and module == lg.GRAPH_MODULE:
        return Reader(edit=EditCall(frame))
    return _STATE if name in lg.STATE_FRAMES and module == lg.GRAPH_MODULE else _OTHER


def is_run(config: RunnableConfig) -> bool:
    """Whether the caller may be a run or an edit, by signs that rest on no private name."""
    frame, inside = _nearest(sys._getframe(1)), False
    while frame is not None and frame.f_code.co_name not in lg.STATE_FRAMES:
        frame, inside = _nearest(frame.f_back), True
    return frame is None and (inside or lg.CONFIG_KEY_RUNTIME in config.get(lg.CONF, {}))


def is_unseen_run(config: RunnableConfig) -> bool:
    """Whether an unknown reader's config is that of a top-level run. Warns if so."""
    keys = config.get(lg.CONF, {})
    if lg.CONFIG_KEY_RUNTIME not in keys or lg.CONFIG_KEY_TASK_ID in keys:
        return False
    # Python shows a warning once for each line that it comes from.
    warnings.warn(
        "StatusSaver cannot see the run that is reading from it, so its checks on answers and lost "
        "inputs, and its locks, are off. A saver around it probably reads from another thread or "
        "task: make StatusSaver the outermost wrapper.",
        RuntimeWarning,
        stacklevel=1,
    )
    return True


class EditInProgress(NamedTuple):
    untracked: tuple[str, ...]  # the untracked keys of its graph
    loaded_id: str  # the checkpoint that it edits; empty on a new thread


def edit_in_progress() -> EditInProgress | None:
    """The call of `update_state` that is making this write, if there is one."""
    frame = _nearest(sys._getframe(1))
    while frame is not None and frame.f_globals.get("__name__", "").startswith(lg.PREGEL_PACKAGE):
        if frame.f_code.co_name in lg.UPDATE_FRAMES:
            graph, saved = frame.f_locals["self"], frame.f_locals.get("saved")
            return EditInProgress(
                untracked_keys(graph.channels), saved.checkpoint["id"] if saved else ""
            )
        frame = frame.f_back
    return None


def _nearest(frame: FrameType | None) -> FrameType | None:
    """The nearest frame of LangGraph's runtime: we may be inside someone else's wrapper."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(lg.PREGEL_PACKAGE):
            break
        frame = frame.f_back
    return frame
