"""Keeps two jobs out of one folder. The kernel drops the lock with the process that holds it."""

import errno
import fcntl
import logging
import time
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def take_lock(path: Path, patience: float = 0.5) -> IO[bytes]:
    """The lock is held until the file is closed. Raises BlockingIOError if another job has it."""
    file = path.open("ab")
    deadline = time.monotonic() + patience  # a job that was just killed may take a moment to go
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                # A lock made of a file's existence would outlive a killed job and block its resume.
                log.warning(f"{path} cannot be locked, so take care to start no second job on it")
                return file
            if time.monotonic() >= deadline:
                file.close()
                raise
        time.sleep(0.05)


def is_locked(path: Path) -> bool:
    """Whether a job holds the lock now. Nothing is written."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
