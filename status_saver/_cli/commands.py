"""The subcommands and their options.

Nothing here imports LangGraph, which takes a second. So `--help` and usage errors are quick.
"""

from __future__ import annotations

import importlib
import io
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from .arguments import (
    Duration,
    Time,
    after_option,
    db_argument,
    filter_option,
    json_option,
    limit_option,
    oldest_first_option,
)
from .text import CommandError

STATES = ("waiting", "failed", "pending", "done")
Command = TypeVar("Command", bound=Callable[..., object])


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


def _carry_out(module: str, name: str, options: dict[str, Any]) -> int | None:
    try:
        function: Callable[..., int | None] = getattr(
            importlib.import_module(f".{module}", __package__), name
        )
    except ImportError as error:
        raise CommandError.not_installed("cli", error) from None
    return function(**options)


def _shared_options(command: Command) -> Command:
    dry_run = click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
    yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
    return db_argument(filter_option(dry_run(yes(command))))


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def cli() -> None:
    """Find the LangGraph threads that wait for a person, or have failed.

    Only prune and purge change threads.

    DB is a SQLite path, a sqlite:/// URL, or a Postgres URI or conninfo. Leave it out to use
    $STATUS_SAVER_DB. Set $LANGGRAPH_AES_KEY to open encrypted rows.
    """


@cli.command()
@db_argument
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(STATES, case_sensitive=False),
    help="Only threads in this state. Repeatable.",
)
@filter_option
@click.option("--older-than", type=Duration(), help="Only threads idle for so long: 90m, 2d.")
@oldest_first_option
@after_option
@limit_option
@click.option("--count", is_flag=True, help="Print only how many there are.")
@json_option
def threads(**options: Any) -> int | None:
    """List threads, newest first."""
    return _carry_out("listings", "threads", options)


@cli.command()
@db_argument
@filter_option
@click.option("--older-than", type=Duration(), help="Only questions asked so long ago: 90m, 2d.")
@oldest_first_option
@after_option
@limit_option
@json_option
def questions(**options: Any) -> int | None:
    """List the questions that can be answered, newest first."""
    return _carry_out("listings", "questions", options)


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@json_option
def show(**options: Any) -> int | None:
    """Show one thread: its tasks, questions, errors and lost inputs, and how to resume it."""
    return _carry_out("listings", "show", options)


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@json_option
def answers(**options: Any) -> int | None:
    """List the answers that a thread has accepted, oldest first."""
    return _carry_out("listings", "answers", options)


@cli.command()
@db_argument
@filter_option
@click.option("--since", type=Time(), help="Only events since then: 2026-03-01, 2d.")
@after_option
@limit_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing events as they happen.")
@json_option
def events(**options: Any) -> int | None:
    """List what has happened to questions, oldest first. This needs the index."""
    return _carry_out("listings", "events", options)


@cli.group()
def index() -> None:
    """Create or drop the index, which makes listings fast and records events."""


@index.command()
@db_argument
def create(**options: Any) -> int | None:
    """Add the index to the database. It is safe to repeat this, and to stop it."""
    return _carry_out("maintenance", "create", options)


@index.command()
@db_argument
def drop(**options: Any) -> int | None:
    """Remove the index and all its events."""
    return _carry_out("maintenance", "drop", options)


@cli.command()
@_shared_options
@click.option(
    "--older-than", type=Duration(deletes=True), help="Only threads idle for so long: 7d."
)
def prune(**options: Any) -> int | None:
    """Delete the checkpoints that threads need only for time travel. Their answers stay."""
    return _carry_out("maintenance", "prune", options)


@cli.command()
@_shared_options
@click.option(
    "--older-than",
    type=Duration(deletes=True),
    required=True,
    help="Finished for so long: 90d.",
)
@click.option(
    "--keep-events/--no-keep-events",
    default=True,
    help="Leave the threads' events in the feed, or erase those too.",
)
def purge(**options: Any) -> int | None:
    """Delete finished threads."""
    return _carry_out("maintenance", "purge", options)
