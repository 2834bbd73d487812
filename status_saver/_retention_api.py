"""The methods of `StatusSaver` that delete."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, cast

from langchain_core.runnables import RunnableConfig

from . import _ops as ops
from ._errors import ThreadBusyError
from ._format.status import ThreadStatus
from ._index.retain import forget_thread, purge_events
from ._locks.locked_work import after_any_run
from ._names import CONF
from ._options import Options
from ._query.search import time_before
from ._retention.batches import OldThreads, Tally
from ._retention.prune import checked_thread_ids, prune
from ._retention.purge import Purge
from ._run.run_lock import calling_lock
from ._store.reads import head_config
from ._store.store import Store, note_write

logger = logging.getLogger("status_saver")


class RetentionMethods:
    _store: Store
    _options: Options

    def prune(
        self, thread_ids: Iterable[str], *, strategy: str = "keep_latest", **options: Any
    ) -> None:
        """Delete the checkpoints that these threads need only for time travel.

        Their questions, answers, keys and unfinished work stay. A busy thread is skipped.

        Args:
            strategy: "delete" erases each thread instead, as `delete_thread` does.
            options: For a saver that has a `prune` with further arguments.
        """
        ops.run(self._prune(checked_thread_ids(thread_ids, strategy), strategy, options))

    async def aprune(
        self, thread_ids: Iterable[str], *, strategy: str = "keep_latest", **options: Any
    ) -> None:
        """`prune`, for `await`."""
        await ops.arun(self._prune(checked_thread_ids(thread_ids, strategy), strategy, options))

    def purge(
        self,
        *,
        older_than: timedelta,
        filter: dict[str, Any] | None = None,
        keep_events: bool = True,
    ) -> int:
        """Delete finished threads, and return how many. A busy thread is skipped.

        Args:
            older_than: Only threads that have been idle for this long.
            filter: Keys and values that a thread's metadata must have.
            keep_events: The threads' events stay in the feed. A thread whose answers no feed holds
                is left, and at the end that raises RuntimeError. False erases the events too.
        """
        return ops.run(self._purge(older_than, filter, keep_events))

    async def apurge(
        self,
        *,
        older_than: timedelta,
        filter: dict[str, Any] | None = None,
        keep_events: bool = True,
    ) -> int:
        """`purge`, for `await`."""
        return await ops.arun(self._purge(older_than, filter, keep_events))

    def purge_events(self, *, older_than: timedelta) -> int:
        """Delete the events that are at least this old, and return how many."""
        return ops.run(purge_events(self._store, time_before(older_than)))

    async def apurge_events(self, *, older_than: timedelta) -> int:
        """`purge_events`, for `await`."""
        return await ops.arun(purge_events(self._store, time_before(older_than)))

    def delete_thread(self, thread_id: str | RunnableConfig, *args: Any, **kwargs: Any) -> None:
        """Erase a thread and its events. Waits for a run, up to `lock_timeout`."""
        timeout = self._options.lock_timeout
        return cast(None, ops.run(self._delete_thread(thread_id, timeout, args, kwargs)))

    async def adelete_thread(
        self, thread_id: str | RunnableConfig, *args: Any, **kwargs: Any
    ) -> None:
        """`delete_thread`, for `await`."""
        timeout = self._options.lock_timeout
        return cast(None, await ops.arun(self._delete_thread(thread_id, timeout, args, kwargs)))

    def _prune(
        self, thread_ids: list[str], strategy: str, options: Mapping[str, Any]
    ) -> ops.Op[None]:
        if strategy == "keep_latest":
            return (yield from prune(self._store, thread_ids, options))
        for thread_id in thread_ids:
            try:
                yield from self._delete_thread(thread_id, 0, (), {})
            except ThreadBusyError:
                logger.warning("Thread %r is busy, and was not deleted.", thread_id)

    def _purge(
        self, older_than: timedelta, filter: dict[str, Any] | None, keep_events: bool
    ) -> ops.Op[int]:
        old = OldThreads(self._store, older_than, filter)
        return Purge(self._store, old, Tally(), keep_events).run()

    def _delete_thread(
        self,
        thread: str | RunnableConfig,
        timeout: float,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> ops.Op[object]:
        """Some savers return a value, although the base class does not."""
        if isinstance(thread, list | tuple | set | ThreadStatus | None):
            raise TypeError("delete_thread takes one thread id, or a config.")
        thread_id = (
            head_config(thread)[CONF]["thread_id"] if isinstance(thread, Mapping) else thread
        )

        def delete() -> ops.Op[object]:
            return ops.write(
                lambda: self._store.saver.delete_thread(thread_id, *args, **kwargs),
                lambda: self._store.saver.adelete_thread(thread_id, *args, **kwargs),
            )

        lease = calling_lock().lease
        result = yield from after_any_run(
            self._store, {CONF: {"thread_id": thread_id}}, timeout, delete, lease
        )
        note_write(thread_id)
        yield from forget_thread(self._store, str(thread_id))
        return result
