"""Reads and writes config.json, which has a run's settings and a record of each launch."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.runtime.ranks import library_version
from train_procgen.settings.kinds import nearest
from train_procgen.settings.plan import BUDGETS, LEARNER, Plan
from train_procgen.settings.training import TrainConfig, ValidationConfig
from train_procgen.storage.checkpoint import FORMAT_VERSION, Checkpoint, check_format_version
from train_procgen.storage.files import read_at_most
from train_procgen.storage.outputs import write_json

PER_LAUNCH = ("num_envs", *BUDGETS)  # settings that each launch records as they then were
_MEGABYTES = 100
_PACKAGES = (
    "train-procgen",
    "tensorflow",
    "keras",
    "numpy",
    "mpi4py",
    "procgen",
    "procgen-mirror",
    "gymnasium",
)


@dataclass(frozen=True)
class RunMetadata:
    made_by: str  # "train", or "learn", whose environment and functions cannot be stored
    settings: dict[str, Any]
    roles: list[str]
    launches: list[dict[str, Any]] = field(default_factory=list)
    run_id: str | None = None  # its checkpoints have the same one; older formats have none

    def plan(self) -> Plan:
        return Plan(TrainConfig(**self.settings), tuple(self.roles))

    def first_plan(self) -> Plan:
        first = self.launches[0]
        settings = self.settings | {name: first[name] for name in PER_LAUNCH}
        return Plan(TrainConfig(**settings), tuple(first["roles"]))

    def disagreements(self, checkpoint: Checkpoint) -> list[str]:
        """The ways in which a checkpoint does not belong to the run that this describes."""
        plan, progress = self.plan(), checkpoint.progress or {}
        ours, theirs = plan.config, TrainConfig.pick(checkpoint.settings)
        # These may change from launch to launch, and config.json is then ahead of the checkpoint.
        free = [
            "num_envs",
            "precision",
            *([] if progress.get("best") else ValidationConfig.names()),
        ]
        pairs = {
            name: (getattr(ours, name), getattr(theirs, name))
            for name in [*TrainConfig.experiment_names(), "seed"]
            if name not in free
        }
        if progress:
            environments = theirs.num_envs * progress["roles"].count(LEARNER)
            pairs["num_envs over all learners"] = ours.num_envs * plan.learners, environments
            pairs["run_id"] = self.run_id, progress.get("run_id")
        budget, saved_budget = ours.global_timesteps or 0, theirs.global_timesteps or 0
        if budget < saved_budget:
            pairs["global_timesteps"] = budget, saved_budget
        elif ours.timesteps_per_proc != budget // plan.learners:
            pairs["timesteps_per_proc"] = ours.timesteps_per_proc, theirs.timesteps_per_proc
        return [f"{name} {a} (the checkpoint has {b})" for name, (a, b) in pairs.items() if a != b]


def write_metadata(path: Path, metadata: RunMetadata) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **asdict(metadata)})


def read_metadata(path: Path) -> RunMetadata:
    try:
        content = json.loads(read_at_most(path, _MEGABYTES))
        check_format_version(content.pop("format_version"))
        metadata = RunMetadata(**content)
        for name in metadata.settings.keys() - set(TrainConfig.names()):
            raise UsageError(f"{name} is not a setting{nearest(name, TrainConfig.names())}")
        if not (metadata.plan().learners and metadata.first_plan().learners):
            raise UsageError("it names no learner")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = (
            error if isinstance(error, ValueError | OSError) else f"it is not a run's ({error!r})"
        )
        raise UsageError(f"cannot read {path}: {cause}") from None
    return metadata


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "mpi": library_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
