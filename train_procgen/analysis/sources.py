"""Chooses which source of returns gives a group's scores and curves.

The sources differ: `eprewmean` averages the last 100 episodes of weights that were still changing,
whereas an evaluation plays fixed weights on planned levels. The chosen rows have one curve per run
and split, and a column `measured_by` that names the group's sources.
"""

import logging
from functools import reduce

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.frame import (
    COLUMN,
    EVALUATIONS,
    OTHER,
    REPLAYED,
    ROLLOUTS,
    RUN,
    TEST,
    TRAIN,
    UNSEEN,
    VALIDATION,
    by,
    listed,
    name_runs,
    runs_without,
    select,
)
from train_procgen.analysis.options import GraphConfig
from train_procgen.analysis.protocols import as_played, changes_the_task, require_one_protocol
from train_procgen.arrays import Array
from train_procgen.errors import UsageError
from train_procgen.settings.evaluation import DEFAULT_NAME

log = logging.getLogger(__name__)

# The training returns of the test returns' source, where another source gives the training score.
TRAIN_FOR_GAP = "train, for the gap"
_CURVES = (TRAIN, TEST, OTHER, REPLAYED)  # the splits that are drawn, unless one is chosen


def choose_sources(
    rows: DataFrame, config: GraphConfig, *, for_paper: bool
) -> tuple[DataFrame, DataFrame]:
    """Return the rows to score and the rows to draw.

    With `for_paper`, whatever would change the source of the scores or leave out a run is refused.
    """
    ours = rows[~rows.published]
    scored = drawn = pandas.concat(map(_from_logs, by(rows, "group").values()))
    if (evaluated := _from_evaluations(ours, config, for_paper)) is not None:
        if config.published and changes_the_task(evaluated):
            raise UsageError(
                "the evaluation changed the game, its levels or its wrappers, so --published has "
                "no scores to compare it with"
            )
        scored = pandas.concat([evaluated, drawn[drawn.published]])
        are_curves = evaluated.on_curve.all() and evaluated.groupby(RUN).steps.nunique().min() > 1
        lack_curves = runs_without(ours, _curves(drawn, config.split))
        if _demands_evaluations(config) or are_curves or lack_curves:
            drawn = scored
    elif lacking := runs_without(ours, scored):
        problem = f"there is no return in the logs of {name_runs(lacking)}"
        if for_paper or scored.empty:
            raise UsageError(f"{problem}, so there is no final score. Run evaluate --store")
        log.warning(f"{problem}, which the table therefore leaves out")
    drawn = _from_column(ours, config) if config.column else _curves(drawn, config.split)
    if len(groups := drawn.group[drawn.split == REPLAYED].unique()):
        log.warning(
            f"level replay biases the learners' returns of {listed(groups)}, so they are shown as "
            "replayed levels. For a training curve, train with --eval_interval"
        )
    return scored, drawn


def points_for_missing_curves(
    scored: DataFrame, drawn: DataFrame, config: GraphConfig
) -> DataFrame:
    """The evaluated test scores of the groups that have no test curve, to draw as points."""
    points = _curves(select(scored, EVALUATIONS, TEST), config.split)
    points = points[~points.group.isin(drawn.group[drawn.split == TEST])]
    return points.iloc[:0] if config.column else points


def _curves(rows: DataFrame, split: str | None) -> DataFrame:
    return rows[rows.split.isin([split] if split in (*_CURVES, UNSEEN) else _CURVES)]


def _from_logs(group: DataFrame) -> DataFrame:
    """Use the test workers' returns, or the evaluations while training if more runs have those.

    Where level replay biases the learners' own returns, those evaluations come first.
    """
    kinds = group.drop_duplicates(["run", "source", "split"])
    all_are_validated = not runs_without(kinds, select(kinds, VALIDATION, TRAIN))
    prefers_validation = all_are_validated and (kinds.split == REPLAYED).any()
    sources = (VALIDATION, ROLLOUTS) if prefers_validation else (ROLLOUTS, VALIDATION)
    test = max(sources, key=lambda source: len(select(kinds, source, TEST)))
    is_validated = prefers_validation or (all_are_validated and test == VALIDATION)
    return _take(group, train=VALIDATION if is_validated else ROLLOUTS, test=test)


