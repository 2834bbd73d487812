"""What a reader that is not a run is shown of a checkpoint."""

from __future__ import annotations

import operator

from langgraph.checkpoint.base import CheckpointTuple, PendingWrite

from .._langgraph.names import CONTROL, ERROR, ERROR_SOURCE_NODE, INTERRUPT, RESUME
from .step import Step, handlers

_CHANNEL = operator.itemgetter(1)


def view(saved: CheckpointTuple, *, latest: bool, for_state: bool) -> CheckpointTuple:
    """The latest state has the questions that are listed now; an earlier one, all that were asked.

    `get_state` is also spared errors that are past, and the answers of unfinished tasks, which it
    takes for output before 1.2.13. It knows no error handler's task, so a handler's questions are
    shown as those of the task that it took over.
    """
    if not saved.pending_writes or CONTROL.isdisjoint(map(_CHANNEL, saved.pending_writes)):
        return saved
    step = Step(saved.pending_writes)
    shown = {task: step.listed(task) for task in step.output} if latest else dict(step.asked)
    taken_over = handlers(saved, step) if for_state and step.handled else {}
    asking = {task: shown[handler] for task, handler in taken_over.items() if shown.get(handler)}
    shown |= asking

    def keeps(task: str, channel: str) -> bool:
        if channel == INTERRUPT:
            return False
        if not for_state or task not in step.output:
            return True
        if channel == RESUME:
            return step.finished(task)
        if channel == ERROR:
            return not (latest and step.recovered(task))
        return not (channel == ERROR_SOURCE_NODE and task in asking)

    rows: list[PendingWrite] = []
    for row in saved.pending_writes:
        task = str(row[0])
        if row[1] == INTERRUPT and shown.get(task) is step.asked.get(task):
            rows.append(row)  # as it was stored, which may be no list
            shown.pop(task, None)
        elif keeps(task, row[1]):
            rows.append(row)
    rows += [(task, INTERRUPT, list(questions)) for task, questions in shown.items() if questions]
    return saved._replace(pending_writes=rows)
