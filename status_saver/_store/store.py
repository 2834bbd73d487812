"""The inner saver, and what we have worked out about it. All our reads and writes use this."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from .. import _ops as ops
from .._format.repairs import repaired
from .._names import CONF
from .._sql import grouping
from .._sql.database import POSTGRES, Database
from .._sql.grouping import Call

if TYPE_CHECKING:
    from .._locks.lease import Locks

_T = TypeVar("_T")

SEARCH_LIMIT = 10_000
"""The number of checkpoints at which the Redis saver silently cuts a listing off."""

_LOCAL_OR_SQL = tuple(f"langgraph.checkpoint.{name}" for name in ("memory", "sqlite", "postgres"))
_WELL_KNOWN = (*_LOCAL_OR_SQL, "langgraph.checkpoint.mongodb", "langgraph.checkpoint.mysql")
_write_counts = [0] * 1024  # threads that share a counter only cause a needless load


class Writing(NamedTuple):
    """How a store takes the writes that are waiting together."""

    groups: bool = False
    """In one transaction."""
    is_concurrent: bool = True
    """Otherwise side by side. The memory and SQL savers gain nothing from that."""
    is_instant: bool = False
    """The store is in memory, so an async run needs no background task to write to it."""


class Store:
    def __init__(self, saver: ops.Saver) -> None:
        self.saver = saver
        self.database = Database.of(saver)
        """For our own queries, on SQLite and Postgres."""
        self.tables = self.database if self.database and self.database.keeps_history else None
        """The same, if the database has the usual tables."""
        self.locks: Locks | None = None
        """None if the app has turned the lock off."""

    def around(self, clone: ops.Saver) -> Store:
        """The same store and the same locks, through a clone of the saver."""
        store = Store(clone)
        store.locks = self.locks
        return store

    @property
    def serde(self) -> SerializerProtocol:
        return self.saver.serde

    def reload(self, value: Any) -> Any:
        """A value as the store would give it back."""
        return self.serde.loads_typed(self.serde.dumps_typed(value))

    def next_version(self, last: Any) -> Any:
        return self.saver.get_next_version(last, None)

    # Reading

    def get(self, config: RunnableConfig) -> ops.Op[CheckpointTuple | None]:
        saver = self.with_consistent_reads
        saved = yield from ops.call(saver.get_tuple, saver.aget_tuple, config)
        return saved and repaired(saved)

    def scan(
        self,
        config: RunnableConfig | None,
        visit: Callable[[CheckpointTuple], None],
        limit: int | None = None,
        filter: dict[str, Any] | None = None,
    ) -> ops.Op[None]:
        """`visit` must not call the saver, because SQL savers hold their mutex while they list."""

        def each() -> None:
            for saved in self.saver.list(config, filter=filter, limit=limit):
                visit(repaired(saved))

        async def aeach() -> None:
            async for saved in self.saver.alist(config, filter=filter, limit=limit):
                visit(repaired(saved))

        return ops.call(each, aeach)

    # Writing

    def put(self, config: RunnableConfig, *args: object) -> ops.Op[RunnableConfig]:
        stored = yield from ops.write(self.saver.put, self.saver.aput, config, *args)
        note_write(config[CONF]["thread_id"])
        return stored

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[object], task_id: str, task_path: str = ""
    ) -> ops.Op[None]:
        saver = self.saver
        takes_path = self.atakes_task_path if (yield from ops.is_async()) else self.takes_task_path
        path = (task_path,) if takes_path else ()
        yield from ops.write(saver.put_writes, saver.aput_writes, config, writes, task_id, *path)

    def writing(self, *, is_async: bool) -> Writing:
        """Asked for each run, because an app can replace a method or begin a transaction."""
        names = ("aput", "aput_writes") if is_async else ("put", "put_writes")
        for name in names:
            function = getattr(getattr(self.saver, name), "__func__", None)
            # Not `__module__`, which an instrumented method copies from the original.
            module = getattr(function, "__globals__", {}).get("__name__", "")
            if not module.startswith(_LOCAL_OR_SQL):
                return Writing()
        groups = self._may_group and grouping.is_free(self.saver)
        is_instant = is_async and isinstance(self.saver, InMemorySaver)
        return Writing(groups, is_concurrent=False, is_instant=is_instant)

    def put_at_once(self, call: Call) -> None:
        """Only if `writing` says that the store `is_instant`."""
        call.make(self.saver.put, self.saver.put_writes)
        note_write(call.config[CONF]["thread_id"])

    def put_together(self, calls: Sequence[Call]) -> ops.Op[None]:
        """Only if `writing` says that the store `groups`."""
        yield from ops.call(grouping.send, grouping.asend, self.saver, calls)
        note_write(calls[0].config[CONF]["thread_id"])

    @functools.cached_property
    def _may_group(self) -> bool:
        return self.tables is not None and self.tables.dialect is POSTGRES

    # How savers differ

    @functools.cached_property
    def takes_task_path(self) -> bool:
        """False for an older saver, whose `put_writes` lacks that parameter."""
        return "task_path" in inspect.signature(self.saver.put_writes).parameters

    @functools.cached_property
    def atakes_task_path(self) -> bool:
        return "task_path" in inspect.signature(self.saver.aput_writes).parameters

    @property
    def lists_everything(self) -> bool:
        """Whether the saver's `list` is known to leave nothing out."""
        return _is_well_known(self.saver.list)

    @property
    def listing_limit(self) -> int | None:
        """For a whole listing. Given no limit, the async shallow Redis saver stops at 100."""
        return None if self.lists_everything else SEARCH_LIMIT

    @property
    def may_renew_on_read(self) -> bool:
        """Whether `get_tuple` may renew a thread's time to live, as with `refresh_on_read`."""
        return not _is_well_known(self.saver.get_tuple)

    @property
    def keeps_first_write(self) -> bool:
        """Whether the saver is known to ignore an ordinary write at an index that is in use."""
        return _is_well_known(self.saver.put_writes)

    @property
    def redis_client(self) -> Any:
        return getattr(self.saver, "_redis", None)

    @property
    def stores_metadata(self) -> bool:
        """Whether the saver stores a config's metadata. Redis does not."""
        return self.redis_client is None

    @property
    def may_ignore_case(self) -> bool:
        """Whether two spellings of a thread id may count as one, as on MySQL by default."""
        modules = (base.__module__ for base in type(self.saver).__mro__)
        return any(module.startswith("langgraph.checkpoint.mysql") for module in modules)

    @property
    def with_consistent_reads(self) -> ops.Saver:
        """The saver itself, or a copy of a DynamoDB saver, whose reads lag behind by default."""
        repo = vars(self.saver).get("repo")
        if repo is None or getattr(repo, "consistent_read", True):
            return self.saver
        storage = _copy_with(repo.storage, consistent_read=True)
        repo = _copy_with(repo, consistent_read=True, storage=storage)
        return _copy_with(self.saver, repo=repo, storage=storage)


def locks_of(saver: object) -> Locks | None:
    """Of a `StatusSaver`, which shares them with its clones. None for any other saver."""
    store = getattr(saver, "_store", None)
    return store.locks if isinstance(store, Store) else None


def note_write(thread_id: object) -> None:
    """Counts this process's writes to a thread, so that a listing knows when to load it again."""
    _write_counts[hash(str(thread_id)) % len(_write_counts)] += 1


def write_count(thread_id: str) -> int:
    return _write_counts[hash(thread_id) % len(_write_counts)]


def _is_well_known(method: object) -> bool:
    return getattr(method, "__module__", "").startswith(_WELL_KNOWN)


def _copy_with(original: _T, **attributes: object) -> _T:
    clone = copy.copy(original)
    vars(clone).update(attributes)
    return clone
