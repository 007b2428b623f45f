"""The network: a trunk, an optional LSTM, a policy head and a value head.

Everything after the trunk is float32, whatever the precision of the convolutions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property, reduce

import numpy as np

from train_procgen.arrays import Array, Batch
from train_procgen.config.network import MLP
from train_procgen.moments import Moments
from train_procgen.networks.distributions import Categorical, Distribution, Gaussian
from train_procgen.networks.impala import Impala
from train_procgen.networks.keras_module import KerasTrunk, TrunkFunction
from train_procgen.networks.lstm import run_lstm
from train_procgen.networks.mlp import Mlp
from train_procgen.networks.spec import NetworkSpec, check_arrays, orthogonal
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

_GAINS = {"lstm/wx": 1.0, "lstm/wh": 1.0, "pi/w": 0.01, "vf/w": 1.0}


class Network:
    """`variables` has every weight by name, and `trainable` those that a learner may change."""

    def __init__(
        self,
        spec: NetworkSpec,
        compute: Compute,
        rng: np.random.Generator,
        make_trunk: TrunkFunction | None = None,
    ) -> None:
        self.trunk: KerasTrunk | Impala | Mlp
        with tf.device(compute.device):
            if make_trunk:
                self.trunk = KerasTrunk(make_trunk, spec, compute, rng)
            else:
                self.trunk = Mlp(spec, rng) if spec.trunk == MLP else Impala(spec, compute, rng)
            self.spec = dataclasses.replace(spec, latent=self.trunk.latent)
            self.variables = self.trunk.variables | {
                name: tf.Variable(
                    orthogonal(shape, _GAINS[name], rng) if len(shape) > 1 else tf.zeros(shape)
                )
                for name, shape in self.spec.head_shapes().items()
            }
        frozen = getattr(self.trunk, "frozen", ())
        self.trainable = {name: v for name, v in self.variables.items() if name not in frozen}
        self.distribution: type[Distribution] = Gaussian if spec.continuous else Categorical
        self.normalizer = ObsNormalizer(spec)

    def __call__(self, batch: Batch) -> Outputs:
        """Run on "obs", with the batch's "dropout_keys", "states" and "masks" if it has them."""
        return Outputs(self, batch)

    def initial_states(self, count: int) -> Array | None:
        return np.zeros((count, 2 * self.spec.lstm), np.float32) if self.spec.lstm else None

    def get_weights(self) -> dict[str, Array]:
        """Copy the weights. The statistics of the observations count as weights."""
        moments = map(np.array, self.normalizer.moments)
        statistics = dict(zip(self.spec.statistics_shapes(), moments, strict=False))
        return {name: v.numpy() for name, v in self.variables.items()} | statistics

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        statistics = self.spec.statistics_shapes()
        check_arrays(weights, {n: tuple(v.shape) for n, v in self.variables.items()} | statistics)
        for name, variable in self.variables.items():
            variable.assign(weights[name])
        if statistics:
            self.normalizer.moments = Moments(*(weights[n].astype(np.float64) for n in statistics))


class Outputs:
    """The network's outputs for a batch, as tensors. Each is computed when it is first read."""

    def __init__(self, network: Network, batch: Batch) -> None:
        self._network, self._batch = network, batch

    def forward(self, obs: tf.Tensor) -> Outputs:
        """The outputs for other observations, under the same dropout masks and LSTM states."""
        return Outputs(self._network, self._batch | {"obs": obs})

    @cached_property
    def latent(self) -> tf.Tensor:
        """The trunk's features, as [sample, latent]."""
        features = self._network.trunk(self._batch["obs"], self._batch.get("dropout_keys"))
        return tf.cast(features, tf.float32)

    @cached_property
    def states(self) -> tf.Tensor:
        """The LSTM's state after each sample."""
        states, masks = self._batch["states"], self._batch.get("masks")
        return run_lstm(self._network.variables, self.latent, states, masks)

    @cached_property
    def logits(self) -> tf.Tensor:
        """The policy's logits. For continuous actions: the means, then the log deviations."""
        logits = self._heads[:, :-1]
        if not self._network.spec.continuous:
            return logits
        return tf.concat([logits, tf.zeros_like(logits) + self._network.variables["pi/logstd"]], 1)

    @cached_property
    def values(self) -> tf.Tensor:
        return self._heads[:, -1]

    @cached_property
    def policy(self) -> Distribution:
        return self._network.distribution(self.logits)

    @cached_property
    def _heads(self) -> tf.Tensor:
        """Both heads in one matrix product."""
        variables, units = self._network.variables, self._network.spec.lstm
        features = self.states[:, units:] if units else self.latent
        kernel, bias = (tf.concat([variables[f"pi/{p}"], variables[f"vf/{p}"]], -1) for p in "wb")
        return tf.matmul(features, kernel) + bias


class ObsNormalizer:
    """Standardises observations by running statistics, if the network asks for that."""

    def __init__(self, spec: NetworkSpec) -> None:
        self._is_on = spec.normalize_obs
        self.moments = self._shared = Moments(np.zeros(spec.input_shape), np.ones(spec.input_shape))
        self._unshared: list[Moments] = []

    def __call__(self, obs: Array) -> Array:
        if not self._is_on:
            return obs
        return self.moments.in_deviations(obs - self.moments.mean).astype(np.float32)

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
