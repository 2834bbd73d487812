"""Building and storing the one checkpoint that an edit or a cancel makes, or its new metadata."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from .. import _io as io
from .. import _names as lg
from .._langgraph.opaque import with_opaque_objects
from .._local_writes import note_write
from .._locks.base import Lock
from .._reads.through_saver import config_at, read_existing
from .._store.metadata import configurable_mark, kept_metadata, own_keys
from .._store.next_tasks import schedules_tasks
from .._store.pending_writes import PendingWrites, abandoned_by_leaving
from .._store.records import Write, dump_record
from .carry import TaskWrites


def with_values(old: Checkpoint, new: Checkpoint, keys: Collection[str]) -> Checkpoint:
    """`new`, but differing from `old` only in the channels `keys`, so the same tasks run next."""
    values = {key: value for key, value in old["channel_values"].items() if key not in keys}
    values |= {key: value for key, value in new["channel_values"].items() if key in keys}
    versions = {key: version for key, version in new["channel_versions"].items() if key in keys}
    return {
        **new,
        "channel_values": values,
        "channel_versions": {**old["channel_versions"], **versions},
        "versions_seen": old["versions_seen"],
        "updated_channels": None,
    }


def state_updates(step: PendingWrites) -> list[Write]:
    """What the `update` of earlier Commands wrote to a step, and its checkpoint still lacks."""
    return [write for write in step.command_writes if is_state_key(write[0])]


def is_state_key(channel: str) -> bool:
    return not (channel in (*lg.CONTROL, lg.NO_WRITES, lg.RETURN) or schedules_tasks(channel))


def store(
    inner: io.Saver,
    lock: Lock,
    old: CheckpointTuple,
    parent: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    batches: Collection[TaskWrites],
) -> io.Op[CheckpointTuple]:
    """Store a checkpoint that follows `old`, with its pending writes, and return it as stored.

    The writes go first. Nobody sees them until the checkpoint exists, so after a crash the thread
    is either as it was before or completely changed.
    """
    old_versions = old.checkpoint["channel_versions"]
    new_versions = {
        key: version
        for key, version in checkpoint["channel_versions"].items()
        if old_versions.get(key) != version
    }
    kept = kept_metadata(old.metadata, parent) | configurable_mark(old.metadata, parent)

    if abandoned := abandoned_by_leaving(old):
        batches = [*batches, TaskWrites(*dump_record(abandoned))]
    for batch in batches:
        yield from io.put_writes(inner, config_at(parent, checkpoint["id"]), *batch)
    yield from lock.confirm()
    config = yield from io.put(inner, parent, checkpoint, {**kept, **metadata}, new_versions)
    note_write(config[lg.CONF]["thread_id"])
    stored = yield from io.get(inner, config)
    if stored and batches and not stored.pending_writes:
        # The sync Redis saver hides writes that arrived before their checkpoint.
        for batch in batches:
            yield from io.put_writes(inner, config, *batch)
        stored = yield from io.get(inner, config)
    return stored or CheckpointTuple(config, checkpoint, metadata, parent, [])


def replace_metadata(
    inner: io.Saver, config: RunnableConfig, own: Mapping[str, Any]
) -> io.Op[None]:
    """Store the config's checkpoint again, with `own` in place of the app's metadata."""
    saved = yield from read_existing(with_opaque_objects(inner), config)
    old = own_keys(saved.metadata)
    metadata: Any = {key: value for key, value in saved.metadata.items() if key not in old}
    parent_id = saved.parent_config[lg.CONF]["checkpoint_id"] if saved.parent_config else None
    keys = {key: value for key, value in config[lg.CONF].items() if key != "run_id"}
    parent = config_at({"configurable": keys}, parent_id)
    yield from io.put(inner, parent, saved.checkpoint, metadata | own, {})
    note_write(config[lg.CONF]["thread_id"])
