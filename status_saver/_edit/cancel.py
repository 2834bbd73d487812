"""`cancel`: a new checkpoint with the state and the finished tasks' output, and nothing to run."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.checkpoint.base.id import uuid6
from langgraph.types import Command

from .. import _io as io
from .. import _names as lg
from .._langgraph.opaque import with_opaque_objects
from .._locks.base import Lock
from .._options import Options
from .._reads.through_saver import config_at, head_config, read_existing, read_history
from .._resume.acceptance import refusal_error
from .._resume.context import ResumeContext
from .._resume.history import History
from .._resume.messages import Refuse
from .._resume.request import Request
from .._resume.rules import decide
from .._resume.thread_facts import ThreadFacts
from .._store.checkpoint_ids import id_after
from .._store.digest import UnserializedValue
from .._store.marks import CANCELLED
from .._store.metadata import own_keys
from .._store.next_tasks import schedules_tasks, shows_triggers, tasks_by_id
from .._store.pending_writes import PendingWrites, next_step_number
from .._store.records import ToolProgress, Write
from .._store.thread_status import ThreadStatus, thread_status
from .carry import TaskWrites
from .checkpoints import is_state_key, state_updates, store, with_values


class Cancelled(NamedTuple):
    checkpoint: Checkpoint
    updates: list[Write]
    """What earlier Commands and finished tasks wrote to the state. These stay pending writes,
    because only a graph can apply them."""
    is_sibling: bool
    """The checkpoint must be a sibling of the paused one, not its child. A `DeltaChannel` is
    rebuilt from the writes of a checkpoint's ancestors, and would count `updates` twice."""


def cancel(
    inner: io.Saver, thread: str | RunnableConfig, ids: Collection[str] | None, lock: Lock
) -> io.Op[ThreadStatus]:
    """The caller holds the thread's `lock`."""
    config = head_config(thread)
    saved = yield from read_existing(inner, config)
    if ids is not None:
        yield from _check_still_open(inner, config, saved, ids)
    status = thread_status(saved)
    if status.state == "done":
        return status
    if not shows_triggers(saved.checkpoint):
        raise NotImplementedError(
            "cancel cannot tell the triggers of a graph built on Pregel itself."
        )

    step_number = next_step_number(saved)
    new_id = id_after(saved.checkpoint["id"], str(uuid6(clock_seq=step_number)))
    intact = yield from read_existing(with_opaque_objects(inner), config)
    result = cancelled(intact, saved, new_id, lambda last: inner.get_next_version(last, None))

    metadata: Any = {"source": "update", "step": step_number, "parents": {}}
    metadata |= {key: value for key, value in saved.metadata.items() if key == lg.DELTA_COUNTERS}
    metadata[CANCELLED] = saved.checkpoint["id"]
    if isinstance(thread, Mapping):
        config["metadata"] = own_keys(thread.get("metadata") or {})
        if (by := _who_cancels(thread)) is not None:
            metadata["answered_by"] = by
    parent = saved.parent_config if result.is_sibling else saved.config
    parent = config_at(config, parent[lg.CONF].get("checkpoint_id") if parent else None)
    batches = [TaskWrites(result.updates, lg.NULL_TASK_ID)] if result.updates else []
    stored = yield from store(inner, lock, saved, parent, result.checkpoint, metadata, batches)
    return thread_status(stored)


def _who_cancels(thread: RunnableConfig) -> Any:
    """The config's `answered_by`, as JSON can hold it, because it is stored in metadata."""
    given = {**(thread.get(lg.CONF) or {}), **(thread.get("metadata") or {})}
    return json.loads(json.dumps(given.get("answered_by"), default=str))


def cancelled(
    intact: CheckpointTuple, saved: CheckpointTuple, new_id: str, next_version: Callable[[Any], Any]
) -> Cancelled:
    """The state of a checkpoint, with every channel emptied that would schedule a task.

    `intact` is `saved` with its objects left as they are stored, so that no class is lost.
    """
    old = intact.checkpoint
    step = PendingWrites(intact.pending_writes)
    emptied = [channel for channel in old["channel_values"] if schedules_tasks(channel)]
    version = next_version(max(old["channel_versions"].values()))
    new: Checkpoint = {**old, "id": new_id, "ts": io.now(), "channel_values": {}}
    new["channel_versions"] = dict.fromkeys(emptied, version)

    readable = PendingWrites(saved.pending_writes)
    updates = state_updates(step)
    for task in tasks_by_id(saved, readable):
        updates += (write for write in step.output.get(task, ()) if is_state_key(write[0]))
        if task in readable.tool_progress and not step.finished(task):
            updates += _results_of_finished_calls(readable.tool_progress[task])
    has_writes = bool(updates or any(step.output.values()))
    return Cancelled(with_values(old, new, emptied), updates, is_sibling=has_writes)


def _results_of_finished_calls(progress: ToolProgress) -> Iterator[Write]:
    for result in progress.results.values():
        for each in result if isinstance(result, list) else [result]:
            if not isinstance(each, Command):
                yield progress.messages_key, [each]
            elif each.graph is None and isinstance(each.update, dict):
                yield from each.update.items()


def _check_still_open(
    inner: io.Saver, config: RunnableConfig, saved: CheckpointTuple, ids: Collection[str]
) -> io.Op[None]:
    request = Request("cancel", dict.fromkeys(ids, UnserializedValue(object())))
    history = History(saved, request, every_step=True)
    yield from read_history(inner, config, history)
    context = ResumeContext(request, ThreadFacts(history, (), ()), Options())
    decision = decide(context)
    if isinstance(decision, Refuse):
        raise refusal_error(config[lg.CONF]["thread_id"], decision, context)
