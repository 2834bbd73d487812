"""What the nodes of a random graph see and do, recorded apart from the saver."""

import collections

from langgraph.types import interrupt

from status_saver import get_answer

from ..support.graphs import Boom


class World:
    def __init__(self):
        self.prices = collections.Counter()  # by question name; a deploy may raise one
        self.seen = {}  # the question at which a node received each answer
        self.payments = collections.defaultdict(list)  # the answers paid, by question name
        self.charges = {}  # a bank that charges once for each key: the question, by key
        self.keys = collections.defaultdict(set)  # the keys with which each answer was received
        self.entries = 0  # how often a node or @task has started
        self.failures = 0
        self._outage = None

    def plan_outage(self, moment, after):
        """Let `after` nodes pass that moment, and have the next one raise, once."""
        self._outage = [moment, after]

    def end_outage(self):
        self._outage = None

    def enter(self):
        self.entries += 1
        self._pass("before asking")

    def ask(self, name):
        question = {"name": name, "price": self.prices[name]}
        answer = interrupt(question)
        self.seen.setdefault(answer, []).append(question)
        record = get_answer()
        assert (record.answer, record.question) == (answer, question)
        self.keys[answer].add(record.key)
        assert self.charges.setdefault(record.key, question) == question, "a charge was skipped"
        if answer.startswith("bad"):
            self._fail()
        self._pass("after the answer")
        return answer

    def pay(self, name, answer):
        self.payments[name].append(answer)

    def _pass(self, moment):
        outage = self._outage
        if outage and outage[0] == moment:
            outage[1] -= 1
            if outage[1] < 0:
                self._outage = None
                self._fail()

    def _fail(self):
        self.failures += 1
        raise Boom
