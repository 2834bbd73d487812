"""What a stored dict has lost, what stands in for it, and what `scrub` leaves out."""

import pytest
from langgraph.types import Command, Send

from status_saver._format.marks import Loss, mark_loss
from status_saver._untracked.losses import Gap, Scrubber, Sources, loss_of, missing, strip

from .rows import SENDS

OWN, INHERITED = Loss(("db",)), Loss(("db",), ("db",))
FACTORY = {"db": lambda lost: "made"}


def sources(supplied=None, parent=None, above=(), factories=None, optional=()):
    return Sources(supplied or {}, parent or {}, above, factories or {}, optional)


@pytest.mark.parametrize(
    ("found", "loss", "value"),
    [
        (sources(), OWN, None),
        (sources({"db": "given"}, factories=FACTORY), OWN, "given"),
        (sources({"db": "given"}, above=["db"], factories=FACTORY), OWN, "made"),
        (sources({"db": "given"}, {"db": "given"}, ["db"], FACTORY), INHERITED, "given"),
        (sources({"db": "given"}, {"db": "parent's"}, ["db"]), INHERITED, "parent's"),
        (sources(parent={"db": "parent's"}, factories=FACTORY), INHERITED, "made"),
        (sources(parent={"db": "parent's"}), OWN, None),
        (sources(), INHERITED, None),
    ],
)
def test_where_a_lost_value_comes_from(found, loss, value):
    make = found.find("db", loss)
    assert (make and make(None)) == value


def test_what_is_missing_and_whether_an_update_could_bring_it():
    gaps = [Gap("a", {}, Loss(("db", "key", "log"))), Gap("a", {}, Loss(("key",)))]
    assert missing(gaps, sources(factories=FACTORY, optional=["log"])) == ({"a": ["key"]}, True)
    assert missing(gaps, sources(above=["db"])) == ({"a": ["db", "key", "log"]}, False)
    assert missing([Gap("a", {}, INHERITED)], sources(above=["db"])) == ({"a": ["db"]}, True)


def test_a_loss_names_the_untracked_keys_and_those_that_were_the_parents():
    db = object()
    assert loss_of("text", ["db"], {}) is loss_of({"item": 1}, ["db"], {}) is None
    assert loss_of({"db": db}, ["db", "key"], {}) == loss_of({"db": 1}, ["db"], {"db": db}) == OWN
    assert loss_of({"db": db, "key": 1}, ["db", "key"], {"db": db}) == Loss(("db", "key"), ("db",))


def test_a_second_loss_joins_the_first():
    once = strip({"db": 1, "key": 2, "item": 3}, INHERITED)
    assert strip(once, Loss(("key", "db"))) == mark_loss({"item": 3}, Loss(("db", "key"), ("db",)))


def test_scrub_leaves_untracked_values_out_of_writes_and_checkpoints():
    whole, stripped = {"db": "secret", "item": 1}, mark_loss({"item": 1}, INHERITED)
    scrubber = Scrubber(["db"], {"db": "secret"}, ignored=["foreign"])
    writes = [("db", 1), ("log", whole), (SENDS, Send("w", whole)), (SENDS, Send("w", "text"))]
    assert scrubber.writes(writes) == [writes[1], (SENDS, Send("w", stripped)), writes[3]]
    values = {"__start__": {**whole, "foreign": 1}, SENDS: [Send("w", whole)], "log": whole}
    assert scrubber.checkpoint({"id": 1, "channel_values": values}) == {
        "id": 1,
        "channel_values": {"__start__": stripped, SENDS: [Send("w", stripped)], "log": whole},
    }
    plain = Scrubber(["db"]).writes([("__start__", whole), ("log", Send("w", whole)), (SENDS, 1)])
    assert plain == [
        ("__start__", mark_loss({"item": 1}, OWN)),
        ("log", Send("w", whole)),
        (SENDS, 1),
    ]
    assert whole == {"db": "secret", "item": 1}


@pytest.mark.parametrize("wrap", [lambda send: send, lambda send: [send]])
def test_scrub_reaches_into_a_command_that_starts_a_thread(wrap):
    command = Command(update={"db": 1, "item": 2}, goto=wrap(Send("w", {"db": 1})))
    scrubbed = Command(update={"item": 2}, goto=[Send("w", mark_loss({}, OWN))])
    assert Scrubber(["db"]).writes([("__start__", command)]) == [("__start__", scrubbed)]
