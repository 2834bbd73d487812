"""Reading a long thread's questions and answers without its state, on SQLite and Postgres.

The saver's own methods load each checkpoint whole. A chat's state grows with every turn, so going
through its history that way takes time in the square of its length.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointTuple, PendingWrite
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from . import _io as io
from ._habits import repaired_write
from ._names import CONF
from ._sql import Database

_WRITES = """
    SELECT checkpoint_id, task_id, channel, type, {value} FROM {table} w
    WHERE thread_id = {param} AND checkpoint_ns = '' AND idx IN ({indexes}) AND (
        SELECT 1 FROM checkpoints c WHERE c.thread_id = w.thread_id AND c.checkpoint_ns = ''
        AND c.checkpoint_id = w.checkpoint_id
    ) IS NOT NULL
"""
_LINKS = """
    SELECT checkpoint_id, parent_checkpoint_id, metadata FROM checkpoints
    WHERE thread_id = {param} AND checkpoint_ns = '' AND checkpoint_id > {param}
"""
_EXISTS = "SELECT 1 FROM checkpoints WHERE thread_id = {param} LIMIT 1"


def read_special_writes(
    database: Database, thread_id: str, channels: Collection[str], ids: Collection[str] = ()
) -> io.Op[dict[str, list[PendingWrite]]]:
    """A thread's top-level writes to channels such as RESUME, by checkpoint id.

    With `ids`, writes that plainly contain none of those question ids may be left out.
    """
    is_sqlite = database.kind == "sqlite"
    sql = _WRITES.format(
        value="value" if is_sqlite else "blob",
        table="writes" if is_sqlite else "checkpoint_writes",
        param=database.param,
        indexes=", ".join(str(WRITES_IDX_MAP[channel]) for channel in channels),
    )
    serde = database.saver.serde
    # LangGraph's own serializer stores an id as it is. Others may encrypt or compress.
    sought = [id.encode() for id in ids] if serde.__class__ is JsonPlusSerializer else []
    found = defaultdict(list)
    for checkpoint_id, task, channel, type, blob in (yield from database.rows((sql, [thread_id]))):
        if not sought or type != "msgpack" or any(id in blob for id in sought):
            write = (task, channel, serde.loads_typed((type, blob)))
            found[checkpoint_id].append(repaired_write(write))
    return found


def read_links(database: Database, thread_id: str, after: str) -> io.Op[dict[str, CheckpointTuple]]:
    """The top-level checkpoints after an id, each with only its id, its parent and its metadata."""

    def config(checkpoint_id: str) -> RunnableConfig:
        return {CONF: {"thread_id": thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint_id}}

    rows = yield from database.rows((_LINKS.format(param=database.param), [thread_id, after]))
    links = {}
    for id, parent_id, stored in rows:
        metadata: Any = json.loads(stored or "{}") if database.kind == "sqlite" else stored
        parent = config(parent_id) if parent_id else None
        links[id] = CheckpointTuple(config(id), cast(Checkpoint, {"id": id}), metadata, parent, [])
    return links


def thread_exists(database: Database, thread_id: str) -> io.Op[bool]:
    return bool((yield from database.rows((_EXISTS.format(param=database.param), [thread_id]))))
