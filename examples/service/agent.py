"""An agent that pays bills, each with a person's approval. Put your own model and bank in here."""

import asyncio
import re
import uuid
from typing import Any, NotRequired

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.pregel import Pregel

from status_saver import StatusSaver, get_answer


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


class ReviewedState(AgentState):
    approval_key: NotRequired[str]


class Review(HumanInTheLoopMiddleware):
    """The middleware asks in one node and the tool runs in another, so the state has the key."""

    state_schema = ReviewedState

    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        update = super().after_model(state, runtime)
        return update and {**update, "approval_key": get_answer().key}


async def transfer(amount: int, to: str, idempotency_key: str) -> None:
    await asyncio.sleep(1)  # the bank


@tool
async def pay(amount: int, to: str, runtime: ToolRuntime) -> str:
    """Pay a bill."""
    # If a worker dies in here, the sweep runs the tool again, with the same key.
    key = f"{runtime.state['approval_key']}-{runtime.tool_call_id}"
    await transfer(amount, to, idempotency_key=key)
    return f"Paid {amount} to {to}."


def build_agent(saver: StatusSaver) -> Pregel:
    review = {
        "allowed_decisions": ["approve", "reject"],
        "description": lambda call, state, runtime: "Pay {amount} to {to}?".format(**call["args"]),
    }
    middleware = [Review(interrupt_on={"pay": review})]
    return create_agent(ScriptedModel(), [pay], middleware=middleware, checkpointer=saver)
