"""A thread's status from its last checkpoint, with no graph at hand."""

from datetime import datetime, timezone

import pytest
from langgraph.types import Send

from status_saver._format.pending_writes import TaskStatus
from status_saver._format.status import thread_status
from status_saver._format.step import scheduled
from status_saver._names import handler_ids, task_id

from .rows import HANDLED, HEAD, NULL, SENDS, A, B, T, U, answered, asks, done, raised, saved

LOST = {"item": 1, "__status_saver__": [1, ["db"], []]}
HANDLER = handler_ids(HEAD, 1, "t", T, ns="")[0]


@pytest.mark.parametrize(
    ("rows", "nodes", "expected"),
    [
        ([], "", ("done", (), ())),
        ([], "tu", ("pending", ("t", "u"), ())),
        ([done(T)], "t", ("pending", (), ())),
        ([asks(U, B), asks(T, A)], "tu", ("waiting", ("t", "u"), (A, B))),
        ([asks(U, B), raised(T)], "tu", ("waiting", ("t", "u"), (B,))),
        ([asks(T, A), answered(A), raised(T)], "t", ("failed", ("t",), (A,))),
        ([asks("@task", B), asks(T, A)], "t", ("waiting", ("t",), (A, B))),
        ([raised("@task")], "t", ("pending", ("t",), ())),
        ([raised("unknown")], "", ("failed", (), ())),
        ([(T, HANDLED, "t"), raised(HANDLER)], "t", ("failed", ("t",), ())),
        ([asks(U, B), (T, HANDLED, "t"), asks(HANDLER, A)], "tu", ("waiting", ("t", "u"), (A, B))),
        ([done("has an unreached join")], "t", ("pending", (), ())),
        ([("@task", "__return__", 1)], "t", ("pending", ("t",), ())),
        ([done("one"), done("two")], "t", ("pending", ("t",), ())),
        ([done("one"), asks(U, B)], "tu", ("waiting", ("u",), (B,))),
        (
            [(NULL, SENDS, "no Send"), asks("replaced", B), asks(T, A)],
            "t",
            ("waiting", ("t",), (A,)),
        ),
        ([done("one")], "tu", ("pending", ("t", "u"), ())),
    ],
)
def test_state_next_and_questions(rows, nodes, expected):
    status = thread_status(saved(*rows, nodes=nodes))
    assert (status.state, status.next, status.interrupts) == expected


def test_tasks_have_names_losses_and_only_present_errors():
    send = task_id(HEAD, 1, "w", "__pregel_push", "0")
    sent = [(SENDS, Send("w", LOST)), (SENDS, Send("w", 1)), ("log", Send("w", {}))]
    rows = [raised(T), *((T, *write) for write in sent), raised("@task")]
    status = thread_status(saved(*rows, values={SENDS: [Send("w", LOST)]}))
    assert status.tasks == {
        "@task": TaskStatus(error="Boom()"),
        send: TaskStatus(name="w", lost=("db",)),
        T: TaskStatus(name="t", output=tuple(sent), lost=("db",)),
    }
    assert status.thread_id == "order"
    assert status.updated_at == datetime(2026, 1, 2, 3, 4, 5, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("rows", "entrypoint"),
    [
        ([done("@task"), ("main", "__end__", 1)], "main"),
        ([(("@task"), "__resume__", [1]), raised("main")], "main"),
        ([done("@task"), asks("main", A), raised("caught")], "main"),
    ],
)
def test_an_entrypoints_task_is_told_from_those_that_it_calls(rows, entrypoint):
    status = thread_status(saved(*rows, nodes="", values={"__start__": LOST}))
    assert [id for id, task in status.tasks.items() if task.name] == [entrypoint]
    assert status.tasks[entrypoint].lost == ("db",) * (not status.tasks[entrypoint].finished)


@pytest.mark.parametrize(
    ("values", "seen", "input", "names"),
    [
        ({"branch:to:a": None}, {"a": {"branch:to:a": 1}}, [], []),
        ({"branch:to:a": None}, {"a": {"branch:to:a": 0}}, [], ["a"]),
        ({"branch:to:a": [None, False]}, {}, [], []),  # deferred
        ({"branch:to:a": [None, True]}, {}, [], ["a"]),
        ({"join:a+b+c:d": {"a"}}, {}, [], []),
        ({"join:a+b+c:d": ["c", "a+b"]}, {}, [], ["d"]),
        ({"join:a+b:d": [["a", "b"], True]}, {}, [], ["d"]),
        ({}, {}, [("branch:to:a", 1), ("branch:to:__end__", 1), ("log", 1)], ["a"]),
        ({SENDS: [Send("old", 1), "no Send"]}, {}, [], ["old"]),
        ({SENDS: [Send("old", 1)]}, {}, [(SENDS, Send("new", 1))], ["new"]),
        ({"__start__": 1}, {"__input__": {"__start__": 1}}, [], ["__start__"]),
        ({"__start__": 1}, {"other": {}, "main": {"__start__": 0}}, [], ["main"]),
        ({"__start__": 1}, {"main": {"__start__": 1}}, [], []),
    ],
)
def test_which_nodes_are_to_run(values, seen, input, names):
    checkpoint = {**saved(nodes="", values=values).checkpoint, "versions_seen": seen}
    assert [task.name for task in scheduled(checkpoint, input)] == names


def test_a_tasks_id_is_made_from_all_its_triggers():
    id = task_id(HEAD, 1, "t", "__pregel_pull", "branch:to:t", "join:a+b:t")
    head = saved((NULL, "branch:to:u", 1), values={"join:a+b:t": {"a"}})
    assert list(thread_status(head).tasks) == [id, U]
