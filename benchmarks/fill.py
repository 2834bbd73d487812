"""Fills a store with many threads, faster than running them all could."""

from datetime import datetime, timezone

from langgraph.checkpoint.base.id import uuid6
from langgraph.types import Command

from tests.support.graphs import config

TABLES = {
    "sqlite": ("checkpoints", "writes"),
    "postgres": ("checkpoints", "checkpoint_blobs", "checkpoint_writes"),
}
MODEL = "model-thread"


def fill(store, inner, graph, count, first=1):
    """Make the threads t1, t2 and so on. Every hundredth is run for real, and waits.

    The others are copies of one finished thread, each with checkpoint ids and times of its own.
    """
    graph.invoke({"amount": 0}, config(MODEL))
    graph.invoke(Command(resume="yes"), config(MODEL))
    checkpoints = [saved.checkpoint for saved in inner.list(config(MODEL))][::-1]
    table_class = SqliteTable if store == "sqlite" else PostgresTable
    tables = [table_class(inner.conn, name) for name in TABLES[store]]
    inner.delete_thread(MODEL)

    for n in range(first, first + count):
        if n % 100:
            changes = {MODEL: f"t{n}"}
            for checkpoint in checkpoints:
                changes[checkpoint["id"]] = str(uuid6())
                changes[checkpoint["ts"]] = now_as_long_as(checkpoint["ts"])
            for table in tables:
                table.add_copy(changes)
        else:
            for table in tables:
                table.flush()
            graph.invoke({"amount": 0}, config(f"t{n}"))
    if store == "postgres":
        inner.conn.execute(f"VACUUM ANALYZE {', '.join(TABLES[store])}")


def now_as_long_as(time):
    """Inside msgpack, a replacement must have the length of the original."""
    return datetime.now(timezone.utc).isoformat("T", "microseconds" if "." in time else "seconds")


def replaced(value, changes):
    for old, new in changes.items():
        if isinstance(value, bytes):
            value = value.replace(old.encode(), new.encode())
        elif isinstance(value, str):
            value = value.replace(old, new)
    return value


class SqliteTable:
    def __init__(self, conn, name):
        self.conn = conn
        self.model = conn.execute(f"SELECT * FROM {name} WHERE thread_id = '{MODEL}'").fetchall()
        self.insert = f"INSERT INTO {name} VALUES ({', '.join('?' for _ in self.model[0])})"

    def add_copy(self, changes):
        rows = ([replaced(value, changes) for value in row] for row in self.model)
        self.conn.executemany(self.insert, rows)

    def flush(self):
        self.conn.commit()


class PostgresTable:
    def __init__(self, conn, name):
        self.conn = conn
        self.name = name
        self.copies = []
        sql = f"COPY (SELECT * FROM {name} WHERE thread_id = '{MODEL}') TO STDOUT"
        with conn.cursor().copy(sql) as rows:
            self.model = b"".join(map(bytes, rows))

    def add_copy(self, changes):
        self.copies.append(replaced(self.model, changes))

    def flush(self):
        with self.conn.cursor().copy(f"COPY {self.name} FROM STDIN") as rows:
            rows.write(b"".join(self.copies))
        self.copies = []
