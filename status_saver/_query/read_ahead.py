"""Loads the threads of a listing, in batches where it can, and tells when a load is out of date.

`list(saver.questions(limit=50))` should take one query, not fifty, and a thread with 200 questions
should be loaded once. But a loop whose body answers a question, or waits for a person, must get
each thread as it is at that moment. So a load is kept only as long as its thread's *version* is the
same.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._local_writes import write_count
from .._locks.choose import Locks
from .._names import CONF
from .._reads.in_bulk import can_read_in_bulk, read_in_bulk
from .._reads.through_saver import head_config
from .._sql.database import Database
from .._sql.saver_tables import head_versions

_LARGEST_BATCH = 64


class ReadAhead:
    def __init__(self, inner: io.Saver, locks: Locks | None = None, *, is_page: bool) -> None:
        """
        Args:
            locks: Each batch of a page also takes one look at the locks of its threads.
            is_page: The listing has a limit. A query for each version would cost more than the
                whole page, so on Postgres only this process's own writes count.
        """
        self.is_held: dict[str, bool | None] = {}  # by thread id; see `Locks.is_held`
        self._inner = inner
        self._locks = locks if is_page else None
        self._size = _LARGEST_BATCH if can_read_in_bulk(inner) else 1
        database = Database.of(inner)
        has_versions = database and database.keeps_history and not (is_page and self._size > 1)
        self._database = database if has_versions else None
        self._loaded: dict[str, CheckpointTuple] = {}
        self._versions: dict[str, object] = {}  # as they were just before the load

    def head(self, thread_id: str, upcoming: Iterable[str]) -> io.Op[CheckpointTuple | None]:
        """A thread's latest checkpoint. `upcoming` has the threads that may be wanted next."""
        if thread_id not in self._versions:
            return (yield from self._load([thread_id, *islice(upcoming, self._size - 1)]))
        now = yield from self._versions_of([thread_id])
        if now[thread_id] != self._versions[thread_id] or thread_id not in self._loaded:
            self._versions |= now
            yield from self._load_alone(thread_id)
        return self._loaded.get(thread_id)

    def _load(self, thread_ids: Sequence[str]) -> io.Op[CheckpointTuple | None]:
        distinct = list(dict.fromkeys(thread_ids))
        self._versions = yield from self._versions_of(distinct)
        batch = yield from read_in_bulk(self._inner, distinct)
        self._loaded = {saved.config[CONF]["thread_id"]: saved for saved in batch}
        self.is_held = {}
        if self._locks and batch:
            self.is_held = yield from self._locks.look_at_all(list(self._loaded))
        if distinct[0] not in self._loaded:
            yield from self._load_alone(distinct[0])
        return self._loaded.get(distinct[0])

    def _load_alone(self, thread_id: str) -> io.Op[None]:
        self._loaded.pop(thread_id, None)
        self.is_held.pop(thread_id, None)  # a look at a lock must come after the read
        if saved := (yield from io.get(self._inner, head_config(thread_id))):
            self._loaded[thread_id] = saved

    def _versions_of(self, thread_ids: Sequence[str]) -> io.Op[dict[str, object]]:
        stored = (yield from head_versions(self._database, thread_ids)) if self._database else {}
        return {id: (write_count(id), stored.get(id)) for id in thread_ids}
