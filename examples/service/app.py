"""An approval desk. It has no login: whoever reaches it can approve, under any name."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from fastapi import Body, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.store.base import BaseStore
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.sqlite.aio import AsyncSqliteStore
from langgraph.types import Command
from psycopg_pool import AsyncConnectionPool
from pydantic import StringConstraints

from status_saver import (
    AnswerRecord,
    Question,
    Reason,
    ResumeError,
    StatusSaver,
    ThreadState,
    ThreadStatus,
)
from status_saver.agents import astream_message

from . import actions, bank
from .agent import build_agent, may_answer, request_for
from .bills import MOST_BILLS, Bill, read_request
from .views import Json, bill_of, not_yet_asked, show_event, show_question, show_thread

STATUS: dict[Reason, int] = {
    "repeat": 200,  # a double click: the answer is in
    "conflict": 409,
    "question_changed": 409,
    "no_question": 409,
    "new_input": 409,
    "edit": 409,
    "unfinished": 409,
    "cancelled": 410,
    "not_allowed": 403,
    "unknown_id": 404,
    "unknown_thread": 404,
    "several_open": 422,
    "id_required": 422,
    "unclear": 422,
    "too_deep": 422,
    "pruned": 410,
    "taken_over": 409,
    "would_repeat": 500,
    "busy": 503,  # nothing was stored: send it again
    "missing_input": 500,
    "isolation_level": 500,
    "no_lock": 500,
}
SWEEP_SECONDS = float(os.environ.get("SWEEP_SECONDS", 60))
AS_TASKS = {"stream_mode": "tasks", "durability": "sync"}
HERE = Path(__file__).parent

ThreadId = Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,100}$")]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), Body(embed=True)]
QuestionId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$"), Body(embed=True)]
Ids = Annotated[list[str], Body(min_length=1)]
Decisions = Annotated[list[Literal["approve", "reject"]], Body(min_length=1)]
Bills = Annotated[list[Bill], Body(embed=True, min_length=1, max_length=MOST_BILLS)]
Limit = Annotated[int, Query(ge=1, le=100)]
Listed = TypeVar("Listed", Question, ThreadStatus)

logger = logging.getLogger("desk")
runs: set[asyncio.Task] = set()


@asynccontextmanager
async def open_database() -> AsyncIterator[tuple[BaseCheckpointSaver, BaseStore]]:
    if url := os.environ.get("DATABASE_URL"):
        async with AsyncConnectionPool(url, kwargs={"autocommit": True}, open=False) as pool:
            yield AsyncPostgresSaver(pool), AsyncPostgresStore(pool)
    else:
        async with (
            AsyncSqliteSaver.from_conn_string("desk.db") as inner,
            AsyncSqliteStore.from_conn_string("desk.db") as store,
        ):
            yield inner, store


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_database() as (inner, store):
        await inner.setup()  # on a new database, start one worker before the others
        await store.setup()
        saver = StatusSaver(inner, authorize=may_answer)
        await saver.acreate_index()
        app.state.saver = saver
        app.state.store = store
        app.state.agent = build_agent(saver)
        sweeper = asyncio.create_task(sweep())
        yield
        sweeper.cancel()
        await asyncio.wait({sweeper, *runs})


app = FastAPI(title="Approval desk", lifespan=lifespan)
app.mount("/static", StaticFiles(directory=HERE / "static"))


async def sweep() -> None:
    """Continue the runs whose worker died. All workers may do this at once."""
    while True:
        try:
            async for thread in app.state.saver.athreads("pending"):
                try:
                    await app.state.saver.arecover(
                        app.state.agent, thread.config, durability="sync"
                    )
                except Exception:
                    logger.exception("Thread %r failed.", thread.thread_id)
        except Exception:
            logger.exception("The sweep failed, and will be tried again.")
        await asyncio.sleep(SWEEP_SECONDS)


def refusal(error: ResumeError) -> Json:
    return {"status": STATUS[error.reason], "reason": error.reason, "detail": str(error)}


@app.exception_handler(ResumeError)
async def refused(request: Request, error: ResumeError) -> JSONResponse:
    return JSONResponse(refusal(error), STATUS[error.reason])


def event_of(task: Json) -> Json:
    if "result" not in task:
        return {"started": task["name"]}
    if task["interrupts"]:
        return {"questions": [{"id": q["id"], **q["value"]} for q in task["interrupts"]]}
    messages = task["result"].get("messages", ())
    return {"ended": task["name"], "texts": [message.text for message in messages if message.text]}


def failure(error: Exception) -> Json:
    logger.error("A run failed.", exc_info=error)
    return {"status": 500, "detail": f"The run raised {type(error).__name__}."}


def resume(input: Json | Command, config: RunnableConfig) -> AsyncIterator[Json]:
    return app.state.agent.astream(input, config, **AS_TASKS)


async def stream(
    tasks: AsyncIterator[Json], on_start: Callable[[], Awaitable[None]] | None = None
) -> StreamingResponse:
    """JSON lines. An error is the last line, and sets the HTTP status if it is the first too.

    `on_start` is called unless the run is refused.
    """
    events: asyncio.Queue[Json | None] = asyncio.Queue()

    async def run() -> None:
        nonlocal on_start
        try:
            async for task in tasks:
                if on_start:
                    await on_start()
                    on_start = None
                events.put_nowait(event_of(task))
        except ResumeError as error:
            events.put_nowait(refusal(error))
        except Exception as error:
            events.put_nowait(failure(error))
        finally:
            events.put_nowait(None)

    async def lines(event: Json | None) -> AsyncIterator[str]:
        while event:
            yield json.dumps(event) + "\n"
            event = await events.get()

    # In a task of its own, so that a client that goes away does not cut a payment in half.
    runs.add(running := asyncio.create_task(run()))
    running.add_done_callback(runs.discard)
    first = await events.get()
    status = (first or {}).get("status", 200)
    return StreamingResponse(lines(first), status, media_type="application/x-ndjson")


async def find(thread_id: str) -> ThreadStatus:
    try:
        return await app.state.saver.astatus(thread_id)
    except LookupError as error:
        raise HTTPException(404, str(error)) from None


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise HTTPException(422, str(error)) from None


async def one_page(found: AsyncIterator[Listed], limit: int) -> tuple[list[Listed], str | None]:
    """`found` has one more than `limit` if there is a next page, whose cursor this returns too."""
    items = [item async for item in found]
    return items[:limit], items[limit - 1].cursor if len(items) > limit else None


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(HERE / "index.html")


@app.get("/questions")
async def questions(after: str | None = None, limit: Limit = 20) -> Json:
    with refusing_bad_input():
        found = app.state.saver.aquestions(oldest_first=True, after=after, limit=limit + 1)
        page, after = await one_page(found, limit)
    return {"questions": [await show_question(app.state.agent, q) for q in page], "after": after}


@app.get("/events")
async def events(after: str | None = None, limit: Limit = 100) -> Json:
    """The last day's events, oldest first. Pass `after` again to get what has happened since."""
    since = datetime.now(timezone.utc) - timedelta(days=1)
    with refusing_bad_input():
        found = app.state.saver.aevents(after=after, since=since, limit=limit)
        page = [event async for event in found]
    after = page[-1].cursor if page else after
    return {"events": [show_event(event) for event in page], "after": after}


