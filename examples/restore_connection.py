"""A fan-out over a real database connection fails in one process, and finishes in another."""

import operator
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from typing import Annotated, TypedDict

from langgraph.channels import UntrackedValue
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from status_saver import LostInput, StatusSaver

CONFIG = {"configurable": {"thread_id": "order-7"}}


class State(TypedDict):
    items: list[str]
    shipped: Annotated[list[str], operator.add]
    db: Annotated[sqlite3.Connection, UntrackedValue]


def build(outage: bool) -> StateGraph:
    def ship(task):
        if outage and task["item"] == "lamp":
            time.sleep(0.2)
            raise ConnectionError("the carrier is down")
        task["db"].execute("INSERT INTO shipments VALUES (?)", [task["item"]])
        return {"shipped": [task["item"]]}

    def each_item(state):
        return [Send("ship", {"item": item, "db": state["db"]}) for item in state["items"]]

    return StateGraph(State).add_node(ship).add_conditional_edges(START, each_item)


def work(folder: str, first: bool) -> None:
    with ExitStack() as stack:  # what a factory returns is the app's to close

        def open_db(lost: LostInput | None = None) -> sqlite3.Connection:
            if lost:
                print(f"opening {lost.key} again for {lost.node}({lost.arg})")
            db = sqlite3.connect(f"{folder}/shop.db", isolation_level=None, check_same_thread=False)
            db.execute("CREATE TABLE IF NOT EXISTS shipments (item TEXT)")
            return stack.enter_context(closing(db))

        inner = stack.enter_context(SqliteSaver.from_conn_string(f"{folder}/runs.db"))
        saver = StatusSaver(inner, restore={"db": open_db})
        graph = build(outage=first).compile(checkpointer=saver)
        try:
            graph.invoke({"items": ["desk", "lamp"], "db": open_db()} if first else None, CONFIG)
        except ConnectionError as error:
            print(f"failed: {error}")
        rows = open_db().execute("SELECT item FROM shipments").fetchall()
        print(f"{saver.status(CONFIG).state}, with shipments {[item for (item,) in rows]}")


if __name__ == "__main__":
    if sys.argv[1:]:
        work(sys.argv[1], first=sys.argv[2] == "first")
    else:
        with tempfile.TemporaryDirectory() as folder:
            for process in ("first", "second"):
                subprocess.run([sys.executable, __file__, folder, process], check=True)
