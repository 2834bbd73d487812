"""The subcommands `prune` and `purge`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import click
from rich.filesize import decimal

from .. import _io as io
from .._index.find import database_for_index
from .._index.retain import read_the_log
from .._locks.choose import Locks
from .._query.search import time_before
from .._reads.through_saver import head_config
from .._retention.batches import OldThreads
from .._retention.prune import prune_thread
from .._retention.purge import Purge
from .._retention.removers import remover_for
from .._retention.tally import Tally
from .._sql.saver_tables import count_all_threads
from .._store.cursor import Position
from . import arguments
from .progress import bar_of_threads
from .stores import open_saver
from .text import CommandError, report
from .unreadable import cannot_read, cause_of

Job = Callable[[io.Saver, OldThreads, Tally], io.Op[int]]
"""Returns how many threads it has left because of their answers."""
Command = TypeVar("Command", bound=Callable[..., object])


def _shared_options(command: Command) -> Command:
    dry_run = click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
    yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
    return arguments.db_argument(arguments.filter_option(dry_run(yes(command))))


@click.command()
@_shared_options
@click.option(
    "--older-than", type=arguments.Duration(deletes=True), help="Only threads idle for so long: 7d."
)
def prune(older_than: timedelta | None, **options: Any) -> int:
    """Delete the checkpoints that threads need only for time travel. Their answers stay."""
    return _run("Prune", _prune, older_than or timedelta(0), **options)


@click.command()
@_shared_options
@click.option(
    "--older-than",
    type=arguments.Duration(deletes=True),
    required=True,
    help="Finished for so long: 90d.",
)
@click.option(
    "--keep-events/--no-keep-events",
    default=True,
    help="Leave the threads' events in the feed, or erase those too.",
)
def purge(older_than: timedelta, keep_events: bool, **options: Any) -> int:
    """Delete finished threads."""
    return _run("Purge", functools.partial(_purge, keep_events), older_than, **options)


def _prune(inner: io.Saver, old: OldThreads, tally: Tally) -> io.Op[int]:
    locks = Locks(inner, ...)
    remover = remover_for(inner, {})

    def prune_batch(batch: list[Position]) -> io.Op[None]:
        for listed in batch:
            try:
                latest = yield from io.get(inner, head_config(listed.thread_id))
                if latest and old.still_matches(listed, latest):
                    yield from prune_thread(inner, locks, remover, listed.thread_id, tally)
            except Exception as error:
                tally.skip_unreadable(listed.thread_id, error)

    if not tally.is_dry_run:
        yield from read_the_log(inner)
    yield from old.for_each_batch(prune_batch)
    if not tally.is_dry_run:
        yield from read_the_log(inner)
    return 0


def _purge(keep_events: bool, inner: io.Saver, old: OldThreads, tally: Tally) -> io.Op[int]:
    purge = Purge(inner, Locks(inner, ...), old, tally, keep_events)
    yield from purge.delete_what_may_go()
    return purge.left_for_answers


def _run(
    verb: str,
    job: Job,
    older_than: timedelta,
    *,
    db: str | None,
    filters: Sequence[str],
    dry_run: bool,
    yes: bool,
) -> int:
    readings = arguments.filter_readings(filters)

    def go_through(inner: io.Saver, *, is_dry_run: bool) -> tuple[Tally, list[str]]:
        tally = Tally(is_dry_run, measures=True)
        left = 0
        with bar_of_threads(
            lambda: len(readings) * io.run(count_all_threads(database_for_index(inner))),
            "Checking" if is_dry_run else f"{verb[:-1]}ing",
        ) as advance:
            for filter in readings:
                left += io.run(job(inner, OldThreads(inner, older_than, filter, advance), tally))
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
