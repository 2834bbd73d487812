"""What a lock is, and the two simplest locks."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Literal, NamedTuple

from .. import _ops as ops
from .._options import ThreadLock
from .worker import Worker

Verdict = Literal["try again", "wait", "go without"]


class Need(NamedTuple):
    """What a call will do under the lock."""

    relies_on_read: bool = True
    """The call acts on what it reads. It is refused on a saver that can hold no claim, and in a
    transaction that would hide other workers' writes."""
    is_required: bool = True
    """If False, the call goes on when the lock is free but its connection cannot be opened."""
    may_start_thread: bool = False
    deletes_thread: bool = False
    ends_dead_run: bool = False
    """The call is the caller's word that a silent run is over. See `claim_lock.py`."""
    only_looks: bool = False
    """The call stores nothing, not even a claim."""


NEW_INPUT = Need(relies_on_read=False, is_required=False, may_start_thread=True)
EDIT = Need(is_required=False)
FORK = Need(relies_on_read=False, is_required=False)
CANCEL = Need(is_required=False, ends_dead_run=True)
DELETE = Need(relies_on_read=False, is_required=False, deletes_thread=True, ends_dead_run=True)
PRUNE = Need()
PURGE = Need(deletes_thread=True)
DRY_RUN = Need(relies_on_read=False, only_looks=True)


class CannotLockError(Exception):
    """From `acquire`: this kind of lock does not work here, so claims must stand in."""

    def __init__(self, cause: str, remedy: str = "", *, others_can: bool = False) -> None:
        """`others_can`: other workers may have the lock, and those would not see a claim."""
        super().__init__(cause)
        self.remedy = remedy
        self.others_can = others_can


class NoConnectionError(Exception):
    """From `acquire`: a pooler has no connection to spare just now. The message is the advice."""


class Lock:
    """One run's lock on one thread. This base class keeps no other process out.

    A method that does I/O returns a future. `release` also undoes an `acquire` that is still under
    way.
    """

    shared = False  # other processes see the lock
    advice = ""  # ends the message of a `ThreadBusyError`
    can_be_lost = False  # the lock can end during a run, so `check` and `confirm` matter
    needs_keep_alive = False
    holder_may_be_dead = False  # more attempts will show that, so the wait must not time out yet

    def __init__(self, store: Hashable) -> None:
        self.store = store  # identifies the database; equal thread ids in different stores differ

    @property
    def keeps_all_out(self) -> bool:
        """Whether every worker that can reach the store is kept out."""
        return self.shared

    def is_held(self) -> ops.Op[bool | None]:
        """Whether another process has the lock, without taking it. None if we cannot see that."""
        return ops.nothing()

    def acquire(self) -> bool | Future[bool]:
        """Take the lock if it is free."""
        return True

    def release(self) -> Future[None] | None:
        return None

    def keep_alive(self) -> None:
        """Called twice a second on a background thread, if the lock `needs_keep_alive`."""

    def check(self) -> None:
        """Raise if the lock is known to be lost. This makes no query."""

    def confirm(self) -> ops.Op[None]:
        """As `check`, but with a query if there is cause for doubt."""
        self.check()
        yield from ()

    def on_acquire_error(self, error: Exception, *, is_required: bool) -> ops.Op[Verdict]:
        """What a resume should do after `acquire` has raised. By default the error propagates."""
        yield from ()
        raise error


WithoutLock = Callable[[Hashable], Lock]
"""Makes what stands in for a lock on a store that has none."""


class MemoryLock(Lock):
    """For a store that no other process can reach."""

    keeps_all_out = True

    def is_held(self) -> ops.Op[bool | None]:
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
