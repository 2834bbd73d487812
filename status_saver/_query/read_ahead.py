"""Loads the threads of a listing in batches, for as long as the caller only collects them.

`list(saver.threads(limit=50))` should take one query, not fifty. But a loop whose body answers a
thread, or waits for a person, must get each thread as it is at that moment. So whatever was read
ahead is thrown away if the caller spends any noticeable time between two results.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import islice

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._locks.choose import Locks
from .._names import CONF
from .._reads.in_bulk import can_read_in_bulk, read_in_bulk
from .._reads.through_saver import head_config

_NO_TIME_TO_WRITE = 0.0001  # seconds; less than any query takes
_LARGEST_BATCH = 64


class ReadAhead:
    def __init__(self, inner: io.Saver, locks: Locks | None = None) -> None:
        """With `locks`, each batch also takes one look at the locks of its threads."""
        self.is_held: dict[str, bool | None] = {}  # by thread id; see `Locks.is_held`
        self._inner = inner
        self._locks = locks
        self._largest = _LARGEST_BATCH if can_read_in_bulk(inner) else 1
        self._size = self._largest
        self._loaded: dict[str, CheckpointTuple] = {}
        self._yielded_at: float | None = None

    def caller_takes_over(self) -> None:
        self._yielded_at = time.perf_counter()

    def caller_is_back(self) -> None:
        if self._yielded_at and time.perf_counter() - self._yielded_at > _NO_TIME_TO_WRITE:
            self._loaded = {}
            self.is_held = {}
            self._size = 1

    def head(self, thread_id: str, upcoming: Iterable[str]) -> io.Op[CheckpointTuple | None]:
        """A thread's latest checkpoint. `upcoming` has the threads that may be wanted next."""
        if thread_id not in self._loaded:
            yield from self._read_batch([thread_id, *islice(upcoming, self._size - 1)])
        if thread_id not in self._loaded:
            saved = yield from io.get(self._inner, head_config(thread_id))
            self.is_held.pop(thread_id, None)  # a look at a lock must come after the read
            if saved is None:
                return None
            self._loaded[thread_id] = saved
        return self._loaded[thread_id]

    def _read_batch(self, thread_ids: list[str]) -> io.Op[None]:
        batch = yield from read_in_bulk(self._inner, [(id, None) for id in set(thread_ids)])
        self._loaded = {saved.config[CONF]["thread_id"]: saved for saved in batch}
        self.is_held = {}
        if self._locks and batch:
            self.is_held = yield from self._locks.look_at_all(list(self._loaded))
        self._size = min(4 * self._size, self._largest)
