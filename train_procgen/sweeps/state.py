"""Checks a sweep's run against its folder, and tells how far it has come."""

from dataclasses import dataclass
from pathlib import Path

from train_procgen.errors import UsageError
from train_procgen.methods.assembly import split_options, with_method
from train_procgen.runtime.host import Share
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.plan import Plan, plan_new_run
from train_procgen.settings.resume import plan_resumed_run
from train_procgen.settings.training import TrainConfig, ValidationConfig
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.evaluations import read_evaluations
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.lock import is_locked
from train_procgen.storage.logs import ELAPSED, UPDATE, last_row
from train_procgen.storage.lookup import numbered_checkpoints
from train_procgen.storage.record import RunMetadata, read_metadata
from train_procgen.sweeps.file import SweepRun
from train_procgen.training.memory_check import check_host
from train_procgen.training.start import start_new

DONE, RUNNING, STOPPED, FAILED, WAITING = STATES = (
    "done",
    "running",
    "stopped",
    "failed",
    "waiting",
)
LOCK, OUTPUT, FAILURE = ".sweep-lock", "sweep.log", "sweep.failure"  # files in a run's folder


@dataclass(frozen=True)
class Progress:
    done: int  # updates
    total: int
    pace: float | None = None  # seconds per update


@dataclass(frozen=True)
class CheckedRun:
    run: SweepRun
    plan: Plan

    @property
    def is_trained(self) -> bool:
        return (
            max(numbered_checkpoints(self.run.folder / "checkpoints"), default=0)
            >= self.plan.updates
        )

    @property
    def is_done(self) -> bool:
        """Whether it is trained, and evaluated as the sweep now asks."""
        return self.is_trained and not self.unevaluated()

    def unevaluated(self) -> list[Path]:
        """The checkpoints whose scores the sweep asks for and does not have."""
        folder, asked = self.run.folder, dict(self.run.evaluation)
        saved = list(numbered_checkpoints(folder / "checkpoints").items())
        wanted = saved if asked.pop("checkpoint") == "all" else saved[-1:]
        entries = read_evaluations(folder, read_metadata(folder / "config.json"))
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
        return Progress(done, self.plan.updates, row.get(ELAPSED, 0) / done if done else None)


def check_run(run: SweepRun, jobs: int | None) -> CheckedRun:
    """Refuse what its train command would refuse, and settings that its folder contradicts.

    With `jobs`, this host must also be able to run so many like it at once.
    """
    code, folder = UserCode(run.settings), RunFolder(run.folder)
    plan = plan_new_run(with_method(run.settings, code), run.ranks)
    has_begun = folder.holds_a_run() and not folder.holds_only_settings()
    inherited = NetworkConfig.names()
    if not (has_begun and plan.config.load_path):  # those weights may be gone by now
        start = start_new(plan, code, run.settings)
        plan, inherited = start.plan, []
        if jobs:
            share = Share(1, 0, jobs * run.ranks, jobs * plan.learners)
            check_host(plan.config, share, start.network, code)
    if has_begun:
        stored = read_metadata(folder.metadata_path)
        _require_same_experiment(plan, stored, inherited)
        given = split_options(run.settings)[0]
        asked, plan = plan, plan_resumed_run(given, stored.plan(), stored.first_plan(), run.ranks)
        if asked.updates != plan.updates:  # a resume keeps a budget that no flag replaces
            raise UsageError(
                f"its folder holds a run of {plan.updates:,} updates, and a new one would have "
                f"{asked.updates:,}. State a budget that is at least the run's, or move it away"
            )
    return CheckedRun(run, plan)


def _require_same_experiment(plan: Plan, stored: RunMetadata, ignored: list[str]) -> None:
    """A resume would keep a setting that the file no longer has, so compare them all."""
    before = stored.plan()
    ignored = [*ignored, "num_envs", "precision", "part_options"]
    ignored += [] if before.config.eval_interval else ValidationConfig.names()

    def settings(of: Plan) -> dict[str, object]:
        names = [name for name in TrainConfig.experiment_names() if name not in ignored]
        found = {name: getattr(of.config, name) for name in (*names, "label")}
        found["environments over all learners"] = of.config.num_envs * of.learners
        if plan.config.precision != "auto":
            found["precision"] = of.config.precision
        return found | dict(of.config.part_options or {})

    ours, theirs = settings(plan), settings(before)
    if changes := [f"{n} {theirs.get(n)} (now {v})" for n, v in ours.items() if theirs.get(n) != v]:
        raise UsageError(
            f"its folder holds a run with {', '.join(changes)}. Give the changed method a new "
            "name, or move its folder away"
        )
