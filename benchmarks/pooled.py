"""Three workers behind PgBouncer take the same clicks, with kills, a sweep, retries and prunes."""

import contextlib
import logging
import os
import random
import time
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from langgraph.types import interrupt

from status_saver import ResumeError, StatusSaver, get_answer
from tests.support import servers
from tests.support.app import App
from tests.support.graphs import chain, config
from tests.support.payments import until
from tests.support.processes import CONTEXT, note

from .measure import address

ROUNDS = 1000
JOBS = [  # what a process does to the current thread, over and over; its saver; whether it is async
    ("click", "pgbouncer", False),
    ("click", "pgbouncer pool", False),
    ("click", "pgbouncer pool", True),
    ("sweep", "pgbouncer", False),
    ("retry", "pgbouncer", True),
    ("prune", "pgbouncer", False),
]


def payment(ledger):
    def pay(state, config):
        answer = interrupt("pay")
        run = f"{config['configurable']['thread_id']} {os.getpid()}"
        note(ledger, f"{run} {get_answer().key}")
        time.sleep(0.03)
        note(ledger, f"{run} leaves")
        return {"log": [answer]}

    return chain(pay=pay)


def work(number, uri, ledger, ids, now):
    logging.disable()
    job, kind, is_async = JOBS[number]
    with App(kind, uri, is_async, "sync") as app:
        g = app.compile(payment(ledger))
        while True:
            round = now.value
            thread = config(str(round))
            with contextlib.suppress(ResumeError):
                if job == "click":
                    g.resume({ids[round]: "yes"}, thread)
                elif job == "sweep":
                    g.recover(thread)
                elif job == "retry":
                    g.invoke(None, thread)
                else:
                    app.call(StatusSaver(app.inner), "prune", [str(round), str(round - 1)])
            time.sleep(random.uniform(0.01, 0.08))


def count(ledger, rounds):
    inside, keys, overlaps = defaultdict(set), defaultdict(set), 0
    for round, pid, event in map(str.split, ledger.read_text().splitlines()):
        if event in ("leaves", "killed"):
            inside[round].discard(pid)
        else:
            overlaps += bool(inside[round])
            inside[round].add(pid)
            keys[round].add(event)
    by_number = Counter(len(keys[str(round)]) for round in range(rounds))
    return {"two_at_once": overlaps, "not_under_one_key": rounds - by_number[1]}


def soak(uri, ledger, rounds):
    now, chance, kills = CONTEXT.RawValue("i", 0), random.Random(0), 0

    def start(number):
        worker = CONTEXT.Process(target=work, args=(number, uri, ledger, ids, now), daemon=True)
        worker.start()
        return worker

    def payer(round):
        lines = map(str.split, ledger.read_text().splitlines()[-10:])
        return [int(line[1]) for line in lines if line[0] == str(round)][:1]

    with App("pgbouncer", uri, False, "sync") as app:
        g = app.compile(payment(ledger))
        ids = [g.invoke({"log": []}, config(str(n)))["__interrupt__"][0].id for n in range(rounds)]
        workers = list(map(start, range(len(JOBS))))
        try:
            for round in range(rounds):
                now.value = round
                until(lambda round=round: payer(round), pause=0.002)
                if chance.random() < 0.1:
                    (pid,) = payer(round)
                    number = [worker.pid for worker in workers].index(pid)
                    note(ledger, f"{round} {pid} killed")
                    workers[number].kill()
                    workers[number].join()
                    workers[number] = start(number)
                    kills += 1
                until(lambda round=round: app.status(str(round)).state == "done")
            assert all(worker.is_alive() for worker in workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        lost = sum(g.state(config(str(n))).values["log"] != ["yes"] for n in range(rounds))
    return {"rounds": rounds, "kills": kills, **count(ledger, rounds), "answers_lost": lost}


async def run(options, postgres):
    with (
        address("postgres", postgres) as direct,
        servers.pgbouncer(direct) as uri,
        TemporaryDirectory() as folder,
    ):
        (ledger := Path(folder, "ledger")).touch()
        yield soak(uri, ledger, ROUNDS)
