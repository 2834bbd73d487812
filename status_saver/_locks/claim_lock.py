"""A lock that is kept in the store itself, for a store that has no other. See `_store/claims.py`.

Unlike a real lock, a claim outlives a killed worker, and nothing shows whether its worker is alive.
So a claim that has not ended keeps everybody out, except for `invoke(None)`: the caller's
explicit word that the run has died.
"""

from __future__ import annotations

import asyncio
import inspect
import math
import time
import uuid
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _io as io
from .._errors import NoLockError
from .._habits import keeps_first_write, redis_client
from .._names import CONF
from .._store import claims
from .._store.next_tasks import input_came_between, was_resumed_since_input
from .._store.pending_writes import PendingWrites
from .._store.thread_status import may_be_at_work
from .base import Lock
from .worker import Worker, wait

_REDIS_KEY_SECONDS = 60  # the key matters only until the claim's own write has been stored


class ClaimStore:
    """A saver, and what is known about how it treats a second write to one index."""

    def __init__(self, saver: io.Saver) -> None:
        self.saver = saver
        self.redis = redis_client(saver)
        self.can_claim = self.redis is not None or keeps_first_write(saver)  # False until probed


class ClaimLock(Lock):
    advice = (
        " No lock shows whether that run is alive. If it has died, continue with "
        "graph.invoke(None, config), or give its step up with "
        "update_state(config, None, as_node=END)."
    )

    def __init__(
        self,
        store: Hashable,
        claim_store: ClaimStore,
        head: RunnableConfig,
        *,
        is_async: bool,
        takes_over_after: float | None,
    ) -> None:
        """`takes_over_after`: seconds after which the claim that is there now counts as dead."""
        super().__init__(store)
        self._claims = claim_store
        self._saver = claim_store.saver
        self._head = head
        self._token = uuid.uuid4().hex
        self._claimed: list[RunnableConfig] = []  # the checkpoints on which we may have won
        self._takes_over_at = (
            None if takes_over_after is None else time.monotonic() + takes_over_after
        )
        self._has_looked = False
        self._token_on_arrival: str | None = None
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._worker = Worker()
        self._last_job: Future[Any] | None = None

    def acquire(self) -> Future[bool]:
        return self._submit(self._acquire())

    def release(self) -> Future[None]:
        return self._submit(self._release(self._last_job))

    def _submit(self, job: io.Op[io.T]) -> Future[io.T]:
        if self._event_loop:
            future = asyncio.run_coroutine_threadsafe(io.arun(job), self._event_loop)
        else:
            future = self._worker.submit(lambda: io.run(job))
        self._last_job = future
        return future

    def _acquire(self) -> io.Op[bool]:
        saved = yield from io.get(self._saver, self._head)
        if saved is None:
            return True
        if self._is_ours(saved):  # the last attempt's read was behind its write
            return True
        is_taken = yield from self._is_taken(saved)
        self._has_looked = True
        if is_taken:
            return False

        where: RunnableConfig = {CONF: {**self._head[CONF], **saved.config[CONF]}}
        if not (self._claims.can_claim or (yield from self._probe(where))):
            return False
        last = claims.newest_claim(saved.pending_writes)
        yield from self._claim(where, last.number + 1 if last else 1)
        # Reading the latest checkpoint also shows whether the thread has moved on meanwhile.
        saved = yield from io.get(self._saver, self._head)
        return saved is None or self._is_ours(saved)

    def _is_ours(self, saved: CheckpointTuple) -> bool:
        claim = claims.newest_claim(saved.pending_writes)
        return claim is not None and claim.token == self._token

    def _is_taken(self, latest: CheckpointTuple) -> io.Op[bool]:
        claim = claims.newest_claim(latest.pending_writes)
        step = PendingWrites(latest.pending_writes)
        if claim is None and not may_be_at_work(latest, step):
            return False
        claim = claim or (yield from self._claim_behind(latest))
        if claim is None:
            # A shallow saver has lost the claim of a resume that may still be at work.
            is_at_stake = not step.open and was_resumed_since_input(latest.checkpoint)
            return is_at_stake and self._takes_over_at is None
        if not self._has_looked:
            self._token_on_arrival = claim.token
        is_overdue = self._takes_over_at is not None and time.monotonic() >= self._takes_over_at
        return not (claim.has_ended or (is_overdue and claim.token == self._token_on_arrival))

    def _claim_behind(self, saved: CheckpointTuple) -> io.Op[claims.Claim | None]:
        """A run's claim stays on the checkpoint that the run began from."""
        while saved.parent_config:
            keys = {**self._head[CONF], **saved.parent_config[CONF]}
            parent = yield from io.get(self._saver, {CONF: keys})
            is_gone = parent is None or parent.checkpoint["id"] != keys["checkpoint_id"]
            if parent is None or is_gone or input_came_between(parent, saved):
                break
            if claim := claims.newest_claim(parent.pending_writes):
                return claim
            saved = parent
        return None

    def _probe(self, where: RunnableConfig) -> io.Op[bool]:
        for batch in claims.dump_probe(self._token):
            yield from io.put_writes(self._saver, where, *batch, "")
        saved = yield from io.get(self._saver, where)
        keeps_first = claims.kept_first_probe(saved.pending_writes if saved else (), self._token)
        if keeps_first is False:
            raise NoLockError(str(self._head[CONF]["thread_id"]), type(self._saver).__name__)
        self._claims.can_claim = bool(keeps_first)
        return self._claims.can_claim

    def _claim(self, where: RunnableConfig, number: int) -> io.Op[None]:
        if self._claims.redis is not None and not (yield from self._wins_on_redis(where, number)):
            return
        if where not in self._claimed:
            self._claimed.append(where)
        batch = claims.dump_claim(number, self._token)
        try:
            yield from io.put_writes(self._saver, where, *batch, "")
        except Exception:
            # MongoDB raises if two workers insert one row at once. A real failure comes again.
            yield from io.put_writes(self._saver, where, *batch, "")

    def _wins_on_redis(self, where: RunnableConfig, number: int) -> io.Op[bool]:
        """Its saver overwrites a write, so only the winner of `SET NX` may make one."""
        key = (
            f"status_saver:claim:{where[CONF]['checkpoint_id']}:{number}:{where[CONF]['thread_id']}"
        )

        def set_if_new() -> Any:
            return self._claims.redis.set(key, self._token, nx=True, ex=_REDIS_KEY_SECONDS)

        async def aset_if_new() -> Any:
            result = set_if_new()
            return await result if inspect.isawaitable(result) else result

        return bool((yield from io.call(set_if_new, aset_if_new)))

    def _release(self, attempt: Future[Any] | None) -> io.Op[None]:
        if attempt and not attempt.done():
            yield from wait(attempt, math.inf)
        for where in self._claimed:
            yield from io.put_writes(self._saver, where, *claims.dump_end(self._token), "")
