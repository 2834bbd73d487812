"""The statements that create and drop the index. The tables are a stored format, of version 1.

The triggers only append to the change log. An update or an upsert would take a row lock, which
could block or fail the app's own write.
"""

from __future__ import annotations

from .dialects import SQLITE, Dialect

FORMAT_VERSION = 1

META = "status_saver_index"
CHANGES = "status_saver_changes"
THREADS = "status_saver_threads"
QUESTIONS = "status_saver_questions"
EVENTS = "status_saver_events"
TABLES = (META, CHANGES, THREADS, QUESTIONS, EVENTS)

_TABLES = """
    CREATE TABLE IF NOT EXISTS {schema}status_saver_index (
        version INTEGER PRIMARY KEY,
        created_at {text} NOT NULL,
        filled_to TEXT,  -- the last thread id that was put into the log, or NULL once all were
        generation BIGINT NOT NULL,  -- each catch-up adds one, so that only one can commit
        last_event BIGINT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS {schema}status_saver_changes (
        id {serial},
        thread_id TEXT NOT NULL,
        checkpoint_id TEXT NOT NULL,  -- empty if only the thread is known
        is_deleted INTEGER NOT NULL DEFAULT 0  -- the thread's last checkpoint was deleted
    );
    CREATE INDEX IF NOT EXISTS status_saver_changes_by_thread
        ON {schema}status_saver_changes (thread_id);
    CREATE TABLE IF NOT EXISTS {schema}status_saver_threads (
        thread_id TEXT PRIMARY KEY,
        checkpoint_id {text} NOT NULL,
        state TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS status_saver_threads_by_state
        ON {schema}status_saver_threads (state, checkpoint_id);
    CREATE TABLE IF NOT EXISTS {schema}status_saver_questions (
        thread_id TEXT NOT NULL,
        key TEXT NOT NULL,
        question_id {text},
        checkpoint_id TEXT NOT NULL,
        asked_at {text} NOT NULL,
        is_listed INTEGER NOT NULL,
        version TEXT NOT NULL,
        type TEXT NOT NULL,
        blob {blob} NOT NULL,  -- the value and the metadata, through the saver's serializer
        PRIMARY KEY (thread_id, key)
    );
    CREATE INDEX IF NOT EXISTS status_saver_questions_by_time
        ON {schema}status_saver_questions (asked_at);
    CREATE TABLE IF NOT EXISTS {schema}status_saver_events (
        number BIGINT PRIMARY KEY,
        thread_id TEXT NOT NULL,
        identity TEXT NOT NULL,
        kind TEXT NOT NULL,
        question_id TEXT,
        at {text} NOT NULL,
        type TEXT NOT NULL,
        blob {blob} NOT NULL  -- the question, answer, by and metadata, through the serializer
    );
    CREATE INDEX IF NOT EXISTS status_saver_events_by_thread
        ON {schema}status_saver_events (thread_id)
"""


def create(dialect: Dialect, schema: str, now: str, *, has_tables: bool) -> list[str]:
    """The statements of the one transaction that creates the index, or restores its triggers."""
    first_row = (
        f"INSERT INTO {schema}{META} SELECT {FORMAT_VERSION}, '{now}', '', 0, 0 "
        f"WHERE NOT EXISTS (SELECT 1 FROM {schema}{META})"
    )
    # If a trigger was missing, writes may have gone unlogged, so every thread is read again.
    start_again = [
        f"UPDATE {schema}{META} SET filled_to = ''",
        f"INSERT INTO {schema}{CHANGES} (thread_id, checkpoint_id) "
        f"SELECT thread_id, '' FROM {schema}{THREADS}",
    ]
    if dialect is SQLITE:
        return [*_create_on_sqlite(), first_row, *start_again]
    triggers = [_create_trigger_on_postgres(schema, *trigger) for trigger in POSTGRES_TRIGGERS]
    if not has_tables:
        return [*_TAKE_TURNS, *_create_tables_on_postgres(schema), first_row, *triggers]
    drops = [f"DROP TRIGGER IF EXISTS {name} ON {table}" for name, table, _ in POSTGRES_TRIGGERS]
    return [*_TAKE_TURNS, *drops, *triggers, *start_again]


def drop(dialect: Dialect, schema: str) -> list[str]:
    return _drop_on_sqlite() if dialect is SQLITE else [*_TAKE_TURNS, *_drop_on_postgres(schema)]


# SQLite. Its savers replace a row by inserting it again, so an INSERT trigger sees every write.

_SQLITE_WRITE_TRIGGER = """
    CREATE TRIGGER IF NOT EXISTS status_saver_on_{table} AFTER INSERT ON {table}
    WHEN NEW.checkpoint_ns = '' BEGIN
        INSERT INTO status_saver_changes (thread_id, checkpoint_id)
        VALUES (NEW.thread_id, NEW.checkpoint_id);
    END
"""
_SQLITE_DELETE_TRIGGER = """
    CREATE TRIGGER IF NOT EXISTS status_saver_on_delete AFTER DELETE ON checkpoints
    WHEN OLD.checkpoint_ns = '' BEGIN
        INSERT INTO status_saver_changes (thread_id, checkpoint_id, is_deleted)
        SELECT OLD.thread_id, '', NOT EXISTS (
            SELECT 1 FROM checkpoints WHERE thread_id = OLD.thread_id AND checkpoint_ns = ''
        );
    END
"""
SQLITE_TRIGGERS = (
    "status_saver_on_checkpoints",
    "status_saver_on_writes",
    "status_saver_on_delete",
)


