"""The one line, `StatusSaver(inner)`: what it stops, and what it leaves alone in ordinary apps."""

import asyncio
import contextvars
import itertools
import time
import uuid
import weakref

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END
from langgraph.types import Command, interrupt

from status_saver import (
    AmbiguousResumeError,
    StaleResumeError,
    StatusSaver,
    ThreadBusyError,
    ThreadWaitingError,
)
from status_saver._run import shown

from ..production.test_turns import Gate
from ..support.app import T, needs_async_context
from ..support.graphs import ask, chain, config, fails, fails_last, fan, say

YES = Command(resume="yes")


def pay(state):
    return ask(f"pay {state['amount']}")(state)


def refused_in_request(g, input, thread=T):
    return contextvars.Context().run(g.refused, AmbiguousResumeError, input, thread)


class TestAnAnswerWithoutAnId:
    @pytest.mark.parametrize("shape", ["next node", "same node", "subgraph", "many steps later"])
    def test_a_repeated_click_does_not_answer_the_next_question(self, app, shape):
        steps = {f"step{n}": lambda state: None for n in range(12)}
        builder = {
            "next node": chain(a=ask("pay 10"), b=ask("pay 9000")),
            "same node": chain(a=ask("pay 10", "pay 9000")),
            "subgraph": chain(team=chain(a=ask("pay 10"), b=ask("pay 9000")).compile()),
            "many steps later": chain(a=ask("pay 10"), **steps, b=ask("pay 9000")),
        }[shape]
        g = app.compile(builder)
        g.request({"log": []})
        g.request(YES)
        error = refused_in_request(g, YES)
        assert (error.reason, error.open_ids) == ("id_required", (g.id_of("pay 9000"),))
        assert "require_ids=False" in str(error) and "resume={id: answer}" in str(error)
        assert g.answer("pay 9000", "no")["log"] == ["pay 10=yes", "pay 9000=no"]

    def test_a_repeated_click_does_not_pass_a_breakpoint_into_the_next_question(self, app):
        g = app.compile(chain(a=ask("a"), b=ask("b")), interrupt_before=["b"])
        g.invoke({"log": []})
        g.invoke(YES)
        assert refused_in_request(g, YES).reason == "id_required"
        g.update({"amount": 1})
        assert g.resume("own")["log"] == ["a=yes", "b=own"]

    def test_a_changed_question_counts_as_a_second_one(self, app):
        g = app.compile(chain(pay=pay))
        g.request({"amount": 10})
        g.update({"amount": 9000})
        g.request(YES)
        assert refused_in_request(g, YES).reason == "id_required"
        assert (g.waiting, g.log) == (["pay 9000"], [])

    def test_so_does_one_whose_input_withdrew_a_question(self, app):
        g = app.compile(chain(pay=pay), protect_pauses=False)
        g.request({"amount": 10})
        g.request({"amount": 9000})
        assert refused_in_request(g, YES).reason == "id_required"

    def test_a_loop_needs_no_ids(self, app):
        g = app.compile(chain(a=ask("a"), b=ask("b", "c")))
        result = g.invoke({"log": []})
        while "__interrupt__" in result:
            result = g.invoke(YES)
        assert result["log"] == ["a=yes", "b=yes", "c=yes"]

    def test_a_loop_does_not_answer_what_only_another_caller_was_shown(self, app):
        g = app.start(chain(a=ask("a"), b=ask("b")))
        g.request(Command(resume={g.id_of("a"): "theirs"}))
        assert g.refused(AmbiguousResumeError, YES).reason == "id_required"

    @pytest.mark.parametrize("functional", [False, True])
    def test_one_approval_a_turn_needs_no_id(self, app, functional):
        g = app.entrypoint(pay) if functional else app.compile(chain(pay=pay))
        for amount in (10, 20, 30):
            g.request({"amount": amount})
            assert g.request(YES)["log"][-1] == f"pay {amount}=yes"

    def test_a_checkpoint_id_names_its_only_question(self, app):
        g = app.compile(chain(a=ask("a"), b=ask("b", "c")))
        g.request({"log": []})
        for _ in range(2):
            g.request(YES, g.state().config)
        assert refused_in_request(g, YES, g.state().config).reason == "id_required"
        assert g.waiting == ["c"]

    def test_so_does_the_checkpoint_id_of_a_subgraph(self, app):
        g = app.compile(chain(team=chain(a=ask("a"), b=ask("b")).compile()))
        g.request({"log": []})
        g.request(YES)
        inside = g.state(subgraphs=True).tasks[0].state.config
        assert g.request(Command(resume="no"), inside)["log"] == ["a=yes", "b=no"]

    def test_the_opt_out_gives_it_to_the_open_question(self, app):
        g = app.compile(chain(a=ask("a"), b=ask("b")), require_ids=False)
        assert [g.request(input) for input in ({}, YES, YES)][-1]["log"] == ["a=yes", "b=yes"]

    def test_the_search_for_a_request_keeps_no_variable_of_the_caller_alive(self):
        graph = chain(a=ask("a")).compile(checkpointer=StatusSaver(InMemorySaver()))

        def caller(env):
            alive = weakref.ref(value := set())
            graph.invoke({}, config())
            del value
            return alive()

        assert caller("production") is None

    def test_each_call_of_a_wsgi_app_is_a_caller_of_its_own(self):
        graph = chain(a=ask(10), b=ask(9000)).compile(checkpointer=StatusSaver(InMemorySaver()))

        def application(env, start_response):
            return graph.invoke(env["input"], config())

        for input in ({}, Command(resume="yes")):
            application({"wsgi.version": (1, 0), "input": input}, None)
        with pytest.raises(AmbiguousResumeError):
            application({"wsgi.version": (1, 0), "input": Command(resume="yes")}, None)

    def test_the_callers_note_does_not_grow_with_the_number_of_threads(self):
        graph = chain(a=ask("a")).compile(checkpointer=StatusSaver(InMemorySaver()))
        for n in range(100):
            graph.invoke({}, config(str(n)))
        assert list(shown._by_thread.get()) == [str(n) for n in range(36, 100)]

    @needs_async_context
    async def test_tasks_that_inherit_one_context_leave_no_notes_for_each_other(self):
        graph = chain(a=ask("a"), b=ask("b")).compile(checkpointer=StatusSaver(InMemorySaver()))
        await graph.ainvoke({}, T)
        await asyncio.create_task(graph.ainvoke(YES, T))
        with pytest.raises(AmbiguousResumeError):
            await asyncio.create_task(graph.ainvoke(YES, T))


