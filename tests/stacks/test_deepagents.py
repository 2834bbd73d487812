"""deepagents, with subagents that ask before they pay."""

import pytest
from deepagents import create_deep_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.types import Command

from status_saver import AmbiguousResumeError, StaleResumeError, ThreadWaitingError

from ..support.app import Graph
from ..test_agents import Scripted
from .payer import ALL_OPTIONS, NO, YES, amount


class Delegating(Scripted):
    def _generate(self, messages, *args, **kwargs):
        calls = [
            {"name": "task", "args": {"description": "pay", "subagent_type": name}, "id": name}
            for name in self.turns
            if messages[-1].type == "human"
        ]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", tool_calls=calls))])


def deep_agent(app, options, **amounts):
    paid = []

    @tool
    def wire(amount: int) -> str:
        """Send money."""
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


def test_a_message_leaves_a_subagents_question_and_cancel_ends_it(app):
    g, paid = deep_agent(app, ALL_OPTIONS, rent=[[10]])
    id = waiting(app)[10]
    g.refused(ThreadWaitingError, {"messages": [("user", "any news?")]})
    app.call(g.graph.checkpointer, "cancel", app.status().config)
    assert g.refused(StaleResumeError, Command(resume={id: YES})).reason == "cancelled"
    assert ([m.type for m in g.state().values["messages"]], paid) == (["human", "ai"], [])
