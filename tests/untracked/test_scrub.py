"""An untracked value reaches the store by no way in."""

import dataclasses
import threading
from pathlib import Path

import pytest
from langgraph.func import entrypoint
from langgraph.graph import START
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from status_saver import MissingInputError

from ..support.graphs import STRIPS, WithDb, ask, chain, fails, fan, fan_out

MARKER = "s3cr3t-marker"


def holds_marker(app):
    if app.kind == "sqlite":
        files = Path(app.address).parent.iterdir()
        return any(MARKER.encode() in file.read_bytes() for file in files)
    if app.kind == "postgres":
        import psycopg

        with psycopg.connect(app.address) as conn:
            tables = conn.execute(
                "SELECT tablename FROM pg_tables WHERE schemaname = current_schema"
            )
            rows = [conn.execute(f"SELECT t::text FROM {t} t").fetchall() for (t,) in tables]
        return MARKER in str(rows) or MARKER.encode().hex() in str(rows)
    return MARKER in repr(app.stored())


def user(seen):
    """A node that notes the value that it has, and asks twice."""
    return lambda state: seen.append(state.get("db")) or ask("one", "two")(state)


def sender(seen):
    return lambda state, item: seen.append(state["db"]) or {"db": state["db"]}


def by_input(app, value, seen, **options):
    app.compile(chain(WithDb, n=user(seen)), **options).invoke({"db": value})


def by_command_update(app, value, seen, **options):
    app.start(chain(WithDb, n=user(seen)), **options).resume(1, update={"db": value})


def by_command_goto(app, value, seen, **options):
    app.start(chain(WithDb, n=user(seen)), **options).invoke(Command(goto=Send("n", {"db": value})))
    seen.sort(key=bool)


def by_command_as_input(app, value, seen, **options):
    app.compile(chain(WithDb, n=user(seen)), **options).invoke(Command(update={"db": value}))


def by_update_state(app, value, seen, **options):
    builder = fan_out(user([]), arg=sender(seen))
    app.start(builder, **options).update({"db": value}, "setup")


def by_update_state_as_input(app, value, seen, **options):
    app.start(chain(WithDb, n=user([])), **options).update({"db": value}, "__input__")
    seen.append(value)  # no run is live


def into_subgraph(app, value, seen, **options):
    app.start(fan_out(chain(WithDb, n=user(seen)).compile(), value), **options)


def into_subgraph_without_the_key(app, value, seen, **options):
    child = chain(n=ask("one")).compile()
    app.start(fan_out(lambda arg: seen.append(arg["db"]) or child.invoke(arg), value), **options)


def into_entrypoint(app, value, seen, **options):
    app.start(fan_out(entrypoint()(user(seen)), value), **options)


def beside_paused_sibling(app, value, seen, **options):
    builder = fan_out(user([]), value, arg=sender(seen))
    app.start(builder.add_node("gate", ask("pay")).add_edge(START, "gate"), **options)


def by_restore(app, value, seen, **options):
    blip, child = fails(), chain(WithDb, n=user(seen)).compile()
    builder = fan_out(lambda arg: blip() or child.invoke(arg))
    g = app.compile(builder, restore={"db": lambda lost: value}, **options)
    g.fail({"log": []})
    g.invoke(None)


WAYS_IN = [
    *(by_input, by_command_update, by_command_goto, by_command_as_input, by_update_state),
    *(by_update_state_as_input, into_subgraph, into_subgraph_without_the_key, into_entrypoint),
    *(beside_paused_sibling, by_restore),
]


@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize("value", [MARKER, threading.Lock()], ids=["marker", "lock"])
def test_the_run_sees_the_value_and_the_store_does_not(app, way_in, value):
    seen = []
    way_in(app, value, seen)
    assert seen[-1] is value
    assert not holds_marker(app)


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
def test_without_scrub_the_value_is_stored_as_it_is_bare(app):
    by_update_state(app, MARKER, [], scrub=False)
    assert holds_marker(app)


def test_a_copy_of_the_state_in_a_send_is_scrubbed_and_restored(app):
    def pay(arg):
        return {"log": [interrupt("pay"), arg["state"]["db"]]}

    g = app.start(fan_out(pay, MARKER, arg=lambda state, item: {"state": state}))
    assert g.refused(MissingInputError, Command(resume="yes")).keys == ("db",)
    assert g.resume("yes", update={"db": MARKER})["log"] == ["yes", MARKER]


@dataclasses.dataclass
class AsDataclass:
    item: int
    db: str


class AsModel(BaseModel):
    item: int
    db: str


@pytest.mark.parametrize("kind", [AsDataclass, AsModel])
@pytest.mark.filterwarnings("ignore:Deserializing unregistered type")
def test_an_input_that_is_an_object_is_scrubbed(app, kind):
    seen, input = [], kind(item=1, db=MARKER)
    g = app.compile(chain(WithDb, use=user(seen), gate=ask("pay")))
    g.invoke(input)
    assert (seen, input.db) == ([MARKER], MARKER)
    assert not holds_marker(app)


def test_an_input_that_is_replayed_has_lost_the_value(app):
    blip = fails()
    builder = chain(WithDb).add_node("use", lambda s: {"log": [s["db"], s["item"]]})
    builder.add_conditional_edges(START, lambda s: blip() or "use")
    g = app.compile(builder)
    g.fail({"db": MARKER, "item": 1})
    assert g.refused(MissingInputError, None).missing == {"__start__": ("db",)}
    restoring = app.compile(builder, restore={"db": lambda lost: lost.arg})
    assert restoring.invoke(None)["log"] == [{"item": 1}, 1]


def test_a_send_made_by_an_edit_has_lost_the_value(app):
    g = app.start(fan_out(lambda arg: {"log": [interrupt("ok?"), arg["db"]]}))
    g.update({"db": MARKER}, "setup")
    g.refused(MissingInputError, None)
    assert g.resume("yes", update={"db": "given"})["log"] == ["yes", "given"]


@pytest.mark.skipif(not STRIPS, reason="this LangGraph stores every untracked write")
@pytest.mark.parametrize("durability", ["exit"])
def test_without_scrub_an_app_may_lean_on_the_leak(app):
    builder = fan(WithDb, open=lambda s: {"db": "token", "item": 1}, gate=ask("pay"))
    builder.add_node("use", lambda s: {"log": [s["db"]]}).add_edge("gate", "use")
    assert app.start(builder, scrub=False).resume("ok")["log"] == ["pay=ok", "token"]
