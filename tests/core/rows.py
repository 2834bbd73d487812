"""Checkpoints and rows, written by hand as a saver gives them back."""

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Interrupt

from status_saver._names import question_id, task_id

ASK, GIVEN, ERROR, NONE = "__interrupt__", "__resume__", "__error__", "__no_writes__"
HANDLED, SENDS = "__error_source_node__", "__pregel_tasks"
NULL = "00000000-0000-0000-0000-000000000000"
HEAD = "1f000000-0000-6000-8000-000000000099"
UNKNOWN = "ab" * 16


def task(node):
    """The id of a node's task in the step after HEAD."""
    return task_id(HEAD, 1, node, "__pregel_pull", f"branch:to:{node}")


T, U = task("t"), task("u")
A = Interrupt("a", question_id(f"t:{T}", 0))  # the first question of T
A2 = Interrupt("a2", question_id(f"t:{T}", 1))
B = Interrupt("b", question_id(f"u:{U}", 0))


def asks(task, *questions):
    return task, ASK, list(questions)


def raised(task):
    return task, ERROR, "Boom()"


def done(task):
    return task, NONE, None


def answered(question, /, value="yes", by=T, **fields):
    """A record of format 1, for an answer that the task `by` has taken."""
    record = {"__status_saver__": 1, "kind": "answer", "key": question.id, "id": question.id}
    record |= {"value": value, "by_id": True, "round": 1, "state": "live", "holder": by}
    record |= {"asker": by, "slot": 0, "loose": False, "expects": [], **fields}
    return f"record {record['key']}", GIVEN, record


def at_breakpoint(round=0):
    return "record", GIVEN, {"__status_saver__": 1, "kind": "breakpoint", "round": round}


def saved(*rows, nodes="t", source="loop", ns="", id=HEAD, values=None, **metadata):
    """A checkpoint after which each letter of `nodes` is to run."""
    values = {**{f"branch:to:{node}": None for node in nodes}, **(values or {})}
    checkpoint = {"id": id, "ts": "2026-01-02T03:04:05+00:00", "channel_values": values}
    checkpoint |= {"channel_versions": {"__start__": 1, **dict.fromkeys(values, 1)}}
    config = {"configurable": {"thread_id": "order", "checkpoint_ns": ns, "checkpoint_id": id}}
    metadata = {"source": source, "step": 0, **metadata}
    return CheckpointTuple(config, {**checkpoint, "versions_seen": {}}, metadata, None, list(rows))


def linked(*checkpoints):
    """The checkpoints, newest first, each the child of the next."""
    chain = []
    for n, each in reversed(list(enumerate(checkpoints))):
        id = f"{HEAD[:-2]}{99 - n:02}"
        config = {"configurable": {**each.config["configurable"], "checkpoint_id": id}}
        parent = chain[0].config if chain else None
        checkpoint = {**each.checkpoint, "id": id}
        chain.insert(0, each._replace(config=config, checkpoint=checkpoint, parent_config=parent))
    return chain
