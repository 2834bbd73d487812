"""Reading many checkpoints at once. On Postgres that takes one query instead of one for each."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from langgraph.checkpoint.base import CheckpointTuple

from . import _io as io
from ._habits import repaired
from ._sql import Database

CheckpointKey = tuple[str, str | None]
"""A thread id, and the id of a top-level checkpoint, or None for the thread's latest."""

_WHERE = """
    JOIN unnest(%s::text[], %s::text[]) AS wanted(wanted_thread, wanted_id)
    ON thread_id = wanted_thread AND checkpoint_ns = '' AND checkpoint_id = coalesce(wanted_id, (
        SELECT max(c.checkpoint_id) FROM checkpoints c
        WHERE c.thread_id = wanted_thread AND c.checkpoint_ns = ''
    ))
"""
_CURRENT_FORMAT = 4  # the saver migrates older checkpoints as it reads them, with another query


def can_read_in_bulk(inner: io.Saver) -> bool:
    database = Database.of(inner)
    return bool(database and database.kind == "postgres" and database.has_standard_reads)


def read_in_bulk(inner: io.Saver, keys: Sequence[CheckpointKey]) -> io.Op[list[CheckpointTuple]]:
    """Those of the checkpoints that one query can load. Ask the saver itself for any others."""
    database = Database.of(inner)
    if database is None or len(keys) < 2 or not can_read_in_bulk(inner):
        return []
    from langgraph.checkpoint.postgres import PostgresSaver

    saver = database.saver
    thread_ids, checkpoint_ids = map(list, zip(*keys, strict=True))
    rows = yield from database.named_rows((saver.SELECT_SQL + _WHERE, [thread_ids, checkpoint_ids]))
    loaded = []
    for row in rows:
        with contextlib.suppress(Exception):  # the saver's own read raises it, for that thread
            if row["checkpoint"]["v"] >= _CURRENT_FORMAT:
                loaded.append(repaired(PostgresSaver._load_checkpoint_tuple(saver, row)))
    return loaded
