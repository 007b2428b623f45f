"""IMPALA's convolutional stages in TensorFlow's operations. native.py runs them in C."""

from __future__ import annotations

from collections.abc import Sequence

from train_procgen.networks.dropout import drop
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE
from train_procgen.runtime.backend import tf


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
    return tf.nn.space_to_depth(x, fold) if fold > 1 else x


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
