"""Follows the feed of a random graph, and checks the index against what the reviewer saw."""

import contextlib
import dataclasses
import sqlite3

from langgraph.checkpoint.sqlite import SqliteSaver

from status_saver import StatusSaver

from ..support.listings import assert_index_agrees

_KEEP_THE_LOG = """
    CREATE TRIGGER keep AFTER INSERT ON status_saver_changes BEGIN
        INSERT INTO whole_log SELECT * FROM status_saver_changes WHERE id = NEW.id;
    END
"""
_AS_IF_NEVER_READ = """
    DROP TRIGGER keep;
    DELETE FROM status_saver_events;
    DELETE FROM status_saver_followed;
    INSERT INTO status_saver_changes SELECT * FROM whole_log;
    DELETE FROM writes;
    DELETE FROM checkpoints WHERE checkpoint_id < (
        SELECT max(checkpoint_id) FROM checkpoints WHERE checkpoint_ns = ''
    );
"""


def read_feed(conn):
    return list(StatusSaver(SqliteSaver(conn)).events())


def read_after_every_write(app):
    def read():
        with (
            contextlib.closing(sqlite3.connect(app.address, timeout=0)) as conn,
            contextlib.suppress(sqlite3.OperationalError),  # the run is writing
        ):
            read_feed(conn)

    def reading(write):
        def sync(config, writes, task_id, task_path=""):
            write(config, writes, task_id, task_path)
            read()

        async def awaited(config, writes, task_id, task_path=""):
            await write(config, writes, task_id, task_path)
            read()

        return awaited if app.is_async else sync

    name = "aput_writes" if app.is_async else "put_writes"
    setattr(app.inner, name, reading(getattr(app.inner, name)))


def read_once_after_pruning(app):
    with (
        contextlib.closing(sqlite3.connect(app.address)) as original,
        contextlib.closing(sqlite3.connect(":memory:")) as copy,
    ):
        original.backup(copy)
        copy.executescript(_AS_IF_NEVER_READ)
        return read_feed(copy)


def without_cursors(events):
    return [dataclasses.replace(event, cursor="") for event in events]


def label(question):
    return question["name"], question["price"]


class Follower:
    def __init__(self, app, world, random):
        self.app, self.world, self.random = app, world, random
        self.eagerness = random.choice([1, 1, 0.3, 0])  # the chance of a catch-up at each check
        self.events = []
        self.ever_listed = {}  # when each question was asked, by label
        app.call(app.saver(), "create_index")
        if app.kind == "sqlite":
            app.sql("CREATE TABLE whole_log AS SELECT * FROM status_saver_changes")
            app.sql(_KEEP_THE_LOG)
            if random.random() < 0.3:
                read_after_every_write(app)

    def check(self, status):
        catches_up = status.state == "done" or self.random.random() < self.eagerness
        questions = assert_index_agrees(self.app, catches_up=catches_up)["questions"]
        assert {q.id: q.value for q in questions} == {q.id: q.value for q in status.interrupts}
        for question in questions:
            first_time = self.ever_listed.setdefault(label(question.value), question.asked_at)
            assert question.asked_at == first_time, question
        if catches_up:
            listed = {label(question.value) for question in questions}
            cursor = self.events[-1].cursor if self.events else None
            self.events += self.app.events(after=cursor)
            assert self.events == self.app.events()
            self.check_events(listed, is_done=status.state == "done")
        if status.state == "done" and self.app.kind == "sqlite":
            assert without_cursors(read_once_after_pruning(self.app)) == without_cursors(
                self.events
            )

    def labels(self, kind):
        return [label(event.question) for event in self.events if event.kind == kind]

    def check_events(self, listed, is_done):
        asked, answered, closed = map(self.labels, ("asked", "answered", "closed"))
        assert len(set(asked)) == len(asked)
        assert set(asked) == self.ever_listed.keys()
        assert len(set(closed)) == len(closed)
        assert listed.isdisjoint(closed)

        answers = [(e.answer, e.question) for e in self.events if e.kind == "answered"]
        on_record = [(r.answer, r.question) for r in self.app.answers() if r.outcome != "unused"]
        assert len(dict(answers)) == len(answers)
        assert [answer for answer in answers if answer not in on_record] == []
        if is_done:
            assert dict(answers) == dict(on_record)
            assert dict(answers).keys() >= self.world.seen.keys()
            assert set(asked) == {*answered, *closed}

        opened = set()
        for event in self.events:
            if event.kind == "asked":
                opened.add(label(event.question))
            assert label(event.question) in opened, event
