"""Lists the threads that wait for a person, and answers them."""

import tempfile
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from status_saver import ResumeError, StatusSaver


class Refund(TypedDict, total=False):
    amount: int
    approved: bool


def review(refund: Refund) -> Refund:
    return {"approved": refund["amount"] < 50 or interrupt({"refund": refund["amount"]})}


with (
    tempfile.TemporaryDirectory() as folder,
    SqliteSaver.from_conn_string(f"{folder}/runs.db") as inner,
):
    saver = StatusSaver(inner)
    graph = (
        StateGraph(Refund).add_node(review).add_edge(START, "review").compile(checkpointer=saver)
    )
    for amount in (20, 300, 9000):
        graph.invoke({"amount": amount}, {"configurable": {"thread_id": f"refund-{amount}"}})

    for thread in saver.threads(state="waiting"):
        answers = {question.id: question.value["refund"] < 1000 for question in thread.interrupts}
        try:
            print(thread.thread_id, graph.invoke(Command(resume=answers), thread.config))
        except ResumeError as error:  # another reviewer came first
            print(error)

    print("still waiting:", saver.count_threads("waiting"))
