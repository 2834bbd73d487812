"""What `prune` keeps of the checkpoints that it deletes. This is a stored format.

The rules and the audit trail look back through a thread's checkpoints, but never at their state. So
a checkpoint that matters to them is kept as a *stub*: its id, its channel versions, which tasks it
scheduled, and their questions and answers. Each stub is a pending write of one checkpoint, in a
namespace of our own. A saver's `list` therefore shows the archive, and `delete_thread` erases it.

    before   input <- asks "Pay 10?" <- pay <- ship <- input <- chat <- latest
    stubs    input    asks "Pay 10?"    pay
    after                                                     (gone) <- latest

The latest checkpoint still names its parent. A walk that finds a parent gone continues with the
newest stub that is no newer than that parent.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, PendingWrite
from langgraph.constants import START
from langgraph.types import Send

from .._names import CONF, CONTROL, JOIN_PREFIX, NULL_TASK_ID, RESUME, TASKS, as_uuid
from .claims import empty_checkpoint
from .marks import CANCELLED
from .records import MARK, LaterFormatError, Write, is_claim, is_record, short_hash
from .repairs import repaired
from .step import parent_id_of, schedules_tasks, top_level_config

ARCHIVE_NS = MARK
_ARCHIVE_ID = "00000000-0000-6000-8000-000000000000"  # older than any other
_STUB = f"{MARK}:stub"  # the key of the format version
_FORMAT_VERSION = 1


class Archive:
    def __init__(self, saved: CheckpointTuple | None) -> None:
        """`saved` is what `archive_config` leads to."""
        self.stubs: list[CheckpointTuple] = []
        self._ancestors: dict[str, CheckpointTuple] = {}
        for _, channel, stored in (saved.pending_writes or ()) if saved else ():
            assert saved is not None
            if channel != RESUME:  # a copy through 0.4.0 added such writes
                continue
            stub = _load_stub(stored, saved.config[CONF]["thread_id"])
            self.stubs.append(stub)
            if stored["is_ancestor"]:
                self._ancestors[stub.checkpoint["id"]] = stub
        self._ancestor_ids = sorted(self._ancestors)

    def in_place_of(self, checkpoint_id: str) -> CheckpointTuple | None:
        count = bisect.bisect_right(self._ancestor_ids, checkpoint_id)
        return self._ancestors[self._ancestor_ids[count - 1]] if count else None


def archive_config(thread: RunnableConfig) -> RunnableConfig:
    return {CONF: {**thread[CONF], "checkpoint_ns": ARCHIVE_NS, "checkpoint_id": _ARCHIVE_ID}}


def archive_checkpoint() -> Checkpoint:
    return empty_checkpoint(_ARCHIVE_ID)


def dump_stub(saved: CheckpointTuple, *, is_ancestor: bool) -> tuple[list[Write], str]:
    """The `writes` and `task_id` arguments of the `put_writes` call that stores a stub.

    Args:
        saved: Its writes must have the app's objects as they are stored.
        is_ancestor: False on another branch than the latest checkpoint's, where only the audit
            trail looks.
    """
    checkpoint = saved.checkpoint
    values = checkpoint["channel_values"]
    stored = {
        _STUB: _FORMAT_VERSION,
        "id": checkpoint["id"],
        "ts": checkpoint["ts"],
        "parent": parent_id_of(saved),
        "is_ancestor": is_ancestor,
        "metadata": {k: v for k, v in saved.metadata.items() if k in ("source", "step", CANCELLED)},
        "channel_versions": checkpoint["channel_versions"],
        "versions_seen": dict(checkpoint["versions_seen"]),
        "triggers": {k: _dump_trigger(k, v) for k, v in values.items() if schedules_tasks(k)},
        "writes": list(_without_state(saved.pending_writes or ())),
    }
    # A saver replaces a RESUME write, so a prune that runs again brings its stubs up to date.
    return [(RESUME, stored)], as_uuid(short_hash(checkpoint["id"]))


def _dump_trigger(channel: str, value: Any) -> Any:
    if channel == START:
        return None
    if channel == TASKS:
        return [getattr(send, "node", None) for send in value]
    if channel.startswith(JOIN_PREFIX):  # a set of nodes, and with `defer` also a flag
        return sorted(value) if isinstance(value, set) else [_as_list(item) for item in value]
    return value


def _as_list(value: object) -> object:
    return sorted(value) if isinstance(value, set) else value


def _without_state(writes: Iterable[PendingWrite]) -> Iterator[PendingWrite]:
    """Of a task's output, only the fact that there was output."""
    for task, channel, value in writes:
        if is_claim(channel, value) or (is_record(channel, value) and "tools" in value):
            continue
        is_goto = task == NULL_TASK_ID and schedules_tasks(channel)
        yield str(task), channel, value if channel in CONTROL or is_goto else None


def _load_stub(stored: Mapping[str, Any], thread_id: str) -> CheckpointTuple:
    if stored[_STUB] != _FORMAT_VERSION:
        raise LaterFormatError(stored[_STUB])
    triggers = dict(stored["triggers"])
    if TASKS in triggers:
        triggers[TASKS] = [node and Send(node, None) for node in triggers[TASKS]]
    checkpoint: Checkpoint = {
        **archive_checkpoint(),
        "id": stored["id"],
        "ts": stored["ts"],
        "channel_values": triggers,
        "channel_versions": stored["channel_versions"],
        "versions_seen": stored["versions_seen"],
    }
    config = top_level_config(thread_id, stored["id"])
    parent = top_level_config(thread_id, stored["parent"]) if stored["parent"] else None
    writes = [(task, channel, value) for task, channel, value in stored["writes"]]
    return repaired(CheckpointTuple(config, checkpoint, stored["metadata"], parent, writes))
