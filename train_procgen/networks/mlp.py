"""The MLP trunk of OpenAI Baselines: two tanh layers."""

from __future__ import annotations

import math

import numpy as np

from train_procgen.networks.spec import NetworkSpec, orthogonal
from train_procgen.runtime.backend import tf


class Mlp:
    def __init__(self, spec: NetworkSpec, rng: np.random.Generator) -> None:
        self.latent, self._has_pixels = spec.latent, spec.dtype == "uint8"
        self.variables = {
            name: tf.Variable(
                orthogonal(shape, math.sqrt(2), rng) if shape[1:] else tf.zeros(shape)
            )
            for name, shape in spec.mlp_shapes().items()
        }

    def __call__(self, obs: tf.Tensor, *_: object) -> tf.Tensor:
        x = tf.reshape(tf.cast(obs, tf.float32), [-1, self.variables["mlp_fc0/w"].shape[0]])
        if self._has_pixels:  # even if a regularizer or an add-on has converted them to floats
            x /= 255
        for layer in ("mlp_fc0", "mlp_fc1"):
            x = tf.tanh(tf.matmul(x, self.variables[f"{layer}/w"]) + self.variables[f"{layer}/b"])
        return x
