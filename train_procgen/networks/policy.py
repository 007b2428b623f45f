"""A trunk, perhaps an LSTM, a policy head and a value head. All but the trunk is always float32."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from train_procgen.arrays import Array
from train_procgen.config.network import MLP
from train_procgen.moments import Moments
from train_procgen.networks.actions import Categorical, Distribution, Gaussian
from train_procgen.networks.custom import CustomTrunk, NetworkFunction
from train_procgen.networks.impala import Impala
from train_procgen.networks.lstm import run_lstm
from train_procgen.networks.mlp import Mlp
from train_procgen.networks.spec import NetworkSpec, check_arrays, orthogonal
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

_GAINS = {"lstm/wx": 1.0, "lstm/wh": 1.0, "pi/w": 0.01, "vf/w": 1.0}


class Output(NamedTuple):
    logits: tf.Tensor
    values: tf.Tensor
    latent: tf.Tensor  # the trunk's


class Policy:
    def __init__(
        self,
        spec: NetworkSpec,
        compute: Compute,
        rng: np.random.Generator,
        make_trunk: NetworkFunction | None = None,
    ) -> None:
        self._trunk: CustomTrunk | Impala | Mlp
        with tf.device(compute.device):
            if make_trunk:
                self._trunk = CustomTrunk(make_trunk, spec, compute, rng)
            else:
                self._trunk = Mlp(spec, rng) if spec.trunk == MLP else Impala(spec, compute, rng)
            self.spec = dataclasses.replace(spec, latent=self._trunk.latent)
            self.variables = self._trunk.variables | {
                name: tf.Variable(
                    orthogonal(shape, _GAINS[name], rng) if len(shape) > 1 else tf.zeros(shape)
                )
                for name, shape in self.spec.head_shapes().items()
            }
        frozen = getattr(self._trunk, "frozen", ())
        self.trainable = {name: v for name, v in self.variables.items() if name not in frozen}
        self.distribution: Distribution = Gaussian() if spec.continuous else Categorical()
        self.moments = Moments(np.zeros(spec.input_shape), np.ones(spec.input_shape))

    def scale(self, observations: Array) -> Array:
        """The network's input: standardised by `moments`, if it normalises observations."""
        if not self.spec.normalize_obs:
            return observations
        return self.moments.in_deviations(observations - self.moments.mean).astype(np.float32)

    def outputs(
        self,
        frames: tf.Tensor,
        dropout_keys: tf.Tensor | None,
        states: tf.Tensor | None,
        masks: tf.Tensor | None,
    ) -> tuple[Output, tf.Tensor | None]:
        """With the LSTM's states after each frame. `run_lstm` explains `states` and `masks`."""
        x = latent = tf.cast(self._trunk(frames, dropout_keys), tf.float32)
        if self.spec.lstm:
            states = run_lstm(self.variables, latent, states, masks)
            x = states[:, self.spec.lstm :]
        kernel, bias = (
            tf.concat([self.variables[f"pi/{part}"], self.variables[f"vf/{part}"]], -1)
            for part in "wb"
        )
        heads = tf.matmul(x, kernel) + bias
        logits = heads[:, :-1]
        if self.spec.continuous:
            logits = tf.concat([logits, tf.zeros_like(logits) + self.variables["pi/logstd"]], 1)
        return Output(logits, heads[:, -1], latent), states

    def __call__(
        self, frames: tf.Tensor, dropout_keys: tf.Tensor | None, states: tf.Tensor | None
    ) -> tf.Tensor:
        """One step as one tensor, which leaves a device at once: any state, logits, then value."""
        output, states = self.outputs(frames, dropout_keys, states, None)
        parts = [states, output.logits, output.values[:, None]]
        return tf.concat([part for part in parts if part is not None], axis=1)

    def get_weights(self) -> dict[str, Array]:
        """With the statistics of observations, which so go wherever the weights go."""
        statistics = zip(self.spec.statistics_shapes(), map(np.array, self.moments), strict=False)
        return {name: v.numpy() for name, v in self.variables.items()} | dict(statistics)

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        statistics = self.spec.statistics_shapes()
        check_arrays(
            weights, {name: tuple(v.shape) for name, v in self.variables.items()} | statistics
        )
        for name, variable in self.variables.items():
            variable.assign(weights[name])
        if statistics:
            self.moments = Moments(*(weights[name].astype(np.float64) for name in statistics))
