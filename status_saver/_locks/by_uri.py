"""`PostgresLock`: advisory locks on a server that the user names, for any saver."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .link import Connection, Link
    from .session import SessionLock


class PostgresLock:
    """Keeps workers apart with advisory locks on one connection of its own.

    The connection is made at first use, and again if it is lost.

    Args:
        uri: That of the primary server, or a function that returns it for each new connection.
        session_mode: Vouches that a pooler or proxy at `uri` gives each client one server
            connection for as long as it stays. Without it, they are refused.
    """

    def __init__(self, uri: str | Callable[[], str], *, session_mode: bool = False) -> None:
        try:
            from .session import Session
        except ImportError as error:
            raise ImportError("PostgresLock needs the `postgres` extra of status_saver.") from error
        if not isinstance(session_mode, bool):
            raise TypeError("session_mode must be True or False.")
        if not callable(uri):
            _parsed(uri)
        self._uri, self._session_mode = uri, session_mode
        alive = weakref.ref(self)
        self._session = Session(lambda: alive() is None)
        self._held: dict[str, SessionLock] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return PostgresLock, (self._uri,), {"_session_mode": self._session_mode}

    def acquire(self, thread_id: str) -> bool:
        """Take the thread's lock if it is free."""
        lock = self._lock_on(thread_id)
        try:
            if won := lock.acquire().result():
                self._held[thread_id] = lock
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
        """Close the connection, which gives up its locks."""
        self._session.worker.submit(self._session.close).result()

    def _lock_on(self, thread_id: str) -> SessionLock:
        from .session import SessionLock

        return SessionLock(id(self), self._session, thread_id, self._link)

    def _link(self) -> Link:
        from .link import Link, keep_apart

        link = Link(self._connect())
        with contextlib.ExitStack() as unless_fit:
            unless_fit.callback(link.close)
            if not (link.is_direct or self._session_mode):
                raise ValueError(
                    "PostgresLock reached a pooler or proxy. Give it the URI of the server itself, "
                    "or pass session_mode=True if each client keeps its server connection."
                )
            if link.is_standby:
                raise ValueError("PostgresLock reached a standby, whose locks keep nobody out.")
            if not keep_apart(link, self._connect):
                raise ValueError(
                    "PostgresLock reached a server whose advisory locks keep nobody out, or a "
                    "pooler that is not in session mode."
                )
            unless_fit.pop_all()
        return link

    def _connect(self) -> Connection:
        import psycopg

        from .link import CONNECT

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
