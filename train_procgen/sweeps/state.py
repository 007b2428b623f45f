"""Checks a sweep's run against its folder, and tells how far it has come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.evaluation.request import played_env, protocol_for, require_fitting_addons
from train_procgen.runtime.host import Share
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import DEFAULT_NAME
from train_procgen.settings.identity import Difference, diff
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.options import Scope
from train_procgen.settings.resolve import StoredRun, part_fields, resolve
from train_procgen.settings.spec import RunSpec
from train_procgen.settings.spelling import nearest
from train_procgen.settings.training import ComputeConfig
from train_procgen.settings.user_code import UserCode, code_in
from train_procgen.storage.evaluations import last_update, read_evaluations
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lock import is_locked
from train_procgen.storage.logs import ELAPSED, UPDATE, last_row
from train_procgen.storage.lookup import checkpoint_path, numbered_checkpoints
from train_procgen.storage.record import RECORD_NAME, RunRecord, is_complete, read_record
from train_procgen.sweeps.file import EVALUATE_FLAGS, SweepRun, within
from train_procgen.training.memory_check import check_host
from train_procgen.training.notes import idle_flag_warnings, idle_phase_warnings
from train_procgen.training.start import find_start, require_extendable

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
    warnings: tuple[str, ...] = ()

    @property
    def is_trained(self) -> bool:
        """Whether it has used up its budget, or its method has ended it."""
        done = _trained_update(self.run.folder)
        return done > 0 and is_complete(self.spec, read_record(self.run.folder), done)

    @property
    def is_done(self) -> bool:
        """Whether it is trained, and evaluated as the sweep now asks."""
        return self.is_trained and not any(map(self.unevaluated, self.run.evaluations))

    def evaluation(self, name: str) -> dict[str, Any]:
        """The flags of one evaluate command. They name again the user's code that has to play."""
        settings, asked = self.run.settings, self.run.evaluations[name]
        again = {n: settings[n] for n in ("network", "env_name") if code_in(settings.get(n))}
        again |= {n: settings[n] for n in ComputeConfig.names() if n in settings}
        addons = (*(self.spec.config.evaluation_addons or ()), *asked.get("addon", ()))
        return again | asked | ({"addon": tuple(dict.fromkeys(addons))} if addons else {})

    def unevaluated(self, name: str) -> list[Path]:
        """The checkpoints whose scores an evaluation lacks. The last may have been deleted."""
        folder, given = self.run.folder, self.evaluation(name)
        saved = numbered_checkpoints(folder / "checkpoints")
        wanted = {_trained_update(folder), *(saved if given.get("checkpoint") == "all" else ())}
        protocol = protocol_for(given)
        for entry in read_evaluations(folder, read_record(folder)):
            if (entry["name"], entry["protocol"]) == (name, protocol):
                wanted.discard(entry["update"])
        return [checkpoint_path(folder / "checkpoints", update) for update in sorted(wanted)]

    def final_scores(self) -> dict[str, float]:
        """The mean returns of the default evaluation of the last update, by kind of levels."""
        folder = self.run.folder
        wanted = DEFAULT_NAME, _trained_update(folder)
        entries = read_evaluations(folder, read_record(folder))
        return {
            e["levels"]: e["mean_return"] for e in entries if (e["name"], e["update"]) == wanted
        }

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
        return STOPPED if (self.run.folder / RECORD_NAME).exists() else WAITING

    def progress(self) -> Progress:
        row = last_row(self.run.folder / "progress.csv")
        done = int(row.get(UPDATE, 0))
        total = min(done, self.spec.updates) if done and self.is_trained else self.spec.updates
        return Progress(done, total, row.get(ELAPSED, 0) / done if done else None)


def check_run(run: SweepRun, jobs: int | None = None) -> CheckedRun:
    """Refuse what its commands would refuse, and settings that its folder contradicts.

    With `jobs`, this host must also be able to run so many like it at once.
    """
    record, warnings = begun_record(run.folder), list[str]()
    if record and run.settings.get("load_path"):  # those weights may be gone by now
        names = (*NetworkConfig.names(), *EnvConfig.names(), "origin")
        inherited = {name: record.spec.settings[name] for name in names}
        new = resolve([run.settings], run.ranks, weights=inherited)
    else:
        start = find_start([run.settings], Ranks.alone(), run.ranks)
        new, warnings = start.spec, [*idle_phase_warnings(start)]
        if jobs:
            check_host(start, Share(1, 0, jobs * run.ranks, jobs * new.learners))
    if record:
        done = last_update(run.folder, record)
        require_same_run(run, new, record.to_resume(done))
        if is_complete(record.spec, record, done) and not is_complete(new, record, done):
            require_extendable(RunFolder(run.folder).newest_checkpoint(), done)
    checked = CheckedRun(run, new, (*idle_flag_warnings(new), *warnings))
    for name in run.evaluations:
        with within(f"[evaluate.{name}]"):
            _check_evaluation(new, checked.evaluation(name))
    return checked


def begun_record(folder: Path) -> RunRecord | None:
    """The record of the run in a folder, unless there is no work in it and none under way."""
    is_under_way = (folder / RECORD_NAME).exists() and is_locked(folder / ".lock")
    return read_record(folder) if is_under_way or RunFolder(folder).holds_work() else None


def require_same_run(run: SweepRun, new: RunSpec, stored: StoredRun) -> None:
    """Refuse to resume a run unless it would end as the `new` run that the file describes.

    It is not enough that the resume is allowed, as it keeps a setting that the file no longer has.
    The user's code is compared in edits.py, for all runs of a method together.
    """
    if not (changes := diff(stored.spec, new, *stored.fixed_scopes)):
        resumed = resolve([run.settings | {"accept_code_change": True}], run.ranks, stored)
        changes = diff(resumed, new, Scope.COURSE)
        if resumed.updates != new.updates:
            changes = [Difference("updates", resumed.updates, new.updates)]
    if changes:
        listed = ", ".join(f"{name} {then} (now {now})" for name, then, now in changes)
        raise UsageError(
            f"its folder holds a run with {listed}. Give the changed method a new name, or move "
            "its folder away"
        )


def _check_evaluation(spec: RunSpec, given: dict[str, Any]) -> None:
    code = UserCode(given)
    require_fitting_addons("the run", spec.settings, code)
    known = [*EVALUATE_FLAGS, *ComputeConfig.names(), *part_fields(code.parts)]
    if unknown := given.keys() - set(known):
        raise UsageError(f"there is no option {min(unknown)}{nearest(min(unknown), known)}")
    played_env(spec.settings, given, {})
    protocol_for(given)


def _trained_update(folder: Path) -> int:
    return last_update(folder, read_record(folder)) if (folder / RECORD_NAME).exists() else 0
