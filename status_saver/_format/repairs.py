"""Repairs what some savers give back in place of what LangGraph stored.

    Saver                          What it gives back
    Postgres, with SQL_ASCII       the ids in a config as bytes
    Shallow Redis                  "__empty__" for the top-level namespace, in a listing
    Some releases for Redis        a question as a dict with "value" and "id"
    Redis                          an error as a dict that names its class

Every read of the inner saver passes through `repaired`, so no other module knows these four.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, PendingWrite
from langgraph.types import Interrupt

from .._names import CONF, ERROR, INTERRUPT

_EMPTY_NAMESPACE = "__empty__"
_QUESTION_FIELDS = frozenset(field.name for field in dataclasses.fields(Interrupt))


def repaired(saved: CheckpointTuple) -> CheckpointTuple:
    """`saved` itself, if nothing is wrong with it."""
    keys = saved.config[CONF]
    if isinstance(keys.get("thread_id"), bytes) or keys.get("checkpoint_ns") == _EMPTY_NAMESPACE:
        parent = saved.parent_config and _repaired_config(saved.parent_config)
        saved = saved._replace(config=_repaired_config(saved.config), parent_config=parent)
    writes = saved.pending_writes
    if writes and any(map(_is_damaged, writes)):
        saved = saved._replace(pending_writes=list(map(repaired_write, writes)))
    return saved


def repaired_write(write: PendingWrite) -> PendingWrite:
    if not _is_damaged(write):
        return write
    task, channel, value = write
    if channel == ERROR:
        return task, channel, _error_text(value)
    return task, channel, list(map(_as_question, value))


def _repaired_config(config: RunnableConfig) -> RunnableConfig:
    """Given bytes, LangGraph would store the rest of thread "t" under the id "\\x74"."""
    keys = {
        key: value.decode() if isinstance(value, bytes) else value
        for key, value in config[CONF].items()
    }
    if keys.get("checkpoint_ns") == _EMPTY_NAMESPACE:
        keys["checkpoint_ns"] = ""
    return {**config, "configurable": keys}


def _is_damaged(write: PendingWrite) -> bool:
    channel = write[1]
    if channel == INTERRUPT:
        return isinstance(write[2], list | tuple) and any(map(_is_plain_question, write[2]))
    return channel == ERROR and isinstance(write[2], dict)


def _is_plain_question(value: object) -> bool:
    return isinstance(value, dict) and "value" in value and isinstance(value.get("id"), str)


def _as_question(value: Any) -> Any:
    if not _is_plain_question(value):
        return value
    return Interrupt(**{name: value[name] for name in _QUESTION_FIELDS.intersection(value)})


def _error_text(error: dict[str, Any]) -> str:
    """For example, {"id": ["builtins", "KeyError"], ...} is "KeyError()". The message is lost."""
    match error.get("id"):
        case [*_, str(name)]:
            return f"{name}()"
    return str(error)
