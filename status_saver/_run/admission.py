"""Puts a top-level run before the rule table.

This happens in two parts, on either side of the moment when LangGraph applies the run's input.
New input must be judged before, because applying it drops the paused step. An answer can only be
judged afterwards, because a Command's `goto` changes which tasks will run.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from .. import _ops as ops
from .._edit.conflicts import (
    Change,
    changed_values,
    find_conflicts,
    has_paused_subgraph,
    part_digests,
)
from .._errors import NotAllowedError, ResumeError
from .._format.digest import Reload, digest
from .._format.marks import user_metadata
from .._langgraph.loop import Loop
from .._names import CONF
from .._options import Options
from .._resume.authorize import check_allowed
from .._resume.delivery import Accepted
from .._resume.facts import (
    NO_CONFLICTS,
    EditConflicts,
    ResumeContext,
    ThreadFacts,
)
from .._resume.matching import QuestionMatcher
from .._resume.messages import Refuse, needs_id_after_change
from .._resume.request import Reviewer
from .._resume.reviews import newest
from .._resume.rules import accept, check, decide, refusal_error
from .._resume.task_answers import shown_for
from .._resume.unfinished import only_model_call_is_left, would_lose_a_result
from .start import FirstRead

logger = logging.getLogger("status_saver")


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
        check(self._loop.thread_id, self._context(tasks, conflicts))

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
