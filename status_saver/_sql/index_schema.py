"""The statements that create and drop the index. The tables are a stored format, of version 2.

The triggers only append to the change log. An update or an upsert would take a row lock, which
could block or fail the app's own write.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .. import _ops as ops
from .._names import ERROR
from .database import SQLITE, Database, Dialect, Statement
from .index_rows import CHECKPOINT, OUTPUT, RECHECK

if TYPE_CHECKING:
    from .database import Connection


FORMAT_VERSION = 2

META = "status_saver_index"
CHANGES = "status_saver_changes"
THREADS = "status_saver_threads"
QUESTIONS = "status_saver_questions"
EVENTS = "status_saver_events"
FOLLOWED = "status_saver_followed"
TABLES = (META, CHANGES, THREADS, QUESTIONS, FOLLOWED, EVENTS)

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
        is_deleted INTEGER NOT NULL DEFAULT 0,  -- the thread's last checkpoint was deleted
        {log_columns}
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
        question_id {text} NOT NULL,
        checkpoint_id TEXT NOT NULL,
        asked_at {text} NOT NULL,
        PRIMARY KEY (thread_id, question_id)
    );
    CREATE TABLE IF NOT EXISTS {schema}status_saver_followed (  -- see `_index/feed.py`
        thread_id TEXT NOT NULL,
        question_id TEXT NOT NULL,
        facts TEXT NOT NULL,  -- JSON
        blob {blob} NOT NULL,
        answer_blob {blob},
        PRIMARY KEY (thread_id, question_id)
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
        blob {blob} NOT NULL,  -- see `Stored` in `_index/events.py`
        {event_columns}
    );
    CREATE INDEX IF NOT EXISTS status_saver_events_by_thread
        ON {schema}status_saver_events (thread_id)
"""
# The columns that format 2 added.
_LOG_COLUMNS = ("kind TEXT", "at TEXT", "task_id TEXT", "type TEXT", "blob {blob}", "metadata TEXT")
_EVENT_COLUMNS = ("form TEXT", "metadata TEXT")


def create(dialect: Dialect, schema: str, now: str, *, version: int | None) -> list[str]:
    """The statements of the one transaction that creates the index, or makes it whole again.

    Args:
        version: The format of the tables that exist, or None if there are none.
    """
    statements = [] if dialect is SQLITE else list(_TAKE_TURNS)
    statements += _drop_triggers(dialect, schema)
    if version == 1:
        statements += _migrate_from_format_1(dialect, schema)
    else:
        statements += _create_tables(dialect, schema)
    statements += [
        f"INSERT INTO {schema}{META} SELECT {FORMAT_VERSION}, '{now}', '', 0, 0 "
        f"WHERE NOT EXISTS (SELECT 1 FROM {schema}{META})",
        *(_triggers_on_sqlite() if dialect is SQLITE else _triggers_on_postgres(schema)),
    ]
    return statements


def for_one_transaction(dialect: Dialect, statements: list[str]) -> list[str]:
    """On Postgres the statements go into one block, so that psycopg sees no DROP.

    After a DROP, psycopg forgets its prepared statements. In pipeline mode it does so one query too
    late, and that query, which may be the app's, fails the next time.
    """
    if dialect is SQLITE:
        return statements
    body = "".join(f"EXECUTE $statement${each}$statement$;" for each in statements)
    return [f"DO $block$ BEGIN {body} END $block$"]


def fill_again(schema: str) -> list[str]:
    """If a trigger was missing, writes may have gone unlogged, so every thread is read again."""
    return [
        f"UPDATE {schema}{META} SET filled_to = ''",
        f"INSERT INTO {schema}{CHANGES} (thread_id, checkpoint_id) "
        f"SELECT thread_id, checkpoint_id FROM {schema}{THREADS}",
    ]


def drop(dialect: Dialect, schema: str) -> list[str]:
    statements = [] if dialect is SQLITE else list(_TAKE_TURNS)
    tables = [f"DROP TABLE IF EXISTS {schema}{table}" for table in TABLES]
    return [*statements, *_drop_triggers(dialect, schema), *tables]


