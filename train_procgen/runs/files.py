"""Writes files so that a crash or a full disk never leaves half of one under its real name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from train_procgen.errors import RunError

PARTIAL = ".partial"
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


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def append(path: Path, content: bytes) -> None:
    with naming(path), path.open("ab") as file:
        file.write(content)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
