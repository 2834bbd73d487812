"""The parts of `prune` that differ by store: listing a thread's checkpoints, and deleting some."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver

from .. import _ops as ops
from .._format.step import parent_id_of
from .._names import CONF, INTERRUPT, RESUME
from .._sql import deletions
from .._sql.database import Database, Writes
from .._sql.saver_tables import links_of_thread
from .._store.reads import scan_thread
from .._store.store import Store
from .batches import Tally
from .plan import Link

Outline = dict[str, dict[str, Link]]
"""A thread's checkpoints, by namespace and id."""
Doomed = Mapping[str, Collection[str]]
"""The ids of the checkpoints to delete, by namespace."""


class Remover(Protocol):
    is_selective: bool
    """It deletes exactly what it is told to, and leaves the other checkpoints unchanged."""

    def outline(self, config: RunnableConfig) -> ops.Op[Outline]: ...

    def remove(self, thread_id: str, doomed: Doomed, tally: Tally) -> ops.Op[None]:
        """With their writes, and the blobs that no other checkpoint uses."""


def prunes_itself(store: Store) -> bool:
    """Whether we can prune this saver's store without any `prune` of the saver's own."""
    database = store.database
    return database.keeps_history if database else isinstance(store.saver, InMemorySaver)


def remover_for(store: Store, options: Mapping[str, Any]) -> Remover:
    """`options` are for the saver's own `prune`, such as Redis's `keep_last`."""
    if prunes_itself(store):
        if options:
            raise TypeError(f"prune has no argument {next(iter(options))!r}.")
        database = store.database
        return _SqlRemover(database) if database else _MemoryRemover(store.saver)
    if not (hasattr(store.saver, "prune") or hasattr(store.saver, "aprune")):  # early base classes
        raise NotImplementedError(f"{type(store.saver).__name__} cannot be pruned.")
    return _SaversOwnPrune(store, options)


class _SqlRemover:
    is_selective = True

    def __init__(self, database: Database) -> None:
        self._database = database

    def outline(self, config: RunnableConfig) -> ops.Op[Outline]:
        outline: Outline = defaultdict(dict)
        for ns, id, *link in (
            yield from links_of_thread(self._database, config[CONF]["thread_id"])
        ):
            outline[ns][id] = Link(*link)
        return outline

    def remove(self, thread_id: str, doomed: Doomed, tally: Tally) -> ops.Op[None]:
        rows = deletions.of_checkpoints(self._database.dialect, thread_id, doomed)
        yield from delete_rows(self._database, rows, tally)


def delete_rows(
    database: Database, rows: list[deletions.Rows], tally: Tally, also: Writes = ()
) -> ops.Op[bool]:
    """See `deletions.delete`."""
    count, size = (yield from deletions.measure(database, rows)) if tally.measures else (0, 0)
    if not (tally.is_dry_run or (yield from deletions.delete(database, rows, also))):
        return False
    tally.rows += count
    tally.bytes += size
    return True


class _MemoryRemover:
    is_selective = True

    def __init__(self, saver: Any) -> None:
        self._saver = saver

    def outline(self, config: RunnableConfig) -> ops.Op[Outline]:
        saver = self._saver
        thread_id = config[CONF]["thread_id"]
        outline: Outline = defaultdict(dict)
        for ns, checkpoints in list(saver.storage.get(thread_id, {}).items()):
            for id, (_, metadata, parent_id) in list(checkpoints.items()):
                writes = list(saver.writes.get((thread_id, ns, id), {}).values())
                has_question = any(write[1] in (INTERRUPT, RESUME) for write in writes)
                outline[ns][id] = Link(parent_id, saver.serde.loads_typed(metadata), has_question)
        yield from ()
        return outline

    def remove(self, thread_id: str, doomed: Doomed, tally: Tally) -> ops.Op[None]:
        saver = self._saver
        for ns, ids in doomed.items():
            checkpoints = saver.storage[thread_id][ns]
            unused: set[tuple[str, Any]] = set()
            for id in ids:
                unused.update(self._versions_in(checkpoints.pop(id)))
                saver.writes.pop((thread_id, ns, id), None)
            for stored in list(checkpoints.values()):
                unused.difference_update(self._versions_in(stored))
            for channel, version in unused:
                saver.blobs.pop((thread_id, ns, channel, version), None)
            if not checkpoints:
                del saver.storage[thread_id][ns]
        yield from ()

    def _versions_in(self, stored: tuple[Any, ...]) -> Collection[tuple[str, Any]]:
        versions: dict[str, Any] = self._saver.serde.loads_typed(stored[0])["channel_versions"]
        return versions.items()


class _SaversOwnPrune:
    is_selective = False

    def __init__(self, store: Store, options: Mapping[str, Any]) -> None:
        self._store = store
        self._saver: Any = store.saver
        self._options = {"strategy": "keep_latest", **options}

    def outline(self, config: RunnableConfig) -> ops.Op[Outline]:
        outline: Outline = defaultdict(dict)

        def add(saved: CheckpointTuple) -> None:
            has_question = any(w[1] in (INTERRUPT, RESUME) for w in saved.pending_writes or ())
            link = Link(parent_id_of(saved), saved.metadata, has_question)
            outline[saved.config[CONF]["checkpoint_ns"]][saved.checkpoint["id"]] = link

        yield from scan_thread(self._store, config, add)
        return outline

    def remove(self, thread_id: str, doomed: Doomed, tally: Tally) -> ops.Op[None]:
        return ops.call(
            lambda: self._saver.prune([thread_id], **self._options),
            lambda: self._saver.aprune([thread_id], **self._options),
        )
