"""An answer that goes nowhere is refused, and the resumes that only look like one are not."""

import threading
from contextlib import nullcontext

import pytest
from langgraph.types import Command

from status_saver import AmbiguousResumeError, MissingInputError, ResumeError, StaleResumeError

from ..support.graphs import (
    RELEASE,
    UNKNOWN_ID,
    State,
    WithDb,
    ask,
    chain,
    config,
    fails,
    fails_last,
    fan,
    fan_out,
    say,
)
from ..support.savers import spy


def test_an_unknown_id_is_refused_with_the_open_ones(app):
    g = app.start(chain(n=ask("pay")))
    error = g.refused(StaleResumeError, Command(resume={UNKNOWN_ID: "secret"}))
    assert (error.thread_id, error.open_ids) == ("t", (g.id_of("pay"),))
    assert g.id_of("pay") in str(error) and "secret" not in str(error)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_finished_thread_takes_no_answer(app, by_id):
    g = app.start(chain(n=ask("pay")))
    id = g.id_of("pay")
    g.resume("approve")
    for late in ("approve", "reject"):
        g.refused(StaleResumeError, Command(resume={id: late} if by_id else late), match="finished")


def test_an_unknown_thread_takes_no_answer_and_starts_nothing(app):
    ran = []
    g = app.compile(chain(order=ran.append, gate=ask("pay")))
    g.refused(StaleResumeError, Command(resume="yes"), match="does not exist")
    assert ran == []


def test_a_spent_id_is_refused_while_the_next_node_asks(app):
    g = app.start(chain(a=ask("draft"), b=ask("wire")))
    click = Command(resume={g.id_of("draft"): "yes"})
    g.invoke(click)
    assert g.refused(StaleResumeError, click).open_ids == (g.id_of("wire"),)


def test_without_strict_the_answer_is_logged_and_nothing_runs(app, caplog):
    ran = []
    g = app.start(chain(n=lambda s: ran.append(1) or ask("pay")(s)), strict=False)
    before = app.stored()
    assert [i.value for i in g.resume({UNKNOWN_ID: "secret"})["__interrupt__"]] == ["pay"]
    g.resume("secret", config("unknown"))
    assert (ran, app.stored(), app.stored(config("unknown"))) == ([1], before, [])
    g.resume("yes")
    assert g.resume("secret") == {"log": ["pay=yes"]}
    assert caplog.text.count("Dropped an answer") == 3 and "secret" not in caplog.text


def test_without_strict_an_unclear_answer_is_still_refused(app):
    g = app.start(fan(a=ask("legal"), b=ask("budget")), strict=False)
    g.refused(AmbiguousResumeError, Command(resume="yes"))


def test_a_whole_form_may_be_sent_again_but_not_with_a_changed_answer(app):
    g = app.start(fan(a=ask("legal"), b=ask("budget")))
    legal, budget = g.id_of("legal"), g.id_of("budget")
    g.resume({legal: "ok"})
    for stale, reason in (({legal: "changed"}, "conflict"), ({UNKNOWN_ID: "ok"}, "unknown_id")):
        error = g.refused(StaleResumeError, Command(resume={**stale, budget: "fine"}))
        assert (error.reason, error.open_ids) == (reason, (budget,))
        assert f"Send them again without {next(iter(stale))}." in str(error)
    assert g.resume({legal: "ok", budget: "fine"})["log"] == ["legal=ok", "budget=fine"]


def test_without_strict_the_stale_part_of_a_form_is_logged(app, caplog):
    g = app.start(fan(a=ask("legal"), b=ask("budget")), strict=False)
    legal, budget = g.id_of("legal"), g.id_of("budget")
    g.resume({legal: "ok"})
    assert g.resume({legal: "changed", budget: "fine"})["log"] == ["legal=ok", "budget=fine"]
    assert legal in caplog.text and budget not in caplog.text


@pytest.mark.parametrize("stop", [{"interrupt_before": ["n"]}, {"interrupt_after": ["prep"]}])
def test_an_answer_passes_a_breakpoint_and_reaches_only_that_step(app, stop):
    g = app.start(chain(prep=say("prep"), n=ask("first"), last=ask("second")), **stop)
    g.resume("go")
    assert (g.log, g.waiting) == (["prep", "first=go"], ["second"])


