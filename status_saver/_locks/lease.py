"""One run's hold on a thread: its place in this process's table, and the lock behind that."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Protocol

from .. import _io as io
from .base import CannotLockError, Lock, Need, NoConnectionError
from .worker import Worker, wait

logger = logging.getLogger("status_saver")

# All in seconds.
LOCK_REPLY_TIMEOUT = 6.0  # how long beyond `lock_timeout` to wait for a lock server's reply
_RELEASE_WAIT = 1.0  # how long a run waits for its release, which then continues in the background
_PAUSE_FOR_CONNECTION = 0.05
_WATCH_INTERVAL = 0.5

# The lease that holds each thread, by store and thread id.
_holders: dict[tuple[Hashable, str], LockLease] = {}
# The leases that the background thread looks after, as an ordered set.
_watched: dict[LockLease, None] = {}


class Stream(Protocol):
    """A run that its reader may have abandoned. See `_run/run_lock.py`."""

    run_id: object

    def is_idle_for(self, seconds: float) -> bool: ...

    def stop_if_idle_for(self, seconds: float) -> None: ...


class LockLease:
    """A lease starts out not taken. Ending it is harmless at any moment, and more than once."""

    def __init__(
        self,
        lock: Lock,
        thread_id: str,
        owner: object,
        need: Need,
        stand_in: Callable[[CannotLockError], Lock],
        *,
        is_async: bool,
    ) -> None:
        """`stand_in` makes the lock to use if `lock` turns out not to work."""
        self.lock = lock
        self.thread_id = thread_id
        self.owner = owner  # the same object for all leases of one StatusSaver
        self.streamed: set[str] = set()  # the ids of the questions that the run has streamed
        self.stream: Stream | None = None
        self._need = need
        self._stand_in = stand_in
        self._key = (lock.store, thread_id)
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._mutex = threading.RLock()  # the garbage collector may end a lease at any point
        self._attempt: bool | Future[bool] | None = None  # the result of `lock.acquire`
        self._has_tried = False
        self._has_ended = False
        self._releasing: Future[None] | None = None

    def holder(self) -> LockLease | None:
        """The lease in this process that has the thread, if there is one."""
        return _holders.get(self._key)

    def take(self, patience: float) -> io.Op[bool]:
        """Returns False if the thread is taken, or the lock does not reply within `patience`."""
        if not self._enter_table():
            return False
        try:
            return (yield from self._take_lock(time.monotonic() + patience))
        finally:
            if self._attempt is None:
                self._leave_table()

    def _take_lock(self, deadline: float) -> io.Op[bool]:
        while True:
            try:
                attempt = self._try()
                if isinstance(attempt, Future) and not attempt.done():
                    yield from wait(attempt, max(deadline - time.monotonic(), 0))
                return self._has_won()
            except CannotLockError as error:
                self.lock = self._stand_in(error)
            except NoConnectionError as error:
                self.lock.advice = str(error)
                if time.monotonic() > deadline:
                    return False
                yield from io.sleep(_PAUSE_FOR_CONNECTION)
            except Exception as error:
                is_required = self._need.is_required
                verdict = yield from self.lock.on_acquire_error(error, is_required=is_required)
                if verdict == "wait":
                    return False
                if verdict == "go without":
                    self._attempt = True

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
                        self._leave_table()
        return self._releasing

    def _enter_table(self) -> bool:
        holder = self.holder()
        if holder and holder._is_abandoned():
            holder.end()
            holder._leave_table()
        return _holders.setdefault(self._key, self) is self

    def _leave_table(self) -> None:
        with self._mutex:
            if self.holder() is self:
                _holders.pop(self._key, None)

    def _try(self) -> bool | Future[bool]:
        """Ask for the lock, unless an earlier attempt has succeeded or is still under way."""
        with self._mutex:
            if self._attempt is None and not self._has_ended:
                # An event loop may be closed under its run.
                if self.lock.needs_keep_alive or (self._event_loop and self.lock.shared):
                    _watched[self] = None
                    _watcher.wake()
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
        else:
            self.lock.keep_alive()

    def _is_abandoned(self) -> bool:
        """Whether the run's event loop has closed, so the run can neither write nor clean up."""
        return self._event_loop is not None and self._event_loop.is_closed()

    def _on_released(self, releasing: Future[None]) -> None:
        self._leave_table()
        if error := releasing.exception():
            self._log_release_error(error)

    def _log_release_error(self, error: BaseException) -> None:
        # Logged and not raised, because the caller needs the run's own result or error.
        logger.warning("Could not release the lock on thread %r.", self.thread_id, exc_info=error)


def is_held_here(store: Hashable, thread_id: str) -> bool:
    """Whether a live run of this process has the thread."""
    lease = _holders.get((store, thread_id))
    return lease is not None and not lease._is_abandoned()


def _look_after_all() -> float | None:
    """Returns the seconds until the next call, or None if there is nothing left to watch."""
    leases = list(_watched)
    for lease in leases:
        lease._look_after()
    return _WATCH_INTERVAL if leases else None


_watcher = Worker(_look_after_all, linger=2 * _WATCH_INTERVAL)


def _forget_parents_leases() -> None:
    _holders.clear()
    _watched.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_leases)
