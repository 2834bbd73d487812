"""Which lock the runs of a saver take."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from types import EllipsisType

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver

from .. import _io as io
from .._errors import NoLockError
from .._habits import may_ignore_case
from .._names import CONF
from .._options import ThreadLock
from .._sql.database import Database
from .._sql.dialects import POSTGRES, SQLITE
from .._sql.saver_tables import sqlite_path
from .base import CannotLockError, Lock, MemoryLock, Need, UsersLock, WithoutLock
from .claim_lock import ClaimLock, ClaimStore
from .lease import LockLease, is_held_here
from .postgres.by_uri import PostgresLock
from .sqlite import FileLock

ANY_STORE = "any store"
"""The `Lock.store` of savers whose stores we cannot tell apart.

An app may make a new saver object for each request, so the object does not identify the store. All
such savers share one table of threads, because a needless wait is better than a second payment.
"""


def locks_for(saver: io.Saver, chosen: ThreadLock | EllipsisType | None) -> Locks | None:
    """The locks that a `lock` option asks for, or None if it turns the saver's own lock off.

    A saver with no lock of its own has none to turn off. There `lock=None` says that only one
    process uses the store, and the runs in that process must still take turns.
    """
    has_own_lock = isinstance(saver, InMemorySaver) or Database.of(saver) is not None
    return None if chosen is None and has_own_lock else Locks(saver, chosen)


class Locks:
    """The locks of one `StatusSaver`. `chosen` is its `lock` option, where `...` is the default."""

    def __init__(self, saver: io.Saver, chosen: ThreadLock | EllipsisType | None) -> None:
        self._saver = saver
        self._chosen = chosen
        self._claims = ClaimStore(saver)
        self._goes_by_stored_id = chosen is not ... and may_ignore_case(saver)
        database = Database.of(saver)
        self._postgres = database if database and database.dialect is POSTGRES else None
        self._sqlite = database if database and database.dialect is SQLITE else None
        self._sqlite_path: str | None = None  # empty for a database in memory

    def lease(self, config: RunnableConfig, need: Need) -> io.Op[LockLease]:
        """A lease on the config's thread, which has yet to be taken."""
        is_async = yield from io.is_async()
        thread_id = str(config[CONF]["thread_id"])
        keys = {key: value for key, value in config[CONF].items() if key != "checkpoint_id"}
        head: RunnableConfig = {CONF: {**keys, "thread_id": thread_id, "checkpoint_ns": ""}}
        if self._goes_by_stored_id and (saved := (yield from io.get(self._saver, head))):
            thread_id = saved.config[CONF]["thread_id"]

        def claim(store: Hashable) -> Lock:
            if need.only_looks:
                return Lock(store)
            return ClaimLock(store, self._claims, head, need, is_async=is_async)

        def stand_in(error: CannotLockError) -> Lock:
            if self._chosen is not ...:
                raise ValueError(f"PostgresLock cannot lock, because {error}.") from None
            if error.others_can and need.relies_on_read:
                raise NoLockError(thread_id, str(error), error.remedy) from error
            return claim(lock.store)

        lock = yield from self._lock(thread_id, need, claim, is_async=is_async)
        return LockLease(lock, thread_id, self, need, stand_in, is_async=is_async)

    def is_held(self, thread_id: str) -> io.Op[bool | None]:
        """Whether a run has the thread, without taking the lock. None if we cannot see that."""
        if looked := (yield from self.look_at_all([thread_id])):
            return looked[thread_id]
        lock = yield from self._other_lock(thread_id, Lock, is_async=False)
        return is_held_here(lock.store, thread_id) or (yield from lock.is_held())

    def look_at_all(self, thread_ids: Sequence[str]) -> io.Op[dict[str, bool | None]]:
        """`is_held` for each thread, if one query can tell. Otherwise nothing."""
        if not (self._chosen is ... and self._postgres):
            return {}
        from .postgres import probe

        return (yield from probe.are_held(self._postgres, thread_ids))

    def is_on_another_store_than(self, other: Locks) -> io.Op[bool]:
        """True only where that is certain: for stores in memory and SQLite files."""
        ours = yield from self._local_store()
        theirs = yield from other._local_store()
        return ours is not None and theirs is not None and ours != theirs

    def _lock(
        self, thread_id: str, need: Need, without_lock: WithoutLock, *, is_async: bool
    ) -> io.Op[Lock]:
        if self._postgres:
            from .postgres import probe  # which imports psycopg

            self._postgres.check_side(is_async=is_async)
            if self._chosen is ...:
                return (yield from probe.lock_for(self._postgres, thread_id, need, without_lock))
            yield from probe.check_transaction(self._postgres, thread_id, need)
        return (yield from self._other_lock(thread_id, without_lock, is_async=is_async))

    def _other_lock(
        self, thread_id: str, without_lock: WithoutLock, *, is_async: bool
    ) -> io.Op[Lock]:
        """Any lock but the default lock of a Postgres saver."""
        chosen = self._chosen
        if chosen is None:
            return Lock(ANY_STORE)
        if type(chosen) is PostgresLock:
            return chosen._lock_on(thread_id)
        if not isinstance(chosen, EllipsisType):
            return UsersLock(chosen, thread_id, is_async=is_async)
        store = yield from self._local_store()
        if isinstance(store, str):
            return FileLock(store, thread_id)
        if store:
            return MemoryLock(store)
        return MemoryLock(ANY_STORE) if self._sqlite else without_lock(ANY_STORE)

    def _local_store(self) -> io.Op[int | str | None]:
        """The identity of an `InMemorySaver`'s storage, or the path of a SQLite file."""
        if isinstance(self._saver, InMemorySaver):
            return id(self._saver.storage)
        if self._sqlite and self._sqlite_path is None:
            path = yield from sqlite_path(self._sqlite)
            self._sqlite_path = os.path.realpath(path) if path else ""
        return self._sqlite_path or None
