"""An approval desk. It has no login: whoever reaches it can approve, under any name."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command
from psycopg_pool import AsyncConnectionPool
from pydantic import StringConstraints

from status_saver import AnswerRecord, Reason, ResumeError, StatusSaver, ThreadState, ThreadStatus

from .agent import build_agent

STATUS: dict[Reason, int] = {
    "repeat": 200,  # a double click: the answer is in
    "conflict": 409,
    "question_changed": 409,
    "no_question": 409,
    "new_input": 409,
    "edit": 409,
    "unfinished": 409,
    "cancelled": 410,
    "unknown_id": 404,
    "unknown_thread": 404,
    "several_open": 422,
    "id_required": 422,
    "unclear": 422,
    "busy": 503,  # nothing was stored: send it again
    "missing_input": 500,
    "isolation_level": 500,
}
SWEEP_SECONDS = float(os.environ.get("SWEEP_SECONDS", 60))

Json = dict[str, Any]
ThreadId = Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,100}$")]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), Body(embed=True)]
Decisions = Annotated[list[Literal["approve", "reject"]], Body(min_length=1)]

logger = logging.getLogger("desk")
runs: set[asyncio.Task[None]] = set()


@asynccontextmanager
async def open_store() -> AsyncIterator[BaseCheckpointSaver]:
    if url := os.environ.get("DATABASE_URL"):
        async with AsyncConnectionPool(url, kwargs={"autocommit": True}, open=False) as pool:
            inner = AsyncPostgresSaver(pool)
            await inner.setup()  # on a new database, start one worker before the others
            yield inner
    else:
        async with AsyncSqliteSaver.from_conn_string("desk.db") as inner:
            yield inner


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_store() as inner:
        saver = StatusSaver.for_approvals(inner)
        app.state.saver, app.state.agent = saver, build_agent(saver)
        sweeper = asyncio.create_task(sweep())
        yield
        sweeper.cancel()
        await asyncio.wait({sweeper, *runs})


app = FastAPI(title="Approval desk", lifespan=lifespan)


async def sweep() -> None:
    """Go on with the runs whose worker died. All workers may do this at once."""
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


async def stream(input: Json | Command, config: RunnableConfig) -> StreamingResponse:
    """JSON lines. An error is the last line, and sets the HTTP status if it is the first too."""
    events: asyncio.Queue[Json | None] = asyncio.Queue()

    async def run() -> None:
        try:
            tasks = app.state.agent.astream(input, config, stream_mode="tasks", durability="sync")
            async for task in tasks:
                events.put_nowait(event_of(task))
        except ResumeError as error:
            events.put_nowait(refusal(error))
        except Exception as error:
            logger.exception("A run failed.")
            events.put_nowait({"status": 500, "detail": f"The run raised {type(error).__name__}."})
        finally:
            events.put_nowait(None)

    async def lines(event: Json | None) -> AsyncIterator[str]:
        while event:
            yield json.dumps(event) + "\n"
            event = await events.get()

    # The run has a task of its own, so a client that goes away does not cut a payment in half.
    runs.add(task := asyncio.create_task(run()))
    task.add_done_callback(runs.discard)
    first = await events.get()
    status = (first or {}).get("status", 200)
    return StreamingResponse(lines(first), status, media_type="application/x-ndjson")


def shown(thread: ThreadStatus) -> Json:
    return {
        "thread_id": thread.thread_id,
        "state": thread.state,
        "reason": thread.reason,
        "questions": [{"id": q.id, **q.value} for q in thread.interrupts],
    }


async def find(thread_id: str) -> ThreadStatus:
    try:
        return await app.state.saver.astatus(thread_id)
    except LookupError as error:
        raise HTTPException(404, str(error)) from None


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.get("/threads")
async def inbox(
    state: ThreadState = "waiting",
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Json:
    try:
        found = app.state.saver.athreads(state, oldest_first=True, after=after, limit=limit)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    threads = [thread async for thread in found]
    after = threads[-1].cursor if len(threads) == limit else None
    return {"threads": [shown(thread) for thread in threads], "after": after}


@app.get("/threads/{thread_id}")
async def status(thread_id: ThreadId) -> Json:
    return shown(await find(thread_id))


@app.post("/threads/{thread_id}/messages")
async def message(thread_id: ThreadId, text: Text) -> StreamingResponse:
    with suppress(LookupError):
        thread = await app.state.saver.astatus(thread_id)
        if thread.state == "failed" or thread.reason in ("stopped", "breakpoint", "cancelled"):
            # Its last tool call may have no reply, and models refuse such a history.
            raise HTTPException(409, "This thread did not finish its last run. Start another.")
    return await stream({"messages": [("user", text)]}, {"configurable": {"thread_id": thread_id}})


@app.post("/threads/{thread_id}/answers")
async def answer(
    thread_id: ThreadId, id: Text, decisions: Decisions, by: Text
) -> StreamingResponse:
    """One decision for each of the question's actions. In earnest, take `by` from the login."""
    config = (await find(thread_id)).config
    config["metadata"]["answered_by"] = by
    command = Command(resume={id: {"decisions": [{"type": type} for type in decisions]}})
    return await stream(command, config)


@app.get("/threads/{thread_id}/answers")
async def audit_trail(thread_id: ThreadId) -> list[AnswerRecord]:
    await find(thread_id)
    return await app.state.saver.alist_answers(thread_id)


@app.post("/threads/{thread_id}/cancel")
async def cancel(thread_id: ThreadId, ids: Annotated[list[str], Body(embed=True)]) -> Json:
    """With the `ids` that the person saw, it cannot cancel what another has just answered."""
    await find(thread_id)
    return shown(await app.state.saver.acancel(thread_id, ids or None))