def _create_tables(dialect: Dialect, schema: str) -> list[str]:
    """`schema` is empty, or is quoted and ends with a dot."""
    if dialect is SQLITE:
        types = {"text": "TEXT", "blob": "BLOB", "serial": "INTEGER PRIMARY KEY AUTOINCREMENT"}
    else:  # the collation "C" sorts as Python does
        types = {"text": 'TEXT COLLATE "C"', "blob": "BYTEA", "serial": "BIGINT PRIMARY KEY"}
    log_columns = ", ".join(_LOG_COLUMNS).format(**types)
    event_columns = ", ".join(_EVENT_COLUMNS)
    script = _TABLES.format(
        schema=schema, log_columns=log_columns, event_columns=event_columns, **types
    )
    return script.split(";\n") + ([] if dialect is SQLITE else _number_and_grant(schema))


def _migrate_from_format_1(dialect: Dialect, schema: str) -> list[str]:
    """Events stay as they are. The log's rows have no kind, so their threads are read afresh."""
    blob = "BLOB" if dialect is SQLITE else "BYTEA"
    to_json, array = ("json_object", "json_array") if dialect is SQLITE else _POSTGRES_JSON
    old = f"{QUESTIONS}_1"
    identity = f"ALTER TABLE {schema}{CHANGES} ALTER COLUMN id DROP IDENTITY IF EXISTS"
    return [
        *([] if dialect is SQLITE else [identity]),
        *(f"ALTER TABLE {schema}{CHANGES} ADD COLUMN {c.format(blob=blob)}" for c in _LOG_COLUMNS),
        *(f"ALTER TABLE {schema}{EVENTS} ADD COLUMN {column}" for column in _EVENT_COLUMNS),
        f"CREATE TEMPORARY TABLE {old} AS SELECT * FROM {schema}{QUESTIONS}",
        f"DROP TABLE {schema}{QUESTIONS}",
        *_create_tables(dialect, schema),
        f"""
        INSERT INTO {schema}{FOLLOWED} (thread_id, question_id, facts, blob)
        SELECT thread_id, question_id, CAST({to_json}(
            'id', question_id, 'stored', {array}(NULL, type), 'metadata', '{{}}',
            'checkpoint_id', checkpoint_id, 'asked_at', asked_at
        ) AS TEXT), blob FROM {old} WHERE is_listed = 1
        """,
        f"""
        INSERT INTO {schema}{CHANGES} (thread_id, checkpoint_id)
        SELECT DISTINCT thread_id, checkpoint_id FROM {old}
        """,
        f"DROP TABLE {old}",
        f"UPDATE {schema}{META} SET version = {FORMAT_VERSION}, generation = generation + 1",
    ]


def _drop_triggers(dialect: Dialect, schema: str) -> list[str]:
    if dialect is SQLITE:
        return [f"DROP TRIGGER IF EXISTS {name}" for name in SQLITE_TRIGGERS]
    return [f"DROP FUNCTION IF EXISTS {schema}{name}() CASCADE" for name in _POSTGRES_FUNCTIONS]


# What both dialects log. A row has its checkpoint's metadata, or NULL if the checkpoint is to come.

_LOG = f"INSERT INTO {CHANGES} (thread_id, checkpoint_id, kind, at, task_id, type, blob, metadata)"
_LOG_CHECKPOINT = f"""
    {_LOG} VALUES (NEW.thread_id, NEW.checkpoint_id, '{CHECKPOINT}', {{now}}, NULL, NULL, NULL,
        CAST(NEW.metadata AS TEXT));
"""
_LOG_OUTPUT = f"""
    {_LOG} VALUES (NEW.thread_id, NEW.checkpoint_id, '{OUTPUT}', {{now}}, NEW.task_id, NULL, NULL,
        NULL);
"""
_LOG_SPECIAL_WRITE = f"""
    {_LOG} VALUES (NEW.thread_id, NEW.checkpoint_id, NEW.channel, {{now}}, NEW.task_id, NEW.type,
        CASE WHEN NEW.channel <> '{ERROR}' THEN NEW.{{value}} END, (
            SELECT CAST(metadata AS TEXT) FROM checkpoints WHERE thread_id = NEW.thread_id
            AND checkpoint_ns = '' AND checkpoint_id = NEW.checkpoint_id
        ));
"""


