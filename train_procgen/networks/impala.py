"""The convolutional trunk of IMPALA (Espeholt et al., arXiv 1802.01561), as baselines builds it.

Impoola (Trumpp et al., arXiv 2503.05546) averages its last feature map over space.
"""

from __future__ import annotations

import numpy as np

from train_procgen.config.network import IMPOOLA
from train_procgen.networks.dropout import drop
from train_procgen.networks.layouts import ChannelsLast, Layout
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE, NetworkSpec, glorot_uniform
from train_procgen.networks.winograd import Winograd
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

_WINOGRAD_DEPTH = 32  # with fewer channels, its transforms cost about what it saves


class Impala:
    """Two trunks with different values of `first_place` get different dropout masks."""

    def __init__(
        self, spec: NetworkSpec, compute: Compute, rng: np.random.Generator, first_place: int = 0
    ) -> None:
        self._first_place = first_place
        self.latent = spec.latent
        self.variables = {
            name: tf.Variable(glorot_uniform(shape, rng) if len(shape) > 1 else tf.zeros(shape))
            for name, shape in spec.impala_shapes().items()
        }
        self._depths, self._averages = spec.depths, spec.trunk == IMPOOLA
        self._dtype = tf.as_dtype(compute.precision)
        self._winograd = compute.winograd and Winograd.fits(spec.input_shape, len(spec.depths))

    def __call__(self, obs: tf.Tensor, dropout_keys: tf.Tensor | None) -> tf.Tensor:
        layout: Layout = ChannelsLast()
        x = tf.cast(tf.cast(obs, tf.float32) / 255, self._dtype)
        for stage, depth in enumerate(self._depths):
            first = stage * CONVOLUTIONS_PER_STAGE
            x = layout.convolve_and_pool(x, *self._layer(first))
            if self._winograd and depth >= _WINOGRAD_DEPTH and isinstance(layout, ChannelsLast):
                layout = Winograd()
                x = layout.enter(x)
            for block in (first + 1, first + 3):
                hidden = tf.nn.relu(layout.convolve(tf.nn.relu(x), *self._layer(block)))
                if dropout_keys is not None:
                    hidden = drop(hidden, dropout_keys, self._first_place + block, layout)
                x = layout.convolve(hidden, *self._layer(block + 1)) + x
        # The dense layer has most of the weights and 2% of the work, so it stays in float32.
        flat = tf.cast(tf.nn.relu(layout.leave(x)), tf.float32)
        if self._averages:
            pixels = flat.shape[1] // self._depths[-1]
            flat = tf.reduce_mean(tf.reshape(flat, [-1, pixels, self._depths[-1]]), axis=1)
        kernel, bias = self._layer(len(self._depths) * CONVOLUTIONS_PER_STAGE, tf.float32)
        return tf.nn.relu(tf.nn.bias_add(tf.matmul(flat, kernel), bias))

    def _layer(self, index: int, dtype: tf.DType | None = None) -> list[tf.Tensor]:
        parts = [self.variables[f"layer_{index}/{part}"] for part in ("kernel", "bias")]
        return [tf.cast(tf.convert_to_tensor(part), dtype or self._dtype) for part in parts]
