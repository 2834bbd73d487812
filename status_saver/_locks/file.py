"""An operating-system lock on one byte per thread of one empty file beside a SQLite database."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
import warnings

from .._databases import Database, Row
from .backend import Backend, key

if sys.platform == "win32":
    import msvcrt

    def _set(descriptor: int, offset: int, *, locked: bool) -> None:
        os.lseek(descriptor, offset >> 31, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set(descriptor: int, offset: int, *, locked: bool) -> None:
        fcntl.lockf(
            descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, offset
        )


# Closing any descriptor of a file drops all of the process's locks on it. So each file is opened
# once, and stays open for just as long as some thread is held in it.
_open: dict[str, tuple[int, set[str]]] = {}
_mutex = threading.RLock()


class FileProbe:
    """Chooses the backend for a SQLite saver from one query."""

    sql = "SELECT file FROM pragma_database_list WHERE name = 'main'"
    note = None

    def __init__(self, database: Database) -> None:
        self._connection = database.saver.conn

    def backend(self, rows: list[Row]) -> Backend:
        ((path,),) = rows
        return _FileBackend(path) if path else Backend(id(self._connection))


class _FileBackend(Backend):
    def __init__(self, database: str) -> None:
        self._database = os.path.realpath(database)
        self._path = self._database + "-locks"
        super().__init__(self._path)

    def acquire(self, thread_id: str) -> bool:
        with _mutex:
            try:
                descriptor, held = _open.get(self._path) or self._open()
                _set(descriptor, key(thread_id), locked=True)
                held.add(thread_id)
            except OSError as error:
                if self._path in _open and error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                warnings.warn(
                    f"StatusSaver cannot lock {self._path} ({error.strerror}), so runs in other "
                    f"processes are not kept apart. Make that file writable, or pass lock=.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            finally:
                self._close_if_idle()
            return True

    def release(self, thread_id: str) -> None:
        with _mutex:
            descriptor, held = _open.get(self._path) or (-1, set())
            if thread_id in held:
                held.remove(thread_id)
                _set(descriptor, key(thread_id), locked=False)
                self._close_if_idle()

    def _open(self) -> tuple[int, set[str]]:
        try:
            descriptor = os.open(self._path, os.O_RDWR)
        except FileNotFoundError:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            with contextlib.suppress(OSError):  # whoever may write the database may lock it
                os.chmod(self._path, os.stat(self._database).st_mode & 0o666)
        _open[self._path] = descriptor, set()
        return _open[self._path]

    def _close_if_idle(self) -> None:
        if self._path in _open and not _open[self._path][1]:
            os.close(_open.pop(self._path)[0])


def _forget() -> None:
    """A forked child holds none of its parent's locks."""
    global _mutex
    _mutex = threading.RLock()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
