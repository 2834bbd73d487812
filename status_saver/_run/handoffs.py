"""Keeps a `Command.PARENT` handoff from dropping a sibling's question or approved work.

A node that returns `Command(graph=Command.PARENT, ...)` ends its subgraph at once. Suppose that
`move` does so while its sibling `pay` waits for an approval: unwrapped, that question is gone. So
in a step that has a question, the handoff waits. `move` counts as finished, with its Command stored
as its output, and the Command is raised when the whole step has finished.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command

from .._format.marks import dump_handoff
from .._langgraph.tasks import RunningTask


class Handoffs:
    """For one step of a subgraph, if the step has several tasks."""

    def __init__(
        self, *, has_question: bool, is_async: bool, scrub: Callable[[Command[Any]], Any]
    ) -> None:
        self.waiting: dict[str, Command[Any]] = {}  # by task id, for this run's handoffs
        self._has_question = has_question
        self._is_async = is_async
        self._scrub = scrub
        self._running = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def around_attempt(self, task: RunningTask) -> Iterator[None]:
        try:
            with self._counted():
                yield
        except ParentCommand as handoff:
            command = handoff.args[0]
            if command.graph != Command.PARENT or not self._must_wait():
                raise
            self.waiting[task.id] = command
            task.add_output(dump_handoff(self._scrub(command)))

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        with self._changed:
            self._running += 1
        try:
            yield
        except GraphInterrupt:
            self._has_question = True
            raise
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _must_wait(self) -> bool:
        """An async run cancels the siblings. A sync run cannot, and one of them may yet ask."""
        if not self._is_async:
            with self._changed:
                self._changed.wait_for(lambda: self._has_question or not self._running)
        return self._has_question
