"""The one path from a user's settings to a run's last update.

The train command, `run_experiment`, `learn` and `train_fn` all take it, to start and to resume.
"""

import logging
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from train_procgen.core.schedules import Schedule
from train_procgen.core.worker import make_worker
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.networks.compute import CPU, is_bound_to_cpu
from train_procgen.runtime import host
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.stopping import Poll, StopRequest, never
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.level_history import History, extended
from train_procgen.settings.resolve import Layer, combine
from train_procgen.settings.spec import LEARNER, RunSpec
from train_procgen.settings.training import FolderConfig
from train_procgen.storage.code_copies import copy_code
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.record import RunRecord, read_record, write_record
from train_procgen.storage.weights import restore
from train_procgen.training.loop import Display, Hooks, TrainingLoop
from train_procgen.training.memory_check import check_hosts
from train_procgen.training.notes import describe_ending, describe_launch, show_summary
from train_procgen.training.start import Start, find_start
from train_procgen.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Script:
    """What a program that calls `learn` supplies, and settings cannot describe."""

    env: VecEnv
    games: Sequence[Mapping[str, Any]]  # each learner's game options, empty if they are unknown
    defaults: Layer
    schedules: Mapping[str, Schedule]
    trains: bool = True  # or it only wants the model


@dataclass
class Run:
    """A run on one rank. Its agent is built, and TensorFlow loaded, when it is first needed."""

    start: Start
    group: WorkerGroup
    trained_on: History
    poll: Poll = never
    schedules: Mapping[str, Schedule] = field(default_factory=dict)

    @cached_property
    def agent(self) -> Agent:
        """All ranks ask for it together."""
        start, spec = self.start, self.start.spec
        if start.done and not start.checkpoint:
            raise UsageError(f"{spec.config.log_dir} is complete, but its checkpoints were deleted")
        worker = make_worker(
            spec.config, start.network, self.group, spec.code.trunk, poll=self.poll
        )
        checkpoint = start.checkpoint
        is_whole = bool(checkpoint and checkpoint.can_resume)
        optimizers = checkpoint.optimizer_names if checkpoint and is_whole else {}
        agent = Agent(worker, start.method, self.schedules, optimizers)
        if checkpoint:
            restore(worker.network, agent.learners, checkpoint, start.path, whole=is_whole)
        return agent


def launch(
    layers: Sequence[Layer],
    ranks: Ranks | WorkerGroup,
    display: Display,
    *,
    stop: StopRequest | None = None,
    script: Script | None = None,
    hooks: Hooks = Hooks(),  # noqa: B008  it is frozen
) -> Run:
    """Train on all ranks together, as the `layers` of settings say, unless the run is complete.

    `ranks` is a `WorkerGroup` if the program has chosen their roles. With `stop`, a signal or the
    time limit saves the run and raises Interrupted.
    """
    world, roles = (ranks, ranks.size) if isinstance(ranks, Ranks) else (ranks.world, ranks.roles)
    log_dir = FolderConfig.pick(combine(layers)).log_dir
    folder = RunFolder(Path(log_dir)) if log_dir and world.is_root else None

    def refuse_to_overwrite() -> None:
        if folder and not start.record:
            folder.refuse_to_overwrite(can_resume=stop is not None)

    def claim_folder() -> str | None:
        nonlocal folder
        if not (folder or script):
            folder = RunFolder.unused(re.sub(r"[/:]", "-", "-".join(start.spec.config.games[:3])))
        if folder:
            folder.lock()
        refuse_to_overwrite()  # again, as another job may have written the folder meanwhile
        return str(folder.path) if folder else None

    try:
        defaults, env = (script.defaults, script.env) if script else (None, None)
        start = find_start(layers, world, roles, folder, defaults=defaults, env=env)
        is_learner = start.spec.roles[world.rank] == LEARNER
        group = WorkerGroup(ranks, float(is_learner)) if isinstance(ranks, Ranks) else ranks
        start = replace(start, spec=_on_these_ranks(start, group, script, hooks))
        history = start.checkpoint.trained_on if start.checkpoint else []
        if start.is_complete or (script and not script.trains):
            if folder and start.record:
                _leave_complete(folder, start.record, start)
            return Run(start, group, history)
        world.from_root(refuse_to_overwrite)
        check_hosts(start, group)
        config = replace(start.spec.config, log_dir=world.from_root(claim_folder))
        run = Run(
            replace(start, spec=replace(start.spec, config=config)),
            group,
            extended(history, script.games if script else [start.spec.settings]),
            stop.poll if stop else never,
            script.schedules if script else {},
        )
        _train(run, folder, display, stop, script, hooks)
        return run
    finally:
        if folder:
            folder.release()


