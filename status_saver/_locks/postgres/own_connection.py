"""The lock of a Postgres saver that has one connection."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

import psycopg
from psycopg.pq import TransactionStatus

from ... import _ops as ops
from ..._errors import ResumeError
from ..._sql import advisory_locks as sql
from ..._sql.database import Database, Statement
from ..base import Lock, Need, lock_key
from ..worker import Worker
from .lock_connection import lost_lock_error
from .raw_connection import not_for_children

if TYPE_CHECKING:
    from .raw_connection import Connection


class OwnConnection:
    """What all runs on one connection share."""

    def __init__(self, address: tuple[object, ...], schema: str, *, is_pooled: bool) -> None:
        self.is_pooled = is_pooled  # behind a pooler, where a session's lock would leak
        self.address = address
        self.schema = schema
        self.held: set[int | None] = set()
        self.worker = Worker(linger=10)


class OwnConnectionLock(Lock):
    """A lock on the saver's one connection. If that is lost, the run's next write fails anyway.

    Inside the app's transaction, other workers see the run's writes only at the commit, and an
    aborted transaction cannot run an unlock. So there we take a lock that ends with the
    transaction.
    """

    shared = True

    def __init__(
        self, database: Database, source: OwnConnection, thread_id: str, need: Need
    ) -> None:
        super().__init__((*source.address, source.schema))
        self._database = database
        self._source = source
        self._thread_id = thread_id
        self._connection = cast("Connection", database.source)
        self._need = need
        self._event_loop = database.event_loop
        self._key: int | None = None  # set while the lock is held, or may be
        self._in_transaction = False
        self._won = False
        self._last: Future[Any] | None = None

    @property
    def can_be_lost(self) -> bool:  # type: ignore[override]
        return self._in_transaction

    def acquire(self) -> Future[bool]:
        return self._start(self._acquire)

    def release(self) -> Future[None]:
        return self._start(self._release)

    def confirm(self) -> ops.Op[None]:
        if self._won:  # a node may have committed, which ends a transaction's lock
            ((is_ours,),) = yield from self._database.rows((sql.TRY_FOR_TRANSACTION, [self._key]))
            if not is_ours:
                raise lost_lock_error(self._thread_id)

    def _acquire(self) -> ops.Op[bool]:
        source = self._source
        retries = 1
        while (number := lock_key(source.schema, self._thread_id)) not in source.held:
            self._key = number  # `held` is needed because the server grants a session's lock twice
            source.held.add(number)
            not_for_children.add(self._connection)
            try:
                ((source.schema, isolation, won),) = yield from self._database.rows(self._try)
                if self._need.relies_on_read and self._in_transaction:
                    check_isolation(isolation, self._thread_id)
            except GeneratorExit:
                raise
            except BaseException as error:
                yield from self._release()  # the query may have been cancelled after the grant
                retries -= 1
                cancelled = isinstance(error, psycopg.errors.QueryCanceled)
                if retries < 0 or self._in_transaction or not cancelled:
                    raise
                continue
            if won:
                self._won = True
                return True
            self._forget()
            if won is not None:
                break
        return False

    def _try(self, connection: Connection) -> Statement:
        self._in_transaction = in_transaction(connection) or self._source.is_pooled
        # A lock's key depends on the schema, which a `search_path` can change between runs.
        statement = sql.try_in_schema(for_transaction=self._in_transaction)
        return statement, (self._source.schema, self._key)

    def _release(self) -> ops.Op[None]:
        """Keeps trying, because the app may have left the connection in a failed transaction."""
        try:
            while self._key is not None and not (self._in_transaction or self._connection.closed):
                try:
                    yield from self._database.rows((sql.UNLOCK, [self._key]))
                    return
                except asyncio.CancelledError:  # the event loop is ending, and waits for this task
                    yield from self._database.rows((sql.UNLOCK, [self._key]))
                    raise
                except psycopg.Error:
                    yield from ops.sleep(0.02)
        finally:
            self._forget()

    def _forget(self) -> None:
        self._source.held.discard(self._key)
        self._key = None
        self._won = False
        if not self._source.held:
            not_for_children.discard(self._connection)

    def _start(self, op: Callable[[], ops.Op[ops.T]]) -> Future[ops.T]:
        """Run `op` after this lock's earlier ops, where cancelling the run cannot interrupt it."""
        if self._event_loop is None:
            return self._source.worker.submit(lambda: ops.run(op()))
        previous = self._last
        future = Future[ops.T]()

        async def run() -> None:
            try:
                if previous and not previous.done():
                    await asyncio.wait([asyncio.wrap_future(previous)])
                future.set_result(await ops.arun(op()))
            except BaseException as error:
                future.set_exception(error)

        self._last = future
        if self._event_loop is ops.running_loop():
            ops.detach(run())
        elif self._event_loop.is_closed():
            self._forget()
            future.set_exception(RuntimeError("The saver's event loop has closed."))
        else:
            asyncio.run_coroutine_threadsafe(run(), self._event_loop)
        return future


def in_transaction(connection: Connection) -> bool:
    begun = (TransactionStatus.INTRANS, TransactionStatus.INERROR)
    return not connection.autocommit or connection.pgconn.transaction_status in begun


def check_isolation(level: str, thread_id: str) -> None:
    if level in ("repeatable read", "serializable"):
        raise ResumeError(
            thread_id,
            f"cannot resume inside a {level.upper()} transaction, which would read the thread as "
            f"it was before the lock. Resume outside the transaction, or use READ COMMITTED.",
            reason="isolation_level",
        )
