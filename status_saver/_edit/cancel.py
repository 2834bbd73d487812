"""`cancel`: a new checkpoint with the state and the finished tasks' output, and nothing to run."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.checkpoint.base.id import uuid6
from langgraph.types import Command

from .. import _names as lg
from .. import _ops as ops
from .._format.answers import in_resume_order
from .._format.digest import UnserializedValue
from .._format.marks import CANCELLED, id_after, own_keys
from .._format.pending_writes import latest_resume
from .._format.records import Answer, ToolProgress, Write
from .._format.status import ThreadStatus, thread_status
from .._format.step import Step, parent_id_of, schedules_tasks, shows_triggers
from .._langgraph.opaque import with_opaque_objects
from .._locks.base import Lock
from .._options import Options
from .._resume.facts import ResumeContext, ThreadFacts
from .._resume.history import History
from .._resume.request import Request
from .._resume.rules import check
from .._store.reads import (
    config_at,
    find_unfinished_answer,
    head_config,
    read_existing,
    read_history,
)
from .._store.store import Store
from .carry import TaskWrites
from .checkpoints import is_state_key, state_updates, store_checkpoint, with_values


class Cancelled(NamedTuple):
    checkpoint: Checkpoint
    updates: list[Write]
    """What earlier Commands and finished tasks wrote to the state. These stay pending writes,
    because only a graph can apply them."""
    is_sibling: bool
    """The checkpoint must be a sibling of the paused one, not its child. A `DeltaChannel` is
    rebuilt from the writes of a checkpoint's ancestors, and would count `updates` twice."""


def cancel(
    store: Store, thread: str | RunnableConfig, ids: Collection[str] | None, lock: Lock
) -> ops.Op[ThreadStatus]:
    """The caller holds the thread's `lock`."""
    config = head_config(thread)
    saved = yield from read_existing(store, config)
    if ids is not None:
        yield from _check_still_open(store, config, saved, ids)
    status = thread_status(saved)
    if status.state == "done":
        return status
    if not shows_triggers(saved.checkpoint):
        raise NotImplementedError(
            "cancel cannot tell the triggers of a graph built on Pregel itself."
        )

    step_number = Step(saved).number
    new_id = id_after(saved.checkpoint["id"], str(uuid6(clock_seq=step_number)))
    intact = yield from read_existing(with_opaque_objects(store), config)
    result = cancelled(intact, saved, new_id, store.next_version)

    metadata: Any = {"source": "update", "step": step_number, "parents": {}}
    metadata |= {key: value for key, value in saved.metadata.items() if key == lg.DELTA_COUNTERS}
    metadata[CANCELLED] = saved.checkpoint["id"]
    if isinstance(thread, Mapping):
        config["metadata"] = own_keys(thread.get("metadata") or {})
        if (by := _who_cancels(thread)) is not None:
            metadata["answered_by"] = by
    parent = config_at(config, parent_id_of(saved) if result.is_sibling else saved.checkpoint["id"])
    batches = [TaskWrites(result.updates, lg.NULL_TASK_ID)] if result.updates else []
    checkpoint = result.checkpoint
    stored = yield from store_checkpoint(store, lock, saved, parent, checkpoint, metadata, batches)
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
    step = Step(intact)
    emptied = [channel for channel in old["channel_values"] if schedules_tasks(channel)]
    version = next_version(max(old["channel_versions"].values()))
    new: Checkpoint = {**old, "id": new_id, "ts": ops.now(), "channel_values": {}}
    new["channel_versions"] = dict.fromkeys(emptied, version)

    readable = Step(saved)
    updates = state_updates(step)
    for task in readable.tasks:
        updates += (write for write in step.output.get(task, ()) if is_state_key(write[0]))
        if task in readable.tool_progress and not step.finished(task):
            updates += _results_of_finished_calls(readable.tool_progress[task])
    has_writes = bool(updates or step.all_output)
    return Cancelled(with_values(old, new, emptied), updates, is_sibling=has_writes)


def _results_of_finished_calls(progress: ToolProgress) -> Iterator[Write]:
    for result in progress.results.values():
        for each in result if isinstance(result, list) else [result]:
            if not isinstance(each, Command):
                yield progress.messages_key, [each]
            elif each.graph is None and isinstance(each.update, dict):
                yield from each.update.items()


def _check_still_open(
    store: Store, config: RunnableConfig, saved: CheckpointTuple, ids: Collection[str]
) -> ops.Op[None]:
    """An id may also be the key of an answer whose work is unfinished.

    The question's id would not do for that. A job that ends unanswered questions passes those ids,
    and must not give up work that a person has approved meanwhile.
    """
    step = Step(saved)
    ids = set(ids).difference(step.open)
    if ids and (answered := (yield from find_unfinished_answer(store, config, saved))):
        step = Step(answered)
        thread_id = str(saved.config[lg.CONF]["thread_id"])
        at_work = step.answers_at_work or latest_resume(step.answers.values())
        keys = {
            keyed.key
            for keyed in in_resume_order(thread_id, at_work)
            if isinstance(keyed.answer, Answer)
        }
        ids = {id for id in ids if id.partition("-")[0] not in keys}  # a tool call's has a suffix
    if not ids:
        return
    request = Request("cancel", dict.fromkeys(ids, UnserializedValue(object())))
    history = History(saved, request, every_step=True)
    yield from read_history(store, config, history)
    context = ResumeContext(request, ThreadFacts(history, (), ()), Options())
    check(config[lg.CONF]["thread_id"], context)
