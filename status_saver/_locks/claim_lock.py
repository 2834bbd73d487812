"""A lock that is kept in the store itself, for a store that has no other. See `_format/claims.py`.

Unlike a real lock, a claim outlives a killed worker. So its holder writes a heartbeat, and a worker
that waits looks at whether the heartbeat advances. No two machines' clocks are compared.

    The heartbeat                   The thread               Who takes the claim over
    advances                        any                      nobody
    has stood still for 6 seconds   has no approved work     any call
    has stood still for 6 seconds   has approved work left   `invoke(None)`, `cancel` or a deletion

The last row is for a worker that is only frozen, in the middle of a payment. A second click must
not pay again, so it takes the caller's explicit word that the run is over. If the frozen worker
wakes, it finds its claim gone, and writes no more.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import math
import time
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from .. import _ops as ops
from .._errors import NoLockError, TakenOverError
from .._format import claims
from .._format.claims import Batch, Claim
from .._names import CONF
from .._store.reads import find_unfinished_answer
from .._store.store import Store
from .base import Lock, Need
from .worker import Worker, wait

logger = logging.getLogger("status_saver")

# All in seconds.
BEAT_INTERVAL = 0.75
SILENCE_LIMIT = 6.0  # a claim whose heartbeat stands still for this long may be taken over
_LAG_PAUSES = (0.02, 0.05, 0.2)  # between reads that do not show a claim that was just written
_REDIS_KEY_LIFE = 30  # in case a worker dies while it has the key

_OVERWRITES = "overwrites stored writes"
_HIDES_WRITES = "does not show a write once it is made, perhaps because it buffers writes"
_HAS_ONE_NAMESPACE = "ignores checkpoint_ns"


class ClaimStore:
    """A saver, and what is known about whether it can hold claims."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.redis = store.redis_client
        is_known = self.redis is not None or store.keeps_first_write
        self.holds_claims: bool | None = is_known or None  # None until a claim has shown it


class _Watch(NamedTuple):
    """Another worker's claim, as it was last seen."""

    claim: Claim
    since: float
    is_first_sight: bool


