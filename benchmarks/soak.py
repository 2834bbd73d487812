"""Two processes answer one thread at the same moment, round after round."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from langgraph.types import interrupt

from status_saver import ResumeError
from tests.support.app import App
from tests.support.graphs import config, fan
from tests.support.processes import CONTEXT, Child, note
from tests.support.servers import pgbouncer

from .measure import address

ROUNDS = 1000
RACES = {"same question": ("a", "a"), "two questions": ("a", "b")}


def approvals(ledger, names):
    def gate(name):
        def node(state, config):
            interrupt(name)
            time.sleep(0.005)
            note(ledger, f"{config['configurable']['thread_id']} {name}")
            return {"log": [name]}

        return node

    builder = fan(**{name: gate(name) for name in names})
    return builder.add_node("ship", lambda state: {"log": ["ship"]}).add_edge(names, "ship")


def worker(app, bare, ledger, names, ids, start):
    g = app.compile(approvals(ledger, names), bare=bare)
    for round, id in enumerate(ids):
        start.wait()
        with contextlib.suppress(ResumeError):
            g.resume({id: "yes"}, config(f"t{round}"))


def race(app, bare, ledger, clicks):
    names = sorted(set(clicks))
    g = app.compile(approvals(ledger, names), bare=bare)
    threads = [config(f"t{round}") for round in range(ROUNDS)]
    asked = [{q.value: q.id for q in g.invoke({"log": []}, t)["__interrupt__"]} for t in threads]
    start = CONTEXT.Barrier(len(clicks))
    children = [
        Child(app, worker, bare, ledger, names, [ids[name] for ids in asked], start)
        for name in clicks
    ]
    assert [child.result() for child in children] == [None] * len(clicks)
    effects = Counter(ledger.read_text().splitlines())
    return {
        "doubled": len({line.split()[0] for line, count in effects.items() if count > 1}),
        "lost": sum(g.state(t).values.get("log") != [*names, "ship"] for t in threads),
    }


async def run(options, postgres):
    for store in ("sqlite", "postgres", "pgbouncer"):
        kind = store.replace("pgbouncer", "pool")
        for name, clicks in RACES.items():
            for saver in ("unwrapped", "wrapped"):
                with (
                    address(kind, postgres) as direct,
                    pgbouncer(direct)
                    if store == "pgbouncer"
                    else contextlib.nullcontext(direct) as place,
                    TemporaryDirectory() as folder,
                    App(kind, place, False, "async") as app,
                ):
                    counts = race(app, saver == "unwrapped", Path(folder, "ledger"), clicks)
                yield {"store": store, "race": name, "saver": saver, "rounds": ROUNDS, **counts}
