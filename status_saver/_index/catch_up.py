"""Brings the index up to date with its change log.

Threads are loaded through the saver, which cannot be done inside a transaction of ours on the
saver's one connection. So a catch-up is optimistic. For each batch of threads it:

1. reads the index's generation, then the batch's log rows, and only then the threads;
2. works out the new rows (`changes.py`);
3. in one transaction, raises the generation, writes the new rows and deletes the log rows.

If another reader has committed since step 1, the generation differs and nothing is written. So
events commit in the order of their numbers, and a consumer can never skip one. Log rows are deleted
by their ids, and never "up to id N", because a lower id may not have committed yet.
"""

from __future__ import annotations

import logging
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._names import CONF
from .._reads.in_bulk import CheckpointKey, read_in_bulk
from .._reads.through_saver import config_at, head_config, read_questions
from .._sql.database import Row, is_database_error
from .._sql.index_tables import Index, NewRows, Progress
from .._sql.saver_tables import checkpoints_of_note
from .._store.listed import sortable
from .._store.marks import CANCELLED
from .._store.thread_status import parse_time, thread_status
from .changes import IndexedQuestion, NewEvent, ThreadChanges

logger = logging.getLogger("status_saver")

_ROWS_TO_READ = 3000
_THREADS_IN_BATCH = 200
_RETRY_PAUSE = 0.02  # seconds
_MOST_RETRIES = 100  # in a row, while another reader's transaction holds the index


@dataclass
class _Thread:
    """One thread of a batch: what the index has for it, and what is to replace that."""

    id: str
    log_ids: list[int] = field(default_factory=list)
    changed_checkpoints: set[str] = field(default_factory=set)
    was_deleted: bool = False
    known: list[Row] = field(default_factory=list)
    recorded: set[str] = field(default_factory=set)

    thread_rows: list[Row] = field(default_factory=list)
    question_rows: list[Row] = field(default_factory=list)
    event_rows: list[Row] = field(default_factory=list)


def catch_up(index: Index, *, is_patient: bool, only: str | None = None) -> io.Op[bool]:
    """Work through the log as it is now. Returns False if some of it had to be left.

    Args:
        is_patient: Try again if another reader is catching up. A listing need not, as it can read
            the log instead.
        only: The id of the one thread to bring up to date.
    """
    if not index.has_changes:
        return True
    if not index.location.can_write:
        return False
    last_id = yield from index.last_log_id()
    done_to = 0
    retries = 0
    is_complete = True
    while True:
        batch = _Batch(index)
        reached = yield from batch.read_log(done_to, last_id, only)
        if reached is None:
            return is_complete
        is_readable = yield from batch.read_threads()
        try:
            has_committed = yield from batch.commit()
        except sqlite3.OperationalError:  # the file is read-only, or stays locked
            return False
        if has_committed:
            done_to = reached
            retries = 0
            is_complete = is_complete and is_readable
        elif is_patient and retries < _MOST_RETRIES:
            retries += 1
            yield from io.sleep(_RETRY_PAUSE)
        else:
            return False


