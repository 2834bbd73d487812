"""The first thing that a loop does with its checkpoint: decide whether and how it may resume."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from langgraph.types import Command

from .. import _langgraph as lg
from .._errors import StaleResumeError
from .._rules import answers as rules
from .._rules.history import History
from .._rules.records import Answer
from .._rules.status import Step
from . import facts

logger = logging.getLogger("status_saver")


@dataclass(slots=True)
class Request:
    """What a top-level run was asked to do, and what its first read found out about it."""

    thread_id: str
    resumes: bool  # its input is None or a Command
    answer: Any  # the Command's `resume`; None if there is none
    every_step: bool  # its durability is not "exit"
    history: History | None = None
    arrival: Collection[rules.Edition] | None = None
    repeat: bool = False

    @classmethod
    def of(cls, loop: Any) -> Request:
        input = loop.input
        return cls(
            thread_id=str(loop.checkpoint_config[lg.CONF].get("thread_id")),
            resumes=input is None or isinstance(input, Command),
            answer=input.resume if isinstance(input, Command) else None,
            every_step=loop.durability != "exit",
        )


class Start:
    """Takes the answer out of a top-level loop's hands before `_first`, and routes it after."""

    def __init__(self, loop: Any, request: Request, step: Step) -> None:
        self._loop, self._request, self._step = loop, request, step
        self.answering = request.history is not None
        self._has_effect = False
        command = loop.input
        if not isinstance(command, Command):
            return
        if command.resume is None:
            if not (command.update or command.goto or command.graph):
                raise rules.no_answer(request.thread_id, step)
            return
        self._has_effect = facts.has_effect(loop)
        if not loop.config[lg.CONF].get(lg.CONFIG_KEY_STRICT_RESUME):
            # An empty map still tells LangGraph that this is a resume, and not time travel. Where
            # it was told to check the answer itself, it keeps it and raises its own errors.
            loop.input = dataclasses.replace(command, resume={})

    def accept(self, tasks: Collection[str], *, strict: bool) -> list[Answer] | None:
        """The answers to deliver. None if the run is to do nothing."""
        loop, request = self._loop, self._request
        assert request.history is not None
        loop.config[lg.CONF].pop(lg.CONFIG_KEY_RESUME_MAP, None)
        situation = rules.Situation(
            request.thread_id,
            request.history,
            self._step,
            tasks,
            has_effect=self._has_effect,
            pinned_inside=facts.pinned_inside(loop),
            arrival=request.arrival,
            repeat=request.repeat,
        )
        try:
            plan = rules.route(request.answer, situation)
        except StaleResumeError as error:
            if strict:
                raise
            logger.warning("Dropped an answer, and ran nothing. %s", error)
            return None
        for what in plan.dropped:
            logger.warning("Thread %r: %s reaches no open question.", request.thread_id, what)
        return plan.accepted


def halt(loop: Any, step: Step) -> None:
    """Have the loop run nothing, and report the open questions as a pause would."""
    tick = loop.tick

    def last_tick() -> bool:
        if tick():
            for id in loop.tasks:
                if step.waiting(id):
                    loop.output_writes(id, [(lg.INTERRUPT, step.pending[id])], cached=True)
        loop.status = "done"
        return False

    loop.tick = last_tick
