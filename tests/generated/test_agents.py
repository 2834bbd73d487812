"""Random agents, decisions, rule changes, messages, stops and crashes, and what must still hold."""

import contextlib
import itertools
import sys
from collections import defaultdict
from random import Random

import pytest
from langgraph.types import Command

from status_saver import ResumeError, agents

from ..support.app import App
from ..support.graphs import Boom, config, fails
from ..support.savers import spy
from ..support.teller import APPROVE, REJECT, RESPOND, Teller, edit_to, needs_rules
from .test_generated import SEEDS

EDITED = 10_000  # added to an amount


class CrashError(Exception):
    """From here on, nothing of the run reaches the store."""


class Session:
    def __init__(self, app, random):
        self.app, self.random = app, random
        self.amounts = itertools.count(1)
        self.writes_left = None
        spy(app.inner, self.around, is_async=app.is_async)
        self.teller = Teller(
            app,
            random.choice(["batched", "per_call"]),
            subagent=random.random() < 0.4,
            retries=random.choice([None, None, "inside", "outside"]),
        )
        self.never = set()  # amounts that must not be paid from now on
        self.approved = set()

    @contextlib.contextmanager
    def around(self, name, args):
        if name != "get_tuple" and self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                raise CrashError
        yield

    def work(self):
        moves = [self.decide] * 5 + [self.change_rules] * 2 + [self.message, self.go_on, self.fail]
        self.message()
        for _ in range(14):
            move = self.random.choice(moves)
            print(move.__name__)
            before = len(self.teller.runs)
            with contextlib.suppress(Boom, CrashError, ResumeError):
                move()
            self.writes_left = None
            print("  paid", self.teller.runs[before:])
            self.read_decisions()
            paid = {amount for amount, _ in self.teller.runs[before:]}
            assert paid.isdisjoint(self.never)
        keys = defaultdict(set)
        for amount, key in self.teller.runs:
            keys[amount].add(key)
        assert all(len(keys[n]) == 1 and None not in keys[n] for n in self.approved & keys.keys())
        all_keys = [key for each in keys.values() for key in each if key]
        assert len(set(all_keys)) == len(all_keys)

    def read_decisions(self):
        """Only the answers that the thread has accepted count, and of those the latest."""
        for record in self.app.answers():
            decisions = record.answer.get("decisions", [record.answer])
            for amount, decision in zip(amounts_in(record.question), decisions, strict=True):
                self.never.discard(amount)
                if decision["type"] != "approve":
                    self.never.add(amount)
                if decision["type"] in ("approve", "edit") and record.outcome == "used":
                    self.approved.add(amount + EDITED * (decision["type"] == "edit"))

    def decide(self):
        status = self.app.status()
        fresh = [q for q in status.interrupts if not self.was_answered(q)]
        if not fresh:
            return self.go_on() if status.state != "done" else self.message()
        question = self.random.choice(fresh)
        decisions = [
            self.random.choice([APPROVE, APPROVE, REJECT, RESPOND, edit_to(amount + EDITED)])
            for amount in amounts_in(question.value)
        ]
        answer = {"decisions": decisions} if self.teller.mode == "batched" else decisions[0]
        return self.send(Command(resume={question.id: answer}))

    def was_answered(self, question):
        return any(r.id == question.id and r.outcome == "used" for r in self.app.answers())

    def go_on(self):
        self.send(None)

    def send(self, input):
        fate = self.random.choice(["ends", "ends", "crashes", "is stopped"])
        print(" ", fate, input)
        if fate == "crashes":
            self.writes_left = self.random.randrange(6)
        if fate != "is stopped":
            return self.teller.invoke(input)
        with contextlib.closing(self.teller.stream(input)) as stream:
            return next(stream, None)

    def change_rules(self):
        self.teller.limit = self.random.choice([0, 0, self.random.randrange(12), 10**6])
        self.teller.deploy(self.random.choice([(), (), None]))

    def fail(self):
        if self.random.random() < 0.5:
            self.teller.while_paying = fails()
        else:
            self.teller.model.before_done = fails()

    def message(self):
        with contextlib.suppress(LookupError):
            waiting = (q for q in self.app.status().interrupts if not self.was_answered(q))
            self.never.update(amount for q in waiting for amount in amounts_in(q.value))
        sizes = self.random.choices([1, 2, 3], k=self.random.choice([1, 2]))
        turns = (" ".join(str(next(self.amounts)) for _ in range(size)) for size in sizes)
        self.app.call(
            agents,
            "send_message",
            self.teller.graph,
            config(),
            f"pay {', '.join(turns)}",
            finish_approved=self.random.random() < 0.3,
            durability=self.app.durability,
        )


def amounts_in(question):
    return [action["args"]["amount"] for action in question.get("action_requests", [question])]


@needs_rules
@pytest.mark.parametrize("seed", SEEDS)
def test_no_rejected_call_runs_and_each_approved_call_has_one_key(seed, tmp_path):
    random = Random(seed)
    store = random.choice(["memory", "sqlite"])
    is_async = random.random() < 0.5 and sys.version_info >= (3, 11)
    durability = random.choice(["sync", "async", "exit"])
    with App(store, str(tmp_path / "runs.db"), is_async, durability) as app:
        session = Session(app, random)
        teller = session.teller
        print(store, f"{is_async=}", durability, teller.mode, f"{teller.subagent=}", teller.retries)
        session.work()
