"""Aggregates over games and their intervals, after Agarwal et al. (arXiv 2108.13264).

Each function takes one array of normalized scores per game, with the runs on the first axis.
Games weigh the same, however many runs they have.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array

Statistic = Callable[..., Any]
_BATCH = 1000  # resamples at a time


class Estimate(NamedTuple):
    """A value and the ends of its 95% interval, which are None if a game has only one run."""

    value: Any
    low: Any = None
    high: Any = None


def mean_over_games(*games: Array) -> Any:
    return np.mean([runs.mean(0) for runs in games], axis=0)


def median_over_games(*games: Array) -> Any:
    return np.median([runs.mean(0) for runs in games], axis=0)


def interquartile_mean(*games: Array) -> Any:
    """The mean of the middle half of all runs. Runs count for more in a game that has fewer."""
    each = min(math.lcm(*map(len, games)), 120)
    copies = np.concatenate([[max(1, round(each / len(runs)))] * len(runs) for runs in games])
    scores, cut = np.concatenate(games).T, copies.sum() // 4
    order = np.argsort(scores)
    kept = np.diff(copies[order].cumsum(-1).clip(cut, copies.sum() - cut), prepend=cut)
    return (np.take_along_axis(scores, order, -1) * kept).sum(-1) / (copies.sum() - 2 * cut)


def optimality_gap(*games: Array) -> Any:
    """How far the runs fall short of a normalized score of 1, on average."""
    return 1 - mean_over_games(*(np.minimum(runs, 1) for runs in games))


AGGREGATES: dict[str, Statistic] = {
    "mean": mean_over_games,
    "median": median_over_games,
    "IQM": interquartile_mean,
    "optimality gap": optimality_gap,
}
COMPARISONS = ("IQM difference", "probability of improvement")


def aggregates(games: Sequence[Array]) -> dict[str, Estimate]:
    """Estimate each of the `AGGREGATES`."""

    def all_of_them(*samples: Array) -> Array:
        return np.array([statistic(*samples) for statistic in AGGREGATES.values()])

    return _by_name(AGGREGATES, bootstrap(games, all_of_them))


def compare(ours: Sequence[Array], theirs: Sequence[Array]) -> dict[str, Estimate]:
    """The difference in IQM, and the probability of improvement.

    The latter is the chance that one of our runs beats one of theirs on a random game. A tie
    counts as half a win.
    """

    def both(*samples: Array) -> Array:
        first, second = samples[: len(ours)], samples[len(ours) :]
        leads = [np.sign(a[:, None] - b).mean((0, 1)) for a, b in zip(first, second, strict=True)]
        difference = interquartile_mean(*first) - interquartile_mean(*second)
        return np.array([difference, (np.mean(leads, axis=0) + 1) / 2])

    return _by_name(COMPARISONS, bootstrap([*ours, *theirs], both, 2000))


def performance_profile(games: Sequence[Array], thresholds: Array) -> Estimate:
    """For each threshold, the share of runs that score above it."""

    def shares(*samples: Array) -> Any:
        return mean_over_games(*(np.greater.outer(runs, thresholds) for runs in samples)).T

    return bootstrap(games, shares, 2000)


def bootstrap(games: Sequence[Array], statistic: Statistic, count: int = 10_000) -> Estimate:
    """The statistic and its percentile interval, resampling the runs within each game."""
    if min(map(len, games)) < 2:
        return Estimate(statistic(*games))
    rng, found = np.random.RandomState(0), []  # NumPy never changes this generator's stream
    for _ in range(count // _BATCH):
        draws = (rng.randint(len(runs), size=(_BATCH, len(runs))).T.copy() for runs in games)
        found.append(statistic(*map(np.take, games, draws)))
    return Estimate(statistic(*games), *np.percentile(np.concatenate(found, -1), (2.5, 97.5), -1))


def _by_name(names: Iterable[str], estimate: Estimate) -> dict[str, Estimate]:
    """Split an estimate of several statistics into an estimate of each."""
    return {
        name: Estimate(*(None if part is None else float(part[index]) for part in estimate))
        for index, name in enumerate(names)
    }
