"""A stand-in for a bank. Its ledger is a SQLite file, which the workers of one machine share."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

import aiosqlite

LEDGER = os.environ.get("LEDGER", "ledger.db")


@asynccontextmanager
async def open_ledger() -> AsyncIterator[aiosqlite.Connection]:
    async with aiosqlite.connect(LEDGER, isolation_level=None) as ledger:
        await ledger.execute(
            "CREATE TABLE IF NOT EXISTS charges (key TEXT PRIMARY KEY, amount TEXT, payee TEXT)"
        )
        yield ledger


async def transfer(amount: Decimal, to: str, idempotency_key: str) -> None:
    """As at a real bank, a key that has been charged is not charged again."""
    async with open_ledger() as ledger:
        charge = (idempotency_key, str(amount), to)
        await ledger.execute("INSERT OR IGNORE INTO charges VALUES (?, ?, ?)", charge)
    await asyncio.sleep(1)  # the money has moved, and the reply is on its way


async def charged_under(key_prefix: str) -> Decimal:
    async with open_ledger() as ledger:
        sql = "SELECT amount FROM charges WHERE key GLOB ?"
        rows = await ledger.execute_fetchall(sql, [f"{key_prefix}*"])
    return sum((Decimal(amount) for (amount,) in rows), Decimal(0))
