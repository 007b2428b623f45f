"""Finds and opens the checkpoints at a user's path, which is a run folder or a file."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from train_procgen.errors import DamagedCheckpointError, UsageError
from train_procgen.runtime.host import memory_limit, process_memory_limit
from train_procgen.settings.kinds import require_utf8
from train_procgen.storage.baselines import read_baselines_checkpoint
from train_procgen.storage.checkpoint import SUFFIX, Checkpoint, read_checkpoint
from train_procgen.storage.files import read_at_most
from train_procgen.storage.logs import STEPS
from train_procgen.storage.record import RECORD_NAME

log = logging.getLogger(__name__)
Found = tuple[Path, Checkpoint]

_BASELINES_MEGABYTES = 2000
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as Stable-Baselines3, PyTorch, Keras and NumPy write",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with git lfs pull",
    b"<": "a web page, perhaps from a failed download",
}


def open_checkpoint(path: Path) -> Checkpoint:
    """Read one of our checkpoints or one of baselines'. Any error names the file."""
    require_utf8(path)
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start[8:9] == b"{" or path.suffix == SUFFIX:
            if (size := path.stat().st_size) > (
                limit := min(memory_limit(), process_memory_limit()) / 3
            ):
                raise UsageError(
                    f"its {size / 1e9:.1f} GB are more than the limit of {limit / 1e9:.1f} GB, a "
                    "third of the memory"
                )
            return read_checkpoint(path)
        if start.startswith(b"\x80"):
            checkpoint = read_baselines_checkpoint(read_at_most(path, _BASELINES_MEGABYTES))
            return replace(checkpoint, update=int(path.name) if path.name.isdecimal() else None)
        kinds = [kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic)]
        kind = kinds[0] if kinds else "in another format" if start else "empty"
        raise UsageError(f"it is not a checkpoint of train-procgen or baselines: it is {kind}")
    except OSError as error:
        raise UsageError(f"cannot load {path}: {error.strerror or error}") from None
    except UsageError as error:
        raise type(error)(f"cannot load {path}: {error}") from None


def numbered_checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoints that a run wrote in `folder`, by update, oldest first."""
    paths = (path for path in folder.glob(f"[0-9]*{SUFFIX}") if path.stem.isdecimal())
    own = (path for path in paths if path == checkpoint_path(folder, int(path.stem)))
    return dict(sorted((int(path.stem), path) for path in own))


def whole_checkpoints(folder: Path, *, any_name: bool = False) -> Iterator[Found]:
    """Yield a folder's checkpoints, newest first. A damaged one is reported and passed over.

    With `any_name`, a folder that has none of a run's may hold others that are named by a number,
    as baselines' are.
    """
    tried: set[Path] = set()
    while paths := [path for path in _candidates(folder, any_name) if path not in tried]:
        for path in reversed(paths):
            tried.add(path)
            try:
                yield path, open_checkpoint(path)
            except UsageError as error:
                if not os.path.lexists(path):
                    continue  # a run that is going has pruned it, and may have saved a newer one
                if path.suffix == SUFFIX and not isinstance(error, DamagedCheckpointError):
                    raise
                log.warning(f"{error}; passing over it")
        if any(map(os.path.lexists, paths)):
            return


def _candidates(folder: Path, any_name: bool) -> list[Path]:
    if (own := numbered_checkpoints(folder)) or not any_name:
        return list(own.values())
    others = [p for p in folder.glob("[0-9]*") if p.suffix in (SUFFIX, "") and p.stem.isdecimal()]
    return sorted(others, key=lambda path: int(path.stem))


def find_checkpoints(path: Path, which: str) -> Iterator[Found]:
    """The checkpoint at `path`, or the `latest`, the `best` or `all` of a run folder's."""
    path = Path(os.path.expanduser(path))
    if not os.path.isdir(path):
        yield path, open_checkpoint(path)
        return
    folder = path / "checkpoints" if os.path.isdir(path / "checkpoints") else path
    newest_first = whole_checkpoints(folder, any_name=True)
    newest = next(newest_first, None)
    if newest is None:
        raise UsageError(f"{path} holds no whole checkpoint: give a run folder or a checkpoint")
    if which == "best":
        if not (best := newest[1].best):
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


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder in and below `top`, once, with its files' names. Hidden ones are left out."""
    seen = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        is_new = os.path.realpath(folder) not in seen
        seen.add(os.path.realpath(folder))
        ours = ("tensorboard", "wandb", "checkpoints") if "config.json" in names else ()
        wanted = (n for n in inner if n not in ours and not n.startswith((".", "set-aside-")))
        inner[:] = sorted(wanted) if is_new else []
        if is_new:
            yield Path(folder), sorted(name for name in names if not name.startswith("."))


def is_run_folder(folder: Path) -> bool:
    """Whether this program wrote a folder's config.json, which other programs write too.

    If that file is damaged, the log or a checkpoint still tells.
    """
    if not os.path.exists(folder / RECORD_NAME):
        return False
    logs: dict[str, tuple[str, ...]]
    logs = dict.fromkeys(("progress.csv", "progress-test.csv"), (STEPS,))
    for name, marks in ({RECORD_NAME: ('"format_version"', '"made_by"'), **logs}).items():
        with suppress(OSError), (folder / name).open("rb") as file:
            start = file.read(2**20)
            if all(mark.encode() in start for mark in marks):
                return True
    return bool(numbered_checkpoints(folder / "checkpoints"))


def runs_at(path: str | os.PathLike[str]) -> list[str]:
    """`path` itself, or if it is a folder of runs, those that have a checkpoint."""
    top = Path(os.path.expanduser(path))
    if not os.path.isdir(top) or os.path.isdir(top / "checkpoints") or numbered_checkpoints(top):
        return [str(path)]
    found = [folder for folder, names in walk(top) if "config.json" in names]
    saved = [folder for folder in found if numbered_checkpoints(folder / "checkpoints")]
    for folder in (folder for folder in found if saved and folder not in saved):
        log.warning(f"passing over {folder}: it has no checkpoint")
    return list(map(str, saved)) or [str(path)]


def checkpoint_path(folder: Path, update: int) -> Path:
    return folder / f"{update:06d}{SUFFIX}"
