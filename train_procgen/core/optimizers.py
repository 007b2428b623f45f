"""Gradient clipping, then Adam or RMSprop in TensorFlow 1's form, on one flat gradient."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.config.algorithm import OPTIMIZER_SLOTS
from train_procgen.networks.spec import check_arrays
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

BETA1, BETA2, DECAY, EPSILON = 0.9, 0.999, 0.99, 1e-5
Step = tuple["tf.Tensor", list["tf.Tensor"]]  # what to subtract from the weights, and new slots


def adam(gradient: tf.Tensor, lr: tf.Tensor, t: tf.Tensor, slots: list[tf.Variable]) -> Step:
    """Adam's step: lr * sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + epsilon).

    Epsilon is added before the bias correction, not after it as in PyTorch. At 1e-5 that changes
    the first steps by more than half.
    """
    m, v = slots
    rate = lr * tf.cast(tf.sqrt(1 - BETA2**t) / (1 - BETA1**t), tf.float32)
    m, v = m + (1 - BETA1) * (gradient - m), v + (1 - BETA2) * (tf.square(gradient) - v)
    return rate * m / (tf.sqrt(v) + EPSILON), [m, v]


def rmsprop(gradient: tf.Tensor, lr: tf.Tensor, t: tf.Tensor, slots: list[tf.Variable]) -> Step:
    """RMSprop's step, without momentum: lr * gradient / sqrt(mean square + epsilon)."""
    mean_square = slots[0] + (1 - DECAY) * (tf.square(gradient) - slots[0])
    return lr * gradient / tf.sqrt(mean_square + EPSILON), [mean_square]


class Optimizer:
    """Applies flat gradients to `variables`. `kind` is a key of OPTIMIZER_SLOTS."""

    def __init__(
        self,
        variables: Mapping[str, tf.Variable],
        compute: Compute,
        kind: str,
        max_norm: float | None,
    ) -> None:
        self._device, self._starts = compute.device, OPTIMIZER_SLOTS[kind]
        self._shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        self._sizes = sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        rule = {"adam": adam, "rmsprop": rmsprop}[kind]
        with tf.device(self._device):
            self._slots = {
                k: tf.Variable(tf.fill([sum(sizes)], x)) for k, x in self._starts.items()
            }
            self._step = step = tf.Variable(0, dtype=tf.float64)
        slots = list(self._slots.values())

        def apply(flat: tf.Tensor, lr: tf.Tensor) -> tf.Tensor:
            gradient, stats = flat[: sum(sizes)], flat[sum(sizes) :]
            norm = tf.norm(gradient)
            if max_norm is not None:
                gradient *= max_norm / tf.maximum(norm, max_norm)
            t = step + 1
            change, new_slots = rule(gradient, lr, t, slots)
            finite = tf.math.is_finite(norm + tf.reduce_sum(stats) + tf.reduce_sum(change))
            for state, new in zip([*slots, step], [*new_slots, t], strict=True):
                state.assign(tf.where(finite, new, state))
            parts = tf.split(tf.where(finite, change, 0.0), sizes)
            for variable, part in zip(variables.values(), parts, strict=True):
                variable.assign_sub(tf.reshape(part, variable.shape))
            return finite

        self._apply = tf.function(apply, autograph=False, jit_compile=compute.xla)

    def apply(self, gradient_and_stats: Array | tf.Tensor, lr: float) -> tf.Tensor:
        """Take one step, unless the buffer holds anything non-finite. Return whether it did.

        The answer stays on the device, so that a GPU is not waited for after each minibatch.
        """
        with tf.device(self._device):
            return self._apply(gradient_and_stats, np.array(lr, np.float32))

    def export_state(self) -> State:
        def by_name(slot: tf.Variable) -> dict[str, Array]:
            parts = np.split(slot.numpy(), np.cumsum(self._sizes)[:-1])
            named = zip(self._shapes.items(), parts, strict=True)
            return {name: part.reshape(shape) for (name, shape), part in named}

        slots = {key: by_name(slot) for key, slot in self._slots.items()}
        return {"step": int(self._step.numpy()), **slots}

    def restore_state(self, state: State | None) -> None:
        """Given None, or the state of another kind of optimizer, it starts afresh."""
        if state is None or not self._slots.keys() <= state.keys():
            self._step.assign(0)
            for key, slot in self._slots.items():
                slot.assign(tf.fill(slot.shape, self._starts[key]))
            return
        self._step.assign(state["step"])
        for key, slot in self._slots.items():
            check_arrays(state[key], self._shapes)
            slot.assign(np.concatenate([state[key][name].ravel() for name in self._shapes]))
