"""A thread that pays once it is answered, and ways to watch its lock from outside."""

import contextlib
import hashlib
import time

import psycopg
from langgraph.types import interrupt

from status_saver import ResumeError

from .graphs import chain
from .processes import Child

PAID = {"log": ["yes"]}


def paying(app, during=lambda: None, **options):
    """`during` is called while the node has the answer: that is how two runs overlap."""

    def pay(state):
        answer = interrupt("pay")
        during()
        return {"log": [answer]}

    return app.compile(chain(pay=pay), **options)


def paused(app, *args, **options):
    g = paying(app, *args, **options)
    g.invoke({"log": []})
    return g


def go_on(app, options):
    try:
        return paying(app, **{"lock_timeout": 0.2, **options}).invoke(None)
    except ResumeError as error:
        return error.reason


def other_worker(app, **options):
    """What another process gets when it goes on with the thread."""
    return Child(app, go_on, options).result()


def sql(uri, *statements):
    with psycopg.connect(uri, autocommit=True) as conn:
        cursor = [conn.execute(statement) for statement in statements][-1]
        return [row[0] for row in cursor] if cursor.description else None


def holders(uri, column="pid", thread_id="t"):
    """`column` of the session that holds the lock of a thread in the schema of `uri`."""
    # As 0.1.0 makes the key. It must stay so, for old and new workers to keep each other out.
    name = "\0".join(("status_saver", *sql(uri, "SELECT current_schema()"), thread_id))
    high, low = divmod(
        int(hashlib.blake2b(name.encode(), digest_size=8).hexdigest(), 16) >> 2, 2**32
    )
    where = f"locktype = 'advisory' AND classid = {high} AND objid = {low}"
    return sql(
        uri, f"SELECT {column} FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE {where}"
    )


def with_options(uri, **options):
    return psycopg.conninfo.make_conninfo(uri, **options)


@contextlib.contextmanager
def own_lock_function(uri, body):
    """A URI on which `body` runs in each try for a lock, once `arm` has been called."""
    (schema,) = sql(uri, "SELECT current_schema()")
    sql(
        uri,
        "CREATE SEQUENCE tries START 100",
        f"""CREATE FUNCTION pg_try_advisory_lock(key bigint) RETURNS bool AS $$ BEGIN
            {body.replace("ARMED", "nextval('tries') = 1")}
            RETURN pg_catalog.pg_try_advisory_lock(key); END $$ LANGUAGE plpgsql""",
    )
    try:
        yield with_options(uri, options=f"-c search_path={schema},pg_catalog")
    finally:
        sql(uri, f"DROP FUNCTION {schema}.pg_try_advisory_lock", "DROP SEQUENCE tries")


def arm(uri):
    sql(uri, "SELECT setval('tries', 1, false)")


def until(condition, pause=0.02):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)
