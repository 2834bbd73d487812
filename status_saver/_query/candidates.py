"""The threads that may match a search, without the index.

That is one query on SQLite and Postgres, and a listing of every checkpoint on other savers. The
result may contain threads that do not match, but never lacks one that does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._habits import SEARCH_LIMIT, listing_limit, lists_everything
from .._names import CONF
from .._sql.database import Database
from .._sql.dialects import without_nones
from .._sql.saver_tables import Page, threads_that_may_match
from .._store.cursor import Position
from .._store.metadata import has_metadata
from .._store.thread_status import ThreadState, is_known_to_be_done


def scan_threads(
    inner: io.Saver, states: frozenset[ThreadState], filter: Mapping[str, Any], page: Page
) -> io.Op[list[Position]]:
    database = Database.of(inner)
    if database and database.keeps_history:
        return (yield from threads_that_may_match(database, states, filter, page))
    found = yield from _list_every_checkpoint(inner, states, without_nones(filter))
    return [position for position in found if page.has_reached(position)]


def _list_every_checkpoint(
    inner: io.Saver, states: frozenset[ThreadState], filter: dict[str, Any]
) -> io.Op[set[Position]]:
    heads = _Heads(inner)
    try:
        yield from io.scan(inner, None, heads.add, listing_limit(inner))
    except (NotImplementedError, ValueError) as error:
        raise heads.cannot_list(f"its list(None) raised {type(error).__name__}") from error
    heads.check_complete()
    found = heads.positions() if "done" in states else heads.positions() - heads.done
    if not filter:
        return found
    matching = _Heads(inner)

    def add_if_it_matches(saved: CheckpointTuple) -> None:
        if not (lists_everything(inner) or has_metadata(saved.metadata, filter)):
            raise ValueError("The saver has ignored the filter.")
        matching.add(saved)

    try:
        yield from io.scan(inner, None, add_if_it_matches, listing_limit(inner), filter)
    except ValueError as error:
        raise NotImplementedError(
            f"{type(inner).__name__} cannot filter by the metadata keys {sorted(filter)}. Leave "
            f"out the filter. You can put such values into the thread id, or into the question."
        ) from error
    return found & matching.positions()


class _Heads:
    """The last checkpoint of each thread, from a listing in any order."""

    def __init__(self, inner: io.Saver) -> None:
        self._inner = inner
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
        if lists_everything(self._inner):
            return
        if self._listed == 0:
            raise self.cannot_list(
                "its list(None) gave nothing, which some savers do when they are not empty"
            )
        if self._listed == SEARCH_LIMIT:
            raise self.cannot_list(f"its list(None) stopped at {SEARCH_LIMIT:,} checkpoints")

    def cannot_list(self, why: str) -> NotImplementedError:
        return NotImplementedError(
            f"{type(self._inner).__name__} cannot list its threads: {why}. Keep the thread ids "
            f"yourself, and call status(thread_id) for each."
        )
