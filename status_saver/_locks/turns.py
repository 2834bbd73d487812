"""One run's turn at a thread: its place in the table of this process, and its lock."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Hashable
from concurrent.futures import Future

from .. import _io as io
from .._core.step import Version
from .lock import Lock
from .worker import Worker, wait

logger = logging.getLogger("status_saver")

GRACE = 6.0  # seconds beyond `lock_timeout` for which the lock's reply is awaited
_RELEASE_WAIT = 1.0  # seconds; the release itself goes on
_RETRY, _RETRY_AFTER_ERROR, _SWEEP = 0.02, 1.0, 0.5

# For each store and thread, the turn that has it and then those that want it. A lock may let its
# own process in again, so this is asked first.
_lines: dict[tuple[Hashable, str], list[Turn]] = {}
_mutex = threading.RLock()  # re-entrant, as the garbage collector may end a turn at any point
_watched: dict[Turn, None] = {}


class Turn:
    """Ending it is harmless at any moment, and more than once."""

    def __init__(self, lock: Lock, thread_id: str, owner: object, *, is_async: bool) -> None:
        self.lock, self.owner = lock, owner
        self.is_lent = False  # by `recover` to a run, which will end it
        self.asked: set[Version] = set()  # the questions that the run has streamed so far
        self._place = (lock.store, thread_id)
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._mutex = threading.RLock()
        self._attempt: bool | Future[bool] | None = None
        self._ending: Future[None] | None = None
        self._tried = self._ended = False
        self._retry_at: float | None = None  # set while it is taken in the background

    def holder(self) -> Turn | None:
        """The run of this process that has the thread, if one does."""
        return next(iter(_lines.get(self._place, ())), None)

    def take(self, patience: float) -> io.Steps[bool]:
        """Take the thread if it is free. False too if the lock gives no reply in time."""
        if not self._line_up(behind_others=False):
            return False
        try:
            attempt = self._try()
            if isinstance(attempt, Future) and not attempt.done():
                yield from wait(attempt, max(patience, 0))
            return self._has_won()
        finally:
            if self._attempt is None:
                self._leave()

    def take_or_do_without(self, patience: float) -> io.Steps[bool]:
        """As `take`, for a resume. If the lock fails, it says whether the run may go on."""
        deadline = time.monotonic() + patience
        while True:
            try:
                return (yield from self.take(deadline - time.monotonic()))
            except Exception as error:
                verdict = yield from self.lock.despite(error)
            if verdict != "try again":
                break
        if verdict == "wait" or not self._line_up(behind_others=False):
            return False
        self.take_when_free()
        return True

    def take_when_free(self) -> None:
        """For a run that has started without it. In this process nobody else gets it first."""
        self._line_up(behind_others=True)
        self._retry_at = 0.0
        _watch(self, at_once=True)

    def release(self) -> None:
        if (ending := self.end()) and not ending.done():
            io.run(wait(ending, _RELEASE_WAIT))

    async def arelease(self) -> None:
        if (ending := self.end()) and not ending.done():
            await io.arun(wait(ending, _RELEASE_WAIT))

    def end(self) -> Future[None] | None:
        """Give it up, without waiting."""
        with self._mutex:
            if not self._ended:
                self._ended = True
                _watched.pop(self, None)
                try:
                    self._ending = self.lock.release() if self._tried else None
                except Exception as error:
                    self._log(error)
                finally:
                    if self._ending:
                        self._ending.add_done_callback(self._released)
                    else:
                        self._leave()
        return self._ending

    def _line_up(self, *, behind_others: bool) -> bool:
        if (holder := self.holder()) and holder._is_abandoned():
            holder.end()
            holder._leave()
        with _mutex:
            mine = [self]
            line = _lines.setdefault(self._place, mine)
            if behind_others and self not in line:
                line.append(self)
            return line[0] is self

    def _try(self) -> bool | Future[bool]:
        with self._mutex:
            if self._attempt is None and not self._ended:
                if self._event_loop and self.lock.shared:
                    _watch(self, at_once=False)
                self._tried = True
                self._attempt = self.lock.acquire()
            return self._attempt or False

    def _has_won(self) -> bool:
        """The outcome of the attempt. One that has failed is forgotten, and its error raised."""
        with self._mutex:
            attempt = self._attempt
            if isinstance(attempt, Future):
                if not attempt.done():
                    return False
                self._attempt = None
                attempt = attempt.result()
            self._attempt = attempt or None
            return bool(attempt)

    def _look_after(self) -> None:
        if self._is_abandoned():
            self.end()
        elif self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY
            try:
                if self.holder() is self:
                    self._try()
                    self._retry_at = None if self._has_won() else self._retry_at
            except Exception:
                self._retry_at = time.monotonic() + _RETRY_AFTER_ERROR

    def _is_abandoned(self) -> bool:
        """Whether its run can neither write nor clean up any more."""
        return self._event_loop is not None and self._event_loop.is_closed()

    def _released(self, ending: Future[None]) -> None:
        self._leave()
        if error := ending.exception():
            self._log(error)

    def _leave(self) -> None:
        with _mutex:
            if self in (line := _lines.get(self._place, [])):
                line.remove(self)
                if not line:
                    _lines.pop(self._place, None)

    def _log(self, error: BaseException) -> None:
        # Not raised: the run's own result or error is what its caller needs.
        logger.warning("Could not release the lock on thread %r.", self._place[1], exc_info=error)


def is_held_here(store: Hashable, thread_id: str) -> bool:
    """Whether a live run of this process has the thread."""
    turn = next(iter(_lines.get((store, thread_id), ())), None)
    return turn is not None and not turn._is_abandoned()


def _look_after_all() -> float | None:
    turns = list(_watched)
    for turn in turns:
        turn._look_after()
    if any(turn._retry_at is not None for turn in turns):
        return _RETRY
    return _SWEEP if turns else None


_keeper = Worker(_look_after_all, linger=2 * _SWEEP)


def _watch(turn: Turn, *, at_once: bool) -> None:
    _watched[turn] = None
    _keeper.wake(at_once=at_once)


def _forget() -> None:
    """A forked child has none of its parent's turns."""
    global _mutex
    _mutex = threading.RLock()
    _lines.clear()
    _watched.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
