"""A retry policy on a node whose `@task`s or subgraphs ask."""

import itertools
import time

import pytest
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, interrupt

from ..support.graphs import Boom, State, chain, fails

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Boom)
HOW = pytest.mark.parametrize("how", ["@task", "subgraph"])
OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"match_questions": True, "protect_pauses": True}], ids=["default", "options"]
)


def retried(node):
    return StateGraph(State).add_node("n", node, retry_policy=AT_ONCE).add_edge(START, "n")


def nested(how, function):
    """A function that runs `function` as a `@task` or in a subgraph, and returns its result."""
    if how == "@task":
        return lambda: task(function, name="work")().result()
    child = chain(work=lambda state: {"amount": function()}).compile()
    return lambda: child.invoke({})["amount"]


@HOW
@OPTIONS
@pytest.mark.parametrize("fails_when", ["before the question", "after it", "after the work"])
def test_one_answer_is_enough_and_the_work_is_done_once(app, how, options, fails_when):
    paid, outage = [], []

    def trip(moment):
        if moment == fails_when and outage:
            raise outage.pop()

    def pay():
        trip("before the question")
        answer = interrupt("pay")
        trip("after it")
        paid.append(answer)
        return answer

    work = nested(how, pay)

    def node(state):
        answer = work()
        trip("after the work")
        return {"log": [answer]}

    g = app.start(retried(node), **options)
    outage.append(Boom())
    assert (g.answer("pay", "yes"), paid, outage) == ({"log": ["yes"]}, ["yes"], [])
    assert (app.status().state, g.state().next) == ("done", ())
    assert [record.outcome for record in app.answers()] == ["used"]


@HOW
@OPTIONS
def test_a_question_that_only_the_second_attempt_reached_gets_its_answer(app, how, options):
    if (how, app.durability) == ("subgraph", "exit"):
        pytest.skip("under this durability LangGraph does not store a subgraph that finishes")
    quotes, blip = itertools.count(10), fails()
    quote = nested(how, lambda: next(quotes))

    def node(state):
        price = quote()
        blip()
        return {"log": [price, nested(how, lambda: interrupt(price))()]}

    g = app.start(retried(node), **options)
    assert g.waiting == [q.value for q in app.status().interrupts] == [11]
    assert g.answer(11, "yes") == {"log": [11, "yes"]}


@HOW
def test_without_a_question_a_retry_starts_its_work_afresh_as_it_does_unwrapped(app, how):
    drafts = itertools.count()
    draft = nested(how, lambda: next(drafts))

    def node(state):
        if (text := draft()) < 2:
            raise Boom
        return {"log": [text]}

    assert app.start(retried(node)).log == [2]


@OPTIONS
def test_a_retry_waits_for_a_parallel_task_that_is_still_paying(app, options):
    paid, outage = [], []

    @task
    def mail():
        if outage:
            raise outage.pop()
        return interrupt("mail")

    @task
    def pay():
        answer = interrupt("pay")
        time.sleep(0.1)
        paid.append(answer)

    def node(state):
        for future in [mail(), pay()]:
            future.result()

    g = app.start(retried(node), **options)
    ids = {question.value: question.id for question in app.status().interrupts}
    outage.append(Boom())
    g.resume({ids["pay"]: "yes"})
    status = app.status()
    assert (paid, [question.id for question in status.interrupts]) == (["yes"], [ids["mail"]])
    assert [task.error for task in status.tasks.values() if task.error] == []
