"""What a caller has sent to a top-level graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from langgraph.types import Command

from .._langgraph.names import is_question_id
from .values import Live, Reload

Kind = Literal["new input", "edit", "no answer", "empty command", "by id", "without id"]
NO_ID = ""


class Request(NamedTuple):
    kind: Kind
    answers: Mapping[str, Live]  # by id; the one that has none is under NO_ID
    has_update: bool = False
    has_goto: bool = False

    @classmethod
    def of(cls, input: Any, reload: Reload) -> Request:
        if not isinstance(input, Command):
            return cls("no answer" if input is None else "new input", {})
        resume, edits = input.resume, (bool(input.update), bool(input.goto))
        if resume is None:
            return cls("no answer" if any(edits) or input.graph else "empty command", {}, *edits)
        # Any other dict is one answer, such as a filled form.
        if isinstance(resume, dict) and resume and all(map(is_question_id, resume)):
            return cls("by id", {id: Live(value, reload) for id, value in resume.items()}, *edits)
        return cls("without id", {NO_ID: Live(resume, reload)}, *edits)

    @property
    def resumes(self) -> bool:
        return self.kind != "new input"

    @property
    def edits(self) -> bool:
        return self.has_update or self.has_goto
