"""When two answers, or two questions, are the same."""

import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import re
import threading
import types
import uuid

import pytest
from langgraph.types import Interrupt
from pydantic import BaseModel, ConfigDict

from status_saver._format.digest import UnserializedValue, digest, same

Approve = dataclasses.make_dataclass("Approve", ["by"])
Reject = dataclasses.make_dataclass("Reject", ["by"])
Point = collections.namedtuple("Point", "x")
Level = enum.Enum("Level", {"HIGH": "high", "LOW": "low"})
NOON = datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.timezone.utc)


class Form(BaseModel):
    model_config = ConfigDict(extra="allow")
    total: int = 1


class Tagged(dict):
    def __init__(self, tag=None, **items):
        super().__init__(**items)
        self.tag = tag


class Stack(list):
    pass


def cycle(depth):
    outer = [[]]
    outer[0].append(outer[0] if depth else outer)
    return outer


def different():
    return [
        *(None, True, 1, 1.0, "1", b"1", "", "None", "é", float("nan"), "high"),
        *([], {}, set(), [1], {1}, [1, 2], [2, 1], [12], [[1], 2], ["1,2"], {1, 2}, {12}),
        *({"by": "ann"}, {"by": "bob"}, {"to": "ann"}, {1: 2}, {"1": 2}, {1: 2, 3: 4}),
        *(Approve("ann"), Approve("bob"), Reject("ann"), Approve, Reject, len, cycle),
        *(Point(1), Point(2), Level.HIGH, Level.LOW, Stack([1]), Stack([2])),
        *(Form(), Form(total=2), Form(note="x"), {"total": 1}),
        *(Tagged(by="ann"), Tagged(by="bob"), Tagged("x", by="ann")),
        *(NOON, NOON.date(), str(NOON.date()), NOON.replace(hour=1), NOON.time()),
        *(uuid.UUID(int=1), uuid.UUID(int=2), decimal.Decimal(1), decimal.Decimal(2)),
        *(pathlib.PurePath("a"), pathlib.PurePath("b"), re.compile("a"), re.compile("b")),
        *(collections.deque([1]), collections.deque([2]), ValueError("a"), KeyError("a")),
        *(types.SimpleNamespace(a=1), types.SimpleNamespace(a=2), ..., cycle(0), cycle(1)),
    ]


def test_each_of_these_is_itself_when_made_again_and_none_of_the_others():
    digests = list(map(digest, different()))
    assert digests == list(map(digest, different()))
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, {"a": 1, "b": 2}), [1, {"b": 2, "a": 1}]),
        (bytearray(b"x"), b"x"),
        (frozenset({8, 0}), {0, 8}),
        (collections.OrderedDict(a=1), {"a": 1}),
        (Tagged(a=1, b=2), Tagged(b=2, a=1)),
        (Form(), Form(total=1)),
        (NOON, NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(), "Z"))),
    ],
)
def test_what_no_store_tells_apart_is_the_same(a, b):
    assert same(a, b) and digest(a) == digest(b)


def test_what_pickle_can_take_apart_is_known_by_its_parts_and_not_its_address():
    plain = type("Plain", (), {})
    a, b = plain(), plain()
    assert same(a, b) and not same(re.compile("a" * 300), re.compile("a" * 301))
    cached = Approve("ann")
    cached.scratch = 1
    assert same(cached, Approve("ann"))


def test_what_cannot_be_looked_into_is_only_itself():
    a, b = threading.Lock(), threading.Lock()
    assert same([a], [a]) and not same(a, b)


def test_a_class_of_the_main_module_is_the_same_in_a_spawned_process():
    a, b, c = (type("A", (), {"__module__": name}) for name in ("__main__", "__mp_main__", "app"))
    assert same(a, b) and not same(a, c)


def test_digests_stay_as_they_were_stored():
    value = [None, "é", 1.5, {"b": {2, 1}, "a": b"x"}, NOON, Level.HIGH, cycle(1)]
    assert digest(value) == "472f128c226dd81d9fe884afd26c97b2"


def test_with_a_digest_a_lossy_load_proves_nothing():
    stored = {"by": "ann"}
    assert UnserializedValue(Approve("ann"), vars).equals(stored, digest(Approve("ann")))
    assert not UnserializedValue(Reject("ann"), vars).equals(stored, digest(Approve("ann")))


def test_without_a_digest_both_sides_are_as_the_store_gives_them():
    assert UnserializedValue(Approve("ann"), vars).equals({"by": "ann"})
    assert not UnserializedValue(Approve("bob"), vars).equals({"by": "ann"})
    assert UnserializedValue(1, vars).equals(1) and not UnserializedValue(1, vars).equals(
        2
    )  # it cannot be stored
    assert UnserializedValue(1).as_stored == (1,)


def test_the_shortcut_for_plain_data_changes_no_comparison():
    values = [Interrupt([value], "id") for value in different()]
    for n, first in enumerate(values):
        again = Interrupt([different()[n]], "id")
        assert [same(again, each) for each in values] == [each is first for each in values]
