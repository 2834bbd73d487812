"""The subcommands `threads` and `questions`."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

import click

from .. import Question, ThreadState, ThreadStatus
from .._store.cursor import Position
from .._store.listed import QuestionPosition
from .._store.thread_status import STATES
from . import arguments, render
from .progress import count_of_threads
from .stores import ReadingSaver, open_saver
from .text import report
from .unreadable import UnreadableThreads

Listed = TypeVar("Listed", ThreadStatus, Question)


@click.command()
@arguments.db_argument
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(STATES, case_sensitive=False),
    help="Only threads in this state. Repeatable.",
)
@arguments.filter_option
@click.option(
    "--older-than", type=arguments.Duration(), help="Only threads idle for so long: 90m, 2d."
)
@arguments.oldest_first_option
@arguments.after_option
@arguments.limit_option
@click.option("--count", is_flag=True, help="Print only how many there are.")
@arguments.json_option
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
    readings = arguments.filter_readings(filters)
    with _searching(db, as_json) as unreadable:
        search = functools.partial(
            ReadingSaver(unreadable.saver, lock=None if count else ...).threads,
            states or None,
            older_than=older_than,
            oldest_first=oldest_first,
            after=after,
            limit=limit,
        )
        searches = [search(filter=reading) for reading in readings]
        merged = _merged(searches, Position.of, oldest_first)
        # A thread that moved on between two of the searches has two positions.
        unique = (next(group) for _, group in itertools.groupby(merged, lambda s: s.thread_id))
        found = itertools.islice(unique, limit)
        # JSON is printed as it comes. The rest is printed once the progress line has gone.
        if count:
            total = sum(1 for _ in found)
        elif as_json:
            render.print_threads_json(found)
        else:
            statuses = list(found)
    problems = unreadable.messages()
    if count:
        render.print_count(total, as_json=as_json)
    elif not as_json and (statuses or not problems):
        render.print_threads(statuses, is_full_page=len(statuses) == limit)
    return report(problems)


@click.command()
@arguments.db_argument
@arguments.filter_option
@click.option(
    "--older-than", type=arguments.Duration(), help="Only questions asked so long ago: 90m, 2d."
)
@arguments.oldest_first_option
@arguments.after_option
@arguments.limit_option
@arguments.json_option
def questions(
    db: str | None,
    filters: Sequence[str],
    older_than: timedelta | None,
    oldest_first: bool,
    after: str | None,
    limit: int | None,
    as_json: bool,
) -> int:
    """List the questions that can be answered, newest first."""
    readings = arguments.filter_readings(filters)
    with _searching(db, as_json) as unreadable:
        search = functools.partial(
            ReadingSaver(unreadable.saver, lock=None).questions,
            older_than=older_than,
            oldest_first=oldest_first,
            after=after,
            limit=limit,
        )
        searches = [search(filter=reading) for reading in readings]
        found = itertools.islice(_merged(searches, QuestionPosition.of, oldest_first), limit)
        if as_json:
            render.print_questions_json(found)
        else:
            page = list(found)
    problems = unreadable.messages()
    if not as_json and (page or not problems):
        render.print_questions(page, is_full_page=len(page) == limit)
    return report(problems)


@contextlib.contextmanager
def _searching(db: str | None, as_json: bool) -> Iterator[UnreadableThreads]:
    with (
        open_saver(arguments.database(db)) as inner,
        count_of_threads(streams_results=as_json) as advance,
    ):
        unreadable = UnreadableThreads(inner, advance)
        unreadable.also_in_lists()
        try:
            yield unreadable
        except ValueError as error:  # the cursor, or a key that the saver cannot search for
            raise click.UsageError(str(error)) from None


def _merged(
    searches: Sequence[Iterator[Listed]],
    position_of: Callable[[str], tuple[str, ...]],
    oldest_first: bool,
) -> Iterator[Listed]:
    """The results of the searches for each reading of a filter, in order and each once."""
    merged = heapq.merge(
        *searches, key=lambda found: position_of(found.cursor), reverse=not oldest_first
    )
    return (next(group) for _, group in itertools.groupby(merged, lambda found: found.cursor))
