"""Gradient clipping and Adam in TensorFlow 1's form, on one flat gradient."""

from collections.abc import Mapping

import numpy as np

from train_procgen.arrays import Array, State
from train_procgen.networks.spec import check_arrays
from train_procgen.parallel.backend import tf
from train_procgen.parallel.compute import Compute

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-5


class Adam:
    """w -= lr * sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + epsilon).

    Epsilon is added before the bias correction, not after it as in PyTorch. At 1e-5 that changes
    the first steps by more than half.
    """

    def __init__(
        self, variables: Mapping[str, tf.Variable], max_norm: float | None, compute: Compute
    ) -> None:
        self._device = compute.device
        self._shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        self._sizes = sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        with tf.device(self._device):
            self._m = m = tf.Variable(tf.zeros(sum(sizes)))
            self._v = v = tf.Variable(tf.zeros(sum(sizes)))
            self._step = step = tf.Variable(0, dtype=tf.float64)

        def apply(flat: tf.Tensor, lr: tf.Tensor) -> tf.Tensor:
            gradient, stats = flat[: sum(sizes)], flat[sum(sizes) :]
            norm = tf.norm(gradient)
            if max_norm is not None:
                gradient *= max_norm / tf.maximum(norm, max_norm)
            t = step + 1
            rate = lr * tf.cast(tf.sqrt(1 - BETA2**t) / (1 - BETA1**t), tf.float32)
            new_m = m + (1 - BETA1) * (gradient - m)
            new_v = v + (1 - BETA2) * (tf.square(gradient) - v)
            change = rate * new_m / (tf.sqrt(new_v) + EPSILON)
            finite = tf.math.is_finite(norm + tf.reduce_sum(stats) + tf.reduce_sum(change))
            for state, new in ((m, new_m), (v, new_v), (step, t)):
                state.assign(tf.where(finite, new, state))
            parts = tf.split(tf.where(finite, change, 0.0), sizes)
            for variable, part in zip(variables.values(), parts, strict=True):
                variable.assign_sub(tf.reshape(part, variable.shape))
            return finite

        self._apply = tf.function(apply, autograph=False, jit_compile=compute.xla)

    def apply(self, gradient_and_stats: Array | tf.Tensor, lr: float) -> tf.Tensor:
        """Take one step, unless the buffer holds anything non-finite. Tell whether it was taken.

        The answer stays on the device, so that a GPU is not waited for after each minibatch.
        """
        with tf.device(self._device):
            return self._apply(gradient_and_stats, np.array(lr, np.float32))

    def export_state(self) -> State:
        def by_name(moment: tf.Variable) -> dict[str, Array]:
            parts = np.split(moment.numpy(), np.cumsum(self._sizes)[:-1])
            named = zip(self._shapes.items(), parts, strict=True)
            return {name: part.reshape(shape) for (name, shape), part in named}

        return {"step": int(self._step.numpy()), "m": by_name(self._m), "v": by_name(self._v)}

    def restore_state(self, state: State | None) -> None:
        """With None, start afresh."""
        self._step.assign(state["step"] if state else 0)
        for key, moment in (("m", self._m), ("v", self._v)):
            if state is None:
                moment.assign(tf.zeros_like(moment))
                continue
            check_arrays(state[key], self._shapes)
            moment.assign(np.concatenate([state[key][name].ravel() for name in self._shapes]))
