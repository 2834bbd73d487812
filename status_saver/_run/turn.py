"""Work on a thread that is not a run, done under the thread's lock."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from .. import _io as io
from .._core.request import Request
from .._core.waiting import Wait
from .._errors import ThreadBusyError
from .._locks.choose import Locks
from .._locks.lock import Lock
from .._locks.turns import GRACE
from .run import calling_run

logger = logging.getLogger("status_saver")


def in_turn(
    locks: Locks | None,
    thread_id: str,
    timeout: float,
    work: Callable[[Lock], io.Steps[io.T]],
    *,
    from_nodes: bool = False,
    reads: bool = True,
) -> io.Steps[io.T]:
    """`work` is to `confirm` the lock before it writes.

    With `from_nodes`, a node of the run that holds the thread need not wait for that run.
    """
    if locks is None:
        return (yield from work(Lock(None)))
    turn = yield from locks.turn(thread_id, is_async=(yield from io.is_async()), resumes=reads)
    caller = calling_run() if from_nodes else None
    if caller and caller.hold and caller.hold.turn is turn.holder():
        return (yield from work(caller.hold.turn.lock))
    began, wait = time.monotonic(), Wait(Request("no answer", {}), None, timeout)
    try:
        while not (yield from turn.take_or_do_without(began + timeout + GRACE - time.monotonic())):
            if (pause := wait.pause(time.monotonic() - began)) is None:
                raise ThreadBusyError(thread_id, timeout)
            yield from io.sleep(pause)
        result = yield from work(turn.lock)
    except Exception:
        yield from io.call(turn.release, turn.arelease)
        raise
    else:
        yield from io.call(turn.release, turn.arelease)
        return result
    finally:
        turn.end()


def delete_thread(
    locks: Locks | None, thread_id: str, timeout: float, delete: Callable[[], io.Steps[io.T]]
) -> io.Steps[io.T]:
    """Delete once no run has the thread, because a run's next write would bring the thread back.

    Unwrapped, a delete never fails for want of a lock, so it goes ahead if the lock cannot be had.
    """
    has_begun = False

    def work(lock: Lock) -> io.Steps[io.T]:
        nonlocal has_begun
        has_begun = True
        return delete()

    if not (yield from io.is_async()) and io.running_loop():
        timeout = 0  # waiting would block the event loop, and with it any async run on that loop
    try:
        return (yield from in_turn(locks, thread_id, timeout, work, from_nodes=True, reads=False))
    except Exception as error:
        if has_begun:
            raise
        logger.warning("Thread %r is deleted without its lock: %r", thread_id, error)
    return (yield from delete())
