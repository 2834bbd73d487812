import os
import sys
from random import Random

import pytest

from ..support.app import App
from .plans import draw_plan
from .reviewer import Reviewer

FIRST, END = map(int, os.environ.get("STATUS_SAVER_TEST_SEEDS", "0:48").split(":"))
SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(FIRST, END)]
OPTIONS = ["require_ids", "match_questions", "protect_pauses", "protect_answers"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_keeps_the_promises(seed, tmp_path, request):
    random = Random(seed)
    plan = draw_plan(random)
    options = {option: random.random() < 0.5 for option in OPTIONS if random.random() < 0.3}
    store = random.choice(["memory", "sqlite", "sqlite", "outside"])  # the last has no lock
    is_async = random.random() < 0.5 and sys.version_info >= (3, 11)
    durability = random.choice(["sync", "async", "exit"])
    address = str(tmp_path / "runs.db")
    if seed % 8 == 7:
        store, address = "postgres", request.getfixturevalue("own_schema")
    print(store, f"{is_async=}", durability, options, plan, sep="\n")
    with App(store, address, is_async, durability) as app:
        Reviewer(app, plan, options, random, seed).work()
