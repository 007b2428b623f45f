"""Checks a sweep's run against its folder, and tells how far it has come."""

from dataclasses import dataclass
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.runtime.host import Share
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.identity import Difference, diff
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.options import Scope
from train_procgen.settings.resolve import StoredRun, resolve
from train_procgen.settings.spec import RunSpec
from train_procgen.storage.evaluations import read_evaluations
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lock import is_locked
from train_procgen.storage.logs import ELAPSED, UPDATE, last_row
from train_procgen.storage.lookup import numbered_checkpoints
from train_procgen.storage.record import read_record
from train_procgen.sweeps.file import SweepRun
from train_procgen.training.memory_check import check_host
from train_procgen.training.start import find_start

STATES = ("done", "running", "stopped", "failed", "waiting")
DONE, RUNNING, STOPPED, FAILED, WAITING = STATES
LOCK, OUTPUT, FAILURE = ".sweep-lock", "sweep.log", "sweep.failure"  # files in a run's folder


@dataclass(frozen=True)
class Progress:
    done: int  # updates
    total: int
    pace: float | None = None  # seconds per update


@dataclass(frozen=True)
class CheckedRun:
    run: SweepRun
    spec: RunSpec

    @property
    def is_trained(self) -> bool:
        return _saved_update(self.run.folder) >= self.spec.updates

    @property
    def is_done(self) -> bool:
        """Whether it is trained, and evaluated as the sweep now asks."""
        return self.is_trained and not self.unevaluated()

    def unevaluated(self) -> list[Path]:
        """The checkpoints whose scores the sweep asks for and does not have."""
        folder, asked = self.run.folder, dict(self.run.evaluation)
        saved = list(numbered_checkpoints(folder / "checkpoints").items())
        wanted = saved if asked.pop("checkpoint") == "all" else saved[-1:]
        entries = read_evaluations(folder, read_record(folder))
        scored = {entry["update"] for entry in entries if asked.items() <= entry.items()}
        return [path for update, path in wanted if update not in scored]

    @property
    def is_running(self) -> bool:
        return any(is_locked(self.run.folder / name) for name in (LOCK, ".lock"))

    def state(self) -> str:
        if self.is_running:
            return RUNNING
        if self.is_done:
            return DONE
        if (self.run.folder / FAILURE).exists():
            return FAILED
        return STOPPED if (self.run.folder / "config.json").exists() else WAITING

    def progress(self) -> Progress:
        row = last_row(self.run.folder / "progress.csv")
        done = int(row.get(UPDATE, 0))
        return Progress(done, self.spec.updates, row.get(ELAPSED, 0) / done if done else None)


def check_run(run: SweepRun, jobs: int | None) -> CheckedRun:
    """Refuse what its train command would refuse, and settings that its folder contradicts.

    With `jobs`, this host must also be able to run so many like it at once.
    """
    has_begun = RunFolder(run.folder).holds_work()
    record = read_record(run.folder) if has_begun else None
    if record and run.settings.get("load_path"):  # those weights may be gone by now
        inherited = {n: record.spec.settings[n] for n in (*NetworkConfig.names(), "origin")}
        new = resolve([run.settings], run.ranks, weights=inherited)
    else:
        start = find_start([run.settings], Ranks.alone(), run.ranks)
        new = start.spec
        if jobs:
            check_host(start, Share(1, 0, jobs * run.ranks, jobs * new.learners))
    if record:
        require_same_run(run, new, record.to_resume(_saved_update(run.folder)))
    return CheckedRun(run, new)


def require_same_run(run: SweepRun, new: RunSpec, stored: StoredRun) -> None:
    """Refuse to resume a run unless it would end as the `new` run that the file describes.

    It is not enough that the resume is allowed, as it keeps a setting that the file no longer has.
    """
    if not (changes := diff(stored.spec, new, *stored.fixed_scopes)):
        resumed = resolve([run.settings | {"label": stored.spec.config.label}], run.ranks, stored)
        changes = diff(resumed, new, Scope.COURSE)
        if resumed.updates != new.updates:
            changes = [Difference("updates", resumed.updates, new.updates)]
    if changes:
        listed = ", ".join(f"{name} {then} (now {now})" for name, then, now in changes)
        raise UsageError(
            f"its folder holds a run with {listed}. Give the changed method a new name, or move "
            "its folder away"
        )


def _saved_update(folder: Path) -> int:
    return max(numbered_checkpoints(folder / "checkpoints"), default=0)
