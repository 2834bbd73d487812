"""An app without ids, for a gunicorn worker and for a Celery worker. It pays 10, and then 9000."""

import json
import os

from celery import Celery
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from status_saver import ResumeError, StatusSaver

from ..support.graphs import ask, chain, config

builder = chain(small=ask(10), large=ask(9000))
graph = builder.compile(checkpointer=StatusSaver(InMemorySaver()))


def handle(thread_id, actions):
    try:
        for action in actions:
            input = {"log": []} if action == "start" else Command(resume=action)
            result = graph.invoke(input, config(thread_id))
    except ResumeError as error:
        return error.reason
    return result["log"]


def application(environ, start_response):
    thread_id, *actions = environ["PATH_INFO"].strip("/").split("/")
    start_response("200 OK", [])
    return [json.dumps(handle(thread_id, actions)).encode()]


def celery_app(broker):
    app = Celery(broker=broker, backend=broker, set_as_current=False)
    app.task(name="handle")(handle)
    return app


celery = celery_app(os.environ.get("BROKER"))
