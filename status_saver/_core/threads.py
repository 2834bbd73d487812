"""The status of a thread from its last checkpoint, with no graph at hand.

Work is left if a Send is stored, or a trigger channel is ready and newer than what its node has
seen. `updated_channels` will not do: edits and forks leave it out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, cast, get_args

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.constants import END, START
from langgraph.types import Interrupt, Send

from .._langgraph.names import (
    BRANCH_PREFIX,
    CONF,
    DELTA_COUNTERS,
    JOIN_PREFIX,
    PULL,
    PUSH,
    RETURN,
    TASKS,
    task_id,
)
from .codec import CANCELLED, Write, split_loss
from .cursor import Position
from .step import Step, TaskStatus, handlers, id_of

ThreadState = Literal["waiting", "failed", "pending", "done"]
_Reason = Literal["running", "breakpoint", "edited", "stopped", "unknown", "cancelled"]
STATES: tuple[ThreadState, ...] = get_args(ThreadState)

# LangGraph's own keys, and those that are about one run. A resume under the last `run_id` would be
# taken for that run, and under the last `answered_by` go on record in that person's name.
_NOT_THE_THREADS = frozenset(
    {"source", "step", "parents", "writes", DELTA_COUNTERS, "thread_id", "run_id", "answered_by"}
)
EDITS = ("update", "fork")  # the sources of a checkpoint that no step has made
_PRIVATE = ("__", "checkpoint_", "langgraph_", "ls_", "lc_")


@dataclass(frozen=True, slots=True, kw_only=True)
class ThreadStatus:
    """Where a thread stands, as the store shows it."""

    thread_id: str
    state: ThreadState
    """`waiting` for an answer, `failed`, `pending` (a breakpoint, crash or live run) or `done`."""
    next: tuple[str, ...]
    """The nodes of the open step that have not finished."""
    interrupts: tuple[Interrupt, ...]
    """The open questions, in subgraphs too, and those whose answer can be corrected."""
    tasks: dict[str, TaskStatus]
    """The tasks of the open step, by id."""
    updated_at: datetime
    """When its last checkpoint was made."""
    reason: _Reason | None = None
    """`running` in any state. Else why it is `pending`, or that it was `cancelled`."""
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The app's own metadata on its last checkpoint, without `answered_by`."""
    cursor: str = ""
    """Pass it to `threads` as `after`, for the page that follows this thread."""

    @property
    def config(self) -> RunnableConfig:
        """A new config that resumes the thread, and keeps its metadata."""
        return {"configurable": {"thread_id": self.thread_id}, "metadata": dict(self.metadata)}


class Scheduled(NamedTuple):
    name: str
    path: tuple[str, ...]  # the rest of what its id is made from
    arg: Any = None


def thread_status(saved: CheckpointTuple) -> ThreadStatus:
    """Only the lock can tell a live run from a dead one, so the reason of either is `unknown`."""
    step = Step(saved.pending_writes)
    own = own_tasks(saved, step)
    tasks = {id: step.status(id) for id in step.output if id not in own}
    for id, task in own.items():
        tasks[id] = step.status(id, task.name, _lost(task, step.output.get(id)))
    for id in filter(step.recovered, step.errors):
        tasks[id] = dataclasses.replace(tasks[id], error=None)

    # In the order of `get_state`, then those that only a `@task` or an error handler lists.
    taken_over, open = handlers(saved, step), step.open_among(own)
    listed = {id_of(q): q for id in own for q in step.listed(taken_over.get(id, id))}
    listed |= {id: q.interrupt for id, q in (open | step.correctable).items() if id not in listed}
    # The error of a `@task` that its caller caught is no failure of the thread's.
    suspects = [*own, *step.output] if step.handled or not own else own
    state: ThreadState
    if open:
        state = "waiting"
    elif any(step.failed(id) and not step.was_cancelled(id) for id in suspects):
        state = "failed"
    else:
        state = "pending" if own else "done"
    thread_id = str(saved.config[CONF]["thread_id"])
    return ThreadStatus(
        thread_id=thread_id,
        state=state,
        next=tuple(task.name for id, task in own.items() if not step.finished(id)),
        interrupts=tuple(listed.values()),
        tasks=tasks,
        updated_at=time_of(saved.checkpoint["ts"]),
        reason=_reason(saved, step, state),
        metadata=user_metadata(saved),
        cursor=Position(saved.checkpoint["id"], thread_id).cursor,
    )


def _reason(saved: CheckpointTuple, step: Step, state: ThreadState) -> _Reason | None:
    if state != "pending":
        return "cancelled" if state == "done" and cancelled_step(saved) else None
    if saved.metadata.get("source") in EDITS and not (step.unfinished or step.at_breakpoint):
        return "edited"
    return "breakpoint" if step.at_breakpoint else "unknown"


def last_activity(saved: CheckpointTuple) -> datetime:
    """When the checkpoint was made, or last given an answer."""
    times = (answer.at for answer in Step(saved.pending_writes).answers.values() if answer.at)
    return max(map(time_of, (saved.checkpoint["ts"], *times)))


