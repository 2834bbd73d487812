"""Every snippet and example runs, and prints what the docs say that it prints."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.command import run as run_command
from ..support.graphs import STRIPS, TYPED_ANSWERS, fails

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("*/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


def normal(text):
    """Without the ids, times and padding that differ from run to run."""
    text = re.sub(r"\b[0-9a-f]{32}\b", "ID", re.sub(r"\d{4}-\d\d-\d\dT[\d:.+]+", "TIME", text))
    text = re.sub(r'"cursor": "[^"]+"', "CURSOR", text)
    return re.sub(r" +", " ", re.sub(r"\b\d+[sm]\b", "AGE", text)).strip()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_a_page_runs(page, tmp_path, monkeypatch, request):
    """A `text` block holds what the Python before it prints; a `console` block, real commands."""
    if "ainvoke" in page.read_text() and sys.version_info < (3, 11):
        pytest.skip("LangGraph's interrupt() needs Python 3.11 in async runs")
    if "DATABASE_URL" in page.read_text():
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("postgres"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": "__main__"}, ""
    for language, code in blocks(page):
        if language == "python":
            assert printed == ""
            if "response_schema=" in code and not TYPED_ANSWERS:
                return  # this is the last recipe of its page
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(code, page.name, "exec"), names)
            printed = output.getvalue()
        elif language == "text":
            assert normal(printed) == normal(code)
            printed = ""
        elif language == "console":
            for command, shown in re.findall(
                r"^\$ status-saver (.*)\n((?:(?!\$).*\n)*)", code, re.M
            ):
                assert normal(run_command(*shlex.split(command)).stdout) == normal(shown)
    assert printed == ""


def run(*arguments):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.check_output([sys.executable, *arguments], env=env, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.skipif(not STRIPS, reason="the demo shows a LangGraph that strips Sends")
def test_the_demo_shows_refusal_and_then_recovery():
    output = run(ROOT / "examples/demo.py")
    assert re.findall(r"wrapped: (.*)", output) == [
        "['Budget?']",
        "raised StaleResumeError",
        "['Wire 9,000?']",
        "returned ['legal: ok']",
        "['Wire 9,000?']",
        "raised ConnectionError",
        "raised MissingInputError",
        "returned ['item 1 shipped on connection 2']",
    ]
    assert "bare:    returned ['item 1 shipped on None']" in output


@pytest.mark.slow
def test_a_fan_out_finishes_in_a_second_process():
    assert run(ROOT / "examples/restore_connection.py").splitlines() == [
        "failed: the carrier is down",
        "failed, with shipments ['desk']",
        "opening db again for ship({'item': 'lamp'})",
        "done, with shipments ['desk', 'lamp']",
    ]


def test_the_inbox_answers_what_is_waiting():
    assert run(ROOT / "examples/inbox.py").splitlines() == [
        "refund-9000 {'amount': 9000, 'approved': False}",
        "refund-300 {'amount': 300, 'approved': True}",
        "still waiting: 0",
    ]


@pytest.mark.parametrize("recipe", ["reject_late", "cancel_late"])
def test_a_deadline_leaves_what_a_person_answers_at_the_same_moment(
    recipe, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(ROOT / "docs/inbox.md"):
        if language == "python" and recipe not in names:
            exec(code.partition("\n\n\n# Try it")[0], names)
    saver = names["saver"]

    def answered_once_found(**arguments):
        for question in type(saver).questions(saver, **arguments):
            names["answer"](question, "yes", by="bo")
            yield question

    saver.questions = answered_once_found
    names[recipe](names["timedelta"](0))
    assert capsys.readouterr().out.endswith("order-2 was left: conflict\n")
    assert [record.answer for record in saver.list_answers("order-2")] == ["yes"]


def test_a_failing_thread_does_not_end_the_deadline_job(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(ROOT / "docs/inbox.md"):
        if language == "python" and "reject_late" not in names:
            exec(code.partition("\n\n\n# Try it")[0], names)
    answer, blip = names["answer"], fails()
    names["answer"] = lambda *args, **kwargs: [blip(), answer(*args, **kwargs)]
    names["reject_late"](names["timedelta"](0))
    assert capsys.readouterr().out.endswith("order-3 was left: Boom()\n")
    assert [question.thread_id for question in names["saver"].questions()] == ["order-3"]
