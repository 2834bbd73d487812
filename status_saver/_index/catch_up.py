"""Brings the index up to date with its change log.

Threads are loaded through the saver, which cannot be done inside a transaction of ours on the
saver's one connection. So a catch-up is optimistic. For each batch of the log it:

1. reads the index's generation, then the batch's rows, and only then the threads;
2. works out the events (`feed.py`), and what each thread lists now;
3. in one transaction, raises the generation, writes the new rows and deletes the log rows.

If another reader has committed since step 1, the generation differs and nothing is written. So
events commit in the order of their numbers, and a consumer can never skip one. Log rows are deleted
by their ids, and never "up to id N", because a lower id may not have committed yet.
"""

from __future__ import annotations

import functools
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Sequence

from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.status import parse_time, sortable, thread_status
from .._sql.database import Row
from .._sql.index_rows import CHECKPOINT, RECHECK, LogRow, NewRows, Progress
from .._sql.index_tables import Index
from .._store.reads import head_config, raise_if_store_is_to_blame, read_in_bulk, read_questions
from .._store.store import Store
from . import log_rows
from .events import load_question
from .feed import Followed, NewEvent, ThreadFeed

logger = logging.getLogger("status_saver")

_ROWS_IN_BATCH = 1000
_BYTES_IN_BATCH = 1_000_000
_THREADS_LOADED_AT_ONCE = 25
_RETRY_PAUSE = 0.02  # seconds
_MOST_RETRIES = 100  # in a row, while another reader's transaction holds the index


def catch_up(index: Index, *, is_patient: bool, only: str | None = None) -> ops.Op[bool]:
    """Work through the log as it is now. Returns False if some of it had to be left.

    Args:
        is_patient: Wait for a writer, or for another reader that is catching up. A listing need
            not, as it can read the log instead.
        only: The id of the one thread to bring up to date.
    """
    if not index.has_changes:
        return True
    if not (index.location.can_write and index.is_current):
        return False
    last_id = yield from index.last_log_id()
    done_to = 0
    retries = 0
    unreadable: set[str] = set()  # their rows stay in the log
    while True:
        batch = _Batch(index, unreadable)
        reached = yield from batch.read_log(done_to, last_id, only)
        if reached is None:
            return not unreadable
        yield from batch.work_out()
        try:
            has_committed = yield from batch.commit(waits=is_patient)
        except sqlite3.OperationalError:  # the file is read-only, or stays locked
            return False
        if has_committed:
            done_to = reached
            retries = 0
        elif is_patient and retries < _MOST_RETRIES:
            retries += 1
            yield from ops.sleep(_RETRY_PAUSE)
        else:
            return False