def _create_on_sqlite() -> list[str]:
    serial = "INTEGER PRIMARY KEY AUTOINCREMENT"
    tables = _TABLES.format(schema="", text="TEXT", blob="BLOB", serial=serial)
    triggers = [_SQLITE_WRITE_TRIGGER.format(table=table) for table in ("checkpoints", "writes")]
    return [*_split(tables), *triggers, _SQLITE_DELETE_TRIGGER]


def _drop_on_sqlite() -> list[str]:
    triggers = [f"DROP TRIGGER IF EXISTS {name}" for name in SQLITE_TRIGGERS]
    return [*triggers, *(f"DROP TABLE IF EXISTS {table}" for table in TABLES)]


# Postgres. The functions run with their creator's rights, so a worker with another role needs no
# rights on our tables. They name the schema, because a worker's `search_path` may differ.

# A statement that waits for a table's lock makes the app's writes wait behind it. So it gives up
# soon, and is tried again.
_TAKE_TURNS = (
    "SELECT pg_advisory_xact_lock(hashtext('status_saver index'))",
    "SET LOCAL lock_timeout = '200ms'",
)
_POSTGRES_FUNCTIONS = {
    "status_saver_log_write": """
        INSERT INTO {schema}status_saver_changes (thread_id, checkpoint_id)
        VALUES (NEW.thread_id, NEW.checkpoint_id);
    """,
    "status_saver_log_delete": """
        INSERT INTO {schema}status_saver_changes (thread_id, checkpoint_id, is_deleted)
        SELECT thread_id, '', CASE WHEN EXISTS (
            SELECT FROM {schema}checkpoints c
            WHERE c.thread_id = d.thread_id AND c.checkpoint_ns = ''
        ) THEN 0 ELSE 1 END
        FROM (SELECT DISTINCT thread_id FROM deleted WHERE checkpoint_ns = '') d;
    """,
    "status_saver_log_truncate": """
        INSERT INTO {schema}status_saver_changes (thread_id, checkpoint_id, is_deleted)
        SELECT thread_id, '', 1 FROM {schema}status_saver_threads
        UNION SELECT thread_id, '', 1 FROM {schema}status_saver_events;
    """,
}
_ON_WRITE = "AFTER INSERT OR UPDATE ON {table} FOR EACH ROW WHEN (NEW.checkpoint_ns = '')"
# The table and the definition of each trigger, by its function.
POSTGRES_TRIGGERS = (
    ("status_saver_log_write", "checkpoints", _ON_WRITE),
    ("status_saver_log_write", "checkpoint_writes", _ON_WRITE),
    (
        "status_saver_log_delete",
        "checkpoints",
        "AFTER DELETE ON {table} REFERENCING OLD TABLE AS deleted FOR EACH STATEMENT",
    ),
    ("status_saver_log_truncate", "checkpoints", "AFTER TRUNCATE ON {table} FOR EACH STATEMENT"),
)
# Whoever may read the checkpoints may read the index, and whoever may write them may catch up.
_COPY_GRANTS = """
    DO $$ DECLARE g record; BEGIN
        FOR g IN
            SELECT DISTINCT a.privilege_type,
                CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS grantee
            FROM pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a
            WHERE c.oid = 'checkpoints'::regclass AND a.privilege_type IN ('SELECT', 'INSERT')
        LOOP
            EXECUTE 'GRANT '
                || CASE g.privilege_type WHEN 'SELECT' THEN 'SELECT' ELSE 'INSERT, UPDATE, DELETE'
                END || $t$ ON {tables} TO $t$ || g.grantee;
        END LOOP;
    END $$
"""


def _create_tables_on_postgres(schema: str) -> list[str]:
    """`schema` is quoted, and ends with a dot."""
    serial = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    # The collation "C" sorts as Python does.
    tables = _TABLES.format(schema=schema, text='TEXT COLLATE "C"', blob="BYTEA", serial=serial)
    statements = _split(tables)
    for name, body in _POSTGRES_FUNCTIONS.items():
        statements += [
            f"CREATE FUNCTION {schema}{name}() RETURNS trigger LANGUAGE plpgsql "
            f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp "
            f"AS $body$ BEGIN {body.format(schema=schema)} RETURN NULL; END $body$",
            f"REVOKE ALL ON FUNCTION {schema}{name}() FROM PUBLIC",
        ]
    return [*statements, _COPY_GRANTS.format(tables=", ".join(schema + name for name in TABLES))]


def _create_trigger_on_postgres(schema: str, function: str, table: str, definition: str) -> str:
    when = definition.format(table=schema + table)
    return f"CREATE TRIGGER {function} {when} EXECUTE FUNCTION {schema}{function}()"


def _drop_on_postgres(schema: str) -> list[str]:
    """Dropping a function drops its triggers."""
    functions = [
        f"DROP FUNCTION IF EXISTS {schema}{name}() CASCADE" for name in _POSTGRES_FUNCTIONS
    ]
    return [*functions, *(f"DROP TABLE IF EXISTS {schema}{table}" for table in TABLES)]


def _split(script: str) -> list[str]:
    return script.split(";\n")
