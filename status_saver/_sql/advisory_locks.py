"""The queries of the Postgres locks. `_locks/postgres` says when each is sent."""

from __future__ import annotations

from collections.abc import Iterable

# Locks are per database, so a lock's key includes the schema that holds the checkpoints.
_SCHEMA = """coalesce(
    (SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass('checkpoints')),
    current_schema()::text, ''
)"""
_SERVER = "extract(epoch FROM pg_postmaster_start_time())::text || ' ' || current_database()"
_HELD_KEYS = """(
    SELECT string_agg((classid::bigint << 32 | objid::bigint)::text, ' ') FROM pg_locks
    WHERE locktype = 'advisory' AND granted AND objsubid = 1
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
)"""

# Where a connection leads

PING = "SELECT 1"
LOCATION = f"SELECT {_SCHEMA} AS schema, {_SERVER} AS server"
# This changes whenever LOCATION does, and takes the server half the time to work out.
FINGERPRINT = (
    "SELECT to_regclass('checkpoints')::oid, pg_postmaster_start_time(), current_database()"
)
PROBE = f"""
    SELECT {_SCHEMA} AS schema, pg_backend_pid() AS pid, coalesce(
        has_function_privilege(to_regprocedure('pg_try_advisory_lock(bigint)'), 'execute'), false
    ) AS allowed
"""
ABOUT_SESSION = f"""
    SELECT {_SCHEMA}, {_SERVER}, pg_is_in_recovery(), pg_backend_pid(),
        (SELECT extract(epoch FROM backend_start) FROM pg_stat_get_activity(pg_backend_pid()))
"""
ISOLATION = "SELECT current_setting('transaction_isolation')"

# Looking at locks. The keys of all that are held come as one text, separated by spaces.

HELD_KEYS = f"SELECT {_HELD_KEYS}"
PROBE_WITH_HELD_KEYS = f"{PROBE}, pg_is_in_recovery() AS standby, {_HELD_KEYS} AS held"

# Locks on the saver's own connection

TRY_FOR_TRANSACTION = "SELECT pg_try_advisory_xact_lock(%s::bigint)"
LOCATION_AND_IS_FREE = f"{LOCATION}, ({TRY_FOR_TRANSACTION}) AS free"
UNLOCK = "SELECT pg_advisory_unlock(%s::bigint)"


def try_in_schema(*, for_transaction: bool) -> str:
    """Takes the last known schema, and the key in it. Tries only if that schema is still right."""
    function = "pg_try_advisory_xact_lock" if for_transaction else "pg_try_advisory_lock"
    return f"""
        SELECT schema, current_setting('transaction_isolation') AS isolation,
            CASE WHEN schema = %s THEN {function}(%s::bigint) END AS won
        FROM (SELECT {_SCHEMA} AS schema OFFSET 0) AS now
    """


# Locks on a connection of our own

# These make the server end the session of a host that has vanished, but later than that host would
# notice the silence itself. The join skips settings that the server does not have.
SET_UP_SESSION = """
    SELECT count(set_config(name, value, false)) FROM pg_settings JOIN (VALUES
        ('idle_session_timeout', '0'), ('statement_timeout', '5s'), ('tcp_keepalives_idle', '10'),
        ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3')
    ) AS wanted(name, value) USING (name)
"""


def end_session(pid: int, began: str | None) -> str:
    """`began` is from ABOUT_SESSION. It tells the session from a later one with the same pid."""
    return f"""
        SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
        WHERE pid = {pid} AND extract(epoch FROM backend_start) = {began or 0}
    """


def try_all(keys: Iterable[int]) -> str:
    return "SELECT " + ", ".join(f"pg_try_advisory_lock({key}::bigint)" for key in keys)


def unlock_all(keys: Iterable[int]) -> str:
    return "SELECT " + ", ".join(f"pg_advisory_unlock({key}::bigint)" for key in keys)


# Locks behind a pooler, which keeps a client on one server connection only within a transaction

END_TRANSACTION = "COMMIT"
UNDO_FAILED_STATEMENT = "ROLLBACK TO status_saver"
# The sessions that other workers keep for their locks.
COUNT_PINNED = """
    SELECT count(DISTINCT pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND state = 'idle in transaction' AND datname = current_database()
"""


def begin_transaction(server_version: int) -> str:
    """READ COMMITTED keeps no snapshot between statements, and so does not hold back vacuum."""
    statements = [
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        "SET LOCAL idle_in_transaction_session_timeout = 0",
        *(["SET LOCAL transaction_timeout = 0"] if server_version >= 170000 else []),
        "SET LOCAL statement_timeout = '5s'",
        "SAVEPOINT status_saver",
    ]
    return "; ".join(statements)


def is_held_by_this_session(key: int) -> str:
    return f"""
        SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
            AND (classid::bigint << 32 | objid::bigint) = {key}
    """
