"""What a lock is, and the two simplest locks."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Literal

from .. import _io as io
from .._options import ThreadLock
from .worker import Worker

Verdict = Literal["try again", "wait", "go without"]


class Lock:
    """One run's lock on one thread. This base class keeps no other process out.

    A method that does I/O returns a future. `release` also undoes an `acquire` that is still under
    way.
    """

    shared = False  # other processes see the lock
    advice = ""  # ends the message of a `ThreadBusyError`
    can_be_lost = False  # the lock can end during a run, so `check` and `confirm` matter

    def __init__(self, store: Hashable) -> None:
        self.store = store  # identifies the database; equal thread ids in different stores differ

    @property
    def keeps_all_out(self) -> bool:
        """Whether every worker that can reach the store is kept out."""
        return self.shared

    def is_held(self) -> io.Op[bool | None]:
        """Whether another process has the lock, without taking it. None if we cannot see that."""
        yield from ()
        return None

    def acquire(self) -> bool | Future[bool]:
        """Take the lock if it is free."""
        return True

    def release(self) -> Future[None] | None:
        return None

    def check(self) -> None:
        """Raise if the lock is known to be lost. This makes no query."""

    def confirm(self) -> io.Op[None]:
        """As `check`, but with a query if there is cause for doubt."""
        self.check()
        yield from ()

    def on_acquire_error(self, error: Exception, *, is_required: bool) -> io.Op[Verdict]:
        """What a resume should do after `acquire` has raised. By default the error propagates."""
        yield from ()
        raise error


WithoutLock = Callable[[Hashable], Lock]
"""Makes what stands in for a lock on a store that has none."""


class MemoryLock(Lock):
    """For a store that no other process can reach."""

    keeps_all_out = True

    def is_held(self) -> io.Op[bool | None]:
        yield from ()
        return False


class UsersLock(Lock):
    shared = True

    def __init__(self, lock: ThreadLock, thread_id: str, *, is_async: bool) -> None:
        super().__init__(id(lock))
        self.can_be_lost = hasattr(lock, "check")
        self._lock = lock
        self._thread_id = thread_id
        # A sync run calls the lock on the run's own thread, where the lock may keep a connection.
        self._worker = Worker() if is_async else None
        self._held = False

    def acquire(self) -> bool | Future[bool]:
        return self._worker.submit(self._acquire) if self._worker else self._acquire()

    def release(self) -> Future[None] | None:
        if self._worker:
            return self._worker.submit(self._release)
        self._release()
        return None

    def check(self) -> None:
        if self._held and self.can_be_lost:
            self._lock.check(self._thread_id)  # type: ignore[attr-defined]

    def _acquire(self) -> bool:
        self._held = bool(self._lock.acquire(self._thread_id))
        return self._held

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._lock.release(self._thread_id)


def lock_key(*names: str) -> int:
    """A 62-bit number for a lock. Workers on different releases must agree on it."""
    text = "\0".join(("status_saver", *names)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 2


def warn(cause: str, remedy: str) -> None:
    # With stacklevel=1, Python shows each text once for the whole process.
    message = f"{cause}, so runs in other processes are not kept apart. {remedy}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
