"""The convolutional trunk of IMPALA (Espeholt et al., arXiv 1802.01561), as baselines builds it.

Impoola (Trumpp et al., arXiv 2503.05546) adds global average pooling of the last feature map.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from train_procgen.networks.compute import Compute
from train_procgen.networks.dropout import drop
from train_procgen.networks.kernel.library import path_of
from train_procgen.networks.native import NativeConvolutions
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE, NetworkSpec, glorot_uniform
from train_procgen.runtime.backend import tf
from train_procgen.settings.network import IMPOOLA


def convolutions(
    obs: tf.Tensor,
    weights: Sequence[tf.Tensor],
    dropout_keys: tf.Tensor | None,
    first_place: int = 0,
    fold: int = 1,
) -> tf.Tensor:
    """Divide the frames `obs` by 255, fold them and apply `stages`, in the dtype of `weights`."""
    dtype = weights[0].dtype
    x = tf.cast(tf.cast(obs, tf.float64 if dtype == tf.float64 else tf.float32) / 255, dtype)
    return stages(space_to_depth(x, fold), weights, dropout_keys, first_place)


def space_to_depth(x: tf.Tensor, fold: int) -> tf.Tensor:
    """Make each square of `fold` x `fold` pixels one pixel, with all their channels."""
    if fold == 1:
        return x
    _, height, width, channels = x.shape
    rows = tf.reshape(x, [-1, fold, width // fold, fold * channels])
    squares = tf.transpose(rows, [0, 2, 1, 3])
    return tf.reshape(squares, [-1, height // fold, width // fold, fold * fold * channels])


def stages(
    x: tf.Tensor,
    weights: Sequence[tf.Tensor],
    dropout_keys: tf.Tensor | None = None,
    first_place: int = 0,
) -> tf.Tensor:
    """Apply one or more of IMPALA's stages to `x`, [sample, height, width, channel].

    `weights` has each layer's kernel and then its bias. This function is the reference
    implementation: the C kernel computes the same result, and is tested against it.
    """

    def convolve(x: tf.Tensor, layer: int) -> tf.Tensor:
        return tf.nn.bias_add(
            tf.nn.conv2d(x, weights[2 * layer], 1, "SAME"), weights[2 * layer + 1]
        )

    for first in range(0, len(weights) // 2, CONVOLUTIONS_PER_STAGE):
        x = tf.nn.max_pool2d(convolve(x, first), 3, 2, "SAME")
        for layer in (first + 1, first + 3):
            hidden = tf.nn.relu(convolve(tf.nn.relu(x), layer))
            if dropout_keys is not None:
                hidden = drop(hidden, dropout_keys, first_place + layer)
            x = convolve(hidden, layer + 1) + x
    return x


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
        fold = spec.space_to_depth
        self._convolutions = partial(convolutions, fold=fold)
        self._native = NativeConvolutions(path, self._convolutions, fold=fold) if path else None

    def __call__(self, obs: tf.Tensor, dropout_keys: tf.Tensor | None, portable: bool) -> tf.Tensor:
        """Return the features, [sample, latent]. With `portable`, never use the C kernel."""
        *layers, kernel, bias = map(tf.convert_to_tensor, self.variables.values())
        if self._native and not portable:
            x = self._native(obs, layers, dropout_keys, self._first_place)
        else:
            weights = [tf.cast(weight, self._dtype) for weight in layers]
            x = self._convolutions(obs, weights, dropout_keys, self._first_place)
        # The dense layer has most of the weights and 2% of the work, so it stays in float32.
        _, height, width, depth = x.shape
        flat = tf.cast(tf.nn.relu(tf.reshape(x, [-1, height * width * depth])), tf.float32)
        if self._averages:
            flat = tf.reduce_mean(tf.reshape(flat, [-1, height * width, depth]), axis=1)
        return tf.nn.relu(tf.nn.bias_add(tf.matmul(flat, kernel), bias))
