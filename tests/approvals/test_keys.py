"""`get_answer`: one question has one idempotency key."""

import re
import threading
from datetime import datetime

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, Send, interrupt

from status_saver import get_answer

from ..support.graphs import NUMBERED_IDS, Boom, State, chain, config, fails

SAFE = {
    "require_ids": True,
    "match_questions": True,
    "protect_pauses": True,
    "protect_answers": True,
}
ANY_OPTIONS = pytest.mark.parametrize("options", [{}, SAFE], ids=["default", "safe"])
RETRY = RetryPolicy(initial_interval=0, jitter=False, retry_on=Boom)


class Till:
    """Records what `get_answer` returns after each question."""

    def __init__(self, *questions, then=lambda: None):
        self.questions = questions
        self.then = then
        self.records = []

    def node(self, state=None):
        for question in self.questions:
            interrupt(question)
            self.records.append(get_answer())
        self.then()

    @property
    def keys(self):
        return list(dict.fromkeys(record.key for record in self.records))


def by(name):
    return {**config(), "metadata": {"answered_by": name}}


def answer_next(app, g, answer, name="ann"):
    (question,) = app.status().interrupts
    return g.resume({question.id: answer}, by(name))


@ANY_OPTIONS
def test_the_node_gets_the_record_of_the_audit_trail(app, options):
    till = Till("Pay 10?")
    answer_next(app, app.start(chain(pay=till.node), **options), "yes")
    (record,) = till.records
    assert (record.question, record.answer, record.by) == ("Pay 10?", "yes", "ann")
    assert isinstance(record.at, datetime)
    assert re.fullmatch("[0-9a-f]{32}", record.key)
    assert [(listed, listed.key) for listed in app.answers()] == [(record, record.key)]


@ANY_OPTIONS
@pytest.mark.parametrize("where", ["node", "subgraph", "task"])
def test_each_question_of_a_task_keeps_its_own_key_and_approver(app, options, where):
    till = Till(10, 20, 30)

    def calls_a_task(state):
        task(till.node)().result()

    if where == "task" and app.is_async:

        async def ask():
            till.node()

        async def calls_a_task(state):
            await task(ask)()

    nodes = {"node": till.node, "subgraph": chain(pay=till.node).compile(), "task": calls_a_task}
    g = app.start(chain(pay=nodes[where]), **options)
    for name in ("ann", "bob", "cy"):
        answer_next(app, g, "yes", name)
    seen = [(record.question, record.by) for record in till.records]
    first, second, third = (10, "ann"), (20, "bob"), (30, "cy")
    assert seen == [first, first, second, first, second, third]
    assert len(till.keys) == 3
    assert [record.key for record in app.answers()] == till.keys


@ANY_OPTIONS
def test_whoever_continues_a_failed_run_gets_the_same_key_and_approver(app, options):
    till = Till("Pay 10?", then=fails())
    g = app.start(chain(pay=till.node), **options)
    with pytest.raises(Boom):
        answer_next(app, g, "yes")
    g.invoke(None, by("the sweep"))
    assert [(record.key, record.by) for record in till.records] == [(till.keys[0], "ann")] * 2


@ANY_OPTIONS
def test_a_correction_keeps_the_key(app, options):
    till = Till("Who?", "How much?", then=fails())
    g = app.start(chain(pay=till.node), **options)
    answer_next(app, g, "ACME")
    with pytest.raises(Boom):
        answer_next(app, g, 10)
    answer_next(app, g, 20)
    who, amount = till.keys
    assert till.records[-1].answer == 20
    listed = [(record.key, record.outcome) for record in app.answers()]
    assert listed == [(who, "used"), (amount, "replaced"), (amount, "used")]


def test_an_edit_keeps_the_keys(app):
    till = Till(10, 20, then=fails())
    g = app.start(chain(pay=till.node), **SAFE)
    answer_next(app, g, "yes")
    g.update({"log": ["a note"]})
    with pytest.raises(Boom):
        answer_next(app, g, "yes")
    g.update({"log": ["the bank was down"]})
    g.invoke(None)
    assert len(till.records) == 5
    assert [record.key for record in app.answers()] == till.keys


@pytest.mark.parametrize("again", ["yes", "no"])
def test_a_replay_or_fork_of_the_question_keeps_the_key(app, again):
    till = Till("Pay 10?")
    g = app.start(chain(pay=till.node), protect_answers=again != "yes")
    paused = g.state()
    for answer in ("yes", again):
        g.resume({paused.interrupts[0].id: answer}, paused.config)
    assert [record.answer for record in till.records] == ["yes", again]
    assert len(till.keys) == 1


