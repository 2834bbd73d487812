"""New input waits for a live run, and takes over only from a stream that nobody reads."""

import contextlib
import math
import time

import pytest
from langgraph.types import Command

from status_saver import ResumeError, ThreadBusyError

from ..production.test_turns import Gate
from ..support.graphs import ask, chain, config, fan, say


def three_steps(app, **options):
    return app.compile(chain(a=say("a"), b=say("b"), c=say("c")), **options)


@pytest.mark.parametrize("protects", [True, False])
def test_a_second_message_waits_and_both_count(app, protects):
    gate = Gate()
    g = app.compile(chain(think=gate), protect_pauses=protects, protect_answers=protects)
    with gate.holding(app, g.invoke, {"log": ["first"]}):
        second = app.background(g.invoke, {"log": ["second"]})
        time.sleep(0.7)
        assert len(gate.passed) == 1
    assert second.result()["log"] == g.log == ["first", "second"]


def test_a_message_that_cannot_wait_long_enough_is_refused(app):
    gate = Gate()
    g = app.compile(chain(think=gate), lock_timeout=0.05)
    with gate.holding(app, g.invoke, {"log": ["first"]}), pytest.raises(ThreadBusyError):
        g.invoke({"log": ["second"]})
    assert g.log == ["first"]


@pytest.mark.parametrize("mode", ["updates", "values"])
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("then", ["read", "closed"])
def test_an_abandoned_stream_gives_way_and_stores_nothing_more(app, mode, chunks, then):
    ran = []
    builder = chain(
        **{name: lambda s, name=name: ran.append(name) or {"log": []} for name in "abc"}
    )
    g = app.compile(builder)
    stream = g.stream({"log": ["first"]}, stream_mode=mode)
    for _ in range(chunks):
        next(stream)
    ran.clear()
    assert g.invoke({"log": ["second"]})["log"][-1] == "second"
    stored = app.stored()
    if then == "read":
        with pytest.raises(ResumeError, match="nobody was reading") as caught:
            list(stream)
        assert caught.value.reason == "taken_over"
    stream.close()
    assert (app.stored(), ran) == (stored, ["a", "b", "c"])


def test_a_stream_that_another_caller_reads_slowly_is_waited_for(app):
    g = three_steps(app)
    for number, _ in enumerate(g.stream({"log": ["first"]})):
        if number == 0:
            second = app.background(g.request, {"log": ["second"]})
        time.sleep(0.2)
    assert second.result()["log"] == ["first", *"abc", "second", *"abc"]


def test_a_stream_with_a_node_at_work_is_waited_for(app):
    gate = Gate()
    builder = fan(quick=lambda state: {"amount": gate.reached.wait(30)}, slow=gate)
    g = app.compile(builder, lock_timeout=0.2)
    with contextlib.closing(g.stream({"log": []}, stream_mode=["updates", "custom"])) as stream:
        next(stream)
        with pytest.raises(ThreadBusyError):
            g.invoke({"log": ["second"]})
        gate.open()
        assert list(stream) == [("updates", {"slow": None})]


def test_a_stream_with_approved_work_is_not_stopped_for_input_that_would_be_refused(app):
    g = app.start(chain(gate=ask("pay"), pay=say("paid")), lock_timeout=0.2)
    stream = g.stream(Command(resume="yes"))
    next(stream)
    with pytest.raises(ThreadBusyError):
        g.invoke({"log": ["second"]})
    assert (list(stream), g.log) == ([{"pay": {"log": ["paid"]}}], ["pay=yes", "paid"])


def test_input_from_inside_the_stream_loop_does_not_wait_for_itself(app):
    g = three_steps(app, lock_timeout=math.inf)
    for _ in g.stream({"log": ["first"]}):
        result = g.invoke({"log": ["second"]})
        break
    assert result["log"][-4:] == g.log[-4:] == ["second", *"abc"]


def test_input_under_the_run_id_of_the_paused_run_only_rejoins_that_run(app):
    """LangGraph's server sends a run's input again when a client reconnects."""
    app.needs_metadata()
    same_run = {**config(), "metadata": {"run_id": "run-1"}}
    g = app.compile(chain(a=say("a"), pay=ask("pay")))
    first, again = (g.invoke({"log": ["hello"]}, same_run) for _ in range(2))
    assert again == first
    assert g.answer("pay", "yes")["log"] == ["hello", "a", "pay=yes"]