class ClaimLock(Lock):
    advice = (
        " If that run's worker has died, continue with graph.invoke(None, config), or give its "
        "work up with saver.cancel(thread). Neither takes the thread from a live run."
    )
    can_be_lost = True
    needs_keep_alive = True

    def __init__(
        self,
        store: Hashable,
        claim_store: ClaimStore,
        head: RunnableConfig,
        need: Need,
        *,
        is_async: bool,
    ) -> None:
        super().__init__(store)
        self._claims = claim_store
        self._store = claim_store.store
        self._head = head
        self._thread_id = str(head[CONF]["thread_id"])
        self._need = need
        self._event_loop = asyncio.get_running_loop() if is_async else None
        self._worker = Worker()
        self._attempt: Future[bool] | None = None  # in an async run
        self._watch: _Watch | None = None
        self._protected_token = ""  # of a silent claim that this call may not take over

        self._token = uuid.uuid4().hex
        self._number: int | None = None  # set while our claim has won, or may have
        self._is_held = False
        self._beat: Future[None] | None = None
        self._beats = 0
        self._last_beat_at = 0.0  # when the last write began that has reached the store
        self._was_silent = False
        self._is_lost = False

    # Taking the claim

    def acquire(self) -> bool | Future[bool]:
        if self._event_loop is None:  # here, because a saver may have a connection for each thread
            return ops.run(self._acquire())
        self._attempt = self._in_background(self._acquire())
        return self._attempt

    def _acquire(self) -> ops.Op[bool]:
        if self._claims.holds_claims is False and not self._need.relies_on_read:
            return True
        page = yield from self._newest_page()
        if page and not claims.is_page(page):
            return self._cannot_claim(_HAS_ONE_NAMESPACE)
        if not (page or self._need.may_start_thread or (yield from self._latest_checkpoint())):
            return True  # a mistyped thread id must leave nothing behind
        last = claims.newest_claim(page)
        if last and last.token == self._token:  # the last attempt's read was behind its write
            return self._won()
        if last and not last.has_ended and not (yield from self._may_take_over(last)):
            return False
        self.holder_may_be_dead = False
        if self._claims.redis is not None:
            return (yield from self._claim_on_redis(last))
        return (yield from self._claim_after(page))

    def _may_take_over(self, claim: Claim) -> ops.Op[bool]:
        now = time.monotonic()
        if self._watch is None or self._watch.claim != claim:
            self._watch = _Watch(claim, now, is_first_sight=self._watch is None)
        is_silent = now >= self._watch.since + SILENCE_LIMIT
        self.holder_may_be_dead = self._watch.is_first_sight and not is_silent
        if not is_silent or claim.token == self._protected_token:
            return False
        latest = None if self._need.ends_dead_run else (yield from self._latest_checkpoint())
        if latest and (yield from find_unfinished_answer(self._store, self._head, latest)):
            self._protected_token = claim.token
            return False
        return True

    def _claim_after(self, page: CheckpointTuple | None) -> ops.Op[bool]:
        number = claims.next_number(page)
        is_trial = not self._claims.holds_claims
        self._last_beat_at = time.monotonic()
        if not claims.has_room_for(page, number):
            args = (claims.page_config(self._head), claims.new_page(number), claims.PAGE_METADATA)
            yield from _twice(lambda: self._store.put(*args, {}))
        self._number = number
        yield from _twice(lambda: self._write(claims.dump_claim(number, self._token)))
        if is_trial:
            yield from self._write(claims.dump_second_claim(number, self._token))

        winner = yield from self._read_back(number)
        if winner is None:
            return is_trial and self._cannot_claim(_HIDES_WRITES)
        if winner.was_overwritten:
            return self._cannot_claim(_OVERWRITES)
        if winner.token != self._token:
            self._number = None
            return False
        return self._won()

    def _read_back(self, number: int) -> ops.Op[Claim | None]:
        """The newest claim, once the store shows one with at least this number."""
        for pause in (*_LAG_PAUSES, 0):
            claim = claims.newest_claim((yield from self._newest_page()))
            if claim and claim.number >= number:
                return claim
            yield from ops.sleep(pause)
        return None

    def _claim_on_redis(self, last: Claim | None) -> ops.Op[bool]:
        """The Redis saver overwrites a write, so a `SET NX` key lets one worker claim at a time."""
        redis = self._claims.redis
        key = f"status_saver:claim:{self._thread_id}"
        if not (yield from _on_redis(lambda: redis.set(key, 1, nx=True, ex=_REDIS_KEY_LIFE))):
            return False
        try:
            page = yield from self._newest_page()
            return claims.newest_claim(page) == last and (yield from self._claim_after(page))
        finally:
            yield from _on_redis(lambda: redis.delete(key))

    def _won(self) -> bool:
        self._claims.holds_claims = True
        self._is_held = True
        return True

    def _cannot_claim(self, habit: str) -> bool:
        """New input goes on, as it would unwrapped. The runs of this process still take turns."""
        self._claims.holds_claims = False
        if self._need.relies_on_read:
            cause = f"{type(self._store.saver).__name__} has no lock, and {habit}"
            raise NoLockError(self._thread_id, cause)
        return True

    # Keeping the claim

    def keep_alive(self) -> None:
        if not self._is_held or time.monotonic() < self._last_beat_at + BEAT_INTERVAL:
            return
        if self._beat is None or self._beat.done():
            self._beat = self._worker.submit(self._beat_now)

    def _beat_now(self) -> None:
        """On the worker's thread."""
        try:
            if self._event_loop is None:
                return ops.run(self._write_beat())
            beat = self._in_background(self._write_beat())
            while not (beat.done() or self._event_loop.is_closed()):
                ops.run(wait(beat, BEAT_INTERVAL))
                if not beat.done():  # a node blocks the event loop, so try the saver's sync side
                    with contextlib.suppress(NotImplementedError):
                        ops.run(self._write_beat())
            beat.result(0)
        except Exception as error:
            logger.warning("Thread %r: a heartbeat was not stored: %r", self._thread_id, error)

    def _write_beat(self) -> ops.Op[None]:
        began = time.monotonic()
        if self._is_held and (yield from self._still_exists()):
            self._beats += 1
            yield from self._write(claims.dump_beat(self._token, self._beats))
            self._was_silent |= self._is_overdue()
            self._last_beat_at = began

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._last_beat_at + SILENCE_LIMIT / 2

    def check(self) -> None:
        if self._is_lost:
            raise TakenOverError(self._thread_id, "its worker had given no sign of life")

    def confirm(self) -> ops.Op[None]:
        if self._is_held and (self._was_silent or self._is_overdue()):
            if (yield from self._is_newest()):
                self._was_silent = False
            else:
                self._is_lost = True
                self._is_held = False
                self._number = None
        self.check()

    # Ending the claim

    def release(self) -> Future[None] | None:
        self._is_held = False
        if self._event_loop is None and self._need.deletes_thread:
            return ops.run(self._release())  # which reads
        return self._in_background(self._release())

    def _release(self) -> ops.Op[None]:
        if self._attempt and not self._attempt.done():
            yield from wait(self._attempt, math.inf)
        self._is_held = False
        if self._number is not None and (yield from self._still_exists()):
            yield from self._write(claims.dump_end(self._token))

    def _still_exists(self) -> ops.Op[bool]:
        """A thread's claims go with the thread, and no later write may bring a row back."""
        return not self._need.deletes_thread or (yield from self._is_newest())

    # The store

    def _is_newest(self) -> ops.Op[bool]:
        claim = claims.newest_claim((yield from self._newest_page()))
        return claim is not None and claim.token == self._token

    def _newest_page(self) -> ops.Op[CheckpointTuple | None]:
        return self._store.get(claims.page_config(self._head))

    def _latest_checkpoint(self) -> ops.Op[CheckpointTuple | None]:
        return self._store.get(self._head)

    def _write(self, batch: Batch) -> ops.Op[None]:
        return self._store.put_writes(claims.page_config(self._head, self._number), *batch, "")

    def _in_background(self, job: ops.Op[ops.T]) -> Future[ops.T]:
        if self._event_loop:
            return asyncio.run_coroutine_threadsafe(ops.arun(job), self._event_loop)
        return self._worker.submit(lambda: ops.run(job))


def _twice(write: Callable[[], ops.Op[object]]) -> ops.Op[None]:
    """MongoDB raises if two workers insert one row at once. A real failure comes again."""
    try:
        yield from write()
    except Exception:
        yield from write()


def _on_redis(command: Callable[[], Any]) -> ops.Op[object]:
    """An async run may have a saver with a sync client."""

    async def acommand() -> object:
        result = command()
        return await result if inspect.isawaitable(result) else result

    return ops.call(command, acommand)
