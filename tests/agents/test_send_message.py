"""`status_saver.agents`: a key for each reviewed call, and a message in any state."""

import asyncio
import inspect
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError, StatusSaver, agents, get_answer

from ..support.app import Graph
from ..support.graphs import Boom, chain, config
from .test_agents import APPROVE, EDIT, REJECT, Scripted

HAS_PER_CALL = "interrupt_mode" in inspect.signature(HumanInTheLoopMiddleware).parameters
KINDS = ["batched", "per_call", "tool asks", "hand-built"]
EACH_KIND = pytest.mark.parametrize("kind", KINDS)
AS_ROB = {**config(), "metadata": {"requester": "rob", "answered_by": "rob"}}
AS_ANN = {**config(), "metadata": {"answered_by": "ann"}}


def assert_valid(messages):
    """As a model's API demands: each call is followed at once by its one reply."""
    awaited = []
    for message in messages:
        if message.type == "tool":
            awaited.remove(message.tool_call_id)
        else:
            assert awaited == []
            awaited = [call["id"] for call in getattr(message, "tool_calls", ())]
    assert awaited == []


class Model(Scripted):
    """Pays the amounts in "pay 10 20", and says "done" to anything else."""

    turns: list = []  # noqa: RUF012 (a pydantic field)
    call_id: str = "{turn}-{amount}"

    def _generate(self, messages, *args, **kwargs):
        assert_valid(messages)
        self.turns.append(messages[-1].content)
        words = messages[-1].content.split()
        amounts = words[1:] if words[0] == "pay" else self.before_replying() or []
        calls = [
            {
                "name": "wire",
                "args": {"amount": int(amount)},
                "id": self.call_id.format(turn=len(messages), amount=amount),
            }
            for amount in amounts
        ]
        message = AIMessage("" if calls else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


class Chat(Graph):
    def __init__(self, app, kind, interrupt_on=True, **options):
        if kind == "per_call" and not HAS_PER_CALL:
            pytest.skip("this langchain has only the batched mode")
        self.kind, self.charges, self.runs, self.timeouts = kind, {}, [], []
        self.model = Model()
        self.while_paying = lambda: None

        @tool
        def wire(amount: int) -> str:
            """Send money."""
            if kind in ("tool asks", "hand-built") and not {"yes": 1, "no": 0}[interrupt(amount)]:
                return "withdrawn"
            self.runs.append(amount)
            self.charges.setdefault(get_answer().key, (amount, get_answer().by))
            self.while_paying()
            if amount in self.timeouts:
                self.timeouts.remove(amount)
                raise Boom
            return f"sent {amount}"

        saver = app.saver(**options)
        if kind == "hand-built":
            builder = chain(
                MessagesState,
                greet=lambda state: None,
                brain=lambda state: {"messages": [self.model.invoke(state["messages"])]},
            )
            builder.add_node(ToolNode([wire], handle_tool_errors=False)).add_edge("tools", "brain")
            graph = builder.add_conditional_edges("brain", tools_condition).compile(saver)
        else:
            mode = {"interrupt_mode": kind} if kind == "per_call" else {}
            middleware = [HumanInTheLoopMiddleware(interrupt_on={"wire": interrupt_on}, **mode)]
            middleware *= kind != "tool asks"
            graph = create_agent(self.model, [wire], middleware=middleware, checkpointer=saver)
        super().__init__(app, graph)

    def send(self, text, thread=AS_ROB, **arguments):
        arguments = {"rejection": "no", "durability": self.app.durability, **arguments}
        self.model.turns.clear()
        result = self.app.call(agents, "send_message", self.graph, thread, text, **arguments)
        assert self.model.turns == [getattr(text, "content", text)]
        return result

    def approval(self):
        """Of the first call alone, unless one question is about all."""
        question = self.app.status().interrupts[0]
        if self.kind == "batched":
            answer = {"decisions": [APPROVE] * len(question.value["action_requests"])}
        else:
            answer = APPROVE if self.kind == "per_call" else "yes"
        return Command(resume={question.id: answer})

    def says_hello(self, **arguments):
        """The replies to the calls, once a message has gone through."""
        messages = self.send("hello", **arguments)["messages"]
        assert_valid(messages)
        assert [message.content for message in messages[-2:]] == ["hello", "done"]
        assert (self.app.status().state, self.state().values["messages"]) == ("done", messages)
        replies = sorted((m.tool_call_id, m.content) for m in messages if m.type == "tool")
        kinds = {"rejected": "no", "instead of": "no", "withdrawn": "no", "without a": "closed"}
        return [next((kinds[k] for k in kinds if k in text), text) for _, text in replies]

    @property
    def paid(self):
        return sorted(amount for amount, _ in self.charges.values())


@EACH_KIND
def test_a_new_and_a_finished_thread(app, kind):
    chat = Chat(app, kind)
    assert chat.says_hello() == []
    chat.send(HumanMessage("pay 10"))
    chat.invoke(chat.approval(), AS_ANN)
    assert (chat.says_hello(), list(chat.charges.values())) == (["sent 10"], [(10, "ann")])


@EACH_KIND
def test_a_waiting_thread_has_its_calls_rejected(app, kind):
    chat = Chat(app, kind)
    chat.send("pay 10 20")
    late = chat.approval()
    assert (chat.says_hello(), chat.paid) == (["no", "no"], [])
    assert chat.refused(StaleResumeError, late).reason == "conflict"


@pytest.mark.parametrize("may_reject", [True, False])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_half_approved_thread_keeps_what_was_paid(app, kind, may_reject):
    app.needs_metadata()
    rule = {"authorize": lambda request: may_reject or request.by != request.metadata["requester"]}
    chat = Chat(app, kind, **rule)
    chat.send("pay 10 20")
    chat.invoke(chat.approval(), AS_ANN)
    assert (chat.says_hello(), chat.runs) == (["sent 10", "no" if may_reject else "closed"], [10])
    assert [record.by for record in app.answers()] == ["ann", "rob"][: 1 + may_reject]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("batched", {"interrupt_on": {"allowed_decisions": ["approve"]}}),
        ("per_call", {"interrupt_on": {"allowed_decisions": ["approve"]}}),
        ("tool asks", {}),
        ("hand-built", {}),
    ],
)
def test_a_question_that_has_no_rejection_is_cancelled(app, kind, arguments):
    chat = Chat(app, kind, **arguments)
    chat.send("pay 10")
    assert (chat.says_hello(rejection=None), chat.paid) == (["closed"], [])


