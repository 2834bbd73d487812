"""Runs the tests on several LangGraph releases and Pythons, each in an environment of its own.

python -m tests.matrix [NAME ...] [-- PYTEST ARGUMENTS]
"""

import subprocess
import sys
from pathlib import Path

from status_saver._langgraph.versions import SEEN

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv"]

RELEASES = {"lowest": "the floor of each dependency", **SEEN, "newest": "whatever is newest"}
# Each of these gets the newest LangGraph that supports it. uv must find or fetch the interpreter.
PYTHONS = ["python3.10", "python3.15"]


def requirements(name):
    project = ["-e", ".[sqlite,postgres,cli]"]
    if name in ("newest", *PYTHONS):
        return ["--upgrade", *project]
    if name in ("lowest", "1.0.0"):
        project = ["-e", ".[postgres,cli]", "aiosqlite<0.22"]  # as the manual says for 1.0.0
    if name == "lowest":
        options = ["--extra=postgres", "--extra=cli", "--no-deps", "--resolution=lowest-direct"]
        command = [*UV, "pip", "compile", "pyproject.toml", "--no-header", "--no-annotate"]
        floors = subprocess.check_output([*command, *options], cwd=ROOT, text=True).split()
        return [*project, *floors, "langgraph-prebuilt==1.0.0", "langchain-core==1.0.0"]
    release, pins = tuple(map(int, name.split("."))), [f"langgraph=={name}"]
    # These allow a newer langgraph-prebuilt than they can import.
    if release < (1, 0, 2):
        pins.append(f"langgraph-prebuilt=={name}")
    elif release < (1, 1, 8):
        prebuilt = "1.0.5" if release < (1, 0, 6) else "1.0.8" if release < (1, 1, 6) else "1.0.9"
        pins.append(f"langgraph-prebuilt<={prebuilt}")
    return [*project, *pins]


def passes(name, arguments):
    folder = ROOT / ".venvs" / name
    python = name if name in PYTHONS else sys.executable
    install = ["--compile-bytecode", "-p", folder, "--group", "test", *requirements(name)]
    steps = (
        [*UV, "venv", "-q", "--allow-existing", "-p", python, folder],
        [*UV, "pip", "install", "-q", *install],
        [folder / "bin" / "python", "-m", "pytest", *arguments],
    )
    print(f"\n=== {name}: {RELEASES.get(name, 'with the newest LangGraph for it')}", flush=True)
    return all(subprocess.run(step, cwd=ROOT).returncode == 0 for step in steps)


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    names = arguments[:split] or [*RELEASES, *PYTHONS]
    if unknown := set(names) - {*RELEASES, *PYTHONS}:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join([*RELEASES, *PYTHONS])}.")
    if failed := [name for name in names if not passes(name, arguments[split + 1 :])]:
        sys.exit(f"\nFailed on {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
