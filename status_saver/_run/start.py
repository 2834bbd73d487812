"""The first read of a top-level run: take the thread's lock, then load what the rules will need.

This is the run's only chance to wait. Everything after it, up to the first task, happens inside
LangGraph's `_first`, which is a plain function even in an async run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._edit.checkpoints import replace_metadata
from .._errors import ResumeError
from .._format.marks import kept_metadata, metadata_after, user_metadata
from .._format.records import Answer
from .._format.step import Step
from .._langgraph.loop import Loop
from .._locks.base import NEW_INPUT, Need
from .._locks.lease import ANY_STORE, Advice, LockLease, wait_for_lock
from .._names import CONF, CONFIG_KEY_LEASE
from .._options import Options
from .._resume.facts import (
    UNKNOWN_SENDER,
    Sender,
)
from .._resume.history import History
from .._resume.overlap import WaitingResume
from .._resume.request import TOO_DEEP, Request
from .._store.reads import (
    check_not_pruned,
    config_at,
    find_unfinished_answer,
    has_question_or_approved_work,
    head_config,
    read_all_subgraphs,
    read_history,
    read_last_review,
    read_subgraphs,
)
from .._store.store import Store
from .run_lock import NO_LOCK, HeldRunLock, RunLock, calling_lock, wait_as_new_input
from .shown import Shown


class FirstRead(NamedTuple):
    request: Request
    history: History
    shown: Shown | None = None
    sender: Sender = UNKNOWN_SENDER
    lock: RunLock = NO_LOCK
    waited: WaitingResume | None = None
    """Set if another run had the thread when this run arrived."""
    latest_id: str = ""
    """The id of the thread's latest checkpoint, if the config named a checkpoint."""
    paused: Step | None = None
    """The step that the Command's `update` must be checked against."""
    subgraphs: Mapping[str, CheckpointTuple] = {}
    """The subgraphs that the tasks of `paused` have started."""
    unfinished_answer: CheckpointTuple | None = None
    """For new input: the checkpoint of an answer from which work is left."""
    earlier_reviews: Sequence[Answer] = ()
    """For an agent that is between a batched review and its tools: the answers to that review."""
    kept_metadata: Mapping[str, Any] = {}
    """The thread's own keys that the caller does not pass. New checkpoints get them."""
    change_metadata: ops.Op[None] | None = None
    """Stores the caller's new metadata on the loaded checkpoint, should the run stay there."""


def first_read(
    store: Store,
    config: RunnableConfig,
    loop: Loop,
    options: Options,
) -> ops.Op[FirstRead]:
    request = Request.of(loop.input, store.reload)
    if request.is_too_deep:
        raise ResumeError(loop.thread_id, TOO_DEEP, reason="too_deep")
    shown = Shown(loop.thread_id)
    lock, waited = yield from _take_lock(store, config, loop, options, request, shown)

    saved = yield from store.get(config)
    latest = None
    if config[CONF].get("checkpoint_id"):
        latest = yield from store.get(config_at(config, None))
        if saved or not request.answers:  # the rules know what became of a pruned question
            yield from check_not_pruned(store, config, saved, latest, loop.delta_keys)
    if saved:
        loop.convert_joins(saved.checkpoint)
        if not request.resumes and loop.reenters(saved.metadata):
            request = Request("no answer", {})
    history = History(
        saved, request, every_step=loop.stores_every_step, latest=latest, waited=bool(waited)
    )
    latest_id = latest.checkpoint["id"] if latest else ""
    first = FirstRead(request, history, shown, lock=lock, waited=waited, latest_id=latest_id)

    if not request.resumes:
        newest = latest or saved
        is_fork = saved and history.superseded  # that leaves the work behind on purpose
        if newest is None or is_fork or not options.protect_answers:
            return first
        answered = yield from find_unfinished_answer(store, config, newest)
        return first._replace(unfinished_answer=answered)

    first = _with_metadata(first, store, config)
    if saved and loop.tool_nodes:
        first = first._replace(earlier_reviews=(yield from read_last_review(store, config, saved)))
    named = yield from _read_named_checkpoint(store, config, history)
    is_inside_latest = loop.pinned_inside and not history.superseded
    if named and is_inside_latest and (yield from _continues_an_edit(store, named, request)):
        loop.unpin()  # or LangGraph would fork the parent, and start the subgraph afresh
    if request.kind == "without id":
        named_step = Step(named) if named else None
        first = first._replace(sender=Sender(shown.before, named_step))
        was_shown = history.step.open and shown.before >= history.step.open.keys()
        history.reads_turn = options.require_ids is None and not was_shown
    if request.answers and history.wanted():
        yield from read_history(store, config, history)
    if request.answers and history.wants_subgraphs():
        yield from read_all_subgraphs(store, config, history, loop.node_facts)
    if request.has_update and saved:
        paused = history.step.in_graph(loop.node_facts)
        subgraphs = yield from read_subgraphs(store, config, paused)
        return first._replace(paused=paused, subgraphs=subgraphs)
    return first


