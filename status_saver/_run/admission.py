"""Putting a top-level run before the rule table.

This happens in two parts, on either side of the moment when LangGraph applies the run's input. New
input must be judged before, because applying it drops the paused step. An answer can only be judged
afterwards, because a Command's `goto` changes which tasks will run.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .. import _io as io
from .._edit.conflicts import Change, changed_values, find_conflicts, part_digests
from .._errors import ResumeError
from .._langgraph.loop import Loop
from .._options import Options
from .._resume.acceptance import Accepted, accept, refusal_error
from .._resume.context import NO_CONFLICTS, EditConflicts, Guards, ResumeContext
from .._resume.messages import Refuse
from .._resume.rules import decide
from .._resume.thread_facts import ThreadFacts
from .._store.digest import Reload, UnserializedValue
from .._store.next_tasks import tasks_by_id
from .start import FirstRead

logger = logging.getLogger("status_saver")


class Admitted(NamedTuple):
    accepted: Accepted = Accepted([], {}, [])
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
        self._guards = Guards(
            require_ids=options.require_ids,
            match_questions=bool(options.match_questions),
            protect_pauses=options.protect_pauses,
            protect_answers=options.protect_answers,
        )
        self._old_values = self._find_old_values() if self._request.has_update else {}
        # Taken now, because a reducer may change the old values in place.
        has_own_inputs = first.paused and (first.paused.has_sends or first.subgraphs)
        self._old_parts = part_digests([*self._old_values.values()]) if has_own_inputs else set()

    def before_input(self) -> None:
        """Raises if a request that has no answer is refused."""
        if not self._request.answers:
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
            return refusal_error(self._loop.thread_id, decision, context)
        accepted = accept(context, decision, at=io.now(), by=self._answered_by())
        for warning in accepted.warnings:
            logger.warning("Thread %r: %s", self._loop.thread_id, warning)
        if not self._may_skip_tasks(context, accepted):
            return Admitted(accepted)
        answered_ids = frozenset({*accepted.resent, *(answer.id for answer in accepted.answers)})
        return Admitted(
            accepted, answered_ids, context.thread.step.correctable.keys() - answered_ids
        )

    def _check_without_answer(self, conflicts: EditConflicts) -> None:
        history = self._first.history
        tasks = []
        if self._guards.protect_pauses and history.head:
            # New input is refused even if a deploy has removed the node that asked.
            tasks = [
                id
                for id, task in tasks_by_id(history.head, history.step).items()
                if task.name in self._loop.nodes or not self._request.resumes
            ]
        context = self._context(tasks, conflicts)
        decision = decide(context)
        if isinstance(decision, Refuse):
            raise refusal_error(self._loop.thread_id, decision, context)
        if decision.warning:
            logger.warning("Thread %r: %s", self._loop.thread_id, decision.warning)

    def _context(self, tasks: Iterable[str], conflicts: EditConflicts) -> ResumeContext:
        waited = self._first.waited
        thread = ThreadFacts(
            self._first.history,
            set(tasks),
            self._loop.nodes,
            seen=waited.seen if waited else None,
            pinned_inside=self._loop.pinned_inside,
            redirected=self._request.has_goto,
        )
        return ResumeContext(
            self._request,
            thread,
            self._guards,
            changes_thread=self._request.has_goto or bool(self._old_values),
            is_running=waited is not None and waited.is_repeat,
            drops_approved_work=self._first.drops_approved_work,
            conflicts=conflicts,
        )

    def _may_skip_tasks(self, context: ResumeContext, accepted: Accepted) -> bool:
        """An update may change any task's question.

        An answer with no root task may be for any task.
        """
        if self._request.has_update_or_goto or self._loop.pinned_inside:
            return False
        return context.pause_is_protected and all(answer.root_task for answer in accepted.answers)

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
        is_paused = self._request.answers or first.subgraphs or first.history.step.open
        if not (first.paused and self._old_values and is_paused):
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

    def _answered_by(self) -> Any:
        by = self._loop.config.get("metadata", {}).get("answered_by")
        # Metadata may hold any object. One that cannot be serialized must not fail the resume.
        can_be_stored = by is None or UnserializedValue(by, self._reload).as_stored
        return by if can_be_stored else str(by)
