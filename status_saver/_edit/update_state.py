"""`update_state` without `as_node`, where LangGraph's own version would do harm.

LangGraph applies such an update as if the last node had written it, and follows that node's edges
again. On a paused thread, that drops the questions and restarts the step. After an answer, it may
drop or repeat approved work. On a cancelled thread, it brings the cancelled work back. In these
cases this module changes the values alone, unless the edit changes what a router decides:

    The routers give         The step has no answer and no output   It has one
    the paused tasks         the pause is kept                      the pause is kept
    other tasks              as in LangGraph; questions withdrawn   refused

This is the most fragile part of the package. Fix its faults by refusing more, and do not extend it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointMetadata, CheckpointTuple

from .. import _names as lg
from .. import _ops as ops
from .._format.marks import CANCELLED, cancelled_checkpoint_id
from .._format.pending_writes import PendingWrites
from .._format.put_writes import with_latest_values
from .._format.records import Marker, dump_record
from .._format.step import Step
from .._langgraph import graphs
from .._langgraph.intercept import DryRun, UpdateStateCall
from .._locks.base import Lock
from .._options import Options
from .._resume.facts import NO_CONFLICTS, EditConflicts, ResumeContext, ThreadFacts
from .._resume.history import History
from .._resume.request import Request
from .._resume.rules import check
from .._store.reads import config_at, find_unfinished_answer, read_existing, read_subgraphs
from .._store.store import Store
from .._untracked.losses import Scrubber
from .carry import TaskWrites, carry
from .checkpoints import state_updates, store_checkpoint, with_values
from .conflicts import (
    Change,
    changed_values,
    find_conflicts,
    has_paused_subgraph,
    has_waiting_send,
    part_digests,
)
from .routers import Routing, ask_routers

_REQUEST = Request("edit", {}, has_update=True)


def plan_edit(
    store: Store, call: UpdateStateCall, config: RunnableConfig, options: Options
) -> ops.Op[tuple[CheckpointTuple | None, ValuesOnlyEdit | None]]:
    """The checkpoint to edit, and how we make the edit. None if LangGraph's way does no harm."""
    saved = yield from store.get(config)
    latest = None
    if config[lg.CONF].get("checkpoint_id"):
        latest = yield from store.get(config_at(config, None))
    history = History(saved, _REQUEST, every_step=True, latest=latest)
    if saved is None:
        _check(config, ThreadFacts(history, (), ()))
    if saved is None or history.superseded:
        return saved, None

    paused = history.step.in_graph(graphs.node_facts(call.nodes))
    subgraphs = yield from read_subgraphs(store, config, paused)
    deployed = [id for id, task in paused.tasks.items() if task.name in call.nodes]
    thread = ThreadFacts(history, deployed, call.nodes)
    edit = ValuesOnlyEdit(store, call, config, paused, thread, subgraphs, scrubs=options.scrub)
    if thread.listed or has_paused_subgraph(history.step, subgraphs.values()):
        return saved, edit
    if not call.can_dry_run:
        return saved, None
    if history.cancelled:
        return saved, edit
    if options.protect_answers and (yield from find_unfinished_answer(store, config, saved)):
        return saved, edit
    return saved, None


