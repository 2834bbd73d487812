"""What happens to a thread after `cancel`, and to one that is deleted during a run."""

import concurrent.futures
import dataclasses
import sys
import types

import pytest
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, ThreadBusyError, ThreadWaitingError

from ..production.test_turns import Gate, slow
from ..support.app import T
from ..support.graphs import RELEASE, STRICT_MSGPACK, State, ask, chain, delta_state, say

PROTECTED = pytest.mark.parametrize("protect_pauses", [False, True])


def cancelled(app, schema=State, **options):
    g = app.start(chain(schema, quote=say("quote"), pay=ask("pay")), **options)
    id = g.id_of("pay")
    app.call(g.graph.checkpointer, "cancel", "t")
    return g, id


@PROTECTED
def test_notes_are_stored_and_the_thread_stays_cancelled_until_new_input(app, protect_pauses):
    g, id = cancelled(app, protect_pauses=protect_pauses)
    g.update({"log": ["fraud"]})
    g.update({"amount": 0})
    status = app.status()
    assert (status.state, status.reason, g.state().next) == ("done", "cancelled", ())
    assert g.invoke(None) == {"log": ["quote", "fraud"], "amount": 0}
    for late in ("yes", {id: "yes"}):
        assert g.refused(StaleResumeError, Command(resume=late)).reason == "cancelled"
    g.invoke({"log": []})
    assert g.waiting == ["pay"]


@PROTECTED
def test_an_edit_as_a_node_continues_a_cancelled_thread(app, protect_pauses):
    g, _ = cancelled(app, protect_pauses=protect_pauses)
    g.update({"amount": 1}, "quote")
    assert g.state().next == ("pay",)


def test_a_note_in_a_delta_channel_leaves_the_thread_cancelled(app):
    g, _ = cancelled(app, delta_state())
    if RELEASE < (1, 2, 9):  # its update_state stores no snapshot
        with pytest.raises(ThreadWaitingError, match="DeltaChannel"):
            g.update({"log": ["fraud"]})
        assert (app.status().reason, g.log) == ("cancelled", ["quote"])
        return
    g.update({"log": ["fraud"]})
    assert (app.status().reason, g.log) == ("cancelled", ["quote", "fraud"])


@pytest.mark.skipif(STRICT_MSGPACK, reason="the class is not in the graph's schema")
@pytest.mark.parametrize("store", ["memory", "sqlite", "encrypted", "postgres", "outside"])
def test_cancel_keeps_objects_whose_class_it_cannot_load(app, monkeypatch):
    models = types.ModuleType("app_models")
    models.Order = dataclasses.make_dataclass("Order", ["total"])
    models.Order.__module__ = "app_models"
    monkeypatch.setitem(sys.modules, "app_models", models)
    g = app.start(chain(quote=lambda state: {"amount": models.Order(5)}, pay=ask("pay")))
    g.invoke(Command(update={"log": [models.Order(6)]}))

    monkeypatch.delitem(sys.modules, "app_models")
    app.call(g.graph.checkpointer, "cancel", "t")
    monkeypatch.setitem(sys.modules, "app_models", models)
    assert g.state().values == {"amount": models.Order(5), "log": [models.Order(6)]}


def test_a_delete_waits_for_the_run_so_the_thread_stays_deleted(app):
    gate = Gate()
    g = app.start(chain(pay=slow(gate, "pay"), ship=ask("ship")))
    with gate.holding(app, g.resume, "yes") as run:
        deleting = app.background(app.call, g.graph.checkpointer, "delete_thread", "t")
        assert not concurrent.futures.wait([deleting], 0.1).done
    deleting.result()
    assert (run.result()["log"], app.stored()) == (["pay=yes"], [])


def test_a_delete_is_refused_after_the_lock_timeout(app):
    gate = Gate()
    g = app.start(chain(pay=slow(gate, "pay")), lock_timeout=0.05)
    with gate.holding(app, g.resume, "yes"), pytest.raises(ThreadBusyError):
        app.call(g.graph.checkpointer, "delete_thread", "t")
    assert g.log == ["pay=yes"]


def test_a_delete_does_not_wait_for_the_run_that_calls_it(app, caplog):
    def forget(state):
        interrupt("forget")
        g.graph.checkpointer.delete_thread("t")
        return {"amount": app.inner.get_tuple(T)}

    g = app.start(chain(forget=forget), lock_timeout=5)
    assert g.resume("yes")["amount"] is None
    assert "without its lock" not in caplog.text


def test_cancel_records_who_did_it(app):
    g = app.start(chain(pay=ask("pay")))
    app.call(app.saver(), "cancel", {**T, "metadata": {"answered_by": {"name": "ann"}}})
    assert g.state().metadata["answered_by"] == {"name": "ann"}
    assert app.status().metadata == {}


def test_an_edit_with_a_goto_continues_a_cancelled_thread(app):
    g, _ = cancelled(app)
    g.update(Command(goto="pay"))
    g.invoke(None)
    assert g.answer("pay", "yes")["log"] == ["quote", "pay=yes"]
