"""Reads OpenAI's results for the four experiments of Cobbe et al. (arXiv 1912.01588).

published.csv is computed from the logs in openai/train-procgen (MIT licence, OpenAI). For each of
their three runs, it has the mean `eprewmean` of the ten updates that end at `update`.
"""

import logging
from collections import defaultdict
from collections.abc import Collection
from importlib import resources

import pandas

from train_procgen.analysis.frame import (
    ROLLOUTS,
    Description,
    Runs,
    by,
    make_rows,
    name_runs,
    until,
)
from train_procgen.analysis.options import ReadingConfig
from train_procgen.errors import UsageError
from train_procgen.settings.games import GAMES, scoring_mode
from train_procgen.settings.identity import Setup
from train_procgen.settings.presets import PRESETS

log = logging.getLogger(__name__)


def paper_levels(mode: str | None) -> int | None:
    """The number of training levels in the paper's restricted experiment, if it has one."""
    sizes = [preset.num_levels for preset in PRESETS.values() if preset.distribution_mode == mode]
    return max(sizes, default=None)


def paper_experiment(setup: Setup) -> str | None:
    """The name of the paper's experiment with the same mode and number of levels."""
    wanted = (scoring_mode(setup.settings), setup.settings.get("num_levels"))
    same = (name for name, p in PRESETS.items() if (p.distribution_mode, p.num_levels) == wanted)
    return next(same, None)


def openai_alone(config: ReadingConfig, max_steps: int | None) -> Runs:
    """The runs that the flags choose. Without `max_steps` they end at the paper's budget."""
    mode, levels = config.distribution_mode or "easy", config.num_levels
    if levels is None:
        levels = paper_levels(mode) if config.restrict_training_set else 0
    experiment = paper_experiment(Setup({"distribution_mode": mode, "num_levels": levels}))
    if experiment is None:
        raise UsageError(
            f"OpenAI published no results for --distribution_mode {mode} on this number of levels. "
            "Use easy with 0 or 200 levels, or hard with 0 or 500"
        )
    runs = _read(experiment, config.env_name.split(",") if config.env_name else GAMES)
    return until(runs, max_steps or PRESETS[experiment].global_timesteps)


def openai_beside(runs: Runs, steps: int | None) -> Runs:
    """OpenAI's runs of the same experiments and games.

    They are cut at `steps`, or else where the longest of `runs` ends.
    """
    ends: dict[str, dict[str, float]] = defaultdict(dict)  # by experiment and game
    warnings: dict[str, list[str]] = defaultdict(list)  # the runs that each is about
    for run, rows in runs.items():
        if experiment := paper_experiment(run.setup):
            for game in run.game.split(","):
                ends[experiment][game] = max(rows.steps.max(), ends[experiment].get(game, 0))
        elif None in map(run.setup.settings.get, ("distribution_mode", "num_levels")):
            warnings["give --distribution_mode and --num_levels to find OpenAI's results"].append(
                run.name
            )
        else:
            warnings["OpenAI published no experiment with the same mode and levels"].append(
                run.name
            )
    for warning, names in warnings.items():
        log.warning(f"for {name_runs(names)}, {warning}")
    return {
        run: rows[rows.steps <= max(steps or by_game[run.game], rows.steps.min())]
        for experiment, by_game in ends.items()
        for run, rows in _read(experiment, by_game).items()
    }


def _read(experiment: str, games: Collection[str]) -> Runs:
    with (resources.files(__package__) / "published.csv").open(encoding="utf-8") as file:
        table = pandas.read_csv(file, float_precision="round_trip")
    table = table[(table.experiment == experiment) & table.game.isin(list(games))]
    preset = PRESETS[experiment]
    setup = Setup({"distribution_mode": preset.distribution_mode, "num_levels": preset.num_levels})
    runs = {}
    for game, its in by(table, "game").items():
        steps, updates, splits = its.global_timesteps, its["update"], its.split.to_numpy()
        for name in ("run0", "run1", "run2"):
            run = Description(
                setup, game, label=f"OpenAI {experiment}", name=name, kind="published"
            )
            runs[run] = make_rows(
                steps, updates, its[name], split=splits, source=ROLLOUTS, averaged=True
            )
    return runs
