"""Keeps one damaged or encrypted thread from hiding all the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from .. import read_task_statuses
from .serde import UnreadableError

_IDS_SHOWN = 5
_REQUIRED_KEYS = {"id", "ts", "channel_versions", "versions_seen"}


class UnreadableThreads:
    """Makes the command's own saver treat what it cannot read as missing, and notes the cause."""

    def __init__(
        self, inner: BaseCheckpointSaver[Any], on_read: Callable[[], None] = lambda: None
    ) -> None:
        self.ids_by_cause: dict[str, dict[str, None]] = {}  # the inner dicts are ordered sets
        self.saver = inner
        self._on_read = on_read
        self._get_tuple = inner.get_tuple
        self._list = inner.list
        vars(inner)["get_tuple"] = self._get_if_readable

    def also_in_lists(self) -> None:
        """For a search by age, which lists each thread's checkpoints to find a subgraph's."""
        vars(self.saver)["list"] = self._list_while_readable

    def messages(self) -> list[str]:
        return [cannot_read(list(ids), cause) for cause, ids in self.ids_by_cause.items()]

    def _get_if_readable(self, config: RunnableConfig) -> CheckpointTuple | None:
        self._on_read()
        try:
            saved = self._get_tuple(config)
            return _checked(saved) if saved else None
        except Exception as error:
            self._note(config, error)
            return None

    def _list_while_readable(
        self, config: RunnableConfig, **options: Any
    ) -> Iterator[CheckpointTuple]:
        try:
            yield from map(_checked, self._list(config, **options))
        except Exception as error:
            self._note(config, error)

    def _note(self, config: RunnableConfig, error: Exception) -> None:
        ids = self.ids_by_cause.setdefault(cause_of(error), {})
        ids[config["configurable"]["thread_id"]] = None


def cause_of(error: Exception) -> str:
    if type(error).__name__ in ("OperationalError", "InterfaceError"):
        raise error  # the database has a problem, and not just this thread
    if isinstance(error, UnreadableError):
        return str(error)
    return f"it is damaged, or in a newer format ({type(error).__name__})"


def cannot_read(ids: list[str], cause: str) -> str:
    more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
    return f"Cannot read thread {', '.join(map(repr, ids[:_IDS_SHOWN]))}{more}: {cause}."


def _checked(saved: CheckpointTuple) -> CheckpointTuple:
    """Raise now, while the error can still be tied to its thread."""
    read_task_statuses(saved.pending_writes)
    if missing := _REQUIRED_KEYS - saved.checkpoint.keys():
        raise KeyError(*missing)
    return saved
