"""A thread's status, for people and for programs."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .. import TaskStatus, ThreadStatus
from .text import as_json, escaped, shown

_SUMMARY_LENGTH = 200


def print_json(status: ThreadStatus, *, with_tasks: bool = False) -> None:
    fields: dict[str, Any] = {
        "thread_id": status.thread_id,
        "state": status.state,
        "next": status.next,
        "interrupts": [{"id": q.id, "value": q.value} for q in status.interrupts],
        "updated_at": status.updated_at.isoformat(),
    }
    if with_tasks:
        fields["tasks"] = [
            {"id": id, "name": t.name, "state": _state(t), "error": t.error, "lost": t.lost}
            for id, t in status.tasks.items()
        ]
    print(as_json(fields, ascii_only=not sys.stdout.encoding.lower().startswith("utf")))


def print_threads(statuses: Iterable[ThreadStatus]) -> None:
    rows = [(escaped(s.thread_id), s.state, _age(s.updated_at), _summary(s)) for s in statuses]
    if rows:
        _print_table(("THREAD", "STATE", "AGE", "QUESTION OR ERROR"), rows)
    else:
        print("No threads match.")


def print_thread(status: ThreadStatus) -> None:
    print(f"Thread {escaped(status.thread_id)}: {status.state}, {_age(status.updated_at)} old")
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
    if status.state == "pending":
        print("\nIt is at a breakpoint, has crashed or is running. If it should go on:")
    elif status.state != "done":
        print("\nTo resume it:")
    if status.state != "done":
        print(f"  {escaped(_resume_line(status))}")


def _resume_line(status: ThreadStatus) -> str:
    arguments = []
    if status.interrupts:
        arguments.append(f"resume={{{status.interrupts[0].id!r}: answer}}")
    if lost := dict.fromkeys(key for task in status.tasks.values() for key in task.lost):
        values = (f"{key!r}: {key if key.isidentifier() else 'value'}" for key in lost)
        arguments.append(f"update={{{', '.join(values)}}}")
    input = f"Command({', '.join(arguments)})" if arguments else "None"
    return f"graph.invoke({input}, {{'configurable': {{'thread_id': {status.thread_id!r}}}}})"


def _print_table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> None:
    table = Table(box=None, pad_edge=False)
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
    text = found[0] if len(found[0]) <= _SUMMARY_LENGTH else found[0][:_SUMMARY_LENGTH] + "..."
    return text if len(found) == 1 else f"{text} (+{len(found) - 1} more)"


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
