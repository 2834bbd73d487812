"""The arguments of `StatusSaver`: their types, and the checks on them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any, Protocol, TypedDict, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver


@dataclass(frozen=True, slots=True)
class LostInput:
    """What a `restore` factory is told about the value that it must make."""

    key: str
    """The untracked key."""
    node: str
    """The node that the task runs, or `"__start__"` for a graph's scrubbed input."""
    arg: dict[str, Any]
    """The rest of the task's input, as it was stored."""
    config: RunnableConfig
    """The config of the run that resumes the task."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerRequest:
    """What `authorize` is told about an answer that someone has sent."""

    thread_id: str
    id: str
    """The question's id."""
    question: Any
    """The question's value, as it was shown."""
    answer: Any
    by: Any
    """`config["metadata"]["answered_by"]` of the resume, or None."""
    metadata: dict[str, Any]
    """The metadata that the thread has stored, and not what the resume passes."""


Authorize = Callable[[AnswerRequest], object]
RestoreFactory = Callable[[LostInput], Any]
QuestionKey = Callable[[Any], Any]


class ThreadLock(Protocol):
    """A lock of your own. It may also have `check(thread_id)`, which raises if it was lost."""

    def acquire(self, thread_id: str) -> bool:
        """Take the thread's lock if it is free, and return whether it was. Do not wait."""

    def release(self, thread_id: str) -> None:
        """Release the lock. This may be called from a different OS thread than `acquire`."""


class OptionKeywords(TypedDict, total=False):
    """The keyword arguments of `StatusSaver`, for type checkers."""

    restore: Mapping[str, RestoreFactory] | None
    allow_missing: Iterable[str] | None
    scrub: bool
    strict: bool
    lock: ThreadLock | EllipsisType | None
    lock_timeout: float | EllipsisType
    require_ids: bool
    match_questions: bool | QuestionKey
    protect_pauses: bool
    protect_answers: bool
    authorize: Callable[[AnswerRequest], object] | None


@dataclass(frozen=True, slots=True)
class Options:
    restore: Mapping[str, RestoreFactory] = field(default_factory=dict)
    allow_missing: frozenset[str] = frozenset()
    scrub: bool = True
    strict: bool = True
    lock: ThreadLock | EllipsisType | None = ...  # `...` chooses one for the inner saver
    lock_timeout: float = 30.0
    require_ids: bool | None = None  # None: only if the answer may be for an earlier question
    match_questions: bool | QuestionKey = True
    protect_pauses: bool = True
    skips_waiting_tasks: bool = False  # `protect_pauses=True` was passed
    protect_answers: bool = True
    authorize: Authorize | None = None

    @property
    def guards_new_input(self) -> bool:
        """Whether new input may be refused."""
        return self.protect_pauses or self.protect_answers

    @property
    def protects_questions(self) -> bool:
        return self.guards_new_input or self.match_questions is not False or bool(self.require_ids)

    def with_arguments(self, restore: object, allow_missing: object, **keywords: object) -> Options:
        """These options, changed by the arguments of a wrapping. `...` means "not passed"."""
        changes: dict[str, Any] = {
            name: _checked(name, value) for name, value in keywords.items() if value is not ...
        }
        if "protect_pauses" in changes:
            changes["skips_waiting_tasks"] = changes["protect_pauses"]
        if changes.get("match_questions") is True and callable(self.match_questions):
            del changes["match_questions"]  # the inner wrapper's key function says more
        return replace(
            self,
            restore={**self.restore, **_checked_restore(restore)},
            allow_missing=self.allow_missing | _checked_keys(allow_missing),
            **changes,
        )


