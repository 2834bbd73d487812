"""Loads the earlier checkpoints of a thread, or their stubs where `prune` has deleted them."""

from __future__ import annotations

from collections.abc import Collection

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._errors import ResumeError
from .._names import CONF
from .._store.archive import Archive, archive_config
from .._store.checkpoint_ids import was_made_before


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


def check_not_pruned(
    inner: io.Saver,
    config: RunnableConfig,
    saved: CheckpointTuple | None,
    latest: CheckpointTuple | None,
    delta_keys: Collection[str],
) -> io.Op[None]:
    """Raise if `config` names a checkpoint that is gone, or whose `DeltaChannel`s are.

    LangGraph would continue from an empty state, and that would become the thread.
    """
    id = config[CONF].get("checkpoint_id")
    if not (id and latest and was_made_before(id, latest.checkpoint["id"])):
        return
    to_rebuild = set(delta_keys).intersection(saved.checkpoint["channel_versions"] if saved else ())
    while saved:
        to_rebuild -= saved.checkpoint["channel_values"].keys()
        if not (to_rebuild and saved.parent_config):
            return
        saved = yield from io.get(inner, saved.parent_config)
    raise ResumeError(
        str(config[CONF]["thread_id"]),
        f"cannot continue from checkpoint {id}, because that checkpoint or its history was pruned. "
        f"Read the thread's state again, and use a config without a checkpoint_id.",
        reason="pruned",
    )
