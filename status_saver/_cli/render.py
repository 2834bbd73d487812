"""Printing results, as tables for people and as JSON for programs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from langgraph.types import Interrupt
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from .. import AnswerRecord, Event, Question, TaskStatus, ThreadStatus
from .text import as_json, escaped, shown

_SUMMARY_LENGTH = 200
_EVENTS_IN_TABLE = 1000
_ADVICE: dict[str | None, str] = {
    "running": "A run is using the thread now. If that run stops here:",
    "breakpoint": "A run stopped here on purpose. To continue:",
    "answer_unused": (
        "A run was stopped, because a task finished without taking its answer. Read that answer "
        "with `answers`. To end the thread:"
    ),
    "edited": "The state was edited. To continue:",
    "stopped": "Work is left, and no run holds the lock. To continue:",
    "unknown": "The run has crashed, or is still going. To continue after a crash:",
}


def print_json(status: ThreadStatus, *, with_tasks: bool = False) -> None:
    fields: dict[str, Any] = {
        "thread_id": status.thread_id,
        "state": status.state,
        "reason": status.reason,
        "next": status.next,
        "interrupts": list(map(_question_fields, status.interrupts)),
        "updated_at": status.updated_at.isoformat(),
        "error": next((t.error for t in status.tasks.values() if t.error is not None), None),
        "metadata": status.metadata,
        "cursor": status.cursor,
    }
    if with_tasks:
        fields["tasks"] = [
            {"id": id, "name": t.name, "state": _state(t), "error": t.error, "lost": t.lost}
            for id, t in status.tasks.items()
        ]
    _print_object(fields)


def _question_fields(question: Interrupt) -> dict[str, Any]:
    fields = {"id": question.id, "value": question.value}
    if schema := _response_schema(question):
        fields["response_schema"] = schema
    return fields


def _response_schema(question: Interrupt) -> object:
    return getattr(question, "response_schema", None)  # older LangGraph releases have none


def print_answers_json(records: Sequence[AnswerRecord]) -> None:
    for r in records:
        fields = {"id": r.id, "question": r.question, "answer": r.answer, "by": r.by}
        _print_object(
            {**fields, "at": r.at and r.at.isoformat(), "outcome": r.outcome, "key": r.key}
        )


def print_answers(records: Sequence[AnswerRecord]) -> None:
    rows = [
        (
            r.at.isoformat(timespec="seconds") if r.at else "",
            "" if r.by is None else shown(r.by),
            r.outcome,
            shown(r.answer),
            "" if r.question is None else shown(r.question),
        )
        for r in records
    ]
    if rows:
        _print_table(("AT", "BY", "OUTCOME", "ANSWER", "QUESTION"), rows)
    else:
        print("No answers are on record.")


def _print_object(fields: dict[str, Any]) -> None:
    print(as_json(fields, ascii_only=not sys.stdout.encoding.lower().startswith("utf")))


def print_count(count: int, *, as_json: bool) -> None:
    if as_json:
        _print_object({"count": count})
    else:
        print(count)


def print_threads_json(statuses: Iterable[ThreadStatus]) -> None:
    for status in statuses:
        print_json(status)


def print_threads(statuses: Sequence[ThreadStatus], *, is_full_page: bool) -> None:
    rows = [(escaped(s.thread_id), _label(s), _age(s.updated_at), _summary(s)) for s in statuses]
    if rows:
        _print_table(("THREAD", "STATE", "AGE", "QUESTION OR ERROR"), rows)
    else:
        print("No threads match.")
    if rows and is_full_page:
        print(f"\nFor the next page, add: --after {statuses[-1].cursor}")


def print_questions_json(questions: Iterable[Question]) -> None:
    for question in questions:
        _print_object(
            {
                "id": question.id,
                "value": question.value,
                "thread_id": question.thread_id,
                "asked_at": question.asked_at.isoformat(),
                "correctable": question.correctable,
                "metadata": question.config["metadata"],
                "cursor": question.cursor,
            }
        )


def print_questions(questions: Sequence[Question], *, is_full_page: bool) -> None:
    rows = [
        (
            escaped(question.thread_id),
            escaped(question.id),
            "correctable" if question.correctable else "open",
            _age(question.asked_at),
            _shortened(shown(question.value)),
        )
        for question in questions
    ]
    if rows:
        _print_table(("THREAD", "ID", "STATE", "AGE", "QUESTION"), rows)
    else:
        print("No questions match.")
    if rows and is_full_page:
        print(f"\nFor the next page, add: --after {questions[-1].cursor}")


class EventPrinter:
    """Prints a feed that may be long, and may come in several parts."""

    def __init__(self, *, as_json: bool) -> None:
        self.count = 0
        self.last_cursor: str | None = None
        self._as_json = as_json

    def print(self, events: Iterator[Event]) -> None:
        while batch := list(itertools.islice(events, _EVENTS_IN_TABLE)):
            if self._as_json:
                for event in batch:
                    _print_object({**_fields_of(event), "at": event.at.isoformat()})
            else:
                headings = ("AT", "EVENT", "THREAD", "BY", "ANSWER", "QUESTION")
                _print_table(headings, map(_event_row, batch), show_headings=not self.count)
            self.count += len(batch)
            self.last_cursor = batch[-1].cursor

    def finish(self) -> None:
        if self._as_json:
            return
        if self.last_cursor:
            print(f"\nFor later events, add: --after {self.last_cursor}")
        else:
            print("No events match.")


def _fields_of(event: Event) -> dict[str, Any]:
    return {field.name: getattr(event, field.name) for field in dataclasses.fields(event)}


def _event_row(event: Event) -> tuple[str, ...]:
    return (
        event.at.isoformat(timespec="seconds"),
        event.kind,
        escaped(event.thread_id),
        "" if event.by is None else shown(event.by),
        _shortened(shown(event.answer)) if event.kind == "answered" else "",
        _shortened(shown(event.question)),
    )


def print_thread(status: ThreadStatus) -> None:
    print(f"Thread {escaped(status.thread_id)}: {_label(status)}, {_age(status.updated_at)} old")
    if status.tasks:
        print()
        rows = [
            (escaped(task.name or id), _state(task), escaped(", ".join(task.lost)), _error(task))
            for id, task in status.tasks.items()
        ]
        _print_table(("TASK", "STATE", "LOST INPUTS", "ERROR"), rows)
    if status.interrupts:
        print()
        _print_table(
            ("ID", "QUESTION"), [(escaped(q.id), shown(q.value)) for q in status.interrupts]
        )
    for question in status.interrupts:
        if schema := _response_schema(question):
            print(f"\nThe answer to {escaped(question.id)} must match this schema:")
            print(f"  {as_json(schema, ascii_only=True)}")
    if status.state != "done":
        print(f"\n{_ADVICE.get(status.reason, 'To resume it:')}")
        print(f"  {escaped(_resume_line(status))}")


def _label(status: ThreadStatus) -> str:
    return f"{status.state} ({status.reason})" if status.reason else status.state


def _resume_line(status: ThreadStatus) -> str:
    if status.reason == "answer_unused":
        return f"saver.cancel({status.thread_id!r})"
    arguments = []
    if status.interrupts:
        arguments.append(f"resume={{{status.interrupts[0].id!r}: answer}}")
    if lost := dict.fromkeys(key for task in status.tasks.values() for key in task.lost):
        values = (f"{key!r}: {key if key.isidentifier() else 'value'}" for key in lost)
        arguments.append(f"update={{{', '.join(values)}}}")
    input = f"Command({', '.join(arguments)})" if arguments else "None"
    config = {key: value for key, value in status.config.items() if value}
    return f"graph.invoke({input}, {config!r})"


def _print_table(
    headings: tuple[str, ...], rows: Iterable[tuple[str, ...]], *, show_headings: bool = True
) -> None:
    table = Table(box=None, pad_edge=False, show_header=show_headings)
    for heading in headings:
        # Ids are there to be copied, so the last column gives way first.
        table.add_column(heading, overflow="fold", no_wrap=heading in ("ID", "STATE", "AGE"))
    for row in rows:
        table.add_row(*map(Text, row))  # a Text is never read as markup
    console = Console(width=None if sys.stdout.isatty() else 1_000_000)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())


def _summary(status: ThreadStatus) -> str:
    found = [shown(question.value) for question in status.interrupts]
    found = found or [_error(task) for task in status.tasks.values() if task.error is not None]
    if not found:
        return ""
    text = _shortened(found[0])
    return text if len(found) == 1 else f"{text} (+{len(found) - 1} more)"


def _shortened(text: str) -> str:
    return text if len(text) <= _SUMMARY_LENGTH else text[:_SUMMARY_LENGTH] + "..."


def _state(task: TaskStatus) -> str:
    if task.pending_interrupts:
        return "waiting"
    if task.error is not None:
        return "failed"
    return "done" if task.finished else "pending"


def _error(task: TaskStatus) -> str:
    return "" if task.error is None else shown(task.error)


def _age(then: datetime) -> str:
    seconds = max(0, int((datetime.now(timezone.utc) - then).total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


# Progress, shown on a terminal and nowhere else.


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
