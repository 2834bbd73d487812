"""Works a random graph to its end with random operations, and checks the promises after each."""

import collections
import contextlib
import itertools
from random import Random

import pytest
from langgraph.types import Command

from status_saver import NotAllowedError, ResumeError, StaleResumeError, ThreadWaitingError
from status_saver import _ops as ops

from ..support.graphs import UNKNOWN_ID, Boom, config
from .building import build
from .follower import Follower
from .store import UnsteadyStore
from .world import World

THREAD = {**config(), "recursion_limit": 200}


def killed_after(op, calls):
    result = None
    try:
        for _ in range(calls):
            result = yield op.send(result)
        call = op.throw(Boom())
        while True:  # only the lock is released, as it would be by the death of its process
            call = op.send((yield call))
    except StopIteration:
        return


class Reviewer:
    def __init__(self, app, plan, options, random, seed):
        self.app, self.plan, self.options, self.random = app, plan, options, random
        self.world = World()
        self.store = UnsteadyStore(app, is_slow=random.random() < 0.1)
        builder = build(plan, self.world, app.is_async)
        self.has_rule = Random(seed).random() < 0.4
        rule = {"authorize": self.may_answer} if self.has_rule else {}
        self.g = app.compile(builder, plan.stop_before, plan.stop_after, **options, **rule)
        self.allowed = []  # the answers that `may_answer` has let through
        self.sent = {}  # the question that each answer was given for
        self.pruning = Random(-seed)  # apart, so that a seed's other operations stay as they are
        self.prunes = app.kind != "outside" and self.pruning.random() < 0.5
        self.notes = []
        self.numbers = itertools.count()
        has_index = app.kind in ("sqlite", "postgres")
        self.follower = Follower(app, self.world, Random(seed)) if has_index else None

    def work(self):
        self.run({"where": "t"}, requester="R")
        operations = [self.answer] * 4 + [self.answer_badly, self.answer_during_an_outage] * 2
        operations += [self.click_again, self.answer_a_typo, self.go_on, self.add_a_note]
        operations += [self.click_without_an_id, self.contradict_a_colleague]
        if self.app.durability != "exit":  # which stores no step, and so repeats them all
            operations.append(self.answer_while_a_write_fails)
        if self.options.get("match_questions", True):
            operations.append(self.raise_a_price)
        if self.options.get("protect_pauses", True):
            operations.append(self.send_a_message)
        if self.has_rule:
            operations += [self.answer_as_the_requester] * 2
        for step in range(120):
            if self.prunes and self.pruning.random() < 0.5:
                self.prune()
            self.status = self.app.status()
            self.listed = sorted(self.status.interrupts, key=lambda q: q.value["name"])
            self.check()
            if self.status.state == "done":
                return self.check_the_end()
            operation = self.random.choice(operations) if step < 20 else self.answer
            names = [question.value["name"] for question in self.listed]
            print(step, operation.__name__, self.status.state, names)
            operation() if self.listed else self.go_on()
        pytest.fail("the thread never finishes")

    def run(self, input, **metadata):
        """Returns whether the run went without a failure, even one that a retry made good."""
        failures = self.world.failures
        has_answers = isinstance(input, Command)
        try:
            result = self.g.invoke(input, {**THREAD, "metadata": metadata})
            if self.world.failures == failures:
                self.check_result(result)
        except Boom:
            self.world.failures += self.world.failures == failures  # the store has failed
        except StaleResumeError as error:
            assert "What differs: " in str(error) and sum(self.world.prices.values()) > 1
        self.world.end_outage()
        self.store.puts_until_failure = None
        if (
            has_answers
            and self.options.get("protect_answers", True)
            and self.has_failed_after(input)
        ):
            self.send_a_message()
        return self.world.failures == failures

    def has_failed_after(self, command):
        was_received = any(answer in self.world.seen for answer in command.resume.values())
        return was_received and self.app.status().state == "failed"

    def may_answer(self, request):
        question = self.sent[request.answer]
        assert (request.id, request.question) == (question.id, question.value)
        if request.by == request.metadata["requester"] or request.answer.startswith("forbidden"):
            return False
        self.allowed.append(request.answer)
        return True

    # Operations

    def answer_as_the_requester(self):
        """Or, beside another person's answer, give one that nobody may give."""
        is_requester = self.random.random() < 0.5
        last = {record.id: record.by for record in self.app.answers()}
        chosen = [question for question in self.listed if last.get(question.id, "A") == "A"][:2]
        answers = {}
        for question in chosen:
            word = "good" if is_requester or question is not chosen[-1] else "forbidden"
            answers[question.id] = f"{word} {next(self.numbers)}"
            self.sent[answers[question.id]] = question
        if answers:
            by = "R" if is_requester else "A"
            metadata = {"answered_by": by, "takes_over_from": "A", "requester": "someone else"}
            self.g.refused(
                NotAllowedError, Command(resume=answers), {**THREAD, "metadata": metadata}
            )
            self.allowed = [answer for answer in self.allowed if answer not in answers.values()]

    def answer(self, quality="good"):
        chosen = self.random.sample(self.listed, self.random.randint(1, len(self.listed)))
        answers = {}
        for question in chosen:
            answers[question.id] = f"{quality} {next(self.numbers)}"
            self.sent[answers[question.id]] = question
            quality = "good"
        print("   ", {self.sent[answer].value["name"]: answer for answer in answers.values()})
        # A correction comes from the person whose answer it replaces.
        last = {record.id: record.by for record in self.app.answers()}
        reviewer = next((last[id] for id in answers if id in last), self.random.choice("AB"))
        other = "B" if reviewer == "A" else "A"
        if self.run(Command(resume=answers), answered_by=reviewer, takes_over_from=other):
            for question in chosen:
                was_repriced = any(
                    price and name.partition("#")[0] == question.value["name"].partition("#")[0]
                    for name, price in self.world.prices.items()
                )
                assert answers[question.id] in self.world.seen or was_repriced, "silently dropped"

    def answer_badly(self):
        self.answer("bad")

    def answer_during_an_outage(self):
        moment = self.random.choice(["before asking", "after the answer"])
        self.world.plan_outage(moment, after=self.random.randint(0, 3))
        self.answer()

    def answer_while_a_write_fails(self):
        self.store.puts_until_failure = self.random.randint(0, 2)
        self.answer()

    def contradict_a_colleague(self):
        open_ids = {q.id for task in self.status.tasks.values() for q in task.pending_interrupts}
        for question in self.listed:
            if question.id not in open_ids:
                self.assert_refused(StaleResumeError, Command(resume={question.id: "stale"}))

    def click_again(self):
        """An answer that was paid is refused, unless it retries a run that failed."""
        paid = sorted(answer for answers in self.world.payments.values() for answer in answers)
        # The error of a parallel @task stays hidden while its caller waits for another question.
        uncorrected = [record for record in self.app.answers() if record.outcome == "used"]
        may_have_failed = any(record.answer.startswith("bad") for record in uncorrected)
        if not paid or may_have_failed or any(task.error for task in self.status.tasks.values()):
            return
        answer = self.random.choice(paid)
        id = self.sent[answer].id
        shares_id = sum(question.id == id for question in self.sent.values()) > 1
        if not shares_id and id not in {question.id for question in self.listed}:
            self.assert_refused(StaleResumeError, Command(resume={id: answer}))

    def answer_a_typo(self):
        self.assert_refused(StaleResumeError, Command(resume={UNKNOWN_ID: "typo"}))

    def click_without_an_id(self):
        """From a web request. Once a question has been paid, it may be that question's click."""
        if self.world.payments and self.options.get("require_ids", True):
            entries = self.world.entries
            with pytest.raises(ResumeError):
                self.g.request(Command(resume="blind"), THREAD)
            assert self.world.entries == entries

    def prune(self):
        """Sometimes the job is killed, just before one of its calls to the store."""
        saver = self.app.saver()
        before = (self.app.status(), self.app.answers(), self.g.state().values)
        op = killed_after(saver._prune(["t"], "keep_latest", {}), self.pruning.randint(0, 60))
        with contextlib.suppress(Boom):
            self.app.wait(ops.arun(op)) if self.app.is_async else ops.run(op)
        after = (self.app.status(), self.app.answers(), self.g.state().values)
        assert repr(after) == repr(before)

    def go_on(self):
        self.run(None)

    def raise_a_price(self):
        self.world.prices[self.random.choice(self.listed).value["name"]] += 1

    def add_a_note(self):
        with contextlib.suppress(ThreadWaitingError):
            self.g.update({"notes": [note := next(self.numbers)]})
            self.notes.append(note)
        assert {q.id for q in self.app.status().interrupts} == {q.id for q in self.listed}

    def send_a_message(self):
        self.assert_refused(ThreadWaitingError, {"where": "elsewhere"})

    def assert_refused(self, error, input):
        entries = self.world.entries
        with pytest.raises(error):
            self.g.invoke(input, THREAD)
        assert self.world.entries == entries

    # Checks

    def check_result(self, result):
        returned = {question.id for question in result.get("__interrupt__", ())}
        assert returned == {question.id for question in self.g.state().interrupts}

    def check(self):
        self.check_nodes()
        self.check_status()
        self.check_audit_trail()
        if self.follower:
            self.follower.check(self.status)

    def check_nodes(self):
        assert not self.has_rule or self.world.seen.keys() <= set(self.allowed)
        assert len(set(self.allowed)) == len(self.allowed)
        for answer, questions in self.world.seen.items():
            assert all(question == self.sent[answer].value for question in questions), answer
        charged = collections.Counter(map(repr, self.world.charges.values()))
        assert [question for question, times in charged.items() if times > 1] == []
        assert {n: paid for n, paid in self.world.payments.items() if len(paid) > 1} == {}

    def check_status(self):
        state = self.g.state()
        assert self.status.metadata == {"requester": "R"}
        assert sorted(state.next) == sorted(self.status.next)
        assert state.values.get("notes", []) == self.notes
        in_state = {question.id: question.value for question in state.interrupts}
        in_status = {question.id: question.value for question in self.listed}
        # `get_state` shows a @task's question only once the @task's caller has paused with it.
        calls = [task for task in self.status.tasks.values() if task.name is None]
        of_calls = {question.id for task in calls for question in task.interrupts}
        assert in_state.items() <= in_status.items()
        assert in_status.keys() - in_state.keys() <= of_calls

    def check_audit_trail(self):
        records = self.app.answers()
        outcomes = {record.answer: record.outcome for record in records}
        assert len(outcomes) == len(records)
        for record in records:
            question = self.sent[record.answer]
            assert (record.id, record.question) == (question.id, question.value)
            assert self.world.keys.get(record.answer, {record.key}) == {record.key}
        used = {answer for answer, outcome in outcomes.items() if outcome == "used"}
        replaced = {answer for answer, outcome in outcomes.items() if outcome == "replaced"}
        assert used == self.world.seen.keys() - replaced

    def check_the_end(self):
        names = sorted(self.plan.questions("t"))
        assert sorted(self.world.payments) == sorted(self.g.log) == names
        assert {question["name"] for question in self.world.charges.values()} == set(names)
