"""baselines' `learn`, which trains on the caller's environment, and the original's `train_fn`."""

from collections.abc import Callable
from typing import Any

from train_procgen.cli.arguments import PathLike, public
from train_procgen.cli.updates import showing_updates
from train_procgen.compat.model import Model, model_of
from train_procgen.core.schedules import Schedule
from train_procgen.envs.factory import adapt, describe_origin
from train_procgen.envs.procgen import settings_of
from train_procgen.errors import UsageError
from train_procgen.networks.keras_module import TrunkFunction
from train_procgen.runtime.failure import join_job
from train_procgen.runtime.ranks import Comm
from train_procgen.runtime.workers import WorkerGroup
from train_procgen.settings.games import LEVEL_LIMIT
from train_procgen.settings.kinds import Whole
from train_procgen.settings.network import NetworkConfig
from train_procgen.settings.options import convert, option
from train_procgen.settings.resolve import draw_seed
from train_procgen.settings.training import (
    FLAGS,
    SCHEDULED,
    ComputeConfig,
    CurriculumConfig,
    LossConfig,
    MethodConfig,
    UpdateConfig,
)
from train_procgen.settings.user_code import name_of, takes_arguments
from train_procgen.training.launch import Script, launch
from train_procgen.training.loop import Hooks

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
_LOG_INTERVAL = option(10, Whole(), "updates between the rows of the log")
_LOG_INTERVAL.name = "log_interval"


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
    schedules = {name: _checked(name, options[name]) for name in SCHEDULED if name in functions}
    group = WorkerGroup(join_job(comm), mpi_rank_weight)
    group.world.from_root(lambda: _require_log_dir(options))
    drawn, seed = group.world.broadcast(draw_seed()), convert(FLAGS["seed"], options.get("seed"))
    seed = drawn if seed is None else seed
    seeds = (
        int(group.random_stream(seed, n).integers(LEVEL_LIMIT)) for n in ("games", "eval_games")
    )
    main = adapt(env, next(seeds), "env")
    second = None if eval_env is None else adapt(eval_env, next(seeds), "eval_env")
    if second and second.spaces != main.spaces:
        raise UsageError(
            f"eval_env has {second.spaces}, and env has {main.spaces}: they must be the same"
        )
    # A test worker's model is trained on the learners' levels too, so it takes their settings.
    own = settings_of(env) if group.is_learner else None
    games = [game for game in group.world.exchange(own) if game is not None]
    game = games[0] if own is None else own

    origin = describe_origin(env) | {name: name_of(options[name]) for name in schedules}
    settings = options | game | {name: schedule(1.0) for name, schedule in schedules.items()}
    settings |= {"network": network, "seed": seed, "num_envs": main.num_envs}
    settings["origin"] = {name: v for name, v in origin.items() if name != "env" or not game}
    settings["timesteps_per_proc"], trains = total_timesteps, total_timesteps != 0
    if not trains:  # no batch is ever made, so any will do
        settings |= {"timesteps_per_proc": main.num_envs, "nsteps": 1, "nminibatches": 1}
    hooks = Hooks(convert(_LOG_INTERVAL, log_interval), second, init_fn, update_fn)
    script = Script(main, games, _DEFAULTS, schedules, trains)
    run = launch([settings], group, showing_updates, script=script, hooks=hooks)
    return model_of(run, has_trained=trains)


@public()
def train_fn(
    env_name: str,
    num_envs: int,
    distribution_mode: str,
    num_levels: int,
    start_level: int,
    timesteps_per_proc: int,
    is_test_worker: bool = False,
    log_dir: PathLike | None = None,
    comm: Comm | None = None,
) -> Model:
    """Train with the command line's constants, on every rank of `comm` (default: all ranks).

    The first learner's arguments hold for all. Without `log_dir`, a new folder under logs/ is used.
    """
    group = WorkerGroup(join_job(comm), 0.0 if is_test_worker else 1.0)
    settings = {
        "env_name": env_name,
        "num_envs": num_envs,
        "distribution_mode": distribution_mode,
        "num_levels": num_levels,
        "start_level": start_level,
        "timesteps_per_proc": timesteps_per_proc,
        "log_dir": log_dir,
    }
    return model_of(launch([group.world.broadcast(settings)], group, showing_updates))


def _require_log_dir(options: dict[str, Any]) -> None:
    for name in ("save_interval", "wandb_project"):
        if convert(FLAGS[name], options.get(name)) and not options.get("log_dir"):
            raise UsageError(f"{name} {options[name]} needs log_dir, the folder to write in")


def _checked(name: str, schedule: Schedule) -> Schedule:
    return lambda left: float(convert(FLAGS[name], schedule(left)))
