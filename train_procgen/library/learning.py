"""`learn`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from train_procgen.config.algorithm import PPOConfig
from train_procgen.config.environment import EnvConfig
from train_procgen.config.games import LEVEL_LIMIT
from train_procgen.config.kinds import Whole
from train_procgen.config.network import DEPTHS, NetworkConfig, Spaces
from train_procgen.config.plan import Plan, plan_for_roles
from train_procgen.config.seeds import random_stream
from train_procgen.config.training import CurriculumConfig, TrainConfig
from train_procgen.envs.adapters import adapt, count_of
from train_procgen.envs.games import Games
from train_procgen.envs.procgen import settings_of
from train_procgen.envs.replay import with_curriculum
from train_procgen.errors import UsageError
from train_procgen.jobs.fitting import refuse_what_cannot_fit
from train_procgen.jobs.loop import TrainingLoop
from train_procgen.jobs.opening import Opening, open_new
from train_procgen.jobs.saving import restore
from train_procgen.library.arguments import (
    Network,
    Regularizers,
    read_network,
    read_regularizers,
)
from train_procgen.library.model import Model, PathLike, model_around
from train_procgen.parallel.compute import choose_compute
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.player import Player
from train_procgen.ppo2.rollouts import Collector
from train_procgen.ppo2.trainer import Columns, Schedule, Trainer
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.record import Record


def learn(
    *,
    network: Network,
    env: Any,
    total_timesteps: int,
    eval_env: Any = None,
    seed: int | None = None,
    nsteps: int = 2048,
    ent_coef: float = 0.0,
    lr: float | Schedule = 3e-4,
    vf_coef: float = 0.5,
    max_grad_norm: float | None = 0.5,
    gamma: float = 0.99,
    lam: float = 0.95,
    log_interval: int = 10,
    nminibatches: int = 4,
    noptepochs: int = 4,
    cliprange: float | Schedule = 0.2,
    save_interval: int = 0,
    load_path: PathLike | None = None,
    update_fn: Callable[[int], Any] | None = None,
    init_fn: Callable[[], Any] | None = None,
    mpi_rank_weight: float = 1,
    comm: Comm | None = None,
    log_dir: PathLike | None = None,
    clip_vf: bool = True,
    reward_gamma: float = PPOConfig.reward_gamma,
    dropout: float = 0.0,
    dropout_masks: str = "rollout",
    precision: str = "auto",
    device: str = "auto",
    microbatch_size: int | None = None,
    xla: bool = False,
    depths: Sequence[int] = DEPTHS,
    width: int = 1,
    lstm: int = 0,
    frame_stack: int = 1,
    normalize_obs: bool = False,
    curriculum: str = "uniform",
    plr_temperature: float = CurriculumConfig.plr_temperature,
    plr_staleness: float = CurriculumConfig.plr_staleness,
    lr_schedule: str = "constant",
    cliprange_schedule: str = "constant",
    target_kl: float | None = None,
    optimizer: str = "adam",
    policy_loss: str = "clipped",
    standardize_advantages: bool = True,
    regularizer: Regularizers = None,
    regularizer_coef: float | Sequence[float] | None = None,
    wandb_project: str | None = None,
) -> Model:
    """Train as baselines' `ppo2.learn` does, with its defaults, which are not the command line's.

    `env` is a bare ProcgenEnv, ProcgenGym3Env or Gymnasium vector environment. `total_timesteps` is
    per rank. `lr` and `cliprange` may be functions of the fraction of the run that is left. All
    ranks of `comm` (default: all ranks) call this together. Nothing is written without `log_dir`.
    """
    arguments = dict(locals())
    team = Team(join_job(comm), mpi_rank_weight)
    arguments["network"], make_trunk = read_network(network)
    arguments["regularizer"], own_terms = read_regularizers(regularizer)
    game = settings_of(env)
    plan = _plan(arguments, game, count_of(env), team)
    games = with_curriculum(_games(env, "games", plan, team), plan.config, team)
    opening = _open(plan, games.spaces, team)
    plan, spec = opening.plan, opening.network
    refuse_what_cannot_fit(plan.config, team, spec)
    folder = RunFolder(Path(plan.config.log_dir)) if plan.config.log_dir else None
    folder = folder if team.world.is_root else None

    with ExitStack() as cleanup:
        team.world.from_root(lambda: _claim(folder, cleanup, plan.config))
        compute = choose_compute(plan.config, team, images=spec.spaces.shows_images)
        plan = plan.changed(precision=compute.precision)
        agent = Agent(spec, plan.config, compute, team, plan.config.seed, make_trunk, own_terms)
        if opening.checkpoint:
            restore(agent, opening.checkpoint, load_path)
        rates = {"lr": lr, "cliprange": cliprange}
        schedules = {name: _checked(name, rate) for name, rate in rates.items() if callable(rate)}
        trainer = Trainer(agent, games, plan, schedules)
        unknown = [] if game else EnvConfig.names()
        settings = {k: v for k, v in plan.config.as_dict().items() if k not in unknown}
        loop = TrainingLoop(trainer, Record("learn", settings, list(team.roles)), folder)
        loop.log_interval, loop.after_update = int(log_interval), update_fn
        if eval_env is not None:
            loop.more_columns = _evaluator(trainer, _games(eval_env, "eval_games", plan, team))
        if init_fn:
            init_fn()
        loop.run()
    return model_around(agent, settings)


def _plan(arguments: dict[str, Any], game: dict[str, Any], num_envs: int, team: Team) -> Plan:
    settings = {name: arguments[name] for name in TrainConfig.names() if name in arguments}
    if not team.is_learner:
        settings["curriculum"] = "uniform"  # a test worker's levels are unlimited
    scheduled = [name for name in ("lr", "cliprange") if callable(settings[name])]
    settings |= {name: settings[name](1.0) for name in scheduled}
    settings |= game | {"num_envs": num_envs, "timesteps_per_proc": arguments["total_timesteps"]}
    try:
        Whole().convert(arguments["log_interval"])
    except ValueError as allowed:
        raise UsageError(f"log_interval {arguments['log_interval']}: {allowed}") from None
    plan = plan_for_roles(settings, team.roles)
    config = plan.config
    # Ranks that disagree on these would wait for each other for ever.
    rhythm = (plan.updates, config.nminibatches, config.noptepochs, arguments["log_interval"])
    everyone = team.world.exchange((rhythm, config.seed))
    if len(rhythms := {rhythm for rhythm, _ in everyone}) > 1:
        raise UsageError(
            "all ranks must have the same updates, nminibatches, noptepochs and log_interval, "
            f"not {sorted(rhythms)}"
        )
    among_learners = (config.target_kl, config.curriculum, config.regularizer, config.normalize_obs)
    if len(kinds := set(team.world.exchange(team.is_learner and among_learners)) - {False}) > 1:
        raise UsageError(
            "all learners must have the same target_kl, curriculum, regularizer and normalize_obs, "
            f"not {kinds}"
        )
    seed = everyone[team.world.root][1] if arguments["seed"] is None else config.seed
    notes = [f"{name} follows a schedule; its first value is recorded" for name in scheduled]
    return plan.changed(*notes, seed=seed)


def _games(env: Any, purpose: str, plan: Plan, team: Team) -> Games:
    return adapt(
        env, int(random_stream(plan.config.seed, purpose, *team.seat).integers(LEVEL_LIMIT))
    )


def _open(plan: Plan, spaces: Spaces, team: Team) -> Opening:
    """The root chooses the network, or reads it. Each rank keeps its other settings."""
    config, shaping = plan.config, NetworkConfig.names()
    chosen = [name for name in shaping if getattr(config, name) != getattr(NetworkConfig, name)]
    opening = team.world.from_root(lambda: open_new(plan, ["network", *chosen], spaces))
    shared = {name: getattr(opening.plan.config, name) for name in shaping}
    return replace(opening, plan=plan.changed(**shared))


def _claim(folder: RunFolder | None, cleanup: ExitStack, config: TrainConfig) -> None:
    if folder:
        folder.refuse_to_overwrite()
        folder.lock()
        cleanup.callback(folder.release)
        return
    for name in ("save_interval", "wandb_project"):
        if value := getattr(config, name):
            raise UsageError(f"{name} {value} needs log_dir, the folder to write in")


def _checked(name: str, schedule: Schedule) -> Schedule:
    return lambda left: float(getattr(PPOConfig.pick({name: schedule(left)}), name))


def _evaluator(trainer: Trainer, games: Games) -> Callable[[], Columns]:
    """One rollout per update, without dropout, and with the training's stream left untouched."""
    agent, config = trainer.agent, trainer.plan.config
    collector = Collector(games, config, frame_stack=config.frame_stack)
    rng = random_stream(config.seed, "eval_env", *agent.team.seat)
    player = Player(agent, collector, training=False, rng=rng)

    def evaluate() -> Columns:
        player.play()
        return {f"eval_{name}": value for name, value in collector.episodes.recent_means().items()}

    return evaluate