def _train(
    run: Run,
    folder: RunFolder | None,
    display: Display,
    stop: StopRequest | None,
    script: Script | None,
    hooks: Hooks,
) -> None:
    start, before = run.start, run.start.record
    progress = (start.checkpoint and start.checkpoint.progress) or {}
    env = script.env if script else None
    trainer = Trainer(
        run.agent, start.spec, env, start.done, progress, is_extended=start.is_extended
    )
    progress.pop("ranks", None)  # frees the stored environments of all ranks
    this_launch, remarks, warnings = describe_launch(start, trainer, run.trained_on, folder)
    record = RunRecord(
        "learn" if script else "train",
        start.spec,
        (*(before.launches if before else ()), this_launch),
        before.run_id if before else uuid.uuid4().hex,
        code_changes=before.with_code(start.spec.config.code).code_changes if before else (),
    )
    if stop:
        stop.start_training(start.spec.config.max_hours)
    if run.group.world.is_root:
        show_summary(trainer, remarks, warnings)
    if folder:
        if not before and folder.holds_a_run():  # that run never finished an update
            folder.set_aside(copied=[folder.record_path])
        copy_code(folder.path, start.spec.code)
        write_record(folder.path, record)
        is_exact = bool(progress) and not this_launch.inexact
        folder.rewind(start.done, is_resumed=bool(before), is_exact=is_exact)
    TrainingLoop(trainer, record, run.trained_on, folder, progress, stop, hooks).run(display)
    if folder:
        write_record(folder.path, replace(record, finished=trainer.update, ending=trainer.ending))


def _on_these_ranks(
    start: Start, group: WorkerGroup, script: Script | None, hooks: Hooks
) -> RunSpec:
    """Settle what no rank can decide alone. All ranks call this together."""
    spec, config = start.spec, start.spec.config
    if script:
        _require_agreement(spec, group, hooks.log_interval)
        knows_game = bool(script.games[0]) and all(g == script.games[0] for g in script.games)
        return replace(spec, knows_game=knows_game)
    if not start.record or "precision" in spec.chosen:
        return spec
    # A resumed run keeps its precision, unless that was for hardware that it has left.
    is_on_a_cpu = is_bound_to_cpu(config)
    can_keep = not (config.precision == "tf32" and is_on_a_cpu)
    if config.precision == "bfloat16" and start.record.launches[-1].device == CPU:
        can_keep = is_on_a_cpu and host.has_bfloat16() and config.kernel != "native"
    if all(group.world.exchange(can_keep)):
        return spec
    return replace(spec, config=replace(config, precision="float32"))


def _require_agreement(spec: RunSpec, group: WorkerGroup, log_interval: int) -> None:
    """Each rank of a script has its own settings. Refuse those on which ranks would deadlock."""
    values = spec.settings | {"updates": spec.updates, "log_interval": log_interval}
    names = ["updates", "nminibatches", "noptepochs", "log_interval"]
    names += ["algorithm", "addon", "part_options"]
    if group.is_learner:
        names += ["target_kl", "curriculum", "regularizer", "normalize_obs"]
    everyone = group.world.exchange({name: values[name] for name in names})
    for name in everyone[group.world.root]:
        found = [each[name] for each in everyone if name in each]
        if any(value != found[0] for value in found):
            raise UsageError(f"the ranks must agree in {name}, and they have {found}")


def _leave_complete(folder: RunFolder, record: RunRecord, start: Start) -> None:
    """Only a new label and an accepted change of the code still matter to a complete run."""
    stored, config = read_record(folder.path), start.spec.config
    updated = stored.with_settings(label=config.label)
    if updated != stored:
        log.info(f"the run's label is now {config.label}")
    if config.accept_code_change:
        updated = updated.with_settings(code=record.spec.config.code).with_code(config.code)
        copy_code(folder.path, start.spec.code)
    if updated != stored:
        write_record(folder.path, updated)
    log.info(f"{folder.path} is complete: {start.done} updates are done")
    if record.ending:
        log.info(f"{describe_ending(record.ending)}. To train on, start a new run with --load_path")
