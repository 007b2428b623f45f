"""Writes files so that a crash or a full disk never leaves half of one under its real name."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from train_procgen.errors import RunError, UsageError

PARTIAL = ".partial"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EACCES, errno.EBADF)
RUN_FILES = ("config.json", "progress.csv", "progress-test.csv", "checkpoints")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that names `path`, which the OSError may not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is whole and on disk."""
    with naming(path):
        target = path.resolve()  # write through a link, not over it
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        scratch = target.with_name(f".{target.name}.{os.getpid()}{PARTIAL}")
        try:
            yield scratch
            sync(scratch)
            scratch.replace(target)
            sync(target.parent)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder, which becomes the new folder `path` once the block has filled it."""
    scratch = path.parent / f".{path.name}.{os.getpid()}{PARTIAL}"
    with naming(path):
        scratch.mkdir(parents=True)
        try:
            yield scratch
            scratch.rename(path)
            sync(path.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def make_folder(path: Path) -> None:
    with naming(path):
        path.mkdir(parents=True, exist_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def append(path: Path, content: bytes) -> None:
    with naming(path), path.open("ab") as file:
        file.write(content)


def sync(path: Path) -> None:
    """Flush a file or folder to disk. Some network file systems cannot, which is no error."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def read_at_most(path: Path, megabytes: int) -> bytes:
    """Read a file, but refuse at once one that is larger than the limit."""
    limit, chunks = megabytes * 10**6, list[bytes]()
    if (size := path.stat().st_size) <= limit:
        with path.open("rb") as file:  # a pipe or a device has no size to ask for
            while (size := sum(map(len, chunks))) <= limit and (chunk := file.read(2**22)):
                chunks.append(chunk)
    if size > limit:
        raise UsageError(f"it is larger than the limit of {megabytes:,} MB")
    return b"".join(chunks)


@contextmanager
def reading_json(path: Path, writer: str, megabytes: int = 100) -> Iterator[Any]:
    """Yield a file's content. If the block cannot use it, the error names the file."""
    try:
        yield json.loads(read_at_most(path, megabytes))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read {path}: {writer} did not write it ({error!r})") from None
