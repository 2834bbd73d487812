"""An agent that wires money behind LangChain's review middleware, whose rules a test can change.

`python -m tests.support.teller PATH` writes a dump of `pause_all`. The one in tests/stores was made
by 0.4.0, with its `ReviewMiddleware` as `kind`.
"""

import contextlib
import inspect
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.types import Command

from status_saver import get_answer

from .app import App, Graph
from .graphs import Boom, config

HAS_PER_CALL = "interrupt_mode" in inspect.signature(HumanInTheLoopMiddleware).parameters
needs_rules = pytest.mark.skipif(not HAS_PER_CALL, reason="this langchain may lack `when`")
APPROVE = {"type": "approve"}
REJECT = {"type": "reject", "message": "no"}
RESPOND = {"type": "respond", "message": "done by hand"}


def edit_to(amount):
    return {"type": "edit", "edited_action": {"name": "wire", "args": {"amount": amount}}}


class Payer(BaseChatModel):
    """Given "pay 10 20, 30", it wires 10 and 20 at once, then 30, and then says "done"."""

    delegates: bool = False
    id_prefix: str = "c"
    before_done: Callable = lambda: None

    @property
    def _llm_type(self):
        return "payer"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        start = max(n for n, message in enumerate(messages) if message.type == "human")
        order = messages[start].content
        turns = order.removeprefix("pay").split(",") if order.startswith("pay") else []
        turn = sum(message.type == "ai" for message in messages[start:])
        if self.delegates:
            wanted = [("delegate", {"order": order})] if turns and not turn else []
        else:
            amounts = turns[turn].split() if turn < len(turns) else []
            wanted = [("wire", {"amount": int(amount)}) for amount in amounts]
        if not wanted:
            self.before_done()
        calls = [
            {"name": name, "args": args, "id": f"{self.id_prefix}{len(messages)}-{n}"}
            for n, (name, args) in enumerate(wanted)
        ]
        message = AIMessage("" if calls else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


class Teller(Graph):
    """`limit` is the largest amount that needs no review. `deploy` builds the agent again."""

    def __init__(self, app, mode="batched", *, subagent=False, retries=None, **options):
        if (mode == "per_call" or retries) and not HAS_PER_CALL:
            pytest.skip("this langchain has only the batched mode, and its retries swallow a pause")
        self.app, self.mode, self.subagent, self.retries = app, mode, subagent, retries
        self.kind = options.pop("kind", HumanInTheLoopMiddleware)
        self.options, self.limit, self.model = options, 0, Payer()
        self.runs = []  # the amount and the key, or None, of each time that the tool ran
        self.while_paying = lambda amount: None
        self.deploy()

    def deploy(self, rule=(), *, reviews=True):
        @tool
        def wire(amount: int) -> str:
            """Send money."""
            key = None
            with contextlib.suppress(LookupError):
                key = get_answer().key
            self.runs.append((amount, key))
            self.while_paying(amount)
            return f"sent {amount}"

        @tool
        def delegate(order: str) -> str:
            """Have the clerk pay."""
            return clerk.invoke({"messages": [("user", order)]})["messages"][-1].content

        decisions = ["approve", "edit", "reject", *["respond"] * HAS_PER_CALL]
        when = lambda request: request.tool_call["args"]["amount"] > self.limit  # noqa: E731
        rules = {"wire": {"allowed_decisions": decisions, "when": when, **dict(rule or ())}}
        mode = {"interrupt_mode": self.mode} if self.mode == "per_call" else {}
        middleware = [self.kind({} if rule is None else rules, **mode)] if reviews else []
        retry = [ToolRetryMiddleware(initial_delay=0, jitter=False)] if self.retries else []
        middleware = retry + middleware if self.retries == "outside" else middleware + retry
        saver = self.app.saver(**self.options)
        if self.subagent:
            clerk = create_agent(self.model, [wire], middleware=middleware)
            boss = Payer(delegates=True)
            self.graph = create_agent(boss, [delegate], middleware=retry, checkpointer=saver)
        else:
            self.graph = create_agent(self.model, [wire], middleware=middleware, checkpointer=saver)

    def order(self, text, thread=None, **kwargs):
        return self.invoke({"messages": [("user", text)]}, thread or config(), **kwargs)

    def decision(self, *decisions, thread=None):
        """For the earliest waiting call."""
        listed = self.app.status(thread or config()).interrupts
        question = min(listed, key=lambda question: question.value.get("tool_call_id", ""))
        answer = {"decisions": list(decisions)} if self.mode == "batched" else decisions[0]
        return Command(resume={question.id: answer})

    def decide(self, *decisions):
        """One decision for each waiting call, in the order of the calls."""
        if self.mode == "batched":
            return self.invoke(self.decision(*decisions))
        return [self.invoke(self.decision(decision)) for decision in decisions][-1]

    @property
    def paid(self):
        return sorted(amount for amount, _ in self.runs)


STORED = {"waits": False, "failed": False, "subagent waits": True, "subagent failed": True}


def pause_all(app, **options):
    """Returns the key with which each failed call was made."""
    keys = {}
    for name, subagent in STORED.items():
        teller = Teller(app, subagent=subagent, **options)
        teller.order("pay 10", config(name))
        if name.endswith("failed"):
            teller.while_paying = _time_out
            with contextlib.suppress(Boom):
                teller.invoke(teller.decision(APPROVE, thread=config(name)), config(name))
            keys[name] = teller.runs[0][1]
    return keys


def _time_out(amount):
    raise Boom


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        App("sqlite", f"{folder}/db", False, "sync") as app,
    ):
        print(pause_all(app))
        Path(sys.argv[1]).write_text("\n".join(app.inner.conn.iterdump()) + "\n")
