"""How activations are laid out in memory, and the convolution and pooling that go with that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from train_procgen.arrays import Array
from train_procgen.parallel.backend import tf


class Layout(Protocol):
    def leave(self, x: tf.Tensor) -> tf.Tensor:
        """Convert from this layout to [batch, height x width x channel]."""

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        """A 3x3 convolution with SAME padding."""

    def convolve_and_pool(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        """A 3x3 convolution, then a 3x3 max-pool with stride 2."""

    def per_sample(self, values: tf.Tensor) -> tf.Tensor:
        """Make a value per sample broadcast against activations."""

    def per_element(self, draw: Callable[[int], Array], like: tf.Tensor) -> Array:
        """Draw height x width x channel values, in that order, to broadcast against `like`."""


class ChannelsLast:
    """[batch, height, width, channel], with TensorFlow's own convolution."""

    def leave(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, x.shape[1:].num_elements()])

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)

    def convolve_and_pool(self, x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return tf.nn.max_pool2d(self.convolve(x, kernel, bias), 3, 2, "SAME")

    def per_sample(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, 1, 1, 1])

    def per_element(self, draw: Callable[[int], Array], like: tf.Tensor) -> Array:
        return draw(like.shape[1:].num_elements()).reshape(1, *like.shape[1:])
