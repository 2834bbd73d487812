"""An app without ids, for a gunicorn worker and for a Celery worker. It pays 10, and then 9000."""

import json
import os

from asgiref.sync import async_to_sync
from celery import Celery
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from status_saver import ResumeError, StatusSaver

from ..support.graphs import ask, chain, config

builder = chain(small=ask(10), large=ask(9000))
graph = builder.compile(checkpointer=StatusSaver(InMemorySaver()))


def input_for(action):
    return {"log": []} if action == "start" else Command(resume=action)


def handle(thread_id, actions):
    try:
        for action in actions:
            result = graph.invoke(input_for(action), config(thread_id))
    except ResumeError as error:
        return error.reason
    return result["log"]


@async_to_sync
async def async_view(thread_id, actions):
    """As Flask and Django run one."""
    try:
        for action in actions:
            result = await graph.ainvoke(input_for(action), config(thread_id))
    except ResumeError as error:
        return error.reason
    return result["log"]


def application(environ, start_response):
    view, thread_id, *actions = environ["PATH_INFO"].strip("/").split("/")
    start_response("200 OK", [])
    return [json.dumps((async_view if view == "async" else handle)(thread_id, actions)).encode()]


def celery_app(broker):
    app = Celery(broker=broker, backend=broker, set_as_current=False)
    app.task(name="handle")(handle)
    return app


celery = celery_app(os.environ.get("BROKER"))
