"""Counts this process's writes to each thread, so that a listing knows when to load one again."""

from __future__ import annotations

_counts = [0] * 1024  # threads that share a counter only cause a needless load


def note_write(thread_id: object) -> None:
    _counts[hash(str(thread_id)) % len(_counts)] += 1


def write_count(thread_id: str) -> int:
    return _counts[hash(thread_id) % len(_counts)]
