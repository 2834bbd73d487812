"""What the desk shows of a question, an event and a request."""

from typing import Any

from langgraph.pregel import Pregel

from status_saver import AnswerRecord, Event, Question, ThreadStatus

from .agent import bills_in
from .bank import BankUnreachableError, has_charged_under

Json = dict[str, Any]

PROBLEMS = {
    "BankRefusedError": "refused",
    "BankUnreachableError": "unreachable",
    "TimeoutError": "no reply",
}


def bill_of(question: Json) -> Json:
    """The stand-in model calls one tool at a time, so a question is about one bill."""
    (action,) = question["action_requests"]
    return {**action["args"], "description": action["description"]}


async def last_request(agent: Pregel, thread_id: str) -> tuple[list[Json], Json]:
    """The bills of a thread's latest request for any, and the metadata of its latest checkpoint."""
    state = await agent.aget_state({"configurable": {"thread_id": thread_id}})
    requests = filter(None, map(bills_in, reversed(state.values.get("messages", ()))))
    return next(requests, []), state.metadata


async def show_question(agent: Pregel, question: Question) -> Json:
    """`later` has the bills that a cancel would withdraw with this one."""
    bills, _ = await last_request(agent, question.thread_id)
    (action,) = question.value["action_requests"]
    return {
        "id": question.id,
        "thread_id": question.thread_id,
        "asked_at": question.asked_at,
        "requester": question.config["metadata"].get("requester"),
        "later": bills[bills.index(action["args"]) + 1 :] if action["args"] in bills else [],
        **bill_of(question.value),
    }


def show_event(event: Event) -> Json:
    return {
        "kind": event.kind,
        "thread_id": event.thread_id,
        "decision": event.answer and event.answer["decisions"][0]["type"],
        "by": event.by,
        "at": event.at,
        **bill_of(event.question),
    }


async def show_decision(record: AnswerRecord) -> Json:
    """`paid` comes from the bank's ledger, so it is true even if the worker died while paying."""
    decision = record.answer["decisions"][0]["type"]
    try:
        paid = decision == "approve" and await has_charged_under(record.key)
    except BankUnreachableError:
        paid = None
    facts = {"id": record.id, "decision": decision, "by": record.by, "paid": paid}
    return {**facts, "key": record.key, **bill_of(record.question)}


def problem_of(thread: ThreadStatus) -> str | None:
    """Savers give an error back as text, such as "TimeoutError()"."""
    errors = (str(task.error) for task in thread.tasks.values() if task.error)
    return next((PROBLEMS.get(error.partition("(")[0], "desk") for error in errors), None)


async def show_thread(agent: Pregel, thread: ThreadStatus) -> Json:
    bills, metadata = await last_request(agent, thread.thread_id)
    still_asked = {question.id for question in thread.interrupts}
    records = [
        record
        for record in await agent.checkpointer.alist_answers(thread.thread_id)
        if record.outcome == "used" and record.id not in still_asked
    ]
    decided = [record.question["action_requests"][0]["args"] for record in records]
    return {
        "thread_id": thread.thread_id,
        "requester": thread.metadata.get("requester"),
        "state": thread.state,
        "reason": thread.reason,
        "updated_at": thread.updated_at,
        "questions": [{"id": question.id, **question.value} for question in thread.interrupts],
        "problem": problem_of(thread),
        "decided": [await show_decision(record) for record in records],
        "undecided": [bill for bill in bills if bill not in decided],
        "cancelled_by": metadata.get("answered_by") if thread.reason == "cancelled" else None,
    }


def not_yet_asked(thread: Json) -> list[Json]:
    """The feed cannot tell that these bills were withdrawn, because it has never seen them."""
    return thread["undecided"][len(thread["questions"]) :]
