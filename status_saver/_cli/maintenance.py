"""The subcommands that change the database: `index`, `prune` and `purge`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import click
from langgraph.checkpoint.base import BaseCheckpointSaver
from rich.filesize import decimal

from .. import StatusSaver
from . import arguments, library
from .library import Tally, time_before
from .render import bar_of_threads
from .serde import KEY_VARIABLE, UnreadableError, cannot_read, cause_of
from .stores import open_saver
from .text import CommandError, report

_CANNOT_READ = (
    f"the command cannot read some threads (if they are encrypted, set {KEY_VARIABLE}). "
    "They are added when the app next reads the index."
)


def create(db: str | None) -> int:
    with opened(db) as inner:
        with bar_of_threads(lambda: library.count_threads(inner), "Indexing") as advance:
            library.make_index(inner, advance)
        problem = catch_up(inner)
    print("The index is ready.")
    return report([problem] if problem else [])


def drop(db: str | None) -> None:
    with opened(db) as inner:
        StatusSaver(inner).drop_index()
    print("The database has no index now.")


@contextlib.contextmanager
def opened(db: str | None) -> Iterator[BaseCheckpointSaver[Any]]:
    try:
        with open_saver(arguments.database(db), may_write=True) as inner:
            yield inner
    except UnreadableError as error:
        raise CommandError(f"Cannot read the feed: {error}.") from None
    except (PermissionError, RuntimeError) as error:  # a missing right, or a missing index
        raise CommandError(str(error)) from None
    except ValueError as error:  # the cursor
        raise click.UsageError(str(error)) from None


def catch_up(inner: BaseCheckpointSaver[Any]) -> str | None:
    """Returns a message if the feed is still behind."""
    has_caught_up, can_write = library.read_feed(inner)
    if has_caught_up:
        return None
    if can_write:
        return f"The feed is behind the store, because {_CANNOT_READ}"
    return (
        "The feed is behind the store, and this connection is read-only. The latest events appear "
        "once the app, or anyone who may write, has read the index."
    )


def prune(older_than: timedelta | None, **options: Any) -> int:
    return _run("Prune", library.prune, older_than or timedelta(0), **options)


def purge(older_than: timedelta, keep_events: bool, **options: Any) -> int:
    return _run(
        "Purge", functools.partial(library.purge, keep_events=keep_events), older_than, **options
    )


def _run(
    verb: str,
    job: Callable[..., int],
    older_than: timedelta,
    *,
    db: str | None,
    filters: Sequence[str],
    dry_run: bool,
    yes: bool,
) -> int:
    readings = arguments.filter_readings(filters)

    def go_through(inner: BaseCheckpointSaver[Any], *, is_dry_run: bool) -> tuple[Tally, list[str]]:
        tally = Tally(is_dry_run, measures=True)
        left = 0
        with bar_of_threads(
            lambda: len(readings) * library.count_threads(inner),
            "Checking" if is_dry_run else f"{verb[:-1]}ing",
        ) as advance:
            for filter in readings:
                left += job(inner, older_than, filter, tally, advance)
        return tally, _problems(tally, left)

    try:
        with open_saver(arguments.database(db), may_write=True) as inner:
            if dry_run or not yes:
                tally, problems = go_through(inner, is_dry_run=True)
                print(f"Would {verb.lower()} {_summary(tally)}")
                if dry_run or not tally.threads:
                    return report(problems)
                _ask(verb, older_than)
            tally, problems = go_through(inner, is_dry_run=False)
    except (PermissionError, RuntimeError) as error:  # a missing right, or a broken index
        raise CommandError(str(error)) from None
    print(f"{verb}d {_summary(tally)}")
    return report(problems)


def _ask(verb: str, older_than: timedelta) -> None:
    sys.stdout.flush()
    cut_off = f"{time_before(older_than).astimezone():%Y-%m-%d %H:%M %Z}"
    question = f"{verb} them? They have been idle since {cut_off}. This cannot be undone."
    try:
        click.confirm(question, abort=True, err=True)
    except click.Abort:
        raise CommandError("Nothing was deleted. To run without asking, pass --yes.") from None


def _summary(tally: Tally) -> str:
    summary = (
        f"{_count(tally.threads, 'thread')}: {_count(tally.rows, 'row')}, {decimal(tally.bytes)}."
    )
    return summary + (f" Skipped {_count(tally.busy, 'busy thread')}." if tally.busy else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _problems(tally: Tally, left_for_answers: int) -> list[str]:
    ids_by_cause: dict[str, list[str]] = {}
    for thread_id, error in tally.unreadable.items():
        ids_by_cause.setdefault(cause_of(error), []).append(thread_id)
    problems = [cannot_read(ids, cause) for cause, ids in ids_by_cause.items()]
    if left_for_answers:
        problems.append(
            f"Left {_count(left_for_answers, 'thread')} whose answers no feed holds. The feed has "
            f"only the answers since the index was created. Pass --no-keep-events to delete them."
        )
    return problems