# SQLite. Its savers replace a row by inserting it again, so an INSERT trigger sees every write.

_ON_SQLITE = {"now": "strftime('%Y-%m-%dT%H:%M:%f000+00:00', 'now')", "value": "value"}
_SQLITE_TRIGGERS = {
    f"status_saver_on_{name}": f"AFTER {when} BEGIN {body.format(**_ON_SQLITE)} END"
    for name, when, body in (
        ("checkpoints", "INSERT ON checkpoints WHEN NEW.checkpoint_ns = ''", _LOG_CHECKPOINT),
        (
            "writes",
            "INSERT ON writes WHEN NEW.checkpoint_ns = '' AND NEW.idx < 0",
            _LOG_SPECIAL_WRITE,
        ),
        ("output", "INSERT ON writes WHEN NEW.checkpoint_ns = '' AND NEW.idx >= 0", _LOG_OUTPUT),
        (
            "delete",
            "DELETE ON checkpoints WHEN OLD.checkpoint_ns = ''",
            f"""
            INSERT INTO {CHANGES} (thread_id, checkpoint_id, kind, is_deleted)
            SELECT OLD.thread_id, '', '{RECHECK}', NOT EXISTS (
                SELECT 1 FROM checkpoints WHERE thread_id = OLD.thread_id AND checkpoint_ns = ''
            );
            """,
        ),
    )
}
SQLITE_TRIGGERS = tuple(_SQLITE_TRIGGERS)


def _triggers_on_sqlite() -> list[str]:
    return [f"CREATE TRIGGER {name} {definition}" for name, definition in _SQLITE_TRIGGERS.items()]


# Postgres. The functions run with their creator's rights, so a worker with another role needs no
# rights on our tables. They must never fail the app's write.

