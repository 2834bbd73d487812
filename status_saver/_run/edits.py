"""The I/O of `update_state` under `protect_pauses`, and of `cancel`, under the thread's lock."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.base.id import uuid6

from .. import _io as io
from .._core import refusals
from .._core.admission import Case, Rules, decide
from .._core.checkpoint_ids import id_after
from .._core.codec import CANCELLED
from .._core.edits import (
    Edit,
    PausedStep,
    TaskRows,
    cancelled,
    part_digests,
    state_writes,
    with_values,
)
from .._core.history import History
from .._core.questions import Thread
from .._core.refusals import Refuse
from .._core.request import Request
from .._core.step import Step
from .._core.threads import ThreadStatus, cancelled_step, shows_triggers, user_metadata
from .._core.values import Live, same
from .._errors import refusal
from .._langgraph import graphs
from .._langgraph import names as lg
from .._langgraph.editing import EditCall
from .._langgraph.opaque import with_opaque_objects
from .._locks.lock import Lock
from .._search.status import status_of
from .first_read import at, read_back, subgraphs_of

_EDIT = Request("edit", {}, has_update=True)


def edit(
    inner: io.Saver, call: EditCall, config: RunnableConfig, lock: Lock
) -> io.Steps[CheckpointTuple]:
    """Returns the checkpoint that it has made."""
    saved = yield from io.get(inner, config)
    pinned = config[lg.CONF].get("checkpoint_id")
    latest = (yield from io.get(inner, at(config, None))) if pinned else None
    history = History(saved, _EDIT, every_step=True, latest=latest)
    made = None
    if saved is None:
        case = Case(_EDIT, Thread(history, (), ()), Rules(protect_pauses=True))
        if isinstance(then := decide(case).then, Refuse):
            raise refusal(str(config[lg.CONF]["thread_id"]), *then, case.open_ids(then))
    elif not history.superseded:
        nodes = graphs.node_facts(call.nodes)
        paused = PausedStep(saved, history.step, nodes)
        subgraphs = yield from subgraphs_of(inner, config, paused)
        thread = Thread(history, [id for id, t in paused.tasks.items() if t.name in nodes], nodes)
        if thread.listed or subgraphs or (history.cancelled and call.can_apply):
            made = yield from _keep_pause(inner, call, config, lock, paused, thread, subgraphs)
    if made is None:
        yield from lock.confirm()
        made = yield from io.get(inner, (yield from call.as_bare()))
    assert made is not None
    return made


def _keep_pause(
    inner: io.Saver,
    call: EditCall,
    config: RunnableConfig,
    lock: Lock,
    paused: PausedStep,
    thread: Thread,
    subgraphs: Mapping[str, CheckpointTuple],
) -> io.Steps[CheckpointTuple | None]:
    saved, thread_id = paused.saved, str(config[lg.CONF]["thread_id"])
    cannot = refusal(thread_id, *refusals.CANNOT_CARRY, thread.listed)
    if not call.can_apply:
        raise cannot
    new, metadata, writes = yield from call.apply(inner, saved)
    has_goto = any(key == lg.TASKS or key.startswith(lg.BRANCH_PREFIX) for key in writes)
    if has_goto and cancelled_step(saved):
        return None  # like `as_node`, a `goto` asks for the thread to go on
    values, overwriting = saved.checkpoint["channel_values"], graphs.overwriting_keys(call.channels)
    untracked = graphs.untracked_keys(call.channels)
    old = {
        key: values.get(key)
        for key, value in writes.items()
        if key not in untracked
        if not (key in overwriting and key in values and same(value, values[key]))
        or any(key == channel for _, channel, _ in saved.pending_writes or ())
    }
    if earlier := [write for write in state_writes(paused.step) if write[0] not in untracked]:
        # What Commands wrote to the step came before the edit, so it goes into the state first.
        kept = [(k, v) for k, v in earlier if not (k in overwriting and k in writes)]
        new, metadata, writes = yield from call.apply(inner, saved, [*kept, *writes.items()])
    deltas = graphs.delta_keys(call.channels)
    removed: set[str] = set()
    if paused.has_sends or subgraphs:
        # Loaded anew, as a reducer may have changed a value in place. This also builds the deltas.
        loaded = (yield from io.get(inner, saved.config)) or saved
        before = (yield from call.apply(inner, loaded, [])).checkpoint["channel_values"]
        removed = part_digests([before.get(key) for key in old])
        removed -= part_digests([new["channel_values"].get(key) for key in old])
    case = Case(
        _EDIT,
        thread,
        Rules(protect_pauses=True),
        edit=Edit(paused, old, removed, overwriting, subgraphs, follows_input=True),
    )
    if isinstance(then := decide(case).then, Refuse):
        raise refusal(thread_id, *then, thread.listed)
    # A DeltaChannel that is not stored whole would count a carried row twice.
    written = {*writes, *(row[1] for row in saved.pending_writes or ())}
    if any(key in written and key not in new["channel_values"] for key in deltas):
        raise cannot
    if has_goto:
        raise cannot
    if ended := cancelled_step(saved):
        metadata = cast(CheckpointMetadata, {**metadata, CANCELLED: ended})
    checkpoint = with_values(saved.checkpoint, new, {*old, *deltas, *dict(earlier)})
    rows = paused.carry(checkpoint["id"], metadata["step"] + 1)
    parent: RunnableConfig = {**config, "configurable": config[lg.CONF] | saved.config[lg.CONF]}
    return (yield from _put(inner, lock, saved, parent, checkpoint, metadata, rows))


def cancel(
    inner: io.Saver, config: RunnableConfig, ids: Collection[str] | None, lock: Lock
) -> io.Steps[ThreadStatus]:
    saved = yield from io.get(inner, config)
    status = status_of(saved, config)
    assert saved is not None
    if ids is not None:
        yield from _check_open(inner, config, saved, ids)
    if status.state == "done":
        return status
    if not shows_triggers(saved.checkpoint):
        raise NotImplementedError(
            "cancel cannot tell the triggers of a graph built on Pregel itself."
        )
    number = saved.metadata.get("step", -1) + 1
    new_id = id_after(saved.checkpoint["id"], str(uuid6(clock_seq=number)))
    blank: Any = {"id": new_id, "ts": io.now()}
    intact = (yield from io.get(with_opaque_objects(inner), config)) or saved
    checkpoint, updates, beside = cancelled(
        intact, Step(intact.pending_writes), blank, lambda last: inner.get_next_version(last, None)
    )
    metadata: Any = {"source": "update", "step": number, "parents": {}}
    metadata |= {k: v for k, v in saved.metadata.items() if k == lg.DELTA_COUNTERS}
    metadata[CANCELLED] = saved.checkpoint["id"]
    parent = (saved.parent_config if beside else saved.config) or at(config, None)
    parent = at(config, parent[lg.CONF].get("checkpoint_id"))
    rows = [(updates, lg.NULL_TASK_ID, "")] if updates else []
    made = yield from _put(inner, lock, saved, parent, checkpoint, metadata, rows)
    return status_of(made, config)


def _check_open(
    inner: io.Saver, config: RunnableConfig, saved: CheckpointTuple, ids: Collection[str]
) -> io.Steps[None]:
    request = Request("by id", dict.fromkeys(ids, Live(object())))
    history = History(saved, request, every_step=True)
    yield from read_back(inner, config, history)
    closed = [history.find(id) for id in ids if id not in history.step.open]
    fates = {question and question.fate for question in closed}
    if fates and not (fates == {"cancelled"} and cancelled_step(saved)):
        reason = refusals.not_cancelled(fates)
        raise refusal(str(config[lg.CONF]["thread_id"]), *reason, history.step.open)


def _put(
    inner: io.Saver,
    lock: Lock,
    saved: CheckpointTuple,
    parent: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    rows: Collection[TaskRows],
) -> io.Steps[CheckpointTuple]:
    """The rows go first, where nobody sees them, so that the one `put` makes the whole change."""
    config, before = at(parent, checkpoint["id"]), saved.checkpoint["channel_versions"]
    versions = {k: v for k, v in checkpoint["channel_versions"].items() if before.get(k) != v}
    given = {*parent.get("metadata", ()), *parent[lg.CONF]}
    kept = {key: value for key, value in user_metadata(saved).items() if key not in given}
    for batch in rows:
        yield from io.put_writes(inner, config, *batch)
    yield from lock.confirm()
    config = yield from io.call(
        inner.put, inner.aput, parent, checkpoint, {**kept, **metadata}, versions
    )
    made = yield from io.get(inner, config)
    # Redis hides rows that came before their checkpoint.
    if made and rows and not made.pending_writes:
        for batch in rows:
            yield from io.put_writes(inner, config, *batch)
        made = yield from io.get(inner, config)
    return made or CheckpointTuple(config, checkpoint, metadata, parent, [])
