"""Reading many threads at once. On Postgres that takes one query instead of one for each."""

from __future__ import annotations

from collections.abc import Sequence

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._habits import repaired
from .._sql.database import Database
from .._sql.dialects import POSTGRES
from .._sql.saver_tables import latest_checkpoints

_CURRENT_FORMAT = 4  # the saver migrates older checkpoints as it reads them, with another query


def can_read_in_bulk(inner: io.Saver) -> bool:
    database = Database.of(inner)
    return bool(database and database.dialect is POSTGRES and database.has_standard_reads)


def read_in_bulk(inner: io.Saver, thread_ids: Sequence[str]) -> io.Op[list[CheckpointTuple]]:
    """Those threads' latest checkpoints that one query can load. Ask the saver for any others."""
    database = Database.of(inner)
    if database is None or len(thread_ids) < 2 or not can_read_in_bulk(inner):
        return []
    from langgraph.checkpoint.postgres import PostgresSaver

    loaded = []
    for row in (yield from latest_checkpoints(database, thread_ids)):
        if row["checkpoint"]["v"] < _CURRENT_FORMAT:
            continue
        try:
            loaded.append(repaired(PostgresSaver._load_checkpoint_tuple(database.saver, row)))
        except Exception:
            # If the thread's data is to blame, the saver's own read raises too, and the caller will
            # meet that error. If not, the private name has changed, and that must not go unseen.
            if (yield from _can_be_read(inner, row["thread_id"])):
                raise
    return loaded


def _can_be_read(inner: io.Saver, thread_id: str) -> io.Op[bool]:
    try:
        yield from io.get(inner, {"configurable": {"thread_id": thread_id}})
    except Exception:
        return False
    return True
