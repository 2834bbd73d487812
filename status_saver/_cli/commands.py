"""The arguments, and what each subcommand does with them."""

from __future__ import annotations

import contextlib
import functools
import heapq
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import click
from pytimeparse.timeparse import timeparse
from rich.console import Console

from .. import StatusSaver, ThreadState, ThreadStatus
from .._store.cursor import Position
from .._store.thread_status import STATES
from . import render
from .stores import open_saver
from .text import CommandError, one_line
from .unreadable import UnreadableThreads, cannot_read, cause_of

T = TypeVar("T")
DATABASE_VARIABLE = "STATUS_SAVER_DB"

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one object a line.")


def run(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Not `cli.main`, which would print errors and handle a closed pipe in its own way.
        with cli.make_context("status-saver", list(arguments) or ["--help"]) as context:
            return cli.invoke(context) or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        raise CommandError(f"{error.format_message()} See --help.", error.exit_code) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def cli() -> None:
    """Find the LangGraph threads that wait for a person, or have failed. It only reads.

    DB is a SQLite path, a sqlite:/// URL, or a Postgres URI or conninfo. Leave it out to use
    $STATUS_SAVER_DB. Set $LANGGRAPH_AES_KEY to open encrypted rows.
    """


class _Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "duration"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if (seconds := timeparse(value)) is not None and seconds >= 0:
                return timedelta(seconds=seconds)
        self.fail(f"{value!r} is no duration. Give one with its unit, as in 90m or '2 days'.")


@cli.command()
@click.argument("db", required=False)
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(STATES, case_sensitive=False),
    help="Only threads in this state. Repeatable.",
)
@click.option(
    "--filter", "filters", multiple=True, metavar="KEY=VALUE", help="Match metadata. Repeatable."
)
@click.option("--older-than", type=_Duration(), help="Only threads idle for so long: 90m, 2d.")
@click.option("--oldest-first", is_flag=True, help="Reverse the order.")
@click.option("--after", metavar="CURSOR", help="Start after the thread with this cursor.")
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Stop after N threads.")
@click.option("--count", is_flag=True, help="Print only how many there are.")
@_json_option
def threads(
    db: str | None,
    states: Sequence[ThreadState],
    filters: Sequence[str],
    older_than: timedelta | None,
    oldest_first: bool,
    after: str | None,
    limit: int | None,
    count: bool,
    as_json: bool,
) -> int:
    """List threads, newest first."""
    readings = _readings(filters)
    limit = limit and min(limit, sys.maxsize)
    with open_saver(_database(db)) as inner, _progress(as_json) as advance:
        unreadable = UnreadableThreads(inner, advance)
        unreadable.also_in_lists()
        search = functools.partial(
            StatusSaver(inner, lock=None if count else ...).threads,  # a count needs no `reason`
            states or None,
            older_than=older_than,
            oldest_first=oldest_first,
            after=after,
            limit=limit,
        )
        try:
            searches = [search(filter=reading) for reading in readings]
            merged = heapq.merge(*searches, key=_position, reverse=not oldest_first)
            found = itertools.islice(_unique(merged), limit)
            # JSON is printed as it comes. The rest is printed once the progress line has gone.
            if count:
                total = sum(1 for _ in found)
            elif as_json:
                render.print_threads_json(found)
            else:
                statuses = list(found)
        except ValueError as error:  # the cursor, or a key that the saver cannot search for
            raise click.UsageError(str(error)) from None
    problems = unreadable.messages()
    if count:
        render.print_count(total, as_json=as_json)
    elif not as_json and (statuses or not problems):
        render.print_threads(statuses, is_full_page=len(statuses) == limit)
    return _report(problems)


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@_json_option
def show(names: Sequence[str], as_json: bool) -> None:
    """Show one thread: its tasks, questions, errors and lost inputs, and how to resume it."""
    status = _read_thread(names, StatusSaver.status)
    if as_json:
        render.print_json(status, with_tasks=True)
    else:
        render.print_thread(status)


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@_json_option
def answers(names: Sequence[str], as_json: bool) -> None:
    """List the answers that a thread has accepted, oldest first."""
    records = _read_thread(names, StatusSaver.list_answers)
    if as_json:
        render.print_answers_json(records)
    else:
        render.print_answers(records)


def _read_thread(names: Sequence[str], read: Callable[[StatusSaver, str], T]) -> T:
    if len(names) != 2 and not (len(names) == 1 and os.environ.get(DATABASE_VARIABLE)):
        raise click.UsageError(f"Give a database and a thread id, or set {DATABASE_VARIABLE}.")
    *db, thread_id = names
    _check_text(thread_id, "The thread id")
    with open_saver(_database(*db)) as inner:
        unreadable = UnreadableThreads(inner).ids_by_cause
        try:
            return read(StatusSaver(inner), thread_id)
        except Exception as error:
            if not unreadable and type(error) is LookupError:
                raise CommandError(str(error)) from None
            cause = next(iter(unreadable), None) or cause_of(error)
            raise CommandError(cannot_read([thread_id], cause)) from None


def _report(problems: Sequence[str]) -> int:
    """Returns the exit status."""
    for problem in problems:
        print(one_line(problem), file=sys.stderr)
    return 1 if problems else 0


def _check_text(text: str, what: str) -> None:
    if re.search("[\x00\ud800-\udfff]", text):
        raise click.UsageError(f"{what} is not valid text. Check the terminal's encoding.")


def _position(status: ThreadStatus) -> Position:
    return Position.of(status.cursor)


def _database(given: str | None = None) -> str:
    if database := given or os.environ.get(DATABASE_VARIABLE):
        return database
    raise click.UsageError(f"Give a database, or set {DATABASE_VARIABLE}.")


def _readings(filters: Sequence[str]) -> list[dict[str, Any]]:
    """Every filter that the text could mean: `tenant=7` matches the number and the string."""
    choices: dict[str, list[Any]] = {}
    for item in filters:
        key, equals, text = item.partition("=")
        if not (key and equals) or key in choices:
            raise click.UsageError("--filter takes KEY=VALUE, once for each key.")
        _check_text(item, "A --filter")
        choices[key] = [text]
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text.lower() if text in ("True", "False") else text)
            json.dumps(value, allow_nan=False)
            if not (isinstance(value, int) and value.bit_length() > 63):
                choices[key].append(value)
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def _unique(statuses: Iterator[ThreadStatus]) -> Iterator[ThreadStatus]:
    return (next(group) for _, group in itertools.groupby(statuses, lambda s: s.thread_id))


@contextlib.contextmanager
def _progress(as_json: bool) -> Iterator[Callable[[], None]]:
    """Show a count of the threads read, unless the terminal is showing results as they come."""
    if not sys.stderr.isatty() or (as_json and sys.stdout.isatty()):
        yield lambda: None
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("Reading threads: {task.completed:,}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda: progress.advance(task)
