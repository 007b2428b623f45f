"""Copies finished runs without what only further training needs, which is most of their size."""

import os
import shutil
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.storage.checkpoint import Checkpoint, write_checkpoint
from train_procgen.storage.evaluations import finished_update
from train_procgen.storage.files import naming, new_folder, replacing
from train_procgen.storage.lookup import (
    checkpoint_path,
    numbered_checkpoints,
    open_checkpoint,
    walk,
)
from train_procgen.storage.outputs import belongs_to_a_run
from train_procgen.storage.record import RECORD_NAME, is_complete, read_record


def shrink(source: Path, output: Path) -> int:
    """Copy the run or the folder of runs `source` to `output`, and return the number of runs.

    Either everything is copied or nothing is, so that the user may then delete the original.
    """
    if not os.path.isdir(source):
        raise UsageError(f"{source} is not a folder: give a run folder, or a folder of runs")
    if os.path.lexists(output) or belongs_to_a_run(output):
        why = "it exists already" if os.path.lexists(output) else "it belongs to a run"
        raise UsageError(f"--output {output} is not allowed: {why}")
    files = [folder / name for folder, names in walk(source) for name in names]
    for file in files:
        if not (os.path.isfile(file) and os.access(file, os.R_OK)):
            raise UsageError(f"cannot copy {file}: it is not a readable file")
    runs = {file.parent: _last_update(file.parent) for file in files if file.name == RECORD_NAME}
    if not runs:
        raise UsageError(f"{source} holds no run: there is no {RECORD_NAME} in it or below it")
    with new_folder(output) as copy:

        def place_of(path: Path) -> Path:
            with naming(output):
                (place := copy / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            return place

        for file in files:
            with replacing(place_of(file)) as scratch:
                shutil.copyfile(file, scratch)
        for folder, update in runs.items():
            for path, checkpoint in _last_and_best(folder / "checkpoints", update).items():
                write_checkpoint(place_of(path), checkpoint.weights_only())
    return len(runs)


def _last_update(folder: Path) -> int:
    """The update at which a run ended. A run that has more to do is refused."""
    record = read_record(folder)
    saved = max(numbered_checkpoints(folder / "checkpoints"), default=0)
    last = max(saved, finished_update(folder, record))
    if not is_complete(record.spec, record, last):
        raise UsageError(
            f"{folder} has saved only {last} of its {record.spec.updates} updates, and a shrunk "
            "run cannot be resumed: finish it first, or move it away"
        )
    return last


def _last_and_best(folder: Path, update: int) -> dict[Path, Checkpoint]:
    """There are none if the user has deleted all of the run's checkpoints."""
    if not numbered_checkpoints(folder):
        return {}
    last = open_checkpoint(path := checkpoint_path(folder, update))
    best = checkpoint_path(folder, last.best["update"] if last.best else update)
    return {path: last} | ({} if best == path else {best: open_checkpoint(best)})
