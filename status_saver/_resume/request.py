"""What a caller has sent to a thread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from langgraph.types import Command

from .._format.digest import Reload, UnserializedValue
from .._names import is_question_id

RequestKind = Literal[
    "new input",  # anything but None or a Command
    "no answer",  # None, or a Command with only an `update` or a `goto`
    "empty command",  # Command(resume=None)
    "by id",  # Command(resume={id: answer})
    "without id",  # Command(resume=answer)
    "edit",  # update_state
    "cancel",
]
NO_ID = ""
# LangGraph's serializer stops at 255 levels, and our records and their stubs need some of those.
_MOST_LEVELS = 200
TOO_DEEP = (
    f"was sent an answer whose lists and dicts are nested more than {_MOST_LEVELS} deep, which "
    f"cannot be kept on record. Nothing was stored. Send a flatter answer."
)


class Reviewer:
    """Who sends an answer, as the config's metadata says."""

    def __init__(self, metadata: Mapping[str, Any], reload: Reload = lambda value: value) -> None:
        self._reload = reload
        self.name = self._storable(metadata.get("answered_by"))
        self._may_replace = [self.name]
        if "takes_over_from" in metadata:
            self._may_replace.append(self._storable(metadata["takes_over_from"]))

    def is_other_person_than(self, name: Any) -> bool:
        """False for a nameless sender, such as a job that retries."""
        return self.name is not None and not UnserializedValue(self.name, self._reload).equals(name)

    def may_replace_answer_of(self, name: Any) -> bool:
        return any(UnserializedValue(each, self._reload).equals(name) for each in self._may_replace)

    def _storable(self, name: Any) -> Any:
        """Metadata may hold any object. One that cannot be serialized must not fail the resume."""
        can_be_stored = name is None or UnserializedValue(name, self._reload).as_stored
        return name if can_be_stored else str(name)


NOBODY = Reviewer({})


class Request(NamedTuple):
    kind: RequestKind
    answers: Mapping[str, UnserializedValue]
    """By question id. An answer without an id is under `NO_ID`."""
    has_update: bool = False
    has_goto: bool = False

    @classmethod
    def of(cls, input: Any, reload: Reload) -> Request:
        """The request that the input of `invoke` or `stream` amounts to."""
        if not isinstance(input, Command):
            return cls("no answer" if input is None else "new input", {})
        has_update = bool(input.update)
        has_goto = bool(input.goto)
        resume = input.resume
        kind: RequestKind
        values: dict[str, Any]
        if resume is None:
            kind = "no answer" if has_update or has_goto or input.graph else "empty command"
            values = {}
        elif isinstance(resume, dict) and resume and all(map(is_question_id, resume)):
            kind = "by id"
            values = resume
        else:  # any other dict is a single answer, such as a filled form
            kind = "without id"
            values = {NO_ID: resume}
        answers = {id: UnserializedValue(value, reload) for id, value in values.items()}
        return cls(kind, answers, has_update, has_goto)

    @property
    def resumes(self) -> bool:
        """Whether the run continues from the stored step, rather than starting from the top."""
        return self.kind != "new input"

    @property
    def has_update_or_goto(self) -> bool:
        return self.has_update or self.has_goto

    @property
    def is_too_deep(self) -> bool:
        level = [answer.value for answer in self.answers.values()]
        for _ in range(_MOST_LEVELS + 1):
            containers = {id(each): each for each in level if isinstance(each, dict | list | tuple)}
            if not containers:
                return False
            level = []
            for each in containers.values():
                level += each.values() if isinstance(each, dict) else each
        return True
