"""A worker whose clock is behind makes checkpoint ids that would sort before the thread's last."""

import contextlib
import time
import types
from unittest import mock

import pytest
from langgraph.checkpoint.base import id as checkpoint_ids

from status_saver._format.marks import id_after

from ..support.graphs import ask, chain, say


@contextlib.contextmanager
def an_hour_behind():
    clock = types.SimpleNamespace(time_ns=lambda: time.time_ns() - 3600 * 10**9)
    with mock.patch.multiple(checkpoint_ids, time=clock, _last_v6_timestamp=None):
        yield


@pytest.mark.parametrize("nested", [False, True])
def test_its_runs_count(app, nested):
    builder = chain(a=ask("a"), pay=say("paid"), b=ask("b"), ship=say("shipped"))
    g = app.start(chain(team=builder.compile()) if nested else builder)
    with an_hour_behind():
        g.answer("a", 1)
        assert g.waiting == ["b"]
        g.answer("b", 2)
    assert (app.status().state, g.log) == ("done", ["a=1", "paid", "b=2", "shipped"])


def test_its_new_input_and_its_cancel_count(app):
    g = app.start(chain(a=ask("a")))
    with an_hour_behind():
        assert app.call(g.graph.checkpointer, "cancel", "t").reason == "cancelled"
        assert app.status().reason == "cancelled"
        g.invoke({"log": ["again"]})
    assert (g.log, g.waiting) == (["again"], ["a"])


@pytest.mark.parametrize("protect_pauses", [False, True])
@pytest.mark.parametrize("as_node", [None, "prep"])
def test_its_edit_counts(app, protect_pauses, as_node):
    g = app.start(chain(prep=say("prep"), a=ask("a")), protect_pauses=protect_pauses)
    with an_hour_behind():
        made = g.update({"amount": 7}, as_node)
    assert (
        g.state().config["configurable"]["checkpoint_id"] == made["configurable"]["checkpoint_id"]
    )
    assert g.resume("yes") == {"log": ["prep", "a=yes"], "amount": 7}


def test_its_fork_becomes_the_latest_checkpoint(app):
    g = app.start(chain(a=ask("a"), b=say("b")))
    paused = g.state().config
    g.resume("yes")
    with an_hour_behind():
        g.resume("no", paused)
    assert g.log == ["a=no", "b"]


@pytest.mark.parametrize(
    ("previous", "new", "expected"),
    [
        ("1f000000-0001-6000", "1f000000-0002-6000", "1f000000-0002-6000"),
        ("1f000000-0001-6000", "1e000000-0000-6000", "1f000000-0001-6001"),
        ("1f000000-ffff-6fff", "1e000000-0000-6000", "1f000001-0000-6000"),
        ("ff000000-0000-4000", "1e000000-0000-6000", "1e000000-0000-6000"),  # not a UUIDv6
    ],
)
def test_an_id_is_moved_one_tick_past_the_previous_one(previous, new, expected):
    tail = "-8000-000000000001"
    assert id_after(previous + tail, new + tail) == expected + tail
