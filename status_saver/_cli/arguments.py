"""The arguments that several subcommands take, as people type them."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

import click
from pytimeparse.timeparse import timeparse

DATABASE_VARIABLE = "STATUS_SAVER_DB"

db_argument = click.argument("db", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one object a line.")
filter_option = click.option(
    "--filter", "filters", multiple=True, metavar="KEY=VALUE", help="Match metadata. Repeatable."
)
oldest_first_option = click.option("--oldest-first", is_flag=True, help="Reverse the order.")
after_option = click.option("--after", metavar="CURSOR", help="Start after this cursor.")
limit_option = click.option(
    "--limit",
    type=click.IntRange(min=0),
    callback=lambda context, param, limit: limit and min(limit, sys.maxsize),
    metavar="N",
    help="Stop after N.",
)


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "duration"

    def __init__(self, *, deletes: bool = False) -> None:
        """Many people read "6M" as months. Before a deletion, "6m" and "10:30" are doubtful too."""
        self._doubtful = re.compile(
            r"^[^hH]*(?<![a-zA-Z])[mM]\b|:" if deletes else r"^[^hH]*\d\s*M\b"
        )

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> timedelta:
        if self._doubtful.search(value):
            self.fail(
                f"{value!r} can be read in two ways. Write 6min for minutes, or 180d for days."
            )
        with contextlib.suppress(ValueError, OverflowError):
            if (seconds := timeparse(value)) is not None and seconds >= 0:
                return timedelta(seconds=seconds)
        self.fail(f"{value!r} is no duration. Give one with its unit, as in 90min or '2 days'.")


class Time(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """An ISO date or time, which is local unless it has a zone, or a duration before now."""

    name = "time"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> datetime:
        text = value.strip()
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).astimezone()
        if ":" not in text:  # "10:30" would be taken for ten and a half minutes
            with contextlib.suppress(click.BadParameter, OverflowError):
                return datetime.now(timezone.utc) - Duration().convert(text, param, ctx)
        self.fail(f"{value!r} is no time. Give one as in 2026-03-01, 2026-03-01T09:00Z or 2d.")


def check_text(text: str, what: str) -> None:
    if re.search("[\x00\ud800-\udfff]", text):
        raise click.UsageError(f"{what} is not valid text. Check the terminal's encoding.")


def database(given: str | None = None) -> str:
    if name := given or os.environ.get(DATABASE_VARIABLE):
        return name
    raise click.UsageError(f"Give a database, or set {DATABASE_VARIABLE}.")


def filter_readings(filters: Sequence[str]) -> list[dict[str, Any]]:
    """Every filter that the text could mean: `tenant=7` matches the number and the string."""
    choices: dict[str, list[Any]] = {}
    for item in filters:
        key, equals, text = item.partition("=")
        if not (key and equals) or key in choices:
            raise click.UsageError("--filter takes KEY=VALUE, once for each key.")
        check_text(item, "A --filter")
        choices[key] = [text]
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text.lower() if text in ("True", "False") else text)
            json.dumps(value, allow_nan=False)
            if not (isinstance(value, int) and value.bit_length() > 63):
                choices[key].append(value)
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
