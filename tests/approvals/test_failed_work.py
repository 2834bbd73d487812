"""A retry or a cancel of failed work reaches only the answer that its sender saw."""

import os
import signal

import pytest
from langgraph.types import Command, interrupt

from status_saver import StaleResumeError

from ..support.app import T
from ..support.graphs import Boom, ask, chain, fails, fan
from ..support.processes import Child

ANN = {**T, "metadata": {"answered_by": "ann"}}


class Bills:
    """Both bills are approved. The 10 is paid, and the 9000 has failed."""

    def __init__(self, app, shape):
        self.paid, self.refused = [], {9000}
        nodes = {"small": self.node(10), "large": self.node(9000)}
        if shape == "later node":
            nodes = {"a": ask(10), "small": self.pay(10), "b": ask(9000), "large": self.pay(9000)}
        builder = fan(**nodes) if shape == "side by side" else chain(**nodes)
        self.g = g = app.start(chain(team=builder.compile()) if shape == "subgraph" else builder)
        self.ids = {}
        for amount in (9000, 10) if shape == "side by side" else (10, 9000):
            self.ids[amount] = next(q.id for q in app.status().interrupts if q.value == amount)
            (g.fail if amount == 9000 else g.invoke)(self.click(amount), ANN)
        self.keys = {record.question: record.key for record in app.answers()}
        self.refused.clear()

    def click(self, amount):
        return Command(resume={self.ids[amount]: "yes"})

    def node(self, amount):
        return lambda state: interrupt(amount) and self.pay(amount)(state)

    def pay(self, amount):
        def pay(state):
            if amount in self.refused:
                raise Boom
            self.paid.append(amount)

        return pay


SHAPES = pytest.mark.parametrize("shape", ["in turn", "later node", "subgraph", "side by side"])


@SHAPES
def test_a_retry_continues_only_its_own_answers_work_and_keeps_the_approver(app, shape):
    bills = Bills(app, shape)
    error = bills.g.refused(StaleResumeError, bills.click(10), match="another answer")
    assert (error.reason, bills.paid) == ("repeat", [10])
    bills.g.invoke(bills.click(9000))
    assert (bills.paid, [record.by for record in app.answers()]) == ([10, 9000], ["ann", "ann"])


@SHAPES
def test_a_cancel_takes_only_the_key_of_the_answer_whose_work_is_left(app, shape):
    bills = Bills(app, shape)
    for stale in (bills.keys[10], bills.ids[10], bills.ids[9000]):
        with pytest.raises(StaleResumeError, match="was not cancelled"):
            app.call(app.saver(), "cancel", "t", [stale])
    assert app.call(app.saver(), "cancel", "t", [bills.keys[9000]]).reason == "cancelled"
    assert bills.paid == [10]


def payment(pay, asks_itself):
    if asks_itself:
        return chain(pay=lambda state: interrupt("pay") and pay(state))
    return chain(gate=ask("pay"), pay=pay)


def killed_in_a_retry(app, asks_itself):
    die = lambda state: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    app.compile(payment(die, asks_itself)).invoke(None)


@pytest.mark.processes
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize("asks_itself", [True, False])
def test_a_retry_that_was_killed_is_a_stopped_run(app, asks_itself):
    g = app.start(payment(fails(3), asks_itself))
    g.fail(Command(resume="yes"))
    g.fail(None)
    assert (app.status().state, g.recover()) == ("failed", False)
    assert Child(app, killed_in_a_retry, asks_itself).result() is None
    assert [thread.thread_id for thread in app.threads("pending")] == ["t"]
    with pytest.raises(Boom):
        g.recover()
    assert (app.status().state, g.recover()) == ("failed", False)
    g.invoke(None)
    assert app.status().state == "done"