def time_of(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def cancelled_step(saved: CheckpointTuple) -> str | None:
    """If `cancel` made this checkpoint, the id of the one whose step it ended."""
    return cast("str | None", saved.metadata.get(CANCELLED))


def user_metadata(saved: CheckpointTuple) -> dict[str, Any]:
    """What the app put into a checkpoint's metadata, and means for the whole thread."""
    items = saved.metadata.items()
    return {k: v for k, v in items if k not in _NOT_THE_THREADS and not k.startswith(_PRIVATE)}


def shows_triggers(checkpoint: Checkpoint) -> bool:
    """False for a graph that is built directly on `Pregel`."""
    return any(c == START or c.startswith(BRANCH_PREFIX) for c in checkpoint["channel_versions"])


def may_have_stopped(saved: CheckpointTuple, step: Step) -> bool:
    """False if the store shows that the thread is finished, or that it paused in good order."""
    if step.any_failed or not shows_triggers(saved.checkpoint):
        return True
    if any(step.can_correct(answer) or answer.id in step.questions for answer in step.unfinished):
        return True
    if step.at_breakpoint or not (own := own_tasks(saved, step)):
        return False
    return not step.open or not all(step.over(task) or step.waiting(task) for task in own)


def may_have_run_last(saved: CheckpointTuple, parent: CheckpointTuple | None) -> list[str]:
    """The nodes of the step before, or all that have run if that step was not stored."""
    if parent and parent.metadata.get("step", -1) + 1 == saved.metadata.get("step"):
        return [
            task.name for task in scheduled(parent.checkpoint, Step(parent.pending_writes).input)
        ]
    return [node for node in saved.checkpoint["versions_seen"] if not node.startswith("__")]


def scheduled(checkpoint: Checkpoint, input: Iterable[Write]) -> list[Scheduled]:
    """The tasks of the step after `checkpoint`, given what Commands wrote to it."""
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    seen = checkpoint["versions_seen"]
    input = list(input)
    sends = [value for channel, value in input if channel == TASKS] or values.get(TASKS) or ()
    tasks = [
        Scheduled(send.node, (PUSH, str(n)), send.arg)
        for n, send in enumerate(sends)
        if isinstance(send, Send)
    ]
    if START in values and START in versions:
        # In the functional API the input goes straight to the entrypoint.
        name = next((n for n in seen if START in seen[n] and not n.startswith("__")), START)
        if _is_newer(versions[START], seen.get(name, {}).get(START)):
            tasks.append(Scheduled(name, (PULL, START), values[START]))

    nodes = {_target(channel) for channel, _ in input if channel.startswith(BRANCH_PREFIX)}
    triggers: dict[str, set[str]] = {}
    for channel, version in versions.items():
        if channel.startswith((BRANCH_PREFIX, JOIN_PREFIX)):
            node = _target(channel)
            triggers.setdefault(node, set()).add(channel)
            ready = channel in values and _is_ready(channel, values[channel])
            if ready and _is_newer(version, seen.get(node, {}).get(channel)):
                nodes.add(node)
    for node in sorted(nodes - {END}):
        channels = sorted({BRANCH_PREFIX + node, *triggers.get(node, ())})
        tasks.append(Scheduled(node, (PULL, *channels)))
    return tasks


def own_tasks(saved: CheckpointTuple, step: Step) -> dict[str, Scheduled]:
    """The step's own tasks by id."""
    checkpoint, number = saved.checkpoint, saved.metadata.get("step", -1) + 1
    own = {
        task_id(checkpoint["id"], number, task.name, *task.path): task
        for task in scheduled(checkpoint, step.input)
    }
    # An id also depends on what the store may not show: the name of an entrypoint, or a join that
    # nothing has reached yet. Writes that no other task accounts for must be that task's.
    unmatched = [id for id in own if id not in step.output and own[id].path[0] == PULL]
    strays = [id for id in step.output if id not in own]
    if len(unmatched) == 1 and (stray := next(_likeliest(step, strays, own[unmatched[0]]), None)):
        return {stray if id == unmatched[0] else id: task for id, task in own.items()}
    return own


def _likeliest(step: Step, strays: list[str], task: Scheduled) -> Iterator[str]:
    """The strays that could be `task`, and not a `@task` that another one called."""
    returned = {id: [channel for channel, _ in step.output[id]] for id in strays}
    if task.path == (PULL, START):
        yield from (id for id in strays if END in returned[id])
        yield from (id for id in strays if step.failed(id) and not step.open)
        yield from (id for id in strays if not step.finished(id))
    elif len(strays) == 1 and step.finished(strays[0]) and RETURN not in returned[strays[0]]:
        yield strays[0]


def _lost(task: Scheduled, output: list[Write] | None) -> tuple[str, ...]:
    if not output:
        loss = split_loss(task.arg)[1]
        return loss.keys if loss else ()
    sent = [getattr(send, "arg", None) for channel, send in output if channel == TASKS]
    losses = [split_loss(arg)[1] for arg in sent]
    return tuple(dict.fromkeys(key for loss in losses if loss for key in loss.keys))


def _target(channel: str) -> str:
    return channel.rpartition(":")[2]


def _is_ready(channel: str, value: Any) -> bool:
    if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], bool):
        value, released = value  # a deferred node's
        if not released:
            return False
    if channel.startswith(BRANCH_PREFIX):
        return True
    # Names may hold a "+" themselves, so compare the pieces.
    sources = channel[len(JOIN_PREFIX) :].rpartition(":")[0]
    return sorted("+".join(value).split("+")) == sorted(sources.split("+"))


def _is_newer(version: Any, seen: Any) -> bool:
    return seen is None or bool(version > seen)
