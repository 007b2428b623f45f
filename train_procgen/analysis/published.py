"""OpenAI's results for the four experiments of Cobbe et al. (arXiv 1912.01588).

published.csv is computed from the logs in openai/train-procgen (MIT licence, OpenAI). For each of
their three runs, it has the mean `eprewmean` of the ten updates that end at `update`.
"""

import csv
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np

from train_procgen.analysis.series import ROLLOUTS, Run, Series
from train_procgen.settings.games import scoring_mode
from train_procgen.settings.identity import Experiment
from train_procgen.settings.presets import PRESETS

_RUNS = ("run0", "run1", "run2")


def paper_levels(mode: str | None, restricted: bool) -> int | None:
    """The number of levels in the paper's experiment of this kind, if it has one."""
    sizes = [p.num_levels for p in PRESETS.values() if p.distribution_mode == mode]
    return max(sizes, default=None) if restricted else 0


def paper_experiment(setup: Mapping[str, Any]) -> str | None:
    """The paper's experiment with the same mode and number of levels."""
    ours = (scoring_mode(setup), setup.get("num_levels"))
    return next(
        (n for n, p in PRESETS.items() if (p.distribution_mode, p.num_levels) == ours), None
    )


def published_runs(experiment: str) -> list[Run]:
    rows: dict[str, dict[str, list[dict[str, str]]]] = defaultdict(lambda: defaultdict(list))
    with (resources.files(__package__) / "published.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["experiment"] == experiment:
                rows[row["game"]][row["split"]].append(row)
    setup = {"published": experiment, "distribution_mode": PRESETS[experiment].distribution_mode}
    return [
        Run(
            run,
            Experiment(setup, game),
            {(ROLLOUTS, split): _series(its, run) for split, its in splits.items()},
            is_averaged=True,
        )
        for game, splits in rows.items()
        for run in _RUNS
    ]


def _series(rows: list[dict[str, str]], run: str) -> Series:
    columns = ("global_timesteps", "update", run)
    return Series(*(np.array([float(row[column]) for row in rows]) for column in columns))
