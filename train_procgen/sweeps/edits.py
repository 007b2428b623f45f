"""Follows the edits of a sweep's file: a method's new name, and a change to its code.

A sweep changes only the folders of the methods that its file names, by their own names or `was`.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.code_copies import copy_code, with_todays_fingerprints
from train_procgen.storage.files import naming
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lock import is_locked
from train_procgen.storage.record import RunRecord, read_record, write_record
from train_procgen.sweeps.file import SweepRun, within
from train_procgen.sweeps.state import LOCK, begun_record, check_run

log = logging.getLogger(__name__)


def as_found(runs: Sequence[SweepRun]) -> dict[str, SweepRun]:
    """The runs that are still in the folders of their former names, by their new names.

    Of a grid's points, the one that is the same experiment gets the folder. If none is, the
    first point's difference is the refusal.
    """
    found, taken, refusals = dict[str, SweepRun](), set[Path](), dict[Path, UsageError]()
    for run in runs:
        for folder in () if run.formers and begun_record(run.folder) else run.formers:
            if folder not in taken and run.name not in found and begun_record(folder):
                try:
                    found[run.name] = check_run(replace(run, folder=folder)).run
                    taken.add(folder)
                except UsageError as error:
                    refusals.setdefault(folder, UsageError(f"{run.name} was not {folder}: {error}"))
    for folder, refusal in refusals.items():
        if folder not in taken:
            raise refusal
    return found


def move_run(former: Path, run: SweepRun) -> None:
    if any(is_locked(folder / name) for folder in (former, run.folder) for name in (LOCK, ".lock")):
        raise UsageError(f"{former} is the run {run.name}, and another job has it: wait for that")
    with naming(run.folder):
        run.folder.parent.mkdir(parents=True, exist_ok=True)
        if run.folder.exists():  # an attempt that never finished an update
            run.folder.rename(former / f"set-aside-{run.folder.stat().st_mtime_ns}")
        former.rename(run.folder)
    for emptied in (former.parent, former.parent.parent):
        with suppress(OSError):
            emptied.rmdir()
    log.info(f"{run.name}: moved from {former}")


def relabel(run: SweepRun) -> None:
    """Give a run its method's new name. One that is not the file's experiment is refused."""
    label = run.settings["label"]
    if (record := begun_record(run.folder)) and record.spec.config.label != label:
        with within(run.name):
            check_run(run)
        with _locked(run.folder):
            write_record(run.folder, read_record(run.folder).with_settings(label=label))
        log.info(f"{run.name}: its label is now {label}")


def require_same_code(runs: Iterable[SweepRun]) -> None:
    """Refuse code that differs from that of any run of its method, in any game and of any seed."""
    for folder, record, code in _begun_with_code(runs):
        code.require_unchanged(folder, with_todays_fingerprints(folder, record, code).spec.settings)


def record_code(runs: Iterable[SweepRun]) -> None:
    """Make today's code that of all runs of these methods. Each run records what has changed."""
    for folder, record, code in _begun_with_code(runs):
        if record.with_code(code.digests()) != record:
            with _locked(folder):
                copy_code(folder, code)
                renewed = with_todays_fingerprints(folder, read_record(folder), code)
                write_record(folder, renewed.with_code(code.digests()))


def _begun_with_code(runs: Iterable[SweepRun]) -> Iterator[tuple[Path, RunRecord, UserCode]]:
    """Pair each run of these runs' methods with each set of code that the method names."""
    codes = ((run.method_folder, UserCode(run.settings)) for run in runs)
    named = {(top, repr(code.digests())): code for top, code in codes if code.digests()}
    for (top, _), code in named.items():
        for folder in sorted(top.glob("*/seed-*")):
            if record := begun_record(folder):
                yield folder, record, code


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    folder = RunFolder(path)
    try:
        folder.lock()
        yield
    finally:
        folder.release()
