"""The listings of one store, read with and without its index."""

from status_saver import StatusSaver


class WithoutIndex(StatusSaver):
    def _index(self):
        yield from ()


class WithoutCatchingUp(StatusSaver):
    """Reads as a read-only role has to."""

    _catches_up = False


def listings(app, kind=StatusSaver, **arguments):
    saver = kind(app.inner)
    found = {"questions": list(app.iterate(saver, "questions", **arguments))}
    arguments.pop("limit", None)
    arguments.pop("oldest_first", None)
    for state in ("waiting", "failed", "pending", ("waiting", "failed", "pending")):
        found[state] = list(app.iterate(saver, "threads", state, **arguments))
        found["count", state] = app.call(saver, "count_threads", state, **arguments)
    return found


def assert_index_agrees(app, *, catches_up=True, **arguments):
    """Before a catch-up, during one and after it."""
    expected = listings(app, WithoutIndex, **arguments)
    assert listings(app, WithoutCatchingUp, **arguments) == expected
    if catches_up:
        assert listings(app, **arguments) == expected
    return expected
