"""The same two graphs on a SQLite file, bare and wrapped, and what each really did."""

import operator
import tempfile
from importlib.metadata import version
from typing import Annotated, Any, TypedDict

from langgraph.channels import UntrackedValue
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from status_saver import ResumeError, StatusSaver


class State(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    db: Annotated[Any, UntrackedValue]


def attempt(graph, input, config):
    try:
        result = graph.invoke(input, config)
    except (ResumeError, ConnectionError) as error:
        return f"raised {type(error).__name__}"
    return f"returned {result.get('log', [])}"


def approvals(saver, config):
    def legal(state):
        return {"log": [f"legal: {interrupt('Terms?')}"]}

    def finance(state):
        return {"log": [f"budget: {interrupt('Budget?')}", f"wire: {interrupt('Wire 9,000?')}"]}

    builder = StateGraph(State).add_node(legal).add_node(finance)
    graph = builder.add_edge(START, "legal").add_edge(START, "finance").compile(checkpointer=saver)
    ids = {q.value: q.id for q in graph.invoke({"log": []}, config)["__interrupt__"]}

    def waiting():
        return [question.value for question in graph.get_state(config).interrupts]

    graph.invoke(Command(resume={ids["Terms?"]: "ok"}), config)
    yield "open after Terms? is answered", waiting()
    yield "an answer under a wrong id", attempt(graph, Command(resume={"0" * 32: "no"}), config)
    graph.invoke(Command(resume="yes"), config)
    yield "open after Budget? gets 'yes'", waiting()
    yield "invoke(None), with no answer", attempt(graph, None, config)
    yield "open now", waiting()


def fan_out(saver, config):
    outage = [ConnectionError("the warehouse is down")]

    def ship(order):
        if outage:
            raise outage.pop()
        return {"log": [f"item {order['item']} shipped on {order.get('db')}"]}

    builder = StateGraph(State).add_node("open", lambda state: {"db": "connection 1"})
    builder.add_node(ship).add_edge(START, "open")
    builder.add_conditional_edges("open", lambda s: [Send("ship", {"item": 1, "db": s["db"]})])
    graph = builder.compile(checkpointer=saver)
    yield "first run", attempt(graph, {"log": []}, config)
    yield "resumed", attempt(graph, None, config)
    if isinstance(saver, StatusSaver):
        saver = StatusSaver(saver.inner, restore={"db": lambda lost: "connection 2"})
        yield "resumed with restore=", attempt(builder.compile(checkpointer=saver), None, config)


def main():
    print(f"LangGraph {version('langgraph')}")
    with (
        tempfile.TemporaryDirectory() as folder,
        SqliteSaver.from_conn_string(f"{folder}/demo.db") as inner,
    ):
        for title, story in (("Parallel approvals", approvals), ("A failed fan-out", fan_out)):
            bare = dict(story(inner, {"configurable": {"thread_id": f"{title}, bare"}}))
            wrapped = dict(story(StatusSaver(inner), {"configurable": {"thread_id": title}}))
            print(f"\n{title}")
            for step, outcome in wrapped.items():
                print(f"  {step}\n    bare:    {bare.get(step, '-')}\n    wrapped: {outcome}")


if __name__ == "__main__":
    main()
