"""Random graphs, driven by random answers, repeats, failures and restarts, against a small model.

A graph is a sequence of stages; a stage is parallel branches; a branch is a leaf that asks its
questions in order, or a graph. A stage's branches are nodes, or Sends to one node.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import threading
from collections import Counter
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from langgraph.errors import InvalidUpdateError
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt

from status_saver import AmbiguousResumeError, StaleResumeError, ThreadWaitingError

from ..support.app import App
from ..support.graphs import NUMBERED_IDS, UNKNOWN_ID, Boom, State


class Leaf(NamedTuple):
    name: str
    questions: list


class Stage(NamedTuple):
    sends: bool
    branches: list  # of leaves and lists of stages


def shapes(depth):
    branch = st.integers(0, 3) | shapes(depth - 1) if depth else st.integers(0, 3)
    stage = st.tuples(st.booleans(), st.lists(branch, min_size=1, max_size=3))
    return st.lists(stage, min_size=1, max_size=2)


def named(shape, numbers):
    if isinstance(shape, int):
        name = f"n{next(numbers)}"
        return Leaf(name, [f"{name}.{slot}" for slot in range(shape)])
    return [Stage(sends, [named(b, numbers) for b in branches]) for sends, branches in shape]


def leaves(part):
    if isinstance(part, Leaf):
        return [part]
    return [leaf for stage in part for branch in stage.branches for leaf in leaves(branch)]


def frontier(part, answers):
    """The model: the questions that are open once every task has got as far as it can."""
    if isinstance(part, Leaf):
        return [question for question in part.questions if question not in answers][:1]
    for stage in part:
        if found := [q for branch in stage.branches for q in frontier(branch, answers)]:
            return found
    return []


class Machine(RuleBasedStateMachine):
    @initialize(
        shape=shapes(2),
        store=st.sampled_from(["memory", "sqlite"]),
        is_async=st.booleans() if sys.version_info >= (3, 11) else st.just(False),
        durability=st.sampled_from(["sync", "async", "exit"]),
    )
    def start(self, shape, store, is_async, durability):
        self.plan = named(shape, itertools.count())
        self.folder = tempfile.TemporaryDirectory()
        self.app = App(store, f"{self.folder.name}/runs.db", is_async, durability).__enter__()
        self.answers, self.ids = {}, {}  # by question
        self.seen, self.finished = [], Counter()
        self.values = (f"answer {n}" for n in itertools.count())
        self.failure, self.failed = None, None
        self.restart()
        self.g.invoke({"log": []})

    def teardown(self):
        if hasattr(self, "app"):
            try:
                self.finish()
            finally:
                self.app.__exit__()
                self.folder.cleanup()

    def node(self, part):
        if not isinstance(part, Leaf):
            child = self.build(part).compile()
            return lambda state: child.invoke({"log": []})

        def leaf(state):
            for question in part.questions:
                self.trip("before", question)
                self.seen.append((question, interrupt(question)))
                self.trip("after", question)
            self.finished[part.name] += 1
            return {"log": [part.name]} if len(part.questions) % 2 else None

        return leaf

    def trip(self, when, question):
        if self.failure == (when, question):
            threading.Event().wait(0.05)  # a failure cancels its siblings, so let them end first
            raise Boom

    def build(self, stages):
        builder, previous = StateGraph(State), START
        for n, stage in enumerate(stages):
            nodes, join = [self.node(branch) for branch in stage.branches], f"join{n}"
            builder.add_node(join, lambda state: None)
            if stage.sends:
                builder.add_node(name := f"send{n}", lambda i, nodes=nodes: nodes[i](None))
                sends = [Send(name, i) for i in range(len(nodes))]
                builder.add_conditional_edges(previous, lambda s, sends=sends: sends, [name])
                builder.add_edge(name, join)
            else:
                names = [f"node{n}+{i}" for i in range(len(nodes))]
                for name, node in zip(names, nodes, strict=True):
                    builder.add_node(name, node).add_edge(previous, name)
                builder.add_edge(names, join)
            previous = join
        return builder

    @property
    def open(self):
        return frontier(self.plan, self.answers)

    def give(self, questions):
        given = {question: next(self.values) for question in questions}
        self.ids.update({question: self.g.id_of(question) for question in questions})
        self.answers.update(given)
        return {self.ids[question]: value for question, value in given.items()}

    @rule()
    def restart(self):
        self.g = self.app.compile(self.build(self.plan))

    @rule()
    def go_on(self):
        self.g.invoke(None)
        self.failed = None

    @precondition(lambda self: self.open and not self.failed)
    @rule(data=st.data(), whole_form=st.booleans())
    def answer_by_id(self, data, whole_form):
        chosen = data.draw(st.lists(st.sampled_from(self.open), min_size=1, unique=True))
        spent = {self.ids[q]: v for q, v in self.answers.items() if whole_form and NUMBERED_IDS}
        self.g.resume({**spent, **self.give(chosen)})

    @precondition(lambda self: not self.failed)
    @rule()
    def answer_without_id(self):
        if len(self.open) == 1:
            self.g.resume(*self.give(self.open).values())
        else:
            error = AmbiguousResumeError if self.open else StaleResumeError
            self.g.refused(error, Command(resume="guess"))

    @precondition(lambda self: self.answers and not self.failed)
    @rule(data=st.data())
    def repeat(self, data):
        question = data.draw(st.sampled_from(sorted(self.answers)))
        # Old releases give all questions of a task one id.
        later = [self.ids[q] for q in self.answers if q > question]
        if self.ids[question] not in (
            *later,
            *map(self.g.id_of, self.open),
        ):
            click = Command(resume={self.ids[question]: self.answers[question]})
            if any(task.error for task in self.g.state().tasks):
                self.g.invoke(click)  # a job sent again: it retries, and reaches no question
            else:
                self.g.refused(StaleResumeError, click)

    @rule()
    def answer_a_typo(self):
        self.g.refused(StaleResumeError, Command(resume={UNKNOWN_ID: "typo"}))

    @precondition(lambda self: self.open and not self.failed)
    @rule(data=st.data(), when=st.sampled_from(["before", "after"]))
    def answer_and_fail(self, data, when):
        question = data.draw(st.sampled_from(self.open))
        self.failure = (when, question)
        self.g.fail(Command(resume=self.give([question])))
        self.failure = None
        if when == "before":
            del self.answers[question]
        else:
            self.failed = question

    @precondition(lambda self: self.failed)
    @rule(correct=st.booleans())
    def send_again(self, correct):
        question, self.failed = self.failed, None
        if correct:
            self.answers[question] = next(self.values)
            self.seen = [(q, value) for q, value in self.seen if q != question]
        self.g.resume({self.ids[question]: self.answers[question]})

    @invariant()
    def agrees_with_the_model(self):
        assert all(self.answers[question] == value for question, value in self.seen)
        assert set(self.answers) == {question for question, _ in self.seen}
        assert set(self.finished.values()) <= {1}

        answered = {q: value for q, value in self.answers.items() if q != self.failed}
        expected = sorted(set(frontier(self.plan, answered)) - {self.failed})
        assert self.g.waiting == sorted(filter(None, [*expected, self.failed]))

        state, status = self.g.state(), self.app.status()
        assert (status.next, status.interrupts) == (state.next, state.interrupts)
        assert {id: t.error for id, t in status.tasks.items()} == {
            t.id: t.error for t in state.tasks
        }
        assert status.state == ("waiting" if expected else "failed" if self.failed else "done")

    def finish(self):
        if sys.exc_info()[0]:
            return
        self.go_on()
        while self.open:
            self.g.resume(self.give(self.open))
        self.agrees_with_the_model()
        assert self.finished == Counter(leaf.name for leaf in leaves(self.plan))


class Changing(RuleBasedStateMachine):
    """The same graphs under any mix of the options, while deploys, edits and messages change them.

    A question's words hold a price, which a deploy changes, and an amount, which an edit does.
    """

    build, teardown = Machine.build, Machine.teardown

    @initialize(
        shape=shapes(1),
        is_async=st.booleans() if sys.version_info >= (3, 11) else st.just(False),
        durability=st.sampled_from(["sync", "async", "exit"]),
        on=st.sets(st.sampled_from(["require_ids", "match_questions", "protect_pauses"])),
    )
    def start(self, shape, is_async, durability, on):
        self.plan, self.on = named(shape, itertools.count()), on
        self.folder = tempfile.TemporaryDirectory()
        self.app = App("sqlite", f"{self.folder.name}/runs.db", is_async, durability).__enter__()
        self.price, self.order, self.numbers = 0, 1, itertools.count(1)
        self.given, self.acted, self.words = {}, [], {}  # words by answer, both, and words by id
        self.g = self.app.compile(self.build(self.plan), **dict.fromkeys(on, True))
        self.g.invoke({"log": []})

    def node(self, part):
        if not isinstance(part, Leaf):
            child = self.build(part).compile()
            return lambda state: child.invoke({"log": []}) and None

        def leaf(state):
            for question in part.questions[:: self.order]:
                words = (question, self.price, (state or {}).get("amount"))
                self.acted.append((list(words), interrupt(words)))

        return leaf

    def listed(self):
        return sorted(self.app.status().interrupts, key=lambda question: question.value[0])

    def waiting(self):
        return {question.value[0].partition(".")[0] for question in self.app.status().interrupts}

    @contextlib.contextmanager
    def ends_no_pause(self, but=frozenset()):
        before = self.waiting()
        with contextlib.suppress(ThreadWaitingError):
            yield
        assert "protect_pauses" not in self.on or before - but <= self.waiting()

    @precondition(lambda self: self.app.status().interrupts)
    @rule(data=st.data())
    def answer(self, data):
        question = data.draw(st.sampled_from(self.listed()))
        self.given[answer := next(self.numbers)] = question.value
        with self.ends_no_pause(but={question.value[0].partition(".")[0]}):
            self.g.resume({question.id: answer})

    @precondition(lambda self: self.words)
    @rule(data=st.data())
    def answer_an_id_that_was_once_shown(self, data):
        id = data.draw(st.sampled_from(list(self.words)))  # not sorted: ids differ on a replay
        self.given[answer := next(self.numbers)] = self.words[id]
        with contextlib.suppress(StaleResumeError):
            self.g.resume({id: answer})

    @rule(reverses=st.booleans())
    def deploy(self, reverses):
        if reverses:
            self.order *= -1
        else:
            self.price += 1

    @rule()
    def edit(self):
        with self.ends_no_pause(), contextlib.suppress(InvalidUpdateError):
            self.g.update({"amount": next(self.numbers)})

    @rule(input=st.sampled_from([None, {}]))
    def send(self, input):
        with self.ends_no_pause():
            self.g.invoke(input)

    @rule()
    def cancel(self):
        assert self.app.call(self.g.graph.checkpointer, "cancel", "t").state == "done"
        self.g.invoke({"log": []})

    @invariant()
    def no_node_acts_on_an_answer_for_other_words(self):
        for question in self.listed():
            shown = self.words.setdefault(question.id, question.value)
            assert "match_questions" not in self.on or shown == question.value
        for words, answer in self.acted:
            if "match_questions" in self.on:
                assert words == self.given[answer]
            elif "protect_pauses" in self.on:
                assert words[2] == self.given[answer][2]  # what an edit changes

    def finish(self):
        if not sys.exc_info()[0]:
            self.g.invoke(None)
            for _ in range(40):
                if questions := self.app.status().interrupts:
                    self.g.resume({question.id: 0 for question in questions})
            assert self.app.status().state == "done"


EXAMPLES = int(os.environ.get("STATUS_SAVER_TEST_EXAMPLES", "0"))
Machine.TestCase.settings = Changing.TestCase.settings = settings(
    max_examples=EXAMPLES or 40,
    derandomize=not EXAMPLES,
    stateful_step_count=15,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestMachine = pytest.mark.slow(pytest.mark.timeout(0 if EXAMPLES else 600)(Machine.TestCase))
TestChanging = pytest.mark.slow(pytest.mark.timeout(0 if EXAMPLES else 600)(Changing.TestCase))
