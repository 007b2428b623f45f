"""`Series` is one learning curve, and `Run` holds a run's training and test curves."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from train_procgen.arrays import Array

TRAIN, TEST = "train", "test"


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
    name: str
    game: str
    setup: dict[str, Any]  # runs that agree in this are seeds of one experiment
    series: dict[str, Series]  # TRAIN, TEST or both

    @property
    def published(self) -> bool:
        """Whether it is one of OpenAI's, which have a few points that are already smoothed."""
        return "published" in self.setup

    @property
    def start(self) -> int:
        return int(min(series.steps[0] for series in self.series.values()))

    @property
    def end(self) -> int:
        return int((self.series.get(TRAIN) or self.series[TEST]).steps[-1])

    def smoothed(self, window: int) -> "Run":
        if self.published:
            return self
        return replace(self, series={s: each.smoothed(window) for s, each in self.series.items()})

    def until(self, steps: float) -> "Run | None":
        cuts = {split: each.where(each.steps <= steps) for split, each in self.series.items()}
        series = {split: cut for split, cut in cuts.items() if cut}
        return replace(self, series=series) if series else None


def shared_steps(several: list[Series]) -> Array:
    """The logged steps in the range that all of the series cover."""
    steps = np.unique(np.concatenate([series.steps for series in several]))
    start, end = max(s.steps[0] for s in several), min(s.steps[-1] for s in several)
    result: Array = steps[(start <= steps) & (steps <= end)]
    return result
