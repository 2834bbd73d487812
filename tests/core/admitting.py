"""Puts a thread and what was sent to it before the admission table, as a run does."""

from langgraph.types import Command

from status_saver._options import Options
from status_saver._resume.facts import NO_CONFLICTS, ResumeContext, Sender, ThreadFacts
from status_saver._resume.history import History
from status_saver._resume.messages import Refuse
from status_saver._resume.request import Request, Reviewer
from status_saver._resume.rules import accept, decide

from .rows import linked, saved, task

NOW = "2026-01-02T03:04:05+00:00"


def read(thread, input, *, subgraphs=(), every_step=True, superseded=False, turn=False, **facts):
    """The request, its history, and how many checkpoints that took beside the head."""
    head, *parents = linked(*thread) or [None]
    request, loads = Request.of(input, lambda value: value), 0
    facts.setdefault("latest", saved(id="later") if superseded else None)
    history = History(head, request, every_step=every_step, **facts)
    history.reads_turn = turn
    while request.answers and history.wanted():
        history.add(parents[loads])
        loads += 1
    if request.answers and history.wants_subgraphs():
        for each in subgraphs:
            history.add_subgraph(each)
    return request, history, loads


def case(thread, resume, *, changes=False, goto=(), moved=False, seen=None, **more):
    """`resume` may be the whole input. `nodes` are those that are deployed, and `tasks` next.

    Unless `options` are given, an answer without an id is not suspected of being a late one.
    """
    update = {"amount": 1} if changes else None
    input = more.pop("input", Command(resume=resume, update=update, goto=goto))
    options = Options(**more.pop("options", {"require_ids": False}))
    edit, sender = more.pop("edit", NO_CONFLICTS), more.pop("sender", Sender())
    more["turn"] = options.require_ids is None
    nodes, tasks = more.pop("nodes", "tu"), more.pop("tasks", None)
    reviewer = Reviewer(more.pop("metadata", {}))
    pinned_inside, is_running = more.pop("pinned_inside", False), more.pop("repeat", False)
    request, history, _ = read(thread, input, superseded=moved, waited=seen is not None, **more)
    if tasks is None:
        triggers = thread[0].checkpoint["channel_values"] if thread else ()
        tasks = [task(channel[-1]) for channel in triggers if channel[-1] in nodes]
    found = ThreadFacts(
        history,
        tasks,
        nodes,
        seen=seen,
        pinned_inside=pinned_inside,
        redirected=bool(goto),
        reviewer=reviewer,
    )
    return ResumeContext(
        request,
        found,
        options,
        sender=sender,
        conflicts=edit,
        is_running=is_running,
    )


def admitted(*args, **kwargs):
    c = case(*args, **kwargs)
    return accept(c, decide(c), at=NOW)


def outcome(*args, **kwargs):
    """The answers that are delivered, by id, or the reason for the refusal."""
    if isinstance(then := decide(case(*args, **kwargs)), Refuse):
        return then.reason
    return {answer.id: answer.value for answer in admitted(*args, **kwargs).answers}
