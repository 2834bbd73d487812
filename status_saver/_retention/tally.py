"""What a `prune` or a `purge` has removed, or would remove."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from .._sql.database import is_database_error

logger = logging.getLogger("status_saver")


@dataclass
class Tally:
    is_dry_run: bool = False
    measures: bool = False
    """Count rows and bytes too, which takes more queries."""
    threads: int = 0
    rows: int = 0
    bytes: int = 0
    busy: int = 0
    unreadable: dict[str, Exception] = field(default_factory=dict)
    """By thread id."""

    def skip_unreadable(self, thread_id: str, error: Exception) -> None:
        """One damaged thread must not end the job. A failing database must."""
        if is_database_error(error):
            raise error
        logger.warning("Skipped thread %r, which cannot be read: %r", thread_id, type(error))
        self.unreadable[thread_id] = error
