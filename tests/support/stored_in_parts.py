"""Threads for the dumps from 0.5.0 on: a `ToolNode`'s progress in parts, and a failed retry."""

import contextlib

from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from .graphs import Boom, ask, chain, config, fails

CALLS = [{"name": "pay", "args": {"amount": n}, "id": f"call-{n}"} for n in range(7)]


def tools(app, paid):
    def pay(amount: int) -> str:
        """Pay."""
        paid.append((amount, interrupt(amount)))
        return f"paid {amount}"

    return app.compile(chain(MessagesState, tools=ToolNode([pay])))


def approve_next(g):
    (question,) = g.app.status("many calls").interrupts
    return g.resume({question.id: "yes"}, config("many calls"))


def pause_all(app):
    g = tools(app, [])
    g.invoke({"messages": [AIMessage("", tool_calls=CALLS)]}, config("many calls"))
    for _ in CALLS[1:]:
        approve_next(g)
    g = app.compile(chain(gate=ask("pay"), pay=fails(2)))
    for input in ({"log": []}, Command(resume="yes"), None):
        with contextlib.suppress(Boom):
            g.invoke(input, config("retried"))


def check_and_finish_all(app):
    result = approve_next(tools(app, paid := []))
    assert paid == [(6, "yes")]
    assert [message.content for message in result["messages"][1:]] == [
        f"paid {n}" for n in range(7)
    ]
    assert app.status("retried").state == "failed"
    g = app.compile(chain(gate=ask("pay"), pay=fails(0)))
    assert g.invoke(None, config("retried")) == {"log": ["pay=yes"]}
