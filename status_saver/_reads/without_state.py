"""Reading a long thread's questions and answers without its state, on SQLite and Postgres.

The saver's own methods load each checkpoint whole. A chat's state grows with every turn, so going
through its history that way takes time in the square of its length.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .. import _io as io
from .._habits import repaired_write
from .._names import CONF
from .._sql import saver_tables
from .._sql.database import Database


def read_special_writes(
    database: Database, thread_id: str, channels: Collection[str], ids: Collection[str] = ()
) -> io.Op[dict[str, list[PendingWrite]]]:
    """A thread's top-level writes to channels such as RESUME, by checkpoint id.

    With `ids`, writes that plainly contain none of those question ids may be left out.
    """
    serde = database.saver.serde
    # LangGraph's own serializer stores an id as it is. Others may encrypt or compress.
    sought = [id.encode() for id in ids] if serde.__class__ is JsonPlusSerializer else []
    rows = yield from saver_tables.special_writes(database, thread_id, channels)
    found = defaultdict(list)
    for checkpoint_id, task, channel, type, blob in rows:
        if not sought or type != "msgpack" or any(id in blob for id in sought):
            write = (task, channel, serde.loads_typed((type, blob)))
            found[checkpoint_id].append(repaired_write(write))
    return found


def read_links(database: Database, thread_id: str, after: str) -> io.Op[dict[str, CheckpointTuple]]:
    """The top-level checkpoints after an id, each with only its id, its parent and its metadata."""

    def config(checkpoint_id: str) -> RunnableConfig:
        return {CONF: {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}

    links = {}
    for id, parent_id, metadata in (
        yield from saver_tables.links_after(database, thread_id, after)
    ):
        parent = config(parent_id) if parent_id else None
        links[id] = CheckpointTuple(config(id), cast(Checkpoint, {"id": id}), metadata, parent, [])
    return links
