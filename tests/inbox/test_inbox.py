"""Paging through threads, counting them, and resuming one as it was found."""

import time
from datetime import datetime, timedelta, timezone

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from status_saver import StatusSaver
from status_saver._query import search

from ..support.graphs import ask, chain, config, fails, fan, say

pytestmark = pytest.mark.parametrize("durability", ["sync"])


def names(threads):
    return "".join(thread.thread_id for thread in threads)


@pytest.fixture
def g(app):
    g = app.compile(chain(a=ask("pay"), b=ask("ship")))
    for name in "abcdef":
        g.invoke({"log": []}, config(name, tenant="acme" if name in "ace" else "other"))
    return g


def test_several_states_either_order_and_the_count(app, g):
    app.compile(chain(n=fails())).fail({"log": []}, config("x", tenant="acme"))
    app.compile(chain(n=say("n"))).invoke({"log": []}, config("y"))
    assert names(app.threads({"waiting", "failed"}, oldest_first=True)) == "abcdefx"
    assert names(app.threads(["done", "failed"])) == "yx"
    assert (app.count(), app.count("waiting"), app.count("pending")) == (8, 6, 0)
    assert app.count(("waiting", "failed"), filter={"tenant": "acme"}) == 4


@pytest.mark.parametrize(("oldest_first", "expected"), [(True, "abcdefab"), (False, "fedcba")])
def test_paging_while_threads_are_answered(app, g, oldest_first, expected):
    seen, cursor = [], None
    while page := list(app.threads("waiting", oldest_first=oldest_first, after=cursor, limit=2)):
        for thread in page if not seen else ():
            g.resume("yes", thread.config)
        seen, cursor = seen + page, page[-1].cursor
    assert names(seen) == expected


def test_a_thread_that_moves_within_a_page_does_not_move_the_cursor(app, g):
    page = app.threads("waiting", oldest_first=True, limit=2)
    next(page)
    g.resume("yes", config("b"))
    assert names(app.threads(oldest_first=True, after=next(page).cursor)) == "cdefb"


def test_copies_of_one_checkpoint_are_each_listed_once(app):
    app.start(chain(n=say("n")))
    saved = app.call(app.inner, "get_tuple", config())
    for name in "Zé_":
        place, versions = config(name, checkpoint_ns=""), saved.checkpoint["channel_versions"]
        app.call(app.inner, "put", place, saved.checkpoint, saved.metadata, versions)
    seen = list(app.threads(limit=1))
    while page := list(app.threads(after=seen[-1].cursor, limit=1)):
        seen += page
    assert names(seen) == "ét_Z"


def test_a_page_is_filled_from_beyond_the_first_query(app, g, monkeypatch):
    monkeypatch.setattr(search, "_SPARE", 1)
    for name in "xyz":
        app.compile(chain(n=say("n"))).invoke({"log": []}, config(name))
    assert names(app.threads("done", oldest_first=True, limit=2)) == "xy"


def test_an_answer_or_a_subgraphs_step_makes_a_thread_young_again(app):
    team = chain(first=say("first"), n=ask("pay")).compile(interrupt_before=["first"])
    two, nested = app.compile(fan(a=ask("a"), b=ask("b"))), app.compile(chain(team=team))
    for graph, name in ((two, "i"), (two, "t"), (nested, "s")):
        graph.invoke({"log": []}, config(name))
    time.sleep(1)
    then = datetime.now(timezone.utc) - timedelta(seconds=1)
    two.answer("a", "yes")
    nested.invoke(None, config("s"))
    assert names(app.threads("waiting", older_than=datetime.now(timezone.utc) - then)) == "i"
    assert (app.count(older_than=timedelta(0)), app.count(older_than=timedelta.max)) == (3, 0)


def test_its_config_keeps_the_metadata_but_not_who_answered(app, g):
    app.needs_metadata()
    g.resume("yes", {**config("a"), "metadata": {"tenant": "acme", "answered_by": "ann"}})
    status = app.status("a")
    assert status.metadata == {"tenant": "acme"}
    g.resume("now", status.config)
    assert names(app.threads("done", filter={"tenant": "acme"})) == "a"
    assert [record.by for record in app.answers("a")] == ["ann", None]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"state": {"waiting", "paused"}}, "Unknown state 'paused'"),
        ({"state": []}, "state is empty"),
        ({"state": 7}, "Unknown state 7"),
        ({"older_than": 60}, "timedelta"),
        ({"older_than": timedelta(days=-1)}, "negative"),
        ({"oldest_first": "no"}, "True or False"),
        *(({"after": bad}, "cursor") for bad in ("", "order-7", "é", "WzJd", 7)),
    ],
)
def test_a_bad_argument_is_named_at_the_call(durability, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        StatusSaver(InMemorySaver()).threads(**arguments)


def test_a_thread_that_stops_matching_the_filter_during_the_loop_is_left_out(app):
    g = app.compile(chain(n=ask("ok")), protect_pauses=False)
    for name in ("kept", "moved", "first"):
        g.invoke({"log": []}, config(name, assignee="ann"))
    found = app.threads(filter={"assignee": "ann"})
    assert next(found).thread_id == "first"
    g.invoke({"log": []}, config("moved", assignee="bob"))
    g.invoke({"log": []}, config("kept", assignee="ann"))
    assert names(found) == "kept"


def test_none_in_a_filter_matches_a_missing_key(app):
    g = app.compile(chain(n=ask("ok")))
    g.invoke({"log": []}, config("assigned", tenant="acme", assignee="ann"))
    g.invoke({"log": []}, config("free", tenant="acme"))
    g.invoke({"log": []}, config("other", tenant="initech"))
    assert names(app.threads(filter={"assignee": None})) == "otherfree"
    assert names(app.threads(filter={"assignee": None, "tenant": "acme"})) == "free"


def test_the_config_of_an_old_checkpoint_stands_for_its_thread(app):
    g = app.start(chain(n=ask("ok")))
    paused = g.state().config
    g.resume("yes")
    assert app.status(paused).state == "done"