@EACH_KIND
def test_an_approved_call_that_failed_is_finished_under_its_key(app, kind):
    chat = Chat(app, kind)
    chat.send("pay 10")
    chat.timeouts += [10, 10]
    chat.fail(chat.approval(), AS_ANN)
    with pytest.raises(Boom):
        chat.send("lost", finish_approved=True)
    assert chat.says_hello(finish_approved=True) == ["sent 10"]
    assert list(chat.charges.values()) == [(10, "ann")]


def test_the_caller_may_close_a_failed_call_and_its_siblings_result_stays(app):
    chat = Chat(app, "batched")
    chat.send("pay 10 20")
    both_have_begun = threading.Barrier(2, timeout=10)
    chat.while_paying = both_have_begun.wait
    chat.timeouts.append(20)
    chat.fail(chat.approval())
    assert chat.says_hello() == ["sent 10", "closed"]
    assert sorted(chat.runs) == [10, 20]


@pytest.mark.parametrize("finish", [True, False])
@pytest.mark.parametrize("stop", ["closed stream", "breakpoint"])
def test_approved_calls_that_have_not_run(app, stop, finish):
    chat = Chat(app, "batched")
    chat.send("pay 10")
    if stop == "breakpoint":
        chat.invoke(chat.approval(), interrupt_before=["tools"])
    else:
        stream = chat.stream(chat.approval(), durability="sync")
        next(stream)
        stream.close()
    expected = (["sent 10"], [10]) if finish else (["closed"], [])
    assert (chat.says_hello(finish_approved=finish), chat.paid) == expected


