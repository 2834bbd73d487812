"""Eight workers answer one thread after another, while connections, server and workers fail."""

import contextlib
import itertools
import logging
import random
import time
import uuid
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
from langgraph.types import interrupt

from status_saver import ResumeError, get_answer
from tests.support import servers
from tests.support.app import App
from tests.support.graphs import chain, config
from tests.support.payments import sql, until
from tests.support.processes import CONTEXT, note

ROUNDS = 1000
CHARGES = "charges:"  # followed by the idempotency key
SETTINGS = list(itertools.product(["postgres", "pool"], [False, True], ["sync", "async"]))
CUT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND backend_type = 'client backend'
    AND (random() < 0.1 OR pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory'))
"""


def payment(ledger):
    def pay(state, config):
        answer, run = interrupt("pay"), config["metadata"]["run"]
        note(ledger, f"{run} enters")
        time.sleep(0.015)
        note(ledger, f"{run} {CHARGES}{get_answer().key}")
        time.sleep(0.015)
        note(ledger, f"{run} leaves")
        return {"log": [answer]}

    return chain(pay=pay)


def work(number, uri, ledger, ids, now):
    """Each worker has an answer of its own, and sends it until it is taken or refused."""
    logging.disable()
    warnings.simplefilter("ignore")
    kind, is_async, durability = SETTINGS[number]
    answered = None
    while True:
        with contextlib.suppress(psycopg.Error), App(kind, uri, is_async, durability) as app:
            g = app.compile(payment(ledger))
            while True:
                if (round := now.value) == answered:
                    time.sleep(0.005)
                    continue
                run = f"{round} {number} {uuid.uuid4().hex}"
                try:
                    g.resume(
                        {ids[round]: number}, {**config(f"t{round}"), "metadata": {"run": run}}
                    )
                    note(ledger, f"{run} returns")
                except ResumeError:
                    time.sleep(0.05)  # if the run that was ahead fails, this answer is still wanted
                    continue
                answered = round
        time.sleep(0.05)


def count(ledger, answers):
    inside, overlaps, entries, returned = defaultdict(set), [], Counter(), set()
    bank = {}  # charges once for each key: the round, by key
    for *run, event in map(str.split, ledger.read_text().splitlines()):
        run = tuple(run)
        if event == "enters":
            overlaps += [(run, other) for other in inside[run[0]]]
            inside[run[0]].add(run)
            entries[run[0]] += 1
        elif event == "leaves":
            inside[run[0]].remove(run)
        elif event.startswith(CHARGES):
            bank.setdefault(event, int(run[0]))
        else:
            returned.add(run)
    charges = Counter(bank.values())
    return {
        "double_charges": sum(times > 1 for times in charges.values()),
        "missing_charges": sum(round not in charges for round in range(len(answers))),
        "node_ran_again": sum(times > 1 for times in entries.values()),
        "silent_overlaps": sum(a in returned and b in returned for a, b in overlaps),
        "answers_lost": sum(answers[int(round)] != [int(worker)] for round, worker, _ in returned),
    }


def rough(cluster, uri, ledger, rounds):
    with App("postgres", uri, False, "sync") as app:
        g = app.compile(payment(ledger))
        ids = [g.invoke({"log": []}, config(f"t{n}"))["__interrupt__"][0].id for n in range(rounds)]
    now, faults, chance = CONTEXT.RawValue("i", 0), Counter(), random.Random(0)

    def start(number):
        worker = CONTEXT.Process(target=work, args=(number, uri, ledger, ids, now), daemon=True)
        worker.start()
        return worker

    def inside(round):
        """The worker that first entered the round's node."""
        lines = map(str.split, ledger.read_text().splitlines()[-50:])
        return [int(line[1]) for line in lines if line[0] == str(round)][:1]

    def is_done(round):
        with App("postgres", uri, False, "sync") as app:
            return app.status(f"t{round}").state == "done"

    workers = list(map(start, range(len(SETTINGS))))
    try:
        for round in range(rounds):
            now.value = round
            until(lambda round=round: inside(round), pause=0.002)
            if round % 100 == 50:
                faults["restarts"] += 1
                cluster.restart()
            elif (roll := chance.random()) < 0.1:
                faults["cuts"] += len(sql(uri, CUT))
            elif roll < 0.15:
                faults["kills"] += 1
                (number,) = inside(round)
                workers[number].kill()
                workers[number].join()
                workers[number] = start(number)
            until(lambda round=round: is_done(round))
        with App("postgres", uri, False, "sync") as app:
            g = app.compile(payment(ledger))
            answers = [g.state(config(f"t{n}")).values["log"] for n in range(rounds)]
        held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
        # The workers still live, and still try the last thread, so a lock may show for a moment.
        left = min(time.sleep(0.05) or sql(uri, held)[0] for _ in range(20))
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return {"rounds": rounds, **faults, **count(ledger, answers), "locks_left": left}


async def run(options, postgres):
    with (
        servers.Cluster() as cluster,
        servers.schema(cluster.uri) as uri,
        TemporaryDirectory() as folder,
    ):
        (ledger := Path(folder, "ledger")).touch()
        yield rough(cluster, uri, ledger, ROUNDS)
