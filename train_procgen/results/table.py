"""Final scores per game, and their normalised mean and interquartile mean over the games."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from train_procgen.arrays import Array
from train_procgen.results.groups import Group
from train_procgen.results.options import SCORE_UPDATES
from train_procgen.results.series import TEST, TRAIN, Run

Row = dict[str, Any]
MEASURES = (TRAIN, TEST, "gap")
_RESAMPLES = 10_000


def final_scores(group: Group) -> list[Row]:
    """Return one row per game in raw returns, then rows over all games in normalised returns.

    All runs of a game are scored at the step where the shortest of them ends.
    """
    rows, scores = [], {}
    for game, runs in group.runs.items():
        end = min(run.end for run in runs)
        scores[game] = _with_gap({split: _scores(runs, split, end) for split in (TRAIN, TEST)})
        figures = {}
        for name, values in scores[game].items():
            values = _known(values)
            figures[name] = (values.mean(), values.min(), values.max()) if len(values) else None
        rows.append(_row(group, game, "return", len(runs), end, figures))
    if not group.can_normalise():
        return rows
    normalised = [
        _with_gap({split: group.normalise(game, its[split]) for split in (TRAIN, TEST)})
        for game, its in scores.items()
    ]
    count, ends = sum(row["runs"] for row in rows), {row["steps"] for row in rows}
    for name, statistic in (("mean", mean_over_games), ("iqm", interquartile_mean)):
        figures = {m: _bootstrap([_known(g[m]) for g in normalised], statistic) for m in MEASURES}
        steps = min(ends) if len(ends) == 1 else None
        rows.append(_row(group, "all", f"normalised {name}", count, steps, figures))
    return rows


def mean_over_games(*games: Array, axis: int = -1) -> Any:
    return np.mean([runs.mean(axis) for runs in games], axis=0)


def interquartile_mean(*games: Array, axis: int = -1) -> Any:
    """The 25% trimmed mean of all runs (Agarwal et al., arXiv 2108.13264). Games weigh the same."""
    each = min(math.lcm(*(runs.shape[axis] for runs in games)), 120)
    even = [runs.repeat(max(1, round(each / runs.shape[axis])), axis) for runs in games]
    return stats.trim_mean(np.concatenate(even, axis), 0.25, axis)


def _bootstrap(games: Sequence[Array], statistic: Callable[..., Any]) -> tuple[Any, ...] | None:
    """The statistic and its 95% percentile interval, resampling runs within each game."""
    fewest = min(map(len, games))
    if fewest < 2:
        return (statistic(*games), None, None) if fewest else None
    found = stats.bootstrap(
        games, statistic, n_resamples=_RESAMPLES, batch=1000, method="percentile", random_state=0
    )
    return statistic(*games), *found.confidence_interval


def _scores(runs: Sequence[Run], split: str, end: int) -> Array:
    """Each run's score at `end`, or nan if it logged no value in its last ten updates."""
    scores = np.full(len(runs), np.nan)
    for index, run in enumerate(runs):
        cut = run.smoothed(SCORE_UPDATES).until(end)
        if cut and split in cut.series:
            last = max(series.updates[-1] for series in cut.series.values())
            if last - cut.series[split].updates[-1] < SCORE_UPDATES:
                scores[index] = cut.series[split].returns[-1]
    return scores


def _known(scores: Array) -> Array:
    result: Array = scores[np.isfinite(scores)]
    return result


def _with_gap(scores: dict[str, Array]) -> dict[str, Array]:
    return scores | {"gap": scores[TRAIN] - scores[TEST]}


def _row(
    group: Group, game: str, measure: str, runs: int, steps: int | None, figures: dict[str, Any]
) -> Row:
    row = {"group": group.label, "game": game, "measure": measure, "runs": runs, "steps": steps}
    for name, found in figures.items():
        for suffix, value in zip(("", "_low", "_high"), found or [None] * 3, strict=True):
            row[name + suffix] = None if value is None else float(value)
    return row
