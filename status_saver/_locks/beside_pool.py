"""The lock of a Postgres saver that has a pool."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import psycopg

from .. import _io as io
from .._databases import Database, Query, Row, Statement
from .link import CONNECT, DIRECT, SCHEMA, SERVER, TRY_BRIEFLY, Link, copy_of
from .lock import Verdict, key, warn
from .session import Session, SessionLock

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool

    from .link import Connection

logger = logging.getLogger("status_saver")

WHERE = f"SELECT {SCHEMA} AS schema, {SERVER} AS server"
# What stays the same for as long as WHERE does, and takes the server half the time.
_SIGN = "SELECT to_regclass('checkpoints')::oid, pg_postmaster_start_time(), current_database()"
# Seconds for which a connection is not tried again: after any failure, and once it is hopeless.
_PAUSE, _REST = 1.0, 5.0


class PoolLock(SessionLock):
    def __init__(self, database: Database, session: Session, thread_id: str) -> None:
        super().__init__(None, session, thread_id, self._connect)
        self._database, self._pool = database, cast("ConnectionPool[Any]", database.source)
        self._event_loop = database.event_loop
        self._insists = False

    def locate(self, places: dict[Row, Row]) -> io.Steps[None]:
        """Asked for each run: a pool may move to another server, or change its `search_path`."""
        self._made, _ = self._connections()
        (sign,) = yield from self._database.rows(_SIGN)
        if sign not in places or None in sign:
            (places[sign],) = yield from self._database.rows(WHERE)
        schema, self.server = places[sign]
        self.store, self._key = (self.server, schema), key(schema, self._thread_id)

    def key_on(self, link: Link) -> int:
        return self._key

    def confirm(self) -> io.Steps[None]:
        made, idle = self._connections()
        if self._link and (made != self._made or not idle):  # the write may get a new connection
            ((_, server),) = yield from self._database.rows(WHERE)
            self._made, self._lost = made, self._lost or server != self.server
        self.check()

    def is_futile(self) -> bool:
        failed_just_now = time.monotonic() < self._session.failed_at + _PAUSE
        return self._is_hopeless() or (failed_just_now and not self._insists)

    def despite(self, error: Exception) -> io.Steps[Verdict]:
        """The pool may work though one more connection cannot be had, and then so must its runs."""
        rows = yield from self._database.rows((f"{WHERE}, ({TRY_BRIEFLY}) AS free", [self._key]))
        ((_, server, is_free),) = rows
        if server != self.server or not (self._insists or self._is_hopeless()):
            self.server, self._insists = server, True  # the server may have been down until now
            return "try again"
        if not self._is_hopeless():
            self._session.hopeless_at = time.monotonic()
        if not is_free:
            return "wait"
        logger.warning("Thread %r runs without its lock: %s", self._thread_id, error)
        warn("This Postgres saver can hold no lock on a connection beside its pool", DIRECT)
        return "go without"

    def _is_hopeless(self) -> bool:
        return time.monotonic() < self._session.hopeless_at + _REST

    def _connections(self) -> tuple[int, int]:
        """How many the pool has made, and how many are idle."""
        stats: dict[str, int] = getattr(self._pool, "get_stats", dict)()
        return stats.get("connections_num", 0), stats.get("pool_available", 1)

    def _connect(self) -> Link:
        link = Link(self._resolved(self._recipe()))
        try:
            if link.server != self.server:
                raise psycopg.OperationalError("A new connection reaches another server.")
            if not link.excludes(self._try_from_pool):
                raise ValueError("The server's advisory locks keep nobody out.")
        except BaseException:
            link.close()
            raise
        return link

    def _recipe(self) -> Callable[[], object]:
        """The pool's own, read each time, as passwords rotate and hosts move."""
        pool = self._pool
        if hasattr(pool, "connection_class"):
            conninfo, kwargs = self._resolved(pool.conninfo), self._resolved(pool.kwargs)
            options = {**(kwargs or {}), **CONNECT}
            return functools.partial(pool.connection_class.connect, conninfo or "", **options)
        copies = []  # a subclass of the saver gets its connections in a way of its own

        def note(connection: Connection) -> Statement:
            copies.append(copy_of(connection))
            return "SELECT 1", ()

        self._query(note)
        return copies[0]

    def _try_from_pool(self, number: int) -> bool:
        return bool(self._query((TRY_BRIEFLY, [number]))[0][0])

    def _query(self, query: Query) -> list[Row]:
        run = self._database.aquery if self._event_loop else self._database.query
        return cast("list[Row]", self._resolved(lambda: run(query)))

    def _resolved(self, value: Any) -> Any:
        """What an async pool is given may have to run on its event loop."""

        async def on_loop() -> Any:
            result = value()
            return await result if inspect.isawaitable(result) else result

        if not callable(value):
            return value
        if self._event_loop is None:
            return value()
        return asyncio.run_coroutine_threadsafe(on_loop(), self._event_loop).result(30)
