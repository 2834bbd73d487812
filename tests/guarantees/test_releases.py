"""What a user sees on a LangGraph that has moved something. The tests edit a real copy."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import langgraph.types
import pytest

from status_saver import StatusSaver
from status_saver._selftest import Feature, misbehaviour

pytestmark = pytest.mark.processes
PROGRAM = """
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from status_saver import StatusSaver

stream = Pregel.stream
Pregel.stream = lambda *args, **kwargs: stream(*args, **kwargs)  # as a careless tracer does
builder = StateGraph(dict).add_node("n", lambda state: state).set_entry_point("n")
config, inner = {"configurable": {"thread_id": "t"}}, InMemorySaver()
builder.compile(checkpointer=inner).invoke({"n": 1}, config)
graph = builder.compile(checkpointer=StatusSaver(inner))
print(graph.get_state(config).values, graph.checkpointer.status("t").state)
print(graph.invoke({"n": 2}, config))
"""
FEATURES = """
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import interrupt
from status_saver import StatusSaver

builder = StateGraph(dict).add_node("n", lambda state: interrupt("q")).set_entry_point("n")
config = {"configurable": {"thread_id": "t"}}
for feature in ("runs", "update_state", "cancel"):
    try:
        saver = StatusSaver(InMemorySaver())
        graph = builder.compile(checkpointer=saver)
        graph.invoke({}, config)
        if feature == "update_state":
            graph.update_state(config, {"n": 1})
        if feature == "cancel":
            saver.cancel("t")
    except RuntimeError as error:
        assert feature == "runs" or "self-test" in str(error)
        print(feature)
"""
TOOL_CALLS = """
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt
from status_saver import StatusSaver

def pay(amount: int) -> str:
    "Pay."
    interrupt(amount)
    print("paid", amount)
    return "paid"

calls = [{"type": "tool_call", "name": "pay", "args": {"amount": n}, "id": str(n)} for n in (1, 2)]
builder = StateGraph(MessagesState).add_node("tools", ToolNode([pay], handle_tool_errors=False))
builder.set_conditional_entry_point(lambda state: ROUTE)
graph = builder.compile(checkpointer=StatusSaver(InMemorySaver()))
config = {"configurable": {"thread_id": "t"}}
graph.invoke({"messages": [AIMessage("", tool_calls=calls)]}, config)
while questions := graph.get_state(config).interrupts:
    graph.invoke(Command(resume={questions[0].id: "yes"}), config)
"""
FIXED_ID = r"""\g<0>
    def __setattr__(self, name, value):
        if not hasattr(self, name):
            object.__setattr__(self, name, value)
"""


def run_on_edited_copy(folder, pattern, new, program=PROGRAM):
    source = Path(langgraph.types.__file__).parent
    shutil.copytree(source, folder / "langgraph")
    for file in (folder / "langgraph").rglob("*.py"):
        text, count = re.subn(pattern, new, file.read_text(encoding="utf-8"))
        if count:
            file.write_text(text, encoding="utf-8")
    env = {**os.environ, "PYTHONPATH": str(folder)}
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("pattern", "new", "named"),
    [
        (r"\b_first\b", "_begin", "_first"),
        (r"\bafter_tick\b", "end_step", "after_tick"),
        (r"\b(is_replaying|skip_done_tasks)\b", "reruns", "is_replaying"),
        (r"\bmatch_cached_writes\b", "match_cache", "match_cached_writes"),
        (r"\bget_null_resume\b", "take_answer", "get_null_resume"),
        (r"\bperform_superstep\b", "apply_edit", "perform_superstep"),
        (r'"__pregel_scratchpad"', '"__pregel_pad"', "CONFIG_KEY_SCRATCHPAD"),
        (r"\bSyncPregelLoop\b", "Loop", "SyncPregelLoop"),
        (r"_put_checkpoint_fut = self\.submit\(", r"\g<0>lambda f, *a: f(*a), ", "self-test"),
        # These leave every name where it was.
        (r"self\.checkpointer\.get_tuple\(", r"(lambda c: \g<0>c))(", "self-test"),
        (r"branch:to:", "edge:to:", "self-test"),
        (r'f"join:', 'f"meet:', "self-test"),
    ],
)
@pytest.mark.slow
def test_where_something_has_moved_runs_raise_and_reads_work(tmp_path, pattern, new, named):
    result = run_on_edited_copy(tmp_path, pattern, new)
    error = result.stderr.splitlines()[-1]
    assert result.stdout == "{'n': 1} done\n"
    assert error.startswith("RuntimeError: status_saver cannot keep its promises on langgraph")
    assert named in error and "pin langgraph" in error


@pytest.mark.slow
def test_an_unseen_release_that_behaves_runs_even_under_a_tracer(tmp_path):
    result = run_on_edited_copy(tmp_path, "Received no input", "Got no input")
    assert result.stdout == "{'n': 1} done\n{'n': 2}\n", result.stderr


@pytest.mark.parametrize(
    ("pattern", "new", "broken"),
    [
        (r"loop\.after_tick\(\)", "type(loop).after_tick(loop)", "runs update_state cancel"),
        (r'"__copy__"', '"__clone__"', "update_state cancel"),
        (
            r"@dataclass\(init=False, slots=True\)\nclass Interrupt.*",
            FIXED_ID,
            "runs update_state cancel",
        ),
    ],
    ids=["skipping", "editing", "ids"],
)
@pytest.mark.slow
def test_a_failed_self_test_stops_only_the_features_that_it_affects(tmp_path, pattern, new, broken):
    result = run_on_edited_copy(tmp_path, pattern, new, FEATURES)
    assert result.stdout.split() == broken.split(), result.stderr


def run_with_changed_tool_node(folder, route):
    program = TOOL_CALLS.replace("ROUTE", route)
    return run_on_edited_copy(folder, r"\b_run_one\b", "_run_call", program)


@pytest.mark.slow
def test_a_changed_tool_node_refuses_the_resume_that_would_repeat_a_call(tmp_path):
    result = run_with_changed_tool_node(tmp_path, '"tools"')
    assert result.stdout == ""
    assert "a ToolNode whose finished calls would run again" in result.stderr
    assert "one Send for each tool call" in result.stderr


@pytest.mark.slow
def test_a_changed_tool_node_pays_once_with_one_send_for_each_call(tmp_path):
    result = run_with_changed_tool_node(tmp_path, '[Send("tools", [call]) for call in calls]')
    assert (result.stdout, result.returncode) == ("paid 1\npaid 2\n", 0), result.stderr


@pytest.mark.parametrize("feature", get_args(Feature))
async def test_the_self_test_passes_from_inside_an_event_loop(feature):
    assert misbehaviour(StatusSaver, feature) is None
