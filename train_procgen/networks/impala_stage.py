"""`ImpalaStage`, the public Keras layer. Importing this module loads Keras."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from train_procgen.errors import UsageError
from train_procgen.networks.spec import CONVOLUTIONS_PER_STAGE
from train_procgen.networks.trunk_stages import apply_stage
from train_procgen.runtime.backend import tf


class ImpalaStage(tf.keras.layers.Layer):  # type: ignore[misc]
    """One stage of IMPALA: a convolution, a max-pool with stride 2, and two residual blocks.

    It maps [batch, height, width, channels] to [batch, height / 2, width / 2, depth], with the
    sides rounded up. It neither scales its input nor applies a ReLU to its output. Its weights are
    the kernel and then the bias of each of its five convolutions.

    In a run's trunk, it is computed by the C kernel wherever the built-in IMPALA would be.
    Anywhere else, it is computed by TensorFlow's operations.
    """

    def __init__(self, depth: int, **options: Any) -> None:
        if not isinstance(depth, Integral) or int(depth) < 1:
            raise UsageError(f"ImpalaStage takes one stage's number of channels, not {depth!r}")
        super().__init__(**options)
        self.depth: int = int(depth)
        self.input_spec = tf.keras.layers.InputSpec(ndim=4)
        # These layers only hold the weights, under Keras's usual names. They are never called.
        self._convolutions: list[Any] = [
            tf.keras.layers.Conv2D(
                self.depth, 3, padding="same", dtype=self.dtype_policy, trainable=self.trainable
            )
            for _ in range(CONVOLUTIONS_PER_STAGE)
        ]

    def build(self, input_shape: Sequence[int | None]) -> None:
        for index, convolution in enumerate(self._convolutions):
            convolution.build(self.compute_output_shape(input_shape) if index else input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        weights = [tf.cast(weight.value, self.compute_dtype) for weight in self.weights]
        return apply_stage(tf.cast(inputs, self.compute_dtype), weights)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        batch, *sides, _ = input_shape
        return (batch, *(side and -(-side // 2) for side in sides), self.depth)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "depth": self.depth}
