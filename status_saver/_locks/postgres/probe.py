"""Which advisory lock a Postgres saver can take, if any.

Each connection or pool is probed once. A session lock is useless behind a pooler in transaction
mode, where the next query may run on another server connection. We detect a pooler by its reporting
a different backend pid than the server does.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

import psycopg

from ... import _io as io
from ..._sql import advisory_locks as sql
from ..._sql.database import Database
from ..._sql.dialects import Statement
from ..base import Lock, WithoutLock, lock_key, warn
from ..lease import is_held_here
from ..worker import Worker, wait
from .lock_connection import LockConnection
from .own_connection import OwnConnection, OwnConnectionLock, check_isolation, in_transaction
from .pool_lock import PoolFacts, PoolLock
from .raw_connection import RawConnection, copy_of, keep_apart

if TYPE_CHECKING:
    from .raw_connection import Connection


class _Source:
    """What we know about a connection or pool. An app may make many savers around the same one."""

    def __init__(self, source: object, address: tuple[object, ...], schema: str) -> None:
        self.address = address
        self.can_lock = True
        self.pool_facts = PoolFacts()
        self.own = OwnConnection(address, schema)
        alive = weakref.ref(source)
        self.lock_connection = LockConnection(
            lambda: alive() is None or getattr(alive(), "closed", False)
        )


_sources: weakref.WeakKeyDictionary[object, _Source] = weakref.WeakKeyDictionary()
_excluding: dict[Hashable, Future[bool]] = {}  # by address


def lock_for(
    database: Database, thread_id: str, without_lock: WithoutLock, *, resumes: bool
) -> io.Op[Lock]:
    source = _sources.get(database.source) or (yield from _probe(database))
    if not source.can_lock:
        if not database.is_pool and resumes:
            yield from _check_isolation(database, thread_id)
        return without_lock(source.address)
    if not database.is_pool:
        return OwnConnectionLock(database, source.own, thread_id, resumes=resumes)
    lock = PoolLock(database, source.lock_connection, source.pool_facts, thread_id)
    yield from lock.locate()
    return lock


def are_held(database: Database, thread_ids: Sequence[str]) -> io.Op[dict[str, bool | None]]:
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
    otherwise = False if allowed and pid == pids[0] and not is_standby else None
    return {id: str(lock_key(schema, id)) in keys or otherwise for id in thread_ids}


def check_transaction(database: Database, thread_id: str, *, resumes: bool) -> io.Op[None]:
    """For a lock that the user chose. That ends with the run, before the app's transaction does."""
    if not database.is_pool and in_transaction(cast("Connection", database.source)):
        if resumes:
            yield from _check_isolation(database, thread_id)
        cause = "This run is inside a transaction, whose writes show only after its lock has ended"
        warn(cause, "Give the saver a connection with autocommit=True, or leave out lock=.")


def _check_isolation(database: Database, thread_id: str) -> io.Op[None]:
    if in_transaction(cast("Connection", database.source)):
        ((isolation,),) = yield from database.rows(sql.ISOLATION)
        check_isolation(isolation, thread_id)


def _probe(database: Database) -> io.Op[_Source]:
    seen: list[tuple[int, tuple[object, ...]]] = []
    copies = []

    def statement(connection: Connection) -> Statement:
        info = connection.info
        seen.append((info.backend_pid, (info.host, info.port, info.dbname)))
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
    source = _Source(database.source, seen[0][1], schema)
    is_behind_pooler = pid != seen[0][0]
    source.can_lock = allowed and not is_behind_pooler and (yield from _excludes(source, copies[0]))
    return _sources.setdefault(database.source, source)


def _excludes(source: _Source, connect: Callable[[], Connection]) -> io.Op[bool]:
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
