"""Takes a run from the user's settings to its last update. Starting and resuming are one path."""

import re
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from train_procgen.arrays import State
from train_procgen.cli.screen import say
from train_procgen.envs.vec_env import VecEnv
from train_procgen.methods.base import MAIN_LEARNER
from train_procgen.networks.compute import CPU, Compute, has_threaded_operations, why_not_native
from train_procgen.runtime import host
from train_procgen.runtime.ranks import Ranks
from train_procgen.runtime.stopping import StopRequest
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.level_history import extended
from train_procgen.settings.network import CONVOLUTIONAL
from train_procgen.settings.plan import LEARNER, Plan
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.build import build, restore
from train_procgen.storage.folder import RunFolder
from train_procgen.storage.record import RunMetadata, package_versions, write_metadata
from train_procgen.training.loop import TrainingLoop
from train_procgen.training.memory_check import check_hosts
from train_procgen.training.start import StartState
from train_procgen.training.trainer import Schedule, Trainer

# A resume looks for these words among the notes of the launch before it.
_THREADED = "TensorFlow was started with several threads per operation, which round differently"


def launch(
    code: UserCode,
    world: Ranks,
    settle: Callable[[RunFolder | None], StartState],
    stop: StopRequest | None = None,
) -> Trainer | None:
    """Train on all ranks together. Return the trainer, or None if the run was already complete.

    Rank 0 calls `settle` with the folder of `log_dir`, and sends the result to the others.
    """
    log_dir = code.settings.get("log_dir")
    folder = RunFolder(Path(log_dir)) if log_dir and world.is_root else None

    def claim_folder() -> None:
        nonlocal folder
        name = re.sub(r"[/:]", "-", "-".join(start.plan.config.games[:3]))
        folder = folder or RunFolder.unused(name)
        folder.lock()
        if not start.stored:
            folder.refuse_to_overwrite()  # another job may have written it since `settle` looked

    try:
        start = world.from_root(lambda: settle(folder))
        if start.done >= start.plan.updates:
            if folder:
                _relabel(folder, start)
                say(f"{folder.path} is complete: {start.done} updates are done")
            return None
        workers = WorkerGroup(world, float(start.plan.roles[world.rank] == LEARNER))
        if start.stored and "precision" not in code.settings:
            start = replace(start, plan=_in_a_precision_that_can_run(start, workers))
        check_hosts(start.plan.config, workers, start.network, code)
        world.from_root(claim_folder)
        loop = make_loop(start, workers, code, folder)
        loop.run(stop)
        return loop.trainer
    finally:
        if folder:
            folder.release()


def _relabel(folder: RunFolder, start: StartState) -> None:
    """The label is the one setting whose change still matters to a complete run."""
    stored, label = start.stored, start.plan.config.label
    if stored and label != stored.settings.get("label"):
        settings = stored.settings | {"label": label}
        write_metadata(folder.metadata_path, replace(stored, settings=settings))
        say(f"its label is now {label}")