@pytest.mark.parametrize("nested", [False, True])
def test_a_breakpoint_behind_an_answer_takes_a_new_one_but_no_double_click(app, nested):
    pay = chain(pay=say("paid")).compile(interrupt_before=["pay"]) if nested else say("paid")
    g = app.start(chain(gate=ask("ok"), pay=pay))
    click = Command(resume={g.id_of("ok"): "yes"})
    g.invoke(click, interrupt_before=[] if nested else ["pay"])
    g.refused(StaleResumeError, click)
    assert g.resume("go")["log"][-1] == "paid"


def test_a_breakpoint_takes_an_answer_whatever_an_earlier_run_was_told(app):
    g = app.start(chain(prep=say("prep"), n=ask("pay")))
    g.resume("first run")
    g.invoke({"log": []}, interrupt_before=["n"])
    assert g.resume("second run")["log"][-1] == "pay=second run"


def test_an_answer_at_a_breakpoint_may_be_sent_again_after_an_early_failure(app):
    blip = fails()
    g = app.start(chain(n=lambda s: blip() or ask("pay")(s)), interrupt_before=["n"])
    g.fail(Command(resume="yes"))
    assert g.resume("yes")["log"] == ["pay=yes"]


def test_an_update_or_goto_is_refused_with_its_stale_answer(app):
    g = app.start(chain(n=say("n")))
    g.refused(StaleResumeError, Command(resume="late", update={"amount": 1}), match="not applied")
    g.refused(StaleResumeError, Command(resume={UNKNOWN_ID: "late"}, goto="n"), match="not applied")
    assert g.invoke(Command(update={"amount": 1}, goto="n")) == {"amount": 1, "log": ["n", "n"]}


@pytest.mark.parametrize("update", [{"item": 1}, {"db": "open"}, {"unknown": 1}])
def test_an_update_that_changes_nothing_does_not_excuse_a_stale_answer(app, update):
    g = app.start(chain(WithDb, n=lambda s: {"item": 1}))
    g.refused(StaleResumeError, Command(resume="late", update=update))


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_job_sent_again_goes_on_and_reaches_no_new_question(app, by_id, nested):
    blip = fails()
    builder = chain(gate=ask("pay"), pack=say("pack"), ship=lambda s: blip() or ask("wire")(s))
    g = app.start(chain(team=builder.compile()) if nested else builder)
    id = g.id_of("pay")
    job = Command(resume={id: ("yes", 1)} if by_id else ("yes", 1))
    g.fail(job)
    g.refused(StaleResumeError, Command(resume={id: "no"} if by_id else "no"), match="different")
    g.refused(StaleResumeError, Command(resume={UNKNOWN_ID: ("yes", 1)}))
    g.invoke(job)
    assert g.waiting == ["wire"]
    assert g.resume("later")["log"][1:] == ["pack", "wire=later"]


@pytest.mark.parametrize("options", [{}, {"require_ids": False}], ids=str)
def test_a_job_sent_again_does_not_reach_a_question_asked_beside_the_failure(app, options):
    builder = chain(gate=ask("pay")).add_node("ship", fails_last()).add_node("wire", ask("wire"))
    g = app.start(builder.add_edge("gate", "ship").add_edge("gate", "wire"), **options)
    g.fail(Command(resume="yes"))
    if options:
        g.resume("yes")
    else:
        assert g.refused(AmbiguousResumeError, Command(resume="yes")).reason == "id_required"
        g.invoke(None)
    assert (g.waiting, g.log) == (["wire"], ["pay=yes"])
    assert g.resume("yes")["log"] == ["pay=yes", "wire=yes"]


def test_a_different_answer_does_not_reach_a_question_that_a_failed_subgraph_hides(app):
    g = app.start(chain(gate=ask("pay"), team=fan(a=ask("wire"), b=fails_last()).compile()))
    g.fail(Command(resume="yes"))
    g.refused(StaleResumeError, Command(resume="no"), match="different")


