"""The status of one thread, or of each that matches, from the inner saver."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from .._core.codec import LaterFormatError
from .._core.threads import STATES, ThreadState, ThreadStatus, thread_status
from .._langgraph.names import CONF
from .listing import athread_ids, thread_ids

logger = logging.getLogger("status_saver")


def head_config(thread: Any) -> RunnableConfig:
    """The config of a thread's last top-level checkpoint, from its id or any config of it."""
    keys = thread.get(CONF) or {} if isinstance(thread, Mapping) else {"thread_id": thread}
    if keys.get("thread_id") is None:
        raise TypeError("Pass a thread id, or a config with config['configurable']['thread_id'].")
    keys = {key: value for key, value in keys.items() if key != "checkpoint_id"}
    return {CONF: {**keys, "thread_id": str(keys["thread_id"]), "checkpoint_ns": ""}}


def status_of(saved: CheckpointTuple | None, config: RunnableConfig) -> ThreadStatus:
    if saved is None:
        thread_id = config[CONF]["thread_id"]
        raise LookupError(f"Thread {thread_id!r} has no checkpoint. Check the id and the database.")
    return thread_status(saved)


@dataclass(frozen=True, slots=True)
class Search:
    state: ThreadState | None
    filter: dict[str, Any] | None
    limit: int | None

    def __post_init__(self) -> None:
        if self.state is not None and self.state not in STATES:
            raise ValueError(f"Unknown state {self.state!r}. Use one of: {', '.join(STATES)}.")
        if not (self.filter is None or isinstance(self.filter, dict)):
            raise TypeError("filter must be a dict of metadata keys and values.")
        if self.limit is not None and (not isinstance(self.limit, int) or self.limit < 0):
            raise ValueError("limit must be a whole number, 0 or more.")

    def run(self, inner: BaseCheckpointSaver[Any]) -> Iterator[ThreadStatus]:
        found = 0
        for id in thread_ids(inner, self.state, self.filter):
            if found == self.limit:
                return
            if status := self._matching(inner.get_tuple(head_config(id))):
                found += 1
                yield status

    async def arun(self, inner: BaseCheckpointSaver[Any]) -> AsyncIterator[ThreadStatus]:
        found = 0
        for id in await athread_ids(inner, self.state, self.filter):
            if found == self.limit:
                return
            if status := self._matching(await inner.aget_tuple(head_config(id))):
                found += 1
                yield status

    def _matching(self, saved: CheckpointTuple | None) -> ThreadStatus | None:
        if saved is None:  # it may have been deleted or resumed by now
            return None
        try:
            status = thread_status(saved)
        except LaterFormatError as error:
            logger.warning("Skipped thread %r. %s", saved.config[CONF]["thread_id"], error)
            return None
        return status if self.state in (None, status.state) else None
