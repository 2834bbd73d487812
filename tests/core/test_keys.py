"""Banks remember idempotency keys, so these values must never change."""

from status_saver._format.answers import key_without_record, keyed_answers
from status_saver._format.records import Answer

ID = "ab" * 16
FIRST = Answer(ID, ID, "ten", by_id=True, resume_no=1, task="pay")


def keys(record):
    return [keyed.key for keyed in keyed_answers("order-7", record)]


def test_the_values_are_pinned():
    second = FIRST._replace(position=1).replacing(FIRST, "used")
    assert keys(second) == ["893b02b06892d652596a154d6596dd81", "7ae61f6efe65750c70d8749d1b4241d8"]
    assert key_without_record("order-7", "pay:1", 0) == "90c16f1b5816d2aef53bcf88a64b89a3"


def test_only_a_later_question_under_the_same_id_gets_a_new_key():
    corrected = FIRST._replace(value="yes").replacing(FIRST, "replaced")
    second = FIRST._replace(position=1).replacing(corrected, "used")
    forked = FIRST._replace(position=1, value="no").replacing(second, "used")
    first_key, second_key = dict.fromkeys(keys(forked))
    assert keys(forked) == [first_key, first_key, second_key, second_key]


def test_a_key_does_not_depend_on_the_record_that_holds_the_answer():
    other = FIRST._replace(id="cd" * 16, position=1)
    assert keys(other.replacing(FIRST, "used")) == keys(FIRST) + keys(other)
