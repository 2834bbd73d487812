"""Stored data as text that is safe to print."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

# Control codes, line separators, marks that reorder text, and halves of a surrogate pair.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"(?i)(?<=password)\s*=.*|(?<=:)(?!//)[^\s:]*(?=@)|(?<=://)\S*(?=@)")


class CommandError(Exception):
    """A problem to report in one line."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def not_installed(cls, extra: str, error: ImportError) -> CommandError:
        return cls(
            f"{error.name or 'A package'} is not installed. Install status-saver[{extra}], as in "
            f"`pip install '.[{extra}]'` in its checkout."
        )


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(message: str) -> str:
    return "status-saver: " + escaped(_PASSWORD.sub("***", " ".join(message.split())))


def report(problems: Sequence[str]) -> int:
    """Returns the exit status."""
    for problem in problems:
        print(one_line(problem), file=sys.stderr)
    return 1 if problems else 0


def shown(value: Any) -> str:
    return escaped(value) if isinstance(value, str) else as_json(value)


def as_json(value: Any, *, ascii_only: bool = False) -> str:
    text = json.dumps(_plain(value), ensure_ascii=ascii_only)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {k if isinstance(k, str) else str(k): _plain(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else repr(value)