@app.get("/actions")
async def latest_actions(limit: Limit = 30) -> list[Json]:
    since = datetime.now(timezone.utc) - timedelta(days=1)
    return await actions.latest(app.state.store, since, limit)


@app.get("/counts")
async def counts() -> Json:
    """Not of finished threads, which the index leaves out."""
    states = ("waiting", "failed", "pending")
    return {state: await app.state.saver.acount_threads(state) for state in states}


@app.get("/bank")
async def bank_status() -> Json:
    return {"is_up": bank.is_up()}


@app.get("/threads")
async def threads(
    state: ThreadState = "waiting",
    after: str | None = None,
    limit: Limit = 20,
    newest_first: bool = False,
) -> Json:
    with refusing_bad_input():
        found = app.state.saver.athreads(
            state, oldest_first=not newest_first, after=after, limit=limit + 1
        )
        page, after = await one_page(found, limit)
    return {"threads": [await show_thread(app.state.agent, each) for each in page], "after": after}


@app.get("/threads/{thread_id}")
async def status(thread_id: ThreadId) -> Json:
    return await show_thread(app.state.agent, await find(thread_id))


@app.post("/threads/{thread_id}/bills")
async def request_payments(thread_id: ThreadId, bills: Bills, by: Text) -> Response:
    """The client picks a new thread id for each request, so that sending it again adds nothing."""
    with suppress(LookupError):
        await app.state.saver.astatus(thread_id)
        return JSONResponse({"reason": "repeat", "detail": "This request is already in."}, 409)
    text = "Pay " + " and ".join(f"{bill.amount} to {bill.to}" for bill in bills)
    config = {"configurable": {"thread_id": thread_id}, "metadata": {"requester": by}}
    return await stream(resume({"messages": [request_for(text, bills)]}, config))


