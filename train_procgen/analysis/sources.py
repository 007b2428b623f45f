"""Chooses which source of returns gives a group's scores and curves.

The sources differ: `eprewmean` averages the last 100 episodes of weights that were still changing,
whereas an evaluation plays fixed weights on planned levels. The chosen rows have one curve per run
and split, and a column `measured_by` that names the group's sources.
"""

import logging
import math
import os
import shlex
from functools import reduce

import numpy as np
import pandas
from pandas import DataFrame

from train_procgen.analysis.frame import (
    COLUMN,
    EVALUATIONS,
    OTHER,
    OVERLAP,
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
from train_procgen.errors import UsageError
from train_procgen.settings.evaluation import DEFAULT_NAME

log = logging.getLogger(__name__)

_CURVES = (TRAIN, TEST, OTHER, REPLAYED)  # the splits that are drawn, unless one is chosen


def choose_sources(
    rows: DataFrame, config: GraphConfig, *, for_paper: bool
) -> tuple[DataFrame, DataFrame]:
    """Return the rows to score and the rows to draw.

    A table `for_paper` holds the evaluations of our own runs, unless the user asks for their logs.
    """
    ours, own = rows[~rows.published], rows[rows.trained_steps.notna()]
    if for_paper and config.source != "evaluations":
        _require_finished(own, config)
    logged = pandas.concat(map(_from_logs, by(rows, "group").values()))
    scored = drawn = _without_false_tests(logged)
    if (evaluated := _from_evaluations(own, config, for_paper)) is not None:
        others = drawn[drawn.trained_steps.isna()]
        if len(others) and changes_the_task(evaluated):
            raise UsageError(
                "the evaluation changed the game, its levels or its wrappers, so the logs of "
                f"{listed(others.group.unique())} have no scores to compare it with"
            )
        scored = pandas.concat([_without_false_tests(evaluated), others])
        places = {group: place for place, group in enumerate(rows.group.unique())}
        order = np.argsort(rows.group.map(places)[scored.index].to_numpy(), kind="stable")
        scored = scored.iloc[order].reset_index(drop=True)
        are_curves = evaluated.on_curve.all() and evaluated.groupby(RUN).steps.nunique().min() > 1
        lack_curves = runs_without(own, _curves(drawn, config.split))
        if _demands_evaluations(config) or are_curves or lack_curves:
            drawn = scored
    if lacking := runs_without(ours, scored):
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
    """Take the episodes of training, unless only evaluation while training gives both splits.

    That is so without test workers, and where level replay biases the learners' own returns.
    """
    kinds = group.drop_duplicates(["run", "source", "split"])
    lacks_a_split = any(runs_without(kinds, select(kinds, ROLLOUTS, s)) for s in (TRAIN, TEST))
    if lacks_a_split and not runs_without(kinds, select(kinds, VALIDATION, TRAIN)):
        return _take(group, VALIDATION)
    if len(select(kinds, ROLLOUTS, TEST)) or not len(tests := select(group, VALIDATION, TEST)):
        return _take(group, ROLLOUTS)
    both = pandas.concat([_take(group, ROLLOUTS), tests]).sort_index()
    return both.assign(measured_by=f"{ROLLOUTS}, and for test {VALIDATION}")


def _from_column(ours: DataFrame, config: GraphConfig) -> DataFrame:
    drawn = _take(ours, COLUMN)
    drawn = _curves(drawn, split := config.split if config.split in (TRAIN, TEST) else None)
    if drawn.empty:
        logs = f"{split} log" if split else "log"
        raise UsageError(
            f"--column {config.column} is not allowed: no {logs} has a value in that column"
        )
    if lacking := runs_without(ours, drawn):
        log.warning(f"there is no {config.column} in {name_runs(lacking)}")
    return drawn


def _take(rows: DataFrame, source: str) -> DataFrame:
    return rows[rows.source == source].assign(measured_by=source)


def _demands_evaluations(config: GraphConfig) -> bool:
    return config.source == "evaluations" or bool(config.evaluation)


def _without_false_tests(rows: DataFrame) -> DataFrame:
    """Weights that may have seen every level have no test score, whatever measured it."""
    rows = rows[rows.has_test | ~rows.split.isin([UNSEEN, OVERLAP])]
    return rows.assign(split=rows.split.mask((rows.split == TEST) & ~rows.has_test, OTHER))


def _require_finished(own: DataFrame, config: GraphConfig) -> None:
    is_early = ~own.finished & (own.trained_steps < (config.max_steps or math.inf))
    if unfinished := own.run[is_early].unique().tolist():
        raise UsageError(
            f"a paper's table holds finished runs, unlike {name_runs(unfinished)}. Run "
            f"train-procgen train --resume --log_dir {shlex.quote(unfinished[0])}, or score all "
            f"runs earlier with --max_steps {own.trained_steps[is_early].min():.0f}"
        )


def _from_evaluations(own: DataFrame, config: GraphConfig, for_paper: bool) -> DataFrame | None:
    """The evaluations to score, or None to use the logs."""
    if config.source == "logs" or (own.empty and not _demands_evaluations(config)):
        return None
    if own.empty:
        raise UsageError("there is no run folder among the paths, and so no stored evaluation")
    if len(names := [*dict.fromkeys(config.evaluation or [DEFAULT_NAME])]) == 1:
        return _evaluation(own, names[0], config, for_paper)
    by_name = pandas.concat(_evaluation(own, name, config, for_paper) for name in names)
    return by_name.assign(group=by_name.group + " (" + by_name.evaluation + ")")


def _evaluation(
    own: DataFrame, name: str, config: GraphConfig, for_paper: bool
) -> DataFrame | None:
    stored = _take(own, EVALUATIONS)
    # The scores of a report have no name, and stand for the one evaluation that is asked for.
    named = stored[
        stored.evaluation.isin([name] if len(config.evaluation or ()) > 1 else [name, ""])
    ]
    games = [_lined_up(game) for game in by(named, ["group", "game"]).values()]
    may_be_earlier = (named.trained_steps > (config.max_steps or math.inf)) | (
        config.source == "evaluations"
    )
    current = named[may_be_earlier | (named.steps == named.trained_steps)]
    if faulty := runs_without(own, named):
        limit = " up to --max_steps" if config.max_steps else ""
        problem = f"there is no evaluation {name} of {name_runs(faulty)}{limit}"
    elif faulty := runs_without(own, current):
        problem = f"the evaluation {name} of {name_runs(faulty)} is not of the last update"
    elif faulty := runs_without(own, usable := pandas.concat(games)):
        problem = f"the evaluations {name} of {name_runs(faulty)} are of different updates"
    else:
        require_one_protocol(usable)
        return as_played(usable)

    flags = ["--checkpoint", "all"] if config.max_steps else []
    flags += [] if name == DEFAULT_NAME else ["--name", name]
    if len(named):  # the protocol of a faulty run, if one has this evaluation
        flags += named.protocol[named.run.isin(faulty).idxmax()].flags
    parent = os.path.relpath(os.path.commonpath(map(os.path.abspath, faulty)))
    paths = faulty if len(faulty) < 5 else [parent]
    cure = f"Run train-procgen evaluate {shlex.join([*paths, '--store', *flags])}"
    if others := sorted(set(stored.evaluation) - {name, ""}):
        cure += f", or give --evaluation {' or '.join(others)}"
    if _demands_evaluations(config):
        raise UsageError(f"{problem}. {cure}")
    if for_paper:
        raise UsageError(f"{problem}. {cure}. For a table of the logs' returns, give --source logs")
    if len(stored):
        log.warning(f"the stored evaluations are not used, because {problem}. {cure}")
    return None


def _lined_up(game: DataFrame) -> DataFrame:
    """Unless each seed was evaluated at its own end, keep the steps at which all of them were."""
    if not runs_without(game, game[game.finished & (game.steps == game.trained_steps)]):
        return game
    return game[game.steps.isin(reduce(np.intersect1d, game.groupby("run").steps.unique()))]
