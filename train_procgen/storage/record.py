"""config.json: a run's description, and a record of each time that it was launched."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.runtime.ranks import library_version
from train_procgen.settings.identity import diff, identity
from train_procgen.settings.options import Scope
from train_procgen.settings.resolve import PER_LAUNCH, StoredRun
from train_procgen.settings.spec import RunSpec, Stage
from train_procgen.settings.spelling import nearest
from train_procgen.settings.training import TrainConfig
from train_procgen.settings.user_code import code_in
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.files import reading_json
from train_procgen.storage.migrations import FORMAT_VERSION, migrate_record
from train_procgen.storage.outputs import write_json

RECORD_NAME = "config.json"
_PACKAGES = (
    *("train-procgen", "tensorflow", "keras", "numpy", "mpi4py"),
    *("procgen", "procgen-mirror", "procgen-gym", "gymnasium"),
)


@dataclass(frozen=True)
class Inexact:
    """One reason why a resumed run may differ from an uninterrupted one."""

    cause: str  # a field of `Launch` or a package that changed, or a key of training/notes.py
    before: Any = None
    after: Any = None


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The start of a run, or one of its resumes. The hardware is that of the first learner."""

    time: str = ""
    from_update: int
    roles: tuple[str, ...]
    num_envs: int
    timesteps_per_proc: int
    global_timesteps: int
    device: str = ""
    precision: str = "float32"
    threads: int = 1
    microbatch_size: int | None = None
    xla: bool = False
    kernel: str = "tensorflow"
    instructions: str | None = None
    threaded_operations: bool = False  # whether TensorFlow gave an operation several threads
    versions: dict[str, str] = field(default_factory=dict)
    inexact: tuple[Inexact, ...] = ()
    test_levels_not_unseen: str | None = None  # why the weights may have seen the test levels
    notes: tuple[str, ...] = ()  # the messages that were shown. They are for people only


@dataclass(frozen=True)
class Ending:
    """A method's call of `end_run`."""

    update: int  # the run's last
    by: str  # the class that called it
    reason: str  # for people only


@dataclass(frozen=True)
class CodeChange:
    """A change to the user's code that the user has declared harmless."""

    time: str
    name: str
    before: str | None  # the fingerprint, or None if the run had recorded none
    after: str


@dataclass(frozen=True)
class RunRecord:
    made_by: str  # "train", or "learn", whose environment and functions cannot be stored
    spec: RunSpec  # as of the latest launch
    launches: tuple[Launch, ...] = ()
    run_id: str | None = None  # its checkpoints have the same one, if it has any
    finished: int | None = None  # the update at which its latest launch ended, if it did
    code_changes: tuple[CodeChange, ...] = ()
    ending: Ending | None = None

    def with_code(self, code: Mapping[str, Any] | None) -> "RunRecord":
        """Take those fingerprints in `code` whose names the run uses, and record what changed."""
        own = {flag: dict(digests) for flag, digests in (self.spec.config.code or {}).items()}
        changes = list(self.code_changes)
        for flag, digests in (code or {}).items():
            for name in code_in(self.spec.settings.get(flag)):
                if name in digests and (before := own.get(flag, {}).get(name)) != digests[name]:
                    own.setdefault(flag, {})[name] = digests[name]
                    changes.append(CodeChange(now(), name, before, digests[name]))
        return replace(self.with_settings(code=own or None), code_changes=tuple(changes))

    def with_settings(self, **settings: Any) -> "RunRecord":
        return replace(self, spec=replace(self.spec, config=replace(self.spec.config, **settings)))

    def stages(self, update: int) -> tuple[Stage, ...]:
        """The budget and precision of each launch that trained the weights of this update."""
        ends = [*(launch.from_update for launch in self.launches[1:]), update]
        return tuple(
            Stage(launch.global_timesteps, launch.precision)
            for launch, end in zip(self.launches, ends, strict=False)
            if launch.from_update < min(end, update)
        )

    def to_resume(self, update: int, *, has_evaluated: bool = False) -> StoredRun:
        """What `resolve` needs in order to continue the run after `update`."""
        first = self.launches[0]
        settings = self.spec.settings | {name: getattr(first, name) for name in PER_LAUNCH}
        spec = replace(self.spec, earlier_stages=self.stages(update))
        return StoredRun(spec, RunSpec.stored(settings, first.roles), has_evaluated)

    def disagreements(self, checkpoint: Checkpoint) -> list[str]:
        """The ways in which a checkpoint does not belong to this run, in words."""
        ours, theirs = self.spec, checkpoint.spec()
        scopes = [Scope.EXPERIMENT, Scope.RUN, *([Scope.VALIDATION] if checkpoint.best else [])]
        found: list[tuple[str, Any, Any]] = [*diff(ours, theirs, *scopes)]
        if checkpoint.progress and (run_id := checkpoint.progress.get("run_id")) != self.run_id:
            found.append(("run_id", self.run_id, run_id))
        if ours.global_timesteps < theirs.global_timesteps:  # a budget can only grow
            found.append(("global_timesteps", ours.global_timesteps, theirs.global_timesteps))
        elif (each := ours.config.timesteps_per_proc) != ours.global_timesteps // ours.learners:
            found.append(("timesteps_per_proc", each, theirs.config.timesteps_per_proc))
        return [f"{name} {here} (the checkpoint has {there})" for name, here, there in found]