def test_an_id_from_before_an_edit_is_stale_once_the_question_is_asked_anew(app):
    g = app.start(chain(prep=say("prep"), n=ask("pay")))
    old = g.id_of("pay")
    g.update({"amount": 1}, "prep")
    g.invoke(None)
    assert g.refused(StaleResumeError, Command(resume={old: "yes"})).open_ids == (g.id_of("pay"),)


def test_an_answer_to_a_thread_that_failed_before_it_asked_is_not_kept(app):
    blip = fails()
    g = app.compile(chain(n=lambda s: blip() or ask("pay")(s)))
    g.fail({"log": []})
    g.refused(StaleResumeError, Command(resume={UNKNOWN_ID: "yes"}))
    assert g.refused(StaleResumeError, Command(resume="yes")).reason == "no_question"
    g.invoke(None)
    assert g.waiting == ["pay"]


@pytest.mark.skipif(RELEASE < (1, 2, 20), reason="LangGraph's own check came with 1.2.20")
def test_langgraphs_own_strict_check_raises_its_own_error(app):
    from langgraph.errors import UnknownInterruptError

    g = app.start(chain(n=ask("a", "b")))
    strict = config(__pregel_strict_resume=True)
    g.refused(UnknownInterruptError, Command(resume={UNKNOWN_ID: 1}), strict)
    g.resume(1, strict)
    g.invoke(None, strict)
    assert g.resume({g.id_of("b"): 2}, strict)["log"] == ["a=1", "b=2"]


def test_each_refusal_has_its_reason(app):
    g = app.compile(chain(a=ask("draft"), b=fan(x=ask("x"), y=ask("y")).compile()))

    def reason(resume):
        return g.refused(ResumeError, Command(resume=resume)).reason

    assert reason("yes") == "unknown_thread"
    g.invoke({"log": []})
    dropped = g.id_of("draft")
    g.update({"amount": 1}, "__start__")
    g.invoke(None)
    id = g.id_of("draft")
    assert (reason({dropped: "yes"}), reason({})) == ("question_changed", "unclear")
    g.resume("yes")
    assert [reason(r) for r in ({id: "yes"}, {id: "no"}, {UNKNOWN_ID: 1}, "yes")] == [
        "repeat",
        "conflict",
        "unknown_id",
        "several_open",
    ]
    g.resume({g.id_of("x"): 1, g.id_of("y"): 2})
    assert reason("yes") == "no_question"
    g.invoke({"log": []})
    assert reason({id: "yes"}) == "repeat"


@pytest.mark.parametrize("edit", [{"update": {"amount": 9000}}, {"goto": "gate"}], ids=str)
@pytest.mark.parametrize("since", ["nothing", "many steps", "new input"])
def test_a_late_reviewers_command_is_refused_whole(app, edit, since):
    steps = {f"step{n}": say(n) for n in range(12 * (since == "many steps"))}
    g = app.start(chain(gate=ask("pay"), **steps, ship=ask("ship")))
    id = g.id_of("pay")
    g.resume({id: "approve"}, update={"amount": 10})
    if since == "new input":
        g.answer("ship", "ok")
        g.invoke({"log": []})
    (open,) = g.state().interrupts
    for answers in ({id: "reject"}, {id: "reject", open.id: "ok"}):
        assert g.refused(StaleResumeError, Command(resume=answers, **edit)).reason == "conflict"
    g.resume({id: "approve", open.id: "ok"}, update={"amount": 11})
    assert (g.state().values["amount"], g.log[-1]) == (11, f"{open.value}=ok")


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("strict", [True, False])
def test_an_answer_for_a_node_that_a_deploy_renamed_is_refused(app, by_id, nested, strict, caplog):
    def deploy(name):
        builder = fan(**{name: ask("pay")}, other=lambda s: {"amount": 1})
        builder = chain(team=builder.compile(), then=paid.append) if nested else builder
        return app.compile(builder, strict=strict)

    paid = []
    (question,) = deploy("gate").invoke({"log": []})["__interrupt__"]
    answer = {question.id: "no"} if by_id else "no"
    if strict:
        with pytest.raises(StaleResumeError, match="no longer has") as caught:
            deploy("approval").resume(answer)
        assert caught.value.reason == "question_changed"
    else:
        deploy("approval").resume(answer)
        assert "no longer has" in caplog.text
    assert (paid, app.status().interrupts) == ([], (question,))
    assert deploy("gate").resume(answer)["log"] == ["pay=no"]