def test_a_call_that_the_model_made_after_an_approval_is_not_approved(app):
    chat = Chat(app, "batched")
    chat.send("pay 10")
    chat.model.before_replying = lambda: ["20"]
    chat.invoke(chat.approval(), interrupt_after=["model"])
    chat.model.before_replying = lambda: None
    assert (chat.says_hello(), chat.paid) == (["sent 10", "closed"], [10])


def test_a_message_passes_no_breakpoint_of_the_agent(app):
    chat = Chat(app, "batched")
    chat.graph.interrupt_before_nodes = ["tools"]
    chat.send("pay 10")
    chat.invoke(chat.approval())
    assert (chat.says_hello(), chat.paid) == (["closed"], [])


@EACH_KIND
def test_a_thread_whose_model_failed(app, kind):
    chat = Chat(app, kind)
    chat.send("pay 10")
    chat.model.before_replying = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        chat.invoke(chat.approval())
    chat.model.before_replying = lambda: None
    assert (chat.says_hello(), chat.runs) == (["sent 10"], [10])


@EACH_KIND
@pytest.mark.parametrize("then", [None, "an edit"])
def test_a_cancelled_thread(app, kind, then):
    chat = Chat(app, kind)
    chat.send("pay 10")
    app.call(app.saver(), "cancel", "t")
    if then:
        chat.update({"messages": [("user", "a note")]})
    assert (chat.says_hello(), chat.paid) == (["closed"], [])


def test_a_review_that_was_malformed_is_cancelled(app):
    chat = Chat(app, "batched")
    chat.send("pay 10 20")
    with pytest.raises(ValueError, match="decisions"):
        chat.resume({"decisions": [APPROVE]})
    assert (chat.says_hello(), chat.paid) == (["closed", "closed"], [])


def test_a_message_waits_for_a_tool_that_is_running(app):
    chat = Chat(app, "batched")
    chat.send("pay 10")
    is_paying, may_return = threading.Event(), threading.Event()
    chat.while_paying = lambda: [is_paying.set(), may_return.wait(10)]
    approving = app.background(chat.invoke, chat.approval())
    assert is_paying.wait(10)
    threading.Timer(0.1, may_return.set).start()
    messages = app.call(agents, "send_message", chat.graph, config(), "hello")["messages"]
    approving.result()
    assert [message.content for message in messages[2:]] == ["sent 10", "done", "hello", "done"]
    assert chat.runs == [10]


@EACH_KIND
@pytest.mark.parametrize("side", ["ainvoke"])
def test_a_run_that_the_user_stopped_in_the_middle_of_a_tool(app, kind):
    chat = Chat(app, kind)
    chat.send("pay 10")
    is_paying, may_return = threading.Event(), threading.Event()
    chat.while_paying = lambda: [is_paying.set(), may_return.wait(10)]
    approval = chat.approval()

    async def approve_and_stop():
        run = asyncio.ensure_future(chat.graph.ainvoke(approval, AS_ANN, durability=app.durability))
        await asyncio.to_thread(is_paying.wait, 10)
        run.cancel()
        may_return.set()
        await asyncio.wait([run])

    app.wait(approve_and_stop())
    assert (chat.says_hello(), chat.runs) == (["closed"], [10])


def test_a_tool_that_raises_on_a_rejection_is_closed(app):
    chat = Chat(app, "tool asks")
    chat.send("pay 10")
    assert (chat.says_hello(rejection=lambda question: "never"), chat.paid) == (["closed"], [])


