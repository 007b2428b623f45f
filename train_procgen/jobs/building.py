"""Builds the parts of a run from its plan, and restores them from a checkpoint if there is one."""

from dataclasses import replace

from train_procgen.arrays import State
from train_procgen.config.games import LEVEL_LIMIT
from train_procgen.config.importing import import_functions, import_network
from train_procgen.config.plan import LEARNER, Plan
from train_procgen.config.seeds import random_stream
from train_procgen.envs.making import open_games
from train_procgen.envs.replay import with_curriculum
from train_procgen.jobs.loop import TrainingLoop
from train_procgen.jobs.opening import Opening
from train_procgen.jobs.saving import restore
from train_procgen.parallel.compute import CPU, Compute, choose_compute
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.trainer import Trainer
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.record import Record, package_versions


def build_loop(
    opening: Opening, team: Team, folder: RunFolder | None, *, keep_precision: bool
) -> TrainingLoop:
    """Collective. Starting and resuming are the same path, but for the last restore."""
    config, checkpoint = opening.plan.config, opening.checkpoint
    launches = opening.stored.launches if opening.stored else []
    had_bfloat16_cpu = launches and launches[-1]["device"] == CPU and config.precision == "bfloat16"
    if keep_precision and had_bfloat16_cpu:
        config = replace(config, precision="auto")  # which keeps it if this CPU has it
    compute = choose_compute(config, team, images=opening.network.spaces.shows_images)
    progress = (checkpoint.progress or {}) if checkpoint else {}
    plan = opening.plan.changed(
        *(_departures(opening.plan, compute, launches[-1], progress) if progress else ()),
        precision=compute.precision,
        log_dir=str(folder.path) if folder else None,
    )

    make_trunk = import_network(config.network)
    terms = import_functions("regularizer", config.regularizer)
    agent = Agent(opening.network, plan.config, compute, team, config.seed, make_trunk, terms)
    if checkpoint:
        restore(agent, checkpoint, "the checkpoint")
    env = config if team.is_learner else config.on_levels(0, 0)
    seed = random_stream(config.seed, "games", *team.seat, opening.done).integers(LEVEL_LIMIT)
    games = open_games(env, config.num_envs, int(seed), threads=compute.threads)
    trainer = Trainer(
        agent, with_curriculum(games, config, team, opening.done), plan, done=opening.done
    )
    if progress:
        trainer.restore_state(_own_state(progress, team, config.seed, opening.done))
        del progress["ranks"]  # every rank's games, which the checkpoint would keep in memory
    record = Record("train", plan.config.as_dict(), list(plan.roles), launches)
    return TrainingLoop(trainer, record, folder, progress)


def _own_state(progress: State, team: Team, seed: int | None, update: int) -> State:
    """This rank's saved state or, on other ranks than before, a predecessor's statistics."""
    if tuple(progress["roles"]) == team.roles:
        return dict(progress["ranks"][team.world.rank])
    role = team.role if team.role in progress["roles"] else LEARNER
    seats = zip(progress["roles"], progress["ranks"], strict=True)
    predecessors = [state for its_role, state in seats if its_role == role]
    state: State = predecessors[team.peers.rank % len(predecessors)]
    episodes = state["episodes"] if role == team.role else {"recent": []}
    rng = random_stream(seed, "agent", *team.seat, update)
    return state | {"games": None, "episodes": episodes, "rng": rng.bit_generator.state}


def _departures(plan: Plan, compute: Compute, before: State, progress: State) -> list[str]:
    """The reasons why the continued run may not equal an uninterrupted one."""
    reasons = [
        f"{name} changes from {before[name]} to {getattr(compute, name)}"
        for name in ("precision", "device", "threads", "microbatch_size", "xla", "winograd")
        if before[name] != getattr(compute, name)
    ]
    reasons += [
        f"{package} changes from {before['versions'].get(package)} to {version}"
        for package, version in package_versions().items()
        if before["versions"].get(package) != version
        and not (package == "gymnasium" and plan.config.is_procgen)
    ]
    if compute.device != CPU:
        reasons.append("a GPU's kernels need not repeat bit for bit")
    if tuple(progress["roles"]) != plan.roles:
        reasons.append(
            f"the run had {len(progress['roles'])} rank(s) with {progress['roles'].count(LEARNER)} "
            "learner(s); its global batch and budget are kept, and its episodes restart"
        )
    elif plan.config.use_generated_assets:
        reasons.append("Procgen cannot save games with use_generated_assets, so episodes restart")
    return [f"warning: this resume is not exact: {'; '.join(reasons)}"] if reasons else []
