"""deepagents, with subagents that ask before they pay."""

import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.types import Command

from status_saver import (
    AmbiguousResumeError,
    StaleResumeError,
    ThreadWaitingError,
    agents,
    get_answer,
)

from ..agents.test_agents import Scripted
from ..agents.test_send_message import assert_valid
from ..support.app import Graph
from ..support.graphs import config
from .payer import ALL_OPTIONS, NO, YES, amount


class Delegating(Scripted):
    def _generate(self, messages, *args, **kwargs):
        calls = [
            {"name": "task", "args": {"description": "pay", "subagent_type": name}, "id": name}
            for name in self.turns
            if len([m for m in messages if m.type != "system"]) == 1
        ]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", tool_calls=calls))])


def deep_agent(app, options, **amounts):
    paid = []

    @tool
    def wire(amount: int) -> str:
        """Send money."""
        assert get_answer().key == f"{get_answer().key[:32]}-{get_answer().key[33]}-{amount}"
        paid.append(amount)
        return "sent"

    payer = {"description": "Pays.", "system_prompt": "Pay.", "tools": [wire]}
    subagents = [
        {**payer, "name": name, "model": Scripted(turns=turns), "interrupt_on": {"wire": True}}
        for name, turns in amounts.items()
    ]
    model = Delegating(turns=list(amounts))
    g = Graph(app, create_deep_agent(model, subagents=subagents, checkpointer=app.saver(**options)))
    g.invoke({"messages": [("user", "pay the bills")]})
    return g, paid


def waiting(app):
    return {amount(question.value): question.id for question in app.status().interrupts}


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["default", "all"])
def test_each_subagent_gets_its_own_answers_once(app, options):
    g, paid = deep_agent(app, options, rent=[[10], [9000]], power=[[20]])
    ids = waiting(app)
    assert sorted(ids) == [10, 20]
    g.refused(AmbiguousResumeError, Command(resume=YES))
    g.resume({ids[10]: YES})
    assert g.refused(StaleResumeError, Command(resume={ids[10]: YES})).reason == "repeat"
    assert (sorted(waiting(app)), paid) == ([20, 9000], [10])
    g.resume({ids[20]: YES})
    g.resume({waiting(app)[9000]: NO})
    assert (app.status().state, paid) == ("done", [10, 20])
    assert [(amount(record.question), record.answer) for record in app.answers()] == [
        (10, YES),
        (20, YES),
        (9000, NO),
    ]


def test_a_message_withdraws_a_subagents_question_and_a_late_click_is_refused(app):
    g, paid = deep_agent(app, {}, rent=[[10]])
    id = waiting(app)[10]
    assert_valid(g.invoke({"messages": [("user", "No, leave it.")]})["messages"])
    assert g.refused(StaleResumeError, Command(resume={id: YES})).reason == "question_changed"
    assert (app.status().state, paid) == ("done", [])


def test_a_message_that_would_lose_the_result_of_a_payment_is_refused(app):
    g, _ = deep_agent(app, {}, rent=[[10]], power=[[20]])
    g.resume({waiting(app)[10]: YES})
    g.refused(ThreadWaitingError, {"messages": [("user", "any news?")]}, match="send_message")


def test_cancel_ends_a_subagents_question(app):
    g, paid = deep_agent(app, ALL_OPTIONS, rent=[[10]])
    id = waiting(app)[10]
    app.call(g.graph.checkpointer, "cancel", app.status().config)
    assert g.refused(StaleResumeError, Command(resume={id: YES})).reason == "cancelled"
    assert ([m.type for m in g.state().values["messages"]], paid) == (["human", "ai"], [])


@pytest.mark.parametrize("may_reject", [True, False])
def test_send_message_keeps_what_a_subagent_has_paid(app, may_reject):
    rule = {"authorize": lambda request: may_reject or request.answer == YES}
    g, paid = deep_agent(app, rule, rent=[[10], [9000]], power=[[20]])
    g.resume({waiting(app)[10]: YES})
    messages = app.call(agents, "send_message", g.graph, config(), "stop")["messages"]
    assert_valid(messages)
    replies = {m.tool_call_id: m.content for m in messages if m.type == "tool"}
    assert (paid, messages[-2].content, app.status().state) == ([10], "stop", "done")
    if may_reject:
        assert replies == {"rent": "done", "power": "done"}
    else:
        assert ["wire has returned: sent" in replies[id] for id in ("rent", "power")] == [
            True,
            False,
        ]


def test_a_deep_agents_reviewed_tool_has_a_key(app):
    keys = []

    @tool
    def wire(amount: int) -> str:
        """Send money."""
        keys.append(get_answer().key)
        return "sent"

    model = Scripted(turns=[[10]])
    agent = create_deep_agent(model, [wire], interrupt_on={"wire": True}, checkpointer=app.saver())
    g = Graph(app, agent)
    app.call(agents, "send_message", g.graph, config(), "pay")
    g.resume({waiting(app)[10]: YES})
    assert keys == [f"{app.answers()[0].key}-0-10"]
