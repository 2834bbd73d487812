"""Progress, shown on a terminal and nowhere else."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn


@contextlib.contextmanager
def count_of_threads(*, streams_results: bool) -> Iterator[Callable[[], None]]:
    """A count of the threads read, unless the terminal is showing results as they come."""
    is_hidden = streams_results and sys.stdout.isatty()
    with _progress(is_hidden, SpinnerColumn(), "Reading threads: {task.completed:,}") as progress:
        task = progress.add_task("", total=None)
        yield lambda: progress.advance(task)


@contextlib.contextmanager
def bar_of_threads(count_all: Callable[[], int], verb: str) -> Iterator[Callable[[int], None]]:
    text = verb + " threads: {task.completed:,} of {task.total:,}"
    with _progress(False, BarColumn(), text) as progress:
        total = 0 if progress.disable else count_all()
        task = progress.add_task("", total=total)
        yield lambda threads: progress.advance(task, threads)


def _progress(is_hidden: bool, symbol: SpinnerColumn | BarColumn, text: str) -> Progress:
    return Progress(
        symbol,
        TextColumn(text),
        console=Console(stderr=True, quiet=not sys.stderr.isatty()),
        transient=True,
        redirect_stdout=False,
        disable=is_hidden or not sys.stderr.isatty(),
    )