class ValuesOnlyEdit:
    def __init__(
        self,
        store: Store,
        call: UpdateStateCall,
        config: RunnableConfig,
        paused: Step,
        thread: ThreadFacts,
        subgraphs: Mapping[str, CheckpointTuple],
        *,
        scrubs: bool,
    ) -> None:
        self._scrubs = scrubs
        self._store = store
        self._call = call
        self._config = config
        self._paused = paused
        self._saved = paused.saved
        self._thread = thread
        self._subgraphs = subgraphs
        self._without_reducer = graphs.keys_without_reducer(call.channels)
        self._untracked = graphs.untracked_keys(call.channels)
        self._deltas = graphs.delta_keys(call.channels)
        self._written_in_step = {channel for _, channel, _ in paused.saved.pending_writes or ()}

    def make(self, lock: Lock) -> ops.Op[CheckpointTuple | None]:
        """Store the edit under the thread's `lock`, or raise.

        Returns None if LangGraph is to make the edit after all.
        """
        saved = self._saved
        if not self._call.can_dry_run:
            _check(self._config, self._thread, EditConflicts(cannot_carry=True))
        result = yield from self._call.dry_run(self._store, saved)
        cancelled_id = cancelled_checkpoint_id(saved)
        if cancelled_id and _has_goto(result):
            return None  # like `as_node`, a `goto` asks for the thread to continue
        old_values = changed_values(
            result.writes,
            saved.checkpoint["channel_values"],
            without_reducer=self._without_reducer,
            untracked=self._untracked,
            written_in_step=self._written_in_step,
        )
        result = yield from self._after_earlier_commands(result)
        keys = {*old_values, *self._deltas, *dict(self._earlier_updates)}
        checkpoint = with_values(saved.checkpoint, result.checkpoint, keys)
        metadata = result.metadata
        if cancelled_id:
            metadata = cast(CheckpointMetadata, {**metadata, CANCELLED: cancelled_id})
            routing = Routing("no router")
        else:
            untracked = {key: result.writes[key] for key in self._untracked if key in result.writes}
            routing = yield from ask_routers(self._store, self._call, saved, checkpoint, untracked)
        conflicts = yield from self._conflicts(old_values, result, routing)
        _check(self._config, self._thread, conflicts)

        if routing.checkpoint:
            scrubber = Scrubber(self._untracked, schema=self._call.schema)
            checkpoint = scrubber.edited(routing.checkpoint, saved, scrubs=self._scrubs)
            withdrawn = {id: question.listed_by[0] for id, question in self._thread.open.items()}
            batches = [TaskWrites(*dump_record(Marker("reworded", withdrawn)))] if withdrawn else []
        else:
            new_tasks = self._paused.tasks_at(checkpoint["id"], metadata["step"] + 1)
            batches = carry(self._paused, new_tasks)
        parent_keys = self._config[lg.CONF] | saved.config[lg.CONF]
        parent: RunnableConfig = {**self._config, "configurable": parent_keys}
        store = self._store
        return (
            yield from store_checkpoint(store, lock, saved, parent, checkpoint, metadata, batches)
        )

    @property
    def _earlier_updates(self) -> list[tuple[str, Any]]:
        writes = with_latest_values(self._saved.pending_writes or (), self._without_reducer)
        updates = state_updates(PendingWrites(writes))
        return [(key, value) for key, value in updates if key not in self._untracked]

    def _after_earlier_commands(self, result: DryRun) -> ops.Op[DryRun]:
        """Earlier Commands may have left updates on the step. They go into the state first."""
        if not self._earlier_updates:
            return result
        replaced = set(self._without_reducer).intersection(result.writes)
        kept = [(key, value) for key, value in self._earlier_updates if key not in replaced]
        writes = [*kept, *result.writes.items()]
        return (yield from self._call.dry_run(self._store, self._saved, writes))

    def _conflicts(
        self, old_values: Mapping[str, Any], result: DryRun, routing: Routing
    ) -> ops.Op[EditConflicts]:
        step = self._paused
        has_work_done = bool(step.answers or step.resume_values or step.all_output)
        if routing.verdict == "unclear" or (routing.checkpoint and has_work_done):
            return EditConflicts(changes_route=True)
        # Before 1.2.9 the dry run makes no snapshot, so a carried delta write would count twice.
        written_deltas = {*result.writes, *self._written_in_step}.intersection(self._deltas)
        lacks_snapshot = not written_deltas <= result.checkpoint["channel_values"].keys()
        cannot_store = lacks_snapshot or _has_goto(result)
        if routing.verdict == "other nodes":
            return EditConflicts(cannot_carry=cannot_store)

        change = Change(old_values, (yield from self._removed_parts(old_values, result)))
        conflicts = find_conflicts(
            self._paused, change, self._subgraphs, self._without_reducer, is_update_state=True
        )
        if routing.verdict == "other inputs":
            return EditConflicts(in_send=conflicts.in_send, cannot_carry=cannot_store)
        # Nothing shows what a node has computed its own Sends from.
        may_be_outdated = routing.verdict == "no router" and change.replaces_a_value
        return conflicts._replace(
            in_send=conflicts.in_send or (may_be_outdated and has_waiting_send(self._paused)),
            cannot_carry=conflicts.cannot_carry or cannot_store,
        )

    def _removed_parts(self, keys: Collection[str], result: DryRun) -> ops.Op[set[str]]:
        if not (self._paused.has_sends or self._subgraphs):
            return set()
        # Load again, because a reducer may have changed a value in place. An empty dry run then
        # gives the old values, including those of DeltaChannels, which the checkpoint lacks.
        reloaded = yield from read_existing(self._store, self._saved.config)
        unchanged = yield from self._call.dry_run(self._store, reloaded, [])
        old = unchanged.checkpoint["channel_values"]
        new = result.checkpoint["channel_values"]
        old_parts = {part for key in keys for part in part_digests(old.get(key))}
        return old_parts - part_digests([*map(new.get, keys)])


def _check(
    config: RunnableConfig, thread: ThreadFacts, conflicts: EditConflicts = NO_CONFLICTS
) -> None:
    context = ResumeContext(_REQUEST, thread, Options(), conflicts=conflicts)
    check(str(config[lg.CONF]["thread_id"]), context)


def _has_goto(result: DryRun) -> bool:
    """Whether the values of the edit were a Command with a `goto`."""
    return any(key == lg.TASKS or key.startswith(lg.BRANCH_PREFIX) for key in result.writes)
