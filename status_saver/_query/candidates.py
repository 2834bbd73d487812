"""The threads that may match a search, without the index.

That is one query on SQLite and Postgres, and a listing of every checkpoint on other savers. The
result may contain threads that do not match, but never lacks one that does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._format.marks import has_metadata
from .._format.status import Position, is_known_to_be_done
from .._format.step import ThreadState
from .._names import CONF
from .._sql.database import without_nones
from .._sql.saver_tables import Page, threads_that_may_match
from .._store.store import SEARCH_LIMIT, Store


def scan_threads(
    store: Store, states: frozenset[ThreadState], filter: Mapping[str, Any], page: Page
) -> ops.Op[list[Position]]:
    if database := store.tables:
        return (yield from threads_that_may_match(database, states, filter, page))
    found = yield from _list_every_checkpoint(store, states, without_nones(filter))
    return [position for position in found if page.has_reached(position)]


def _list_every_checkpoint(
    store: Store, states: frozenset[ThreadState], filter: dict[str, Any]
) -> ops.Op[set[Position]]:
    heads = _Heads(store)
    try:
        yield from store.scan(None, heads.add, store.listing_limit)
    except (NotImplementedError, ValueError) as error:
        raise heads.cannot_list(f"its list(None) raised {type(error).__name__}") from error
    heads.check_complete()
    found = heads.positions() if "done" in states else heads.positions() - heads.done
    if not filter:
        return found
    matching = _Heads(store)

    def add_if_it_matches(saved: CheckpointTuple) -> None:
        if not (store.lists_everything or has_metadata(saved.metadata, filter)):
            raise ValueError("The saver has ignored the filter.")
        matching.add(saved)

    try:
        yield from store.scan(None, add_if_it_matches, store.listing_limit, filter)
    except ValueError as error:
        raise NotImplementedError(
            f"{type(store.saver).__name__} cannot filter by the metadata keys {sorted(filter)}. "
            f"Leave out the filter. Put such values into the thread id, or into the question."
        ) from error
    return found & matching.positions()


class _Heads:
    """The last checkpoint of each thread, from a listing in any order."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._heads: dict[str, str] = {}
        self._listed = 0
        self.done: set[Position] = set()

    def add(self, saved: CheckpointTuple) -> None:
        self._listed += 1
        if not saved.config[CONF].get("checkpoint_ns"):
            id = str(saved.config[CONF]["thread_id"])
            if saved.checkpoint["id"] > self._heads.get(id, ""):
                self._heads[id] = saved.checkpoint["id"]
                if is_known_to_be_done(saved):
                    self.done.add(Position(saved.checkpoint["id"], id))

    def positions(self) -> set[Position]:
        return {Position(head, id) for id, head in self._heads.items()}

    def check_complete(self) -> None:
        """Some savers return a short list instead of raising."""
        if self._store.lists_everything:
            return
        if self._listed == 0:
            raise self.cannot_list(
                "its list(None) gave nothing, which some savers do when they are not empty"
            )
        if self._listed == SEARCH_LIMIT:
            raise self.cannot_list(f"its list(None) stopped at {SEARCH_LIMIT:,} checkpoints")

    def cannot_list(self, why: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self._store.saver).__name__} cannot list its threads: {why}. Keep the thread "
            f"ids yourself, and call status(thread_id) for each."
        )
