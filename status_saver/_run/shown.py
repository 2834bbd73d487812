"""Which questions the caller's own last run of a thread has shown to the caller.

A script that answers in a loop sends no ids, and need not: each answer is for the question that
the previous call returned. A repeated click in a web app looks the same in the store, but is for an
earlier question. What tells them apart is the context. The script's calls share one, while each web
request has its own. So every run leaves a note in a context variable.

A task or a thread inherits a copy of its parent's context. The variable's dict is therefore never
changed in place, so that one request cannot leave a note for another.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from contextvars import ContextVar

_THREADS_KEPT = 64

_by_thread: ContextVar[Mapping[str, Shown]] = ContextVar("shown")


class Shown:
    """The note of one run. It has question ids, or the id of a checkpoint at a breakpoint."""

    def __init__(self, thread_id: str) -> None:
        """Make this in the caller's context, as the run starts."""
        notes = dict(_by_thread.get({}))
        last = notes.pop(thread_id, None)
        self.run_id = object()
        self.last_run_id: object = last and last.run_id
        """Identifies the caller's previous run of the thread."""
        self.before: Set[str] = (last._ids or last.before) if last else frozenset()
        """What the caller has seen last. A run that shows nothing does not change that."""
        self._ids: set[str] = set()

        notes[thread_id] = self
        if len(notes) > _THREADS_KEPT:
            del notes[next(iter(notes))]
        _by_thread.set(notes)

    def add(self, ids: Iterable[str]) -> None:
        self._ids.update(ids)

    def run_failed(self) -> None:
        """The caller gets an error, and not the questions."""
        self._ids = set()


def last_run_id(thread_id: str) -> object:
    """Identifies the caller's last run of the thread. None if there was none."""
    last = _by_thread.get({}).get(thread_id)
    return last and last.run_id
