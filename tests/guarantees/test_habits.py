"""Stores with the habits of the Redis savers. `--stores habits` runs all scenarios on one."""

import pytest
from langgraph.types import Command

from status_saver import StaleResumeError, StatusSaver, ThreadWaitingError

from ..support.app import needs_async_context
from ..support.graphs import Boom, ask, chain, config, delta_state, fails, fan, say
from ..support.habits import AsyncShallowRedisLikeSaver

REDIS = pytest.mark.parametrize("store", ["habits"])
SHALLOW = pytest.mark.parametrize("store", ["shallow habits"])
BOTH = pytest.mark.parametrize("store", ["habits", "shallow habits"])


def listed(app):
    return sorted(question.value for question in app.status().interrupts)


@REDIS
class TestWritesWaitForTheirCheckpoint:
    @pytest.fixture(autouse=True)
    def slow_checkpoints(self, app):
        app.inner.put_delay = 0.03

    def test_a_question(self, app):
        g = app.compile(chain(first=say("first"), team=chain(n=ask("pay")).compile()))
        (question,) = g.invoke({"log": []})["__interrupt__"]
        assert listed(app) == ["pay"]
        assert g.resume({question.id: "yes"})["log"][-1] == "pay=yes"

    def test_an_error(self, app):
        app.compile(chain(n=fails())).fail({"log": []})
        assert app.status().state == "failed"

    def test_the_record_of_a_breakpoint(self, app):
        g = app.compile(chain(a=say("a"), b=say("b")))
        g.invoke({"log": []}, interrupt_before=["b"])
        assert app.status().reason == "breakpoint"


@BOTH
def test_questions_that_load_as_dicts_can_be_answered(app):
    app.inner.loads_questions_as_dicts = True
    g = app.start(fan(a=ask("a"), b=ask("b")), require_ids=True, match_questions=True)
    assert listed(app) == g.waiting == ["a", "b"]
    g.answer("a", 1)
    assert g.answer("b", 2)["log"] == ["a=1", "b=2"]


@REDIS
@pytest.mark.parametrize("bare, text", [(False, "Boom('declined')"), (True, "Boom()")])
def test_an_error_is_text(app, bare, text):
    def pay(state):
        raise Boom("declined")

    app.compile(chain(pay=pay), bare=bare).fail({"log": []})
    assert [task.error for task in app.status().tasks.values()] == [text]


@BOTH
@pytest.mark.parametrize("method", ["threads", "questions"])
def test_a_filter_that_the_saver_cannot_apply_is_refused(app, method):
    app.start(chain(n=ask("pay")))
    with pytest.raises(NotImplementedError, match=r"cannot filter by .*tenant"):
        list(app.iterate(app.saver(), method, filter={"tenant": "acme"}))


@BOTH
def test_listings_and_the_audit_trail_are_complete(app):
    g = app.compile(chain(a=ask("a"), b=ask("b"), c=ask("c")))
    g.invoke({"log": []}, config(run_id="first"))
    g.resume(1, config(run_id="second"))
    g.resume(2, config(run_id="third"))
    assert [thread.thread_id for thread in app.threads("waiting")] == ["t"]
    assert [question.value for question in app.questions()] == ["c"]
    assert [record.answer for record in app.answers(config(run_id="another"))] == [1, 2]


@REDIS
def test_an_audit_trail_that_the_saver_cuts_off_is_refused(app, monkeypatch):
    app.start(chain(a=ask("a"), b=say("b"))).resume("yes")
    app.inner.most_listed = 1
    monkeypatch.setattr("status_saver._store.reads.SEARCH_LIMIT", 1)
    with pytest.raises(NotImplementedError, match="incomplete"):
        app.answers()


@BOTH
def test_a_search_keeps_no_finished_thread_alive(app):
    g = app.start(chain(n=ask("pay")))
    g.invoke({"log": []}, config("finished"))
    g.resume("yes", config("finished"))
    app.inner.renewed.clear()
    assert [thread.state for thread in app.threads()] == ["done", "waiting"]
    assert (app.count("pending"), app.count("done"), len(app.questions())) == (0, 1, 1)
    assert app.inner.renewed == {"t"}


@SHALLOW
class TestTheWritesOfAllCheckpointsComeTogether:
    def test_a_cancel_ends_the_question(self, app):
        g = app.start(chain(n=ask("pay")), protect_pauses=True)
        id = g.id_of("pay")
        status = app.call(StatusSaver(app.inner), "cancel", "t")
        assert (status.state, status.reason, app.questions()) == ("done", "cancelled", [])
        g.refused(StaleResumeError, Command(resume={id: "yes"}))
        g.invoke({"log": []})
        assert listed(app) == ["pay"]
        assert g.answer("pay", "no")["log"] == ["pay=no"]
        assert app.status().state == "done"

    def test_new_input_ends_the_question(self, app):
        g = app.compile(chain(n=lambda state: ask(state["amount"])(state)), protect_pauses=False)
        g.invoke({"amount": "first"})
        g.invoke({"amount": "second"})
        assert listed(app) == ["second"]
        assert g.resume("yes")["log"] == ["second=yes"]

    def test_new_input_ends_a_failure(self, app):
        g = app.compile(chain(n=fails()))
        g.fail({"log": []})
        g.invoke({"log": []})
        assert app.status().state == "done"

    @pytest.mark.parametrize("durability", ["sync"])
    def test_an_edit_is_refused_as_the_steps_own_writes_are_unknown(self, app):
        g = app.start(chain(n=ask("pay")), protect_pauses=True)
        with pytest.raises(ThreadWaitingError):
            g.update({"amount": 5})
        assert g.answer("pay", "yes") == {"log": ["pay=yes"]}


@pytest.mark.parametrize("store", ["memory"])
@pytest.mark.parametrize("max_concurrency", [2, 20])
def test_waiting_for_a_checkpoint_cannot_deadlock_with_delta_writes(app, max_concurrency):
    g = app.compile(fan(delta_state(), a=say("a"), b=say("b"), pay=ask("pay")))
    thread = {**config(), "max_concurrency": max_concurrency}
    g.invoke({"log": ["in"]}, thread)
    assert sorted(g.resume("yes", thread)["log"]) == ["a", "b", "in", "pay=yes"]


@REDIS
def test_waiting_for_a_checkpoint_needs_no_second_worker(app):
    g = app.compile(chain(first=say("first"), team=fan(a=say("a"), pay=ask("pay")).compile()))
    thread = {**config(), "max_concurrency": 1}
    g.invoke({"log": []}, thread)
    assert g.resume("yes", thread)["log"][-1] == "pay=yes"


@needs_async_context
async def test_the_async_shallow_saver_gives_whole_lists_or_an_error():
    inner = AsyncShallowRedisLikeSaver()
    inner.put_delay = 0
    saver = StatusSaver(inner)
    graph = chain(n=ask("a", "b")).compile(checkpointer=saver)
    for n in range(150):
        await graph.ainvoke({}, {**config(str(n)), "metadata": {"tenant": n % 50}})
    own = [question async for question in saver.aquestions()]
    assert len(own) == 150
    with pytest.raises(NotImplementedError, match="cannot filter"):
        await anext(saver.aquestions(filter={"tenant": 7}))
    await graph.ainvoke(Command(resume={own[0].id: "yes"}), own[0].config)
    assert [record.answer for record in await saver.alist_answers(own[0].thread_id)] == ["yes"]
