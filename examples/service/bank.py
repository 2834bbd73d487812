"""A stand-in for a bank. Its ledger is a SQLite file, which the workers of one machine share.

To see how the desk copes, write one of these words into the file `bank-switch` beside the ledger:

    refusal      the bank declines each transfer
    outage       the bank cannot be reached, not even for its ledger
    lost-reply   the bank pays, and its reply never arrives
    hang         the bank pays, and does not reply until the switch is gone
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from pathlib import Path

import aiosqlite

LEDGER = Path(os.environ.get("LEDGER", "ledger.db"))
SWITCH = LEDGER.with_name("bank-switch")
TABLES = """
    CREATE TABLE IF NOT EXISTS charges (key TEXT PRIMARY KEY, amount TEXT, payee TEXT);
    CREATE TABLE IF NOT EXISTS requests (key TEXT, amount TEXT);
"""


class BankRefusedError(Exception):
    pass


class BankUnreachableError(ConnectionError):
    pass


def switch() -> str:
    try:
        return SWITCH.read_text().strip()
    except FileNotFoundError:
        return ""


def is_up() -> bool:
    """Stands in for the bank's status page."""
    return switch() not in ("outage", "hang")


@asynccontextmanager
async def open_ledger() -> AsyncIterator[aiosqlite.Connection]:
    if switch() == "outage":
        raise BankUnreachableError
    async with aiosqlite.connect(LEDGER, isolation_level=None) as ledger:
        await ledger.executescript(TABLES)
        yield ledger


async def transfer(amount: Decimal, to: str, idempotency_key: str) -> None:
    """As at a real bank, a key that has been charged is not charged again."""
    async with open_ledger() as ledger:
        is_refused = switch() == "refusal"
        if not is_refused:
            charge = (idempotency_key, str(amount), to)
            await ledger.execute("INSERT OR IGNORE INTO charges VALUES (?, ?, ?)", charge)
        await ledger.execute("INSERT INTO requests VALUES (?, ?)", (idempotency_key, str(amount)))
    if is_refused:
        raise BankRefusedError
    await asyncio.sleep(0.3)  # the money has moved, and the reply is on its way
    while switch() == "hang":
        await asyncio.sleep(0.05)
    if switch() == "lost-reply":
        raise TimeoutError


async def has_charged_under(key_prefix: str) -> bool:
    async with open_ledger() as ledger:
        sql = "SELECT 1 FROM charges WHERE key GLOB ?"
        return bool(await ledger.execute_fetchall(sql, [f"{key_prefix}*"]))
