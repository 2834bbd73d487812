"""Puts a thread and what was sent to it before the rules, as a run does."""

from status_saver import AmbiguousResumeError, ResumeError
from status_saver._core.answers import Situation, route
from status_saver._core.history import History

from .rows import linked, saved, task

UNCLEAR = ("several_open", "unclear")


class Refused:
    """Errors have no reason yet, so this equals each reason that its class stands for."""

    def __init__(self, error):
        self.unclear = isinstance(error, AmbiguousResumeError)

    def __eq__(self, reason):
        return isinstance(reason, str) and (reason in UNCLEAR) == self.unclear


def outcome(thread, resume, *, subgraphs=(), moved=False, every_step=True, **sent):
    """The answers that are delivered, by id, or the reason for the refusal."""
    head, *parents = linked(*thread) or [None]
    history = History(head, resume, every_step=every_step)
    while history.wanted():
        history.add(parents.pop(0))
    if moved:
        history.compare(saved(id="later"))
    if history.wants_subgraphs():
        for each in subgraphs:
            history.add_subgraph(each)
    tasks = [task(channel[-1]) for channel in head.checkpoint["channel_values"]] if head else []
    names = {"changes": "has_effect", "seen": "arrival"}
    sent = {names.get(name, name): value for name, value in sent.items()}
    try:
        plan = route(resume, Situation("order", history, history.step, tasks, **sent))
    except ResumeError as error:
        return Refused(error)
    return {answer.id: answer.value for answer in plan.accepted}
