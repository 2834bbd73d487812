"""Loads the earlier checkpoints of a thread, or their stubs where `prune` has deleted them."""

from __future__ import annotations

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._names import CONF
from .._store.archive import Archive, archive_config


class Ancestors:
    """Make one for each walk, because it keeps the archive that it has loaded."""

    def __init__(self, inner: io.Saver, config: RunnableConfig) -> None:
        self._inner = inner
        self._config = config
        self._archive: Archive | None = None

    def parent_of(self, saved: CheckpointTuple) -> io.Op[CheckpointTuple | None]:
        if saved.parent_config is None:
            return None
        return (yield from self.get(saved.parent_config[CONF]["checkpoint_id"]))

    def get(self, checkpoint_id: str) -> io.Op[CheckpointTuple | None]:
        keys = {**self._config[CONF], "checkpoint_id": checkpoint_id}
        saved = yield from io.get(self._inner, {**self._config, "configurable": keys})
        if saved:  # a shallow saver gives its one checkpoint for any id
            return saved if saved.checkpoint["id"] == checkpoint_id else None
        if keys.get("checkpoint_ns"):
            return None
        return (yield from self.archive()).in_place_of(checkpoint_id)

    def archive(self) -> io.Op[Archive]:
        if self._archive is None:
            self._archive = Archive((yield from io.get(self._inner, archive_config(self._config))))
        return self._archive
