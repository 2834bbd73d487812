"""The connection that holds advisory locks behind a pooler such as PgBouncer.

In transaction mode, a pooler may send each query to another server connection, and an advisory lock
belongs to the server connection. But the pooler *pins* that connection to us for as long as a
transaction is open. So we begin a transaction with the first lock, and end it with the last:

    run A starts     BEGIN; SELECT pg_try_advisory_lock(a)
    run B starts     SELECT pg_try_advisory_lock(b)
    run A ends       SELECT pg_advisory_unlock(a)
    run B ends       SELECT pg_advisory_unlock(b); COMMIT

Suppose that the pooler has two server connections, and two workers pin one each. Neither run can
then read or write. So a worker that pins a connection first checks that the pooler still has
another, and lets go if not. The last worker to pin therefore always leaves one connection free.
"""

from __future__ import annotations

import contextlib
import random
import secrets
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import psycopg
from psycopg.pq import TransactionStatus

from ..._sql import advisory_locks as sql
from ..base import CannotLockError, NoConnectionError
from .raw_connection import NoReplyError, RawConnection

if TYPE_CHECKING:
    from .raw_connection import Connection

# All in seconds.
_FIRST_WAIT_FOR_SPARE = 0.2  # it doubles each time, because the pooler may only be slow
_LONGEST_WAIT_FOR_SPARE = 2.0
_REMEMBER_FULL_POOL = 5.0

_SLOW_POOLER = (
    " The pooler gave the lock no server connection in time. Check its pool size "
    "(default_pool_size in PgBouncer)."
)
_FULL_POOL = (
    " The pooler had no server connection to spare beside the {} that workers keep for their "
    "locks. Its pool size (default_pool_size in PgBouncer) must be greater than the number of "
    "processes that run graphs at once."
)


class PooledConnection(RawConnection):
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._spare: RawConnection | None = None  # a second client connection, for the check
        self._wait_for_spare = _FIRST_WAIT_FOR_SPARE
        self._pool_size = 0  # how many workers' connections it took to fill the pool
        self._was_full_at = 0.0
        super().__init__(connect())
        self._begin = sql.begin_transaction(self._pgconn.server_version)

    def set_up(self, previous: RawConnection | None) -> None:
        """Find out whether a lock lasts from one query to the next. Only a reply may say no."""
        key = secrets.randbits(62)
        try:
            self.query(f"{self._begin}; {sql.try_all([key])}")
            (lasts,) = self.query(sql.is_held_by_this_session(key))
        except (psycopg.errors.ProtocolViolation, psycopg.NotSupportedError) as error:
            if isinstance(error, psycopg.OperationalError) and "transaction" not in str(error):
                raise  # PgBouncer gives its timeouts the same SQLSTATE
            raise CannotLockError("the pooler allows no transaction") from error
        self.unlock(key)
        if lasts != "t" or self.is_standby:
            raise CannotLockError("an advisory lock keeps nobody out behind this pooler")

    def try_locks(self, keys: Iterable[int]) -> list[bool]:
        if self.held:
            return super().try_locks(keys)
        keys = list(keys)
        self._check_pool_is_not_full()
        results = [won == "t" for won in self.query(f"{self._begin}; {sql.try_all(keys)}")]
        won = [key for key, has_won in zip(keys, results, strict=True) if has_won]
        if not won:
            self.query(sql.END_TRANSACTION)
        elif not self._has_spare():
            (pinned_by_others,) = self.query(sql.COUNT_PINNED)
            self.unlock(*won)
            self._pool_size = int(pinned_by_others) + 1
            self._was_full_at = time.monotonic()
            raise NoConnectionError(_FULL_POOL.format(self._pool_size))
        return results

    def unlock(self, *keys: int) -> None:
        """Before the COMMIT, because the lock would stay on the connection for its next client."""
        if self.held.difference(keys):
            super().unlock(*keys)
        elif self._pgconn.transaction_status != TransactionStatus.IDLE:
            self.query(f"{sql.unlock_all(keys)}; {sql.END_TRANSACTION}")

    def query(self, statement: str, seconds: float | None = None) -> list[str]:
        try:
            return super().query(statement, seconds)
        except NoReplyError as error:
            if self.held:
                raise
            raise NoConnectionError(_SLOW_POOLER) from error
        except psycopg.Error:
            if self.is_open and self._pgconn.transaction_status == TransactionStatus.INERROR:
                self._undo_failed_statement()
            raise

    def close(self) -> None:
        super().close()
        if self._spare:
            self._spare.close()

    def _undo_failed_statement(self) -> None:
        try:
            super().query(sql.UNDO_FAILED_STATEMENT)
        except psycopg.Error:
            self.close()

    def _check_pool_is_not_full(self) -> None:
        """Each failed `_has_spare` holds up the other workers' writes, so do not try in vain."""
        is_known = (
            self._pool_size > 1 and time.monotonic() < self._was_full_at + _REMEMBER_FULL_POOL
        )
        if is_known and int(self.query(sql.COUNT_PINNED)[0]) + 1 >= self._pool_size:
            raise NoConnectionError(_FULL_POOL.format(self._pool_size))

    def _has_spare(self) -> bool:
        # Random, so that of two workers which wait for each other, one gives up first.
        seconds = self._wait_for_spare * random.uniform(0.5, 1)
        with contextlib.suppress(NoReplyError):
            if self._spare and self._spare.is_open:
                self._spare.query(sql.PING, seconds)
            else:
                self._spare = RawConnection(self._connect(), seconds)
            self._wait_for_spare = _FIRST_WAIT_FOR_SPARE
            return True
        self._wait_for_spare = min(2 * self._wait_for_spare, _LONGEST_WAIT_FOR_SPARE)
        return False
