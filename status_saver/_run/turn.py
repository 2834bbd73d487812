"""Work on a thread that is not a run, done under the thread's lock."""

from __future__ import annotations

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


def in_turn(
    locks: Locks | None,
    thread_id: str,
    timeout: float,
    work: Callable[[Lock], io.Steps[io.T]],
    *,
    from_nodes: bool = False,
) -> io.Steps[io.T]:
    """`work` is to `confirm` the lock before it writes.

    With `from_nodes`, a node of the run that holds the thread need not wait for that run.
    """
    if locks is None:
        return (yield from work(Lock(None)))
    turn = yield from locks.turn(thread_id, is_async=(yield from io.is_async()), resumes=True)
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