@ANY_OPTIONS
def test_a_retry_policy_keeps_the_key(app, options):
    till = Till("Pay 10?", then=fails())
    builder = StateGraph(State).add_node("pay", till.node, retry_policy=RETRY)
    answer_next(app, app.start(builder.add_edge(START, "pay"), **options), "yes")
    assert (len(till.records), len(till.keys)) == (2, 1)


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("retry_policy", [None, RETRY])
def test_a_subgraph_without_checkpoints_keeps_the_key(app, retry_policy):
    if retry_policy and not NUMBERED_IDS:
        pytest.skip("in such a subgraph, a retry asks again before LangGraph 1.2.20")
    till = Till("Pay 10?", then=fails())
    child = StateGraph(State).add_node("pay", till.node, retry_policy=retry_policy)
    g = app.start(chain(team=child.add_edge(START, "pay").compile(checkpointer=False)))
    if retry_policy:
        answer_next(app, g, "yes")
    else:
        with pytest.raises(Boom):
            answer_next(app, g, "yes")
        g.invoke(None)
    assert [record.key for record in till.records] == [app.answers()[0].key] * 2


def test_a_changed_question_and_another_thread_have_other_keys(app):
    till = Till("Pay 10?", then=fails())
    g = app.start(chain(pay=till.node), **SAFE)
    with pytest.raises(Boom):
        answer_next(app, g, "yes")
    till.questions = ["Pay 20?"]
    g.invoke(None)
    answer_next(app, g, "yes")
    (question,) = g.invoke({"log": []}, config("other"))["__interrupt__"]
    g.resume({question.id: "yes"}, config("other"))
    assert len(till.keys) == 3


def test_an_answer_that_was_stored_unwrapped_has_a_stable_key(app):
    blip = fails()
    keys = []

    def pay(state):
        interrupt("Pay 10?")
        if wrapped:
            keys.append(get_answer().key)
            assert (get_answer().answer, get_answer().by) == ("yes", None)
            blip()
        interrupt("Ship it?")
        keys.append(get_answer().key)

    wrapped = False
    app.start(chain(pay=pay), bare=True).resume("yes")
    wrapped = True
    g = app.compile(chain(pay=pay))
    g.fail(None)
    g.invoke(None)
    answer_next(app, g, "ship")
    assert len(keys) == 4
    assert keys[0] == keys[1] == keys[2] != keys[3]


def tool_calls(*amounts):
    calls = [{"name": "pay", "args": {"amount": n}, "id": f"call-{n}"} for n in amounts]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def test_each_call_of_a_tool_node_sees_its_own_answer(app):
    charges = {}
    in_order = threading.Lock()

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        with in_order:
            interrupt(amount)
        charges.setdefault(get_answer().key, (amount, get_answer().question))
        return "paid"

    g = app.compile(chain(MessagesState, tools=ToolNode([pay])), **SAFE)
    g.invoke(tool_calls(1, 2, 3))
    for _ in range(3):
        answer_next(app, g, "yes")
    assert sorted(charges.values()) == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("amounts", [(1,), (1, 2)])
def test_one_call_for_each_task_gets_no_warning(app, amounts):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        return interrupt(amount)

    def route(state):
        calls = state["messages"][-1].tool_calls
        return [Send("tools", [call]) for call in calls] if len(calls) > 1 else "tools"

    builder = StateGraph(MessagesState).add_node("tools", ToolNode([pay]))
    g = app.compile(builder.add_conditional_edges(START, route))
    for question in g.invoke(tool_calls(*amounts))["__interrupt__"]:
        g.resume({question.id: "paid"})
    assert app.status().state == "done"


@pytest.mark.parametrize("where", ["before the question", "a later node", "a subgraph"])
def test_an_answer_is_seen_only_where_it_was_delivered(app, where):
    errors = []

    def look(state=None):
        with pytest.raises(LookupError, match="has not returned one in this node") as caught:
            get_answer()
        errors.append(caught.value)

    def gate(state):
        if where == "before the question":
            look()
        interrupt("Pay 10?")
        if where == "a subgraph":
            chain(look=look).compile().invoke({"log": []})

    later = look if where == "a later node" else lambda state: None
    answer_next(app, app.start(chain(gate=gate, later=later)), "yes")
    assert len(errors) == (2 if where == "before the question" else 1)


def test_the_error_names_an_unwrapped_saver_or_a_call_outside_a_graph(app):
    g = app.start(chain(pay=Till("Pay 10?").node), bare=True)
    with pytest.raises(LookupError, match=r"checkpointer=StatusSaver\(inner\)"):
        g.invoke(Command(resume="yes"))
    with pytest.raises(LookupError, match="outside a graph"):
        get_answer()


@ANY_OPTIONS
def test_an_earlier_answer_keeps_its_key_after_a_later_answer_was_taken_back(app, options):
    outage = []

    def pay(state):
        interrupt("first")
        till.records.append(get_answer())
        if outage:
            raise outage.pop()
        interrupt("second")

    till = Till()
    g = app.start(chain(pay=pay), **options)
    answer_next(app, g, "yes")
    outage.append(Boom)
    with pytest.raises(Boom):
        answer_next(app, g, "yes", "bob")
    for _ in range(2):
        g.invoke(None)
    assert len(till.records) >= 3
    assert {(record.key, record.by) for record in till.records} == {(app.answers()[0].key, "ann")}
