"""`protect_answers`: new input does not drop approved work, nor does a second click replay it."""

import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.types import Command, interrupt

from status_saver import AmbiguousResumeError, StaleResumeError, StatusSaver, ThreadWaitingError

from ..support.graphs import Boom, ask, chain, config, fails, fan, say

HELLO = {"log": ["hello"]}


def approved_and_failed(app, steps_between=0, times=1, **options):
    between = {f"step{n}": lambda state: None for n in range(steps_between)}
    builder = chain(gate=ask("pay"), **between, prepare=fails(times), pay=say("paid"))
    g = app.start(builder, **options)
    g.fail(Command(resume={g.id_of("pay"): "yes"}))
    return g


@pytest.mark.parametrize("steps_between", [0, 12])
def test_new_input_is_refused_until_the_approved_work_is_done(app, steps_between):
    g = approved_and_failed(app, steps_between, times=2)
    error = g.refused(ThreadWaitingError, HELLO, match=r"recover.*invoke\(None.*cancel")
    assert (error.reason, error.open_ids) == ("unfinished", ())
    g.fail(None)
    assert g.refused(ThreadWaitingError, HELLO).reason == "unfinished"
    g.invoke(None)
    assert g.invoke(HELLO)["log"] == ["pay=yes", "paid", "hello"]


def test_a_note_keeps_the_refusal_and_a_cancel_ends_it(app):
    g = approved_and_failed(app)
    g.update({"log": ["a note"]}, as_node="gate")
    assert g.refused(ThreadWaitingError, HELLO).reason == "unfinished"
    app.call(g.graph.checkpointer, "cancel", config())
    assert g.invoke(HELLO)["log"] == ["pay=yes", "a note", "hello"]


@pytest.mark.parametrize("protect_pauses", [False, True])
@pytest.mark.parametrize("in_subgraph", [False, True])
def test_the_node_that_took_the_answer_may_be_the_one_that_failed(app, protect_pauses, in_subgraph):
    def pay(state):
        interrupt("pay")
        raise Boom

    node = chain(pay=pay).compile() if in_subgraph else pay
    g = app.start(chain(pay=node), protect_pauses=protect_pauses)
    g.fail(Command(resume={g.id_of("pay"): "yes"}))
    assert g.refused(ThreadWaitingError, HELLO).reason == "unfinished"


@pytest.mark.parametrize("how", ["closed stream", "recursion limit"])
def test_a_run_that_stopped_counts_as_one_that_failed(app, how):
    g = app.start(chain(gate=ask("pay"), one=say("1"), two=say("2"), pay=say("paid")))
    answer = Command(resume={g.id_of("pay"): "yes"})
    if how == "closed stream":
        stream = g.stream(answer, stream_mode="updates")
        next(stream)
        stream.close()
    else:
        with pytest.raises(GraphRecursionError):
            g.invoke(answer, {**config(), "recursion_limit": 1})
    with pytest.raises(ThreadWaitingError) as caught:
        g.invoke(HELLO)
    assert caught.value.reason == "unfinished"


def test_new_input_waits_for_a_live_run(app):
    inside = threading.Event()
    leave = threading.Event()

    def pay(state):
        inside.set()
        leave.wait(10)
        return {"log": ["paid"]}

    g = app.start(chain(gate=ask("pay"), pay=pay))
    approval = app.background(g.answer, "pay", "yes")
    inside.wait(10)
    threading.Timer(0.1, leave.set).start()
    assert g.invoke(HELLO)["log"] == ["pay=yes", "paid", "hello"]
    assert approval.result()["log"] == ["pay=yes", "paid"]


def test_a_config_that_names_the_latest_checkpoint_is_no_way_around(app):
    g = approved_and_failed(app)
    assert g.refused(ThreadWaitingError, HELLO, g.state().config).reason == "unfinished"
    assert g.invoke(HELLO, g.history()[1].config)["__interrupt__"][0].value == "pay"  # a fork


def test_a_breakpoint_and_the_run_after_it_do_not_count(app, caplog):
    g = app.start(chain(gate=ask("pay"), pay=fails()), interrupt_before=["pay"])
    g.answer("pay", "yes")
    g.invoke(HELLO)
    g.answer("pay", "yes")
    g.fail(None)
    assert g.invoke(HELLO)["log"] == ["pay=yes", "hello", "pay=yes", "hello"]
    assert not caplog.records


def test_a_failure_after_later_input_does_not_count(app):
    blip = fails()

    def chat(state):
        return ask("pay")(state) if not state["log"] else blip()

    g = app.start(chain(first=lambda state: None, chat=chat))
    g.answer("pay", "yes")
    g.fail(HELLO)
    assert g.invoke(HELLO)["log"] == ["pay=yes", "hello", "hello"]


def test_a_thread_that_waits_again_is_left_to_protect_pauses(app):
    g = app.start(fan(one=ask("pay"), two=ask("ship")), protect_pauses=False)
    g.answer("pay", "yes")
    assert len(g.invoke(HELLO)["__interrupt__"]) == 2


def test_the_opt_out_lets_new_input_drop_the_work(app):
    g = approved_and_failed(app, protect_answers=False)
    assert g.invoke(HELLO)["log"] == ["pay=yes", "hello"]


@pytest.mark.parametrize("by_id", [True, False])
def test_a_second_click_at_the_questions_checkpoint_is_a_repeat(app, by_id):
    paid = []
    g = app.start(chain(gate=ask("pay"), pay=lambda state: paid.append(state["log"])))
    paused = g.state()

    def click(answer):
        return Command(resume={paused.interrupts[0].id: answer} if by_id else answer)

    g.invoke(click("yes"), paused.config)
    assert g.refused(StaleResumeError, click("yes"), paused.config).reason == "repeat"
    g.invoke(click("no"), paused.config)
    for answer in ("yes", "no"):
        assert g.refused(StaleResumeError, click(answer), paused.config).reason == "repeat"
    assert paid == [["pay=yes"], ["pay=no"]]


def test_for_approvals_turns_on_all_five_options_unless_told_otherwise():
    def options(saver):
        names = ("require_ids", "match_questions", "protect_pauses", "protect_answers", "scrub")
        return [getattr(saver._options, name) for name in names]

    safe = StatusSaver.for_approvals(InMemorySaver())
    assert options(safe) == [True, True, True, True, True]
    changed = StatusSaver.for_approvals(InMemorySaver(), require_ids=False, scrub=False)
    assert options(changed) == [False, True, True, True, False]

    graph = chain(gate=ask("pay")).compile(checkpointer=safe)
    graph.invoke({"log": []}, config())
    with pytest.raises(AmbiguousResumeError):
        graph.invoke(Command(resume="yes"), config())
    with pytest.raises(TypeError, match="protect_answers must be True or False"):
        StatusSaver.for_approvals(InMemorySaver(), protect_answers="no")