def check_saver(inner: object) -> None:
    if isinstance(inner, BaseCheckpointSaver):
        return
    if isinstance(inner, type):
        advice = f"Pass an instance, not the class: StatusSaver({inner.__name__}(...))."
    elif isinstance(
        inner, contextlib.AbstractContextManager | contextlib.AbstractAsyncContextManager
    ):
        advice = (
            "If this came from from_conn_string(), open it first: `with ... as inner:` (or "
            "`async with`), then StatusSaver(inner)."
        )
    elif inner is None or isinstance(inner, bool):
        advice = (
            "Pass a saver, such as StatusSaver(InMemorySaver()). A subgraph needs no wrapping: it "
            "uses the saver of its parent."
        )
    else:
        advice = "Pass a saver, such as StatusSaver(InMemorySaver())."
    raise TypeError(
        f"StatusSaver wraps a BaseCheckpointSaver, not {type(inner).__name__}. {advice}"
    )


def _checked_restore(restore: object) -> dict[str, RestoreFactory]:
    if restore is None:
        return {}
    if not isinstance(restore, Mapping) or not all(isinstance(key, str) for key in restore):
        raise TypeError("restore maps untracked keys to functions, as in restore={'db': open_db}.")
    for key, factory in restore.items():
        if not callable(factory):
            raise TypeError(
                f"restore[{key!r}] must be a function that takes a LostInput and returns the "
                f"value. To use one value throughout, pass `lambda lost: value`."
            )
        if not is_plain_function(factory):
            raise TypeError(
                f"restore[{key!r}] is a coroutine function, and factories must be plain functions. "
                f"Await the value yourself and pass it with Command(update={{{key!r}: value}})."
            )
    return dict(restore)


def _checked_keys(keys: object) -> frozenset[str]:
    if keys is None:
        return frozenset()
    if isinstance(keys, Iterable) and not isinstance(keys, str):
        keys = list(keys)
        if all(isinstance(key, str) for key in keys):
            return frozenset(keys)
    raise TypeError("allow_missing takes a set of keys, as in allow_missing={'counter'}.")


def _checked(name: str, value: Any) -> object:
    if name == "lock":
        return _checked_lock(value)
    if name == "lock_timeout":
        return _checked_timeout(value)
    if name == "match_questions":
        return _checked_match(value)
    if name == "authorize":
        return _checked_authorize(value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False.")
    return value


def _checked_match(match: bool | QuestionKey) -> bool | QuestionKey:
    if not (isinstance(match, bool) or is_plain_function(match)):
        raise TypeError(
            "match_questions must be True, False, or a plain function from a question to the part "
            "of it that counts, as in lambda question: question['amount']."
        )
    return match


def _checked_authorize(authorize: object) -> object:
    if not (authorize is None or is_plain_function(authorize)):
        raise TypeError(
            "authorize must be a plain function that takes an AnswerRequest and returns True or "
            "False, as in lambda request: request.by in reviewers."
        )
    return authorize


def checked_ids(ids: object) -> list[str] | None:
    if ids is None:
        return None
    found = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else list(ids)
    if not all(isinstance(id, str) for id in found):
        raise TypeError("ids takes the ids of questions, as in [q.id for q in status.interrupts].")
    if not found:
        raise ValueError("ids is empty. Leave it out to cancel the thread whatever is open.")
    return cast("list[str]", found)


def _checked_lock(lock: ThreadLock | None) -> ThreadLock | None:
    if lock is None:
        return lock
    try:
        for method in (lock.acquire, lock.release):
            inspect.signature(method).bind("thread id")
            if not is_plain_function(method):
                raise TypeError
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            "lock must be None, a PostgresLock(uri), or an object with the plain methods "
            "acquire(thread_id) -> bool and release(thread_id). Leave it out to have one chosen."
        ) from None
    return lock


def _checked_timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError("lock_timeout must be a number of seconds; math.inf waits for ever.")
    if not seconds >= 0:
        raise ValueError("lock_timeout must be 0 or more seconds.")
    return float(seconds)


def is_plain_function(function: object) -> bool:
    """Whether `function` can be called, and returns its result without being awaited."""
    forms = (function, type(function).__call__)
    return callable(function) and not any(map(inspect.iscoroutinefunction, forms))
