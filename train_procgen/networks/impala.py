"""The convolutional trunk of IMPALA (Espeholt et al., arXiv 1802.01561), as baselines builds it."""

import numpy as np

from train_procgen.networks.dropout import drop
from train_procgen.networks.layouts import ChannelsLast, Layout
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE, NetworkSpec, glorot_uniform
from train_procgen.networks.winograd import Winograd
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute


class Impala:
    def __init__(self, spec: NetworkSpec, compute: Compute, rng: np.random.Generator) -> None:
        self.latent = spec.latent
        self.variables = {
            name: tf.Variable(glorot_uniform(shape, rng) if len(shape) > 1 else tf.zeros(shape))
            for name, shape in spec.impala_shapes().items()
        }
        self._stages = len(spec.depths)
        self._dtype = tf.as_dtype(compute.precision)
        tiled = compute.winograd and Winograd.fits(spec.frame_shape, self._stages)
        self._layout: Layout = Winograd() if tiled else ChannelsLast()

    def __call__(self, frames: tf.Tensor, dropout_keys: tf.Tensor | None) -> tf.Tensor:
        layout = self._layout
        x = tf.cast(tf.cast(frames, tf.float32) / 255, self._dtype)
        for stage in range(self._stages):
            first = stage * CONVOLUTIONS_PER_STAGE
            if stage == 0:  # with three channels there is too little to multiply for Winograd
                x = layout.enter(ChannelsLast().convolve_and_pool(x, *self._layer(first)))
            else:
                x = layout.convolve_and_pool(x, *self._layer(first))
            for block in (first + 1, first + 3):
                hidden = tf.nn.relu(layout.convolve(tf.nn.relu(x), *self._layer(block)))
                if dropout_keys is not None:
                    hidden = drop(hidden, dropout_keys, block, layout)
                x = layout.convolve(hidden, *self._layer(block + 1)) + x
        kernel, bias = self._layer(self._stages * CONVOLUTIONS_PER_STAGE)
        return tf.nn.relu(tf.nn.bias_add(tf.matmul(tf.nn.relu(layout.leave(x)), kernel), bias))

    def _layer(self, index: int) -> list[tf.Tensor]:
        parts = (self.variables[f"layer_{index}/{part}"] for part in ("kernel", "bias"))
        return [tf.cast(tf.convert_to_tensor(part), self._dtype) for part in parts]
