"""The subcommands that only read: `threads`, `questions`, `events`, `show` and `answers`."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import TypeVar

import click

from .. import Question, StatusSaver, ThreadState, ThreadStatus
from . import arguments, library, render
from .arguments import DATABASE_VARIABLE, check_text, database
from .library import ReadingSaver
from .maintenance import catch_up, opened
from .render import count_of_threads
from .serde import UnreadableThreads, cannot_read, cause_of
from .stores import open_saver
from .text import CommandError, report

_POLL_INTERVAL = 1.0  # seconds
T = TypeVar("T")
Listed = TypeVar("Listed", ThreadStatus, Question)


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
        merged = _merged(searches, library.position_of_thread, oldest_first)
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


def questions(
    db: str | None,
    filters: Sequence[str],
    older_than: timedelta | None,
    oldest_first: bool,
    after: str | None,
    limit: int | None,
    as_json: bool,
) -> int:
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
        found = itertools.islice(
            _merged(searches, library.position_of_question, oldest_first), limit
        )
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


def events(
    db: str | None,
    filters: Sequence[str],
    since: datetime | None,
    after: str | None,
    limit: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    printer = render.EventPrinter(as_json=as_json)
    readings = arguments.filter_readings(filters)
    has_warned = False
    while True:
        # Opened anew each time, because a read-only SQLite file may be opened as a snapshot.
        with opened(db) as inner:
            if (problem := catch_up(inner)) and not has_warned:
                report([problem])
                has_warned = True
            saver = ReadingSaver(inner, lock=None)
            found = (
                event
                for event in saver.events(after=printer.last_cursor or after, since=since)
                if any(library.has_metadata(event.metadata, reading) for reading in readings)
            )
            printer.print(itertools.islice(found, limit and limit - printer.count))
        sys.stdout.flush()
        if not follow or printer.count == limit:
            return printer.finish()
        time.sleep(_POLL_INTERVAL)


def show(names: Sequence[str], as_json: bool) -> None:
    status = _read_thread(names, StatusSaver.status)
    if as_json:
        render.print_json(status, with_tasks=True)
    else:
        render.print_thread(status)


def answers(names: Sequence[str], as_json: bool) -> None:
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
