"""Where a database's index is, or would be, and whether this connection can rely on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .. import _io as io
from . import index_schema as schema
from .database import Database
from .dialects import SQLITE, Statement

if TYPE_CHECKING:
    from .database import Connection

# The index belongs in the schema of the `checkpoints` table that the `search_path` leads to.
_ON_POSTGRES = """
    SELECT c.relnamespace::regnamespace::text AS schema,
        (SELECT count(*) FROM pg_trigger t WHERE t.tgrelid IN (c.oid, w.oid)
         AND starts_with(t.tgname::text, 'status_saver_log_') AND t.tgenabled <> 'D') AS triggers,
        ours.*,
        current_setting('transaction_read_only') = 'on' AS is_read_only,
        has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(w.oid, 'SELECT') AS sees_store,
        c.relrowsecurity OR w.relrowsecurity AS has_policies,
        row_security_active(c.oid) OR row_security_active(w.oid) AS is_restricted,
        EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = c.oid) AS is_subscriber
    FROM pg_class c, pg_class w, LATERAL (
        SELECT bool_or(relname = 'status_saver_index') AS has_tables,
            bool_and(has_table_privilege(oid, 'SELECT')) AS can_read,
            bool_and(has_table_privilege(oid, 'INSERT') AND has_table_privilege(oid, 'UPDATE')
                AND has_table_privilege(oid, 'DELETE')) AS can_write
        FROM pg_class WHERE relnamespace = c.relnamespace AND relname IN ({tables})
    ) ours
    WHERE c.oid = to_regclass('checkpoints') AND w.oid = to_regclass('checkpoint_writes')
""".format(tables=", ".join(f"'{table}'" for table in schema.TABLES))
_ON_SQLITE = """
    SELECT name FROM sqlite_master
    WHERE name GLOB 'status_saver_on_*' OR name = 'status_saver_index'
    UNION ALL SELECT 'query_only' FROM pragma_query_only WHERE query_only
"""


class Location(NamedTuple):
    schema: str  # to put before a table's name: quoted and with a dot, or empty on SQLite
    has_tables: bool
    trigger_count: int
    triggers_needed: int
    is_in_transaction: bool
    can_write: bool
    can_read: bool = True
    sees_store: bool = True
    """The role may read the saver's own tables."""
    has_policies: bool = False
    """Row-level security is on for the saver's tables."""
    is_restricted: bool = False
    """Those policies apply to this role, which therefore sees only some of the threads."""
    is_subscriber: bool = False
    """Logical replication writes the saver's tables, and fires no triggers as it does so."""

    @property
    def has_triggers(self) -> bool:
        return self.trigger_count == self.triggers_needed


def locate(database: Database) -> io.Op[Location | None]:
    """None if the saver's own tables do not exist."""
    if database.dialect is SQLITE:
        names = {name for (name,) in (yield from database.rows(_ON_SQLITE))}
        return Location(
            "",
            has_tables=schema.META in names,
            trigger_count=len(names.intersection(schema.SQLITE_TRIGGERS)),
            triggers_needed=len(schema.SQLITE_TRIGGERS),
            is_in_transaction=database.saver.conn.in_transaction,
            can_write="query_only" not in names,
        )
    is_in_transaction = []

    def statement(connection: Connection) -> Statement:
        is_idle = connection.autocommit and connection.info.transaction_status.name == "IDLE"
        is_in_transaction.append(not is_idle)
        return _ON_POSTGRES, ()

    for row in (yield from database.named_rows(statement)):
        return Location(
            f"{row['schema']}.",
            has_tables=bool(row["has_tables"]),
            trigger_count=row["triggers"],
            triggers_needed=len(schema.POSTGRES_TRIGGERS),
            is_in_transaction=is_in_transaction[0],
            can_write=bool(row["can_write"]) and not row["is_read_only"],
            can_read=bool(row["can_read"]),
            sees_store=row["sees_store"],
            has_policies=row["has_policies"],
            is_restricted=row["is_restricted"],
            is_subscriber=row["is_subscriber"],
        )
    return None
