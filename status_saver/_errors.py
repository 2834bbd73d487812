"""Why a resume was refused. Messages never show an answer or an untracked value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal

from langgraph.constants import START

_IDS_SHOWN = 10

Reason = Literal[
    "repeat",
    "conflict",
    "question_changed",
    "cancelled",
    "unknown_id",
    "no_question",
    "unknown_thread",
    "several_open",
    "id_required",
    "unclear",
    "new_input",
    "edit",
    "unfinished",
    "would_repeat",
    "missing_input",
    "busy",
    "isolation_level",
    "no_lock",
    "taken_over",
    "not_allowed",
    "pruned",
    "too_deep",
]


class ResumeError(RuntimeError):
    """A resume was refused, and the thread can still be resumed."""

    reason: Reason = "unclear"
    """The cause, as a word to branch on."""

    def __init__(self, thread_id: str, problem: str, *, reason: Reason | None = None) -> None:
        super().__init__(f"Thread {thread_id!r} {problem}")
        self.reason = reason or self.reason
        self.thread_id = thread_id

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle would call the constructor with `args`, which holds only the message.
        return RuntimeError.__new__, (type(self), *self.args), vars(self)


class _AnswerError(ResumeError):
    def __init__(
        self, thread_id: str, problem: str, open_ids: Iterable[str], *, reason: Reason | None = None
    ) -> None:
        self.open_ids = tuple(open_ids)
        listed = ", ".join(self.open_ids[:_IDS_SHOWN]) or "none"
        if len(self.open_ids) > _IDS_SHOWN:
            listed += f" and {len(self.open_ids) - _IDS_SHOWN} more"
        super().__init__(thread_id, f"{problem} Open ids: {listed}.", reason=reason)


class AmbiguousResumeError(_AnswerError):
    """It is not clear what the answer is, or which of `open_ids` it is for."""


class StaleResumeError(_AnswerError):
    """No question can take the answer. `open_ids` has the questions that can be answered."""

    reason: Reason = "no_question"


class ThreadWaitingError(_AnswerError):
    """New input or an edit would drop or miss a question in `open_ids`, or drop approved work."""

    reason: Reason = "new_input"


class NotAllowedError(ResumeError):
    """The saver's `authorize` function has refused an answer. The question is as it was."""

    reason: Reason = "not_allowed"


class MissingInputError(ResumeError):
    """A task would run without untracked values that it was sent.

    `node` and `keys` describe the first such task; `missing` has the keys of every node.
    """

    reason: Reason = "missing_input"

    def __init__(
        self,
        thread_id: str,
        missing: Mapping[str, Iterable[str]],
        *,
        factory_error: BaseException | None = None,
        updatable: bool = True,
        protected: bool = False,
    ) -> None:
        self.missing = {node: tuple(keys) for node, keys in missing.items()}
        self.node, self.keys = next(iter(self.missing.items()))
        lost = "; ".join(_describe_loss(node, keys) for node, keys in self.missing.items())
        problem = f"cannot resume: {lost}. Untracked values are not stored."
        if factory_error is not None:
            problem += f" The restore factory raised {type(factory_error).__name__}."
        super().__init__(thread_id, problem + self._ways_out(updatable, protected))

    def _ways_out(self, updatable: bool, protected: bool) -> str:
        keys = dict.fromkeys(key for keys in self.missing.values() for key in keys)
        names = {key: key if key.isidentifier() else "value" for key in keys}
        values = ", ".join(f"{key!r}: {name}" for key, name in names.items())
        factories = ", ".join(f"{key!r}: lambda lost: {name}" for key, name in names.items())
        ways = {"make it on each resume": f"StatusSaver(inner, restore={{{factories}}})"}
        if updatable:
            ways["supply it now, with resume= if you are answering"] = (
                f"graph.invoke(Command(update={{{values}}}), config)"
            )
        ways["run without it"] = (
            f"StatusSaver(inner, allow_missing={{{', '.join(map(repr, keys))}}})"
        )
        cancel = "saver.cancel(config); " if protected else ""  # or the input would be refused
        ways["start over"] = f"{cancel}graph.invoke(new_input, config)"
        return " Ways out:" + "".join(f"\n  {code}  # {way}" for way, code in ways.items())


def _describe_loss(node: str, keys: Iterable[str]) -> str:
    subject = "the input" if node == START else f"node {node!r}"
    return f"{subject} lost {', '.join(map(repr, keys))}"


class ThreadBusyError(ResumeError):
    """Another run held the thread for all of `timeout` seconds."""

    reason: Reason = "busy"

    def __init__(self, thread_id: str, timeout: float, advice: str = "") -> None:
        self.timeout = timeout
        super().__init__(
            thread_id,
            f"is still held by another run after {timeout:g} s, and nothing was stored. Send the "
            f"request again later, or raise lock_timeout. A stream that was left open in mid-run "
            f"keeps the lock until it is closed.{advice}",
        )


class NoLockError(ResumeError):
    reason: Reason = "no_lock"

    def __init__(self, thread_id: str, cause: str, remedy: str = "") -> None:
        remedy = remedy or "Pass lock=PostgresLock(uri), or a lock of your own."
        super().__init__(
            thread_id,
            f"was left as it is, because two workers could change it at once: {cause}. {remedy} "
            f"If one process alone uses the store, pass lock=None.",
        )


class TakenOverError(ResumeError):
    reason: Reason = "taken_over"

    def __init__(self, thread_id: str, cause: str) -> None:
        super().__init__(
            thread_id,
            f"was taken over by a later call, because {cause}. This run has stopped, and stores "
            f"nothing more. Read the thread's state before you send anything again.",
        )


def error_for(thread_id: str, reason: Reason, problem: str, ids: Iterable[str]) -> ResumeError:
    """An error of the class that has this `reason`."""
    kind: type[_AnswerError] = StaleResumeError
    if reason in ("several_open", "id_required", "unclear"):
        kind = AmbiguousResumeError
    elif reason in ("new_input", "edit", "unfinished", "would_repeat"):
        kind = ThreadWaitingError
    return kind(thread_id, problem, ids, reason=reason)
