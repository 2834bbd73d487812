"""The lock of a Postgres saver that has a pool, or is behind a pooler.

The lock is held on one extra connection (`lock_connection.py`), which is opened with the pool's own
settings. The danger is a failover: the pool moves to a new server while the lock stays on the old
one, where it keeps nobody out. So we ask the pool which server it is on, and ask again before any
run or write that may get a new connection. The runs share the answers: a query for each write would
double the time of an approval.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import psycopg

from ... import _ops as ops
from ..._sql import advisory_locks as sql
from ..._sql.database import Database, Query, Row, Statement
from ..base import Verdict, lock_key, warn
from .behind_pooler import PooledConnection
from .lock_connection import ConnectionLock, LockConnection
from .raw_connection import CONNECT, RawConnection, copy_of

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool

    from .raw_connection import Connection

logger = logging.getLogger("status_saver")

# Seconds for which the extra connection is not tried again. See `LockConnection.failed_at`.
_PAUSE_AFTER_FAILURE = 1.0
_PAUSE_WHEN_HOPELESS = 5.0


class _Turnover(NamedTuple):
    """Changes whenever the pool makes or loses a connection, or is told to replace them all."""

    connections: int
    drained_at: float
    resets: int


class PoolFacts:
    """What the runs on one pool have found out about its server."""

    def __init__(self) -> None:
        self.locations: dict[Row, Row] = {}  # by fingerprint
        self.confirmed: tuple[_Turnover, str] | None = None  # a turnover, and the server then
        self.last_fingerprint: tuple[_Turnover, Row] | None = None
        self.fingerprint_query: asyncio.Future[tuple[_Turnover, Row]] | None = None
        self._counters: object = None
        self._resets = 0

    def resets_of(self, pool: object) -> int:
        """A number that grows whenever `pop_stats()` has replaced the pool's counters."""
        stats = getattr(pool, "_stats", None)
        counters = getattr(stats, "_counter", stats)  # psycopg_pool 3.3 has one more level
        if counters is not self._counters:
            self._counters = counters
            self._resets += 1
        return self._resets


class _PoolState(NamedTuple):
    turnover: _Turnover
    may_connect: bool
    """The next query may get a connection that does not exist yet."""


