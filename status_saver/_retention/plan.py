"""Which checkpoints `prune` keeps, and which it keeps as stubs. Everything here is pure."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple

from .._format.marks import CANCELLED
from .._format.step import Step, schedules_tasks
from .._names import DELTA_COUNTERS, EDIT_SOURCES


class Link(NamedTuple):
    """A checkpoint's place in its thread."""

    parent_id: str | None
    metadata: Mapping[str, Any]
    has_question: bool
    """It has an INTERRUPT or a RESUME write, and so perhaps one of our records."""


Links = Mapping[str, Link]
"""The checkpoints of one namespace, by id."""


def line_of(links: Links, id: str | None) -> Iterator[str]:
    """A checkpoint and its ancestors. A cancel is a sibling of the step that it ended."""
    for _ in links:  # a damaged store could have a cycle
        if id is None or id not in links:
            return
        yield id
        cancelled_id = links[id].metadata.get(CANCELLED)
        id = cancelled_id if cancelled_id in links else links[id].parent_id


def is_live_subgraph(ns: str, links: Links, top_level: Links, kept: Collection[str]) -> bool:
    """A subgraph's call goes with the top-level checkpoint whose step made the call."""
    if ":" not in ns:  # with `checkpointer=True`, the subgraph's state outlives each call
        return True
    caller = (links[max(links)].metadata.get("parents") or {}).get("")
    # Under `durability="exit"`, a subgraph is stored before its caller's checkpoint.
    return caller is None or caller in kept or caller > max(top_level, default="")


def starting_points(ns: str, links: Links, top_level: Links, kept: Collection[str]) -> set[str]:
    """The checkpoints from which a live subgraph may yet continue.

    Usually that is its latest. But given a config with a checkpoint id, LangGraph rewinds a
    subgraph with `checkpointer=True` to its state at that checkpoint, or at an edit's parent.
    """
    ids = sorted(links)
    points = {ids[-1]}
    if ":" not in ns:
        for moment in {*kept, *(top_level[id].parent_id for id in kept if id in top_level)}:
            if earlier := bisect.bisect_left(ids, moment or ""):
                points.add(ids[earlier - 1])
    return points


class WholeCheckpoints:
    """Walks back from a namespace's latest checkpoint, for as long as a run would read them whole.

    That is mostly for a `DeltaChannel`, whose value is rebuilt from the writes of the ancestors
    back to a snapshot. The store does not say which channels those are, but each checkpoint that a
    step made names the ones that it has no snapshot of. An edit may name none.
    """

    def __init__(self, latest: CheckpointTuple) -> None:
        checkpoint = latest.checkpoint
        step = Step(latest)
        has_work = bool(step.next_nodes)
        self._without_value = {
            key for key in checkpoint["channel_versions"] if not schedules_tasks(key)
        }
        self._deltas: set[str] = set()
        self._knows_deltas = False
        # An answer to a step that an edit has restarted is compared with the step's old questions.
        self._is_restarted = has_work and not step.questions
        # `recover` looks at the step before a crash, and old formats keep Sends in the parent.
        self._needs_parent = (has_work and not step.output) or checkpoint["v"] in (2, 3)

    def needs_earlier(self, saved: CheckpointTuple) -> bool:
        """Call this with the latest checkpoint, and then with each ancestor until it is False."""
        metadata: Mapping[str, Any] = saved.metadata
        is_edit = metadata.get("source") in EDIT_SOURCES
        self._without_value -= saved.checkpoint["channel_values"].keys()
        self._deltas.update(metadata.get(DELTA_COUNTERS) or ())
        self._knows_deltas |= not is_edit or DELTA_COUNTERS in metadata
        self._is_restarted &= is_edit
        needs_parent, self._needs_parent = self._needs_parent, False
        to_rebuild = (
            self._without_value & self._deltas if self._knows_deltas else self._without_value
        )
        return bool(to_rebuild) or self._is_restarted or needs_parent


def needed_as_stubs(links: Links, line: list[str]) -> set[str]:
    """Each step that has had a question, and the checkpoint that shows what ended that step."""
    asked = {id for id, link in links.items() if link.has_question}
    return asked | {child for child, parent in pairwise(line) if parent in asked}
