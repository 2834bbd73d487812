"""A random history ends the same while another process prunes, indexes and reads the feed.

The disturbed run goes first. What it has refused as `pruned`, the quiet run leaves out.
"""

import contextlib
import operator
import os
import time
from random import Random
from typing import Annotated

import pytest
from langgraph import channels
from langgraph.types import Command, interrupt

from status_saver import ResumeError

from ..support.app import App, T
from ..support.graphs import Boom, State, chain, delta_state, fails
from ..support.processes import Child
from .test_generated import SEEDS


class Remembering(State, total=False):
    memory: Annotated[list, operator.add]


def disturb(app, seed, stop):
    random, saver = Random(seed), app.saver()
    jobs = [lambda: saver.prune(["t"])] * 3 + [saver.create_index, lambda: list(saver.events())]
    saver.create_index()
    while not os.path.exists(stop):
        random.choice(jobs)()
        time.sleep(random.random() / 100)
    return "stopped"


def live(app, seed, refused):
    def think(state):
        outage()
        return {"memory": [state["amount"]], "amount": [*state["memory"], state["amount"]]}

    def pay(state):
        return {"log": [interrupt(f"pay {state['amount']}")]}

    random, outage = Random(seed), fails(0)
    has_deltas = random.random() < 0.6 and hasattr(channels, "DeltaChannel")
    schema = delta_state(snapshot_frequency=random.choice([2, 5, 1000])) if has_deltas else State
    agent = chain(Remembering, think=think).compile(checkpointer=True)
    g = app.compile(chain(schema, agent=lambda s: agent.invoke({"amount": s["amount"]}), pay=pay))
    g.invoke({"amount": 0, "log": []})
    finished, seen = {}, []
    for turn in range(1, 25):
        state = g.state()
        if not state.next:
            finished[turn] = state.config
        move, luck = random.choice(["input", "input", "fork", "edit"]), random.random()
        outage = fails(random.random() < 0.3)
        if turn in refused:
            continue
        try:
            with contextlib.suppress(Boom):
                if state.interrupts:
                    g.invoke(Command(resume={state.interrupts[0].id: turn}))
                elif state.next:
                    g.invoke(None, state.config if luck < 0.5 else T)
                elif move == "input":
                    g.invoke({"amount": turn})
                else:
                    old = [*finished.values()][int(luck * len(finished))]
                    if move == "fork":
                        g.invoke({"amount": turn}, old)
                    else:
                        g.update({"log": [f"edit {turn}"]}, "pay", old)
        except ResumeError as error:
            assert error.reason == "pruned"
            refused.add(turn)
        else:
            seen.append((turn, g.state().values, g.waiting))
    return seen, [(record.question, record.answer) for record in app.answers()]


@pytest.mark.processes
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_the_results_are_equal_or_the_call_was_refused(seed, tmp_path, own_schema):
    store = Random(-seed).choice(["sqlite", "postgres"])
    address = own_schema if store == "postgres" else str(tmp_path / "runs.db")
    durability, refused = Random(-seed).choice(["sync", "async", "exit"]), set()
    with App(store, address, False, durability) as app:
        app.saver().create_index()
        child = Child(app, disturb, seed, tmp_path / "stop")
        try:
            disturbed = live(app, seed, refused)
        finally:
            (tmp_path / "stop").touch()
        assert child.result() == "stopped"
        answered = [(e.question, e.answer) for e in app.events() if e.kind == "answered"]
    with App("sqlite", str(tmp_path / "quiet.db"), False, durability) as app:
        assert live(app, seed, refused) == disturbed
    assert answered == disturbed[1]