def test_goto_takes_an_answer_to_a_renamed_node(app):
    id = app.start(chain(gate=ask("pay"))).id_of("pay")
    g = app.compile(chain(approval=ask("pay")))
    assert g.resume({id: "yes"}, goto="approval")["log"] == ["pay=yes"]


def test_an_answer_follows_its_node_to_a_new_task_id(app):
    id = app.start(chain(gate=ask("pay"))).id_of("pay")
    builder = chain(gate=ask("pay")).add_node("x", say("x")).add_node("y", say("y"))
    g = app.compile(builder.add_edge(["x", "y"], "gate"))  # an id is made from the triggers too
    assert g.resume({id: "yes"})["log"] == ["pay=yes"]


@pytest.mark.parametrize("end", ["asks", "finishes", "fails"])
@pytest.mark.parametrize("store", ["memory"])
def test_the_search_for_an_id_is_bounded_where_that_cannot_change_the_outcome(app, end):
    last = {"asks": ask("ship"), "finishes": say("shipped"), "fails": fails()}[end]
    g = app.start(chain(gate=ask("pay"), **{f"n{n}": say(n) for n in range(20)}, last=last))
    job, reads = Command(resume={g.id_of("pay"): "yes"}), []
    if end == "fails":
        g.fail(job)
        assert g.invoke(job)["log"] == ["pay=yes", *range(20)]
        return
    g.invoke(job)
    spy(app.inner, lambda name, args: reads.append(name) or nullcontext(), is_async=app.is_async)
    app.inner.list = app.inner.alist = None
    with pytest.raises(StaleResumeError):
        g.resume({UNKNOWN_ID: "yes"})
    assert 0 < len(reads) <= 9


@pytest.mark.parametrize("side", ["invoke"])
def test_a_refusal_leaves_no_thread_for_the_garbage_collector(app):
    g = app.start(fan_out(ask("pay")))
    pinned, before = g.state().config, set(threading.enumerate())
    with pytest.raises(MissingInputError) as caught:  # it keeps the run's frames alive
        g.invoke(None, pinned)
    assert (caught.value.reason, set(threading.enumerate()) - before) == ("missing_input", set())


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_second_click_passes_no_breakpoint_of_a_subgraph_beside_an_open_question(app, asks_first):
    wired = []
    team = chain(check=ask("check") if asks_first else say("ok"), wire=lambda s: wired.append(1))
    builder = chain(first=ask("start"), team=team.compile(interrupt_before=["wire"]))
    g = app.start(builder.add_node("other", ask("other")).add_edge("first", "other"))
    for question in ["start", "check"][: 1 + asks_first]:
        g.invoke(click := Command(resume={g.id_of(question): "yes"}))
    assert (g.refused(StaleResumeError, click).reason, wired) == ("repeat", [])


@pytest.mark.parametrize("deploy", ["drops a key", "renames a node"])
def test_a_breakpoint_can_be_passed_after_a_deploy(app, deploy):
    stop = {"interrupt_before": ["ship"]}
    app.start(chain(pack=lambda state: {"amount": 1}, ship=say("shipped")), **stop)
    schema, name = (WithDb, "pack") if deploy == "drops a key" else (State, "box")
    g = app.compile(chain(schema, **{name: say("packed")}, ship=say("shipped")), **stop)
    assert g.invoke(None)["log"] == ["shipped"]


@pytest.mark.skipif(RELEASE < (1, 2), reason="draining came with LangGraph 1.2")
@pytest.mark.parametrize("nested", [False, True])
def test_an_answer_is_kept_when_its_run_is_drained_at_the_start(app, nested):
    from langgraph.errors import GraphDrained
    from langgraph.runtime import RunControl

    builder = chain(gate=ask("pay"))
    g, control = app.start(chain(team=builder.compile()) if nested else builder), RunControl()
    control.request_drain("deploy")
    with pytest.raises(GraphDrained):
        g.invoke(Command(resume="yes"), control=control)
    assert (app.status().state, g.waiting) == ("pending", [])
    assert g.invoke(None) == {"log": ["pay=yes"]}
