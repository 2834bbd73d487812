"""An agent that pays bills, each with a person's approval. Put your own model in here."""

import asyncio
import os
import unicodedata
import uuid
from decimal import Decimal
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.pregel import Pregel

from status_saver import AnswerRequest, StatusSaver, get_answer

from .bank import transfer
from .bills import Bill

BANK_SECONDS = float(os.environ.get("BANK_SECONDS", 20))  # how long to wait for its reply


def request_for(text: str, bills: list[Bill]) -> HumanMessage:
    """Amounts travel as text, which keeps them exact. Equal bills differ in their references."""
    as_json = [{**bill.model_dump(mode="json"), "reference": uuid.uuid4().hex} for bill in bills]
    return HumanMessage(text, additional_kwargs={"bills": as_json})


def bills_in(message: BaseMessage) -> list[dict[str, str]]:
    return message.additional_kwargs.get("bills", [])


class ScriptedModel(BaseChatModel):
    """Stands in for a model. It calls `pay` for each bill of the last request, one at a time."""

    _llm_type = "scripted"

    def bind_tools(self, tools: Any, **kwargs: Any) -> BaseChatModel:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        last = max(n for n, message in enumerate(messages) if message.type == "human")
        bills = bills_in(messages[last])
        settled = sum(message.type == "tool" for message in messages[last:])
        calls = [
            {"name": "pay", "args": bill, "id": uuid.uuid4().hex}
            for bill in bills[settled : settled + 1]
        ]
        text = "" if calls else "That is all." if bills else 'Try "pay 300 to ACME".'
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text, tool_calls=calls))])


@tool
async def pay(amount: Decimal, to: str, reference: str = "") -> str:
    """Pay a bill."""
    # If a worker dies in here, the sweep runs the tool again, with the same key.
    await asyncio.wait_for(transfer(amount, to, idempotency_key=get_answer().key), BANK_SECONDS)
    return f"Paid {amount} to {to}."


def may_answer(request: AnswerRequest) -> bool:
    """Nobody approves their own request. Anybody may reject one."""
    approves = any(decision["type"] != "reject" for decision in request.answer["decisions"])
    is_own = person(request.by) == person(request.metadata.get("requester", ""))
    return not (approves and is_own)


def person(name: str) -> str:
    """Names are typed here, so "Ann Lee" is also "ann  lee". A login would give an exact id."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in folded if char.isprintable() and not char.isspace())


def build_agent(saver: StatusSaver) -> Pregel:
    review = {
        "allowed_decisions": ["approve", "reject"],
        "description": lambda call, state, runtime: "Pay {amount} to {to}?".format(**call["args"]),
    }
    middleware = [HumanInTheLoopMiddleware(interrupt_on={"pay": review})]
    return create_agent(ScriptedModel(), [pay], middleware=middleware, checkpointer=saver)
