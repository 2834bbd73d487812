"""The command's entry point, and the subcommands that show one thread."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from .. import StatusSaver
from . import index_commands, listings, render, retention_commands
from .arguments import DATABASE_VARIABLE, check_text, database, json_option
from .stores import open_saver
from .text import CommandError
from .unreadable import UnreadableThreads, cannot_read, cause_of

T = TypeVar("T")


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


@click.group(
    commands=[
        listings.threads,
        listings.questions,
        index_commands.events,
        index_commands.index,
        retention_commands.prune,
        retention_commands.purge,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
def cli() -> None:
    """Find the LangGraph threads that wait for a person, or have failed.

    Only prune and purge change threads.

    DB is a SQLite path, a sqlite:/// URL, or a Postgres URI or conninfo. Leave it out to use
    $STATUS_SAVER_DB. Set $LANGGRAPH_AES_KEY to open encrypted rows.
    """


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@json_option
def show(names: Sequence[str], as_json: bool) -> None:
    """Show one thread: its tasks, questions, errors and lost inputs, and how to resume it."""
    status = _read_thread(names, StatusSaver.status)
    if as_json:
        render.print_json(status, with_tasks=True)
    else:
        render.print_thread(status)


@cli.command(options_metavar="[OPTIONS]")
@click.argument("names", nargs=-1, metavar="[DB] THREAD")
@json_option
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
    check_text(thread_id, "The thread id")
    with open_saver(database(*db)) as inner:
        unreadable = UnreadableThreads(inner).ids_by_cause
        try:
            return read(StatusSaver(inner), thread_id)
        except Exception as error:
            if not unreadable and type(error) is LookupError:
                raise CommandError(str(error)) from None
            cause = next(iter(unreadable), None) or cause_of(error)
            raise CommandError(cannot_read([thread_id], cause)) from None
