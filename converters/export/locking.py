"""Locks between threads and processes. The system frees one if its holder dies, and none leaves a file behind."""

import contextlib
import errno
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds the lock `path`. Without `wait`, it raises an `OSError` if it cannot have it at once."""
    if sys.platform == "win32":
        with filelock.FileLock(path, blocking=wait):  # it removes its file only on Windows
            yield
        return

    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if not wait or error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                warnings.warn("This file system has no locks, so write to it from only one process.", stacklevel=1)
            # The holder that we waited for has removed its file, and a lock on that one keeps nobody out.
            if _is_at(path, file.fileno()):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def is_abandoned(path: Path) -> bool:
    """Whether it is certain that nobody holds the lock."""
    with contextlib.suppress(OSError), locked(path, wait=False):
        return True
    return False


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
