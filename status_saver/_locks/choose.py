"""Which lock the runs of a saver take."""

from __future__ import annotations

import os
from types import EllipsisType

from langgraph.checkpoint.memory import InMemorySaver

from .. import _io as io
from .._databases import Database
from .._options import ThreadLock
from .by_uri import PostgresLock
from .file import FileLock
from .lock import Lock, MemoryLock, UsersLock
from .turns import Turn, is_held_here

# A saver object may be made for each request. Where we cannot tell which store it is on, a needless
# wait is better than a second payment.
ANY_STORE = "any store"


class Locks:
    def __init__(self, saver: io.Saver, chosen: ThreadLock | EllipsisType) -> None:
        self._saver, self._chosen, self._database = saver, chosen, Database.of(saver)
        self._file: str | None = None

    def turn(self, thread_id: str, *, is_async: bool, resumes: bool) -> io.Steps[Turn]:
        """A turn that is yet to be taken. `resumes`: what its run does rests on what it reads."""
        lock = yield from self._lock(thread_id, is_async=is_async, resumes=resumes)
        return Turn(lock, thread_id, self, is_async=is_async)

    def is_held(self, thread_id: str) -> io.Steps[bool | None]:
        """Whether a run has the thread, without taking it. None if another worker might."""
        if self._chosen is ... and self._database and self._database.kind == "postgres":
            from . import postgres

            return (yield from postgres.is_held(self._database, thread_id))
        lock = yield from self._other_lock(thread_id, is_async=False)
        return is_held_here(lock.store, thread_id) or (yield from lock.is_held())

    def is_on_another_store_than(self, other: Locks) -> io.Steps[bool]:
        """True only where that is certain: for stores in memory and SQLite files."""
        ours = yield from self._local_store()
        theirs = yield from other._local_store()
        return ours is not None and theirs is not None and ours != theirs

    def _local_store(self) -> io.Steps[int | str | None]:
        """What identifies a store in memory, or the path of a SQLite file."""
        if isinstance(self._saver, InMemorySaver):
            return id(self._saver.storage)
        if self._database and self._database.kind == "sqlite" and self._file is None:
            sql = "SELECT file FROM pragma_database_list WHERE name = 'main'"
            ((path,),) = yield from self._database.rows(sql)
            self._file = path and os.path.realpath(path)
        return self._file or None

    def _lock(self, thread_id: str, *, is_async: bool, resumes: bool) -> io.Steps[Lock]:
        chosen, database = self._chosen, self._database
        if database and database.kind == "postgres":
            from . import postgres  # which imports psycopg

            database.check_side(is_async=is_async)
            if chosen is ...:
                return (yield from postgres.lock_for(database, thread_id, resumes=resumes))
            yield from postgres.check_transaction(database, thread_id, resumes=resumes)
        return (yield from self._other_lock(thread_id, is_async=is_async))

    def _other_lock(self, thread_id: str, *, is_async: bool) -> io.Steps[Lock]:
        """Any but that of a Postgres saver's own server."""
        chosen, database = self._chosen, self._database
        if type(chosen) is PostgresLock:
            return chosen._lock_on(thread_id)
        if not isinstance(chosen, EllipsisType):
            return UsersLock(chosen, thread_id, is_async=is_async)
        store = yield from self._local_store()
        if isinstance(store, str):
            return FileLock(store, thread_id)
        if store:
            return MemoryLock(store)
        return MemoryLock(ANY_STORE) if database else Lock(ANY_STORE)
