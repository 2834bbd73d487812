"""Threads paused in each way. `python -m tests.support.stored PATH` writes them to a SQL dump.

With `--pruned`, the threads are pruned first.

The dumps in tests/stores are what users hold. Add one for each new format; never rewrite one, nor
change the graph of a case that a dump has.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from langgraph.func import task
from langgraph.graph import START
from langgraph.types import Command, interrupt

from . import stored_in_parts, stored_with_options
from .app import App
from .graphs import Boom, WithDb, ask, chain, config, fan, fan_out, say

OPTIONS = {"scrub": True, "restore": {"db": lambda lost: "restored"}}


class Case(NamedTuple):
    build: Callable  # takes `blip`, which raises while the thread is being paused
    inputs: list  # a function is given the open ids by question
    state: str
    finish: Any
    log: list
    stop: list | None = None


def then(node, blip):
    return lambda state: [node(state), blip()][0]


def use(state):
    return {"log": [interrupt("ok?"), state["db"]]}


@task
def charge(amount):
    return amount


def charging(blip):
    return then(lambda s: {"log": [charge(interrupt("sum")).result()]}, blip)


def answer(question, value):
    return lambda ids: Command(resume={ids[question]: value})


NEW, YES = {"log": []}, Command(resume="yes")
CASES = {
    "second question": Case(
        lambda _: chain(n=ask("a", "b")), [NEW, YES], "waiting", YES, ["a=yes", "b=yes"]
    ),
    "one of two": Case(
        lambda _: fan(a=lambda s: interrupt("a") and None, b=ask("b")),
        [NEW, answer("a", 1)],
        "waiting",
        YES,
        ["b=yes"],
    ),
    "subgraph": Case(
        lambda _: chain(team=fan(a=ask("a"), b=ask("b")).compile()),
        [NEW, answer("a", 1)],
        "waiting",
        YES,
        ["a=1", "b=yes"],
    ),
    "raised on its answer": Case(
        lambda blip: chain(team=chain(n=then(ask("a"), blip)).compile()),
        [NEW, YES],
        "failed",
        Command(resume="no"),
        ["a=no"],
    ),
    "work on its answer": Case(
        lambda blip: chain(n=charging(blip)), [NEW, YES], "failed", None, ["yes"]
    ),
    "failed before its question": Case(
        lambda blip: chain(
            n=lambda s: {"log": [interrupt("a"), s.get("amount") and blip(), interrupt("b")]}
        ),
        [NEW, YES, Command(resume="unseen", update={"amount": 1})],
        "waiting",
        YES,
        ["yes", None, "yes"],
    ),
    "later node failed": Case(
        lambda blip: chain(a=ask("a"), b=lambda s: blip()), [NEW, YES], "failed", YES, ["a=yes"]
    ),
    "breakpoint": Case(
        lambda _: chain(a=ask("a"), b=say("b")),
        [NEW, YES],
        "pending",
        Command(resume="go"),
        ["a=yes", "b"],
        stop=["b"],
    ),
    "lost send": Case(lambda _: fan_out(use), [NEW], "waiting", YES, ["yes", "restored"]),
    "lost queued send": Case(
        lambda _: (
            fan_out(lambda a: {"log": [a["db"]]}).add_node("q", ask("q")).add_edge(START, "q")
        ),
        [NEW],
        "waiting",
        YES,
        ["q=yes", "restored"],
    ),
    "lost in a subgraph": Case(
        lambda _: fan_out(chain(WithDb, n=use).compile()),
        [NEW],
        "waiting",
        YES,
        ["yes", "restored"],
    ),
    "overwritten in a subgraph": Case(
        lambda _: fan_out(
            fan(
                WithDb,
                own=lambda s: {"db": "own", "item": 1},
                q=lambda s: {"log": [interrupt(1), s.get("db") == "first"]},
            ).compile()
        ),
        [NEW],
        "waiting",
        YES,
        ["yes", False],
    ),
    "lost input": Case(
        lambda blip: (
            chain(WithDb)
            .add_node("n", lambda s: {"log": [s["db"]]})
            .add_conditional_edges(START, lambda s: blip() or "n")
        ),
        [{"db": "first"}],
        "failed",
        None,
        ["restored"],
    ),
}


def _raise():
    raise Boom


def pause_all(app):
    for name, case in CASES.items():
        g = app.compile(case.build(_raise), interrupt_before=case.stop, **OPTIONS)
        for input in case.inputs:
            if callable(input):
                input = input({q.value: q.id for q in g.state(config(name)).interrupts})
            with contextlib.suppress(Boom):
                g.invoke(input, config(name))


def check_and_finish_all(app):
    for name, case in CASES.items():
        g = app.compile(case.build(lambda: None), interrupt_before=case.stop, **OPTIONS)
        assert (name, app.status(name).state) == (name, case.state)
        finish = case.finish
        if listed := app.status(name).interrupts:
            finish = finish and Command(resume={listed[0].id: finish.resume})
        elif case.stop:
            finish = None
        assert (name, g.invoke(finish, config(name))["log"]) == (name, case.log)
        assert app.status(name).state == "done"


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        App("sqlite", f"{folder}/db", False, "sync") as app,
    ):
        app.saver().create_index()
        pause_all(app)
        app.events()  # the index catches up here, and the later threads stay in its change log
        stored_with_options.pause_all(app)
        stored_in_parts.pause_all(app)
        if "--pruned" in sys.argv:
            app.saver().prune([thread.thread_id for thread in app.threads()])
        Path(sys.argv[1]).write_text("\n".join(app.inner.conn.iterdump()) + "\n")
