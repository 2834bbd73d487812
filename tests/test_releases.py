"""What a user sees on a LangGraph that has moved a private name. Each test edits a real copy."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import langgraph.types
import pytest

pytestmark = pytest.mark.processes
PROGRAM = """
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from status_saver import StatusSaver

builder = StateGraph(dict).add_node("n", lambda state: state).set_entry_point("n")
for wrap in (lambda saver: saver, StatusSaver):
    graph = builder.compile(checkpointer=wrap(InMemorySaver()))
    for _ in range(2):
        graph.invoke({}, {"configurable": {"thread_id": "t"}})
    print("ran")
"""


@pytest.mark.parametrize(
    ("pattern", "new", "named"),
    [
        (r"\b_first\b", "_begin", "_first"),
        (r"\b(is_replaying|skip_done_tasks)\b", "reruns", "is_replaying"),
        (r"\bmatch_cached_writes\b", "match_cache", "match_cached_writes"),
        (r"\bget_null_resume\b", "take_answer", "get_null_resume"),
        (r"\bperform_superstep\b", "apply_edit", "perform_superstep"),
        (r'"__pregel_scratchpad"', '"__pregel_pad"', "CONFIG_KEY_SCRATCHPAD"),
        (r"\bSyncPregelLoop\b", "Loop", "SyncPregelLoop"),
        (
            r"_put_checkpoint_fut = self\.submit\(",
            r"\g<0>lambda f, *a: f(*a), ",
            "stores checkpoints",
        ),
    ],
)
def test_a_moved_name_is_a_clear_error(tmp_path, pattern, new, named):
    source = Path(langgraph.types.__file__).parent
    shutil.copytree(source, tmp_path / "langgraph", ignore=shutil.ignore_patterns("__pycache__"))
    for file in (tmp_path / "langgraph").rglob("*.py"):
        file.write_text(re.sub(pattern, new, file.read_text(encoding="utf-8")), encoding="utf-8")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True
    )
    error = result.stderr.splitlines()[-1]
    assert result.stdout == "ran\n"  # the bare saver works on this release
    assert error.startswith("RuntimeError: status_saver cannot keep its promises on langgraph")
    assert named in error and "pin langgraph" in error
