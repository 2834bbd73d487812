"""Takes over one call of `update_state`, from inside the call's first read.

`update_state` has no loop to hook, and nothing tells a saver when the call fails. A lock taken at
its read could therefore never be released. So the whole edit is done within that read, in 3 moves:

1. `dry_run` lets LangGraph work out the new state, on a copy of the saver that stores nothing.
2. The caller stores the result, or raises.
3. `finish_with` turns the rest of the original call into LangGraph's `__copy__` operation. That
   makes exactly one `put`, which the saver recognises (`finished_edit`) and skips.
"""

from __future__ import annotations

import contextvars
import copy
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command, StateUpdate

from .. import _names as lg
from .. import _ops as ops
from .._format.marks import id_after
from .._format.records import Write
from .._store.store import Store
from . import graphs

Graph = Pregel[Any, Any, Any, Any]

_is_our_own_call = contextvars.ContextVar("is_our_own_call", default=False)
_EDIT_NODE = "__edit__"


class DryRun(NamedTuple):
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    writes: dict[str, Any]
    """The update, by channel."""


class UpdateStateCall:
    def __init__(self, frame: FrameType) -> None:
        self._graph: Graph = frame.f_locals["self"]
        self._updates: list[StateUpdate] = frame.f_locals["updates"]
        self._config = self.where_stored(frame.f_locals["input_config"])
        self.channels = self._graph.channels
        self.nodes = self._graph.nodes
        self.schema = graphs.state_keys(self._graph)

    @property
    def is_plain(self) -> bool:
        """Whether this is a user's call with a single update and no `as_node`."""
        return (
            not _is_our_own_call.get() and len(self._updates) == 1 and self._updates[0][1] is None
        )

    @property
    def can_dry_run(self) -> bool:
        """A dry run borrows the state writer of a `StateGraph` node."""
        return START in self.nodes and len(self.nodes) > 1

    def check_can_intercept(self) -> None:
        if not isinstance(self._updates, list):  # `finish_with` has to change it
            raise TypeError(
                "On a paused or cancelled thread, give bulk_update_state each superstep as a list."
            )

    def where_stored(self, config: RunnableConfig) -> RunnableConfig:
        """A subgraph with `checkpointer=True` stores under its namespace without the task ids.

        Old releases forget that in `update_state`, and edit a namespace that no run reads.
        """
        if self._graph.checkpointer is not True:
            return config
        ns = lg.without_task_ids(config[lg.CONF].get("checkpoint_ns", ""))
        return {**config, "configurable": {**config[lg.CONF], "checkpoint_ns": ns}}

    def dry_run(
        self, store: Store, saved: CheckpointTuple, writes: Sequence[Write] | None = None
    ) -> ops.Op[DryRun]:
        """The state after the call's values, or after `writes`, with no edge followed."""
        values: Any = self._updates[0][0] if writes is None else Command(update=list(writes))
        return self._dry_run(self._graph_with_edit_node(), store, saved, values, _EDIT_NODE)

    def has_router(self, node: str) -> bool:
        return bool(getattr(getattr(self._graph, "builder", None), "branches", {}).get(node))

    def dry_run_as(
        self, node: str, store: Store, saved: CheckpointTuple, values: Mapping[str, Any]
    ) -> ops.Op[DryRun]:
        """The state after `node` has written `values`, with its edges followed."""
        return self._dry_run(self._graph, store, saved, dict(values) or None, node)

    def _dry_run(
        self, graph: Graph, store: Store, saved: CheckpointTuple, values: Any, as_node: str
    ) -> ops.Op[DryRun]:
        # The step's pending writes are carried over separately. Early releases would apply them.
        metadata: Any = {**saved.metadata, **graphs.metadata_forcing_snapshots(self.channels)}
        recorder = _Recorder(store.saver, saved._replace(metadata=metadata, pending_writes=[]))
        keys = {**self._config[lg.CONF], lg.CONFIG_KEY_CHECKPOINTER: recorder.saver}
        config: RunnableConfig = {**self._config, "configurable": keys}
        yield from _bulk_update_state(graph, config, StateUpdate(values, as_node))
        checkpoint, new_metadata = recorder.checkpoints[0]
        checkpoint["id"] = id_after(saved.checkpoint["id"], checkpoint["id"])
        return DryRun(checkpoint, new_metadata, recorder.writes)

    def finish_with(self, stored: CheckpointTuple) -> CheckpointTuple:
        """What the call's read must return, so that the call returns the config of `stored`."""
        updates = self._updates
        original = updates[0]
        updates[0] = StateUpdate(None, "__copy__")

        def finish() -> RunnableConfig:
            updates[0] = original  # the list may be the user's own
            return stored.config

        # `__copy__` passes the parent's config to `put`, which is how `finish` gets there.
        return stored._replace(parent_config={"configurable": {lg.CONFIG_KEY_EDIT: finish}})

    def _graph_with_edit_node(self) -> Graph:
        """A copy of the graph with one more node, which writes to the state and has no edges."""
        any_node = next(node for name, node in self.nodes.items() if name != START)
        edit_node = any_node.copy({"triggers": [], "writers": any_node.writers[:1]})
        graph = copy.copy(self._graph)
        graph.nodes = {**self.nodes, _EDIT_NODE: edit_node}
        return graph


def finished_edit(config: RunnableConfig) -> RunnableConfig | None:
    """If this `put` ends an edit that is stored already: the config that `put` is to return."""
    finish: Callable[[], RunnableConfig] | None = config[lg.CONF].get(lg.CONFIG_KEY_EDIT)
    return finish() if finish else None


class _Recorder:
    """Provides a copy of a saver that reads `head` as the latest checkpoint, and stores nothing."""

    def __init__(self, inner: ops.Saver, head: CheckpointTuple) -> None:
        self.checkpoints: list[tuple[Checkpoint, CheckpointMetadata]] = []
        self.writes: dict[str, Any] = {}
        self._inner = inner
        self._head = head
        self.saver = copy.copy(inner)  # LangGraph needs the inner saver's other methods
        for name in ("get_tuple", "aget_tuple", "put", "aput", "put_writes", "aput_writes"):
            vars(self.saver)[name] = getattr(self, name)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._head if self._names_head(config) else self._inner.get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._head if self._names_head(config) else await self._inner.aget_tuple(config)

    def put(self, config: RunnableConfig, *args: Any) -> RunnableConfig:
        checkpoint, metadata = args[:2]
        self.checkpoints.append((checkpoint, metadata))
        return config

    async def aput(self, config: RunnableConfig, *args: Any) -> RunnableConfig:
        return self.put(config, *args)

    def put_writes(self, config: object, writes: Sequence[Write], *_: object, **__: object) -> None:
        self.writes.update(writes)

    async def aput_writes(self, *args: Any, **kwargs: object) -> None:
        self.put_writes(*args)

    def _names_head(self, config: RunnableConfig) -> bool:
        return config[lg.CONF].get("checkpoint_id") in (None, self._head.checkpoint["id"])


def _bulk_update_state(
    graph: Graph, config: RunnableConfig, update: StateUpdate
) -> ops.Op[RunnableConfig]:
    token = _is_our_own_call.set(True)
    try:
        sync_method = graph.bulk_update_state
        return (yield from ops.call(sync_method, graph.abulk_update_state, config, [[update]]))
    finally:
        _is_our_own_call.reset(token)
