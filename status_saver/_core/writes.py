"""What to store for a task's batch of writes, so that its rows read true afterwards."""

from __future__ import annotations

from collections.abc import Sequence

from .._langgraph.names import (
    ERROR,
    ERROR_SOURCE_NODE,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    REPLACEABLE,
    RESUME,
)
from .codec import Write, is_record
from .step import Step, as_questions
from .values import Live, Reload, same


def batches(writes: Sequence[Write], task: str) -> list[Sequence[Write]]:
    """The batches to store in place of `writes`, in order. This holds for any caller."""
    for channel, _ in writes:
        if channel in REPLACEABLE:
            break
    else:
        # An empty batch is that of a task which wrote only untracked values, and will run again.
        return [writes] if writes else []
    if task == NULL_TASK_ID or is_record(*writes[0]):
        return [writes]

    channels = [channel for channel, _ in writes]
    control = list({write[0]: write for write in writes if write[0] in REPLACEABLE}.values())
    if ERROR_SOURCE_NODE in channels:
        # The handler goes on with the task's output. The second batch replaces an older error.
        return [writes, control]
    if channels[-1] == ERROR:
        # Output followed by an error is that of a node whose router failed: stored, it would read
        # as finished. An error followed by output is a copy of a task that failed, then succeeded.
        return [control]
    if ERROR in channels or INTERRUPT in channels:
        return [writes]

    if all(channel == RESUME for channel in channels):
        writes = [*writes, (NO_WRITES, None)]
    answers = control[0][1]
    # A mixed batch leaves an older RESUME in place. Output goes first, so that a crash between the
    # two leaves a finished task.
    return [writes, control] if isinstance(answers, list) and len(answers) > 1 else [writes]


def amend(
    writes: Sequence[Write],
    task: str,
    step: Step,
    reload: Reload,
    *,
    recorded: bool,
    awaits_correction: bool = False,
    failed_before: bool = False,
) -> Sequence[Write]:
    """A run's batch, given the `step` that it loaded. Empty if the store holds it already.

    `recorded` says that the task's answers have records of their own, and `awaits_correction` that
    it lists a question whose node raised, and was not run again.
    """
    new = dict(writes)
    if ERROR in new:
        if Live(new[ERROR], reload).as_stored == (None,):  # which would read as a cleared error
            writes = [(c, repr(value) if c == ERROR else value) for c, value in writes]
        if recorded and ERROR_SOURCE_NODE not in new:
            # Else "raised on answer 1" and "failed on the way to question 2" are stored alike.
            return [write for write in writes if write[0] != RESUME]
    elif INTERRUPT in new and failed_before:  # in this run, and a retry has started it again
        return [*writes, (ERROR, None)]
    elif INTERRUPT in new and task in step.output:
        if step.failed(task) and not awaits_correction:
            return [*writes, (ERROR, None)]
        given = step.given.get(task, [])
        unchanged = same(as_questions(new[INTERRUPT]), step.asked.get(task, ()))
        if unchanged and same(new.get(RESUME, given), given):
            return []
    return writes
