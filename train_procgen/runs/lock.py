"""Keeps two jobs out of one folder. The kernel drops the lock with the process that holds it."""

import errno
import fcntl
import time
import warnings
from pathlib import Path
from typing import IO

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def take_lock(path: Path) -> IO[bytes]:
    """The lock is held until the file is closed. Raises BlockingIOError if another job has it."""
    file = path.open("ab")
    deadline = time.monotonic() + 0.5  # a job that was just killed may take a moment to go
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                # A lock made of a file's existence would outlive a killed job and block its resume.
                warnings.warn(f"{path} cannot be locked: start no second job on it", stacklevel=1)
                return file
            if time.monotonic() > deadline:
                file.close()
                raise
        time.sleep(0.05)
