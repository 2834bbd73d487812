"""Who is calling the saver. `get_state` and a run make the same call; only the stack tells."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig

from .. import _langgraph as lg
from .._rules.inputs import Scrubber
from .inputs import untracked_keys


class Reader(NamedTuple):
    loop: Any = None  # that of a run which is starting
    for_state: bool = False  # get_state or get_state_history
    unknown: bool = False  # LangGraph is not on the stack


_STATE, _OTHER, _UNKNOWN = Reader(for_state=True), Reader(), Reader(unknown=True)


def reader() -> Reader:
    frame = _nearest(sys._getframe(1))
    if frame is None:
        return _UNKNOWN
    name, module = frame.f_code.co_name, frame.f_globals["__name__"]
    if name in lg.RUN_FRAMES and module == lg.LOOP_MODULE:
        return Reader(frame.f_locals["self"])
    return _STATE if name in lg.STATE_FRAMES and module == lg.GRAPH_MODULE else _OTHER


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


def edit_scrubber() -> Scrubber | None:
    """If `update_state` is the caller, what takes its graph's untracked values out of a write."""
    frame = _nearest(sys._getframe(1))
    while frame is not None and frame.f_globals.get("__name__", "").startswith(lg.PREGEL_PACKAGE):
        if frame.f_code.co_name in lg.UPDATE_FRAMES:
            return Scrubber(untracked_keys(frame.f_locals["self"].channels))
        frame = frame.f_back
    return None


def _nearest(frame: FrameType | None) -> FrameType | None:
    """The nearest frame of LangGraph's runtime: we may be inside someone else's wrapper."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(lg.PREGEL_PACKAGE):
            break
        frame = frame.f_back
    return frame
