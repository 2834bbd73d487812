"""Which advisory lock a Postgres saver can take, if any."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

import psycopg

from .. import _io as io
from .._databases import Database, Row, Statement
from .beside_pool import WHERE, PoolLock
from .link import DIRECT, HELD, SCHEMA, Link, copy_of, keep_apart
from .lock import Lock, key, warn
from .on_connection import OwnConnection, OwnLock, check_isolation, in_transaction
from .session import Session
from .turns import is_held_here
from .worker import Worker, wait

if TYPE_CHECKING:
    from .link import Connection

_PROBE = f"""
    SELECT {SCHEMA} AS schema, pg_backend_pid() AS pid, coalesce(
        has_function_privilege(to_regprocedure('pg_try_advisory_lock(bigint)'), 'execute'), false
    ) AS allowed
"""


class _Source:
    """What is known of a connection or a pool. Saver objects may come and go around it."""

    def __init__(self, source: object, address: tuple[object, ...], schema: str) -> None:
        self.address = address
        self.can_lock = True
        self.places: dict[Row, Row] = {}  # where a pool has been
        self.own = OwnConnection(address, schema)
        alive = weakref.ref(source)
        self.session = Session(lambda: alive() is None or getattr(alive(), "closed", False))


_sources: weakref.WeakKeyDictionary[object, _Source] = weakref.WeakKeyDictionary()
_excluding: dict[Hashable, Future[bool]] = {}  # by address


def lock_for(database: Database, thread_id: str, *, resumes: bool) -> io.Steps[Lock]:
    source = _sources.get(database.source) or (yield from _probe(database))
    if not source.can_lock:
        return Lock(source.address)
    if not database.is_pool:
        return OwnLock(database, source.own, thread_id, resumes=resumes)
    lock = PoolLock(database, source.session, thread_id)
    yield from lock.locate(source.places)
    return lock


def is_held(database: Database, thread_id: str) -> io.Steps[bool | None]:
    """One query, on the saver's own connection. None if the server would not show a run's lock."""
    source, pids = _sources.get(database.source), []
    if source and not source.can_lock:
        return True if is_held_here(source.address, thread_id) else None

    def statement(connection: Connection) -> Statement:
        pids.append(connection.info.backend_pid)
        return f"{_PROBE}, pg_is_in_recovery() AS standby, {HELD} AS held", ()

    try:
        ((schema, pid, allowed, is_standby, held),) = yield from database.rows(statement)
    except (psycopg.ProgrammingError, psycopg.NotSupportedError):
        return None
    if str(key(schema, thread_id)) in (held or "").split():
        return True
    return False if allowed and pid == pids[0] and not is_standby else None


def check_transaction(database: Database, thread_id: str, *, resumes: bool) -> io.Steps[None]:
    """For a lock that the user chose, which cannot last until the app's transaction ends."""
    if not database.is_pool and in_transaction(cast("Connection", database.source)):
        ((isolation,),) = yield from database.rows(
            "SELECT current_setting('transaction_isolation')"
        )
        if resumes:
            check_isolation(isolation, thread_id)
        cause = "This run is inside a transaction, whose writes show only after its lock has ended"
        warn(cause, "Give the saver a connection with autocommit=True, or leave out lock=.")


def _probe(database: Database) -> io.Steps[_Source]:
    seen: list[tuple[int, tuple[object, ...]]] = []

    def statement(connection: Connection) -> Statement:
        info = connection.info
        seen.append((info.backend_pid, (info.host, info.port, info.dbname)))
        return _PROBE, ()

    try:
        ((schema, pid, allowed),) = yield from database.rows(statement)
        if database.is_pool:
            yield from database.rows(WHERE)
    except (psycopg.ProgrammingError, psycopg.NotSupportedError):  # it is not quite Postgres
        schema, pid, allowed = "", None, False
    source, cause = _Source(database.source, seen[0][1], schema), None
    if not allowed:
        cause = "may take no advisory lock"
    elif pid != seen[0][0]:
        cause = "is behind a pooler such as PgBouncer"
    elif not database.is_pool and not (yield from _excludes(database, source)):
        cause = "is on a server whose advisory locks keep nobody out"
    source.can_lock = cause is None
    if _sources.setdefault(database.source, source) is source and cause:
        warn(f"This Postgres saver {cause}", DIRECT)
    return _sources[database.source]


def _excludes(database: Database, source: _Source) -> io.Steps[bool]:
    """Tried once for each server, with copies of the saver's one connection."""
    connect = copy_of(cast("Connection", database.source))

    def trial() -> bool:
        with contextlib.suppress(psycopg.Error), contextlib.closing(Link(connect())) as link:
            return keep_apart(link, connect)
        return True

    if source.address not in _excluding:
        _excluding[source.address] = Worker().submit(trial)
        yield from wait(_excluding[source.address], 3)
    return not _excluding[source.address].done() or _excluding[source.address].result()