class PoolLock(ConnectionLock):
    def __init__(
        self, database: Database, lock_connection: LockConnection, facts: PoolFacts, thread_id: str
    ) -> None:
        super().__init__(None, lock_connection, thread_id, self._connect)
        self._facts = facts
        self._database = database
        self._pool = cast("ConnectionPool[Any]", database.source)
        self._event_loop = database.event_loop
        self._is_second_try = False  # a second try ignores `_PAUSE_AFTER_FAILURE`

    def locate(self) -> ops.Op[None]:
        """Find the pool's server and schema, which a failover or a `search_path` can change."""
        locations = self._facts.locations
        last = self._facts.last_fingerprint
        if not (last and last[0] == self._pool_state().turnover and self._can_tell_moves()):
            last = yield from ops.call(
                lambda: ops.run(self._fingerprint()), self._shared_fingerprint
            )
        self._turnover, fingerprint = last
        self._facts.last_fingerprint = None if None in fingerprint else last
        if fingerprint not in locations or None in fingerprint:
            (locations[fingerprint],) = yield from self._database.rows(sql.LOCATION)
        schema, self.server = locations[fingerprint]
        self.store = (self.server, schema)
        self._key = lock_key(schema, self._thread_id)

    def _can_tell_moves(self) -> bool:
        """Whether the pool's turnover shows each change of its server or schema."""
        return _is_uniform(self._pool)

    def key_on(self, raw: RawConnection) -> int:
        return self._key

    def confirm(self) -> ops.Op[None]:
        turnover, may_connect = self._pool_state()
        is_known = turnover == self._turnover or self._facts.confirmed == (turnover, self.server)
        if self.held_on and (may_connect or not is_known):
            ((_, server),) = yield from self._database.rows(sql.LOCATION)
            self._turnover = turnover
            self._facts.confirmed = (turnover, server)
            self._lost = self._lost or server != self.server
        self.check()

    def is_futile(self) -> bool:
        failed_just_now = time.monotonic() < self._lock_connection.failed_at + _PAUSE_AFTER_FAILURE
        return self._is_hopeless() or (failed_just_now and not self._is_second_try)

    def on_acquire_error(self, error: Exception, *, is_required: bool) -> ops.Op[Verdict]:
        """The server may refuse one more connection while the pool still works.

        Unwrapped, the run would succeed. So after a second try, the run may go without the lock,
        provided that no other worker holds the lock, and that the lock is not `is_required`.
        """
        rows = yield from self._database.rows((sql.LOCATION_AND_IS_FREE, [self._key]))
        ((_, server, is_free),) = rows
        if server != self.server or not (self._is_second_try or self._is_hopeless()):
            self.server = server
            self._is_second_try = True  # the server may have been down until now
            return "try again"
        if not self._is_hopeless():
            self._lock_connection.hopeless_at = time.monotonic()
        if is_required:
            raise error
        if not is_free:
            return "wait"
        logger.warning("Thread %r runs without its lock: %s", self._thread_id, error)
        warn(
            "This Postgres saver can hold no lock on a connection beside its pool",
            "Allow one more connection.",
        )
        return "go without"

    def _fingerprint(self) -> ops.Op[tuple[_Turnover, Row]]:
        """With the pool's turnover from before the query, so that `confirm` sees any change."""
        turnover = self._pool_state().turnover
        (fingerprint,) = yield from self._database.rows(sql.FINGERPRINT)
        return turnover, fingerprint

    async def _shared_fingerprint(self) -> tuple[_Turnover, Row]:
        """While one run's query waits for its turn, it serves all runs that start meanwhile."""
        if self._event_loop is not ops.running_loop() or not _treats_callers_alike(self._pool):
            return await ops.arun(self._fingerprint())
        facts = self._facts
        if facts.fingerprint_query is None or facts.fingerprint_query.done():
            facts.fingerprint_query = ops.detach(ops.arun(self._fingerprint()))
        return await ops.shielded(facts.fingerprint_query)

    def _is_hopeless(self) -> bool:
        return time.monotonic() < self._lock_connection.hopeless_at + _PAUSE_WHEN_HOPELESS

    def _pool_state(self) -> _PoolState:
        stats: dict[str, int] = getattr(self._pool, "get_stats", dict)()
        counters = ("connections_num", "connections_lost", "returns_bad")
        # `drain()` shows in no counter until a connection is replaced, which on a busy pool is only
        # when the connection is given back. Before psycopg_pool 3.3, there is no `drain()`.
        drained_at = getattr(self._pool, "_drained_at", 0.0)
        resets = self._facts.resets_of(self._pool)
        has_idle_connection = stats.get("pool_available", 1) > 0
        is_full = 0 < stats.get("pool_max", 0) <= stats.get("pool_size", 0)  # 0 means no limit
        # A pool that is about to replace a connection looks full too, but has no queue yet.
        is_merely_busy = is_full and stats.get("requests_waiting", 0) > 0
        return _PoolState(
            turnover=_Turnover(sum(stats.get(name, 0) for name in counters), drained_at, resets),
            may_connect=not (has_idle_connection or is_merely_busy),
        )

    def _connect(self) -> RawConnection:
        raw = RawConnection(self._resolved(self._connect_function()))
        try:
            if raw.server != self.server:
                raise psycopg.OperationalError("A new connection reaches another server.")
            if not raw.excludes(self._try_from_pool):
                raise ValueError("The server's advisory locks keep nobody out.")
        except BaseException:
            raw.close()
            raise
        return raw

    def _connect_function(self) -> Callable[[], object]:
        """How the pool connects now, for passwords rotate and hosts move."""
        pool = self._pool
        if hasattr(pool, "connection_class"):
            conninfo = self._resolved(pool.conninfo)
            kwargs = self._resolved(pool.kwargs)
            options = {**(kwargs or {}), **CONNECT}
            return functools.partial(pool.connection_class.connect, conninfo or "", **options)
        if not self._database.is_pool:
            return copy_of(cast("Connection", pool))
        copies = []  # not psycopg's pool, so copy the settings of one of its connections

        def note(connection: Connection) -> Statement:
            copies.append(copy_of(connection))
            return sql.PING, ()

        self._query(note)
        return copies[0]

    def _try_from_pool(self, number: int) -> bool:
        return bool(self._query((sql.TRY_FOR_TRANSACTION, [number]))[0][0])

    def _query(self, query: Query) -> list[Row]:
        run = self._database.aquery if self._event_loop else self._database.query
        return cast("list[Row]", self._resolved(lambda: run(query)))

    def _resolved(self, value: Any) -> Any:
        """A pool's setting may be a function, which an async pool runs on its event loop."""

        async def on_loop() -> Any:
            result = value()
            return await result if inspect.isawaitable(result) else result

        if not callable(value):
            return value
        if self._event_loop is None:
            return value()
        return asyncio.run_coroutine_threadsafe(on_loop(), self._event_loop).result(30)


class PoolerLock(PoolLock):
    """For a saver behind a pooler, whether the saver has a pool or one connection."""

    def _can_tell_moves(self) -> bool:
        return False  # a pooler keeps its clients' connections through a failover

    def _connect(self) -> RawConnection:
        connect = self._connect_function()
        raw = PooledConnection(lambda: self._resolved(connect))
        if raw.server != self.server:
            raw.close()
            raise psycopg.OperationalError("A new connection reaches another server.")
        return raw


def _treats_callers_alike(pool: object) -> bool:
    """A subclass, or a `check` function, could give each tenant's run its own `search_path`."""
    return (
        type(pool).__module__.startswith("psycopg_pool") and getattr(pool, "_check", None) is None
    )


def _is_uniform(pool: object) -> bool:
    """Whether the same connections must lead to the same tables.

    An app can switch a pool of one connection to another tenant, with `SET search_path`.
    """
    return _treats_callers_alike(pool) and getattr(pool, "max_size", 0) > 1
