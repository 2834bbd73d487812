"""Real child processes, forked from a server that has the imports done."""

import contextlib
import multiprocessing
import warnings

from .app import App

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        __name__,
        "langgraph.checkpoint.postgres",
        "langgraph.checkpoint.postgres.aio",
        "tests.generated.test_retention",
        "tests.support.payments",
        "tests.production.test_claims",
        "tests.production.test_crashes",
        "tests.inbox.test_feed_crashes",
        "tests.production.test_pooler",
        "tests.production.test_prune",
        "tests.production.test_recover",
        "tests.production.test_workers",
    ]
)


def _main(pipe, setting, function, args):
    warnings.simplefilter("ignore")
    with App(*setting) as app:
        try:
            result = function(app, *args)
        except Exception as error:
            result = error
    pipe.send(result)


class Child:
    """Calls `function(app, *args)` in a new process, on its own connection to the app's store."""

    def __init__(self, app, function, *args):
        setting = (app.kind, app.address, app.is_async, app.durability)
        self._pipe, theirs = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_main, args=(theirs, setting, function, args))
        self.process.daemon = True
        self.process.start()
        theirs.close()

    def result(self):
        """What it returned or raised; None if it was killed."""
        result = None
        with self._pipe, contextlib.suppress(EOFError):
            result = self._pipe.recv()
        self.process.join()
        return result


def note(path, line):
    """A side effect that other processes can count."""
    with open(path, "a") as file:
        file.write(f"{line}\n")
