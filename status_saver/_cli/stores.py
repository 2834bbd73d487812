"""Opens the database that a person names."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from .library import POSTGRES_TABLE_CHECKS
from .serde import PlainSerializer
from .text import CommandError

_NO_TABLES = "has no checkpoint tables. Check that it is the one the app's saver uses."
# The driver's own message may quote a URI that it misread, password and all.
_CONNECTION_PROBLEMS = {
    "password": "the password is missing or wrong",
    "does not exist": "there is no such database or role",
    "permission denied": "this role may not use the database",
    "pg_hba.conf": "the server does not admit this client",
    "timeout": "the server did not answer in time",
    "resolve": "the host name is unknown",
    "translate": "the host name is unknown",
    "ssl": "the TLS settings do not suit the server",
}


def open_saver(
    database: str, *, may_write: bool = False
) -> contextlib.AbstractContextManager[BaseCheckpointSaver[Any]]:
    database = database.strip()
    scheme, _, rest = database.partition("://") if "://" in database else ("", "", database)
    dialect = scheme.lower().removeprefix("jdbc:").partition("+")[0]
    if dialect in ("postgres", "postgresql"):
        return _postgres(f"postgresql://{rest}")
    if dialect == "sqlite":
        return _sqlite(rest.removeprefix("/").partition("?")[0], may_write)
    if dialect:
        raise CommandError("The database must be a SQLite path or URL, or a Postgres URI.", 2)
    if re.match(r"\w+\s*=", database) and not os.path.exists(database):
        return _postgres(database)
    return _sqlite(database, may_write)


@contextlib.contextmanager
def _sqlite(name: str, may_write: bool) -> Iterator[BaseCheckpointSaver[Any]]:
    try:
        from langgraph.checkpoint.sqlite import SqliteSaver
    except ImportError as error:
        raise CommandError.not_installed("sqlite", error) from None
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        raise CommandError(f"There is no file {name}. Check the path.")
    path = path.resolve()
    writes = may_write and _is_writable(path)
    location = contextlib.nullcontext(f"{path.as_uri()}?mode=rw") if writes else _read_only(path)
    try:
        with location as uri, contextlib.closing(sqlite3.connect(uri, uri=True)) as conn:
            conn.execute(f"PRAGMA query_only = {not writes}")
            columns = [row[1] for row in conn.execute("PRAGMA table_info(writes)")]
            if (
                "idx" not in columns
                or not conn.execute("PRAGMA table_info(checkpoints)").fetchall()
            ):
                raise CommandError(f"{name} {_NO_TABLES}")
            saver = SqliteSaver(conn, serde=PlainSerializer())
            # What its setup() would find out, had that not tried to create and alter tables.
            vars(saver).update(is_setup=True, _has_task_path="task_path" in columns)
            yield saver
    except sqlite3.Error as error:
        raise CommandError(f"Cannot read {name}: {error}.") from None


@contextlib.contextmanager
def _read_only(path: Path) -> Iterator[str]:
    """A URI that takes SQLite's locks wherever it can, and leaves no side file behind."""
    try:
        with path.open("rb") as file:
            uses_wal = file.read(19)[18:] == b"\x02"
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    wal = Path(f"{path}-wal")
    written = path.stat().st_mtime_ns
    if not uses_wal or wal.exists():
        yield f"{path.as_uri()}?mode=ro"
    elif _is_writable(path):
        yield f"{path.as_uri()}?mode=rw"  # `ro` would make the WAL files too, but not remove them
    else:
        yield f"{path.as_uri()}?mode=ro&immutable=1"
        if wal.exists() or path.stat().st_mtime_ns != written:
            raise CommandError(f"An app opened {path} while it was read. Run this again.")


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


@contextlib.contextmanager
def _postgres(conninfo: str) -> Iterator[BaseCheckpointSaver[Any]]:
    try:
        import psycopg
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg.rows import dict_row
    except ImportError as error:
        raise CommandError.not_installed("postgres", error) from None
    try:
        options: dict[str, Any] = {"connect_timeout": 10}
        options.update(psycopg.conninfo.conninfo_to_dict(conninfo))
        conn = psycopg.connect(
            **options, autocommit=True, prepare_threshold=None, row_factory=dict_row
        )
    except (psycopg.ProgrammingError, ValueError):
        raise CommandError(
            "That is no valid Postgres URI or conninfo. Special characters need escaping.", 2
        ) from None
    except psycopg.Error as error:
        found = (why for sign, why in _CONNECTION_PROBLEMS.items() if sign in str(error).lower())
        why = next(found, "the server is down, or not at that host and port")
        raise CommandError(f"Cannot connect to Postgres: {why}.") from None
    try:
        with conn:
            for check in POSTGRES_TABLE_CHECKS:
                conn.execute(check)
            yield PostgresSaver(conn, serde=PlainSerializer())
    except psycopg.errors.UndefinedColumn:
        raise CommandError(
            "These tables are not PostgresSaver's. The command cannot read those of a shallow "
            "saver: use StatusSaver.threads in the app."
        ) from None
    except psycopg.DataError as error:
        why = error.diag.message_primary or "it has a character that Postgres cannot store"
        raise CommandError(f"Postgres refused an argument: {why}.", 2) from None
    except psycopg.errors.UndefinedTable:
        raise CommandError(f"The Postgres database {_NO_TABLES}") from None
    except psycopg.Error as error:
        why = error.diag.message_primary or "the connection was lost"
        raise CommandError(f"Cannot read from Postgres: {why}.") from None