def _with_metadata(first: FirstRead, store: Store, config: RunnableConfig) -> FirstRead:
    latest = first.history.latest
    if latest is None:
        return first
    stored = user_metadata(latest)
    wanted = metadata_after(stored, config)
    change = None
    if wanted != stored and not first.history.superseded and store.stores_metadata:
        where = config_at(head_config(config), latest.checkpoint["id"])
        change = replace_metadata(store, where, wanted)
    return first._replace(kept_metadata=kept_metadata(stored, config), change_metadata=change)


def _read_named_checkpoint(
    store: Store, config: RunnableConfig, history: History
) -> ops.Op[CheckpointTuple | None]:
    """The checkpoint that the config names, which may be that of a subgraph."""
    keys = config[CONF]
    ns, id = max((keys.get("checkpoint_map") or {"": None}).items(), key=lambda item: len(item[0]))
    if not ns:
        is_named = history.head and keys.get("checkpoint_id") == history.head.checkpoint["id"]
        return history.head if is_named else None
    inside: RunnableConfig = {CONF: {**keys, "checkpoint_ns": ns, "checkpoint_id": id}}
    saved = yield from store.get(inside)
    if saved is None:
        latest = yield from store.get(config_at(inside, None))
        yield from check_not_pruned(store, inside, None, latest, ())
    return saved if saved and saved.checkpoint["id"] == id else None


def _continues_an_edit(store: Store, saved: CheckpointTuple, request: Request) -> ops.Op[bool]:
    """Whether `update_state` made this checkpoint, and its graph has made none since.

    Once a task has finished on an answer, `invoke(None)` there asks for a replay, as it does
    anywhere.
    """
    step = Step(saved)
    is_replay = not request.answers and any(map(step.finished, step.resume_values))
    if is_replay or saved.metadata.get("source") != "update":
        return False
    latest = yield from store.get(config_at(saved.config, None))
    return latest is not None and latest.checkpoint["id"] == saved.checkpoint["id"]


def _take_lock(
    store: Store,
    config: RunnableConfig,
    loop: Loop,
    options: Options,
    request: Request,
    shown: Shown,
) -> ops.Op[tuple[RunLock, WaitingResume | None]]:
    handover = config[CONF].get(CONFIG_KEY_LEASE)
    if handed_over := handover and handover.take():
        return HeldRunLock(loop, handed_over, shown.run_id), None
    if store.locks is None:
        return NO_LOCK, None

    lease = yield from store.locks.lease(config, _need_of(request, options))
    lock = HeldRunLock(loop, lease, shown.run_id)  # first, so that any failure releases the lease
    holder = lease.holder()
    callers = calling_lock()
    if holder and isinstance(callers, HeldRunLock) and callers.covers(holder, loop):
        return lock, None
    if request.resumes:
        watcher = _ThreadWatcher(store, config, loop, request, lease)
        yield from wait_for_lock(lease, options.lock_timeout, watcher.before_retry)
        return lock, watcher.waited

    def may_stop_a_stream() -> ops.Op[bool]:
        """Not for input that would then be refused."""
        is_guarded = options.guards_new_input and not loop.closes_dangling_calls
        latest = is_guarded and (yield from store.get(config_at(config, None)))
        return not (latest and (yield from has_question_or_approved_work(store, config, latest)))

    yield from wait_as_new_input(lease, options.lock_timeout, shown.last_run_id, may_stop_a_stream)
    return lock, None


def _need_of(request: Request, options: Options) -> Need:
    if not request.resumes:
        return NEW_INPUT
    return Need(
        is_required=options.protect_answers,
        may_start_thread=request.has_update_or_goto and not request.answers,
        ends_dead_run=request.kind == "no answer" and not request.has_update_or_goto,
    )


class _ThreadWatcher:
    """Reads the thread for a `WaitingResume`, between attempts to take the lock."""

    def __init__(
        self,
        store: Store,
        config: RunnableConfig,
        loop: Loop,
        request: Request,
        lease: LockLease,
    ) -> None:
        self.waited: WaitingResume | None = None
        self._store = store
        self._config = config
        self._loop = loop
        self._request = request
        self._lease = lease
        self._holder_on_arrival = lease.holder()

    def before_retry(self, elapsed: float) -> ops.Op[Advice]:
        if self.waited is None:
            holder = self._local_holder()
            self.waited = WaitingResume(self._request, holder.streamed.copy() if holder else None)
        if self.waited.should_look(elapsed):
            saved = yield from self._store.get(config_at(self._config, None))
            every_step = self._loop.stores_every_step
            history = History(saved, self._request, every_step=every_step, waited=True)
            yield from read_history(self._store, self._config, history)
            self.waited.look(history, elapsed)
        if self.waited.is_repeat:
            return "stop waiting"
        return "try" if self.waited.may_take_lock else "not yet"

    def _local_holder(self) -> LockLease | None:
        """The run in this process that holds the thread, if it is certainly on the same store."""
        lease = self._lease
        holder = lease.holder() or self._holder_on_arrival
        if holder is None or holder is lease:
            return None
        may_be_on_another_store = lease.lock.store == ANY_STORE and holder.owner is not lease.owner
        return None if may_be_on_another_store else holder
