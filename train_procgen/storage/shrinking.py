"""Copies finished runs without what only further training needs, which is most of their size."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.storage.checkpoint import Checkpoint, write_checkpoint
from train_procgen.storage.evaluations import last_update
from train_procgen.storage.files import naming, new_folder, replacing
from train_procgen.storage.logs import OWN_EVENTS
from train_procgen.storage.lookup import (
    checkpoint_path,
    is_run_folder,
    numbered_checkpoints,
    open_checkpoint,
)
from train_procgen.storage.outputs import belongs_to_a_run
from train_procgen.storage.record import RECORD_NAME, is_complete, read_record

# What a run wrote in its folder and a shrunk run does without. All else is copied.
_LEFT_OUT = re.compile(
    r"checkpoints/(\d{6}|[1-9]\d{6,}|mid-phase)\.safetensors|set-aside-([a-z0-9_]{8}|\d{16,})"
    rf"|tensorboard/(train|test)/{OWN_EVENTS.pattern}|wandb/((offline-)?run-.*|latest-run|debug.*)"
    r"|\.(sweep-|evaluations-)?lock|(\w+/)?\..*\.\d+\.partial"
)


def shrink(source: Path, output: Path) -> int:
    """Copy the run or the folder of runs `source` to `output`, and return the number of runs.

    Either everything is copied or nothing is, so that the user may then delete the original.
    """
    if not os.path.isdir(source):
        raise UsageError(f"{source} is not a folder: give a run folder, or a folder of runs")
    if os.path.lexists(output) or belongs_to_a_run(output):
        why = "it exists already" if os.path.lexists(output) else "it belongs to a run"
        raise UsageError(f"--output {output} is not allowed: {why}")
    paths, top = [source, *_contents(source, source.resolve())], source.resolve()
    if any(output.resolve().is_relative_to(path.resolve()) for path in paths if path.is_dir()):
        raise UsageError(f"--output {output} is not allowed: it is inside {source}")
    links = {path for path in paths[1:] if _leads_within(path, top)}
    runs = {path: _end_of(path) for path in paths if is_run_folder(path) and path not in links}
    if not runs:
        raise UsageError(f"{source} holds no run: there is no {RECORD_NAME} in it or below it")
    with new_folder(output) as copy:

        def place_of(path: Path) -> Path:
            with naming(output):
                (place := copy / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            return place

        for path in paths:
            if path in links:
                target = copy / path.resolve().relative_to(top)
                place_of(path).symlink_to(os.path.relpath(target, place_of(path).parent))
            elif path.is_file():
                with replacing(place_of(path)) as scratch:
                    shutil.copyfile(path, scratch)
                    shutil.copymode(path, scratch)
            elif not any(path.iterdir()):
                place_of(path).mkdir(exist_ok=True)
        for folder in runs:
            for path, checkpoint in _last_and_best(folder, runs[folder]).items():
                write_checkpoint(place_of(path), checkpoint.weights_only())
    return len(runs)


def _contents(folder: Path, top: Path, run: Path | None = None) -> Iterator[Path]:
    """All that is to be copied below a folder. A link that leads out of `top` is followed."""
    run = folder if is_run_folder(folder) else run
    for path in sorted(folder.iterdir()):
        if run and _LEFT_OUT.fullmatch(path.relative_to(run).as_posix()):
            continue
        if not ((os.path.isfile(path) or os.path.isdir(path)) and os.access(path, os.R_OK)):
            raise UsageError(f"cannot copy {path}: it is not a readable file")
        yield path
        if path.is_dir() and not _leads_within(path, top):
            if folder.resolve().is_relative_to(path.resolve()):
                raise UsageError(f"cannot copy {path}: it links to a folder that contains it")
            yield from _contents(path, top, run)


def _leads_within(path: Path, top: Path) -> bool:
    """Whether a path is a link to a folder in `top`, which stays a link in the copy."""
    is_link = path.is_symlink() and path.is_dir() and path.name != "checkpoints"
    return is_link and path.resolve().is_relative_to(top)


def _end_of(folder: Path) -> int:
    """The update at which a run ended. A run that has more to do is refused."""
    record = read_record(folder)
    if not is_complete(record.spec, record, last := last_update(folder, record)):
        raise UsageError(
            f"{folder} has saved only {last} of its {record.spec.updates} updates, and a shrunk "
            "run cannot be resumed: finish it first, or move it away"
        )
    return last


def _last_and_best(run: Path, update: int) -> dict[Path, Checkpoint]:
    """There are none if the user has deleted all of the run's checkpoints."""
    if not numbered_checkpoints(folder := run / "checkpoints"):
        return {}
    last = open_checkpoint(path := checkpoint_path(folder, update))
    best = checkpoint_path(folder, last.best["update"] if last.best else update)
    return {path: last} | ({} if best == path else {best: open_checkpoint(best)})
