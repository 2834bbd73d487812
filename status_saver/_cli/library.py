"""What the command needs of the library beyond its public API: progress, dry runs and sizes."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .. import StatusSaver
from .. import _ops as ops
from .._format.marks import has_metadata
from .._format.status import Position, QuestionPosition
from .._index.catch_up import catch_up
from .._index.retain import read_the_log
from .._index.setup import create_index, database_for_index, up_to_date_index
from .._query.search import time_before
from .._retention.batches import OldThreads, Tally
from .._retention.prune import prune_thread
from .._retention.purge import Purge
from .._retention.removers import remover_for
from .._sql.saver_tables import POSTGRES_TABLE_CHECKS, count_all_threads
from .._store.reads import head_config
from .._store.store import Store

__all__ = ["POSTGRES_TABLE_CHECKS", "Tally", "has_metadata", "time_before"]

Progress = Callable[[int], None]
position_of_thread = Position.of
position_of_question = QuestionPosition.of


class ReadingSaver(StatusSaver):
    """Never brings the index up to date, because a listing must write nothing."""

    _catches_up = False


def count_threads(inner: ops.Saver) -> int:
    return ops.run(count_all_threads(database_for_index(Store(inner))))


def make_index(inner: ops.Saver, on_progress: Progress) -> None:
    ops.run(create_index(Store(inner), on_progress))


def read_feed(inner: ops.Saver) -> tuple[bool, bool]:
    """Whether the index has caught up, and whether this connection may write to it."""
    index = ops.run(up_to_date_index(Store(inner)))
    return ops.run(catch_up(index, is_patient=True)), index.location.can_write


def prune(
    inner: ops.Saver,
    older_than: timedelta,
    filter: dict[str, Any],
    tally: Tally,
    on_progress: Progress,
) -> int:
    """Like `purge`, it returns how many threads were left because of their answers."""
    store = StatusSaver(inner)._store
    old = OldThreads(store, older_than, filter, on_progress)
    remover = remover_for(store, {})

    def prune_batch(batch: list[Position]) -> ops.Op[None]:
        for listed in batch:
            try:
                latest = yield from store.get(head_config(listed.thread_id))
                if latest and old.still_matches(listed, latest):
                    yield from prune_thread(store, remover, listed.thread_id, tally)
            except Exception as error:
                yield from tally.skip_unreadable(store, listed.thread_id, error)

    if not tally.is_dry_run:
        ops.run(read_the_log(store))
    ops.run(old.for_each_batch(prune_batch))
    if not tally.is_dry_run:
        ops.run(read_the_log(store))
    return 0


def purge(
    inner: ops.Saver,
    older_than: timedelta,
    filter: dict[str, Any],
    tally: Tally,
    on_progress: Progress,
    *,
    keep_events: bool,
) -> int:
    store = StatusSaver(inner)._store
    job = Purge(store, OldThreads(store, older_than, filter, on_progress), tally, keep_events)
    ops.run(job.delete_what_may_go())
    return job.left_for_answers
