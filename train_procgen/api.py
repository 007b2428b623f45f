"""The commands as functions: `run_experiment`, `evaluate_policy`, `collect_dataset`, `read_logs`.

`probe_loss` evaluates a method's loss without a run.
"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from train_procgen.analysis.options import ReadingConfig
from train_procgen.arrays import Batch
from train_procgen.cli.arguments import PathLike, public, require_path
from train_procgen.cli.screen import progress_bar
from train_procgen.cli.updates import showing_updates
from train_procgen.compat.model import Model, model_of
from train_procgen.errors import EXIT_RESUME_ME, Interrupted, UsageError
from train_procgen.evaluation.collecting import collect
from train_procgen.evaluation.evaluator import Evaluator
from train_procgen.evaluation.report import evaluate
from train_procgen.evaluation.targets import Source
from train_procgen.runtime.failure import join_job
from train_procgen.runtime.ranks import Comm, Ranks
from train_procgen.runtime.stopping import StopRequest
from train_procgen.settings.environment import EnvConfig
from train_procgen.settings.evaluation import AgentConfig, CollectConfig, EvaluateConfig
from train_procgen.settings.options import convert
from train_procgen.settings.training import FLAGS, SCHEDULED, ComputeConfig
from train_procgen.settings.user_code import takes_arguments
from train_procgen.storage.settings_file import layers_of
from train_procgen.training.launch import launch
from train_procgen.training.loop import Callback, Hooks
from train_procgen.training.probe import LossProbe, probe

if TYPE_CHECKING:
    from pandas import DataFrame

_PLAYING_OPTIONS = [*AgentConfig.names(), *EnvConfig.names(), *ComputeConfig.names()]
_PLAYING_DEFAULTS = dict.fromkeys(EnvConfig.names()) | AgentConfig().as_dict()


@public([*FLAGS, "total_timesteps", "config"])
def run_experiment(
    *, callback: Callback | None = None, comm: Comm | None = None, **settings: Any
) -> Model:
    """Do what the train command does, and return the model. The settings are its flags.

    `network`, `regularizer`, `algorithm` and `addon` also take the functions and classes
    themselves. All ranks of `comm` (default: all ranks) call this together. A signal or
    `max_hours` saves the run, and then exits with the command's code, 75. On one rank, Ctrl-C
    raises KeyboardInterrupt instead.

    After each update, the first learner calls `callback` with the log's row, in which the test
    workers' columns begin with "test/". If it returns True, the run ends there. If it raises an
    exception, the run is saved first.
    """
    if callback is not None and not takes_arguments(callback, 1):
        raise UsageError(f"callback must be a function of one argument, not {callback!r}")
    if "total_timesteps" in settings:
        if "timesteps_per_proc" in settings:
            raise UsageError("total_timesteps is another name of timesteps_per_proc: give one")
        settings["timesteps_per_proc"] = settings.pop("total_timesteps")
    for name in SCHEDULED:
        if callable(settings.get(name)):
            raise UsageError(
                f"{name} cannot be a function here, as a run stores its settings: use "
                f"{name}_schedule='linear', or learn"
            )
    world = join_job(comm)
    stop = StopRequest(world, since=time.time())
    stop.take_signals()
    try:
        hooks = Hooks(callback=callback)
        return model_of(launch(layers_of(settings), world, showing_updates, stop=stop, hooks=hooks))
    except Interrupted:
        is_ctrl_c = stop.reason == "SIGINT" and world.size == 1
        raise KeyboardInterrupt if is_ctrl_c else SystemExit(EXIT_RESUME_ME) from None
    finally:
        stop.release()


@public([*FLAGS, "config"])
def probe_loss(
    batch: Batch | None = None, *, learner: str = "policy", **settings: Any
) -> LossProbe:
    """Return a loss's `terms` and `gradients` by name, with the `weights` and the `batch`.

    The settings are those of `run_experiment`, and the weights are a new run's first. `batch` is
    one minibatch of [sample, ...] arrays, by default a whole rollout. It passes through the
    transforms of the learner object named `learner`. Nothing is trained or written.
    """
    return probe(layers_of(settings), batch, learner)


@public(
    [*EvaluateConfig.names(), *_PLAYING_OPTIONS], _PLAYING_DEFAULTS | EvaluateConfig().as_dict()
)
def evaluate_policy(
    model_or_path: Model | PathLike | Sequence[PathLike],
    *,
    trajectories: bool | PathLike = False,
    comm: Comm | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Do what the evaluate command does, and return its report. The options are its flags.

    The report has the keys of `--json`, and "episodes", which has the rows of `--csv`. With
    `trajectories=True`, each row has a "trajectory": the arrays of its steps. Given a folder, it
    writes them there instead. With `comm`, its ranks call this together and divide the episodes.
    """
    folder = {} if isinstance(trajectories, bool | None) else {"trajectories": trajectories}
    evaluator, sources = _evaluator(model_or_path, options | folder, comm)
    report = evaluate(evaluator, sources, keep_trajectories=trajectories is True)
    return evaluator.world.broadcast(report)


@public([*CollectConfig.names(), *_PLAYING_OPTIONS], _PLAYING_DEFAULTS | CollectConfig().as_dict())
def collect_dataset(
    model_or_path: Model | PathLike | Sequence[PathLike],
    *,
    steps: int,
    output: PathLike,
    comm: Comm | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Do what the collect command does, and return what it writes to dataset.json.

    The options are its flags. With `comm`, its ranks call this together and divide the episodes.
    """
    return collect(*_evaluator(model_or_path, options | {"steps": steps, "output": output}, comm))


def _evaluator(
    model_or_path: Any, options: dict[str, Any], comm: Comm | None
) -> tuple[Evaluator, Sequence[Source]]:
    world, game = Ranks.alone() if comm is None else join_job(comm), EnvConfig.fields()
    given = {
        n: convert(game[n], v) if n in game else v for n, v in options.items() if v is not None
    }
    sources: Sequence[Source]
    if isinstance(model := model_or_path, Model):
        own = {
            flag: model._code.given[flag]
            for flag in ("network", "addon")
            if model._code.names(flag)
        }
        given = own | {"precision": model._worker.policy.compute.precision} | given
        sources = [model._checkpoint()]
    else:
        sources = _paths("model_or_path", model)
    return Evaluator(given, world, progress_bar), sources


@public(ReadingConfig.names(), ReadingConfig().as_dict())
def read_logs(paths: PathLike | Sequence[PathLike], **options: Any) -> "DataFrame":
    """Read the logs of the runs at `paths`, which are found and grouped as by the graph command.

    There is a row for each row of each log. Its columns are "group", "game", "seed", "run", "split"
    ("train", or "test" for the test workers' log) and "steps" over all learners, and then the logs'
    own. The options are graph's flags for reading logs.
    """
    from train_procgen.analysis import reading  # pandas is slow to load

    return reading.read_logs(_paths("paths", paths), ReadingConfig(**options))


def _paths(argument: str, paths: Any) -> list[PathLike]:
    several = list(paths) if isinstance(paths, list | tuple) else [paths]
    for path in several:
        require_path(argument, path)
    if not several:
        raise UsageError(f"{argument} is empty: give at least one path")
    return several
