"""One run's claim on a thread: its place in this process's table, and the lock behind that."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Hashable
from concurrent.futures import Future

from .. import _io as io
from .base import Lock
from .worker import Worker, wait

logger = logging.getLogger("status_saver")

# All in seconds.
LOCK_REPLY_TIMEOUT = 6.0  # how long beyond `lock_timeout` to wait for a lock server's reply
_RELEASE_WAIT = 1.0  # how long a run waits for its release, which then continues in the background
_RETRY_INTERVAL = 0.02
_RETRY_INTERVAL_AFTER_ERROR = 1.0
_WATCH_INTERVAL = 0.5

# For each store and thread id: the lease that holds the thread, then the leases that are next.
_queues: dict[tuple[Hashable, str], list[LockLease]] = {}
_mutex = threading.RLock()  # re-entrant, because the garbage collector may end a lease at any point
# The leases that the background thread looks after, as an ordered set.
_watched: dict[LockLease, None] = {}


class LockLease:
    """A lease starts out not taken. Ending it is harmless at any moment, and more than once."""

    def __init__(self, lock: Lock, thread_id: str, owner: object, *, is_async: bool) -> None:
        self.lock = lock
        self.thread_id = thread_id
        self.owner = owner  # the same object for all leases of one StatusSaver
        self.streamed: set[str] = set()  # the ids of the questions that the run has streamed
        self.reader: object = None  # if the run is a stream: who reads it (`Shown.caller`)
        self.is_required = False  # the run must fail rather than go on without the lock
        self._key = (lock.store, thread_id)
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._mutex = threading.RLock()
        self._attempt: bool | Future[bool] | None = None  # the result of `lock.acquire`
        self._has_tried = False
        self._has_ended = False
        self._releasing: Future[None] | None = None
        self._retry_at: float | None = None  # set while the background thread tries for the lock

    def holder(self) -> LockLease | None:
        """The lease in this process that has the thread, if there is one."""
        return _first_in_queue(self._key)

    def take(self, patience: float) -> io.Op[bool]:
        """Returns False if the thread is taken, or the lock does not reply within `patience`."""
        if not self._join_queue(behind_others=False):
            return False
        try:
            attempt = self._try()
            if isinstance(attempt, Future) and not attempt.done():
                yield from wait(attempt, max(patience, 0))
            return self._has_won()
        finally:
            if self._attempt is None:
                self._leave_queue()

    def take_or_do_without(self, patience: float) -> io.Op[bool]:
        """As `take`, but if asking for the lock fails, the run may be let go on without it."""
        deadline = time.monotonic() + patience
        while True:
            try:
                return (yield from self.take(deadline - time.monotonic()))
            except Exception as error:
                verdict = yield from self.lock.on_acquire_error(error, is_required=self.is_required)
            if verdict != "try again":
                break
        if verdict == "wait" or not self._join_queue(behind_others=False):
            return False
        self.take_when_free()
        return True

    def take_when_free(self) -> None:
        """For a run that starts without the lock. No other run of this process gets it first."""
        self._join_queue(behind_others=True)
        self._retry_at = 0.0
        _watch(self, at_once=True)

    def release(self) -> None:
        releasing = self.end()
        if releasing and not releasing.done():
            io.run(wait(releasing, _RELEASE_WAIT))

    async def arelease(self) -> None:
        releasing = self.end()
        if releasing and not releasing.done():
            await io.arun(wait(releasing, _RELEASE_WAIT))

    def end(self) -> Future[None] | None:
        """Start the release, without waiting for it."""
        with self._mutex:
            if not self._has_ended:
                self._has_ended = True
                _watched.pop(self, None)
                try:
                    self._releasing = self.lock.release() if self._has_tried else None
                except Exception as error:
                    self._log_release_error(error)
                finally:
                    if self._releasing:
                        self._releasing.add_done_callback(self._on_released)
                    else:
                        self._leave_queue()
        return self._releasing

    def _join_queue(self, *, behind_others: bool) -> bool:
        """Returns whether this lease is now the first."""
        holder = self.holder()
        if holder and holder._is_abandoned():
            holder.end()
            holder._leave_queue()
        with _mutex:
            alone = [self]
            queue = _queues.setdefault(self._key, alone)
            if behind_others and self not in queue:
                queue.append(self)
            return queue[0] is self

    def _leave_queue(self) -> None:
        with _mutex:
            queue = _queues.get(self._key, [])
            if self in queue:
                queue.remove(self)
                if not queue:
                    _queues.pop(self._key, None)

    def _try(self) -> bool | Future[bool]:
        """Ask for the lock, unless an earlier attempt has succeeded or is still under way."""
        with self._mutex:
            if self._attempt is None and not self._has_ended:
                if self._event_loop and self.lock.shared:
                    _watch(self, at_once=False)  # in case the event loop is closed under the run
                self._has_tried = True
                self._attempt = self.lock.acquire()
            return self._attempt or False

    def _has_won(self) -> bool:
        """The outcome of the attempt. A failed attempt is forgotten, and its error is raised."""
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
        """Called regularly on the background thread."""
        if self._is_abandoned():
            self.end()
        elif self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_INTERVAL
            try:
                if self.holder() is self:
                    self._try()
                    if self._has_won():
                        self._retry_at = None
            except Exception:
                self._retry_at = time.monotonic() + _RETRY_INTERVAL_AFTER_ERROR

    def _is_abandoned(self) -> bool:
        """Whether the run's event loop has closed, so the run can neither write nor clean up."""
        return self._event_loop is not None and self._event_loop.is_closed()

    def _on_released(self, releasing: Future[None]) -> None:
        self._leave_queue()
        if error := releasing.exception():
            self._log_release_error(error)

    def _log_release_error(self, error: BaseException) -> None:
        # Logged and not raised, because the caller needs the run's own result or error.
        logger.warning("Could not release the lock on thread %r.", self.thread_id, exc_info=error)


def is_held_here(store: Hashable, thread_id: str) -> bool:
    """Whether a live run of this process has the thread."""
    lease = _first_in_queue((store, thread_id))
    return lease is not None and not lease._is_abandoned()


def _first_in_queue(key: tuple[Hashable, str]) -> LockLease | None:
    return next(iter(_queues.get(key, ())), None)


def _look_after_all() -> float | None:
    """Returns the seconds until the next call, or None if there is nothing left to watch."""
    leases = list(_watched)
    for lease in leases:
        lease._look_after()
    if any(lease._retry_at is not None for lease in leases):
        return _RETRY_INTERVAL
    return _WATCH_INTERVAL if leases else None


_watcher = Worker(_look_after_all, linger=2 * _WATCH_INTERVAL)


def _watch(lease: LockLease, *, at_once: bool) -> None:
    _watched[lease] = None
    _watcher.wake(at_once=at_once)


def _forget_parents_leases() -> None:
    global _mutex
    _mutex = threading.RLock()
    _queues.clear()
    _watched.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_leases)
