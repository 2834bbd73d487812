"""`prune`: deletes the checkpoints that a thread needs only for time travel.

Under the thread's lock, we first store stubs of what the rules and the audit trail need
(`_format/archive.py`), and then delete in one transaction. A prune that is killed in between has
only added stubs that nobody reads, and the next prune replaces them.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._errors import ThreadBusyError
from .._format.archive import ARCHIVE_NS, archive_checkpoint, archive_config, dump_stub
from .._format.marks import cancelled_checkpoint_id
from .._format.records import LaterFormatError
from .._format.step import schedules_tasks, was_resumed_since_input
from .._index.retain import read_the_log
from .._langgraph.opaque import with_opaque_objects
from .._locks.base import DRY_RUN, PRUNE, Lock
from .._locks.locked_work import with_thread_lock
from .._names import CONF
from .._resume.unfinished import has_unfinished_answer
from .._sql.saver_tables import without_state
from .._store.reads import config_at, find_unfinished_answer, head_config, read_existing
from .._store.store import Store
from . import plan
from .batches import Tally
from .removers import Outline, Remover, remover_for

logger = logging.getLogger("status_saver")


def checked_thread_ids(thread_ids: object, strategy: object) -> list[str]:
    if strategy not in ("keep_latest", "delete"):
        raise ValueError(f'strategy must be "keep_latest" or "delete", and not {strategy!r}.')
    if isinstance(thread_ids, Iterable) and not isinstance(thread_ids, str | bytes | Mapping):
        ids = list(thread_ids)
        if all(isinstance(id, str | int | UUID) for id in ids):
            return list(map(str, ids))
    raise TypeError('thread_ids must be a list of thread ids, as in prune(["order-7"]).')


def prune(store: Store, thread_ids: list[str], options: Mapping[str, Any]) -> ops.Op[None]:
    remover = remover_for(store, options)
    tally = Tally()
    yield from read_the_log(store)  # an index that is new or migrated may need the checkpoints
    for thread_id in thread_ids:
        try:
            yield from prune_thread(store, remover, thread_id, tally)
        except LaterFormatError as error:
            yield from tally.skip_unreadable(store, thread_id, error)
    yield from read_the_log(store)  # which has a row for each deletion


def prune_thread(store: Store, remover: Remover, thread_id: str, tally: Tally) -> ops.Op[None]:
    config = head_config(thread_id)
    work = functools.partial(_prune_locked, store, remover, config, tally)
    try:
        yield from with_thread_lock(store, config, DRY_RUN if tally.is_dry_run else PRUNE, 0, work)
    except ThreadBusyError:
        logger.info("Thread %r is busy, and was not pruned.", thread_id)
        tally.busy += 1


def _prune_locked(
    store: Store, remover: Remover, config: RunnableConfig, tally: Tally, lock: Lock
) -> ops.Op[None]:
    outline = yield from remover.outline(config)
    has_archive = outline.pop(ARCHIVE_NS, None) is not None
    top_level = outline.get("")
    if not top_level:
        return
    latest = yield from read_existing(store, config_at(config, max(top_level)))
    kept = yield from _checkpoints_to_keep(store, config, outline, latest)
    doomed = {ns: ids for ns, links in outline.items() if (ids := links.keys() - kept.get(ns, ()))}
    if not doomed:
        return
    if not remover.is_selective and (
        any(len(ids) > 1 for ids in kept.values())
        or (yield from find_unfinished_answer(store, config, latest))
    ):
        logger.warning(
            "Thread %r was not pruned. It needs more than its latest checkpoint, for a "
            "DeltaChannel or for unfinished work.",
            config[CONF]["thread_id"],
        )
        return

    if "" in doomed and not tally.is_dry_run:
        yield from _archive(store, config, top_level, latest, doomed[""], has_archive=has_archive)
    yield from lock.confirm()
    yield from remover.remove(config[CONF]["thread_id"], doomed, tally)
    tally.threads += 1


def _checkpoints_to_keep(
    store: Store, config: RunnableConfig, outline: Outline, latest: CheckpointTuple
) -> ops.Op[dict[str, set[str]]]:
    """By namespace."""
    kept = {"": (yield from _kept_with(store, config, outline[""], latest))}
    if cancelled_id := cancelled_checkpoint_id(latest):
        kept[""].add(cancelled_id)  # `send_message` reads the subgraphs of that step
    for ns, links in outline.items():
        if ns and plan.is_live_subgraph(ns, links, outline[""], kept[""]):
            inside: RunnableConfig = {CONF: {**config[CONF], "checkpoint_ns": ns}}
            kept[ns] = set()
            for id in sorted(plan.starting_points(ns, links, outline[""], kept[""]), reverse=True):
                if id not in kept[ns]:
                    saved = yield from read_existing(store, config_at(inside, id))
                    kept[ns] |= yield from _kept_with(store, inside, links, saved)
    return kept


def _kept_with(
    store: Store, config: RunnableConfig, links: plan.Links, saved: CheckpointTuple
) -> ops.Op[set[str]]:
    """The id of `saved`, and of the ancestors that it needs whole."""
    whole = plan.WholeCheckpoints(saved)
    kept = {saved.checkpoint["id"]}
    while whole.needs_earlier(saved):
        parent_id = links[saved.checkpoint["id"]].parent_id
        if parent_id is None or parent_id not in links or parent_id in kept:
            break
        saved = yield from read_existing(store, config_at(config, parent_id))
        kept.add(parent_id)
    return kept


def _archive(
    store: Store,
    config: RunnableConfig,
    links: plan.Links,
    latest: CheckpointTuple,
    doomed: set[str],
    *,
    has_archive: bool,
) -> ops.Op[None]:
    line = list(plan.line_of(links, latest.checkpoint["id"]))
    needed = plan.needed_as_stubs(links, line)
    was_resumed = was_resumed_since_input(latest.checkpoint)
    if was_resumed:
        needed |= yield from _where_the_work_began(store, config, line[1:])
    if not has_archive and (was_resumed or needed & doomed):
        needed.add(line[-1])  # which shows that no question came earlier
    if not needed & doomed:
        return

    intact = with_opaque_objects(store)
    ancestors = set(line)
    # The next prune could not tell that the oldest checkpoint has ended a question's step.
    oldest_kept = [id for id in line if id not in doomed][-1]
    archive = archive_config(config)
    for id in sorted(needed & {*doomed, oldest_kept}):
        saved = yield from _read_without_state(store, intact, config_at(config, id))
        if not has_archive:  # after a read, which shows the command whether to encrypt
            has_archive = True
            metadata: Any = {"source": "update", "step": -1, "parents": {}}
            yield from intact.put(config_at(archive, None), archive_checkpoint(), metadata, {})
        yield from intact.put_writes(archive, *dump_stub(saved, is_ancestor=id in ancestors), "")


def _read_without_state(
    store: Store, intact: Store, config: RunnableConfig
) -> ops.Op[CheckpointTuple]:
    """A checkpoint with only the channels that schedule tasks, and with its writes as stored.

    A chat's state grows with each turn, so loading it for every old checkpoint would be quadratic.
    """
    saved = yield from read_existing(intact.around(without_state(intact.saver)), config)
    values = saved.checkpoint["channel_values"]
    triggers = {
        channel: store.serde.loads_typed(intact.serde.dumps_typed(value))
        for channel, value in values.items()
        if schedules_tasks(channel)
    }
    return saved._replace(checkpoint={**saved.checkpoint, "channel_values": triggers})


def _where_the_work_began(
    store: Store, config: RunnableConfig, ancestors: list[str]
) -> ops.Op[set[str]]:
    """The checkpoint at which the search for approved work ends. See `_resume/unfinished.py`."""
    for id in ancestors:
        saved = yield from read_existing(store, config_at(config, id))
        if has_unfinished_answer(saved) is not None:
            return {id}
    return set()
