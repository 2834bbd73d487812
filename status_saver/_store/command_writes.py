"""The writes that callers' Commands have left on a step, where a later one replaces an earlier one.

LangGraph applies all of a step's Commands together, whenever it loads the step. If one Command
sets `assignee` to "bob" and the next sets it to "cy", that raises `InvalidUpdateError`, and goes on
raising. A stored write cannot be removed, so the earlier one is muted wherever the step is loaded.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from langgraph.checkpoint.base import PendingWrite

from .._names import NO_WRITES, NULL_TASK_ID, is_overwrite
from .records import Write


def repeats_a_key(writes: Iterable[PendingWrite]) -> bool:
    channels = [channel for task, channel, _ in writes if task == NULL_TASK_ID]
    return len(set(channels)) < len(channels)


def with_latest_values(
    writes: Sequence[PendingWrite], without_reducer: Collection[str], coming: Iterable[Write] = ()
) -> list[PendingWrite]:
    """A muted write keeps its place, because a saver identifies a write by its index.

    Args:
        coming: The update of a Command that is about to be applied after `writes`.
    """
    replaced = {key for key, value in coming if key in without_reducer or is_overwrite(value)}
    kept = []
    for task, channel, value in reversed(writes):
        is_muted = task == NULL_TASK_ID and channel in replaced
        kept.append((task, NO_WRITES, None) if is_muted else (task, channel, value))
        if task == NULL_TASK_ID and (channel in without_reducer or is_overwrite(value)):
            replaced.add(channel)
    return kept[::-1]
