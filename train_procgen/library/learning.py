"""`learn`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from train_procgen.config.kinds import Whole
from train_procgen.config.plan import Plan, plan_for_roles
from train_procgen.config.seeds import random_stream
from train_procgen.config.training import EnvConfig, PPOConfig
from train_procgen.envs.games import adapt, spaces_of
from train_procgen.envs.procgen import settings_of
from train_procgen.errors import UsageError
from train_procgen.jobs.fitting import refuse_what_cannot_fit
from train_procgen.jobs.loop import Columns, TrainingLoop
from train_procgen.library.model import (
    Model,
    PathLike,
    describe_network,
    model_around,
    read_on_root,
    restore,
)
from train_procgen.networks.custom import NetworkFunction
from train_procgen.networks.spec import IMPALA
from train_procgen.parallel.compute import choose_compute
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm
from train_procgen.parallel.team import Team
from train_procgen.ppo2.agent import Agent
from train_procgen.ppo2.rollouts import Collector
from train_procgen.ppo2.trainer import Schedule, Trainer
from train_procgen.runs.folder import RunFolder
from train_procgen.runs.record import Record


def learn(
    *,
    network: str | NetworkFunction,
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
) -> Model:
    """Train as baselines' `ppo2.learn` does, with its defaults, which are not the command line's.

    `env` is a bare ProcgenEnv or ProcgenGym3Env, and `total_timesteps` is per rank. `lr` and
    `cliprange` may be functions of the fraction of the run that is left. All ranks of `comm`
    (default: all ranks) call this together. Nothing is written without `log_dir`.
    """
    arguments = dict(locals())
    team, games = Team(join_job(comm), mpi_rank_weight), adapt(env)
    spec, make_trunk = describe_network(network, *spaces_of(env))
    game = settings_of(env)
    plan = _plan(arguments, game, len(games.frames), team)
    refuse_what_cannot_fit(plan.config, team, spec.frame_shape)
    start = read_on_root(team.world, load_path) if load_path is not None else None
    if start and start.network.trunk == spec.trunk == IMPALA:
        spec = replace(spec, depths=start.network.depths, latent=start.network.latent)
    folder = RunFolder(Path(plan.config.log_dir)) if plan.config.log_dir else None
    folder = folder if team.world.is_root else None

    with ExitStack() as cleanup:
        team.world.from_root(lambda: _claim(folder, cleanup, save_interval))
        compute = choose_compute(plan.config, team)
        plan = plan.changed(precision=compute.precision)
        agent = Agent(spec, plan.config, compute, team, plan.config.seed, make_trunk)
        if start:
            restore(agent, start, str(load_path))
        collector = Collector(games, plan.config, agent.stopwatch)
        trainer = Trainer(
            agent, collector, plan, _checked("lr", lr), _checked("cliprange", cliprange)
        )
        unknown = [] if game else EnvConfig.names()
        settings = {k: v for k, v in plan.config.as_dict().items() if k not in unknown}
        loop = TrainingLoop(trainer, Record("learn", settings, list(team.roles)), folder)
        loop.log_interval, loop.after_update = int(log_interval), update_fn
        if eval_env is not None:
            loop.more_columns = _evaluator(trainer, Collector(adapt(eval_env), plan.config))
        if init_fn:
            init_fn()
        loop.run()
    return model_around(agent, settings)


def _plan(arguments: dict[str, Any], game: dict[str, Any], num_envs: int, team: Team) -> Plan:
    own = ("seed", "save_interval", "load_path", "log_dir", "precision", "device", "xla")
    settings = {name: arguments[name] for name in (*PPOConfig.names(), *own, "microbatch_size")}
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
    seed = everyone[team.world.root][1] if arguments["seed"] is None else config.seed
    notes = [f"{name} follows a schedule; its first value is recorded" for name in scheduled]
    return plan.changed(*notes, seed=seed)


def _claim(folder: RunFolder | None, cleanup: ExitStack, save_interval: int) -> None:
    if folder:
        folder.refuse_to_overwrite()
        folder.lock()
        cleanup.callback(folder.release)
    elif save_interval:
        raise UsageError(f"save_interval {save_interval} needs log_dir, the folder to save in")


def _checked(name: str, value: float | Schedule) -> Schedule | None:
    if not callable(value):
        return None
    return lambda left: float(getattr(PPOConfig.pick({name: value(left)}), name))


def _evaluator(trainer: Trainer, collector: Collector) -> Callable[[], Columns]:
    """One rollout per update, without dropout, and with the training's stream left untouched."""
    agent = trainer.agent
    rng = random_stream(trainer.plan.config.seed, "eval_env", *agent.team.seat)

    def evaluate() -> Columns:
        collector.collect(
            lambda frames, _: agent.act(frames, training=False, rng=rng),
            lambda frames, _: agent.value(frames, training=False),
        )
        return {f"eval_{name}": value for name, value in collector.episodes.recent_means().items()}

    return evaluate
