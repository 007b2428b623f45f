"""Describes a launch: first as data for config.json, and from that in words for the user."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from train_procgen.core.packing import is_our_class
from train_procgen.methods.base import Algorithm
from train_procgen.methods.hooks import hooks_in_use
from train_procgen.networks.compute import CPU, has_threaded_operations, why_not_native
from train_procgen.settings.kinds import spell
from train_procgen.settings.level_history import History, why_none_is_unseen
from train_procgen.settings.network import CONVOLUTIONAL
from train_procgen.settings.presets import PRESETS, names_in, settings_of
from train_procgen.settings.resolve import PER_LAUNCH
from train_procgen.settings.spec import LEARNER, TEST_WORKER, RunSpec
from train_procgen.settings.training import FLAGS, SCHEDULED
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.record import Ending, Inexact, Launch, now, package_versions
from train_procgen.storage.weights import ASSUMED_NETWORK, is_network_assumed
from train_procgen.training.start import Start
from train_procgen.training.trainer import Trainer

log = logging.getLogger(__name__)
_HARDWARE = ("device", "precision", "threads", "microbatch_size", "xla", "kernel", "instructions")
# The settings that have a line of their own in the summary, or that it need not repeat.
_SHOWN = (
    *("env_name", "distribution_mode", "num_levels", "start_level", "algorithm", "addon"),
    *("network", "num_envs", "nsteps", "precision", "seed", "log_dir", "resume", "origin"),
)
_CAUSES = {
    "threads per operation": "TensorFlow's threads per operation change from {before} to {after}",
    "gpu": "a GPU's kernels need not repeat bit for bit",
    "ranks": "the run had {before} rank(s); its global batch and budget are kept, and its "
    "episodes restart",
    "generated assets": "Procgen cannot save games with use_generated_assets, so episodes restart",
    "environment": "the environment does not repeat an episode from its seed and actions",
    "buffer": "the algorithm's buffer of rollouts starts empty",
    "buffer replay": "the environment or its wrappers did not repeat the buffer's rollouts",
    "attribute": "the code no longer makes the objects that were saved in {before}",
    "random streams": "the checkpoint lacks some of the random streams",
    "schedule": "the linear schedule now ends at the new budget, and so jumps back up",
}


def describe_launch(
    start: Start, trainer: Trainer, trained_on: History, folder: RunFolder | None
) -> tuple[Launch, list[str], list[str]]:
    """Return the launch's record, and the remarks and warnings to show. All ranks call this."""
    spec, worker = start.spec, trainer.agent.worker
    compute, config = worker.policy.compute, spec.config
    launch = Launch(
        time=now(),
        from_update=start.done,
        roles=spec.roles,
        **{name: getattr(config, name) for name in PER_LAUNCH},
        **vars(compute),
        threaded_operations=has_threaded_operations(compute),
        versions=package_versions(),
        test_levels_not_unseen=why_none_is_unseen(trained_on, config),
    )
    on_any_rank = [each for own in worker.group.world.exchange(trainer.inexact) for each in own]
    launch = replace(launch, inexact=(*_changes(start, launch), *dict.fromkeys(on_any_rank)))
    remarks = [*remarks_on_settings(spec), *_remarks_on_start(start, trainer, launch)]
    remarks += _remarks_on_attributes(trainer)
    warnings = [
        *idle_flag_warnings(spec),
        *idle_phase_warnings(start),
        *_warnings(start, launch, folder),
    ]
    notes = (*remarks, *(f"warning: {warning}" for warning in warnings))
    return replace(launch, notes=notes), remarks, warnings


def show_summary(trainer: Trainer, remarks: list[str], warnings: list[str]) -> None:
    spec, compute = trainer.spec, trainer.agent.worker.policy.compute
    config = spec.config
    lines = {"game": config.title, "levels": config.levels_in_words} if spec.knows_game else {}
    lines |= {
        "method": ", ".join([config.algorithm, *(config.addon or ())]),
        "hooks": "; ".join(_hooks(trainer)),
        "options": ", ".join(_options(spec)),
        "network": config.network,
        "ranks": f"{spec.learners} learner(s), {spec.roles.count(TEST_WORKER)} test worker(s)",
        "global batch": f"{spec.global_batch:,} = {spec.learners} x {config.num_envs} "
        f"environments x {config.nsteps} steps, for {spec.updates:,} update(s)",
        "precision": compute.precision,
        "device": compute.describe(),
        "kernel": ", ".join(filter(None, (compute.kernel, compute.instructions))),
        "seed": str(config.seed),
        "folder": config.log_dir or "none",
    }
    log.info("\n".join([*(f"{name:<14}{text}" for name, text in lines.items() if text), *remarks]))
    for warning in warnings:
        log.warning(warning)