def is_complete(spec: RunSpec, record: RunRecord | None, saved: int) -> bool:
    """Whether a run has used up the budget of `spec`, or its method has ended it.

    `saved` is its last update that is saved or finished.
    """
    ending = record.ending if record else None
    return saved >= spec.updates or (ending is not None and saved >= ending.update)


def write_record(folder: Path, record: RunRecord) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "made_by": record.made_by,
        "run_id": record.run_id,
        "settings": record.spec.settings,
        "defaults": record.spec.defaults,
        "roles": record.spec.roles,
        "launches": [asdict(launch) for launch in record.launches],
        "finished": record.finished,
        "code_changes": [asdict(change) for change in record.code_changes],
        "ending": record.ending and asdict(record.ending),
    }
    write_json(folder / RECORD_NAME, content)


def read_record(path: Path) -> RunRecord:
    """Read a run folder's config.json. `path` is the folder, or the file."""
    path = path / RECORD_NAME if path.is_dir() else path
    with reading_json(path, "a run") as content:
        migrate_record(content)
        if unknown := content["settings"].keys() - set(TrainConfig.names()):
            name = min(unknown)
            raise UsageError(f"{name} is not a setting{nearest(name, TrainConfig.names())}")
        spec = RunSpec.stored(content["settings"], content["roles"], defaults=content["defaults"])
        launches = tuple(_launch(**each) for each in content["launches"])
        ending = Ending(**content["ending"]) if content.get("ending") else None
        changes = tuple(CodeChange(**each) for each in content["code_changes"])
        facts = content.get("run_id"), content["finished"], changes, ending
        record = RunRecord(content["made_by"], spec, launches, *facts)
        latest, first, _ = record.to_resume(launches[-1].from_update)
        identity(latest)  # this reads the description of its first weights
        if not (latest.learners and first.learners):
            raise UsageError("it names no learner")
    return replace(record, spec=latest)


def record_beside(checkpoint: Path) -> RunRecord | None:
    """The record of the run folder that a checkpoint file is in, if it is in one."""
    if checkpoint.parent.name == "checkpoints":
        with suppress(UsageError):  # it may be baselines' folder, or the user's own
            return read_record(checkpoint.parent.parent)
    return None


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "mpi": library_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _launch(roles: list[str], inexact: list[Any], notes: Any = (), **others: Any) -> Launch:
    reasons = tuple(Inexact(**reason) for reason in inexact)
    return Launch(roles=tuple(roles), inexact=reasons, notes=tuple(notes), **others)
