"""Reading many checkpoints at once. On Postgres that takes one query instead of one for each."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._habits import repaired
from .._sql.database import Database
from .._sql.dialects import POSTGRES
from .._sql.saver_tables import whole_checkpoints

CheckpointKey = tuple[str, str | None]
"""A thread id, and the id of a top-level checkpoint, or None for the thread's latest."""

_CURRENT_FORMAT = 4  # the saver migrates older checkpoints as it reads them, with another query


def can_read_in_bulk(inner: io.Saver) -> bool:
    database = Database.of(inner)
    return bool(database and database.dialect is POSTGRES and database.has_standard_reads)


def read_in_bulk(inner: io.Saver, keys: Sequence[CheckpointKey]) -> io.Op[list[CheckpointTuple]]:
    """Those of the checkpoints that one query can load. Ask the saver itself for any others."""
    database = Database.of(inner)
    if database is None or len(keys) < 2 or not can_read_in_bulk(inner):
        return []
    from langgraph.checkpoint.postgres import PostgresSaver

    saver = database.saver
    thread_ids = [thread_id for thread_id, _ in keys]
    rows = yield from whole_checkpoints(database, thread_ids, [id for _, id in keys])
    loaded = []
    for row in rows:
        with contextlib.suppress(Exception):  # the saver's own read raises it, for that thread
            if row["checkpoint"]["v"] >= _CURRENT_FORMAT:
                loaded.append(repaired(PostgresSaver._load_checkpoint_tuple(saver, row)))
    return loaded
