"""Which advisory lock a Postgres saver can take, if any.

Each connection or pool is probed once. A pooler shows itself by reporting a different backend pid
than the server does.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

import psycopg

from ... import _ops as ops
from ..._sql import advisory_locks as sql
from ..._sql.database import Database, Statement
from ..base import Lock, Need, WithoutLock, lock_key, warn
from ..lease import is_held_here
from ..worker import Worker, wait
from .lock_connection import LockConnection
from .own_connection import OwnConnection, OwnConnectionLock, check_isolation, in_transaction
from .pool_lock import PoolerLock, PoolFacts, PoolLock
from .raw_connection import RawConnection, copy_of, keep_apart

if TYPE_CHECKING:
    from .raw_connection import Connection


class _Users:
    """The connections and pools that share a `LockConnection`, which closes after the last."""

    def __init__(self) -> None:
        self._sources: list[weakref.ref[object]] = []
        self.lock_connection = LockConnection(self._are_gone)

    def add(self, source: object) -> None:
        self._sources = [*filter(_is_open, self._sources), weakref.ref(source)]

    def _are_gone(self) -> bool:
        return not any(map(_is_open, self._sources))


def _is_open(source: weakref.ref[object]) -> bool:
    return source() is not None and not getattr(source(), "closed", False)


class _Source:
    """What we know about a connection or pool. An app may make many savers around the same one."""

    def __init__(
        self,
        source: object,
        address: tuple[object, ...],
        user: str,
        schema: str,
        *,
        is_pooled: bool,
    ) -> None:
        self.address = address
        self.is_pooled = is_pooled
        self.has_locks = True
        self.pool_facts = PoolFacts()
        self.own = OwnConnection(address, schema, is_pooled=is_pooled)
        # An app that connects for each request must still pin only one server connection.
        users = _by_pooler.setdefault((*address, user), _Users()) if is_pooled else _Users()
        with _mutex:
            users.add(source)
        self.lock_connection = users.lock_connection

    @property
    def can_lock(self) -> bool:
        return self.has_locks and self.lock_connection.works is not False


_sources: weakref.WeakKeyDictionary[object, _Source] = weakref.WeakKeyDictionary()
_by_pooler: dict[Hashable, _Users] = {}
_excluding: dict[Hashable, Future[bool]] = {}  # by address
_mutex = threading.RLock()


def lock_for(
    database: Database, thread_id: str, need: Need, without_lock: WithoutLock
) -> ops.Op[Lock]:
    source = _sources.get(database.source) or (yield from _probe(database))
    if not source.can_lock:
        if not database.is_pool and need.relies_on_read:
            yield from _check_isolation(database, thread_id)
        return without_lock(source.address)
    if not (database.is_pool or source.is_pooled) or (yield from _is_in_transaction(database)):
        return OwnConnectionLock(database, source.own, thread_id, need)
    return (yield from _lock_beside(database, source, thread_id))


def _lock_beside(database: Database, source: _Source, thread_id: str) -> ops.Op[PoolLock]:
    kind = PoolerLock if source.is_pooled else PoolLock
    lock = kind(database, source.lock_connection, source.pool_facts, thread_id)
    yield from lock.locate()
    return lock


def _is_in_transaction(database: Database) -> ops.Op[bool]:
    """Whether the app has begun a transaction, as opposed to the saver for another run's write."""
    if database.is_pool:
        return False
    found = [in_transaction(cast("Connection", database.source))]

    def look(connection: Connection) -> Statement:
        found.append(in_transaction(connection))
        return sql.PING, ()

    if found[0] or database.saver.pipe:
        yield from database.rows(look)
    return found[-1]


def are_held(database: Database, thread_ids: Sequence[str]) -> ops.Op[dict[str, bool | None]]:
    """One query, on the saver's own connection. None if the server would not show a run's lock."""
    source = _sources.get(database.source)
    pids = []
    if source and not source.can_lock:
        return {id: is_held_here(source.address, id) or None for id in thread_ids}

    def statement(connection: Connection) -> Statement:
        pids.append(connection.info.backend_pid)
        return sql.PROBE_WITH_HELD_KEYS, ()

    try:
        ((schema, pid, allowed, is_standby, held),) = yield from database.rows(statement)
    except (psycopg.ProgrammingError, psycopg.NotSupportedError):
        return dict.fromkeys(thread_ids)
    keys = set((held or "").split())
    shows_locks = allowed and not is_standby
    if shows_locks and pid != pids[0]:
        shows_locks = yield from _pooler_holds_locks(database)
    otherwise = False if shows_locks else None
    return {id: str(lock_key(schema, id)) in keys or otherwise for id in thread_ids}


def _pooler_holds_locks(database: Database) -> ops.Op[bool]:
    """False in statement mode, and if the pooler does not reply."""
    source = _sources.get(database.source) or (yield from _probe(database))
    if source.lock_connection.works is None:
        yield from (yield from _lock_beside(database, source, "")).is_held()
    return bool(source.lock_connection.works)


def check_transaction(database: Database, thread_id: str, need: Need) -> ops.Op[None]:
    """For a lock that the user chose. That ends with the run, before the app's transaction does."""
    if not database.is_pool and in_transaction(cast("Connection", database.source)):
        if need.relies_on_read:
            yield from _check_isolation(database, thread_id)
        cause = "This run is inside a transaction, whose writes show only after its lock has ended"
        warn(cause, "Give the saver a connection with autocommit=True, or leave out lock=.")


def _check_isolation(database: Database, thread_id: str) -> ops.Op[None]:
    if in_transaction(cast("Connection", database.source)):
        ((isolation,),) = yield from database.rows(sql.ISOLATION)
        check_isolation(isolation, thread_id)


def _probe(database: Database) -> ops.Op[_Source]:
    seen: list[tuple[int, tuple[object, ...], str]] = []
    copies = []

    def statement(connection: Connection) -> Statement:
        info = connection.info
        seen.append((info.backend_pid, (info.host, info.port, info.dbname), info.user))
        copies.append(copy_of(connection))
        return sql.PROBE, ()

    try:
        ((schema, pid, allowed),) = yield from database.rows(statement)
        if database.is_pool:
            yield from database.rows(sql.LOCATION)
    except (psycopg.ProgrammingError, psycopg.NotSupportedError):
        # The server only resembles Postgres.
        schema = ""
        pid = None
        allowed = False
    reported_pid, address, user = seen[0]
    source = _Source(database.source, address, user, schema, is_pooled=pid != reported_pid)
    source.has_locks = allowed and (source.is_pooled or (yield from _excludes(source, copies[0])))
    return _sources.setdefault(database.source, source)


def _excludes(source: _Source, connect: Callable[[], Connection]) -> ops.Op[bool]:
    """Whether the server's locks work. Tried once for each server, from two new connections."""

    def trial() -> bool:
        with (
            contextlib.suppress(psycopg.Error),
            contextlib.closing(RawConnection(connect())) as raw,
        ):
            return keep_apart(raw, connect)
        return True

    if source.address not in _excluding:
        _excluding[source.address] = Worker().submit(trial)
        yield from wait(_excluding[source.address], 3)
    return not _excluding[source.address].done() or _excluding[source.address].result()
