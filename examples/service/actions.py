"""Who retried or gave up what. The feed has questions and answers, and these are neither."""

import uuid
from datetime import datetime, timezone
from typing import Any, Literal

from langgraph.store.base import BaseStore

NAMESPACE = ("desk", "actions")

Kind = Literal[
    "retried",  # an approved payment that had failed
    "stopped",  # the same
    "cancelled",  # bills that had not been asked yet
]


async def record(store: BaseStore, kind: Kind, by: str, bills: list[dict[str, Any]]) -> None:
    if bills:
        action = {
            "kind": kind,
            "by": by,
            "bills": [{"amount": bill["amount"], "to": bill["to"]} for bill in bills],
            "paid": bills[0].get("paid"),  # for "stopped": what the bank said, or None
            "at": datetime.now(timezone.utc).isoformat(),
        }
        await store.aput(NAMESPACE, uuid.uuid4().hex, action)


async def latest(store: BaseStore, since: datetime, limit: int) -> list[dict[str, Any]]:
    actions = (item.value for item in await store.asearch(NAMESPACE, limit=limit))
    return [action for action in actions if datetime.fromisoformat(action["at"]) >= since]
