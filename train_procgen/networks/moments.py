"""A running mean and population variance, as baselines' RunningMeanStd keeps them."""

from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array


class Moments(NamedTuple):
    """The moments of numbers or of arrays, in float64. The defaults are the starting values."""

    mean: Any = 0.0
    variance: Any = 1.0
    weight: Any = 1e-4  # the number of samples

    @classmethod
    def of(cls, batch: Array) -> "Moments":
        return cls(batch.mean(0, dtype=np.float64), batch.var(0, dtype=np.float64), len(batch))

    def pooled(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples together, by Chan's formula."""
        share, shift = other.weight / (self.weight + other.weight), other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        variance = within + share * (1 - share) * shift**2
        return Moments(self.mean + share * shift, variance, self.weight + other.weight)

    def in_deviations(self, values: Array) -> Array:
        """Divide `values` by the standard deviation, and clip them to ±10."""
        scaled: Array = values.astype(np.float64) / np.sqrt(self.variance + 1e-8)
        return scaled.clip(-10, 10)
