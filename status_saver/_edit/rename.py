"""`rename_node`: a copy of a thread's latest step, in which a node has its new name.

The step's questions keep their ids, and so their idempotency keys. The copy is a sibling of the old
checkpoint, not its child, because a `DeltaChannel` would count the writes of both.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.base.id import uuid6
from langgraph.types import Send

from .. import _names as lg
from .. import _ops as ops
from .._errors import error_for
from .._format.marks import id_after
from .._format.records import Write
from .._format.status import ThreadStatus, thread_status
from .._format.step import NodeFacts, Step, parent_id_of
from .._locks.base import Lock
from .._resume.messages import CANNOT_RENAME
from .._store.reads import config_at, read_existing, read_subgraphs
from .._store.store import Store
from .carry import TaskWrites, can_carry, carry
from .checkpoints import state_updates, store_checkpoint


class Renaming(NamedTuple):
    old: str
    new: str

    def node(self, name: str) -> str:
        return self.new if name == self.old else name

    def channel(self, name: str) -> str:
        """`branch:to:NODE` triggers a node, and `join:A+B:NODE` waits for others."""
        if name.startswith(lg.BRANCH_PREFIX):
            return lg.BRANCH_PREFIX + self.node(name.removeprefix(lg.BRANCH_PREFIX))
        if not name.startswith(lg.JOIN_PREFIX):
            return name
        sources, _, target = name.removeprefix(lg.JOIN_PREFIX).rpartition(":")
        return f"{lg.JOIN_PREFIX}{'+'.join(map(self.node, sources.split('+')))}:{self.node(target)}"

    def write(self, channel: str, value: Any) -> Write:
        holds_names = channel == lg.TASKS or channel.startswith(lg.JOIN_PREFIX)
        return self.channel(channel), self._names_in(value) if holds_names else value

    def checkpoint(self, old: Checkpoint, next_version: Callable[[Any], Any]) -> Checkpoint:
        values = dict(self.write(*item) for item in old["channel_values"].items())
        versions = self._versions(old["channel_versions"])
        if any(send.node == self.old for send in old["channel_values"].get(lg.TASKS, ())):
            versions[lg.TASKS] = next_version(max(versions.values()))
        seen = {self.node(node): self._versions(of) for node, of in old["versions_seen"].items()}
        return {
            **old,
            "channel_values": values,
            "channel_versions": versions,
            "versions_seen": seen,
        }

    def _versions(self, versions: Mapping[str, Any]) -> dict[str, Any]:
        return {self.channel(channel): version for channel, version in versions.items()}

    def _names_in(self, value: Any) -> Any:
        if isinstance(value, Send):
            send = copy.copy(value)
            send.node = self.node(send.node)
            return send
        if isinstance(value, list | tuple | set):
            return type(value)(map(self._names_in, value))
        return self.node(value) if isinstance(value, str) else value


def rename_node(
    store: Store,
    config: RunnableConfig,
    nodes: Mapping[str, NodeFacts],
    renaming: Renaming,
    lock: Lock,
) -> ops.Op[ThreadStatus]:
    """`nodes` are those of the deployed graph. The caller holds the thread's `lock`."""
    saved = yield from read_existing(store, config)
    status = thread_status(saved)
    old = saved.checkpoint
    checkpoint = renaming.checkpoint(old, store.next_version)
    paused = Step(saved).in_graph(nodes)
    is_next = any(task.name == renaming.old for task in paused.tasks.values())
    channels = [*old["channel_values"], *(write[1] for write in saved.pending_writes or ())]
    if status.state == "done" or not (is_next or any(c != renaming.channel(c) for c in channels)):
        return status
    if not can_carry(paused) or (yield from read_subgraphs(store, config, paused)):
        ids = [question.id for question in status.interrupts]
        raise error_for(status.thread_id, *CANNOT_RENAME, ids)

    step_number = paused.number
    checkpoint["id"] = id_after(old["id"], str(uuid6(clock_seq=step_number)))
    checkpoint["ts"] = ops.now()
    checkpoint["updated_channels"] = None
    new_tasks = paused.tasks_at(checkpoint["id"], step_number, renaming.node)
    batches = [
        TaskWrites([renaming.write(*write) for write in writes], task_id, path)
        for writes, task_id, path in carry(paused, new_tasks, state_updates(paused))
    ]
    metadata: CheckpointMetadata = saved.metadata
    parent = config_at(config, parent_id_of(saved))
    yield from store_checkpoint(store, lock, saved, parent, checkpoint, metadata, batches)
    return thread_status((yield from read_existing(store, config_at(config, checkpoint["id"]))))
