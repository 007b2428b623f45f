"""A trunk with a policy head and a value head. Weights and heads are always float32."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from train_procgen.arrays import Array
from train_procgen.networks.custom import CustomTrunk, NetworkFunction
from train_procgen.networks.impala import Impala
from train_procgen.networks.spec import NetworkSpec, check_arrays, orthogonal
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

_HEAD_GAINS = {"pi/w": 0.01, "vf/w": 1.0}


class Policy:
    def __init__(
        self,
        spec: NetworkSpec,
        compute: Compute,
        rng: np.random.Generator,
        make_trunk: NetworkFunction | None = None,
    ) -> None:
        with tf.device(compute.device):
            self._trunk = (
                CustomTrunk(make_trunk, spec, compute, rng)
                if make_trunk
                else Impala(spec, compute, rng)
            )
            self.spec = dataclasses.replace(spec, latent=self._trunk.latent)
            self.variables = self._trunk.variables | {
                name: tf.Variable(
                    orthogonal(shape, _HEAD_GAINS[name], rng) if len(shape) > 1 else tf.zeros(shape)
                )
                for name, shape in self.spec.head_shapes().items()
            }
        frozen = getattr(self._trunk, "frozen", ())
        self.trainable = {name: v for name, v in self.variables.items() if name not in frozen}

    def __call__(self, frames: tf.Tensor, dropout_keys: tf.Tensor | None) -> tf.Tensor:
        """[batch, actions + 1]: the logits, then the value. One tensor leaves a device at once."""
        latent = tf.cast(self._trunk(frames, dropout_keys), tf.float32)
        kernel, bias = (
            tf.concat([self.variables[f"pi/{part}"], self.variables[f"vf/{part}"]], -1)
            for part in "wb"
        )
        return tf.matmul(latent, kernel) + bias

    def get_weights(self) -> dict[str, Array]:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        check_arrays(weights, {name: tuple(v.shape) for name, v in self.variables.items()})
        for name, variable in self.variables.items():
            variable.assign(weights[name])
