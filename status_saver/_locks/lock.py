"""What keeps the runs of one thread apart, beyond the table of this process."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Literal

from .. import _io as io
from .._options import ThreadLock
from .worker import Worker

Verdict = Literal["try again", "wait", "go without"]


class Lock:
    """One run's lock on one thread. This base class keeps no other process out.

    A call that does I/O returns a future. `release` undoes an `acquire` that is still under way.
    """

    shared = False  # other workers see it
    can_be_lost = False  # `check` and `confirm` are worth calling

    def __init__(self, store: Hashable) -> None:
        self.store = store  # locks with the same value may guard the same threads

    @property
    def keeps_all_out(self) -> bool:
        return self.shared

    def is_held(self) -> io.Steps[bool | None]:
        """Whether another process has it, without taking it. None if that cannot be seen."""
        yield from ()
        return None

    def acquire(self) -> bool | Future[bool]:
        """Take it if it is free."""
        return True

    def release(self) -> Future[None] | None:
        return None

    def check(self) -> None:
        """Raise if it was held, and is known to be lost. Makes no query."""

    def confirm(self) -> io.Steps[None]:
        """As `check`, but with a query if there is cause for doubt."""
        self.check()
        yield from ()

    def despite(self, error: Exception) -> io.Steps[Verdict]:
        """What a resume is to do now that `acquire` has failed, if not to raise."""
        yield from ()
        raise error


class MemoryLock(Lock):
    """For a store that no other process can reach."""

    keeps_all_out = True

    def is_held(self) -> io.Steps[bool | None]:
        yield from ()
        return False


class UsersLock(Lock):
    shared = True

    def __init__(self, lock: ThreadLock, thread_id: str, *, is_async: bool) -> None:
        super().__init__(id(lock))
        self.can_be_lost = hasattr(lock, "check")
        self._lock, self._thread_id = lock, thread_id
        # A sync run calls it on its own thread, where it may keep a connection.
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


def key(*names: str) -> int:
    """A 62-bit number for a lock. Workers on different releases must agree on it."""
    text = "\0".join(("status_saver", *names)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 2


def warn(cause: str, remedy: str) -> None:
    # Python shows a warning once for each text and line that it comes from.
    message = f"{cause}, so runs in other processes are not kept apart. {remedy}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
