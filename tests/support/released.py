"""Earlier releases, installed from this repository's history, and a worker that runs one."""

import pickle
import subprocess
import sys
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver

ROOT = Path(__file__).parents[2]
COMMITS = {"0.3.0": "a6f1252", "0.4.0": "219079e"}
_WORKER = """
import pickle, sys
sys.path[:0] = sys.argv[1:]
import status_saver
from tests.support.app import App

assert status_saver.__file__.startswith(sys.argv[1])
while sys.stdin.buffer.peek(1):
    setting, function, args = pickle.load(sys.stdin.buffer)
    with App(*setting) as app:
        try:
            result = function(app, *args)
        except Exception as error:
            result = error
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.flush()
"""


def install(version, folder):
    archive = folder / f"status_saver-{version}.tar.gz"
    command = ["git", "archive", f"--prefix=status_saver-{version}/", "-o", archive]
    subprocess.run([*command, COMMITS[version]], cwd=ROOT, check=True)
    options = ["-q", "--no-deps", "-p", sys.executable, "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *options, archive], check=True)
    return folder / "site"


class PicklableSaver(InMemorySaver):
    """Like a saver that is pickled as its address, and connects again when it is loaded."""

    def __reduce__(self):
        return PicklableSaver, ()


class OldWorker(subprocess.Popen):
    def __init__(self, site):
        command = [sys.executable, "-W", "ignore", "-c", _WORKER, site, ROOT]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def begin(self, app, function, *args):
        """Call `function(app, *args)` there, on its own connection to the app's store."""
        setting = (app.kind, app.address, app.is_async, app.durability)
        pickle.dump((setting, function, args), self.stdin)
        self.stdin.flush()

    def result(self):
        """What it returned or raised."""
        return pickle.load(self.stdout)

    def __call__(self, app, function, *args):
        self.begin(app, function, *args)
        return self.result()
