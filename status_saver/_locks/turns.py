"""Which run of this process holds each thread, and the backend that a saver's runs lock with."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Hashable
from typing import Any

from .._databases import Database, Row
from .._io import detach
from .backend import Backend, LockBackend
from .file import FileProbe
from .postgres import PostgresProbe

logger = logging.getLogger("status_saver")

# Advisory and file locks both let their own process in again, so this table is asked first.
_live: dict[tuple[Hashable, str], Turn] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)


class Turn:
    """One run's hold on a thread. Ending it twice is harmless."""

    def __init__(self, backend: Backend, thread_id: str) -> None:
        self.asked: set[tuple[str, int]] = set()  # the questions that the run has put so far
        self.can_be_lost = backend.can_be_lost
        self._backend, self._thread_id = backend, thread_id
        self._key = (backend.scope, thread_id)
        self._locked = False
        self._mutex = threading.Lock()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._releasing: asyncio.Future[None] | None = None

    def take(self) -> bool:
        if self._claim():
            try:
                self._locked = self._backend.acquire(self._thread_id)
            finally:
                self._leave_unless_locked()
        return self._locked

    async def atake(self) -> bool:
        self._event_loop = asyncio.get_running_loop()
        if not self._backend.blocks:
            return self.take()
        if not self._claim():
            return False
        attempt = detach(self._aacquire())
        try:
            await asyncio.shield(attempt)
        except asyncio.CancelledError:
            attempt.add_done_callback(lambda _: detach(self.arelease()))
            raise
        return self._locked

    def holder(self) -> Turn | None:
        """The run of this process that holds the thread, if one does."""
        return _live.get(self._key)

    def error(self) -> Exception | None:
        return self._backend.error(self._thread_id) if self._locked else None

    def release(self) -> None:
        with self._mutex:
            if self._locked:
                try:
                    self._backend.release(self._thread_id)
                except Exception:
                    self._log_failure()
                finally:
                    self._leave()

    async def arelease(self) -> None:
        if not self._backend.blocks:
            self.release()
        elif self._locked:
            self._releasing = self._releasing or detach(self._arelease())
            await asyncio.shield(self._releasing)

    def _claim(self) -> bool:
        holder = _live.setdefault(self._key, self)
        if holder is not self and holder._event_loop and holder._event_loop.is_closed():
            # Its run can neither write nor clean up any more.
            holder.release()
            holder._leave()
            holder = _live.setdefault(self._key, self)
        return holder is self

    async def _aacquire(self) -> None:
        try:
            self._locked = await self._backend.aacquire(self._thread_id)
        finally:
            self._leave_unless_locked()

    async def _arelease(self) -> None:
        try:
            await self._backend.arelease(self._thread_id)
        except Exception:
            self._log_failure()
        finally:
            self._leave()

    def _leave_unless_locked(self) -> None:
        if not self._locked:
            self._leave()

    def _leave(self) -> None:
        self._locked = False
        if _live.get(self._key) is self:
            _live.pop(self._key, None)

    def _log_failure(self) -> None:
        # Not raised: the run's own result or error is what its caller needs.
        logger.warning("Could not release the lock on thread %r.", self._thread_id, exc_info=True)


class Turns:
    """Makes turns for one saver. Its backend is chosen at the first run, as that takes a query."""

    def __init__(self, saver: Any, lock: Any) -> None:
        self._database = Database.of(saver) if lock is ... else None
        self._backend = Backend(id(saver)) if lock is ... else LockBackend(lock, id(lock))
        self._backend.outdated = self._database is not None

    def turn(self, thread_id: str) -> Turn:
        if self._database and self._backend.outdated:
            probe = _probe(self._database)
            self._choose(probe, self._database.query(probe.sql, (), probe.note))
        return Turn(self._backend, thread_id)

    async def aturn(self, thread_id: str) -> Turn:
        if self._database and self._backend.outdated:
            probe = _probe(self._database)
            self._choose(probe, await self._database.aquery(probe.sql, (), probe.note))
        return Turn(self._backend, thread_id)

    def _choose(self, probe: FileProbe | PostgresProbe, rows: list[Row]) -> None:
        if self._backend.outdated:  # else another run asked at the same time
            self._backend = probe.backend(rows)


def _probe(database: Database) -> FileProbe | PostgresProbe:
    return PostgresProbe(database) if database.kind == "postgres" else FileProbe(database)
