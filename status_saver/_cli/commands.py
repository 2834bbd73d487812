"""The arguments, and what each subcommand does with them."""

from __future__ import annotations

import contextlib
import heapq
import io
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
from langgraph.checkpoint.base import BaseCheckpointSaver
from rich.console import Console

from .. import StatusSaver, ThreadStatus, read_task_statuses
from . import render
from .serde import UnreadableError
from .stores import open_saver
from .text import CommandError, one_line

DATABASE_VARIABLE = "STATUS_SAVER_DB"
_NAMED = 5  # unreadable threads to name for each cause

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one object a line.")


def run(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Not `cli.main`, which has its own ways with errors and a closed pipe.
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


@cli.command()
@click.argument("db", required=False)
@click.option(
    "--state",
    type=click.Choice(["waiting", "failed", "pending", "done"], case_sensitive=False),
    help="Only threads in this state.",
)
@click.option(
    "--filter", "filters", multiple=True, metavar="KEY=VALUE", help="Match metadata. Repeatable."
)
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Stop after N threads.")
@_json_option
def threads(
    db: str | None, state: Any, filters: Sequence[str], limit: int | None, as_json: bool
) -> int:
    """List threads, newest first."""
    readings = _readings(filters)
    with open_saver(_database(db)) as inner, _progress(as_json) as advance:
        unreadable = _skip_unreadable(inner, advance)
        saver = StatusSaver(inner, lock=None)
        searches = [saver.threads(state, filter=reading) for reading in readings]
        merged = heapq.merge(*searches, key=lambda status: status.updated_at, reverse=True)
        found = itertools.islice(_unique(merged), limit)
        if as_json:
            for status in found:
                render.print_json(status)
        else:
            statuses = list(found)
    if not as_json and (statuses or not unreadable):
        render.print_threads(statuses)
    for cause, ids in unreadable.items():
        print(one_line(_cannot_read(list(ids), cause)), file=sys.stderr)
    return 1 if unreadable else 0


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@_json_option
def show(names: Sequence[str], as_json: bool) -> None:
    """Show one thread: its tasks, questions, errors and lost inputs, and how to resume it."""
    if len(names) != 2 and not (len(names) == 1 and os.environ.get(DATABASE_VARIABLE)):
        raise click.UsageError(f"Give a database and a thread id, or set {DATABASE_VARIABLE}.")
    *db, thread_id = names
    with open_saver(_database(*db)) as inner:
        unreadable = _skip_unreadable(inner, lambda: None)
        try:
            status = StatusSaver(inner, lock=None).status(thread_id)
        except LookupError as error:
            cause = next(iter(unreadable), None)
            raise CommandError(_cannot_read([thread_id], cause) if cause else str(error)) from None
    if as_json:
        render.print_json(status, with_tasks=True)
    else:
        render.print_thread(status)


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
        choices[key] = [text]
        with contextlib.suppress(ValueError):
            value = json.loads(text.lower() if text in ("True", "False") else text)
            json.dumps(value, allow_nan=False)
            if not (isinstance(value, int) and value.bit_length() > 63):
                choices[key].append(value)
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def _unique(statuses: Iterator[ThreadStatus]) -> Iterator[ThreadStatus]:
    return (next(group) for _, group in itertools.groupby(statuses, lambda s: s.thread_id))


def _skip_unreadable(
    inner: BaseCheckpointSaver[Any], advance: Callable[[], None]
) -> dict[str, dict[str, None]]:
    """Have `inner` pass over the threads that it cannot read. Returns their ids by cause."""
    unreadable: dict[str, dict[str, None]] = {}
    get_tuple = inner.get_tuple

    def get_readable(config: Any) -> Any:
        advance()
        try:
            if saved := get_tuple(config):
                read_task_statuses(saved.pending_writes)
                if not {"id", "ts", "channel_versions", "versions_seen"} <= saved.checkpoint.keys():
                    raise KeyError
            return saved
        except Exception as error:
            if type(error).__name__ in ("OperationalError", "InterfaceError"):
                raise  # the database's trouble, not this thread's
            damaged = f"it is damaged, or in a newer format ({type(error).__name__})"
            cause = str(error) if isinstance(error, UnreadableError) else damaged
            unreadable.setdefault(cause, {})[config["configurable"]["thread_id"]] = None
            return None

    vars(inner)["get_tuple"] = get_readable
    return unreadable


def _cannot_read(ids: list[str], cause: str) -> str:
    more = f" and {len(ids) - _NAMED} more" if len(ids) > _NAMED else ""
    return f"Cannot read thread {', '.join(map(repr, ids[:_NAMED]))}{more}: {cause}."


@contextlib.contextmanager
def _progress(as_json: bool) -> Iterator[Callable[[], None]]:
    """A count of the threads read, on a terminal that is not showing them as they come."""
    if not sys.stderr.isatty() or (as_json and sys.stdout.isatty()):
        yield lambda: None
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("Reading threads: {task.completed:,}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda: progress.advance(task)
