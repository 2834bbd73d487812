"""A saver's listing as the app is shown it: without our metadata, and the pages that hold claims.

The saver counts pages towards `limit`. If pages have cut a listing short, we list again with a
higher limit, and leave out the checkpoints that the caller has had.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from langgraph.checkpoint.base import CheckpointTuple

from .._format.claims import is_page
from .._format.marks import without_run_marks
from .._names import CONF


class _Progress:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._listed = 0  # by the current listing
        self._had: set[tuple[object, ...]] = set()

    def limits(self) -> Iterator[int | None]:
        """The `limit` of each listing to make."""
        limit = self._limit
        yield limit
        while limit and self._listed >= limit and len(self._had) < (self._limit or 0):
            self._listed = 0
            limit *= 4
            yield limit

    def takes(self, saved: CheckpointTuple) -> bool:
        self._listed += 1
        if is_page(saved) or not self._limit:
            return not is_page(saved)
        keys = saved.config[CONF]
        place = (keys["thread_id"], keys.get("checkpoint_ns"), saved.checkpoint["id"])
        is_wanted = place not in self._had and len(self._had) < self._limit
        if is_wanted:
            self._had.add(place)
        return is_wanted


def as_shown(
    listing: Callable[..., Iterator[CheckpointTuple]], limit: int | None
) -> Iterator[CheckpointTuple]:
    progress = _Progress(limit)
    for each in progress.limits():
        yield from map(without_run_marks, filter(progress.takes, listing(limit=each)))


async def aas_shown(
    listing: Callable[..., AsyncIterator[CheckpointTuple]], limit: int | None
) -> AsyncIterator[CheckpointTuple]:
    progress = _Progress(limit)
    for each in progress.limits():
        checkpoints = listing(limit=each)
        async with contextlib.AsyncExitStack() as stack:
            if close := getattr(checkpoints, "aclose", None):
                stack.push_async_callback(close)  # a SQL saver holds its mutex while it lists
            async for saved in checkpoints:
                if progress.takes(saved):
                    yield without_run_marks(saved)
