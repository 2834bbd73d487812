"""`purge`: deletes finished threads, and leaves their events in the feed."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime

from .. import _ops as ops
from .._format.marks import time_in
from .._format.status import Position, parse_time, thread_status
from .._format.step import shows_triggers
from .._index import retain
from .._locks.base import DRY_RUN, PURGE
from .._locks.locked_work import with_free_locks
from .._query.audit import list_answers
from .._sql import deletions
from .._sql.index_tables import Index
from .._sql.saver_tables import first_checkpoint_ids
from .._store.reads import head_config, read_in_bulk
from .._store.store import Store, note_write
from .batches import OldThreads, Tally
from .removers import delete_rows


class Purge:
    def __init__(self, store: Store, old: OldThreads, tally: Tally, keep_events: bool) -> None:
        if not isinstance(keep_events, bool):
            raise TypeError("keep_events must be True or False.")
        self._store = store
        self._old = old
        self._tally = tally
        self._keeps_events = keep_events
        self._database = store.tables
        self._index: Index | None = None
        self.left_for_answers = 0

    def run(self) -> ops.Op[int]:
        yield from self.delete_what_may_go()
        if self.left_for_answers:
            raise RuntimeError(
                f"purge has deleted {self._tally.threads} threads, and left "
                f"{self.left_for_answers} whose answers no feed holds. The feed has only the "
                f"answers since create_index(). Export the others with list_answers, and then pass "
                f"keep_events=False."
            )
        return self._tally.threads

    def delete_what_may_go(self) -> ops.Op[None]:
        self._index = yield from retain.index_to_change(self._store, is_needed=self._keeps_events)
        yield from self._old.for_each_batch(self._purge_batch)
        if self._index and not self._tally.is_dry_run:
            yield from retain.read_new_rows(self._index)

    def _purge_batch(self, batch: list[Position]) -> ops.Op[None]:
        if self._index and not self._tally.is_dry_run:
            yield from retain.read_new_rows(self._index)

        def with_locked(locked: Collection[str]) -> ops.Op[None]:
            finished = yield from self._finished([p for p in batch if p.thread_id in locked])
            if self._keeps_events:
                finished = yield from self._whose_answers_are_in_feed(finished)
            if finished and (yield from self._delete(finished)):
                self._tally.threads += len(finished)

        need = DRY_RUN if self._tally.is_dry_run else PURGE
        ids = [each.thread_id for each in batch]
        busy = yield from with_free_locks(self._store, ids, need, with_locked)
        self._tally.busy += busy

    def _finished(self, batch: list[Position]) -> ops.Op[list[Position]]:
        heads = yield from read_in_bulk(self._store, [each.thread_id for each in batch])
        finished = []
        for listed in batch:
            id = listed.thread_id
            try:
                saved = heads.get(id) or (yield from self._store.get(head_config(id)))
                # A graph that is built on `Pregel` itself looks done even with work left.
                is_known = saved and shows_triggers(saved.checkpoint)
                if saved and is_known and self._old.still_matches(listed, saved):
                    finished += [listed] if thread_status(saved).state == "done" else []
            except Exception as error:
                yield from self._tally.skip_unreadable(self._store, id, error)
        return finished

    def _whose_answers_are_in_feed(self, batch: list[Position]) -> ops.Op[list[Position]]:
        ids = [each.thread_id for each in batch]
        feed_began = parse_time(self._index.created_at) if self._index else None
        to_check, left = set(ids), set[str]()
        if self._index and feed_began and ids:
            if not self._tally.is_dry_run:
                left = set((yield from self._index.unread_among(ids)))
                self._tally.busy += len(left)
            first_ids = yield from first_checkpoint_ids(self._index.database, ids)
            to_check = {id for id, first in first_ids if time_in(first) < feed_began} - left
        for id in to_check:
            try:
                if (yield from self._has_answer_from_before(id, feed_began)):
                    self.left_for_answers += 1
                    left.add(id)
            except Exception as error:
                yield from self._tally.skip_unreadable(self._store, id, error)
                left.add(id)
        return [each for each in batch if each.thread_id not in left]

    def _has_answer_from_before(self, thread_id: str, time: datetime | None) -> ops.Op[bool]:
        records = yield from list_answers(self._store, head_config(thread_id))
        times = (record.at for record in records if record.outcome != "unused")
        return any(time is None or at is None or at < time for at in times)

    def _delete(self, batch: list[Position]) -> ops.Op[bool]:
        """False if an edit, which need not wait for the lock, has just moved a thread on."""
        store = self._store
        ids = [each.thread_id for each in batch]
        if self._database:
            newest = max(each.checkpoint_id for each in batch)
            rows = deletions.of_threads(self._database.dialect, ids, unless_newer_than=newest)
            unlog = self._index.unlog(ids) if self._index and self._keeps_events else []
            if not (yield from delete_rows(self._database, rows, self._tally, also=unlog)):
                self._tally.busy += len(batch)
                return False
        for id in ids:
            if not self._database:
                yield from ops.write(store.saver.delete_thread, store.saver.adelete_thread, id)
            note_write(id)
        return True
