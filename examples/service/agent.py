"""An agent that pays bills, each with a person's approval. Put your own model and bank in here."""

import asyncio
import re
import uuid
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.pregel import Pregel

from status_saver import StatusSaver


class ScriptedModel(BaseChatModel):
    """Reads "pay 300 to ACME and 20 to Initech", and makes one call for each, in turn."""

    _llm_type = "scripted"

    def bind_tools(self, tools: Any, **kwargs: Any) -> BaseChatModel:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        last = max(n for n, message in enumerate(messages) if message.type == "human")
        bills = re.findall(r"(?i)(?<!\S)(\d+) to (.+?)(?: and |$)", messages[last].text)
        settled = sum(message.type == "tool" for message in messages[last:])
        calls = [
            {"name": "pay", "args": {"amount": int(amount), "to": to}, "id": uuid.uuid4().hex}
            for amount, to in bills[settled : settled + 1]
        ]
        text = "" if calls else "That is all." if bills else 'Try "pay 300 to ACME".'
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text, tool_calls=calls))])


async def transfer(amount: int, to: str, idempotency_key: str) -> None:
    await asyncio.sleep(1)  # the bank


@tool
async def pay(amount: int, to: str, runtime: ToolRuntime) -> str:
    """Pay a bill."""
    # If a worker dies in here, the sweep runs the tool again, in a task of the same namespace.
    await transfer(amount, to, idempotency_key=runtime.config["configurable"]["checkpoint_ns"])
    return f"Paid {amount} to {to}."


def build_agent(saver: StatusSaver) -> Pregel:
    review = {
        "allowed_decisions": ["approve", "reject"],
        "description": lambda call, state, runtime: "Pay {amount} to {to}?".format(**call["args"]),
    }
    middleware = [HumanInTheLoopMiddleware(interrupt_on={"pay": review})]
    return create_agent(ScriptedModel(), [pay], middleware=middleware, checkpointer=saver)
