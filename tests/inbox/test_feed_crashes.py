"""Workers and readers are killed at random, and a consumer still sees each event once."""

import contextlib
import os
import random
import time

import pytest

from status_saver import ResumeError, StatusSaver

from ..support.graphs import ask, chain, config, fan
from ..support.listings import assert_index_agrees
from ..support.processes import Child

THREADS = int(os.environ.get("STATUS_SAVER_TEST_SOAK_THREADS", 30))
QUESTIONS = ["who", "sum", "legal", "memo"]
pytestmark = pytest.mark.processes


@pytest.fixture
def postgres(own_schema):
    return own_schema


def graph(app):
    team = fan(legal=ask("legal"), memo=ask("memo")).compile()
    # Before LangGraph 1.2.20, only `match_questions` gives "who" and "sum" different ids.
    options = {"require_ids": True, "match_questions": True, "lock_timeout": 0.1}
    return app.compile(chain(form=ask("who", "sum"), team=team), **options)


def answer_for_ever(app):
    g = graph(app)
    while True:
        questions = app.questions(limit=10)
        for question in random.sample(questions, min(2, len(questions))):
            with contextlib.suppress(ResumeError):
                g.resume({question.id: question.value.upper()}, question.config)
        for thread in app.threads("pending"):
            g.recover(thread.config)
        time.sleep(0.001)


def catch_up_for_ever(app):
    while True:
        app.events(limit=1)
        time.sleep(0.005)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize(("side", "durability"), [("invoke", "async"), ("ainvoke", "sync")])
@pytest.mark.timeout(6 * THREADS)
@pytest.mark.slow
def test_a_consumer_loses_and_repeats_no_event(app):
    app.call(StatusSaver(app.inner), "create_index")
    g = graph(app)
    for n in range(THREADS):
        g.invoke({"log": []}, config(str(n)))

    jobs = [answer_for_ever, answer_for_ever, catch_up_for_ever]
    children = [Child(app, job) for job in jobs]
    seen = []
    kills = 0
    try:
        while app.count("done") < THREADS:
            time.sleep(random.uniform(0, 0.2))
            victim = random.randrange(len(jobs))
            children[victim].process.kill()
            assert children[victim].result() is None
            children[victim] = Child(app, jobs[victim])
            kills += 1
            seen += app.events(after=seen[-1].cursor if seen else None, limit=20)
    finally:
        for child in children:
            child.process.kill()
            child.result()
    seen += app.events(after=seen[-1].cursor)

    print(f"{kills} kills, {len(seen)} events")
    assert seen == app.events()
    for n in range(THREADS):
        for question in QUESTIONS:
            story = [
                (e.kind, e.answer) for e in seen if (e.thread_id, e.question) == (str(n), question)
            ]
            assert story == [("asked", None), ("answered", question.upper())], (n, question)
    assert_index_agrees(app)