def make_loop(
    start: StartState,
    workers: WorkerGroup,
    code: UserCode,
    folder: RunFolder | None,
    env: VecEnv | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> TrainingLoop:
    """Build the agent, restore it if there is a checkpoint, and set up its training loop."""
    config, launches = start.plan.config, start.stored.launches if start.stored else []
    agent = build(config, start.network, workers, code)
    progress = (start.checkpoint.progress or {}) if start.checkpoint else {}
    notes = _inexactness(start.plan, agent.compute, launches[-1], progress) if progress else []
    if start.checkpoint and progress:
        restore(agent, start.checkpoint, "the checkpoint", whole=True)
    elif start.checkpoint:
        restore(agent, start.checkpoint, config.load_path)
        fits = agent.learners[MAIN_LEARNER].optimizer.export_state()["step"]
        notes.append(
            f"the optimizer {'goes on from its stored state' if fits else 'starts afresh'}"
        )
    is_chosen = agent.compute.xla or config.kernel != "auto" or config.precision == "bfloat16"
    if start.network.trunk in CONVOLUTIONAL and not is_chosen:  # noqa: SIM102
        if why := why_not_native(config, start.network):
            notes.append(f"this run is on the slower path, without the native kernel: {why}")
    if has_threaded_operations(agent.compute):
        notes.append(_THREADED)
    plan = start.plan.changed(
        *notes,
        precision=agent.compute.precision,
        log_dir=str(folder.path) if folder else None,
    )
    trainer = Trainer(agent, plan, env, schedules, start.done, progress)
    progress.pop("ranks", None)  # frees the stored environments of all ranks
    made_by, settings = "train" if env is None else "learn", plan.config.as_dict()
    if env is None:
        agent.trained_on = extended(agent.trained_on, [settings])
    run_id = start.stored.run_id if start.stored else uuid.uuid4().hex
    metadata = RunMetadata(made_by, settings, list(plan.roles), launches, run_id)
    return TrainingLoop(trainer, metadata, folder, progress)


def _in_a_precision_that_can_run(start: StartState, workers: WorkerGroup) -> Plan:
    """A resumed run keeps its precision, unless that was for hardware that it has left."""
    config = start.plan.config
    is_on_a_cpu = config.device == "cpu" or config.kernel == "native" or not host.has_gpu_driver()
    can_keep = not (config.precision == "tf32" and is_on_a_cpu)
    if config.precision == "bfloat16" and start.stored.launches[-1]["device"] == CPU:  # type: ignore[union-attr]
        can_keep = is_on_a_cpu and host.has_bfloat16() and config.kernel != "native"
    is_kept = all(workers.world.exchange(can_keep))
    return start.plan if is_kept else start.plan.changed(precision="float32")


def _inexactness(plan: Plan, compute: Compute, before: State, progress: State) -> list[str]:
    """A warning if the resumed run may not equal an uninterrupted one, with the reasons."""
    # Launches from before the native kernel record only whether TensorFlow's used Winograd.
    former = "tensorflow with winograd" if before.get("winograd") else "tensorflow"
    before = {"kernel": former, "instructions": compute.instructions} | before
    is_threaded = has_threaded_operations(compute)
    suits_any_threads = compute.kernel == "native" and not is_threaded
    reasons = [
        f"{name} changes from {before[name]} to {value}"
        for name, value in vars(compute).items()
        if before[name] != value and not (name == "threads" and suits_any_threads)
    ]
    if is_threaded != (_THREADED in before.get("notes", ())):
        change = "one to several" if is_threaded else "several to one"
        reasons.append(f"TensorFlow's threads per operation change from {change}")
    reasons += [
        f"{package} changes from {before['versions'].get(package)} to {version}"
        for package, version in package_versions().items()
        if before["versions"].get(package) != version
        and not (package == "gymnasium" and plan.config.is_procgen)
    ]
    if compute.device != CPU:
        reasons.append("a GPU's kernels need not repeat bit for bit")
    if plan.config.regularizer and "seeds" not in progress["ranks"][0]["streams"]:
        reasons.append("regularizers now draw from a random stream of their own")
    if tuple(progress["roles"]) != plan.roles:
        reasons.append(
            f"the run had {len(progress['roles'])} rank(s) with {progress['roles'].count(LEARNER)} "
            "learner(s); its global batch and budget are kept, and its episodes restart"
        )
    elif plan.config.use_generated_assets:
        reasons.append("Procgen cannot save games with use_generated_assets, so episodes restart")
    restarts = tuple(progress["roles"]) != plan.roles or plan.config.use_generated_assets
    if restarts and any(rank.get("buffer") for rank in progress["ranks"]):
        reasons.append("the algorithm's buffer of rollouts starts empty")
    return [f"warning: this resume is not exact: {'; '.join(reasons)}"] if reasons else []