@app.post("/threads/{thread_id}/messages")
async def message(thread_id: ThreadId, text: Text, by: Text) -> Response:
    """A message rejects the bill that waits, and withdraws the rest of its request."""
    with refusing_bad_input():
        request = request_for(text, read_request(text))
    withdrawn = []
    with suppress(LookupError):
        before = await show_thread(app.state.agent, await app.state.saver.astatus(thread_id))
        withdrawn = not_yet_asked(before) if before["state"] != "done" else []
    config = {"configurable": {"thread_id": thread_id}}
    config["metadata"] = {"requester": by, "answered_by": by}
    tasks = astream_message(app.state.agent, config, request, finish_approved=True, **AS_TASKS)
    return await stream(tasks, lambda: actions.record(app.state.store, "cancelled", by, withdrawn))


@app.post("/threads/{thread_id}/answers")
async def answer(
    thread_id: ThreadId, id: QuestionId, decisions: Decisions, by: Text
) -> StreamingResponse:
    """One decision for each of the question's actions. In earnest, take `by` from the login."""
    config = (await find(thread_id)).config
    config["metadata"]["answered_by"] = by
    command = Command(resume={id: {"decisions": [{"type": type} for type in decisions]}})
    return await stream(resume(command, config))


@app.post("/threads/{thread_id}/retry")
async def retry(thread_id: ThreadId, id: QuestionId, by: Text) -> Response:
    """Send the failed payment that the person saw to the bank again, under its idempotency key.

    The same answer is sent again, which continues only that answer's work. It carries no
    `answered_by`, so the approval stays with whoever gave it.
    """
    config = (await find(thread_id)).config
    records = await app.state.saver.alist_answers(thread_id)
    used = [record for record in records if record.id == id and record.outcome == "used"]
    if not used:
        raise HTTPException(404, "That question has had no answer.")
    tasks = resume(Command(resume={id: used[-1].answer}), config)
    bills = [bill_of(used[-1].question)]
    return await stream(tasks, lambda: actions.record(app.state.store, "retried", by, bills))


@app.get("/threads/{thread_id}/answers")
async def audit_trail(thread_id: ThreadId) -> list[AnswerRecord]:
    await find(thread_id)
    return await app.state.saver.alist_answers(thread_id)


@app.post("/threads/{thread_id}/cancel")
async def cancel(thread_id: ThreadId, ids: Ids, by: Text) -> Json:
    """`ids` says what the person saw: an open question's id, or a failed approval's key."""
    thread = await find(thread_id)
    config = thread.config
    config["metadata"]["answered_by"] = by
    before = await show_thread(app.state.agent, thread)
    after = await show_thread(app.state.agent, await app.state.saver.acancel(config, ids))
    if thread.state != "done":
        given_up = [decided for decided in after["decided"] if decided["key"] in ids]
        await actions.record(app.state.store, "stopped", by, given_up)
        await actions.record(app.state.store, "cancelled", by, not_yet_asked(before))
    return after
