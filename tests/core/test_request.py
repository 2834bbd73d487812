"""What a caller has sent."""

import pytest
from langgraph.types import Command

from status_saver._resume.request import Request

from .rows import A


@pytest.mark.parametrize(
    ("input", "expected"),
    [
        ({}, ("new input", {}, False, False)),
        (None, ("no answer", {}, False, False)),
        (Command(), ("empty command", {}, False, False)),
        (Command(update={"a": 1}), ("no answer", {}, True, False)),
        (Command(resume=1, goto="n"), ("without id", {"": ("1",)}, False, True)),
        (Command(resume={A.id: 1}, update={"a": 1}), ("by id", {A.id: ("1",)}, True, False)),
    ],
)
def test_a_request(input, expected):
    request = Request.of(input, str)
    answers = {id: answer.as_stored for id, answer in request.answers.items()}
    assert (request.kind, answers, request.has_update, request.has_goto) == expected
    assert request.resumes == (input != {})