def describe_ending(ending: Ending) -> str:
    return f"{ending.by} ended the run after update {ending.update}: {ending.reason}"


def _hooks(trainer: Trainer) -> Iterator[str]:
    """The hooks that each of the user's own parts and wrappers overrides."""
    for kind in map(type, (*trainer.agent.parts, *trainer.runner.wrappers[::-1])):
        if not is_our_class(kind):
            yield f"{kind.__name__}: {', '.join(hooks_in_use(kind)) or 'none'}"


def _options(spec: RunSpec) -> Iterator[str]:
    """The user's settings and the parts' options that differ from the default or the preset."""
    own, preset = dict(spec.config.part_options or {}), settings_of(spec.config.preset)
    for name, value in ({name: getattr(spec.config, name) for name in FLAGS} | own).items():
        default = spec.defaults.get(name, FLAGS[name].default if name in FLAGS else value)
        is_usual = value == default == preset.get(name, default)
        if name not in _SHOWN and (name in spec.chosen or name in own) and not is_usual:
            usual = "" if default in (None, value) else f" (default {spell(default)})"
            yield f"{name} {spell(value)}{usual}"


def _remarks_on_attributes(trainer: Trainer) -> Iterator[str]:
    for attributes in (*trainer.agent.attributes.values(), *trainer.runner.attributes):
        if unsaved := ", ".join(attributes.unsaved()):
            yield f"a resume is exact only if these do not change, as they are not saved: {unsaved}"


def idle_flag_warnings(spec: RunSpec) -> Iterator[str]:
    """Warn of the flags that have no effect."""
    config, interval = spec.config, spec.config.test_worker_interval
    if "test_worker_interval" in spec.chosen and interval and TEST_WORKER not in spec.roles:
        yield f"--test_worker_interval {interval} gives no test worker on {len(spec.roles)} rank(s)"
    for name in ("plr_temperature", "plr_staleness") if config.curriculum != "plr" else ():
        if getattr(config, name) != getattr(type(config), name):
            yield f"--{name} has no effect without --curriculum plr"
    if config.start_level and not config.num_levels:
        yield f"Procgen ignores --start_level {config.start_level} with unlimited levels"


def idle_phase_warnings(start: Start) -> Iterator[str]:
    """Warn of a run that ends before its algorithm's buffer is used, as a short PPG run does."""
    algorithm, updates = start.method.algorithm, start.spec.updates
    if (
        type(algorithm).extra_phase is not Algorithm.extra_phase
        and algorithm.buffer_size >= updates
    ):
        yield (
            f"--algorithm {start.spec.config.algorithm} begins its auxiliary phase after "
            f"{algorithm.buffer_size} updates, so this run of {updates} never has one"
        )


def _changes(start: Start, this: Launch) -> Iterator[Inexact]:
    """What has changed since the last launch, and makes this resume inexact."""
    if not (start.record and start.checkpoint and start.done):
        return
    before, config = start.record.launches[-1], start.spec.config
    suits_any_threads = this.kernel == "native" and not this.threaded_operations
    for name in _HARDWARE:
        then, value = getattr(before, name), getattr(this, name)
        if then != value and not (name == "threads" and suits_any_threads):
            yield Inexact(name, then, value)
    if before.threaded_operations != this.threaded_operations:
        counts = ("one", "several") if this.threaded_operations else ("several", "one")
        yield Inexact("threads per operation", *counts)
    for package, version in this.versions.items():
        is_used = package != "gymnasium" or not config.is_procgen
        if is_used and before.versions.get(package) != version:
            yield Inexact(package, before.versions.get(package), version)
    if this.device != CPU:
        yield Inexact("gpu")
    saved = start.checkpoint.spec()
    if config.has_linear_schedule and saved.updates != start.spec.updates:
        yield Inexact("schedule", saved.global_timesteps, start.spec.global_timesteps)


