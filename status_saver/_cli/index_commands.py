"""The subcommands `events` and `index`."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

import click

from .. import _io as io
from .._index.catch_up import catch_up
from .._index.create import create_index, drop_index, up_to_date_index
from .._index.find import database_for_index
from .._sql.saver_tables import count_all_threads
from .._store.metadata import has_metadata
from . import arguments, render
from .progress import bar_of_threads
from .serde import KEY_VARIABLE, UnreadableError
from .stores import ReadingSaver, open_saver
from .text import CommandError, report

_POLL_INTERVAL = 1.0  # seconds
_CANNOT_READ = (
    f"the command cannot read some threads (if they are encrypted, set {KEY_VARIABLE}). "
    "They are added when the app next reads the index."
)


@click.command()
@arguments.db_argument
@arguments.filter_option
@click.option("--since", type=arguments.Time(), help="Only events since then: 2026-03-01, 2d.")
@arguments.after_option
@arguments.limit_option
@click.option("--follow", "-f", is_flag=True, help="Keep printing events as they happen.")
@arguments.json_option
def events(
    db: str | None,
    filters: Sequence[str],
    since: datetime | None,
    after: str | None,
    limit: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """List what has happened to questions, oldest first. This needs the index."""
    printer = render.EventPrinter(as_json=as_json)
    readings = arguments.filter_readings(filters)
    has_warned = False
    while True:
        # Opened anew each time, because a read-only SQLite file may be opened as a snapshot.
        with _opened(db) as inner:
            if (problem := _catch_up(inner)) and not has_warned:
                report([problem])
                has_warned = True
            saver = ReadingSaver(inner, lock=None)
            found = (
                event
                for event in saver.events(after=printer.last_cursor or after, since=since)
                if any(has_metadata(event.metadata, reading) for reading in readings)
            )
            printer.print(itertools.islice(found, limit and limit - printer.count))
        sys.stdout.flush()
        if not follow or printer.count == limit:
            return printer.finish()
        time.sleep(_POLL_INTERVAL)


@click.group()
def index() -> None:
    """Create or drop the index, which makes listings fast and records events."""


@index.command()
@arguments.db_argument
def create(db: str | None) -> int:
    """Add the index to the database. It is safe to repeat this, and to stop it."""
    with _opened(db) as inner:
        with bar_of_threads(
            lambda: io.run(count_all_threads(database_for_index(inner))), "Indexing"
        ) as advance:
            io.run(create_index(inner, advance))
        problem = _catch_up(inner)
    print("The index is ready.")
    return report([problem] if problem else [])


@index.command()
@arguments.db_argument
def drop(db: str | None) -> None:
    """Remove the index and all its events."""
    with _opened(db) as inner:
        io.run(drop_index(inner))
    print("The database has no index now.")


@contextlib.contextmanager
def _opened(db: str | None) -> Iterator[io.Saver]:
    try:
        with open_saver(arguments.database(db), may_write=True) as inner:
            yield inner
    except UnreadableError as error:
        raise CommandError(f"Cannot read the feed: {error}.") from None
    except (PermissionError, RuntimeError) as error:  # a missing right, or a missing index
        raise CommandError(str(error)) from None
    except ValueError as error:  # the cursor
        raise click.UsageError(str(error)) from None


def _catch_up(inner: io.Saver) -> str | None:
    """Returns a message if the feed is still behind."""
    index = io.run(up_to_date_index(inner))
    if io.run(catch_up(index, is_patient=True)):
        return None
    if index.location.can_write:
        return f"The feed is behind the store, because {_CANNOT_READ}"
    return (
        "The feed is behind the store, and this connection is read-only. The latest events appear "
        "once the app, or anyone who may write, has read the index."
    )