def test_a_message_that_is_not_sent_leaves_the_requester_on_record(app):
    app.needs_metadata()
    chat = Chat(app, "batched")
    chat.send("pay 10")
    chat.timeouts += [10, 10]
    chat.fail(chat.approval(), AS_ANN)
    with pytest.raises(Boom):
        chat.send("lost", {**config(), "metadata": {"requester": "cy"}}, finish_approved=True)
    assert app.status().metadata == {"requester": "rob"}


@pytest.mark.parametrize("call_id", ["{turn}-{amount}", "same"])
def test_each_reviewed_call_has_a_key_of_its_own(app, call_id):
    chat = Chat(app, "batched")
    chat.model.call_id = call_id
    chat.send("pay 10 20")
    chat.invoke(chat.approval(), AS_ANN)
    key = app.answers()[0].key
    suffixes = ["same-0", "same-1"] if call_id == "same" else ["1-10", "1-20"]
    assert chat.charges == {
        f"{key}-{suffixes[0]}": (10, "ann"),
        f"{key}-{suffixes[1]}": (20, "ann"),
    }


def test_an_edited_call_has_its_key_and_the_record_stays_private(app):
    chat = Chat(app, "batched")
    chat.send("pay 10 20")
    result = chat.resume({"decisions": [EDIT, REJECT]})
    assert (chat.paid, list(result)) == ([5], ["messages"])


@pytest.mark.skipif(not HAS_PER_CALL, reason="this langchain may lack `when`")
def test_a_call_that_nobody_reviewed_has_no_answer(app):
    large = {"allowed_decisions": ["approve"], "when": lambda r: r.tool_call["args"]["amount"] > 10}
    chat = Chat(app, "batched", interrupt_on=large)
    chat.send("pay 20")
    chat.invoke(chat.approval())
    with pytest.raises(LookupError, match="found no answer"):
        chat.send("pay 5")


def test_a_message_keeps_the_threads_metadata_unless_it_passes_other_values(app):
    app.needs_metadata()
    chat = Chat(app, "batched")
    chat.send("pay 10", {**config(), "metadata": {"tenant": "acme", "team": "a", "note": 1}})
    chat.send("pay 20", {**config(), "metadata": {"team": "b", "note": None}})
    assert app.status().metadata == {"tenant": "acme", "team": "b"}


@EACH_KIND
def test_a_streamed_message_yields_the_new_turn_only(app, kind):
    chat = Chat(app, kind)
    chat.send("pay 10")
    arguments = (chat.graph, config(), "hello", "no")
    chunks = app.iterate(agents, "stream_message", *arguments, stream_mode="messages")
    assert [message.content for message, _ in chunks] == ["done"]
    assert (chat.says_hello(), chat.paid) == (["no"], [])


def test_a_client_that_hangs_up_frees_the_thread(app):
    chat = Chat(app, "batched", lock_timeout=0)
    chunks = app.iterate(agents, "stream_message", chat.graph, config(), "hi", stream_mode="values")
    next(chunks)
    chunks.close()
    assert app.status().reason != "running"
    assert chat.invoke(None)["messages"][-1].content == "done"


@pytest.mark.parametrize("store", ["memory"])
def test_wrong_arguments_are_named(app):
    chat = Chat(app, "batched")
    bare = chain(MessagesState, n=lambda state: None).compile(checkpointer=app.inner)
    no_chat = chain(n=lambda state: None).compile(checkpointer=StatusSaver(app.inner))
    for arguments, problem in [
        ((bare, config(), "hi"), "StatusSaver"),
        ((no_chat, config(), "hi"), "'messages'"),
        ((chat.graph, "hi", config()), "its config, and then the message"),
        ((chat.graph, config(), {"messages": []}), "must be text"),
        ((chat.graph, {}, "hi"), "thread_id"),
    ]:
        with pytest.raises(TypeError, match=problem):
            app.call(agents, "send_message", *arguments)
