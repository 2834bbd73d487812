"""The first read of a top-level run: take the thread's lock, then load what the rules will need.

This is the run's only chance to wait. Everything after it, up to the first task, happens inside
LangGraph's `_first`, which is a plain function even in an async run.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._edit.checkpoints import replace_metadata
from .._edit.conflicts import (
    Change,
    changed_values,
    find_conflicts,
    has_paused_subgraph,
    part_digests,
)
from .._errors import NotAllowedError, ResumeError
from .._format.digest import Reload, digest
from .._format.marks import kept_metadata, metadata_after, user_metadata
from .._format.records import Answer
from .._format.step import Step
from .._langgraph.loop import Loop
from .._locks.base import NEW_INPUT, Need
from .._locks.lease import ANY_STORE, Advice, LockLease, wait_for_lock
from .._names import CONF, CONFIG_KEY_LEASE
from .._options import Options
from .._resume.authorize import check_allowed
from .._resume.delivery import Accepted
from .._resume.facts import (
    NO_CONFLICTS,
    UNKNOWN_SENDER,
    EditConflicts,
    ResumeContext,
    Sender,
    ThreadFacts,
)
from .._resume.history import History
from .._resume.matching import QuestionMatcher
from .._resume.messages import Refuse, needs_id_after_change
from .._resume.overlap import WaitingResume
from .._resume.request import TOO_DEEP, Request, Reviewer
from .._resume.reviews import newest
from .._resume.rules import accept, decide, refusal_error
from .._resume.task_answers import shown_for
from .._resume.unfinished import only_model_call_is_left, would_lose_a_result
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

logger = logging.getLogger("status_saver")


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
    if saved and loop.find_tool_nodes():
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
    if request.answers:
        yield from read_history(store, config, history)
        if history.wants_subgraphs():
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


# Putting a top-level run before the rule table.
#
# This happens in two parts, on either side of the moment when LangGraph applies the run's input.
# New input must be judged before, because applying it drops the paused step. An answer can only be
# judged afterwards, because a Command's `goto` changes which tasks will run.


class Admitted(NamedTuple):
    accepted: Accepted = Accepted()
    answered_ids: frozenset[str | None] | None = None
    """If waiting tasks may be skipped: the ids of the questions whose tasks must run."""
    awaiting_correction: Collection[str] = ()
    """The correctable questions whose tasks are skipped."""


class Admission:
    """Make this once the loop has loaded its checkpoint, and before it applies its input."""

    def __init__(self, loop: Loop, first: FirstRead, options: Options, reload: Reload) -> None:
        self._loop = loop
        self._first = first
        self._request = first.request
        self._reload = reload
        self._options = options
        self._command = None
        if self._request.answers and self._request.has_update_or_goto:
            self._command = digest((loop.tracked_update, loop.input.goto))
            if first.history.has_applied(self._command, loop.tracked_update):
                loop.remove_changes_from_input()
        self._old_values = self._find_old_values() if self._request.has_update else {}
        # Taken now, because a reducer may change the old values in place.
        has_own_inputs = first.paused and (first.paused.has_sends or first.subgraphs)
        self._old_parts = part_digests([*self._old_values.values()]) if has_own_inputs else set()

    def before_input(self) -> None:
        """Raises if a request that has no answer is refused."""
        history = self._first.history
        has_past = history.head or history.superseded or self._request.resumes
        if has_past and not self._request.answers:
            self._check_without_answer(NO_CONFLICTS)

    def after_input(self) -> Admitted | ResumeError:
        """A refused answer is returned and not raised, because `strict=False` only logs it."""
        conflicts = self._conflicts()
        if not self._request.answers:
            if any(conflicts):
                self._check_without_answer(conflicts)
            return Admitted()

        context = self._context(self._loop.next_tasks(), conflicts)
        decision = decide(context)
        if isinstance(decision, Refuse):
            if decision.reason == "id_required" and (what_differs := self._what_has_changed()):
                decision = needs_id_after_change(what_differs)
            return refusal_error(self._loop.thread_id, decision, context)
        accepted = accept(
            context, decision, at=ops.now(), graph=self._loop.fingerprint, command=self._command
        )
        self._authorize(context, accepted)
        for id in context.stale_ids if self._request.kind == "by id" else ():
            logger.warning("Thread %r: dropped the stale answer to %s.", self._loop.thread_id, id)
        if not self._may_skip_tasks(context, accepted):
            return Admitted(accepted)
        answered_ids = frozenset({*accepted.resent, *(answer.id for answer in accepted.answers)})
        return Admitted(
            accepted, answered_ids, context.thread.step.correctable.keys() - answered_ids
        )

    def _what_has_changed(self) -> str | None:
        """If the last answer found its question changed: the part that differs."""
        step = self._first.history.step
        last = newest(step.answers.values())
        shown = shown_for(last) if last and last.state == "held" else None
        if shown is None or len(step.open) != 1 or self._options.require_ids:
            return None
        (now,) = step.open.values()
        matcher = QuestionMatcher(self._options.match_questions, self._reload)
        return matcher.what_differs(shown, now.interrupt.value)

    def _authorize(self, context: ResumeContext, accepted: Accepted) -> None:
        latest = context.history.latest
        if self._options.authorize is None or latest is None:
            return
        thread_id = str(latest.config[CONF]["thread_id"])
        try:
            check_allowed(
                self._options.authorize, thread_id, accepted.answers, user_metadata(latest)
            )
        except NotAllowedError as error:
            logger.warning("%s Its sender is %r.", error, context.thread.reviewer.name)
            raise

    def _check_without_answer(self, conflicts: EditConflicts) -> None:
        history = self._first.history
        tasks = []
        if history.head:
            # New input is refused even if a deploy has removed the node that asked.
            tasks = [
                id
                for id, task in history.step.tasks.items()
                if task.name in self._loop.nodes or not self._request.resumes
            ]
        context = self._context(tasks, conflicts)
        decision = decide(context)
        if isinstance(decision, Refuse):
            raise refusal_error(self._loop.thread_id, decision, context)

    def _context(self, tasks: Iterable[str], conflicts: EditConflicts) -> ResumeContext:
        waited = self._first.waited
        thread = ThreadFacts(
            self._first.history,
            set(tasks),
            self._loop.nodes,
            seen=waited.seen if waited else None,
            pinned_inside=self._loop.pinned_inside,
            redirected=self._request.has_goto,
            reviewer=Reviewer(self._loop.config.get("metadata", {}), self._reload),
        )
        return ResumeContext(
            self._request,
            thread,
            self._options,
            sender=self._first.sender,
            is_running=waited is not None and waited.is_repeat,
            drops_approved_work=self._drops_approved_work(),
            closes_calls=self._closes_calls(),
            conflicts=conflicts,
        )

    def _closes_calls(self) -> bool:
        input = self._loop.input
        is_message = isinstance(input, Mapping) and bool(input.get("messages"))
        if not (is_message and self._loop.closes_dangling_calls):
            return False
        return not would_lose_a_result(self._first.history.step)

    def _drops_approved_work(self) -> bool:
        head = self._first.history.head
        answered = self._first.unfinished_answer
        if head is None or answered is None:
            return answered is not None
        return not only_model_call_is_left(head, answered.checkpoint, self._loop.read("messages"))

    def _may_skip_tasks(self, context: ResumeContext, accepted: Accepted) -> bool:
        if self._request.has_update_or_goto or self._loop.pinned_inside or context.is_fork:
            return False  # any task's question may have changed
        # An answer with no root task may be for any task.
        return all(answer.root_task for answer in accepted.answers)

    def _find_old_values(self) -> dict[str, Any]:
        loop = self._loop
        update = {key: value for key, value in loop.update.items() if key in loop.keys}
        empty = object()
        current = {key: value for key in update if (value := loop.read(key, empty)) is not empty}
        return changed_values(
            update,
            current,
            without_reducer=loop.keys_without_reducer,
            untracked=loop.untracked_keys,
            reload=self._reload,
        )

    def _conflicts(self) -> EditConflicts:
        first = self._first
        if not (first.paused and self._old_values):
            return NO_CONFLICTS
        step = first.history.step
        has_questions = self._request.answers or step.questions or step.answers
        if not (has_questions or has_paused_subgraph(step, first.subgraphs.values())):
            return NO_CONFLICTS
        removed_parts = self._old_parts
        if removed_parts:
            removed_parts = removed_parts - part_digests([*map(self._loop.read, self._old_values)])
        return find_conflicts(
            first.paused,
            Change(self._old_values, removed_parts),
            first.subgraphs,
            self._loop.keys_without_reducer,
            replaces_sends=self._request.has_goto,
        )


# Which questions the caller's own last run of a thread has shown to the caller.
#
# A script that answers in a loop sends no ids, and need not: each answer is for the question that
# the previous call returned. A repeated click in a web app looks the same in the store, but is for
# an earlier question. What tells them apart is the context. The script's calls share one, while
# each web request has its own. So every run leaves a note in a context variable.
#
# A sync gunicorn or Celery worker serves all its requests in one context. So a note also says which
# WSGI request or Celery task made it, and counts for no other.
#
# A task or a thread inherits a copy of its parent's context. The variable's dict is therefore never
# changed in place, so that one request cannot leave a note for another.

_THREADS_KEPT = 64

_by_thread: ContextVar[Mapping[str, Shown]] = ContextVar("shown")


class Shown:
    """The note of one run. It has question ids, or the id of a checkpoint at a breakpoint."""

    def __init__(self, thread_id: str) -> None:
        """Make this in the caller's context, as the run starts."""
        notes = dict(_by_thread.get({}))
        last = notes.pop(thread_id, None)
        self._request = _current_request()
        self.run_id = object()
        self.last_run_id: object = last and last.run_id
        """Identifies the caller's previous run of the thread."""
        self.before: Set[str] = frozenset()
        """What the caller has seen last. A run that shows nothing does not change that."""
        if last and last._request is self._request:
            self.before = last._ids or last.before
        self._ids: set[str] = set()

        notes[thread_id] = self
        if len(notes) > _THREADS_KEPT:
            del notes[next(iter(notes))]
        _by_thread.set(notes)

    def add(self, ids: Iterable[str]) -> None:
        self._ids.update(ids)

    def run_failed(self) -> None:
        """The caller gets an error, and not the questions."""
        self._ids = set()


def last_run_id(thread_id: str) -> object:
    """Identifies the caller's last run of the thread. None if there was none."""
    last = _by_thread.get({}).get(thread_id)
    return last and last.run_id


def _current_request() -> object:
    """The Celery task, or else the WSGI `environ`, that the call stack serves. None in a script."""
    environ = None
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "trace_task" and frame.f_globals["__name__"] == "celery.app.trace":
            return frame.f_locals.get("task_request")
        for name in _environ_names(code):
            value = frame.f_locals.get(name)
            if isinstance(value, dict) and "wsgi.version" in value:
                environ = value  # the outermost, because a middleware may pass on a copy
        frame = frame.f_back
    return environ


@functools.lru_cache(maxsize=2048)
def _environ_names(code: CodeType) -> list[str]:
    """The variables in which a function may have an `environ`. Reading `f_locals` is slow."""
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return [name for name in ("environ", "env") if name in names]
