"""What keeps processes apart. The base class does not, and is the in-process lock."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Hashable
from typing import Any


class Backend:
    """Never waits, and is asked for a thread by one run of this process at a time."""

    blocks = False  # its calls do I/O, so an async run uses their twins
    outdated = False  # it is to be chosen anew
    can_be_lost = False  # `error` is worth calling

    def __init__(self, scope: Hashable) -> None:
        self.scope = scope  # backends with the same scope guard the same store

    def acquire(self, thread_id: str) -> bool:
        return True

    def release(self, thread_id: str) -> None:
        pass

    def error(self, thread_id: str) -> Exception | None:
        """Why the lock is no longer held, if it is not. Called before each write."""
        return None

    async def aacquire(self, thread_id: str) -> bool:
        return await asyncio.to_thread(self.acquire, thread_id)

    async def arelease(self, thread_id: str) -> None:
        await asyncio.to_thread(self.release, thread_id)


class LockBackend(Backend):
    """A `PostgresLock`, or a lock of the user's own with the same methods."""

    blocks = True

    def __init__(self, lock: Any, scope: Hashable) -> None:
        super().__init__(scope)
        self._lock = lock
        self.can_be_lost = hasattr(lock, "check")

    def acquire(self, thread_id: str) -> bool:
        return bool(self._lock.acquire(thread_id))

    def release(self, thread_id: str) -> None:
        self._lock.release(thread_id)

    def error(self, thread_id: str) -> Exception | None:
        try:
            if self.can_be_lost:
                self._lock.check(thread_id)
        except Exception as error:
            return error
        return None


def key(*names: str) -> int:
    """A 62-bit number for a lock. Workers on different releases must agree on it."""
    text = "\0".join(("status_saver", *names)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 2
