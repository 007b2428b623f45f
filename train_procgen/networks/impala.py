"""The convolutional trunk of IMPALA (Espeholt et al., arXiv 1802.01561), as baselines builds it.

Impoola (Trumpp et al., arXiv 2503.05546) adds global average pooling of the last feature map.
"""

from __future__ import annotations

import numpy as np

from train_procgen.networks.compute import Compute
from train_procgen.networks.convolutions import convolutions
from train_procgen.networks.kernel.library import path_of
from train_procgen.networks.native import NativeConvolutions
from train_procgen.networks.spec import NetworkSpec, glorot_uniform
from train_procgen.runtime.backend import tf
from train_procgen.settings.network import IMPOOLA


class Impala:
    """The IMPALA or Impoola trunk. Trunks with different `first_place` get different dropout."""

    def __init__(
        self, spec: NetworkSpec, compute: Compute, rng: np.random.Generator, first_place: int = 0
    ) -> None:
        self.latent = spec.latent
        self.variables = {
            name: tf.Variable(glorot_uniform(shape, rng) if len(shape) > 1 else tf.zeros(shape))
            for name, shape in spec.impala_shapes().items()
        }
        self._averages, self._first_place = spec.trunk == IMPOOLA, first_place
        self._dtype = tf.bfloat16 if compute.precision == "bfloat16" else tf.float32
        path = compute.instructions and path_of(compute.instructions)
        self._fold = spec.space_to_depth
        self._native = NativeConvolutions(path, fold=self._fold) if path else None

    def __call__(self, obs: tf.Tensor, dropout_keys: tf.Tensor | None, portable: bool) -> tf.Tensor:
        """Return the features, [sample, latent]. With `portable`, never use the C kernel."""
        *layers, kernel, bias = map(tf.convert_to_tensor, self.variables.values())
        if self._native and not portable:
            x = self._native(obs, layers, dropout_keys, self._first_place)
        else:
            weights = [tf.cast(weight, self._dtype) for weight in layers]
            x = convolutions(obs, weights, dropout_keys, self._first_place, self._fold)
        # The dense layer has most of the weights and 2% of the work, so it stays in float32.
        _, height, width, depth = x.shape
        flat = tf.cast(tf.nn.relu(tf.reshape(x, [-1, height * width * depth])), tf.float32)
        if self._averages:
            flat = tf.reduce_mean(tf.reshape(flat, [-1, height * width, depth]), axis=1)
        return tf.nn.relu(tf.nn.bias_add(tf.matmul(flat, kernel), bias))
