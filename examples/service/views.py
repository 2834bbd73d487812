"""What the desk shows of a question, an event and a request."""

from typing import Any

from langgraph.pregel import Pregel

from status_saver import AnswerRecord, Event, Question, ThreadStatus

from .agent import bills_in
from .bank import charged_under

Json = dict[str, Any]


def bill_of(question: Json) -> Json:
    """The stand-in model calls one tool at a time, so a question is about one bill."""
    (action,) = question["action_requests"]
    return {**action["args"], "description": action["description"]}


def show_question(question: Question) -> Json:
    return {
        "id": question.id,
        "thread_id": question.thread_id,
        "asked_at": question.asked_at,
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
    return {
        "id": record.id,
        "decision": record.answer["decisions"][0]["type"],
        "by": record.by,
        "paid": bool(await charged_under(record.key)),
        **bill_of(record.question),
    }


async def show_thread(agent: Pregel, thread: ThreadStatus) -> Json:
    state = await agent.aget_state(thread.config)
    bills = [bill for message in state.values.get("messages", ()) for bill in bills_in(message)]
    still_asked = {question.id for question in thread.interrupts}
    decided = [
        await show_decision(record)
        for record in await agent.checkpointer.alist_answers(thread.thread_id)
        if record.outcome == "used" and record.id not in still_asked
    ]
    return {
        "thread_id": thread.thread_id,
        "state": thread.state,
        "reason": thread.reason,
        "updated_at": thread.updated_at,
        "questions": [{"id": question.id, **question.value} for question in thread.interrupts],
        "decided": decided,
        "undecided": bills[len(decided) :],
        "cancelled_by": state.metadata.get("answered_by") if thread.reason == "cancelled" else None,
    }
