"""An operating-system lock on one byte for each thread, in a file beside a SQLite database."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
import threading

from .. import _ops as ops
from .base import CannotLockError, Lock, lock_key

_FLOCK = "hhqqi4x"  # Linux's `struct flock`: type, whence, start, length and pid
# Linux's own numbers, because some builds of Python, such as conda-forge's 3.12.3, lack the names.
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37

if sys.platform == "win32":
    import msvcrt

    def _set(descriptor: int, offset: int, *, locked: bool) -> None:
        os.lseek(descriptor, offset >> 31, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

elif sys.platform == "linux":
    import fcntl

    def _set(descriptor: int, offset: int, *, locked: bool) -> None:
        # An "open file description" lock. A classic POSIX lock would end whenever the process
        # closed any descriptor of the file, as a backup does.
        kind = fcntl.F_WRLCK if locked else fcntl.F_UNLCK
        fcntl.fcntl(descriptor, _F_OFD_SETLK, struct.pack(_FLOCK, kind, 0, offset, 1, 0))

else:
    import fcntl

    def _set(descriptor: int, offset: int, *, locked: bool) -> None:
        kind = fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN
        fcntl.lockf(descriptor, kind, 1, offset)


# The descriptor of each lock file, with the locks that are held in it. The last release closes it.
_open: dict[str, tuple[int, set[Lock]]] = {}
_mutex = threading.RLock()


class FileLock(Lock):
    shared = True

    def __init__(self, database: str, thread_id: str) -> None:
        self._database = database
        self._path = f"{database}-locks"
        self._offset = lock_key(thread_id)
        super().__init__(self._path)

    def is_held(self) -> ops.Op[bool | None]:
        yield from ()
        if sys.platform != "linux":
            return None  # elsewhere, closing the file would end this process's own locks
        try:
            with open(self._path, "rb") as file:
                wanted = struct.pack(_FLOCK, fcntl.F_WRLCK, 0, self._offset, 1, 0)
                found = struct.unpack(_FLOCK, fcntl.fcntl(file, _F_OFD_GETLK, wanted))
                return bool(found[0] != fcntl.F_UNLCK)
        except OSError as error:
            return False if isinstance(error, FileNotFoundError) else None

    def acquire(self) -> bool:
        with _mutex:
            try:
                descriptor, held = _open.get(self._path) or self._open()
                held.add(self)
                _set(descriptor, self._offset, locked=True)
            except OSError as error:
                is_open = self._path in _open
                self._close_if_unused()
                if is_open and error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise  # which says nothing about the lock file
                raise CannotLockError(
                    f"the file {self._path} cannot be locked ({error.strerror})",
                    "Make that file writable for every worker.",
                    others_can=not is_open and os.path.isfile(self._path),
                ) from error
            except BaseException:
                self.release()
                raise
            return True

    def release(self) -> None:
        with _mutex:
            descriptor, held = _open.get(self._path) or (-1, set())
            if self in held:
                _set(descriptor, self._offset, locked=False)
                self._close_if_unused()

    def _open(self) -> tuple[int, set[Lock]]:
        descriptor = os.open(
            self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600
        )
        # As SQLite does for its own side files: whoever may write the database may lock it.
        with contextlib.suppress(OSError, AttributeError):
            wanted = os.stat(self._database)
            found = os.fstat(descriptor)
            if found.st_mode & 0o777 != wanted.st_mode & 0o666:
                os.fchmod(descriptor, wanted.st_mode & 0o666)
            if (found.st_uid, found.st_gid) != (wanted.st_uid, wanted.st_gid):
                os.fchown(descriptor, wanted.st_uid if os.geteuid() == 0 else -1, wanted.st_gid)
        _open[self._path] = descriptor, set()
        return _open[self._path]

    def _close_if_unused(self) -> None:
        if self._path in _open:
            _open[self._path][1].discard(self)
            if not _open[self._path][1]:
                os.close(_open.pop(self._path)[0])


def _forget() -> None:
    """A forked child must not keep its parent's locks alive."""
    global _mutex
    _mutex = threading.RLock()
    while _open:
        os.close(_open.popitem()[1][0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
