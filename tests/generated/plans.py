"""The shape of a random graph, as plain data.

A plan is a list of stages that run one after another, once or twice over. The nodes of a stage run
in parallel, and a node may hold a plan of its own as a subgraph.
"""

import itertools
import textwrap
from dataclasses import dataclass

LEAF_KINDS = [
    "asks",  # asks its questions in order, and then pays them all
    "works",  # asks nothing
    "asks, then a @task pays",  # for each question in turn
    "@tasks in turn",  # each @task asks and pays
    "@tasks in parallel",
    "a ToolNode",  # each of its parallel calls asks and pays
]
SUBGRAPH_KINDS = ["is a subgraph", "calls a subgraph"]
MOST_QUESTIONS = 14


@dataclass(frozen=True)
class Node:
    name: str
    kind: str
    questions: int
    sends: int  # 0 if a plain edge leads to it
    has_retry_policy: bool
    has_router: bool
    is_sync: bool  # a `def` node, even in an async run
    child: "Plan | None"


@dataclass(frozen=True)
class Plan:
    stages: list[list[Node]]
    rounds: int
    stop_before: list[str]
    stop_after: list[str]

    def __repr__(self):
        lines = [f"{self.rounds=} {self.stop_before=} {self.stop_after=}".replace("self.", "")]
        for number, stage in enumerate(self.stages):
            for node in stage:
                facts = [f"{k}={v!r}" for k, v in vars(node).items() if v and k != "child"]
                lines.append(f"stage {number}: {' '.join(facts)}")
                lines += [textwrap.indent(repr(node.child), "    ")] if node.child else []
        return "\n".join(lines)

    def questions(self, where):
        """The name of every question in a run from start to end."""
        for round, node in itertools.product(range(self.rounds), itertools.chain(*self.stages)):
            here = f"{where}.{round}"
            for place in [f"{here}[{n}]" for n in range(node.sends)] or [here]:
                if node.child:
                    yield from node.child.questions(place)
                else:
                    yield from question_names(place, node)


def question_names(where, node):
    return [f"{where} {node.name}#{n}" for n in range(node.questions)]


def draw_plan(random):
    while True:
        plan = _draw_plan(random, (f"n{n}" for n in itertools.count()), depth=0)
        if 0 < len(list(plan.questions(""))) <= MOST_QUESTIONS:
            return plan


def _draw_plan(random, names, depth):
    stages = [
        [_draw_node(random, names, depth) for _ in range(random.randint(1, 3 - bool(depth)))]
        for _ in range(random.randint(1, 2))
    ]
    own = [node.name for node in itertools.chain(*stages)]
    return Plan(
        stages,
        rounds=random.choice([1, 1, 1, 2]),
        stop_before=[random.choice(own)] if random.random() < 0.12 else [],
        stop_after=[random.choice(own)] if random.random() < 0.12 else [],
    )


def _draw_node(random, names, depth):
    kind = random.choice(LEAF_KINDS + SUBGRAPH_KINDS * (2 - depth))
    has_child = kind in SUBGRAPH_KINDS
    return Node(
        name=next(names),
        kind=kind,
        questions=0 if has_child or kind == "works" else random.randint(1, 3),
        sends=random.choice([0, 0, 0, 1, 2]),
        has_retry_policy=random.random() < 0.25,
        has_router=random.random() < 0.3,
        is_sync=kind in ("asks", "works") and random.random() < 0.3,
        child=_draw_plan(random, names, depth + 1) if has_child else None,
    )
