"""Which questions the caller's own last run of a thread has shown to the caller.

A script that answers in a loop sends no ids, and need not: each answer is for the question that
the previous call returned. A repeated click in a web app looks the same in the store, but is for
an earlier question. What tells them apart is the context. The script's calls share one, while
each web request has its own. So every run leaves a note in a context variable.

A sync gunicorn or Celery worker serves all its requests in one context. So a note also says which
WSGI request or Celery task made it, and counts for no other. An async view in Flask or Django runs
on an event loop of its own, where the request is not on the stack, and asgiref then copies its
context back into the worker's. So a note also ends with its event loop.

A task or a thread inherits a copy of its parent's context. The variable's dict is therefore never
changed in place, so that one request cannot leave a note for another.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Set
from contextvars import ContextVar
from types import CodeType, FrameType

from .. import _ops as ops

_THREADS_KEPT = 64
_FUNCTIONS_KEPT = 2048

_by_thread: ContextVar[Mapping[str, Shown]] = ContextVar("shown")
# By `id`, because hashing a function's code takes longer than the rest of the search.
_names_by_code: dict[int, tuple[CodeType, list[str]]] = {}


class Shown:
    """The note of one run. It has question ids, or the id of a checkpoint at a breakpoint."""

    def __init__(self, thread_id: str) -> None:
        """Make this in the caller's context, as the run starts."""
        notes = dict(_by_thread.get({}))
        last = notes.pop(thread_id, None)
        self._request = _current_request()
        self._event_loop = ops.running_loop()
        self.run_id = object()
        self.last_run_id: object = last and last.run_id
        """Identifies the caller's previous run of the thread."""
        self.before: Set[str] = frozenset()
        """What the caller has seen last. A run that shows nothing does not change that."""
        has_ended = last and last._event_loop and last._event_loop.is_closed()
        if last and last._request is self._request and not has_ended:
            self.before = last._ids or last.before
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


def _current_request() -> object:
    """The Celery task, or else the WSGI `environ`, that the call stack serves. None in a script."""
    environ = None
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "trace_task" and frame.f_globals["__name__"] == "celery.app.trace":
            return frame.f_locals.get("task_request")
        for name in _environ_names(code):
            value = frame.f_locals.get(name)
            if isinstance(value, dict) and "wsgi.version" in value:
                environ = value  # the outermost, because a middleware may pass on a copy
        frame = frame.f_back
    return environ


def _environ_names(code: CodeType) -> list[str]:
    """The variables in which a function may have an `environ`.

    We read `f_locals` only there. Before Python 3.13, that keeps deleted variables alive.
    """
    if known := _names_by_code.get(id(code)):
        return known[1]
    if len(_names_by_code) > _FUNCTIONS_KEPT:
        _names_by_code.clear()
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    usual = ["environ", "env"] if "start_response" in names else ["environ"]
    found = [name for name in usual if name in names]
    _names_by_code[id(code)] = code, found
    return found
