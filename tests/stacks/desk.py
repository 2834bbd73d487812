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
BANK = """
real_transfer = transfer


async def transfer(amount, to, idempotency_key):
    import asyncio, os

    if not os.path.exists(f"{FOLDER}/down"):
        await real_transfer(amount, to, idempotency_key)
    with open(f"{FOLDER}/transfers", "a") as file:
        file.write(f"{amount} {idempotency_key}\\n")
    while os.path.exists(f"{FOLDER}/hold"):  # the bank has charged, and has yet to reply
        await asyncio.sleep(0.02)
    if os.path.exists(f"{FOLDER}/down"):
        raise ConnectionError
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Bank:
    def __init__(self, folder):
        self.folder, self.hold, self.down = folder, folder / "hold", folder / "down"
        self.ledger = folder / "ledger.db"
        self.reset()

    def reset(self):
        (self.folder / "transfers").write_text("")
        for file in (self.hold, self.down, self.ledger):
            file.unlink(missing_ok=True)

    @property
    def charges(self):
        if not self.ledger.exists():
            return []
        with contextlib.closing(sqlite3.connect(self.ledger)) as ledger:
            return ledger.execute("SELECT amount, payee FROM charges ORDER BY rowid").fetchall()

    @property
    def calls(self):
        return [line.split() for line in (self.folder / "transfers").read_text().splitlines()]

    @property
    def paid(self):
        return [Decimal(amount) for amount, _ in self.calls]


class Worker(contextlib.ExitStack):
    """Serves a copy of the example, in which a deploy may have replaced some text."""

    def __init__(self, bank, database="", deploy=("", ""), sweep_seconds=3600):
        super().__init__()
        port = servers.free_port()
        folder = bank.folder / str(port)
        agent = shutil.copytree(SERVICE, folder / "service") / "agent.py"
        source = agent.read_text()
        assert deploy[0] in source
        agent.write_text(f"{source.replace(*deploy)}\nFOLDER = {str(bank.folder)!r}\n{BANK}")
        command = [sys.executable, "-m", "uvicorn", "service.app:app", "--port", str(port)]
        env = {**os.environ, "DATABASE_URL": database, "SWEEP_SECONDS": str(sweep_seconds)}
        env["LEDGER"] = str(bank.ledger)
        connect = servers.connect_to(port)
        self.process = self.enter_context(servers.serving(command, folder, connect, env=env))
        self.url = f"http://127.0.0.1:{port}"
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=60, trust_env=False))

    def post(self, path, **body):
        """The HTTP status, and the events."""
        response = self.http.post(f"/threads/{path}", json=body)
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
