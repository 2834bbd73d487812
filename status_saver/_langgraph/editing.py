"""One call of `update_state`, caught at its read.

It has no loop, and nothing tells a saver when it fails. So all its work is done within that read,
and the rest of the call is turned into LangGraph's `__copy__`, whose one write we pass over.
"""

from __future__ import annotations

import contextvars
import copy
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command, StateUpdate

from .. import _io as io
from .._core.checkpoint_ids import id_after
from . import graphs
from . import names as lg

_is_ours = contextvars.ContextVar("is_ours", default=False)
_NODE = "__edit__"


class Applied(NamedTuple):
    checkpoint: Checkpoint
    metadata: CheckpointMetadata
    writes: dict[str, Any]


class EditCall:
    def __init__(self, frame: FrameType) -> None:
        self._graph: Pregel[Any, Any, Any, Any] = frame.f_locals["self"]
        self._updates: list[StateUpdate] = frame.f_locals["updates"]
        self._config = self.where_stored(frame.f_locals["input_config"])
        self.channels, self.nodes = self._graph.channels, self._graph.nodes

    @property
    def is_plain(self) -> bool:
        """Whether it is a user's, with no `as_node`."""
        return not _is_ours.get() and len(self._updates) == 1 and self._updates[0][1] is None

    def check_can_intercept(self) -> None:
        if not isinstance(self._updates, list):
            raise TypeError(
                "With protect_pauses, or on a cancelled thread, give bulk_update_state each "
                "superstep as a list."
            )

    @property
    def can_apply(self) -> bool:
        return START in self.nodes and len(self.nodes) > 1

    def where_stored(self, config: RunnableConfig) -> RunnableConfig:
        """A subgraph with `checkpointer=True` stores under its namespace without the task ids.

        Old releases forget that in `update_state`, and edit a namespace that no run reads.
        """
        if self._graph.checkpointer is not True:
            return config
        parts = config[lg.CONF].get("checkpoint_ns", "").split("|")
        ns = "|".join(part.partition(":")[0] for part in parts)
        return {**config, "configurable": {**config[lg.CONF], "checkpoint_ns": ns}}

    def as_bare(self) -> io.Steps[RunnableConfig]:
        """Let LangGraph do it, in a call of its own."""
        return self._update(self._graph, self._config, self._updates[0])

    def apply(
        self,
        inner: io.Saver,
        saved: CheckpointTuple,
        instead: Sequence[tuple[str, Any]] | None = None,
    ) -> io.Steps[Applied]:
        """What LangGraph would store for its values, or writes `instead`, with no edge followed."""
        made: list[tuple[Any, ...]] = []
        writes: dict[str, Any] = {}
        metadata: Any = {**saved.metadata, **graphs.snapshots_due(self.channels)}

        def put(config: RunnableConfig, *args: Any) -> RunnableConfig:
            made.append(args)
            return config

        def put_writes(config: RunnableConfig, batch: Sequence[Any], *args: Any, **_: Any) -> None:
            writes.update(batch)

        def is_head(config: RunnableConfig) -> bool:
            return config[lg.CONF].get("checkpoint_id") in (None, saved.checkpoint["id"])

        async def aget_tuple(config: RunnableConfig) -> CheckpointTuple | None:
            return head if is_head(config) else await inner.aget_tuple(config)

        # The step's rows are carried over, and the first releases would apply them here as well.
        head, dry = saved._replace(metadata=metadata, pending_writes=[]), copy.copy(inner)
        vars(dry).update(put=put, put_writes=put_writes, aput=_async(put))
        vars(dry).update(aput_writes=_async(put_writes), aget_tuple=aget_tuple)
        vars(dry).update(get_tuple=lambda c: head if is_head(c) else inner.get_tuple(c))

        node = next(node for name, node in self.nodes.items() if name != START)
        graph = copy.copy(self._graph)
        graph.nodes = {
            **self.nodes,
            _NODE: node.copy({"triggers": [], "writers": node.writers[:1]}),
        }
        values: Any = self._updates[0][0] if instead is None else Command(update=list(instead))
        keys = {**self._config[lg.CONF], lg.CONFIG_KEY_CHECKPOINTER: dry}
        update = StateUpdate(values, _NODE)
        yield from self._update(graph, {**self._config, "configurable": keys}, update)
        checkpoint, metadata = made[0][:2]
        checkpoint["id"] = id_after(saved.checkpoint["id"], checkpoint["id"])
        return Applied(checkpoint, metadata, writes)

    def done(self, saved: CheckpointTuple) -> CheckpointTuple:
        """What its read is to return, so that it ends by returning the config of `saved`."""
        updates, update = self._updates, self._updates[0]
        updates[0] = StateUpdate(None, "__copy__")

        def finish() -> RunnableConfig:
            updates[0] = update  # the list may be the user's
            return saved.config

        return saved._replace(parent_config={"configurable": {lg.CONFIG_KEY_EDIT: finish}})

    def _update(
        self, graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, update: StateUpdate
    ) -> io.Steps[RunnableConfig]:
        token = _is_ours.set(True)
        try:
            both = graph.bulk_update_state, graph.abulk_update_state
            return (yield from io.call(*both, config, [[update]]))
        finally:
            _is_ours.reset(token)


def finished_edit(config: RunnableConfig) -> RunnableConfig | None:
    """If this `put` is the end of an edit that is stored already, what it is to return."""
    finish: Callable[[], RunnableConfig] | None = config[lg.CONF].get(lg.CONFIG_KEY_EDIT)
    return finish() if finish else None


def _async(function: Callable[..., object]) -> Callable[..., object]:
    async def twin(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    return twin
