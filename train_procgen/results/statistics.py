"""Aggregates over games and their intervals, after Agarwal et al. (arXiv 2108.13264).

Each function takes one array of normalised scores per game, with the runs on `axis`. Games weigh
the same, however many runs they have.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from train_procgen.arrays import Array

Statistic = Callable[..., Any]
_RESAMPLES = 10_000


class Estimate(NamedTuple):
    """The ends of its 95% interval are None if a game has only one run."""

    value: Any
    low: Any = None
    high: Any = None


def mean_over_games(*games: Array, axis: int = -1) -> Any:
    return np.mean([runs.mean(axis) for runs in games], axis=0)


def median_over_games(*games: Array, axis: int = -1) -> Any:
    return np.median([runs.mean(axis) for runs in games], axis=0)


def interquartile_mean(*games: Array, axis: int = -1) -> Any:
    """The mean of the middle half of all runs."""
    each = min(math.lcm(*(runs.shape[axis] for runs in games)), 120)
    even = [runs.repeat(max(1, round(each / runs.shape[axis])), axis) for runs in games]
    ordered = np.moveaxis(np.sort(np.concatenate(even, axis), axis), axis, -1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(-1)


def optimality_gap(*games: Array, axis: int = -1) -> Any:
    """How far the runs fall short of a normalised score of 1, on average."""
    return 1 - mean_over_games(*(np.minimum(runs, 1) for runs in games), axis=axis)


AGGREGATES: dict[str, Statistic] = {
    "mean": mean_over_games,
    "median": median_over_games,
    "IQM": interquartile_mean,
    "optimality gap": optimality_gap,
}


def aggregates(games: Sequence[Array]) -> dict[str, Estimate]:
    def all_of_them(*samples: Array, axis: int = -1) -> Array:
        return np.array([statistic(*samples, axis=axis) for statistic in AGGREGATES.values()])

    return dict(zip(AGGREGATES, _each(bootstrap(games, all_of_them)), strict=True))


def compare(ours: Sequence[Array], theirs: Sequence[Array]) -> list[Estimate]:
    """The difference in IQM, and the probability of improvement.

    That is the chance that one of our runs beats one of theirs on a random game. A tie is half.
    """

    def both(*samples: Array, axis: int = -1) -> Array:
        moved = [np.moveaxis(sample, axis, -1) for sample in samples]
        first, second = moved[: len(ours)], moved[len(ours) :]
        signs = [
            np.sign(a[..., None] - b[..., None, :]) for a, b in zip(first, second, strict=True)
        ]
        wins = np.mean([(sign.mean((-2, -1)) + 1) / 2 for sign in signs], axis=0)
        return np.array([interquartile_mean(*first) - interquartile_mean(*second), wins])

    return _each(bootstrap([*ours, *theirs], both))


def performance_profile(games: Sequence[Array], thresholds: Array) -> Estimate:
    """For each threshold, the share of runs that score above it."""

    def shares(*samples: Array, axis: int = -1) -> Any:
        return mean_over_games(*(np.less.outer(thresholds, runs) for runs in samples), axis=axis)

    return bootstrap(games, shares, _RESAMPLES // 5)


def bootstrap(games: Sequence[Array], statistic: Statistic, count: int = _RESAMPLES) -> Estimate:
    """The statistic and its percentile interval, resampling the runs within each game."""
    if min(map(len, games)) < 2:
        return Estimate(statistic(*games))
    found = stats.bootstrap(
        games, statistic, n_resamples=count, batch=1000, method="percentile", random_state=0
    )
    return Estimate(statistic(*games), *found.confidence_interval)


def _each(estimate: Estimate) -> list[Estimate]:
    return [
        Estimate(*(None if part is None else float(part[index]) for part in estimate))
        for index in range(len(estimate.value))
    ]