class TestAQuestionThatChanges:
    @pytest.mark.parametrize("where", ["node", "subgraph", "subgraph without checkpoints"])
    def test_if_it_differs_on_every_run_the_second_answer_raises(self, app, where):
        if "without" in where and app.durability == "sync":
            pytest.skip("LangGraph cannot run such a subgraph with this durability")
        builder = chain(n=lambda s: {"log": [interrupt({"nonce": uuid.uuid4().hex, "pay": 10})]})
        if where != "node":
            builder = chain(
                team=builder.compile(checkpointer=None if where == "subgraph" else False)
            )
        g = app.start(builder)
        g.resume({g.state().interrupts[0].id: "yes"})
        with pytest.raises(
            StaleResumeError, match=r"What differs: nonce.*match_questions"
        ) as caught:
            g.resume({g.state().interrupts[0].id: "yes"})
        (question,) = g.state().interrupts
        assert (caught.value.reason, caught.value.open_ids) == ("question_changed", (question.id,))
        g = app.compile(builder, match_questions=lambda question: question["pay"])
        assert g.resume({question.id: "no"})["log"] == ["no"]

    @pytest.mark.parametrize("differs", ["its text", "price"])
    def test_a_number_or_an_unrelated_question_gets_one_more_round(self, app, differs):
        prices = itertools.count()

        def question():
            return {"price": next(prices)} if differs == "price" else uuid.uuid4().hex

        g = app.start(chain(n=lambda s: {"log": [interrupt(question())]}))
        g.invoke(YES)
        g.invoke(YES)
        with pytest.raises(StaleResumeError, match=f"What differs: {differs}"):
            g.invoke(YES)

    def test_a_price_may_change_once_for_each_question_of_a_node(self, app):
        prices = {"a": 1, "b": 1}
        g = app.start(chain(n=lambda s: {"log": [interrupt(f"{k} {prices[k]}") for k in prices]}))
        for key in prices:
            prices[key] = 2
            g.resume("stale")
            result = g.resume(key)
        assert result["log"] == ["a", "b"]

    def test_a_question_whose_key_is_none_may_go_unasked(self, app):
        tokens = []

        def fetch(state):
            return {"log": [tokens or interrupt("log in")]}

        def key(question):
            return None if question == "log in" else question

        g = app.start(chain(fetch=fetch, then=say("replied")), match_questions=key)
        tokens.append("token")
        assert g.answer("log in", "done")["log"] == [["token"], "replied"]
        assert [record.outcome for record in app.answers()] == ["unused"]

    def test_the_answers_own_update_may_make_the_question_needless(self, app):
        def form(state):
            return {"log": [state.get("amount") or interrupt("amount")]}

        g = app.start(chain(form=form, then=say("filed")))
        assert g.answer("amount", "ok", update={"amount": 5})["log"] == [5, "filed"]
        assert [record.outcome for record in app.answers()] == ["unused"]


