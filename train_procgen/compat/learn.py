"""`learn`, which trains on an environment that the caller has made."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from train_procgen.arrays import Metrics
from train_procgen.cli.arguments import public, read_options
from train_procgen.compat.model import Model, model_around, settings_after_loading
from train_procgen.core.runner import Runner, Sampler
from train_procgen.envs.factory import adapt, describe_origin
from train_procgen.envs.procgen import settings_of
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.methods.agent import Agent
from train_procgen.methods.assembly import with_method, wrappers_of
from train_procgen.networks.keras_module import TrunkFunction
from train_procgen.runtime.failure import join_job
from train_procgen.runtime.ranks import Comm
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.algorithm import SCHEDULED, LossConfig, MethodConfig, UpdateConfig
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.kinds import Whole
from train_procgen.settings.level_history import extended
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.plan import Plan, plan_for_roles
from train_procgen.settings.training import ComputeConfig, CurriculumConfig, TrainConfig
from train_procgen.settings.user_code import UserCode, name_of, takes_arguments
from train_procgen.storage.build import build, restore
from train_procgen.storage.folder import RunFolder
from train_procgen.training.launch import make_loop
from train_procgen.training.memory_check import check_hosts
from train_procgen.training.start import StartState, start_new
from train_procgen.training.trainer import Schedule

_GROUPS = (MethodConfig, UpdateConfig, LossConfig, NetworkConfig, CurriculumConfig, ComputeConfig)
_OPTIONS = [
    *(name for group in _GROUPS for name in group.names()),
    *("seed", "label", "load_path", "log_dir", "save_interval", "wandb_project"),
]
# baselines' defaults, where they differ from the train command's.
_DEFAULTS = {
    **{"nsteps": 2048, "nminibatches": 4, "noptepochs": 4, "lr": 3e-4},
    **{"gamma": 0.99, "ent_coef": 0.0, "save_interval": 0},
}


@public(_OPTIONS, _DEFAULTS, {"timesteps_per_proc": "total_timesteps"})
def learn(
    *,
    network: str | TrunkFunction,
    env: Any,
    total_timesteps: int,
    eval_env: Any = None,
    log_interval: int = 10,
    update_fn: Callable[[int], Any] | None = None,
    init_fn: Callable[[], Any] | None = None,
    mpi_rank_weight: float = 1,
    comm: Comm | None = None,
    **options: Any,
) -> Model:
    """Train as baselines' `ppo2.learn` does, with its defaults, which are not the command line's.

    `env` is a bare ProcgenEnv, ProcgenGym3Env or Gymnasium vector environment. `total_timesteps` is
    per rank. The options mean what the train command's flags do, and `lr`, `cliprange` and
    `ent_coef` may also be functions of the fraction of the run that is left. All ranks of `comm`
    (default: all ranks) call this together.

    Nothing is written without `log_dir`. With `total_timesteps=0`, it only returns the model,
    which is baselines' way to open a `load_path`.
    """
    functions = {"init_fn": (init_fn, 0), "update_fn": (update_fn, 1)}
    functions |= {name: (options[name], 1) for name in SCHEDULED if callable(options.get(name))}
    for name, (function, count) in functions.items():
        if function is not None and not takes_arguments(function, count):
            raise UsageError(f"{name} must be a function of {count} argument(s), not {function!r}")
    workers = WorkerGroup(join_job(comm), mpi_rank_weight)
    schedules = {n: _checked(n, options[n]) for n in SCHEDULED if callable(options.get(n))}
    first_values = {name: schedule(1.0) for name, schedule in schedules.items()}
    code = read_options(options | first_values | {"network": network})
    game = settings_of(env)
    num_envs = int(env.num_envs) if hasattr(env, "num_envs") else adapt(env).num_envs
    settings = _DEFAULTS | with_method(code.settings, code) | game
    settings |= {"num_envs": num_envs, "timesteps_per_proc": total_timesteps}
    origin = describe_origin(env) | {name: name_of(options[name]) for name in schedules}
    settings["origin"] = {k: v for k, v in origin.items() if k != "env" or not game} or None
    if only_loads := total_timesteps == 0:  # no batch is ever made, so any will do
        settings |= {"timesteps_per_proc": num_envs, "nsteps": 1, "nminibatches": 1}
    plan = _plan(settings, log_interval, workers).changed(
        *(f"{name} follows a schedule; its first value is recorded" for name in schedules)
    )
    vec_env = _adapt(env, "games", plan, workers)
    start = _start(plan, code, vec_env, workers)
    if only_loads:
        return _untrained(start, code, workers)
    second_env = None if eval_env is None else _adapt(eval_env, "eval_games", plan, workers)
    if second_env and second_env.spaces != vec_env.spaces:
        raise UsageError(
            f"eval_env has {second_env.spaces}, and env has {vec_env.spaces}: they must be the same"
        )
    check_hosts(start.plan.config, workers, start.network, code)
    log_dir = plan.config.log_dir
    folder = RunFolder(Path(log_dir)) if log_dir and workers.world.is_root else None

    with ExitStack() as cleanup:
        workers.world.from_root(lambda: _claim(folder, cleanup, plan.config))
        loop = make_loop(start, workers, code, folder, vec_env, schedules)
        _record_levels(loop.trainer.agent, loop.metadata.settings, game)
        loop.log_interval, loop.after_update = int(log_interval), update_fn
        if second_env:
            loop.more_metrics = _evaluating(loop.trainer.agent, second_env)
        if init_fn:
            init_fn()
        loop.run()
    return model_around(loop.trainer.agent, loop.metadata.settings, code)


def _untrained(start: StartState, code: UserCode, workers: WorkerGroup) -> Model:
    config = start.plan.config
    agent = build(config, start.network, workers, code)
    if start.checkpoint:
        restore(agent, start.checkpoint, config.load_path)
    return model_around(agent, settings_after_loading(agent, start.checkpoint), code)


def _record_levels(agent: Agent, settings: dict[str, Any], game: dict[str, Any]) -> None:
    """Add every learner's levels to the history. The settings keep a game only if all share it."""
    everyone = agent.workers.world.exchange(game if agent.workers.is_learner else None)
    games = [each for each in everyone if each is not None]
    agent.trained_on = extended(agent.trained_on, games)
    if not games[0] or any(each != games[0] for each in games):
        for name in EnvConfig.names():
            del settings[name]
    else:
        settings |= games[0]  # a test worker's model was trained on the learners' levels too