class _Batch:
    def __init__(self, index: Index, unreadable: set[str]) -> None:
        self._index = index
        self._store = Store(index.database.saver)
        self._unreadable = unreadable
        self._began_at = Progress(0, 0)
        self._log: defaultdict[str, list[LogRow]] = defaultdict(list)
        self._followed: defaultdict[str, list[Followed]] = defaultdict(list)
        self._reached = 0

        self._log_ids: list[int] = []
        self._thread_ids: list[str] = []
        self._deleted: list[str] = []
        self._threads: list[Row] = []
        self._questions: list[Row] = []
        self._new_followed: list[Row] = []
        self._events: dict[str, list[tuple[int, NewEvent]]] = {}
        self._may_be_recorded: set[str] = set()  # identities

    def read_log(self, after_id: int, last_id: int, only: str | None) -> ops.Op[int | None]:
        """Pick the batch's rows. Returns the log id up to which they reach, or None if none."""
        index = self._index
        self._began_at = yield from index.progress()
        thread_ids = set()
        size = 0
        for id, thread_id, length in (
            yield from index.log_sizes(after_id, last_id, only, _ROWS_IN_BATCH)
        ):
            thread_ids.add(thread_id)
            self._reached = id
            size += length or 0
            if size > _BYTES_IN_BATCH:
                break
        if not thread_ids:
            return None
        thread_ids -= self._unreadable
        for row in (yield from index.log_of(thread_ids, self._reached)):
            self._log[row.thread_id].append(row)
        for thread_id, followed in (yield from index.followed_of(thread_ids)):
            self._followed[thread_id].append(log_rows.load_followed(followed))
        return self._reached

    def work_out(self) -> ops.Op[None]:
        ids = list(self._log)
        for start in range(0, len(ids), _THREADS_LOADED_AT_ONCE):
            some = ids[start : start + _THREADS_LOADED_AT_ONCE]
            heads = yield from read_in_bulk(self._store, some)
            for id in some:
                try:
                    head = heads.pop(id, None) or (yield from self._store.get(head_config(id)))
                    yield from self._work_out_thread(id, head)
                except Exception as error:
                    yield from raise_if_store_is_to_blame(self._store, error)
                    logger.warning(
                        "The index is behind for thread %r: %s", id, type(error).__name__
                    )
                    self._unreadable.add(id)

    def commit(self, *, waits: bool) -> ops.Op[bool]:
        """Returns False if another reader has committed since `read_log`, or is doing so now."""
        if not self._log_ids:
            return True
        recorded: defaultdict[str, set[str]] = defaultdict(set)
        kept = self._events.keys() - set(self._deleted)
        for id, identity in (yield from self._index.recorded(kept, self._may_be_recorded)):
            recorded[id].add(identity)
        events = [
            (log_id, thread_id, event)
            for thread_id, found in self._events.items()
            for log_id, event in log_rows.without_recorded(found, recorded[thread_id])
        ]
        events.sort(key=lambda each: each[0])
        event_rows = [(id, *event[:4], *event.stored, event.metadata) for _, id, event in events]
        new = NewRows(
            self._log_ids,
            self._thread_ids,
            self._deleted,
            self._threads,
            self._questions,
            self._new_followed,
            event_rows,
        )
        return (yield from self._index.commit(self._began_at, new, waits=waits))

    def _work_out_thread(self, id: str, head: CheckpointTuple | None) -> ops.Op[None]:
        rows = self._log[id]
        done_ids = {row.id for row in rows}
        # A thread that was deleted and then started again begins afresh.
        deleted_at = max((row.id for row in rows if row.is_deleted), default=None)
        if deleted_at is not None:
            rows = [row for row in rows if row.id > deleted_at]
        if head is None:
            # Writes that have no checkpoint may be the first of a new thread. Keep those waiting.
            waiting = rows if deleted_at is None else []
            self._log_ids += done_ids - {row.id for row in waiting if row.lacks_its_checkpoint}
            self._thread_ids.append(id)
            if deleted_at is not None or (yield from self._was_erased(id, rows)):
                self._deleted.append(id)
            return

        is_deleted = deleted_at is not None
        followed = [] if is_deleted else self._followed[id]
        serde = self._store.serde
        feed = ThreadFeed(id, followed, functools.partial(load_question, serde))
        if any(row.kind is None for row in rows):
            known = [row.checkpoint_id for row in rows] + [q.checkpoint_id for q in followed]
            since = min(filter(None, [*known, head.checkpoint["id"]]))
            covered, stored = yield from self._index.stored_rows(id, since)
            if not done_ids.issuperset(covered):
                # These log rows go too, and a run may have written them since `head` was loaded.
                head = (yield from self._store.get(head_config(id))) or head
            asked_at = yield from self._times_of_questions(head)
            began = sortable(parse_time(self._index.created_at))
            found = log_rows.fold_stored_rows(feed, stored, serde, asked_at, began)
            events = [(rows[0].id, event) for event in found]
            self._may_be_recorded.update(event.identity for event in found)
            done_ids.update(covered)
        else:
            asked_at = yield from self._times_of_questions(head)
            rows = yield from self._with_missed_checkpoints(id, rows)
            events, waiting = log_rows.fold_log(feed, rows, serde)
            self._may_be_recorded.update(e.identity for _, e in events if e.kind == "answered")
            done_ids -= {row.id for row in waiting}

        head_id = head.checkpoint["id"]
        state = thread_status(head).state
        self._log_ids += done_ids
        self._thread_ids.append(id)
        self._deleted += [id] if is_deleted else []
        self._threads += [] if state == "done" else [(id, head_id, state)]
        self._questions += [(id, question_id, head_id, at) for question_id, at in asked_at.items()]
        self._new_followed += [(id, *log_rows.dump_followed(q)) for q in feed.followed.values()]
        self._events[id] = events

    def _was_erased(self, id: str, rows: Sequence[LogRow]) -> ops.Op[bool]:
        """Whether a thread that is gone was deleted, and not purged, which leaves its events.

        `purge` takes only finished threads, and leaves no trigger's row. But `create_index` may log
        a thread as it is purged, and a purged thread may be starting again.
        """
        if any(row.kind == RECHECK and not row.checkpoint_id for row in rows):
            return True
        has_no_write = any(row.kind in (None, RECHECK) for row in rows)
        return has_no_write and (yield from self._index.is_unfinished(id))

    def _times_of_questions(self, head: CheckpointTuple) -> ops.Op[dict[str, str]]:
        """When each question that the thread lists was asked, by its id."""
        listed = yield from read_questions(self._store, head)
        return {question.id: sortable(question.asked_at) for question in listed}

    def _with_missed_checkpoints(self, id: str, rows: Sequence[LogRow]) -> ops.Op[list[LogRow]]:
        """A write's trigger misses a checkpoint that is logged first but commits later."""
        logged = {row.checkpoint_id: row.id for row in rows if row.kind == CHECKPOINT}
        found: dict[str, str | None] = {}
        completed = []
        for row in rows:
            if row.lacks_its_checkpoint and logged.get(row.checkpoint_id, 0) < row.id:
                if row.checkpoint_id not in found:
                    found[row.checkpoint_id] = yield from self._index.metadata_if_logged_before(row)
                row = row._replace(metadata=found[row.checkpoint_id])
            completed.append(row)
        return completed
