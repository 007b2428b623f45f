"""Finds and opens the checkpoints at a user's path, which is a run folder or a file."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from train_procgen.errors import DamagedCheckpointError, UsageError
from train_procgen.runs.baselines import read_baselines_checkpoint
from train_procgen.runs.checkpoint import SUFFIX, Checkpoint, read_checkpoint

Found = tuple[Path, Checkpoint]
Report = Callable[[str], None]

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as Stable-Baselines3, PyTorch, Keras and NumPy write",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
    b"<": "a web page, perhaps from a failed download",
}


def open_checkpoint(path: Path) -> Checkpoint:
    """Read one of our checkpoints or one of baselines'. Any error names the file."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start[8:9] == b"{" or path.suffix == SUFFIX:
            return read_checkpoint(path)
        if start.startswith(b"\x80"):
            return read_baselines_checkpoint(path.read_bytes())
        kinds = [kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)]
        kind = kinds[0] if kinds else "in another format" if start else "empty"
        raise UsageError(f"it is not a checkpoint of train-procgen or baselines: it is {kind}")
    except OSError as error:
        raise UsageError(f"cannot load {path}: {error.strerror or error}") from None
    except UsageError as error:
        raise type(error)(f"cannot load {path}: {error}") from None


def numbered_checkpoints(folder: Path) -> dict[int, Path]:
    """The files in `folder` that are named after an update, oldest first."""
    paths = (path for path in folder.glob("[0-9]*") if path.suffix in (SUFFIX, ""))
    return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))


def whole_checkpoints(folder: Path, report: Report) -> Iterator[Found]:
    """Newest first. A damaged one is reported and passed over."""
    for path in reversed(numbered_checkpoints(folder).values()):
        try:
            yield path, open_checkpoint(path)
        except DamagedCheckpointError as damage:
            report(f"warning: {damage}; passing over it")


def find_checkpoints(path: Path, which: str, report: Report) -> Iterator[Found]:
    """The checkpoint at `path`, or the `latest`, the `best` or `all` of a run folder's."""
    if not os.path.isdir(path):
        yield path, open_checkpoint(path)
        return
    folder = path / "checkpoints" if os.path.isdir(path / "checkpoints") else path
    newest_first = whole_checkpoints(folder, report)
    newest = next(newest_first, None)
    if newest is None:
        raise UsageError(f"{path} holds no whole checkpoint: give a run folder or a checkpoint")
    if which == "best":
        best = (newest[1].progress or {}).get("best")
        if not best:
            raise UsageError(
                f"--checkpoint best is not allowed for {path}, which was not evaluated while it "
                "trained (--eval_interval): use latest or all"
            )
        file = checkpoint_path(folder, best["update"])
        yield file, open_checkpoint(file)
        return
    yield newest
    if which == "all":
        yield from newest_first


def checkpoint_path(folder: Path, update: int) -> Path:
    return folder / f"{update:06d}{SUFFIX}"