def _plan(settings: dict[str, Any], log_interval: int, workers: WorkerGroup) -> Plan:
    """Plan this rank's part, and refuse settings on which the ranks would wait for ever."""
    try:
        Whole().convert(log_interval)
    except ValueError as allowed:
        raise UsageError(f"log_interval {log_interval}: {allowed}") from None
    if not workers.is_learner:
        settings["curriculum"] = "uniform"  # a test worker's levels are unlimited
    plan = plan_for_roles(settings, workers.roles)
    config, world = plan.config, workers.world
    counts = (plan.updates, config.nminibatches, config.noptepochs, log_interval)
    if len(found := set(world.exchange(counts))) > 1:
        raise UsageError(
            "all ranks must have the same updates, nminibatches, noptepochs and log_interval, "
            f"not {sorted(found)}"
        )
    parts = (config.algorithm, config.addon, str(config.part_options))
    if len(named := set(world.exchange(parts))) > 1:
        raise UsageError(f"all ranks must have the same algorithm, addon and options, not {named}")
    methods = (config.target_kl, config.curriculum, config.regularizer, config.normalize_obs)
    if len(kinds := set(world.exchange(workers.is_learner and methods)) - {False}) > 1:
        raise UsageError(
            "all learners must have the same target_kl, curriculum, regularizer and normalize_obs, "
            f"not {kinds}"
        )
    drawn_seed = world.broadcast(config.seed)
    return plan.changed(seed=drawn_seed) if settings.get("seed") is None else plan


def _adapt(env: Any, purpose: str, plan: Plan, workers: WorkerGroup) -> VecEnv:
    seed = int(workers.random_stream(plan.config.seed, purpose).integers(LEVEL_LIMIT))
    return adapt(env, seed, "env" if purpose == "games" else "eval_env")


def _start(plan: Plan, code: UserCode, env: VecEnv, workers: WorkerGroup) -> StartState:
    """Rank 0 chooses the network, or reads it from `load_path`. Other settings stay per rank."""
    config, shaping = plan.config, NetworkConfig.names()
    chosen = [name for name in shaping if getattr(config, name) != getattr(NetworkConfig, name)]
    start = workers.world.from_root(
        lambda: start_new(plan, code, ["network", "env_name", *chosen], env)
    )
    shared = {name: getattr(start.plan.config, name) for name in (*shaping, "origin")}
    return replace(start, plan=plan.changed(**shared))


def _claim(folder: RunFolder | None, cleanup: ExitStack, config: TrainConfig) -> None:
    if folder:
        folder.refuse_to_overwrite(advice="")
        folder.lock()
        cleanup.callback(folder.release)
        return
    for name in ("save_interval", "wandb_project"):
        if value := getattr(config, name):
            raise UsageError(f"{name} {value} needs log_dir, the folder to write in")


def _checked(name: str, schedule: Schedule) -> Schedule:
    return lambda left: float(getattr(TrainConfig.pick({name: schedule(left)}), name))


def _evaluating(agent: Agent, env: VecEnv) -> Callable[[], Metrics]:
    """Play one rollout per update, without dropout, and from a random stream of its own."""
    stream = partial(agent.workers.random_stream, agent.config.seed)
    wrappers = wrappers_of(agent.addons, lambda name: stream(f"eval_{name}"), evaluating=True)
    sampler = Sampler(agent, stream("eval_env"), returns_obs=False)
    runner = Runner(env, sampler, agent.config.nsteps, wrappers=wrappers)

    def evaluate() -> Metrics:
        runner.run()
        return {f"eval_{name}": value for name, value in runner.monitor.recent_means().items()}

    return evaluate
