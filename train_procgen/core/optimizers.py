"""The optimizers: `Optimizer`, which a user may subclass, and the built-in ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from train_procgen.networks.spec import PARTS_PREFIX
from train_procgen.runtime.backend import tf
from train_procgen.settings.options import convert, options_of
from train_procgen.settings.training import TrainConfig

Slots = dict[str, "tf.Tensor"]
Step = tuple["tf.Tensor", Slots]
BETA1, BETA2, DECAY = 0.9, 0.999, 0.99


class Optimizer:
    """A rule that turns a gradient into a change of the weights.

    `slots` names the arrays that the rule keeps for each variable, with their initial values. The
    run saves and restores them. `config` has the run's settings, and `epsilon` is the learner's.
    """

    slots: ClassVar[Mapping[str, float]] = {}
    _flag = "optimizer"
    _is_elementwise = False  # then `step` is called once, on all variables as one flat vector
    _clip_padding = 0.0  # added to the gradient's norm before it is clipped

    def __init__(self, config: TrainConfig, epsilon: float) -> None:
        self.config, self.epsilon = config, epsilon
        values = config.part_options or {}
        for name, field in options_of(type(self)).items():
            setattr(self, name, convert(field, values.get(name, field.default)))

    def step(
        self,
        name: str,
        gradient: tf.Tensor,
        weights: tf.Tensor,
        slots: Slots,
        lr: tf.Tensor,
        count: tf.Tensor,
    ) -> Step:
        """Return what to subtract from the variable `name`, and the new values of all its slots.

        `gradient`, which is already clipped, `weights` and each slot have the variable's shape.
        `lr` and `count` are scalars, and `count` is 1 in the first step. This method is traced
        once, so it must use TensorFlow's operations and assign to nothing.
        """
        raise NotImplementedError


class Adam(Optimizer):
    """Adam in TensorFlow's form, which adds epsilon before the bias correction.

    change = lr * sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + epsilon)
    """

    slots: ClassVar = {"m": 0.0, "v": 0.0}
    _is_elementwise = True

    def step(
        self, name: str, gradient: Any, weights: Any, slots: Slots, lr: Any, count: Any
    ) -> Step:
        count = tf.cast(count, tf.float64)
        rate = lr * tf.cast(tf.sqrt(1 - BETA2**count) / (1 - BETA1**count), tf.float32)
        m = slots["m"] + (1 - BETA1) * (gradient - slots["m"])
        v = slots["v"] + (1 - BETA2) * (tf.square(gradient) - slots["v"])
        return rate * m / (tf.sqrt(v) + self._epsilon_at(count)), {"m": m, "v": v}

    def _epsilon_at(self, count: tf.Tensor) -> Any:
        return self.epsilon


class TorchAdam(Adam):
    """PyTorch adds epsilon after the bias correction. At 1e-5, the first steps differ by half."""

    _clip_padding = 1e-6

    def _epsilon_at(self, count: tf.Tensor) -> Any:
        return self.epsilon * tf.cast(tf.sqrt(1 - BETA2**count), tf.float32)


class RMSprop(Optimizer):
    """RMSprop without momentum: change = lr * gradient / sqrt(mean square + epsilon)."""

    slots: ClassVar = {"mean_square": 1.0}
    _is_elementwise = True

    def step(
        self, name: str, gradient: Any, weights: Any, slots: Slots, lr: Any, count: Any
    ) -> Step:
        mean_square = slots["mean_square"]
        mean_square = mean_square + (1 - DECAY) * (tf.square(gradient) - mean_square)
        return lr * gradient / tf.sqrt(mean_square + self.epsilon), {"mean_square": mean_square}


class Muon(Adam):
    """Muon (Jordan et al., 2024) for the kernels of the trunk, and Adam for biases and heads.

    A kernel, as a matrix of [inputs, outputs], moves along its orthogonalized Nesterov momentum.
    The step is scaled to about the size of Adam's, so that one learning rate suits both.
    """

    _is_elementwise = False

    def step(
        self, name: str, gradient: Any, weights: Any, slots: Slots, lr: Any, count: Any
    ) -> Step:
        if gradient.shape.rank < 2 or name.startswith(("pi/", "vf/", PARTS_PREFIX)):
            return super().step(name, gradient, weights, slots, lr, count)
        m = BETA1 * slots["m"] + (1 - BETA1) * gradient
        matrix = tf.reshape(BETA1 * m + (1 - BETA1) * gradient, [-1, gradient.shape[-1]])
        direction = tf.reshape(orthogonalized(matrix), gradient.shape)
        return lr * 0.2 * math.sqrt(max(matrix.shape)) * direction, slots | {"m": m}


def orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """Bring all singular values near 1, by five steps of a Newton-Schulz iteration."""
    if matrix.shape[0] < matrix.shape[1]:  # the same result from smaller products
        return tf.transpose(orthogonalized(tf.transpose(matrix)))
    # The momentum of a layer without a gradient shrinks toward 0. Without a floor, that layer would
    # go on taking full steps, until the squares in the norm underflow and the iteration diverges.
    x = matrix / tf.maximum(tf.norm(matrix), 1e-7)
    for _ in range(5):
        square = tf.matmul(x, x, transpose_a=True)
        x = 3.4445 * x + x @ (-4.7750 * square + 2.0315 * square @ square)
    return x