class TestNewInputAndEdits:
    def test_a_step_that_was_given_up_with_end_takes_a_message(self, app):
        builder = chain(gate=ask("pay"), one=say("one"), then=say("then"))
        builder.add_node("two", fails_last()).add_edge("gate", "two")
        g = app.start(builder)
        g.fail(YES)
        g.refused(ThreadWaitingError, {"log": ["hello"]}, match="protect_answers=False")
        g.update(None, END)
        assert g.invoke({"log": ["hello"]})["log"] == ["pay=yes", "one", "hello"]

    def test_an_edit_neither_drops_nor_repeats_approved_work(self, app):
        mails = []

        def gate(state):
            return Command(update={"log": [interrupt("pay")]}, goto=["mail", "pay"])

        builder = chain(gate=gate).add_node("mail", lambda state: mails.append("sent"))
        g = app.start(builder.add_node("pay", lambda s: [blip(), {"log": [s["amount"]]}][1]))
        blip = fails_last()
        g.fail(YES)
        g.update({"amount": 5})
        g.refused(ThreadWaitingError, {"log": ["hello"]})
        assert (g.invoke(None)["log"], mails) == (["yes", 5], ["sent"])

    def test_a_graph_that_never_asks_does_not_wait_for_its_callers_own_stream(self, app):
        g = app.compile(chain(a=say("a"), b=say("b")), lock_timeout=1)
        next(stream := g.stream({"log": []}, durability="sync"))
        g.update({"amount": 1})
        assert g.invoke({"log": ["again"]})["log"][-3:] == ["again", "a", "b"]
        assert g.request({"log": ["more"]})["log"][-3:] == ["more", "a", "b"]
        stream.close()

    def test_a_failed_subgraph_that_never_asked_may_be_edited(self, app):
        g = app.compile(chain(first=say("first"), team=chain(n=fails(2)).compile()))
        g.fail({"log": []})
        g.fail(Command(update={"amount": 1}))
        g.update({"amount": 2})
        assert g.invoke(None)["amount"] == 2

    def test_new_input_waits_for_a_run_that_is_about_to_ask(self, app):
        gate = Gate()
        g = app.compile(chain(slow=gate, pay=ask("pay")))
        with gate.holding(app, g.invoke, {"log": ["first"]}):
            second = app.background(g.invoke, {"log": ["second"]})
            time.sleep(0.05)
        assert (second.exception().reason, g.waiting, g.log) == ("new_input", ["pay"], ["first"])

    def test_new_input_waits_in_full_behind_approved_work(self, app):
        gate = Gate()
        g = app.start(chain(gate=ask("pay"), slow=gate), lock_timeout=0.1)
        with gate.holding(app, g.invoke, YES), pytest.raises(ThreadBusyError):
            g.invoke({"log": ["hello"]})
        assert g.log == ["pay=yes"]


def test_a_bad_answer_does_not_fail_the_next_reviewer(app):
    entered = []

    def other(state):
        entered.append(1)
        return ask("other")(state)

    g = app.start(fan(a=lambda s: {"amount": int(interrupt("sum"))}, b=ask("b"), c=other))
    with pytest.raises(ValueError, match="ten"):
        g.answer("sum", "ten")
    g.answer("b", "yes")
    assert (g.waiting, len(entered) > 1) == (["other", "sum"], True)


def test_wrapping_again_keeps_opt_outs_unless_it_names_them():
    off = dict.fromkeys(["require_ids", "match_questions", "protect_pauses", "scrub"], False)
    inner = StatusSaver(InMemorySaver(), strict=False, **off)
    assert StatusSaver(inner)._options == inner._options
    changed = StatusSaver(inner, protect_pauses=True)._options
    assert (changed.protect_pauses, changed.scrub, changed.strict) == (True, False, False)
    keyed = StatusSaver.for_approvals(StatusSaver(InMemorySaver(), match_questions=len))
    assert keyed._options.match_questions is len
