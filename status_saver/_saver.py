"""The proxy. It fetches, asks a rule and returns; `_mirror` forwards what is not here."""

from __future__ import annotations

import builtins
import copy
import functools
from collections.abc import (
    AsyncIterator,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from . import _io as io
from ._core.checkpoint_ids import id_after
from ._core.codec import Write
from ._core.threads import cancelled_step
from ._core.untracked import RestoreFactory, Scrubber
from ._core.view import view
from ._core.words import QuestionKey
from ._core.writes import batches
from ._langgraph import caller, release
from ._langgraph.editing import EditCall, finished_edit
from ._langgraph.loop import Loop
from ._langgraph.names import CONF
from ._locks.choose import Locks
from ._locks.lock import Lock
from ._mirror import mirror
from ._options import Options, ThreadLock, check_saver
from ._run import edits
from ._run.first_read import first_read
from ._run.graph import GraphRun
from ._run.run import Run
from ._run.turn import delete_thread, in_turn
from ._threads import ThreadMethods

Self = TypeVar("Self", bound="StatusSaver")

# Shortcuts that some savers offer to LangGraph's server. Forwarded, they would go around the rules.
_BYPASSES = frozenset({"get_iter", "aget_iter", "put_with_writes", "aput_with_writes"})


class StatusSaver(ThreadMethods, BaseCheckpointSaver[Any]):
    """Wraps a checkpoint saver so that pausing and resuming can be trusted.

    Args:
        inner: Any open `BaseCheckpointSaver`. Its attributes and exceptions pass through.
        restore: For each untracked key, a plain function that makes the value anew for a task
            that lost it.
        allow_missing: Untracked keys that a task may resume without.
        scrub: Keep untracked values out of the store by every way in.
        strict: If False, an answer that goes nowhere is logged and dropped, not raised.
        lock: What keeps the runs of a thread apart. By default it is chosen for `inner`; None
            turns it off.
        lock_timeout: Seconds that a resume waits for the lock: 30 by default.
        require_ids: Refuse an answer without an id.
        match_questions: Give an answer only to a question that reads as the one that was shown. A
            function picks the part of a question that counts.
        protect_pauses: Let nothing but an answer, or `cancel`, end a pause.
    """

    def __new__(cls: type[Self], inner: object = None, *args: object, **kwargs: object) -> Self:
        base = inner.inner if isinstance(inner, StatusSaver) else inner
        kind = mirror(cls, base) if isinstance(base, BaseCheckpointSaver) else cls
        return object.__new__(kind)

    def __init__(
        self,
        inner: BaseCheckpointSaver[Any],
        *,
        restore: Mapping[str, RestoreFactory] | None = None,
        allow_missing: Iterable[str] | None = None,
        scrub: bool = False,
        strict: bool = True,
        lock: ThreadLock | EllipsisType | None = ...,
        lock_timeout: float | EllipsisType = ...,
        require_ids: bool = False,
        match_questions: bool | QuestionKey = False,
        protect_pauses: bool = False,
    ) -> None:
        check_saver(inner)
        options = Options()
        if isinstance(inner, StatusSaver):  # a second wrapping keeps what the first asked for
            options, inner = inner._options, inner.inner
        options = options.joined_with(
            restore=restore,
            allow_missing=allow_missing,
            scrub=scrub,
            strict=strict,
            lock=lock,
            lock_timeout=lock_timeout,
            require_ids=require_ids,
            match_questions=match_questions,
            protect_pauses=protect_pauses,
        )
        self._unsupported = release.problem(StatusSaver)
        self.inner = inner
        self._options = options
        self._locks = None if options.lock is None else Locks(inner, options.lock)
        self._takes_path = io.takes_path(inner.put_writes)
        self._atakes_path = io.takes_path(inner.aput_writes)

    def _edit(self, call: EditCall, config: RunnableConfig) -> io.Steps[CheckpointTuple | None]:
        """The read of an `update_state` without `as_node`."""
        where = call.where_stored(config)
        if not self._options.protect_pauses:
            saved = yield from io.get(self.inner, config)
            if not (saved and cancelled_step(saved)):
                return _shown(saved, config, caller.Reader())
            call.check_can_intercept()
            return call.done((yield from edits.edit(self.inner, call, where, Lock(None))))
        call.check_can_intercept()
        work = functools.partial(edits.edit, self.inner, call, where)
        thread_id, timeout = str(config[CONF]["thread_id"]), self._options.lock_timeout
        made = yield from in_turn(self._locks, thread_id, timeout, work, from_nodes=True)
        return call.done(made)

    # Reads

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._unsupported and caller.is_run(config):
            raise release.unsupported(self._unsupported)
        reader = caller.reader()
        if reader.edit and reader.edit.is_plain:
            return io.run(self._edit(reader.edit, config))
        if reader.loop is None:
            return _shown(self.inner.get_tuple(config), config, reader)
        if run := self._hook(reader.loop):
            return io.run(first_read(self.inner, config, run, self._locks))
        return cast(GraphRun, reader.loop.listener).on_read(self.inner.get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._unsupported and caller.is_run(config):
            raise release.unsupported(self._unsupported)
        reader = caller.reader()
        if reader.edit and reader.edit.is_plain:
            return await io.arun(self._edit(reader.edit, config))
        if reader.loop is None:
            return _shown(await self.inner.aget_tuple(config), config, reader)
        if run := self._hook(reader.loop):
            return await io.arun(first_read(self.inner, config, run, self._locks))
        return cast(GraphRun, reader.loop.listener).on_read(await self.inner.aget_tuple(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for_state = self._lists_for_state(caller.reader())
        checkpoints = self.inner.list(config, filter=filter, before=before, limit=limit)
        return map(_as_history, checkpoints) if for_state else checkpoints

    def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        # Not a generator: the inner saver's own is handed out, so closing it frees its lock.
        for_state = self._lists_for_state(caller.reader())
        checkpoints = self.inner.alist(config, filter=filter, before=before, limit=limit)
        return _aas_history(checkpoints) if for_state else checkpoints

    def _hook(self, loop: Loop) -> Run | None:
        """Hook a starting graph. Returns its run, if this is the first read of a top-level one."""
        if loop.listener is not None:  # an earlier read has, or an outer wrapper
            return None
        graph = GraphRun(loop, self._options, self._reload)
        return None if loop.is_nested else graph.run

    def _lists_for_state(self, reader: caller.Reader) -> bool:
        if reader.loop is not None:  # a subgraph that is being replayed reads this way
            self._hook(reader.loop)
        return reader.for_state

    def _reload(self, value: Any) -> Any:
        return self.serde.loads_typed(self.serde.dumps_typed(value))

    # Writes

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._unsupported:
            raise release.unsupported(self._unsupported)
        if made := finished_edit(config):
            return made
        checkpoint = _edited_checkpoint(checkpoint, scrub=self._options.scrub)
        return self.inner.put(config, checkpoint, metadata, new_versions)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._unsupported:
            raise release.unsupported(self._unsupported)
        if made := finished_edit(config):
            return made
        checkpoint = _edited_checkpoint(checkpoint, scrub=self._options.scrub)
        return await self.inner.aput(config, checkpoint, metadata, new_versions)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[Write], task_id: str, task_path: str = ""
    ) -> None:
        path = (task_path,) if self._takes_path else ()
        for batch in batches(_scrubbed(writes) if self._options.scrub else writes, task_id):
            self.inner.put_writes(config, batch, task_id, *path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[Write], task_id: str, task_path: str = ""
    ) -> None:
        path = (task_path,) if self._atakes_path else ()
        for batch in batches(_scrubbed(writes) if self._options.scrub else writes, task_id):
            await self.inner.aput_writes(config, batch, task_id, *path)

    def delete_thread(self, thread_id: str, *args: Any, **kwargs: Any) -> None:
        """Delete a thread, after waiting up to `lock_timeout` for a run that is using it."""
        return io.run(self._delete_thread(thread_id, args, kwargs))

    async def adelete_thread(self, thread_id: str, *args: Any, **kwargs: Any) -> None:
        """`delete_thread`, for `await`."""
        return await io.arun(self._delete_thread(thread_id, args, kwargs))

    def _delete_thread(
        self, thread_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> io.Steps[None]:
        def delete() -> io.Steps[None]:
            return io.call(
                lambda: self.inner.delete_thread(thread_id, *args, **kwargs),
                lambda: self.inner.adelete_thread(thread_id, *args, **kwargs),
            )

        return delete_thread(self._locks, str(thread_id), self._options.lock_timeout, delete)

    # Standing in for the inner saver

    @property
    def serde(self) -> SerializerProtocol:
        return self.inner.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self.inner.serde = serde

    @property
    def config_specs(self) -> builtins.list[Any]:
        return self.inner.config_specs

    if hasattr(BaseCheckpointSaver, "with_allowlist"):  # from langgraph-checkpoint 4.0.1

        def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> StatusSaver:
            inner = self.inner.with_allowlist(extra_allowlist)
            return self if inner is self.inner else self._around(inner)

    def __copy__(self) -> StatusSaver:
        return self._around(copy.copy(self.inner))

    def _around(self, inner: BaseCheckpointSaver[Any]) -> StatusSaver:
        """A clone that shares our locks, around a clone of the inner saver."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), inner=inner)
        return clone

    def __reduce__(self) -> tuple[object, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_locks"}
        return _rebuild, (vars(type(self)).get("_mirrors", type(self)), state)

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__") or name in _BYPASSES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"

    if TYPE_CHECKING:  # these exist if the inner saver has them

        def __enter__(self: Self) -> Self: ...
        def __exit__(self, *exc_info: object) -> bool | None: ...
        async def __aenter__(self: Self) -> Self: ...
        async def __aexit__(self, *exc_info: object) -> bool | None: ...


def _rebuild(kind: type[StatusSaver], state: dict[str, Any]) -> StatusSaver:
    saver = kind.__new__(kind, state["inner"])
    lock = state["_options"].lock
    vars(saver).update(state, _locks=None if lock is None else Locks(state["inner"], lock))
    saver._unsupported = release.problem(StatusSaver)
    return saver


def _scrubbed(writes: Sequence[Write]) -> Sequence[Write]:
    """A run's writes are scrubbed by its hooks; `update_state` has no loop to hook."""
    edit = caller.edit_in_progress()
    return Scrubber(edit.untracked).writes(writes) if edit and edit.untracked else writes


def _edited_checkpoint(checkpoint: Checkpoint, *, scrub: bool) -> Checkpoint:
    if (edit := caller.edit_in_progress()) is None:
        return checkpoint
    # In place, because `update_state` goes on to derive task ids from its checkpoint.
    checkpoint["id"] = id_after(edit.loaded_id, checkpoint["id"])
    if scrub and edit.untracked:
        return Scrubber(edit.untracked).checkpoint(checkpoint)
    return checkpoint


def _shown(
    saved: CheckpointTuple | None, config: RunnableConfig, reader: caller.Reader
) -> CheckpointTuple | None:
    if (reader.unknown and caller.is_unseen_run(config)) or not (saved and saved.pending_writes):
        return saved
    return view(saved, latest=not config[CONF].get("checkpoint_id"), for_state=reader.for_state)


def _as_history(saved: CheckpointTuple) -> CheckpointTuple:
    return view(saved, latest=False, for_state=True)


async def _aas_history(
    checkpoints: AsyncIterator[CheckpointTuple],
) -> AsyncIterator[CheckpointTuple]:
    async for saved in checkpoints:  # `aget_state_history` always reads to the end
        yield _as_history(saved)
