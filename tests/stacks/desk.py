"""Real workers of examples/service, with a bank that a test can watch and hold up."""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import time
from decimal import Decimal
from pathlib import Path

import httpx

from ..support import servers

SERVICE = Path(__file__).parents[2] / "examples/service"


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Bank:
    def __init__(self, folder):
        self.folder, self.ledger = folder, folder / "ledger.db"

    def switch(self, fault):
        """None for a bank that works."""
        (self.folder / "bank-switch").write_text(fault or "")

    def reset(self):
        self.switch(None)
        self.ledger.unlink(missing_ok=True)

    def _rows(self, columns, table):
        with contextlib.closing(sqlite3.connect(self.ledger)) as ledger:
            if not ledger.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone():
                return []
            return ledger.execute(f"SELECT {columns} FROM {table} ORDER BY rowid").fetchall()

    @property
    def charges(self):
        return self._rows("amount, payee", "charges")

    @property
    def calls(self):
        return self._rows("amount, key", "requests")

    @property
    def paid(self):
        return [Decimal(amount) for amount, _ in self.calls]


class Worker(contextlib.ExitStack):
    """Serves a copy of the example, in which a deploy may have replaced some text."""

    def __init__(self, bank, database="", deploy=("", ""), sweep_seconds=3600, **env):
        super().__init__()
        port = servers.free_port()
        folder = bank.folder / str(port)
        agent = shutil.copytree(SERVICE, folder / "service") / "agent.py"
        source = agent.read_text()
        assert deploy[0] in source
        agent.write_text(source.replace(*deploy))
        command = [sys.executable, "-m", "uvicorn", "service.app:app", "--port", str(port)]
        env = {**os.environ, **env, "DATABASE_URL": database, "SWEEP_SECONDS": str(sweep_seconds)}
        env["LEDGER"] = str(bank.ledger)
        connect = servers.connect_to(port)
        self.process = self.enter_context(servers.serving(command, folder, connect, env=env))
        self.url = f"http://127.0.0.1:{port}"
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=60, trust_env=False))

    def post(self, path, **body):
        """The HTTP status, and the events."""
        response = self.http.post(f"/threads/{path}", json={"by": "Rob", **body})
        return response.status_code, [json.loads(line) for line in response.text.splitlines()]

    def get(self, path, **params):
        return self.http.get(f"/threads{path}", params=params).raise_for_status().json()

    def ask(self, text, thread="t"):
        """The id of the question that the run stops at."""
        return self.post(f"{thread}/messages", text=text)[1][-1]["questions"][0]["id"]

    def answer(self, id, decision="approve", by="first", thread="t"):
        return self.post(f"{thread}/answers", id=id, decisions=[decision], by=by)

    def waiting(self, thread="t"):
        questions = self.get(f"/{thread}")["questions"]
        return [action["description"] for q in questions for action in q["action_requests"]]

    def trail(self, thread="t"):
        return [
            (r["answer"]["decisions"][0]["type"], r["by"], r["outcome"])
            for r in self.get(f"/{thread}/answers")
        ]
