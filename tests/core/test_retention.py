"""What `prune` keeps whole, what it keeps as a stub, and what a stub gives back."""

import pytest
from langgraph.types import Send

from status_saver._format.archive import Archive, dump_stub
from status_saver._format.marks import CANCELLED
from status_saver._format.step import scheduled
from status_saver._retention.plan import (
    Link,
    WholeCheckpoints,
    is_live_subgraph,
    line_of,
    needed_as_stubs,
)

from .rows import GIVEN, SENDS, A, T, answered, asks, done, linked, saved

COUNTS_LOG = {"counters_since_delta_snapshot": {"log": (1, 1)}}


def link(parent, has_question=False, **metadata):
    return Link(parent, metadata, has_question)


def test_the_line_goes_through_a_cancelled_step_and_leaves_out_other_branches():
    links = {"1": link(None), "2": link("1", True), "3": link("1", True), "5": link("4")}
    links["4"] = link("1", **{CANCELLED: "3"})
    assert (line := list(line_of(links, "5"))) == ["5", "4", "3", "1"]
    assert needed_as_stubs(links, line) == {"2", "3", "4"}
    assert list(line_of({"1": link("1")}, "1")) == ["1"]


@pytest.mark.parametrize(
    ("ns", "caller", "is_live"),
    [("team", "1", True), ("team:x", "1", False), ("team:x", "2", True), ("team:x", "3", True)],
)
def test_a_subgraphs_call_goes_with_its_caller(ns, caller, is_live):
    top_level = {"1": link(None), "2": link("1")}
    links = {"9": link(None, parents={"": caller})}
    assert is_live_subgraph(ns, links, top_level, kept={"2"}) is is_live


def without_log(checkpoint):
    checkpoint.checkpoint["channel_versions"]["log"] = 1
    checkpoint.checkpoint["channel_values"].pop("log", None)
    return checkpoint


@pytest.mark.parametrize(
    ("checkpoints", "kept"),
    [
        ([saved(nodes=""), saved()], 1),
        ([saved(asks(T, A)), saved()], 1),
        ([saved(), saved(), saved()], 2),  # after a crash
        ([without_log(saved(nodes="")), saved(values={"log": []})], 1),  # an ephemeral value
        (
            [
                without_log(saved(nodes="", **COUNTS_LOG)),
                saved(),
                saved(values={"log": []}),
                saved(),
            ],
            3,
        ),
        ([without_log(saved(nodes="", source="update")), saved(values={"log": []}), saved()], 2),
        ([saved(source="update"), saved(source="update"), saved(asks(T, A)), saved()], 3),
    ],
)
def test_how_many_checkpoints_are_kept_whole(checkpoints, kept):
    for each in checkpoints:
        each.checkpoint["v"] = 4
    whole = WholeCheckpoints(checkpoints[0])
    assert next(n for n, each in enumerate(checkpoints, 1) if not whole.needs_earlier(each)) == kept


def archive_of(*stubs):
    return Archive(saved(*((task, *writes[0]) for writes, task in stubs)))


def stub(checkpoint, is_ancestor=True):
    return dump_stub(checkpoint, is_ancestor=is_ancestor)


def test_a_stub_has_the_questions_and_the_tasks_but_no_state():
    values = {"log": ["secret"], SENDS: [Send("u", "secret")], "join:a+b:v": {"a", "b"}}
    original = saved(
        asks(T, A), answered(A), (T, "log", ["secret"]), values=values, tenant="secret"
    )
    assert "secret" not in repr(stub(original))
    (loaded,) = archive_of(stub(original)).stubs
    assert loaded.pending_writes == [asks(T, A), answered(A), (T, "log", None)]
    assert [task.name for task in scheduled(loaded.checkpoint, ())] == ["u", "t", "v"]
    assert (loaded.config, loaded.metadata) == (original.config, {"source": "loop", "step": 0})


def test_a_walk_continues_at_the_newest_ancestor_that_is_not_too_new():
    gone, aside, kept, first = linked(saved(), saved(), saved(done(T)), saved())
    archive = archive_of(stub(aside, is_ancestor=False), stub(kept))
    found = archive.in_place_of(gone.checkpoint["id"])
    assert (found.config, found.parent_config) == (kept.config, first.config)
    assert archive.in_place_of(kept.checkpoint["id"]) is found
    assert archive.in_place_of(first.checkpoint["id"]) is None


def test_a_stub_of_a_later_format_raises():
    with pytest.raises(ValueError, match="Upgrade"):
        Archive(saved(("task", GIVEN, {"__status_saver__:stub": 2})))