class _Batch:
    def __init__(self, index: Index) -> None:
        self.threads: dict[str, _Thread] = {}
        self._index = index
        self._inner: io.Saver = index.database.saver
        self._began_at = Progress(0, 0)

    def read_log(self, after_id: int, last_id: int, only: str | None) -> io.Op[int | None]:
        """Pick the batch's threads. Returns the log id up to which they cover, or None if none."""
        self._began_at = yield from self._index.progress()
        rows = yield from self._index.log_between(after_id, last_id, only, _ROWS_TO_READ)
        reached = None
        for id, thread_id in rows:
            if thread_id not in self.threads and len(self.threads) == _THREADS_IN_BATCH:
                break
            self.threads.setdefault(thread_id, _Thread(thread_id))
            reached = id
        if reached is not None:
            yield from self._read_what_is_known()
        return reached

    def read_threads(self) -> io.Op[bool]:
        """Returns False if a thread cannot be read. Such a thread stays in the log."""
        heads = yield from self._read_in_bulk([(id, None) for id in self.threads])
        latest = {thread_id: saved for (thread_id, _), saved in heads.items()}
        unreadable = []
        for id in self.threads.keys() - latest.keys():
            try:
                if saved := (yield from io.get(self._inner, head_config(id))):
                    latest[id] = saved
            except Exception as error:
                unreadable.append(_note_unreadable(id, error))
        # Listed after the latest checkpoints were read, so that nothing before those is missed.
        wanted = yield from self._earlier_checkpoints(latest)
        earlier = yield from self._read_in_bulk(
            [(id, checkpoint_id) for id, ids in wanted.items() for checkpoint_id in ids]
        )
        for id, head in latest.items():
            try:
                yield from self._work_out(self.threads[id], head, wanted[id], earlier)
            except Exception as error:
                unreadable.append(_note_unreadable(id, error))
        for id in unreadable:
            del self.threads[id]
        for id in self.threads.keys() - latest.keys():
            self.threads[id].was_deleted = True
        return not unreadable

    def commit(self) -> io.Op[bool]:
        """Returns False if another reader has committed since `read_log`, or is doing so now."""
        threads = list(self.threads.values())
        if not threads:
            return True
        # The sort is stable, and each thread's events are already in the order of their times.
        events = sorted((row for t in threads for row in t.event_rows), key=lambda row: row[0])
        new = NewRows(
            log_ids=[id for thread in threads for id in thread.log_ids],
            thread_ids=list(self.threads),
            deleted_thread_ids=[thread.id for thread in threads if thread.was_deleted],
            threads=[row for thread in threads for row in thread.thread_rows],
            questions=[row for thread in threads for row in thread.question_rows],
            events=events,
        )
        return (yield from self._index.commit(self._began_at, new))

    # Reading

    def _read_what_is_known(self) -> io.Op[None]:
        log = yield from self._index.log_of(self.threads)
        for thread_id, id, checkpoint_id, is_deleted in log:
            thread = self.threads[thread_id]
            thread.log_ids.append(id)
            thread.was_deleted = thread.was_deleted or bool(is_deleted)
            if checkpoint_id:
                thread.changed_checkpoints.add(checkpoint_id)
        # A thread that was deleted and then started again begins afresh.
        for thread_id, *row in (yield from self._index.questions_of(self.threads)):
            if not self.threads[thread_id].was_deleted:
                self.threads[thread_id].known.append(tuple(row))
        for thread_id, identity in (yield from self._index.event_identities_of(self.threads)):
            if not self.threads[thread_id].was_deleted:
                self.threads[thread_id].recorded.add(identity)

    def _earlier_checkpoints(
        self, latest: dict[str, CheckpointTuple]
    ) -> io.Op[defaultdict[str, list[str]]]:
        """By thread: the ids of the checkpoints before the latest that may have news, in order."""
        since = {}
        for id, head in latest.items():
            thread = self.threads[id]
            ids = [*thread.changed_checkpoints, *(row[2] for row in thread.known)]
            if ids and min(ids) < head.checkpoint["id"]:
                since[id] = min(ids)
        found: defaultdict[str, list[str]] = defaultdict(list)
        if not since:
            return found
        database = self._index.database
        rows = yield from checkpoints_of_note(database, since, min(since.values()), CANCELLED)
        for id, checkpoint_id in sorted(rows):
            if since[id] <= checkpoint_id < latest[id].checkpoint["id"]:
                found[id].append(checkpoint_id)
        return found

    def _read_in_bulk(
        self, keys: Sequence[CheckpointKey]
    ) -> io.Op[dict[CheckpointKey, CheckpointTuple]]:
        loaded = yield from read_in_bulk(self._inner, keys)
        return {(s.config[CONF]["thread_id"], s.checkpoint["id"]): s for s in loaded}

    # Working out the new rows

    def _work_out(
        self,
        thread: _Thread,
        head: CheckpointTuple,
        earlier_ids: Sequence[str],
        loaded: dict[CheckpointKey, CheckpointTuple],
    ) -> io.Op[None]:
        checkpoints = []
        for id in earlier_ids:
            saved = loaded.get((thread.id, id))
            if saved := saved or (yield from io.get(self._inner, config_at(head.config, id))):
                checkpoints.append(saved)
        state = thread_status(head).state
        if state != "done":
            thread.thread_rows = [(thread.id, head.checkpoint["id"], state)]
        if not (checkpoints or head.pending_writes or thread.known):
            return  # the usual finished thread
        changes = ThreadChanges(
            [*checkpoints, head],
            (yield from read_questions(self._inner, head)),
            dict(map(self._load_question, thread.known)),
            thread.recorded,
            feed_began=parse_time(self._index.created_at),
        )
        questions = changes.questions().items()
        thread.question_rows = [(thread.id, *self._dump_question(*each)) for each in questions]
        thread.event_rows = list(map(self._dump_event, changes.events()))

    def _load_question(self, row: Row) -> tuple[str, IndexedQuestion]:
        key, id, checkpoint_id, asked_at, is_listed, version, type, blob = row
        stored = self._index.load(type, blob)
        return key, IndexedQuestion(
            id,
            stored["question"],
            stored["metadata"],
            parse_time(asked_at),
            checkpoint_id,
            bool(is_listed),
            version,
        )

    def _dump_question(self, key: str, question: IndexedQuestion) -> Row:
        return (
            key,
            question.id,
            question.checkpoint_id,
            sortable(question.asked_at),
            int(question.is_listed),
            question.version,
            *self._index.dump({"question": question.value, "metadata": question.metadata}),
        )

    def _dump_event(self, new: NewEvent) -> Row:
        event = new.event
        stored = {
            "question": event.question,
            "answer": event.answer,
            "by": event.by,
            "metadata": event.metadata,
        }
        row = (sortable(event.at), event.thread_id, new.identity, event.kind, event.question_id)
        return *row, *self._index.dump(stored)


def _note_unreadable(thread_id: str, error: Exception) -> str:
    if is_database_error(error):
        raise error
    logger.warning("The index is behind for thread %r: %s", thread_id, type(error).__name__)
    return thread_id
