"""`run_experiment` and `evaluate_policy`: the train and evaluate commands as functions."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from train_procgen.cli.arguments import PathLike, public, read_options, require_path
from train_procgen.compat.model import Model, load_model, model_around
from train_procgen.errors import EXIT_RESUME_ME, Interrupted, UsageError
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.report import evaluate
from train_procgen.evaluation.targets import make_target, open_targets
from train_procgen.runtime.failure import join_job
from train_procgen.runtime.ranks import Comm, Ranks
from train_procgen.runtime.stopping import StopRequest
from train_procgen.settings.algorithm import SCHEDULED
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import AgentConfig, EvaluateConfig
from train_procgen.settings.options import Options, convert
from train_procgen.settings.training import DERIVED, ComputeConfig, TrainConfig
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.build import checkpoint_of
from train_procgen.storage.outputs import check_outputs, require_empty
from train_procgen.training.launch import launch
from train_procgen.training.start import start_or_resume

_TRAIN_OPTIONS = [n for n in TrainConfig.names() if n not in DERIVED]
_EVALUATE_GROUPS = (EvaluateConfig, AgentConfig, EnvConfig, ComputeConfig)
_EVALUATE_OPTIONS = [name for group in _EVALUATE_GROUPS for name in group.names()]
_EVALUATE_DEFAULTS = (
    dict.fromkeys(EnvConfig.names()) | EvaluateConfig().as_dict() | AgentConfig().as_dict()
)


@public([*_TRAIN_OPTIONS, "total_timesteps"])
def run_experiment(*, comm: Comm | None = None, **settings: Any) -> Model:
    """Do what the train command does, and return the model. The settings are its flags.

    `network`, `regularizer`, `algorithm` and `addon` also take the functions and classes
    themselves. All ranks of `comm` (default: all ranks) call this together. A signal or
    `max_hours` saves the run, and then exits with the command's code, 75. On one rank, Ctrl-C
    raises KeyboardInterrupt instead.
    """
    if "total_timesteps" in settings:
        if "timesteps_per_proc" in settings:
            raise UsageError("total_timesteps is another name of timesteps_per_proc: give one")
        settings["timesteps_per_proc"] = settings.pop("total_timesteps")
    for name in (name for name in SCHEDULED if callable(settings.get(name))):
        raise UsageError(
            f"{name} cannot be a function here, as a run stores its settings: use "
            f"{name}_schedule='linear', or learn"
        )
    world, code = join_job(comm), read_options(settings)
    code.settings = _converted(code.settings, [TrainConfig])
    stop = StopRequest(world, since=time.time())
    try:
        trainer = launch(
            code, world, lambda folder: start_or_resume(code, world.size, folder), stop
        )
    except Interrupted:
        is_ctrl_c = stop.reason == "SIGINT" and world.size == 1
        raise KeyboardInterrupt if is_ctrl_c else SystemExit(EXIT_RESUME_ME) from None
    finally:
        stop.release()
    if trainer:
        return model_around(trainer.agent, trainer.plan.config.as_dict(), code)
    again = {
        name: settings[name] for name in (*ComputeConfig.names(), "regularizer") if name in settings
    }
    model = load_model(settings["log_dir"], comm=world.comm, **again, **_own_network(code))
    return model_around(model._agent, model._settings, code)


@public(_EVALUATE_OPTIONS, _EVALUATE_DEFAULTS)
def evaluate_policy(
    model_or_path: Model | PathLike | Sequence[PathLike],
    *,
    trajectories: bool | PathLike = False,
    comm: Comm | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Do what the evaluate command does, and return its report. The options are its flags.

    The report has the keys of `--json`, and "episodes", which has the rows of `--csv`. With
    `trajectories=True`, each row has a "trajectory": its arrays "obs", "actions", "rewards" and
    "level_seeds". Given a folder, it writes them there instead. With `comm`, its ranks call this
    together and divide the episodes.
    """
    world = Ranks.alone() if comm is None else join_job(comm)
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(model := model_or_path, Model):
        own = {"precision": model._agent.compute.precision, "addon": model._code.objects("addon")}
        given = own | _own_network(model._code) | given
    code = UserCode(given)
    given = _converted(code.settings, _EVALUATE_GROUPS) | {"addon": code.objects("addon")}
    given |= _own_network(code)
    if not isinstance(trajectories, bool | None):
        given["trajectories"] = trajectories
    config = EvaluateConfig.pick(given)
    outputs = {"json": config.json, "csv": config.csv}
    if folder := config.trajectories:
        world.from_root(lambda: require_empty("trajectories", folder))
    if isinstance(model, Model):
        if config.store:
            raise UsageError("store needs the path of a run folder, and not a model")
        world.from_root(lambda: check_outputs(outputs, {}))
        checkpoint = checkpoint_of(model._agent, model._settings)
        targets = [make_target("model", Path("the model"), checkpoint, UserCode(given), {})]
    else:
        paths = model if isinstance(model, list | tuple) else [model]
        for path in paths:
            require_path("model_or_path", path)
        targets = world.from_root(lambda: open_targets(given | {"paths": paths}, outputs))
    evaluator = Evaluator(given, world)
    report = evaluate(
        evaluator, targets, config, keep_trajectories=trajectories is True, show=False
    )
    return world.broadcast(report)


def _converted(settings: Mapping[str, Any], groups: Sequence[type[Options]]) -> dict[str, Any]:
    """Check each value as its flag would. None for an option that has no value is left out."""
    fields = {field.name: field for group in groups for field in dataclasses.fields(group)}
    return {
        name: convert(fields[name], value) if name in fields else value
        for name, value in settings.items()
        if value is not None or name not in fields or fields[name].metadata["spelt_none"]
    }


def _own_network(code: UserCode) -> dict[str, Any]:
    return dict(zip(["network"], code.objects("network"), strict=False))
