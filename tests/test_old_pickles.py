"""Objects that 0.2.0 pickled still load, although their modules have moved."""

import pickle
import subprocess
import sys

import pytest
from langgraph.types import Command

from status_saver import (
    AmbiguousResumeError,
    AnswerRecord,
    LostInput,
    PostgresLock,
    StaleResumeError,
    StatusSaver,
    TaskStatus,
    ThreadStatus,
)

from .support import released
from .support.graphs import ask, chain, config

pytestmark = [pytest.mark.processes, pytest.mark.slow]

PICKLER = """
import pickle, sys
sys.path[:0] = sys.argv[1:]
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
import status_saver
from tests.support.graphs import ask, chain, config
from tests.support.released import PicklableSaver

assert status_saver.__file__.startswith(sys.argv[1])
saver = status_saver.StatusSaver(InMemorySaver(), require_ids=True)
graph = chain(first=ask("Pay 10?"), second=ask("Ship it?")).compile(checkpointer=saver)
(question,) = graph.invoke({"log": []}, config())["__interrupt__"]
graph.invoke(Command(resume={question.id: "yes"}), {**config(), "metadata": {"answered_by": "ann"}})
try:
    graph.invoke(Command(resume={question.id: "no"}), config())
except status_saver.ResumeError as raised:
    error = raised

objects = {
    "error": error,
    "status": saver.status(config()),
    "answer": saver.list_answers(config())[0],
    "lost": status_saver.LostInput("db", "ship", {"item": 1}, {}),
    "lock": status_saver.PostgresLock("postgresql:///runs"),
    "saver": status_saver.StatusSaver(PicklableSaver(), require_ids=True),
}
pickle.dump(objects, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    site = released.install("0.2.0", tmp_path_factory.mktemp("0.2.0"))
    command = [sys.executable, "-W", "ignore", "-c", PICKLER, site, released.ROOT]
    return pickle.loads(subprocess.check_output(command))


def test_an_error_and_a_status(old):
    error = old["error"]
    status = old["status"]
    (task,) = status.tasks.values()
    assert (type(error), error.reason, error.thread_id) == (StaleResumeError, "conflict", "t")
    assert list(error.open_ids) == [status.interrupts[0].id]
    assert (type(status), status.state, status.next) == (ThreadStatus, "waiting", ("second",))
    assert (type(task), task.name) == (TaskStatus, "second")
    assert task.pending_interrupts[0].value == "Ship it?"


def test_an_answer_record(old):
    record = old["answer"]
    fields = {"question": "Pay 10?", "answer": "yes", "by": "ann", "outcome": "used"}
    assert record == AnswerRecord(id=record.id, at=record.at, **fields)
    assert record.key == ""


def test_a_lost_input_and_a_lock(old):
    assert old["lost"] == LostInput("db", "ship", {"item": 1}, {})
    assert type(old["lock"]) is PostgresLock


def test_a_saver_keeps_its_options(old):
    saver = old["saver"]
    assert isinstance(saver, StatusSaver)
    assert type(saver.inner) is released.PicklableSaver
    graph = chain(gate=ask("Pay 10?")).compile(checkpointer=saver)
    (question,) = graph.invoke({"log": []}, config())["__interrupt__"]
    with pytest.raises(AmbiguousResumeError):
        graph.invoke(Command(resume="yes"), config())
    graph.invoke(Command(resume={question.id: "yes"}), config())
    assert saver.status(config()).state == "done"