def remarks_on_settings(spec: RunSpec) -> Iterator[str]:
    config, presets = spec.config, names_in(spec.config.preset)
    if config.curriculum == "plr":
        yield (
            "level replay biases eprewmean toward the levels that it picks: for the return on "
            "training levels, read eval_train_eprewmean (--eval_interval)"
        )
    for name in (name for name in SCHEDULED if name in (config.origin or {})):
        yield f"{name} follows a function, and only its first value is recorded"
    unsupported = spec.code.part("algorithm", config.algorithm).unsupported
    if unused := [name for name in settings_of(config.preset) if name in unsupported]:
        yield f"{config.algorithm} has no use for the preset's {', '.join(unused)}"
    if "fast" in presets and spec.knows_game and config.distribution_mode != "easy":
        yield "preset fast was tuned on Procgen's easy mode alone, with --preset easy-200 fast"
    if "global_envs" in settings_of(config.preset):
        yield (
            f"preset {' '.join(presets)} is divided into {spec.learners} x {config.num_envs} "
            f"environments and {spec.learners} x {config.timesteps_per_proc:,} steps"
        )
    elif spec.knows_game and config.is_procgen and config.distribution_mode == "hard":
        name = "hard-500" if config.num_levels else "hard-all"
        if spec.global_envs < (papers := PRESETS[name].global_envs):
            yield (
                f"the paper trains hard mode on {papers} environments, and {spec.global_envs} "
                f"score far lower: --preset {name} has the paper's batch on any number of ranks"
            )


def _remarks_on_start(start: Start, trainer: Trainer, launch: Launch) -> Iterator[str]:
    config, updates = start.spec.config, start.spec.updates
    if start.record and updates > start.record.spec.updates:
        yield f"the budget grows from {start.record.spec.updates} to {updates} updates"
    if start.done:
        yield f"resuming after update {start.done}"
    elif start.record:
        yield "the run has no whole checkpoint, so it starts afresh"
    if start.checkpoint and not start.done:
        yield f"starting from {start.path}, with {_optimizer_states(start.checkpoint, trainer)}"
    if start.network.spaces != start.spaces:
        yield f"observations of {start.spaces.obs_shape} are read as [channel, height, width]"
    is_chosen = launch.xla or config.kernel != "auto" or config.precision == "bfloat16"
    stages = trainer.agent.worker.network.stages
    is_slower = (start.network.trunk in CONVOLUTIONAL or stages) and launch.kernel != "native"
    if is_slower and not is_chosen:
        why = why_not_native(config, start.network, stages)
        yield f"this run is on the slower path, without the native kernel: {why}"
    if launch.threaded_operations:
        yield "TensorFlow was started with several threads per operation, which round differently"


def _optimizer_states(checkpoint: Checkpoint, trainer: Trainer) -> str:
    """Say which learners took over their optimizer's state, and why the others did not."""
    learners = {name: learner.optimizer for name, learner in trainer.agent.learners.items()}
    new = [name for name, optimizer in learners.items() if not optimizer.export_state()["step"]]
    if not new:
        return "its optimizer state"
    whose = "" if len(new) == len(learners) else f" for the learner {' and '.join(new)}"
    ours, theirs = learners[new[0]].name, checkpoint.optimizer_names.get(new[0])
    why = f": the checkpoint's is that of {theirs}, and this run uses {ours}"
    return f"a new optimizer state{whose}{why if theirs and theirs != ours else ''}"


def _warnings(start: Start, launch: Launch, folder: RunFolder | None) -> Iterator[str]:
    if start.checkpoint and not start.done and is_network_assumed(start.checkpoint):
        yield ASSUMED_NETWORK
    if folder and start.done and len(folder.read_logs(start.done)[LEARNER]) < start.done:
        yield "rows are missing from the log, and stay missing"
    if launch.inexact:
        reasons = (
            _CAUSES.get(reason.cause, "{cause} changes from {before} to {after}").format(
                cause=reason.cause,
                before="none" if reason.before is None else reason.before,
                after="none" if reason.after is None else reason.after,
            )
            for reason in launch.inexact
        )
        yield f"this resume is not exact: {'; '.join(reasons)}"
    spec, config = start.spec, start.spec.config
    has_tests = config.eval_interval or TEST_WORKER in spec.roles
    if has_tests and config.num_levels and spec.knows_game and launch.test_levels_not_unseen:
        yield f"this run's test levels may not be unseen: {launch.test_levels_not_unseen}"
