"""A random program with routers, Sends and edits does the same unwrapped and wrapped.

The programs are correct unwrapped: they answer the questions that their last call returned, by id.
The one difference that is allowed is an edit that the wrapper refuses. The wrapped run goes first,
and the unwrapped run then leaves that edit out too. Both are rows of the manual's table.
"""

import operator
import sys
from random import Random
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from status_saver import ThreadWaitingError

from ..support.app import App
from .test_generated import SEEDS


class Order(TypedDict, total=False):
    log: Annotated[list, operator.add]
    amount: int
    parts: int
    skipped: int
    note: int
    cents: int


def build(random, effects):
    """Each stage has a planning node, and then payments by an edge, a router or Sends."""

    def payment(name):
        def pay(order):
            entry = f"{name}: {order.get('cents') or order['amount']}"
            effects.append(f"{entry} {interrupt(entry)}")
            return {"log": [entry]}

        return pay

    def router(kind, stage, after):
        key = random.choice(["amount", "cents"])

        def route(order):
            if order.get("skipped") == stage:
                return after
            if kind == "node":
                return f"pay {stage}"
            amounts = (order["amount"] * 100 + n for n in range(order["parts"]))
            return [Send(f"pay {stage}", {key: amount}) for amount in amounts]

        return route

    builder, stages = StateGraph(Order), random.randint(1, 3)
    builder.add_edge(START, "plan 0")
    for stage in range(stages):
        plan, pay = f"plan {stage}", f"pay {stage}"
        after = f"plan {stage + 1}" if stage + 1 < stages else END
        builder.add_node(plan, lambda order, plan=plan: effects.append(plan) or {"log": [plan]})
        builder.add_node(pay, payment(pay)).add_edge(pay, after)
        kind = random.choice(["edge", "node", "sends", "sends"])
        if kind == "edge":
            builder.add_edge(plan, pay)
        else:
            builder.add_conditional_edges(plan, router(kind, stage, after))
    return builder


def run(app, seed, refused, *, bare):
    random, effects = Random(seed), []
    g = app.compile(build(random, effects), bare=bare)
    result = g.invoke({"log": [], "amount": 1, "parts": random.randint(1, 3)})
    for turn in range(50):
        if "__interrupt__" not in result:
            return sorted(effects), {**result, "log": sorted(result["log"])}
        key, value = random.choice(["amount", "parts", "skipped", "note"]), random.randint(1, 3)
        if random.random() < 0.4 and turn not in refused:
            try:
                g.update({key: value - (key == "skipped")})
            except ThreadWaitingError:
                refused.add(turn)
            else:
                result = g.invoke(None)
                continue
        answers = {q.id: f"answer {turn}" for q in result["__interrupt__"]}
        result = g.invoke(Command(resume=answers))
    raise AssertionError("The program did not end.")


@pytest.mark.parametrize("seed", SEEDS)
def test_side_effects_and_final_state_are_those_of_the_unwrapped_saver(seed, tmp_path):
    random = Random(-seed)
    store, durability = (
        random.choice(["memory", "sqlite"]),
        random.choice(["sync", "async", "exit"]),
    )
    is_async = random.random() < 0.5 and sys.version_info >= (3, 11)
    refused, results = set(), []
    for bare in (False, True):
        with App(store, str(tmp_path / f"{bare}.db"), is_async, durability) as app:
            results.append(run(app, seed, refused, bare=bare))
    assert results[0] == results[1]
    assert len(refused) <= len(results[0][0]) // 2  # refusing everything would be no proof
