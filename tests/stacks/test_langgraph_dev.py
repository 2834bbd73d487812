"""`langgraph dev`, with the saver that docs/production.md gives it."""

import contextlib
import json
import os
import sys
from pathlib import Path

import httpx
import pytest

from ..reference.test_docs import ROOT, blocks
from ..support import servers
from .payer import NO, YES, amount

MESSAGE = {"messages": [{"role": "user", "content": "pay the bills"}]}


@contextlib.contextmanager
def server(folder):
    page = blocks(ROOT / "docs/production.md")
    source, settings = (next(code for kind, code in page if kind == k) for k in ("py", "json"))
    (folder / "saver.py").write_text(source)
    (folder / "agent.py").write_text("from tests.stacks.payer import payer\ngraph = payer()")
    (folder / "langgraph.json").write_text(settings)
    port = servers.free_port()
    command = [Path(sys.executable).with_name("langgraph"), "dev", "--no-browser", "--no-reload"]
    env = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        # It is to call nobody.
        "LANGGRAPH_NO_VERSION_CHECK": "true",
        "LANGGRAPH_CLI_NO_ANALYTICS": "1",
        "LANGSMITH_TRACING": "false",
    }
    with (
        servers.serving([*command, "--port", str(port)], folder, servers.connect_to(port), env=env),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def advised(tmp_path_factory):
    with server(tmp_path_factory.mktemp("server")) as http:
        yield http


class Thread:
    def __init__(self, http):
        self.http = http
        self.path = "/threads/" + http.post("/threads", json={}).json()["thread_id"]
        self.run(input=MESSAGE)

    def run(self, **body):
        body["assistant_id"] = "agent"
        return self.http.post(f"{self.path}/runs/wait", json=body).raise_for_status().json()

    def answer(self, answer):
        return self.run(command={"resume": answer})

    @property
    def ids(self):
        return [q["id"] for q in self.http.get(f"{self.path}/state").json()["interrupts"]]

    @property
    def seen(self):
        """The server's own status, the amounts that wait, and the payments."""
        thread = self.http.get(self.path).json()
        waiting = [amount(q["value"]) for task in thread["interrupts"].values() for q in task]
        replies = [message["content"] for message in thread["values"]["messages"]]
        return thread["status"], waiting, [text for text in replies if text.startswith("sent")]


@pytest.mark.parametrize("again", [YES, NO], ids=json.dumps)
def test_a_stale_answer_is_dropped_and_the_thread_stays_interrupted(advised, again):
    thread = Thread(advised)
    (id,) = thread.ids
    thread.answer({id: YES})
    assert [amount(q["value"]) for q in thread.answer({id: again})["__interrupt__"]] == [9000]
    assert thread.seen == ("interrupted", [9000], ["sent 10"])
    thread.answer({thread.ids[0]: NO})
    assert thread.seen == ("idle", [], ["sent 10"])
    thread.answer({id: again})
    assert thread.seen == ("idle", [], ["sent 10"])


def test_a_copy_of_a_waiting_thread_is_answered_apart(advised):
    thread, copy = Thread(advised), Thread(advised)
    thread.answer({thread.ids[0]: YES})
    copy.path = "/threads/" + advised.post(f"{thread.path}/copy").json()["thread_id"]
    copy.answer({copy.ids[0]: YES})
    assert copy.seen == ("idle", [], ["sent 10", "sent 9000"])
    assert thread.seen == ("interrupted", [9000], ["sent 10"])


def test_a_message_or_a_second_click_without_an_id_sets_error_but_keeps_the_question(advised):
    thread = Thread(advised)
    thread.answer(YES)
    (id,) = thread.ids
    for body, error in [
        ({"command": {"resume": YES}}, "AmbiguousResumeError"),
        ({"input": MESSAGE}, "ThreadWaitingError"),
    ]:
        assert thread.run(**body)["__error__"]["error"] == error
        assert (thread.seen, thread.ids) == (("error", [9000], ["sent 10"]), [id])
    thread.answer({id: NO})
    assert thread.seen == ("idle", [], ["sent 10"])