# A statement that waits for a table's lock makes the app's writes wait behind it. So it gives up
# soon, and is tried again.
_TAKE_TURNS = (
    "SELECT pg_advisory_xact_lock(hashtext('status_saver index'))",
    "SET LOCAL lock_timeout = '200ms'",
)
_POSTGRES_JSON = ("json_build_object", "json_build_array")
_ISO_TIME = 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"'
_ON_POSTGRES = {
    "now": f"to_char(clock_timestamp() AT TIME ZONE 'UTC', '{_ISO_TIME}')",
    "value": "blob",
}
# The schema is looked up each time, because it can be renamed, and a partition may be in another.
_FIND_TABLES = f"""
    PERFORM set_config('search_path', coalesce(
        (pg_identify_object('pg_class'::regclass, pg_partition_root(TG_RELID), 0)).schema,
        quote_ident(TG_TABLE_SCHEMA)
    ) || ', pg_temp', true);
    IF to_regclass('{CHANGES}') IS NULL THEN RETURN NULL; END IF;
"""
_MAY_READ = (
    "has_table_privilege('checkpoints', 'SELECT') AND NOT row_security_active('checkpoints')"
)
_POSTGRES_FUNCTIONS = {
    "status_saver_log_checkpoint": _LOG_CHECKPOINT,
    "status_saver_log_write": f"""
        IF NEW.idx >= 0 THEN {_LOG_OUTPUT}
        ELSIF {_MAY_READ} THEN {_LOG_SPECIAL_WRITE}
        ELSE
            INSERT INTO {CHANGES} (thread_id, checkpoint_id)
            VALUES (NEW.thread_id, NEW.checkpoint_id);
        END IF;
    """,
    "status_saver_log_delete": f"""
        IF {_MAY_READ} THEN
            INSERT INTO {CHANGES} (thread_id, checkpoint_id, kind, is_deleted)
            SELECT thread_id, '', '{RECHECK}', CASE WHEN EXISTS (
                SELECT FROM checkpoints c WHERE c.thread_id = d.thread_id AND c.checkpoint_ns = ''
            ) THEN 0 ELSE 1 END
            FROM (SELECT DISTINCT thread_id FROM deleted WHERE checkpoint_ns = '') d;
        ELSE
            INSERT INTO {CHANGES} (thread_id, checkpoint_id, kind)
            SELECT DISTINCT thread_id, '', '{RECHECK}' FROM deleted;
        END IF;
    """,
    "status_saver_log_truncate": f"""
        INSERT INTO {CHANGES} (thread_id, checkpoint_id, kind, is_deleted)
        SELECT thread_id, '', '{RECHECK}', 1 FROM {THREADS}
        UNION SELECT thread_id, '', '{RECHECK}', 1 FROM {EVENTS}
        UNION SELECT thread_id, '', '{RECHECK}', 1 FROM {CHANGES};
    """,
}
_ON_WRITE = "AFTER INSERT OR UPDATE ON {table} FOR EACH ROW WHEN (NEW.checkpoint_ns = '')"
# The table and the definition of each trigger, by its function.
POSTGRES_TRIGGERS = (
    ("status_saver_log_checkpoint", "checkpoints", _ON_WRITE),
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


def _number_and_grant(schema: str) -> list[str]:
    """A log id comes from the clock, because logical replication does not copy a sequence."""
    sequence = f"{schema}status_saver_changes_serial"
    as_text = sequence.replace("'", "''")
    microseconds = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
    tables = ", ".join(schema + name for name in TABLES)
    return [
        f"CREATE SEQUENCE IF NOT EXISTS {sequence} MINVALUE 0 MAXVALUE 999 CYCLE "
        f"OWNED BY {schema}{CHANGES}.id",
        f"ALTER TABLE {schema}{CHANGES} ALTER COLUMN id "
        f"SET DEFAULT {microseconds} * 1000 + nextval('{as_text}')",
        f"GRANT USAGE ON SEQUENCE {sequence} TO PUBLIC",  # an identity column needs no right
        _COPY_GRANTS.format(tables=tables),
    ]


def _triggers_on_postgres(schema: str) -> list[str]:
    statements = []
    for name, table, definition in POSTGRES_TRIGGERS:
        body = _POSTGRES_FUNCTIONS[name].format(**_ON_POSTGRES)
        statements += [
            f"CREATE FUNCTION {schema}{name}() RETURNS trigger LANGUAGE plpgsql "
            f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp "
            f"AS $body$ BEGIN {_FIND_TABLES} {body} RETURN NULL; END $body$",
            f"REVOKE ALL ON FUNCTION {schema}{name}() FROM PUBLIC",
            f"CREATE TRIGGER {name} {definition.format(table=schema + table)} "
            f"EXECUTE FUNCTION {schema}{name}()",
        ]
    return statements


# Where a database's index is, or would be, and whether this connection can rely on it.

# The index belongs in the schema of the `checkpoints` table that the `search_path` leads to.
_LOCATE_ON_POSTGRES = """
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
""".format(tables=", ".join(f"'{table}'" for table in TABLES))
_LOCATE_ON_SQLITE = """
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


def locate(database: Database) -> ops.Op[Location | None]:
    """None if the saver's own tables do not exist."""
    if database.dialect is SQLITE:
        names = {name for (name,) in (yield from database.rows(_LOCATE_ON_SQLITE))}
        return Location(
            "",
            has_tables=META in names,
            trigger_count=len(names.intersection(SQLITE_TRIGGERS)),
            triggers_needed=len(SQLITE_TRIGGERS),
            is_in_transaction=database.saver.conn.in_transaction,
            can_write="query_only" not in names,
        )
    is_in_transaction = []

    def statement(connection: Connection) -> Statement:
        is_idle = connection.autocommit and connection.info.transaction_status.name == "IDLE"
        is_in_transaction.append(not is_idle)
        return _LOCATE_ON_POSTGRES, ()

    for row in (yield from database.named_rows(statement)):
        return Location(
            f"{row['schema']}.",
            has_tables=bool(row["has_tables"]),
            trigger_count=row["triggers"],
            triggers_needed=len(POSTGRES_TRIGGERS),
            is_in_transaction=is_in_transaction[0],
            can_write=bool(row["can_write"]) and not row["is_read_only"],
            can_read=bool(row["can_read"]),
            sees_store=row["sees_store"],
            has_policies=row["has_policies"],
            is_restricted=row["is_restricted"],
            is_subscriber=row["is_subscriber"],
        )
    return None
