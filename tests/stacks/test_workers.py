"""Real workers that serve all their requests in one context admit no double click."""

import contextlib
import os
import socket
import subprocess
import sys

import httpx
import pytest

from . import clicks


@contextlib.contextmanager
def worker(*args, **kwargs):
    with subprocess.Popen([sys.executable, "-m", *args], **kwargs) as process:
        try:
            yield
        finally:
            process.terminate()


def check(send):
    for thread_id in map(str, range(12)):
        assert send(thread_id, ["start"]) == []
        assert send(thread_id, ["yes"]) == ["10=yes"]
        assert send(thread_id, ["yes"]) == "id_required"
    assert send("a loop in one request", ["start", "yes", "yes"]) == ["10=yes", "9000=yes"]


@pytest.mark.parametrize("view", ["sync", "async"])
@pytest.mark.parametrize("kind", ["sync", "gthread"])
def test_gunicorn(kind, view):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        args = ("-k", kind, "-b", f"fd://{fd}", "tests.stacks.clicks:application")
        with worker("gunicorn", *args, pass_fds=[fd]), httpx.Client(timeout=60) as client:
            check(lambda id, actions: client.get("/".join([url, view, id, *actions])).json())


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_celery(valkey, pool):
    broker = valkey.replace("valkey://", "redis://")
    args = ("-A", "tests.stacks.clicks:celery", "worker", "-c", "1", "-P", pool, "--without-mingle")
    with (
        worker("celery", *args, env={**os.environ, "BROKER": broker}),
        clicks.celery_app(broker) as app,
    ):
        check(lambda *args: app.send_task("handle", args).get(timeout=60))
