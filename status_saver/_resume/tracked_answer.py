"""The state of one answer during a run.

An answer's record is stored before its task starts, because `interrupt()` cannot await a write in
an async run. So the record starts as "live", and what the task then does decides the final state:

    From     When                                                    To
    live     stored work depends on the answer                       settled
    live     the task fails or pauses before the question            unseen; the question is open
    live     the task finishes without asking                        unused
    live,
    settled  the task pauses without asking the matching question    held
    held     the task asks the matching question after all           live, or settled if it was
    unseen   a retry starts the task again in the same run           live

For example, a node in a subgraph gets the answer "yes", calls the `@task` `pay`, and then raises.
When `pay` finishes, the answer becomes "settled". That record is stored before the result of `pay`,
so there is no moment at which the payment is on record and "no" could still replace the "yes".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._store.records import Answer

TaskAncestry = tuple[str, ...]
"""The ids of a task's callers, outermost first, followed by the task's own id."""


@dataclass(eq=False, slots=True)
class TrackedAnswer:
    """An answer's record, together with what the current run knows about the answer."""

    record: Answer
    value: Any
    """The object that the node receives, and may change. The record has a copy of its own."""
    unsaved: dict[TrackedAnswer, None]
    """The run's ordered set of answers to store. Each change adds this answer to the set."""
    from_this_run: bool = False
    is_correction: bool = False
    ancestry: TaskAncestry = ()
    """The ancestry of the answer's task. Until there is one: the callers that are known so far."""
    copies: Sequence[RunnableConfig] = ()
    """The subgraph checkpoints that store the record too, beside the top-level checkpoint."""
    consumed: bool = False
    """`interrupt()` has returned the answer in this run."""
    was_written: bool = False
    """This run has begun to store the record."""
    failed_at: int | None = None
    """If the answer's task has failed: how many tasks the run had started by then."""

    def change(self, **fields: Any) -> None:
        self.record = self.record._replace(**fields)
        self.unsaved[self] = None

    def consume(self) -> None:
        self.consumed = True
        if self.record.missed:
            self.change(missed=False)

    def settle(self) -> None:
        if self.consumed and self.record.state == "live":
            self.change(state="settled")

    def hold(self, *, is_correctable: bool) -> None:
        record = self.record
        if record.state != "held":
            was_taken = self.consumed or not (self.from_this_run or record.missed)
            was_correctable = is_correctable and not self.consumed
            self.change(state="held", was_taken=was_taken, was_correctable=was_correctable)

    def release(self, position: int) -> None:
        """The task asks the question of this "held" answer after all."""
        is_final = self.record.was_taken and not self.record.was_correctable
        self.change(state="settled" if is_final else "live", position=position)

    def withdraw(self) -> None:
        """The task has ended without finishing. If the answer did not reach it, reopen."""
        if self.consumed or not self.record.is_active:
            return
        if self.is_correction:
            # The answer that it replaced is gone, so the question cannot go back to how it was.
            self.change(missed=True)
        elif self.from_this_run or self.record.task is None:
            self.change(state="unseen")

    def miss(self) -> bool:
        """The task was cut off. Returns whether that was before the answer had reached it."""
        is_missed = self.from_this_run and self.record.was_used and not self.consumed
        if is_missed:
            self.change(missed=True)
        return is_missed

    def restart(self) -> None:
        """A retry of its caller starts the task for the second time in this run."""
        self.failed_at = None
        if self.record.state == "unseen":
            self.change(state="live")

    def expire(self) -> None:
        """The task has finished. If the answer did not reach it, the answer never will."""
        record = self.record
        is_undelivered = self.from_this_run or (record.task is None and record.is_active)
        if is_undelivered and not self.consumed and record.state != "unused":
            self.change(state="unused")
