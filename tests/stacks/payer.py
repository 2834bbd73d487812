"""An agent that asks before each payment, for the stacks that take one."""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool

from tests.agents.test_agents import (
    Scripted,
)  # not relative: `langgraph dev` loads this file by its path

ALL_OPTIONS = {"require_ids": True, "match_questions": True, "protect_pauses": True}
YES, NO = ({"decisions": [{"type": type}]} for type in ("approve", "reject"))


@tool
def wire(amount: int) -> str:
    """Send money."""
    return f"sent {amount}"


def payer(saver=None):
    """It pays 10, and then 9000."""
    middleware = [HumanInTheLoopMiddleware(interrupt_on={"wire": True})]
    model = Scripted(turns=[[10], [9000]])
    return create_agent(model, [wire], middleware=middleware, checkpointer=saver)


def amount(question):
    return question["action_requests"][0]["args"]["amount"]
