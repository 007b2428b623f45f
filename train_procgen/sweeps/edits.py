"""Keeps a sweep's finished work when a method is renamed, and each method's runs on one code."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.settings.user_code import UserCode, changed_code
from train_procgen.storage.files import naming
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lock import is_locked
from train_procgen.storage.record import copy_code, read_record, write_record
from train_procgen.sweeps.file import Sweep
from train_procgen.sweeps.state import LOCK, CheckedRun, begun_record, require_same_run

log = logging.getLogger(__name__)


def find_renamed(sweep: Sweep, runs: Sequence[CheckedRun], *, any_code: bool) -> dict[str, Path]:
    """For each run that has not begun, the folder that has it under a former method's name."""
    in_use = {run.method_folder for run in sweep.runs}
    strays = [folder for folder in sorted(sweep.log_dir.glob("*")) if folder not in in_use]
    found: dict[str, Path] = {}
    for checked in runs if strays else ():
        run = checked.run
        folders = (stray / run.folder.relative_to(run.method_folder) for stray in strays)
        free = (folder for folder in folders if folder not in found.values())
        same = next((f for f in free if _holds(f, checked, any_code=any_code)), None)
        if same and not begun_record(run.folder):
            found[run.name] = same
    return found


def move_run(former: Path, checked: CheckedRun) -> None:
    """Give a run its new label and then its new folder. If this is cut short, it is done again."""
    run = checked.run
    if any(is_locked(folder / name) for folder in (former, run.folder) for name in (LOCK, ".lock")):
        raise UsageError(f"{former} is the run {run.name}, and another job has it: wait for that")
    write_record(former, read_record(former).with_settings(label=run.settings["label"]))
    with naming(run.folder):
        run.folder.parent.mkdir(parents=True, exist_ok=True)
        if run.folder.exists():  # an attempt that never finished an update
            run.folder.rename(former / f"set-aside-{run.folder.stat().st_mtime_ns}")
        former.rename(run.folder)
    for emptied in (former.parent, former.parent.parent):
        with suppress(OSError):
            emptied.rmdir()
    log.info(f"{run.name}: moved from {former}, which was the same experiment")


def require_same_code(runs: Iterable[CheckedRun]) -> None:
    """Refuse code that differs from that of any run of its method, in any game and of any seed."""
    for folder, code in _folders_with_code(runs):
        if record := begun_record(folder):
            for change in record.with_code(code.digests()).code_changes[len(record.code_changes) :]:
                if change.before:
                    raise changed_code(change.name, folder)


def record_code(runs: Iterable[CheckedRun]) -> None:
    """Make today's code that of all runs of these methods. Each run records what has changed."""
    for path, code in _folders_with_code(runs):
        digests = code.digests()
        if (record := begun_record(path)) and record.with_code(digests) != record:
            folder = RunFolder(path)
            try:
                folder.lock()
                copy_code(path, code)
                write_record(path, read_record(path).with_code(digests))
            finally:
                folder.release()


def _folders_with_code(runs: Iterable[CheckedRun]) -> list[tuple[Path, UserCode]]:
    """Pair each run folder of these runs' methods with each set of code that the method names."""
    named = {
        (checked.run.method_folder, repr(checked.spec.config.code)): checked.spec.code
        for checked in runs
        if checked.spec.config.code
    }
    return [
        (folder, code)
        for (top, _), code in named.items()
        for folder in sorted(top.glob("*/seed-*"))
    ]


def _holds(folder: Path, checked: CheckedRun, *, any_code: bool) -> bool:
    """Whether a folder has this run, apart from its label."""
    with suppress(UsageError):
        if record := begun_record(folder):
            stored = record.with_settings(label=checked.spec.config.label)
            require_same_run(checked.run, checked.spec, stored.to_resume(stored.spec.updates))
            return any_code or record.spec.config.code == checked.spec.config.code
    return False


def in_folder(checked: CheckedRun, folder: Path | None) -> CheckedRun:
    """The run as it is found before `move_run`."""
    return replace(checked, run=replace(checked.run, folder=folder)) if folder else checked
