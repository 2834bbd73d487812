"""The habits of savers that do not give back what LangGraph stored. This is pure.

    Saver                          What it gives back
    Postgres, with SQL_ASCII       the ids in a config as bytes
    Shallow Redis                  "__empty__" for the top-level namespace, in a listing
    Some releases for Redis        a question as a dict with "value" and "id"
    Redis                          an error as a dict that names its class

Every read of the inner saver passes through `repaired`, so no other module knows these four.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, PendingWrite
from langgraph.types import Interrupt

from ._names import CONF, ERROR, INTERRUPT

_T = TypeVar("_T")

SEARCH_LIMIT = 10_000
"""The number of checkpoints at which the Redis saver silently cuts a listing off."""

_WELL_KNOWN = tuple(
    f"langgraph.checkpoint.{name}" for name in ("memory", "sqlite", "postgres", "mongodb", "mysql")
)
_EMPTY_NAMESPACE = "__empty__"
_QUESTION_FIELDS = frozenset(field.name for field in dataclasses.fields(Interrupt))


def lists_everything(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether the saver's `list` is known to leave nothing out."""
    return getattr(saver.list, "__module__", "").startswith(_WELL_KNOWN)


def listing_limit(saver: BaseCheckpointSaver[Any]) -> int | None:
    """The `limit` for a whole listing. Given none, the async shallow Redis saver stops at 100."""
    return None if lists_everything(saver) else SEARCH_LIMIT


def may_renew_on_read(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether `get_tuple` may renew a thread's time to live, as with Redis's `refresh_on_read`."""
    return not getattr(saver.get_tuple, "__module__", "").startswith(_WELL_KNOWN)


def keeps_first_write(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether the saver is known to ignore an ordinary write at an index that is already used."""
    return getattr(saver.put_writes, "__module__", "").startswith(_WELL_KNOWN)


def redis_client(saver: BaseCheckpointSaver[Any]) -> Any:
    """The client of a Redis saver, or None."""
    return getattr(saver, "_redis", None)


def stores_metadata(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether the saver stores a config's metadata. Redis does not."""
    return redis_client(saver) is None


def may_ignore_case(saver: BaseCheckpointSaver[Any]) -> bool:
    """Whether the store may take two spellings of a thread id for one, as MySQL does by default."""
    return any(
        base.__module__.startswith("langgraph.checkpoint.mysql") for base in type(saver).__mro__
    )


def with_consistent_reads(saver: BaseCheckpointSaver[Any]) -> BaseCheckpointSaver[Any]:
    """The saver itself, or a copy of a DynamoDB saver, whose reads by default lag behind writes."""
    repo = vars(saver).get("repo")
    if repo is None or getattr(repo, "consistent_read", True):
        return saver
    storage = _copy_with(repo.storage, consistent_read=True)
    repo = _copy_with(repo, consistent_read=True, storage=storage)
    return _copy_with(saver, repo=repo, storage=storage)


def _copy_with(original: _T, **attributes: object) -> _T:
    clone = copy.copy(original)
    vars(clone).update(attributes)
    return clone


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
