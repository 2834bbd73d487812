"""Typical calls, for the type checker alone. A `type: ignore` marks one that it must reject."""

from datetime import datetime, timedelta
from typing import TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import Command, Interrupt
from typing_extensions import assert_type

from status_saver import (
    AnswerRecord,
    Event,
    LostInput,
    MissingInputError,
    PostgresLock,
    Question,
    Reason,
    ResumeError,
    StaleResumeError,
    StatusSaver,
    TaskStatus,
    ThreadState,
    ThreadStatus,
    get_answer,
    read_task_statuses,
)


class Order(TypedDict):
    amount: int


class OwnLock:
    def acquire(self, thread_id: str) -> bool:
        return True

    def release(self, thread_id: str) -> None: ...


def connect(lost: LostInput) -> str:
    return f"{lost.node}: {lost.key}"


inner = InMemorySaver()
saver = StatusSaver(inner, require_ids=True, match_questions=True, protect_pauses=True)
as_a_saver: BaseCheckpointSaver[str] = saver
graph = StateGraph(Order).compile(checkpointer=saver)
config: RunnableConfig = {"configurable": {"thread_id": "order-7"}}

StatusSaver(inner, restore={"db": connect}, allow_missing=["cache"], scrub=True, strict=False)
StatusSaver(inner, match_questions=lambda question: question["amount"])
StatusSaver(inner, lock=None)
StatusSaver(inner, lock=OwnLock(), lock_timeout=5)
StatusSaver(inner, lock=PostgresLock("postgresql://db"))
StatusSaver(inner, lock=PostgresLock(lambda: "postgresql://db", session_mode=True))


def sync_calls() -> None:
    assert_type(saver.status(config), ThreadStatus)
    for thread in saver.threads("waiting", older_than=timedelta(days=2), limit=50):
        assert_type(thread.state, ThreadState)
        assert_type(thread.updated_at, datetime)
        assert_type(thread.interrupts[0], Interrupt)
        graph.invoke(Command(resume={thread.interrupts[0].id: "yes"}), thread.config)
        saver.threads(["waiting", "failed"], filter={"tenant": "acme"}, after=thread.cursor)
    assert_type(saver.count_threads("waiting"), int)
    assert_type(saver.list_answers("order-7"), list[AnswerRecord])
    assert_type(saver.cancel("order-7", ids=["id"]), ThreadStatus)
    assert_type(saver.recover(graph, "order-7", durability="sync"), bool)
    if saved := saver.get_tuple(config):
        assert_type(read_task_statuses(saved.pending_writes or [])["task"], TaskStatus)


async def async_calls() -> None:
    assert_type(await saver.astatus("order-7"), ThreadStatus)
    async for thread in saver.athreads("pending"):
        assert_type(await saver.arecover(graph, thread.config), bool)
    assert_type(await saver.acount_threads(), int)
    assert_type(await saver.alist_answers(config), list[AnswerRecord])
    assert_type(await saver.acancel(config), ThreadStatus)


def inbox() -> None:
    saver.create_index()
    for question in saver.questions(where=lambda q: q.value["assignee"] == "ann", limit=50):
        assert_type(question, Question)
        assert_type(question.asked_at, datetime)
        graph.invoke(Command(resume={question.id: "yes"}), question.config)
    for event in saver.events(since=datetime.now(), limit=100):
        assert_type(event, Event)
        saver.events(after=event.cursor)
    saver.drop_index()


async def async_inbox() -> None:
    await saver.acreate_index()
    async for question in saver.aquestions(older_than=timedelta(days=2)):
        assert_type(question.correctable, bool)
    async for event in saver.aevents():
        assert_type(event.at, datetime)
    await saver.adrop_index()


def refusals() -> None:
    try:
        graph.invoke(Command(resume="yes"), config)
    except StaleResumeError as error:
        assert_type(error.open_ids[0], str)
    except MissingInputError as error:
        assert_type(error.node, str)
    except ResumeError as error:
        assert_type(error.reason, Reason)


def paying() -> None:
    assert_type(StatusSaver.for_approvals(inner, scrub=True), StatusSaver)
    assert_type(get_answer().key, str)


def teams() -> None:
    StatusSaver(inner, authorize=lambda request: request.by != request.metadata["requester"])
    saver.prune(["order-7"])
    assert_type(saver.purge(older_than=timedelta(days=90)), int)


def mistakes() -> None:
    StatusSaver.for_approvals(inner, require_id=False)  # type: ignore[call-arg]
    StatusSaver("runs.db")  # type: ignore[arg-type]
    StatusSaver(inner, lock="postgresql://db")  # type: ignore[arg-type]
    StatusSaver(inner, restore={"db": "a value"})  # type: ignore[dict-item]
    saver.purge()  # type: ignore[call-arg]
    saver.threads("paused")  # type: ignore[arg-type]
    saver.threads(older_than=3600)  # type: ignore[arg-type]
    saver.events(since=timedelta(days=1))  # type: ignore[arg-type]
    saver.recover("order-7", graph)  # type: ignore[arg-type]
