"""`StatusSaver` itself: the methods that LangGraph calls.

Each method finds out who is calling, hands the work to another module, and returns. The methods
about whole threads are in `_thread_api.py` and `_retention_api.py`, and `_capabilities.py` forwards
everything else.
"""

from __future__ import annotations

import builtins
import copy
import functools
import warnings
from collections.abc import (
    AsyncIterator,
    Callable,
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
from typing_extensions import Unpack

from . import _ops as ops
from . import _selftest
from ._capabilities import mirror, unmirrored
from ._edit.update_state import plan_edit
from ._format.marks import configurable_mark, id_after, kept_metadata, without_run_marks
from ._format.pending_writes import PendingWrites
from ._format.put_writes import batches, repeats_a_key, with_latest_values
from ._format.records import Marker, Write, dump_record
from ._format.repairs import repaired
from ._format.state_view import view
from ._format.step import scheduled
from ._langgraph import caller
from ._langgraph.intercept import UpdateStateCall, finished_edit
from ._langgraph.loop import Loop
from ._locks.base import EDIT, FORK, Lock, Need
from ._locks.lease import locks_for
from ._locks.locked_work import with_thread_lock
from ._names import CONF
from ._old_modules import with_old_names
from ._options import (
    AnswerRequest,
    OptionKeywords,
    Options,
    QuestionKey,
    RestoreFactory,
    ThreadLock,
    check_saver,
)
from ._retention_api import RetentionMethods
from ._run.graph import GraphRun
from ._run.run import Run
from ._run.run_lock import calling_lock
from ._run.start import first_read
from ._run.write_queue import WriteQueue
from ._store.listing import aas_shown, as_shown
from ._store.reads import check_not_pruned, config_at
from ._store.store import Store, note_write
from ._thread_api import ThreadMethods
from ._untracked.losses import Scrubber

Self = TypeVar("Self", bound="StatusSaver")

# Shortcuts that some savers offer to LangGraph's server. They would bypass the rules.
_BYPASSES = frozenset({"get_iter", "aget_iter", "put_with_writes", "aput_with_writes"})
_HIDDEN_RUN = (
    "StatusSaver cannot see the run that is reading from it, because a saver around it reads from "
    "another thread or task. So its locks, authorize, and its checks on answers and lost inputs "
    "are off, and it refuses a thread that has a question. Make StatusSaver the outermost wrapper. "
    "To run without those protections, pass match_questions=False, protect_pauses=False and "
    "protect_answers=False."
)
_HIDDEN_AUTHORIZE = (
    "A StatusSaver with authorize is inside another StatusSaver, with a different wrapper between "
    "the two, so its authorize would never be called. Keep one StatusSaver, as the outermost."
)


class StatusSaver(ThreadMethods, RetentionMethods, BaseCheckpointSaver[Any]):
    """Wraps a checkpoint saver so that pausing and resuming can be trusted.

    Args:
        inner: Any open `BaseCheckpointSaver`. Its attributes and exceptions pass through.
        restore: For each untracked key, a plain function that makes the value again for a task
            that has lost it.
        allow_missing: Untracked keys that a task may resume without.
        strict: If False, an answer that no question can take is logged instead of raised.
        lock: What keeps the runs of a thread apart. By default it is chosen for `inner`. None
            turns that lock off or, where `inner` has none, says that one process uses the store.
        lock_timeout: Seconds that a resume waits for the lock: 30 by default.
        require_ids: By default, an answer without an id is refused if it may be meant for an
            earlier question. True always refuses such an answer, and False never does.
        match_questions: By default, an answer goes only to the question that was shown. Pass a
            function to pick the part of a question that counts, or False to compare nothing.
        protect_pauses: By default, new input on a waiting thread is refused. False lets new input
            withdraw the questions. True also keeps an answer from entering other waiting tasks.
        protect_answers: By default, whatever could drop or repeat approved work is refused: new
            input before that work has finished, a replay of the same answer, and a resume without
            its lock. False allows these.
        scrub: By default, untracked values never reach the store. False leaves that to LangGraph.
        authorize: A plain function that is called with an `AnswerRequest` for each new answer or
            correction. If its result is false, the resume raises `NotAllowedError`.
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
        scrub: bool | EllipsisType = ...,
        strict: bool | EllipsisType = ...,
        lock: ThreadLock | EllipsisType | None = ...,
        lock_timeout: float | EllipsisType = ...,
        require_ids: bool | EllipsisType = ...,
        match_questions: bool | QuestionKey | EllipsisType = ...,
        protect_pauses: bool | EllipsisType = ...,
        protect_answers: bool | EllipsisType = ...,
        authorize: Callable[[AnswerRequest], object] | EllipsisType | None = ...,
    ) -> None:
        check_saver(inner)
        options = Options()
        if isinstance(inner, StatusSaver):  # a second wrapping keeps what the first asked for
            options = inner._options
            inner = inner.inner
        options = options.with_arguments(
            restore=restore,
            allow_missing=allow_missing,
            scrub=scrub,
            strict=strict,
            lock=lock,
            lock_timeout=lock_timeout,
            require_ids=require_ids,
            match_questions=match_questions,
            protect_pauses=protect_pauses,
            protect_answers=protect_answers,
            authorize=authorize,
        )
        self._set_up(inner, options)

    @classmethod
    def for_approvals(
        cls: type[Self], inner: BaseCheckpointSaver[Any], **options: Unpack[OptionKeywords]
    ) -> Self:
        """A `StatusSaver` with five options set to True. `options` override them, or add more."""
        safe: OptionKeywords = {
            "require_ids": True,
            "match_questions": True,
            "protect_pauses": True,
            "protect_answers": True,
            "scrub": True,
        }
        return cls(inner, **(safe | options))

    def _set_up(self, inner: BaseCheckpointSaver[Any], options: Options) -> None:
        self.inner = inner
        self._options = options
        self._store = Store(inner)
        self._store.locks = locks_for(self._store, options.lock)
        self._unsupported = _selftest.problem(StatusSaver, ["runs"])

    def _check_supported(self, *features: _selftest.Feature) -> None:
        if problem := _selftest.problem(StatusSaver, [*features]):
            raise RuntimeError(problem)

    # Reads

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._unsupported and caller.may_be_run(config):
            raise RuntimeError(self._unsupported)
        reader = caller.reader()
        if reader.loop:
            return ops.run(self._read_for_run(reader.loop, config))
        if reader.edit and reader.edit.is_plain:
            return ops.run(self._read_for_edit(reader.edit, config))
        return self._shown_to(reader, self._inner_for(reader).get_tuple(config), config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if self._unsupported and caller.may_be_run(config):
            raise RuntimeError(self._unsupported)
        reader = caller.reader()
        if reader.loop:
            read = ops.arun(self._read_for_run(reader.loop, config))
            # A sibling's failure cancels a subgraph twice, and psycopg would close its connection.
            return await (ops.shielded(ops.detach(read)) if reader.loop.is_nested else read)
        if reader.edit and reader.edit.is_plain:
            return await ops.arun(self._read_for_edit(reader.edit, config))
        return self._shown_to(reader, await self._inner_for(reader).aget_tuple(config), config)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        reader = caller.reader()
        self._attach_if_subgraph(reader.loop)  # a replayed subgraph finds its checkpoint this way
        listing = functools.partial(self.inner.list, config, filter=filter, before=before)
        checkpoints = as_shown(listing, limit)
        if not reader.for_state:
            return checkpoints
        plain_keys = caller.callers_keys_without_reducer()
        return (_as_history(saved, plain_keys) for saved in checkpoints)

    def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        reader = caller.reader()
        self._attach_if_subgraph(reader.loop)
        listing = functools.partial(self.inner.alist, config, filter=filter, before=before)
        checkpoints = aas_shown(listing, limit)
        if not reader.for_state:
            return checkpoints
        plain_keys = caller.callers_keys_without_reducer()
        # `aget_state_history` always reads to the end.
        return (_as_history(saved, plain_keys) async for saved in checkpoints)

    def _inner_for(self, reader: caller.Reader) -> BaseCheckpointSaver[Any]:
        """A run also reads earlier checkpoints, to rebuild a `DeltaChannel`."""
        return self.inner if reader.for_state else self._store.with_consistent_reads

    def _shown_to(
        self, reader: caller.Reader, saved: CheckpointTuple | None, config: RunnableConfig
    ) -> CheckpointTuple | None:
        if not (reader.unknown and caller.is_of_top_level_run(config)):
            return _as_shown_to(reader, saved, config)
        saved = saved and repaired(saved)
        step = PendingWrites(saved.pending_writes if saved else None)
        is_at_stake = self._options.protects_questions and (step.open or step.in_progress)
        if is_at_stake or self._options.authorize is not None:
            raise RuntimeError(_HIDDEN_RUN)
        # With stacklevel=1, Python shows the warning once for the whole process.
        warnings.warn(_HIDDEN_RUN, RuntimeWarning, stacklevel=1)
        return saved  # that run needs all of LangGraph's writes

    def _read_for_run(self, loop: Loop, config: RunnableConfig) -> ops.Op[CheckpointTuple | None]:
        """A graph is starting. Its first read is where we attach a `GraphRun` to its loop."""
        if self._options.authorize not in (loop.first_options(self._options).authorize, None):
            raise RuntimeError(_HIDDEN_AUTHORIZE)
        if not loop.is_nested and loop.attach():
            first = yield from first_read(self._store, config, loop, self._options)
            self._listen(loop, Run(loop, self._options, self._store.reload, first))
            return first.history.head and without_run_marks(first.history.head)
        self._attach_if_subgraph(loop)
        saved = yield from self._store.get(config)
        if saved and isinstance(loop.listener, GraphRun):
            # Newer releases read the latest checkpoint before a fork, which must sort after it.
            loop.listener.run.saw_checkpoint(saved.checkpoint["id"])
        return saved

    def _attach_if_subgraph(self, loop: Loop | None) -> None:
        if loop is None or not loop.is_nested or not loop.attach():
            return
        parent = loop.parent_listener
        if isinstance(parent, GraphRun):
            self._listen(loop, parent.run, parent)
        else:
            self._listen(loop, Run.for_lone_subgraph(loop, self._options, self._store.reload))

    def _listen(self, loop: Loop, run: Run, parent: GraphRun | None = None) -> None:
        # Writes may bypass `put` and `put_writes` only if no one else's code is in those.
        is_direct = loop.saver is self and all(
            getattr(getattr(self, name), "__func__", None) is vars(StatusSaver)[name]
            for name in (("aput", "aput_writes") if loop.is_async else ("put", "put_writes"))
        )
        queue = WriteQueue(loop, self._store if is_direct else None, run.lock, run.writes_for)
        GraphRun(loop, run, parent, queue)

    def _read_for_edit(
        self, call: UpdateStateCall, config: RunnableConfig
    ) -> ops.Op[CheckpointTuple | None]:
        """`update_state` without `as_node` is starting. See `_langgraph/intercept.py`."""
        where = call.where_stored(config)
        reader = caller.Reader(edit=call)

        def under_lock(lock: Lock) -> ops.Op[CheckpointTuple | None]:
            saved, edit = yield from plan_edit(self._store, call, where, self._options)
            stored = (yield from edit.make(lock)) if edit else None
            return call.finish_with(stored) if stored else _as_shown_to(reader, saved, config)

        saved, edit = yield from plan_edit(self._store, call, where, self._options)
        if edit is None:  # nothing is at stake, so the edit need not wait for a run
            return _as_shown_to(reader, saved, config)
        self._check_supported("update_state")
        call.check_can_intercept()
        return (yield from self._with_lock(config, EDIT, under_lock))

    def _with_lock(
        self, config: RunnableConfig, need: Need, work: Callable[[Lock], ops.Op[ops.T]]
    ) -> ops.Op[ops.T]:
        timeout = self._options.lock_timeout
        lease = calling_lock().lease
        return with_thread_lock(self._store, config, need, timeout, work, callers_lease=lease)

    # Writes. A run's writes have been through its `GraphRun` by the time they arrive here.

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._unsupported:
            raise RuntimeError(self._unsupported)
        if metadata.get("source") != "loop":  # not a step of a run, so it may be an edit
            stored = ops.run(self._put_if_edit(config, checkpoint, metadata, new_versions))
        else:
            stored = self.inner.put(config, checkpoint, metadata, new_versions)
        note_write(config[CONF].get("thread_id"))
        return stored

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        if self._unsupported:
            raise RuntimeError(self._unsupported)
        if metadata.get("source") != "loop":  # not a step of a run, so it may be an edit
            stored = await ops.arun(self._put_if_edit(config, checkpoint, metadata, new_versions))
        else:
            stored = await self.inner.aput(config, checkpoint, metadata, new_versions)
        note_write(config[CONF].get("thread_id"))
        return stored

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[Write], task_id: str, task_path: str = ""
    ) -> None:
        path = (task_path,) if self._store.takes_task_path else ()
        if self._options.scrub and not caller.is_of_top_level_run(config):
            writes = self._scrubbed_if_edit(writes)
        for batch in batches(writes, task_id):
            self.inner.put_writes(config, batch, task_id, *path)
        note_write(config[CONF].get("thread_id"))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[Write], task_id: str, task_path: str = ""
    ) -> None:
        path = (task_path,) if self._store.atakes_task_path else ()
        if self._options.scrub and not caller.is_of_top_level_run(config):
            writes = self._scrubbed_if_edit(writes)
        for batch in batches(writes, task_id):
            await self.inner.aput_writes(config, batch, task_id, *path)
        note_write(config[CONF].get("thread_id"))

    def _put_if_edit(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> ops.Op[RunnableConfig]:
        if already_stored := finished_edit(config):
            return already_stored
        if edit := caller.edit_in_progress():
            # Changed in place, because `update_state` derives task ids from its checkpoint.
            if edit.loaded:
                checkpoint["id"] = id_after(edit.loaded.checkpoint["id"], checkpoint["id"])
            old = edit.loaded.metadata if edit.loaded else CheckpointMetadata()
            kept = kept_metadata(old, config) | configurable_mark(old, config)
            metadata = cast(CheckpointMetadata, {**kept, **metadata})
            if edit.untracked:
                scrubber = Scrubber(edit.untracked, schema=edit.schema)
                checkpoint = scrubber.edited(checkpoint, edit.loaded, scrubs=self._options.scrub)
        inner = self.inner
        put = ops.call(inner.put, inner.aput, config, checkpoint, metadata, new_versions)
        stored = yield from (self._unless_pruned(edit, put) if edit else put)
        if edit and edit.gives_up_step and scheduled(checkpoint, ()):
            # The tasks that had finished lead on to others, which would look like approved work.
            writes, task_id = dump_record(Marker("given_up", {}))
            yield from self._store.put_writes(stored, writes, task_id)
        return stored

    def _unless_pruned(
        self, edit: caller.EditInProgress, put: ops.Op[RunnableConfig]
    ) -> ops.Op[RunnableConfig]:
        """A fork takes the lock, so that no `prune` deletes what the fork is built on."""
        store = self._store
        config = edit.config
        named_id = config[CONF].get("checkpoint_id")
        latest = (yield from store.get(config_at(config, None))) if named_id else None
        if latest is None or latest.checkpoint["id"] == named_id:
            return (yield from put)

        def under_lock(lock: Lock) -> ops.Op[RunnableConfig]:
            saved = yield from store.get(config)
            yield from check_not_pruned(store, config, saved, latest, edit.delta_keys)
            return (yield from put)

        return (yield from self._with_lock(config, FORK, under_lock))

    def _scrubbed_if_edit(self, writes: Sequence[Write]) -> Sequence[Write]:
        edit = caller.edit_in_progress()
        if not (edit and edit.untracked):
            return writes
        return Scrubber(edit.untracked, schema=edit.schema).writes(writes)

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
            inner = self.inner.with_allowlist(with_old_names(extra_allowlist))
            return self if inner is self.inner else self._clone_around(inner)

    def __copy__(self) -> StatusSaver:
        return self._clone_around(copy.copy(self.inner))

    def _clone_around(self, inner: BaseCheckpointSaver[Any]) -> StatusSaver:
        """A clone of this saver, sharing its locks, that wraps a clone of the inner saver."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), inner=inner, _store=self._store.around(inner))
        return clone

    def __reduce__(self) -> tuple[object, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_store"}
        return _rebuild, (unmirrored(type(self)), state)

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__") or name in _BYPASSES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """`saver.supports_pipeline = False` must reach the saver that reads the attribute."""
        if self._belongs_to_inner(name):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._belongs_to_inner(name):
            delattr(self.inner, name)
        else:
            super().__delattr__(name)

    def _belongs_to_inner(self, name: str) -> bool:
        own = vars(self)
        is_own = name in own or hasattr(type(self), name)
        return not is_own and "_unsupported" in own and hasattr(own["inner"], name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"

    if TYPE_CHECKING:  # these exist if the inner saver has them

        def __enter__(self: Self) -> Self: ...
        def __exit__(self, *exc_info: object) -> bool | None: ...
        async def __aenter__(self: Self) -> Self: ...
        async def __aexit__(self, *exc_info: object) -> bool | None: ...


def _rebuild(kind: type[StatusSaver], state: dict[str, Any]) -> StatusSaver:
    """Unpickles a saver. Pickles refer to this function by name."""
    saver = kind.__new__(kind, state["inner"])
    vars(saver).update(state)
    saver._set_up(state["inner"], state["_options"])
    return saver


def _as_shown_to(
    reader: caller.Reader, saved: CheckpointTuple | None, config: RunnableConfig
) -> CheckpointTuple | None:
    saved = saved and repaired(saved)
    if saved and not reader.edit:  # an edit passes some of our metadata on
        saved = without_run_marks(saved)
    if not (saved and saved.pending_writes):
        return saved
    if repeats_a_key(saved.pending_writes):
        writes = with_latest_values(saved.pending_writes, caller.callers_keys_without_reducer())
        saved = saved._replace(pending_writes=writes)
    return view(saved, latest=not config[CONF].get("checkpoint_id"), for_state=reader.for_state)


def _as_history(saved: CheckpointTuple, keys_without_reducer: Collection[str]) -> CheckpointTuple:
    saved = repaired(saved)
    if saved.pending_writes and repeats_a_key(saved.pending_writes):
        writes = with_latest_values(saved.pending_writes, keys_without_reducer)
        saved = saved._replace(pending_writes=writes)
    return view(saved, latest=False, for_state=True)
