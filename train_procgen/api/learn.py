"""`learn`, which trains on an environment that the caller has made."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from train_procgen.api.arguments import listing_options, read_options
from train_procgen.api.model import Model, model_around
from train_procgen.arrays import Metrics
from train_procgen.config.algorithm import LossConfig, UpdateConfig
from train_procgen.config.environment import EnvConfig
from train_procgen.config.games import LEVEL_LIMIT
from train_procgen.config.kinds import Whole
from train_procgen.config.network import NetworkConfig, Spaces
from train_procgen.config.plan import Plan, plan_for_roles
from train_procgen.config.training import ComputeConfig, CurriculumConfig, TrainConfig
from train_procgen.config.user_code import UserCode
from train_procgen.core.agent import Agent
from train_procgen.core.runner import Runner, Sampler
from train_procgen.envs.factory import adapt
from train_procgen.envs.procgen import settings_of
from train_procgen.envs.vec_env import VecEnv
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import TrunkFunction
from train_procgen.parallel.failure import join_job
from train_procgen.parallel.ranks import Comm
from train_procgen.parallel.workers import WorkerGroup
from train_procgen.runs.folder import RunFolder
from train_procgen.training.launch import make_loop
from train_procgen.training.memory_check import check_hosts
from train_procgen.training.start import StartState, start_new
from train_procgen.training.trainer import SCHEDULED, Schedule

_GROUPS = (UpdateConfig, LossConfig, NetworkConfig, CurriculumConfig, ComputeConfig)
_OPTIONS = [
    *(name for group in _GROUPS for name in group.names()),
    *("seed", "load_path", "log_dir", "save_interval", "wandb_project"),
]
# baselines' defaults, where they differ from the train command's.
_DEFAULTS = {
    **{"nsteps": 2048, "nminibatches": 4, "noptepochs": 4, "lr": 3e-4},
    **{"gamma": 0.99, "ent_coef": 0.0, "save_interval": 0},
}


@listing_options(_OPTIONS, _DEFAULTS)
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
    per rank. The options mean what the train command's flags do, and `lr` and `cliprange` may also
    be functions of the fraction of the run that is left. All ranks of `comm` (default: all ranks)
    call this together. Nothing is written without `log_dir`.
    """
    workers = WorkerGroup(join_job(comm), mpi_rank_weight)
    schedules = {n: _checked(n, options[n]) for n in SCHEDULED if callable(options.get(n))}
    first_values = {name: schedule(1.0) for name, schedule in schedules.items()}
    code = read_options(_DEFAULTS | options | first_values | {"network": network}, _OPTIONS)
    game = settings_of(env)
    num_envs = int(env.num_envs) if hasattr(env, "num_envs") else adapt(env).num_envs
    settings = code.settings | game | {"num_envs": num_envs, "timesteps_per_proc": total_timesteps}
    plan = _plan(settings, log_interval, workers).changed(
        *(f"{name} follows a schedule; its first value is recorded" for name in schedules)
    )
    vec_env = _adapt(env, "games", plan, workers)
    start = _start(plan, code, vec_env.spaces, workers)
    check_hosts(start.plan.config, workers, start.network)
    log_dir = plan.config.log_dir
    folder = RunFolder(Path(log_dir)) if log_dir and workers.world.is_root else None

    with ExitStack() as cleanup:
        workers.world.from_root(lambda: _claim(folder, cleanup, plan.config))
        loop = make_loop(start, workers, code, folder, vec_env, schedules)
        for unknown in [] if game else EnvConfig.names():
            del loop.metadata.settings[unknown]
        loop.log_interval, loop.after_update = int(log_interval), update_fn
        if eval_env is not None:
            second_env = _adapt(eval_env, "eval_games", plan, workers)
            loop.more_metrics = _evaluating(loop.trainer.agent, second_env)
        if init_fn:
            init_fn()
        loop.run()
    return model_around(loop.trainer.agent, loop.metadata.settings)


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
    methods = (config.target_kl, config.curriculum, config.regularizer, config.normalize_obs)
    if len(kinds := set(world.exchange(workers.is_learner and methods)) - {False}) > 1:
        raise UsageError(
            "all learners must have the same target_kl, curriculum, regularizer and normalize_obs, "
            f"not {kinds}"
        )
    drawn_seed = world.broadcast(config.seed)
    return plan.changed(seed=drawn_seed) if settings.get("seed") is None else plan


def _adapt(env: Any, purpose: str, plan: Plan, workers: WorkerGroup) -> VecEnv:
    return adapt(env, int(workers.random_stream(plan.config.seed, purpose).integers(LEVEL_LIMIT)))


def _start(plan: Plan, code: UserCode, spaces: Spaces, workers: WorkerGroup) -> StartState:
    """Rank 0 chooses the network, or reads it from `load_path`. Other settings stay per rank."""
    config, shaping = plan.config, NetworkConfig.names()
    chosen = [name for name in shaping if getattr(config, name) != getattr(NetworkConfig, name)]
    start = workers.world.from_root(lambda: start_new(plan, code, ["network", *chosen], spaces))
    shared = {name: getattr(start.plan.config, name) for name in shaping}
    return replace(start, plan=plan.changed(**shared))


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
    return lambda left: float(getattr(TrainConfig.pick({name: schedule(left)}), name))


def _evaluating(agent: Agent, env: VecEnv) -> Callable[[], Metrics]:
    """Play one rollout per update, without dropout, and from a random stream of its own."""
    rng = agent.workers.random_stream(agent.config.seed, "eval_env")
    runner = Runner(env, Sampler(agent, rng), agent.config.nsteps)

    def evaluate() -> Metrics:
        runner.run()
        return {f"eval_{name}": value for name, value in runner.monitor.recent_means().items()}

    return evaluate
