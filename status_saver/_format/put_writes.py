"""What to store when a task ends, so that `pending_writes.py` reads the right state afterwards.

Savers treat INTERRUPT, RESUME and ERROR specially: a task has one write for each. But SQL savers
replace that write only if the new batch has nothing else in it. In a mixed batch they keep the old
value. Ordinary writes are never replaced.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from langgraph.checkpoint.base import PendingWrite

from .._names import (
    ERROR,
    ERROR_SOURCE_NODE,
    INTERRUPT,
    NO_WRITES,
    NULL_TASK_ID,
    REPLACEABLE,
    RESUME,
    is_overwrite,
)
from .digest import Reload, UnserializedValue, same
from .pending_writes import PendingWrites, as_questions
from .records import Write

TaskEnd = Literal["finished", "paused", "failed", "handled"]


def how_task_ended(writes: Sequence[Write]) -> TaskEnd:
    """Read from the batch that LangGraph makes as a task ends. "handled" is a failure too."""
    if not writes:
        return "finished"
    if writes[0][0] == INTERRUPT:
        return "paused"
    last_channel = writes[-1][0]
    if last_channel == ERROR_SOURCE_NODE:
        return "handled"
    return "failed" if last_channel == ERROR else "finished"


def batches(writes: Sequence[Write], task: str) -> list[Sequence[Write]]:
    """The batches to store in place of `writes`, in order. This applies to every caller."""
    if not writes:
        return []  # the task wrote only untracked values; MongoDB raises on an empty batch
    for channel, _ in writes:
        if channel in REPLACEABLE:
            return _batches_with_special_writes(writes, task)
    return [writes]


def _batches_with_special_writes(writes: Sequence[Write], task: str) -> list[Sequence[Write]]:
    is_ours = writes[0][0] == RESUME and isinstance(writes[0][1], dict)  # a task's is a list
    if task == NULL_TASK_ID or is_ours:
        return [writes]
    channels = [channel for channel, _ in writes]
    special = list({write[0]: write for write in writes if write[0] in REPLACEABLE}.values())
    if ERROR_SOURCE_NODE in channels:
        # An error handler continues from the task's output. The second batch replaces an old error.
        return [writes, special]
    if channels[-1] == ERROR:
        # If there is output too, the node returned and its router raised. Stored, that output would
        # make the task count as finished, and its edges would never be followed.
        return [special]
    if ERROR in channels or INTERRUPT in channels:
        return [writes]
    return _batches_after_answers(writes, special)


def _batches_after_answers(writes: Sequence[Write], resume: list[Write]) -> list[Sequence[Write]]:
    """For a task that has received answers, and has now finished."""
    if all(channel == RESUME for channel, _ in writes):
        writes = [*writes, (NO_WRITES, None)]  # before 1.2.13 such a task counted as unfinished
    answers = resume[0][1]
    has_older_resume = isinstance(answers, list) and len(answers) > 1
    # The output goes first, so that a crash between the two batches leaves a finished task.
    return [writes, resume] if has_older_resume else [writes]


def amend(
    writes: Sequence[Write],
    task: str,
    step: PendingWrites,
    reload: Reload,
    *,
    recorded: bool,
    awaits_correction: bool = False,
    failed_before: bool = False,
) -> Sequence[Write]:
    """A run's batch, adjusted to the `step` that the run loaded. Empty if nothing would change.

    Args:
        recorded: The task's answers have records of their own.
        awaits_correction: The task lists a correctable question, and so must keep its error.
        failed_before: The task failed earlier in this run, and a retry has started it again.
    """
    by_channel = dict(writes)
    if ERROR in by_channel:
        keeps_resume = not recorded or ERROR_SOURCE_NODE in by_channel
        return _amend_failure(writes, reload, keeps_resume=keeps_resume)
    if INTERRUPT not in by_channel:
        return writes
    if failed_before or (step.failed(task) and not awaits_correction):
        return [*writes, (ERROR, None)]
    stored_answers = step.resume_values.get(task, [])
    same_questions = same(as_questions(by_channel[INTERRUPT]), step.asked.get(task, ()))
    if not (task in step.output and same_questions):
        return writes
    return [] if same(by_channel.get(RESUME, stored_answers), stored_answers) else writes


def _amend_failure(writes: Sequence[Write], reload: Reload, *, keeps_resume: bool) -> list[Write]:
    amended = []
    for channel, value in writes:
        is_error = channel == ERROR and value is not None
        if is_error and _loses_its_text(value, reload):
            amended.append((ERROR, repr(value)))
        elif channel != RESUME or keeps_resume:
            # With RESUME stored, "raised on answer 1" and "failed on the way to question 2" would
            # look alike. The answer's record tells them apart only if RESUME is left as it was.
            amended.append((channel, value))
    return amended


def _loses_its_text(error: object, reload: Reload) -> bool:
    """Some serializers load an error as a dict, or as None, which would read as a cleared error."""
    loaded = UnserializedValue(error, reload).as_stored
    return any(not isinstance(each, str | BaseException) for each in loaded)


# The writes that callers' Commands have left on a step, where a later one replaces an earlier one.
#
# LangGraph applies all of a step's Commands together, whenever it loads the step. If one Command
# sets `assignee` to "bob" and the next sets it to "cy", that raises `InvalidUpdateError`, and goes
# on raising. A stored write cannot be removed, so the earlier one is muted wherever the step is
# loaded.


def repeats_a_key(writes: Iterable[PendingWrite]) -> bool:
    channels = [channel for task, channel, _ in writes if task == NULL_TASK_ID]
    return len(set(channels)) < len(channels)


def with_latest_values(
    writes: Sequence[PendingWrite], without_reducer: Collection[str], coming: Iterable[Write] = ()
) -> list[PendingWrite]:
    """A muted write keeps its place, because a saver identifies a write by its index.

    Args:
        coming: The update of a Command that is about to be applied after `writes`.
    """
    replaced = {key for key, value in coming if key in without_reducer or is_overwrite(value)}
    kept = []
    for task, channel, value in reversed(writes):
        is_muted = task == NULL_TASK_ID and channel in replaced
        kept.append((task, NO_WRITES, None) if is_muted else (task, channel, value))
        if task == NULL_TASK_ID and (channel in without_reducer or is_overwrite(value)):
            replaced.add(channel)
    return kept[::-1]