def _from_column(ours: DataFrame, config: GraphConfig) -> DataFrame:
    drawn = _take(ours, train=COLUMN, test=COLUMN)
    drawn = _curves(drawn, split := config.split if config.split in (TRAIN, TEST) else None)
    if drawn.empty:
        logs = f"{split} log" if split else "log"
        raise UsageError(
            f"--column {config.column} is not allowed: no {logs} has a value in that column"
        )
    if lacking := runs_without(ours, drawn):
        log.warning(f"there is no {config.column} in {name_runs(lacking)}")
    return drawn


def _take(rows: DataFrame, train: str, test: str) -> DataFrame:
    """Keep the training returns of the source `train`, and the test returns of `test`."""
    if train == test:
        return rows[rows.source == train].assign(measured_by=train)
    shown = pandas.concat(
        [rows[(rows.source == train) & (rows.split != TEST)], select(rows, test, TEST)]
    )
    for_gap = select(rows, test, TRAIN).assign(split=TRAIN_FOR_GAP)
    taken = pandas.concat([shown, for_gap[for_gap.run.isin(shown.run)]]).sort_index()
    return taken.assign(measured_by=f"{train}, and for test and gap {test}")


def _demands_evaluations(config: GraphConfig) -> bool:
    return config.source == "evaluations" or bool(config.evaluation)


def _from_evaluations(ours: DataFrame, config: GraphConfig, for_paper: bool) -> DataFrame | None:
    """The evaluations of the checkpoints that all runs of a game have, or None to use the logs."""
    if config.source == "logs" or (ours.empty and not _demands_evaluations(config)):
        return None
    stored, name = _take(ours, EVALUATIONS, EVALUATIONS), config.evaluation or DEFAULT_NAME
    named = stored[stored.evaluation.isin([name, ""])]
    if not (why_not := _why_not(named, ours, must_reach_the_end=not _demands_evaluations(config))):
        games = by(named, ["group", "game"]).values()
        named = pandas.concat(game[game.steps.isin(_evaluated_steps(game))] for game in games)
        require_one_protocol(named)
        return as_played(named)

    flags = " --checkpoint all" * bool(config.max_steps) + f" --name {name}" * (
        name != DEFAULT_NAME
    )
    problem = f"{why_not}{' up to --max_steps' * bool(config.max_steps)}"
    problem += f". Run evaluate --store{flags}"
    if others := sorted(set(stored.evaluation) - {name, ""}):
        problem += f", or give --evaluation {' or '.join(others)}"
    if _demands_evaluations(config):
        raise UsageError(f"the evaluation {name} cannot be used, because {problem}")
    if len(named) and for_paper:
        raise UsageError(
            f"the stored evaluations cannot be used, because {problem}. For a table of the logs' "
            "returns, give --source logs"
        )
    if len(stored):
        log.warning(f"the stored evaluations are not used, because {problem}")
    return None


def _why_not(evaluated: DataFrame, ours: DataFrame, *, must_reach_the_end: bool) -> str | None:
    if (lacking := runs_without(ours, evaluated)) or ours.empty:
        return f"there is no such evaluation of {name_runs(lacking) or 'any run'}"
    ends = ours.groupby("run").steps.max()
    for game in by(evaluated, ["group", "game"]).values():
        steps, runs = _evaluated_steps(game), game.run.unique()
        if not len(steps):
            return f"the evaluations of {name_runs(runs)} are of different updates"
        if must_reach_the_end and steps[-1] < ends[runs].min():
            return f"the evaluations of {name_runs(runs)} end before the logs do"
    return None


def _evaluated_steps(game: DataFrame) -> Array:
    """The steps at which all of these runs were evaluated."""
    steps: Array = reduce(np.intersect1d, game.groupby("run").steps.unique())
    return steps
