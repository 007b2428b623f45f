"""`Series` is one learning curve, and `Run` holds a run's curves."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from train_procgen.arrays import Array
from train_procgen.settings.identity import Experiment

TRAIN, TEST, GAP = "train", "test", "gap"
PAIRED = "paired"  # the training return that is measured as the test return is, for the gap

# The ways in which a return is measured. A run's series are named by one of these and a split.
ROLLOUTS = "the episodes of training"
VALIDATION = "evaluation while training"
EVALUATIONS = "stored evaluations"
COLUMN = "a column of the logs"


@dataclass(frozen=True)
class Series:
    """Finite returns at rising steps, counted over all learners. It is never empty."""

    steps: Array
    updates: Array
    returns: Array

    def smoothed(self, window: int) -> "Series":
        """Each return becomes the mean of the `window` updates that end at it."""
        firsts = np.searchsorted(self.updates, self.updates - window, side="right")
        sums = np.concatenate([[0], self.returns.cumsum()])
        counts = np.arange(1, len(firsts) + 1) - firsts
        return replace(self, returns=(sums[1:] - sums[firsts]) / counts)

    def where(self, kept: Array) -> "Series | None":
        return Series(*(column[kept] for column in vars(self).values())) if kept.any() else None

    def at(self, steps: Array) -> Array:
        result: Array = np.interp(steps, self.steps, self.returns)
        return result


@dataclass(frozen=True)
class Run:
    """As it is read, it has `measured`. `estimators.py` then chooses its `series` among those."""

    name: str
    experiment: Experiment
    measured: dict[tuple[str, str], Series]  # by the way of measuring and the split
    protocol: dict[str, Any] = field(default_factory=dict)  # of its newest stored evaluation
    logs: dict[str, Any] = field(default_factory=dict)  # its `LogFile`s, by split
    learners: int = 1  # by which the steps of those are multiplied
    has_evaluated_curve: bool = False  # whether several of its checkpoints were evaluated together
    series: dict[str, Series] = field(default_factory=dict)  # any of TRAIN, TEST and PAIRED
    is_averaged: bool = False  # whether each point of `series` is a score already

    @property
    def game(self) -> str:
        return self.experiment.game

    @property
    def setup(self) -> dict[str, Any]:
        return self.experiment.setup

    @property
    def start(self) -> int:
        return int(min(series.steps[0] for series in self.measured.values()))

    @property
    def end(self) -> int:
        """The last step of its chosen series, or before any are chosen, of all."""
        if self.series:
            return int((self.series.get(TRAIN) or self.series[TEST]).steps[-1])
        return int(max((series.steps[-1] for series in self.measured.values()), default=0))

    def smoothed(self, window: int) -> "Run":
        if self.is_averaged:
            return self
        return replace(self, series={s: each.smoothed(window) for s, each in self.series.items()})

    def until(self, steps: float) -> "Run | None":
        cuts = {key: each.where(each.steps <= steps) for key, each in self.measured.items()}
        measured = {key: cut for key, cut in cuts.items() if cut}
        return replace(self, measured=measured) if measured else None


def shared_steps(several: list[Series]) -> Array:
    """The logged steps in the range that all of the series cover."""
    steps = np.unique(np.concatenate([series.steps for series in several]))
    start, end = max(s.steps[0] for s in several), min(s.steps[-1] for s in several)
    result: Array = steps[(start <= steps) & (steps <= end)]
    return result
