"""langchain's agents, with approval and call-limit middleware, on a scripted model."""

from collections.abc import Callable
from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ToolCallLimitMiddleware,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, ThreadWaitingError

from ..support.app import Graph
from ..support.graphs import Boom, chain, fails

APPROVE = {"type": "approve"}
REJECT = {"type": "reject", "message": "no"}
EDIT = {"type": "edit", "edited_action": {"name": "wire", "args": {"amount": 5}}}


class Scripted(BaseChatModel):
    turns: list
    before_replying: Callable = lambda: None

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        turn = sum(isinstance(message, AIMessage) for message in messages)
        amounts = self.turns[turn] if turn < len(self.turns) else []
        if not amounts:
            self.before_replying()
        calls = [{"name": "wire", "args": {"amount": a}, "id": f"{turn}-{a}"} for a in amounts]
        message = AIMessage("" if calls else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def bank(app, *turns, before_paying=lambda: None, before_replying=lambda: None, **options):
    paid = []

    @tool
    def wire(amount: int) -> str:
        """Send money."""
        before_paying()
        paid.append(amount)
        return "sent"

    middleware = [
        HumanInTheLoopMiddleware(interrupt_on={"wire": True}),
        ModelCallLimitMiddleware(run_limit=5),
        ToolCallLimitMiddleware(run_limit=5),
    ]
    agent = create_agent(
        Scripted(turns=turns, before_replying=before_replying),
        [wire],
        middleware=middleware,
        checkpointer=app.saver(**options),
    )
    g = Graph(app, agent)
    (question,) = g.invoke({"messages": [("user", "pay the bills")]})["__interrupt__"]
    return g, paid, question.id


@pytest.mark.parametrize(("decision", "expected"), [(APPROVE, [10]), (EDIT, [5]), (REJECT, [])])
@pytest.mark.parametrize("on", [False, True])
def test_a_decision_is_carried_out(app, decision, expected, on):
    g, paid, id = bank(app, [10], require_ids=on, match_questions=on, protect_pauses=on)
    answer = {"decisions": [decision]}
    assert g.resume({id: answer} if on else answer)["messages"][-1].content == "done"
    assert paid == expected


def test_parallel_calls_each_get_their_decision(app):
    g, paid, _ = bank(app, [10, 20, 30])
    g.resume({"decisions": [APPROVE, REJECT, EDIT]})
    assert sorted(paid) == [5, 10]


def test_a_double_click_does_not_approve_the_next_call(app):
    g, paid, id = bank(app, [10], [9000])
    click = Command(resume={id: {"decisions": [APPROVE]}})
    g.invoke(click)
    g.refused(StaleResumeError, click)
    assert paid == [10]


def test_a_job_sent_again_after_the_tool_failed_pays_once(app):
    g, paid, _ = bank(app, [10], [9000], before_paying=fails())
    with pytest.raises(Boom):
        g.resume({"decisions": [APPROVE]})
    g.refused(StaleResumeError, Command(resume={"decisions": [REJECT]}))
    assert "__interrupt__" in g.resume({"decisions": [APPROVE]})
    assert paid == [10]


def test_malformed_decisions_can_be_corrected(app):
    g, paid, _ = bank(app, [10, 20])
    with pytest.raises(ValueError, match="decisions"):
        g.resume({"decisions": [APPROVE]})
    g.resume({"decisions": [REJECT, APPROVE]})
    assert paid == [20]


def test_a_deadline_rejects_and_leaves_every_tool_call_with_a_reply(app):
    g, paid, _ = bank(app, [10, 20])
    (thread,) = app.threads("waiting", older_than=timedelta(0))
    (question,) = thread.interrupts
    decisions = [{"type": "reject"} for _ in question.value["action_requests"]]
    messages = g.resume({question.id: {"decisions": decisions}}, thread.config)["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "tool", "ai"]
    assert paid == []


def asking_agent(app):
    """Its tool asks by itself, so the waiting Send holds the tool call."""
    paid = []

    @tool
    def wire(amount: int) -> str:
        """Send money."""
        interrupt(amount)
        paid.append(amount)
        return "sent"

    saver = app.saver(protect_pauses=True)
    g = Graph(app, create_agent(Scripted(turns=[[5]]), [wire], checkpointer=saver))
    g.invoke({"messages": [("user", "pay the bill")]})
    return g, paid


@pytest.mark.parametrize("how", ["update_state", "Command"])
def test_an_edit_of_a_waiting_tool_call_is_refused(app, how):
    g, paid = asking_agent(app)
    call = {"name": "wire", "args": {"amount": 900}, "id": "0-5"}
    edit = {"messages": [AIMessage("", id=g.state().values["messages"][-1].id, tool_calls=[call])]}
    with pytest.raises(ThreadWaitingError, match="pending Send"):
        g.update(edit) if how == "update_state" else g.invoke(Command(update=edit))
    messages = g.answer(5, "yes")["messages"]
    assert paid == [messages[1].tool_calls[0]["args"]["amount"]] == [5]


@pytest.mark.parametrize("how", ["update_state", "Command"])
def test_a_message_can_be_added_beside_a_waiting_tool_call(app, how):
    g, paid = asking_agent(app)
    sends = app.stored()[0][0]["channel_values"]["__pregel_tasks"]
    if "state" in sends[0].arg:
        pytest.skip("this langchain copies the whole state into the Send")
    edit = {"messages": [("user", "thanks")]}
    g.update(edit) if how == "update_state" else g.invoke(Command(update=edit))
    assert "thanks" in [message.content for message in g.answer(5, "yes")["messages"]]
    assert paid == [5]


@pytest.mark.parametrize("fails_in", ["before_replying", "before_paying"])
def test_a_message_is_taken_after_the_model_has_failed_but_not_after_the_tool(app, fails_in):
    g, paid, id = bank(app, [10], **{fails_in: fails()})
    g.fail(Command(resume={id: {"decisions": [APPROVE]}}))
    hello = {"messages": [("user", "hello?")]}
    if fails_in == "before_paying":
        assert g.refused(ThreadWaitingError, hello).reason == "unfinished"
    else:
        texts = [message.content for message in g.invoke(hello)["messages"][2:]]
        assert (texts, paid) == (["sent", "hello?", "done"], [10])


@pytest.mark.parametrize("next_node", ["brain", "pay"])
def test_a_hand_built_agent_takes_a_message_only_if_its_model_is_next(app, next_node):
    def tools(state):
        return {"messages": [ToolMessage(interrupt("wire"), tool_call_id="0-10")]}

    model = Scripted(turns=[[10]], before_replying=fails())
    builder = chain(MessagesState, brain=lambda s: {"messages": [model.invoke(s["messages"])]})
    builder.add_node(tools).add_node("pay", fails()).add_edge("tools", next_node)
    g = app.compile(builder.add_conditional_edges("brain", tools_condition))
    g.invoke({"messages": [("user", "pay")]})
    g.fail(Command(resume="yes"))
    hello = {"messages": [("user", "hello?")]}
    if next_node == "pay":
        assert g.refused(ThreadWaitingError, hello).reason == "unfinished"
    else:
        assert g.invoke(hello)["messages"][-1].content == "done"


def test_recover_leaves_a_thread_whose_answer_another_agent_took(app, caplog):
    def other_tool():
        """Book leave."""

    if app.kind not in ("memory", "sqlite", "postgres", "pool"):
        pytest.skip("recover needs a lock")
    g, paid, id = bank(app, [10])
    stream = g.stream(Command(resume={id: {"decisions": [APPROVE]}}), durability="sync")
    next(stream)
    stream.close()
    middleware = [
        HumanInTheLoopMiddleware(interrupt_on={"wire": True}),
        ModelCallLimitMiddleware(run_limit=5),
        ToolCallLimitMiddleware(run_limit=5),
    ]
    other = create_agent(
        Scripted(turns=[]), [other_tool], middleware=middleware, checkpointer=app.saver()
    )
    assert Graph(app, other).recover() is False and "any_graph=True" in caplog.text
    assert (g.recover(), paid) == (True, [10])
