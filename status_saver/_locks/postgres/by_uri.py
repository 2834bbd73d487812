"""`PostgresLock`: advisory locks on a server that the user names, for any saver."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..base import CannotLockError, NoConnectionError

if TYPE_CHECKING:
    from .lock_connection import ConnectionLock
    from .raw_connection import Connection, RawConnection


class PostgresLock:
    """Keeps workers apart with advisory locks on one connection of its own.

    The connection is opened on first use, and again if it is lost.

    Args:
        uri: The URI of the primary server, or a function that returns one for each new connection.
        session_mode: Says that a pooler or proxy at `uri` keeps each client on one server
            connection, so that the locks need no open transaction.
    """

    def __init__(self, uri: str | Callable[[], str], *, session_mode: bool = False) -> None:
        try:
            from .lock_connection import LockConnection
        except ImportError as error:
            raise ImportError("PostgresLock needs the `postgres` extra of status_saver.") from error
        if not isinstance(session_mode, bool):
            raise TypeError("session_mode must be True or False.")
        if not callable(uri):
            _parsed(uri)
        self._uri = uri
        self._session_mode = session_mode
        alive = weakref.ref(self)
        self._lock_connection = LockConnection(lambda: alive() is None)
        self._held: dict[str, ConnectionLock] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return PostgresLock, (self._uri,), {"_session_mode": self._session_mode}

    def acquire(self, thread_id: str) -> bool:
        """Take the thread's lock if it is free."""
        lock = self._lock_on(thread_id)
        try:
            if won := lock.acquire().result():
                self._held[thread_id] = lock
        except CannotLockError as error:
            raise ValueError(f"PostgresLock cannot lock, because {error}.") from None
        except NoConnectionError:
            return False
        except BaseException:
            lock.release()
            raise
        return won

    def release(self, thread_id: str) -> None:
        if lock := self._held.pop(thread_id, None):
            lock.release().result()

    def check(self, thread_id: str) -> None:
        """Raise if the session that holds the thread's lock has ended."""
        if lock := self._held.get(thread_id):
            lock.check()

    def close(self) -> None:
        """Close the connection, which releases its locks."""
        self._lock_connection.worker.submit(self._lock_connection.close).result()

    def _lock_on(self, thread_id: str) -> ConnectionLock:
        from .lock_connection import ConnectionLock

        return ConnectionLock(id(self), self._lock_connection, thread_id, self._open)

    def _open(self) -> RawConnection:
        from .behind_pooler import PooledConnection
        from .raw_connection import RawConnection, keep_apart

        raw = RawConnection(self._connect())
        with contextlib.ExitStack() as unless_fit:
            unless_fit.callback(raw.close)
            if not (raw.is_direct or self._session_mode):
                return PooledConnection(self._connect)
            if raw.is_standby:
                raise ValueError("PostgresLock reached a standby, whose locks keep nobody out.")
            if not keep_apart(raw, self._connect):
                raise ValueError(
                    "PostgresLock reached a server whose advisory locks keep nobody out, or a "
                    "pooler that is not in session mode."
                )
            unless_fit.pop_all()
        return raw

    def _connect(self) -> Connection:
        import psycopg

        from .raw_connection import CONNECT

        params = _parsed(self._uri() if callable(self._uri) else self._uri)
        if "," in str(params.get("host")) and psycopg.pq.version() >= 140000:
            params.setdefault("target_session_attrs", "primary")
        return psycopg.connect(psycopg.conninfo.make_conninfo(**{**CONNECT, **params}))  # type: ignore[arg-type]


def _parsed(uri: object) -> dict[str, object]:
    import psycopg

    if not isinstance(uri, str):
        raise TypeError(
            "PostgresLock takes a PostgreSQL URI or conninfo string, or a plain function that "
            "returns one."
        )
    try:
        return dict(psycopg.conninfo.conninfo_to_dict(uri))
    except psycopg.ProgrammingError:
        # Its message would quote the string, password and all.
        raise ValueError("PostgresLock was given no valid PostgreSQL URI or conninfo.") from None
