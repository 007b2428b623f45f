"""Gradient clipping, then Adam or RMSprop, on one flat gradient."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.networks.compute import Compute
from train_procgen.networks.spec import check_arrays
from train_procgen.runtime.backend import lean_call, tf

BETA1, BETA2, DECAY = 0.9, 0.999, 0.99
Step = tuple["tf.Tensor", list["tf.Tensor"]]  # what to subtract from the weights, and new slots


def adam(
    gradient: tf.Tensor, lr: tf.Tensor, t: tf.Tensor, slots: list[tf.Variable], epsilon: Any
) -> Step:
    """Adam's step: lr * sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + epsilon).

    This is TensorFlow's form, which adds epsilon before the bias correction.
    """
    m, v = slots
    rate = lr * tf.cast(tf.sqrt(1 - BETA2**t) / (1 - BETA1**t), tf.float32)
    m, v = m + (1 - BETA1) * (gradient - m), v + (1 - BETA2) * (tf.square(gradient) - v)
    return rate * m / (tf.sqrt(v) + epsilon), [m, v]


def torch_adam(
    gradient: tf.Tensor, lr: tf.Tensor, t: tf.Tensor, slots: list[tf.Variable], epsilon: Any
) -> Step:
    """PyTorch adds epsilon after the bias correction. At 1e-5, the first steps differ by half."""
    return adam(gradient, lr, t, slots, epsilon * tf.cast(tf.sqrt(1 - BETA2**t), tf.float32))


def rmsprop(
    gradient: tf.Tensor, lr: tf.Tensor, t: tf.Tensor, slots: list[tf.Variable], epsilon: Any
) -> Step:
    """RMSprop's step, without momentum: lr * gradient / sqrt(mean square + epsilon)."""
    mean_square = slots[0] + (1 - DECAY) * (tf.square(gradient) - slots[0])
    return lr * gradient / tf.sqrt(mean_square + epsilon), [mean_square]


_RULES = {"adam": adam, "torch_adam": torch_adam, "rmsprop": rmsprop}
# What each keeps for each weight, with its initial value.
_SLOTS = {"m": 0.0, "v": 0.0}, {"mean_square": 1.0}


class Optimizer:
    """Applies flat buffers: the gradient of `variables`, then the changes of `statistics`.

    `statistics` are weights that a forward pass updates, such as batch normalisation's.
    """

    def __init__(
        self,
        variables: Mapping[str, tf.Variable],
        statistics: Mapping[str, tf.Variable],
        compute: Compute,
        kind: str,
        max_norm: float | None,
        epsilon: float,
    ) -> None:
        self.variables, self.statistics = variables, statistics
        self._device, self._starts = compute.device, _SLOTS[kind == "rmsprop"]
        self._shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        self._sizes = sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        with tf.device(self._device):
            self._slots = {
                k: tf.Variable(tf.fill([sum(sizes)], x)) for k, x in self._starts.items()
            }
            self._step = step = tf.Variable(0, dtype=tf.float64)
        slots, changed = list(self._slots.values()), [*variables.values(), *statistics.values()]
        all_sizes = [int(np.prod(variable.shape)) for variable in changed]

        def apply(flat: tf.Tensor, lr: tf.Tensor) -> tf.Tensor:
            gradient, rest = flat[: sum(sizes)], flat[sum(sizes) :]
            norm = tf.norm(gradient)
            if max_norm is not None:
                padding = 1e-6 if kind == "torch_adam" else 0.0  # as PyTorch clips
                gradient *= max_norm / tf.maximum(norm + padding, max_norm)
            t = step + 1
            change, new_slots = _RULES[kind](gradient, lr, t, slots, epsilon)
            finite = tf.math.is_finite(norm + tf.reduce_sum(rest) + tf.reduce_sum(change))
            for state, new in zip([*slots, step], [*new_slots, t], strict=True):
                state.assign(tf.where(finite, new, state))
            if statistics:
                change = tf.concat([change, -flat[sum(sizes) : sum(all_sizes)]], 0)
            parts = tf.split(tf.where(finite, change, 0.0), all_sizes)
            for variable, part in zip(changed, parts, strict=True):
                variable.assign_sub(tf.reshape(part, variable.shape))
            return finite

        @cache
        def compiled_for(size: int) -> Any:
            function = tf.function(apply, autograph=False, jit_compile=compute.xla)
            return lean_call(
                function.get_concrete_function(tf.TensorSpec([size]), tf.TensorSpec([]))
            )

        self._compiled_for = compiled_for

    def apply(self, gradient_and_stats: Array | tf.Tensor, lr: float) -> tf.Tensor:
        """Take one step, unless the buffer holds anything non-finite. Return whether it did.

        The answer stays on the device, so that a GPU is not waited for after each minibatch.
        """
        with tf.device(self._device):
            compiled = self._compiled_for(len(gradient_and_stats))
            return compiled([gradient_and_stats, np.array(lr, np.float32)])

    def export_state(self) -> State:
        def by_name(slot: tf.Variable) -> dict[str, Array]:
            parts = np.split(slot.numpy(), np.cumsum(self._sizes)[:-1])
            named = zip(self._shapes.items(), parts, strict=True)
            return {name: part.reshape(shape) for (name, shape), part in named}

        slots = {key: by_name(slot) for key, slot in self._slots.items()}
        return {"step": int(self._step.numpy()), **slots}

    def fits(self, state: State | None) -> bool:
        """Whether a stored state is of this kind of optimizer, and of the same variables."""
        return all((state or {}).get(key, {}).keys() == self._shapes.keys() for key in self._slots)

    def restore_state(self, state: State | None) -> None:
        """Start afresh unless the state `fits`."""
        if state is None or not self.fits(state):
            self._step.assign(0)
            for key, slot in self._slots.items():
                slot.assign(tf.fill(slot.shape, self._starts[key]))
            return
        self._step.assign(state["step"])
        for key, slot in self._slots.items():
            check_arrays(state[key], self._shapes)
            slot.assign(np.concatenate([state[key][name].ravel() for name in self._shapes]))
