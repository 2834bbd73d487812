"""Building and storing the one checkpoint that an edit or a cancel makes, or its new metadata."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)

from .. import _names as lg
from .. import _ops as ops
from .._format.marks import configurable_mark, kept_metadata, own_keys
from .._format.pending_writes import PendingWrites, abandoned_by_leaving
from .._format.records import Write, dump_record
from .._format.step import parent_id_of, schedules_tasks
from .._langgraph.opaque import with_opaque_objects
from .._locks.base import Lock
from .._sql.grouping import Call
from .._store.reads import config_at, read_existing
from .._store.store import Store
from .carry import TaskWrites

_CONFIG_KEYS = ("thread_id", "checkpoint_ns", "checkpoint_id")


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


def store_checkpoint(
    store: Store,
    lock: Lock,
    old: CheckpointTuple,
    parent: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    batches: Collection[TaskWrites],
) -> ops.Op[CheckpointTuple]:
    """Store a checkpoint that follows `old`, with its pending writes. Returns it without those.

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
    where = config_at(parent, checkpoint["id"])
    metadata = cast(CheckpointMetadata, {**kept, **metadata})
    put = (parent, checkpoint, metadata, new_versions)
    if store.stores_metadata:
        metadata = get_checkpoint_metadata(parent, metadata)
    if store.writing(is_async=(yield from ops.is_async())).groups:
        calls = [Call(store.saver.put_writes, (where, *batch)) for batch in batches]
        yield from lock.confirm()
        yield from store.put_together([*calls, Call(store.saver.put, put, is_checkpoint=True)])
        keys = {key: where[lg.CONF][key] for key in _CONFIG_KEYS}
        return CheckpointTuple({lg.CONF: keys}, checkpoint, metadata, parent, [])

    for batch in batches:
        yield from store.put_writes(where, *batch)
    yield from lock.confirm()
    config = yield from store.put(*put)
    may_hide_writes = batches and not store.keeps_first_write
    if may_hide_writes and not (yield from read_existing(store, config)).pending_writes:
        # The sync Redis saver hides writes that arrived before their checkpoint.
        for batch in batches:
            yield from store.put_writes(config, *batch)
    return CheckpointTuple(config, checkpoint, metadata, parent, [])


def replace_metadata(store: Store, config: RunnableConfig, own: Mapping[str, Any]) -> ops.Op[None]:
    """Store the config's checkpoint again, with `own` in place of the app's metadata."""
    saved = yield from read_existing(with_opaque_objects(store), config)
    old = own_keys(saved.metadata)
    metadata: Any = {key: value for key, value in saved.metadata.items() if key not in old}
    keys = {key: value for key, value in config[lg.CONF].items() if key != "run_id"}
    parent = config_at({"configurable": keys}, parent_id_of(saved))
    yield from store.put(parent, saved.checkpoint, metadata | own, {})
