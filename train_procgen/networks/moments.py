"""Running means and variances, as baselines' RunningMeanStd keeps them, and their use on inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from train_procgen.arrays import Array
from train_procgen.networks.spec import NetworkSpec
from train_procgen.runtime.backend import tf


class Moments(NamedTuple):
    """The moments of numbers or of arrays, in float64. The defaults are the starting values."""

    mean: Any = 0.0
    variance: Any = 1.0
    weight: Any = 1e-4  # the number of samples

    @classmethod
    def of(cls, batch: Array) -> Moments:
        return cls(batch.mean(0, dtype=np.float64), batch.var(0, dtype=np.float64), len(batch))

    def pooled(self, other: Moments) -> Moments:
        """The moments of both sets of samples together, by Chan's formula."""
        share, shift = other.weight / (self.weight + other.weight), other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        variance = within + share * (1 - share) * shift**2
        return Moments(self.mean + share * shift, variance, self.weight + other.weight)

    def in_deviations(self, values: Array) -> Array:
        """Divide `values` by the standard deviation, and clip them to ±10."""
        scaled: Array = values.astype(np.float64) / np.sqrt(self.variance + 1e-8)
        return scaled.clip(-10, 10)


class ObsNormalizer:
    """Normalizes observations by running statistics, if the network asks for that."""

    def __init__(self, spec: NetworkSpec) -> None:
        self._is_on = spec.normalize_obs
        self.moments = self._shared = Moments(np.zeros(spec.input_shape), np.ones(spec.input_shape))
        self._unshared: list[Moments] = []

    def __call__(self, obs: Array) -> Array:
        if not self._is_on:
            return obs
        return self.moments.in_deviations(obs - self.moments.mean).astype(np.float32)

    def on_tensor(self, obs: tf.Tensor) -> tf.Tensor:
        """The same in TensorFlow's operations, for gradients and for an exported model."""
        if not self._is_on:
            return obs
        mean, deviation = self.moments.mean, np.sqrt(self.moments.variance + 1e-8)
        scaled = (tf.cast(obs, tf.float64) - mean) / deviation
        return tf.cast(tf.clip_by_value(scaled, -10, 10), tf.float32)

    def update(self, obs: Array) -> None:
        if self._is_on:
            self._shared = self._shared if self._unshared else self.moments
            self._unshared.append(Moments.of(obs))
            self.moments = self.moments.pooled(self._unshared[-1])

    def pool(self, gather: Callable[[Moments], list[Moments]]) -> None:
        """Take in what the other learners have seen. `gather` returns every learner's moments."""
        if self._is_on:
            seen, self._unshared = gather(reduce(Moments.pooled, self._unshared)), []
            self.moments = reduce(Moments.pooled, seen, self._shared)
