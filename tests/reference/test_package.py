"""The package as a user gets it: installed outside the checkout, with and without its extras."""

import json
import shutil
import subprocess
import sys

import pytest

from ..support.app import App
from ..support.graphs import ask, chain
from .test_docs import ROOT, blocks, normal

pytestmark = [pytest.mark.processes, pytest.mark.slow, pytest.mark.timeout(600)]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(source, extras, folder):
    """The `bin` of a new environment that has the package, from a wheel or a git URL."""
    uv, project = [sys.executable, "-m", "uv", "-q"], folder / "project"
    shutil.copytree(ROOT / "status_saver", project / "status_saver")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*uv, "build", "--wheel", "-o", folder / "dist", cwd=project)
        url = next(folder.glob("dist/*.whl")).as_uri()
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step, cwd=project)
        url = f"git+{project.as_uri()}"
    run(*uv, "venv", "-p", sys.executable, "env", cwd=folder)
    run(*uv, "pip", "install", "-p", "env", f"status-saver{extras} @ {url}", cwd=folder)
    shutil.rmtree(project)
    return folder / "env/bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_without_extras_it_runs_the_readmes_example(source, tmp_path):
    bin = install(source, "", tmp_path)
    found = blocks(ROOT / "README.md")
    example, output = (next(code for kind, code in found if kind == k) for k in ("python", "text"))
    assert normal(run(bin / "python", "-c", example, cwd=tmp_path)) == normal(output)
    assert list(tmp_path.glob("env/lib/*/site-packages/status_saver/py.typed"))
    command = subprocess.run([bin / "status-saver", "threads", "x"], capture_output=True, text=True)
    (line,) = command.stderr.splitlines()
    assert command.returncode == 1 and "status-saver[cli]" in line
    subprocess.run([bin / "python", "-c", "import status_saver.agents"], check=True)


def test_the_installed_command_reads_both_databases(postgres, tmp_path):
    bin = install("wheel", "[cli,postgres]", tmp_path)
    for store, address in (("sqlite", f"{tmp_path}/runs.db"), ("postgres", postgres)):
        with App(store, address, False, "sync") as app:
            app.start(chain(n=ask("pay")))
        output = run(bin / "status-saver", "threads", address, "--json", cwd=tmp_path)
        assert json.loads(output)["interrupts"][0]["value"] == "pay"


def test_no_two_modules_have_one_name():
    names = [path.name for path in (ROOT / "status_saver").rglob("*.py")]
    assert {name for name in names if names.count(name) > 1} == {"__init__.py"}
