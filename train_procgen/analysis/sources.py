"""Chooses which source of returns gives a group's scores and curves.

The sources differ: `eprewmean` averages the last 100 episodes of weights that were still changing,
whereas an evaluation plays fixed weights on planned levels. The chosen rows have one curve per run
and split, and a column `measured_by` that names the group's sources for a caption.
"""

import logging
from functools import reduce

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.frame import (
    COLUMN,
    EVALUATIONS,
    ROLLOUTS,
    RUN,
    TEST,
    TRAIN,
    VALIDATION,
    by,
    name_runs,
    runs_without,
    select,
)
from train_procgen.analysis.options import GraphConfig
from train_procgen.arrays import Array
from train_procgen.errors import UsageError

log = logging.getLogger(__name__)

# The training returns of the test returns' source, where another source gives the training score.
TRAIN_FOR_GAP = "train, for the gap"


def choose_sources(rows: DataFrame, config: GraphConfig) -> tuple[DataFrame, DataFrame]:
    """Return the rows to score and the rows to draw."""
    ours, groups = rows[~rows.published], by(rows, "group").values()
    scored = drawn = pandas.concat(map(_from_logs, groups))
    if len(ours) and _uses_evaluations(ours, config.source):
        scored = pandas.concat(
            _from_logs(its) if its.published.any() else _from_evaluations(its) for its in groups
        )
        evaluated = select(scored, EVALUATIONS, TRAIN)
        are_curves = evaluated.on_curve.all() and evaluated.groupby(RUN).size().min() > 1
        if config.source == "evaluations" or are_curves or drawn.empty:
            drawn = scored
    for group in scored[scored.biased & (scored.split == TRAIN)].group.unique():
        log.warning(f"level replay biases the training returns of {group}")
    return scored, _from_column(ours, config.column) if config.column else drawn


def _from_logs(group: DataFrame) -> DataFrame:
    """Use the test workers' returns if there are any, and else the evaluations while training.

    Where the learners' own returns are biased, those evaluations come first.
    """
    test_sources = set(group[group.split == TEST].source.unique())
    has_validation = VALIDATION in test_sources
    test = VALIDATION if has_validation and ROLLOUTS not in test_sources else ROLLOUTS
    all_are_validated = not runs_without(group, select(group, VALIDATION, TRAIN))
    if all_are_validated and (test == VALIDATION or group.biased.any()):
        return _take(group, train=VALIDATION, test=VALIDATION if has_validation else ROLLOUTS)
    return _take(group, train=ROLLOUTS, test=test)


def _from_evaluations(group: DataFrame) -> DataFrame:
    """Use the stored evaluations of those checkpoints that all runs of a game have them for."""
    games = by(_take(group, train=EVALUATIONS, test=EVALUATIONS), "game").values()
    return pandas.concat(game[game.steps.isin(_evaluated_steps(game))] for game in games)


def _from_column(ours: DataFrame, column: str) -> DataFrame:
    drawn = _take(ours, train=COLUMN, test=COLUMN)
    if drawn.empty:
        raise UsageError(f"--column {column} is not allowed: no log has a value in that column")
    if lacking := runs_without(ours, drawn):
        log.warning(f"there is no {column} in {name_runs(lacking)}")
    return drawn


def _take(rows: DataFrame, train: str, test: str) -> DataFrame:
    """Keep the training returns of the source `train`, and the test returns of `test`."""
    if train == test:
        return rows[rows.source == train].assign(measured_by=train)
    shown = pandas.concat([select(rows, train, TRAIN), select(rows, test, TEST)])
    for_gap = select(rows, test, TRAIN).assign(split=TRAIN_FOR_GAP)
    taken = pandas.concat([shown, for_gap[for_gap.run.isin(shown.run)]]).sort_index()
    return taken.assign(measured_by=f"{train}, and for test and gap {test}")


def _uses_evaluations(ours: DataFrame, source: str) -> bool:
    """Whether the stored evaluations give the scores, given the value of --source."""
    if source == "logs":
        return False
    why_not = _why_no_evaluations(ours, must_reach_the_end=source == "auto")
    if why_not and source == "evaluations":
        raise UsageError(
            f"--source evaluations needs evaluate --store for every run, but {why_not}"
        )
    if why_not and len(select(ours, EVALUATIONS, TRAIN)):
        log.warning(f"the stored evaluations are not used, because {why_not}")
    return not why_not


def _why_no_evaluations(ours: DataFrame, *, must_reach_the_end: bool) -> str | None:
    if lacking := runs_without(ours, select(ours, EVALUATIONS, TRAIN)):
        return f"there is no evaluation of {name_runs(lacking)}"
    for game in by(ours, ["group", "game"]).values():
        steps, names = _evaluated_steps(game), name_runs(game.run.unique())
        if not len(steps):
            return f"the evaluations of {names} are of different updates"
        if must_reach_the_end and steps[-1] < game.groupby("run").steps.max().min():
            return f"the evaluations of {names} end before the logs do"
    return None


def _evaluated_steps(game: DataFrame) -> Array:
    """The steps at which all of these runs were evaluated."""
    runs = by(select(game, EVALUATIONS, TRAIN), "run").values()
    steps: Array = reduce(np.intersect1d, (run.steps.to_numpy() for run in runs))
    return steps
